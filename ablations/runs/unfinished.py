"""`result.json` before a run has scores: as it begins, and when it fails. Nothing here imports torch."""

import os
import traceback
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from omegaconf import DictConfig

from ablations.config.keys import plain
from ablations.errors import InputError, shortage
from ablations.store.files import write_text
from ablations.store.result import Result, read_result

NO_RENDEZVOUS = (
    "Its nodes must reach each other's ports. "
    "Try NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME in hydra.launcher.setup."
)


def new_result(folder: Path, config: DictConfig) -> Result:
    return Result(
        folder=folder,
        status="running",
        arm=config.arm,
        seed=config.seed,
        task=config.task.name,
        metrics={},
        started=datetime.now(UTC).isoformat(),
        config=plain(config),
    )


def save_failure(folder: Path, config: DictConfig, error: Exception, rank: int) -> None:
    """Every rank leaves its traceback. The first to fail names the cause: the others only lost their peer."""
    log = folder / f"error-rank{rank}.log"
    # A result that cannot be read is not ours to overwrite, and a full disk must not hide the first error.
    with suppress(InputError, OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(log, "".join(traceback.format_exception(error)))
        result = read_result(folder) or new_result(folder, config)
        job = os.environ.get("SLURM_JOB_ID")
        by_a_peer = result.log != log.name and result.failed_in_job == job
        if result.status == "running" or (result.status == "failed" and not by_a_peer):
            replace(result, status="failed", cause=cause_of(error), log=log.name, failed_in_job=job).save()


def cause_of(error: Exception) -> str:
    lack = shortage(error)
    text = " ".join((lack or str(error)).splitlines()[:2])
    if type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        return f"The job's ranks did not find each other: {text[:200]} {NO_RENDEZVOUS}"
    return text if lack or isinstance(error, InputError) else f"{type(error).__name__}: {text[:400]}"
