"""The checks of any user's model, be it one operator or a whole network, over a function f(model, batch).

A check is a function from the model under test to a finding. To add one, list it in `MODEL_CHECKS`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ablations.console import listing
from ablations.models.initialisation import derive_seed, digests, perturb
from ablations.store.study import Check, Outcome
from ablations.training.batches import Batch, cloned
from ablations.training.randomness import seeded

Finding = tuple[Outcome, str]

DRAW = "Draw from the global generators of torch, NumPy or random, and do not seed them."


class ModelUnderTest(ABC):
    """How to build a model, and to run it on a few samples."""

    device: torch.device
    in_bf16: bool  # only on a GPU, where some kernels insist on it
    gpu_tolerance = 1e-3
    restoring_seed = 0  # of the model into which stored weights are loaded

    @abstractmethod
    def build(self, seed: int) -> nn.Module:
        """The model at its initialisation, on the device."""

    @abstractmethod
    def batch(self, index: int = 0) -> Batch:
        """One of two batches with different samples. A gradient must reach any field that requires one."""

    @abstractmethod
    def f(self, model: nn.Module, batch: Batch) -> Tensor:
        """The output that the checks compare, [B,...]."""

    @abstractmethod
    def ignored_seed(self) -> str | None:
        """Describe any further way in which a run would not follow its seed."""

    @contextmanager
    def running(self, seed: int = 0) -> Iterator[None]:
        """Seed a block and set its precision, so that passes in two such blocks get the same dropout."""
        with (
            seeded(derive_seed("checks", seed), self.device),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    def run(self, model: nn.Module, batch: Batch, *, training: bool = False, seed: int = 0) -> Tensor:
        """`f` on a copy of the batch. Without gradients, it also undoes what training moves in the model."""
        state = copy.deepcopy(model.state_dict()) if training and not torch.is_grad_enabled() else None
        with self.running(seed):
            output = self.f(model.train(training), cloned(batch))
        if state:
            model.load_state_dict(state)
        return output

    @torch.no_grad()
    def perturbed(self) -> nn.Module:
        """The model with noise on its weights, since a gate that is initialised to 0 would hide a fault."""
        perturb(model := self.build(0))
        return model if self.run(model, self.batch()).isfinite().all() else self.build(0)

    def agree(self, first: Tensor, second: Tensor) -> bool:
        tolerance = self.gpu_tolerance if self.device.type == "cuda" else 1e-5
        first, second = (values.float().nan_to_num(0, 0, 0) for values in (first, second))
        return not second.numel() or bool((first - second).abs().max() <= tolerance * second.abs().max())

    def keeps_samples_apart(self, model: nn.Module, training: bool) -> bool | None:
        """Whether a sample's output ignores the rest of its batch. None if that cannot be measured."""
        batch, others = self.batch(0), self.batch(1)
        if all(torch.equal(batch[name], others[name]) for name in batch):
            return None
        # Each end, since a recurrence along the batch leaves the first sample alone.
        first = {name: torch.cat([batch[name][:1], others[name][1:]]) for name in batch}
        last = {name: torch.cat([others[name][:-1], batch[name][-1:]]) for name in batch}
        usual, at_first, at_last = (self.run(model, one, training=training) for one in (batch, first, last))
        return self.agree(at_first[0], usual[0]) and self.agree(at_last[-1], usual[-1])

    @torch.no_grad()
    def mixes_samples(self) -> bool:
        return self.keeps_samples_apart(self.perturbed(), training=True) is False

    def run_checks(self, **suite: Callable[[Any], Finding]) -> list[Check]:
        """Run checks up to the first that fails, since each relies on those before it."""
        checks = []
        for name, measure in suite.items():
            checks.append(Check(name, *measure(self)))
            if checks[-1].outcome == "failed":
                break
        return checks


def gradient_check(subject: ModelUnderTest) -> Finding:
    model, batch = subject.build(0), subject.batch()
    wanted = {name: one for name, one in (*batch.items(), *model.named_parameters()) if one.requires_grad}
    output = subject.run(model, batch, training=True)
    if not output.requires_grad:
        return "failed", "it has no gradient. Is it detached, or taken of an argmax?"
    output.sum().backward()  # torch.autograd.grad would refuse a model with reentrant checkpoints
    gradients = [value.grad.to_dense() for value in wanted.values() if value.grad is not None]
    if not all(values.isfinite().all() for values in (output, *gradients)):
        return "failed", "its output or its gradients are not finite."
    if idle := list(dict.fromkeys(users_name(name) for name, value in wanted.items() if value.grad is None)):
        return (
            "warning",
            f"no gradient reaches {listing(idle, 4)}. Unused parameters still count, and stop DDP.",
        )
    return "passed", "every parameter gets a finite gradient."


def users_name(name: str) -> str:
    """A parameter's name without a mixer's prefix."""
    return name.split(".", 2)[-1] if name.startswith("mixers.") else name


@torch.no_grad()
def seed_check(subject: ModelUnderTest) -> Finding:
    model, again, batch = subject.build(0), subject.build(0), subject.batch()
    initial = digests(model)
    if set(again.parameters()) & set(model.parameters()):
        detail = "it returns parameters that it returned before, so a run would go on from the last."
        return "failed", f"{detail} Build the whole model anew each time."
    unseeded = [users_name(name) for name, value in digests(again).items() if initial.get(name) != value]
    if unseeded or not subject.agree(subject.run(model, batch), subject.run(again, batch)):
        what = unseeded[0] if unseeded else "outputs"
        return "failed", f"its initialisation ignores the seed: one seed gives two {what}. {DRAW}"
    if not subject.agree(*(subject.run(model, batch, training=True) for _ in range(2))):
        detail = "one seed and one state_dict train in two ways, so a resumed run would end elsewhere."
        return "failed", f"{detail} {DRAW} Keep what changes in buffers."
    if ignored := subject.ignored_seed():
        return "failed", ignored
    if any(map(looks_random, model.parameters())) and digests(subject.build(1)) == initial:
        return "warning", f"every seed gives one initialisation. If that is not meant: {DRAW}"
    return "passed", "the seed fixes its initialisation and its training."


def looks_random(values: Tensor) -> bool:
    """Whether a tensor has too many different values to equal another draw by chance."""
    return len(set(values.to_dense().flatten()[:4096].tolist())) > 2


@torch.no_grad()
def repeat_check(subject: ModelUnderTest) -> Finding:
    model, batch = subject.perturbed(), subject.batch()
    first = subject.run(model, batch)
    if not subject.agree(subject.run(model, batch, seed=1), first):
        return "failed", (
            "evaluation is random: one input gives two outputs. Does its dropout follow self.training? Noise "
            "that is meant belongs in the data, where held-out samples keep theirs."
        )
    # A run is tested, resumed and scored again from its state_dict.
    restored = subject.build(subject.restoring_seed)
    restored.load_state_dict(model.state_dict())
    if not subject.agree(subject.run(restored, batch), first):
        return "failed", "its state_dict does not restore it. Keep random tensors with register_buffer."
    return "passed", "evaluation repeats, also from stored weights."


@torch.no_grad()
def sample_check(subject: ModelUnderTest) -> Finding:
    model = subject.perturbed()
    if (in_evaluation := subject.keeps_samples_apart(model, training=False)) is False:
        return "failed", (
            "a sample's result depends on the other samples of its batch. If it takes a maximum, mean or "
            "norm over the whole batch, take one for each sample. PyTorch's attention and recurrent layers "
            "need batch_first=True. Padding must be masked, and a count must be that of the scored positions."
        )
    if (in_training := subject.keeps_samples_apart(model, training=True)) is False:
        detail = "in training, samples affect each other, as under BatchNorm."
        return "warning", f"{detail} Its results then depend on trainer.accumulate and the number of devices."
    if None in (in_evaluation, in_training):
        return "unverified", "the samples are all alike, or noise hides what they do."
    return "passed", "samples stay apart."


MODEL_CHECKS = {
    "Gradients": gradient_check,
    "Seed": seed_check,
    "Repeats": repeat_check,
    "Samples": sample_check,
}


def judge_flops(unseen: list[str], stated_by: str | None, how_to_state: str) -> Finding:
    """The finding of the FLOPs check. `stated_by` names a formula that reports use in place of the count."""
    detail = f"PyTorch's counter cannot see the work of {', '.join(unseen)}. " if unseen else ""
    if stated_by:
        return "unverified", f"{detail}Its FLOPs are as {stated_by}() states them."
    if unseen:
        return "unverified", f"{detail}To state its FLOPs, {how_to_state}."
    return "passed", "PyTorch's counter sees all its FLOPs."
