"""A grid's points take a short cut past Hydra, and must come out as if they had not."""

import json

import pytest

from ablations import console
from ablations.api.train import compose_run
from ablations.config.keys import plain
from tests.commands import call, grid_of, train_command


@pytest.mark.parametrize(
    ("axes", "count"),
    [
        (["attn=full,sparse", "ltm.tile=[1,2,2],[2,2,2]", "seed=0,7"], 6),
        (["finetune.betas.0=0.8,0.85", "finetune.lr=1,[1e-3,2e-3]"], 4),
        (["attn.rank=1,2", "finetune.mosaic=null,2", "data.split_seed=${seed}"], 4),
    ],
)
def test_each_point_has_the_settings_of_a_single_run(tmp_path, axes, count):
    points = grid_of(tmp_path, *axes).points
    assert len(points) == count
    for point in points[-2:]:
        alone = compose_run(*(f"{key}={value}" for key, value in point.overrides.items()))
        assert json.dumps(plain(point.config)) == json.dumps(plain(alone.config))


def test_a_log_shows_the_progress_of_slow_work_only(monkeypatch, capsys):
    assert list(console.with_progress("Planning", "abc")) == list("abc") and not capsys.readouterr().out
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", -1)
    list(console.with_progress("Planning", "abc"))
    assert "Planning: 2 of 3" in capsys.readouterr().out


def test_a_users_study_may_extend_a_built_in_one_or_take_its_name(tmp_path, capsys):
    (tmp_path / "sweep").mkdir()
    own = "# @package _global_\ndefaults: [/sweep/rank@_here_, _self_]\nplan: {margin: 0.125}\n"
    (tmp_path / "sweep/abc.yaml").write_text(own)
    for flags in (["--help"], ["--cfg", "job"]):  # our own search path, and that of Hydra's command line
        call(train_command.main, "sweep=abc", "-cd", tmp_path, *flags)
        shown = capsys.readouterr().out
        assert "margin: 0.125" in shown and "- attn.rank" in shown
