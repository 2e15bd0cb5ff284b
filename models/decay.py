"""The marks by which a model asks for other optimiser settings for some of its parameters."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn


def optim_marks(parameter: nn.Parameter) -> dict[str, Any]:
    """The settings in a parameter's attribute `_optim`, which is the convention of S4 and Hyena."""
    return {key: value for key, value in getattr(parameter, "_optim", {}).items() if value is not None}


def marked_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained matrices with the attribute `_no_weight_decay`, or in a module's `no_weight_decay()`.

    The first is Mamba's convention. The second is timm's: names within that module, or patterns of them.
    Vectors are left out, since none of them decays.
    """
    patterns = [
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        if callable(listed := getattr(module, "no_weight_decay", None))
        for name in listed() or ()
    ]
    return {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and parameter.ndim > 1
        if getattr(parameter, "_no_weight_decay", False)
        or any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)
    }
