"""A user's functions: which there are, which options each gets, and what each must return."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
import yaml
from torch import nn
from torch.optim import Optimizer

from ablations.config.keys import suggestion
from ablations.config.schema import Values, imported
from ablations.errors import InputError
from ablations.models.attention.signatures import parameters_of, required
from ablations.task import shared
from ablations.tasks.own.samples import Splits, size_of
from ablations.tasks.own.weighted import Weighted, described
from ablations.training.batches import Batch
from ablations.training.optimisers import Combined
from ablations.training.own_start import built_from_seed, names_in_order

# Name -> the arguments that it is called with, before any options.
REQUIRED = {"model": (), "data": ("split",), "loss": ("model", "batch")}
SIGNATURES = REQUIRED | {
    "scores": ("model", "batch"),
    "collate": ("samples",),
    "optimizer": ("model", "lr"),
    "schedule": ("step", "steps"),
    "flops": ("model",),
}
TAKE_OPTIONS = ("model", "data", "optimizer", "schedule")


class Functions:
    def __init__(self, path: str, options: Values, tests: tuple[str, ...] = ()) -> None:
        self.path, self.module, self.tests = path, imported("own.module", path), tests
        self.signatures = {name: self.signature(name) for name in SIGNATURES if self.is_meant(name)}
        self.options = self.defaults() | options
        self.given = {name: self.options_for(name) for name in TAKE_OPTIONS if self.has(name)}
        self.refuse_strays(options)
        for name, signature in self.signatures.items():
            for key, parameter in signature.items():
                if is_named(parameter) and parameter.default is parameter.empty:
                    self.require(name, key)

    def is_meant(self, name: str) -> bool:
        """Whether the module's attribute of this name is for us, unlike an imported module or a table."""
        found = getattr(self.module, name, None)
        return name in REQUIRED or callable(found) or isinstance(found, Optimizer)

    def has(self, name: str) -> bool:
        return name in self.signatures

    def signature(self, name: str) -> dict[str, inspect.Parameter]:
        """The function's parameters, less those that it is always called with."""
        function: Any = getattr(self.module, name, None)
        call = f"{name}({', '.join(SIGNATURES[name])})"
        if not callable(function):
            raise InputError(
                f"{getattr(self.module, '__file__', None) or self.path} has no function {call}. "
                "Write it as one (docs/own-model.md)."
            )
        signature = inspect.signature(function)
        try:
            fixed = signature.bind_partial(*SIGNATURES[name]).arguments
        except TypeError as error:
            raise InputError(
                f"{self.path}.{name}{signature} will be called as {call}. Let it take that, or rename it."
            ) from error
        return {key: parameter for key, parameter in signature.parameters.items() if key not in fixed}

    def named_by(self, name: str) -> dict[str, Any]:
        """The options that a function names -> their defaults."""
        return {key: one.default for key, one in self.signatures.get(name, {}).items() if is_named(one)}

    def defaults(self) -> Values:
        """The functions' defaults that a config can hold. Written out, they show where two arms differ."""
        named = [item for name in TAKE_OPTIONS for item in self.named_by(name).items()]
        disputed = {key for key, value in named if repr(dict(named)[key]) != repr(value)}
        return {key: value for key, value in named if is_plain(value) and key not in disputed}

    def options_for(self, name: str) -> Values:
        """The options that a function names, and for its `**options` those that no function names."""
        takes_rest = any(one.kind == one.VAR_KEYWORD for one in self.signatures[name].values())
        named = {key for function in TAKE_OPTIONS for key in self.named_by(function)}
        return {
            key: value
            for key, value in self.options.items()
            if key in self.named_by(name) or (takes_rest and key not in named)
        }

    def refuse_strays(self, options: Values) -> None:
        known = [key for name in TAKE_OPTIONS for key in self.named_by(name)]
        for key in options:
            if any(key in given for given in self.given.values()):
                continue
            if key in self.named_by("loss") | self.named_by("scores"):
                fix = "loss() and scores() get none, since all arms must be scored alike."
            elif meant := suggestion(str(key), known):
                fix = f"Did you mean own.options.{meant}?"
            else:
                fix = f"They take {', '.join(dict.fromkeys(known)) or 'none'}."
            raise InputError(f"No function of {self.path} takes own.options.{key}. {fix}")

    def require(self, name: str, key: str) -> None:
        if key not in self.given.get(name, ()):
            fix = (
                f"Add +own.options.{key}=..., or give"
                if name in TAKE_OPTIONS
                else "It gets no options, so give"
            )
            raise InputError(f"{self.path}.{name}() needs {key}. {fix} it a default.")

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(self.module, name)(*arguments, **copy.deepcopy(self.given.get(name, {})))

    @cached_property
    def splits(self) -> Splits:
        return shared(Splits, (self.module, self.path, yaml.safe_dump(self.given["data"]), self.tests))

    def call_model(self) -> nn.Module:
        model = self.call("model")
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.path}.model() returned {described(model)}. It must return an nn.Module.")
        if lazy_tensors(model):
            self.materialise(model)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.path}.model() has no parameter to train.")
        return model

    @torch.no_grad()
    def materialise(self, model: nn.Module) -> None:
        """Give lazy layers their shapes, by a first pass."""
        try:
            self.losses(model.eval(), self.splits.fixed("train", [0, 0]))
        except RuntimeError as error:
            raise InputError(
                f"{self.path}.model() has lazy layers, whose first pass fails: {error}"
            ) from error
        if unused := lazy_tensors(model.train()):
            raise InputError(f"{self.path}.loss() never runs the lazy {unused[0]}. Give it its shape.")

    @cached_property
    def tensor_names(self) -> list[str]:
        return names_in_order(self.call_model)

    def model(self, seed: int) -> nn.Module:
        return built_from_seed(self.call_model, self.tensor_names, seed)

    def losses(self, model: nn.Module, batch: Batch, loss: Callable | None = None) -> Weighted:
        """`loss` stands in for the user's function, once that is compiled."""
        returned = (loss or self.module.loss)(model, self.splits.as_given(batch))
        losses = Weighted.checked(returned, size_of(batch), f"{self.path}.loss()")
        if not losses.values.is_floating_point():
            raise InputError(f"{self.path}.loss() returned {described(losses.values)}. It must be of floats.")
        return losses

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Weighted]:
        """The loss and the further scores."""
        # Of a copy, since either function may change its batch in place.
        found = {"loss": self.losses(model, {name: value.clone() for name, value in batch.items()})}
        scores = self.call("scores", model, self.splits.as_given(batch)) if self.has("scores") else {}
        if not isinstance(scores, Mapping):
            raise InputError(
                f"{self.path}.scores() returned {described(scores)}. It must return a dict of tensors."
            )
        for name, values in scores.items():
            if name == "loss" or not (isinstance(name, str) and re.fullmatch(r"[\w@-]+", name)):
                raise InputError(
                    f"{self.path}.scores() cannot call a score {name!r}. Use letters, digits, _, - and @, "
                    "and leave out loss, which is scored already."
                )
            found[name] = Weighted.checked(values, size_of(batch), f"{self.path}.scores()", f" as {name}")
        return found

    def optimizer(self, model: nn.Module, lr: float) -> Combined:
        returned, call = self.call("optimizer", model, lr), f"{self.path}.optimizer()"
        parts = list(returned) if isinstance(returned, list | tuple) and returned else [returned]
        for part in parts:
            if not isinstance(part, Optimizer):
                raise InputError(
                    f"{call} returned {described(part)}. It must return a torch.optim.Optimizer, or a list "
                    "of them. For a schedule, write schedule(step, steps)."
                )
            if "closure" in required(parameters_of(part.step)):
                raise InputError(f"{call} returned {described(part)}, which takes several passes for a step.")
        optimizer = Combined(parts)
        if {one for group in optimizer.param_groups for one in group["params"]} - set(model.parameters()):
            raise InputError(f"{call} steps parameters that are not of the model that it was given.")
        return optimizer

    def number(self, name: str, *arguments: Any) -> float:
        """What `schedule` or `flops` returns."""
        returned = self.call(name, *arguments)
        if not (hasattr(returned, "__float__") and 0 <= float(returned) < math.inf):
            raise InputError(f"{self.path}.{name}() returned {returned!r}. It must be a number from 0 up.")
        return float(returned)


def lazy_tensors(model: nn.Module) -> list[str]:
    tensors = *model.named_parameters(), *model.named_buffers()
    return [name for name, value in tensors if nn.parameter.is_lazy(value)]


def is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
