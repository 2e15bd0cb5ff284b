"""What a stored encoder remembers of its data: `inputs` in its `config.json`."""

from dataclasses import dataclass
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
        classes = self.classes and {
            "names": self.classes.names,
            "index_of_code": list(self.classes.index_of_code.items()),
            "multi_label": self.classes.multi_label,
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
        classes, origin = stored["classes"], stored.get("origin")
        return Inputs(
            np.array(stored["wavelengths_nm"], np.float64),
            (np.array(stored["mean"], np.float32), np.array(stored["deviation"], np.float32)),
            stored["resolution_m"],
            classes
            and Classes(
                tuple(classes["names"]), dict(classes["index_of_code"]), bool(classes.get("multi_label"))
            ),
            origin and Origin(**origin),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / 'config.json'} is missing or damaged. Restore it.") from error
