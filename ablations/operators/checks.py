"""Is it a sound operator, does the seed fix its start, are its FLOPs true, and does it see positions?"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.models.attention import FORMULAS, flops_source, own_formula
from ablations.models.attention.mixer import Mixer
from ablations.models.attention.signatures import OperatorError
from ablations.models.counting import FLOPS_TOLERANCE
from ablations.operators.specimen import Specimen
from ablations.store.study import Check

AXES = {"bands": 1, "patches": 2}
SHORTEST_ORDER = 4  # tokens along an axis, CLS included


def check_operator(specimen: Specimen, baseline: str, baseline_blind: list[str]) -> list[Check]:
    """Run all checks of a user's operator. An exception of its own passes, with its traceback."""
    with specimen.seeded():
        try:
            finite = specimen.run(specimen.grid()).isfinite().all()
        except OperatorError as error:
            return [Check("Shapes", "failed", str(error))]
        except Exception as error:
            error.add_note(
                f"This was in the checks, on {specimen.bands} bands and {specimen.patches} patches."
            )
            raise
        name = specimen.operator.built_as if isinstance(specimen.operator, Mixer) else "it"
        shapes = Check("Shapes", "passed", f"{name} keeps the grid's shape.")
        gradients = gradient_check(specimen)
        if not finite or gradients.outcome == "failed":  # nothing else could be compared
            return [shapes, Check("Gradients", "failed", "its output or its gradients are not finite.")]
        repeats = repeat_check(specimen)
        comparable = repeats.outcome == "passed" or unmoved_by(specimen, slice(0), training=False)
        return [
            shapes,
            gradients,
            sample_check(specimen) if comparable else unrepeatable("Samples"),
            repeats,
            seed_check(specimen),
            flops_check(specimen),
            position_check(specimen, baseline, baseline_blind) if comparable else unrepeatable("Positions"),
        ]


def unrepeatable(name: str) -> Check:
    return Check(name, "unverified", "two passes over one input differ, so nothing was compared.")


def gradient_check(specimen: Specimen) -> Check:
    grid, output_gradient = specimen.grid().requires_grad_(), specimen.grid(seed=1)
    trained = {name: value for name, value in specimen.operator.named_parameters() if value.requires_grad}
    output = specimen.run(grid, training=True)
    gradients: Any = [None] * (1 + len(trained))
    if output.requires_grad:
        gradients = torch.autograd.grad(output, [grid, *trained.values()], output_gradient, allow_unused=True)
    if not all(gradient.isfinite().all() for gradient in gradients if gradient is not None):
        return Check("Gradients", "failed", "its gradients are not finite.")
    if idle := [
        name for name, found in zip(["its input", *trained], gradients, strict=True) if found is None
    ]:
        names = ", ".join(dict.fromkeys(map(own_name, idle)))
        detail = f"no gradient reaches {names}. What is never used still counts as parameters, and stops DDP."
        return Check("Gradients", "warning", detail)
    return Check("Gradients", "passed", "every parameter gets a finite gradient.")


def own_name(name: str) -> str:
    """A parameter's name in the user's module, without the mixer's prefix."""
    return name.split(".", 2)[2] if name.startswith("mixers.") else name


@torch.no_grad()
def unmoved_by(specimen: Specimen, others: slice, training: bool) -> bool:
    """Whether the samples outside `others` keep their output when those inside are replaced."""
    grid, changed = specimen.grid(), specimen.grid()
    changed[others] = 2 * specimen.grid(seed=1)[others] + 1
    outputs, state = [], copy.deepcopy(specimen.operator.state_dict())
    for inputs in grid, changed:
        specimen.operator.load_state_dict(state)  # a pass in training may move its buffers
        with specimen.seeded():
            outputs.append(specimen.run(inputs, training=training))
        outputs[-1][others] = 0
    return specimen.agree(*outputs)


def sample_check(specimen: Specimen) -> Check:
    # Each end, since a recurrence along the batch leaves the first sample alone.
    def apart(training: bool) -> bool:
        return all(unmoved_by(specimen, others, training) for others in (slice(1, None), slice(None, -1)))

    return judge_samples(apart, "output", "they need batch_first=True, since inputs are [batch, tokens, dim]")


def judge_samples(apart: Callable[..., bool], watched: str, advice: str) -> Check:
    """The Samples check.

    `apart(training)` says whether a sample's `watched` ignores the rest of its batch.
    """
    if not apart(training=False):
        detail = (
            f"a sample's {watched} depends on the other samples of its batch. If it takes a maximum, mean or "
            "norm over the whole batch, take one for each sample. If it has PyTorch's attention or recurrent "
            f"layers, {advice}."
        )
        return Check("Samples", "failed", detail)
    if not apart(training=True):
        detail = (
            "in training, samples affect each other, as under BatchNorm. "
            "Its results then depend on trainer.accumulate and the number of devices."
        )
        return Check("Samples", "warning", detail)
    return Check("Samples", "passed", "samples stay apart.")


@torch.no_grad()
def repeat_check(specimen: Specimen) -> Check:
    grid = specimen.grid()
    first = specimen.run(grid)
    if not specimen.agree(specimen.run(grid), first):
        detail = "evaluation is random: one input gives two outputs. Does its dropout follow self.training?"
        return Check("Repeats", "failed", detail)
    # A run is tested, resumed and scored again from its state_dict.
    restored = specimen.started(1).to(specimen.device)
    restored.load_state_dict(specimen.operator.state_dict())
    if not specimen.agree(specimen.run(grid, operator=restored), first):
        detail = (
            "its state_dict does not restore it. Keep random tensors with register_buffer, as persistent."
        )
        return Check("Repeats", "failed", detail)
    return Check("Repeats", "passed", "evaluation repeats, also from stored weights.")


class Draws(TorchDispatchMode):
    """Keeps what each of torch's random operators drew."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        random = torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor)
        if random and result.is_floating_point() and len(result.unique()) > 2:  # fewer may agree by chance
            self.drawn.append(result.clone())
        return result


def seed_check(specimen: Specimen) -> Check:
    def start(seed: int) -> tuple[dict[str, Tensor], list[Tensor]]:
        with specimen.seeded():
            operator, draws = specimen.started(seed), Draws()
            torch.manual_seed(seed)
            with draws:
                specimen.arm(operator.dim, operator.num_heads)
        return tensors_of(operator), draws.drawn

    (first, drawn), (again, _), (other, drawn_anew) = map(start, (0, 0, 1))
    fix = "Draw from torch's global generator, and do not seed it."
    if loose := [own_name(name) for name in first if not torch.equal(first[name], again[name])]:
        return Check("Seed", "failed", f"its start ignores the seed: one seed gives two {loose[0]}. {fix}")
    if any(map(torch.equal, drawn, drawn_anew)):
        return Check("Seed", "failed", f"its start ignores the seed: two seeds draw the same numbers. {fix}")
    varied = any(len(value.unique()) > 2 for value in first.values())
    if varied and all(torch.equal(first[name], other[name]) for name in first):
        return Check("Seed", "warning", f"every seed gives it the same start. If that is not meant: {fix}")
    return Check("Seed", "passed", "the seed fixes its start.")


def tensors_of(operator: nn.Module) -> dict[str, Tensor]:
    return dict([*operator.named_parameters(), *operator.named_buffers()])


def flops_check(specimen: Specimen) -> Check:
    operator, shape = specimen.operator, (specimen.bands, specimen.patches, specimen.patch_grid)
    with specimen.precision():
        counted, unseen = operator.counted_flops(*shape)
        stated, source = operator.flops(*shape), flops_source(operator, *shape)
    formula, is_mixer = own_formula(operator), isinstance(operator, Mixer)
    too_far = stated < (1 - FLOPS_TOLERANCE) * counted or (
        stated > (1 + FLOPS_TOLERANCE) * counted and not unseen
    )
    figures = (
        f"{stated:,} FLOPs for {specimen.bands} bands and {specimen.patches} patches, "
        f"but PyTorch counts {counted:,}"
    )
    if too_far and formula:
        # A mixer may be a library's, whose flops() counts multiplications and cannot be mended.
        gives = "states" if formula == "flops" else "leads to"
        detail = f"{formula}() {gives} {figures}. A multiply-add is 2, and CLS tokens count."
        return Check(
            "FLOPs", "warning" if is_mixer else "failed", f"{detail} Mend {formula}(), or delete it."
        )
    if unseen:
        detail = f"PyTorch's counter cannot see the work of {', '.join(unseen)}"
        if source == "stated":
            return Check("FLOPs", "unverified", f"{detail}, so its FLOPs are as {formula}() states them.")
        return Check("FLOPs", "unverified", f"{detail}. To state its FLOPs, {formula_to_write(operator)}.")
    detail = "PyTorch's counter sees all its FLOPs."
    if too_far:
        detail += (
            f" The formula that it inherits gives {figures}, which is what reports use. "
            f"To correct the formula, {formula_to_write(operator)}."
        )
    return Check("FLOPs", "passed", detail)


def formula_to_write(operator: nn.Module) -> str:
    if isinstance(operator, Mixer):
        return "give it a method flops(self, tokens), for one sequence, with a multiply-add as 2"
    ways = {
        "attended_pairs": "attended_pairs(self, bands, patches, patch_grid) for a head's query-key pairs",
        "fusion_flops": "fusion_flops(self, rows, columns) for its fusion",
        "flops": "flops(self, bands, patches, patch_grid) for all the work on one sample",
    }
    return "write " + ", or ".join(ways[name] for name in FORMULAS if hasattr(operator, name))


@torch.no_grad()
def blind_axes(specimen: Specimen) -> list[str]:
    """The axes along which the operator ignores order: permuting the tokens only permutes their outputs."""
    if specimen.architecture.positions == "absolute":
        return []

    def run(grid: Tensor) -> Tensor:
        with specimen.seeded():
            return specimen.run(grid)

    grid, blind = specimen.grid(), []
    for name, axis in AXES.items():
        order = torch.arange(grid.shape[axis], device=grid.device)
        if len(order) < SHORTEST_ORDER:
            continue
        order[1:] = order[1:].roll(1)
        order[1:3] = order[1:3].flip(0)  # so that neighbours change too
        if specimen.agree(run(grid.index_select(axis, order)), run(grid).index_select(axis, order)):
            blind.append(name)
    return blind


def position_check(specimen: Specimen, baseline: str, baseline_blind: list[str]) -> Check:
    blind = blind_axes(specimen)
    if not blind:
        short = [name for name, axis in AXES.items() if specimen.grid().shape[axis] < SHORTEST_ORDER]
        if len(short) == len(AXES):
            return Check("Positions", "not applicable", "the grid is too small to have an order.")
        ordered = " and of ".join(name for name in AXES if name not in short)
        return Check("Positions", "passed", f"it sees the order of {ordered}.")
    if handicaps := [axis for axis in blind if axis not in baseline_blind]:
        remedy = (
            "write forward(self, x, rotate), and apply rotate to queries and keys [batch, heads, tokens, d]"
            if isinstance(specimen.operator, Mixer)
            else "define rotary_widths, and apply `rope` to queries and keys"
        )
        detail = (
            f"it is blind to the order of {' and '.join(handicaps)}, which {baseline} sees. For the shipped "
            f"arms' rotary positions, {remedy}. model.positions=absolute is no neutral remedy: it takes "
            "those from every arm, and lowers the accuracy of full on data=recall from 1.00 to 0.64."
        )
        return Check("Positions", "warning", detail)
    return Check("Positions", "passed", f"it sees every order that {baseline} sees.")
