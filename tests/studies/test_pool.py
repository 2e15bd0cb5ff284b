"""Runs side by side."""

import multiprocessing
import os
import signal
import threading
from functools import partial
from types import SimpleNamespace

import loky
import psutil
import pytest
import torch

import ablations
from ablations.launchers import pool, slots
from ablations.store.result import read_state
from tests.commands import QUICK, ROOT, refusal, run_folders, train, wait_for
from tests.own.folder import write
from tests.spectral.building import run_of

SMALL = (
    "task=synthetic",
    *QUICK,
    "model.depth=1",
    "finetune.steps=80",
    "trainer.checkpoint_every=99",
    "trainer.log_every=99",
)

SPOILING = """
from pathlib import Path
usual = loss

def loss(model, batch):
    if torch.is_grad_enabled() and len(list(Path("runs").glob("*/result.json"))) in (2, 3):  # in training
        torch.spoilt = True
    if getattr(torch, "spoilt", False):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    return usual(model, batch)
"""


def weights(result):
    return (result.folder / "model.safetensors").read_bytes()


def workers():
    """The processes of a pool, whether they were spawned, or forked from a server."""
    children = {child: " ".join(child.cmdline()) for child in psutil.Process().children()}
    forked = [one for server, words in children.items() if "forkserver" in words for one in server.children()]
    return [child for child, words in children.items() if "LokyProcess" in words] + forked


@pytest.fixture
def forked_workers(monkeypatch):
    """A pool's processes are forked from one that has imported torch, which takes longer than their jobs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ablations.runs.runner", "ablations.tasks.spectral.task"])
    monkeypatch.setattr(pool, "ProcessPoolExecutor", partial(pool.ProcessPoolExecutor, context=context))


def test_a_stop_costs_nothing_and_the_weights_equal_a_serial_studys(tmp_path, forked_workers, monkeypatch):
    out, study = tmp_path / "pool", (*SMALL, "attn=less,mean,none")

    def interrupt():
        wait_for(lambda: list(out.glob("*/progress.json")))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit) as stop:
        train(out, "-m", *study, "parallel=2")
    assert stop.value.code == 128 + signal.SIGINT and not workers()
    assert {read_state(folder).status for folder in run_folders(out)} == {"interrupted"}
    assert list(out.glob("stages/*/resume.ckpt")) and not list(out.glob("none-*"))

    serial = ablations.study(*study, f"out={tmp_path / 'serial'}").results
    monkeypatch.setattr(pool, "ProcessPoolExecutor", loky.ProcessPoolExecutor)  # spawned, as for users
    pooled = ablations.study(*study, f"out={out}", "parallel=2", "trainer.workers=1").results
    assert list(map(weights, pooled)) == list(map(weights, serial))


@pytest.mark.parametrize(
    ("parallel", "runs", "free_gb", "expected"),
    [("auto", 20, 99, [1] * 8), ("auto", 3, 99, [2] * 3), ("auto", 20, 3, [1] * 2), (2, 20, 1, [4] * 2)],
)
def test_cores_are_shared_within_the_free_memory(monkeypatch, parallel, runs, free_gb, expected):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(slots.loky, "cpu_count", lambda: 8)
    monkeypatch.setattr(slots, "peak_memory_so_far", lambda: 1e9)
    monkeypatch.setattr(slots, "free_memory", lambda: free_gb * 1e9)
    assert [
        slot.threads for slot in slots.make_slots([run_of("task=synthetic")] * runs, parallel)
    ] == expected


def test_each_visible_gpu_gets_a_run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(slots.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(slots, "peak_memory_so_far", lambda: 1)
    runs = [run_of("task=synthetic", "trainer.accelerator=gpu")] * 9
    assert [slot.gpu for slot in slots.make_slots(runs, "auto")] == ["5", "7"]


@pytest.mark.parametrize(
    ("cores", "step_gb", "exclusive", "count"),
    [(64, 0.5, False, 8), (3, 0.5, False, 3), (64, 12, False, 4), (64, 70, False, 1), (64, 0.5, True, 1)],
)
def test_runs_share_a_gpu_as_its_memory_and_the_cores_allow(monkeypatch, cores, step_gb, exclusive, count):
    monkeypatch.setattr(slots, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(slots, "holds_first_gpu_alone", lambda: exclusive)
    monkeypatch.setattr(slots, "peak_memory_so_far", lambda: 1)
    monkeypatch.setattr(slots.loky, "cpu_count", lambda: cores)
    monkeypatch.setattr(slots.torch.cuda, "max_memory_reserved", lambda device: step_gb * 1e9)
    runs = [run_of("task=synthetic", "trainer.accelerator=gpu", "trainer.gpu_memory_gb=80")] * 20
    assert [slot.runs_per_gpu for slot in slots.make_slots(runs, 8)] == [count] * count
    assert [slot.runs_per_gpu for slot in slots.make_slots(runs, "auto")] == [1]


@pytest.mark.parametrize(
    ("membership", "limit"),
    [("0::/slurm/job", "slurm/memory.max"), ("5:cpu:/\n4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts_as_the_memory(tmp_path, monkeypatch, membership, limit):
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("1000\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(slots, "CGROUP", tmp_path)
    monkeypatch.setattr(slots, "MEMBERSHIP", tmp_path / "cgroup")
    assert slots.free_memory() < 1000


def test_a_gpu_that_admits_one_process_is_left_to_the_one_that_has_it(monkeypatch):
    stand_ins = {"device_count": lambda: 3, "is_initialized": lambda: True}
    for name, call in (
        stand_ins | {"get_device_properties": lambda index: SimpleNamespace(uuid="a")}
    ).items():
        monkeypatch.setattr(slots.torch.cuda, name, call)
    modes = {"GPU-a": slots.pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}
    for name, call in {"Init": dict, "DeviceGetHandleByUUID": str, "DeviceGetComputeMode": modes.get}.items():
        monkeypatch.setattr(slots.pynvml, f"nvml{name}", call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert slots.visible_gpus() == ["1", "2"]


@pytest.mark.usefixtures("forked_workers")
def test_an_error_that_spoils_the_command_or_a_worker_fails_only_its_own_run(tmp_path, monkeypatch):
    """As after an assert on a GPU, every later call of that process fails too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "spoilt", False, raising=False)
    write(SPOILING)
    with pytest.raises(ablations.InputError, match="2 of 4 runs did not finish"):
        ablations.study("task=own", "own.module=toy", *QUICK, "seed=0,1,2,3", "parallel=1")
    statuses = [read_state(folder).status for folder in run_folders("runs")]
    assert statuses == ["finished", "failed", "failed", "finished"]


def test_parallel_is_refused_where_it_would_do_nothing(tmp_path):
    assert "Add -m" in refusal(train, tmp_path, "parallel=2")
    assert "array_parallelism" in refusal(train, tmp_path, "-m", "parallel=2", "hydra/launcher=slurm_h100")


@pytest.mark.usefixtures("forked_workers")
def test_no_worker_waits_for_a_shared_stage_and_a_lone_job_spares_the_parent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT / "tests/outside")
    study = ("-m", "attn=mean,mixer", "attn.module=fatal.Fatal", "finetune.lr=1e-3,1e-2", "parallel=2")
    small = ("model.depth=1", "finetune.band_share=[0.1,0.1]", "trainer.validations=1", "finetune.steps=1")
    for _ in range(2):  # the second time, only the fatal stage can start
        assert "2 of 4 runs did not finish" in refusal(train, tmp_path, *study, *small)
    printed = capsys.readouterr().out
    assert printed.count("pretrain: reusing") == 2 and "Waiting for the process" not in printed
    causes = [read_state(folder).cause for folder in tmp_path.glob("Fatal-*")]
    assert len(causes) == 2 and all("It needs pretrain of Fatal" in cause for cause in causes)
    assert all("Its process died" in cause for cause in causes) and not workers()
