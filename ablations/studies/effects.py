"""The Effect check: each setting that tells two arms apart must change their loss or gradients."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from ablations.config.keys import is_under
from ablations.models.initialisation import perturb
from ablations.store.study import Check
from ablations.studies.planning import GridRun, differing_keys
from ablations.training.randomness import seeded

SAMPLES = 4
NOT_OF_THE_MODEL = ("data", "trainer", "evaluation")  # nor are the stages' own sections
GRADIENT_TOLERANCE = 1e-4  # a GPU adds up gradients in any order


def effect_checks(arms: list[GridRun], digests: list[dict[str, str]], trains_here: bool) -> Iterator[Check]:
    """Compare each two arms of a group that share their operator and their initial weights.

    `digests` are of those weights. A login node is spared the built-in operators.
    """
    behaviour = cache(lambda index: losses_and_gradients(arms[index], trains_here))
    idle: set[str] = set()
    for (i, first), (j, second) in combinations(enumerate(arms), 2):
        alike = first.planned.group == second.planned.group and first.run.config.arm == second.run.config.arm
        is_custom = first.run.code.arm or first.run.code.by_key
        if not (alike and digests[i] == digests[j] and (trains_here or is_custom)):
            continue
        others = [*NOT_OF_THE_MODEL, *first.run.config.task.stages, *first.run.task.schema.recipe_keys]
        keys = [key for key in differing_keys([first, second]) if not is_under(key, others)]
        if not set(keys) - idle:
            continue
        (losses, norms), (other_losses, other_norms) = behaviour(i), behaviour(j)
        same_loss = losses == other_losses and norms.shape == other_norms.shape
        if not (same_loss and (norms - other_norms).norm() <= GRADIENT_TOLERANCE * norms.norm()):
            yield Check("Effect", "passed", "Arms that differ in a setting differ in loss or gradients.")
            continue
        idle.update(keys)
        yield Check(
            "Effect",
            "warning",
            f"'{first.planned.label}' and '{second.planned.label}' give the same loss and gradients from "
            f"the same weights, so changing {' and '.join(keys)} has no effect there. Unless it acts only "
            "later or in evaluation, they are one model, trained twice.",
        )


def losses_and_gradients(arm: GridRun, trains_here: bool) -> tuple[list[float], Tensor]:
    """Each stage's loss on a few samples, and the norm of each parameter's gradient."""
    task, on_gpu = arm.run.task, trains_here and arm.run.hardware.accelerator == "gpu"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    in_bf16 = on_gpu and arm.run.hardware.precision == "bf16"
    losses, norms = [], []
    for stage in task.stages:
        module = task.module(stage)
        module.batches.max_first_samples = max(SAMPLES, module.batches.batch_size // task.most_pieces(stage))
        task.initialise(module, None, device)
        perturb(module.network)
        with seeded(0, device), torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            loss = module.train().loss(module.on_device(module.batches.first()))
        loss.backward()
        losses.append(loss.item())
        norms += [p.grad.to_dense().norm().item() for p in module.parameters() if p.grad is not None]
    return losses, torch.tensor(norms)
