"""`arms`: before, during and after a study."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ablations.commands import probe
from ablations.commands.entry import plain_exits
from ablations.errors import InputError
from ablations.store.study import SeveralStudies, find_study
from ablations.training.signals import Interruption, Stopped

# The readers name the settings of training. For `inspect`, those are arguments.
INSPECT_ARGUMENTS = {
    "data.image": "FILE",
    "data.variable": "--variable",
    "data.band_axis": "--band-axis",
    "data.wavelengths": "--wavelengths",
}

# Each command imports what it needs itself, so that the quick ones stay quick.


def status(arguments: argparse.Namespace) -> None:
    from ablations.studies.status import show_status, watch

    try:
        study = find_study(arguments.folder)
    except SeveralStudies as listing:
        print(listing)
        return
    if arguments.watch is None:
        show_status(study)
        return
    with suppress(Stopped, KeyboardInterrupt):  # nothing is lost, so it needs no parting words
        watch(study, arguments.watch)
    Interruption.number = 0


def report(arguments: argparse.Namespace) -> None:
    from ablations.reports import write_report

    study, rename = find_study(arguments.folder), {}
    for text in arguments.rename:
        if "=" not in text:
            raise InputError(f"--rename takes ARM=NAME, such as 'less=LESS (ours)', but got {text!r}.")
        labels = [run.label for run in study.runs if text.startswith(f"{run.label}=")]  # a label may hold "="
        label = max(labels, key=len, default=text.rpartition("=")[0])
        rename[label] = text[len(label) + 1 :]
    write_report(study, arguments.metric, arguments.baseline, rename, arguments.columns)


def column_names(text: str) -> list[str]:
    """Split at commas, except those in brackets."""
    return [name.strip() for name in re.findall(r"(?:\[.*?]|[^,])+", text)]


def dashboard(arguments: argparse.Namespace) -> None:
    from ablations.reports.dashboard import publish

    study = find_study(arguments.folder)
    publish(study, dry_run=arguments.dry_run, entity=arguments.entity, project=arguments.project)


def inspect(arguments: argparse.Namespace) -> None:
    from ablations.data.files import open_image
    from ablations.data.inspection import describe, show

    options = {name: getattr(arguments, name) for name in ("variable", "band_axis", "wavelengths")}
    try:
        image = open_image(arguments.file, **options)
        if arguments.json:
            print(json.dumps(describe(image)))
        else:
            show(image, arguments.preview or Path(f"{arguments.file.name}.preview.png"))
    except InputError as error:
        hints = [f"Here, {key} is {name}." for key, name in INSPECT_ARGUMENTS.items() if key in error.keys]
        raise InputError(" ".join([str(error), *hints])) from error


def parser() -> argparse.ArgumentParser:
    arms = argparse.ArgumentParser("arms", description="Check, follow and report a study of attention arms.")
    commands = arms.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, about: str, action: Callable | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=about)
        added.set_defaults(action=action)
        if action in (status, report, dashboard):
            about = "a study's folder, <out>/<plan.name>, or an `out`"
            added.add_argument("folder", metavar="DIR", type=Path, help=about)
        return added

    about = "check that a comparison is fair, and estimate its cost; takes the overrides of train.py"
    add = command("check", about).add_argument
    add("overrides", nargs="*")
    add("--pilot", action="store_true", help="time a few steps of each arm, in short jobs")

    add = command("status", "show each run's state, loss, score and time", status).add_argument
    about = "show it again every 10 seconds, until the study has ended"
    add("--watch", metavar="SECONDS", nargs="?", const=10, type=probe.count, help=about)

    add = command("report", "print the verdict, and write the page, tables and figures", report).add_argument
    add("--metric", help="judge by this one instead, such as val/accuracy; that is not prespecified")
    add("--baseline", metavar="ARM", help="compare with this one instead; likewise")
    add("--rename", metavar="ARM=NAME", action="append", default=[], help="rename an arm, from now on")
    about = "of the table for a paper, from now on, as in score,verdict,flops; also groups or rungs to keep"
    add("--columns", metavar="A,B", type=column_names, help=about)

    add = command("dashboard", "create or update the study's W&B workspace", dashboard).add_argument
    add("--dry-run", action="store_true", help="print it instead; needs no account")
    add("--entity", help="the W&B user or team; by default the study's wandb.entity")
    add("--project", help="by default the study's wandb.project")

    cube = command("inspect", "show what a data file holds, and write a false-colour preview", inspect)
    add, add_output = cube.add_argument, cube.add_mutually_exclusive_group().add_argument
    add("file", metavar="FILE", type=Path, help="ENVI, GeoTIFF, MATLAB, HDF5, NetCDF-4 or npy")
    add_output("--json", action="store_true", help="print JSON, and write no preview")
    add_output("--preview", metavar="PNG", type=Path, help="by default NAME.preview.png, in this folder")
    add("--variable", metavar="NAME", help="the cube, in a file of several arrays")
    add("--band-axis", choices=("first", "middle", "last"), help="where a bare array has its bands")
    add("--wavelengths", metavar="FILE", help="the bands' centres, in place of the file's own")

    probe.add_arguments(command("probe", "find the tile and top-k that a model can bear, and what they save"))
    return arms


def main() -> None:
    with plain_exits():
        if sys.argv[1:2] == ["check"] and not {"-h", "--help"} & set(sys.argv):
            from ablations.commands import train

            words = sys.argv[2:]  # Hydra reads these, its own flags included
            sys.argv[1:] = ["--multirun", *(word for word in words if word != "--pilot")]
            train.main(check_only=True, time_jobs="--pilot" in words)
        else:
            arguments = parser().parse_args()
            arguments.action(arguments)
