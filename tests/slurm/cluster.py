"""Launch studies on the cluster of `with-cluster`, and ask it about their jobs.

Each process of a job takes seconds to import torch, so jobs are held wherever they need not run.
"""

import json
import re
import subprocess
import time
from contextlib import chdir
from unittest import mock

from ablations.launchers import submitter
from ablations.launchers.states import StudyState
from ablations.store.study import find_study
from tests.commands import QUICK, ROOT, arms, call, train_command

COMMON = (*QUICK, "model.depth=1", "trainer.accelerator=cpu", "trainer.validations=1")
TINY = ("task=synthetic", *COMMON)
# Two runs with one pretraining.
SHARING = (*COMMON, "finetune.band_share=[0.1,0.1]", "finetune.steps=1", "finetune.lr=1e-3,1e-2")
ON_SLURM = "hydra/launcher=slurm_h100"
TWO_RANKS = "hydra.launcher.gpus_per_node=2"
PLANTED = ("-cd", ROOT / "tests/slurm/conf")
HELD = "+hydra.launcher.additional_parameters.hold=true"


def before_waiting(action):
    """A context in which a command takes this action once its jobs are queued."""
    await_jobs = submitter.await_jobs
    return mock.patch.object(submitter, "await_jobs", lambda *given: (action(), await_jobs(*given))[1])


def launch(out, *overrides, meanwhile=lambda: None):
    """A study on SLURM from this process, with the planted arms on offer."""
    with chdir(ROOT), before_waiting(meanwhile):
        call(train_command.main, "-m", *PLANTED, f"out={out}", ON_SLURM, *overrides)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout


def queued():
    return ask("squeue", "--noheader", "--array", "--states=pending,running", "--format=%i").split()


def described(state):
    return dict(re.findall(r"(\S+?)=(\S*)", ask("scontrol", "show", "job", state.job)))


def runs_of(out):
    return list(StudyState(find_study(out), {}).runs.values())


def stages_of(out):
    return list(StudyState(find_study(out), {}).stages.values())


def until(condition):
    """Wait, and leave the cores to the jobs. `conftest.py` limits the time."""
    while not condition():
        time.sleep(0.5)


def await_empty_queue():
    until(lambda: not ask("squeue", "--noheader"))


def report_of(out):
    await_empty_queue()
    return json.loads((find_study(out).folder / "report.json").read_text())


def status_of(out, capsys):
    capsys.readouterr()
    arms("status", out)
    return " ".join(capsys.readouterr().out.split())
