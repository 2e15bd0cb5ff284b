"""What protects a study on a cluster, but needs none to be tested."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pynvml
import pytest
import torch

from ablations.errors import InputError
from ablations.launchers import local
from ablations.launchers.worker import work
from ablations.tasks.synthetic.task import SkillModule
from ablations.training.ranks import point_gloo_at_other_nodes
from ablations.training.signals import JOB_MARK, await_requeue, in_slurm_job
from ablations.training.stopwatch import busy_share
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
        ("+hydra.launcher.additional_parameters.clusters=all", "Name one"),
        ("hydra.launcher.tasks_per_node=null", "tasks_per_node"),
        ("hydra.launcher.gpus_per_task=1 hydra.launcher.nodes=2", "Use hydra.launcher.gpus_per_node"),
        ("+hydra.launcher.use_srun=false hydra.launcher.gpus_per_node=2", "Only srun starts several ranks"),
        ("seed=${hydra:job.num}", "List the values"),
        ("trainer.devices=2", "Use hydra.launcher.nodes and hydra.launcher.gpus_per_node"),
    ],
)
def test_a_bad_allocation_is_refused_before_submitting(tmp_path, monkeypatch, override, message):
    monkeypatch.setenv("PATH", str(tmp_path))  # no sbatch, whatever goes wrong
    assert message in refusal(train, tmp_path, "-m", ON_SLURM, *override.split())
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
    real = SkillModule.score
    monkeypatch.setattr(
        SkillModule, "score", lambda self, *rest: real(self, *rest) if self.batches.seed else sys.exit(0)
    )
    assert "1 of 2 runs did not finish" in refusal(train, tmp_path, "-m", "seed=0,1", "task=synthetic")
    first, second = map(result_of, run_folders(tmp_path))
    assert (first["status"], second["status"]) == ("failed", "finished")
    assert "sys.exit(0)" in first["cause"]


def test_a_job_listens_for_signals_before_it_imports_torch():
    script = "import sys, ablations.launchers.worker; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_local_study_in_a_users_own_submitit_job_is_not_one_of_our_jobs(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"})
    assert not in_slurm_job()
    os.environ[JOB_MARK] = "7"
    assert in_slurm_job()


def test_a_mig_slice_has_no_busy_share(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: ["GPU-2"])
    assert busy_share(torch.device("cuda", 0)) is None


def test_a_job_that_cannot_requeue_itself_says_so():
    earlier = signal.signal(signal.SIGUSR2, lambda *_: subprocess.run(["no-scontrol"]))  # as submitit's does
    try:
        with pytest.raises(InputError, match=r"saved its step.*could not requeue"):
            await_requeue(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, earlier)


def test_detach_needs_a_cluster(tmp_path):
    assert "hydra/launcher" in refusal(train, tmp_path, "-m", "detach=true")
    assert "Add -m" in refusal(train, tmp_path, "detach=true")


def test_a_folder_that_a_colleague_has_closed_is_named(tmp_path, monkeypatch):
    (closed := tmp_path / "stages").mkdir()
    monkeypatch.setattr(os, "access", lambda path, *mode, **options: path != closed)  # modes do not bind root
    assert f"{closed} is closed to you" in refusal(train, tmp_path, "task=synthetic")


def test_a_job_that_warms_up_keeps_only_its_second_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(local, "work", lambda job: work(replace(job, warms_up=True)))
    train(tmp_path, "-m", "task=synthetic", "attn=mean")
    assert capsys.readouterr().out.count("finetune 4/4") == 2 and len(run_folders(tmp_path)) == 1
