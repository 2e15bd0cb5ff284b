"""A new cluster's first commands, and its limits."""

import os
from pathlib import Path

import pytest

from tests.commands import QUICK, arms, refusal, train
from tests.slurm.cluster import ON_SLURM, ask, runs_of

pytestmark = pytest.mark.slurm

TINY = ("task=synthetic", "trainer.accelerator=cpu", ON_SLURM)


def test_a_pilot_times_jobs_and_a_cap_then_submits_nothing(tmp_path, capsys):
    study = (*TINY, "attn=full", "seed=0,1", f"out={tmp_path}")
    arms("check", "--pilot", *QUICK, *study)
    output = " ".join(capsys.readouterr().out.split())
    assert all(f"{name} passed" in output for name in ("Jobs", "Locks", "Attention"))
    assert [path.name for path in tmp_path.iterdir()] == ["timings"]

    jobs = ask("squeue", "--states=all", "--format=%i")
    assert "plan.max_gpu_hours" in refusal(train, tmp_path, "-m", *study, "plan.max_gpu_hours=1e-9")
    output = capsys.readouterr().out
    assert "The pilot has timed 1 of 1 arms" in output and "assumes" not in output
    assert ask("squeue", "--states=all", "--format=%i") == jobs


@pytest.fixture
def short_arrays():
    config = Path(os.environ["SLURM_CONF"])
    usual = config.read_text()
    config.write_text(f"{usual}MaxArraySize=2\n")
    ask("scontrol", "reconfigure")
    yield
    config.write_text(usual)
    ask("scontrol", "reconfigure")


def test_a_study_outgrows_an_array_and_no_job_gets_this_nodes_wandb_socket(
    tmp_path, short_arrays, monkeypatch
):
    monkeypatch.setenv("WANDB_SERVICE", "a socket")
    shown = "hydra.launcher.setup=['! printenv WANDB_SERVICE || exit 1']"
    train(tmp_path, "-m", *TINY, "attn=none", "seed=0,1,2", shown)
    assert [state.status for state, _ in runs_of(tmp_path)] == ["finished"] * 3
    assert len({job.id.partition("_")[0] for _, job in runs_of(tmp_path)}) == 2
    assert os.environ["WANDB_SERVICE"] == "a socket"
