"""What commit 6d7b62c really wrote with a user's own code, by way of `6d7b62c/make`."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from tests.commands import arms, call, evaluate, only_run, result_of, run_folders, train_command
from tests.stored.test_release_0_1_0 import ROUNDING, holds

STORED = Path(__file__).parent / "6d7b62c"
COMMANDS = {
    name: words for name, *words in map(str.split, (STORED / "commands.txt").read_text().splitlines())
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "own")
    return tmp_path / "stored"


def repeat(name, out):
    usual = "debug=smoke", "wandb.mode=disabled", "trainer.accelerator=cpu"
    call(train_command.main, *COMMANDS[name], *usual, f"out={out}")


def records(out):
    return {folder.name: (folder / "result.json").read_bytes() for folder in run_folders(out)}


@pytest.mark.parametrize("name", ["mixer", "selector"])
def test_a_run_of_a_users_arm_is_reused(stored, name):
    repeat(name, stored / name)
    assert records(stored / name) == records(STORED / name)


def test_a_mixers_killed_run_resumes_and_ends_like_its_unbroken_one(stored, capsys):
    repeat("mixer", stored / "killed")
    assert "resuming at step 4" in capsys.readouterr().out
    ours, theirs = (load_file(only_run(stored / out) / "model.safetensors") for out in ("killed", "mixer"))
    assert_close(ours, theirs, rtol=ROUNDING, atol=ROUNDING)


def test_a_study_with_looks_is_reported_as_it_was_and_launches_nothing(stored):
    (study,) = (out := stored / "looks").glob("studies/*")
    before = json.loads((study / "report.json").read_text())
    for key in ("low", "high", "confidence"):  # its intervals at a look were a little too narrow
        del before["comparisons"][0][key]
    for command in (lambda: arms("report", out)), (lambda: repeat("looks", out)):
        (study / "report.json").unlink()
        command()
        assert holds(json.loads((study / "report.json").read_text())["comparisons"], before["comparisons"])
    assert list(out.glob("studies/*")) == [study]
    assert records(out) == records(STORED / "looks") and len(records(out)) == 6  # the first look decided


def test_a_run_of_a_users_task_opens_and_the_command_says_why_it_trains_again(stored, capsys):
    old = only_run(stored / "task")
    assert list(ablations.load_results(stored / "task")["status"]) == ["finished"]
    evaluate(f"run={old}")
    assert (old / "eval/scores.json").exists()
    repeat("task", stored / "task")
    assert f"{old.name} does not record the code of largest.Largest" in capsys.readouterr().out
    old_weights, new_weights = (load_file(run / "model.safetensors") for run in run_folders(stored / "task"))
    assert_close(old_weights, new_weights, rtol=ROUNDING, atol=ROUNDING)


def test_a_mixer_that_now_trains_otherwise_is_scored_as_it_was_and_not_reused(stored, capsys):
    old = only_run(stored / "heads")
    repeat("heads", stored / "heads")
    printed = " ".join(capsys.readouterr().out.split())
    assert f"In {old.name}, the mixer was not given heads and in_proj_weight decayed" in printed
    for run in run_folders(stored / "heads"):
        evaluate(f"run={run}")
        scores = json.loads((run / "eval/scores.json").read_text())["metrics"]
        assert scores == pytest.approx(result_of(run)["metrics"], abs=1e-6)
    assert len(run_folders(stored / "heads")) == 2
