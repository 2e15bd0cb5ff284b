"""Stored files that rot or vanish are noticed, and cost no more than the work that made them."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ablations.models import load_encoder
from ablations.models.weights import read_weights, save_weights
from ablations.tasks.spectral.modules import Segmentation
from tests.commands import evaluate, only_run, refusal, result_of
from tests.data.fields import printed
from tests.runs.quick import failure, train

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory, small):
    """A finished run, and a copy of `out` from the moment before its last stage was scored."""
    root, score = tmp_path_factory.mktemp("original"), Segmentation.score

    def copying(self, split, evaluator):
        if split == "val" and self.step == self.recipe.steps:
            shutil.copytree(root / "finished", root / "unfinished")
        return score(self, split, evaluator)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Segmentation, "score", copying)
        train(root / "finished", *small)
    return root


def flip(path, at=-64):
    stored = bytearray(path.read_bytes())
    stored[at] ^= 1
    path.write_bytes(stored)


def follow_advice(message):
    Path(re.search(r"delete (/\S+)", message)[1]).unlink()


def test_a_checksum_covers_values_of_any_type_and_is_optional(tmp_path):
    path, model = tmp_path / WEIGHTS, torch.nn.BatchNorm1d(3).bfloat16()
    save_weights(model, path)
    torch.testing.assert_close(read_weights(path), dict(model.state_dict()))
    flip(path, at=-1)
    with pytest.raises(ValueError, match="checksum"):
        read_weights(path)
    save_file(load_file(path), tmp_path / "bare")
    assert read_weights(tmp_path / "bare").keys() == model.state_dict().keys()


def test_damage_in_an_unfinished_run_costs_only_that_stage(original, small, tmp_path, capsys):
    out = shutil.copytree(original / "unfinished", tmp_path / "out")
    (checkpoint,), (pretraining,) = out.glob("stages/*/resume.ckpt"), out.glob("stages/pretrain-*")
    with zipfile.ZipFile(checkpoint) as archive:
        flip(checkpoint, max(archive.infolist(), key=lambda entry: entry.file_size).header_offset + 999)
    (pretraining / "curves.csv").unlink()
    assert f"{checkpoint} is damaged" in failure(out, *small)
    assert "Going on without those curves" in printed(capsys)
    checkpoint.unlink()

    flip(pretraining / WEIGHTS)
    follow_advice(failure(out, *small))
    train(out, *small)
    assert result_of(only_run(out))["metrics"] == result_of(only_run(original / "finished"))["metrics"]


def test_a_finished_run_is_repaired_from_its_stages(original, small, tmp_path, capsys):
    run, intact = only_run(shutil.copytree(original / "finished", tmp_path / "out")), original / "finished"
    flip(run / WEIGHTS)
    (run / "curves.csv").unlink()
    assert "checksum does not match" in refusal(evaluate, f"run={run}")
    train(run.parent, *small)
    assert printed(capsys).count("Restored it") == 2

    flip(run / "encoder" / WEIGHTS)
    with pytest.raises(ValueError, match="checksum"):
        load_encoder(run / "encoder")
    train(run.parent, *small)
    follow_advice(capsys.readouterr().out)
    train(run.parent, *small)
    assert printed(capsys).count("reusing") == 2
    for name in (WEIGHTS, "curves.csv", f"encoder/{WEIGHTS}"):
        assert (run / name).read_bytes() == (only_run(intact) / name).read_bytes()


def test_weights_deleted_to_save_space_are_not_trained_again(original, small, tmp_path, capsys):
    out = shutil.copytree(original / "finished", tmp_path / "out")
    shutil.rmtree(out / "stages")
    (only_run(out) / WEIGHTS).unlink()
    train(out, *small)
    assert "already finished" in printed(capsys) and not (out / "stages").exists()
