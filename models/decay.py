"""Which parameters a model asks to keep from weight decay."""

from fnmatch import fnmatchcase

from torch import nn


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
