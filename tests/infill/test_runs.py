import json
import signal

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ablations
from ablations.operators.settings import BUILT_IN_ARMS
from ablations.store.curves import read_curves
from ablations.tasks.infill.samples import InfillBatches
from tests.commands import (
    QUICK,
    evaluate,
    only_run,
    refusal,
    result_of,
    train,
    train_on_two_ranks,
)
from tests.data.fields import make_fields, printed, write_chips, write_scene
from tests.spectral.building import initialised, mistake, run_of, task_of


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    cube, _ = make_fields(37, 49)  # the last row and column make blocks that hold no window
    cube[:, ::5, ::7] = -9999
    return "task=infill", "model.depth=1", *write_scene(tmp_path_factory.mktemp("scene"), cube, nodata=-9999)


@pytest.fixture(scope="module")
def finished(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(out, *scene, "attn=additive")
    return only_run(out)


def curves(run):
    return [point.value for point in read_curves(run)]


@pytest.mark.parametrize("arm", sorted(BUILT_IN_ARMS))
def test_every_arm_takes_a_step_with_different_bands_in_each_sample(arm):
    module = initialised("task=infill", f"attn={arm}", "finetune.batch_size=2", stage="finetune")
    batch = module.batches.first()
    second = {name: values[1:] for name, values in batch.items()}
    torch.testing.assert_close(module.run(batch, module.network)[1:], module.run(second, module.network))
    module.loss(batch).backward()
    assert module.network.embed.weight.grad.any()


def test_the_flops_are_what_pytorch_counts():
    task = task_of("task=infill", "attn=axial", "finetune.batch_size=1")
    module = task.module("finetune")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.loss(module.batches.first())
    assert task.costs(module)["flops"] == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("task", ["spectral", "synthetic", "infill", "video"])
def test_mini_has_about_a_million_parameters(task):
    module = task_of(f"task={task}", "model=mini").module("finetune")
    assert sum(parameter.numel() for parameter in module.parameters()) == pytest.approx(1e6, rel=0.1)


@pytest.mark.parametrize(("size", "dim"), [("small", 384), ("base", 768)])
def test_the_large_sizes_are_accepted(size, dim):
    assert run_of("task=infill", f"model={size}").config.model.dim == dim


def test_eval_repeats_the_scores_and_the_picture(finished, tmp_path):
    result = result_of(finished)
    assert list(result["baselines"]) == ["pixel mean", "pixel linear", "window linear"]
    evaluate(f"run={finished}", f"out={tmp_path}")
    assert json.loads((tmp_path / "scores.json").read_text())["metrics"] == result["metrics"]
    np.testing.assert_array_equal(imread(tmp_path / "prediction.png"), imread(finished / "prediction.png"))
    assert "data.labels" in refusal(evaluate, f"run={finished}", "data.labels=labels.tif")


def test_a_stopped_run_ends_like_an_unbroken_one(scene, finished, tmp_path, capsys):
    training = InfillBatches.training

    def stopping(batches, step, positions):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return training(batches, step, positions)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(InfillBatches, "training", stopping)
        train(tmp_path, *scene, "attn=additive")
    train(tmp_path, *scene, "attn=additive")
    assert "resuming at step" in printed(capsys)
    weights = (load_file(run / "model.safetensors") for run in (only_run(tmp_path), finished))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_two_ranks_with_accumulation_change_only_rounding(scene, finished, tmp_path):
    train_on_two_ranks(tmp_path, *scene, "attn=additive", "trainer.accumulate=2")
    run = only_run(tmp_path)
    assert result_of(run)["fingerprints"]["consumed"] == result_of(finished)["fingerprints"]["consumed"]
    assert curves(run) == pytest.approx(curves(finished), rel=1e-3) and (run / "prediction.png").exists()


def test_a_users_mixer_learns_from_chips(tmp_path):
    mixer = ("attn=mixer", "attn.module=timm.layers.Attention", "attn.over=bands", "model.depth=1")
    chips = write_chips(tmp_path / "chips", labelled=False)
    longer = (
        "finetune.steps=40",
        "finetune.batch_size=8",
        "evaluation.test_samples=16",
        "trainer.log_every=20",
    )
    result = ablations.train("task=infill", *chips, *mixer, *QUICK, *longer, f"out={tmp_path / 'runs'}")
    assert result.metrics["test/mse"] < 0.3


def test_a_study_matches_budgets_and_passes_its_checks(scene, tmp_path, capsys):
    train(tmp_path, "-m", *scene, "attn=less,sparse", "plan.match=parameters", "infill.hide=bands")
    assert "Leakage passed" in printed(capsys)
    table = ablations.load_results(tmp_path)
    assert len(table) == 2 and table["test/mse"].notna().all() and table["test/mass_recall"].count() == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data=recall", "Set data=indian_pines, scene or chips"),
        ("data=scene data.image=a.tif data.labels=b.tif", "needs no labels"),
        ("data.train_labels=a.tif data.test_labels=b.tif", "needs no labels"),
        ("data.train_bands=all", "draws from all bands"),
        ("data=chips data.root=a finetune.mosaic=2", "whole windows"),
        ("pretrain.steps=3", "no such stage"),
        ("data.window=5", "does not divide"),
        ("infill.hide=rows", "cells or bands or patches"),
        ("infill.share=1", "below 1"),
        ("infill.bands=201", "200 usable bands"),
        ("infill.hide=bands infill.bands=1", "needs two bands"),
        ("infill.hide=patches data.window=2", "needs two patches"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    assert message in mistake("task=infill", *overrides.split())


@pytest.mark.parametrize(
    ("shape", "fill", "message"),
    [((5, 90), None, "too small for three regions"), ((13, 25), None, "too few"), ((36, 36), 0, "no valid")],
)
def test_a_cube_that_cannot_serve_is_refused(tmp_path, shape, fill, message):
    cube, _ = make_fields(*shape)
    files = write_scene(tmp_path, cube if fill is None else np.full_like(cube, fill), nodata=0)
    assert message in mistake("task=infill", *files)


def test_chips_that_hold_no_window_are_refused(tmp_path):
    chips = write_chips(tmp_path, count=3, side=4, labelled=False)
    assert "smaller than data.window=6" in refusal(train, tmp_path / "runs", "task=infill", *chips)
