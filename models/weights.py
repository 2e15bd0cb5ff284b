"""A model's weights as a safetensors file, with a checksum in its metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from xxhash import xxh3_64

CHECKSUM = "attn_arms_xxh3"
# The forms that safetensors lacks -> how to get each back from the plain tensor that is stored.
FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "torch.complex128": torch.view_as_complex,
    "torch.sparse_coo": Tensor.to_sparse,
    "torch.sparse_csr": Tensor.to_sparse_csr,
    "torch.sparse_csc": Tensor.to_sparse_csc,
}


def save_weights(model: nn.Module, path: Path) -> None:
    weights, forms = {}, {}
    for name, value in model.state_dict().items():
        if (form := str(value.dtype if value.layout == torch.strided else value.layout)) in FORMS:
            forms[name] = form
        plain = torch.view_as_real(value) if value.dtype == torch.complex128 else value.to_dense()
        # A copy, since safetensors takes neither tied weights nor strided ones.
        weights[name] = plain.to("cpu", copy=True).contiguous()
    path.write_bytes(save(weights, forms | {CHECKSUM: checksum(weights)}))  # `save_file` hides a full disk


def read_weights(path: Path) -> dict[str, Tensor]:
    """Raises ValueError if the file is damaged. One without a checksum is taken as it is."""
    path.open("rb").close()  # safetensors reports any file that it cannot open as missing
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies again: a tensor that maps the file would follow whatever is written over it.
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    if metadata.get(CHECKSUM) not in (None, checksum(weights)):
        raise ValueError("its checksum does not match")
    return weights | {name: FORMS[form](weights[name]) for name, form in metadata.items() if form in FORMS}


def checksum(weights: Mapping[str, Tensor]) -> str:
    digest = xxh3_64()
    for name, value in sorted(weights.items()):
        digest.update(f"{name}{list(value.shape)}{value.dtype}".encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
