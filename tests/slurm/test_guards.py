"""What protects a study on a cluster, but needs none to be tested."""

import os
import subprocess
import sys

import pytest

from ablations.tasks.spectral.modules import Segmentation
from ablations.training.network import point_gloo_at_other_nodes
from tests.commands import ROOT, refusal, result_of, run_folders, train
from tests.slurm.cluster import ON_SLURM


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.launcher.nodes=0", "nodes=0 is not valid"),
        ("hydra.launcher.gpus_per_node=-1", "gpus_per_node=-1 is not valid"),
        ("hydra.launcher.timeout_min=3", "leaves no time to train"),
        ("hydra.launcher.gres=gpu:a100:4", "disagrees with hydra.launcher.gpus_per_node=1"),
        ("hydra.launcher.gpus_per_node=3", "Make it a multiple of 3"),
        ("hydra.launcher.partiton=main", "The launcher has no setting hydra.launcher.partiton"),
        ("hydra.launcher.timeout_min=4:00:00", "timeout_min"),
        ("trainer.devices=2", "Use hydra.launcher.nodes and hydra.launcher.gpus_per_node"),
    ],
)
def test_a_bad_allocation_is_refused_before_submitting(tmp_path, monkeypatch, override, message):
    monkeypatch.setenv("PATH", str(tmp_path))  # no sbatch, whatever goes wrong
    assert message in refusal(train, tmp_path, "-m", ON_SLURM, override)
    assert not list(tmp_path.iterdir())


def test_an_out_that_slurm_would_rewrite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "without %" in refusal(train, tmp_path / "50%done", "-m", ON_SLURM)


@pytest.mark.parametrize(("nodes", "tasks"), [(1, 2), (2, 1), (2, 2)])
def test_a_step_with_too_few_tasks_is_refused(tmp_path, monkeypatch, nodes, tasks):
    monkeypatch.setenv("SLURM_NTASKS", str(tasks))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", str(tasks))
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "1")
    message = refusal(train, tmp_path, f"trainer.nodes={nodes}", f"trainer.devices={4 // nodes}")
    assert f"needs 4 tasks, but SLURM started {tasks}" in message


@pytest.mark.parametrize(("chosen", "expected"), [({}, "lo"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_gloo_gets_the_interface_to_another_node_unless_the_user_chose_one(monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_NODELIST": "::,127.0.0.1", "SLURM_NODEID": "0", **chosen})
    point_gloo_at_other_nodes()
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_a_run_that_calls_exit_fails_alone(tmp_path, monkeypatch):
    real = Segmentation.score
    monkeypatch.setattr(
        Segmentation, "score", lambda self, *rest: real(self, *rest) if self.batches.seed else sys.exit(0)
    )
    assert "1 of 2 runs did not finish" in refusal(train, tmp_path, "-m", "seed=0,1", "pretrain.steps=0")
    first, second = map(result_of, run_folders(tmp_path))
    assert (first["status"], second["status"]) == ("failed", "finished")
    assert "sys.exit(0)" in first["cause"]


def test_a_job_listens_for_signals_before_it_imports_torch():
    script = "import sys, ablations.launchers.worker; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
