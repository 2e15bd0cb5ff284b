"""The warnings: whatever a reader must know before trusting a verdict."""

from collections.abc import Iterator
from statistics import fmean, median

from ablations.config.keys import flatten
from ablations.console import counted, listing, printable
from ablations.grouping import distinct, grouped
from ablations.reports.findings import Finding
from ablations.reports.reading import Tuning
from ablations.reports.verdicts import seed_settings
from ablations.reports.wording import name_seeds
from ablations.store.migrations import unstored_warnings
from ablations.store.result import MIN_BUSY
from ablations.store.study import Check, Study

MAX_WAIT = 0.1  # for data, as a fraction of the time from one step to the next
ARMS_MARK = "\x00"  # where a warning names its arms. No printable text holds it
TEMPLATES = {  # the most severe first
    "audit": "{text}",
    "check": "The {name} check before the study {ending}: {detail}",
    "smoke": "debug=smoke trains a few steps and tests a few samples, so the verdicts mean nothing.",
    "seeds": "The plan fixed {planned}, but this launch has {launched}. "
    "Choosing seeds after seeing results raises the rate of false verdicts.",
    "lax look": "The next look of {arms} was never launched. This study may have stopped there at too lax "
    "a level, with up to 6% of false verdicts. The same command trains what the corrected level needs.",
    "withheld": "No verdict on {arms}. {cause}",
    "late": "Not prespecified: {arms}. The arms, metric, margin, direction, looks, seeds, rungs or rule were "
    "chosen when scores were known, which raises the rate of false verdicts. Confirm them on new seeds.",
    "undated": "It was not recorded whether the plan for {arms} came before the scores.",
    "early stop": "The mean of an arm that stopped early tends to overstate its effect: {arms}.",
    "reference": "Every arm{where} scores {worse} a simple reference: {references}. "
    "The verdict ranks models that a simpler method beats.",
    "unequal lists": "The arms were tuned unequally in {stage}{where}: {arms}. "
    "That favours the wider search, and no cost counts it. plan.tune gives all arms the same.",
    "open search": "The search of {key} is still open for {arms}. The same command goes on with it.",
    "lost search": "No trial finished for {arms}, so {key} has no value there. Start from another value.",
    "weak search": "On validation, for {arms}, no trial of {key} beat the best simple reference.",
    "flat search": "All trials of {key} scored within the margin of each other for {arms}. "
    "Either it hardly matters there, or the search began too far off to find its way.",
    "no search": "The arms were tuned unequally: {key} does not apply to {arms}.",
    "luck": "The intervals are those of the chosen values of {key}: they leave out the luck of the search.",
    "task": "{text}",
    "list's end": "The best {stage} learning rate lay at an end of its list for {arms}. Widen the list.",
    "data wait": "Training waited for data for over {limit:.0%} of its time in {arms}. "
    "Step times leave that out. With cores to spare, more trainer.workers would shorten it.",
    "host": "In {arms}, the GPU waited for the host for over {limit:.0%} of a step, so step times do not "
    "rank the operators. Compare busy times, or give each run fewer GPUs.",
    "flops": "The FLOPs of {arms} are {trust}: PyTorch's counter cannot see all the work.",
    "other data": "The data differs among the seeds{where}, though its settings do not.",
    "callbacks": "The runs had different callbacks. That matters only if one of them changes training.",
    "twins": "The runs of {arms} are those of {baseline}: the varied settings do not change them, "
    "so they differ by zero.",
    "curves": "The learning curves leave out {runs}. {problem}",
}

Warnings = Iterator[tuple[tuple[int, str], str]]  # a rank and a text, and an arm for the text to name


def warning(kind: str, arm: str = "", **facts: object) -> tuple[tuple[int, str], str]:
    return (list(TEMPLATES).index(kind), TEMPLATES[kind].format(arms=ARMS_MARK, **facts)), arm


def study_warnings(study: Study, findings: list[Finding]) -> Warnings:
    for outcome, ending in ("failed", "failed"), ("warning", "gave a warning"):
        for check in (check for check in study.checks if check.outcome == outcome):
            yield warning("check", name=printable(check.name), ending=ending, detail=printable(check.detail))
    if "debug=smoke" in study.command.split():
        yield warning("smoke")
    launched, planned = {run.seed for run in study.runs}, set(study.plan.seeds)
    if launched != planned and not (study.covers_rules and all(one.prespecified for one in findings)):
        yield warning("seeds", planned=name_seeds(planned), launched=name_seeds(launched))
    results = (run.result for finding in findings for run in finding.finished)
    for text in unstored_warnings(results) if study.cautions is None else study.cautions:
        yield warning("task", text=printable(text))


def verdict_warnings(finding: Finding) -> Warnings:
    for label, comparison in finding.comparisons.items():
        arm, name = comparison.arm, label + finding.where
        begun = sum(run.status != "missing" for run in arm.runs.values())
        if not finding.study.covers_rules and begun in finding.looks and begun < len(arm.runs):
            yield warning("lax look", name)
        if comparison.cause:
            yield warning("withheld", name, cause=printable(comparison.cause))
        if not arm.prespecified:
            yield warning("undated" if arm.prespecified is None else "late", name)
        if comparison.stopped_early and comparison.verdict != "equivalent":
            yield warning("early stop", name)
    means = [finding.sign * fmean(arm.scores(finding.metric)) for arm in finding.scored]
    references = finding.references().items() if means else ()
    if ahead := {name: mean for name, mean in references if finding.sign * mean > max(means)}:
        names = listing(f"{name} ({finding.digits().plain(mean)})" for name, mean in ahead.items())
        worse = "below" if finding.sign > 0 else "worse than"
        yield warning("reference", where=finding.where, worse=worse, references=names)


def list_warnings(finding: Finding) -> Warnings:
    """About lists of learning rates that differ among the arms."""
    tried = grouped(
        (stage.name, (tuple(one.lr for one in stage.candidates if len(stage.candidates) > 1), arm.label))
        for arm in finding.arms
        for result in list(arm.results.values())[:1]
        for stage in result.stages
    )
    for stage, arms in tried.items():
        lists = grouped(arms)
        for lrs, labels in lists.items() if len(lists) > 1 else ():
            values = f" ({listing(f'{lr:g}' for lr in lrs)})" if lrs else ""
            effort = f"{listing(labels)} tried {counted(len(lrs) or 1, 'learning rate')}{values}"
            yield warning("unequal lists", effort, stage=printable(stage), where=finding.where)


def search_faults(finding: Finding, tuning: Tuning) -> Iterator[str]:
    if tuning.search.chosen is None:
        yield "open search" if tuning.is_open else "lost search"
    elif scores := [tuning.sign * score for score in tuning.scores.values()]:
        if any(max(scores) <= tuning.sign * level for level in tuning.references.values()):
            yield "weak search"
        measure, tested = map(finding.glossary.measure, [tuning.search.metric, finding.metric])
        margin = measure.margin if measure and measure is not tested else finding.question.margin
        if 1 < len(scores) == len(tuning.trials) and max(scores) - min(scores) <= margin:
            yield "flat search"


def search_warnings(finding: Finding) -> Warnings:
    if finding.study.searches:
        key = printable(finding.study.plan.tune or "")
        faults = ((kind, arm) for arm, one in finding.tunings.items() for kind in search_faults(finding, one))
        for kind, labels in grouped(faults).items():
            for label in ["every arm"] if len(labels) == len(finding.arms) > 2 else labels:
                yield warning(kind, label + finding.where, key=key)
        yield from (warning("no search", arm.label, key=key) for arm in finding.arms if not arm.tuning)
        yield warning("luck", key=key)


def arm_warnings(finding: Finding) -> Warnings:
    for arm in finding.arms:
        name = arm.label + finding.where
        stages = ((stage, seed) for seed, result in arm.results.items() for stage in result.stages)
        for stage, chosen in grouped((s.name, (seed, s.lr)) for s, seed in stages if s.lr_at_edge).items():
            lrs = listing(f"{lr:g}" for lr in sorted({lr for _, lr in chosen}))
            yield warning("list's end", f"{name} ({lrs}; {name_seeds(dict(chosen))})", stage=printable(stage))
        waits = ((s.name, w / (w + s.step_seconds)) for s in arm.stages if (w := s.data_wait_seconds))
        if (fraction := max(map(median, grouped(waits).values()), default=0)) > MAX_WAIT:
            yield warning("data wait", f"{name} ({fraction:.0%})", limit=MAX_WAIT)
        if any(stage.is_bound_by_host for stage in arm.stages):
            yield warning("host", name, limit=1 - MIN_BUSY)
        if doubt := arm.doubt("flops"):
            yield warning("flops", name, trust="as their code states them" if doubt == "stated" else doubt)


def run_warnings(finding: Finding) -> Warnings:
    datasets = ({run.fingerprints.data for run in arm.results.values()} - {""} for arm in finding.arms)
    if any(len(digests) > 1 for digests in datasets) and not seed_settings(finding):
        yield warning("other data", where=finding.where)
    configured = [flatten(run.result.config.get("callbacks") or {}) for run in finding.finished]
    # A stage may have been begun, or trained, by another command.
    used = [{name for stage in run.result.stages for name in stage.callbacks} for run in finding.finished]
    if any(one != callbacks[0] for callbacks in (configured, used) for one in callbacks):
        yield warning("callbacks")
    for label, comparison in finding.comparisons.items():
        if any(ours.folder == theirs.folder for ours, theirs in comparison.pairs.values()):
            yield warning("twins", label + finding.where, baseline=finding.baseline)
    if problems := distinct(run.curves_problem for run in finding.finished if run.curves_problem):
        yield warning("curves", runs=counted(len(problems), "run"), problem=problems[0])


def all_warnings(study: Study, findings: list[Finding], verification: list[Check]) -> list[str]:
    """Every warning. Those of equal text become one, which names all their arms."""
    found = [warning("audit", text=check.detail) for check in verification if check.outcome == "failed"]
    found += study_warnings(study, findings)
    for source in verdict_warnings, list_warnings, search_warnings, arm_warnings, run_warnings:
        found += (one for finding in findings for one in source(finding))
    ranked = grouped(sorted(found, key=lambda one: one[0][0]))
    return [text.replace(ARMS_MARK, listing(distinct(arms))) for (_, text), arms in ranked.items()]
