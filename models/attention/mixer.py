"""Any module that mixes a sequence, as an arm."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ablations.models.attention.base import (
    GridAttention,
    PatchGrid,
    Rope,
    refuse_attn_drop,
    refuse_mask,
    rotate,
)
from ablations.models.attention.full import grid_angles
from ablations.models.attention.signatures import Call, Constructor, OperatorError, parameters_of, required

# How the grid "b c n d" is laid out as sequences.
LAYOUTS = {"grid": "b (c n) d", "bands": "(b n) c d", "patches": "(b c) n d"}
AXES = {**{name: [name] for name in LAYOUTS}, "axial": ["bands", "patches"]}


def is_loss(value: object) -> bool:
    """Whether this is a number with a gradient, or one for each sample. States and attention maps are not."""
    return isinstance(value, Tensor) and value.grad_fn is not None and (value.ndim < 2 or value.numel() == 1)


def auxiliary_loss_error(finding: str) -> OperatorError:
    return OperatorError(
        f"{finding} that looks like an auxiliary loss, which this task would not train on. To train on it, "
        "add it to the loss of a model of your own (docs/own-model.md). To do without, detach it."
    )


class Mixer(GridAttention):
    """Wraps a user's nn.Module from [B,L,D] to [B,L,D], or to a tuple that starts so. `module` is its path.

    Its constructor is given the width and the heads if it names them, then `options`. Its `forward` is given
    `rotate` if it names that. `interface=1` rebuilds a stored mixer that was given no more than `dim` and
    `num_heads`, by those names.
    """

    takes_spatial_mask = False

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        module: str,
        over: str = "grid",
        options: Mapping[str, Any] | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        interface: int = 2,
    ) -> None:
        super().__init__(dim, num_heads)
        if over not in AXES:
            raise ValueError(f"over={over} must be {', '.join(AXES)}.")
        refuse_attn_drop(attn_drop, "a mixer, whose own dropout goes in its options")
        self.module, sizes = module, {"dim": dim, "num_heads": num_heads}
        constructor = Constructor(module, sizes, options or {}, interface > 1)
        self.mixers = nn.ModuleDict({axis: self.checked(constructor.build()) for axis in AXES[over]})
        self.call = Call.of(module, self.mixers[AXES[over][0]]) if interface > 1 else Call()
        self.built_as, self.width_advice = str(constructor), constructor.width_advice()
        # What it is given that would make it another model than under `interface=1`.
        self.newly_given = [
            *constructor.changed_defaults,
            *["rotate"] * self.call.takes_rotate,
            *["key", "value"] * (self.call.inputs == 3),
        ]
        self.proj_drop = nn.Dropout(proj_drop)
        if any(map(nn.parameter.is_lazy, self.parameters())):  # the first pass gives them their shapes
            self.eval()(torch.zeros(1, 2, 2, dim))
            self.train()

    def checked(self, built: object) -> nn.Module:
        if isinstance(built, GridAttention):
            raise OperatorError(
                f"{self.module} is a GridAttention, which takes the grid and not a sequence. "
                "Name it as _target_ in a YAML file of the attn group."
            )
        if not isinstance(built, nn.Module):
            raise OperatorError(f"{self.module} gives a {type(built).__name__}. It must be an nn.Module.")
        return built

    @property
    def rotary_widths(self) -> tuple[int, int]:
        """The widths of `full` if the module takes `rotate`, and else none."""
        return (self.head_dim // 2, self.head_dim - self.head_dim // 2) if self.call.takes_rotate else (0, 0)

    def forward(
        self,
        x: Tensor,
        spatial_mask: Tensor | None = None,
        rope: Rope | None = None,
        patch_grid: PatchGrid | None = None,
    ) -> Tensor:
        refuse_mask(spatial_mask)
        angles = grid_angles(rope) if rope is not None and self.call.takes_rotate else ()
        first, *later = self.mixers
        mixed = self.along(first, x, angles)
        for axis in later:  # as in `axial`
            mixed = mixed + self.along(axis, x + mixed, angles)
        return self.proj_drop(mixed)

    def along(self, axis: str, grid: Tensor, angles: tuple[Tensor, ...]) -> Tensor:
        """[B,C,N,D] -> [B,C,N,D]."""
        (batch, rows, columns, _), to_sequences = grid.shape, f"b c n d -> {LAYOUTS[axis]}"
        sequences = rearrange(grid, to_sequences).contiguous()
        tables = [rearrange(table.flatten(3).expand(batch, -1, -1, -1), to_sequences) for table in angles]
        try:
            result = self.call.on(self.mixers[axis], sequences, partial(self.rotated, tables))
        except Exception as error:
            error.add_note(
                f"{self.module} was given [batch, tokens, dim] = {list(sequences.shape)}, from {rows - 1} "
                f"bands and {columns - 1} patches, each with a CLS token in front. Where a task draws or "
                f"masks bands or patches, a mixer must take any number of tokens.{self.width_advice}"
            )
            raise
        result, *others = result if isinstance(result, tuple | list) else [result]
        if any(map(is_loss, tree_leaves(others))):
            raise auxiliary_loss_error(f"{self.module} returned a further value")
        if not isinstance(result, Tensor) or result.shape != sequences.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise OperatorError(
                f"{self.module} returned {found} for an input of shape {list(sequences.shape)}. "
                f"It must map [batch, tokens, dim] to the same shape.{self.width_advice}"
            )
        return rearrange(result, f"{LAYOUTS[axis]} -> b c n d", c=rows, n=columns)

    def rotated(self, tables: list[Tensor], heads: Tensor) -> Tensor:
        """Rotate the first e features of queries or keys [B,h,L,d] by tables of sin and cos, [B,L,e]."""
        if not tables:  # the tokens hold the positions
            return heads
        batch, length, width = tables[0].shape
        if heads.ndim != 4 or heads.shape[0] != batch or heads.shape[2] != length or heads.shape[3] < width:
            raise OperatorError(
                f"{self.module} gave rotate the shape {list(heads.shape)}. It takes [batch, heads, tokens, "
                f"d] = [{batch}, any, {length}, {width} or more], where {width} is dim / num_heads."
            )
        sin, cos = (table[:, None].unflatten(-1, (2, -1)) for table in tables)
        rotated = rotate(heads[..., :width].unflatten(-1, (2, -1)), sin, cos).flatten(-2)
        return rotated if heads.shape[3] == width else torch.cat([rotated, heads[..., width:]], dim=-1)

    @property
    def states_flops(self) -> bool:
        """Whether the module has a method `flops(tokens)`, for one sequence of that length."""
        formula = getattr(next(iter(self.mixers.values())), "flops", None)
        return callable(formula) and len(required(parameters_of(formula))) == 1

    def flops(self, bands: int, patches: int, patch_grid: PatchGrid | None = None) -> int:
        """The counted FLOPs. The module's formula may count otherwise, and serves only if work is unseen."""
        count, cells = self.counted_flops(bands, patches, patch_grid), (bands + 1) * (patches + 1)
        if not (count.unseen and self.states_flops):
            return count.flops
        tokens = {"grid": cells, "bands": bands + 1, "patches": patches + 1}
        mixers: Any = self.mixers
        return sum(cells // tokens[axis] * int(mixer.flops(tokens[axis])) for axis, mixer in mixers.items())
