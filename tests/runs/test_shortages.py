"""When the machine runs out, a short message names the cause and the way on."""

import errno
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from ablations.commands.entry import plain_exits
from ablations.data.files.access import reading
from ablations.models.weights import save_weights
from ablations.store.files import write_text
from ablations.tasks.spectral.modules import Segmentation
from ablations.training.batches import loader, received
from tests.commands import only_run, refusal, result_of, train


@contextmanager
def files_of_at_most(size):
    """Stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def message_of(act):
    def command():
        with plain_exits():
            act()

    return refusal(command)


def fail(error):
    raise error


def test_a_full_disk_and_a_full_gpu_cost_no_saved_step(tmp_path, small, monkeypatch, capsys):
    words = *small, "pretrain.steps=0"
    with files_of_at_most(2**16):
        message = refusal(train, tmp_path, *words)
    assert "no room to write" in message and not list(tmp_path.rglob("*.draft*"))

    with monkeypatch.context() as patch:
        error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        patch.setattr(Segmentation, "loss", lambda *_: fail(error))
        assert "The GPU ran out of memory" in refusal(train, tmp_path, *words)
    assert "trainer.accumulate" in result_of(only_run(tmp_path))["cause"]
    train(tmp_path, *words, "trainer.accumulate=2")
    assert result_of(only_run(tmp_path))["status"] == "finished"


def test_a_write_that_fails_names_its_file_and_keeps_the_old_one(tmp_path):
    path = tmp_path / "result.json"
    write_text(path, "old")
    with files_of_at_most(10**5):
        messages = (
            message_of(lambda: write_text(path, "new" * 10**5)),
            message_of(lambda: save_weights(torch.nn.Linear(200, 200), tmp_path / "weights")),
        )
    assert str(path) in messages[0] and "no room" in messages[1] and path.read_text() == "old"


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: torch.empty(2**58), "The machine ran out of memory"),
        (lambda: np.empty(2**58), "The machine ran out of memory"),
        (lambda: fail(OSError(errno.EMFILE, "Too many open files")), "ulimit"),
        (lambda: fail(OSError(errno.EDQUOT, "Disk quota exceeded")), "quota"),
        (lambda: fail(ValueError("bad header")), "damaged"),
    ],
)
def test_a_shortage_is_not_blamed_on_the_file_being_read(act, cause):
    def read():
        with reading("cube.tif"):
            act()

    assert cause in message_of(read)


def test_a_worker_without_shared_memory_says_so():
    batches = loader(
        lambda _: {"x": torch.ones(10**6)}, [0], OmegaConf.create({"workers": 1}), torch.device("cpu")
    )
    with files_of_at_most(10**5):
        message = message_of(lambda: list(map(received, batches)))
    assert "/dev/shm" in message
