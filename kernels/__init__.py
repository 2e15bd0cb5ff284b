"""Top-k block-sparse attention: tiling, selection and the kernels beneath them.

Axes: B batch, H heads, L tokens, D head width, T tiles (Tq of queries, Tk of keys), S slots in a tile,
K tiles listed for one query tile, G global keys.

Names that need torch load on first use, so settings can be checked without waiting for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ablations.import_paths import give_way
from ablations.kernels.settings import (
    BACKENDS,
    SELECTORS,
    attended_pairs,
    check_settings,
    kernel_flops,
    ranking_flops,
    tile_boxes,
    tile_density,
)

if TYPE_CHECKING:
    from ablations.kernels.block_sparse import block_sparse_attention, resolve_backend
    from ablations.kernels.cache import LtmCache
    from ablations.kernels.ltm import ltm_attention
    from ablations.kernels.processor import LTMAttentionProcessor, build_ltm_metadata
    from ablations.kernels.switch import use_ltm
    from ablations.kernels.tiling import Tiles, tile_numbers
    from ablations.kernels.verify import verify_backend

if __name__ == "kernels":  # the checkout is on sys.path, and hides another package
    give_way(__name__)

__all__ = [
    "BACKENDS",
    "SELECTORS",
    "LTMAttentionProcessor",
    "LtmCache",
    "Tiles",
    "attended_pairs",
    "block_sparse_attention",
    "build_ltm_metadata",
    "check_settings",
    "kernel_flops",
    "ltm_attention",
    "ranking_flops",
    "resolve_backend",
    "tile_boxes",
    "tile_density",
    "tile_numbers",
    "use_ltm",
    "verify_backend",
]

_NEED_TORCH = ("block_sparse", "ltm", "cache", "tiling", "switch", "processor", "verify")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ablations.kernels' has no attribute {name!r}")
    modules = (import_module(f"ablations.kernels.{module}") for module in _NEED_TORCH)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
