"""Start fine-tuning from a stored encoder: one of our runs, or a LESSViT checkpoint."""

from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from ablations.config.keys import as_typed
from ablations.config.schema import imported
from ablations.errors import InputError
from ablations.models import load_encoder
from ablations.models.attention import ARMS
from ablations.models.attention.mixer import Mixer
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.task import shared
from ablations.tasks.spectral.inputs import Inputs, read_inputs

SHAPE = ("dim", "depth", "num_heads", "patch_size", "mlp_ratio")
ARM_SHAPE = ("channel_head_dim", "spatial_head_dim", "rank", "skip_pool", "qkv_bias", "qk_norm")
MIXER_SHAPE = ("module", "over", "options")


def stored_encoder(config: DictConfig) -> tuple[SpectralEncoder, Inputs | None]:
    """Load `init_from`, and refuse another architecture."""
    folder = Path(config.init_from)
    if (folder / "result.json").exists():
        if not (folder / "encoder").exists():
            raise InputError(f"init_from={folder} holds no encoder. Name a spectral run that has finished.")
        folder /= "encoder"
    try:
        encoder = shared(load_encoder, folder)
    except ValueError as error:
        raise InputError(f"init_from: {error}") from error
    if found := differences(encoder, config):
        listed = ", ".join(
            f"{key} is {as_typed(theirs)} (here {as_typed(ours)})" for key, (ours, theirs) in found.items()
        )
        fix = " ".join(f"{key}={as_typed(theirs)}" for key, (_, theirs) in found.items())
        if config.data.window % (patch := encoder.architecture.patch_size):
            fix += f" data.window={4 * patch}"
        raise InputError(f"init_from={folder} has another architecture: {listed}.\nTo match it, set: {fix}")
    return encoder, read_inputs(folder)


def differences(encoder: SpectralEncoder, config: DictConfig) -> dict[str, tuple[object, object]]:
    """key -> (ours, the checkpoint's)."""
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
    pairs |= {
        f"attn.{name}": (config.attn[name], options[name])
        for name in (*ARM_SHAPE, *MIXER_SHAPE)
        if name in options and name in config.attn
    }
    if isinstance(mixer := encoder.operator, Mixer):
        interface = config.attn.get("interface", 2)
        if encoder.arm(stored.dim, stored.num_heads, interface=interface).newly_given != mixer.newly_given:
            pairs["+attn.interface"] = interface, options.get("interface", 2)
    return {key: (ours, theirs) for key, (ours, theirs) in pairs.items() if ours != theirs}
