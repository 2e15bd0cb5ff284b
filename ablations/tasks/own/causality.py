"""Does an arm see the future? Change the end of each sequence, and watch what it gives before that."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ablations.store.study import Check
from ablations.tasks.own.module import OwnModule
from ablations.tasks.own.samples import TEXT
from ablations.tasks.own.specimen import Specimen
from ablations.training.batches import Batch

SHORTEST = 4  # positions


class Foresight(NamedTuple):
    """What one arm's early positions depend on."""

    check: Check  # of this arm alone
    seen: frozenset[tuple[str, str]] = frozenset()  # what moved, and the field that was changed

    @property
    def measured(self) -> bool:
        return self.check.outcome in ("passed", "warning")


@torch.no_grad()
def foresight(specimen: Specimen) -> Foresight:
    """Measure which later positions move the early ones, in eval mode, which gives the scores."""
    module, batch = specimen.scrambled(specimen.module()), specimen.batch()
    losses, outputs = watched(specimen, module, batch)
    if losses.ndim == 1 or (length := losses.shape[1]) < SHORTEST:
        detail = "this takes a loss for each position of a sequence, [B,T]."
        return Foresight(Check("Causality", "not applicable", detail))
    seen, measured = set(), False
    for field, cut, surplus, changed in changed_ends(batch, length):
        new_losses, new_outputs = watched(specimen, module, changed)
        early = slice(None), slice(cut - surplus)
        measured |= bool(losses[early].any()) or outputs is not None
        if not specimen.agree(new_losses[early], losses[early]):
            seen.add(("losses", field))
        # Where one field holds inputs and targets, only the outputs show a look at the very next position.
        if (
            outputs is not None
            and new_outputs is not None
            and not specimen.agree(new_outputs[:, :cut], outputs[:, :cut])
        ):
            seen.add(("outputs", field))
    if seen:
        detail = (
            f"{worded(min(seen))}. That is right for a model that looks both ways, and wrong for one that "
            "predicts the next token."
        )
        return Foresight(Check("Causality", "warning", detail), frozenset(seen))
    if not measured:
        detail = (
            f"no field of its samples has {length} positions that differ, or its early losses are all zero."
        )
        return Foresight(Check("Causality", "unverified", detail))
    return Foresight(Check("Causality", "passed", "early positions do not depend on later ones."))


def changed_ends(batch: Batch, length: int) -> Iterator[tuple[str, int, int, Batch]]:
    """Yield copies of the batch in which one field ends as other samples do.

    Each comes with the field, the position of the cut, and the field's surplus of positions. A field with one
    position more than the loss holds both the inputs and the targets.
    """
    # Neighbouring cuts, since attention within chunks may end at one. An early one, in case of padding.
    cuts = {max(length // 8, 2), length // 2, length // 2 + 1}
    for field, values in batch.items():
        axes = [axis for axis in range(1, values.ndim) if values.shape[axis] in (length, length + 1)]
        for axis in () if field.endswith(TEXT) else axes[:1]:
            for cut in cuts:
                start, _ = values.tensor_split([cut], axis)
                changed = torch.cat([start, values.roll(1, 0).tensor_split([cut], axis)[1]], axis)
                if not torch.equal(changed, values):
                    yield field, cut, values.shape[axis] - length, batch | {field: changed}


def watched(specimen: Specimen, module: OwnModule, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The losses, and the model's own output if that is clearly [B,T,features]."""
    outputs: list[Tensor] = []

    def keep(network: object, inputs: object, output: object) -> None:
        outputs.extend(
            leaf.clone() for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.ndim == 3
        )

    with module.network.register_forward_hook(keep):
        losses = specimen.losses(module, batch)
    lengths = (losses.shape[-1], losses.shape[-1] + 1)
    fitting = (
        one
        for one in outputs
        if len(one) == len(losses) and one.shape[1] in lengths and one.shape[2] not in lengths
    )
    return losses, next(fitting, None)


def worded(seen: tuple[str, str]) -> str:
    return "its early {} depend on later positions of {}".format(*seen)


def causality_checks(arms: Mapping[str, Foresight]) -> Iterator[Check]:
    """The Causality check of each arm. It fails if the arm sees later positions that another does not."""
    measured = {label: arm.seen for label, arm in arms.items() if arm.measured}
    for label, seen in measured.items():
        for other, theirs in measured.items():
            # Arms may return other things from forward, so outputs count only beside an arm that is causal.
            if more := {one for one in seen - theirs if one[0] == "losses" or not theirs}:
                detail = (
                    f"{label} sees the future, and {other} does not: {worded(min(more))}. Is its mask right?"
                )
                yield Check("Causality", "failed", detail)
                break
    if measured and (blind := [label for label in arms if label not in measured]):
        yield Check("Causality", "unverified", f"{blind[0]}: {arms[blind[0]].check.detail}")
