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
from ablations.models.video.memories import TileMemory
from ablations.models.video.transformer import Architecture, VideoTransformer
from ablations.operators.selector import selector_checks
from ablations.operators.tiles import custom_selector, padding_notes
from ablations.store.result import Scores, Series
from ablations.task import Check, Evaluator, Hardware, InputError, StageModule, Task, build_data, shared
from ablations.tasks.video.episodes import VideoDataset
from ablations.tasks.video.flights import Flights
from ablations.tasks.video.module import VideoBatches, VideoModule
from ablations.tasks.video.pictures import draw_attempt
from ablations.tasks.video.schema import NEEDS_VIDEO, SCHEMA
from ablations.tasks.video.scores import metric_names, reference_scores
from ablations.tasks.video.series import by_absence, by_past
from ablations.training.backend import expected_backend, verified_backend

MAX_PADDED_SLOTS = 128  # the GPU kernels' largest tile, which small samples may be padded to


class VideoTask(Task):
    schema = SCHEMA

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        super().__init__(config, hardware)
        self.data: VideoDataset = build_data(config.data)
        data, chunk = self.data, config.model.chunk
        if not isinstance(data, VideoDataset):
            raise InputError(NEEDS_VIDEO)
        self.hashes_all_data = isinstance(data, Flights)
        for prefix, (_, context) in data.lengths.items():
            if context % chunk:
                raise InputError(
                    f"{prefix}context={context} is not a whole number of chunks of model.chunk={chunk}, "
                    "so a chunk would be part given and part generated. Change one of the two."
                )
        self.network_settings = json.dumps([plain(config.model), plain(config.memory), data.controls])
        self.sample_shape = (data.short or data).frames, data.height, data.width  # in training
        with building("model", "memory"):
            self.meta_network = network = shared(meta_network, self.network_settings)
            self.grid = network.grid(*self.sample_shape)
        self.memory = memory = network.layers[0].memory
        self.metrics = [f"test/{name}" for name in metric_names(data, isinstance(memory, TileMemory))]
        self.notices = list(data.notices)
        reach = network.architecture.reach if memory is None or memory.beside_window else 0
        if data.absence is not None and reach > data.absence:
            self.notices.append(
                f"The windows of all layers together reach {reach} frames back, past data.absence="
                f"{data.absence}, so some revisits need no long-term memory."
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
        self.notices += padding_notes(self.grid, memory.tile, self.resized)
        if memory.tile_density(self.grid, self.config.model.chunk) == 1:
            self.notices.append(
                f"ltm.topk={memory.topk} covers every tile of a sample, so this memory is the dense one"
                + (" in training." if self.data.short else ".")
            )

    def resized(self, rows: int, columns: int) -> str:
        """The overrides that give a frame so many tokens, or a multiple."""
        patch = self.config.model.patch_size
        if "size" in self.config.data:
            return f"data.size={math.lcm(rows, columns) * patch}"
        return f"data.height={rows * patch} data.width={columns * patch}"

    def data_identity(self, stage: str) -> dict[str, Any]:
        return self.data.identity()

    def batches(self, stage: str) -> VideoBatches:
        config = self.config
        return VideoBatches(self.data, stage, config[stage].batch_size, config.seed, config.model.chunk)

    def module(self, stage: str) -> VideoModule:
        network = build_network(self.network_settings)
        return VideoModule(network, self.batches(stage), self.config.model.denoising_steps)

    @classmethod
    def check_arm(cls, config: DictConfig, hardware: Hardware, baseline: DictConfig | None) -> list[Check]:
        memory, unverified = plain(config.memory), super().check_arm(config, hardware, baseline)
        if not custom_selector(memory):
            return unverified
        checks = selector_checks(memory, config.model)
        return checks if memory["_target_"] in SCHEMA.shipped_arms.values() else checks + unverified

    def backend(self, device: torch.device) -> str | None:
        config, precision, spec = self.config, self.hardware.precision, self.meta_network.architecture
        if "backend" not in config.memory:
            return None
        return verified_backend(config.memory, precision, device, spec.head_dim)

    def costs(self, module: StageModule) -> dict[str, float]:
        spec, memory = self.meta_network.architecture, self.memory
        costs = {"flops": float(self.meta_network.flops(*self.sample_shape))}
        if isinstance(memory, TileMemory):
            backend = expected_backend(self.config.memory, self.hardware, spec.head_dim)
            padding = memory.padding_flops(self.grid, spec.chunk, spec.num_heads, spec.head_dim, backend)
            costs["padded_flops"] = costs["flops"] + spec.depth * padding
            costs["tile_density"] = memory.tile_density(self.grid, spec.chunk)
        return costs

    def unverified_costs(self, module: StageModule) -> list[str]:
        return ["flops"] if custom_selector(plain(self.config.memory)) else []

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        return reference_scores(self.data, split, tuple(evaluator.samples(split, self.data.count(split))))

    def series(self, module: StageModule, evaluator: Evaluator, metrics: Scores) -> list[Series]:
        assert isinstance(module, VideoModule)
        plots = [by_absence(self.data, metrics), by_past(module, evaluator)] if self.data.short else []
        return [plot for plot in plots if plot.x]

    def leaks(self) -> list[str]:
        return self.data.leaks()

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        assert isinstance(module, VideoModule)
        make = partial(module.batches.evaluation, self.data, "test")
        ((attempt,),) = evaluator.measure("test", 1, make, partial(module.attempts, self.data))
        if evaluator.ranks.leads:
            draw_attempt(attempt, self.data, folder)


def build_network(settings: str) -> VideoTransformer:
    sizes, options, controls = json.loads(settings)
    del sizes["denoising_steps"]
    memory = partial(construct, "memory", imported("memory._target_", options.pop("_target_")), **options)
    return VideoTransformer(construct("model", Architecture, **sizes), memory, controls)


def meta_network(settings: str) -> VideoTransformer:
    """The network without weights, which the runs of a grid that differ only in their seed can share."""
    with torch.device("meta"):
        return build_network(settings)
