"""`arms dashboard`: saved W&B views of a study, such that no panel pools two datasets or two rungs."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ablations.config.keys import flatten
from ablations.console import console, printable
from ablations.errors import InputError
from ablations.reports.colours import assign_colours
from ablations.reports.factors import number, varied_keys
from ablations.reports.findings import Finding, distinct, overrides_of
from ablations.reports.formats import markdown_text
from ablations.reports.ladders import UNITS
from ablations.reports.reading import ReportedRun, Tuning, load_runs, load_tunings
from ablations.reports.wandb_verdict import Verdict
from ablations.reports.wording import COSTS, cost_of
from ablations.runs.wandb_run import wandb_id
from ablations.store.curves import EFFECTIVE_RANK, GRADIENT_NORM
from ablations.store.records import read_record, write_record
from ablations.store.state import read_state
from ablations.store.study import Question, Study
from ablations.studies.looks import as_far_as_needed


@dataclass(frozen=True)
class Panel:
    kind: str  # curve, bars, scatter, parallel, images or text
    title: str
    y: str
    x: str = ""
    settings: tuple[str, ...] = ()  # config keys, in the place of `x`
    log_x: bool = False


Sections = dict[str, list[Panel]]


@dataclass(frozen=True)
class View:
    name: str  # within its study
    selection: dict[str, str | list[str]]  # the config values of its runs, or their `id`
    sections: Sections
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


def scatter(title: str, y: str, key: str, runs: list[ReportedRun]) -> Panel:
    """Against a setting, on a log axis if its numbers span a decade."""
    numbers = (number(str(flatten(run.result.config).get(key))) for run in runs)
    values = [value for value in numbers if value is not None]
    return Panel("scatter", title, y, settings=(key,), log_x=0 < 10 * min(values, default=0) <= max(values))


def factor_panels(study: Study, metric: str, runs: list[ReportedRun]) -> list[Panel]:
    """W&B has no heat map of runs, so several keys get parallel coordinates."""
    settings = {
        label: {key.lstrip("+"): value for key, value in overrides_of(study, label).items()}
        for label in distinct(run.label for run in study.runs)
    }
    held = {key for run in runs for key in flatten(run.result.config)}  # a config group's name is none
    keys = [key for key in varied_keys(settings) if key in held]
    panels = [
        scatter(f"Quality against {key}", metric, key, runs)
        for key in keys
        if sum(number(value) is not None for value in {arm.get(key) for arm in settings.values()}) > 1
    ]
    if len(keys) > 1:
        panels.append(Panel("parallel", f"Quality by {' and '.join(keys)}", metric, settings=tuple(keys)))
    return panels


def lay_out(study: Study, question: Question, runs: list[ReportedRun]) -> Sections:
    """W&B draws an empty panel for a wrong name, so panels name only what all finished runs hold."""
    finished, glossary = [run for run in runs if run.finished], study.glossary
    metrics = held_by_all(run.metrics for run in finished) if finished else [question.metric]
    primary = [question.metric] if question.metric in metrics else []
    costs = [name for name in held_by_all(run.costs for run in finished) if name in [*COSTS, study.plan.cost]]
    curves = held_by_all(run.curves for run in finished or runs if run.curves)
    pictured = finished and all((run.folder / "prediction.png").exists() for run in finished)
    scores = {one: one for one in [*primary, *glossary.breakdown(question.metric, metrics)[1].values()]}
    # Every run has its validation curves, and W&B's summary of a curve is its last point.
    last = [stage.name for run in finished[:1] for stage in run.result.stages[-1:]]
    for stage, key in curves:
        if stage in last and key.startswith("val/") and key.replace("val/", "test/", 1) in scores:
            scores[key] = f"{stage}/{key}"
    measure = glossary.measure_title(question.metric)
    inside = [name for name in curves if name[1].startswith((GRADIENT_NORM, EFFECTIVE_RANK))]

    def curve_panels(names: Iterable[tuple[str, str]]) -> list[Panel]:
        return [Panel("curve", f"{stage}: {key}", f"{stage}/{key}", f"{stage}/step") for stage, key in names]

    sections = {
        "Scores": [Panel("bars", glossary.metric_title(metric), key) for metric, key in scores.items()],
        "Which value": [panel for metric in primary for panel in factor_panels(study, metric, finished)],
        "Learning curves": curve_panels(name for name in curves if name not in inside),
        "A look inside": curve_panels(inside),
        "Quality against cost": [
            Panel("scatter", f"{cost_of(cost).title} and {measure}", metric, f"cost/{cost}")
            for metric in primary
            for cost in costs
        ],
        "Predictions": [Panel("images", "Predictions beside the truth", "prediction")] if pictured else [],
    }
    return {name: panels for name, panels in sections.items() if panels}


def ladder_view(study: Study, rungs: list[Question], runs: list[ReportedRun], verdict: Verdict) -> View:
    """Score against training cost, with a point for each arm on each rung."""
    by, metric, measure = rungs[0].by, rungs[0].metric, study.glossary.measure_title(rungs[0].metric)
    finished = [run.result for run in runs if run.finished]
    panels = [
        Panel("scatter", f"{cost_of(cost).title} and {measure}", metric, f"cost/{cost}", log_x=True)
        for cost in UNITS
        if all(cost in result.costs for result in finished)
    ]
    chosen = selection(study, [rung.group for rung in rungs], runs)
    opening = [Panel("text", "\n\n".join(map(markdown_text, verdict.analysis.openings())), "")]
    return View(
        f"{by} all rungs".strip(), chosen, {"Verdict": opening, "Does it last": panels}, ("label", "rung")
    )


def pilots_view(study: Study, tunings: dict[tuple[str, str], Tuning], tuning: Tuning, group: str) -> View:
    """The view of a search. A pilot is not tested, so its score is the last point of its validation curve."""
    stage, metric = tuning.pilots[0].stages[-1].name, tuning.search.metric
    title = f"{study.glossary.metric_title(metric)} against {tuning.key}"
    panels = [
        Panel("scatter", title, f"{stage}/{metric}", settings=(tuning.key,), log_x=True),
        Panel("curve", f"{stage}: {metric}", f"{stage}/{metric}", f"{stage}/step"),
    ]
    name = f"{study.folder.name}-pilots"
    pilots = [one for (within, _), other in tunings.items() if within == group for one in other.pilots]
    ids = [wandb_id(pilot.folder, pilot, name) for pilot in pilots]
    return View(f"{group} pilots".strip(), {"study": name, "id": ids}, {"Tuning": panels})


def selection(study: Study, groups: list[str], runs: list[ReportedRun]) -> dict[str, str | list[str]]:
    """The runs by their ids, since groups may share a run and W&B still has those that `fresh=true` replaced.

    A run gets its id as it starts. Until all have, the view takes whatever is logged for these groups.
    """
    results, name = [read_state(run.folder).result for run in runs], study.folder.name
    if all(result and result.started for result in results):
        return {"study": name, "id": [wandb_id(one.folder, one, name) for one in results if one]}
    return {"study": name} | ({"question": groups} if any(groups) else {})


def group_view(verdict: Verdict, planned: Question, finding: Finding, runs: list[ReportedRun]) -> View:
    """It opens with the answer. Only the report's figures can draw an arm as a level line."""
    study, opening = verdict.study, [Panel("text", verdict.markdown(finding), "")]
    chosen = selection(study, [planned.group], runs)
    if shown := verdict.id * ("id" in chosen and verdict.is_logged):
        opening += [
            Panel("images", name, f"figures/{name}") for name in verdict.figures[finding.question.group]
        ]
    return View(planned.group, chosen, {"Verdict": opening} | lay_out(study, planned, runs), verdict=shown)


def lay_out_study(study: Study) -> list[View]:
    """A view across the rungs of each ladder, one for each group and rung, and one for its pilots."""
    runs, questions, verdict = load_runs(as_far_as_needed(study)), study.plan.questions, Verdict(study)

    def runs_of(*asked: Question) -> list[ReportedRun]:
        return [run for planned, run in runs.items() if any(planned.group == one.group for one in asked)]

    ladders = [[q for q in questions if q.by == by] for by in distinct(q.by for q in questions if q.rung)]
    tunings = load_tunings(study)
    searched = {group: tuning for (group, _), tuning in tunings.items() if tuning.pilots}
    findings = zip(questions, verdict.analysis.findings, strict=True)
    return [
        *(ladder_view(study, rungs, runs_of(*rungs), verdict) for rungs in ladders),
        *(group_view(verdict, question, finding, runs_of(question)) for question, finding in findings),
        *(pilots_view(study, tunings, tuning, group) for group, tuning in searched.items()),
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


def quoted(text: str) -> str:
    """A literal for a filter, with all symbols escaped: W&B's parser doubles a "=" even between quotes."""
    return "'" + re.sub(r"\W", lambda symbol: f"\\U{ord(symbol[0]):08x}", text) + "'"


def build_view(study: Study, view: View, entity: str, project: str) -> Any:
    import wandb_workspaces.workspaces as workspaces

    filters = " and ".join(
        f"Config('{key}') == {quoted(value)}"
        if isinstance(value, str)
        else f"Config('{key}') in [{', '.join(map(quoted, value))}]"
        for key, value in view.selection.items()
    )
    if ids := view.selection.get("id"):
        filters = f"Metric('ID') in [{', '.join(map(quoted, filter(None, [*ids, view.verdict])))}]"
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


def outline(built: Any, view: View) -> list[str]:
    model = built._to_model()  # what saving would send, so a view that cannot be built fails here too
    selected = " and ".join(
        f"{len(value)} given ids" if key == "id" else f"{key} {value!r}"
        for key, value in view.selection.items()
    )
    lines = [
        f"View '{model.display_name}' in {model.entity}/{model.project}",
        f"Runs with {selected}, grouped by {' and '.join(view.grouping)}",
    ]
    for name, panels in view.sections.items():
        lines += ["", name]
        for panel in panels:
            against = panel.x or " and ".join(panel.settings)
            if panel.kind == "text":
                lines += [f"  {line}" for line in panel.title.splitlines()]
                continue
            lines.append(f"  {panel.kind:<8} {panel.y}{against and f' against {against}'}")
    return [*lines, ""]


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
    from wandb_workspaces.workspaces.errors import (
        SpecVersionError,
        UnsupportedViewError,
        ViewSpecConflictError,
    )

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
    except (
        wandb.Error,
        OSError,
        ValueError,
        SpecVersionError,
        UnsupportedViewError,
        ViewSpecConflictError,
    ) as error:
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
        raise InputError(
            f"The study {printable(study.name)} records no W&B project. Name one with --project."
        )
    project = project or "<project>"
    views = lay_out_study(study)
    if not dry_run:
        save_views(study, views, entity, project)
        return
    for view in views:
        for line in outline(build_view(study, view, entity or "<your entity>", project), view):
            console.print(printable(line))
    console.print("Dry run: nothing was saved.")
