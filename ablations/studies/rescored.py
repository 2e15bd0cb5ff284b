"""`eval.py` over a study: its runs scored anew, stored as a study of their own for the usual report."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablations.config.keys import as_typed, flatten
from ablations.console import printable, say
from ablations.identity.hashing import fingerprint, readable
from ablations.store.result import Result
from ablations.store.study import Plan, PlannedRun, Question, Study
from ablations.studies.pairing import as_far_as_needed, read_runs
from ablations.studies.prespecification import planned_pairs

Variant = Mapping[str, Any]  # settings of the model to score with, such as ltm.topk


def study_of_one(result: Result, question: Question) -> Study:
    """A single run as a study, so that its variants can be compared."""
    run = PlannedRun(result.arm, "", result.seed or 0, result.folder.name)
    plan = Plan([], run.label, [run.seed], [question])
    folder = result.folder.parent / "studies" / run.label
    return Study(folder=folder, name=run.label, command="", plan=plan, runs=[run], checks=[], wandb={})


def rescored(
    study: Study,
    variants: list[Variant],
    used_by: Callable[[Result, Variant], Variant],
    score: Callable[[Result, Variant, Path], Result],
    folder: Path,
    command: str,
) -> Study:
    """Score each finished run once for each variant that it `used_by`, and store them in `folder`."""
    study, runs, factors, baselines = as_far_as_needed(study), list[PlannedRun](), dict(study.factors), {}
    states, scored = read_runs(study), dict[str, Result]()
    examples = {run.label: state.result for run, state in states.items() if state.result}
    untuned, searches = {(one.group, one.label): one for one in study.searches if one.is_open_ended}, {}
    for run, state in states.items():
        used = [used_by(examples[run.label], one) if run.label in examples else {} for one in variants]
        trained = study.factors.get(run.label, {})
        for variant in {as_typed(list(one.items())): one for one in used}.values():
            is_ambiguous = bool(variant.keys() & trained.keys())  # the label has a trained value already
            words = [f"{key.rpartition('.')[2]}={as_typed(value)}" for key, value in variant.items()]
            label = " ".join([run.label, *["at"] * is_ambiguous, *words])
            factors[label] = trained | {"scored " * is_ambiguous + k: as_typed(v) for k, v in variant.items()}
            name = run.folder_name + (f"-{fingerprint(variant)[:8]}" if variant else "")
            runs.append(replace(run, label=label, folder_name=f"{folder.parent.name}/{folder.name}/{name}"))
            if search := untuned.get((run.group, run.label)):  # so that the arm stays `untuned`
                searches[run.group, label] = replace(search, label=label)
            if run.label == study.plan.baseline and state.result:  # the variant that it was trained as
                baselines[label] = all(flatten(state.result.config).get(k) == v for k, v in variant.items())
            if not state.result or name in scored:
                continue
            (folder / name).mkdir(parents=True, exist_ok=True)
            if state.status == "finished":
                say(printable(f"Scoring {runs[-1].title}"))
                scored[name] = score(state.result, variant, folder / name).save()
            else:
                replace(state.result, folder=folder / name, log="").save()
    baseline = max(baselines, key=baselines.__getitem__, default=study.plan.baseline)
    questions = [with_held_metric(question, runs, scored) for question in study.plan.questions]
    # Choices and searches rest on validation, which is not scored again.
    plan = replace(study.plan, baseline=baseline, questions=questions, choose=None, cost=None)
    varies = list(dict.fromkeys([*plan.varies, *variants[0]]))
    plan = replace(plan, varies=varies, tune=plan.tune if searches else None)
    found = replace(study, folder=folder, command=command, plan=plan, runs=runs, factors=factors)
    found = replace(found, searches=list(searches.values()), step_times=[])
    found = replace(found, late_pairs=[pair.name for pair in planned_pairs(found)], undated_pairs=[])
    found = replace(found, name=f"{study.name} {folder.name.rpartition('-')[0]}", covers_rules=True, wandb={})
    found.save()
    return found


def with_held_metric(question: Question, runs: list[PlannedRun], scored: dict[str, Result]) -> Question:
    """Other bands or data have other test sets, so the same measure on the first of those takes its place."""
    results = (scored.get(Path(run.folder_name).name) for run in runs if run.group == question.group)
    held = list(dict.fromkeys(metric for result in results if result for metric in result.metrics))
    measure = "/" + question.metric.rpartition("/")[2]
    if question.metric in held:
        return question
    return replace(question, metric=next((one for one in held if one.endswith(measure)), question.metric))


def folder_name(request: Mapping[str, str]) -> str:
    """A folder for what was typed, such as sensor_sentinel2-1a2b3c4d."""
    texts = {key: Path(text).stem if "/" in text else text for key, text in request.items()}
    words = "_".join(f"{key.rpartition('.')[2]}_{text}" for key, text in texts.items())
    return f"{readable(words).strip('_') or 'as_trained'}-{fingerprint(dict(request))[:8]}"
