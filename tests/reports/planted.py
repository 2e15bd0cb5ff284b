"""Made-up studies with rungs, searches and factors, whose scores are planted."""

from dataclasses import replace

from ablations.config.glossary import Glossary, Measure
from ablations.reports.analysis import Analysis
from ablations.reports.findings import analyse
from ablations.store.records import write_record
from ablations.store.study import Plan, PlannedRun, Question, Search, Study, Trial

GLOSSARY = Glossary({"accuracy": Measure("accuracy", "max"), "mse": Measure("error", "min", unit="m2")})
NOISE = [0.002, -0.001, 0.0, 0.001, -0.002]  # of five seeds


def around(mean, spread=1.0):
    return [mean + spread * noise for noise in NOISE]


def arm(test, val=None, overrides=None, **costs):
    """Scores are a list, or its mean. A score of None is a run that failed."""
    test, val = (
        one if isinstance(one, list) else around(one) for one in (test, test if val is None else val)
    )
    return {"test": test, "val": val, "overrides": overrides or {}, "costs": costs}


def write_run(folder, label, seed, measure, test, val, costs, **more):
    folder.mkdir(parents=True)
    stage = {"name": "finetune", "lr": 0.01, "steps": 10, "seconds": 2.0, "scores": {f"val/{measure}": val}}
    result = {"status": "finished", "arm": label, "seed": seed, "costs": costs, "stages": [stage]}
    result["metrics"] = {} if test is None else {f"test/{measure}": test}
    write_record(folder / "result.json", result | more)


def plant(out, groups, measure="accuracy", ladder=False, **plan):
    """`groups` are {name: {label: arm}}. With `ladder`, each name ends in that of its rung."""
    runs, questions, factors = [], [], {}
    for position, (group, arms) in enumerate(groups.items()):
        rung = group.rpartition(" ")[2] if ladder else None
        questions.append(Question(group, f"test/{measure}", GLOSSARY.measures[measure].direction, 0.01, rung))
        for index, (label, spec) in enumerate(arms.items()):
            factors[label] = spec["overrides"]
            config = {key: value for key, value in spec["overrides"].items() if key != "attn"}
            for seed, (test, val) in enumerate(zip(spec["test"], spec["val"], strict=True)):
                runs.append(PlannedRun(label, group, seed, f"run-{position}-{index}-{seed}"))
                failed = {"status": "failed", "cause": "Out of memory."} if test is None else {}
                folder = out / runs[-1].folder_name
                write_run(folder, label, seed, measure, test, val, spec["costs"], config=config, **failed)
    rungs = {one.rung: [] for one in questions} if ladder else None
    seeds = sorted({run.seed for run in runs})
    study = Study(
        folder=out / "studies" / "planted-1a2b3c",
        name="planted",
        command="python train.py -m sweep=planted",
        plan=Plan(["attn"], runs[0].label, seeds, questions, ladder=rungs, **plan),
        runs=runs,
        checks=[],
        wandb={"project": "arms"},
        glossary=GLOSSARY,
        cautions=[],
        late_pairs=[],
        covers_rules=True,
        factors=factors,
    )
    study.save()
    return study


def with_searches(study, scores, at_edge=(), reference=0.1):
    """`scores` are {label: {learning rate: validation score, or None if it diverged}}, in each group."""
    searches = []
    for position, question in enumerate(study.plan.questions):
        for label, tried in scores.items():
            trials = []
            for value, score in tried.items():
                name, status = (
                    f"pilots/{position}-{label}-{value}",
                    "diverged" if score is None else "finished",
                )
                more = {"status": status, "baselines": {"chance": {"val/accuracy": reference}}}
                write_run(study.out / name, label, 1000, "accuracy", None, score or 0, {}, **more)
                trials.append(Trial(value, [name], status, score))
            best = max((value for value in tried if tried[value] is not None), key=tried.get, default=None)
            searches.append(
                Search(question.group, label, "val/accuracy", "max", trials, best, label in at_edge)
            )
    study = replace(study, searches=searches, plan=replace(study.plan, tune="finetune.lr", tune_seeds=[1000]))
    study.save()
    return study


def record_of(study, **options):
    """What `report.json` would hold."""
    return Analysis(study, analyse(study, **options)).record()
