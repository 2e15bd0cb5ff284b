"""Time and memory of a training step at the sizes of the H100 studies, on batches that lie on the GPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.models.attention import ARMS
from ablations.models.spectral import transformer as spectral
from ablations.models.spectral.autoencoder import MaskedAutoencoder, reconstruction_loss
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.heads import Segmenter
from ablations.models.video import transformer as video
from ablations.models.video.flow import flow_losses
from ablations.models.video.memories import DenseMemory, RandomMemory, TileMemory, no_memory
from benchmarks.arms import COMPARED
from benchmarks.timing import Row, interleaved_medians, mixed_precision

SMALL = spectral.Architecture(dim=384, depth=12, num_heads=6, patch_size=16, layer_scale=1.0, drop_path=0.1)
SMALL_VIDEO = video.Architecture(dim=432, depth=12, num_heads=6, patch_size=8, chunk=4, window=8)
TILES = {"topk": 80, "tile": (1, 8, 8)}
MEMORIES = {
    "window": no_memory,
    "ltm": partial(TileMemory, **TILES),
    "random": partial(RandomMemory, **TILES),
    "dense": DenseMemory,
}
SIDE, CLASSES = 64, 14


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]
    flops: int  # of the whole batch's forward pass


def small_encoder(arm: str) -> SpectralEncoder:
    attn_drop = 0.0 if arm == "sparse" else 0.1
    return SpectralEncoder(SMALL, partial(ARMS[arm], qkv_bias=True, attn_drop=attn_drop, proj_drop=0.1))


def pretraining(arm: str, batch: int = 256, bands: int = 30) -> Workload:
    model = MaskedAutoencoder(small_encoder(arm), dim=512, depth=4, num_heads=16)
    image, nm = torch.randn(batch, bands, SIDE, SIDE), torch.linspace(420, 2450, bands)
    valid = image.isfinite()
    visible = [torch.rand(batch, count).topk(count // 4).indices.sort().values for count in (bands, 16)]
    return Workload(
        model,
        lambda: reconstruction_loss(model(image, nm, 30.0, *visible), image, valid, *visible).mean(),
        batch * model.flops(bands, (4, 4), bands // 4, 4),
    )


def fine_tuning(arm: str, batch: int = 64, bands: int = 120) -> Workload:
    model = Segmenter(small_encoder(arm), CLASSES)
    image, nm = torch.randn(batch, bands, SIDE, SIDE), torch.linspace(420, 2450, bands)
    labels = torch.randint(CLASSES, (batch, SIDE, SIDE))
    return Workload(
        model, lambda: F.cross_entropy(model(image, nm).float(), labels), batch * model.flops(bands, (4, 4))
    )


def video_training(memory: str, batch: int = 4, frames: int = 48) -> Workload:
    model = video.VideoTransformer(SMALL_VIDEO, MEMORIES[memory], controls=0)
    clean, noise = torch.randn(2, batch, frames, 3, 88, 160)
    levels = torch.rand(batch, frames)
    camera = video.Camera(torch.zeros(batch, frames, 0), torch.zeros(batch, frames, 2))
    return Workload(
        model,
        lambda: flow_losses(model, clean, noise, levels, camera).mean(),
        batch * model.flops(frames, 88, 160),
    )


STAGES = {
    "Pretraining, batch 256, 30 bands": (pretraining, COMPARED),
    "Fine-tuning, batch 64, 120 bands": (fine_tuning, COMPARED),
    "Video, batch 4, 48 frames of 11 x 20 tokens": (video_training, MEMORIES),
}


def stepper(work: Workload, device: torch.device) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with mixed_precision(device):
            loss = work.loss()
        loss.backward()
        nn.utils.clip_grad_norm_(work.model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


def step_cost(title: str, build: Callable[[], Workload], device: torch.device) -> Row:
    with device:
        work = build()
    torch.cuda.reset_peak_memory_stats(device)
    seconds = interleaved_medians({title: stepper(work, device)}, device, rounds=5, warm_up=2)[title]
    peak, rate = torch.cuda.max_memory_allocated(device), 3 * work.flops / seconds
    return Row(title, "", seconds * 1e3, None, "ms", detail=f"{peak / 1e9:.1f} GB, {rate / 1e12:.0f} TFLOP/s")


def measure(device: torch.device) -> list[Row]:
    if device.type != "cuda":
        return [Row("A step of the H100 studies", "", None, None, detail="needs a GPU")]
    return [
        step_cost(f"{stage}: `{arm}`", partial(build, arm), device)
        for stage, (build, arms) in STAGES.items()
        for arm in arms
    ]
