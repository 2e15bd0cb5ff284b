"""Runs gathered into arms, and arms paired by seed with the baseline."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean, median

from ablations.config.glossary import Glossary
from ablations.console import printable
from ablations.errors import InputError
from ablations.grouping import distinct, grouped
from ablations.reports.colours import assign_colours
from ablations.reports.reading import ReportedRun, Tuning, load_runs, reference_scores
from ablations.reports.wording import Digits, headed, percent, told_apart
from ablations.store.study import PlannedRun, Question, Study
from ablations.studies.gate import is_pair, why_apart, withheld
from ablations.studies.pairing import as_far_as_needed
from ablations.studies.prespecification import prespecified_pairs
from ablations.studies.statistics import DECIDED, Looks, confidence, decide, estimate, no_worse


@dataclass(eq=False)
class Arm:
    label: str  # as the report shows it
    name: str  # as the study planned it, made printable
    key: str  # as the study stores it
    colour: str
    runs: dict[int, ReportedRun]  # by seed
    overrides: dict[str, str]  # that make it, each key with any plus
    tuning: Tuning | None
    prespecified: bool | None  # whether its comparison was planned before the scores; None if not recorded

    def __post_init__(self) -> None:
        self.finished = {seed: run for seed, run in self.runs.items() if run.finished}
        self.results = {seed: run.result for seed, run in self.finished.items()}
        self.stages = [stage for result in self.results.values() for stage in result.stages]
        self.settings = {key.lstrip("+"): value for key, value in self.overrides.items()}
        self.unverified_costs = distinct(name for r in self.results.values() for name in r.unverified_costs)
        # For each key, the values that a list of learning rates chose at some seed, or the one of a search.
        listed = {stage.name for stage in self.stages if len(stage.candidates) > 1}
        lrs = grouped((stage.name, stage.lr) for stage in self.stages if stage.name in listed)
        self.chosen = {printable(f"{name}.lr"): sorted(set(values)) for name, values in lrs.items()}
        if self.tuning and self.tuning.search.chosen is not None:
            self.chosen[self.tuning.key] = [self.tuning.search.chosen]

    def scores(self, metric: str) -> list[float]:
        return [run.metrics[metric] for run in self.finished.values() if metric in run.metrics]

    def is_complete(self, metric: str) -> bool:
        return 0 < len(self.scores(metric)) == len(self.runs)

    def cost(self, name: str) -> float | None:
        values = [run.costs[name] for run in self.finished.values() if name in run.costs]
        if not values and name == "padded_flops" and self.cost("tile_density") is None:
            return self.cost("flops")  # only the sparse kernels pad
        return median(values) if values else None

    def doubt(self, cost: str) -> str:
        """`unverified`, or `stated` if the user's code states this cost. Empty if it was measured."""
        cost = "flops" if cost in ("train_flops", "padded_flops") else cost  # they rest on that count
        if cost not in self.unverified_costs:
            return ""
        return "stated" if all(cost in one.stated_costs for one in self.results.values()) else "unverified"


class Comparison:
    """An arm against another, by their paired differences."""

    def __init__(self, finding: "Finding", arm: Arm, baseline: Arm) -> None:
        self.finding, self.arm, self.baseline = finding, arm, baseline
        question, looks, both = finding.question, finding.looks, (arm, baseline)
        ours, theirs = arm.runs.keys(), baseline.runs.keys()
        self.planned = len(ours & theirs if looks else ours | theirs)  # one of the two may have stopped first
        self.finished_seeds = [seed for seed in arm.finished if seed in baseline.finished]
        seeds = (seed for seed in self.finished_seeds if is_pair(arm.results[seed], baseline.results[seed]))
        self.pairs = {seed: (arm.runs[seed], baseline.runs[seed]) for seed in seeds}  # those that count
        self.differences = self.by_seed(question.metric)
        self.difference = estimate(self.differences.values(), finding.family, looks)

        has_strays = any(run.status == "excluded" for one in both for run in one.runs.values())
        gate = withheld(finding.study, finding.planned, {one.key: one.results for one in both}, has_strays)
        self.cause = gate.cause if gate else ""  # of a withheld verdict
        self.verdict = gate.verdict if gate else decide(self.difference, self.planned, question)
        self.no_worse = not gate and no_worse(self.difference, self.planned, question)
        self.stopped_early = self.verdict in DECIDED and self.planned < max(looks, default=0)

    def by_seed(self, metric: str) -> dict[int, float]:
        return {
            seed: ours.metrics[metric] - theirs.metrics[metric]
            for seed, (ours, theirs) in self.pairs.items()
            if metric in ours.metrics and metric in theirs.metrics
        }


class Row:
    """The result of an arm or, without one, of a simple reference method. Tables and plots show rows."""

    def __init__(self, finding: "Finding", name: str, scores: list[float], arm: Arm | None = None) -> None:
        self.name, self.scores, self.score, self.arm = name, scores, estimate(scores), arm
        self.key = arm is None, name  # an arm may have a reference's name
        self.comparison = finding.comparisons.get(name) if arm else None
        self.difference = self.comparison.difference if self.comparison else estimate([])
        role = "reference" if arm is None else "baseline" if name == finding.baseline else ""
        self.verdict = self.comparison.verdict if self.comparison else role


@dataclass(eq=False)
class Finding:
    """The answer to one of the plan's questions."""

    study: Study
    planned: Question  # with the study's names and margin
    question: Question  # as it is asked and shown
    ladder_heading: str  # of its group, such as `data=recall`, without its rung
    baseline: str
    arms: list[Arm]  # the baseline first
    family: int  # how many comparisons the whole study makes
    looks: Looks
    untimed: str  # why the arms' times do not compare, if they do not

    def __post_init__(self) -> None:
        self.glossary, self.metric, self.sign = self.study.glossary, self.question.metric, self.question.sign
        self.metric_title = self.glossary.metric_title(self.metric)
        self.axis_title = self.glossary.axis_title(self.metric)
        rung = self.question.rung
        self.heading = headed(self.ladder_heading, f"rung={rung}" if rung else "", " ")
        self.where = self.heading and f" on {self.heading}"  # follows an arm's name or a verb

        self.finished = [run for arm in self.arms for run in arm.finished.values()]
        self.metrics = distinct(metric for run in self.finished for metric in run.metrics)
        self.costs = distinct(cost for run in self.finished for cost in run.costs)
        same_split = (one for one in self.metrics if one.startswith("val/") == self.metric.startswith("val/"))
        self.other_metrics = [metric for metric in same_split if metric != self.metric]

        others = self.arms[1:] if self.arms and self.arms[0].label == self.baseline else []
        self.comparisons = {arm.label: Comparison(self, arm, self.arms[0]) for arm in others}
        self.withheld = distinct(one.verdict for one in self.comparisons.values() if one.cause)
        self.prespecified = all_known(arm.prespecified for arm in others)
        self.if_late = " (not prespecified)" if self.prespecified is False else ""
        self.level = percent(confidence(self.family, self.looks) if others else confidence(1))
        self.scored = [arm for arm in self.arms if arm.scores(self.metric)]
        self.tunings = {arm.label: arm.tuning for arm in self.arms if arm.tuning}

        # All arms hold the same references, so they are read from the arm with the most runs.
        self.fullest = max((list(arm.results.values()) for arm in self.arms), key=len, default=[])
        self.rows = [Row(self, arm.label, arm.scores(self.metric), arm) for arm in self.arms]
        self.rows += [Row(self, *method) for method in reference_scores(self.fullest, self.metric).items()]

    def references(self, metric: str = "") -> dict[str, float]:
        """Each simple method's mean score."""
        scores = reference_scores(self.fullest, metric or self.metric)
        return {name: fmean(seeds) for name, seeds in scores.items()}

    def why_withheld(self, cost: str) -> str:
        """Why this cost may enter no front, multiplier or choice."""
        return self.untimed if cost.endswith("_seconds") else ""

    def leaders(self) -> list[Arm]:
        """The arm of the best mean, and then those that it is not `better` than. All their runs finished."""
        complete = [arm for arm in self.arms if arm.is_complete(self.metric)]
        top = sorted(complete, key=lambda arm: -self.sign * fmean(arm.scores(self.metric)))
        return top[:1] + [arm for arm in top[1:] if Comparison(self, top[0], arm).verdict != "better"]

    def digits(self, metric: str = "") -> Digits:
        """At least three digits of the largest score and, for the primary metric, two of the margin."""
        scores = [abs(score) for arm in self.arms for score in arm.scores(metric or self.metric)]
        largest = max(scores, default=0) or 1
        places = max(2 if largest >= 10 else 3, 2 - math.floor(math.log10(largest)))
        if not metric and self.question.margin > 0:
            places = max(places, 1 - math.floor(math.log10(self.question.margin)))
        return Digits(min(places, 9))

    @property
    def plan_error(self) -> str:
        """What the plan asks for that the runs cannot answer."""
        where, baseline = self.where, self.baseline
        if len(self.arms) > 1 and not self.comparisons:
            labels = ", ".join(arm.label for arm in self.arms)
            return f"The plan's baseline '{baseline}' is not among the arms{where}. Name one of: {labels}."
        if self.finished and self.metric not in self.metrics:
            choices = ", ".join(metric for metric in self.metrics if self.glossary.measure(metric))
            advice = f"Name one of: {choices}." if choices else "They hold no metric at all."
            return f"No finished run{where} holds the plan's metric '{self.metric}'. {advice}"
        return ""


def all_known(answers: Iterable[bool | None]) -> bool | None:
    return min(answers, key=[False, None, True].index, default=True)


def asked_instead(planned: Question, metric: str | None, glossary: Glossary) -> Question:
    if metric is None or (measure := glossary.measure(metric)) is glossary.measure(planned.metric):
        return replace(planned, metric=metric or planned.metric)
    if measure is None:
        raise InputError(
            f"The study does not say whether more {metric} is better. "
            f"Name a metric that ends in one of {', '.join(glossary.measures)}."
        )
    return replace(planned, metric=metric, direction=measure.direction, margin=measure.margin)


def renamed(labels: dict[str, str], names: Mapping[str, str]) -> dict[str, str]:
    if unknown := [label for label in names if label not in labels]:
        options = ", ".join(labels.values())
        raise InputError(f"Cannot rename {unknown[0]!r}: it is no arm of this study. Name one of: {options}.")
    shown = labels | {label: printable(name).strip() for label, name in names.items()}
    if len(set(shown.values())) < len(labels) or not all(shown[label] for label in names):
        raise InputError("Each arm needs a name of its own. Give it one with --rename.")
    return shown


def heading_without_rung(study: Study, question: Question) -> str:
    heading = study.heading(question.group)
    return heading.removesuffix(question.rung).removesuffix("rung=").rstrip() if question.rung else heading


def analyse(
    study: Study,
    metric: str | None = None,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Answer each of the plan's questions. `metric` and `baseline` replace its own; `names` renames arms."""
    questions, baseline = study.plan.questions, baseline or study.plan.baseline
    labels, colours = told_apart(run.label for run in study.runs), assign_colours(study)
    shown = renamed(labels, names or {})
    bys, rungs = told_apart(one.by for one in questions), told_apart(one.rung or "" for one in questions)
    headings = told_apart(heading_without_rung(study, one) for one in questions)
    runs, groups = load_runs(study), as_far_as_needed(study).arms()
    tunings = {(search.group, search.label): Tuning(study, search) for search in study.searches}
    in_time = {pair.run: known for pair, known in prespecified_pairs(study).items()}

    def arm_of(question: Question, label: str, planned: list[PlannedRun]) -> Arm:
        unchanged = question.metric == (metric or question.metric) and baseline == study.plan.baseline
        return Arm(
            label=shown[label],
            name=labels[label],
            key=label,
            colour=colours[label],
            runs={run.seed: runs[run] for run in sorted(planned, key=lambda run: run.seed)},
            overrides={printable(key): printable(text) for key, text in study.factors.get(label, {}).items()},
            tuning=tunings.get((question.group, label)),
            prespecified=unchanged and all_known(in_time.get(run, True) for run in planned),
        )

    arms = {one: [arm_of(one, *arm) for arm in groups[one.group].items()] for one in questions}
    timed = grouped((q.by, [list(arm.results.values()) for arm in arms[q] if arm.results]) for q in questions)
    untimed = {by: "" if study.step_times else why_apart(results) for by, results in timed.items()}
    base, family = shown.get(baseline, printable(baseline)), study.count_comparisons()
    looks, findings = tuple(study.plan.looks or ()), []
    for one in questions:
        asked, rung = asked_instead(one, metric, study.glossary), rungs[one.rung or ""]
        group, heading = headed(bys[one.by], rung, " "), headings[heading_without_rung(study, one)]
        asked = replace(asked, group=group, metric=printable(asked.metric), rung=rung or None)
        ordered = sorted(arms[one], key=lambda arm: arm.key != baseline)
        findings.append(Finding(study, one, asked, heading, base, ordered, family, looks, untimed[one.by]))
    return findings
