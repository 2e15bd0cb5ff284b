"""`data=chips`: a folder of images and masks."""

import shutil

import pytest
import rasterio

from ablations.data import caching
from ablations.data.chips import Chips
from ablations.data.dataset import SPLITS
from ablations.errors import InputError
from ablations.tasks.spectral.task import SpectralTask
from tests.commands import result_of
from tests.data.fields import (
    SMALL,
    WAVELENGTHS,
    assert_same_batches,
    evaluated,
    make_fields,
    trained,
    write_chips,
)
from tests.files import writers
from tests.spectral.building import run_of

LISTS = {"train": [0, 1, 2, 3, 4, 5], "val": [6], "test": [7, 8]}
CUBE, CODES = make_fields(8, 8, seed=99)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_chips(folder := tmp_path_factory.mktemp("chips"))
    return folder


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my chips")


def write_lists(folder, lists=LISTS):
    folder.mkdir(exist_ok=True)
    for split, numbers in lists.items():
        (folder / f"{split}.txt").write_text("".join(f"é {number}\n" for number in numbers), encoding="utf-8")


def opened(root, **options):
    chips = Chips(root=root, window=4, **options)
    chips.check_trainable()
    return chips


def numbers(chips):
    return {split: [int(r.image.name[-5]) for r in chips.regions("finetune", split)] for split in SPLITS}


def test_a_seeded_split_uses_each_chip_once(root):
    splits = numbers(opened(root))
    assert sorted(number for listed in splits.values() for number in listed) == list(range(10))
    assert len(splits["train"]) > len(splits["test"]) >= len(splits["val"]) > 0
    assert numbers(opened(root)) == splits != numbers(opened(root, split_seed=1))


def test_lists_as_people_save_them_give_the_same_batches(root, tmp_path, monkeypatch):
    write_lists(root / "splits")
    task = run_of(*SMALL, "data=chips", f"data.root='{root}'").task
    assert numbers(task.dataset) == LISTS
    assert "Chips in no list are not used: é 9." in task.notices
    for name, listed in zip(("Train.TXT", "validation.csv", "test.txt"), LISTS.values(), strict=True):
        lines = ["\ufefffilename", *(f"images\\e\u0301 {number}.TIF" for number in reversed(listed)), ""]
        (tmp_path / name).write_bytes("\r\n\r\n".join(lines).encode())
    monkeypatch.setattr(caching, "MEMORY_BYTES", 0)
    assert_same_batches(SpectralTask(task.config, task.hardware, opened(root, splits=tmp_path)), task)


def test_without_a_val_list_training_chips_validate(root):
    write_lists(root, {"train": range(7), "test": [7, 8, 9]})
    splits = numbers(opened(root))
    assert splits["test"] == [7, 8, 9] and sorted(splits["train"] + splits["val"]) == list(range(7))


def test_listed_chips_on_the_same_ground_are_refused_unless_allowed(root):
    write_lists(root)
    assert not any("overlap" in notice for notice in opened(root).notices)
    writers.write_geotiff(root / "images/é 7.TIF", CUBE, WAVELENGTHS, **writers.UTM)
    with pytest.raises(InputError, match=r"Leakage: .* overlap .*é 7.TIF"):
        opened(root)
    assert any("é 7.TIF" in notice for notice in opened(root, allow_leaks=True).notices)


def test_our_split_keeps_overlapping_chips_together_or_refuses(tmp_path):
    def cut(folder, lefts):
        (folder / "images").mkdir(parents=True)
        for index, left in enumerate(lefts):
            place = writers.UTM | {
                "transform": writers.UTM["transform"] * rasterio.Affine.translation(left, 0)
            }
            cube = make_fields(8, 16, seed=index)[0]
            writers.write_geotiff(folder / f"images/é {index}.tif", cube, WAVELENGTHS, **place)
        return folder

    pairs = cut(tmp_path / "pairs", [100 * (index // 2) + 12 * (index % 2) for index in range(12)])
    for seed in range(3):
        splits = [
            [int(r.image.name[-6:-4]) // 2 for r in opened(pairs, split_seed=seed).regions("pretrain", split)]
            for split in SPLITS
        ]
        assert all(splits) and sum(len(set(places)) for places in splits) == 6
    with pytest.raises(InputError, match="overlap so much"):
        opened(cut(tmp_path / "strip", range(0, 48, 4)))


def test_chips_train_and_are_scored_again(tmp_path):
    chips = write_chips(tmp_path / "chips")
    run = trained(tmp_path / "out", *chips)
    assert list(result_of(run)["baselines"]) == ["logistic regression"]
    moved = (tmp_path / "chips").rename(tmp_path / "moved")
    assert evaluated(run, tmp_path / "eval", f"data.root={moved}")[1] == result_of(run)["metrics"]


def test_chips_without_labels_only_pretrain(tmp_path):
    assert run_of(*SMALL, *write_chips(tmp_path, labelled=False)).task.stages == ["pretrain"]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-500])


FAULTS = {
    "has no mask of the same name as .*é 3.TIF": lambda root: (root / "labels/é 3.npy").unlink(),
    "has no image of the same name as .*é 3.npy": lambda root: (root / "images/é 3.TIF").unlink(),
    "é 3.TIF.*truncated": lambda root: truncate(root / "images/é 3.TIF"),
    "é 3.npy is 7 x 8 pixels": lambda root: writers.write_npy(root / "labels/é 3.npy", CODES[1:]),
    "é 3.TIF has 11 bands": lambda root: writers.write_geotiff(root / "images/é 3.TIF", CUBE[1:]),
    "é 3.TIF does not state the wavelengths": lambda root: writers.write_geotiff(
        root / "images/é 3.TIF", CUBE, WAVELENGTHS + 5
    ),
    "are both the chip é 3": lambda root: writers.write_npy(root / "images/é 3.npy", CUBE),
    "has no folder images/": lambda root: shutil.rmtree(root / "images"),
    "val.txt lists é 12, which is not in images/": lambda root: write_lists(root, {"val": [12]}),
    "é 0 is in both": lambda root: write_lists(root, {"val": [0]}),
    "leave test without a labelled chip": lambda root: (root / "test.txt").unlink(),
    r"é 7.TIF \(test\) has the same pixels as": lambda root: shutil.copy(
        root / "images/é 0.TIF", root / "images/é 7.TIF"
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_chip_or_list_is_named(root, message):
    write_lists(root)
    FAULTS[message](root)
    with pytest.raises(InputError, match=message):
        opened(root)


def test_two_chips_are_too_few(tmp_path):
    write_chips(tmp_path, count=2)
    with pytest.raises(InputError, match="too few labelled chips"):
        opened(tmp_path)


def test_chips_of_different_pixel_sizes_get_a_notice(root):
    assert not any("pixels of" in notice for notice in opened(root).notices)
    coarse = writers.UTM | {"transform": rasterio.Affine(60, 0, 0, 0, -60, 0)}
    writers.write_geotiff(root / "images/é 3.TIF", CUBE, WAVELENGTHS, **coarse)
    assert any(
        "pixels of 20 to 60 m, and all are taken for 20 m" in notice for notice in opened(root).notices
    )
