"""One arm's model and data, tried on a few samples before training."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import cycle, islice, product
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ablations.data.dataset import evenly
from ablations.identity.corrections import model_corrections
from ablations.kernels.interception import SDPA, AttentionCall
from ablations.models.counting import Count, count_flops
from ablations.operators.model_checks import ModelUnderTest
from ablations.task import Batch, InputError
from ablations.tasks.own.functions import Functions
from ablations.tasks.own.samples import tensors_of
from ablations.tasks.own.weighted import CROSS_ENTROPIES, DILUTED, Weighted, refuse_ignored_targets

SAMPLES = 4
WEIGHT_SCALES = 1, 0.01, 30, 1000  # of the random weights under which no task stays solved
ONCE_IGNORED = "collate", "optimizer", "schedule", "flops"
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.multi_head_attention_forward)


class OwnUnderTest(ModelUnderTest):
    """It keeps no model, since a study holds one of these for each arm."""

    def __init__(self, source: tuple[ModuleType, str, str, tuple[str, ...], torch.device, bool]) -> None:
        """Make the dry run. `source` holds the module, so that edited code is never taken for the old."""
        _, path, options, tests, self.device, self.in_bf16 = source
        self.functions = functions = Functions(path, yaml.safe_load(options), tests)
        self.splits, model = functions.splits, self.build(0).eval()
        self.scores = self.dry_run(model)
        self.replaced_settings = functions.replaced_settings(model)
        self.corrections = model_corrections(model)
        self.corrections |= {name: f"{name}() was ignored" for name in ONCE_IGNORED if functions.has(name)}

    def build(self, seed: int) -> nn.Module:
        return self.functions.model(seed).to(self.device)

    def indices(self, count: int) -> list[int]:
        """That many evenly spaced training samples."""
        return list(islice(cycle(evenly(len(self.splits.sets["train"]), count)), count))

    def samples(self, indices: list[int], split: str = "train") -> Batch:
        return {name: value.to(self.device) for name, value in self.splits.fixed(split, indices).items()}

    def batch(self, index: int = 0) -> Batch:
        indices = self.indices(2 * SAMPLES)
        if self.functions.has("collate"):
            return self.samples(indices[index::2])
        # Cut from one batch, so that the two have strings of one width.
        return {name: value[index::2] for name, value in self.samples(indices).items()}

    def f(self, model: nn.Module, batch: Batch) -> Tensor:
        losses = self.functions.losses(model, batch)
        return losses.values if losses.weights is None else losses.terms()[0]

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Weighted]:
        with self.running():
            return self.functions.measures(model, batch)

    @torch.no_grad()
    def dry_run(self, model: nn.Module) -> list[str]:
        """Refuse what would give a wrong score on a few samples of each split. Return the scores' names."""
        path = self.functions.path
        two, three = (self.measures(model, self.samples(self.indices(count))) for count in (2, 3))
        for name in two.keys() & three.keys():
            if (two[name].values.shape, three[name].values.shape) == ((2, 2), (3, 3)):
                raise InputError(
                    f"The {name} of {path} has the shape [B,B]. Most likely a tensor [B,1] meets one of [B], "
                    "and is broadcast. It must be [B] or [B,T]."
                )
        for split, (_, _, indices) in self.splits.summaries.items():
            call, batch = self.splits.call(split), self.samples(indices, split)
            try:
                found = self.measures(model, batch)
            except Exception as error:
                error.add_note(f"This was before training, on the samples {sorted(set(indices))} of {call}.")
                raise
            refuse_bad_weights(found, path)
            has_gaps = not all(value.isfinite().all() for value in tensors_of(batch).values())
            if has_gaps and not all(measure.mean().isfinite() for measure in found.values()):
                raise InputError(f"Sample {indices[1]} of {call} is not finite, and neither is its score.")
            if found["loss"].weights is None:
                self.refuse_dilution(model, batch)
        return list(two)[1:]

    def refuse_dilution(self, model: nn.Module, batch: Batch) -> None:
        """Refuse unweighted losses with ignored positions.

        A solved position has the loss 0 too, but only an ignored one has it whatever the weights are.
        """
        refuse_ignored_targets(lambda: self.run(model, batch), self.functions.path)
        if not (zero := self.run(model, batch) == 0).any():
            return
        state = copy.deepcopy(model.state_dict())
        for scale, sign in product(WEIGHT_SCALES, (1, -1)):
            generator = torch.Generator().manual_seed(0)
            for parameter in (one for one in model.parameters() if one.layout == torch.strided):
                parameter.copy_(sign * scale * torch.randn(parameter.shape, generator=generator))
            with suppress(RuntimeError, ValueError, AssertionError):  # a model may refuse such weights
                zero &= self.run(model, batch).nan_to_num(0, 0, 0) == 0
        model.load_state_dict(state)
        if zero.any() and not zero.all():
            raise InputError(DILUTED.format(self.functions.path))

    def keeps_samples_apart(self, model: nn.Module, training: bool) -> bool | None:
        """Where a batch's rows cannot be swapped, whether its loss is the sum of those of its halves."""
        with self.running():
            losses = self.functions.losses(model.eval(), self.batch())
        has_rows = losses.weights is None or (training and losses.values.shape[:1] == (SAMPLES,))
        if has_rows and not self.functions.has("collate"):
            return super().keeps_samples_apart(model, training)
        state = copy.deepcopy(model.state_dict())

        def totals(indices: list[int], seed: int = 0) -> Tensor:
            batch = self.samples(indices)
            with self.running(seed), Watching():
                found = self.functions.losses(model.train(training), batch).totals()
            model.load_state_dict(state)
            return torch.stack(found)

        # The smallest and the largest, so that together they have more padding than apart.
        by_size = sorted(self.indices(16), key=lambda i: sum(map(torch.numel, self.samples([i]).values())))
        small, large = by_size[:2], by_size[-2:]
        together = totals(small + large)
        if all(map(self.agree, totals(small) + totals(large), together)):
            return True
        return False if all(map(self.agree, totals(small + large, seed=1), together)) else None

    def ignored_seed(self) -> str | None:
        """Whether `data` gives other samples when called again. Validation is the quickest split to load."""
        again = copy.copy(self.splits)
        again.sets = {"val": self.splits.load("val")}
        if again.digests("val") == self.splits.digests("val"):
            return None
        return f"{self.splits.call('val')} gives other samples each time. Give its generator a fixed seed."

    @cached_property
    def count(self) -> Count:
        """The FLOPs of one sample's loss."""
        model, batch = self.build(0), self.samples(self.indices(SAMPLES))
        flops, unseen = count_flops(lambda: self.run(model, batch))
        return Count(flops // SAMPLES, unseen)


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
        if func in CROSS_ENTROPIES:
            self.logits.append(args[0])
        return func(*args, **kwargs)
