"""One study of sweeps/ for each feature runs to a report. `tests/stored` plans all of them in full."""

import csv
import math
from functools import cache

import pytest

import ablations
from ablations.sweeps import associative_recall
from tests.commands import QUICK, grid_of

SHORT = (*QUICK, "seed=0", "trainer.validations=1")
THIN = ["model.dim=48", "model.num_heads=3", "decoder.dim=32", "decoder.num_heads=2", "decoder.depth=1"]
NARROW = ["pretrain.steps=1", "pretrain.lr=1e-4", "finetune.band_share=[0.1,0.1]"]
# The studies that are trained, with what shrinks them.
TRAINED = {
    "abc_h100": [*THIN, *NARROW, "attn=less,full", "finetune.lr=[1e-4,3e-4]"],  # two stages, lists of rates
    "infill_ladder": ["attn=less,mean", "plan.tune=null"],  # a ladder, whose rungs are groups
    "choose_ltm": ["ltm.topk=4", "ltm.tile=[1,2,2]"],  # a choice
    "ltm_tile": ["ltm.tile=[1,1,2],[1,2,2]"],
    "memory_long": ["memory=dense,ltm", "data.test_frames=24"],
    "associative_recall": [
        "plan.tune=null",
        "plan.ladder=null",
        "plan.arms={tile8:[],dense:['own.options.select=null']}",
    ],
}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """Each study runs once, and all in one folder, since they share runs."""
    out = tmp_path_factory.mktemp("sweeps")

    @cache
    def run(name):
        steps = [] if "ladder" in name else ["finetune.steps=1"]  # a rung sets its own
        small = [] if name == "associative_recall" else ["model.depth=1", *steps]  # it has its own model
        return ablations.study(f"sweep={name}", *SHORT, *small, *TRAINED[name], f"out={out}")

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.plots] * (name == "memory_long")) for name in TRAINED]
)
def test_a_study_runs_to_its_report(name, studied):
    study = studied(name)
    groups = {(comparison["group"], comparison["rung"]) for comparison in study.comparisons}
    assert len(study.comparisons) == len(study.results) - len(groups) >= 1
    assert all(comparison["n"] == 1 for comparison in study.comparisons)


def test_the_tile_study_varies_only_the_tile(studied, tmp_path):
    memories = [point.config.memory for point in grid_of(tmp_path, "sweep=ltm_tile", "seed=0").points]
    assert len({tuple(memory["tile"]) for memory in memories}) == 3
    assert {(one["topk"] * math.prod(one["tile"]), one["backend"]) for one in memories} == {(16, "torch")}
    folder = studied("ltm_tile").folder
    assert "| FLOPs | Padded FLOPs | Tile density |" in (folder / "table.md").read_text()
    row = next(csv.DictReader((folder / "table.csv").read_text().splitlines()))
    assert row["padded_flops"] == row["flops"]  # these tiles need no padding


@pytest.mark.plots
def test_the_long_study_plots_absence_and_time(studied):
    study = studied("memory_long")
    page, result = (study.folder / "report.html").read_text(), study.results[0]
    absence, time = result.series
    assert all(text in page for text in (absence.title, time.title, "copy the last frame", "mean colour"))
    assert absence.y == [result.metrics[f"test/revisit/absence/{frames:g}/psnr"] for frames in absence.x]
    assert time.x == [1, 2, 4, 8, 16, 23] and min(time.y) > 0
    assert result.metrics["test/short/revisit/psnr"] != result.metrics["test/revisit/psnr"]


def test_the_recall_study_asks_for_values_that_were_listed_once():
    for tokens in associative_recall.data("val")[:4]:
        listed, asked = tokens.view(-1, 2).split([associative_recall.PAIRS, associative_recall.ASKED])
        values = dict(listed.tolist())
        assert len(values) == len(listed) and len(asked.unique(dim=0)) == len(asked)
        assert tokens[1:][associative_recall.ANSWERS].tolist() == [values[key] for key, _ in asked.tolist()]
