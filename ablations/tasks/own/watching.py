"""Watch a user's loss from inside: what it takes the cross-entropy of, and how it runs without noise."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ablations.errors import InputError
from ablations.kernels.interception import SDPA, AttentionCall

CROSS_ENTROPIES = (F.cross_entropy, F.nll_loss)
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.multi_head_attention_forward)


class Watching(TorchFunctionMode):
    """Keeps each cross-entropy's logits, and turns off dropout, whose masks shift if shapes follow data."""

    def __init__(self, *, batch_statistics: bool = True) -> None:
        super().__init__()
        self.batch_statistics, self.logits = batch_statistics, list[Tensor]()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return AttentionCall(*args, **kwargs)._replace(dropout_p=0.0).dense()
        if func in DROPOUTS or (func is F.batch_norm and not self.batch_statistics and args[1] is not None):
            kwargs["training"] = False
        result = func(*args, **kwargs)
        if func in CROSS_ENTROPIES:
            self.logits.append(args[0])
        return result


class Tracing(TorchFunctionMode):
    """Starts a graph at each unreduced cross-entropy, without one through the model. Use it under no_grad."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []  # the losses, and where their targets are not ignored

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in CROSS_ENTROPIES or result.shape != args[1].shape:
            return result
        torch.set_grad_enabled(True)
        self.calls.append((result.detach().requires_grad_(), args[1] != kwargs["ignore_index"]))
        return self.calls[-1][0].clone()


def refuse_ignored_targets(losses: Callable[[], Tensor], path: str) -> None:
    """Refuse unweighted losses that use some positions of a cross-entropy, but divide by the count of all."""
    with torch.no_grad(), Tracing() as tracing:
        mean = losses().float().mean()
    for each, has_target in tracing.calls if mean.requires_grad else ():
        (shares,) = torch.autograd.grad(mean, each, retain_graph=True, materialize_grads=True)
        used = shares[has_target & (shares != 0)].float()
        if 0 < len(used) < each.numel() and (used * each.numel() - 1).abs().max() < 1e-4:
            raise dilution_error(path)


def dilution_error(path: str) -> InputError:
    return InputError(
        f"{path}.loss() gives 0 at positions that it ignores, which would dilute the mean.\n"
        "Return the pair (losses, weights), as in: return losses, labels != -100"
    )
