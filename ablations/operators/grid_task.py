"""What the tasks with the group `attn` share: their model is a `GridTransformer`, with any arm."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor, nn

from ablations.config.constructors import building, construct
from ablations.config.keys import plain
from ablations.data.dataset import evenly
from ablations.identity.corrections import corrections
from ablations.models.attention import SparseAttention, flops_source
from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.calibration import Forward, calibrate_fusion
from ablations.models.spectral.cells import CellTransformer
from ablations.models.spectral.transformer import Architecture, GridTransformer
from ablations.operators.built_in_checks import scale_checks, structure_checks
from ablations.operators.checks import OperatorUnderTest, blind_axes, handicap_checks, operator_checks
from ablations.operators.selector import selector_checks
from ablations.operators.settings import BUILT_IN_ARMS
from ablations.operators.tiles import custom_selector, padding_notes
from ablations.task import Batch, Check, Evaluator, Hardware, StageModule, Task
from ablations.training.backend import expected_backend, verified_backend

BANDS_TO_CHECK = 14
CONFUSES_PATCHES: dict[str, bool] = {}  # for the settings that have been tried
RECALL_SAMPLES = 32  # few, since each takes the time of dense attention


def has_built_in_arm(config: DictConfig) -> bool:
    return config.attn._target_ in BUILT_IN_ARMS.values()


class GridModule(StageModule):
    @abstractmethod
    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        """That network's prediction."""

    @property
    def encoder(self) -> GridTransformer:
        return next(part for part in self.modules() if isinstance(part, GridTransformer))

    def on_first_batch(self) -> Forward:
        return partial(self.run, self.on_device(self.batches.first()))

    def tile_scores(self, evaluator: Evaluator, split: str, count: int, make: Callable) -> dict[str, float]:
        """The mass recall of all heads, if the arm selects tiles. The arguments are as in `measure`."""
        if not (arms := [arm for arm in self.encoder.modules() if isinstance(arm, SparseAttention)]):
            return {}

        def recalls(batch: Batch) -> np.ndarray:
            found: list[Tensor] = []
            for arm in arms:
                arm.on_recall = found.append
            self.run(batch, self.network)
            for arm in arms:
                arm.on_recall = None
            return torch.cat(found).double().cpu().numpy()

        scored = evaluator.samples(split, count)
        few = [scored[index] for index in evenly(len(scored), RECALL_SAMPLES)]
        unwatched = replace(evaluator, around_first_batch=nullcontext)  # this pass gives no effective ranks
        batches = unwatched.measure(split, len(few), lambda indices: make([few[i] for i in indices]), recalls)
        return {"mass_recall": float(np.concatenate(batches).mean())}


class GridTask(Task):
    stored: GridTransformer | None = None  # the encoder that it starts from, which is not calibrated

    @classmethod
    def architecture(cls, config: DictConfig) -> Architecture:
        return construct("model", Architecture, **plain(config.model))

    @classmethod
    def patch_grid(cls, config: DictConfig) -> PatchGrid:
        side = max(config.data.window // config.model.patch_size, 1)
        return side, side

    @classmethod
    def bands_to_check(cls, config: DictConfig) -> int:
        """The run's own number if its settings fix one, since a module may be built for that."""
        return BANDS_TO_CHECK

    @property
    def selects_tiles(self) -> bool:
        return self.config.attn._target_ == BUILT_IN_ARMS["sparse"]

    def stacks(self) -> list[DictConfig]:
        """The sections of the config that each describe a stack of blocks."""
        return [self.config.model]

    @classmethod
    def architecture_and_arm(cls, config: DictConfig) -> tuple[Architecture, partial]:
        with building("model", "attn"):
            return cls.architecture(config), instantiate(config.attn, _partial_=True, _convert_="all")

    @classmethod
    def refuse_bad_options(cls, config: DictConfig) -> None:
        architecture, arm = cls.architecture_and_arm(config)
        with building("model", "attn"):
            construct("attn", arm.func, architecture.dim, architecture.num_heads, **arm.keywords)

    def try_settings(self, build: Callable[[], list[GridTransformer]], *more: object) -> None:
        """Build the model once, so that a bad setting fails before training.

        Runs that agree in the arm, the stacks and `more` share that trial.
        """
        rows, columns = self.patch_grid(self.config)
        side, built_in = max(rows, columns), has_built_in_arm(self.config)
        key = str([type(self), side, *map(plain, [self.config.attn, *self.stacks()]), *more])
        if not (built_in and key in CONFUSES_PATCHES):
            # A user's constructor may read its numbers, and may be edited between two calls.
            with torch.device("meta" if built_in else "cpu"):
                self.refuse_bad_options(self.config)
                stacks = build()
            CONFUSES_PATCHES[key] = any(stack.confuses_patches(side) for stack in stacks)
            self.corrections = corrections(stacks, self.config)
        if CONFUSES_PATCHES[key]:
            self.notices.append(
                f"attn={self.config.arm} has room for one spatial frequency, so some of its "
                f"{rows} x {columns} patches get the same rotary position. "
                f"Set model.rope_period={side}, or widen the heads."
            )

    def note_padding(self, bands: int) -> None:
        if self.selects_tiles:
            grid = bands, *self.patch_grid(self.config)
            self.notices += padding_notes(grid, self.config.attn.tile, self.resized)

    def resized(self, rows: int, columns: int) -> str:
        """The override that gives a sample a multiple of so many patches along each side."""
        return f"data.window={math.lcm(rows, columns) * self.config.model.patch_size}"

    @classmethod
    def under_test(cls, config: DictConfig, hardware: Hardware) -> OperatorUnderTest:
        cls.refuse_bad_options(config)
        architecture, arm = cls.architecture_and_arm(config)
        with building("model", "attn"):  # a stack refuses heads that are too narrow to rotate
            GridTransformer(replace(architecture, depth=1), arm)
        on_gpu = hardware.accelerator == "gpu" and torch.cuda.is_available()
        device = torch.device("cuda:0" if on_gpu else "cpu")
        grid = cls.patch_grid(config), cls.bands_to_check(config)
        return OperatorUnderTest(architecture, arm, *grid, device, in_bf16=on_gpu)

    @classmethod
    def check_arm(cls, config: DictConfig, hardware: Hardware, baseline: DictConfig | None) -> list[Check]:
        if custom_selector(attn := plain(config.attn)) and has_built_in_arm(config):
            cls.refuse_bad_options(config)
            return selector_checks(attn, config.model)
        subject = cls.under_test(config, hardware)
        if baseline is None:  # the usual one sees both orders
            return operator_checks(subject, str(cls.schema.baseline), baseline_blind=[])
        return operator_checks(subject, baseline.arm, blind_axes(cls.under_test(baseline, hardware)))

    def calibrate(self, module: StageModule) -> None:
        assert isinstance(module, GridModule)
        with building("attn"):
            scales = calibrate_fusion(module.network, module.on_first_batch(), self.config.seed)
        module.notes["fusion_scales"] = scales

    def checks(self, module: StageModule) -> list[Check]:
        assert isinstance(module, GridModule)
        arm, forward = module.encoder.operator, module.on_first_batch()
        scale = [] if self.stored else scale_checks(module.network, forward, arm, self.config.seed)
        return [*scale, *structure_checks(arm)]

    def mixes_samples(self, module: StageModule) -> bool:
        return (
            not has_built_in_arm(self.config) and self.under_test(self.config, self.hardware).mixes_samples()
        )

    def group_checks(self, arms: Mapping[str, Task]) -> list[Check]:
        tasks = {label: task for label, task in arms.items() if isinstance(task, GridTask)}
        is_planned = "model.positions" in (self.config.plan.varies or ())
        if is_planned or all(has_built_in_arm(task.config) for task in tasks.values()):
            return []
        subjects = {label: task.under_test(task.config, task.hardware) for label, task in tasks.items()}
        return list(handicap_checks(subjects))

    def backend(self, device: torch.device) -> str | None:
        if "backend" not in (arm := self.config.attn):
            return None
        head_dims = {stack.dim // stack.num_heads for stack in self.stacks()}
        return "+".join(
            sorted({verified_backend(arm, self.hardware.precision, device, d) for d in head_dims})
        )

    def padding_flops(self, stack: GridTransformer, bands: int, patches: int, grid: PatchGrid | None) -> int:
        """What the sparse kernel does beyond the stack's FLOPs."""
        spec, arm = stack.architecture, stack.operator
        assert isinstance(arm, SparseAttention)
        backend = expected_backend(self.config.attn, self.hardware, spec.dim // spec.num_heads)
        return spec.depth * arm.padding_flops(bands, patches, grid, backend)

    def flops_source(self, module: StageModule) -> str:
        if custom_selector(plain(self.config.attn)):
            return "unverified"
        arm = next(part for part in module.modules() if isinstance(part, GridTransformer)).operator
        rows, columns = grid = self.patch_grid(self.config)
        return flops_source(arm, self.bands_to_check(self.config), rows * columns, grid)

    def unverified_costs(self, module: StageModule) -> list[str]:
        return [] if self.flops_source(module) == "counted" else ["flops"]

    def stated_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if self.flops_source(module) == "stated" else []


class CellTask(GridTask):
    """A task of one stage, whose `CellTransformer` predicts something for each cell of a grid."""

    bands: int  # in one sample
    hashes_all_data = True

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        if not self.selects_tiles:
            self.metrics.remove("test/mass_recall")

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        super().initialise(module, earlier, device)
        self.calibrate(module)

    def costs(self, module: StageModule) -> dict[str, float]:
        network, grid = cast(CellTransformer, module.network), self.patch_grid(self.config)
        costs = {"flops": float(network.flops(self.bands, grid))}
        if isinstance(network.operator, SparseAttention):
            sample = self.bands, grid[0] * grid[1], grid
            costs["padded_flops"] = costs["flops"] + self.padding_flops(network, *sample)
            costs["tile_density"] = network.operator.tile_density(*sample)
        return costs
