"""Fresh grids for every step, and the loss and accuracy over their cells."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.cells import CellTransformer
from ablations.models.spectral.positions import Places
from ablations.operators.cell_task import CellModule
from ablations.task import Batch, Batches, Evaluator, stream
from ablations.tasks.synthetic.skills import UNSCORED, Skill

HELD_OUT = {"val": 128, "test": 512}  # grids, the same for every seed
EPOCH = 1024  # grids; it only gives `epochs` a meaning


class SkillBatches(Batches):
    """A batch has `cells` [B,C,N,features] and `targets` [B,C,N]."""

    def __init__(self, skill: Skill, seed: int, stage: str, batch_size: int) -> None:
        super().__init__(seed, stage, batch_size, EPOCH)
        self.skill = skill

    def training(self, step: int, positions: range) -> Batch:
        cells, targets = self.skill.draw(self.stream("grids", step), self.batch_size)
        return {"cells": torch.from_numpy(cells[positions]), "targets": torch.from_numpy(targets[positions])}

    def evaluation(self, split: str, indices: list[int]) -> Batch:
        grids = [self.skill.draw(stream(split, index), 1) for index in indices]
        cells, targets = (torch.from_numpy(np.concatenate(part)) for part in zip(*grids, strict=True))
        return {"cells": cells, "targets": targets}


class SkillModule(CellModule):
    network: CellTransformer
    batches: SkillBatches

    def __init__(self, network: nn.Module, batches: SkillBatches, patch_grid: PatchGrid) -> None:
        super().__init__(network, batches)
        self.patch_grid = patch_grid

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        """Grids have no wavelengths, so their bands lie evenly over the architecture's range."""
        cells, (low, high) = batch["cells"], self.network.architecture.wavelength_range_nm
        steps = torch.arange(cells.shape[1], device=cells.device) + 0.5
        wavelengths_nm = low + (high - low) * steps / cells.shape[1]
        return network(cells, Places.whole(wavelengths_nm, self.patch_grid, 1.0)).float()

    def loss(self, batch: Batch) -> Tensor:
        # Every grid has as many scored cells, so this is a mean over samples too.
        logits = self.run(batch, self.network)
        return F.cross_entropy(logits.flatten(0, 2), batch["targets"].flatten(), ignore_index=UNSCORED)

    def tally(self, batch: Batch) -> tuple[float, float, int]:
        scored = batch["targets"] != UNSCORED
        logits, targets = self.run(batch, self.network)[scored], batch["targets"][scored]
        loss = F.cross_entropy(logits.double(), targets, reduction="sum").item()
        return (logits.argmax(1) == targets).sum().item(), loss, len(targets)

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        samples = split, HELD_OUT[split], partial(self.batches.evaluation, split)
        hits, loss, cells = map(sum, zip(*evaluator.measure(*samples, self.tally), strict=True))
        scores = {f"{split}/accuracy": hits / cells, f"{split}/loss": loss / cells}
        return scores | self.tile_scores(evaluator, *samples)
