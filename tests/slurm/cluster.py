"""Launch studies on the cluster of `with-cluster`, and ask it about their jobs."""

import re
import subprocess
from contextlib import chdir
from unittest import mock

from ablations.launchers import submitter
from ablations.launchers.queue import read_submissions, run_states, stage_states
from ablations.store.study import find_study
from tests.commands import QUICK, ROOT, call, train_command

SMALL = (
    *QUICK,
    "pretrain.steps=0",
    "model.depth=1",
    "finetune.band_share=[0.1,0.1]",
    "trainer.accelerator=cpu",
)
ON_SLURM = "hydra/launcher=slurm_h100"
PLANTED = ("-cd", ROOT / "tests/slurm/conf")
HELD = "+hydra.launcher.additional_parameters.hold=true"


def launch(out, *overrides, meanwhile=lambda: None):
    """A study in this process, with the planted arms on offer. `meanwhile` runs once its jobs are queued."""
    follow = submitter.follow
    with chdir(ROOT), mock.patch.object(submitter, "follow", lambda *a, **k: (meanwhile(), follow(*a, **k))):
        call(train_command.main, "-m", *PLANTED, *SMALL, f"out={out}", *overrides)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout


def described(job):
    return dict(re.findall(r"(\S+?)=(\S*)", ask("scontrol", "show", "job", job.id)))


def has_jobs(out):
    return any(read_submissions(study).jobs for study in out.glob("studies/*"))


def runs_of(out):
    """The state and the job of each run, in the study's order."""
    return list(run_states(find_study(out), {}).values())


def stages_of(out):
    """The state and the job of each shared stage."""
    return list(stage_states(find_study(out), {}).values())
