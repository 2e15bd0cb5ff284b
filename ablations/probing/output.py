"""A probe's result in the terminal and in its folder."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile

import xxhash
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from rich.table import Column

from ablations.console import console, plain_table, printable, say
from ablations.errors import InputError
from ablations.probing import wording
from ablations.probing.plots import illustrate
from ablations.probing.result import ProbeResult
from ablations.store.files import write_text
from ablations.store.records import write_record

PROBES = Path("runs/probes")
BESIDE_ROW = ("backend", "errors", "quoted_errors", "recalls")
FIGURES = ("heat-map", "pareto", "mass-recall", "layer-shares", "quoted")


def publish(found: ProbeResult, out: Path | None, started: tuple[float, float]) -> None:
    """Print the result and write its files. `started` is by the wall clock and in CPU time."""
    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    found.facts["Took"] = f"{wall:,.0f} s, and {cpu:,.0f} s of CPU time"
    with suppress(SystemExit):  # rich exits when `head` closes the pipe
        print_result(found)
    found.folder = out or default_folder(found)
    with writing_into(found.folder):
        write_tables(found, found.folder)
        write_page(found, found.folder)
    say(f"\nTook {found.facts['Took']}. Page: {printable(str(found.folder / 'probe.html'))}")


def print_result(found: ProbeResult) -> None:
    names = list(wording.cells(found.trials[0]))
    table = plain_table(*names[:2], *(Column(name, justify="right") for name in names[2:]))
    for trial in found.trials:
        cells = map(printable, wording.cells(trial).values())
        table.add_row(*cells, style="bold" if trial is found.chosen else None)
    console.print("", table, "", sep="\n")
    console.print(printable(wording.headline(found)), style="bold", soft_wrap=False)
    console.print(printable(wording.detail(found)), soft_wrap=False)
    if found.code:
        say(f"\n    {printable(found.code)}")
    if layers := found.per_layer:
        console.print(f"\n{wording.per_layer_detail(layers)}", soft_wrap=False)
        say(f"\n    {printable(found.code_for(layers.base, layers.topk))}")
    for warning in found.warnings:
        console.print(f"\nWarning: {printable(warning)}", style="yellow", soft_wrap=False)


@contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.\nName another `out`.") from error


def check_writable(out: Path | None) -> None:
    """Refuse a folder that cannot be written, before the work is done."""
    with writing_into(out or PROBES):
        TemporaryFile(dir=out or PROBES).close()


def default_folder(found: ProbeResult) -> Path:
    """A folder named by the findings, so that a probe of other inputs or weights never replaces another."""
    findings = [(trial.setting.family, trial.setting.keep, trial.errors) for trial in found.trials]
    digest = xxhash.xxh64_hexdigest(repr((found.layout, found.max_error, findings)).encode())
    return PROBES / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', found.name)[:80].strip('.-')}-{digest[:8]}"


def write_tables(found: ProbeResult, folder: Path) -> None:
    layers, row_of = found.per_layer, found.trials.index
    record = {
        "name": found.name,
        **found.layout._asdict(),
        "max_error": found.max_error,
        "measure": found.measure,
        "rows": [
            trial.row() | {name: getattr(trial, name) for name in BESIDE_ROW if hasattr(trial, name)}
            for trial in found.trials
        ],
        "choice": found.chosen and row_of(found.chosen),
        "per_layer": layers and {"row": row_of(layers.base), "topk": layers.topk, "errors": layers.errors},
        "facts": found.facts,
        "cautions": found.warnings,
    }
    without_nan = json.loads(json.dumps(record), parse_constant=lambda _: None)  # strict JSON has none
    write_record(folder / "probe.json", without_nan)
    table = found.table.assign(tile=["x".join(map(str, trial.setting.tile)) for trial in found.trials])
    write_text(folder / "probe.csv", table.to_csv(index=False))


def write_page(found: ProbeResult, folder: Path) -> None:
    loader = ChoiceLoader([PackageLoader("ablations.probing"), PackageLoader("ablations.reports")])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page, pictures = templates.get_template("probe.html.jinja"), illustrate(found)
    write_text(folder / "probe.html", page.render(found=found, pictures=pictures, wording=wording))
    (figures := folder / "figures").mkdir(exist_ok=True)
    for stem, kind in product(FIGURES, ("pdf", "png")):
        (figures / f"probe-{stem}.{kind}").unlink(missing_ok=True)  # an earlier probe's
    for stem, drawing in pictures.items():
        drawing.save(figures, f"probe-{stem}")
