"""All that a report says of a study, before it is put into any form."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ablations.reports import audit
from ablations.reports.cautions import all_cautions
from ablations.reports.choices import Choice, choice_entry, choice_remarks, choice_sentence, choices_of
from ablations.reports.findings import Comparison, Finding
from ablations.reports.ladders import Ladder, ladder_sentences, ladders_of, multiplier_entries, trend_entries
from ablations.reports.tuning import tuning_entries
from ablations.reports.wording import Mark, headline, outlook
from ablations.store.study import Check, Study
from ablations.studies.statistics import Estimate


@dataclass(frozen=True)
class Analysis:
    study: Study
    findings: list[Finding]

    @cached_property
    def ladders(self) -> list[Ladder]:
        return ladders_of(self.findings)

    @cached_property
    def choices(self) -> list[Choice]:
        return choices_of(self.study, self.findings)

    @cached_property
    def verification(self) -> list[Check]:
        return audit.verify(self.study, self.findings)

    @cached_property
    def cautions(self) -> list[str]:
        return all_cautions(self.study, self.findings, self.verification)

    @cached_property
    def final_choices(self) -> list[Choice]:
        """The choices to open with. Of a ladder, that is only the one on its last rung."""
        lower = [finding.question for ladder in self.ladders for finding in ladder.rungs[:-1]]
        return [choice for choice in self.choices if choice.finding.question not in lower]

    def openings(self, mark: Mark = str) -> list[str]:
        """The sentences that a report opens with: each choice, and then each arm's climb of a ladder."""
        return [
            *(choice_sentence(choice, mark) for choice in self.final_choices),
            *(sentence for ladder in self.ladders for sentence in ladder_sentences(ladder, mark)),
        ]

    def remarks(self, mark: Mark = str) -> list[str]:
        return list(filter(None, (choice_remarks(choice, mark) for choice in self.final_choices)))

    def record(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        findings = self.findings
        return {
            "study": self.study.name,
            "command": self.study.command,
            "openings": self.openings() + self.remarks(),
            "verdicts": [headline(finding) for finding in findings],
            "comparisons": [
                {
                    **describe(comparison, finding.question.metric, comparison.difference),
                    "verdict": comparison.verdict,
                    **({"cause": comparison.withheld.cause} if comparison.withheld else {}),
                    "no_worse": comparison.no_worse,
                    "planned": comparison.planned,
                    "confidence": comparison.confidence,
                    "prespecified": comparison.prespecified,
                    **({"stopped_early": comparison.stopped_early} if comparison.looks else {}),
                    **outlook(comparison),
                }
                for finding in findings
                for comparison in finding.comparisons.values()
            ],
            "tuning": tuning_entries(findings),
            "trends": [entry for ladder in self.ladders for entry in trend_entries(ladder)],
            "multipliers": [entry for ladder in self.ladders for entry in multiplier_entries(ladder)],
            "choices": list(map(choice_entry, self.choices)),
            "exploratory": [
                describe(comparison, metric, comparison.explore(metric))
                for finding in findings
                for metrics in [finding.other_metrics]
                for comparison in finding.comparisons.values()
                for metric in metrics
            ],
            "runs": [
                {
                    "group": finding.question.by,
                    "rung": finding.question.rung,
                    "arm": arm.name,
                    "seed": seed,
                    "status": run.status,
                    "cause": run.cause,
                    "score": run.metrics.get(finding.question.metric),
                }
                for finding in findings
                for arm in finding.arms
                for seed, run in arm.runs.items()
            ],
            "verification": [asdict(check) for check in self.verification],
            "cautions": self.cautions,
        }


def describe(comparison: Comparison, metric: str, difference: Estimate) -> dict[str, Any]:
    return {
        "group": comparison.question.by,
        "rung": comparison.question.rung,
        "arm": comparison.arm.name,
        "baseline": comparison.baseline.name,
        "metric": metric,
        **vars(difference),
    }
