"""The checks of any user's model, be it one operator or a whole network, over a function f(model, batch)."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ablations.models.initialisation import derive_seed, digests, scramble
from ablations.store.study import Check
from ablations.training.batches import Batch
from ablations.training.randomness import seeded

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
        """[B,...]."""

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
            output = self.f(model.train(training), {name: value.clone() for name, value in batch.items()})
        if state:
            model.load_state_dict(state)
        return output

    @torch.no_grad()
    def perturbed(self) -> nn.Module:
        """The model with noise on its weights, since a gate that starts shut would hide every mistake."""
        scramble(model := self.build(0))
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
        usual, with_first, with_last = (
            self.run(model, one, training=training) for one in (batch, first, last)
        )
        return self.agree(with_first[0], usual[0]) and self.agree(with_last[-1], usual[-1])

    @torch.no_grad()
    def mixes_samples(self) -> bool:
        return self.keeps_samples_apart(self.perturbed(), training=True) is False

    def ignored_seed(self) -> str | None:
        """Any further way in which a run would not follow its seed."""
        return None


def soundness_checks(subject: ModelUnderTest) -> list[Check]:
    """Gradients, Samples, Repeats and Seed, or the first of them to fail: each needs those before it."""
    if (gradients := gradient_check(subject)).outcome == "failed":
        return [gradients]
    with torch.no_grad():
        if (seed := seed_check(subject)).outcome == "failed":
            return [gradients, seed]
        model = subject.perturbed()
        if (repeats := repeat_check(subject, model)).outcome == "failed":
            return [gradients, repeats, seed]
        return [gradients, sample_check(subject, model), repeats, seed]


def gradient_check(subject: ModelUnderTest) -> Check:
    model, batch = subject.build(0), subject.batch()
    wanted = {
        name: value for name, value in (*batch.items(), *model.named_parameters()) if value.requires_grad
    }
    output = subject.run(model, batch, training=True)
    if not output.requires_grad:
        return Check("Gradients", "failed", "it has no gradient. Is it detached, or taken of an argmax?")
    output.sum().backward()  # torch.autograd.grad would refuse a model with reentrant checkpoints
    gradients = [value.grad.to_dense() for value in wanted.values() if value.grad is not None]
    if not all(values.isfinite().all() for values in (output, *gradients)):
        return Check("Gradients", "failed", "its output or its gradients are not finite.")
    if idle := list(dict.fromkeys(users_name(name) for name, value in wanted.items() if value.grad is None)):
        names = ", ".join(idle[:3]) + (f" and {len(idle) - 3} more" if idle[3:] else "")
        detail = f"no gradient reaches {names}. What is never used still counts as parameters, and stops DDP."
        return Check("Gradients", "warning", detail)
    return Check("Gradients", "passed", "every parameter gets a finite gradient.")


def users_name(name: str) -> str:
    """A parameter's name without a mixer's prefix."""
    return name.split(".", 2)[-1] if name.startswith("mixers.") else name


def seed_check(subject: ModelUnderTest) -> Check:
    model, again, batch = subject.build(0), subject.build(0), subject.batch()
    initial = digests(model)
    if set(again.parameters()) & set(model.parameters()):
        detail = "it returns parameters that it returned before, so a run would go on from the last."
        return Check("Seed", "failed", f"{detail} Build the whole model anew each time.")
    loose = [users_name(name) for name, value in digests(again).items() if initial.get(name) != value]
    if loose or not subject.agree(subject.run(model, batch), subject.run(again, batch)):
        detail = f"its initialisation ignores the seed: one seed gives two {[*loose, 'outputs'][0]}. {DRAW}"
        return Check("Seed", "failed", detail)
    if not subject.agree(*(subject.run(model, batch, training=True) for _ in range(2))):
        detail = "one seed and one state_dict train in two ways, so a resumed run would end elsewhere."
        return Check("Seed", "failed", f"{detail} {DRAW} Keep what changes in buffers.")
    if ignored := subject.ignored_seed():
        return Check("Seed", "failed", ignored)
    if any(map(looks_random, model.parameters())) and digests(subject.build(1)) == initial:
        return Check("Seed", "warning", f"every seed gives one initialisation. If that is not meant: {DRAW}")
    return Check("Seed", "passed", "the seed fixes its initialisation and its training.")


def looks_random(values: Tensor) -> bool:
    """Whether a tensor has too many different values to equal another draw by chance."""
    return len(set(values.to_dense().flatten()[:4096].tolist())) > 2


def repeat_check(subject: ModelUnderTest, model: nn.Module) -> Check:
    first = subject.run(model, batch := subject.batch())
    if not subject.agree(subject.run(model, batch, seed=1), first):
        detail = (
            "evaluation is random: one input gives two outputs. Does its dropout follow self.training? Noise "
            "that is meant belongs in the data, where held-out samples keep theirs."
        )
        return Check("Repeats", "failed", detail)
    # A run is tested, resumed and scored again from its state_dict.
    restored = subject.build(subject.restoring_seed)
    restored.load_state_dict(model.state_dict())
    if not subject.agree(subject.run(restored, batch), first):
        detail = (
            "its state_dict does not restore it. Keep random tensors with register_buffer, as persistent."
        )
        return Check("Repeats", "failed", detail)
    return Check("Repeats", "passed", "evaluation repeats, also from stored weights.")


def sample_check(subject: ModelUnderTest, model: nn.Module) -> Check:
    if (in_evaluation := subject.keeps_samples_apart(model, training=False)) is False:
        detail = (
            "a sample's result depends on the other samples of its batch. If it takes a maximum, mean or "
            "norm over the whole batch, take one for each sample. PyTorch's attention and recurrent layers "
            "need batch_first=True. Padding must be masked, and a count must be that of the scored positions."
        )
        return Check("Samples", "failed", detail)
    if (in_training := subject.keeps_samples_apart(model, training=True)) is False:
        detail = (
            "in training, samples affect each other, as under BatchNorm. "
            "Its results then depend on trainer.accumulate and the number of devices."
        )
        return Check("Samples", "warning", detail)
    if None in (in_evaluation, in_training):
        return Check("Samples", "unverified", "the samples are all alike, or noise hides what they do.")
    return Check("Samples", "passed", "samples stay apart.")


def counted_flops_check(unseen: list[str], stated_by: str | None, how_to_state: str) -> Check:
    """The FLOPs check. `stated_by` names the formula that reports use in place of the count."""
    detail = f"PyTorch's counter cannot see the work of {', '.join(unseen)}. " if unseen else ""
    if stated_by:
        return Check("FLOPs", "unverified", f"{detail}Its FLOPs are as {stated_by}() states them.")
    if unseen:
        return Check("FLOPs", "unverified", f"{detail}To state its FLOPs, {how_to_state}.")
    return Check("FLOPs", "passed", "PyTorch's counter sees all its FLOPs.")
