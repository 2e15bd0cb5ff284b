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

_HOMES = {
    "LtmCache": "cache",
    "ltm_attention": "ltm",
    "use_ltm": "switch",
    "verify_backend": "verify",
    **dict.fromkeys(["block_sparse_attention", "resolve_backend"], "block_sparse"),
    **dict.fromkeys(["LTMAttentionProcessor", "build_ltm_metadata"], "processor"),
    **dict.fromkeys(["Tiles", "tile_numbers"], "tiling"),
}
__all__ = ["BACKENDS", "SELECTORS", "check_settings", "tile_boxes", "tile_density", *_HOMES]
__all__ += ["attended_pairs", "kernel_flops", "ranking_flops"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ablations.kernels' has no attribute {name!r}")
    return getattr(import_module(f"ablations.kernels.{_HOMES[name]}"), name)
