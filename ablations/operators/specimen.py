"""One operator as the harness would start it, and small grids to try it on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ablations.models.attention import GridAttention
from ablations.models.attention.base import PatchGrid
from ablations.models.attention.signatures import OperatorError
from ablations.models.initialisation import initialise, scramble
from ablations.models.spectral.positions import Places, rotary_tables
from ablations.models.spectral.transformer import Architecture, Arm, Block

SAMPLES, BANDS = 3, 14


@dataclass(frozen=True)
class Specimen:
    architecture: Architecture
    arm: Arm
    patch_grid: PatchGrid  # the run's own, since a module may be built for one number of patches
    device: torch.device
    bands: int = BANDS

    def started(self, seed: int) -> GridAttention:
        block = Block(self.architecture, self.arm)
        initialise(block, seed)
        return block.attn

    @cached_property
    def operator(self) -> GridAttention:
        """The operator with noise on its weights, since a gate that starts shut would hide every mistake."""
        operator = self.started(0)
        scramble(operator, self.architecture.dim)
        return operator.to(self.device)

    @property
    def patches(self) -> int:
        return self.patch_grid[0] * self.patch_grid[1]

    def grid(self, seed: int = 0) -> Tensor:
        shape = SAMPLES, self.bands + 1, self.patches + 1, self.architecture.dim
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def run(self, grid: Tensor, *, training: bool = False, operator: GridAttention | None = None) -> Tensor:
        """Call the operator as a block does. On a card that is in bf16, which some kernels insist on."""
        spec, operator = self.architecture, self.operator if operator is None else operator
        wavelengths = torch.linspace(*spec.wavelength_range_nm, self.bands + 2, device=self.device)[1:-1]
        places, rope = Places.whole(wavelengths, self.patch_grid, 1.0), None
        if spec.positions == "rotary":
            periods = spec.rope_base, spec.wavelength_range_nm, spec.rope_period
            rope = rotary_tables(places, operator.rotary_widths, *periods)
        with self.precision(), torch.compiler.set_stance("force_eager"):
            output = operator.train(training)(grid.clone(), None, rope, self.patch_grid)
        if not isinstance(output, Tensor) or output.shape != grid.shape:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise OperatorError(
                f"It returned {found} for a grid of shape {list(grid.shape)}. Keep the shape."
            )
        return output.float()

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")

    def agree(self, first: Tensor, second: Tensor) -> bool:
        tolerance = 2e-2 if self.device.type == "cuda" else 1e-5
        return bool((first - second).norm() <= tolerance * second.norm())

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seed a block, so that passes in two such blocks get the same dropout."""
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            yield
