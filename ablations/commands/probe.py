"""`arms probe`."""

import argparse
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ablations.api.probe import as_input_errors, check_max_error, probe
from ablations.errors import InputError
from ablations.identity.pinning import pinning
from ablations.import_paths import advice_on_path
from ablations.kernels.settings import BACKENDS, check_selector, topk_for
from ablations.probing.settings import MAX_ERROR, SELECTORS, SHARES
from ablations.shortages import GPU_MEMORY, MEMORY, shortage
from ablations.training.signals import Stopped

MAX_IMAGES = 32


def shape(text: str) -> tuple[int, ...]:
    """Parse `frames,rows,columns`, or `rows,columns` for one frame."""
    sides = re.split("[,x\N{MULTIPLICATION SIGN}]", re.sub(r"[][()\s]", "", text))
    if len(sides) not in (2, 3) or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"{text} is not frames, rows and columns, such as 1,8,8")
    return (1, *map(int, sides))[-3:]


def shares(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="timm:NAME, or the module.function that builds your model")
    inputs = command.add_mutually_exclusive_group(required=True).add_argument
    inputs("--images", metavar="DIR", type=Path, help="a folder of images, for a timm model")
    inputs("--inputs", metavar="FUNCTION", help="the module.function that returns or yields the batches")
    add("--size", metavar="PIXELS", type=count, help="the images' side; by default the model's own")
    add("--max-images", metavar="N", type=count, default=MAX_IMAGES, help="by default %(default)s")
    add(
        "--grid", metavar="F,R,C", type=shape, help="the tokens' frames, rows and columns; timm gives its own"
    )
    add("--prefix", metavar="N", type=int, help="the tokens before the grid, such as 1 for a CLS")
    add("--tiles", metavar="F,R,C", type=shape, nargs="+", help="by default two that suit the grid")
    add("--keep", metavar="SHARE", type=shares, nargs="+", help=f"by default {' '.join(map(str, SHARES))}")
    add("--select", metavar="SELECTOR", nargs="+", help=f"by default {' '.join(SELECTORS)}")
    add("--max-error", metavar="ERROR", type=float, default=MAX_ERROR, help="by default %(default)s")
    add("--measure", metavar="FUNCTION", help="your own error: module.function(sparse, dense)")
    add("--backend", choices=BACKENDS, default="auto")
    add("--device", choices=("cpu", "cuda"), help="by default cuda, in bf16, if there is a card")
    add("--out", metavar="DIR", type=Path, help="by default a new folder in runs/probes")
    command.set_defaults(action=run)


def find_function(path: str) -> Callable[..., Any]:
    """Import a user's function. An error inside their module keeps its traceback."""
    try:
        check_selector(path)  # which takes any import path
    except ValueError as error:
        raise InputError(
            f"{path} is no module.function.\nWrite it like mine.build, or a timm model like timm:{path}."
        ) from error
    try:
        function = resolve_name(path)
    except (ModuleNotFoundError, AttributeError) as error:
        if advice := advice_on_path(path):
            raise InputError(advice) from error
        if error.name not in {*re.split("[.:]", path), path.partition(":")[0]}:
            raise
        raise InputError(
            f"Cannot import {path}: {error}.\n"
            "Name a function of a module in the current folder, or a timm model as timm:NAME."
        ) from error
    if not callable(function):
        raise InputError(f"{path} is no function.\nName one, such as mine.build.")
    return function


@contextmanager
def own_exits() -> Iterator[None]:
    """The usual messages speak of training: of saved steps, and of the trainer's settings."""
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        print("Stopped. A probe keeps nothing until it has finished.", file=sys.stderr)
        sys.exit(128 + getattr(stop, "number", signal.SIGINT))
    except (MemoryError, RuntimeError) as error:
        if shortage(error) in (MEMORY, GPU_MEMORY):
            sys.exit("The probe ran out of memory.\nGive smaller batches, or fewer of them.")
        raise


@own_exits()
def run(arguments: argparse.Namespace) -> None:
    keep = [share for some in arguments.keep or [SHARES] for share in some]
    select = [name for names in arguments.select or SELECTORS for name in names.split(",")]
    check_max_error(arguments.max_error)
    with as_input_errors(ValueError):  # before torch is imported and a model is loaded
        for share in keep:
            topk_for(share, (1, 1, 1), (1, 1, 1))
        for name in select:
            check_selector(name)
    if arguments.size and not (arguments.images or arguments.model.startswith("timm:")):
        raise InputError("--size has no effect on your own model and inputs. Leave it out.")
    options = {
        name: getattr(arguments, name) for name in ("grid", "prefix", "tiles", "max_error", "backend", "out")
    }
    with pinning():
        measure = find_function(arguments.measure) if arguments.measure else None
        model, batches = load(arguments)

        import torch

        device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("This machine has no CUDA device. Use --device cpu.")
        # A model that its builder has spread over cards stays where it is.
        if isinstance(model, torch.nn.Module) and (
            arguments.device or all(p.is_cpu for p in model.parameters())
        ):
            model.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            probe(model, batches, keep=keep, select=select, measure=measure, name=arguments.model, **options)


def load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its batches. Mistakes in the inputs come first, since a model may take long to load."""
    from ablations.probing.images import find_images, read_image

    from_timm = arguments.model.startswith("timm:")
    build = None if from_timm else find_function(arguments.model)
    inputs = find_function(arguments.inputs) if arguments.inputs else None
    paths = [] if inputs else find_images(arguments.images.expanduser(), arguments.max_images)
    for path in paths:
        read_image(path)

    from ablations.probing import timm_models

    model = (
        build()
        if build
        else timm_models.load_pretrained(arguments.model.removeprefix("timm:"), arguments.size)
    )
    if inputs:
        return model, inputs()
    if not timm_models.is_timm(model):
        raise InputError("--images needs a timm model, which states its preprocessing. Use --inputs.")
    prepare = timm_models.preprocessing(model, arguments.size)
    return model, [prepare(read_image(path))[None] for path in paths]
