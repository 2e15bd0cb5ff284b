"""Do one job, in whichever process it was sent to.

A SLURM job imports this before submitit listens for signals, so it must import nothing slow.
"""

import os
from pathlib import Path

from hydra.core.utils import env_override
from omegaconf import DictConfig

from ablations.config.keys import read_only
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.pinning import pinning
from ablations.launchers.job import Job
from ablations.runs.unfinished import cause_of, save_failure
from ablations.store.folders import is_held
from ablations.training.signals import in_slurm_job, process_rank

UNSEEN_LOCK = (
    "A job does not see the lock that the launching process holds, so two jobs could train one stage. "
    "Put `out` on a mount whose flock holds across nodes."
)
MAX_STALLS = 3


def work(job: Job) -> Exception | None:
    """Run one job. A failure is recorded in its folder and returned, so that it stops no other job."""
    config = read_only(job.config)
    if (rank := process_rank(config.trainer)) == 0:
        say(f"\n{job.title}", "bold")
    try:
        with env_override(job.environment), pinning(job.sources):
            perform(job, config)
    except Exception as error:
        save_failure(job.folder, config, error, rank)
        say(f"Failed. {cause_of(error)}", "red")
        return error
    return None


def perform(job: Job, config: DictConfig) -> None:
    from ablations.runs.run import Run
    from ablations.runs.runner import execute
    from ablations.runs.untested import execute_untested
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
    if job.rehearses:
        rehearsal = run.with_values({"out": str(run.out / "rehearsal")})
        execute_untested(rehearsal, rehearsal.folder, job.tags)
    result = execute(run, job.tags) if job.tested else execute_untested(run, job.folder, job.tags, job.until)
    if result.status == "finished" and process_rank(config.trainer) == 0:
        last = result.stages[-1]
        metric, scores = (
            (run.objective.metric, result.metrics) if job.tested else (last.chosen_by, last.scores)
        )
        say(f"{metric} {scores[metric]:z.3f}")


def refuse_stalled(folder: Path, stages: list[Path]) -> None:
    """Fail a job that is requeued again and again and saves nothing. Each requeue leaves a dated mark."""
    if not (restarts := int(os.environ.get("SLURM_RESTART_COUNT", 0))):
        return
    folder.mkdir(parents=True, exist_ok=True)
    *earlier, own = (folder / f".requeued-{os.environ['SLURM_JOB_ID']}-{n + 1}" for n in range(restarts))
    own.touch()
    saves = (stage / name for stage in stages for name in ("resume.ckpt", "stage.json"))
    saved = max((path.stat().st_mtime for path in saves if path.exists()), default=0)
    if sum(mark.exists() and mark.stat().st_mtime > saved for mark in earlier) >= MAX_STALLS:
        raise InputError(
            f"The job was requeued {MAX_STALLS} times without progress. Starting, a step or the test "
            "may outlast an attempt: raise hydra.launcher.timeout_min, or avoid preemption."
        )
