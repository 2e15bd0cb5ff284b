"""The video task: one stage, and how the config becomes its model."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from ablations.config.constructors import building, construct
from ablations.config.keys import as_typed, plain
from ablations.config.schema import imported
from ablations.errors import InputError
from ablations.models.video.memories import TileMemory
from ablations.models.video.transformer import Architecture, VideoTransformer, has_window
from ablations.operators.selector import selector_checks
from ablations.operators.tiles import fill_notices, own_selector
from ablations.store.result import Scores, Series
from ablations.store.study import Check
from ablations.task import Task, build_data, shared
from ablations.tasks.video.batches import VideoBatches
from ablations.tasks.video.flights import Flights
from ablations.tasks.video.footage import Footage
from ablations.tasks.video.module import VideoModule
from ablations.tasks.video.pictures import draw_attempt
from ablations.tasks.video.references import reference_scores
from ablations.tasks.video.schema import NEEDS_FOOTAGE, SCHEMA
from ablations.tasks.video.scores import metric_names
from ablations.tasks.video.series import by_absence, by_past
from ablations.training.backend import expected_backend, verified_backend
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule

MAX_PADDED_SLOTS = 128  # the GPU kernels' largest tile, which small samples may be padded to


class VideoTask(Task):
    schema = SCHEMA

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        self.footage: Footage = build_data(config.data)
        footage, chunk = self.footage, config.model.chunk
        if not isinstance(footage, Footage):
            raise InputError(NEEDS_FOOTAGE)
        self.hashes_all_data = isinstance(footage, Flights)
        contexts = {"context": (footage.short or footage).context, "test_context": footage.context}
        for key, context in contexts.items():
            if context % chunk:
                raise InputError(
                    f"data.{key}={context} is not a whole number of chunks of model.chunk={chunk}, "
                    "so a chunk would be part given and part generated. Change one of the two."
                )
        with building("model", "memory"):
            # Kept, since `shared` holds it only while some run does.
            self.meta_network = network = shared(meta_network, json.dumps(self.network_settings()))
            self.grid = network.grid(footage.training_frames, footage.height, footage.width)
        memory = network.memories[0]
        self.metrics = [f"test/{name}" for name in metric_names(footage, isinstance(memory, TileMemory))]
        self.notices = list(footage.notices)
        reach = network.architecture.reach if has_window(memory) else 0
        if footage.absence is not None and reach > footage.absence:
            self.notices.append(
                f"The windows of all layers together reach {reach} frames back, past data.absence="
                f"{footage.absence}, so some revisits need no long-term memory."
            )
        if isinstance(memory, TileMemory):
            self.check_tiles(memory)

    def check_tiles(self, memory: TileMemory) -> None:
        too_long = any(side > length for side, length in zip(memory.tile, self.grid, strict=True))
        if too_long and math.prod(memory.tile) > MAX_PADDED_SLOTS:
            raise InputError(
                f"ltm.tile={as_typed(memory.tile)} is larger than a sample's {as_typed(self.grid)} frames, "
                "rows and columns of tokens, so padding would fill the memory. Use a tile that fits."
            )
        self.notices += fill_notices(self.grid, memory.tile, self.resized)
        if memory.tile_density(self.grid, self.config.model.chunk) == 1:
            self.notices.append(
                f"ltm.topk={memory.topk} covers every tile of a sample, so this memory is the dense one"
                + (" in training." if self.footage.short else ".")
            )

    def resized(self, rows: int, columns: int) -> str:
        """The overrides that give a frame so many tokens, or a multiple."""
        patch = self.config.model.patch_size
        if "size" in self.config.data:
            return f"data.size={math.lcm(rows, columns) * patch}"
        return f"data.height={rows * patch} data.width={columns * patch}"

    def network_settings(self) -> tuple[dict[str, Any], dict[str, Any], int]:
        return plain(self.config.model), plain(self.config.memory), self.footage.controls

    def network(self) -> VideoTransformer:
        return build_network(*self.network_settings())

    def data_identity(self, stage: str) -> dict[str, Any]:
        return self.footage.identity()

    def batches(self, stage: str) -> VideoBatches:
        config = self.config
        return VideoBatches(self.footage, stage, config[stage].batch_size, config.seed, config.model.chunk)

    def module(self, stage: str) -> VideoModule:
        return VideoModule(self.network(), self.batches(stage), self.config.model.denoising_steps)

    @classmethod
    def check_arm(cls, config: DictConfig, hardware: Hardware, baseline: DictConfig | None) -> list[Check]:
        memory, model = plain(config.memory), config.model
        if not own_selector(memory):
            return super().check_arm(config, hardware, baseline)
        checks = selector_checks(
            memory["select"], memory["tile"], model.num_heads, model.dim // model.num_heads
        )
        shipped = memory["_target_"] in SCHEMA.shipped_arms.values()
        return checks if shipped else checks + super().check_arm(config, hardware, baseline)

    def backend(self, device: torch.device) -> str | None:
        config = self.config
        if "backend" not in config.memory:
            return None
        head_dim = config.model.dim // config.model.num_heads
        batch = max(config.finetune.batch_size, config.evaluation.batch_size)
        return verified_backend(
            config.memory, self.hardware.precision, device, head_dim, batch, same_length=False
        )

    def costs(self, module: StageModule) -> dict[str, float]:
        assert isinstance(module, VideoModule)
        footage, memory = self.footage, module.network.memories[0]
        costs = {"flops": float(module.network.flops(footage.training_frames, footage.height, footage.width))}
        if isinstance(memory, TileMemory):
            model, head_dim = self.config.model, self.config.model.dim // self.config.model.num_heads
            backend = expected_backend(self.config.memory, self.hardware, head_dim)
            padding = memory.padding_flops(self.grid, model.chunk, model.num_heads, head_dim, backend)
            costs["padded_flops"] = costs["flops"] + model.depth * padding
            costs["tile_density"] = memory.tile_density(self.grid, model.chunk)
        return costs

    def unverified_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if own_selector(plain(self.config.memory)) else []

    def baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        return self.references("test", evaluator)

    def validation_baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        return self.references("val", evaluator)

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        return reference_scores(
            self.footage, split, tuple(evaluator.samples(split, self.footage.count(split)))
        )

    def series(self, module: StageModule, evaluator: Evaluator, metrics: Scores) -> list[Series]:
        assert isinstance(module, VideoModule)
        if not self.footage.short:
            return []
        return [one for one in (by_absence(self.footage, metrics), by_past(module, evaluator)) if one.x]

    def leaks(self) -> list[str]:
        return self.footage.leaks()

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        assert isinstance(module, VideoModule)
        ((attempt,),) = evaluator.measure(
            "test", 1, partial(module.batches.evaluation, "test"), module.attempts
        )
        if evaluator.ranks.leads:
            draw_attempt(attempt, self.footage, folder)


def build_network(sizes: dict[str, Any], options: dict[str, Any], controls: int) -> VideoTransformer:
    del sizes["denoising_steps"]
    memory = partial(construct, "memory", imported("memory._target_", options.pop("_target_")), **options)
    return VideoTransformer(construct("model", Architecture, **sizes), memory, controls)


def meta_network(settings: str) -> VideoTransformer:
    """The network without weights, which the runs of a grid that differ only in their seed can share."""
    with torch.device("meta"):
        return build_network(*json.loads(settings))
