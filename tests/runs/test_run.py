import json
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from ablations.runs.measuring import Sampling
from ablations.store.curves import read_curves
from ablations.tasks.spectral.modules import Segmentation
from tests import commands
from tests.commands import evaluate, only_run, refusal, result_of, run_folders
from tests.runs.quick import failure, train


@pytest.fixture(scope="module")
def additive(small):
    return *small, "attn=additive"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, additive):
    out = tmp_path_factory.mktemp("rün (1)")
    train(out, *additive, "evaluation.batch_size=64")
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def weights(out):
    return load_file(only_run(out) / "model.safetensors")


def test_a_run_leaves_its_record(finished):
    run = only_run(finished)
    result = result_of(run)
    assert [result[key] for key in ("format", "status", "arm", "seed")] == [2, "finished", "additive", 0]
    for bands in ("id", "shift", "unseen", "all"):
        assert {f"test/{bands}/{kind}" for kind in ("miou", "oa", "loss")} <= result["metrics"].keys()
        assert any(name.startswith(f"test/{bands}/iou/") for name in result["metrics"])
    assert result["baselines"].keys() == {"logistic regression", "nearest label"}
    assert all(value > 0 for value in result["costs"].values())
    last = result["stages"][-1]["steps"] * result["config"]["finetune"]["batch_size"]
    assert result["costs"]["train_flops"] > last * result["costs"]["flops"]  # pretraining counts too
    assert "torch" in result["provenance"]["versions"]
    pretraining, finetuning = result["stages"]
    assert pretraining["fusion_scales"] and not finetuning["fusion_scales"]
    curves = {(point.stage, point.metric) for point in read_curves(run)}
    assert {("pretrain", "val/id/loss"), ("finetune", "train/loss"), ("finetune", "val/id/miou")} <= curves


def test_fine_tuning_starts_from_the_pretrained_encoder(out, additive):
    train(out, *additive, "finetune.freeze_encoder=true")
    (pretraining,) = out.glob("stages/pretrain-*")
    (probe,) = (run for run in run_folders(out) if result_of(run)["config"]["finetune"]["freeze_encoder"])
    before, after = load_file(pretraining / "model.safetensors"), load_file(probe / "model.safetensors")
    assert all(
        torch.equal(value, after[name]) for name, value in before.items() if name.startswith("encoder.")
    )


@pytest.mark.predictions
def test_eval_needs_only_the_runs_folder(finished, tmp_path, capsys):
    run = shutil.copytree(only_run(finished), tmp_path / "moved é")
    evaluate(f"run={run}")
    (scores,) = run.rglob("scores.json")
    assert json.loads(scores.read_text())["metrics"] == result_of(run)["metrics"]
    assert (scores.parent / "prediction.png").read_bytes() == (run / "prediction.png").read_bytes()


def test_eval_names_what_is_wrong_with_the_folder(out, additive):
    run = only_run(out)
    assert "run=DIR" in refusal(evaluate)
    assert f"such as run={run}" in refusal(evaluate, f"run={out}")
    (run / "model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors is missing or damaged" in refusal(evaluate, f"run={run}")
    (run / "result.json").write_text('{"format": 3}')
    assert "has format 3" in refusal(evaluate, f"run={run}")
    assert "has format 3" in failure(out, *additive)
    assert (run / "result.json").read_text() == '{"format": 3}'


def test_finished_work_is_reused(out, additive):
    before = result_of(only_run(out))
    train(out, *additive)
    assert result_of(only_run(out)) == before


def test_fresh_keeps_the_old_folders_and_repeats_the_result(finished, out, additive):
    train(out, *additive, "fresh=true")
    assert len(list(out.glob("replaced/*/*"))) == 3
    assert result_of(only_run(out))["started"] != result_of(only_run(finished))["started"]
    assert_close(weights(out), weights(finished), atol=0, rtol=0)


def test_accumulation_changes_only_rounding(finished, additive, tmp_path):
    train(tmp_path, *additive, "trainer.accumulate=2")
    ours, theirs = (read_curves(only_run(out)) for out in (tmp_path, finished))
    assert [point.value for point in ours] == pytest.approx([point.value for point in theirs], rel=1e-3)


def test_activation_checkpointing_repeats_dropout_exactly(tmp_path, small):
    noisy = (*small, "attn=sparse", "model.drop_path=0.3", "attn.proj_drop=0.2")
    train(tmp_path / "plain", *noisy)
    train(tmp_path / "saving", *noisy, "trainer.activation_checkpointing=true")
    assert_close(weights(tmp_path / "plain"), weights(tmp_path / "saving"), atol=0, rtol=0)
    assert result_of(only_run(tmp_path / "plain"))["backend"] == "torch"


def test_dropout_that_unfuses_full_attention_is_said(tmp_path, small, capsys):
    train(tmp_path, *small, "attn=full", "attn.attn_drop=0.1", "trainer.accelerator=cpu", "pretrain.steps=0")
    assert "off its fused kernel" in capsys.readouterr().out


def test_bf16_trains_in_bf16(tmp_path, small, monkeypatch):
    types, real = set(), Segmentation.loss

    def loss(self, batch):
        types.add(F.linear(*torch.ones(2, 1, 1, device=self.device)).dtype)
        return real(self, batch)

    monkeypatch.setattr(Segmentation, "loss", loss)
    assert train(tmp_path, *small, "trainer.precision=bf16").status == "finished"
    assert torch.bfloat16 in types


def test_a_diverged_run_says_so_and_is_not_retried(tmp_path, small, capsys):
    assert "diverged" in failure(tmp_path, *small, "pretrain.lr=1e30")
    assert result_of(only_run(tmp_path))["status"] == "diverged"
    capsys.readouterr()
    assert "pretrain.lr" in failure(tmp_path, *small, "pretrain.lr=1e30")
    assert "already diverged" in capsys.readouterr().out


def test_a_failed_run_keeps_its_cause_and_is_retried(finished, additive, tmp_path, monkeypatch):
    real = Segmentation.loss
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Segmentation, "loss", lambda self, batch: real(self, batch) * ((3 - self.step) // (3 - self.step))
        )
        train(tmp_path, *additive)
    run = only_run(tmp_path)
    result = result_of(run)
    assert result["status"] == "failed" and "ZeroDivisionError" in result["cause"]
    assert "Traceback" in (run / result["log"]).read_text()

    (checkpoint,) = tmp_path.glob("stages/*/resume.ckpt")
    intact = checkpoint.read_bytes()
    checkpoint.write_bytes(intact[:1000])
    assert "resume.ckpt is damaged" in failure(tmp_path, *additive)
    checkpoint.write_bytes(intact)
    train(tmp_path, *additive)
    assert_close(weights(tmp_path), weights(finished), atol=0, rtol=0)
    assert (run / "curves.csv").read_text() == (only_run(finished) / "curves.csv").read_text()


def test_a_validation_that_a_stop_cut_short_is_made_up_on_resuming(
    finished, additive, tmp_path, monkeypatch, capsys
):
    real = Segmentation.score

    def preempted(self, split, evaluator):
        if not isinstance(evaluator, Sampling):
            signal.raise_signal(signal.SIGTERM)
        return real(self, split, evaluator)

    for _ in range(2):  # the second stop falls in the repeat
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            patch.setattr(Segmentation, "score", preempted)
            commands.train(tmp_path, *additive)
    capsys.readouterr()
    train(tmp_path, *additive)
    assert "finetune: resuming at step 2" in capsys.readouterr().out
    assert read_curves(only_run(tmp_path)) == read_curves(only_run(finished))
    assert_close(weights(tmp_path), weights(finished), atol=0, rtol=0)


def test_learning_rates_are_chosen_on_validation_and_only_the_winner_is_tested(tmp_path, monkeypatch):
    splits, real = [], Segmentation.score

    def score(self, split, evaluator):
        splits.extend([] if isinstance(evaluator, Sampling) else [split])  # a manifest's model is untrained
        return real(self, split, evaluator)

    monkeypatch.setattr(Segmentation, "score", score)
    rates = ("pretrain.lr=[1e-7,1e-3]", "finetune.lr=[1e30,1e-7,3e-3]")
    # Enough steps and samples for learning to show in the validation loss.
    train(tmp_path, *rates, "plan.metric=test/unseen/loss", "finetune.steps=12", "evaluation.val_samples=24")
    pretraining, finetuning = result_of(only_run(tmp_path))["stages"]
    assert (pretraining["lr"], pretraining["lr_at_edge"]) == (1e-3, True)
    assert (finetuning["lr"], finetuning["lr_at_edge"]) == (3e-3, False)
    assert finetuning["chosen_by"] == "val/id/loss"
    assert [tried["status"] for tried in finetuning["candidates"]] == ["finished", "finished", "diverged"]
    assert splits.count("test") == 1
    assert len(list(tmp_path.glob("stages/*-*"))) == 5
