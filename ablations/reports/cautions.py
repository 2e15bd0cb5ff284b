"""Whatever a reader must know before trusting a verdict."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median

from ablations.config.keys import flatten
from ablations.console import printable
from ablations.reports.audit import arm_name
from ablations.reports.findings import Arm, Finding, distinct
from ablations.reports.tuning import tuning_cautions
from ablations.reports.wording import counted, digits_for, listing, name_seeds, seed_settings
from ablations.store.migrations import unstored_cautions
from ablations.store.result import LEAST_BUSY
from ablations.store.study import Check, Study

LONGEST_WAIT = 0.1  # for data, as a share of the time from one step to the next


def verdict_cautions(findings: list[Finding]) -> Iterator[str]:
    comparisons = {arm_name(one.arm, f.heading): one for f in findings for one in f.comparisons.values()}
    causes: dict[str, list[str]] = defaultdict(list)
    for name, one in comparisons.items():
        if one.withheld:
            causes[one.withheld.cause].append(name)
    yield from (printable(f"No verdict on {listing(names)}. {cause}") for cause, names in causes.items())
    if late := [name for name, one in comparisons.items() if one.prespecified is False]:
        yield (
            f"Not prespecified: {listing(late)}. The arms, metric, margin, direction, looks, seeds, rungs or "
            "rule were chosen when scores were known, which raises the rate of false verdicts. "
            "Confirm them on new seeds."
        )
    if undated := [name for name, one in comparisons.items() if one.prespecified is None]:
        yield f"It was not recorded whether the plan for {listing(undated)} came before the scores."
    if early := [
        name for name, one in comparisons.items() if one.stopped_early and one.verdict != "equivalent"
    ]:
        yield f"The mean of an arm that stopped early tends to overstate its effect: {listing(early)}."


def task_cautions(study: Study, findings: list[Finding]) -> list[str]:
    if study.cautions is None:
        return unstored_cautions(run.result for finding in findings for run in finding.finished)
    return list(map(printable, study.cautions))


def reference_cautions(finding: Finding) -> Iterator[str]:
    metric, sign = finding.question.metric, finding.question.sign
    means = [fmean(scores) for arm in finding.arms if (scores := arm.scores(metric))]
    ahead = [
        f"{name} ({digits_for(finding).plain(fmean(scores))})"
        for name, scores in finding.references(metric).items()
        if means and all(sign * fmean(scores) > sign * mean for mean in means)
    ]
    if ahead:
        where = f" on {finding.heading}" if finding.heading else ""
        yield (
            f"Every arm{where} scores {'below' if sign > 0 else 'worse than'} a simple reference: "
            f"{listing(ahead)}. The verdict ranks models that a simpler method beats."
        )


def launch_cautions(study: Study, findings: list[Finding]) -> Iterator[str]:
    if "debug=smoke" in study.command.split():
        yield "debug=smoke trains a few steps and tests a few samples, so the verdicts mean nothing."
    launched, planned = {run.seed for run in study.runs}, set(study.plan.seeds)
    if launched != planned and not (study.heeds_rules and all(one.prespecified for one in findings)):
        risk = "Choosing seeds after seeing results raises the rate of false verdicts."
        yield f"The plan fixed {name_seeds(planned)}, but this launch has {name_seeds(launched)}. {risk}"
    looks = study.plan.looks or []
    if not study.heeds_rules and (
        waiting := [
            arm_name(arm, finding.heading)
            for finding in findings
            for arm in finding.arms[1:]
            if sum(run.status != "missing" for run in arm.runs.values()) in set(looks) - {len(arm.runs)}
        ]
    ):
        yield (
            f"The next look of {listing(waiting)} was never launched. This study may have stopped there "
            "at too lax a level, with up to 6% of false verdicts. "
            "The same command trains what the corrected level needs."
        )


def wait_share(arm: Arm) -> float:
    """The median over seeds, in the stage that waits most."""
    shares = defaultdict(list)
    for stage in (stage for run in arm.finished.values() for stage in run.result.stages):
        if wait := stage.data_wait_seconds:
            shares[stage.name].append(wait / (wait + stage.step_seconds))
    return max(map(median, shares.values()), default=0.0)


def finding_cautions(finding: Finding) -> Iterator[str]:
    group = finding.heading
    at_edge: dict[str, list[str]] = {}
    for arm in finding.arms:
        edges = [(s, seed) for seed, run in arm.finished.items() for s in run.result.stages if s.lr_at_edge]
        for name in distinct(stage.name for stage, _ in edges):
            chosen = {seed: stage.lr for stage, seed in edges if stage.name == name}
            lrs = listing(f"{lr:g}" for lr in sorted(set(chosen.values())))
            at_edge.setdefault(printable(name), []).append(
                f"{arm_name(arm, group)} ({lrs}; {name_seeds(chosen)})"
            )
    for name, arms in at_edge.items():
        yield f"The best {name} learning rate lay at an end of its list for {listing(arms)}. Widen the list."
    if starved := [
        f"{arm_name(arm, group)} ({share:.0%})"
        for arm in finding.arms
        if (share := wait_share(arm)) > LONGEST_WAIT
    ]:
        yield (
            f"Training waited for data for over {LONGEST_WAIT:.0%} of its time in {listing(starved)}. "
            "Step times leave that out. With cores to spare, more trainer.workers would shorten it."
        )
    if idle := [
        arm_name(arm, group)
        for arm in finding.arms
        if any(stage.is_bound_by_host for run in arm.finished.values() for stage in run.result.stages)
    ]:
        yield (
            f"In {listing(idle)}, the card waited for the host for over {1 - LEAST_BUSY:.0%} of a step, "
            "so step times do not rank the operators. Compare busy times, or give each run fewer cards."
        )
    uncounted = [arm for arm in finding.arms if "flops" in arm.unverified_costs]
    for mark, words in ("unverified", "unverified"), ("stated", "as their code states them"):
        if arms := [arm_name(arm, group) for arm in uncounted if arm.cost_mark("flops") == mark]:
            yield f"The FLOPs of {listing(arms)} are {words}: PyTorch's counter cannot see all the work."
    datasets = [
        {run.result.fingerprints.data for run in arm.finished.values()} - {""} for arm in finding.arms
    ]
    if any(len(own) > 1 for own in datasets) and not seed_settings(finding):
        yield f"The data differs among the seeds{group and f' on {group}'}, though its settings do not."
    hooks = [  # a stage may have been begun, or trained, by another command
        (
            flatten(run.result.config.get("callbacks") or {}),
            {n for s in run.result.stages for n in s.callbacks},
        )
        for run in finding.finished
    ]
    if any(one != hooks[0] for one in hooks):
        yield "The runs had different callbacks. That matters only if one of them changes training."
    twins = [
        arm_name(comparison.arm, group)
        for comparison in finding.comparisons.values()
        if any(ours.folder == theirs.folder for ours, theirs in comparison.pairs.values())
    ]
    if twins:
        yield (
            f"The runs of {listing(twins)} are those of {finding.baseline}: the varied settings do not "
            "change them, so they differ by zero."
        )
    if problems := distinct(run.curves_problem for run in finding.finished if run.curves_problem):
        yield f"The learning curves leave out {counted(len(problems), 'run')}. {problems[0]}"


def all_cautions(study: Study, findings: list[Finding], verification: list[Check]) -> list[str]:
    """Everything that qualifies the verdict, the gravest first."""
    alarms = ("failed", "warning")
    return [
        *(check.detail for check in verification if check.outcome in alarms),
        *(
            printable(f"The {check.name} check before the study {ending}: {check.detail}")
            for outcome, ending in zip(alarms, ("failed", "gave a warning"), strict=True)
            for check in study.checks
            if check.outcome == outcome
        ),
        *launch_cautions(study, findings),
        *verdict_cautions(findings),
        *(caution for finding in findings for caution in reference_cautions(finding)),
        *tuning_cautions(findings),
        *task_cautions(study, findings),
        *distinct(caution for finding in findings for caution in finding_cautions(finding)),
    ]
