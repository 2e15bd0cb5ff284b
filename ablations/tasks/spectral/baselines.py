"""Two simple methods that a model should be read against, on the same split."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch.optim import LBFGS

from ablations.data.dataset import UNLABELLED, ImageDataset, Region, evenly
from ablations.data.raster import Window
from ablations.tasks.spectral.scores import confusion_matrix, map_scores

SPECTRA = 20_000  # the most that the regression is fitted to
POSITIONS = 500_000  # the most that the nearest label is looked up among
TRAINING_TILES = 10_000

Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]  # spectra [n,C], positions [n,2] -> classes [n]


def baselines(dataset: ImageDataset, split: str, samples: list[int]) -> dict[str, dict[str, float]]:
    """Scores on those tiles of the split. The regression is fitted to the band set that it is scored on."""
    assert dataset.classes is not None
    training = dataset.tiles("finetune", "train")
    tiles = training.sample(min(TRAINING_TILES, 20 * POSITIONS // dataset.window**2))
    kept_spectra, kept_positions = [], []
    for index, tile in enumerate(tiles):
        spectra, positions, labels = labelled_pixels(dataset, *tile)
        order = np.random.default_rng(index).permutation(len(labels))
        few, many = order[: 5 * SPECTRA // len(tiles) + 1], order[: POSITIONS // len(tiles) + 1]
        kept_spectra.append((spectra[few], labels[few]))
        kept_positions.append((positions[many], labels[many]))
    spectra, labels = (np.concatenate(part) for part in zip(*kept_spectra, strict=True))
    fitted, sets, count = evenly(len(labels), SPECTRA), dataset.band_sets, len(dataset.classes.names)
    rules = {
        ("logistic regression", name): logistic_regression(spectra[fitted], labels[fitted], sets[name], count)
        for name in ("id", "all")
    }
    tested = dataset.tiles("finetune", split)
    if tested.regions[0].image is training.regions[0].image:  # positions mean something only within one image
        rules["nearest label", "id"] = nearest_label(*map(np.concatenate, zip(*kept_positions, strict=True)))

    confusions = {key: np.zeros((count, count), dtype=np.int64) for key in rules}
    for index in samples:
        spectra, positions, labels = labelled_pixels(dataset, *tested[index])
        for key, rule in rules.items():
            confusions[key] += confusion_matrix(labels, rule(spectra, positions), count)
    scores: dict[str, dict[str, float]] = {}
    for (name, band_set), confusion in confusions.items():
        found = {f"{split}/{band_set}/{metric}": value for metric, value in map_scores(confusion).items()}
        scores.setdefault(name, {}).update(found)
    return scores


def labelled_pixels(dataset: ImageDataset, region: Region, window: Window) -> tuple[np.ndarray, ...]:
    """Their spectra [n,C], positions [n,2] and classes [n]."""
    assert dataset.classes is not None and region.labels is not None
    pixels = dataset.read_stored(region, window, dataset.bands)
    labels = dataset.classes.indices(region.labels.read(window))
    usable = (labels != UNLABELLED) & np.isfinite(pixels).any(0)
    mean, std = dataset.normalisation(["finetune"])
    spectra = np.nan_to_num((pixels[:, usable].T - mean) / std)
    return spectra, np.argwhere(usable) + window[:2], labels[usable]


def logistic_regression(spectra: np.ndarray, labels: np.ndarray, bands: np.ndarray, classes: int) -> Rule:
    """Multinomial, on single pixels, with the usual L2 penalty of half the squared weights."""
    inputs, targets = torch.from_numpy(spectra[:, bands]), torch.from_numpy(labels)
    weight = torch.zeros(classes, len(bands), requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimizer = LBFGS([weight, bias], max_iter=300, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(inputs, weight, bias), targets)
        loss = loss + weight.square().sum() / (2 * len(targets))
        loss.backward()
        return loss

    optimizer.step(objective)
    matrix, offsets = weight.detach().numpy().T, bias.detach().numpy()
    return lambda spectra, positions: (spectra[:, bands] @ matrix + offsets).argmax(1)


def nearest_label(known_positions: np.ndarray, labels: np.ndarray) -> Rule:
    """Copies the nearest training pixel's label: what position alone gives away."""
    tree = KDTree(known_positions)
    return lambda spectra, positions: labels[tree.query(positions)[1]]
