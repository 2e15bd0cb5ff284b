"""The digest of what a run trained on, and the look inside."""

import json

import pytest
import torch

import ablations
from ablations.store.curves import read_curves
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.training.effective_rank import effective_rank
from tests.commands import QUICK
from tests.spectral.building import run_of

SHORT = (*QUICK, "pretrain.steps=0", "finetune.band_share=[0.1,0.1]")


def test_the_digest_ignores_slicing_but_not_order_step_or_one_value():
    # As many bands as samples, so that the wavelengths could pass for a tensor of samples.
    batches = run_of("finetune.batch_size=4", "finetune.band_share=[0.04,0.04]").task.batches("finetune")
    whole, batch = range(4), batches.training(3, range(4))
    assert batch["wavelengths_nm"].shape == (4,)
    digest = batches.digest(3, whole, batch)
    parts = [batches.digest(3, part, batches.training(3, part)) for part in (range(1), range(1, 4))]
    assert sum(parts) % 2**64 == digest != batches.digest(2, whole, batch)
    assert batches.digest(3, whole, batch | {"image": batch["image"].flip(0)}) != digest
    batch["image"][3, 1, 2, 2] += 1e-3
    assert batches.digest(3, whole, batch) != digest


def test_the_report_catches_a_late_batch_that_differs(tmp_path, monkeypatch):
    def training(batches, step, positions, honest=SpectralBatches.training):
        in_second_run = len(list(tmp_path.glob("*/result.json"))) == 2
        return honest(batches, step + 1 if step == 3 and in_second_run else step, positions)

    monkeypatch.setattr(SpectralBatches, "training", training)
    study = ablations.study("attn=none,mean", *SHORT, f"out={tmp_path}")
    checks = json.loads((study.folder / "report.json").read_text())["verification"]
    assert {check["name"]: check["outcome"] for check in checks}["Batches"] == "failed"

    curves = read_curves(study.results[0].folder)
    for metric in (
        "train/gradient_norm",
        *(f"val/effective_rank/encoder.blocks.{index}" for index in (0, 1)),
    ):
        values = {point.step: point.value for point in curves if point.metric == metric}
        assert list(values) == [2, 4] and all(0 < value < 32 for value in values.values())


def test_effective_rank_counts_the_directions_of_centred_tokens():
    three = torch.cat([torch.eye(8)[:3], -torch.eye(8)[:3]])
    assert effective_rank(three + 5) == pytest.approx(3)
    assert effective_rank(torch.ones(6, 8)) == 0
    tokens = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(8)
    shares = torch.linalg.svdvals(tokens - tokens.mean(0))
    assert effective_rank(tokens) == pytest.approx(
        torch.special.entr(shares / shares.sum()).sum().exp().item()
    )
