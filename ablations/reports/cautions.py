"""Whatever a reader must know before trusting a verdict."""

from collections.abc import Iterable, Iterator
from statistics import fmean, median

from ablations.config.keys import flatten
from ablations.console import printable
from ablations.reports.findings import Arm, Comparison, Finding, distinct, grouped
from ablations.reports.reading import Tuning
from ablations.reports.tuning import tunings_of
from ablations.reports.wording import counted, digits_for, listing, name_seeds, seed_settings
from ablations.store.migrations import unstored_cautions
from ablations.store.result import MIN_BUSY
from ablations.store.study import Check, Study

MAX_WAIT = 0.1  # for data, as a fraction of the time from one step to the next
ARMS = "\x00"  # where a warning names its arms. No printable text holds it


def worded(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Each warning once, naming all the arms that it came with."""
    return [warning.replace(ARMS, listing(names)) for warning, names in grouped(warnings).items()]


def comparison_warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.prespecified is False:
        yield (
            f"Not prespecified: {ARMS}. The arms, metric, margin, direction, looks, seeds, rungs or "
            "rule were chosen when scores were known, which raises the rate of false verdicts. "
            "Confirm them on new seeds."
        )
    if comparison.prespecified is None:
        yield f"It was not recorded whether the plan for {ARMS} came before the scores."
    if comparison.stopped_early and comparison.verdict != "equivalent":
        yield f"The mean of an arm that stopped early tends to overstate its effect: {ARMS}."


def verdict_cautions(findings: list[Finding]) -> list[str]:
    named = {label + f.where: one for f in findings for label, one in f.comparisons.items()}.items()
    causes = ((printable(one.withheld.cause), name) for name, one in named if one.withheld)
    withheld = worded((f"No verdict on {ARMS}. {cause}", name) for cause, name in causes)
    return withheld + worded((warning, name) for name, one in named for warning in comparison_warnings(one))


def task_cautions(study: Study, findings: list[Finding]) -> list[str]:
    if study.cautions is None:
        return unstored_cautions(run.result for finding in findings for run in finding.finished)
    return list(map(printable, study.cautions))


def reference_cautions(finding: Finding) -> Iterator[str]:
    metric, sign = finding.question.metric, finding.question.sign
    means = [fmean(scores) for arm in finding.arms if (scores := arm.scores(metric))]
    ahead = [
        f"{name} ({digits_for(finding).plain(level)})"
        for name, level in finding.reference_means().items()
        if means and all(sign * level > sign * mean for mean in means)
    ]
    if ahead:
        yield (
            f"Every arm{finding.where} scores {'below' if sign > 0 else 'worse than'} a simple reference: "
            f"{listing(ahead)}. The verdict ranks models that a simpler method beats."
        )


def launch_cautions(study: Study, findings: list[Finding]) -> Iterator[str]:
    if "debug=smoke" in study.command.split():
        yield "debug=smoke trains a few steps and tests a few samples, so the verdicts mean nothing."
    launched, planned = {run.seed for run in study.runs}, set(study.plan.seeds)
    if launched != planned and not (study.heeds_rules and all(one.prespecified for one in findings)):
        risk = "Choosing seeds after seeing results raises the rate of false verdicts."
        yield f"The plan fixed {name_seeds(planned)}, but this launch has {name_seeds(launched)}. {risk}"
    looks = set(() if study.heeds_rules else study.plan.looks or ())
    lax = (
        f"The next look of {ARMS} was never launched. This study may have stopped there at too lax a level, "
        "with up to 6% of false verdicts. The same command trains what the corrected level needs."
    )
    yield from worded(
        (lax, arm.label + finding.where)
        for finding in findings
        for arm in finding.arms[1:]
        if sum(run.status != "missing" for run in arm.runs.values()) in looks - {len(arm.runs)}
    )


def unequal_tuning(finding: Finding) -> Iterator[str]:
    firsts = ((arm, run) for arm in finding.arms for run in list(arm.finished.values())[:1])
    tried = grouped(
        (stage.name, (tuple(one.lr for one in stage.candidates if len(stage.candidates) > 1), arm.label))
        for arm, run in firsts
        for stage in run.result.stages
    )
    for stage, arms in tried.items():
        if len(lists := grouped(arms)) > 1:
            efforts = "; ".join(
                f"{listing(labels)} tried {counted(len(lrs) or 1, 'learning rate')}"
                + (f" ({listing(f'{lr:g}' for lr in lrs)})" if lrs else "")
                for lrs, labels in lists.items()
            )
            yield (
                f"The arms were tuned unequally in {printable(stage)}{finding.where}: {efforts}. "
                "That favours the wider search, and no cost counts it. plan.tune gives all arms the same."
            )


def search_warnings(finding: Finding, tuning: Tuning) -> Iterator[str]:
    search, key, scores = tuning.search, tuning.key, list(tuning.scores.values())
    sign = 1 if search.direction == "max" else -1
    if search.chosen is None:
        if any(trial.status == "pending" for trial in search.trials):
            yield f"The search of {key} is still open for {ARMS}. The same command goes on with it."
        else:
            yield f"No trial finished for {ARMS}, so {key} has no value there. Start the search from another."
        return
    references = tuning.references.values()
    if scores and references and max(sign * one for one in scores) <= max(sign * one for one in references):
        yield f"On validation, for {ARMS}, no trial of {key} beat the best simple reference."
    measure, tested = map(finding.glossary.measure, [search.metric, finding.question.metric])
    margin = measure.margin if measure and measure is not tested else finding.question.margin
    if len(scores) > 1 and len(scores) == len(tuning.trials) and max(scores) - min(scores) <= margin:
        yield (
            f"All trials of {key} scored within the margin of each other for {ARMS}. Either it hardly "
            "matters there, or the search began too far off to find its way."
        )


def tuning_cautions(findings: list[Finding]) -> Iterator[str]:
    warnings = []
    for finding in findings:
        yield from unequal_tuning(finding)
        tuned = tunings_of([finding])
        found = grouped((text, arm.label) for _, arm, one in tuned for text in search_warnings(finding, one))
        for warning, labels in found.items():
            names = ["every arm"] if len(labels) == len(finding.arms) > 2 else labels
            warnings += [(warning, name + finding.where) for name in names]
    yield from worded(warnings)
    for key in {tuning.key for *_, tuning in tunings_of(findings)}:
        if untuned := distinct(arm.label for finding in findings for arm in finding.arms if not arm.tuning):
            yield f"The arms were tuned unequally: {key} does not apply to {listing(untuned)}."
        yield f"The intervals are those of the chosen values of {key}: they leave out the luck of the search."


def arm_warnings(arm: Arm, finding: Finding) -> Iterator[tuple[str, str]]:
    """Each warning, with the arm's name and its details."""
    name = arm.label + finding.where
    stages = [(stage, seed) for seed, run in arm.finished.items() for stage in run.result.stages]
    at_edge = grouped((printable(stage.name), (seed, stage.lr)) for stage, seed in stages if stage.lr_at_edge)
    for title, chosen in at_edge.items():
        lrs = listing(f"{lr:g}" for lr in sorted({lr for _, lr in chosen}))
        warning = f"The best {title} learning rate lay at an end of its list for {ARMS}. Widen the list."
        yield warning, f"{name} ({lrs}; {name_seeds(dict(chosen))})"
    waits = grouped(
        (s.name, wait / (wait + s.step_seconds)) for s, _ in stages if (wait := s.data_wait_seconds)
    )
    if (fraction := max(map(median, waits.values()), default=0)) > MAX_WAIT:
        warning = (
            f"Training waited for data for over {MAX_WAIT:.0%} of its time in {ARMS}. "
            "Step times leave that out. With cores to spare, more trainer.workers would shorten it."
        )
        yield warning, f"{name} ({fraction:.0%})"
    if any(stage.is_bound_by_host for stage, _ in stages):
        warning = (
            f"In {ARMS}, the GPU waited for the host for over {1 - MIN_BUSY:.0%} of a step, "
            "so step times do not rank the operators. Compare busy times, or give each run fewer GPUs."
        )
        yield warning, name
    if arm.is_unverified("flops"):
        trust = "as their code states them" if arm.cost_mark("flops") == "stated" else "unverified"
        yield f"The FLOPs of {ARMS} are {trust}: PyTorch's counter cannot see all the work.", name


def finding_cautions(finding: Finding) -> Iterator[str]:
    yield from worded(warning for arm in finding.arms for warning in arm_warnings(arm, finding))
    datasets = ({run.fingerprints.data for run in arm.results.values()} - {""} for arm in finding.arms)
    if any(len(digests) > 1 for digests in datasets) and not seed_settings(finding):
        yield f"The data differs among the seeds{finding.where}, though its settings do not."
    results = [run.result for run in finding.finished]
    configured = [flatten(result.config.get("callbacks") or {}) for result in results]
    # A stage may have been begun, or trained, by another command.
    used = [{name for stage in result.stages for name in stage.callbacks} for result in results]
    if any(one != callbacks[0] for callbacks in (configured, used) for one in callbacks):
        yield "The runs had different callbacks. That matters only if one of them changes training."
    yield from worded(
        (
            f"The runs of {ARMS} are those of {finding.baseline}: the varied settings do not "
            "change them, so they differ by zero.",
            label + finding.where,
        )
        for label, comparison in finding.comparisons.items()
        if any(ours.folder == theirs.folder for ours, theirs in comparison.pairs.values())
    )
    if problems := distinct(run.curves_problem for run in finding.finished if run.curves_problem):
        yield f"The learning curves leave out {counted(len(problems), 'run')}. {problems[0]}"


def all_cautions(study: Study, findings: list[Finding], verification: list[Check]) -> list[str]:
    """Everything that qualifies the verdict, the most severe first."""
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
