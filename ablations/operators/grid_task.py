"""A task whose model is a `GridTransformer`, with any arm of the group `attn`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig

from ablations.config.constructors import building, construct
from ablations.config.keys import plain
from ablations.identity.corrections import corrections
from ablations.models.attention import SparseAttention, flops_source
from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.transformer import Architecture, GridTransformer
from ablations.operators.checks import OperatorUnderTest, blind_axes, handicap_checks, operator_checks
from ablations.operators.selector import selector_checks
from ablations.operators.settings import SHIPPED_ARMS
from ablations.operators.tiles import fill_notices, own_selector
from ablations.store.study import Check
from ablations.task import Task
from ablations.training.backend import expected_backend, verified_backend
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule

BANDS_TO_CHECK = 14
CONFUSES_PATCHES: dict[str, bool] = {}  # for the settings that have been tried


def is_built_in(config: DictConfig) -> bool:
    return config.attn._target_ in SHIPPED_ARMS.values()


class GridTask(Task):
    @classmethod
    @abstractmethod
    def architecture(cls, config: DictConfig) -> Architecture: ...

    @classmethod
    @abstractmethod
    def patch_grid(cls, config: DictConfig) -> PatchGrid: ...

    @classmethod
    def bands_to_check(cls, config: DictConfig) -> int:
        """The run's own number if its settings fix one, since a module may be built for that."""
        return BANDS_TO_CHECK

    @property
    def selects_tiles(self) -> bool:
        return self.config.attn._target_ == SHIPPED_ARMS["sparse"]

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
        side, built_in = max(rows, columns), is_built_in(self.config)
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

    def notice_padding(self, bands: int) -> None:
        if self.selects_tiles:
            grid = bands, *self.patch_grid(self.config)
            self.notices += fill_notices(grid, self.config.attn.tile, self.resized)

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
        attn, heads = plain(config.attn), config.model.num_heads
        if own_selector(attn) and is_built_in(config):
            cls.refuse_bad_options(config)
            return selector_checks(attn["select"], attn["tile"], heads, config.model.dim // heads)
        subject = cls.under_test(config, hardware)
        if baseline is None:  # the usual one sees both orders
            return operator_checks(subject, str(cls.schema.baseline), baseline_blind=[])
        return operator_checks(subject, baseline.arm, blind_axes(cls.under_test(baseline, hardware)))

    def mixes_samples(self, module: StageModule) -> bool:
        return not is_built_in(self.config) and self.under_test(self.config, self.hardware).mixes_samples()

    def group_checks(self, arms: Mapping[str, Task]) -> list[Check]:
        tasks = {label: task for label, task in arms.items() if isinstance(task, GridTask)}
        is_planned = "model.positions" in (self.config.plan.varies or ())
        if is_planned or all(is_built_in(task.config) for task in tasks.values()):
            return []
        subjects = {label: task.under_test(task.config, task.hardware) for label, task in tasks.items()}
        return list(handicap_checks(subjects))

    def backend(self, device: torch.device) -> str | None:
        if "backend" not in (arm := self.config.attn):
            return None
        precision, batch = self.hardware.precision, self.config[self.stages[0]].batch_size
        head_dims = {stack.dim // stack.num_heads for stack in self.stacks()}
        names = {verified_backend(arm, precision, device, dim, batch, same_length=False) for dim in head_dims}
        return "+".join(sorted(names))

    def padding_flops(self, stack: GridTransformer, bands: int, patches: int, grid: PatchGrid | None) -> int:
        """What the sparse kernel does beyond the stack's FLOPs."""
        spec, arm = stack.architecture, stack.operator
        assert isinstance(arm, SparseAttention)
        backend = expected_backend(self.config.attn, self.hardware, spec.dim // spec.num_heads)
        return spec.depth * arm.padding_flops(bands, patches, grid, backend)

    def flops_source(self, module: StageModule) -> str:
        if own_selector(plain(self.config.attn)):
            return "unverified"
        arm = next(part for part in module.modules() if isinstance(part, GridTransformer)).operator
        rows, columns = grid = self.patch_grid(self.config)
        return flops_source(arm, self.bands_to_check(self.config), rows * columns, grid)

    def unverified_costs(self, module: StageModule) -> list[str]:
        return [] if self.flops_source(module) == "counted" else ["flops"]

    def stated_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if self.flops_source(module) == "stated" else []
