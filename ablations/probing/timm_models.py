"""timm's vision transformers, which state their own grid, prefix and preprocessing."""

from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ablations.errors import InputError
from ablations.probing.passes import loading, tensors_in
from ablations.probing.settings import Shape


def is_timm(model: Any) -> bool:
    inherited = (kind.__module__.startswith("timm.") for kind in type(model).__mro__)
    return hasattr(model, "forward_features") and any(inherited)


def check_plain_vit(model: Any, name: str) -> None:
    embedding = getattr(model, "patch_embed", None)
    if not (hasattr(model, "num_prefix_tokens") and hasattr(embedding, "dynamic_feat_size")):
        raise InputError(
            f"{name} is no plain ViT: it has windowed attention, several grids or no attention.\n"
            "Use a model whose layers attend over one grid, such as timm's vit_*, deit_* and eva*."
        )


def grid_of(model: Any, batches: list[Any]) -> Shape:
    check_plain_vit(model, type(model).__name__)
    images = [next(tensors_in(batch), torch.empty(0)) for batch in batches]
    if any(batch.ndim != 4 or batch.shape[2:] != images[0].shape[2:] for batch in images):
        raise InputError("A timm model's batches must be images [B,C,H,W], all of one height and width.")
    return 1, *model.patch_embed.dynamic_feat_size(images[0].shape[2:])


def load_pretrained(name: str, size: int | None) -> nn.Module:
    """What can be refused without the weights is refused before they are downloaded."""
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name}.\nSee timm.list_pretrained('vit_*') for names.")
    with torch.device("meta"):
        outline = create(name)
    check_plain_vit(outline, name)
    patch = outline.patch_embed.feat_ratio()
    if size and size % patch:
        nearest = max(round(size / patch), 1) * patch
        raise InputError(f"--size {size} is no multiple of this model's patch, {patch}.\nUse {nearest}.")
    return create(name, pretrained=True, **({"img_size": size} if size else {}))


def create(name: str, **options: Any) -> Any:
    with loading(name, "timm:local-dir:FOLDER"):
        return timm.create_model(name, **options)


def preprocessing(model: Any, size: int | None) -> Callable[[Any], Tensor]:
    """The model's own resizing, centre crop and normalisation."""
    if not is_timm(model):
        raise InputError("--images needs a timm model, which states its preprocessing. Use --inputs.")
    check_plain_vit(model, type(model).__name__)
    sides = (size, size) if size else getattr(model.patch_embed, "img_size", None)
    config = timm.data.resolve_data_config({"input_size": (3, *sides)} if sides else {}, model=model)
    return timm.data.create_transform(**config)
