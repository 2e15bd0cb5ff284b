"""Is a user's model sound: do its gradients arrive, does it repeat, and do its samples stay apart?"""

import copy

import torch
from torch import Tensor

from ablations.models.initialisation import digests
from ablations.operators.checks import judge_samples
from ablations.store.study import Check
from ablations.tasks.own.module import OwnModule
from ablations.tasks.own.samples import READ_TWICE, digest_of
from ablations.tasks.own.specimen import SAMPLES, Specimen
from ablations.training.batches import Batch

DRAW = "Draw from the global generators of torch, NumPy or random."


def soundness_checks(specimen: Specimen) -> list[Check]:
    module = specimen.module()
    if (start := start_check(specimen, module)).outcome == "failed":
        return [start]
    if (gradients := gradient_check(specimen, module)).outcome == "failed":
        return [gradients]
    module = specimen.scrambled(module)
    with torch.no_grad():
        if (repeats := repeat_check(specimen, module)).outcome == "failed":  # nothing else could be compared
            return [gradients, repeats]
        if (seed := training_check(specimen, module) or data_check(specimen) or start).outcome == "failed":
            return [gradients, repeats, seed]
        return [gradients, sample_check(specimen, module), repeats, seed, flops_check(specimen)]


def start_check(specimen: Specimen, module: OwnModule) -> Check:
    first, again = digests(module.network), specimen.functions.model(0)
    if set(again.parameters()) & set(module.parameters()):
        detail = "model() returns parameters that it returned before, so a run would go on from the last."
        return Check("Seed", "failed", f"{detail} Build the whole model inside it.")
    if loose := [name for name, value in digests(again).items() if first.get(name) != value]:
        return Check("Seed", "failed", f"its start ignores the seed: one seed gives two {loose[0]}. {DRAW}")
    varied = any(len(parameter.unique()) > 2 for parameter in again.parameters())
    if varied and digests(specimen.functions.model(1)) == first:
        return Check("Seed", "warning", f"every seed gives it the same start. If that is not meant: {DRAW}")
    return Check("Seed", "passed", "the seed fixes its start and its training.")


def gradient_check(specimen: Specimen, module: OwnModule) -> Check:
    trained = {name: value for name, value in module.network.named_parameters() if value.requires_grad}
    losses = specimen.losses(module, specimen.batch(), training=True)
    if not losses.requires_grad:
        return Check(
            "Gradients", "failed", "its loss has no gradient. Is it detached, or taken of an argmax?"
        )
    losses.mean().backward()  # torch.autograd.grad would refuse a model with reentrant checkpoints
    gradients = [parameter.grad for parameter in trained.values() if parameter.grad is not None]
    idle = [name for name, parameter in trained.items() if parameter.grad is None]
    module.zero_grad()
    if any(gradient.is_sparse for gradient in gradients):
        return Check("Gradients", "failed", "the optimisers take no sparse gradients. Leave out sparse=True.")
    if not all(values.isfinite().all() for values in (losses, *gradients)):
        return Check("Gradients", "failed", "its loss or its gradients are not finite.")
    if idle:
        names = ", ".join(idle[:3]) + (f" and {len(idle) - 3} more" if idle[3:] else "")
        detail = f"no gradient reaches {names}. What is never used still counts as parameters, and stops DDP."
        return Check("Gradients", "warning", detail)
    return Check("Gradients", "passed", "every parameter gets a finite gradient.")


def repeat_check(specimen: Specimen, module: OwnModule) -> Check:
    if specimen.agree(*(specimen.losses(module, specimen.batch(), seed=seed) for seed in (0, 1))):
        return Check("Repeats", "passed", "evaluation repeats.")
    return Check(
        "Repeats",
        "failed",
        "evaluation is random: one batch gives two losses. Does its dropout follow self.training? If the "
        "noise is meant, draw it in the Dataset, where held-out samples keep theirs.",
    )


def passes(specimen: Specimen, module: OwnModule, batches: list[Batch], training: bool) -> list[Tensor]:
    """The losses of each batch from one state, which a pass in training may move."""
    state, losses = copy.deepcopy(module.network.state_dict()), []
    for batch in batches:
        losses.append(specimen.losses(module, batch, training=training))
        module.network.load_state_dict(state)
    return losses


def training_check(specimen: Specimen, module: OwnModule) -> Check | None:
    if specimen.agree(*passes(specimen, module, [specimen.batch()] * 2, training=True)):
        return None
    detail = "one seed and one state_dict give two training losses, so a resumed run would end elsewhere."
    return Check("Seed", "failed", f"{detail} {DRAW} Keep what changes in buffers.")


def data_check(specimen: Specimen) -> Check | None:
    """Check that `data` gives the same samples twice. It reloads validation, which is the quickest split."""
    splits, again = specimen.splits, copy.copy(specimen.splits)
    again.sets = {"val": splits.load("val")}
    if again.digests("val", READ_TWICE) == splits.digests("val", READ_TWICE):
        return None
    detail = f"{splits.call('val')} gives other samples each time that it is called."
    return Check("Seed", "failed", f"{detail} Give its generator a fixed seed.")


def sample_check(specimen: Specimen, module: OwnModule) -> Check:
    both = specimen.batch(2 * SAMPLES)
    batch, others = ({name: value[first::2] for name, value in both.items()} for first in (0, 1))
    if digest_of(batch.values()) == digest_of(others.values()):
        return Check("Samples", "unverified", "the training samples that were tried are all alike.")

    def apart(training: bool) -> bool:
        # Each end, since a recurrence along the batch leaves the first sample alone.
        first = {name: torch.cat([batch[name][:1], others[name][1:]]) for name in batch}
        last = {name: torch.cat([others[name][:-1], batch[name][-1:]]) for name in batch}
        usual, with_first, with_last = passes(specimen, module, [batch, first, last], training)
        return specimen.agree(with_first[0], usual[0]) and specimen.agree(with_last[-1], usual[-1])

    return judge_samples(apart, "loss", "they may need batch_first=True")


def flops_check(specimen: Specimen) -> Check:
    if unseen := specimen.count.unseen:
        return Check("FLOPs", "unverified", f"PyTorch's counter cannot see the work of {', '.join(unseen)}.")
    return Check("FLOPs", "passed", "PyTorch's counter sees all its FLOPs.")
