"""The field's protocol: two class maps, all bands, and its three scores."""

import json

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_cohen_kappa

import ablations
from ablations.data.fixed_masks import held_out
from ablations.store.records import read_record
from ablations.store.result import Confusion
from ablations.tasks.spectral.scores import confusion_matrix, map_scores
from tests.commands import QUICK, evaluate
from tests.data.fields import BRIEF, SMALL, make_fields, write_scene
from tests.spectral.building import mistake, run_of

CUBE, CODES = make_fields(16, 24)
IN_TRAIN = np.zeros(CODES.shape, bool)
IN_TRAIN[::2, :8] = True


def write_masks(folder, train=IN_TRAIN, test=~IN_TRAIN):
    savemat(folder / "masks.mat", {"TR": CODES * train, "TE": CODES * test})
    names = [f"data.{split}_labels={folder / 'masks.mat'}" for split in ("train", "test")]
    variables = ["data.train_labels_variable=TR", "data.test_labels_variable=TE"]
    return [*write_scene(folder, CUBE), *names, *variables, *SMALL]


def test_average_accuracy_and_kappa_are_torchmetrics():
    truth, noise = np.random.default_rng(0).choice(4, (2, 500), p=[0.6, 0.2, 0.15, 0.05])
    predicted = np.where(np.arange(500) % 2, truth, noise)
    scores, pair = (
        map_scores(confusion_matrix(truth, predicted, 4)),
        map(torch.from_numpy, (predicted, truth)),
    )
    arguments = (*pair, 4)
    assert scores["aa"] == pytest.approx(multiclass_accuracy(*arguments).item())
    assert scores["kappa"] == pytest.approx(multiclass_cohen_kappa(*arguments).item())


def test_validation_takes_a_fifth_of_each_class_and_never_its_last_pixel():
    codes = np.repeat([0, 1, 2, 3], [30, 1, 2, 50])
    assert np.bincount(codes[held_out(codes, codes > 0, 0)]).tolist() == [0, 0, 1, 10]
    assert (held_out(codes, codes > 0, 0) != held_out(codes, codes > 0, 1)).any()


def test_training_sees_all_bands_and_no_test_label(tmp_path):
    def first_batch(test):
        (folder := tmp_path / str(test.sum())).mkdir()
        task = run_of(*write_masks(folder, test=test), "data.train_bands=all").task
        return task, task.batches("finetune").first()

    (task, batch), (other, again) = first_batch(~IN_TRAIN), first_batch(np.roll(IN_TRAIN, 1, 0))
    assert batch["image"].shape[1] == 12 and all(torch.equal(batch[name], again[name]) for name in batch)
    assert task.data_fingerprint() != other.data_fingerprint()
    # The training windows cover 8 columns, and crops reach further.
    assert [task.dataset.shown_test_fraction(margin) for margin in (0, 2)] == [64 / 320, 96 / 320]


def test_a_study_scores_every_test_pixel_and_states_the_overlap(tmp_path):
    settings = (*write_masks(tmp_path), *QUICK, *BRIEF, "pretrain.steps=0", "evaluation.test_samples=null")
    study = ablations.study(
        *settings,
        "data.train_bands=all",
        "attn=none",
        "plan.metric=test/id/kappa",
        f"out={tmp_path / 'runs'}",
    )
    (result,) = study.results
    counts = np.array(read_record(result.folder / "confusion.json", Confusion).counts)
    assert counts.sum(1).tolist() == np.unique(CODES[~IN_TRAIN], return_counts=True)[1].tolist()
    assert map_scores(counts)["aa"] == result.metrics["test/id/aa"] == result.metrics["test/all/aa"]
    assert "test/id/kappa" in result.baselines["nearest label"] and "test/unseen/oa" not in result.metrics
    cautions = " ".join(json.loads((study.folder / "report.json").read_text())["cautions"])
    assert "25.0% of the test pixels" in cautions and "Fine-tuning uses mosaics" in cautions
    evaluate(f"run={result.folder}")
    assert json.loads((result.folder / "eval/scores.json").read_text())["metrics"] == result.metrics
    assert (result.folder / "eval/class_map.tif").exists()


@pytest.mark.parametrize(
    ("masks", "overrides", "message"),
    [
        ({"test": True}, [], "64 pixels are labelled in both"),
        ({"test": False}, [], "The test split is empty"),
        ({}, ["data.test_labels=null"], "need both"),
        ({}, ["data.labels=other.tif"], "take the place of data.labels"),
        ({}, ["data.gap=2"], "fixed masks take the place of blocks"),
    ],
)
def test_masks_that_cannot_serve_are_refused(tmp_path, masks, overrides, message):
    assert message in mistake(*write_masks(tmp_path, **masks), *overrides)
