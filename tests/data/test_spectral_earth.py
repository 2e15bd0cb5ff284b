"""SpectralEarth, on small files in its layout."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ablations.data.dataset import UNLABELLED
from ablations.data.files.tables import read_statistics
from ablations.data.spectral_earth import TASKS, SpectralEarth
from ablations.errors import InputError
from ablations.store.study import find_study
from ablations.tasks.spectral.batches import present
from ablations.tasks.spectral.scores import mean_average_precision
from tests.commands import grid_of, result_of, run_folders, train
from tests.data.fields import BRIEF, assert_same_batches, evaluated, write_spectral_earth
from tests.files import writers
from tests.spectral.building import run_of


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_spectral_earth(tmp_path_factory.mktemp("earth"), TASKS)


def test_codes_become_the_benchmarks_classes(root):
    classes = {task: SpectralEarth(root=root, task=task, window=16).classes for task in TASKS}
    assert [len(kind.names) for kind in classes.values()] == [14, 12, 10, 15, 19]
    crops = classes["enmap_eurocrops"].indices(np.array([3301029900, 3301090205, 5]))
    assert crops.tolist() == [14, 0, UNLABELLED]
    tags = present(classes["enmap_corine"], np.array([[[112, 241], [523, 999]]]))
    assert np.flatnonzero(tags).tolist() == [0, 3, 18]


def test_map_averages_over_the_classes_that_occur():
    logits = torch.tensor([[3.0, 1, 0], [2, 2, 0], [1, 3, 0]])
    truth = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]])
    assert mean_average_precision(logits, truth) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 2) / 2)


def test_pretraining_draws_every_date_and_no_tested_location(root):
    earth = SpectralEarth(root=root, task=None, window=16)
    random = np.random.default_rng(0)
    regions = list(earth.regions("pretrain", "train")) * 20
    drawn = {Path(earth.on_some_date(region, random).image.name) for region in regions}
    assert drawn == {*root.glob("enmap/0000000/*"), *root.glob("enmap/0000003/*")}


def test_epochs_count_locations_and_quadrants(root):
    lengths = [f"{stage}.{key}" for stage in ("pretrain", "finetune") for key in ("epochs=6", "batch_size=4")]
    task = run_of("data=spectral_earth", f"data.root={root}", "data.window=16", *lengths).task
    assert [task.recipe(stage, 1e-3).steps for stage in task.stages] == [6 * 2 // 4, 6 * 2 * 4 // 4]


def earth_run(root, *overrides):
    return run_of("data=spectral_earth", f"data.root={root}", "data.window=16", *overrides)


def test_a_quadrant_of_corine_has_its_own_labels(root):
    whole, cut = (
        earth_run(root, "data.task=enmap_corine", f"data.quadrants={flag}") for flag in (False, True)
    )
    tiles, quadrants = (
        data.evaluation(data.tiles, data.trained_bands[:1], list(range(data.epoch_size)))["present"]
        for data in (whole.task.batches("finetune"), cut.task.batches("finetune"))
    )
    assert quadrants.sum(1).max() == 1 and torch.equal(quadrants.unflatten(0, (2, 4)).amax(1), tiles)
    assert [a == b for a, b in zip(whole.stages, cut.stages, strict=True)] == [True, False]


def test_one_set_of_statistics_serves_with_or_without_pretraining(root, tmp_path):
    pretrained, usual, fixed = (
        earth_run(root, *more)
        for more in ([], ["pretrain.steps=0"], ["pretrain.steps=0", "data.statistics=pretraining"])
    )
    np.testing.assert_array_equal(fixed.task.statistics(), pretrained.task.statistics())
    assert not np.array_equal(fixed.task.statistics(), usual.task.statistics())
    file = tmp_path / "bands.csv"
    file.write_text("band,std,mean\n" + "".join(f"{band},2,{band}\n" for band in range(202)))
    listed = earth_run(root, "pretrain.steps=0", f"data.statistics={file}")
    np.testing.assert_array_equal(listed.task.statistics(), [listed.task.dataset.bands, [2] * 202])
    assert len({usual.folder, fixed.folder, listed.folder}) == 3
    file.write_text(file.read_text().replace("\n7,2,", "\n7,0,"))
    with pytest.raises(InputError, match=r"Line 9 of .*bands\.csv"):
        read_statistics(file, 202)


def test_a_cache_changes_no_batch_and_no_folder(root, tmp_path):
    direct, cached = earth_run(root), earth_run(root, f"data.cache={tmp_path}", "data.cache_gb=1")
    assert_same_batches(cached.task, direct.task)
    assert cached.folders == direct.folders and len(list(tmp_path.glob("*/*/*"))) == 6
    with pytest.raises(InputError, match="Set both"):
        SpectralEarth(root=root, task=None, window=16, cache=tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tile, mask: mask.unlink(), r"cdl/0000006/04138.tif is missing, but .*train.txt lists it"),
        (lambda tile, mask: tile.write_bytes(tile.read_bytes()[:9000]), "0000006/04138.tif.*truncated"),
        (lambda tile, mask: writers.write_geotiff(mask, np.ones((8, 8), "uint8")), "is 8 x 8 pixels"),
        (lambda tile, mask: writers.write_geotiff(tile, writers.make_cube(224, 32, 32)), "has 224 bands"),
    ],
)
def test_a_broken_tile_of_a_task_is_named_at_once(root, tmp_path, damage, message):
    for folder in ("splits", "enmap_cdl"):
        shutil.copytree(root / folder, tmp_path / folder)
    damage(*(tmp_path / "enmap_cdl" / kind / "0000006/04138.tif" for kind in ("enmap", "cdl")))
    with pytest.raises(InputError, match=message):
        SpectralEarth(root=tmp_path, task="enmap_cdl", window=16)


def test_lists_stand_as_published_and_a_shared_location_is_said(tmp_path):
    root = write_spectral_earth(tmp_path, ["enmap_cdl"], side=4)
    for kind in ("enmap", "cdl"):
        shutil.copy(*(root / "enmap_cdl" / kind / "0000005" / name for name in ("04138.tif", "04139.tif")))
    (root / "splits/enmap_cdl/val.txt").write_text("0000005/04139.tif")
    earth = SpectralEarth(root=root, task="enmap_cdl", window=4)
    assert len(earth.regions("finetune", "train")) == 2 and "0000005" in earth.notices[0]


def test_the_study_is_the_published_one(root, tmp_path):
    grid = grid_of(tmp_path, "sweep=abc_spectral_earth", f"data.root={root}", "attn=less", "seed=0")
    configs = [point.config for point in grid.points]
    assert [run.data.task for run in configs] == list(TASKS)
    for run in configs:
        assert (run.model.dim, run.model.depth, run.model.patch_size, run.data.window) == (384, 12, 16, 64)
        stages = [(stage.steps, stage.epochs, stage.batch_size) for stage in (run.pretrain, run.finetune)]
        assert stages == [(None, 50, 1024), (None, 10, 256)]
        assert list(run.finetune.band_share) == [1, 1] and len(run.finetune.lr) == 5
        assert (run.finetune.head, run.finetune.readout, run.finetune.dropout) == ("conv", "cls", False)
        assert (run.model.mlp_drop, run.data.quadrants, run.data.statistics) == (0.1, True, "pretraining")


def test_the_tasks_of_the_study_share_one_pretraining(root, tmp_path):
    grid = ("attn=less,additive", "seed=0", "data.task=enmap_cdl,enmap_corine", "finetune.lr=1e-4")
    shrunk = ("model=tiny", "data.window=16", "pretrain.steps=2", "finetune.steps=2", *BRIEF)
    train(tmp_path, "sweep=abc_spectral_earth", f"data.root={root}", *grid, *shrunk)
    assert len(list(tmp_path.glob("stages/pretrain*/"))) == 2
    assert len(list(tmp_path.glob("stages/finetune*/"))) == 4
    report = json.loads((find_study(tmp_path).folder / "report.json").read_text())
    assert sorted(pair["metric"] for pair in report["comparisons"]) == ["test/id/map", "test/id/miou"]
    tagged = next(run for run in run_folders(tmp_path) if "test/id/map" in result_of(run)["metrics"])
    assert evaluated(tagged, tmp_path / "eval")[1] == result_of(tagged)["metrics"]
