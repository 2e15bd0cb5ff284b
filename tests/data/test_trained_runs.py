"""What a finished run is good for: `eval.py` on other data and bands, and `init_from`."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ablations import models
from ablations.data.dataset import TRANSFER
from ablations.data.scene import scene_from_files
from ablations.data.sensors import Sensor
from ablations.store.result import WEIGHTS
from ablations.tasks.spectral import evaluation
from ablations.tasks.spectral.adapted import AdaptedDataset
from tests.commands import ROOT, evaluate, refusal, result_of, train
from tests.data.fields import (
    BRIEF,
    CODES,
    SMALL,
    WAVELENGTHS,
    evaluated,
    make_fields,
    printed,
    read_map,
    trained,
    write_chips,
    write_scene,
)
from tests.files import writers

LESSVIT = ROOT / "tests/vectors/encoder/less_sincos_radius"
LEARNS = ("pretrain.steps=0", "finetune.steps=30", "finetune.batch_size=8", "finetune.lr=1e-2")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), *make_fields())


@pytest.fixture(scope="module")
def run(tmp_path_factory, scene):
    return trained(tmp_path_factory.mktemp("out"), *scene, "attn=less", *LEARNS)


def test_another_scene_is_scored_and_mapped_in_the_users_codes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_SIDE", 16)
    cube, codes = make_fields(21, 38, seed=1)
    cube[:, :9, :5] = -1
    folder, metrics = evaluated(run, tmp_path / "eval", *write_scene(tmp_path, cube, codes, nodata=-1))
    predicted, profile = read_map(folder)
    assert {key: profile[key] for key in writers.UTM} == writers.UTM
    np.testing.assert_array_equal(predicted.mask, cube[0] == -1)
    assert set(predicted.compressed()) == set(CODES)
    assert metrics["test/id/oa"] == pytest.approx((predicted == codes).mean())
    assert metrics["test/id/oa"] > 0.8

    folder, metrics = evaluated(run, tmp_path / "bare", *write_scene(tmp_path / "bare", cube, nodata=-1))
    assert not metrics
    np.testing.assert_array_equal(read_map(folder)[0].data, predicted.data)


def test_chips_can_test_a_run_on_a_scene(run, tmp_path):
    assert evaluated(run, tmp_path / "eval", *write_chips(tmp_path / "chips", 2))[1]["test/id/oa"] > 0.8


def test_other_units_are_pointed_out_and_can_be_normalised_away(run, tmp_path, capsys):
    cube, codes = make_fields(16, 20, seed=1)
    other = write_scene(tmp_path, (cube / 1e4).astype("float32"), codes)
    assert evaluated(run, tmp_path / "raw", *other)[1]["test/id/oa"] < 0.6
    assert "If their units differ, set normalise_by=data" in printed(capsys)
    assert evaluated(run, tmp_path / "scaled", *other, "normalise_by=data")[1]["test/id/oa"] > 0.8


def test_a_wavelength_range_equals_a_file_of_those_bands(run, tmp_path):
    cube, codes = make_fields(12, 12, seed=1)
    whole, cut = (
        write_scene(tmp_path / "a", cube, codes),
        write_scene(tmp_path / "b", cube[:4], codes, WAVELENGTHS[:4]),
    )
    metrics = evaluated(run, tmp_path / "range", *whole, "wavelength_range_nm=[400,1000]")[1]
    assert metrics == evaluated(run, tmp_path / "cut", *cut)[1]
    assert "test/all/loss" in metrics and "test/id/loss" not in metrics


def test_a_sensor_mixes_raw_values_and_skips_no_data(tmp_path):
    cube = make_fields(4, 4)[0].astype("float32")
    cube[1, 0, 0] = cube[0, 1, 1] = np.nan
    source = scene_from_files(image=writers.write_geotiff(tmp_path / "a.tif", cube, WAVELENGTHS), window=4)
    shown = AdaptedDataset(source, "pretrain", TRANSFER, None, (np.zeros(12), np.ones(12)))
    shown.simulate(Sensor("mine", np.array([410.0, 3000.0]), np.array([200.0, 20.0])))
    assert shown.notices == ["Dropped the bands of mine that the data does not cover: 3000 nm."]
    (region,) = shown.regions("pretrain", "test")
    (band,) = shown.read(region, region.window, np.array([0]))
    weights = np.exp(-0.5 * ((WAVELENGTHS - 410) * 2.355 / 200) ** 2)
    assert band[2, 3] == pytest.approx(np.average(cube[:, 2, 3], weights=weights), rel=1e-5)
    assert band[0, 0] == pytest.approx(cube[0, 0, 0], rel=1e-3) and np.isnan(band[1, 1])


def test_sensors_are_built_in_or_listed_and_keep_their_own_folders(run, tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("center_nm,fwhm_nm\n600,300\n1200,300\n2000,300\n")
    for sensor in ("sentinel2", tmp_path / "mine.csv"):
        evaluate(f"run={run}", f"sensor={sensor}")
    said = printed(capsys)
    assert "Dropped the bands of sentinel2" in said and "sees 3 bands, from 600 to 2000 nm" in said
    scores = [json.loads(path.read_text())["metrics"] for path in run.glob("eval/as_*/scores.json")]
    assert len({metrics["test/all/loss"] for metrics in (*scores, result_of(run)["metrics"])}) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("wavelength_range_nm=[0.4,1.0]", "holds none of the bands, which lie from 400.02 to 2489.11 nm"),
        ("wavelength_range_nm=[900,400]", "must be [low,high]"),
        ("sensor=landsat", "There is no sensor or file landsat"),
        ("data.root=.", "Add the kind of data, such as data=chips"),
        ("normalise_by=data", "applies only to other data"),
    ],
)
def test_a_wrong_request_is_explained(run, override, message):
    assert message in refusal(evaluate, f"run={run}", override)


def test_changed_data_and_foreign_codes_are_refused(run, tmp_path):
    cube, codes = make_fields(seed=1)
    other = write_scene(tmp_path, cube, codes + 1)
    assert "The data has changed" in refusal(evaluate, f"run={run}", other[1])
    assert "but the run knows only 7, 40 and 3301090205" in refusal(evaluate, f"run={run}", *other)


def test_the_stored_encoder_loads_without_the_harness(run):
    encoder = models.load_encoder(run / "encoder")
    assert encoder(torch.zeros(1, 3, 4, 6), torch.tensor([450.0, 900, 2000])).shape == (1, 4, 7, 32)
    stored = load_file(run / WEIGHTS)
    assert all(torch.equal(value, stored[f"encoder.{name}"]) for name, value in encoder.state_dict().items())


def same_weights(run, folder):
    ours, theirs = (models.load_encoder(path).state_dict() for path in (run / "encoder", folder))
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("frozen", [True, False])
def test_init_from_a_run_fine_tunes_or_probes(run, scene, tmp_path, frozen):
    settings = (f"init_from={run}", "attn=less", f"finetune.freeze_encoder={frozen}", "finetune.warmup=0")
    again = trained(tmp_path, *scene, *settings)
    assert len(result_of(again)["stages"]) == 1
    assert same_weights(again, run / "encoder") == frozen


def test_a_mismatch_lists_the_settings_that_repair_it(scene, tmp_path):
    checkpoint = shutil.copytree(LESSVIT, tmp_path / "checkpoint")
    settings = (*scene, f"init_from={checkpoint}", "finetune.freeze_encoder=true", "model.depth=2")
    said = refusal(train, tmp_path / "out", *SMALL, *settings, "attn=additive")
    assert "attn is less (here additive), model.num_heads is 1 (here 2)" in said and "attn.rank is 2" in said
    run = trained(tmp_path / "out", *settings, *said.partition("To match it, set: ")[2].split())
    assert same_weights(run, LESSVIT)
    model = result_of(run)["config"]["model"]
    assert (model["input_scaling"], model["positions"], model["attention_radius_m"]) == (
        "clipped",
        "absolute",
        90,
    )
    shutil.rmtree(checkpoint)
    assert evaluated(run, tmp_path / "eval")[1] == result_of(run)["metrics"]


def test_init_from_under_another_split_fails_the_checks(run, scene, tmp_path):
    study = ("-m", "attn=less", *BRIEF, f"init_from={run},null", "data.split_seed=1")
    assert "would not be fair" in refusal(train, tmp_path, *SMALL, *scene, *study)
