"""A user's functions: which there are, which options each gets, and what each must return."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import torch
import yaml
from torch import nn
from torch.optim import Optimizer

from ablations.config.keys import Values, suggestion
from ablations.config.schema import imported
from ablations.models.attention.signatures import parameters_of, required
from ablations.task import InputError, shared
from ablations.tasks.own.samples import Splits, size_of
from ablations.tasks.own.weighted import Weighted, described
from ablations.training.batches import Batch, cloned
from ablations.training.named_streams import built_from_seed, names_in_order
from ablations.training.optimisers import Combined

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
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Functions:
    def __init__(self, path: str, options: Values, tests: tuple[str, ...]) -> None:
        self.path, self.module = path, imported("own.module", path)
        self.parameters: dict[str, list[Parameter]] = {}  # of each function that the module has
        for name in SIGNATURES:
            found = getattr(self.module, name, None)
            if name in REQUIRED or callable(found) or isinstance(found, Optimizer):  # no module or table
                self.parameters[name] = self.further_parameters(name, found)
        self.route(options)
        self.splits: Splits = shared(Splits, (self.module, path, yaml.safe_dump(self.given["data"]), tests))
        self.tensor_names = names_in_order(self.call_model)

    def has(self, name: str) -> bool:
        return name in self.parameters

    def further_parameters(self, name: str, function: Any) -> list[Parameter]:
        """A function's parameters, less those that it is always called with."""
        call, file = f"{name}({', '.join(SIGNATURES[name])})", getattr(self.module, "__file__", None)
        if not callable(function):
            raise InputError(f"{file or self.path} has no function {call}. Write one (docs/own-model.md).")
        signature = inspect.signature(function)
        try:
            fixed = signature.bind_partial(*SIGNATURES[name]).arguments
        except TypeError as error:
            found = f"{self.path}.{name}{signature}"
            raise InputError(f"{found} will be called as {call}. Let it take that, or rename it.") from error
        return [parameter for key, parameter in signature.parameters.items() if key not in fixed]

    def defaults(self, *names: str) -> list[tuple[str, Any]]:
        """The options that these functions name, each with its default."""
        found = (parameter for name in names for parameter in self.parameters.get(name, ()))
        return [(one.name, one.default) for one in found if one.kind not in VARIADIC]

    def route(self, options: Values) -> None:
        """Give each function the options that it names, and for its `**options` those that none names."""
        known = dict(defaults := self.defaults(*TAKE_OPTIONS))
        disputed = {key for key, value in defaults if repr(known[key]) != repr(value)}
        # Written out, the defaults show where two arms differ.
        self.options = {
            key: one for key, one in known.items() if fits_config(one) and key not in disputed
        } | options
        self.given: dict[str, Values] = {}
        for name in filter(self.has, TAKE_OPTIONS):
            taken = set(dict(self.defaults(name)))
            if any(one.kind == one.VAR_KEYWORD for one in self.parameters[name]):
                taken |= options.keys() - known.keys()
            self.given[name] = {key: value for key, value in self.options.items() if key in taken}
        for key in (key for key in options if not any(key in given for given in self.given.values())):
            if key in dict(self.defaults("loss", "scores")):
                fix = "loss() and scores() get none, since all arms must be scored alike."
            elif meant := suggestion(str(key), list(known)):
                fix = f"Did you mean own.options.{meant}?"
            else:
                fix = f"They take {', '.join(known) or 'none'}."
            raise InputError(f"No function of {self.path} takes own.options.{key}. {fix}")
        for name in self.parameters:
            for key, default in self.defaults(name):
                if default is Parameter.empty and key not in self.given.get(name, ()):
                    fix = f"Add +own.options.{key}=..., or" if name in self.given else "It gets no option, so"
                    raise InputError(f"{self.path}.{name}() needs {key}. {fix} give it a default.")

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(self.module, name)(*arguments, **copy.deepcopy(self.given.get(name, {})))

    def call_model(self) -> nn.Module:
        model, call = self.call("model"), f"{self.path}.model()"
        if not isinstance(model, nn.Module):
            raise InputError(f"{call} returned {described(model)}. It must return an nn.Module.")
        if lazy_tensors(model):
            try:
                with torch.no_grad():  # a first pass gives them their shapes
                    self.losses(model.eval(), self.splits.fixed("train", [0, 0]))
            except RuntimeError as error:
                raise InputError(f"{call} has lazy layers, whose first pass fails: {error}") from error
            if unused := lazy_tensors(model.train()):
                raise InputError(f"{self.path}.loss() never runs the lazy {unused[0]}. Give it its shape.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{call} has no parameter to train.")
        return model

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
        """The loss and the further scores. Each function gets a copy of the batch, which it may change."""
        found, call = {"loss": self.losses(model, cloned(batch))}, f"{self.path}.scores()"
        scores = self.call("scores", model, self.splits.as_given(cloned(batch))) if self.has("scores") else {}
        if not isinstance(scores, Mapping):
            raise InputError(f"{call} returned {described(scores)}. It must return a dict of tensors.")
        for name, values in scores.items():
            if name == "loss" or not (isinstance(name, str) and re.fullmatch(r"[\w@-]+", name)):
                fix = "Use letters, digits, _, - and @, and leave out loss, which is scored already."
                raise InputError(f"{call} cannot call a score {name!r}. {fix}")
            found[name] = Weighted.checked(values, size_of(batch), call, f" as {name}")
        return found

    def optimizer(self, model: nn.Module, lr: float) -> Combined:
        returned, call = self.call("optimizer", model, lr), f"{self.path}.optimizer()"
        parts = list(returned) if isinstance(returned, list | tuple) and returned else [returned]
        for part in parts:
            if not isinstance(part, Optimizer):
                fix = "Return an Optimizer, or a list of them. For a schedule, write schedule(step, steps)."
                raise InputError(f"{call} returned {described(part)}. {fix}")
            if "closure" in required(parameters_of(part.step)):
                raise InputError(f"{call} returned {described(part)}, which takes several passes for a step.")
        optimizer = Combined(parts)
        if {one for group in optimizer.param_groups for one in group["params"]} - set(model.parameters()):
            raise InputError(f"{call} steps parameters that are not of the model that it was given.")
        return optimizer

    def replaced_settings(self, model: nn.Module) -> dict[str, str]:
        """The stage's settings that are not used, each with the function that takes its place."""
        found = {"warmup": "schedule"} if self.has("schedule") else {}
        if self.has("optimizer"):
            found |= dict.fromkeys(["optimizer", "betas", "weight_decay"], "optimizer")
            one, other = ([g["lr"] for g in self.optimizer(model, lr).param_groups] for lr in (1e-3, 2e-3))
            found |= {"lr": "optimizer"} if one == other else {}
        return found

    def number(self, name: str, *arguments: Any) -> float:
        """What `schedule` or `flops` returns."""
        returned = self.call(name, *arguments)
        if not (hasattr(returned, "__float__") and 0 <= float(returned) < math.inf):
            raise InputError(f"{self.path}.{name}() returned {returned!r}. It must be a number from 0 up.")
        return float(returned)


def lazy_tensors(model: nn.Module) -> list[str]:
    tensors = *model.named_parameters(), *model.named_buffers()
    return [name for name, value in tensors if nn.parameter.is_lazy(value)]


def fits_config(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
