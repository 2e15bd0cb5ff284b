"""One operator as the harness would initialise it, and small grids to try it on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.models.attention import GridAttention
from ablations.models.attention.base import PatchGrid
from ablations.models.attention.signatures import OperatorError
from ablations.models.initialisation import initialise
from ablations.models.spectral.positions import Places, rotary_tables
from ablations.models.spectral.transformer import Architecture, Arm, Block
from ablations.operators.soundness import DRAW, ModelUnderTest, looks_random
from ablations.training.batches import Batch

SAMPLES, BANDS = 3, 14
INPUT = "its input"


@dataclass(frozen=True)
class OperatorUnderTest(ModelUnderTest):
    architecture: Architecture
    arm: Arm
    patch_grid: PatchGrid  # the run's own, since a module may be built for one number of patches
    device: torch.device
    in_bf16: bool
    bands: int = BANDS
    samples: int = SAMPLES

    gpu_tolerance = 2e-2
    restoring_seed = 1

    def build(self, seed: int) -> GridAttention:
        with self.running():
            block = Block(self.architecture, self.arm)
            initialise(block, seed)
        return block.attn.to(self.device)

    @cached_property
    def operator(self) -> Any:
        return self.perturbed()

    @property
    def patches(self) -> int:
        return self.patch_grid[0] * self.patch_grid[1]

    def grid(self, seed: int = 0) -> Tensor:
        shape = self.samples, self.bands + 1, self.patches + 1, self.architecture.dim
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def batch(self, index: int = 0) -> Batch:
        return {INPUT: ((1 + index) * self.grid(index) + index).requires_grad_()}

    def f(self, model: nn.Module, batch: Batch) -> Tensor:
        """Call the operator as a block does: [B,C,N,D] -> [B,C,N,D]."""
        assert isinstance(model, GridAttention)
        spec, grid = self.architecture, batch[INPUT]
        wavelengths = torch.linspace(*spec.wavelength_range_nm, self.bands + 2, device=self.device)[1:-1]
        places, rope = Places.whole(wavelengths, self.patch_grid, 1.0), None
        if spec.positions == "rotary":
            periods = spec.rope_base, spec.wavelength_range_nm, spec.rope_period
            rope = rotary_tables(places, model.rotary_widths, *periods)
        output = model(grid, None, rope, self.patch_grid)
        if not isinstance(output, Tensor) or output.shape != grid.shape:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise OperatorError(
                f"It returned {found} for a grid of shape {list(grid.shape)}. Keep the shape."
            )
        return output.float()

    def mixed(self, grid: Tensor, *, training: bool = False) -> Tensor:
        return self.run(self.operator, {INPUT: grid}, training=training)

    def ignored_seed(self) -> str | None:
        draws = Draws(), Draws()
        for seed, mode in enumerate(draws):
            with self.running(seed), mode:
                self.arm(self.architecture.dim, self.architecture.num_heads)
        same = any(map(torch.equal, *(mode.drawn for mode in draws)))
        return (
            f"its initialisation ignores the seed: two seeds draw the same numbers. {DRAW}" if same else None
        )


class Draws(TorchDispatchMode):
    """Keeps what each of torch's random operators drew."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        random = torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor)
        if random and result.is_floating_point() and looks_random(result):
            self.drawn.append(result.clone())
        return result
