"""The Python interface."""

import json
import re

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from omegaconf.errors import ReadonlyConfigError

import ablations
from tests.commands import QUICK, result_of
from tests.data.fields import SMALL, make_fields, write_scene
from tests.spectral.building import run_of

SHORT = (
    *QUICK,
    "pretrain.steps=0",
    "model.depth=1",
    "finetune.band_share=[0.1,0.1]",
    "trainer.validations=1",
)


def test_a_study_returns_its_comparisons_twice_and_its_runs_load_as_a_table(tmp_path):
    words = "sweep=abc", *SHORT, *write_scene(tmp_path / "scene", *make_fields()), "seed=0,1,2"
    first, second = (ablations.study(*words, f"out={tmp_path}") for _ in range(2))
    assert first == second
    assert first.comparisons == json.loads((first.folder / "report.json").read_text())["comparisons"]
    assert [(one["arm"], one["n"]) for one in first.comparisons] == [("full", 3), ("additive", 3)]

    table = ablations.load_results(tmp_path)
    assert len(table) == len(first.results) == 9 and set(table["status"]) == {"finished"}
    scores = table.pivot(index="seed", columns="arm", values="test/id/miou")
    assert (scores["full"] - scores["less"]).mean() == pytest.approx(first.comparisons[0]["mean"])
    assert (table["flops"] > 0).all() and list(table.groupby("finetune.betas").groups) == [(0.9, 0.999)]
    assert table["ltm.tile"].isna().all()  # no arm selects tiles

    (first.results[0].folder / "result.json").write_text("{")
    table = ablations.load_results(first.folder)
    assert table.loc[0, ["label", "seed", "status"]].tolist() == ["less", 0, "unreadable"]
    assert table["status"].tolist()[1:] == ["finished"] * 8


def test_a_run_returns_what_it_stored_even_inside_another_hydra_program(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        result = ablations.train("attn=additive", "seed=1", *SHORT, f"out={tmp_path / 'é (1)'}")
        assert compose("theirs").answer == 42
    stored = result_of(result.folder)
    assert (result.status, result.metrics, result.costs) == ("finished", stored["metrics"], stored["costs"])
    assert ablations.load_results(result.folder)[["arm", "seed"]].values.tolist() == [["additive", 1]]


def test_a_second_call_sees_a_file_that_has_changed(tmp_path):
    folders = set()
    for seed in (0, 1):
        scene = write_scene(tmp_path, *make_fields(seed=seed))
        folders.add(ablations.train(*SHORT, *SMALL, *scene, f"out={tmp_path}").folder)
    assert len(folders) == 2


@pytest.mark.parametrize(
    ("function", "overrides", "message"),
    [
        (ablations.train, "atn=full", "Did you mean attn?"),
        (ablations.train, "sweep=abc", "Give them to ablations.study"),
        (ablations.train, "pretrain.lr=1e30", "The run diverged"),
        (ablations.study, "sweep=abd", "Choose from abc"),
        (ablations.study, "pretrain.lr=1e30", "1 of 1 runs did not finish"),
        (ablations.study, "hydra/sweeper=basic", "its own sweeper"),
    ],
)
def test_it_raises_where_the_command_would_fail(tmp_path, function, overrides, message):
    with pytest.raises(ablations.InputError, match=re.escape(message)):
        function(overrides, *QUICK, f"out={tmp_path}")


def test_a_folder_without_runs_is_an_empty_table_and_a_missing_one_an_error(tmp_path):
    assert ablations.load_results(tmp_path)["status"].empty
    with pytest.raises(ablations.InputError, match="is not a folder"):
        ablations.load_results(tmp_path / "nowhere")


def test_a_config_is_read_only_and_keeps_its_auto_values():
    run = run_of()
    assert (run.config.trainer.precision, run.resolved_config.trainer.precision) == ("auto", "fp32")
    with pytest.raises(ReadonlyConfigError):
        run.task.config.model.dim = 8


def test_a_path_stays_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("2024.10", np.linspace(400, 900, 12))
    scene = write_scene(tmp_path / "a, b [1]", *make_fields())
    config = run_of(*scene, "data.wavelengths=2024.10", "out=1e3").config
    assert (config.data.wavelengths, config.out) == (str(tmp_path / "2024.10"), str(tmp_path / "1e3"))
