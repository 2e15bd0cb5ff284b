"""Small models, built from the project's own YAML files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from ablations.models.initialisation import initialise
from ablations.models.spectral.autoencoder import MaskedAutoencoder
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.transformer import Architecture
from ablations.models.video import transformer as video
from ablations.models.video.memories import DenseMemory, RandomMemory, TileMemory, no_memory

ARM_FILES = {path.stem: path for path in sorted((Path(__file__).parents[2] / "conf/attn").glob("*.yaml"))}
MEMORIES = {"window": no_memory, "ltm": TileMemory, "random": RandomMemory, "dense": DenseMemory}
TINY = Architecture(dim=32, depth=2, num_heads=2, patch_size=2, mlp_ratio=2.0, layer_scale=1.0)


def arm_factory(name, **options):
    shared = {"fusion_init_scale": 1.0, "ltm": {"topk": 2, "tile": [2, 2, 2], "backend": "auto"}}
    if name == "mixer":
        options = {"module": "timm.layers.Attention", "over": "axial"} | options
    config = OmegaConf.create({**shared, "attn": OmegaConf.load(ARM_FILES[name])})
    return instantiate(config.attn, _partial_=True, _convert_="all", **options)


def encoder(name, options=None, seed=0, **architecture):
    model = SpectralEncoder(replace(TINY, **architecture), arm_factory(name, **(options or {})))
    initialise(model, seed)
    return model


def autoencoder(name, options=None, seed=0, **architecture):
    model = MaskedAutoencoder(encoder(name, options, **architecture), dim=32, depth=1, num_heads=2)
    initialise(model, seed)
    return model


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def wavelengths(count):
    return torch.linspace(450, 2300, count)


def random_rope(arm, batch, bands, patches):
    by_patch, by_band = (
        noise(batch, length, width // 2, seed=length).tile(2)
        for length, width in zip((patches, bands), arm.rotary_widths, strict=True)
    )
    return by_patch.sin(), by_patch.cos(), by_band.sin(), by_band.cos()


def scrambled(module):
    """With biases and norms that are not zeros and ones, which would hide mistakes."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(0.3 * noise(*parameter.shape, seed=index))
    return module


def video_model(memory, *, dim=16, **tiles):
    factory = MEMORIES[memory]
    sizes = {"dim": dim, "depth": 2, "num_heads": 2, "patch_size": 2, "chunk": 2, "window": 2}
    memory = partial(factory, **tiles) if memory in ("ltm", "random") else factory
    return video.VideoTransformer(video.Architecture(**sizes), memory, controls=3)


def clip(frames, height, width):
    """Clean frames, noise, noise levels and the camera, on the default device."""
    camera = video.Camera(torch.randn(2, frames, 3), torch.randint(-9, 9, (2, frames, 2)))
    return *torch.randn(2, 2, frames, 3, height, width), torch.rand(2, frames), camera
