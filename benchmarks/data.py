"""Memory on a large GeoTIFF, and the speed of the loaders. Needs Linux."""

import math
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import numpy as np
import rasterio
import torch

from ablations.data.spectral_earth import ENMAP_NM, open_tile
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.training.loop import micro_batch
from benchmarks.timing import Row
from tests.files.writers import UTM, write_geotiff
from tests.spectral.building import run_of

# As the float32 that the model takes, the large one has 1.2 GB: holding it would miss the target.
SCENES = {"small": (384, 384), "large": (768, 1920)}
# Large patches, since the model's time is not what is measured.
TRAINING = ("data=scene", "data.window=32", "model.patch_size=16", "debug=smoke", "wandb.mode=disabled")
NO_MOSAICS = ("pretrain.mosaic=null", "finetune.mosaic=null")
INFILL = ("task=infill", "data=scene", "debug=smoke", "wandb.mode=disabled")
CHIPS, CHIP_SIDE, BATCH_SIZE, STEPS = 16, 128, 8, 8
LOCATIONS, WINDOW, BANDS, ROUNDS, NO_DATA = 66, 64, 30, 7, -32768  # two locations are held out
PRETRAINING = (
    *("data=spectral_earth", "data.task=null", "model.input_scaling=clipped"),
    *("pretrain.band_share=[0.25,0.25]", f"pretrain.batch_size={LOCATIONS - 2}"),
)
# An estimate: four GPUs of 989 TFLOP/s in bf16, a fifth of that reached, and 32 GFLOP to train on a sample.
FOUR_H100_SAMPLES_PER_SECOND = 4 * 989e12 * 0.2 / 32e9
# A process of its own for each command. Its `ru_maxrss` would not do: that starts at its parent's.
PEAK = """
import pathlib, re
from ablations.commands.{command} import main
main()
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def write_pair(image: Path, labels: Path, shape: tuple[int, int], **profile: object) -> None:
    random = np.random.default_rng(list(image.name.encode()))
    cube = random.integers(1000, 1256, (len(ENMAP_NM), *shape), dtype="int16")
    write_geotiff(image, cube, ENMAP_NM, **profile)
    write_geotiff(labels, random.integers(1, 5, shape, dtype="uint8"))


def peak_megabytes(command: str, *overrides: str) -> float:
    arguments = [sys.executable, "-c", PEAK.format(command=command), "trainer.accelerator=cpu", *overrides]
    output = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(output.split()[-1]) * 1024 / 1e6


def memory(folder: Path) -> list[Row]:
    peaks: dict[str, list[float]] = {"training": [], "a class map": [], "infill": []}
    for name, shape in SCENES.items():
        image, labels, out = folder / f"{name}.tif", folder / f"{name}_labels.tif", folder / name
        write_pair(image, labels, shape, tiled=True, **UTM)
        files = f"data.image={image}", f"data.labels={labels}"
        peaks["training"].append(peak_megabytes("train", *TRAINING, *NO_MOSAICS, *files, f"out={out}"))
        (result,) = out.glob("*/result.json")
        peaks["a class map"].append(peak_megabytes("evaluate", f"run={result.parent}"))
        peaks["infill"].append(peak_megabytes("train", *INFILL, files[0], f"out={out / 'infill'}"))
    sizes = " and ".join(f"{4 * math.prod(shape) * len(ENMAP_NM) / 1e6:,.0f}" for shape in SCENES.values())
    return [
        Row(
            f"Peak memory for {work}, on a GeoTIFF with 10 times the pixels",
            f"{' x '.join(map(str, SCENES['small']))} x {len(ENMAP_NM)}",
            large / small,
            1.5,
            unit="times the memory",
            at_most=True,
            detail=f"{small:,.0f} and {large:,.0f} MB, for cubes of {sizes} MB as float32",
        )
        for work, (small, large) in peaks.items()
    ]


def loading(root: Path, compress: str) -> Row:
    """Whole chips with their masks, normalised and flipped, as one loader worker makes them."""
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for index in range(CHIPS):
        files = root / f"images/{index}.tif", root / f"labels/{index}.tif"
        write_pair(*files, (CHIP_SIDE, CHIP_SIDE), compress=compress)
    settings = f"data.root={root}", f"data.window={CHIP_SIDE}", f"finetune.batch_size={BATCH_SIZE}"
    batches = run_of("data=chips", *settings, "finetune.band_share=[1,1]").task.batches("finetune")
    bands = batches.first()["image"].shape[1]
    start = perf_counter()
    for step in range(1, STEPS + 1):
        batches.training(step, range(BATCH_SIZE))
    return Row(
        f"Loading {CHIP_SIDE} x {CHIP_SIDE} x {len(ENMAP_NM)} chips, compression {compress}",
        "",
        STEPS * BATCH_SIZE / (perf_counter() - start),
        None,
        unit="samples/s",
        detail=f"one process; int16 GeoTIFFs in the page cache; the {bands} training bands",
    )


def write_tiles(root: Path, **profile: object) -> list[Path]:
    paths = [root / f"enmap/{location:07}/00000.tif" for location in range(LOCATIONS)]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        shape = len(ENMAP_NM), CHIP_SIDE, CHIP_SIDE
        cube = np.random.default_rng(seed).integers(1000, 1256, shape, dtype="int16")
        cube[:, :40, : 40 * (seed % 8 == 0)] = NO_DATA
        write_geotiff(path, cube, nodata=NO_DATA, **UTM, **profile)
    return paths


def plain_read(path: Path, bands: np.ndarray) -> np.ndarray:
    """The central window."""
    span = (CHIP_SIDE - WINDOW) // 2, (CHIP_SIDE + WINDOW) // 2
    with rasterio.open(path) as file:
        return file.read((bands + 1).tolist(), window=(span, span))


def check_values(batches: SpectralBatches, bands: np.ndarray) -> None:
    indices = list(range(8))
    paths = [Path(batches.tiles[index][0].image.name, "00000.tif") for index in indices]
    stored = np.stack([plain_read(path, batches.dataset.bands[bands]) for path in paths])
    mean, std = (values[bands, None, None] for values in batches.statistics)
    expected = (np.where(stored == NO_DATA, 0, (stored - mean) / std) / 4 + 0.5).clip(0, 1)
    if not np.array_equal(batches.evaluation(batches.tiles, bands, indices)["image"], expected):
        raise RuntimeError("The loader's values differ from rasterio's.")


def feeding(root: Path, compress: str, interleave: str) -> list[Row]:
    """Pretraining samples, cropped, flipped, normalised, masked and hashed, beside a bare read of as many."""
    paths, cache = write_tiles(root, compress=compress, interleave=interleave)[2:], root / "cache"
    direct, cached = (
        run_of(*PRETRAINING, f"data.root={root}", *more).task.batches("pretrain")
        for more in ([], [f"data.cache={cache}", "data.cache_gb=1"])
    )
    bands = direct.trained_bands[:: len(direct.trained_bands) // BANDS]
    for batches in (direct, cached, cached):
        check_values(batches, bands)
    works = {  # each is one epoch
        "rasterio": lambda step: [plain_read(path, bands) for path in paths],
        "no cache, any epoch": lambda step: micro_batch(direct, 1, 0, 1, step),
        "cache, first epoch": lambda step: micro_batch(cached, 1, 0, 1, step),
        "cache, later epochs": lambda step: micro_batch(cached, 1, 0, 1, step),
    }
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for step in range(ROUNDS):
        shutil.rmtree(cache)
        for name, work in works.items():
            open_tile.cache_clear()  # among real tiles, none is still open when it is drawn again
            start = process_time()
            work(step)
            seconds[name].append((process_time() - start) / len(paths))
    shutil.rmtree(root)
    medians = {name: median(times) for name, times in seconds.items()}
    plain, meant = medians.pop("rasterio"), "no cache" if compress == "none" else "cache, later"
    return [
        Row(
            f"{BANDS} bands at {WINDOW} x {WINDOW}, compression {compress}, by {interleave}: {name}",
            f"rasterio, {plain * 1e3:.1f} ms",
            plain / ours,
            3 if name.startswith((meant, "cache, later")) else None,
            detail=f"{ours * 1e3:.2f} ms of CPU; an estimated "
            f"{math.ceil(ours * FOUR_H100_SAMPLES_PER_SECOND)} cores for four H100s",
        )
        for name, ours in medians.items()
    ]


def measure(device: torch.device) -> list[Row]:
    """Reading files is the host's work, whatever the device."""
    with TemporaryDirectory() as folder:
        rows = memory(Path(folder))
        for compress in ("none", "deflate"):
            rows.append(loading(Path(folder, compress), compress))
            for interleave in ("pixel", "band"):
                rows += feeding(Path(folder, "earth"), compress, interleave)
        return rows
