"""`trainer.compile`: compile a stage's loss, and try it against the eager one before training on it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ablations.errors import InputError
from ablations.models.initialisation import derive_seed
from ablations.training.batches import Batch, received
from ablations.training.memory import buffers_restored
from ablations.training.module import StageModule
from ablations.training.randomness import seeded

# Draw eager's random numbers in eager's order, so that the mode changes no mask and arms drop the same paths.
OPTIONS = {"fallback_random": True, "reorder_for_peak_memory": False}
CUDA_GRAPH_OPTIONS = {
    "triton.cudagraphs": True,  # what mode="reduce-overhead" sets
    "triton.cudagraph_or_error": True,  # or one arm could silently run without them
    "triton.cudagraph_dynamic_shape_warn_limit": None,
}
PASSES_UNTIL_REPLAY = 3  # a CUDA graph is warmed up, recorded, and only then replayed
SPARE_GRAPHS = 8  # besides one for each shape
ROUNDING = {"fp32": 1e-4, "bf16": 2**-8}  # a bound on the relative error of one layer
LOSS = "the loss"
TOLERANCE = 4  # times the effect of that much noise in the weights


class CompiledLoss(Callback):
    """Compiles a module's loss for micro-batches of `samples`, and does what each of them then needs."""

    def __init__(self, module: StageModule, samples: int, precision: str) -> None:
        self.module, self.samples, self.precision = module, samples, precision
        self.cuda_graphs = module.compile_mode == "cuda_graphs"
        self.passes = PASSES_UNTIL_REPLAY if self.cuda_graphs else 1
        self.examples = module.batches.one_of_each_shape()
        shapes = [(name, x.shape) for example in self.examples.values() for name, x in example.items()]
        first = dict(reversed(shapes))
        self.dynamic_axes = {
            (name, axis)
            for name, shape in shapes
            for axis, (ours, theirs) in enumerate(zip(shape, first[name], strict=False))
            if ours != theirs
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Train on the compiled loss for a block. It is tried first, and meets every shape off the clock."""
        module, began = self.module, time.perf_counter()
        # Each stage traces anew, so its graphs do not depend on what the process ran before. Inductor's
        # cache on disk spares the later seeds the compilation.
        torch.compiler.reset()
        options: dict[str, Any] = {**OPTIONS, **(CUDA_GRAPH_OPTIONS if self.cuda_graphs else {})}
        with (
            torch._dynamo.config.patch(
                recompile_limit=len(self.examples) + SPARE_GRAPHS,
                allow_unspec_int_on_nn_module=True,  # a loss may read `self.step`
                use_numpy_random_stream=True,
            ),
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            try:
                self.adopt(torch.compile(module.compilable(), options=options))
                module.notes["compile_seconds"] = time.perf_counter() - began
                yield
            except torch._dynamo.exc.TorchDynamoException as error:
                raise self.refusal(f"does not compile: {str(error).strip().splitlines()[0]}") from error
            finally:
                module.compiled = None
                torch.compiler.reset()  # which frees the memory of CUDA graphs

    def adopt(self, compiled: Callable) -> None:
        """Give the module this loss, if it differs from the eager one by no more than rounding would."""
        module = self.module.train()
        # A layer that is initialised to 0 would hide the gradients of all before it.
        with perturbed(module, lambda weight: 0.0 if weight.any() else 0.02):
            errors = self.disagreements(compiled)
            # Nothing promises the order of the draws, so other masks may be the whole cause.
            if errors and all(map(math.isfinite, errors.values())) and self.is_random():
                module.eval()
                errors = self.disagreements(compiled)
                module.train()
            if errors:
                name, error = next(iter(errors.items()))
                raise self.refusal(f"is not the eager one: {name} is off by {error:.1%}")
            module.compiled = compiled
            for step in [step for step in self.examples if 1 < step < module.recipe.steps] * self.passes:
                self.loss_and_gradients([step])

    def disagreements(self, compiled: Callable) -> dict[str, float]:
        """The relative error of the loss and of each gradient, where rounding does not explain it."""
        module, rounding, errors = self.module, ROUNDING[self.precision], {}
        expected = self.loss_and_gradients([0, 1])
        with perturbed(module, lambda weight: rounding * weight):
            nearby = self.loss_and_gradients([0, 1])
        module.compiled = compiled
        for _ in range(self.passes):
            found = self.loss_and_gradients([0, 1])
        module.compiled = None
        loss, *gradients = (value.norm().item() for value in expected.values())
        for name, value in expected.items():
            floor = rounding * (loss if name == LOSS else math.hypot(*gradients))
            limit = TOLERANCE * ((nearby[name] - value).norm().item() + floor)
            if math.isfinite(limit) and not (error := (found[name] - value).norm()) <= limit:
                errors[name] = float(error / value.norm())
        return errors

    def is_random(self) -> bool:
        return not torch.equal(*(self.loss_and_gradients([0], seed)[LOSS] for seed in range(2)))

    def loss_and_gradients(self, steps: list[int], seed: int = 0) -> dict[str, Tensor]:
        """Accumulate one micro-batch of each of these steps, as Lightning would. Nothing is left changed."""
        module, losses = self.module, []
        with buffers_restored(module):
            for step in steps:
                batch = module.on_device(module.batches.training(step, range(self.samples)))
                self.begin(batch)
                with seeded(derive_seed("trial", seed, step), module.device):
                    with self.autocast():
                        loss = module.training_loss(batch)
                    losses.append(loss.detach().float().clone())
                    loss.backward()
                self.keep_gradients()
        found = {LOSS: torch.stack(losses).cpu()}
        for name, weight in module.network.named_parameters():
            gradient = torch.zeros(()) if weight.grad is None else weight.grad.to_dense().cpu()
            found[f"the gradient of {name}"], weight.grad = gradient, None
        return found

    def autocast(self) -> AbstractContextManager:
        """Exactly Lightning's, or its first step would compile again."""
        bf16 = torch.autocast(self.module.device.type, torch.bfloat16, cache_enabled=False)
        return bf16 if self.precision == "bf16" else nullcontext()

    def refusal(self, trouble: str) -> InputError:
        mode = "cuda_graphs" if self.cuda_graphs else "true"
        return InputError(
            f"With trainer.compile={mode}, the step of {self.module.batches.stage} {trouble}.\n"
            f"Set trainer.compile={'true' if self.cuda_graphs else 'false'} for the whole study."
        )

    def begin(self, batch: Batch) -> None:
        for name, axis in self.dynamic_axes:
            if name in batch:
                torch._dynamo.maybe_mark_dynamic(batch[name], axis)
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def keep_gradients(self) -> None:
        """Copy the gradients out of a CUDA graph's memory, which its next replay overwrites."""
        if self.cuda_graphs:
            weights: list[Any] = [one for one in self.module.parameters() if one.grad is not None]
            copies = torch._foreach_mul([weight.grad for weight in weights], 1)
            for weight, copy in zip(weights, copies, strict=True):
                weight.grad = copy

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.begin(received(batch))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.keep_gradients()


@contextmanager
def perturbed(module: nn.Module, std: Callable[[Tensor], Tensor | float]) -> Iterator[None]:
    """Add Gaussian noise to the trained weights for a block, with the standard deviation `std(weight)`."""
    weights = [one.detach() for one in module.parameters() if one.requires_grad and not one.is_sparse]
    saved = [weight.to("cpu", copy=True) for weight in weights]
    with seeded(derive_seed("noise")):
        for weight, copy in zip(weights, saved, strict=True):
            weight.copy_(copy + std(copy) * torch.randn_like(copy))
    try:
        yield
    finally:
        for weight, copy in zip(weights, saved, strict=True):
            weight.copy_(copy)
