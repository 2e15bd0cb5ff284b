"""The `Study` that a plan is stored as."""

from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import reduce
from operator import or_
from pathlib import Path

from ablations.config.command_line import command, key_of
from ablations.config.keys import plain
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint, readable
from ablations.store.study import Check, Plan, PlannedRun, Study, load_study
from ablations.studies.axes import keys_of
from ablations.studies.grid import Grid
from ablations.studies.planning import GridRun, value_of

FLAGS = {"main": "-cp", "command-line": "-cd"}  # by Hydra's name for a folder of configs


def new_study(grid: Grid, plan: Plan, runs: list[GridRun], checks: list[Check]) -> Study:
    config, planned = grid.points[0].config, [each.planned for each in runs]
    identity = plan_hash(plan, planned)
    folder = Path(config.out) / "studies" / (config.plan.name or f"{readable(grid.name)}-{identity}")
    if config.plan.name and (folder / "study.json").exists() and not config.fresh:
        refuse_dropping(load_study(folder), planned)
    warnings = (text for point in grid.points for text in point.schema.cautions(plain(point.config)))
    groups, factors = dict[str, dict[str, str]](), {}
    for one, point, _ in runs:
        rung = {"rung": point.rung} if point.rung else {}
        groups.setdefault(one.group, {key: value_of(point, key) for key in grid.by} | rung)
        # The overrides that make the arm. A key keeps its plus, so that it can be pasted.
        bundle = grid.arms[point.name]
        added = keys_of(axis for axis in grid.axes + bundle if axis.key.startswith("+"))
        keys = [key for key in grid.varied + sorted(keys_of(bundle)) if key in point.overrides]
        factors[one.label] = {"++" * (key in added) + key: point.overrides[key] for key in keys}
    return Study(
        folder=folder,
        name=grid.name,
        command=repeating_command(grid),
        plan=plan,
        runs=planned,
        checks=checks,
        wandb=plain(config.wandb),
        glossary=reduce(or_, (each.run.task.schema.glossary | each.run.schema.glossary for each in runs)),
        groups=groups,
        factors=factors,
        cautions=list(dict.fromkeys(warnings)),
        batch_keys=sorted({key for each in runs for key in each.run.task.batch_keys()}),
    )


def plan_hash(plan: Plan, runs: list[PlannedRun]) -> str:
    return fingerprint([asdict(plan), sorted(map(astuple, runs))])[:8]


def refuse_dropping(earlier: Study, runs: list[PlannedRun]) -> None:
    """A command describes all of a named study, and not only what it adds."""
    kept = {(run.label.split()[0], run.seed) for run in runs}
    if dropped := [run for run in earlier.runs if (run.label.split()[0], run.seed) not in kept]:
        raise InputError(
            f"The study {earlier.name} has runs that this command lacks, such as {dropped[0].title}. List "
            f"those too, or choose another plan.name.\nIts command was: {earlier.command}"
        )


def keep_replaced_plan(study: Study) -> None:
    """Where a named study gives up runs, as after a change of settings, keep its earlier plan too."""
    with suppress(InputError):
        earlier = load_study(study.folder)
        trained = {run.folder_name for run in earlier.runs if earlier.folder_of(run).exists()}
        if study.folder.name == study.name and not trained <= {run.folder_name for run in study.runs}:
            kept = study.folder.with_name(f"{study.name}-{plan_hash(earlier.plan, earlier.runs)}")
            replace(earlier, folder=kept).save()
            say(f"Some runs of {study.name} are others now. Its earlier plan is kept as {kept}.")


def repeating_command(grid: Grid) -> str:
    hydra = grid.hydra
    flags = ["-m"] if hydra.job.config_name == "train" else ["-m", "-cn", hydra.job.config_name]
    for source in hydra.runtime.config_sources:
        flags += [FLAGS[source.provider], source.path] if source.provider in FLAGS else []
    words, once = [*grid.words, *hydra.overrides.hydra], ("fresh", "stale", "hydra.mode")
    return command("arms-train", *flags, *(word for word in words if key_of(word) not in once))
