"""Call a constructor with a section of the config, and name the setting if it objects."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ablations.config.keys import unknown_key
from ablations.errors import InputError, ModelError
from ablations.identity.snapshot import user_files


def accepted_arguments(constructor: Callable[..., Any]) -> set[str]:
    """The names of a constructor's arguments, and of its bases', to which it may pass `**options` on."""
    names: set[str] = set()
    for function in constructor.__mro__[:-1] if isinstance(constructor, type) else [constructor]:
        parameters = inspect.signature(function).parameters.values()
        names |= {parameter.name for parameter in parameters}
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def construct(section: str, constructor: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    try:
        return constructor(*arguments, **options)
    except TypeError as error:
        known = accepted_arguments(constructor)
        if stray := sorted(options.keys() - known):
            raise unknown_key(f"{section}.{stray[0]}", [f"{section}.{name}" for name in known]) from error
        raise


@contextmanager
def building(*sections: str) -> Iterator[None]:
    """Report a ValueError from building a model as the user's mistake in one of these sections."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename in user_files()]
        where = ["Traceback of your code:\n", *traceback.format_list(frames)] if frames else []
        raise ModelError("".join([*where, str(error)]), sections) from error
