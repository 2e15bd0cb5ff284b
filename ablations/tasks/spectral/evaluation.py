"""A finished spectral run, set up to be scored on the data and bands that `eval.py` was asked for."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from ablations.config.keys import Values, with_values
from ablations.console import listing
from ablations.data.dataset import TRANSFER, Classes, ImageDataset, Region, TileIndex, occupied
from ablations.data.files import write_class_map
from ablations.data.fixed_masks import MaskedScene
from ablations.data.raster import NO_CODE, Image, Window
from ablations.data.scene import Scene
from ablations.data.sensors import load_sensor
from ablations.identity.hashing import fingerprint
from ablations.store.result import Result
from ablations.task import Evaluation, Evaluator, Hardware, InputError, StageModule
from ablations.tasks.spectral.adapted import AdaptedDataset
from ablations.tasks.spectral.modules import Segmentation
from ablations.tasks.spectral.stored_encoder import Inputs, read_inputs

SUSPICIOUS_STDS = 3  # between the means of the run's data and of other data
SUSPICIOUS_RATIO = 10  # between their standard deviations
BLOCK_SIDE = 128


class SpectralEvaluation(Evaluation):
    def __init__(
        self, kind: Any, config: DictConfig, hardware: Hardware, result: Result, options: Values
    ) -> None:
        config = with_values(config, {"init_from": None})  # the run's folder holds all its weights
        inputs = read_inputs(result.folder / "encoder")
        if inputs is None:
            raise InputError(f"{result.folder}/encoder/config.json records no inputs. Restore the run's own.")
        stage = "finetune" if inputs.classes else "pretrain"
        source = kind.build_dataset(config)
        self.changes = {}
        self.data_fingerprint = fingerprint(source.identity(stage if source.classes else "pretrain"))
        self.has_truth = not inputs.classes or source.classes is not None
        if self.data_fingerprint == result.fingerprints.data and self.has_truth:
            if options["normalise_by"] == "data":
                raise InputError("normalise_by=data applies only to other data, and this is the run's own.")
            adapted = AdaptedDataset(source, stage, "test", inputs.classes, inputs.statistics)
        else:
            if config.data.get("gap"):  # nothing is split, so no pixel need be left out
                config = with_values(config, {"data.gap": 0})
                source = kind.build_dataset(config)
            config = with_values(config, {"evaluation.test_samples": None})
            adapted = other_data(source, inputs, options["normalise_by"])
            name = Path(config.data.get("image") or config.data.get("root") or "other").stem
            self.changes[name] = [self.data_fingerprint, options["normalise_by"]]
        if options["sensor"] is not None:
            sensor = load_sensor(options["sensor"])
            adapted.simulate(sensor)
            bands = [sensor.centres_nm.tolist(), sensor.fwhm_nm.tolist()]
            self.changes[f"as_{Path(sensor.name).stem}"] = bands
        if limits := options["wavelength_range_nm"]:
            adapted.keep_range(*limits)
            self.changes[f"{limits[0]:g}_to_{limits[1]:g}nm"] = list(limits)
        if inputs.statistics_for(adapted) is None or options["sensor"] is not None:
            # The other sets are defined on the run's bands.
            nm = adapted.wavelengths_nm
            adapted.band_sets = {"all": np.arange(len(nm))}
            adapted.notices.append(f"The model sees {len(nm)} bands, from {nm[0]:g} to {nm[-1]:g} nm.")
        self.scene = source.image if isinstance(source, Scene | MaskedScene) else None
        if not (self.has_truth or self.scene):
            raise InputError("The data has no labels to score. Add them, or map one image with data=scene.")
        self.task, self.classes = kind(config, hardware, adapted), inputs.classes

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        """For a scene, also a class map."""
        super().draw(module, evaluator, folder)
        if self.scene and self.classes:
            assert isinstance(module, Segmentation)
            map_scene(module, self.scene, self.classes, evaluator, folder / "class_map.tif")


def other_data(source: ImageDataset, inputs: Inputs, normalise_by: str) -> AdaptedDataset:
    stage = "finetune" if inputs.classes and source.classes else "pretrain"
    if not (regions := source.regions(stage, TRANSFER)):
        raise InputError("test.txt of data.splits holds nothing to score. List some labelled chips in it.")
    notices = list(source.notices)
    classes = inputs.classes and shared_classes(inputs.classes, source.classes, notices)
    measured = source.measure(TileIndex(regions, 64))
    mean, std = measured if normalise_by == "data" else inputs.statistics
    # The run's statistics are exact on its bands, even where two share a wavelength.
    if normalise_by == "run" and inputs.statistics_for(source) is None:
        ours, theirs = inputs.wavelengths_nm, source.wavelengths_nm
        mean, std = (np.interp(theirs, ours, values).astype(np.float32) for values in (mean, std))
    distance, ratio = np.median(np.abs(measured[0] - mean) / std), np.median(measured[1] / std)
    if distance > SUSPICIOUS_STDS or not 1 / SUSPICIOUS_RATIO < ratio < SUSPICIOUS_RATIO:
        notices.append(
            f"The values lie far from those that the run trained on ({measured[0].mean():.4g} against "
            f"{mean.mean():.4g} on average). If their units differ, set normalise_by=data."
        )
    if inputs.same_pixels(source) and (source.classes or not inputs.classes):
        notices.append("The run trained on these images, so the scores include its training pixels.")
    adapted = AdaptedDataset(source, stage, TRANSFER, classes, (mean, std))
    adapted.notices += notices
    return adapted


def shared_classes(trained: Classes, given: Classes | None, notices: list[str]) -> Classes:
    """A code means in other data what it meant in training."""
    if trained.multi_label != bool(given and given.multi_label):
        raise InputError("Only one of the run and the data is multi-label. Use data of the run's kind.")
    if given is None:
        return trained
    ours, theirs = trained.index_of_code, given.index_of_code
    if not ours.keys() & theirs.keys():
        raise InputError(
            f"The labels have the codes {listing(sorted(theirs), 20)}, but the run knows only "
            f"{listing(sorted(ours), 20)}. Recode them, or leave them out to get only a class map."
        )
    if unknown := theirs.keys() - ours.keys():
        notices.append(
            f"The run does not know the codes {listing(sorted(unknown), 20)}, so their pixels are not scored."
        )
    return replace(trained, index_of_code={code: index for code, index in ours.items() if code in theirs})


def map_scene(module: Segmentation, image: Image, classes: Classes, evaluator: Evaluator, path: Path) -> None:
    """All ranks call it; rank 0 writes."""
    batches, size = module.batches, module.batches.size
    unlimited = replace(evaluator, settings=with_values(evaluator.settings, {"test_samples": None}))
    # Where several codes share a class, the first stands for it.
    code_of = {index: code for code, index in reversed(classes.index_of_code.items())}
    codes = np.array([code_of[index] for index in range(len(code_of))])

    def blocks(side: int) -> Iterator[tuple[Window, np.ndarray]]:
        for block in image.extent.tiles(side, side):
            region = Region(image, None, block)
            valid = np.isfinite(batches.dataset.read(region, block, batches.trained_bands)).any(0)
            tiles = TileIndex([region], size, occupied(valid, size).ravel())
            yield block, np.where(valid, codes[module.class_map(tiles, unlimited)], NO_CODE)

    predicted = blocks(size * max(4, BLOCK_SIDE // size))
    if evaluator.ranks.leads:
        write_class_map(path, image, predicted)
    else:
        deque(predicted, maxlen=0)
