"""A pretraining step of `less` at size small, beside the model as its formulas read."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ablations.models.attention import LessAttention
from ablations.models.initialisation import initialise
from ablations.models.spectral.autoencoder import MaskedAutoencoder, crossing, reconstruction_loss
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.transformer import EVERY_TOKEN, Architecture, Block, frame_grid
from benchmarks.timing import Row, check_agreement, interleaved_medians, milliseconds, mixed_precision
from tests.models.literal import literal_forward

SMALL = Architecture(dim=384, depth=12, num_heads=6, patch_size=16, layer_scale=1.0)
BANDS, SIDE, VISIBLE_BANDS, VISIBLE_PATCHES = 30, 64, 7, 4
BATCH = {"cpu": 4, "cuda": 256}
H100_FLOPS = 989e12  # dense bf16, in the SXM form


def literal_block(block: Block, x: Tensor, keep: Tensor, *places: object) -> Tensor:
    *arguments, part = places
    x = x + block.ls1(literal_forward(block.attn, block.norm1(x), *arguments))
    return part.of(x + block.ls2(block.mlp(block.norm2(x))))


def literal_autoencoder(
    model: MaskedAutoencoder, image: Tensor, nm: Tensor, resolution_m: float, bands: Tensor, patches: Tensor
) -> Tensor:
    """Embeds every patch, then keeps the visible ones."""
    encoder = model.encoder
    pixels, places = encoder.patchify(image, nm, resolution_m)
    real = encoder.embed(pixels)[crossing(bands, patches)]
    grid = frame_grid(real, encoder.cls_token, encoder.channel_cls_token, encoder.spatial_cls_token)
    return model.decoder(
        encoder.transform(grid, places.select(bands, patches), EVERY_TOKEN), places, bands, patches
    )


def measure(device: torch.device) -> list[Row]:
    encoder = SpectralEncoder(SMALL, partial(LessAttention, qkv_bias=True))
    fast = MaskedAutoencoder(encoder, dim=512, depth=4, num_heads=16)
    initialise(fast, seed=0)
    literal = copy.deepcopy(fast.to(device))
    literal.forward = partial(literal_autoencoder, literal)
    for block in (*literal.encoder.blocks, *literal.decoder.blocks):
        block.forward = partial(literal_block, block)
    on_gpu, batch = device.type == "cuda", BATCH[device.type]
    for block in (*fast.encoder.blocks, *fast.decoder.blocks) if on_gpu else ():
        block.compile()  # all at once would take minutes

    image = torch.randn(batch, BANDS, SIDE, SIDE, device=device)
    nm, valid = torch.linspace(420, 2450, BANDS, device=device), image.isfinite()
    visible = [
        torch.rand(batch, count, device=device).topk(kept).indices.sort().values
        for count, kept in ((BANDS, VISIBLE_BANDS), (16, VISIBLE_PATCHES))
    ]

    def backward(model: nn.Module) -> Tensor:
        model.zero_grad()
        with mixed_precision(device):
            loss = reconstruction_loss(model(image, nm, 30.0, *visible), image, valid, *visible).mean()
        loss.backward()
        return loss

    def stepper(model: nn.Module, fused: bool | None) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-4, fused=fused)

        def step() -> None:
            backward(model)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return step

    found, expected = (
        (backward(m), torch.cat([p.grad.flatten() for p in m.parameters()])) for m in (fast, literal)
    )
    check_agreement(found, expected, 5e-2 if on_gpu else 1e-4)
    medians = interleaved_medians(
        {"fast": stepper(fast, True), "literal": stepper(literal, None)}, device, rounds=9
    )
    rate = 3 * batch * fast.flops(BANDS, (4, 4), VISIBLE_BANDS, VISIBLE_PATCHES) / medians["fast"]
    share = f", {rate / H100_FLOPS:.0%} of an H100's peak, compiled" if on_gpu else ""
    return [
        Row(
            f"A pretraining step of `less`, size small, batch {batch}",
            "the literal model",
            medians["literal"] / medians["fast"],
            1.5 if on_gpu else 1.3,
            detail=f"{milliseconds(medians)}; {rate / 1e9:,.0f} GFLOP/s{share}",
        )
    ]
