from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ablations.data.dataset import SPLITS, band_sets
from ablations.data.raster import MemoryImage, MemoryLabels
from ablations.data.scene import Scene
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.tasks.spectral.scores import confusion_matrix, map_scores
from ablations.training.randomness import seeded
from tests.spectral.building import initialised, task_of


def test_enmap_gives_the_published_band_sets():
    table = np.loadtxt(
        Path(__file__).parents[2] / "ablations/data/bands/enmap.csv", delimiter=",", skiprows=1
    )
    sets = band_sets(np.sort(table[:, 0]))
    assert {name: len(set(bands)) for name, bands in sets.items()} == {
        "id": 120,
        "shift": 120,
        "unseen": 82,
        "all": 202,
    }
    assert not set(sets["id"]) & set(sets["unseen"])


def test_indian_pines_is_split_by_class_and_has_its_true_wavelengths():
    scene = task_of().dataset
    assert (np.diff(scene.wavelengths_nm) >= 0).all() and scene.wavelengths_nm[-1] == 2489.11
    counts = np.array(
        [
            sum(
                np.bincount(r.labels.read(r.window).ravel(), minlength=17)
                for r in scene.regions("finetune", split)
            )
            for split in SPLITS
        ]
    )[:, 1:]
    assert counts.sum() == 10249
    large = counts.sum(0) > 700
    assert np.abs(counts[:, large] / counts[:, large].sum(0) - [[0.6], [0.15], [0.25]]).max() < 0.04
    assert any("test split lacks" in notice for notice in scene.notices)


def numbered_scene(**options):
    """Every pixel holds its own number, in all bands; its class follows from that number."""
    numbers = np.arange(45 * 53).reshape(45, 53)
    size = {"name": "numbers", "rows": 45, "columns": 53}
    cube = np.tile(numbers.astype(np.float32), (12, 1, 1))
    image = MemoryImage(**size, bands=12, dtype="", wavelengths_nm=np.linspace(400, 2400, 12), cube=cube)
    return Scene(image, MemoryLabels(**size, codes=numbers % 3 + 1), window=4, **options), numbers


@pytest.mark.parametrize("mosaic", ["null", "2"])
@pytest.mark.parametrize("layout", [{"block": 4}, {"block": 7, "gap": 2}])
def test_samples_stay_in_training_blocks_and_keep_their_labels(mosaic, layout):
    scene, numbers = numbered_scene(**layout)
    config = task_of(f"finetune.mosaic={mosaic}").config
    allowed = {
        n for region in scene.regions("finetune", "train") for n in numbers[region.window.slices].ravel()
    }
    batches = SpectralBatches(scene, "finetune", config, scene.statistics)
    (mean, *_), (std, *_) = scene.statistics
    assert mean == pytest.approx(np.mean(list(allowed)))
    for step in range(20):
        batch = batches.training(step, range(8))
        real = batch["labels"] >= 0
        found = (batch["image"][:, 0] * std + mean).round().long()[real]
        assert set(found.tolist()) <= allowed
        assert torch.equal(found % 3, batch["labels"][real])
    assert scene.leaks(["pretrain", "finetune"]) == []


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_a_batch_depends_on_seed_and_step_alone(stage):
    batches = task_of().batches(stage)
    whole, part = (
        batches.training(7, range(8)),
        task_of("attn=full").batches(stage).training(7, range(2, 5)),
    )
    assert_close(
        part, {name: v if name == "wavelengths_nm" else v[2:5] for name, v in whole.items()}, atol=0, rtol=0
    )
    for other in (batches.training(8, range(8)), task_of("seed=1").batches(stage).training(7, range(8))):
        assert not torch.equal(other["image"], whole["image"])


def test_each_epoch_visits_every_sample_in_a_new_order():
    batches = task_of().batches("finetune")
    size = batches.epoch_size
    order = [batches.sample_index(*divmod(index, batches.batch_size)) for index in range(2 * size)]
    assert sorted(order[:size]) == sorted(order[size:]) == list(range(size)) and order[:size] != order[size:]


def test_pretraining_draws_and_masks_bands_as_published():
    batches = task_of("data.window=8").batches("pretrain")
    trained = batches.dataset.wavelengths_nm[batches.dataset.band_sets["id"]].astype(np.float32)
    counts = set()
    for step in range(100):
        batch = batches.training(step, range(2))
        drawn = batch["wavelengths_nm"].numpy()
        assert set(drawn) <= set(trained) and (np.diff(drawn) > 0).all()
        assert batch["visible_bands"].shape == (2, len(drawn) // 4)
        assert batch["visible_patches"].shape == (2, 4)
        assert (batch["visible_bands"].diff() > 0).all() and (batch["visible_patches"].diff() > 0).all()
        counts.add(len(drawn))
    assert (min(counts), max(counts)) == (int(0.2 * len(trained)), int(0.3 * len(trained)))


def test_all_arms_drop_the_same_paths():
    dropped = []
    for arm in ("less", "full"):
        module = initialised(
            f"attn={arm}", "model.drop_path=0.5", "attn.attn_drop=0.5", "model.depth=3", "decoder.depth=2"
        )
        draws = []
        for drop_path in (*module.network.encoder.drop_paths, *module.network.decoder.drop_paths):
            drop_path.register_forward_hook(lambda _, __, keep, draws=draws: draws.append(keep.flatten()))
        for seed in (0, 1):
            with seeded(seed):
                module.loss(module.batches.first())
        dropped.append(torch.stack(draws))
    assert torch.equal(*dropped)
    assert all(not torch.equal(dropped[0][last], dropped[0][last + 5]) for last in (1, 4))


def test_mean_iou_leaves_out_a_class_that_was_only_predicted():
    confusion = confusion_matrix(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 2, 1, 1]), classes=3)
    assert map_scores(confusion, "abc") == pytest.approx(
        {"miou": 5 / 6, "oa": 3 / 4, "aa": 5 / 6, "kappa": 5 / 9, "iou/a": 2 / 3, "iou/b": 1}
    )
