"""The checks of a user's operator: its shapes, its soundness, its stated FLOPs and its positions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from ablations.models.attention import FORMULAS, flops_source, is_shipped, own_formula
from ablations.models.attention.mixer import Mixer, auxiliary_loss_error, is_loss
from ablations.models.attention.signatures import OperatorError
from ablations.models.counting import FLOPS_TOLERANCE
from ablations.operators.soundness import counted_flops_check, soundness_checks
from ablations.operators.under_test import OperatorUnderTest
from ablations.store.study import Check

AXES = {"bands": 1, "patches": 2}
SHORTEST_ORDER = 4  # tokens along an axis, CLS included


def check_operator(subject: OperatorUnderTest, baseline: str, baseline_blind: list[str]) -> list[Check]:
    """Run all checks of a user's operator. An exception of its own passes, with its traceback."""
    try:
        subject.mixed(subject.grid())
        subject.run(operator := subject.build(0), subject.batch(), training=True)
        refuse_kept_loss(operator)
    except OperatorError as error:
        return [Check("Shapes", "failed", str(error))]
    except Exception as error:
        error.add_note(f"This was in the checks, on {subject.bands} bands and {subject.patches} patches.")
        raise
    name = operator.built_as if isinstance(operator, Mixer) else "it"
    checks = [Check("Shapes", "passed", f"{name} keeps the grid's shape."), *soundness_checks(subject)]
    if any(check.outcome == "failed" for check in checks):
        return checks
    return [*checks, flops_check(subject), position_check(subject, baseline, baseline_blind)]


def refuse_kept_loss(operator: nn.Module) -> None:
    for module in operator.modules():
        for name, value in vars(module).items():
            if ("loss" in name or "aux" in name) and is_loss(value):
                raise auxiliary_loss_error(f"{type(module).__name__} keeps a value as self.{name}")


@torch.no_grad()
def size_checks(subject: OperatorUnderTest, bands: int) -> Iterator[Check]:
    """Fail if the operator, which takes the checks' small grid, cannot take this many bands."""
    large = replace(subject, bands=bands, samples=1)
    try:
        large.run(subject.operator, large.batch())
    except Exception as error:
        detail = (
            f"this run would give it {bands} bands and {large.patches} patches, each with a CLS token, "
            f"and there it raises {type(error).__name__}: {error}"
        )
        yield Check("Shapes", "failed", detail)


def flops_check(subject: OperatorUnderTest) -> Check:
    operator, shape = subject.operator, (subject.bands, subject.patches, subject.patch_grid)
    with subject.running():
        counted, unseen = operator.counted_flops(*shape)
        stated, source = operator.flops(*shape), flops_source(operator, *shape)
    formula, is_mixer = own_formula(operator), isinstance(operator, Mixer)
    too_far = stated < (1 - FLOPS_TOLERANCE) * counted or (
        stated > (1 + FLOPS_TOLERANCE) * counted and not unseen
    )
    figures = (
        f"{stated:,} FLOPs for {subject.bands} bands and {subject.patches} patches, "
        f"but PyTorch counts {counted:,}"
    )
    if too_far and formula:
        # A mixer may be a library's, whose flops() counts multiplications and cannot be mended.
        gives = "states" if formula == "flops" else "leads to"
        detail = f"{formula}() {gives} {figures}. A multiply-add is 2, and CLS tokens count."
        return Check(
            "FLOPs", "warning" if is_mixer else "failed", f"{detail} Mend {formula}(), or delete it."
        )
    check = counted_flops_check(unseen, formula if source == "stated" else None, formula_to_write(operator))
    if too_far and not unseen:
        inherited = f"The formula that it inherits gives {figures}, which is what reports use."
        fix = f"To correct the formula, {formula_to_write(operator)}."
        return replace(check, detail=f"{check.detail} {inherited} {fix}")
    return check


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
def blind_axes(subject: OperatorUnderTest) -> list[str]:
    """The axes along which the operator ignores order: permuting the tokens only permutes their outputs."""
    if subject.architecture.positions == "absolute":
        return []

    grid, blind = subject.grid(), []
    for name, axis in AXES.items():
        order = torch.arange(grid.shape[axis], device=grid.device)
        if len(order) < SHORTEST_ORDER:
            continue
        order[1:] = order[1:].roll(1)
        order[1:3] = order[1:3].flip(0)  # so that neighbours change too
        if subject.agree(
            subject.mixed(grid.index_select(axis, order)), subject.mixed(grid).index_select(axis, order)
        ):
            blind.append(name)
    return blind


def position_check(subject: OperatorUnderTest, baseline: str, baseline_blind: list[str]) -> Check:
    blind = blind_axes(subject)
    if not blind:
        short = [name for name, axis in AXES.items() if subject.grid().shape[axis] < SHORTEST_ORDER]
        if len(short) == len(AXES):
            return Check("Positions", "not applicable", "the grid is too small to have an order.")
        ordered = " and of ".join(name for name in AXES if name not in short)
        return Check("Positions", "passed", f"it sees the order of {ordered}.")
    if handicaps := [axis for axis in blind if axis not in baseline_blind]:
        detail = f"it is blind to the order of {' and '.join(handicaps)}, which {baseline} sees."
        return Check("Positions", "warning", f"{detail} {position_remedies(subject)}")
    return Check("Positions", "passed", f"it sees every order that {baseline} sees.")


def position_remedies(subject: OperatorUnderTest) -> str:
    rotary = (
        "write forward(self, x, rotate), and apply rotate to queries and keys [batch, heads, tokens, d]"
        if isinstance(subject.operator, Mixer)
        else "define rotary_widths, and apply `rope` to queries and keys"
    )
    return (
        f"For the shipped arms' rotary positions, {rotary}. Or set model.positions=absolute, which adds "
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
    for label, subject in arms.items():
        handicaps = (
            (axis, rival)
            for axis in blind[label]
            for rival in rotary
            if axis not in blind[rival] and mixes_along(subject, AXES[axis])
        )
        if not is_shipped(subject.operator) and (found := next(handicaps, None)):
            detail = (
                f"{label} is blind to the order of {found[0]}, which {found[1]} sees, so a verdict would "
                f"measure positions and not the operator. {position_remedies(subject)} If this is the "
                "comparison that you want, say so with plan.varies=[attn,model.positions]."
            )
            yield Check("Positions", "failed", detail)
