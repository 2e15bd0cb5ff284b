"""Encoders on disk, ours and LESSViT's: a folder with `config.json` and `model.safetensors`."""

import json
import pkgutil
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ablations.import_paths import advice_on_error, moved
from ablations.models.attention import ARMS, GridAttention
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.transformer import Architecture
from ablations.models.weights import read_weights, save_weights

FORMAT = 2
LESSVIT_RANGE_NM = (418.24, 2445.53)  # EnMAP's first and last band
LESSVIT_UNUSED = ("decoder.", "encoder.radar_patch_embed.", "encoder.pos_chan_embed.periods_")


def save_encoder(encoder: SpectralEncoder, folder: Path, inputs: dict[str, Any]) -> None:
    """`inputs` records the training data's bands and statistics, for whoever prepares images."""
    assert isinstance(encoder.arm, partial), "only an arm given as partial(cls, **options) can be stored"
    arm = type(encoder.operator)
    config = {
        "format": FORMAT,
        "architecture": asdict(encoder.architecture),
        "arm": {"class": f"{arm.__module__}.{arm.__qualname__}", "options": encoder.arm.keywords},
        "inputs": inputs,
    }
    folder.mkdir(exist_ok=True)
    save_weights(encoder, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def load_encoder(folder: str | Path) -> SpectralEncoder:
    """Load the `encoder` folder of a run, or a LESSViT checkpoint, in eval mode."""
    folder = Path(folder)
    config = read_config(folder)
    if "format" not in config:
        return load_lessvit(folder)
    if config["format"] not in (1, FORMAT):
        raise ValueError(f"{folder} has format {config['format']}, which this release cannot read. Upgrade.")
    try:
        path, options = config["arm"]["class"], config["arm"]["options"]
        if config["format"] == 1:  # `models` was ours, and a mixer had `interface=1` unless it said otherwise
            if path == "models.attention.mixer.Mixer":
                options = {"interface": 1} | options | {"module": moved(options["module"])}
            path = moved(path)
        arm = pkgutil.resolve_name(path)
        if not issubclass(arm, GridAttention):
            raise TypeError(f"{arm} is no arm")
        encoder = SpectralEncoder(Architecture(**config["architecture"]), partial(arm, **options))
    except (KeyError, TypeError, ImportError, AttributeError) as error:
        cause = advice_on_error(error) or f"{error!r}."
        raise ValueError(f"{folder}/config.json describes no encoder that can be built: {cause}") from error
    return filled(encoder, read_tensors(folder), folder)


def load_lessvit(folder: str | Path) -> SpectralEncoder:
    """Load the encoder of a LESSViT checkpoint, in eval mode."""
    folder = Path(folder)
    try:
        encoder = lessvit_encoder(read_config(folder))
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{folder / 'config.json'} is not a LESSViT config: {error!r}.") from error
    weights = {}
    for name, tensor in read_tensors(folder).items():
        if name.startswith(LESSVIT_UNUSED) or not name.startswith("encoder."):
            continue
        if name.endswith("_token"):
            tensor = tensor.flatten()
        elif tensor.ndim > 2:  # the embedding's linear maps are stored as convolutions
            tensor = tensor.flatten(1)
        name = name.removeprefix("encoder.").replace("optical_patch_embed.proj", "embed")
        weights[re.sub(r"^(blocks\.\d+)\.(attn\.)*(?!norm|ls\d|mlp|attn)", r"\1.attn.", name)] = tensor
    return filled(encoder, weights, folder)


def lessvit_encoder(config: dict[str, Any]) -> SpectralEncoder:
    architecture = Architecture(
        dim=config["embed_dim"],
        depth=config["depth"],
        num_heads=config["num_heads"],
        patch_size=config["patch_size"],
        mlp_ratio=config["mlp_ratio"],
        layer_scale=config.get("init_values") or None,
        positions="rotary" if config.get("use_rope_embed") else "absolute",
        rope_base=config.get("rope_embed_base", 100.0),
        wavelength_range_nm=LESSVIT_RANGE_NM,
        attention_radius_m=config["attention_radius"] if config.get("use_perception_field_mask") else None,
        input_scaling="clipped",
    )
    name = config.get("attn_type", "less")
    options = {"qkv_bias": config["qkv_bias"], "qk_norm": config.get("qk_norm", False)}
    if name != "full":
        per_head = config.get("channel_embed_dims_per_head")
        options |= {
            "channel_head_dim": per_head or config["channel_dim"] // config["num_heads"],
            "rank": config.get("rank", 1),
            "skip_pool": config.get("skip_pool", False),
        }
    return SpectralEncoder(architecture, partial(ARMS[name], **options))


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Name a checkpoint's folder.") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = folder / "model.safetensors"
    try:
        return read_weights(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Copy it again.") from error


def filled(encoder: SpectralEncoder, weights: dict[str, Tensor], folder: Path) -> SpectralEncoder:
    ours, theirs = ({(name, x.shape) for name, x in one.items()} for one in (encoder.state_dict(), weights))
    if wrong := sorted({name for name, _ in ours ^ theirs}):
        raise ValueError(
            f"The weights in {folder} do not fit its config.json: {len(wrong)} tensors are missing, extra "
            f"or of another shape, such as {wrong[0]}."
        )
    encoder.load_state_dict(weights)
    return encoder.eval()
