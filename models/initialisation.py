"""Initial weights that depend only on a seed and each parameter's name."""

import hashlib

import torch
from torch import Tensor, nn

PERTURBATION = 0.5  # in units of a weight's usual size


def derive_seed(*path: int | str) -> int:
    """The seed of one random stream, such as (seed, "dropout", step). No stream depends on another."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, path)).encode()).digest()[:8]) >> 1


def digest(tensor: Tensor) -> str:
    values = tensor.detach().cpu().to_dense().contiguous()
    values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values  # which NumPy lacks
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]


def digests(model: nn.Module) -> dict[str, str]:
    return {shaped(name, value): digest(value) for name, value in model.named_parameters()}


def shaped(name: str, value: Tensor) -> str:
    return f"{uncompiled(name)}{list(value.shape)}"


def uncompiled(name: str) -> str:
    """The name that a module or a parameter had before `torch.compile` wrapped it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def reset_linear(linear: nn.Linear) -> None:
    nn.init.xavier_uniform_(linear.weight)
    if linear.bias is not None:
        nn.init.zeros_(linear.bias)


@torch.no_grad()
def initialise(model: nn.Module, seed: int) -> dict[str, str]:
    """Initialise a model on the CPU, and return a digest of each parameter that was drawn by its name.

    A module that wants other values (a scale, zeros) defines `adjust_start()`, which runs last.
    """
    kept: dict[str, Tensor] = {}
    before = set(model.parameters())
    with torch.random.fork_rng(devices=[]):
        for name, module in list(model.named_modules()):
            if rebuild := getattr(
                module, "rebuild_operator", None
            ):  # a user's operator; it returns what must stay
                torch.default_generator.manual_seed(derive_seed(seed, "own start", name))
                kept |= {f"{name}.{key}".removeprefix("."): value for key, value in rebuild().items()}
        as_built = {shaped(name, x): digest(x) for name, x in model.named_parameters() if x not in before}
        for name, module in model.named_modules():
            torch.default_generator.manual_seed(derive_seed(seed, "start", uncompiled(name)))
            if isinstance(module, nn.Linear):
                reset_linear(module)
            elif hasattr(module, "reset_parameters"):
                module.reset_parameters()
        for name, parameter in model.named_parameters():
            if name.endswith("_token"):
                torch.default_generator.manual_seed(derive_seed(seed, "start", name))
                parameter.normal_(std=0.02)
        for name, value in kept.items():
            model.get_parameter(name).copy_(value)
        drawn = {name: value for name, value in digests(model).items() if as_built.get(name) != value}
        for name, module in model.named_modules():
            if adjust := getattr(module, "adjust_start", None):
                torch.default_generator.manual_seed(derive_seed(seed, "adjustment", name))
                adjust()
    return drawn


@torch.no_grad()
def perturb(model: nn.Module, dim: int = 64) -> None:
    """Add fixed noise to the weights, so that a gate which starts shut hides nothing from a check.

    A matrix's noise follows its number of inputs, and a vector's follows `dim`.
    """
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.numel() and parameter.layout == torch.strided:
            size = (parameter[0].numel() if parameter.ndim > 1 else dim) ** -0.5
            noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
            parameter.add_(noise, alpha=PERTURBATION * size)
