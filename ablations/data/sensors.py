"""Another sensor, simulated as Gaussian responses over the bands of the data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.data.files.tables import read_band_table
from ablations.errors import InputError

BUILT_IN = {"sentinel2": Path(__file__).parent / "bands" / "sentinel2.csv"}
FWHM_PER_SIGMA = 2.355
WIDEST_SOURCE_BAND_NM = 20.0


class Response(NamedTuple):
    matrix: np.ndarray  # float32 [kept target bands, source bands]; each row sums to 1
    wavelengths_nm: np.ndarray  # [kept target bands]
    dropped_nm: tuple[float, ...]  # the centres of target bands that no source band covers


class Sensor(NamedTuple):
    name: str
    centres_nm: np.ndarray
    fwhm_nm: np.ndarray

    def response(self, source_nm: np.ndarray) -> Response:
        """Weights over `source_nm`, in any order. A target is covered by a source within its half maximum."""
        distance = np.abs(self.centres_nm[:, None] - source_nm)
        # A target narrower than the source's bands may fall between two centres, yet inside a band.
        spacing = np.median(np.diff(np.sort(source_nm))) if len(source_nm) > 1 else 0.0
        covered = distance.min(axis=1) <= np.maximum(self.fwhm_nm, min(spacing, WIDEST_SOURCE_BAND_NM)) / 2
        if not covered.any():
            raise InputError(
                f"The data ({source_nm.min():g} to {source_nm.max():g} nm) covers no band of {self.name} "
                f"({self.centres_nm.min():g} to {self.centres_nm.max():g} nm). Choose a sensor in that range."
            )
        exponent = -0.5 * (distance[covered] * FWHM_PER_SIGMA / self.fwhm_nm[covered, None]) ** 2
        weights = np.exp(exponent - exponent.max(axis=1, keepdims=True))
        matrix = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        return Response(matrix, self.centres_nm[covered], tuple(self.centres_nm[~covered].tolist()))


def load_sensor(name: str | Path) -> Sensor:
    """A built-in sensor by its name, or a CSV file of centres and widths."""
    path = BUILT_IN.get(str(name).lower().replace("-", ""), Path(name).expanduser())
    if not path.exists():
        fix = f"Use {', '.join(BUILT_IN)}, or a CSV of center_nm,fwhm_nm."
        raise InputError(f"There is no sensor or file {name}. {fix}")
    return Sensor(str(name), *read_band_table(path))
