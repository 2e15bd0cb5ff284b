"""`less` and `additive` beside their literal forms, their kernel calls, and `full` with dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.models import build_attention
from ablations.models.attention import GridAttention
from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.positions import Positions, rotary_tables
from ablations.models.spectral.transformer import Architecture
from benchmarks.timing import Row, check_agreement, interleaved_medians, milliseconds, mixed_precision
from tests.models.literal import literal_forward

COMPARED = ("less", "full", "additive", "sparse")
DIM, HEADS, BANDS, PATCH_GRID = 384, 6, 120, (8, 8)
BATCH = {"cpu": 4, "cuda": 64}
TOLERANCE = {"cpu": 1e-4, "cuda": 3e-2}  # fp32 and bf16
SPEED_UP = {"cpu": 4, "cuda": 3}


def small_arm(name: str, device: torch.device, **options: float) -> GridAttention:
    return build_attention(
        name, dim=DIM, num_heads=HEADS, channel_dim=24, spatial_dim=96, qkv_bias=True, **options
    ).to(device)


def passes(
    arm: GridAttention, batch: int, bands: int, patch_grid: tuple[int, int], device: torch.device
) -> Callable[[Callable[..., Tensor]], tuple[Tensor, ...]]:
    """For one input, a function that runs a form of the arm forward and backward."""
    places = Positions.unmasked(torch.linspace(420, 2450, bands, device=device), patch_grid, 30.0)
    rope = rotary_tables(places, arm.rotary_widths, 100.0, (400.0, 2500.0))
    x = torch.randn(batch, bands + 1, places.patches.shape[1] + 1, arm.dim, device=device, requires_grad=True)
    gradient = torch.randn_like(x)

    def forward_and_backward(form: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        with mixed_precision(device):
            output = form(x, None, rope, patch_grid)
        return output, *torch.autograd.grad(output, [x, *arm.parameters()], gradient.to(output.dtype))

    return forward_and_backward


def kept_bytes(work: Callable[[], object], arm: nn.Module) -> int:
    """Of the activations that autograd keeps for the backward pass, the input included."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    weights = {parameter.untyped_storage().data_ptr() for parameter in arm.parameters()}
    return sum(size for address, size in kept.items() if address not in weights)


def against_literal(name: str, device: torch.device) -> list[Row]:
    arm, batch = small_arm(name, device), BATCH[device.type]
    run = passes(arm, batch, BANDS, PATCH_GRID, device)
    works = {"fast": partial(run, arm), "literal": partial(run, partial(literal_forward, arm))}
    # The weights' gradients go as one vector: some, such as a key's bias, are zero but for rounding.
    found, expected = (
        (*r[:2], torch.cat([g.flatten() for g in r[2:]])) for r in (w() for w in works.values())
    )
    check_agreement(found, expected, TOLERANCE[device.type])
    medians = interleaved_medians(works, device, rounds=9)
    fast, literal = (kept_bytes(work, arm) for work in works.values())
    return [
        Row(
            f"`{name}`, forward + backward, grid {batch} x 121 x 65",
            "the literal form",
            medians["literal"] / medians["fast"],
            SPEED_UP[device.type],
            detail=milliseconds(medians),
        ),
        Row(
            f"`{name}`, memory kept for backward",
            "the literal form",
            fast / literal,
            0.5 if device.type == "cpu" else None,
            unit="of it",
            at_most=True,
            detail=f"fast {fast / 1e6:,.0f} MB, literal {literal / 1e6:,.0f} MB",
        ),
    ]


def cost_of_dropout(device: torch.device) -> Row:
    """A large ratio means that dropout has pushed `full` off its fused kernel."""
    works = {}
    for share in 0.0, 0.1:
        arm = small_arm("full", device, attn_drop=share)
        works[f"attn_drop={share}"] = partial(passes(arm, BATCH[device.type], 30, (4, 4), device), arm)
    medians = interleaved_medians(works, device, rounds=7)
    ratio = medians["attn_drop=0.1"] / medians["attn_drop=0.0"]
    work = "`full` with attention dropout, 527 tokens"
    return Row(work, "without", ratio, None, unit="times the time", detail=milliseconds(medians))


class KernelCalls(TorchDispatchMode):
    """Counts the calls of ATen operators other than views. Each costs the host time, whatever its size."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view and func is not torch.ops.aten._unsafe_view.default
        return func(*args, **(kwargs or {}))


def calls_in_a_step(name: str, device: torch.device) -> int:
    """The forward and backward pass of an encoder of size small. The grid's size does not matter."""
    architecture = Architecture(dim=DIM, depth=12, num_heads=HEADS, patch_size=4, layer_scale=1.0)
    encoder = SpectralEncoder(architecture, lambda *_, **__: small_arm(name, device)).to(device)
    image, nm = torch.randn(2, 4, 8, 8, device=device), torch.linspace(420, 2450, 4, device=device)
    with KernelCalls() as calls:
        with mixed_precision(device):
            output = encoder(image, nm, 30.0)
        output.sum().backward()
    return calls.count


def kernel_calls(device: torch.device) -> list[Row]:
    calls = {name: calls_in_a_step(name, device) for name in ("less", "additive", "full")}
    return [
        Row(
            f"`{name}`, kernel calls of a step at size small",
            "`full`",
            calls[name] / calls["full"],
            None,
            unit="times as many",
            detail=f"{name} {calls[name]:,}, full {calls['full']:,}",
        )
        for name in ("less", "additive")
    ]


def measure(device: torch.device) -> list[Row]:
    literal = [*against_literal("less", device), *against_literal("additive", device)]
    return [*literal, *kernel_calls(device), cost_of_dropout(device)]
