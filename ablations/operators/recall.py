"""The mass recall of a model whose arm is `sparse`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ablations.data.imagery import evenly
from ablations.models.attention import SparseAttention
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator

SAMPLES = 32  # few, since each takes the time of dense attention


def sparse_arms(network: nn.Module) -> list[SparseAttention]:
    return [module for module in network.modules() if isinstance(module, SparseAttention)]


def mass_recall(
    arms: list[SparseAttention],
    run: Callable[[Batch], object],
    evaluator: Evaluator,
    split: str,
    count: int,
    make: Callable[[list[int]], Batch],
) -> float:
    """The mean over the heads of these arms. The last three arguments are those of `Evaluator.measure`."""

    def recalls(batch: Batch) -> np.ndarray:
        found: list[Tensor] = []
        for arm in arms:
            arm.on_recall = found.append
        run(batch)
        for arm in arms:
            arm.on_recall = None
        return torch.cat(found).double().cpu().numpy()

    scored = evaluator.samples(split, count)
    few = [scored[index] for index in evenly(len(scored), SAMPLES)]
    unwatched = replace(evaluator, around_first_batch=nullcontext)  # this pass gives no effective ranks
    batches = unwatched.measure(split, len(few), lambda indices: make([few[i] for i in indices]), recalls)
    return float(np.concatenate(batches).mean())
