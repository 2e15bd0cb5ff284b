"""Loader workers: those that validation keeps, and those whose trainer dies."""

import errno
import multiprocessing
import signal
import subprocess
import sys

import pytest

from ablations.training import evaluation
from ablations.training.workers import report_unless_hung_up
from tests.commands import ROOT, train

# A worker hands each tensor over through a socket. The trainer dies at one call of that exchange.
TRAINER = """
import os, signal, sys
from multiprocessing import connection

import torch
from omegaconf import OmegaConf
from ablations.training.batches import loader

def load():
    return loader(lambda n: {"x": torch.zeros(n)}, [1], OmegaConf.create({"workers": 1}), torch.device("cpu"))

for fatal_call in ("answer_challenge", "deliver_challenge"):
    if not (trainer := os.fork()):
        batches = iter(load())
        setattr(connection, fatal_call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        next(batches)
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1]), flush=True)

unfinished = iter(load())  # as the traceback of an error holds it
next(unfinished)
"""


def test_a_worker_leaves_quietly_when_its_trainer_is_killed_or_ends_in_mid_epoch():
    ended = subprocess.run(
        [sys.executable, "-c", TRAINER], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (ended.stdout.split(), ended.stderr) == ([str(-signal.SIGKILL)] * 2, "")


def test_other_faults_of_the_handover_are_still_reported(capsys):
    report_unless_hung_up(OSError, OSError(errno.EMFILE, "Too many open files"), None)
    assert "Too many open files" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["task=synthetic", "pretrain.steps=0"])
def test_all_validations_of_a_stage_share_their_workers(tmp_path, monkeypatch, task):
    kept, real = [], evaluation.loader

    def loader(*arguments, persistent):
        kept.append((made := real(*arguments, persistent)).persistent_workers)
        return made

    monkeypatch.setattr(evaluation, "loader", loader)
    train(tmp_path, task, "attn=none", "model.depth=1", "trainer.workers=1", "trainer.validations=4")
    assert kept.count(True) == 1 and not multiprocessing.active_children()
