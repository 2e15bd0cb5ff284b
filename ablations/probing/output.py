"""A probe's result in the terminal and in its folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from rich.table import Column

from ablations.console import console, plain_table, printable, say
from ablations.errors import InputError
from ablations.probing import text_wording, wording
from ablations.probing.plots import illustrate
from ablations.probing.result import ProbeResult
from ablations.reports.gallery import Picture
from ablations.store.files import atomically, write_text
from ablations.store.records import write_record

PROBES = Path("runs/probes")
BESIDE_ROW = ("backend", "errors", "quoted_errors", "recalls")
FIGURES = ("heat-map", "pareto", "mass-recall", "layer-shares", "quoted")


def wording_for(found: ProbeResult) -> Any:
    return wording if found.layout.grid else text_wording


def print_result(found: ProbeResult) -> None:
    wording = wording_for(found)
    columns = (
        Column(name, justify="left" if name in wording.COLUMNS[:2] else "right") for name in wording.COLUMNS
    )
    table = plain_table(*columns)
    for trial in found.trials:
        table.add_row(*map(printable, wording.cells(trial)), style="bold" if trial is found.chosen else None)
    console.print("", table, "", sep="\n")
    console.print(printable(wording.headline(found)), style="bold", soft_wrap=False)
    console.print(printable(wording.detail(found)), soft_wrap=False)
    if found.code:
        say(f"\n    {printable(found.code)}")
    if shared := found.per_layer:
        console.print(f"\n{wording.per_layer_detail(found, shared)}", soft_wrap=False)
        say(f"\n    {printable(found.code_for(shared.base, shared.topk))}")
    for caution in found.cautions:
        console.print(f"\nCaution: {printable(caution)}", style="yellow", soft_wrap=False)


@contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.\nName another `out`.") from error


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, before the work is done."""
    with writing_into(folder):
        TemporaryFile(dir=folder).close()


def default_folder(found: ProbeResult) -> Path:
    """A folder named by the findings, so that a probe of other inputs or weights never replaces another."""
    findings = [(trial.setting.family, trial.setting.keep, trial.errors) for trial in found.trials]
    digest = xxhash.xxh64_hexdigest(repr((found.layout, found.max_error, findings)).encode())
    return PROBES / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', found.name)[:80].strip('.-')}-{digest[:8]}"


def write_files(found: ProbeResult, folder: Path) -> None:
    with writing_into(folder):
        write_record(folder / "probe.json", summarise(found))
        table = found.table.assign(tile=["x".join(map(str, trial.setting.tile)) for trial in found.trials])
        write_text(folder / "probe.csv", table.to_csv(index=False))
        pictures = illustrate(found)
        write_text(folder / "probe.html", render_page(found, pictures))
        (folder / "figures").mkdir(exist_ok=True)
        for stem in FIGURES:
            for kind in ("pdf", "png"):
                path = folder / "figures" / f"probe-{stem}.{kind}"
                if stem in pictures:
                    with atomically(path) as temporary:
                        temporary.write_bytes(getattr(pictures[stem].plot, kind))
                else:
                    path.unlink(missing_ok=True)  # an earlier probe's


def summarise(found: ProbeResult) -> dict[str, Any]:
    shared = found.per_layer
    summary = {
        "name": found.name,
        **found.layout._asdict(),
        "max_error": found.max_error,
        "measure": found.measure,
        "rows": [
            trial.row() | {name: getattr(trial, name) for name in BESIDE_ROW if hasattr(trial, name)}
            for trial in found.trials
        ],
        "choice": found.chosen and found.trials.index(found.chosen),
        "per_layer": shared
        and {"row": found.trials.index(shared.base), "topk": shared.topk, "errors": shared.errors},
        "facts": found.facts,
        "cautions": found.cautions,
    }
    return json.loads(json.dumps(summary), parse_constant=lambda _: None)  # strict JSON has no NaN


def render_page(found: ProbeResult, pictures: dict[str, Picture]) -> str:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader("ablations.probing"), PackageLoader("ablations.reports")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("probe.html.jinja").render(
        found=found, pictures=pictures, wording=wording_for(found)
    )
