"""The speed of LTM attention."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ablations.kernels import SELECTORS, LtmCache, ltm_attention, resolve_backend, tile_numbers
from ablations.kernels.block_sparse import attend
from ablations.kernels.verify import TOLERANCES
from ablations.probing.measuring import best_seconds
from ablations.training.memory import PeakMemory
from benchmarks.timing import Row, check_agreement, interleaved_medians, milliseconds

TILE = (1, 8, 8)
SLOTS = prod(TILE)
FRAME = (16, 16)
FRAME_TOKENS = prod(FRAME)
CHUNK = 4


class Setting(NamedTuple):
    frames: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    speed_up: float
    rounds: int

    @property
    def tiles(self) -> int:
        return self.frames * FRAME_TOKENS // SLOTS

    @property
    def topk(self) -> int:
        return self.tiles // 8

    def draw(self, count: int, frames: int, device: torch.device) -> list[Tensor]:
        shape = (1, self.heads, frames * FRAME_TOKENS, self.head_dim)
        return [torch.randn(shape, device=device, dtype=self.dtype) for _ in range(count)]


SETTINGS = {
    "cpu": Setting(frames=32, heads=4, head_dim=64, dtype=torch.float32, speed_up=4, rounds=7),
    "cuda": Setting(frames=128, heads=12, head_dim=128, dtype=torch.bfloat16, speed_up=6, rounds=21),
}


def forward_and_backward(attention: Callable[..., Tensor], tensors: list[Tensor]) -> tuple[Tensor, ...]:
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    output = attention(*inputs)
    return output, *torch.autograd.grad(output, inputs, tensors[3])


def against_dense(setting: Setting, device: torch.device) -> Row:
    tensors = setting.draw(4, setting.frames, device)
    grid = (setting.frames, *FRAME)
    sparse = partial(ltm_attention, grid=grid, tile=TILE, topk=setting.topk)

    # The very call that is timed must equal SDPA under the mask of its choice, checked on the first head.
    chosen: list[Tensor] = []
    found = forward_and_backward(partial(sparse, on_select=chosen.append), tensors)
    numbers = tile_numbers(grid, TILE).flatten().to(device)
    listed = F.one_hot(chosen[0][0, 0], setting.tiles).any(1)  # [T,T]
    masked = partial(F.scaled_dot_product_attention, attn_mask=listed[numbers][:, numbers])
    expected = forward_and_backward(masked, [x[:, :1] for x in tensors])
    check_agreement([x[:, :1] for x in found], expected, TOLERANCES[setting.dtype])

    works: dict[str, Callable[..., Tensor]] = {"ltm": sparse, "dense": F.scaled_dot_product_attention}
    medians = interleaved_medians(
        {name: partial(forward_and_backward, work, tensors) for name, work in works.items()},
        device,
        rounds=setting.rounds,
    )
    return Row(
        f"ltm_attention, forward + backward, {prod(grid):,} tokens, {setting.topk} of {setting.tiles} tiles",
        "dense SDPA",
        medians["dense"] / medians["ltm"],
        setting.speed_up,
        detail=milliseconds(medians),
    )


def flex_on(ranking: Tensor, topk: int) -> Callable[..., Tensor]:
    """Compiled FlexAttention on the first `topk` tiles of each ranking [B,H,T,T], as unmasked blocks."""
    counts = torch.full_like(ranking[..., 0], topk)
    mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), ranking, counts, ranking, BLOCK_SIZE=SLOTS)
    # Its default kernels take blocks of 128 on an H100. Tuning finds the best of those that fit our tiles.
    return partial(torch.compile(flex_attention, mode="max-autotune-no-cudagraphs"), block_mask=mask)


def against_other_kernels(setting: Setting, device: torch.device) -> list[Row]:
    work = "The Triton kernel, forward + backward"
    if device.type != "cuda":
        return [Row(work, "FlexAttention, vsa", None, None, detail="needs a GPU")]
    tensors = setting.draw(4, setting.frames, device)
    ranking = torch.rand(1, setting.heads, setting.tiles, setting.tiles, device=device).argsort().int()
    sizes = torch.full((setting.tiles,), SLOTS, dtype=torch.int32, device=device)
    on_lists = partial(attend, indices=ranking[..., : setting.topk].contiguous(), kv_sizes=sizes)

    rivals, rows = {"FlexAttention": flex_on(ranking, setting.topk)}, []
    try:
        resolve_backend(
            "vsa", device=device, dtype=setting.dtype, head_dim=setting.head_dim, tile_slots=SLOTS
        )
        rivals["vsa"] = partial(on_lists, backend="vsa")
    except ValueError as refusal:
        rows.append(Row(work, "vsa", None, 1, detail=str(refusal).splitlines()[0]))
    ours = partial(forward_and_backward, partial(on_lists, backend="triton"), tensors)
    for name, rival in rivals.items():
        theirs = partial(forward_and_backward, rival, tensors)
        check_agreement(ours(), theirs(), TOLERANCES[setting.dtype])
        medians = interleaved_medians({"triton": ours, name: theirs}, device, rounds=setting.rounds)
        rows.append(Row(work, name, medians[name] / medians["triton"], 1, detail=milliseconds(medians)))
    return rows


def streaming(setting: Setting, device: torch.device) -> Row:
    q, k, v = setting.draw(3, CHUNK, device)
    reads = {}
    for frames in 100, 1000:
        cache = LtmCache(frame=FRAME, tile=TILE, topk=setting.topk, chunk=CHUNK)
        past = [setting.draw(2, CHUNK, device) for _ in range(frames // CHUNK)]
        for keys, values in past:
            cache.commit(keys, values)
        reads[f"{frames:,} frames"] = partial(cache.read, q, k, v)
        if frames == 100:
            whole = [torch.cat(chunks, dim=2) for chunks in zip(*past, (k, v), strict=True)]
            queries = q.repeat(1, 1, len(past) + 1, 1)
            grid = (frames + CHUNK, *FRAME)
            at_once = ltm_attention(queries, *whole, grid=grid, tile=TILE, topk=setting.topk, chunk=CHUNK)
            check_agreement([cache.read(q, k, v)], [at_once[:, :, -q.shape[2] :]], TOLERANCES[setting.dtype])
    medians = interleaved_medians(reads, device, rounds=51)
    return Row(
        f"One streamed chunk of {CHUNK} frames, 1,000 frames cached",
        "100 frames cached",
        medians["1,000 frames"] / medians["100 frames"],
        1.5,
        unit="times the time",
        at_most=True,
        detail=milliseconds(medians),
    )


def memory(device: torch.device) -> list[Row]:
    """In small tiles, where selection has the most pairs to score. The selector that takes most counts."""

    def peak(attention: Callable[..., Tensor], frames: int) -> int:
        tensors = SETTINGS["cpu"]._replace(heads=1).draw(4, frames, device)
        with PeakMemory() as counted:
            forward_and_backward(attention, tensors)
        return counted.peak

    def peak_with(select: str, frames: int) -> int:
        layout = {"grid": (frames, *FRAME), "tile": (1, 2, 2), "topk": 16, "chunk": CHUNK}
        return peak(partial(ltm_attention, **layout, select=select), frames)

    sparse = {frames: max(peak_with(select, frames) for select in SELECTORS) for frames in (64, 256)}
    with FakeTensorMode():  # the same tensors, without the minutes that a CPU would take
        dense = peak(F.scaled_dot_product_attention, 256)
    work = "Peak memory of ltm_attention, 65,536 tokens in tiles of 1 x 2 x 2"
    return [
        Row(
            work,
            beside,
            sparse[256] / other,
            target,
            "times the memory",
            True,
            f"{sparse[256] / 1e6:.0f} and {other / 1e6:.0f} MB",
        )
        for beside, other, target in (("dense SDPA", dense, 3), ("16,384 tokens", sparse[64], 4))
    ]


def causal_speed(
    shape: tuple[int, ...],
    tiles: dict[int, float | None],
    attended: int,
    device: torch.device,
    decoding: bool = False,
) -> list[Row]:
    """`shape` is batch, heads, key heads and tokens. `tiles` gives each size's target on a CPU."""
    batch, heads, groups, tokens = shape
    queries, dtype = 1 if decoding else tokens, SETTINGS[device.type].dtype
    sizes = (heads, queries), (groups, tokens), (groups, tokens), (heads, queries)
    tensors = [torch.randn(batch, *size, 64, device=device, dtype=dtype) for size in sizes]
    dense = partial(F.scaled_dot_product_attention, enable_gqa=True)
    sparse = [partial(ltm_attention, causal=True, tile=tile, topk=attended // tile) for tile in tiles]

    positions = torch.arange(tokens, device=device)
    for tile, attention in zip(tiles, sparse, strict=True):  # its last rows must be those of masked SDPA
        chosen: list[Tensor] = []
        found = attention(*tensors[:3], on_select=chosen.append)[:, :, -16:]
        mask = (chosen[0][:, :, -16:, :, None] == positions // tile).any(3) & (
            positions <= positions[-found.shape[2] :, None]
        )
        check_agreement([found], [dense(tensors[0][:, :, -16:], *tensors[1:3], mask)], TOLERANCES[dtype])

    works = [
        partial(work, *tensors[:3]) if decoding else partial(forward_and_backward, work, tensors)
        for work in (partial(dense, is_causal=not decoding), *sparse)
    ]
    baseline, *seconds = best_seconds(works, device)
    kind = "decoding" if decoding else "forward + backward"
    return [
        Row(
            f"Causal, {kind}, {batch} x {tokens:,} tokens, {attended // tile} tiles of {tile}",
            "causal SDPA",
            baseline / taken,
            target if device.type == "cpu" else None,
            detail=milliseconds({"ltm": taken, "dense": baseline}),
        )
        for (tile, target), taken in zip(tiles.items(), seconds, strict=True)
    ]


def causal_memory(device: torch.device) -> Row:
    peaks = []
    for tokens in 4096, 16384:
        tensors = [torch.randn(1, 2, tokens, 64, device=device) for _ in range(4)]
        with PeakMemory() as counted:
            forward_and_backward(partial(ltm_attention, causal=True, tile=64, topk=8), tensors)
        peaks.append(counted.peak)
    detail = f"{peaks[1] / 1e6:.0f} and {peaks[0] / 1e6:.0f} MB"
    work = "Causal, peak memory at 16,384 tokens, 8 tiles of 64"
    return Row(work, "4,096 tokens", peaks[1] / peaks[0], 4.2, "times the memory", True, detail)


def causal(device: torch.device) -> list[Row]:
    return [
        *causal_speed((1, 2, 2, 8192), {64: 3.5, 16: None, 8: None}, 512, device),
        *causal_speed((1, 2, 2, 16384), {64: 5}, 512, device),
        *causal_speed((16, 2, 2, 512), {32: None}, 128, device),
        *causal_speed((1, 8, 2, 2048), {64: None}, 512, device, decoding=True),
        *causal_speed((1, 8, 2, 32768), {64: None}, 512, device, decoding=True),
        causal_memory(device),
    ]


def measure(device: torch.device) -> list[Row]:
    setting = SETTINGS[device.type]
    return [
        against_dense(setting, device),
        *against_other_kernels(setting, device),
        streaming(setting, device),
        *(memory(device) if device.type == "cpu" else []),
        *causal(device),
    ]
