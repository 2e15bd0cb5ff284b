"""The causality check: perturb later tokens, and test whether earlier outputs change.

Gradients could not show this, since a choice of tokens or blocks has none.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ablations.store.study import Check, Outcome
from ablations.tasks.own.samples import tensors_of
from ablations.tasks.own.under_test import SAMPLES, OwnUnderTest, Watching
from ablations.training.batches import Batch

MIN_LENGTH = 4  # positions
LAYOUTS = {2: [(0, 1)], 3: [(0, 1), (1, 0), (0, 2)]}  # where an output may have its samples and positions
TRIALS = 16  # sequences for each cut, since one change need not flip a choice
CPU_SECONDS, MIN_CUTS = 4.0, 8  # a large model gets as many cuts as fit the time, and at least this many
IF_MEANT = "If the task lets a model look both ways, set own.allow_lookahead=true."


class Lookahead(NamedTuple):
    """What one arm's early positions depend on."""

    outcome: Outcome  # of this arm alone
    detail: str
    seen: Mapping[tuple[str, bool], str] = {}  # a field, and whether in training -> the finding in words


class Pass(NamedTuple):
    losses: Tensor  # [B,T], where T is 0 if they have no positions
    outputs: list[Tensor]  # that may be sequences, the likeliest first


class Sequence(NamedTuple):
    """A field of the batch, and its axis of positions."""

    name: str
    axis: int
    length: int

    def fits(self, values: Tensor) -> bool:
        """Whether a tensor is [B,T,...] with these positions. The last token may be only a target."""
        return len(values) == SAMPLES and self.length - values.shape[1] in (0, 1)

    def outputs(self, found: Pass) -> list[Tensor]:
        """The first output that has these positions, as [B,T,...] in each way that its shape allows."""
        for output in found.outputs:
            views = [output.movedim(axes, (0, 1)) for axes in LAYOUTS[output.ndim]]
            if output.ndim == 2 and len(output) % SAMPLES == 0:  # samples and positions may share an axis
                views += output.unflatten(0, (SAMPLES, -1)), output.unflatten(0, (-1, SAMPLES)).swapaxes(0, 1)
            if fitting := list(filter(self.fits, views)):
                return fitting
        return []


class Trials:
    def __init__(self, subject: OwnUnderTest) -> None:
        self.subject, self.model = subject, subject.perturbed()
        self.generator = torch.Generator().manual_seed(0)
        self.comparisons = Counter[bool]()  # by whether they were valid

    def run(self, batch: Batch, training: bool) -> Pass:
        returned: list[Tensor] = []

        def keep(model: object, inputs: object, output: object) -> None:
            tensors = filter(torch.is_tensor, tree_leaves(output))
            returned.extend(one.clone() for one in tensors if one.is_floating_point())

        hook = nn.Module.register_forward_hook(self.model, keep)  # a scripted module hides this method
        # What BatchNorm's statistics carry is the subject of the Samples check.
        with hook, Watching(batch_statistics=False) as watching:
            losses = self.subject.run(self.model, batch, training=training)
        has_positions = losses.ndim == 2 and len(losses) == SAMPLES
        losses = losses if has_positions else torch.empty(SAMPLES, 0)
        logits = [one for one in watching.logits if one.ndim in (2, 3)]
        if logits and all(one.shape[:-1] == (SAMPLES,) for one in logits):  # a classifier may read all
            return Pass(losses, [])
        matrices = [one for one in returned if one.ndim == 2 and not has_positions]
        return Pass(losses, [*(one for one in returned if one.ndim == 3), *logits, *matrices])

    def changed(self, batch: Batch, sequence: Sequence, cuts: Tensor) -> Batch:
        """The batch with values from elsewhere in the field, from each sample's cut on."""
        values = new = batch[sequence.name]
        for shift in range(1, 5):  # again wherever a value has been replaced by its like
            order = torch.randperm(sequence.length, generator=self.generator).to(values.device)
            new = new.where(new != values, values.roll(shift, 0).index_select(sequence.axis, order))
        return batch | {sequence.name: values.where(before(cuts, values, sequence.axis), new)}

    def moved(self, sequence: Sequence, usual: Pass, changed: Pass, cuts: Tensor) -> str | None:
        """What differs before the cuts: the losses, only the outputs, or nothing."""

        def differ(old: Tensor, new: Tensor, ends: Tensor) -> bool:
            valid = old.shape == new.shape and torch.equal(new.isnan(), old.isnan())  # a NaN passes any mask
            self.comparisons[valid] += 1
            if not valid:
                return False
            early = before(ends, old, axis=1)
            return not self.subject.agree(new.where(early, 0), old.where(early, 0))

        in_losses, old, new = False, usual.losses, changed.losses
        if sequence.fits(old) and sequence.fits(new):  # one more position holds their targets
            in_losses = differ(old, new, cuts - (sequence.length - old.shape[1]))
        pairs = zip(sequence.outputs(usual), sequence.outputs(changed), strict=False)
        if (in_outputs := [differ(*pair, cuts) for pair in pairs]) and not all(in_outputs):
            return None
        return "losses" if in_losses else "outputs" if in_outputs else None

    def modes(self, batch: Batch, sequence: Sequence) -> list[tuple[bool, ...]]:
        """The values of `training` in which the field acts, in one group where they compute the same."""
        other, end = self.changed(batch, sequence, torch.tensor([0])), torch.tensor([sequence.length])
        evaluated, trained = ([self.run(one, mode) for one in (batch, other)] for mode in (False, True))
        if not any(self.moved(sequence, one, two, end) for one, two in (evaluated, trained)):
            return []
        differ = any(self.moved(sequence, *pair, end) for pair in zip(evaluated, trained, strict=True))
        return [(False,), (True,)] if differ else [(False, True)]

    def search(self, batch: Batch, sequence: Sequence, training: bool, seconds: float) -> tuple[str, int]:
        """What the first leak moves, or "", and how many different cuts were tried."""
        length, tried, deadline = sequence.length, set[int](), time.thread_time() + seconds
        has_samples = SAMPLES in batch[sequence.name].shape[: 1 if sequence.axis else 2]
        # Only in evaluation are samples known to stay apart, so that each can have a cut of its own.
        together = SAMPLES if not training and has_samples else 1
        for _ in range(TRIALS * together // SAMPLES):
            usual = self.run(batch, training)
            # Neighbours first, since attention within chunks may end at one of them, and then both ends.
            order = [length // 2, length // 2 + 1, 1, length - 1]
            order += (1 + torch.randperm(length - 1, generator=self.generator)).tolist()
            for cuts in torch.tensor(order + order[: -len(order) % together]).view(-1, together):
                if len(tried) >= min(MIN_CUTS, length - 1) and time.thread_time() > deadline:
                    return "", len(tried)
                tried.update(cuts.tolist())
                changed = self.run(self.changed(batch, sequence, cuts), training)
                if what := self.moved(sequence, usual, changed, cuts):
                    return what, len(tried)
            batch = self.changed(batch, sequence, torch.tensor([0]))
        return "", len(tried)


def before(cuts: Tensor, values: Tensor, axis: int) -> Tensor:
    """Where `values` lie before the cuts along an axis. `cuts` is [B], or [1] for all samples."""
    positions = torch.arange(values.shape[axis]).view(-1, *[1] * (values.ndim - axis - 1))
    if len(cuts) > 1:
        cuts = cuts.view(-1, *[1] * (values.ndim - 1 - (not axis)))  # samples come first, or after positions
    return (positions < cuts).to(values.device)


@torch.no_grad()
def measure_lookahead(subject: OwnUnderTest) -> Lookahead:
    trials, batch = Trials(subject), least_padded(subject)
    usual = trials.run(batch, training=False)
    if not (sequences := list(sequences_of(batch, usual))):
        detail = "neither its output nor its loss has the positions of a field of its samples."
        has_positions = any(one.ndim == 3 for one in usual.outputs)
        return Lookahead("unverified" if has_positions else "not applicable", detail)

    searches = [(sequence, modes) for sequence in sequences for modes in trials.modes(batch, sequence)]
    seen, coverage = dict[tuple[str, bool], str](), ""
    for sequence, modes in searches:
        what, cuts = trials.search(batch, sequence, modes[0], CPU_SECONDS / len(searches))
        words = f"{'in training, ' * modes[0]}its early {what} depend on later positions of {sequence.name}"
        seen |= {(sequence.name, training): words for training in modes if what}
        if cuts < sequence.length - 1:
            coverage = f", at the {cuts} of {sequence.length - 1} cuts tried"
    if seen:
        advice = "That is right for a model that looks both ways, and wrong for next-token prediction."
        return Lookahead("warning", f"{seen[min(seen)]}. {advice}", seen)
    if trials.comparisons[False] >= trials.comparisons[True]:
        return Lookahead("unverified", "it gives NaN once its tokens are reordered.")
    if not any((batch[one.name] != batch[one.name].roll(1, one.axis)).any() for one in sequences):
        return Lookahead("unverified", "its samples are the same at all positions.")
    return Lookahead("passed", f"early positions do not depend on later ones{coverage}.")


def least_padded(subject: OwnUnderTest) -> Batch:
    """The most varied of some training samples. Under `collate` just one, so that none is padded."""

    def variety(index: int) -> tuple[int, int]:
        fields = [value.real.flatten() for value in tensors_of(subject.samples([index])).values()]
        return sum(map(len, fields)), sum(int((values[1:] != values[:-1]).sum()) for values in fields)

    ranked = sorted(subject.indices(8 * SAMPLES), key=variety, reverse=True)
    return subject.samples(ranked[:1] * SAMPLES if subject.functions.has("collate") else ranked[:SAMPLES])


def sequences_of(batch: Batch, found: Pass) -> Iterator[Sequence]:
    """The fields that have the positions of the losses or of an output. A padding mask holds no tokens."""
    for name, values in tensors_of(batch).items():
        axes = [Sequence(name, axis, size) for axis, size in enumerate(values.shape) if size >= MIN_LENGTH]
        axes = [one for one in axes if one.axis or one.length != SAMPLES]
        fitting = [one for one in axes if one.fits(found.losses)]
        fitting += [one for one in axes[:1] if one.outputs(found)]
        if fitting and not ("mask" in name and len(values.unique()) <= 2):
            yield fitting[0]


def causality_checks(arms: Mapping[str, Lookahead]) -> Iterator[Check]:
    """The Causality check of each arm. It fails if the arm sees later positions that another does not."""
    measured = {label: arm.seen for label, arm in arms.items() if arm.outcome in ("passed", "warning")}
    for label, seen in measured.items():
        if other := next((other for other in measured if seen.keys() - measured[other].keys()), None):
            leak = seen[min(seen.keys() - measured[other].keys())]
            detail = f"{label} sees the future, and {other} does not: {leak}. Is its mask right?"
            yield Check("Causality", "failed", f"{detail} {IF_MEANT}")
    if measured and (blind := [label for label in arms if label not in measured]):
        yield Check("Causality", "unverified", f"{blind[0]}: {arms[blind[0]].detail}")
