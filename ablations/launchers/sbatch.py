"""Hand jobs to `sbatch`, through submitit, and put its refusals into words."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit import AutoExecutor

from ablations.errors import InputError

Options = dict[str, Any]  # as `hydra.launcher` names them

USUAL_ARRAY_SIZE = 1001
RETRY_SECONDS = (2, 10, 30)
BUSY = re.compile(r"timed out|Unable to contact|temporarily unavailable|Zero Bytes", re.IGNORECASE)
# An option -> a pattern of the SBATCH_ variables that would beat it, where that is not just its name.
RIVALS = {
    "timeout_min": "TIMELIMIT",
    "name": "JOB_NAME|OUTPUT|ERROR|OPEN_MODE|SIGNAL|ARRAY_INX|WAIT",  # every job has one
    "requeue": "REQUEUE|NO_REQUEUE",
    **dict.fromkeys(["mem_gb", "mem_per_cpu", "mem_per_gpu"], "MEM_PER_NODE|MEM_PER_CPU|MEM_PER_GPU"),
    **dict.fromkeys(["gres", "gpus_per_node", "gpus_per_task"], "GRES|GPUS|GPUS_PER_NODE|GPUS_PER_TASK"),
}


class Refused(InputError):
    """SLURM has not taken a job. The first line of the message says why."""


class OverLimit(Refused):
    """The user has as many jobs in the queue as they may."""


def from_snapshot(options: Options, snapshot: Path) -> Options:
    """The options with which a job imports the project from `snapshot`, and all else as this process does."""
    # Python would put the working folder first.
    working = [Path.cwd()] if Path.cwd() in (Path(entry).absolute() for entry in sys.path) else []
    search_path = shlex.quote(":".join(map(str, [snapshot, *working])))
    setup = [
        *(options["setup"] or []),
        f"cd {shlex.quote(str(Path.cwd()))}",
        f'export PYTHONSAFEPATH=1 PYTHONPATH={search_path}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        "export SLURM_EXPORT_ENV=ALL",  # under a site's --export=NONE, srun would pass on none of these
        "export SLURM_KILL_BAD_EXIT=1",  # one failed rank ends the others
    ]
    if options["cpus_per_task"]:  # since SLURM 22.05, srun may not inherit it from sbatch
        setup.append(f"export SRUN_CPUS_PER_TASK={options['cpus_per_task']}")
    return options | {"setup": setup}


def with_parameters(options: Options, **parameters: str) -> Options:
    """The options with further parameters for sbatch. Empty ones are left out."""
    added = {name: value for name, value in parameters.items() if value}
    return options | {"additional_parameters": options["additional_parameters"] | added}


def with_time_limit(options: Options, minutes: int) -> Options:
    """The options of a job that works for at most this long."""
    return options | {"timeout_min": min(options["timeout_min"], minutes + options["signal_delay_s"] // 60)}


def submit(options: Options, logs: Path, function: Callable[[Any], None], items: Sequence[Any]) -> list[str]:
    """Submit an array that calls `function` with each item, and return its jobs' ids."""
    asked, python = dict(options), shlex.quote(sys.executable)
    if not asked.get("use_srun", True):  # SLURM warns only a job's steps, unless told to warn the script
        python = f"exec {python}"
        asked = with_parameters(asked, signal=f"B:USR2@{asked['signal_delay_s']}")
    requeues, generic = asked.pop("max_num_timeout"), {field.name for field in fields(BaseQueueConf)}
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            executor = AutoExecutor(logs / "%j", "slurm", slurm_max_num_timeout=requeues, slurm_python=python)
            executor.update_parameters(**{k if k in generic else f"slurm_{k}": v for k, v in asked.items()})
            with hidden_variables(asked):
                return [queued.job_id for queued in executor.map_array(function, items)]
        except (RuntimeError, FileNotFoundError) as error:  # sbatch failed, or this node has none
            if not (BUSY.search(str(error)) and pauses):
                raise refusal(error) from error
            time.sleep(pauses.pop(0))


def refusal(error: Exception) -> Refused:
    lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
    advice = "Check the hydra.launcher settings, such as partition, account, gres and timeout_min."
    if BUSY.search(str(error)):
        advice = "Its controller is busy. The same command tries again, and submits nothing twice."
    kind = OverLimit if re.search("MaxSubmitJob|GrpSubmitJob", str(error)) else Refused
    return kind(f"SLURM refused the jobs: {'; '.join(filter(None, lines))}\n{advice}")


@contextmanager
def hidden_variables(options: Options) -> Iterator[None]:
    """Hide from sbatch the variables that would beat our options, and those that hold only here."""
    stated = [key for key, value in (options | options["additional_parameters"]).items() if value is not None]
    rivals = "|".join(RIVALS.get(key, key.upper().replace("-", "_")) for key in stated)
    local = ["WANDB_SERVICE$", *["SLURM_(?!CONF)", "SLURMD_", "SRUN_"] * ("SLURM_JOB_ID" in os.environ)]
    pattern = re.compile("|".join([f"SBATCH_({rivals})$", *local, "SLURM_CLUSTERS$"]))
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if pattern.match(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def longest_array(cluster: str) -> int:
    """The most jobs that this cluster takes in one array. A single job is submitted as no array."""
    limits = []
    with suppress(OSError):  # a compute node may lack scontrol
        query = ["scontrol", *[f"--clusters={cluster}"] * bool(cluster), "show", "config"]
        config = subprocess.run(query, capture_output=True, text=True).stdout
        limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(min(map(int, limits), default=USUAL_ARRAY_SIZE), 1)


def waiting_for(options: Options, needed: list[str], ahead: Iterable[str]) -> Options:
    """The options of a job that waits for `needed` to succeed, and for `ahead` to end."""
    conditions = [f"afterany:{job}" for job in ahead] + [f"afterok:{job}" for job in needed]
    if needed:  # it inherits the user's dependency from those. If one fails, it must not pend for ever
        return with_parameters(options, dependency=",".join(conditions), kill_on_invalid_dep="yes")
    conditions.append(str(options["additional_parameters"].get("dependency") or ""))
    return with_parameters(options, dependency=",".join(filter(None, conditions)))
