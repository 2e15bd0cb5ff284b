"""What a rollout is scored by. Every score is a sum and a count, pooled over a split before it is divided."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torchmetrics.functional.image import structural_similarity_index_measure

from ablations.tasks.video.footage import Footage
from ablations.tasks.video.visits import find_visits, right_tiles

SMALLEST_ERROR = 1e-10  # a perfect frame scores 100 dB, since JSON has no infinity
SSIM_WINDOW = 11  # pixels; smaller frames get no SSIM

Tally = dict[str, tuple[float, int]]


class Choices(NamedTuple):
    """The tiles that one episode's rollout chose."""

    tiles: np.ndarray  # [F,rows,columns]: the number of each token's tile
    lists: np.ndarray  # [layers * H,T,K] for all tiles; -1 fills up a list, and those of the given frames
    patch: int
    recalls: np.ndarray  # [generated chunks,layers,H]: the mass recall of those lists


class Attempt(NamedTuple):
    """One episode, and what the model made of it."""

    truth: np.ndarray  # [F,height,width,3], from 0 to 1
    rollout: np.ndarray  # the same; its given frames are the truth's
    offsets: np.ndarray
    choices: Choices | None


def distances(footage: Footage) -> list[int]:
    """Frames past the context: 1, 2, 4 and so on, and the last."""
    generated = footage.frames - footage.context
    return sorted({*(2**power for power in range(generated.bit_length())), generated})


def measures(footage: Footage) -> list[str]:
    return ["psnr", "ssim"] if min(footage.height, footage.width) >= SSIM_WINDOW else ["psnr"]


def metric_names(footage: Footage, selects_tiles: bool) -> list[str]:
    """The scores that any split gives, the main one first. Those of `absences` may lack pixels."""
    if footage.absence is None:
        parts, of_tiles = ["", *(f"distance/{distance}/" for distance in distances(footage))], []
    else:
        parts = ["revisit/", ""] if footage.short else ["revisit/", "first_visit/", ""]
        of_tiles = ["revisit/hit_rate"]
    names = [part + measure for measure in measures(footage) for part in parts]
    names += [*of_tiles, "mass_recall"] if selects_tiles else []
    # On long episodes, the pass for the loss would cost more than the rollout.
    return names if footage.short else [*names, "loss"]


def absences(footage: Footage) -> dict[int, str]:
    """The scores of long flights by absence: N -> that of absences above N / 2 and up to N frames."""
    if footage.absence is None or not footage.short:
        return {}
    powers = range(footage.absence.bit_length(), (footage.frames - 2).bit_length() + 1)
    return {2**power: f"revisit/absence/{2**power}/psnr" for power in powers}


def similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The SSIM around each pixel, as a mean over colours: [F,height,width,3] -> [F,height,width]."""
    pair = [torch.from_numpy(frames).permute(0, 3, 1, 2).float() for frames in (first, second)]
    with torch.autocast("cpu", enabled=False):
        _, local = structural_similarity_index_measure(
            pair[0], pair[1], data_range=1.0, return_full_image=True
        )
    return local.mean(1, dtype=torch.float64).numpy()


def tally_attempt(attempt: Attempt, footage: Footage) -> Tally:
    context = footage.context
    generated, truth = attempt.rollout[context:], attempt.truth[context:]
    pixels = {"psnr": np.square(generated - truth, dtype=np.float64).mean(3)}
    if "ssim" in measures(footage):
        pixels["ssim"] = similarities(generated, truth)
    parts: dict[str, slice | int | np.ndarray] = {"": slice(None)}
    scored = {}
    if footage.absence is None:
        parts |= {f"distance/{gap}/": gap - 1 for gap in distances(footage)}
    else:
        visits = find_visits(attempt.offsets, footage.height, footage.width, context, footage.absence)
        parts |= {"revisit/": visits.revisit[context:], "first_visit/": visits.first_visit[context:]}
        away = visits.absence[context:]
        for longest, name in absences(footage).items():
            scored[name] = pixels["psnr"][(longest // 2 < away) & (away <= longest)]
        if attempt.choices is not None:
            scored["revisit/hit_rate"] = hits(attempt.choices, attempt.offsets, context, visits.revisit)
    if attempt.choices is not None:
        scored["mass_recall"] = attempt.choices.recalls
    scored |= {part + name: values[where] for name, values in pixels.items() for part, where in parts.items()}
    return {name: (float(values.sum()), values.size) for name, values in scored.items()}


def hits(choices: Choices, offsets: np.ndarray, context: int, revisit: np.ndarray) -> np.ndarray:
    """For each head of each layer and each revisited pixel: did its list hold a given tile of that ground?"""
    pixels = np.argwhere(revisit)
    right = right_tiles(offsets, choices.tiles, choices.patch, context, pixels)
    query_tiles = choices.tiles[pixels[:, 0], pixels[:, 1] // choices.patch, pixels[:, 2] // choices.patch]
    return np.stack([(lists[query_tiles, :, None] == right[:, None]).any((1, 2)) for lists in choices.lists])


def summarise(tallies: list[Tally], footage: Footage, selects_tiles: bool) -> dict[str, float]:
    """Every score that has pixels behind it."""
    names = [*metric_names(footage, selects_tiles), *absences(footage).values()]
    return {
        name: pooled(tallies, name) for name in names if any(name in one and one[name][1] for one in tallies)
    }


def pooled(tallies: list[Tally], name: str) -> float:
    totals, counts = zip(*(tally[name] for tally in tallies), strict=True)
    mean = sum(totals) / sum(counts)
    return -10 * math.log10(max(mean, SMALLEST_ERROR)) if name.endswith("psnr") else mean
