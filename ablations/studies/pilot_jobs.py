"""`arms check --pilot`: a few real steps of each arm, through the launcher, in a scratch folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ablations.config.keys import as_typed, plain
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
    trainer = run.identity.without_added({"trainer": plain(run.resolved_config.trainer)})["trainer"]
    identity = [run.folder.name, trainer, run.resolved_values.get("ltm.backend")]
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
    """Time a few steps of each arm in each mode of `trainer.compile`, and return what the jobs found."""
    first = arms[0].run
    asked = first.config.trainer.compile
    # On a CPU, compiling takes longer than the rest of a pilot.
    others = [False, True, "cuda_graphs"] if first.hardware.accelerator == "gpu" else [False]
    checks, seconds, figures = list[Check](), {}, []
    for mode in dict.fromkeys([asked, *others]):
        say(
            f"\nPilot: up to {STEPS} steps of each stage of each arm, with trainer.compile={as_typed(mode)}.",
            "bold",
        )
        changed = [each.with_values({} if mode == asked else {"trainer.compile": mode}) for each in arms]
        found, timed = time_arms(plan, changed, launcher, environment)
        checks = checks or found
        if not (failed := [check.detail for check in found if check.outcome == "failed"]):
            seconds[mode] = sum(steps * stage.step_seconds for steps, stage in timed)
            compiling = sum(stage.notes.get("compile_seconds", 0) for _, stage in timed)
            once = f", after compiling once for {compiling:,.0f} s" if mode else ""
            figures.append(f"With {as_typed(mode)} they take {seconds[mode]:,.1f} s{once}.")
        elif mode == asked:
            return checks
        else:
            figures.append(f"With {as_typed(mode)} a job failed ({failed[0]}).")
    if len(figures) == 1:
        return [
            *checks,
            Check("Modes", "not applicable", "On a CPU, add trainer.compile=true to time both modes."),
        ]
    fastest = as_typed(min(seconds, key=seconds.__getitem__))
    headline = f"The steps of one seed of all arms are fastest with trainer.compile={fastest}."
    return [*checks, Check("Modes", "estimate", " ".join([headline, *figures]))]


def time_arms(
    plan: Plan, arms: list[GridRun], launcher: Launcher, environment: dict[str, str]
) -> tuple[list[Check], list[tuple[int, StageResult]]]:
    """Run the short jobs and store their timings. Each timed stage comes with its full number of steps."""
    brief, checks, timed = launcher.briefly(), [], []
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
        # cuDNN plans for each shape when it first meets it. A compiled stage meets them all beforehand.
        cold = short[0].run.hardware.accelerator == "gpu" and not short[0].run.config.trainer.compile
        jobs = [
            replace(job, tested=False, held=study.folder, rehearses=cold and not job.until)
            for job in jobs_for(study, distinct, environment)
        ]
        with lock_of(study.folder), brief.serving(study, [each.run for each in short]):
            brief.launch(study, jobs)
        states = run_states(study, queue={})
        for each, (planned, _, run) in zip(short, arms, strict=True):
            state, job = states[each.planned.folder_name]
            title = f"{planned.group} {planned.label}".strip()
            if state.result and state.status == "finished":
                save_timings(state.result.stages, timings_file(run, launcher))
                steps = {stage.name: stage.recipe.steps for stage in run.stages}
                timed += [(steps[stage.name], stage) for stage in state.result.stages]
                checks += [*PASSED, *backend_checks(title, state.result, run)]
            else:
                checks.append(failure(title, state, job))
    return checks, timed


PASSED = (
    Check("Jobs", "passed", "Each job found `out`, the code and the data, and trained."),
    Check("Locks", "passed", "Each job saw the lock that this process held."),
)


def shortened(run: Run, out: Path) -> dict[str, object]:
    changes = {"out": str(out), "wandb.mode": "disabled", "logger": {}, "callbacks": {}}
    if run.hardware.accelerator == "gpu" and run.config.parallel != 1:
        changes["parallel"] = "auto"  # so that each job has a GPU to itself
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
    on_gpu = run.hardware.accelerator == "gpu"
    if on_gpu and ("math" in fused or result.backend == "torch"):
        yield Check("Attention", "warning", f"{title} ran {names}: part of it is not fused, and so is slow.")
    elif names:
        yield Check("Attention", "passed", f"{title} ran {names}.")
    for stage in result.stages:
        if stage.is_bound_by_host:
            fix = "Set trainer.compile=cuda_graphs, or give each GPU more samples, with fewer GPUs for a run."
            yield Check("Host", "warning", f"{stage.name} of {title} leaves its GPU idle. {fix}")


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
