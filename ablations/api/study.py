"""A study, from its overrides to its report."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override
from omegaconf import DictConfig

from ablations.config.command_line import command, for_hydra, key_of
from ablations.config.composing import new_hydra
from ablations.config.keys import plain
from ablations.config.mistakes import compose_study, explained
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.snapshot import code_snapshot
from ablations.launchers.job import Conclude, Detached, Job, Launch, Launcher
from ablations.launchers.local import LocalLauncher
from ablations.launchers.worker import import_training
from ablations.store.folders import check_writable
from ablations.store.result import Result, read_state
from ablations.store.study import Study
from ablations.studies.grid import Grid
from ablations.studies.pairing import as_far_as_needed


@dataclass(frozen=True)
class StudyResult:
    comparisons: list[dict[str, Any]]  # as in `report.json`
    results: list[Result]
    folder: Path


def study(*overrides: str, config_dir: str | Path | None = None) -> StudyResult:
    """Check a study, run what is unfinished, and report. `config_dir` is the `-cd` of `train.py`."""
    words = list(map(for_hydra, overrides))
    with (
        code_snapshot(),
        new_hydra(words, config_dir) as hydra,
        explained(loader := hydra.config_loader, words),
    ):
        if any(key_of(word) == "hydra/sweeper" for word in words):
            raise InputError("A study has its own sweeper. Leave out hydra/sweeper, or use train.py -m.")
        result = run_study(Grid(words, loader, compose_study(loader, "train", words)))
    assert result is not None
    return result


def run_study(grid: Grid, check_only: bool = False, time_jobs: bool = False) -> StudyResult | None:
    """Plan, check, launch in waves, and report (docs/architecture.md)."""
    launcher = launcher_for(grid.hydra, conclude)
    launcher.check(grid.points, launches := time_jobs or not check_only)
    if launches:
        check_writable(Path(grid.points[0].config.out))

    import_training()  # only now, so that a mistake above need not wait for torch
    from ablations.reports import write_report
    from ablations.studies.checks import checked
    from ablations.studies.planning import make_plan
    from ablations.studies.record import new_study
    from ablations.studies.tuning import with_tuning
    from ablations.studies.waves import Waves
    from ablations.task import forget_files

    forget_files()
    plan, runs = make_plan(grid, launcher.hardware)
    plan, runs, checks = checked(grid, with_tuning(plan, grid), runs, launcher, time_jobs)
    if check_only:
        return None

    waves = Waves(new_study(grid, plan, runs, checks), runs, plain(grid.hydra.job.env_set))
    waves.advance(first=True)
    say(f"Follow it with: {command('arms', 'status', waves.study.folder)}")
    concluding = False
    try:
        with launcher.serving(waves.study, [each.run for each in runs]) as launch:
            for jobs in waves:
                sequel = None if launcher.trains_here else partial(take_up, *waves.freeze())
                launch(waves.study, jobs, sequel)
            if launcher.trains_here:
                waves.time_arms()
            concluding = True
            comparisons = conclude(waves.study)
    except Detached as reason:
        say(str(reason))
        return StudyResult([], [], waves.study.folder)
    except BaseException:
        if launcher.trains_here and not concluding:  # nothing trains on, so report what has finished
            write_report(waves.study)
        raise
    return StudyResult(comparisons, finished_results(waves.study), waves.study.folder)


def take_up(folder: Path, env: dict, sources: dict, state: bytes, launch: Launch, wave: list[Job]) -> None:
    """Go on with a study whose command has gone, from the wave that was under way."""
    with env_override(env), code_snapshot(sources):
        import_training()
        from ablations.studies.waves import Waves

        waves = Waves.thaw(folder, env, state)
        for jobs in chain([wave], waves):
            launch(waves.study, jobs, partial(take_up, *waves.freeze()))
        conclude(waves.study)


def conclude(study: Study) -> list[dict[str, Any]]:
    """Write the report, send W&B the verdict, renew any saved dashboard, and return the comparisons."""
    from ablations.reports import write_report
    from ablations.reports.dashboard import publish
    from ablations.reports.wandb_verdict import log_study

    comparisons = write_report(study, then=partial(log_study, study))
    if study.wandb.get("mode") == "online" and (study.folder / "dashboard.json").exists():
        try:
            publish(study, dry_run=False, entity=None, project=None)
        except InputError as error:
            say(str(error), "yellow")
    return comparisons


def finished_results(study: Study) -> list[Result]:
    states = list(map(read_state, dict.fromkeys(map(study.folder_of, as_far_as_needed(study).runs))))
    results = [state.result for state in states if state.result and state.status == "finished"]
    if undone := len(states) - len(results):
        status = command("arms", "status", study.folder)
        raise InputError(f"{undone} of {len(states)} runs did not finish. See why: {status}")
    return results


def launcher_for(hydra: DictConfig, conclude: Conclude = None) -> Launcher:
    """The launcher that Hydra's own section of the config chooses."""
    kind, name = hydra.launcher._target_.rpartition(".")[2], hydra.runtime.choices["hydra/launcher"]
    if kind == "SlurmLauncher":
        from ablations.launchers.slurm import SlurmLauncher  # submitit takes a moment

        return SlurmLauncher(hydra.launcher, conclude)
    if kind != "BasicLauncher":
        raise InputError(
            f"A study cannot use hydra/launcher={name}. "
            "Leave it out to train here, or use hydra/launcher=slurm_h100."
        )
    return LocalLauncher()
