"""Seeded random grids, tiles and chunks, with inputs to match."""

import random
from math import prod

import torch

SEEDS = range(12)


def draw_settings(seed):
    """Often with partial tiles, deep tiles and a short last chunk, and always with two chunks or more."""
    pick = random.Random(seed).randint
    tile = (pick(1, 3), pick(1, 3), pick(1, 3))
    chunk = tile[0] * pick(1, 2)
    grid = (pick(chunk + 1, 3 * chunk + 1), pick(1, 5), pick(1, 5))
    return {"grid": grid, "tile": tile, "topk": pick(1, 6), "chunk": chunk}


def draw_inputs(seed, grid, copies=1):
    """q, k and v, stacked: [3,B,H,L,D]."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 1 + seed % 3, 2, copies * prod(grid), 8, generator=generator)


def chunk_of_token(grid, chunk):
    return torch.arange(prod(grid)) // (chunk * grid[1] * grid[2])


def allowed_tokens(grid, chunk, teacher_forcing):
    """The rule of each mode, written out token by token: [L,L]."""
    chunks = chunk_of_token(grid, chunk or grid[0])
    causal, own = chunks[:, None] >= chunks, chunks[:, None] == chunks
    if not teacher_forcing:
        return causal
    return torch.cat([torch.cat([causal, torch.zeros_like(own)], 1), torch.cat([causal & ~own, own], 1)])


def in_mode(settings, mode):
    chunk = None if mode == "open" else settings["chunk"]
    return settings | {"chunk": chunk, "teacher_forcing": mode == "teacher_forcing"}
