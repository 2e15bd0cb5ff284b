"""Call a user's functions on a few samples of every split, and refuse what would give a wrong score."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from ablations.errors import InputError
from ablations.identity.corrections import model_corrections
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import tensors_of
from ablations.tasks.own.under_test import OwnUnderTest
from ablations.tasks.own.watching import dilution_error, refuse_ignored_targets
from ablations.tasks.own.weighted import Weighted
from ablations.training.batches import Batch

WEIGHT_SCALES = 1, 0.01, 30, 1000  # of the random weights under which no task stays solved
ONCE_IGNORED = "collate", "optimizer", "schedule", "flops"


@dataclass(frozen=True)
class Findings:
    score_names: list[str]
    corrections: dict[str, str]
    replaced_settings: dict[str, str]  # of the stage -> the function that takes its place


@torch.no_grad()
def dry_run(subject: OwnUnderTest) -> Findings:
    functions, model = subject.functions, subject.build(0).eval()

    def measures(indices: list[int], split: str = "train") -> dict[str, Weighted]:
        with subject.running():
            return functions.measures(model, subject.samples(indices, split))

    two, three = (measures(subject.indices(count)) for count in (2, 3))
    for name in two.keys() & three.keys():
        if (two[name].values.shape, three[name].values.shape) == ((2, 2), (3, 3)):
            raise InputError(
                f"The {name} of {functions.path} has the shape [B,B]. Most likely a tensor [B,1] "
                "meets one of [B], and is broadcast. It must be [B] or [B,T]."
            )
    for split, indices in functions.splits.extremes.items():
        call, batch = functions.splits.call(split), subject.samples(indices, split)
        try:
            found = measures(indices, split)
        except Exception as error:
            error.add_note(f"This was before training, on the samples {sorted(set(indices))} of {call}.")
            raise
        refuse_bad_weights(found, functions.path)
        has_gaps = not all(value.isfinite().all() for value in tensors_of(batch).values())
        if has_gaps and not all(own.mean().isfinite() for own in found.values()):
            raise InputError(
                f"Sample {indices[1]} of {call} is not finite, and so neither is its {split} score."
            )
        if found["loss"].weights is None:
            refuse_dilution(subject, model, batch)
    corrections = model_corrections(model)
    corrections |= {name: f"{name}() was ignored" for name in ONCE_IGNORED if functions.has(name)}
    return Findings(list(two)[1:], corrections, replaced_settings(functions, model))


def refuse_bad_weights(found: dict[str, Weighted], path: str) -> None:
    counted = found["loss"].weights
    for name, (values, weights) in found.items():
        if weights is not None and not bool((weights >= 0).all()):
            raise InputError(f"The weights of the {name} of {path} must be numbers from 0 up.")
        if weights is None and counted is not None and values.ndim == 2:
            # A count above the number of samples is one of positions.
            fewer = len(values) < counted < values.numel() if counted.ndim == 0 else not counted.all()
            if fewer and counted.numel() in (1, values.numel()):
                raise InputError(
                    f"{path}.scores() would average {name} over the positions that loss() ignores.\n"
                    "Return it as a pair too, as in: (hits, labels != -100)"
                )


def refuse_dilution(subject: OwnUnderTest, model: nn.Module, batch: Batch) -> None:
    """Refuse unweighted losses with ignored positions.

    A solved position has the loss 0 too, but only an ignored one has it whatever the weights are.
    """
    refuse_ignored_targets(lambda: subject.run(model, batch), subject.functions.path)
    if not (zero := subject.run(model, batch) == 0).any():
        return
    state = copy.deepcopy(model.state_dict())
    for scale, sign in product(WEIGHT_SCALES, (1, -1)):
        generator = torch.Generator().manual_seed(0)
        for parameter in (one for one in model.parameters() if one.layout == torch.strided):
            parameter.copy_(sign * scale * torch.randn(parameter.shape, generator=generator))
        with suppress(RuntimeError, ValueError, AssertionError):  # a model may refuse what such weights give
            zero &= subject.run(model, batch).nan_to_num(0, 0, 0) == 0
    model.load_state_dict(state)
    if zero.any() and not zero.all():
        raise dilution_error(subject.functions.path)


def replaced_settings(functions: Functions, model: nn.Module) -> dict[str, str]:
    found = {"warmup": "schedule"} if functions.has("schedule") else {}
    if functions.has("optimizer"):
        found |= dict.fromkeys(["optimizer", "betas", "weight_decay"], "optimizer")
        one, other = ([g["lr"] for g in functions.optimizer(model, lr).param_groups] for lr in (1e-3, 2e-3))
        found |= {"lr": "optimizer"} if one == other else {}
    return found
