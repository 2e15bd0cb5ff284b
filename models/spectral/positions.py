"""Where each token lies, in space and in the spectrum, and the codes that tell the model."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ablations.models.attention.base import PatchGrid, Rope


@dataclass(frozen=True)
class Positions:
    """The positions of a grid's real tokens. B is 1 when all samples share them."""

    wavelengths_nm: Tensor  # [B,C]
    patches: Tensor  # [B,N,2]: row and column
    patch_grid: PatchGrid
    resolution_m: float

    @classmethod
    def unmasked(cls, wavelengths_nm: Tensor, patch_grid: PatchGrid, resolution_m: float) -> "Positions":
        """Every patch, in the bands [C] that all samples share or in each sample's bands [B,C]."""
        rows, columns = (torch.arange(side, device=wavelengths_nm.device) for side in patch_grid)
        patches = torch.cartesian_prod(rows, columns).float()
        wavelengths_nm = torch.atleast_2d(wavelengths_nm.float())
        return cls(wavelengths_nm, patches.expand(len(wavelengths_nm), -1, -1), patch_grid, resolution_m)

    def select(self, bands: Tensor, patches: Tensor) -> "Positions":
        """Keep each sample's indices, [B,C'] and [B,N']."""
        return replace(self, wavelengths_nm=self.wavelengths_nm[0, bands], patches=self.patches[0, patches])

    @property
    def grid_if_unmasked(self) -> PatchGrid | None:
        return self.patch_grid if self.patches.shape[1] == math.prod(self.patch_grid) else None


def rotary_tables(
    positions: Positions,
    widths: tuple[int, int],
    base: float,
    range_nm: tuple[float, float],
    period: float | None = None,
) -> Rope:
    """The fastest spatial rotation repeats after `period` patches, or else after half the image."""

    def angles(turns: Tensor, count: int) -> Tensor:
        return 2 * math.pi * turns[..., None] / base ** (torch.arange(count, device=turns.device) / count)

    by_axis = zip(positions.patches.unbind(-1), positions.patch_grid, strict=True)
    turns = [(index + 0.5 - side / 2) / (period or side / 2) for index, side in by_axis]
    by_patch = torch.cat([angles(along, widths[0] // 4) for along in turns], dim=-1)
    by_band = angles(2 * fraction_of_range(positions, range_nm) - 1, widths[1] // 2)
    by_patch, by_band = by_patch.tile(2), by_band.tile(2)
    return by_patch.sin(), by_patch.cos(), by_band.sin(), by_band.cos()


def absolute_code(positions: Positions, dim: int) -> Tensor:
    """Sinusoids of metres and nanometres, [B,C+1,N+1,D]; zero along the axis on which a token is CLS."""

    def code(position: Tensor, width: int) -> Tensor:
        frequencies = 10000 ** (-2 * torch.arange(width // 2, device=position.device) / width)
        return sinusoids(position[..., None] * frequencies)

    row_m, column_m = (positions.patches * positions.resolution_m).unbind(-1)
    by_patch = F.pad(torch.cat([code(column_m, dim // 2), code(row_m, dim // 2)], dim=-1), (0, 0, 1, 0))
    by_band = F.pad(code(positions.wavelengths_nm, dim), (0, 0, 1, 0))
    return (by_band[:, :, None] + by_patch[:, None]) / 2


def wavelength_code(positions: Positions, dim: int, range_nm: tuple[float, float]) -> Tensor:
    """Sinusoids of each real token's wavelength, [B,C+1,N+1,D]; zero for CLS tokens.

    Rotary positions act only inside attention. This code also tells the MLPs which band they hold.
    """
    frequencies = torch.logspace(0, 7, dim // 2, base=2, device=positions.wavelengths_nm.device)
    by_band = sinusoids(math.pi * fraction_of_range(positions, range_nm)[..., None] * frequencies)
    return F.pad(by_band[:, :, None].expand(-1, -1, positions.patches.shape[1], -1), (0, 0, 1, 0, 1, 0))


def perception_field(positions: Positions, patch_size: int, radius_m: float) -> Tensor:
    """[B,N+1,N+1], true for patches whose centres lie within the radius, and for CLS."""
    steps = (positions.patches[:, :, None] - positions.patches[:, None]).square().sum(-1)
    near = steps <= (radius_m / (patch_size * positions.resolution_m)) ** 2
    return F.pad(near, (1, 0, 1, 0), value=True)


def fraction_of_range(positions: Positions, range_nm: tuple[float, float]) -> Tensor:
    return (positions.wavelengths_nm - range_nm[0]) / (range_nm[1] - range_nm[0])


def sinusoids(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
