"""Every study in sweeps/ composes in full, and runs to a report."""

import csv
import math
from functools import cache

import pytest

import ablations
from ablations.sweeps import associative_recall
from tests.commands import QUICK, ROOT, grid_of

# The SpectralEarth study runs among the data tests, on the files that they write.
NAMES = sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml") if path.stem != "abc_spectral_earth")
DRAWN = ["abc", "memory_long"]
SHORT = (*QUICK, "seed=0", "trainer.validations=1")
NARROW = ["pretrain.steps=1", "finetune.band_share=[0.1,0.1]"]
THIN = ["model.dim=48", "model.num_heads=3", "decoder.dim=32", "decoder.num_heads=2", "decoder.depth=1"]
# Made thin, the middle rung would be the last one over again.
ENDS = ["plan.ladder={mini:['model=mini'],base:['model=base']}", "plan.tune=null"]
LESS_LONG = ["data.test_frames=24"]
TWO_ARMS = "plan.arms={tile8:[],dense:['own.options.select=null']}"
SHRUNK = {
    **dict.fromkeys(("abc", "abcd", "fusion_scale", "rank"), NARROW),
    "abc_scene": ["attn=less,mean", "pretrain.steps=0"],
    "synthetic": ["attn=less,sparse", "data=recall,shift"],
    "synthetic_scaling": ["attn=less,axial", "data.patches=1,4"],
    "memory_long": ["memory=dense,ltm", *LESS_LONG],
    "ltm_select": ["ltm.select=mean,oracle", *LESS_LONG],
    "abc_h100": [*THIN, "attn=less,full", "pretrain.lr=1e-4", "finetune.lr=[1e-4,3e-4]", *NARROW],
    "abc_ladder_h100": [*THIN[:2], *ENDS, "attn=less,full", "pretrain.steps=0", NARROW[1]],
    "infill": ["attn=less,mean"],
    "infill_ladder": ["attn=less,mean", "plan.tune=null"],
    "choose_fusion_scale": ["fusion_init_scale=auto,0", "plan.tune=null"],
    "associative_recall": ["plan.tune=null", "plan.ladder=null", TWO_ARMS],
    "choose_ltm": ["ltm.topk=4,8", "ltm.tile=[1,2,2]"],
}


@pytest.mark.parametrize("name", NAMES)
def test_every_arm_of_a_study_has_five_seeds_or_those_of_its_last_look(name, tmp_path):
    grid = grid_of(tmp_path, f"sweep={name}", "seed=0")
    seeds = (grid.points[0].config.plan.looks or [5])[-1]
    assert grid.planned_seeds == list(range(seeds)) and len(grid.points) >= 3


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """Each study runs once, and all in one folder, since they share many of their runs."""
    out = tmp_path_factory.mktemp("sweeps")

    @cache
    def run(name):
        steps = [] if "ladder" in name else ["finetune.steps=1"]  # a rung sets its own
        small = [] if name == "associative_recall" else ["model.depth=1", *steps]  # it has its own model
        return ablations.study(f"sweep={name}", *SHORT, *small, *SHRUNK.get(name, []), f"out={out}")

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.plots] if name in DRAWN else []) for name in NAMES]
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
