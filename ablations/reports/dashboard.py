"""`arms dashboard`: saved W&B views of a study, such that no panel pools two datasets or two rungs."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ablations.config.keys import flatten
from ablations.console import console, printable
from ablations.errors import InputError
from ablations.reports.colours import assign_colours
from ablations.reports.factors import number, varied_keys
from ablations.reports.findings import Finding
from ablations.reports.formats import to_markdown
from ablations.reports.ladders import UNITS, Ladder
from ablations.reports.report import analysis_of
from ablations.reports.verdicts import headline
from ablations.reports.wandb_verdict import Verdict
from ablations.reports.wording import COSTS, cost_of, headed
from ablations.runs.wandb_run import wandb_id
from ablations.store.curves import EFFECTIVE_RANK, GRADIENT_NORM
from ablations.store.records import read_record, write_record
from ablations.store.study import Study


@dataclass(frozen=True)
class Panel:
    kind: str  # curve, bars, scatter, parallel, images or text
    title: str
    y: str = ""
    x: str = ""
    settings: tuple[str, ...] = ()  # config keys, in the place of `x`
    log_x: bool = False


@dataclass(frozen=True)
class View:
    name: str  # within its study
    selection: dict[str, str | list[str]]  # the config values of its runs, or their `id`
    sections: dict[str, list[Panel]]
    grouping: tuple[str, ...] = ("label",)
    verdict: str = ""  # the id of the run that holds the report's figures


@dataclass(frozen=True)
class SavedViews:
    """The contents of `dashboard.json`."""

    views: dict[str, str]  # entity/project/name -> the view's address


def held_by_all(collections: Iterable[Iterable[Any]]) -> list[Any]:
    first, *others = [list(collection) for collection in collections] or [[]]
    shared = set(first).intersection(*others)
    return [name for name in first if name in shared]


def curve_panels(names: Iterable[tuple[str, str]]) -> list[Panel]:
    return [Panel("curve", f"{stage}: {key}", f"{stage}/{key}", f"{stage}/step") for stage, key in names]


def cost_panels(finding: Finding, costs: Iterable[str], log_x: bool = False) -> list[Panel]:
    metric, measure = finding.metric, finding.glossary.measure_title(finding.metric)
    titles = {f"cost/{cost}": f"{cost_of(cost).title} and {measure}" for cost in costs}
    return [Panel("scatter", title, metric, key, log_x=log_x) for key, title in titles.items()]


def factor_panels(finding: Finding) -> list[Panel]:
    """The score against each swept number. W&B has no heat map, so two keys get parallel coordinates."""
    configs, panels = [flatten(run.result.config) for run in finding.finished], []
    keys = [key for key in varied_keys(finding) if any(key in one for one in configs)]  # no config group
    for key in keys:
        if len({number(arm.settings.get(key, "")) for arm in finding.arms} - {math.inf}) > 1:
            values = {number(str(config.get(key))) for config in configs} - {math.inf}
            decade = 0 < 10 * min(values, default=0) <= max(values)
            panels.append(Panel("scatter", f"Quality against {key}", finding.metric, "", (key,), decade))
    if len(keys) > 1:
        panels.append(Panel("parallel", f"Quality by {' and '.join(keys)}", finding.metric, "", tuple(keys)))
    return panels


def selection(findings: list[Finding]) -> dict[str, str | list[str]]:
    """The runs by their ids, since groups may share a run and W&B still has those that `fresh=true` replaced.

    A run gets its id as it starts. Until all have, the view takes whatever is logged for these groups.
    """
    name, groups = findings[0].study.folder.name, [finding.planned.group for finding in findings]
    results = [run.stored for finding in findings for arm in finding.arms for run in arm.runs.values()]
    if all(result and result.started for result in results):
        return {"study": name, "id": [wandb_id(one.folder, one, name) for one in results if one]}
    return {"study": name} | ({"question": groups} if any(groups) else {})


def group_view(finding: Finding, verdict: Verdict) -> View:
    """W&B draws an empty panel for a wrong name, so panels name only what all finished runs hold."""
    analysis, finished, glossary = verdict.analysis, finding.finished, finding.glossary
    text = to_markdown([*analysis.openings, headline(finding)], [analysis.tables[finding]], analysis.warnings)
    opening, chosen = [Panel("text", text)], selection([finding])
    # Only the report's figures can draw an arm as a level line.
    if logged := verdict.id if "id" in chosen and verdict.is_logged else "":
        opening += [Panel("images", name, f"figures/{name}") for name in verdict.figures(finding)]
    metrics = held_by_all(run.metrics for run in finished) if finished else [finding.metric]
    is_scored, known = finding.metric in metrics, [*COSTS, finding.study.plan.cost]
    costs = [name for name in held_by_all(run.result.costs for run in finished) if name in known]
    runs = finished or [run for arm in finding.arms for run in arm.runs.values()]
    curves = held_by_all(run.curves for run in runs if run.curves)
    inside = [name for name in curves if name[1].startswith((GRADIENT_NORM, EFFECTIVE_RANK))]
    pictured = finished and all((run.folder / "prediction.png").exists() for run in finished)
    subsets = glossary.breakdown(finding.metric, metrics)[1].values()
    scores = {metric: metric for metric in [finding.metric, *subsets] if metric in metrics}
    # Every run has its validation curves, and W&B's summary of a curve is its last point.
    last = [stage.name for run in finished[:1] for stage in run.result.stages[-1:]]
    for stage, key in curves:
        if stage in last and key.startswith("val/") and key.replace("val/", "test/", 1) in scores:
            scores[key] = f"{stage}/{key}"
    sections = {
        "Verdict": opening,
        "Scores": [Panel("bars", glossary.metric_title(metric), key) for metric, key in scores.items()],
        "Which value": factor_panels(finding) if is_scored else [],
        "Learning curves": curve_panels(name for name in curves if name not in inside),
        "A look inside": curve_panels(inside),
        "Quality against cost": cost_panels(finding, costs) if is_scored else [],
        "Predictions": [Panel("images", "Predictions beside the truth", "prediction")] if pictured else [],
    }
    filled = {name: panels for name, panels in sections.items() if panels}
    return View(finding.planned.group, chosen, filled, verdict=logged)


def ladder_view(ladder: Ladder, openings: list[str]) -> View:
    """Score against training cost, with a point for each arm on each rung."""
    results = [run.result for rung in ladder.rungs for run in rung.finished]
    costs = [cost for cost in UNITS if all(cost in result.costs for result in results)]
    opening = Panel("text", to_markdown(openings, [], []).rstrip())
    sections = {"Verdict": [opening], "Does it last": cost_panels(ladder.top, costs, log_x=True)}
    name = f"{ladder.top.planned.by} all rungs".strip()
    return View(name, selection(ladder.rungs), sections, ("label", "rung"))


def trial_views(finding: Finding) -> list[View]:
    """The view of any searches. A trial is not tested, so its score is the end of its validation curve."""
    if not (tunings := [tuning for tuning in finding.tunings.values() if tuning.results]):
        return []
    key, metric, stage = tunings[0].key, tunings[0].search.metric, tunings[0].results[0].stages[-1].name
    title = f"{finding.glossary.metric_title(metric)} against {key}"
    panels = [Panel("scatter", title, f"{stage}/{metric}", settings=(key,), log_x=True)]
    panels += curve_panels([(stage, metric)])
    name = f"{finding.study.folder.name}-pilots"
    ids = [wandb_id(result.folder, result, name) for tuning in tunings for result in tuning.results]
    return [View(f"{finding.planned.group} pilots".strip(), {"study": name, "id": ids}, {"Tuning": panels})]


def lay_out_study(study: Study) -> list[View]:
    """A view across the rungs of each ladder, one for each group and rung, and one for its tuning trials."""
    verdict = Verdict(analysis := analysis_of(study))
    return [
        *(ladder_view(ladder, analysis.openings) for ladder in analysis.ladders),
        *(group_view(finding, verdict) for finding in analysis.findings),
        *(view for finding in analysis.findings for view in trial_views(finding)),
    ]


def build_panel(panel: Panel) -> Any:
    import wandb_workspaces.reports.v2 as reports

    by_arm: dict[str, Any] = {"groupby": "label", "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    settings: list[Any] = [reports.Config(key) for key in panel.settings]
    if panel.kind == "text":
        return reports.MarkdownPanel(markdown=panel.title)
    if panel.kind == "curve":
        return reports.LinePlot(title=panel.title, x=panel.x, y=[panel.y], **by_arm)
    if panel.kind == "bars":
        return reports.BarPlot(title=panel.title, metrics=[panel.y], **by_arm)
    if panel.kind == "scatter":
        return reports.ScatterPlot(title=panel.title, x=panel.x or settings[0], y=panel.y, log_x=panel.log_x)
    if panel.kind == "parallel":
        columns = [reports.ParallelCoordinatesPlotColumn(metric=one) for one in [*settings, panel.y]]
        return reports.ParallelCoordinatesPlot(title=panel.title, columns=columns)
    return reports.MediaBrowser(title=panel.title, media_keys=[panel.y], num_columns=1)


def quoted(value: str | list[str]) -> str:
    """A literal for a filter, with all symbols escaped: W&B's parser doubles a "=" even between quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(quoted, value))}]"
    return "'" + re.sub(r"\W", lambda symbol: f"\\U{ord(symbol[0]):08x}", value) + "'"


def build_view(study: Study, view: View, entity: str, project: str) -> Any:
    import wandb_workspaces.workspaces as workspaces

    filters = " and ".join(
        f"Config('{key}') {'in' if isinstance(value, list) else '=='} {quoted(value)}"
        for key, value in view.selection.items()
    )
    if ids := view.selection.get("id"):
        filters = f"Metric('ID') in {quoted([*ids, *filter(None, [view.verdict])])}"
    colours: Any = assign_colours(study)
    return workspaces.Workspace(
        entity=entity,
        project=project,
        # W&B takes every symbol in a name for an emoji, even "=", and refuses it.
        name=re.sub(r"[^\w.,-]+", " ", f"{study.folder.name} {view.name}").strip(),
        sections=[
            workspaces.Section(name=name, panels=[build_panel(panel) for panel in panels], is_open=True)
            for name, panels in view.sections.items()
        ],
        settings=workspaces.WorkspaceSettings(max_runs=max(10, len(colours))),
        runset_settings=workspaces.RunsetSettings(
            filters=filters, groupby=[workspaces.Config(key) for key in view.grouping], group_colors=colours
        ),
    )


def outline(built: Any, view: View) -> Iterator[str]:
    model = built._to_model()  # what saving would send, so a view that cannot be built fails here too
    selected = (f"{len(v)} given ids" if key == "id" else f"{key} {v!r}" for key, v in view.selection.items())
    yield f"View '{model.display_name}' in {model.entity}/{model.project}"
    yield f"Runs with {' and '.join(selected)}, grouped by {' and '.join(view.grouping)}"
    for name, panels in view.sections.items():
        yield from ("", name)
        for panel in panels:
            against = panel.x or " and ".join(panel.settings)
            plotted = f"{panel.kind:<8} {headed(panel.y, against, ' against ')}"
            yield from (f"  {line}" for line in (plotted if panel.y else panel.title).splitlines())
    yield ""


def save_view(view: Any, url: str | None) -> str:
    """Save over the view at `url` if it still exists. Saving a newly built view would add another."""
    if url:
        try:
            saved = type(view).from_url(url)
        except ValueError as error:
            if type(error) is not ValueError:  # a view that is gone raises the plain one
                raise
        else:
            saved.sections, saved.settings = view.sections, view.settings
            saved.runset_settings = view.runset_settings
            view = saved
    return view.save().url


def save_views(study: Study, views: list[View], entity: str | None, project: str) -> None:
    import wandb
    from wandb_workspaces.workspaces import errors

    refusals = errors.SpecVersionError, errors.UnsupportedViewError, errors.ViewSpecConflictError
    path = study.folder / "dashboard.json"
    urls = read_record(path, SavedViews, "Delete it to save new views.").views if path.exists() else {}
    try:
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise InputError("This W&B account has no default entity. Name one with --entity.")
        for view in views:
            key = f"{entity}/{project}/{view.name}"
            urls[key] = save_view(build_view(study, view, entity, project), urls.get(key))
            write_record(path, SavedViews(urls))
            console.print(printable(f"Dashboard: {urls[key]}"))
    except InputError:
        raise
    except (wandb.Error, OSError, ValueError, *refusals) as error:
        raise InputError(
            f"The dashboard was not saved: {printable(str(error))}\n"
            "Run `wandb login` and sync the study's runs first, or see the dashboard with --dry-run."
        ) from error


def publish(study: Study, *, dry_run: bool, entity: str | None, project: str | None) -> None:
    """Create or update the study's views. `entity` and `project` default to those that its runs logged to."""
    # W&B's runs follow the variable by themselves, but its account's default entity does not.
    entity = entity or study.wandb.get("entity") or os.environ.get("WANDB_ENTITY")
    project = project or study.wandb.get("project")
    if not (project or dry_run):
        raise InputError(f"{printable(study.name)} records no W&B project. Name one with --project.")
    project, views = project or "<project>", lay_out_study(study)
    if not dry_run:
        save_views(study, views, entity, project)
        return
    for view in views:
        for line in outline(build_view(study, view, entity or "<your entity>", project), view):
            console.print(printable(line))
    console.print("Dry run: nothing was saved.")
