"""A task of one stage, whose model is a `CellTransformer`: it predicts something for each cell of a grid."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from ablations.config.constructors import building
from ablations.models.attention import SparseAttention
from ablations.models.spectral.calibration import Forward, calibrate_fusion
from ablations.models.spectral.cells import CellTransformer
from ablations.operators.grid_task import GridTask
from ablations.operators.recall import mass_recall, sparse_arms
from ablations.operators.shipped_checks import scale_checks, structure_checks
from ablations.store.study import Check
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule


class CellModule(StageModule):
    @abstractmethod
    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        """That network's prediction for each cell, [B,C,N,outputs]."""

    def tile_scores(
        self, evaluator: Evaluator, split: str, count: int, make: Callable[[list[int]], Batch]
    ) -> dict[str, float]:
        """The mass recall, if the arm selects tiles."""
        if not (arms := sparse_arms(self.network)):
            return {}
        run = partial(self.run, network=self.network)
        return {f"{split}/mass_recall": mass_recall(arms, run, evaluator, split, count, make)}


class CellTask(GridTask):
    bands: int  # in one sample

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        if not self.selects_tiles:
            self.metrics.remove("test/mass_recall")

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        super().initialise(module, earlier, device)
        with building("attn"):
            scales = calibrate_fusion(module.network, on_first_batch(module), self.config.seed)
        module.notes["fusion_scales"] = scales

    def checks(self, module: StageModule) -> list[Check]:
        arm, forward = transformer_of(module).operator, on_first_batch(module)
        return [*scale_checks(module.network, forward, arm, self.config.seed), *structure_checks(arm)]

    def costs(self, module: StageModule) -> dict[str, float]:
        network, grid = transformer_of(module), self.patch_grid(self.config)
        costs = {"flops": float(network.flops(self.bands, grid))}
        if isinstance(network.operator, SparseAttention):
            sample = self.bands, grid[0] * grid[1], grid
            costs["padded_flops"] = costs["flops"] + self.padding_flops(network, *sample)
            costs["tile_density"] = network.operator.tile_density(*sample)
        return costs


def transformer_of(module: StageModule) -> CellTransformer:
    assert isinstance(module.network, CellTransformer)
    return module.network


def on_first_batch(module: StageModule) -> Forward:
    assert isinstance(module, CellModule)
    return partial(module.run, module.on_device(module.batches.first()))
