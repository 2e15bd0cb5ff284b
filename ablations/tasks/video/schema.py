"""The video task's settings and metrics. Nothing here imports torch."""

from collections.abc import Collection

from ablations.config.glossary import Glossary, Measure, Subset
from ablations.config.keys import Values
from ablations.config.rules import COUNT, NULL, PATH, POSITIVE, Rule, one_of, whole
from ablations.config.schema import Schema
from ablations.errors import InputError
from ablations.operators.tiles import TILE_RULES, custom_selector, exempt_tiles, resolve_tiles, unused_tiles

MEMORIES = {
    "window": "no_memory",
    "ltm": "TileMemory",
    "ltm_only": "LoneTileMemory",
    "random": "RandomMemory",
    "dense": "DenseMemory",
}
NEEDS_VIDEO = "task=video needs a video data set. Set data=flights or data=clips."


def settle(values: Values, overridden: Collection[str]) -> None:
    if "train_bands" in values["data"]:
        raise InputError(NEEDS_VIDEO)
    resolve_tiles(values, values["model"]["chunk"])


SCHEMA = Schema(
    arm_key="memory",
    glossary=Glossary(
        measures={
            "psnr": Measure("PSNR", "max", margin=0.1, unit="dB"),
            "ssim": Measure("SSIM", "max"),
            "mass_recall": Measure("mass recall", "max"),
            "hit_rate": Measure("hit rate", "max"),
            "loss": Measure("loss", "min"),
        },
        subsets={
            "revisit": Subset("kind of frame", "revisits"),
            "first_visit": Subset("kind of frame", "first visits"),
            "short": Subset("kind of frame", "all, at the training length"),
            "distance": Subset("distance in frames", "distance"),
        },
        stages={"finetune": "Fine-tuning"},
    ),
    rules={
        "task.stages": Rule(lambda stages: stages == ["finetune"], "[finetune]"),
        "model": {
            **dict.fromkeys(["dim", "depth", "num_heads", "patch_size", "chunk", "denoising_steps"], COUNT),
            **dict.fromkeys(["mlp_ratio", "rope_base"], POSITIVE),
            "window": whole(0),
        },
        "ltm": TILE_RULES,
        "data": {
            **dict.fromkeys(["frames", "context", "height", "width", "size", "stride", "absence"], COUNT),
            **dict.fromkeys(["test_frames", "test_context", "pieces"], COUNT | NULL),
            "positions": one_of("ground", "frame"),
            "root": PATH,
            "splits": PATH | NULL,
            "split_seed": whole(0),
            "skip": whole(0) | NULL,
        },
    },
    open_sections=("memory", "data"),
    settle=settle,
    unused=lambda values, interpolated: unused_tiles(f"memory={values['arm']}", interpolated),
    added={"memory.select": "mean"},
    exempt=exempt_tiles("memory") | {"task.name": "no other task has these sections"},
    fingerprinted=(
        *("frames", "context", "test_frames", "test_context", "height", "width", "size"),
        *("root", "splits", "split_seed", "skip", "stride", "absence", "positions", "pieces"),
    ),
    shipped_arms={name: f"ablations.models.video.memories.{kind}" for name, kind in MEMORIES.items()},
    own_parts=custom_selector,
    mlp_keys=("model.mlp_ratio", "model.dim"),
    baseline="window",
    sweep="memory",
    batch_keys=("model.chunk", "model.patch_size"),
)
