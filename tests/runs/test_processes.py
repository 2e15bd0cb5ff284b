"""Runs in processes of their own: killed, doubled, and spread over ranks."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.testing import assert_close

from ablations.store.curves import read_curves
from ablations.store.result import read_state
from ablations.training.ranks import Ranks
from tests import commands
from tests.commands import QUICK, evaluate, finish, only_run, result_of, spawn, wait_for
from tests.runs.quick import train

LONGER = (
    "attn=additive",
    "finetune.steps=20",
    "trainer.checkpoint_every=7",
    "trainer.log_every=5",
    "model.drop_path=0.2",
    "attn.attn_drop=0.1",
)
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")  # CUDA cannot fork


class Pause(Callback):
    """Holds a run between two checkpoints, and between two logged points, until `out` has the file `go`."""

    def __init__(self, out):
        self.out = Path(out)

    def on_train_batch_end(self, trainer, module, *rest):
        if module.step == 9:
            (self.out / "paused").touch()
            wait_for((self.out / "go").exists)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, small):
    return train(tmp_path_factory.mktemp("unbroken"), *small, *LONGER).folder


def assert_same_end(run, unbroken):
    assert_close(*(load_file(folder / "model.safetensors") for folder in (run, unbroken)), atol=0, rtol=0)
    assert result_of(run)["metrics"] == result_of(unbroken)["metrics"]
    assert consumed_by(run) == consumed_by(unbroken)


def consumed_by(run):
    digests = result_of(run)["fingerprints"]["consumed"]
    assert len(digests) == 2
    return digests


@pytest.fixture
def paused(tmp_path, small, capfd):
    """The process of a command whose run is in the middle of its second stage."""
    pause = f"+callbacks={{_target_:{__name__}.Pause,out:'{tmp_path}'}}"
    words = *small, *LONGER, "trainer.workers=2", pause
    process = PROCESSES.Process(target=commands.train, args=(tmp_path, *words))
    process.start()
    wait_for(lambda: (tmp_path / "paused").exists() or not process.is_alive())
    assert process.is_alive() and list(tmp_path.glob("stages/finetune-*/resume.ckpt"))
    yield process
    process.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_ends_like_an_unbroken_one(unbroken, paused, small, tmp_path, capfd, number):
    assert read_state(only_run(tmp_path)).status == "running"
    os.kill(paused.pid, number)
    (tmp_path / "go").touch()
    wait_for(lambda: not paused.is_alive())
    assert paused.exitcode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in "".join(capfd.readouterr())
    wait_for(lambda: read_state(only_run(tmp_path)).status == "interrupted")

    train(tmp_path, *small, *LONGER, "trainer.workers=2")
    assert "finetune: resuming at step" in capfd.readouterr().out
    assert_same_end(only_run(tmp_path), unbroken)
    ours, theirs = (read_curves(run) for run in (only_run(tmp_path), unbroken))
    assert [point.value for point in ours] == pytest.approx([point.value for point in theirs], rel=1e-12)


def test_a_second_process_waits_and_reuses(unbroken, paused, small, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(Ranks, "raise_if_stopped", lambda self: (tmp_path / "go").touch())  # as it waits
    train(tmp_path, *small, *LONGER)
    wait_for(lambda: not paused.is_alive())
    assert paused.exitcode == 0
    output = capfd.readouterr().out
    assert "Waiting for the process" in output and "already finished" in output
    assert_same_end(only_run(tmp_path), unbroken)


def test_two_ranks_train_like_one_and_score_exactly_like_one(tmp_path, small):
    uneven = (*small, "evaluation.test_samples=5", "evaluation.val_samples=1")  # three batches, and one
    finish(spawn(*QUICK, *uneven, "trainer.devices=2", f"out={tmp_path / 'two'}"))
    two = only_run(tmp_path / "two")
    assert result_of(two)["provenance"]["hardware"]["devices"] == 2
    evaluate(f"run={two}")
    (scores,) = two.rglob("scores.json")
    assert json.loads(scores.read_text())["metrics"] == result_of(two)["metrics"]

    train(tmp_path / "one", *uneven)
    assert consumed_by(two) == consumed_by(only_run(tmp_path / "one"))
    ours, theirs = (read_curves(run) for run in (two, only_run(tmp_path / "one")))
    assert [point.value for point in ours] == pytest.approx([point.value for point in theirs], rel=1e-3)
