"""A model's weights as a safetensors file, with a checksum in its metadata."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from xxhash import xxh3_64

CHECKSUM = "attn_arms_xxh3"


def save_weights(model: nn.Module, path: Path) -> None:
    # Copies, since safetensors takes neither tied weights nor strided ones.
    weights = {name: value.to("cpu", copy=True).contiguous() for name, value in model.state_dict().items()}
    path.write_bytes(save(weights, {CHECKSUM: checksum(weights)}))  # `save_file` would hide a full disk


def read_weights(path: Path) -> dict[str, Tensor]:
    """Raises ValueError if the file is damaged. One without a checksum is taken as it is."""
    path.open("rb").close()  # safetensors reports any file that it cannot open as missing
    try:
        with safe_open(path, "pt") as file:
            stated = (file.metadata() or {}).get(CHECKSUM)
            # Copies again: a tensor that maps the file would follow whatever is written over it.
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    if stated not in (None, checksum(weights)):
        raise ValueError("its checksum does not match")
    return weights


def checksum(weights: Mapping[str, Tensor]) -> str:
    digest = xxh3_64()
    for name, value in sorted(weights.items()):
        digest.update(f"{name}{list(value.shape)}{value.dtype}".encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
