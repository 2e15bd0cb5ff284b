"""What a stored encoder remembers of its data: `inputs` in its `config.json`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ablations.data.imagery import Classes, Imagery, Origin, Statistics
from ablations.errors import InputError
from ablations.models.spectral.checkpoints import read_config


@dataclass(frozen=True)
class Inputs:
    wavelengths_nm: np.ndarray
    statistics: Statistics
    resolution_m: float
    classes: Classes | None
    origin: Origin | None

    def to_json(self) -> dict[str, Any]:
        classes = self.classes and asdict(self.classes) | {
            "index_of_code": [*self.classes.index_of_code.items()]
        }
        return {
            "wavelengths_nm": self.wavelengths_nm.tolist(),
            "mean": self.statistics[0].tolist(),
            "deviation": self.statistics[1].tolist(),
            "resolution_m": self.resolution_m,
            "classes": classes,
            "origin": self.origin and self.origin._asdict(),
        }

    def statistics_for(self, imagery: Imagery) -> Statistics | None:
        return self.statistics if np.array_equal(self.wavelengths_nm, imagery.wavelengths_nm) else None

    def same_pixels(self, imagery: Imagery) -> bool:
        return bool(self.origin and imagery.origin and self.origin.pixels == imagery.origin.pixels)

    def split_anew(self, imagery: Imagery) -> bool:
        return self.same_pixels(imagery) and self.origin != imagery.origin


def read_inputs(folder: Path) -> Inputs | None:
    """None for a LESSViT checkpoint, which records none."""
    try:
        if not (stored := read_config(folder).get("inputs")):
            return None
        if classes := stored["classes"]:
            classes = Classes(
                tuple(classes["names"]), dict(classes["index_of_code"]), bool(classes.get("multi_label"))
            )
        mean, std = (np.array(stored[key], np.float32) for key in ("mean", "deviation"))
        origin = Origin(**stored["origin"]) if stored.get("origin") else None
        wavelengths_nm = np.array(stored["wavelengths_nm"], np.float64)
        return Inputs(wavelengths_nm, (mean, std), stored["resolution_m"], classes, origin)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / 'config.json'} is missing or damaged. Restore it.") from error
