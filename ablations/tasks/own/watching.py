"""Watch a user's loss from inside: what it takes the cross-entropy of, and how it runs without noise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ablations.errors import InputError
from ablations.kernels.interception import SDPA, AttentionCall

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.multi_head_attention_forward)


class CrossEntropy(NamedTuple):
    logits: Tensor
    losses: Tensor
    ignores_targets: bool


class Watching(TorchFunctionMode):
    """Keeps each cross-entropy, and turns dropout off, whose masks shift wherever shapes follow the data."""

    def __init__(self, *, batch_statistics: bool = True) -> None:
        super().__init__()
        self.batch_statistics, self.calls = batch_statistics, list[CrossEntropy]()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return AttentionCall(*args, **kwargs)._replace(dropout_p=0.0).dense()
        if func in DROPOUTS or (func is F.batch_norm and not self.batch_statistics and args[1] is not None):
            kwargs["training"] = False
        result = func(*args, **kwargs)
        if func in (F.cross_entropy, F.nll_loss):
            ignores = bool((args[1] == kwargs["ignore_index"]).any()) and not args[1].is_floating_point()
            self.calls.append(CrossEntropy(args[0], result, ignores))
        return result


def refuse_ignored_targets(losses: Callable[[], Tensor], path: str) -> None:
    """Refuse unweighted losses whose mean is that of a cross-entropy with its ignored targets counted in."""
    with Watching() as watching:
        mean = losses().float().mean()
    for call in watching.calls:
        if (
            call.ignores_targets
            and call.losses.ndim
            and mean
            and torch.isclose(mean, call.losses.float().mean())
        ):
            raise dilution_error(path)


def dilution_error(path: str) -> InputError:
    return InputError(
        f"{path}.loss() gives 0 at positions that it ignores, which would dilute the mean.\n"
        "Return the pair (losses, weights), as in: return losses, labels != -100"
    )
