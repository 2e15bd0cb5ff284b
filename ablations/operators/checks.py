"""The checks of a user's operator on small grids: shapes, gradients, seeds, FLOPs and positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.models.attention import FORMULAS, GridAttention, custom_formula, flops_source, is_built_in
from ablations.models.attention.base import PatchGrid
from ablations.models.attention.mixer import Mixer, auxiliary_loss_error, is_loss
from ablations.models.attention.signatures import OperatorError
from ablations.models.counting import FLOPS_TOLERANCE
from ablations.models.initialisation import initialise
from ablations.models.spectral.positions import Positions, rotary_tables
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, Architecture, Arm, Block, Part
from ablations.operators.model_checks import (
    DRAW,
    MODEL_CHECKS,
    Finding,
    ModelUnderTest,
    judge_flops,
    looks_random,
)
from ablations.task import Batch, Check

INPUT = "its input"
AXES = {"bands": 1, "patches": 2}
MIN_ORDERED = 4  # tokens along an axis, CLS included
HOW_TO_STATE = {
    "attended_pairs": "attended_pairs(self, bands, patches, patch_grid) for a head's query-key pairs",
    "fusion_flops": "fusion_flops(self, rows, columns) for its fusion",
    "flops": "flops(self, bands, patches, patch_grid) for all the work on one sample",
}
FAINTEST = 1e-6  # of a sample's largest gradient. A one-way filter by FFT leaks rounding errors below this


@dataclass(frozen=True)
class OperatorUnderTest(ModelUnderTest):
    """One operator as the harness would initialise it."""

    architecture: Architecture
    arm: Arm
    patch_grid: PatchGrid  # the run's own, since a module may be built for one number of patches
    bands: int
    device: torch.device
    in_bf16: bool
    samples: int = 3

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
        spec, grid, rope = self.architecture, batch[INPUT], None
        if spec.positions == "rotary":
            wavelengths = torch.linspace(*spec.wavelength_range_nm, self.bands + 2, device=self.device)[1:-1]
            positions = Positions.unmasked(wavelengths, self.patch_grid, 1.0)
            periods = spec.rope_base, spec.wavelength_range_nm, spec.rope_period
            rope = rotary_tables(positions, model.rotary_widths, *periods)
        output = model(grid, None, rope, self.patch_grid)
        if not isinstance(output, Tensor) or output.shape != grid.shape:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise OperatorError(f"It returned {found} for a grid of {list(grid.shape)}. Keep the shape.")
        return output.float()

    def mixed(self, grid: Tensor, *, training: bool = False) -> Tensor:
        return self.run(self.operator, {INPUT: grid}, training=training)

    def ignored_seed(self) -> str | None:
        draws = RandomDraws(), RandomDraws()
        for seed, mode in enumerate(draws):
            with self.running(seed), mode:
                self.arm(self.architecture.dim, self.architecture.num_heads)
        if any(map(torch.equal, *(mode.drawn for mode in draws))):
            return f"its initialisation ignores the seed: two seeds draw the same numbers. {DRAW}"
        return None


class RandomDraws(TorchDispatchMode):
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


def operator_checks(subject: OperatorUnderTest, baseline: str, baseline_blind: list[str]) -> list[Check]:
    """Run all checks of a user's operator. An exception of its own passes, with its traceback."""
    positions = partial(position_check, baseline=baseline, baseline_blind=baseline_blind)
    return subject.run_checks(Shapes=shape_check, **MODEL_CHECKS, FLOPs=flops_check, Positions=positions)


def shape_check(subject: OperatorUnderTest) -> Finding:
    try:
        subject.mixed(subject.grid())
        subject.run(operator := subject.build(0), subject.batch(), training=True)
        for module in operator.modules():
            for name, value in vars(module).items():
                if ("loss" in name or "aux" in name) and is_loss(value):
                    raise auxiliary_loss_error(f"{type(module).__name__} keeps a value as self.{name}")
    except OperatorError as error:
        return "failed", str(error)
    except Exception as error:
        error.add_note(f"This was in the checks, on {subject.bands} bands and {subject.patches} patches.")
        raise
    return "passed", f"{operator.built_as if isinstance(operator, Mixer) else 'it'} keeps the grid's shape."


@torch.no_grad()
def input_size_checks(subject: OperatorUnderTest, bands: int) -> Iterator[Check]:
    """Fail if the operator, which takes the checks' small grid, cannot take this many bands."""
    large = replace(subject, bands=bands, samples=1)
    try:
        large.run(subject.operator, large.batch())
    except Exception as error:
        given = f"this run would give it {bands} bands and {large.patches} patches, each with a CLS token"
        yield Check("Shapes", "failed", f"{given}, and there it raises {type(error).__name__}: {error}")


def flops_check(subject: OperatorUnderTest) -> Finding:
    operator, shape = subject.operator, (subject.bands, subject.patches, subject.patch_grid)
    with subject.running():
        counted, unseen = operator.counted_flops(*shape)
        stated, source = operator.flops(*shape), flops_source(operator, *shape)
    formula, is_mixer = custom_formula(operator), isinstance(operator, Mixer)
    excess, allowed = stated - counted, FLOPS_TOLERANCE * counted
    is_off = excess < -allowed or (excess > allowed and not unseen)
    figures = f"{stated:,} FLOPs for {shape[0]} bands and {shape[1]} patches, but PyTorch counts {counted:,}"
    if is_off and formula:
        gives = "states" if formula == "flops" else "leads to"
        detail = f"{formula}() {gives} {figures}. A multiply-add is 2, and CLS tokens count."
        # A mixer may be a library's, whose flops() counts multiplications and cannot be changed.
        return "warning" if is_mixer else "failed", f"{detail} Correct {formula}(), or delete it."
    remedy = "write " + ", or ".join(HOW_TO_STATE[name] for name in FORMULAS if hasattr(operator, name))
    if is_mixer:
        remedy = "give it a method flops(self, tokens), for one sequence, with a multiply-add as 2"
    outcome, detail = judge_flops(unseen, formula if source == "stated" else None, remedy)
    if is_off and not unseen:
        detail += f" Its inherited formula gives {figures}, which reports use. To correct it, {remedy}."
    return outcome, detail


def ordered_axes(subject: OperatorUnderTest) -> list[str]:
    """The axes that are long enough to have an order."""
    return [name for name, axis in AXES.items() if subject.grid().shape[axis] >= MIN_ORDERED]


@torch.no_grad()
def blind_axes(subject: OperatorUnderTest) -> list[str]:
    """The axes along which the operator ignores order: permuting the tokens only permutes their outputs."""

    def is_blind(axis: int) -> bool:
        grid = subject.grid()
        order = torch.arange(grid.shape[axis], device=grid.device)
        order[1:] = order[1:].roll(1)
        order[1:3] = order[1:3].flip(0)  # so that neighbours change too
        permuted = subject.mixed(grid.index_select(axis, order))
        return subject.agree(permuted, subject.mixed(grid).index_select(axis, order))

    is_rotary = subject.architecture.positions == "rotary"
    return [name for name in ordered_axes(subject) if is_rotary and is_blind(AXES[name])]


def position_check(subject: OperatorUnderTest, baseline: str, baseline_blind: list[str]) -> Finding:
    if not (ordered := ordered_axes(subject)):
        return "not applicable", "the grid is too small to have an order."
    if not (blind := blind_axes(subject)):
        return "passed", f"it sees the order of {' and of '.join(ordered)}."
    if handicaps := [axis for axis in blind if axis not in baseline_blind]:
        detail = f"it is blind to the order of {' and '.join(handicaps)}, which {baseline} sees."
        return "warning", f"{detail} {position_remedies(subject)}"
    return "passed", f"it sees every order that {baseline} sees."


def position_remedies(subject: OperatorUnderTest) -> str:
    how = "define rotary_widths, and apply `rope` to queries and keys"
    if isinstance(subject.operator, Mixer):
        how = "write forward(self, x, rotate), and apply rotate to queries and keys [batch, heads, tokens, d]"
    return (
        f"For the built-in arms' rotary positions, {how}. Or set model.positions=absolute, which adds "
        "positions to the tokens, and takes the rotation from every arm."
    )


@torch.no_grad()
def mixes_along(subject: OperatorUnderTest, axis: int) -> bool:
    """Whether the tokens at one index of an axis move those at any other."""
    grid, changed = subject.grid(), subject.grid()
    changed.select(axis, 1).neg_()
    return not subject.agree(*(subject.mixed(one).transpose(0, axis)[2:] for one in (changed, grid)))


def handicap_checks(arms: Mapping[str, OperatorUnderTest]) -> Iterator[Check]:
    """Fail each user's operator that mixes along an axis without its order, where a rotary arm has that."""
    blind = {label: blind_axes(subject) for label, subject in arms.items()}
    rotary = [label for label, subject in arms.items() if any(subject.operator.rotary_widths)]
    for label in (label for label in arms if not is_built_in(arms[label].operator)):
        for axis, rival in product(blind[label], rotary):
            if axis not in blind[rival] and mixes_along(arms[label], AXES[axis]):
                detail = (
                    f"{label} is blind to the order of {axis}, which {rival} sees, so a verdict would "
                    f"measure positions and not the operator. {position_remedies(arms[label])} If this is "
                    "the comparison that you want, say so with plan.varies=[attn,model.positions]."
                )
                yield Check("Positions", "failed", detail)
                break


def head_check(subject: OperatorUnderTest, read: Part) -> Check:
    """Follow the gradient of what the head reads, a patch's CLS token or the grid's, back to the image."""
    is_global, depth = read == GLOBAL_SUMMARY, subject.architecture.depth
    grid, samples = subject.grid().requires_grad_(), torch.arange(subject.samples)
    patches = torch.linspace(1, subject.patches, subject.samples).long()  # each sample tries another
    gradient = torch.zeros_like(grid)
    gradient[samples, 0, 0 if is_global else patches] = subject.grid(seed=1)[:, 0, 0]
    for _ in range(depth):
        output = subject.mixed(grid, training=True)  # cuDNN's recurrent layers have no other backward
        gradient = torch.autograd.grad(output + grid, grid, gradient)[0]
        sizes = gradient.norm(dim=-1)  # [B,C,N]
        cells = sizes[:, 1:, 1:].flatten(1) if is_global else sizes[samples, 1:, patches]
        if (cells.amax(1) > FAINTEST * sizes.amax((1, 2))).all():
            return Check("Head", "passed", "the CLS tokens that the head reads see the image.")
    unseen = "the image" if is_global else "its patch"
    remedy = "" if is_global else "Set finetune.readout=mean for all arms. "
    detail = (
        f"a CLS token that the head reads sees nothing of {unseen} through {depth} blocks, so its scores say "
        f"little about the operator. {remedy}CLS tokens come first, where a one-way or short-range mixer "
        "does not reach; it must mix both ways, and attn.over must include the bands."
    )
    return Check("Head", "warning", detail)
