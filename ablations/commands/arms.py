"""`arms`: before, during and after a study."""

import argparse
import json
import re
import sys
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


def check(overrides: list[str]) -> None:
    from ablations.commands import train

    sys.argv[1:] = ["--multirun", *(word for word in overrides if word != "--pilot")]
    train.main(check_only=True, pilot="--pilot" in overrides)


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
    columns = [name.strip() for name in re.findall(r"(?:\[.*?]|[^,])+", arguments.columns or "")]
    write_report(
        study, arguments.metric, arguments.baseline, rename, None if arguments.columns is None else columns
    )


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
        hints = [
            f"Here, {key} is {INSPECT_ARGUMENTS[key]}." for key in error.keys if key in INSPECT_ARGUMENTS
        ]
        raise InputError(" ".join([str(error), *hints])) from error


def parser() -> argparse.ArgumentParser:
    arms = argparse.ArgumentParser(
        prog="arms", description="Check, follow and report a study of attention arms."
    )
    commands = arms.add_subparsers(required=True, metavar="COMMAND")
    about = "check that a comparison is fair, and estimate its cost; takes the overrides of train.py"
    checks = commands.add_parser("check", help=about, description=about)
    checks.add_argument("overrides", nargs="*")
    checks.add_argument("--pilot", action="store_true", help="time a few steps of each arm, in short jobs")

    def on_study(action: object, name: str, about: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument(
            "folder", metavar="DIR", type=Path, help="a study's folder, <out>/<plan.name>, or an `out`"
        )
        command.set_defaults(action=action)
        return command

    states = on_study(status, "status", "show each run's state, loss, score and time")
    states.add_argument(
        "--watch",
        metavar="SECONDS",
        nargs="?",
        const=10,
        type=probe.count,
        help="show it again every 10 seconds, until the study has ended",
    )
    page = on_study(report, "report", "print the verdict, and write the report's page, tables and figures")
    page.add_argument(
        "--metric",
        help="judge by this one instead, such as val/accuracy; the report is then not prespecified",
    )
    page.add_argument("--baseline", metavar="ARM", help="compare with this one instead; likewise")
    page.add_argument(
        "--rename",
        metavar="ARM=NAME",
        action="append",
        default=[],
        help="show an arm under another name, from now on",
    )
    page.add_argument(
        "--columns",
        metavar="A,B",
        help="of the table for a paper: score, chosen, difference, verdict, seeds, any metric or cost, "
        "and the groups or rungs to keep. They hold from now on",
    )
    workspace = on_study(dashboard, "dashboard", "create or update the study's W&B workspace")
    workspace.add_argument("--dry-run", action="store_true", help="print it instead; needs no account")
    workspace.add_argument("--entity", help="the W&B user or team; by default the study's wandb.entity")
    workspace.add_argument("--project", help="by default the study's wandb.project")

    about = "show what a data file holds, and write a false-colour preview"
    cube = commands.add_parser("inspect", help=about, description=about)
    cube.add_argument("file", metavar="FILE", type=Path, help="ENVI, GeoTIFF, MATLAB, HDF5, NetCDF-4 or npy")
    output = cube.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON, and write no preview")
    output.add_argument(
        "--preview", metavar="PNG", type=Path, help="by default NAME.preview.png, in this folder"
    )
    cube.add_argument("--variable", metavar="NAME", help="the cube, in a file of several arrays")
    cube.add_argument(
        "--band-axis", choices=("first", "middle", "last"), help="where a bare array has its bands"
    )
    cube.add_argument("--wavelengths", metavar="FILE", help="the bands' centres, in place of the file's own")
    cube.set_defaults(action=inspect)

    about = "find the tile and top-k that a trained model can bear, and what they save"
    probe.add_arguments(commands.add_parser("probe", help=about, description=about))
    return arms


def main() -> None:
    with plain_exits():
        if sys.argv[1:2] == ["check"] and not {"-h", "--help"} & set(sys.argv):
            check(sys.argv[2:])  # Hydra reads these, its own flags included
        else:
            arguments = parser().parse_args()
            arguments.action(arguments)
