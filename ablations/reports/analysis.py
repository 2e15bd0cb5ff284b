"""All that a report says of a study, before it is put into any form."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ablations.grouping import grouped
from ablations.reports import audit
from ablations.reports.choices import choose
from ablations.reports.findings import Arm, Finding
from ablations.reports.ladders import Ladder, ladders_of
from ablations.reports.tables import tabulate, tabulate_tuning
from ablations.reports.verdicts import headline, outlook
from ablations.reports.warnings import all_warnings
from ablations.reports.wording import headed, plain
from ablations.store.study import Study
from ablations.studies.statistics import confidence, estimate

LISTS = ("comparisons", "tuning", "trends", "multipliers", "choices", "exploratory", "runs")  # of report.json

Entries = Iterator[tuple[str, dict[str, Any]]]  # one of `LISTS`, and an entry of it


class Analysis:
    def __init__(self, study: Study, findings: list[Finding]) -> None:
        self.study, self.findings, self.ladders = study, findings, ladders_of(findings)
        self.verification = audit.verify(study, findings)
        self.warnings = all_warnings(study, findings, self.verification)
        self.tables = {finding: tabulate(finding) for finding in findings}
        self.tuning_table = tabulate_tuning(findings)
        tested = [one for one in findings if not one.plan_error and not one.metric.startswith("val/")]
        self.choices = list(map(choose, tested)) if study.plan.choose else []

        # The report opens with each choice, of a ladder only that on its last rung, and then each climb.
        lower = [rung for ladder in self.ladders for rung in ladder.rungs[:-1]]
        self.final_choices = final = [one for one in self.choices if one.finding not in lower]
        self.openings = [choice.sentence for choice in final]
        self.openings += [sentence for ladder in self.ladders for sentence in ladder.openings()]
        self.remarks = [headed(one.finding.heading, " ".join(one.remarks)) for one in final if one.remarks]
        self.headlines = list(map(headline, findings))

    def record(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        entries = [entry for finding in self.findings for entry in finding_entries(finding)]
        entries += [entry for ladder in self.ladders for entry in ladder_entries(ladder)]
        for one in self.choices:
            facts = {key: getattr(one, key) for key in ("rule", "confirmed", "overrides", "seeds_needed")}
            close = [arm.name for arm in one.close]
            entries.append(("choices", identify(one.finding, one.arm) | facts | {"close": close}))
        lists = grouped(entries)
        return {
            "study": self.study.name,
            "command": self.study.command,
            "openings": list(map(plain, self.openings + self.remarks)),
            "verdicts": list(map(plain, self.headlines)),
            **{name: lists.get(name, []) for name in LISTS},
            "verification": [asdict(check) for check in self.verification],
            "cautions": self.warnings,
        }


def identify(finding: Finding, arm: Arm | None) -> dict[str, Any]:
    return {"group": finding.question.by, "rung": finding.question.rung, "arm": arm and arm.name}


def finding_entries(finding: Finding) -> Entries:
    for one in finding.comparisons.values():
        pair = identify(finding, one.arm) | {"baseline": one.baseline.name}
        verdict = {
            "verdict": one.verdict,
            **({"cause": one.cause} if one.cause else {}),
            "no_worse": one.no_worse,
            "planned": one.planned,
            "confidence": confidence(finding.family, finding.looks),
            "prespecified": one.arm.prespecified,
            **({"stopped_early": one.stopped_early} if finding.looks else {}),
        }
        yield "comparisons", pair | {"metric": finding.metric} | vars(one.difference) | verdict | outlook(one)
        for metric in finding.other_metrics:
            yield "exploratory", pair | {"metric": metric} | vars(estimate(one.by_seed(metric).values()))
    for arm in finding.arms:
        for seed, run in arm.runs.items():
            state = {"seed": seed, "status": run.status, "cause": run.cause}
            yield "runs", identify(finding, arm) | state | {"score": run.metrics.get(finding.metric)}
        if tuning := arm.tuning:
            search = {
                "key": tuning.key,
                "tried": [trial.value for trial in tuning.trials],
                "scores": [trial.score for trial in tuning.trials],
                "chosen": tuning.search.chosen,
                "at_edge": tuning.search.at_edge,
                "steps": tuning.steps,
                "seconds": tuning.seconds,
            }
            yield "tuning", identify(finding, arm) | search


def ladder_entries(ladder: Ladder) -> Entries:
    for climb in ladder.climbs.values():
        pair = {"group": ladder.top.question.by, "arm": climb.arm.name, "baseline": climb.baseline.name}
        change = {key: getattr(climb.change, key) for key in ("mean", "low", "high")}
        yield "trends", pair | {"trend": climb.trend} | change
        for cost, multipliers in climb.multipliers.items():
            name, unsteady = "flops" if cost == "train_flops" else cost, bool(ladder.top.why_withheld(cost))
            for rung, multiplier in zip(ladder.rungs, multipliers, strict=True):
                facts = {"cost": name, **asdict(multiplier), "unsteady": unsteady}
                yield "multipliers", identify(rung, climb.arm) | facts
