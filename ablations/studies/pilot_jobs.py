"""`arms check --pilot`: a few real steps of each arm, through the launcher, in a scratch folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ablations.config.keys import plain
from ablations.console import say
from ablations.identity.hashing import fingerprint
from ablations.launchers.job import Launcher
from ablations.launchers.queue import QueuedJob, run_states
from ablations.launchers.worker import UNSEEN_LOCK
from ablations.runs.run import Run
from ablations.store.folders import lock_of
from ablations.store.records import read_record, write_record
from ablations.store.result import Result, StageResult
from ablations.store.state import RunState
from ablations.store.study import Check, Plan, Study
from ablations.studies.costs import Costs
from ablations.studies.planning import GridRun
from ablations.studies.waves import jobs_for

STEPS, STEPS_AN_INTERVAL = 50, 10  # the median interval leaves out the first, which warms up
HARMLESS_LR = 1e-8  # the steps take as long, and none diverges for want of a warm-up
LOG_LINES = 5


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    wait_seconds: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Timings:
    """`<out>/timings/<hash>.json`: what a pilot measured of one arm, for the estimates of later commands."""

    stages: dict[str, Timing]


def timings_file(run: Run, launcher: Launcher) -> Path:
    identity = [run.folder.name, plain(run.resolved_config.trainer), run.resolved_values.get("ltm.backend")]
    return run.out / "timings" / f"{fingerprint([*identity, launcher.machine])}.json"


def with_stored_timings(arms: list[GridRun], launcher: Launcher, costs: Costs) -> Costs:
    timed: Costs = {}
    for planned, _, run in arms:
        if (path := timings_file(run, launcher)).exists():
            stages, place = read_record(path, Timings, "Delete it.").stages, (planned.group, planned.label)
            timed[place] = {name: replace(cost, **vars(stages[name])) for name, cost in costs[place].items()}
    if timed:
        say(f"The pilot has timed {len(timed)} of {len(arms)} arms. Its figures are in {path.parent}.")
    return costs | timed


def run_pilot_jobs(
    plan: Plan, arms: list[GridRun], launcher: Launcher, environment: dict[str, str]
) -> list[Check]:
    """Time a few steps of each arm in short jobs, store the timings, and return what the jobs found."""
    say(f"\nPilot: up to {STEPS} steps of each stage of each arm.", "bold")
    brief, checks = launcher.briefly(), []
    with TemporaryDirectory(prefix=".pilot-", dir=arms[0].run.out, ignore_cleanup_errors=True) as name:
        out = Path(name).resolve()
        short = [each.with_values(shortened(each.run, out)) for each in arms]
        study = Study(
            folder=out / "studies/pilot-0",
            name="pilot",
            command="",
            plan=plan,
            runs=[each.planned for each in short],
            checks=[],
            wandb={},
        )
        study.folder.mkdir(parents=True)
        distinct = list({each.planned.folder_name: each for each in short}.values())
        # cuDNN plans for each shape when it first meets it, and a stage may draw many shapes.
        on_gpu, jobs = short[0].run.hardware.accelerator == "gpu", jobs_for(study, distinct, environment)
        jobs = [
            replace(job, tested=False, held=study.folder, rehearses=on_gpu and not job.until) for job in jobs
        ]
        with lock_of(study.folder), brief.serving(study, [each.run for each in short]):
            brief.launch(study, jobs)
        states = run_states(study, queue={})
        for each, (planned, _, run) in zip(short, arms, strict=True):
            state, job = states[each.planned.folder_name]
            title = f"{planned.group} {planned.label}".strip()
            if state.result and state.status == "finished":
                save_timings(state.result.stages, timings_file(run, launcher))
                checks += [*PASSED, *backend_checks(title, state.result, run)]
            else:
                checks.append(failure(title, state, job))
    return checks


PASSED = (
    Check("Jobs", "passed", "Each job found `out`, the code and the data, and trained."),
    Check("Locks", "passed", "Each job saw the lock that this process held."),
)


def shortened(run: Run, out: Path) -> dict[str, object]:
    changes = {"out": str(out), "wandb.mode": "disabled", "logger": {}, "callbacks": {}}
    trainer = {"trainer.log_every": STEPS_AN_INTERVAL, "trainer.validations": 1}
    steps = {f"{stage.name}.steps": min(stage.recipe.steps, STEPS) for stage in run.stages}
    rates = {f"{stage}.lr": HARMLESS_LR for stage in run.task.stages}
    return {
        **changes,
        **trainer,
        **steps,
        **rates,
        "evaluation.val_samples": run.config.evaluation.batch_size,
    }


def save_timings(stages: list[StageResult], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    timings = {s.name: Timing(s.step_seconds, s.data_wait_seconds or 0, s.peak_memory_bytes) for s in stages}
    write_record(path, Timings(timings))


def backend_checks(title: str, result: Result, run: Run) -> Iterator[Check]:
    fused = sorted({name for stage in result.stages for name in stage.attention_backends})
    names = " and ".join([*fused, *([f"the sparse kernel of {result.backend}"] if result.backend else [])])
    on_card = run.hardware.accelerator == "gpu"
    if on_card and ("math" in fused or result.backend == "torch"):
        yield Check("Attention", "warning", f"{title} ran {names}: part of it is not fused, and so is slow.")
    elif names:
        yield Check("Attention", "passed", f"{title} ran {names}.")
    for stage in result.stages:
        if stage.is_bound_by_host:
            fix = "Give each card more samples, with fewer cards for a run."
            yield Check("Host", "warning", f"{stage.name} of {title} leaves its card idle. {fix}")


def failure(title: str, state: RunState, job: QueuedJob | None) -> Check:
    if state.cause == UNSEEN_LOCK or "has no flock" in state.cause:
        return Check("Locks", "failed", state.cause)
    if state.result and state.status != "interrupted":
        return Check("Jobs", "failed", f"{title}: {state.cause}")
    if job and job.log.exists():
        ending = " ".join(job.log.read_text(errors="replace").splitlines()[-LOG_LINES:])
        return Check("Jobs", "failed", f"{title}: its job ended early, with: {ending}")
    fix = "The nodes must see `out` and Python under the same paths as this machine."
    return Check("Jobs", "failed", f"A job ended without a result or a log. {fix}")
