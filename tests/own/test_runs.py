"""Runs and studies of a user's own model."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from ablations.reports.colours import PALETTE, assign_colours
from ablations.store.study import find_study
from tests.commands import QUICK, ROOT, call, evaluate, train_command
from tests.own.folder import options, said, study, task_of, train, write
from tests.training.building import killed_at

pytestmark = pytest.mark.usefixtures("few_cuts")

VIT = """
import timm, torch
from torch.utils.data import TensorDataset

IMAGES = torch.randn(24, 3, 8, 8)  # drawn at the top, without a seed

def model(qk_norm=False):
    sizes = dict(img_size=8, patch_size=4, embed_dim=16, depth=2, num_heads=2, num_classes=2)
    return timm.create_model("vit_tiny_patch16_224", qk_norm=qk_norm, drop_path_rate=0.1, **sizes)

def data(split):
    images = IMAGES[{"train": slice(16), "val": slice(16, 20), "test": slice(20, 24)}[split]]
    return TensorDataset(images, (images.mean((1, 2, 3)) > 0).long())

def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

def scores(model, batch):
    return {"accuracy": model(batch[0]).argmax(1) == batch[1], "margin": model(batch[0]).diff().abs()}
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_the_manuals_language_model_runs_as_printed(capsys):
    page = (ROOT / "docs/own-model.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert len(source.splitlines()) <= 60 and not re.search(r"\b(ablations|models|kernels)\b", source)
    Path("lm.py").write_text(source)
    command = shlex.split(re.search(r"arms-train (.*)", page)[1])
    call(train_command.main, *command, *QUICK, "seed=0", "fit.steps=4")
    shown = said(capsys)
    assert all(f"{name} passed" in shown for name in ("Causality", "Start", "Leakage", "FLOPs", "Samples"))
    table = ablations.load_results()
    assert list(table["status"]) == ["finished"] * 2 and table["test/accuracy"].between(0, 1).all()


def test_a_timm_vit_on_a_tensor_dataset_in_a_subfolder(capsys):
    Path("trials").mkdir()
    Path("trials/vit.py").write_text(VIT)
    found = study("own.module=trials/vit.py", "plan.metric=test/accuracy", qk_norm="false,true")
    assert found.comparisons[0]["n"] == 1 and find_study(Path("runs")).plan.questions[0].direction == "max"
    assert "Start passed" in said(capsys) and found.results[0].arm == "trials.vit"
    evaluate(f"run={found.results[0].folder}")
    assert re.search("loss accuracy margin .* These equal the run's own scores", said(capsys))


def test_it_keeps_its_initial_standard_deviation_and_its_tied_weights():
    initial = weights(train("fit.lr=1e-12", dim=64, std=0.3).folder)
    assert all(initial[name].std().item() == pytest.approx(0.3, 0.1) for name in ("h.0.0.weight", "places"))
    assert initial["head.weight"].equal(initial["embed.weight"])


def test_an_edit_of_an_imported_file_or_of_the_data_retrains(capsys):
    write("""
from helper import SCALE
usual = loss
def loss(model, batch): return SCALE * usual(model, batch)
def data(split): return np.load("tokens.npy")[("train", "val", "test").index(split)]
""")
    np.save("tokens.npy", tokens := np.random.default_rng(0).integers(9, size=(3, 8, 17)))
    Path("helper.py").write_text("SCALE = 1")
    before = train()
    assert task_of(dim=8).config == task_of().config and train(dim=8) == before  # which is the default
    Path("helper.py").write_text("SCALE = 2")
    after = train()
    assert after.metrics["test/loss"] == pytest.approx(2 * before.metrics["test/loss"], rel=0.01)
    assert f"The code of toy has changed since {before.folder.name}" in said(capsys)
    tokens[0, 3, 5] += 1
    np.save("tokens.npy", tokens)
    assert len({before.folder, after.folder, train().folder}) == 3


def test_a_killed_run_with_dropout_and_augmentation_ends_like_an_unbroken_one(capsys):
    words = ("fit.steps=8", *options(drop=0.3, augment=True, flaw="batch_norm"))
    unbroken = train(*words)
    with killed_at(5):  # one step after a checkpoint
        train(*words, "out=killed")
    resumed = train(*words, "out=killed", "trainer.workers=1")
    assert "resuming at step 4" in said(capsys)
    assert_close(weights(resumed.folder), weights(unbroken.folder), atol=0, rtol=0)
    assert resumed.metrics == unbroken.metrics


def test_it_is_tuned_on_each_rung_of_a_ladder(capsys):
    ladder = "plan.ladder={narrow:[],wide:['+own.options.dim=12']}"
    found = study(ladder, "plan.tune=own.options.drop", "fit.steps=1", drop=0.6)
    assert "Ladder passed" in said(capsys)
    searches = find_study(Path("runs")).searches
    assert [
        (one.config["own"]["options"]["dim"], one.config["own"]["options"]["drop"]) for one in found.results
    ] == [
        (8, searches[0].chosen),
        (12, searches[1].chosen),
    ]
    assert all("invalid" in {trial.status for trial in one.trials} for one in searches)  # nn.Dropout(1.8)


def test_arms_that_differ_in_augmentation_or_initialisation_are_still_paired(capsys):
    arms = "plan.arms={plain:[],augmented:['+own.options.augment=true'],wide:['+own.options.std=0.1']}"
    found = study(arms)
    assert [row["n"] for row in found.comparisons] == [1, 1]
    stored = find_study(Path("runs"))
    labelled = replace(stored, runs=[replace(run, label=f"toy kind={run.label}") for run in stored.runs])
    assert set(assign_colours(labelled).values()) < set(PALETTE)  # and no shades of one
    shown = said(capsys)
    assert "Batches varies by plan" in shown and "Start warning 3 of 4 shared parameters" in shown
    assert "Warning: The Start check before the study gave a warning" in shown and "failed" not in shown


def test_a_batch_has_the_form_of_the_samples():
    write("""
from collections import namedtuple
Pair = namedtuple("Pair", "text rows")
def data(split):
    return [{"pair": Pair("é " * i, [np.arange(17) % (i + 2), 0.5]), "id": i} for i in range(5)]
usual = loss
def loss(model, batch):
    assert list(batch["pair"].text) == ["é " * i for i in batch["id"].tolist()]
    return usual(model, batch["pair"].rows[0]).mean(1)
""")
    assert train("trainer.accumulate=2", "own.allow_leaks=true").status == "finished"


def test_a_data_set_too_long_to_shuffle_is_drawn_from():
    write("""
class Long:
    def __len__(self): return 10**11
    def __getitem__(self, index): return torch.full([17], index * SYMBOLS // len(self))
def data(split): return Long()
""")
    assert len(task_of().batches("fit").training(0, range(4))["batch"].unique()) > 1
