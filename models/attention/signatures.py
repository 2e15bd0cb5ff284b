"""Build and call a user's sequence module by the names that the field gives its arguments."""

import inspect
import pkgutil
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# What a constructor is given, each under the first of these names that it has.
NAMES = {
    "dim": ("dim", "embed_dim", "d_model"),
    "num_heads": ("num_heads", "heads", "nhead", "n_heads"),
    "batch_first": ("batch_first",),
}
# For advice alone, since these may mean something else.
WIDTHS = ("input_size", "hidden_size", "hidden_dim", "in_features", "out_features", "n_embd")
LIKELY_SIZES = dict.fromkeys([*NAMES["dim"], *WIDTHS], "dim")
LIKELY_SIZES |= dict.fromkeys([*NAMES["num_heads"], "n_head", "num_attention_heads"], "num_heads")
QUERY_KEY_VALUE = (["query", "key", "value"], ["q", "k", "v"])
BAD_CALL = re.compile(r"missing \d+ required|unexpected keyword argument|multiple values for")

Parameters = dict[str, Parameter]


class OperatorError(ValueError):
    """The module does not fit the interface, as opposed to raising an exception of its own."""


class Constructor:
    """The arguments for a user's constructor.

    `sizes` has `dim` and `num_heads`. An option whose value is `@dim` or `@num_heads` gets that size. Without
    `field_names`, it is given the sizes only by those two names.
    """

    def __init__(
        self, path: str, sizes: Mapping[str, int], options: Mapping[str, Any], field_names: bool
    ) -> None:
        self.path, self.function = path, constructor_at(path)
        self.declared, *bases = parameters_through_bases(self.function)
        self.arguments: dict[str, Any] = {name: size for name, size in sizes.items() if name in self.declared}
        for name, value in options.items():
            is_size = isinstance(value, str) and value.startswith("@")
            self.arguments[name] = sizes.get(value[1:], value) if is_size else value
        self.changed_defaults: list[str] = []  # the arguments to which `field_names` gives another value
        for meaning, value in {**sizes, "batch_first": True}.items() if field_names else ():
            names = [name for named in (self.declared, *bases) for name in NAMES[meaning] if name in named]
            if names and (name := names[0]) not in self.arguments:
                self.arguments[name] = value
                if name not in self.declared or self.declared[name].default != value:
                    self.changed_defaults.append(name)

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.path.rpartition('.')[2]}({arguments})"

    def width_advice(self) -> str:
        """For a module that fails on its input: the arguments that may be its width, if it was given none."""
        unset = [name for name in self.declared if name not in self.arguments]
        if self.arguments.keys() & NAMES["dim"] or not unset:
            return ""
        likely = [name for name in unset if LIKELY_SIZES.get(name) == "dim"] or ["NAME"]
        options = " ".join(f"+attn.options.{name}=@dim" for name in likely)
        return f" It was built as {self}. If that leaves its width at a default, add {options}."

    def build(self) -> Any:
        signature, random_state = inspect.signature(self.function), torch.get_rng_state()
        refused = f"{self} cannot be built:"
        try:
            signature.bind_partial(**self.arguments)
        except TypeError as error:
            raise OperatorError(f"{refused} {error}. It takes {', '.join(self.declared)}.") from None
        if missing := [name for name in required(self.declared) if name not in self.arguments]:
            raise OperatorError(f"{refused} it is missing {', '.join(missing)}. {self.fix(missing)}")
        try:
            return self.function(**self.arguments)
        except ValueError as error:  # it would pass for a mistake in the settings, and lose its traceback
            raise RuntimeError(f"{self.path} could not be built: {error}") from error
        except TypeError as error:
            if not (passes_on(signature) and BAD_CALL.search(str(error))):
                raise
            names, missing_some = re.findall(r"'(\w+)'", str(error)), "missing" in str(error)
            if not missing_some and names[0] in self.changed_defaults and names[0] not in self.declared:
                # The class sets that argument of its base itself, or sends its **kwargs elsewhere.
                del self.arguments[names[0]]
                self.changed_defaults.remove(names[0])
                torch.set_rng_state(random_state)
                return self.build()
            line = traceback.extract_tb(error.__traceback__)[-1]
            fix = self.fix(names) if missing_some else "Check attn.options."
            raise OperatorError(f"{refused} {error} ({line.filename}, line {line.lineno}). {fix}") from None
        except AssertionError as error:  # many libraries refuse their arguments so
            error.add_note(f"It was built as {self}. Give it other arguments as +attn.options.NAME=VALUE.")
            raise

    def fix(self, missing: list[str]) -> str:
        """What to add, for these arguments to get a value."""
        for name in missing:
            kind = self.declared[name].annotation if name in self.declared else None
            if isinstance(kind, type) and is_dataclass(kind):
                module, needed = self.function.__name__, required(parameters_of(kind))
                fields = (f"{field}={LIKELY_SIZES.get(field, '...')}" for field in needed)
                return (
                    "Options are plain values, so write a function in a file of yours, and name it as "
                    f"attn.module:\n\n    def {module.lower()}(dim, num_heads):\n"
                    f"        return {module}({name}={kind.__name__}({', '.join(fields)}))\n"
                )
        values = {name: f"@{LIKELY_SIZES[name]}" if name in LIKELY_SIZES else "VALUE" for name in missing}
        return (
            f"Add {' '.join(f'+attn.options.{name}={value}' for name, value in values.items())}. "
            "In +attn.options.NAME=VALUE, @dim and @num_heads stand for the block's sizes. For what is no "
            "plain value, name a function of yours that builds the module."
        )


class Call(NamedTuple):
    """What a module's `forward` is given."""

    inputs: int = 1  # three for self-attention by query, key and value
    takes_rotate: bool = False
    returns_weights: bool = False

    @classmethod
    def of(cls, path: str, module: nn.Module) -> "Call":
        named = parameters_of(module.forward)
        rotate = named.get("rotate")
        takes_rotate = rotate is not None and not isinstance(rotate.default, bool)  # a switch of its own
        needed = [name for name in required(named) if name != "rotate"]
        inputs = 3 if needed[:3] in QUERY_KEY_VALUE else 1
        if others := ", ".join(needed[inputs:]):
            raise OperatorError(
                f"{path}.forward also needs {others}, but is given one input, [batch, tokens, dim]. "
                f"Give {others} a default, or write a module whose forward(x) calls this one."
            )
        return cls(inputs, takes_rotate, inputs == 3 and "need_weights" in named)

    def on(self, module: nn.Module, x: Tensor, rotate: Callable[[Tensor], Tensor]) -> Any:
        keywords: dict[str, Any] = {"rotate": rotate} if self.takes_rotate else {}
        if self.returns_weights:  # they would take nn.MultiheadAttention off its fused kernel
            keywords["need_weights"] = False
        return module(*[x] * self.inputs, **keywords)


def constructor_at(path: str) -> Callable[..., Any]:
    found, name = pkgutil.resolve_name(path), re.split("[.:]", path)[-1]
    if inspect.ismodule(found):  # `package.Scan` is the file Scan.py, and may stand for its class Scan
        found = getattr(found, name, found)
    if not callable(found):
        raise OperatorError(f"{path} is a {type(found).__name__}, not a class. Name one, as in {path}.NAME.")
    return found


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """A function's named arguments. A scripted or compiled one may show none."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return {}
    return {
        name: one for name, one in parameters.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def parameters_through_bases(function: Callable[..., Any]) -> Iterator[Parameters]:
    """Yield a function's parameters, then those of each base to which a class may pass its **kwargs on."""
    classes = [kind for kind in getattr(function, "__mro__", ()) if issubclass(kind, nn.Module)]
    for each in classes or [function]:
        yield parameters_of(each)
        if not passes_on(inspect.signature(each)):
            break


def passes_on(signature: inspect.Signature) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def required(parameters: Parameters) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.default is Parameter.empty]
