"""The `Study` that a plan is stored as."""

from dataclasses import asdict, astuple
from functools import reduce
from operator import or_
from pathlib import Path

from ablations.config.command_line import command, key_of
from ablations.config.keys import plain
from ablations.identity.hashing import fingerprint, readable
from ablations.store.study import Check, Plan, Study
from ablations.studies.grid import Grid
from ablations.studies.planning import GridRun, factors, group_values

FLAGS = {"main": "-cp", "command-line": "-cd"}  # by Hydra's name for a folder of configs


def new_study(grid: Grid, plan: Plan, runs: list[GridRun], checks: list[Check]) -> Study:
    config, planned = grid.points[0].config, [each.planned for each in runs]
    identity = fingerprint([asdict(plan), sorted(map(astuple, planned))])
    cautions = (text for point in grid.points for text in point.schema.cautions(plain(point.config)))
    return Study(
        folder=Path(config.out) / "studies" / f"{readable(grid.name)}-{identity[:8]}",
        name=grid.name,
        command=repeating_command(grid),
        plan=plan,
        runs=planned,
        checks=checks,
        wandb={key: config.wandb[key] for key in ("project", "entity")},
        glossary=reduce(or_, (each.run.task.schema.glossary | each.run.schema.glossary for each in runs)),
        groups=group_values(grid, runs),
        factors=factors(grid, runs),
        cautions=list(dict.fromkeys(cautions)),
    )


def repeating_command(grid: Grid) -> str:
    hydra = grid.hydra
    flags = ["-m"] if hydra.job.config_name == "train" else ["-m", "-cn", hydra.job.config_name]
    for source in hydra.runtime.config_sources:
        flags += [FLAGS[source.provider], source.path] if source.provider in FLAGS else []
    overrides = [*grid.typed, *hydra.overrides.hydra]
    return command("arms-train", *flags, *(w for w in overrides if key_of(w) not in ("fresh", "hydra.mode")))
