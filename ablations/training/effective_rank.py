"""How many directions each block's tokens fill (Roy and Vetterli, 2007). A collapse shows as a fall."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ablations.config.keys import is_under
from ablations.store.curves import EFFECTIVE_RANK

MAX_TOKENS = 4096  # of a batch, evenly spaced


def effective_rank(tokens: Tensor) -> float:
    """[L,D] -> the exponential of the entropy of the centred tokens' singular values, scaled to sum to 1."""
    centred = tokens.double() - tokens.double().mean(0)
    if not centred.isfinite().all():
        return torch.nan
    singular = torch.linalg.eigvalsh(centred.T @ centred).clamp(min=0).sqrt()
    return torch.special.entr(singular / singular.sum()).sum().exp().item() if singular.any() else 0.0


def blocks_of(network: nn.Module) -> dict[str, nn.Module]:
    """The members of its lists named `blocks`, but none inside an operator."""
    found: dict[str, nn.Module] = {}
    for name, module in network.named_modules():
        if name.rpartition(".")[0].endswith("blocks") and not is_under(name, found):
            found[name] = module
    return found


@contextmanager
def measuring_ranks(network: nn.Module, ranks: dict[str, float]) -> Iterator[None]:
    """Put into `ranks` each block's effective rank, in the last forward pass inside."""
    latest: dict[str, Tensor] = {}

    def keep(name: str, block: nn.Module, inputs: tuple, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim > 1:
            tokens = output.flatten(0, -2)
            count = min(len(tokens), MAX_TOKENS)
            latest[name] = tokens[torch.arange(count, device=tokens.device) * len(tokens) // count]

    with ExitStack() as hooks:
        for name, block in blocks_of(network).items():
            hooks.enter_context(block.register_forward_hook(partial(keep, name)))
        yield
    ranks |= {f"{EFFECTIVE_RANK}/{name}": effective_rank(tokens) for name, tokens in latest.items()}
