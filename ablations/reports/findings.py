"""Runs gathered into arms, and arms paired by seed with the baseline."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median
from typing import TypeVar

from ablations.config.glossary import Glossary
from ablations.console import printable
from ablations.errors import InputError
from ablations.reports.colours import assign_colours
from ablations.reports.reading import ReportedRun, Tuning, finite, load_runs, load_tunings
from ablations.reports.times import why_untimed, with_step_times
from ablations.store.result import Result
from ablations.store.study import Question, Study
from ablations.studies.gate import Withheld, withheld
from ablations.studies.looks import as_far_as_needed
from ablations.studies.pairing import is_pair
from ablations.studies.prespecification import prespecified_pairs
from ablations.studies.statistics import DECIDED, Estimate, Looks, confidence, decide, estimate, no_worse

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Arm:
    label: str  # as the report shows it
    name: str  # as the study planned it, made printable
    key: str  # as the study stores it
    colour: str
    runs: dict[int, ReportedRun]  # by seed
    overrides: dict[str, str]  # that make it, each key with any plus
    tuning: Tuning | None
    prespecified: bool | None  # whether its comparison was planned before the scores; None if not recorded

    @cached_property
    def finished(self) -> dict[int, ReportedRun]:
        return {seed: run for seed, run in self.runs.items() if run.finished}

    @cached_property
    def results(self) -> dict[int, Result]:
        return {seed: run.result for seed, run in self.finished.items()}

    @cached_property
    def settings(self) -> dict[str, str]:
        return {key.lstrip("+"): value for key, value in self.overrides.items()}

    def scores(self, metric: str) -> list[float]:
        return [run.metrics[metric] for run in self.finished.values() if metric in run.metrics]

    @cached_property
    def unverified_costs(self) -> list[str]:
        return distinct(name for run in self.finished.values() for name in run.result.unverified_costs)

    def is_unverified(self, cost: str) -> bool:
        return counted_as(cost) in self.unverified_costs

    def cost_mark(self, name: str) -> str:
        """How far an unverified cost can be trusted."""
        stated = all(counted_as(name) in run.result.stated_costs for run in self.finished.values())
        return "stated" if stated else "unverified"

    def is_complete(self, metric: str) -> bool:
        return 0 < len(self.scores(metric)) == len(self.runs)

    @cached_property
    def chosen(self) -> dict[str, list[float]]:
        """For each key, the value that a search chose, or those that a list did at some seed."""
        stages = [stage for run in self.finished.values() for stage in run.result.stages]
        chosen = {
            printable(f"{name}.lr"): sorted({stage.lr for stage in stages if stage.name == name})
            for name in distinct(stage.name for stage in stages if len(stage.candidates) > 1)
        }
        if self.tuning and self.tuning.search.chosen is not None:
            chosen[self.tuning.key] = [self.tuning.search.chosen]
        return chosen

    def cost(self, name: str) -> float | None:
        values = [run.costs[name] for run in self.finished.values() if name in run.costs]
        if not values and name == "padded_flops" and self.cost("tile_density") is None:
            return self.cost("flops")  # only the sparse kernels pad
        return median(values) if values else None


@dataclass(frozen=True)
class Comparison:
    arm: Arm
    baseline: Arm
    question: Question
    family: int  # how many comparisons the whole study makes
    looks: Looks
    study: Study
    as_planned: Question  # with the study's own names and margin

    @property
    def prespecified(self) -> bool | None:
        return self.arm.prespecified

    @property
    def planned(self) -> int:
        ours, theirs = self.arm.runs.keys(), self.baseline.runs.keys()
        return len(ours & theirs if self.looks else ours | theirs)  # one of the two may have stopped first

    @property
    def confidence(self) -> float:
        return confidence(self.family, self.looks)

    @property
    def stopped_early(self) -> bool:
        return self.verdict in DECIDED and self.planned < max(self.looks, default=0)

    @cached_property
    def finished_pairs(self) -> dict[int, tuple[ReportedRun, ReportedRun]]:
        theirs = self.baseline.finished
        return {seed: (run, theirs[seed]) for seed, run in self.arm.finished.items() if seed in theirs}

    @cached_property
    def pairs(self) -> dict[int, tuple[ReportedRun, ReportedRun]]:
        """The pairs that count."""
        pairs = self.finished_pairs.items()
        return {seed: (ours, theirs) for seed, (ours, theirs) in pairs if is_pair(ours.result, theirs.result)}

    def by_seed(self, metric: str) -> dict[int, float]:
        return {
            seed: ours.metrics[metric] - theirs.metrics[metric]
            for seed, (ours, theirs) in self.pairs.items()
            if metric in ours.metrics and metric in theirs.metrics
        }

    def differences(self, metric: str) -> list[float]:
        return list(self.by_seed(metric).values())

    @cached_property
    def difference(self) -> Estimate:
        return estimate(self.differences(self.question.metric), self.family, self.looks)

    @cached_property
    def withheld(self) -> Withheld | None:
        arms = self.arm, self.baseline
        has_strays = any(run.status == "excluded" for arm in arms for run in arm.runs.values())
        return withheld(self.study, self.as_planned, {arm.key: arm.results for arm in arms}, has_strays)

    @property
    def verdict(self) -> str:
        gate = self.withheld
        return gate.verdict if gate else decide(self.difference, self.planned, self.question)

    @property
    def no_worse(self) -> bool:
        return not self.withheld and no_worse(self.difference, self.planned, self.question)

    def explore(self, metric: str) -> Estimate:
        """A plain 95% interval, for a metric that the plan did not name."""
        return estimate(self.differences(metric))


@dataclass(frozen=True)
class Finding:
    """The answer to one of the plan's questions."""

    question: Question
    heading: str  # of its group, such as `data=recall`
    ladder_heading: str  # the same without its rung
    baseline: str
    arms: list[Arm]  # the baseline first
    glossary: Glossary
    family: int  # how many comparisons the whole study makes
    looks: Looks
    study: Study
    as_planned: Question  # with the study's own names and margin
    untimed: str  # why the arms' times do not compare, if they do not

    def compare(self, arm: Arm, other: Arm) -> Comparison:
        return Comparison(arm, other, self.question, self.family, self.looks, self.study, self.as_planned)

    @property
    def where(self) -> str:
        """The words that name its group after an arm or a verb."""
        return self.heading and f" on {self.heading}"

    def why_withheld(self, cost: str) -> str:
        """Why this cost may enter no front, multiplier or choice."""
        return self.untimed if cost.endswith("_seconds") else ""

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """Each arm's comparison with the baseline, by label."""
        others = self.arms[1:] if self.arms and self.arms[0].label == self.baseline else []
        return {arm.label: self.compare(arm, self.arms[0]) for arm in others}

    @property
    def withheld(self) -> list[str]:
        return distinct(one.verdict for one in self.comparisons.values() if one.withheld)

    @cached_property
    def leaders(self) -> list[Arm]:
        """The arm of the best mean, and then those that it is not `better` than. All their runs finished."""
        metric, sign = self.question.metric, self.question.sign
        complete = [arm for arm in self.arms if arm.is_complete(metric)]
        ranked = sorted(complete, key=lambda arm: -sign * fmean(arm.scores(metric)))
        return ranked[:1] + [arm for arm in ranked[1:] if self.compare(ranked[0], arm).verdict != "better"]

    @cached_property
    def finished(self) -> list[ReportedRun]:
        return [run for arm in self.arms for run in arm.finished.values()]

    @cached_property
    def metrics(self) -> list[str]:
        return distinct(metric for run in self.finished for metric in run.metrics)

    @property
    def other_metrics(self) -> list[str]:
        """The other metrics of the same split as the plan's."""
        primary, validated = self.question.metric, self.question.metric.startswith("val/")
        return [one for one in self.metrics if one != primary and one.startswith("val/") == validated]

    @property
    def validation_metric(self) -> str | None:
        """The same score on validation, or else the same measure on the subset that validation takes."""
        metric = self.question.metric
        chosen_by = [stage.chosen_by for run in self.finished[:1] for stage in run.result.stages[-1:]]
        nearest = [f"{one.rpartition('/')[0]}/{metric.rpartition('/')[2]}" for one in chosen_by]
        candidates = [re.sub("^test/", "val/", metric), *nearest]
        return next((one for one in candidates if one.startswith("val/") and one in self.metrics), None)

    @property
    def axis_title(self) -> str:
        return self.glossary.axis_title(self.question.metric)

    @property
    def measure_title(self) -> str:
        return self.glossary.measure_title(self.question.metric)

    @property
    def metric_title(self) -> str:
        return self.glossary.metric_title(self.question.metric)

    @property
    def prespecified(self) -> bool | None:
        return all_known(comparison.prespecified for comparison in self.comparisons.values())

    def references(self, metric: str) -> dict[str, list[float]]:
        """Each simple method's score at each seed. All arms hold the same, so they are read from one."""
        runs = max((arm.finished.values() for arm in self.arms), key=len, default=())
        methods = (method for run in runs for method in run.result.baselines.items())
        return grouped(
            (printable(name), scores[metric]) for name, scores in methods if metric in finite(scores)
        )

    def reference_means(self, metric: str = "") -> dict[str, float]:
        return {
            name: fmean(scores) for name, scores in self.references(metric or self.question.metric).items()
        }

    @property
    def plan_error(self) -> str:
        """What the plan asks for that the runs cannot answer."""
        where, baseline = self.where, self.baseline
        if len(self.arms) > 1 and not self.comparisons:
            labels = ", ".join(arm.label for arm in self.arms)
            return f"The plan's baseline '{baseline}' is not among the arms{where}. Name one of: {labels}."
        if self.finished and self.question.metric not in self.metrics:
            choices = ", ".join(metric for metric in self.metrics if self.glossary.measure(metric))
            advice = f"Name one of: {choices}." if choices else "They hold no metric at all."
            return f"No finished run{where} holds the plan's metric '{self.question.metric}'. {advice}"
        return ""


def counted_as(cost: str) -> str:
    """The cost whose verification this one shares: training FLOPs and padded ones rest on `flops`."""
    return "flops" if cost in ("train_flops", "padded_flops") else cost


def distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def all_known(answers: Iterable[bool | None]) -> bool | None:
    found = set(answers)
    return False if False in found else None if None in found else True


def asked_instead(planned: Question, metric: str | None, glossary: Glossary) -> Question:
    if metric is None or (measure := glossary.measure(metric)) is glossary.measure(planned.metric):
        return replace(planned, metric=metric or planned.metric)
    if measure is None:
        raise InputError(
            f"The study does not say whether more {metric} is better. "
            f"Name a metric that ends in one of {', '.join(glossary.measures)}."
        )
    return replace(planned, metric=metric, direction=measure.direction, margin=measure.margin)


def overrides_of(study: Study, label: str) -> dict[str, str]:
    return {printable(key): printable(value) for key, value in study.factors.get(label, {}).items()}


def told_apart(names: Iterable[str]) -> dict[str, str]:
    """Each name as it is printed. Those that would look alike are quoted, with odd characters escaped."""
    looks = {name: " ".join(printable(name).split()) for name in names}
    counts = Counter(looks.values())
    return {name: ascii(name) if counts[look] > 1 else printable(name) for name, look in looks.items()}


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
    """Answer each of the plan's questions.

    `metric` and `baseline` replace the plan's, and `names` renames labels.
    """
    colours, glossary, questions = assign_colours(study), study.glossary, study.plan.questions
    family, looks = study.count_comparisons(), tuple(study.plan.looks or ())
    labels = told_apart(run.label for run in study.runs)
    shown, baseline = renamed(labels, names or {}), baseline or study.plan.baseline
    bys, rungs = told_apart(one.by for one in questions), told_apart(one.rung or "" for one in questions)
    stated = {one.by: heading_without_rung(study, one) for one in questions}
    headings = told_apart(stated.values())
    runs, tunings = with_step_times(study, load_runs(study)), load_tunings(study)
    groups = as_far_as_needed(study).arms()
    untimed = why_untimed(study, groups, runs)
    in_time = {pair.run: known for pair, known in prespecified_pairs(study).items()}

    findings = []
    for planned in questions:
        asked = asked_instead(planned, metric, glossary)
        as_planned = asked == planned and baseline == study.plan.baseline
        arms = [
            Arm(
                shown[label],
                labels[label],
                label,
                colours[label],
                {run.seed: runs[run] for run in sorted(seeds, key=lambda run: run.seed)},
                overrides_of(study, label),
                tunings.get((planned.group, label)),
                as_planned and all_known(in_time.get(run, True) for run in seeds),
            )
            for label, seeds in sorted(groups[planned.group].items(), key=lambda arm: arm[0] != baseline)
        ]
        rung, by_heading = rungs[planned.rung or ""], headings[stated[planned.by]]
        group = " ".join(filter(None, [bys[planned.by], rung]))
        question = replace(asked, group=group, metric=printable(asked.metric), rung=rung or None)
        heading = " ".join(filter(None, [by_heading, rung and f"rung={rung}"]))
        base = shown.get(baseline, printable(baseline))
        rest = glossary, family, looks, study, planned, untimed[planned.by]
        findings.append(Finding(question, heading, by_heading, base, arms, *rest))
    return findings
