"""Which plots a report has, and their names in `figures/`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ablations.reports import factors, plots
from ablations.reports.analysis import Analysis
from ablations.reports.figures import Drawing
from ablations.reports.findings import Finding

# Beyond these the page would be slow to make and too long to read.
MAX_DETAILED = 6
MAX_SEARCHES = 18
PLOTTED_COSTS = ["parameters", "flops", "step_seconds", "peak_memory_bytes"]


def details(finding: Finding) -> dict[str, Iterable[Drawing]]:
    """The plots that only the first findings have, by the section of the page."""
    plan = finding.study.plan
    chosen = [plan.cost or "flops"] if plan.choose == "cheapest" else []  # its front answers "which value?"
    return {
        "scores": plots.scores(finding),
        "confusion": plots.confusion(finding),
        "factors": [*factors.over_settings(finding), *factors.fronts(finding, chosen)],
        "curves": plots.curves(finding),
        "inside": plots.inside(finding),
        "costs": factors.fronts(finding, [cost for cost in PLOTTED_COSTS if cost not in chosen]),
        "series": plots.series(finding),
    }


class Gallery:
    def __init__(self, analysis: Analysis) -> None:
        findings, ladders = analysis.findings, analysis.ladders
        # By the heading of a finding or a ladder, or "" for the whole study, and by the section of the page.
        self.sections: dict[tuple[str, str], list[Drawing]] = defaultdict(list)
        self.names: dict[Drawing, str] = {}
        self.detailed = ([ladder.reached for ladder in ladders] or findings)[:MAX_DETAILED]
        searched = [one for one in findings if any(tuning.scores for tuning in one.tunings.values())]
        if not ladders:
            self.add("", "groups", lines := list(factors.over_groups(findings, PLOTTED_COSTS[1:])))
            self.add("", "overview", [] if lines else factors.overview(findings))
        for ladder in ladders:
            self.add(ladder.heading, "ladder", factors.over_rungs(ladder))
        for finding in findings:
            self.add(finding.heading, "differences", plots.differences(finding))
            if finding in searched[:MAX_SEARCHES]:
                self.add(finding.heading, "search", [Drawing("Tuning", plots.draw_search, finding)])
            for section, drawings in details(finding).items() if finding in self.detailed else ():
                self.add(finding.heading, section, drawings)

    def add(self, heading: str, section: str, drawings: Iterable[Drawing]) -> None:
        """Add plots to a section, and name each after the heading and its title."""
        for drawing in drawings:
            name = "-".join(re.findall(r"[a-z0-9]+", f"{heading[-80:]} {drawing.title[:80]}".lower()))
            alike = sum(other.partition("_")[0] == name for other in self.names.values())
            self.names[drawing] = f"{name}_{alike + 1}" if alike else name
            self.sections[heading, section].append(drawing)
