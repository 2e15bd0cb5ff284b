"""The infill task: one stage, on windows of a cube."""

from pathlib import Path

import numpy as np
from omegaconf import DictConfig

from ablations.config.constructors import building
from ablations.config.keys import Values, plain
from ablations.data.chips import Chips
from ablations.data.dataset import overlaps
from ablations.data.scan import ScannedDataset
from ablations.grouping import grouped
from ablations.identity.hashing import fingerprint
from ablations.models.spectral.cells import CellTransformer
from ablations.operators.grid_task import CellTask
from ablations.store.result import Scores
from ablations.task import Check, Evaluator, Hardware, StageModule, build_data, shared
from ablations.tasks.infill.module import InfillModule
from ablations.tasks.infill.picture import draw_infill
from ablations.tasks.infill.references import reference_scores, window_is_small
from ablations.tasks.infill.samples import ALL_GROUND, HELD_OUT, USUAL_BANDS, InfillBatches
from ablations.tasks.infill.schema import LABEL_FILES, NOT_READ, SCHEMA

SEARCHED_SAMPLES = 1024  # of training, which the Leakage check holds against the held-out windows
REFERENCES: dict[str, dict[str, Scores]] = {}  # by data, masks and samples: the runs of a study share them


class InfillTask(CellTask):
    schema = SCHEMA

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        data = plain(config.data)
        read = {key: value for key, value in data.items() if key not in NOT_READ}
        self.dataset: ScannedDataset = build_data(read | {"self_supervised": True})
        shared(make_ready, self.dataset)
        self.notices = list(dict.fromkeys(self.dataset.notices))  # it may have been checked before
        self.notices += [f"data.{key} is not read: {NOT_READ[key]}." for key in LABEL_FILES if data.get(key)]
        batches = self.batches(self.stages[0])
        self.bands = batches.bands
        if not window_is_small(batches):
            self.notices.append(
                "The window linear reference is left out: at this size it would take longer than training. "
                "Lower data.window or infill.bands to have it."
            )
        self.try_settings(lambda: [self.network()])
        self.note_padding(self.bands)

    @classmethod
    def bands_to_check(cls, config: DictConfig) -> int:
        return USUAL_BANDS if config.infill.bands == "auto" else config.infill.bands

    def network(self) -> CellTransformer:
        pixels = self.config.model.patch_size**2
        with building("model", "attn"):
            return CellTransformer(*self.architecture_and_arm(self.config), pixels + 1, pixels)

    def data_identity(self, stage: str) -> Values:
        return self.dataset.identity(ALL_GROUND)

    def batches(self, stage: str) -> InfillBatches:
        return InfillBatches(self.dataset, stage, self.config)

    def module(self, stage: str) -> InfillModule:
        return InfillModule(self.network(), self.batches(stage))

    def checks(self, module: StageModule) -> list[Check]:
        warnings = self.dataset.shared_ground() if isinstance(self.dataset, Chips) else []
        return [*super().checks(module), *(Check("Leakage", "warning", text) for text in warnings)]

    def leaks(self) -> list[str]:
        """Overlaps of held-out and training inputs, among the regions and among the windows really drawn."""
        batches = self.batches(self.stages[0])
        steps, positions = range(SEARCHED_SAMPLES // batches.batch_size + 1), range(batches.batch_size)
        drawn = [crop for step in steps for crop in batches.trained(step, positions).crops]
        regions = *self.dataset.regions(ALL_GROUND, "train"), *drawn
        windows = grouped((region.image.name, region.window) for region in regions)
        trained = {name: np.array(found) for name, found in windows.items()}
        return self.dataset.leaks([ALL_GROUND]) + [
            f"the {split} window at row {crop.window.row}, column {crop.window.column} of {name}"
            for split, count in HELD_OUT.items()
            for index in range(count)
            for crop in batches.held_out(split, [index]).crops
            if (name := crop.image.name) in trained and overlaps(crop.window, trained[name])
        ]

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        batches, indices = self.batches(self.stages[0]), evaluator.samples(split, HELD_OUT[split])
        masks = batches.patch_size, batches.bands, batches.hide, batches.fraction
        if (key := fingerprint([self.data_fingerprint(), masks, split, indices])) not in REFERENCES:
            REFERENCES[key] = reference_scores(batches, split, indices)
        return REFERENCES[key]

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        assert isinstance(module, InfillModule)
        draw_infill(module, evaluator, folder / "prediction.png")


def make_ready(dataset: ScannedDataset) -> None:
    dataset.check_trainable()
    dataset.drop_bands_flat_in_training()
