"""Do one job, in whichever process it was sent to.

That process imports this before it listens for signals, so this must import nothing slow.
"""

import atexit
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import redirect_stdout
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from hydra.core.utils import env_override
from omegaconf import DictConfig

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.snapshot import code_snapshot
from ablations.launchers.job import Job
from ablations.runs.unfinished import cause_of, save_failure
from ablations.store.folders import is_held
from ablations.training.signals import Stopped, in_slurm_job, process_rank

UNSEEN_LOCK = (
    "A job does not see the lock that the launching process holds, so two jobs could train one stage. "
    "Put `out` on a mount whose flock holds across nodes."
)
MAX_STALLS = 3


def import_training() -> None:
    """Import torch and Lightning. The garbage collector would make that, and the exit, a third slower."""
    if gc.isenabled() and "lightning" not in sys.modules:
        gc.disable()
        try:
            import_module("ablations.runs.runner")
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.freeze)


def work(job: Job) -> Exception | None:
    """Run one job. A failure is recorded in its folder and returned, so that it stops no other job."""
    config = read_only(job.config)
    if (rank := process_rank(config.trainer)) == 0:
        say(f"\n{job.title}", "bold")
    try:
        with env_override(job.environment), code_snapshot(job.sources):
            perform(job, config)
    except Exception as error:
        save_failure(job.folder, config, error, rank)
        say(f"Failed. {cause_of(error)}", "red")
        return error
    return None


def perform(job: Job, config: DictConfig) -> None:
    import_training()
    from ablations.runs.run import Run
    from ablations.runs.runner import execute, execute_untested
    from ablations.training.hardware import local_hardware

    run = Run(config, local_hardware(config.trainer))
    if run.folder != job.run_folder:
        raise InputError(
            "A file that the run reads has changed since the study was launched. Launch it again."
        )
    if job.held and not is_held(job.held):
        raise InputError(UNSEEN_LOCK)
    if in_slurm_job():
        refuse_stalled(job.folder, [stage.folder for stage in run.stages])
    if job.warms_up:
        warm_up = run.with_values({"out": str(run.out / "warm-up")})
        execute_untested(warm_up, warm_up.folder, job.tags)
    result = execute(run, job.tags) if job.tested else execute_untested(run, job.folder, job.tags, job.until)
    if result.status == "finished" and process_rank(config.trainer) == 0:
        metric = run.objective.metric if job.tested else result.stages[-1].chosen_by
        say(f"{metric} {(result.stages[-1].scores | result.metrics)[metric]:z.3f}")


def refuse_stalled(folder: Path, stages: list[Path]) -> None:
    """Fail a job that is requeued again and again and saves nothing. Each requeue leaves a dated mark."""
    if not (restarts := int(os.environ.get("SLURM_RESTART_COUNT", 0))):
        return
    folder.mkdir(parents=True, exist_ok=True)
    *earlier, latest = (folder / f".requeued-{os.environ['SLURM_JOB_ID']}-{n + 1}" for n in range(restarts))
    latest.touch()
    saves = (stage / name for stage in stages for name in ("resume.ckpt", "stage.json"))
    saved = max((path.stat().st_mtime for path in saves if path.exists()), default=0)
    if sum(mark.exists() and mark.stat().st_mtime > saved for mark in earlier) >= MAX_STALLS:
        raise InputError(
            f"The job was requeued {MAX_STALLS} times without progress. Starting, a step or the test "
            "may outlast an attempt: raise hydra.launcher.timeout_min, or avoid preemption."
        )


def join_pool(study: Connection, cores: tuple[int, ...]) -> None:
    """Set up a process of the local pool. It takes signals from the study, and dies with it."""

    def listen() -> None:
        try:
            while True:
                os.kill(os.getpid(), study.recv())
        except (EOFError, OSError):
            os.kill(os.getpid(), signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=listen, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # loky's own cannot start a data loader's workers
    if cores:
        os.sched_setaffinity(0, cores)


def work_in_pool(job: Job) -> tuple[str, int]:
    """Return what the job prints, so that runs' lines do not mix, and the signal that stopped it or 0."""
    import_training()
    from ablations.runs.display import StageProgress

    StageProgress.in_pool = True
    with redirect_stdout(io.StringIO()) as output:
        try:
            work(job)
        except (Stopped, KeyboardInterrupt) as stop:
            return output.getvalue(), getattr(stop, "number", signal.SIGINT)
    return output.getvalue(), 0
