"""Which pictures a report has, and their files in `figures/`."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ablations.console import printable
from ablations.reports import charts, factors, figures, ladders, overview, plots, tuning
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding, distinct
from ablations.reports.reading import CurveName
from ablations.reports.wording import cost_of
from ablations.store.curves import EFFECTIVE_RANK, GRADIENT_NORM
from ablations.store.files import atomically

# Beyond these the page would be slow to make and too long to read.
MAX_DETAILED = 6
MAX_SEARCHES = 18
MAX_PREDICTIONS = 12
PLOTTED_COSTS = ("parameters", "flops", "step_seconds", "peak_memory_bytes")


class Picture(NamedTuple):
    title: str
    source: str
    plot: figures.Plot | None = None


def embed(title: str, image: figures.Plot | bytes) -> Picture:
    """A plot, or the bytes of a PNG, as a picture inside the page."""
    if isinstance(image, bytes):
        return Picture(title, f"data:image/png;base64,{base64.b64encode(image).decode()}")
    return Picture(title, f"data:image/svg+xml;base64,{base64.b64encode(image.svg).decode()}", image)


class Drawing:
    """A plot, which is drawn when it is first needed. The arguments are those of `figures.build`."""

    def __init__(self, title: str, draw: Callable[..., None], *arguments: object, **layout: Any) -> None:
        self.title, self.draw, self.arguments, self.layout = title, draw, arguments, layout

    @cached_property
    def plot(self) -> figures.Plot:
        return figures.render(self.draw, *self.arguments, **self.layout)

    @property
    def source(self) -> str:
        return embed(self.title, self.plot).source

    @property
    def is_wide(self) -> bool:
        return self.layout.get("size", [0])[0] > 7

    def figure(self) -> Figure:
        """A Matplotlib figure for the user to restyle. It lays itself out anew whenever it is drawn."""
        figure = figures.build(self.draw, *self.arguments, **self.layout)
        figure.set_layout_engine("constrained")
        return figure


@dataclass
class Gallery:
    """The pictures of one finding."""

    heading: str
    is_detailed: bool
    differences: Drawing | None = None
    search: Drawing | None = None
    factors: list[Drawing] = field(default_factory=list)
    scores: Drawing | None = None
    subsets: dict[str, str] = field(default_factory=dict)  # what `scores` shows
    curves: list[Drawing] = field(default_factory=list)
    inside: list[Drawing] = field(default_factory=list)
    costs: list[Drawing] = field(default_factory=list)
    series: list[Drawing] = field(default_factory=list)  # the task's
    captions: list[str] = field(default_factory=list)  # of `series`
    confusion: Drawing | None = None
    predictions: list[Picture] = field(default_factory=list)

    @property
    def plots(self) -> list[Drawing]:
        single = filter(None, [self.differences, self.search, self.scores, self.confusion])
        return [*single, *self.factors, *self.curves, *self.inside, *self.costs, *self.series]


def main_curves(finding: Finding) -> list[CurveName]:
    """For each stage, the training loss and the validation score that is nearest to the primary metric."""
    held = dict.fromkeys(name for arm in finding.arms for run in arm.runs.values() for name in run.curves)
    twin = finding.question.metric.replace("test/", "val/", 1)
    names = []
    for stage in distinct([*finding.glossary.stages, *(stage for stage, _ in held)]):
        validation = [metric for within, metric in held if within == stage and metric.startswith("val/")]
        validation = [metric for metric in validation if not metric.startswith(EFFECTIVE_RANK)]
        validation.sort(key=lambda metric: (metric != twin, metric.endswith("loss")))
        names += [(stage, metric) for metric in ["train/loss", *validation[:1]] if (stage, metric) in held]
    return names


def look_inside(finding: Finding) -> Iterator[Drawing]:
    held = dict.fromkeys(name for run in finding.finished for name in run.curves)
    for stage in distinct(stage for stage, _ in held):
        title = finding.glossary.stages.get(stage, stage)
        if (name := (stage, GRADIENT_NORM)) in held:
            yield Drawing(f"{title}: gradient norm", plots.draw_gradient_norm, finding, name, title)
        if blocks := [name for name in held if name[0] == stage and name[1].startswith(EFFECTIVE_RANK)]:
            yield Drawing(f"{title}: effective rank", plots.draw_ranks, finding, blocks, title)


def factor_pictures(finding: Finding) -> Iterator[Drawing]:
    keys = " and ".join(factors.factors_of(finding))
    if factors.curves_of(finding):
        yield Drawing(f"Quality against {keys}", factors.draw_curve, finding, size=(5.6, 3))
    for name, grid in factors.grids_of(finding).items():
        size = charts.heat_map_size(*map(len, factors.grid_axes(grid)))
        yield Drawing(f"Heat map of {name} by {keys}", factors.draw_grid, finding, name, size=size)


def predictions(finding: Finding) -> list[Picture]:
    """Each arm's prediction, at the lowest seed that most arms have, so that nobody picks the prettiest."""
    images = {
        arm.label: {
            seed: path
            for seed, run in arm.finished.items()
            if (path := run.folder / "prediction.png").is_file()
        }
        for arm in finding.arms[:MAX_PREDICTIONS]
    }
    shared = [seed for paths in images.values() for seed in paths]
    pictures = []
    for label, paths in images.items():
        if paths:
            seed = max(paths, key=shared.count)
            with suppress(OSError):
                pictures.append(embed(f"{label}, seed {seed}", paths[seed].read_bytes()))
    return pictures


def against(cost: str) -> str:
    return f"Quality against {cost_of(cost).title}"


def illustrate(finding: Finding, detailed: bool, chosen_cost: str | None) -> Gallery:
    """The pictures of one finding.

    The front of `chosen_cost`, which `plan.choose` minimises, stands with the factors' figures.
    """
    gallery = Gallery(finding.heading, detailed)
    if any(comparison.difference.n for comparison in finding.comparisons.values()):
        rows = len(finding.comparisons)
        lines = max(figures.wrap(label).count("\n") + 1 for label in finding.comparisons)
        size = figures.WIDTH, 0.7 + rows * (0.55 if rows <= 6 else 0.1 + 0.15 * lines)
        gallery.differences = Drawing("Paired differences", plots.draw_differences, finding, size=size)
    if not detailed:
        return gallery
    gallery.factors, gallery.inside = list(factor_pictures(finding)), list(look_inside(finding))
    for name in main_curves(finding):
        gallery.curves.append(Drawing(plots.curve_title(finding, name), plots.draw_curves, finding, name))
    for cost in distinct([*PLOTTED_COSTS, *filter(None, [chosen_cost])]):
        if arms := factors.costed_arms(finding, cost):
            section = gallery.factors if cost == chosen_cost else gallery.costs
            section.append(
                Drawing(against(cost), factors.draw_front, finding, cost, size=charts.pareto_size(len(arms)))
            )
    kind, gallery.subsets = finding.glossary.breakdown(finding.question.metric, finding.metrics)
    if gallery.subsets:
        gallery.scores = Drawing(f"Scores by {kind}", plots.draw_scores, finding, kind, gallery.subsets)
    for title, (*_, series) in plots.series_of(finding.arms).items():
        gallery.series.append(Drawing(printable(title), plots.draw_series, finding, series))
        gallery.captions.append(printable(series.caption))
    classes, pooled = plots.pooled_confusions(finding)
    if pooled:
        size = 1.6 + 2.1 * len(pooled), max(2.5, 0.6 + 0.12 * len(classes))
        gallery.confusion = Drawing(
            "Confusion matrices", plots.draw_confusions, classes, pooled, size=size, panels=len(pooled)
        )
    gallery.predictions = predictions(finding)
    return gallery


@dataclass
class Illustrations:
    galleries: dict[str, Gallery]  # by group
    overview: Drawing | None = None
    trends: list[Drawing] = field(default_factory=list)  # over groups that are numbers
    ladders: dict[str, list[Drawing]] = field(default_factory=dict)  # by heading

    def by_file_name(self) -> dict[str, Drawing]:
        """Each plot, named after its group and its title."""
        sections = [("", [*filter(None, [self.overview]), *self.trends]), *self.ladders.items()]
        named, seen = {}, Counter[str]()
        for heading, pictures in [*sections, *((one.heading, one.plots) for one in self.galleries.values())]:
            for picture in pictures:
                name = "-".join(re.findall(r"[a-z0-9]+", f"{heading[-80:]} {picture.title[:80]}".lower()))
                seen[name] += 1
                named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = picture
        return named


def illustrate_study(analysis: Analysis) -> Illustrations:
    study, findings = analysis.study, analysis.findings
    tops = [ladder.reached for ladder in analysis.ladders]
    detailed = {finding.question for finding in (tops or findings)[:MAX_DETAILED]}
    cost = (study.plan.cost or "flops") if study.plan.choose == "cheapest" else None
    found = Illustrations({f.question.group: illustrate(f, f.question in detailed, cost) for f in findings})
    searched = [f for f in findings if any(arm.tuning and arm.tuning.scores for arm in f.arms)]
    for finding in searched[:MAX_SEARCHES]:
        found.galleries[finding.question.group].search = Drawing("Tuning", tuning.draw_search, finding)
    for ladder in analysis.ladders:
        found.ladders[ladder.top.ladder_heading] = [
            Drawing(against(cost), ladders.draw_ladder, ladder, cost, size=(4.8, 3.1))
            for cost in ladders.UNITS
            if ladders.scores_by_cost(ladder, cost)
        ]
    runs = [run for finding in findings for run in finding.finished]
    if analysis.ladders or not runs:
        return found
    if axis := overview.numeric_axis(study, findings):
        costs = [cost for cost in PLOTTED_COSTS[1:] if any(run.costs.get(cost) for run in runs)]
        for cost in (None, *costs):
            title = f"{cost_of(cost).title if cost else 'Quality'} against {axis[0]}"
            found.trends.append(Drawing(title, overview.draw_trend, findings, *axis, cost))
    elif overview.fits(findings):
        size = 0.8 + 2.8 * len(findings), 1.1 + 0.42 * len(overview.arm_labels(findings))
        found.overview = Drawing("Overview", overview.draw_panels, findings, size=size, panels=len(findings))
    return found


def write_figures(folder: Path, pictures: Illustrations, earlier: list[str]) -> None:
    """Write each plot, and remove the `earlier` report's others. A user's own files stay."""
    folder.mkdir(exist_ok=True)
    gone = set(earlier) - pictures.by_file_name().keys()
    for path in [path for path in folder.iterdir() if path.stem in gone and path.suffix in (".pdf", ".png")]:
        path.unlink()
    for name, picture in pictures.by_file_name().items():
        for kind in ("pdf", "png"):
            with atomically(folder / f"{name}.{kind}") as temporary:
                temporary.write_bytes(getattr(picture.plot, kind))
