"""Stored runs as a table, and a stored study's figures."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablations.config.keys import flatten
from ablations.errors import InputError
from ablations.store.result import read_state
from ablations.store.study import Study, find_study, load_study
from ablations.studies.pairing import as_far_as_needed

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

COLUMNS = ["arm", "seed", "status", "cause", "folder"]  # of every run


def load_results(folder: str | Path = "runs") -> "DataFrame":
    """A row for each run under an `out`, of a study, or in one run's folder (docs/python.md)."""
    from pandas import DataFrame

    folder, rows, chosen = Path(folder).expanduser(), [], {}
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name an `out`, or the folder of a study or a run.")
    if (folder / "study.json").exists():
        study = load_study(folder)
        questions, chosen = {one.group: one for one in study.plan.questions}, searched_values(study)
        for run in as_far_as_needed(study).runs:
            if question := questions.get(run.group):
                planned = {"seed": run.seed, "label": run.label, "group": question.by, "rung": question.rung}
                rows.append(row_of(study.folder_of(run)) | chosen.get(run.folder_name, {}) | planned)
    else:
        for path in sorted(folder.glob("studies/*/study.json")):
            with suppress(InputError):  # the runs stand without it
                chosen |= searched_values(load_study(path.parent))
        for path in sorted([*folder.glob("result.json"), *folder.glob("*/result.json")]):
            rows.append(row_of(path.parent) | chosen.get(path.parent.name, {}))
    return DataFrame(rows, columns=None if rows else COLUMNS)


def searched_values(study: Study) -> dict[str, dict[str, float]]:
    """The column `chosen/<key>` of each judged run, by its folder: the value that `plan.tune` chose."""
    chosen = {(search.group, search.label): search.chosen for search in study.searches}
    return {
        run.folder_name: {f"chosen/{study.plan.tune}": value}
        for run in study.runs
        if (value := chosen.get((run.group, run.label))) is not None
    }


def row_of(folder: Path) -> dict[str, Any]:
    state = read_state(folder)
    row: dict[str, Any] = dict.fromkeys(COLUMNS)
    row.update(status=state.status, cause=state.cause, folder=str(folder))
    if result := state.result:
        row |= {"arm": result.arm, "seed": result.seed, **result.validation, **result.metrics, **result.costs}
        row |= {f"chosen/{stage.name}.lr": stage.lr for stage in result.stages if len(stage.candidates) > 1}
        for key, value in flatten(result.used_config()).items():
            if value != {} and key != "plan.unused":  # tuples, unlike lists, can be grouped by
                row.setdefault(key, tuple(value) if isinstance(value, list) else value)
    return row


def load_figures(
    folder: str | Path = "runs",
    *,
    metric: str | None = None,
    baseline: str | None = None,
    rename: Mapping[str, str] | None = None,
) -> dict[str, "Figure"]:
    """A study's plots as Matplotlib figures, by their names in `figures/`, with `arms report`'s options."""
    from ablations.reports.gallery import Gallery
    from ablations.reports.report import analysis_of

    gallery = Gallery(analysis_of(find_study(Path(folder).expanduser()), metric, baseline, rename))
    return {name: drawing.figure() for drawing, name in gallery.names.items()}
