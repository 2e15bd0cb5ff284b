"""What the Lightning modules of all stages share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ablations.models.decay import marked_matrices
from ablations.models.initialisation import derive_seed
from ablations.training.batches import DIGEST, Batch, Batches, received
from ablations.training.evaluation import Evaluator
from ablations.training.optimisers import Combined, Recipe
from ablations.training.randomness import seed_device, seeded


class StageModule(LightningModule, ABC):
    recipe: Recipe
    optimizer: torch.optim.Optimizer
    compile_mode: bool | str  # `trainer.compile`
    gradient_norm: Tensor  # of the latest step, before clipping

    def __init__(self, network: nn.Module, batches: Batches) -> None:
        super().__init__()
        self.network, self.batches = network, batches
        self.initial_weights: dict[str, str] = {}  # a digest of each parameter, as it was drawn
        self.notes: dict[str, Any] = {}  # further keys for `stage.json`
        self.step = 0  # finished steps of the stage; Lightning's own count restarts with the process
        self.micro_batch = 0
        # If `loss` gives weighted sums: the step's total weight over its number of micro-batches.
        self.mean_weight: Tensor | None = None
        self.compiled: Callable | None = None  # stands in for `compilable()` while the stage trains

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The loss, as a mean over samples, so that ranks and micro-batches of a batch change nothing."""

    @abstractmethod
    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        """Metrics whose names begin with the split's."""

    def on_device(self, batch: Batch) -> Batch:
        return {name: value.to(self.device) for name, value in batch.items()}

    def prepare(self, recipe: Recipe, *, activation_checkpointing: bool, compile: bool | str) -> None:
        """Get ready to train, on the device that the network is on."""
        self.recipe, self.compile_mode = recipe, compile
        self.optimizer = self.build_optimizer()
        self.peak_lrs = [float(group["lr"]) for group in self.optimizer.param_groups]
        stepped = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        self.trained = [parameter for parameter in self.network.parameters() if parameter in stepped]
        self.set_activation_checkpointing(activation_checkpointing)

    def build_optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        return self.recipe.optimizer_for(trained, marked_matrices(self.network).values())

    def lr_at(self, step: int, peak: float) -> float:
        return self.recipe.lr_at(step, peak)

    def compilable(self) -> Callable:
        """The function that `trainer.compile` compiles."""
        return self.loss

    def training_loss(self, batch: Batch) -> Tensor:
        """`loss`, through the compiled function if there is one."""
        return (self.compiled or self.loss)(batch)

    def set_activation_checkpointing(self, enabled: bool) -> None:
        module: Any
        for module in self.network.modules():
            if hasattr(module, "activation_checkpointing"):
                module.activation_checkpointing = enabled

    def seed_of(self, purpose: str) -> int:
        """A seed for this rank's present micro-batch of this step's batch."""
        position = self.step, self.global_rank, self.micro_batch
        return derive_seed(self.batches.seed, self.batches.stage, purpose, *position)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def training_step(self, batch: Batch | str, batch_idx: int) -> Tensor:
        self.micro_batch = batch_idx % self.trainer.accumulate_grad_batches
        seed_device(self.device, self.seed_of("backward"))  # `seeded` puts this back for the backward pass
        with seeded(self.seed_of("forward"), self.device):
            return self.step_loss({name: value for name, value in received(batch).items() if name != DIGEST})

    def step_loss(self, batch: Batch) -> Tensor:
        """What a micro-batch adds to its step."""
        return self.training_loss(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        holders = [self.with_dense_gradient(p) for p in self.trained if p.grad is not None]
        if self.mean_weight is not None and holders:
            torch._foreach_div_([holder.grad for holder in holders], self.mean_weight)
        self.gradient_norm = nn.utils.clip_grad_norm_(holders, self.recipe.clip, foreach=True)
        for group, peak in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = self.lr_at(self.step, peak)

    def with_dense_gradient(self, parameter: Any) -> Any:
        """The parameter, or a stand-in whose gradient is a view of the values of its sparse one."""
        if not parameter.grad.is_sparse:
            return parameter
        if not isinstance(self.optimizer, Combined):  # only a user's optimiser may take it sparse
            parameter.grad = parameter.grad.to_dense()
            return parameter
        parameter.grad = parameter.grad.coalesce()
        stand_in = torch.empty_like(parameter.grad.values())
        stand_in.grad = parameter.grad.values()
        return stand_in
