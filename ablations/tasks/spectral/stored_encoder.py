"""Stored encoders: what they record of their data, and loading one for `init_from`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from ablations.config.keys import as_typed
from ablations.config.schema import imported
from ablations.data.dataset import Classes, ImageDataset, Origin, Statistics
from ablations.models.attention import ARMS
from ablations.models.attention.mixer import Mixer
from ablations.models.spectral.checkpoints import load_encoder, read_config
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.task import InputError, shared

SHAPE = ("dim", "depth", "num_heads", "patch_size", "mlp_ratio")
ARM_SHAPE = ("channel_head_dim", "spatial_head_dim", "rank", "skip_pool", "qkv_bias", "qk_norm")
MIXER_SHAPE = ("module", "over", "options")


def describe_inputs(dataset: ImageDataset, statistics: Statistics) -> dict[str, Any]:
    """`inputs` for an encoder's `config.json`."""
    classes = dataset.classes
    return {
        "wavelengths_nm": dataset.wavelengths_nm.tolist(),
        "mean": statistics[0].tolist(),
        "deviation": statistics[1].tolist(),
        "resolution_m": dataset.resolution_m,
        "classes": classes and asdict(classes) | {"index_of_code": [*classes.index_of_code.items()]},
        "origin": dataset.origin and dataset.origin._asdict(),
    }


class Inputs:
    """The same, read back."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.wavelengths_nm = np.array(stored["wavelengths_nm"], np.float64)
        self.statistics = np.array(stored["mean"], np.float32), np.array(stored["deviation"], np.float32)
        self.origin = Origin(**stored["origin"]) if stored.get("origin") else None
        self.classes = None
        if classes := stored["classes"]:
            names, codes = tuple(classes["names"]), dict(classes["index_of_code"])
            self.classes = Classes(names, codes, bool(classes.get("multi_label")))

    def statistics_for(self, dataset: ImageDataset) -> Statistics | None:
        return self.statistics if np.array_equal(self.wavelengths_nm, dataset.wavelengths_nm) else None

    def same_pixels(self, dataset: ImageDataset) -> bool:
        return bool(self.origin and dataset.origin and self.origin.pixels == dataset.origin.pixels)

    def split_anew(self, dataset: ImageDataset) -> bool:
        return self.same_pixels(dataset) and self.origin != dataset.origin


def read_inputs(folder: Path) -> Inputs | None:
    """None for a LESSViT checkpoint, which records none."""
    try:
        return Inputs(stored) if (stored := read_config(folder).get("inputs")) else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / 'config.json'} is missing or damaged. Restore it.") from error


def stored_encoder(config: DictConfig) -> tuple[SpectralEncoder | None, Inputs | None]:
    """Load `init_from`, if it is set, and refuse another architecture."""
    if not config.init_from:
        return None, None
    folder = Path(config.init_from)
    if (folder / "result.json").exists():
        if not (folder / "encoder").exists():
            raise InputError(f"init_from={folder} holds no encoder. Name a spectral run that has finished.")
        folder /= "encoder"
    try:
        encoder = shared(load_encoder, folder)
    except ValueError as error:
        raise InputError(f"init_from: {error}") from error
    if found := mismatches(encoder, config):
        listed = ", ".join(f"{key} is {theirs} (here {ours})" for key, (ours, theirs) in found.items())
        fix = " ".join(f"{key}={theirs}" for key, (_, theirs) in found.items())
        if config.data.window % (patch := encoder.architecture.patch_size):
            fix += f" data.window={4 * patch}"
        raise InputError(f"init_from={folder} has another architecture: {listed}.\nTo match it, set: {fix}")
    return encoder, read_inputs(folder)


def mismatches(encoder: SpectralEncoder, config: DictConfig) -> dict[str, tuple[str, str]]:
    """The settings that differ -> the config's value and the checkpoint's, as a user types them."""
    stored, arm = encoder.architecture, type(encoder.operator)
    pairs: dict[str, tuple[object, object]] = {}
    if arm is not imported("attn._target_", config.attn._target_):
        names = {kind: name for name, kind in (ARMS | {"mixer": Mixer}).items()}
        pairs["attn"] = config.arm, names.get(arm, arm.__name__)
    pairs |= {f"model.{name}": (config.model[name], getattr(stored, name)) for name in SHAPE}
    if (stored.layer_scale is None) != (config.model.layer_scale is None):
        pairs["model.layer_scale"] = config.model.layer_scale, stored.layer_scale
    assert isinstance(encoder.arm, partial)
    options = {"spatial_head_dim": None} | encoder.arm.keywords
    for name in (*ARM_SHAPE, *MIXER_SHAPE):
        if name in options and name in config.attn:
            pairs[f"attn.{name}"] = config.attn[name], options[name]
    if isinstance(mixer := encoder.operator, Mixer):
        interface = config.attn.get("interface", 2)
        if encoder.arm(stored.dim, stored.num_heads, interface=interface).newly_given != mixer.newly_given:
            pairs["+attn.interface"] = interface, options.get("interface", 2)
    return {key: (as_typed(ours), as_typed(its)) for key, (ours, its) in pairs.items() if ours != its}
