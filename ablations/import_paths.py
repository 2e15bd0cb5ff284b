"""The project's one import name is `ablations`. This keeps it out of the way of other `models` and `kernels`.

In a checkout, `models/`, `kernels/`, `conf/` and `sweeps/` lie at the top, and `ablations/` links to them.
"""

import re
import sys
import traceback
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name

PACKAGE = Path(__file__).parent
LIBRARIES = ("models", "kernels")  # they serve without the harness, and users may add files to them
LINKED = (*LIBRARIES, "conf", "sweeps")
BARE_LIBRARY = re.compile(r"^(?=(models|kernels)\b)")
UNGROUPED_TASK = re.compile(r"^ablations\.(?=(infill|own|spectral|synthetic|video)\b)")


def in_harness(path: str) -> bool:
    """Whether an import path lies in `ablations`, outside its `models` and `kernels`."""
    top, second, *_ = *path.split("."), ""
    return top == "ablations" and second not in LIBRARIES


def find_top_level(name: str) -> ModuleSpec | None:
    """The module that `import name` gives where the checkout's linked folders do not hide it."""
    path = None
    if name in LINKED and (ours := (PACKAGE / name).resolve()).parent != PACKAGE.resolve():
        if (beside := ours.with_suffix(".py")).is_file():
            return spec_from_file_location(name, beside)
        path = [entry for entry in sys.path if Path(entry).resolve() != ours.parent]
    specs = (finder.find_spec(name, path if finder is PathFinder else None) for finder in sys.meta_path)
    found = (spec for spec in specs if spec)
    return next((spec for spec in found if path is None or spec.origin != str(ours / "__init__.py")), None)


def give_way(name: str) -> None:
    """Finish `import models` or `import kernels` with the next package of that name, in place of ours."""
    if not (spec := find_top_level(name)):
        raise ModuleNotFoundError(f"No module named '{name}'. attn-arms has ablations.{name}.", name=name)
    sys.modules[name] = module = module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)


def with_task_moved(path: str) -> str:
    return UNGROUPED_TASK.sub("ablations.tasks.", path)


def moved(path: str) -> str:
    """Today's path of what the project once had under this one."""
    return BARE_LIBRARY.sub("ablations.", with_task_moved(path))


def advice_on_path(path: str) -> str | None:
    """What to write in place of a path that cannot be imported, if the project has it elsewhere."""
    with suppress(ImportError, AttributeError, ValueError):
        if moved(path) != path and resolve_name(moved(path)):
            return f"In attn-arms, {path} is now {moved(path)} (docs/upgrading.md)."
    return None


def advice_on_error(error: BaseException) -> str | None:
    """The same for an error in a user's code, after the line that raised it."""
    if isinstance(error, ImportError):
        path = ".".join([error.name or "", *re.findall(r"cannot import name '(\w+)'", str(error))])
    elif isinstance(error, AttributeError):  # as after `import kernels` has found another package
        path = f"{getattr(error.obj, '__name__', '')}.{error.name}"
    else:
        return None
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.line and "give_way" not in frame.name + frame.line]
    if not theirs or moved(path) == path:
        return None
    # The error names only the first missing package, and the line has the whole path.
    written = re.search(rf"\b{re.escape(path)}(\.\w+)*", (frame := theirs[-1]).line or "")
    advice = advice_on_path(written[0] if written else path)
    return advice and f"{frame.filename}, line {frame.lineno}: {frame.line}\n{advice}"
