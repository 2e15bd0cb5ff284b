"""Small labelled data sets, written as users keep them, and runs on them."""

import json

import numpy as np
import rasterio
import torch

from ablations.data.files.gdal import open_dataset
from ablations.data.spectral_earth import ENMAP_NM, TASKS
from tests.commands import evaluate, only_run, train
from tests.files import writers

CODES = np.array([7, 40, 3_301_090_205])
WAVELENGTHS = writers.make_wavelengths(12)
# Fixed here, so that tuning the default recipe changes no test.
SMALL = (
    *("model.dim=32", "model.depth=2", "model.num_heads=2", "model.mlp_ratio=2.0", "model.patch_size=2"),
    *("model.layer_scale=1.0", "data.window=4"),
)
BRIEF = ("model.depth=1", "trainer.validations=1", "trainer.checkpoint_every=100", "evaluation.batch_size=64")


def make_fields(rows=26, columns=35, wavelengths=WAVELENGTHS, seed=0):
    """An int16 cube and its codes. Each square field has its class's spectrum, plus noise."""
    random = np.random.default_rng(seed)
    classes = random.integers(3, size=(rows // 4 + 1, columns // 4 + 1)).repeat(4, 0).repeat(4, 1)
    classes = classes[:rows, :columns]
    spectra = 2000 + 800 * classes + 200 * np.sin(wavelengths[:, None, None] / 300 + classes)
    return (spectra + random.normal(0, 30, spectra.shape)).astype("int16"), CODES[classes]


def write_scene(folder, cube, codes=None, wavelengths=WAVELENGTHS, **profile):
    """Return the overrides that name it."""
    folder.mkdir(exist_ok=True)
    image = writers.write_geotiff(folder / "scène 1.TIF", cube, wavelengths, **writers.UTM, **profile)
    overrides = ["data=scene", f"data.image={image}"]
    if codes is not None:
        overrides.append(f"data.labels='{writers.write_geotiff(folder / 'labels.tif', codes)}'")
    return overrides


def write_chips(root, count=10, side=8, labelled=True):
    for folder in ("images", "labels")[: 1 + labelled]:
        (root / folder).mkdir(parents=True)
    for index in range(count):
        cube, codes = make_fields(side, side, seed=index)
        east = 500_000 + 20 * side * index
        place = writers.UTM | {"transform": rasterio.Affine(20, 0, east, 0, -20, 4_480_000)}
        writers.write_geotiff(root / f"images/é {index}.TIF", cube, WAVELENGTHS, **place)
        if labelled:
            writers.write_npy(root / f"labels/é {index}.npy", codes)
    return ["data=chips", f"data.root='{root}'"]


def write_spectral_earth(root, tasks=("enmap_cdl", "enmap_corine"), side=32):
    """Locations 0 to 4 are for pretraining, in two dates. The tasks use 4 to 8, and test on 4."""
    random = np.random.default_rng(0)

    def write(path, values):
        path.parent.mkdir(parents=True, exist_ok=True)
        writers.write_geotiff(path, values, **writers.UTM)

    def tile():
        return random.integers(1, 5000, (len(ENMAP_NM), side, side), dtype="int16")

    for location in range(5):
        for date in range(2):
            write(root / f"enmap/{location:07}/{date:05}.tif", tile())
    for task in tasks:
        codes = [0, *map(int, TASKS[task].replace("+", " ").split())]
        (root / "splits" / task).mkdir(parents=True)
        for split, locations in {"train": (5, 6), "val": (7,), "test": (4, 8)}.items():
            names = [f"{location:07}/04138.tif" for location in locations]
            (root / "splits" / task / f"{split}.txt").write_text("\n".join(names))
            for name in names:
                write(root / task / "enmap" / name, tile())
                mask = random.choice(codes, (2, 2)).repeat(side // 2, 0).repeat(side // 2, 1)
                write(root / task / task.removeprefix("enmap_") / name, mask)
    return root


def trained(out, *overrides):
    train(out, *SMALL, *BRIEF, *overrides)
    return only_run(out)


def evaluated(run, out, *overrides):
    """The folder that it wrote, and its metrics."""
    evaluate(f"run={run}", f"out={out}", *overrides)
    (scores,) = out.rglob("scores.json")
    return scores.parent, json.loads(scores.read_text())["metrics"]


def read_map(folder):
    with open_dataset(folder / "class_map.tif", driver="GTiff") as file:
        return file.read(1, masked=True), file.profile


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def assert_same_batches(task, other):
    for stage in other.stages:
        assert task.data_identity(stage) == other.data_identity(stage)
        torch.testing.assert_close(
            task.batches(stage).first(1), other.batches(stage).first(1), rtol=0, atol=0
        )
