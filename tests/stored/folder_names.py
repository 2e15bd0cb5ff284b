"""The folders that each built-in study would make. As a script, this prints them for all studies."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from ablations.api.study import launcher_for
from ablations.studies.planning import make_plan
from ablations.studies.record import new_study
from ablations.studies.tuning import with_tuning
from tests.commands import ROOT, grid_of
from tests.data.fields import write_spectral_earth

STUDIES = sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml"))


def folder_names(sweep, scratch, seeds="0"):
    """The study's folder, and each run's with its stages, at the values from which any search starts."""
    words = [f"sweep={sweep}", "trainer.accelerator=cpu", *([f"seed={seeds}"] if seeds else [])]
    if sweep == "abc_spectral_earth":
        words += [f"data.root={write_spectral_earth(scratch / 'earth', side=128)}", "data.task=enmap_cdl"]
    grid = grid_of(scratch / "out", *words)
    usual = 3 if sweep == "abc_spectral_earth" else 5
    assert grid.planned_seeds == list(range((grid.points[0].config.plan.looks or [usual])[-1]))
    assert len(grid.points) >= 3
    plan, runs = make_plan(grid, launcher_for(grid.hydra).hardware)
    study = new_study(grid, with_tuning(plan, grid), runs, checks=[])
    return sorted({study.folder.name, *(folder.name for each in runs for folder in each.run.folders)})


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        names = {sweep: folder_names(sweep, Path(scratch), *sys.argv[1:]) for sweep in STUDIES}
    print(json.dumps(names, indent=1))
