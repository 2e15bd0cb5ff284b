"""The arms: attention operators over a grid of bands x patches.

Axes: B batch, C bands, N patches, D width, h heads, e = D/h, r rank, and a and b, the widths of one
head in the band and spatial branches. In shapes, C and N include the CLS index 0 unless a comment says not.
"""

from typing import Any, Literal

from ablations.models.attention.additive import AdditiveAttention
from ablations.models.attention.axial import AxialAttention
from ablations.models.attention.bands import BandAttention
from ablations.models.attention.base import GridAttention, PatchGrid
from ablations.models.attention.factorised import FactorisedAttention
from ablations.models.attention.full import FullAttention
from ablations.models.attention.less import LessAttention
from ablations.models.attention.linear import LinearAttention
from ablations.models.attention.mean import MeanMixing
from ablations.models.attention.mixer import Mixer
from ablations.models.attention.none import NoMixing
from ablations.models.attention.patches import PatchAttention
from ablations.models.attention.sparse import SparseAttention
from ablations.models.counting import FLOPS_TOLERANCE

ARMS: dict[str, type[GridAttention]] = {
    "less": LessAttention,
    "full": FullAttention,
    "additive": AdditiveAttention,
    "sparse": SparseAttention,
    "none": NoMixing,
    "mean": MeanMixing,
    "bands": BandAttention,
    "patches": PatchAttention,
    "axial": AxialAttention,
    "linear": LinearAttention,
}
FORMULAS = ("attended_pairs", "fusion_flops", "flops")  # the methods by which an arm states its FLOPs


def is_built_in(operator: GridAttention) -> bool:
    """Whether this is a built-in arm. A mixer is a user's, and so is a subclass wherever its file lies."""
    return type(operator) in ARMS.values()


def trusted_flops(operator: GridAttention, bands: int, patches: int, patch_grid: PatchGrid | None) -> int:
    """An operator's FLOPs. A user's formula serves only where PyTorch's counter cannot see all the work."""
    if is_built_in(operator):
        return operator.flops(bands, patches, patch_grid)
    count = operator.counted_flops(bands, patches, patch_grid)
    return max(operator.flops(bands, patches, patch_grid), count.flops) if count.unseen else count.flops


def flops_source(
    operator: GridAttention, bands: int, patches: int, patch_grid: PatchGrid | None
) -> Literal["counted", "stated", "unverified"]:
    """What `trusted_flops` rests on. A formula that gives less than the part that was counted is wrong."""
    if is_built_in(operator) or not (count := operator.counted_flops(bands, patches, patch_grid)).unseen:
        return "counted"
    least = (1 - FLOPS_TOLERANCE) * count.flops
    stated = custom_formula(operator) and operator.flops(bands, patches, patch_grid) >= least
    return "stated" if stated else "unverified"


def custom_formula(operator: GridAttention) -> str | None:
    """The method of `FORMULAS` that the user wrote, as opposed to inherited from a built-in class."""
    if isinstance(operator, Mixer) and operator.states_flops:
        return "flops"
    built_in = {Mixer, *(base for arm in ARMS.values() for base in arm.__mro__)}
    custom = [kind for kind in type(operator).__mro__ if kind not in built_in]
    return next((name for name in reversed(FORMULAS) if any(name in vars(kind) for kind in custom)), None)


def build_attention(
    name: str,
    *,
    dim: int,
    num_heads: int,
    channel_dim: int | None = None,
    spatial_dim: int | None = None,
    rank: int = 1,
    skip_pool: bool = False,
    fusion_init_scale: float = 1.0,
    **options: Any,
) -> GridAttention:
    """Build any arm from one set of arguments; an arm ignores the named ones that it has no use for."""
    if name not in ARMS:
        raise ValueError(f"There is no arm {name!r}. Choose from {', '.join(ARMS)}.")
    arm = ARMS[name]
    if issubclass(arm, FactorisedAttention):
        options |= {"rank": rank, "skip_pool": skip_pool}
        for branch, width in (("channel", channel_dim), ("spatial", spatial_dim)):
            if width is None:
                continue
            if num_heads < 1 or width % num_heads:
                raise ValueError(f"{branch}_dim={width} must be a multiple of num_heads={num_heads}.")
            options[f"{branch}_head_dim"] = width // num_heads
    if arm is AdditiveAttention:
        options["fusion_init_scale"] = fusion_init_scale
    return arm(dim, num_heads, **options)
