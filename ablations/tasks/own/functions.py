"""A user's `model`, `data`, `loss` and `scores`: which options each gets, and what each must return."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ablations.config.keys import suggestion
from ablations.config.schema import Values, imported
from ablations.errors import InputError
from ablations.training.own_start import built_from_seed, names_in_order

# Name -> the arguments that it is called with, before any options.
SIGNATURES = {"model": (), "data": ("split",), "loss": ("model", "batch"), "scores": ("model", "batch")}
TAKE_OPTIONS = ("model", "data")


class Functions:
    def __init__(self, path: str, options: Values) -> None:
        self.path, self.module = path, imported("own.module", path)
        self.has_scores = inspect.isroutine(getattr(self.module, "scores", None))
        self.signatures = {
            name: self.signature(name) for name in SIGNATURES if name != "scores" or self.has_scores
        }
        self.options = self.defaults() | options
        self.given = {name: self.options_for(name) for name in TAKE_OPTIONS}
        self.refuse_strays(options)
        for name, signature in self.signatures.items():
            for key, parameter in signature.items():
                if is_named(parameter) and parameter.default is parameter.empty:
                    self.require(name, key)

    def signature(self, name: str) -> dict[str, inspect.Parameter]:
        """The function's parameters, less those that it is always called with."""
        function: Any = getattr(self.module, name, None)
        call = f"{name}({', '.join(SIGNATURES[name])})"
        if not callable(function):
            raise InputError(
                f"{getattr(self.module, '__file__', None) or self.path} has no function {call}. "
                "task=own needs model(), data(split) and loss(model, batch) (docs/own-model.md)."
            )
        signature = inspect.signature(function)
        try:
            fixed = signature.bind_partial(*SIGNATURES[name]).arguments
        except TypeError as error:
            raise InputError(
                f"{self.path}.{name}{signature} will be called as {call}. Let it take that."
            ) from error
        return {key: parameter for key, parameter in signature.parameters.items() if key not in fixed}

    def named_by(self, name: str) -> dict[str, Any]:
        """The options that a function names -> their defaults."""
        return {key: one.default for key, one in self.signatures.get(name, {}).items() if is_named(one)}

    def defaults(self) -> Values:
        """The functions' defaults that a config can hold. Written out, they show where two arms differ."""
        model, data = map(self.named_by, TAKE_OPTIONS)
        plain = {key: value for key, value in (model | data).items() if is_plain(value)}
        return {key: value for key, value in plain.items() if repr(model.get(key, value)) == repr(value)}

    def options_for(self, name: str) -> Values:
        """The options that a function names, and for its `**options` those that neither function names."""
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
            raise InputError(f"Neither model() nor data() of {self.path} takes own.options.{key}. {fix}")

    def require(self, name: str, key: str) -> None:
        if key not in self.given.get(name, ()):
            fix = (
                f"Add +own.options.{key}=..., or give"
                if name in TAKE_OPTIONS
                else "It gets no options, so give"
            )
            raise InputError(f"{self.path}.{name}() needs {key}. {fix} it a default.")

    def call_model(self) -> nn.Module:
        model = self.module.model(**copy.deepcopy(self.given["model"]))
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.path}.model() returned {described(model)}. It must return an nn.Module.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise InputError(
                f"{self.path}.model() has lazy layers. Call the model once before you return it."
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.path}.model() has no parameter to train.")
        return model

    @cached_property
    def tensor_names(self) -> list[str]:
        return names_in_order(self.call_model)

    def model(self, seed: int) -> nn.Module:
        return built_from_seed(self.call_model, self.tensor_names, seed)

    def losses(self, model: nn.Module, batch: Any, samples: int, loss: Callable | None = None) -> Tensor:
        """[B] or [B,T]. `loss` stands in for the user's function, once that is compiled."""
        losses = (loss or self.module.loss)(model, batch)
        if not (is_by_sample(losses, samples) and losses.is_floating_point()):
            raise InputError(
                f"{self.path}.loss() returned {described(losses)} for {samples} samples. It must return a "
                f"float tensor [B] or [B,T], a loss for each sample or position.{shape_hint(losses, samples)}"
            )
        return losses

    def scores(self, model: nn.Module, batch: Any, samples: int) -> dict[str, Tensor]:
        scores = self.module.scores(model, batch) if self.has_scores else {}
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
            if not is_by_sample(values, samples):
                raise InputError(
                    f"{self.path}.scores() returned {described(values)} as {name}, for {samples} samples. "
                    f"It must be a tensor [B] or [B,T].{shape_hint(values, samples)}"
                )
        return dict(scores)


def is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def is_by_sample(values: object, samples: int) -> bool:
    return (
        isinstance(values, Tensor) and values.ndim in (1, 2) and len(values) == samples and values.numel() > 0
    )


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def shape_hint(values: object, samples: int) -> str:
    if not isinstance(values, Tensor) or is_by_sample(values, samples):
        return ""
    if values.ndim == 0:
        return ' Do not average over the batch: pass reduction="none".'
    if values.ndim > 2:
        return " Average over the other axes."
    return " Put the batch's axis first, as with .view(B, -1)."
