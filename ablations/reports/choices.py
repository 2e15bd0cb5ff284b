"""`plan.choose`: the arm that validation picks, and whether test bears it out."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ablations.console import listing
from ablations.grouping import distinct
from ablations.reports.findings import Arm, Comparison, Finding
from ablations.reports.tables import cost_text
from ablations.reports.verdicts import about
from ablations.reports.wording import cost_of, headed, named
from ablations.studies.statistics import MIN_SEEDS, NO_VERDICT, seeds_needed


@dataclass
class Choice:
    finding: Finding  # on test
    reason: str  # why validation picks this arm, or none
    label: str | None = None
    remarks: Sequence[str] = ()
    close: Sequence[Arm] = ()  # that cannot be told from the best
    seeds_needed: int | None = None  # for a cheaper arm to qualify

    def __post_init__(self) -> None:
        finding, self.rule = self.finding, self.finding.study.plan.choose
        self.arm = arm = next((arm for arm in finding.arms if arm.label == self.label), None)
        self.confirmed, self.overrides, sentence = False, "", f"There is no choice, since {self.reason}."
        if arm:
            # A search's value takes the place of the one that it began with.
            tuned = {key: repr(values[0]) for key, values in arm.chosen.items() if len(values) == 1}
            self.overrides = shlex.join(f"{key}={value}" for key, value in (arm.overrides | tuned).items())
            self.confirmed = not (objection := why_unconfirmed(finding, arm))
            pick = f"{named(arm.label)}{self.overrides and f' ({self.overrides})'}: {self.reason}"
            if objection:
                sentence = f"Validation picks {pick}; but test does not confirm it, since {objection}"
            elif self.rule == "cheapest" and arm.label == finding.baseline:
                sentence = f"Keep {pick}"
            else:
                sentence = f"Choose {pick}, and test confirms it"
            sentence += f"{finding.if_late}."
        self.sentence = headed(finding.heading, sentence)


def why_unconfirmed(finding: Finding, arm: Arm) -> str:
    if (comparison := finding.comparisons.get(arm.label)) and not comparison.no_worse:
        if comparison.verdict in NO_VERDICT:
            return f"its verdict is '{comparison.verdict}'"
        return f"its interval against {finding.baseline} reaches past the margin"
    rivals = [Comparison(finding, rival, arm) for rival in finding.arms if rival is not arm]
    for rival in rivals:
        if rival.cause:
            return f"its comparison with {rival.arm.label} is {rival.verdict}"
        if not rival.arm.is_complete(finding.metric):
            return f"{rival.arm.label} is incomplete"
    if finding.study.plan.choose == "best":
        if ahead := [rival.arm.label for rival in rivals if rival.verdict == "better"]:
            return f"{listing(ahead)} {'are' if ahead[1:] else 'is'} better there"
        if {rival.verdict for rival in rivals} == {"too few seeds"}:
            return "there are too few seeds"
    return ""


def on_validation(finding: Finding) -> Finding | None:
    """The finding by its score on validation, or else by its measure on the subset that validation takes.

    With looks, only the first look's seeds count, since test scores decide on the rest.
    """
    chosen_by = [stage.chosen_by for run in finding.finished[:1] for stage in run.result.stages[-1:]]
    nearest = [f"{one.rpartition('/')[0]}/{finding.metric.rpartition('/')[2]}" for one in chosen_by]
    seeds = distinct(run.seed for run in finding.study.runs)[: finding.looks[0] if finding.looks else None]
    arms = [replace(arm, runs={s: run for s, run in arm.runs.items() if s in seeds}) for arm in finding.arms]
    for metric in re.sub("^test/", "val/", finding.metric), *nearest:
        if metric.startswith("val/") and metric in finding.metrics:
            return replace(finding, question=replace(finding.question, metric=metric), arms=arms, looks=())
    return None


def choose(finding: Finding) -> Choice:
    """Choose an arm by the plan's rule, on validation alone."""
    if not (validated := on_validation(finding)):
        measure = finding.glossary.measure_title(finding.metric)
        return Choice(finding, f"no finished run holds {measure} on validation")
    if not (complete := [arm for arm in validated.arms if arm.is_complete(validated.metric)]):
        return Choice(finding, "no arm has finished all of its runs")
    if finding.study.plan.choose == "cheapest":
        return choose_cheapest(finding, validated, complete)
    best, *close = validated.leaders()
    remarks = [f"Validation cannot tell it from {named(*(arm.label for arm in close))}."] if close else []
    if left_out := [arm.label for arm in validated.arms if arm not in complete]:
        remarks.append(f"Left out, for want of a run: {named(*left_out)}.")
    return Choice(finding, f"it has the best {validated.metric_title}", best.label, remarks, close)


def choose_cheapest(finding: Finding, validated: Finding, complete: list[Arm]) -> Choice:
    cost, baseline, comparisons = finding.study.plan.cost or "flops", finding.baseline, validated.comparisons
    costs = {arm.label: spent for arm in complete if (spent := arm.cost(cost)) is not None}
    if cause := finding.why_withheld(cost):
        return Choice(finding, cause)
    if complete[0].label != baseline:
        return Choice(finding, f"not all runs of {baseline} have finished")
    if baseline not in costs:
        known = ", ".join(distinct(name for run in complete[0].finished.values() for name in run.costs))
        return Choice(finding, f"{baseline} has no cost '{cost}', but only: {known or 'none'}")
    means = {arm.label: validated.sign * fmean(arm.scores(validated.metric)) for arm in complete}
    qualified = [label for label in costs if label == baseline or comparisons[label].no_worse]
    label, remarks = min(qualified, key=lambda label: (costs[label], -means[label])), []

    unit = re.sub("^[A-Z][a-z]", lambda start: start[0].lower(), cost_of(cost).title)
    reason = f"no arm that is cheaper in {unit} is shown to be no worse"
    if tested := finding.comparisons.get(label):
        reason = f"it is the cheapest arm, in {unit}, that is no worse than {named(baseline)}"
        for name in distinct([cost, "step_seconds"]):
            ours, theirs = cost_text(tested.arm, name), cost_text(tested.baseline, name)
            if ours and theirs and not finding.why_withheld(name):
                remarks.append(f"{cost_of(name).title}: {ours} against {theirs}.")
    undecided = seeds_to_qualify([comparisons[other] for other in costs if costs[other] < costs[label]])
    fewest = min(filter(None, undecided.values()), default=None)
    if undecided:
        no_spread = len(finding.arms[0].runs) < MIN_SEEDS
        remarks.append(
            f"The seeds are too few to qualify {named(*undecided)}, at less cost: a new study needs "
            f"{f'at least {fewest}' if no_spread else about(fewest)} seeds"
            f"{' for the first of them to do so' if len(undecided) > 1 else ''}."
        )
    if left_out := [arm.label for arm in finding.arms if arm.label not in costs]:
        remarks.append(f"Left out, for want of a run or that cost: {named(*left_out)}.")
    return Choice(finding, f"{reason} on {validated.metric_title}", label, remarks, seeds_needed=fewest)


def seeds_to_qualify(cheaper: list[Comparison]) -> dict[str, int | None]:
    """The arms that more seeds might show to be no worse, with how many. None if that is over `MAX_SEEDS`."""
    undecided = {}
    for one in cheaper:
        difference, finding = one.difference, one.finding
        if difference.n and (room := finding.question.margin + finding.sign * (difference.mean or 0)) > 0:
            std = difference.deviation if difference.n >= MIN_SEEDS else None
            needed = seeds_needed(room, std, finding.family) if std else MIN_SEEDS
            undecided[one.arm.label] = needed and max(needed, difference.n + 1)
    return undecided
