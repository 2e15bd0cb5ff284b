"""`data=scene`: one image of the user's."""

import numpy as np
import pytest

from ablations.config.command_line import for_hydra
from ablations.data import caching
from ablations.data.dataset import SPLITS, UNLABELLED
from ablations.data.scene import scene_from_files
from ablations.tasks.spectral.task import SpectralTask
from tests.commands import refusal, result_of, train
from tests.data.fields import (
    SMALL,
    WAVELENGTHS,
    assert_same_batches,
    make_fields,
    printed,
    trained,
    write_scene,
)
from tests.files import test_formats as formats
from tests.files import writers
from tests.spectral.building import mistake, run_of

FORMAT_CODES = make_fields(*formats.CUBE.shape[1:])[1]


def task_of(*overrides):
    return run_of(*SMALL, *map(for_hydra, overrides)).task


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The cube of `test_formats` with its bands in order, which its other files do not have."""
    order = np.argsort(formats.WAVELENGTHS)
    folder = tmp_path_factory.mktemp("plain")
    scene = write_scene(folder, formats.CUBE[order], FORMAT_CODES, formats.WAVELENGTHS[order])
    return task_of(*scene, "data.resolution_m=20", "pretrain.batch_size=4", "finetune.batch_size=4")


@pytest.mark.parametrize("held", ["in memory", "on disk"])
@pytest.mark.parametrize("name", formats.FORMATS)
def test_one_cube_gives_the_same_batches_in_every_format(plain, tmp_path, monkeypatch, name, held):
    if held == "on disk":
        monkeypatch.setattr(caching, "MEMORY_BYTES", 0)
        monkeypatch.setattr(caching, "BLOCK_BYTES", 2000)
    listed = tmp_path / "bands.csv"
    listed.write_bytes("\r\n\r\n".join(["\ufeffµm", *map(str, formats.WAVELENGTHS / 1000)]).encode())
    scene = scene_from_files(
        image=formats.written(tmp_path, name),
        labels=plain.config.data.labels,
        wavelengths=listed if name.startswith("npy") else None,
        window=4,
        resolution_m=20,
    )
    assert_same_batches(SpectralTask(plain.config, plain.hardware, scene), plain)


def test_no_data_and_dead_bands_stay_out_of_statistics_losses_and_scores(tmp_path):
    cube, codes = make_fields()
    cube[3], cube[5], cube[:, 5:, :6] = -32768, 0, -32768
    task = task_of(*write_scene(tmp_path / "marked", cube, codes, nodata=-32768))
    scene, kept = task.dataset, np.setdiff1d(range(12), [3, 5])
    np.testing.assert_array_equal(scene.wavelengths_nm, WAVELENGTHS[kept])
    assert "Dropped 2 bad or empty bands (counted from 0): [3, 5]." in task.notices

    floats = np.where(cube == -32768, np.nan, cube).astype("float32")
    assert_same_batches(task_of(*write_scene(tmp_path / "nan", floats, codes)), task)
    training = np.zeros(codes.shape, bool)
    for region in scene.regions("pretrain", "train"):
        training[region.window.slices] = True
    pixels = floats[kept][:, training]
    np.testing.assert_allclose(task.statistics(), (np.nanmean(pixels, 1), np.nanstd(pixels, 1)), rtol=1e-4)

    def all_of(stage, key):
        tilings = (scene.tiles(stage, split) for split in SPLITS)
        batches = task.batches(stage)
        return np.concatenate([batches.evaluation(t, np.arange(10), range(len(t)))[key] for t in tilings])

    valid = np.isfinite(floats[0]).sum()
    assert (all_of("finetune", "labels") != UNLABELLED).sum() == valid
    assert all_of("pretrain", "valid").sum() == 10 * valid


def test_an_unlabelled_scene_only_pretrains(tmp_path):
    run = trained(tmp_path / "out", *write_scene(tmp_path, make_fields()[0]))
    result = result_of(run)
    assert len(result["stages"]) == 1 and result["stages"][0]["folder"].startswith("stages/pretrain")
    assert set(result["metrics"]) == {f"test/{name}/loss" for name in ("id", "shift", "unseen", "all")}
    assert (run / "encoder/model.safetensors").exists()


def test_a_vnir_scene_is_tested_on_four_band_sets(tmp_path, capsys):
    wavelengths = np.linspace(430, 860, 20)
    cube, codes = make_fields(wavelengths=wavelengths)
    codes[:2] = 0
    scene = write_scene(tmp_path, cube, codes, wavelengths)
    sets = task_of(*scene).dataset.band_sets
    assert {name: len(bands) for name, bands in sets.items()} == {
        "id": 12,
        "shift": 12,
        "unseen": 8,
        "all": 20,
    }
    assert sets["id"].mean() < sets["shift"].mean()
    result = result_of(trained(tmp_path / "out", *scene, "pretrain.steps=0", "evaluation.test_samples=null"))
    assert {"test/unseen/miou", "test/id/iou/3301090205"} <= result["metrics"].keys()
    assert result["baselines"]["logistic regression"]["test/id/oa"] == 1
    assert "Pixels with code 0 (7.7%) are treated as unlabelled" in printed(capsys)


def test_a_gap_keeps_blocks_of_different_splits_apart(tmp_path):
    scene = task_of(*write_scene(tmp_path, *make_fields()), "data.block=4", "data.gap=2").dataset
    corners = {split: [r.window[:2] for r in scene.regions("finetune", split)] for split in SPLITS}
    assert np.abs(np.array(corners["train"])[:, None] - corners["test"]).max(2).min() == 4 + 2


CUBE, CODES = make_fields()


@pytest.mark.parametrize(
    ("arguments", "file", "message"),
    [
        ({"codes": CODES[:-1]}, "labels.tif", "is 25 x 35 pixels, but"),
        ({"wavelengths": None}, "1.TIF", "states no wavelengths. List them with data.wavelengths="),
        ({"wavelengths": WAVELENGTHS[:-1]}, "1.TIF", "has 12 bands, but the file itself lists 11"),
        ({"cube": CUBE * 0, "nodata": 0, "wavelengths": None}, "1.TIF", "has no valid pixel"),
        ({"cube": CUBE * 0, "nodata": 0}, "1.TIF", "has no valid pixel"),
        ({"codes": np.pad(CODES[:4, :8], ((0, 22), (0, 27)))}, "labels.tif", "too few labelled blocks"),
        ({"codes": CODES * 0}, "labels.tif", "labels no valid pixel"),
        ({"codes": (CODES == 7).astype("uint8")}, "labels.tif", "set data.unlabelled=[]"),
    ],
)
def test_a_wrong_scene_is_explained_before_training(tmp_path, arguments, file, message):
    scene = write_scene(tmp_path, **{"cube": CUBE, "codes": CODES} | arguments)
    said = mistake(*SMALL, *scene)
    assert file in said and message in said


def test_a_cube_is_not_taken_for_a_class_map(tmp_path):
    cube = writers.make_cube(12, 40, 40)
    said = refusal(train, tmp_path / "out", *SMALL, *write_scene(tmp_path, cube, cube[0]))
    assert "labels.tif brings the classes over the limit of 1,000" in said
    assert not list(tmp_path.glob("out/*"))
