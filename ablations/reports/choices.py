"""`plan.choose`: the arm that validation picks, and whether test bears it out."""

import re
import shlex
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ablations.reports.findings import Arm, Finding, distinct
from ablations.reports.tables import cost_text
from ablations.reports.wording import Mark, cost_of, if_late, listing, to_be
from ablations.store.study import Study
from ablations.studies.statistics import MAX_SEEDS, MIN_SEEDS, NO_VERDICT, seeds_needed


@dataclass(frozen=True)
class Choice:
    finding: Finding  # on test
    rule: str
    cost: str
    arm: Arm | None = None
    reason: str = ""  # why there is no arm
    metric: str = ""  # of validation
    close: list[Arm] = field(default_factory=list)  # that cannot be told from the best
    left_out: list[Arm] = field(default_factory=list)  # for want of a run, or of the cost
    # Cheaper arms that more seeds might qualify, by label, with how many. None if that is over MAX_SEEDS.
    undecided: dict[str, int | None] = field(default_factory=dict)

    @property
    def objection(self) -> str:
        """Why test does not confirm it."""
        finding, arm = self.finding, self.arm
        if arm is None:
            return self.reason
        if (comparison := finding.comparisons.get(arm.label)) and not comparison.no_worse:
            if comparison.verdict in NO_VERDICT:
                return f"its verdict is '{comparison.verdict}'"
            return f"its interval against {finding.baseline} reaches past the margin"
        rivals = [one for one in finding.arms if one is not arm]
        for rival in rivals:
            if gate := finding.compare(rival, arm).withheld:
                return f"its comparison with {rival.label} is {gate.verdict}"
            if not rival.is_complete(finding.question.metric):
                return f"{rival.label} is incomplete"
        if self.rule == "best":
            verdicts = {one.label: finding.compare(one, arm).verdict for one in rivals}
            if ahead := [label for label, verdict in verdicts.items() if verdict == "better"]:
                return f"{listing(ahead)} {to_be(ahead)} better there"
            if set(verdicts.values()) == {"too few seeds"}:
                return "there are too few seeds"
        return ""

    @property
    def seeds_needed(self) -> int | None:
        return min(filter(None, self.undecided.values()), default=None)

    @property
    def overrides(self) -> str:
        """The overrides that make the chosen arm, quoted for a shell."""
        if self.arm is None:
            return ""
        # A search's value takes the place of the one that it began with.
        tuned = {key: repr(values[0]) for key, values in self.arm.chosen.items() if len(values) == 1}
        return shlex.join(f"{key}={value}" for key, value in (self.arm.overrides | tuned).items())


def on_validation(finding: Finding, metric: str, seeds: list[int]) -> Finding:
    arms = [
        replace(arm, runs={seed: run for seed, run in arm.runs.items() if seed in seeds})
        for arm in finding.arms
    ]
    return replace(finding, question=replace(finding.question, metric=metric), arms=arms, looks=())


def choose(finding: Finding, rule: str, cost: str, seeds: list[int]) -> Choice:
    """Choose an arm by `rule`, on validation alone."""
    choice, tested = Choice(finding, rule, cost), {arm.label: arm for arm in finding.arms}
    if not (metric := finding.validation_metric):
        return replace(choice, reason=f"no finished run holds {finding.measure_title} on validation")
    validated = on_validation(finding, metric, seeds)
    complete = [arm for arm in validated.arms if arm.is_complete(metric)]
    costs = {arm.label: spent for arm in complete if (spent := arm.cost(cost)) is not None}
    eligible = {arm.label for arm in complete} if rule == "best" else costs.keys()
    left_out = [arm for arm in finding.arms if arm.label not in eligible]
    choice = replace(choice, metric=metric, left_out=left_out)
    if not complete:
        return replace(choice, reason="no arm has finished all of its runs")
    if rule == "best":
        best, *close = (tested[arm.label] for arm in validated.leaders)
        return replace(choice, arm=best, close=close)
    if cause := finding.why_withheld(cost):
        return replace(choice, reason=cause)
    if complete[0].label != finding.baseline:
        return replace(choice, reason=f"not all runs of {finding.baseline} have finished")
    if finding.baseline not in costs:
        known = ", ".join(distinct(name for run in complete[0].finished.values() for name in run.costs))
        return replace(choice, reason=f"{finding.baseline} has no cost '{cost}', but only: {known or 'none'}")

    question, comparisons = validated.question, validated.comparisons
    qualified = [arm for arm in complete[1:] if arm.label in costs and comparisons[arm.label].no_worse]
    cheapest = min(
        [complete[0], *qualified],
        key=lambda arm: (costs[arm.label], -question.sign * fmean(arm.scores(metric))),
    )
    undecided = {}
    for label in (label for label, spent in costs.items() if spent < costs[cheapest.label]):
        difference = comparisons[label].difference
        if difference.n and (room := question.margin + question.sign * (difference.mean or 0)) > 0:
            std = difference.deviation if difference.n >= MIN_SEEDS else None
            needed = seeds_needed(room, std, validated.family) if std else MIN_SEEDS
            undecided[label] = needed and max(needed, difference.n + 1)
    return replace(choice, arm=tested[cheapest.label], undecided=undecided)


def choices_of(study: Study, findings: list[Finding]) -> list[Choice]:
    """The choice of each group and rung.

    With looks, only the first look's seeds choose, since test scores decide on the rest.
    """
    plan, seeds = study.plan, list(dict.fromkeys(run.seed for run in study.runs))
    return [
        choose(finding, plan.choose, plan.cost or "flops", seeds[: plan.looks[0]] if plan.looks else seeds)
        for finding in findings
        if plan.choose and not finding.plan_error and not finding.question.metric.startswith("val/")
    ]


def costs_beside(arm: Arm, finding: Finding, cost: str) -> str:
    """The cost that chose the arm and its measured step time, each against the baseline's."""
    return " ".join(
        f"{cost_of(name).title}: {ours} against {theirs}."
        for name in distinct([cost, "step_seconds"])
        if not finding.why_withheld(name)
        if (ours := cost_text(arm, name)) and (theirs := cost_text(finding.arms[0], name))
    )


def merit(choice: Choice, arm: Arm, mark: Mark) -> str:
    finding, title = choice.finding, choice.finding.glossary.metric_title(choice.metric)
    if choice.rule == "best":
        return f"it has the best {title}"
    cost = re.sub("^[A-Z][a-z]", lambda start: start[0].lower(), cost_of(choice.cost).title)
    if arm.label == finding.baseline:
        return f"no arm that is cheaper in {cost} is shown to be no worse on {title}"
    return f"it is the cheapest arm, in {cost}, that is no worse than {mark(finding.baseline)} on {title}"


def choice_sentence(choice: Choice, mark: Mark = str) -> str:
    finding, arm = choice.finding, choice.arm
    lead = finding.heading and f"{finding.heading}: "
    if arm is None:
        return f"{lead}There is no choice, since {choice.reason}."
    name, why = mark(arm.label) + (choice.overrides and f" ({choice.overrides})"), merit(choice, arm, mark)
    late = if_late(finding)
    if objection := choice.objection:
        return f"{lead}Validation picks {name}: {why}; but test does not confirm it, since {objection}{late}."
    if choice.rule == "cheapest" and arm.label == finding.baseline:
        return f"{lead}Keep {name}: {why}{late}."
    return f"{lead}Choose {name}: {why}, and test confirms it{late}."


def choice_remarks(choice: Choice, mark: Mark = str) -> str:
    """What follows the choice: its costs, and the arms that came close or had no chance."""
    finding, arm, remarks = choice.finding, choice.arm, []
    if arm is None:
        return ""
    if choice.rule == "cheapest" and arm.label != finding.baseline:
        remarks.append(costs_beside(arm, finding, choice.cost))
    if choice.close:
        remarks.append(f"Validation cannot tell it from {listing(mark(one.label) for one in choice.close)}.")
    if choice.undecided:
        about = "about" if len(finding.arms[0].runs) >= MIN_SEEDS else "at least"  # no spread is known
        count = f"{about} {choice.seeds_needed:,}" if choice.seeds_needed else f"over {MAX_SEEDS:,}"
        remarks.append(
            f"The seeds are too few to qualify {listing(map(mark, choice.undecided))}, at less cost: a new "
            f"study needs {count} seeds{' for the first of them to do so' * (len(choice.undecided) > 1)}."
        )
    if choice.left_out:
        lack = "a run" if choice.rule == "best" else "a run or that cost"
        names = listing(mark(one.label) for one in choice.left_out)
        remarks.append(f"Left out, for want of {lack}: {names}.")
    return " ".join([*[f"{finding.heading}:"] * bool(remarks and finding.heading), *remarks])


def choice_entry(choice: Choice) -> dict[str, Any]:
    return {
        "group": choice.finding.question.by,
        "rung": choice.finding.question.rung,
        "rule": choice.rule,
        "arm": choice.arm and choice.arm.name,
        "confirmed": not choice.objection,
        "close": [arm.name for arm in choice.close],
        "overrides": choice.overrides,
        "seeds_needed": choice.seeds_needed,
    }
