"""The timing jobs of `arms check --pilot`: a few real steps of each arm, through the launcher."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ablations.config.keys import as_typed, plain
from ablations.console import say
from ablations.identity.hashing import fingerprint
from ablations.launchers.job import Launcher
from ablations.launchers.states import JobState, StudyState
from ablations.launchers.worker import UNSEEN_LOCK
from ablations.runs.run import Run
from ablations.store.folders import lock_of
from ablations.store.records import read_record, write_record
from ablations.store.result import Result, StageResult
from ablations.store.study import Check, Plan, Study
from ablations.studies.costs import Costs
from ablations.studies.planning import GridRun
from ablations.studies.waves import jobs_for

STEPS, LOG_EVERY = 50, 10  # the median interval leaves out the first, which warms up
HARMLESS_LR = 1e-8  # the steps take as long, and none diverges for want of a warm-up
LOG_LINES = 5


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    wait_seconds: float
    peak_memory_bytes: int

    @classmethod
    def of(cls, stage: StageResult) -> "Timing":
        return cls(stage.step_seconds, stage.data_wait_seconds or 0, stage.peak_memory_bytes)


@dataclass(frozen=True)
class Timings:
    """`<out>/timings/<hash>.json`: what a timing job measured of one arm, for later estimates."""

    stages: dict[str, Timing]


def timings_file(run: Run, launcher: Launcher) -> Path:
    trainer = run.identity.without_added({"trainer": plain(run.resolved_config.trainer)})["trainer"]
    identity = [run.folder.name, trainer, run.resolved_values.get("ltm.backend")]
    return run.out / "timings" / f"{fingerprint([*identity, launcher.machine])}.json"


def with_stored_timings(arms: list[GridRun], launcher: Launcher, costs: Costs) -> Costs:
    timed: Costs = {}
    for each in arms:
        if (path := timings_file(each.run, launcher)).exists():
            stages, counted = read_record(path, Timings, "Delete it.").stages, costs[each.arm]
            timed[each.arm] = {name: replace(cost, **vars(stages[name])) for name, cost in counted.items()}
    if timed:
        say(f"Timing jobs have measured {len(timed)} of {len(arms)} arms. The figures are in {path.parent}.")
    return costs | timed


def run_timing_jobs(plan: Plan, arms: list[GridRun], launcher: Launcher, env: dict[str, str]) -> list[Check]:
    """Time a few steps of each arm in each mode of `trainer.compile`, and return what the jobs found."""
    asked, on_gpu = arms[0].run.config.trainer.compile, arms[0].run.hardware.accelerator == "gpu"
    checks, seconds, figures = list[Check](), {}, []
    # On a CPU, compiling takes longer than the rest of a timing job.
    for mode in dict.fromkeys([asked, False, *[True, "cuda_graphs"] * on_gpu]):
        name, found, steps, compiling = as_typed(mode), list[Check](), 0.0, 0.0
        say(f"\nTiming up to {STEPS} steps of each stage of each arm, with trainer.compile={name}.", "bold")
        changed = [each.with_values({} if mode == asked else {"trainer.compile": mode}) for each in arms]
        for each, state in zip(changed, timing_jobs(plan, changed, launcher, env), strict=True):
            if not (state.result and state.status == "finished"):
                found.append(failure(each.title, state))
                continue
            found += job_checks(each, state.result)
            (path := timings_file(each.run, launcher)).parent.mkdir(exist_ok=True)
            write_record(path, Timings({stage.name: Timing.of(stage) for stage in state.result.stages}))
            full = {stage.name: stage.recipe.steps for stage in each.run.stages}
            steps += sum(full[stage.name] * stage.step_seconds for stage in state.result.stages)
            compiling += sum(stage.notes.get("compile_seconds", 0) for stage in state.result.stages)
        checks = checks or found
        if not (failed := [check.detail for check in found if check.outcome == "failed"]):
            seconds[name], once = steps, f", after compiling once for {compiling:,.0f} s" if mode else ""
            figures.append(f"With {name} they take {steps:,.1f} s{once}.")
        elif mode == asked:
            return checks
        else:
            figures.append(f"With {name} a job failed ({failed[0]}).")
    if len(figures) == 1:
        return [*checks, Check("Modes", "not applicable", "On a CPU, trainer.compile=true times both modes.")]
    fastest = min(seconds, key=seconds.__getitem__)
    headline = f"The steps of one seed of all arms are fastest with trainer.compile={fastest}."
    return [*checks, Check("Modes", "estimate", " ".join([headline, *figures]))]


def timing_jobs(plan: Plan, arms: list[GridRun], launcher: Launcher, env: dict) -> Iterator[JobState]:
    """Run a short job for each arm, and yield its state while the scratch folder still holds its log."""
    with TemporaryDirectory(prefix=".timing-", dir=arms[0].run.out, ignore_cleanup_errors=True) as name:
        (folder := Path(name).resolve() / "studies/timing").mkdir(parents=True)
        short = [each.with_values(shortened(each.run) | {"out": str(folder.parents[1])}) for each in arms]
        planned, run = [each.planned for each in short], short[0].run
        study = Study(folder=folder, name="timing", command="", plan=plan, runs=planned, checks=[], wandb={})
        # cuDNN plans for each shape when it first meets it. A compiled stage meets them all beforehand.
        cold = run.hardware.accelerator == "gpu" and not run.config.trainer.compile
        jobs = jobs_for(study, list({each.name: each for each in short}.values()), env)
        jobs = [replace(job, tested=False, held=folder, warms_up=cold and not job.until) for job in jobs]
        with lock_of(folder), launcher.serving(study, [each.run for each in short], brief=True) as launch:
            launch(study, jobs, None)
        states = StudyState(study, queue={}).runs
        yield from (states[each.name] for each in short)


def shortened(run: Run) -> dict[str, object]:
    changes = {"wandb.mode": "disabled", "logger": {}, "callbacks": {}, "trainer.validations": 1}
    changes |= {"trainer.log_every": LOG_EVERY, "evaluation.val_samples": run.config.evaluation.batch_size}
    if run.hardware.accelerator == "gpu" and run.config.parallel != 1:
        changes["parallel"] = "auto"  # so that each job has a GPU to itself
    for stage in run.stages:
        changes |= {f"{stage.name}.steps": min(stage.recipe.steps, STEPS), f"{stage.name}.lr": HARMLESS_LR}
    return changes


def job_checks(each: GridRun, result: Result) -> Iterator[Check]:
    yield Check("Jobs", "passed", "Each job found `out`, the code and the data, and trained.")
    yield Check("Locks", "passed", "Each job saw the lock that this process held.")
    fused = sorted({name for stage in result.stages for name in stage.attention_backends})
    names = " and ".join([*fused, *([f"the sparse kernel of {result.backend}"] if result.backend else [])])
    if each.run.hardware.accelerator == "gpu" and ("math" in fused or result.backend == "torch"):
        yield Check("Attention", "warning", f"{each.title} ran {names}: part of it is unfused, and so slow.")
    elif names:
        yield Check("Attention", "passed", f"{each.title} ran {names}.")
    fix = "Set trainer.compile=cuda_graphs, or give each GPU more samples, with fewer GPUs for a run."
    for stage in (stage for stage in result.stages if stage.is_bound_by_host):
        yield Check("Host", "warning", f"{stage.name} of {each.title} leaves its GPU idle. {fix}")


def failure(title: str, state: JobState) -> Check:
    if state.cause == UNSEEN_LOCK or "has no flock" in state.cause:
        return Check("Locks", "failed", state.cause)
    if state.result and state.status != "interrupted":
        return Check("Jobs", "failed", f"{title}: {state.cause}")
    if state.job_log:
        ending = " ".join(state.job_log.read_text(errors="replace").splitlines()[-LOG_LINES:])
        return Check("Jobs", "failed", f"{title}: its job ended early, with: {ending}")
    fix = "The nodes must see `out` and Python under the same paths as this machine."
    return Check("Jobs", "failed", f"A job ended without a result or a log. {fix}")
