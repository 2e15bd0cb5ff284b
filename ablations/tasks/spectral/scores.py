"""Scores of a class map, from its confusion matrix, and of sets of labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torchmetrics.functional.classification import binary_average_precision

from ablations.data.dataset import UNLABELLED


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class], over the labelled pixels."""
    labelled = truth != UNLABELLED
    pairs = truth[labelled] * classes + predicted[labelled]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def map_scores(confusion: np.ndarray, names: Sequence[str] = ()) -> dict[str, float]:
    """`miou`, `oa`, `aa`, `kappa`, and `iou/<name>` if names are given, over the classes in the truth."""
    hits, truth = confusion.diagonal(), confusion.sum(1)
    present = np.flatnonzero(truth)
    iou = hits[present] / (truth + confusion.sum(0) - hits)[present]
    pixels, classes = max(truth.sum(), 1), max(len(present), 1)
    agreement, by_chance = hits.sum() / pixels, (truth / pixels) @ (confusion.sum(0) / pixels)
    scores = {
        "miou": float(iou.sum() / classes),
        "oa": float(agreement),
        "aa": float((hits[present] / truth[present]).sum() / classes),
        "kappa": float((agreement - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0,
    }
    by_class = zip(present.tolist(), iou.tolist(), strict=True) if names else ()
    return scores | {f"iou/{names[index]}": value for index, value in by_class}


def mean_average_precision(logits: torch.Tensor, present: torch.Tensor) -> float:
    """Both are [samples, classes]. Only classes present in the truth count."""
    precisions = [
        binary_average_precision(scores, truth).item()
        for scores, truth in zip(logits.double().sigmoid().T, present.long().T, strict=True)
        if truth.any()
    ]
    return sum(precisions) / max(len(precisions), 1)
