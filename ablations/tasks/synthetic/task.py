"""The synthetic task: one stage, on one skill's grids."""

import math
from typing import Any

from omegaconf import DictConfig

from ablations.config.constructors import building, construct
from ablations.config.keys import plain
from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.cells import CellTransformer
from ablations.models.spectral.transformer import Architecture
from ablations.operators.cell_task import CellTask
from ablations.store.result import Scores
from ablations.task import Evaluator, Hardware, InputError, build_data, stream
from ablations.tasks.synthetic.module import HELD_OUT, SkillBatches, SkillModule
from ablations.tasks.synthetic.schema import NEEDS_SKILL, SCHEMA
from ablations.tasks.synthetic.skills import Skill

MAX_SEARCHED_CELLS = 10**7  # of training, in which the Leakage check looks for held-out grids


class SyntheticTask(CellTask):
    schema = SCHEMA
    hashes_all_data = True

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        self.skill: Skill = build_data(config.data)
        if not isinstance(self.skill, Skill):
            raise InputError(NEEDS_SKILL)
        self.bands = self.skill.bands
        self.try_settings(lambda: [self.network()])
        self.notice_padding(self.bands)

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

    def baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        classes = self.skill.classes
        return {"chance": {"test/accuracy": 1 / classes, "test/loss": math.log(classes)}}

    def validation_baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        classes = self.skill.classes
        return {"chance": {"val/accuracy": 1 / classes, "val/loss": math.log(classes)}}
