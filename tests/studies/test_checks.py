"""Each check passes on the real arms, and fails on a planted fault."""

import re

import torch

from ablations.data.dataset import Region
from ablations.data.raster import Window
from ablations.data.scene import Scene
from ablations.models.attention import AdditiveAttention, FullAttention, SparseAttention
from ablations.tasks.spectral import task as spectral_task
from ablations.tasks.spectral.task import SpectralTask
from tests.commands import QUICK, arms, refusal, train

SMALL = (*QUICK, "model.depth=1", "finetune.band_share=[0.1,0.1]")
TINY = ("task=synthetic", *QUICK, "model.depth=1")


def check(*overrides):
    arms("check", *SMALL, "pretrain.steps=0", *overrides)


def outcomes(output):
    return dict(
        re.findall(r"^(\w+) +(passed|failed|warning|varies by plan|estimate|not applicable)", output, re.M)
    )


def test_the_four_arms_pass_and_show_their_costs_and_nothing_is_written(tmp_path, capsys):
    arms("check", "sweep=abcd", "seed=0", *SMALL, f"out={tmp_path / 'out'}")
    output, names = capsys.readouterr().out, ("Settings", "Start", "Batches", "Scale", "Structure", "Leakage")
    assert outcomes(output) == dict.fromkeys(names, "passed") | {"Cost": "estimate"}
    for arm in ("less", "full", "additive", "sparse"):
        assert re.search(rf"{arm} +pretrain .*\n +finetune +[\d,]+ +[\d.]+ +[\d,]+ ms +[\d.]+ [kM]B", output)
    assert not list(tmp_path.iterdir())


def test_settings_fails_on_an_unplanned_difference():
    assert "Failed: Settings" in refusal(arms, "check", *TINY, "plan.varies=[attn]", "finetune.lr=1e-3,1e-2")


def test_settings_fails_on_an_arm_with_an_option_of_its_own(tmp_path, capsys):
    (tmp_path / "attn").mkdir()
    (tmp_path / "attn/noisy.yaml").write_text("defaults: [full, _self_]\nproj_drop: 0.2\n")
    assert "Settings" in refusal(
        arms, "check", "-cd", tmp_path, *TINY, "plan.varies=[attn]", "attn=less,noisy"
    )
    assert "attn.proj_drop" in capsys.readouterr().out


def test_start_fails_when_an_arm_draws_its_own_weights(monkeypatch, capsys):
    real = spectral_task.initialise
    monkeypatch.setattr(
        spectral_task,
        "initialise",
        lambda model, seed: real(model, seed + isinstance(model.encoder.operator, FullAttention)),
    )
    assert "Failed: Start" in refusal(check, "attn=less,full")
    assert "Draw it in a reset_parameters()" in " ".join(capsys.readouterr().out.split())


def test_batches_fails_when_an_arm_sees_other_samples(monkeypatch):
    real = SpectralTask.batches

    def shifted(self, stage):
        batches = real(self, stage)
        batches.seed += self.config.arm == "full"
        return batches

    monkeypatch.setattr(SpectralTask, "batches", shifted)
    assert "Failed: Batches" in refusal(check, "attn=less,full")


def test_batches_may_vary_by_plan(capsys):
    arms("check", *TINY, "finetune.batch_size=2,4")
    assert outcomes(capsys.readouterr().out)["Batches"] == "varies by plan"


def test_scale_fails_when_calibration_does_nothing(monkeypatch):
    monkeypatch.setattr(AdditiveAttention, "scale_fusion", lambda self, scale: None)
    assert "Failed: Scale" in refusal(check, "attn=less,additive")


def test_a_scale_set_by_hand_only_warns(capsys):
    check("attn=less,additive", "fusion_init_scale=10")
    assert outcomes(capsys.readouterr().out)["Scale"] == "warning"


def test_structure_fails_when_bands_leak_past_their_map(monkeypatch):
    real = AdditiveAttention.forward
    monkeypatch.setattr(AdditiveAttention, "forward", lambda self, x, *rest: real(self, x, *rest) + 0.01 * x)
    assert "Structure" in refusal(check, "attn=additive")


def test_structure_fails_when_sparse_forgets_the_cls_tokens(monkeypatch):
    real = SparseAttention.attend

    def attend(self, q, k, v, grid):
        return real(self, q, k, torch.cat([0 * v[:, :1], v[:, 1:]], 1), grid)

    monkeypatch.setattr(SparseAttention, "attend", attend)
    assert "Failed: Structure" in refusal(check, "attn=sparse")


def test_leakage_in_pretraining_fails_and_stops_a_study(tmp_path, monkeypatch):
    real = Scene.regions

    def regions(self, stage, split):
        stray = Window(*real(self, "finetune", "test")[0].window[:2], 1, 1)
        return real(self, stage, split) + (
            [Region(self.image, None, stray)] if (stage, split) == ("pretrain", "train") else []
        )

    monkeypatch.setattr(Scene, "regions", regions)
    assert "Failed: Leakage" in refusal(train, tmp_path, "-m", *SMALL)
    assert not list(tmp_path.iterdir())
