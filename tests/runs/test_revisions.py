"""Reuse is verified: an edit that changes a result makes a new run, and no other edit does."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import ablations
from ablations.models.attention import FullAttention
from ablations.runs import measuring
from ablations.tasks.own import samples
from ablations.tasks.synthetic.task import SkillModule
from ablations.training import optimisers
from tests.commands import QUICK, result_of, run_folders
from tests.runs.quick import run_in

OWN = "task=own", "own.module=editable", "wandb.mode=disabled", "fit.steps=2", "trainer.validations=1"
STUDY = *OWN, "parallel=1", "+own.options.name=one,copy"
SYNTHETIC = "task=synthetic", "attn=full", "model.depth=1", *QUICK, "finetune.steps=2"
SAMPLES = 40  # of each split, of which the folder's name covers 32


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with the model, its files and one run of each of two commands, and those runs."""
    folder, random = tmp_path_factory.mktemp("editable"), np.random.default_rng(0)
    shutil.copy(Path(__file__).with_name("editable.py"), folder)
    (folder / "settings.json").write_text("{}")
    for split in samples.SPLITS:
        np.save(folder / f"{split}_inputs", random.normal(size=(SAMPLES, 5, 4)).astype(np.float32))
        np.save(folder / f"{split}_labels", random.integers(3, size=SAMPLES))
    with pytest.MonkeyPatch.context() as patch:
        enter(folder, patch)
        return folder, {words: run_in("runs", *words) for words in (OWN, SYNTHETIC)}


def enter(folder, patch):
    patch.chdir(folder)
    patch.setattr(samples, "MAX_IDENTIFYING", 32)


@pytest.fixture
def stored(first, tmp_path, monkeypatch):
    """The two runs, in a moved copy of their folder."""
    enter(shutil.copytree(first[0], tmp_path / "moved"), monkeypatch)
    return first[1]


def settings(**values):
    return lambda patch: Path("settings.json").write_text(json.dumps(values))


def one_sample(name):
    def edit(patch):
        values = np.load(f"{name}.npy")
        unhashed = min(set(range(SAMPLES)) - set(samples.evenly(SAMPLES, 32)))
        values.reshape(SAMPLES, -1)[unhashed, 0] += (
            0.01 if "inputs" in name else 1 - 3 * (values[unhashed] == 2)
        )
        np.save(name, values)

    return edit


def wrapped(owner, name, change):
    """Edit our own code, so that a method returns something else."""
    usual = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *given, **named: change(usual(*given, **named)))


@contextmanager
def edited(edit):
    files = {path: path.read_bytes() for pattern in ("*.json", "*.npy") for path in Path().glob(pattern)}
    with pytest.MonkeyPatch.context() as patch:
        edit(patch)
        yield
    for path, content in files.items():
        path.write_bytes(content)


EDITS = {  # the command, the edit, and what the message names
    "softmax scale": (OWN, settings(scale=2.2), "the model's"),
    "mask": (OWN, settings(causal=True), "the model's"),
    "variable": (OWN, lambda patch: patch.setenv("ACTIVATION", "silu"), "the model's"),
    "initialisation": (OWN, settings(init=0.31), "the model's"),
    "frozen parameter": (OWN, settings(frozen=True), "the model's"),
    "loss": (OWN, settings(smoothing=0.05), "the model's"),
    "dropout": (OWN, settings(dropout=0.1001), "the dropout"),
    "attention dropout": (OWN, settings(attention_dropout=0.1), "the dropout"),
    "evaluation": (OWN, settings(scale_in_eval=1.1), "the score val/loss"),
    "scoring": (OWN, settings(top=2), "the score val/accuracy"),
    "schedule": (OWN, settings(last_factor=0.4), "the schedule"),
    "optimiser": (OWN, settings(optimizer="NAdam"), "the optimiser"),
    "learning rate": (OWN, settings(lr_factor=1.01), "the optimiser"),
    "beta": (OWN, settings(beta2=0.99), "the optimiser"),
    "epsilon": (OWN, settings(eps=1e-6), "the optimiser"),
    "weight decay": (OWN, settings(weight_decay=2e-4), "the optimiser"),
    "training label": (OWN, one_sample("train_labels"), "the training data"),
    "training value": (OWN, one_sample("train_inputs"), "the training data"),
    "validation label": (OWN, one_sample("val_labels"), "the val data"),
    "test label": (OWN, one_sample("test_labels"), "the test data"),
    "our operator": (SYNTHETIC, wrapped(FullAttention, "forward", lambda x: 1.1 * x), "the model's"),
    "our schedule": (SYNTHETIC, wrapped(optimisers.Recipe, "lr_at", lambda lr: 0.9 * lr), "the schedule"),
    "our optimiser": (SYNTHETIC, lambda patch: patch.setattr(optimisers, "MOMENTUM", 0.9), "the optimiser"),
    "our scoring": (
        SYNTHETIC,
        wrapped(SkillModule, "totals", lambda t: (*t[:2], t[2] + 1)),
        "the score",
    ),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_trains_beside_the_stored_run_and_undoing_it_finds_that_again(stored, kind, capsys):
    words, edit, named = EDITS[kind]
    with edited(edit):
        new = run_in("runs", *words)
    assert f"a change in {named}" in " ".join(capsys.readouterr().out.split())
    assert new.folder.name != stored[words].folder.name
    assert (new.stages[0].folder == stored[words].stages[0].folder) == (kind == "test label")
    assert run_in("runs", *words).started == stored[words].started


def test_an_edit_that_changes_no_behaviour_trains_nothing(stored, monkeypatch):
    monkeypatch.setattr(measuring, "code_fingerprint", lambda task: "edited")
    settings(unread=1)(monkeypatch)
    wrapped(FullAttention, "forward", lambda x: x / 3 * 3)(monkeypatch)
    for split in samples.SPLITS:  # other last bits, as from another processor
        np.save(f"{split}_inputs", np.nextafter(np.load(f"{split}_inputs.npy"), np.float32(9)))
    for words, run in stored.items():
        again = run_in("runs", *words, "trainer.accumulate=2", "evaluation.batch_size=3")
        assert again.started == run.started


def test_other_instructions_and_threads_train_nothing_and_withhold_nothing(stored, monkeypatch):
    source = Path("editable.py").read_text()
    Path("editable.py").write_text(source.replace("Dataset(inputs,", "Dataset(torch.randn(inputs.shape),"))
    baseline = {run_in("runs", *OWN, "+own.options.name=one", f"seed={seed}").started for seed in range(3)}
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # spinning threads are very slow on a busy machine
    program = (
        "import ablations, sys, ablations.tasks.own.samples as samples; samples.MAX_IDENTIFYING = 32\n"
        "from ablations.reports import figures\n"
        "figures.render = lambda *_, **__: figures.Plot(b'', b'', b'')\n"
        "ablations.study(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", program, *STUDY, "seed=0,1,2"], check=True, capture_output=True)
    (study,) = Path("runs/studies").iterdir()
    assert json.loads((study / "report.json").read_text())["comparisons"][0]["verdict"] == "equivalent"
    assert baseline < {
        result_of(Path(folder))["started"] for folder in ablations.load_results(study)["folder"]
    }


def test_a_tuned_study_measures_each_arm_once_and_revises_its_trials_too(stored, monkeypatch):
    measured, measure = [], measuring.measure
    monkeypatch.setattr(measuring, "measure", lambda *given: measured.append(1) or measure(*given))
    monkeypatch.setattr("ablations.studies.tuning.MAX_TRIALS", 3)
    words = *STUDY, "plan.tune=fit.lr"
    ablations.study(*words)
    trials = set(run_folders("runs/pilots"))
    assert len(measured) == 2 and len(trials) == 6
    settings(dropout=0.0)(monkeypatch)
    study = ablations.study(*words)
    assert len(set(run_folders("runs/pilots")) - trials) == 6
    audit = json.loads((study.folder / "report.json").read_text())["verification"]
    assert {check["outcome"] for check in audit} == {"passed"}


def test_much_stale_work_needs_consent(stored, monkeypatch):
    record = result_of(folder := Path("runs", stored[OWN].folder.name))
    record["stages"][0]["seconds"] = 2.5 * 3600
    (folder / "result.json").write_text(json.dumps(record))
    with edited(one_sample("test_labels")):  # which only tests again
        run_in("runs", *OWN)
    settings(dropout=0.5)(monkeypatch)
    with pytest.raises(ablations.InputError, match=r"the dropout.*\n.* 2\.5 hours.*stale=retrain"):
        run_in("runs", *OWN)
    assert run_in("runs", *OWN, "stale=retrain").folder == run_in("runs", *OWN).folder


def test_micro_batches_count_where_samples_affect_each_other(stored, monkeypatch):
    settings(batch_norm=True)(monkeypatch)
    assert len({run_in("runs", *OWN, f"trainer.accumulate={count}").folder for count in (1, 2, 1)}) == 2


def test_the_files_stand_in_for_training_data_that_is_too_large_to_read(stored, monkeypatch, capsys):
    monkeypatch.setattr(measuring, "MAX_READ_SAMPLES", 0)
    usual = run_in("large", *OWN).folder
    with edited(one_sample("train_labels")):
        assert run_in("large", *OWN).folder != usual
    assert "the file train_labels.npy" in capsys.readouterr().out


def test_a_model_that_cannot_be_measured_goes_by_its_source(stored, monkeypatch):
    monkeypatch.setattr(measuring, "WithoutDropout", lambda: torch.zeros(1, device="no such device"))
    usual = run_in("runs", *OWN)
    monkeypatch.setattr(measuring, "code_fingerprint", lambda task: "edited")
    edited_run = run_in("runs", *OWN)
    assert usual.started == stored[OWN].started != edited_run.started
    assert not edited_run.fingerprints.manifests["fit"].measured


def test_a_run_without_its_ledger_is_still_verified(stored, monkeypatch):
    shutil.rmtree("runs/manifests")
    with edited(settings(dropout=0.5)):
        assert run_in("runs", *OWN).started != stored[OWN].started
    assert run_in("runs", *OWN).started == stored[OWN].started
