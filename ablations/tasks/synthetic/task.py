"""The synthetic task: fresh grids of one skill for every step, scored over their cells."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import Tensor, nn

from ablations.config.constructors import building, construct
from ablations.config.keys import plain
from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.cells import CellTransformer
from ablations.models.spectral.positions import Positions
from ablations.models.spectral.transformer import Architecture
from ablations.operators.grid_task import CellTask, GridModule
from ablations.store.result import Scores
from ablations.task import Batch, Batches, Evaluator, Hardware, InputError, build_data, stream
from ablations.tasks.synthetic.schema import NEEDS_SKILL, SCHEMA
from ablations.tasks.synthetic.skills import UNSCORED, Skill

HELD_OUT = {"val": 128, "test": 512}  # grids, the same for every seed
EPOCH = 1024  # grids; it only gives `epochs` a meaning
MAX_SEARCHED_CELLS = 10**7  # of training, in which the Leakage check looks for held-out grids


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


class SkillModule(GridModule):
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
        return network(cells, Positions.unmasked(wavelengths_nm, self.patch_grid, 1.0)).float()

    def loss(self, batch: Batch) -> Tensor:
        # Every grid has as many scored cells, so this is a mean over samples too.
        logits = self.run(batch, self.network)
        return F.cross_entropy(logits.flatten(0, 2), batch["targets"].flatten(), ignore_index=UNSCORED)

    def totals(self, batch: Batch) -> tuple[float, float, int]:
        scored = batch["targets"] != UNSCORED
        logits, targets = self.run(batch, self.network)[scored], batch["targets"][scored]
        loss = F.cross_entropy(logits.double(), targets, reduction="sum").item()
        return (logits.argmax(1) == targets).sum().item(), loss, len(targets)

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        samples = split, HELD_OUT[split], partial(self.batches.evaluation, split)
        hits, loss, cells = map(sum, zip(*evaluator.measure(*samples, self.totals), strict=True))
        scores = {"accuracy": hits / cells, "loss": loss / cells} | self.tile_scores(evaluator, *samples)
        return {f"{split}/{name}": score for name, score in scores.items()}


class SyntheticTask(CellTask):
    schema = SCHEMA

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        self.skill: Skill = build_data(config.data)
        if not isinstance(self.skill, Skill):
            raise InputError(NEEDS_SKILL)
        self.bands = self.skill.bands
        self.try_settings(lambda: [self.network()])
        self.note_padding(self.bands)

    def resized(self, rows: int, columns: int) -> str:
        return f"data.patches={math.lcm(rows, columns) ** 2}"

    @classmethod
    def architecture(cls, config: DictConfig) -> Architecture:
        settings = {key: value for key, value in plain(config.model).items() if key != "bare"}
        return construct("model", Architecture, patch_size=1, **settings)

    @classmethod
    def patch_grid(cls, config: DictConfig) -> PatchGrid:
        """The patches' rows and columns, as near to a square as their number allows."""
        patches = config.data.patches
        rows = max(side for side in range(1, math.isqrt(patches) + 1) if patches % side == 0)
        return rows, patches // rows

    @classmethod
    def bands_to_check(cls, config: DictConfig) -> int:
        return config.data.bands

    def network(self) -> CellTransformer:
        features = self.skill.draw(stream("any"), 1)[0].shape[-1]
        with building("model", "attn"):
            return CellTransformer(*self.architecture_and_arm(self.config), features, self.skill.classes)

    def model_identity(self, stage: str) -> dict[str, Any]:
        return {"task": self.config.task.name}

    def batches(self, stage: str) -> SkillBatches:
        return SkillBatches(self.skill, self.config.seed, stage, self.config[stage].batch_size)

    def module(self, stage: str) -> SkillModule:
        return SkillModule(self.network(), self.batches(stage), self.patch_grid(self.config))

    def leaks(self) -> list[str] | None:
        """Held-out grids that training also draws. Draws are independent, but a small grid has few states."""
        (stage,) = self.stages
        batches, steps = self.batches(stage), self.recipe(stage, 0).steps
        if steps * batches.batch_size * self.skill.bands * self.skill.patches > MAX_SEARCHED_CELLS:
            return None
        held_out = {
            grid.tobytes(): f"grid {index} of {split}"
            for split, count in HELD_OUT.items()
            for index, grid in enumerate(batches.evaluation(split, list(range(count)))["cells"].numpy())
        }
        trained = (batches.training(step, range(batches.batch_size))["cells"] for step in range(steps))
        grids = (grid.tobytes() for cells in trained for grid in cells.numpy())
        return sorted({held_out[grid] for grid in grids if grid in held_out})

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        classes = self.skill.classes
        return {"chance": {f"{split}/accuracy": 1 / classes, f"{split}/loss": math.log(classes)}}
