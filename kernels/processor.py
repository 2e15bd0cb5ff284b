"""LTM attention under the names and the call of DecMem's processor (arXiv 2605.31336)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ablations.kernels.cache import LtmCache
from ablations.kernels.ltm import ltm_attention
from ablations.kernels.settings import check_settings, check_shape, check_tokens


class LTMMetadata(NamedTuple):
    grid: tuple[int, ...]
    topk: int
    tile: tuple[int, ...]
    teacher_forcing: bool


def build_ltm_metadata(
    dit_seq_shape: Sequence[int],
    ltm_topk: int,
    ltm_tile_size: Sequence[int],
    device: torch.device | str | None,
    is_tf: bool = False,
) -> LTMMetadata:
    """It serves any `device`: index tables are made where the inputs lie."""
    check_shape("dit_seq_shape", dit_seq_shape, example="[16,22,40]")
    check_settings(tile=ltm_tile_size, topk=ltm_topk)
    return LTMMetadata(tuple(dit_seq_shape), ltm_topk, tuple(ltm_tile_size), is_tf)


class LTMAttentionProcessor(nn.Module):
    def __init__(self, ltm_tile_size: Sequence[int] = (1, 8, 8)) -> None:
        super().__init__()
        check_shape("ltm_tile_size", ltm_tile_size, example="[1,8,8]")
        self.ltm_tile_size = tuple(ltm_tile_size)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        ltm_metadata: LTMMetadata,
        enable_clean_noise_mask: bool,
        num_frame_per_block: int,
        kv_cache: dict[str, Any] | None = None,
        write_cache: bool = True,
        apply_block_causal_mask: bool = True,
    ) -> Tensor:
        """[B,H,L,D] -> [B,H,L,D]. With `kv_cache`, one layer's own dict, the input is one chunk."""
        (grid, topk, tile, forcing), chunk = ltm_metadata, num_frame_per_block
        if tile != self.ltm_tile_size:
            raise ValueError(
                f"The metadata has tiles of {tile} but the processor of {self.ltm_tile_size}.\n"
                "Give both one ltm_tile_size."
            )
        if forcing != bool(enable_clean_noise_mask):
            raise ValueError("is_tf and enable_clean_noise_mask disagree.\nTeacher forcing needs both.")
        if forcing and (kv_cache is not None or not apply_block_causal_mask):
            raise ValueError(
                "Teacher forcing takes no kv_cache, and needs the causal mask.\nTurn off one of the two."
            )
        settings: dict[str, Any] = {"tile": tile, "topk": topk, "chunk": chunk}
        if kv_cache is None:
            settings["chunk"] = chunk if apply_block_causal_mask else None
            return ltm_attention(query, key, value, grid=grid, teacher_forcing=forcing, **settings)

        # One chunk sees all of itself and of the past, with the causal mask or without.
        check_tokens(query.shape[2], grid, teacher_forcing=False)
        settings["frame"] = grid[1:]
        if kv_cache.get("ltm_settings", settings) != settings:
            raise ValueError(
                f"kv_cache was filled with {kv_cache['ltm_settings']}, not {settings}.\n"
                "Start from an empty dict."
            )
        cache = kv_cache.get("ltm_cache") or LtmCache(**settings)
        output = cache.read(query, key, value)
        if write_cache:
            cache.commit(key, value)
            kv_cache.update(ltm_cache=cache, ltm_settings=settings)
        return output
