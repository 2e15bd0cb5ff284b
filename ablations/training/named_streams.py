"""Build a model with its own initialisation, from one random stream for each parameter's name.

The model's code decides what is drawn and how. Only the source of the numbers changes, so a layer that one
arm adds does not shift the draws of the layers that all arms share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from ablations.models.initialisation import derive_seed, uncompiled
from ablations.training.randomness import seeded

Build = Callable[[], nn.Module]


@contextmanager
def on_registration(hook: Callable[[nn.Module, str, Tensor | None], None]) -> Iterator[None]:
    """Call `hook` whenever a module is given a parameter or a buffer."""
    with (
        hooks.register_module_parameter_registration_hook(hook),
        hooks.register_module_buffer_registration_hook(hook),
    ):
        yield


def names_in_order(build: Build) -> list[str]:
    """The full name of each tensor that building registers. Names are known only afterwards, so this builds.

    A module that is dropped, or that serves only to be copied, goes by its class.
    """
    registered: list[tuple] = []
    with seeded(derive_seed("names")), on_registration(lambda *arguments: registered.append(arguments)):
        paths = {id(module): uncompiled(path) for path, module in build().named_modules()}
    tensors = [(owner, name) for owner, name, tensor in registered if tensor is not None]
    return [f"{paths.get(id(owner), type(owner).__name__)}.{name}" for owner, name in tensors]


def built_from_seed(build: Build, names: list[str], seed: int) -> nn.Module:
    """Build a model, drawing each parameter from its own stream. `names` come from `names_in_order`."""
    streams = NamedStreams(names, seed)
    with seeded(derive_seed(seed, "start")), on_registration(streams.register), streams:
        return build()


class NamedStreams(TorchDispatchMode):
    """Gives each random operator the stream of the parameter that it draws for.

    That is the parameter which it fills or whose likeness it makes, or else the next to be registered.
    """

    def __init__(self, names: list[str], seed: int) -> None:
        super().__init__()
        self.waiting, self.seed = names[::-1], seed
        self.owners = WeakIdKeyDictionary()  # storage -> name
        self.states: dict[str, Tensor] = {}
        self.lazy: list[tuple[Tensor, str]] = []  # these get their storage in the first pass

    def register(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if self.waiting and tensor is not None:
            self.lazy += [(tensor, self.waiting[-1])] * nn.parameter.is_lazy(tensor)
            self.assign(tensor, self.waiting.pop())

    def assign(self, tensor: object, name: str) -> None:
        if (storage := storage_of(tensor)) is not None:
            self.owners[storage] = name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor, name in self.lazy:
            self.assign(tensor, name)
        storage = storage_of(args[0]) if args else None
        owner = None if storage is None else self.owners.get(storage)
        if torch.Tag.nondeterministic_seeded in func.tags:
            name = owner or (self.waiting[-1] if self.waiting else "")
            if name in self.states:  # a stream goes on where it stopped, so no two draws are the same
                torch.set_rng_state(self.states[name])
            else:
                torch.default_generator.manual_seed(derive_seed(self.seed, "start", name))
            result = func(*args, **(kwargs or {}))
            self.states[name] = torch.get_rng_state()
        else:
            result = func(*args, **(kwargs or {}))
        if owner:
            self.assign(result, owner)
        return result


def storage_of(value: object) -> torch.UntypedStorage | None:
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided:
        return value.untyped_storage()
    return None
