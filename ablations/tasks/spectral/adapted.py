"""Data as it is shown to a trained model: in its classes and scale, perhaps on other bands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ablations.data.dataset import Classes, ImageDataset, Region, Statistics, TileIndex
from ablations.data.raster import Window
from ablations.data.sensors import Sensor
from ablations.errors import InputError


class AdaptedDataset(ImageDataset):
    def __init__(
        self, source: ImageDataset, stage: str, split: str, classes: Classes | None, statistics: Statistics
    ) -> None:
        """Whatever is asked for, it offers the source's samples of that stage and split."""
        self.source, self.stage, self.split = source, stage, split
        self.classes, self.statistics = classes, statistics
        self.window, self.resolution_m, self.notices = source.window, source.resolution_m, []
        self.bands, self.wavelengths_nm = np.arange(len(source.bands)), source.wavelengths_nm
        self.response: np.ndarray | None = None  # [simulated bands, self.bands]

    def keep_range(self, low: float, high: float) -> None:
        kept = (self.wavelengths_nm >= low) & (self.wavelengths_nm <= high)
        if not kept.any():
            raise InputError(
                f"wavelength_range_nm=[{low:g},{high:g}] holds none of the bands, which lie from "
                f"{self.wavelengths_nm[0]:g} to {self.wavelengths_nm[-1]:g} nm. Give a range in nanometres."
            )
        if self.response is None:
            self.bands = self.bands[kept]
        else:
            self.response = self.response[kept]
        self.wavelengths_nm = self.wavelengths_nm[kept]
        self.statistics = self.statistics[0][kept], self.statistics[1][kept]

    def simulate(self, sensor: Sensor) -> None:
        matrix, centres, dropped = sensor.response(self.wavelengths_nm)
        if dropped:
            listed = ", ".join(f"{centre:g}" for centre in dropped)
            self.notices.append(
                f"Dropped the bands of {sensor.name} that the data does not cover: {listed} nm."
            )
        order = np.argsort(centres, kind="stable")
        self.response, self.wavelengths_nm = matrix[order], centres[order]
        # Exact for the mean, and for the std of the signal that neighbouring bands share.
        self.statistics = self.response @ self.statistics[0], self.response @ self.statistics[1]

    def read(self, region: Region, window: Window, bands: np.ndarray) -> np.ndarray:
        if self.response is None:
            return self.source.read(region, window, self.bands[bands])
        pixels = self.source.read(region, window, self.bands)
        valid, response = np.isfinite(pixels), self.response[bands]
        total, weight = (np.tensordot(response, values, 1) for values in (np.where(valid, pixels, 0), valid))
        # A band is no-data where most of its response falls on no-data.
        return total / np.where(weight > 0.5, weight, np.nan)

    def regions(self, stage: str, split: str) -> Sequence[Region]:
        return self.source.regions(self.stage, self.split)

    def tiles(self, stage: str, split: str) -> TileIndex:
        return self.source.tiles(self.stage, self.split)

    def sample_side(self, stage: str) -> int:
        return self.source.sample_side(stage)

    def identity(self, stage: str) -> dict[str, Any]:
        return self.source.identity(stage)

    def view(self) -> Region:
        return self.source.view()
