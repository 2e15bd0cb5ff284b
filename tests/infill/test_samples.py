from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ablations.data.raster import MemoryImage
from ablations.task import forget_files
from ablations.tasks.infill import samples
from ablations.tasks.infill.references import RIDGE, covariances, reference_scores
from tests.data.fields import make_fields, write_chips, write_scene
from tests.spectral import building
from tests.spectral.building import run_of

NO_DATA = -9999
task_of = partial(building.task_of, "task=infill")


@pytest.fixture(scope="module")
def holed(tmp_path_factory):
    """A scene without its upper left corner, and with scattered holes in single bands."""
    cube, _ = make_fields(38, 50)
    cube[:, np.add.outer(range(38), range(50)) < 20] = NO_DATA
    cube[np.random.default_rng(0).random(cube.shape) < 0.05] = NO_DATA
    return write_scene(tmp_path_factory.mktemp("holed"), cube, nodata=NO_DATA)


def test_a_batch_follows_the_seed_and_step_alone_and_held_out_samples_neither():
    batches, other = (task_of(f"seed={seed}").batches("finetune") for seed in (0, 1))
    whole = batches.training(3, range(16))
    assert whole["cells"].shape == (16, 16, 9, 5) and len(whole["wavelengths_nm"].unique(dim=0)) == 16
    for name, values in batches.training(3, range(4, 8)).items():
        assert torch.equal(values, whole[name][4:8])
    for unequal in (batches.training(4, range(16)), other.training(3, range(16))):
        assert not torch.equal(unequal["cells"], whole["cells"])
    torch.testing.assert_close(batches.evaluation("test", [0, 700]), other.evaluation("test", [0, 700]))


@pytest.mark.parametrize(("hide", "along", "count"), [("cells", 3, 72), ("bands", 2, 72), ("patches", 1, 64)])
def test_whole_things_are_masked_and_show_only_zeros_and_a_flag(hide, along, count):
    batch = task_of(f"infill.hide={hide}").batches("finetune").first()
    scored, cells = batch["scored"], batch["cells"]
    masked = scored.all(3)
    assert torch.equal(scored.all(along), scored.any(along)) and (masked.sum((1, 2)) == count).all()
    assert not cells[masked][:, :4].any() and torch.equal(cells[..., 4], masked.float())
    assert len(masked.unique(dim=0)) > 8


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_something_is_always_masked_and_something_shown(share):
    scored = task_of("infill.hide=patches", f"infill.share={share}").batches("finetune").first()["scored"]
    assert scored.flatten(1).any(1).all() and not scored.flatten(1).all(1).any()


def test_pixels_are_the_cubes_own_standardised_by_training_and_no_data_is_never_scored(holed):
    batches = task_of(*holed).batches("finetune")
    dataset, every = batches.dataset, np.arange(12)
    regions = dataset.regions("pretrain", "train")
    trained = np.hstack([dataset.read(region, region.window, every).reshape(12, -1) for region in regions])
    drawn = batches.held_out("test", range(0, 1024, 16))
    raw = np.stack([dataset.read(place, place.window, every) for place in drawn.crops])
    expected = (raw - np.nanmean(trained, 1)[:, None, None]) / np.nanstd(trained, 1)[:, None, None]
    np.testing.assert_allclose(drawn.pixels, expected, atol=1e-4)
    batch = batches.batch(drawn)
    assert all(values.isfinite().all() for values in batch.values()) and np.isfinite(raw).any((1, 2, 3)).all()
    assert batch["scored"].sum() == (drawn.masked & np.isfinite(raw)).sum() < drawn.masked.sum()


def test_the_splits_share_no_pixel_and_a_stray_window_is_found(holed, monkeypatch):
    task = task_of(*holed)
    owners = np.zeros((3, 38, 50), bool)
    drawn = [
        task.batches("finetune").held_out(split, range(count)) for split, count in samples.HELD_OUT.items()
    ]
    for one, found in zip(owners, [task.batches("finetune").trained(0, range(16)), *drawn], strict=True):
        for place in found.crops:
            one[place.window.slices] = True
    assert owners.sum(0).max() == 1 and task.leaks() == []

    inside = samples.inside
    whole = samples.Region(task.dataset.image, None, task.dataset.image.extent)
    monkeypatch.setattr(samples, "inside", lambda region, *place: inside(whole, *place))
    assert "window at row" in task.leaks()[0]


def test_labels_change_nothing_and_are_said_to_be_left_out(tmp_path):
    labelled = run_of("task=infill", *write_chips(tmp_path / "chips"))
    bare = run_of("task=infill", *write_chips(tmp_path / "elsewhere", labelled=False))
    assert labelled.folder == bare.folder and not bare.task.notices
    assert "labels is not read" in labelled.task.notices[0]
    assert task_of().dataset.classes is None


def test_each_setting_and_pixel_has_a_folder_of_its_own(tmp_path):
    cube, _ = make_fields(36, 36)
    scene = ("task=infill", *write_scene(tmp_path / "a", cube))
    cube[0, 0, 0] += 1
    changes = [
        "infill.hide=bands",
        "infill.share=0.3",
        "infill.bands=4",
        "data.split_seed=1",
        "data.window=4",
    ]
    changes += ["data.block=6", "data.gap=1", write_scene(tmp_path / "b", cube)[1]]
    folders = {run_of(*scene).folder, *(run_of(*scene, change).folder for change in changes)}
    assert len(folders) == len(changes) + 1


def test_the_references_are_their_definitions(holed):
    batches = task_of(*holed, "infill.bands=3", "data.window=4").batches("finetune")
    dataset = batches.dataset
    regions = dataset.regions("pretrain", "train")
    cubes = [dataset.read(region, region.window, np.arange(12)) for region in regions]
    cubes = [samples.standardise(dataset, cube, np.arange(12)) for cube in cubes]
    counts = sum(np.isfinite(cube).sum((1, 2)) for cube in cubes)
    padded = [np.pad(np.nan_to_num(cube).astype(float), [(0, 0), (3, 3), (3, 3)]) for cube in cubes]
    views = (np.lib.stride_tricks.sliding_window_view(cube, (12, 4, 4)) for cube in padded)
    windows = np.vstack([view.reshape(-1, 12, 16) for view in views]) / np.sqrt(counts)[:, None]

    errors = {"pixel mean": [], "pixel linear": [], "window linear": []}
    indices, place = list(range(0, 512, 64)), np.tile(np.arange(16), 3)
    for bands, pixels, masked in zip(*batches.held_out("val", indices)[1:], strict=True):
        one, truth, masked = windows[:, bands].reshape(-1, 48), pixels.ravel(), masked.ravel()
        covariance, shown = one.T @ one, np.isfinite(truth) & ~masked
        for value in np.flatnonzero(np.isfinite(truth) & masked):
            beside = shown & (place == place[value])
            errors["pixel mean"].append(truth[value] - (truth[beside].mean() if beside.any() else 0))
            for name, given in (("pixel linear", beside), ("window linear", shown)):
                equations = covariance[given][:, given] + RIDGE * np.eye(given.sum())
                predicted = covariance[value, given] @ np.linalg.solve(equations, truth[given])
                errors[name].append(truth[value] - predicted)
    found = {name: scores["val/mse"] for name, scores in reference_scores(batches, "val", indices).items()}
    assert found == pytest.approx({name: np.mean(np.square(one)) for name, one in errors.items()}, rel=1e-3)


def test_validation_references_read_no_test_pixel(holed, monkeypatch):
    forget_files()
    batches, touched, read = task_of(*holed).batches("finetune"), np.zeros((38, 50), bool), MemoryImage.read

    def watched(image, window, bands):
        touched[window.slices] = True
        return read(image, window, bands)

    monkeypatch.setattr(MemoryImage, "read", watched)
    covariances((batches.dataset, 1))
    held_out = {split: batches.dataset.regions("pretrain", split) for split in ("val", "test")}
    assert not any(touched[region.window.slices].any() for region in held_out["val"])
    reference_scores(batches, "val", list(range(0, 512, 16)))
    assert not any(touched[region.window.slices].any() for region in held_out["test"])


def test_a_large_window_does_without_the_window_linear_reference():
    task = task_of("data.window=16")
    assert "window linear reference is left out" in task.notices[0]
    assert list(reference_scores(task.batches("finetune"), "val", [0])) == ["pixel mean", "pixel linear"]


def test_a_band_without_a_scale_in_training_is_dropped(tmp_path):
    cube, _ = make_fields(36, 36)
    for region in task_of(*write_scene(tmp_path / "a", cube)).dataset.regions("pretrain", "train"):
        cube[3, *region.window.slices], cube[7, *region.window.slices] = 5, NO_DATA
    task = task_of(*write_scene(tmp_path / "b", cube, nodata=NO_DATA))
    assert task.bands == 10 and "[3, 7]" in task.notices[-1]
    assert np.abs(task.batches("finetune").held_out("test", range(0, 1024, 64)).pixels).max() < 5


def test_references_are_kept_apart_by_split_and_mask(holed):
    few = SimpleNamespace(samples=lambda split, count: [0, 300])
    cells, bands = (task_of(*holed, f"infill.hide={hide}") for hide in ("cells", "bands"))
    for task in (cells, bands):
        assert task.references("val", few) == reference_scores(task.batches("finetune"), "val", [0, 300])
        assert task.baselines(few) == reference_scores(task.batches("finetune"), "test", [0, 300])
    assert cells.baselines(few) is task_of(*holed, "seed=1", "attn=full").baselines(few)
