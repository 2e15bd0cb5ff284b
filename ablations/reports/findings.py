"""Runs gathered into arms, and arms paired by seed with the baseline."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from ablations.config.glossary import Glossary
from ablations.console import printable
from ablations.errors import InputError
from ablations.reports.colours import assign_colours
from ablations.reports.reading import ReportedRun, finite, glossary_of, load_runs
from ablations.store.result import Fingerprints
from ablations.store.study import Question, Study
from ablations.studies.looks import as_far_as_needed
from ablations.studies.pairing import is_pair
from ablations.studies.prespecification import prespecified_pairs
from ablations.studies.statistics import Estimate, Looks, confidence, decide, estimate


@dataclass(frozen=True)
class Arm:
    label: str
    colour: str
    runs: dict[int, ReportedRun]  # by seed

    @cached_property
    def finished(self) -> dict[int, ReportedRun]:
        return {seed: run for seed, run in self.runs.items() if run.finished}

    def scores(self, metric: str) -> list[float]:
        return [run.metrics[metric] for run in self.finished.values() if metric in run.metrics]

    @cached_property
    def unverified_costs(self) -> list[str]:
        return distinct(name for run in self.finished.values() for name in run.result.unverified_costs)

    def cost_mark(self, name: str) -> str:
        """How far an unverified cost can be trusted."""
        stated = all(name in run.result.stated_costs for run in self.finished.values())
        return "stated" if stated else "unverified"

    def cost(self, name: str) -> float | None:
        values = [run.costs[name] for run in self.finished.values() if name in run.costs]
        return median(values) if values else None


@dataclass(frozen=True)
class Comparison:
    arm: Arm
    baseline: Arm
    question: Question
    family: int  # how many comparisons the whole study makes
    looks: Looks
    prespecified: (
        bool | None
    )  # whether it was planned before its scores were known; None if nobody recorded it

    @property
    def planned(self) -> int:
        ours, theirs = self.arm.runs.keys(), self.baseline.runs.keys()
        return len(ours & theirs if self.looks else ours | theirs)  # one of the two may have stopped first

    @property
    def confidence(self) -> float:
        return confidence(self.family, self.looks)

    @property
    def stopped_early(self) -> bool:
        return self.verdict in ("better", "worse", "equivalent") and self.planned < max(self.looks, default=0)

    @cached_property
    def finished_pairs(self) -> dict[int, tuple[ReportedRun, ReportedRun]]:
        theirs = self.baseline.finished
        return {seed: (run, theirs[seed]) for seed, run in self.arm.finished.items() if seed in theirs}

    @cached_property
    def fingerprints(self) -> dict[int, tuple[Fingerprints, Fingerprints]]:
        pairs = self.finished_pairs.items()
        return {
            seed: (ours.result.fingerprints, theirs.result.fingerprints) for seed, (ours, theirs) in pairs
        }

    @cached_property
    def pairs(self) -> dict[int, tuple[ReportedRun, ReportedRun]]:
        """The pairs that count."""
        pairs = self.finished_pairs.items()
        return {seed: (ours, theirs) for seed, (ours, theirs) in pairs if is_pair(ours.result, theirs.result)}

    def differences(self, metric: str) -> list[float]:
        held = [pair for pair in self.pairs.values() if all(metric in run.metrics for run in pair)]
        return [ours.metrics[metric] - theirs.metrics[metric] for ours, theirs in held]

    @cached_property
    def difference(self) -> Estimate:
        return estimate(self.differences(self.question.metric), self.family, self.looks)

    @property
    def verdict(self) -> str:
        return decide(self.difference, self.planned, self.question)

    def explore(self, metric: str) -> Estimate:
        """A plain 95% interval, for a metric that the plan did not name."""
        return estimate(self.differences(metric))


@dataclass(frozen=True)
class Finding:
    """The answer to one of the plan's questions."""

    question: Question
    heading: str  # of its group, such as `data=recall`
    baseline: str
    arms: list[Arm]  # the baseline first
    comparisons: dict[str, Comparison]  # by label
    glossary: Glossary

    @cached_property
    def finished(self) -> list[ReportedRun]:
        return [run for arm in self.arms for run in arm.finished.values()]

    @cached_property
    def metrics(self) -> list[str]:
        return distinct(metric for run in self.finished for metric in run.metrics)

    @property
    def other_metrics(self) -> list[str]:
        return [metric for metric in self.metrics if metric != self.question.metric]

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
        """Each simple method's scores, one for each seed. All arms hold the same ones, so one arm speaks."""
        scores: dict[str, list[float]] = {}
        for run in max((arm.finished.values() for arm in self.arms), key=len, default=()):
            for name, metrics in run.result.baselines.items():
                if metric in finite(metrics):
                    scores.setdefault(printable(name), []).append(metrics[metric])
        return scores

    @property
    def plan_error(self) -> str:
        """What the plan asks for that the runs cannot answer."""
        where = f" on {self.heading}" if self.heading else ""
        if len(self.arms) > 1 and not self.comparisons:
            labels = ", ".join(arm.label for arm in self.arms)
            return (
                f"The plan's baseline '{self.baseline}' is not among the arms{where}. Name one of: {labels}."
            )
        if self.finished and self.question.metric not in self.metrics:
            choices = ", ".join(metric for metric in self.metrics if self.glossary.measure(metric))
            advice = f"Name one of: {choices}." if choices else "They hold no metric at all."
            return f"No finished run{where} holds the plan's metric '{self.question.metric}'. {advice}"
        return ""


def distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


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
    return Question(planned.group, metric, measure.direction, measure.margin)


def analyse(study: Study, metric: str | None = None, baseline: str | None = None) -> list[Finding]:
    """`metric` and `baseline` take the place of the plan's."""
    colours, glossary, planned_in_time = assign_colours(study), glossary_of(study), prespecified_pairs(study)
    family, looks = study.count_comparisons(), tuple(study.plan.looks or ())
    runs, baseline = load_runs(study), baseline or study.plan.baseline
    groups = as_far_as_needed(study).arms()
    in_time = {pair.run: known for pair, known in planned_in_time.items()}

    findings = []
    for planned in study.plan.questions:
        places, asked = groups[planned.group], asked_instead(planned, metric, glossary)
        question = replace(asked, group=printable(asked.group), metric=printable(asked.metric))
        as_planned = asked == planned and baseline == study.plan.baseline
        arms, comparisons = [], {}
        for label in sorted(places, key=lambda label: label != baseline):
            by_seed = {
                place.seed: runs[place] for place in sorted(places[label], key=lambda place: place.seed)
            }
            arms.append(Arm(printable(label), colours[label], by_seed))
            if baseline in places and label != baseline:
                prespecified = as_planned and all_known(in_time.get(place, True) for place in places[label])
                comparisons[arms[-1].label] = Comparison(
                    arms[-1], arms[0], question, family, looks, prespecified
                )
        heading = printable(study.heading(planned.group))
        findings.append(Finding(question, heading, printable(baseline), arms, comparisons, glossary))
    return findings
