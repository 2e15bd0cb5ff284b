"""`arms probe`."""

import argparse
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ablations.errors import GPU_MEMORY, MEMORY, InputError, shortage
from ablations.identity.snapshot import code_snapshot
from ablations.import_paths import advice_on_path
from ablations.kernels.settings import BACKENDS, check_selector, topk_for
from ablations.probing import settings
from ablations.probing.settings import FRACTIONS, MAX_ERROR, MAX_RISE, SELECTORS, TEXT_TOKENS
from ablations.training.signals import Stopped


def shape(text: str) -> tuple[int, ...]:
    """Parse `frames,rows,columns`, or `rows,columns` for one frame."""
    sides = re.split("[,x\N{MULTIPLICATION SIGN}]", re.sub(r"[][()\s]", "", text))
    if len(sides) not in (2, 3) or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"{text} is not frames, rows and columns, such as 1,8,8")
    return (1, *map(int, sides))[-3:]


def tile(text: str) -> tuple[int, ...]:
    return (count(text),) if text.isdecimal() else shape(text)


def fractions(text: str) -> list[float]:
    return list(map(float, text.split(",")))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="timm:NAME, hf:NAME, or the module.function that builds your model")
    inputs = command.add_mutually_exclusive_group(required=True).add_argument
    inputs("--images", metavar="DIR", type=Path, help="a folder of images, for a timm model")
    inputs("--inputs", metavar="FUNCTION", help="the module.function that returns or yields the batches")
    inputs("--text", metavar="DIR", type=Path, help="a folder of .txt or .md files, for hf:NAME")
    add("--tokens", metavar="N", type=count, help=f"of each text; by default up to {TEXT_TOKENS}")
    add("--size", metavar="PIXELS", type=count, help="the images' side; by default the model's own")
    add("--max-images", "--max-texts", metavar="N", type=count, default=32, help="by default %(default)s")
    add("--grid", metavar="F,R,C", type=shape, help="frames, rows and columns of tokens; timm gives its own")
    add("--prefix", metavar="N", type=int, help="the tokens before the grid, such as 1 for a CLS")
    add("--tiles", metavar="TILE", type=tile, nargs="+", help="F,R,C, or for text a number of tokens")
    keep, select = (f"by default {' '.join(map(str, values))}" for values in (FRACTIONS, SELECTORS))
    add("--keep", metavar="FRACTION", type=fractions, nargs="+", help=f"{keep}; for text, the first two")
    add("--select", metavar="SELECTOR", nargs="+", help=f"{select}; for text, the first")
    add("--max-error", metavar="ERROR", type=float, help=f"by default {MAX_ERROR}; for text, {MAX_RISE} nats")
    add("--measure", metavar="FUNCTION", help="your own error: module.function(sparse, dense)")
    add("--backend", choices=BACKENDS, default="auto")
    add("--device", choices=("cpu", "cuda"), help="by default cuda, in bf16, if there is a GPU")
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
def probe_exits() -> Iterator[None]:
    """Exit with a probe's messages. The usual ones speak of saved steps and of the trainer's settings."""
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        print("Stopped. A probe keeps nothing until it has finished.", file=sys.stderr)
        sys.exit(128 + getattr(stop, "number", signal.SIGINT))
    except (MemoryError, RuntimeError) as error:
        if shortage(error) in (MEMORY, GPU_MEMORY):
            sys.exit("The probe ran out of memory.\nGive smaller batches, or fewer of them.")
        raise


@probe_exits()
def run(arguments: argparse.Namespace) -> None:
    text = arguments.text is not None
    keep = list(chain(*arguments.keep or [FRACTIONS[:2] if text else FRACTIONS]))
    select = ",".join(arguments.select or (SELECTORS[:1] if text else SELECTORS)).split(",")
    if arguments.max_error is None:
        arguments.max_error = MAX_RISE if text else MAX_ERROR
    settings.check_max_error(arguments.max_error)
    with settings.as_input_errors(ValueError):  # before torch is imported and a model is loaded
        for fraction, name in product(keep, select):
            topk_for(fraction, (1, 1, 1), (1, 1, 1))
            check_selector(name)
    if text != arguments.model.startswith("hf:") or (arguments.tokens and not text):
        raise InputError("hf:NAME, --text and --tokens go together, to probe a language model.")
    unused = [name for name in ("size", "grid", "prefix", "measure") if vars(arguments)[name] is not None]
    if text and (unused or arguments.backend not in ("auto", "torch")):
        raise InputError(f"--{[*unused, 'backend'][0]} has no effect on a language model. Leave it out.")
    if arguments.size and not (arguments.images or arguments.model.startswith("timm:")):
        raise InputError("--size has no effect on your own model and inputs. Leave it out.")
    with code_snapshot():
        (run_on_text if text else run_on_grid)(arguments, keep, select)


def run_on_text(arguments: argparse.Namespace, keep: list[float], select: list[str]) -> None:
    from ablations.kernels.selectors import find_selector
    from ablations.probing import language_models, output

    texts = language_models.read_texts(arguments.text.expanduser())
    output.check_writable(out := arguments.out and arguments.out.expanduser())
    tokens = language_models.context_length(hub_name := arguments.model.removeprefix("hf:"), arguments.tokens)
    if tokens < (least := language_models.TOKENS_PER_QUOTE) or arguments.max_images < 2:
        raise InputError(f"A probe needs at least 2 texts, and --tokens of at least {least}.")
    with settings.as_input_errors(ValueError):
        planned = settings.plan_text_settings(tokens, arguments.tiles, keep, select)
        for name in select:
            find_selector(name)
    model, tokenizer = language_models.load_language_model(hub_name)
    batches = language_models.quoting_documents(texts, tokenizer, tokens, arguments.max_images)
    with on_device(model, arguments.device):
        language_models.probe_text(model, batches, planned, arguments.max_error, arguments.model, out)


def run_on_grid(arguments: argparse.Namespace, keep: list[float], select: list[str]) -> None:
    """Mistakes in the inputs come first, since the libraries and the model take long to load."""
    from ablations.probing.images import find_images, read_image

    build = None if arguments.model.startswith("timm:") else find_function(arguments.model)
    measure, inputs = (path and find_function(path) for path in (arguments.measure, arguments.inputs))
    paths = [] if inputs else find_images(arguments.images.expanduser(), arguments.max_images)
    for path in paths:
        read_image(path)

    from ablations.api.probe import probe
    from ablations.probing.timm_models import load_pretrained, preprocessing

    model = build() if build else load_pretrained(arguments.model.removeprefix("timm:"), arguments.size)
    if inputs:
        batches = inputs()
    else:
        prepare = preprocessing(model, arguments.size)
        batches = [prepare(read_image(path))[None] for path in paths]
    given = {key: vars(arguments)[key] for key in ("grid", "prefix", "tiles", "max_error", "backend", "out")}
    with on_device(model, arguments.device):
        probe(model, batches, keep=keep, select=select, measure=measure, name=arguments.model, **given)


def on_device(model: Any, asked: str | None) -> AbstractContextManager:
    """Move the model, and return the autocast to run it under."""
    import torch

    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("This machine has no CUDA device. Use --device cpu.")
    # A model that its builder has spread over GPUs stays where it is.
    if isinstance(model, torch.nn.Module) and (asked or all(p.is_cpu for p in model.parameters())):
        model.to(device)
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
