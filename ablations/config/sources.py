"""Whose a module is, and what it imports, found without running it. Where its file lies says whose it is."""

import ast
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from typing import NamedTuple

from ablations.errors import InputError

ROOT = Path(__file__).parents[2]
PACKAGES = ("ablations", "models", "kernels")


class Source(NamedTuple):
    file: str
    text: str


@dataclass(frozen=True)
class OwnCode:
    """What the project does not ship."""

    sources: dict[str, Source] = field(default_factory=dict)  # by module
    packages: frozenset[str] = frozenset()  # installed ones, which are known by their versions

    def __or__(self, other: "OwnCode") -> "OwnCode":
        return OwnCode(self.sources | other.sources, self.packages | other.packages)

    def identity(self) -> list[tuple[str, str]]:
        texts = [(name, source.text) for name, source in self.sources.items()]
        return sorted([*texts, *((package, version_of(package)) for package in self.packages)])


def is_shipped(name: str) -> bool:
    """Whether the project ships this module.

    One in `models` or `kernels` that it never imports is a user's.
    """
    top = name.partition(".")[0]
    return top == "ablations" or (top in PACKAGES and name in shipped_modules())


def name_clash(path: str) -> str | None:
    """Why this import has failed, if the reason is that a package of ours hides the user's."""
    top = path.partition(".")[0]
    if top in PACKAGES and Path.cwd() != ROOT and (Path(top).is_dir() or Path(f"{top}.py").is_file()):
        return f"attn-arms has a package called {top}, which hides yours. Rename yours."
    return None


@cache
def shipped_modules() -> frozenset[str]:
    harness = b"".join(file.read_bytes() for file in (ROOT / "ablations").rglob("*.py")).decode()
    named = re.findall(r"\b(?:models|kernels)(?:\.\w+)+", harness)
    named += [f"kernels.backends.{file.stem}" for file in ROOT.glob("kernels/backends/[!_]*.py")]
    return frozenset(follow_imports(named, {}, lambda name: not name.startswith(PACKAGES[1:])).sources)


def follow_imports(
    paths: Iterable[str], read: Mapping[str, Source], left_out: Callable[[str], bool] = is_shipped
) -> OwnCode:
    """The modules on these import paths, and all that they import. `read` takes the place of their files."""
    sources: dict[str, Source] = {}
    installed, seen, waiting = set(), set(), [name for path in paths for name in parents(path)]
    while waiting:
        name = waiting.pop()
        if name in seen or left_out(name):
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if top not in read and top not in PACKAGES and (owner := owner_of(top)) != "user":
            installed |= {top} if owner == "installed" else set()
        elif (spec := find(name, read)) and spec.origin and spec.origin.endswith(".py"):
            sources[name] = read.get(name) or read_source(Path(spec.origin).absolute())
            waiting += imports_of(sources[name], spec.parent or "")
    return OwnCode(sources, frozenset(installed))


def read_source(file: Path) -> Source:
    try:
        return Source(str(file), decode_source(file.read_bytes()))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not UTF-8 text ({error}). Save it as that.") from error


@cache  # each import of a user's package walks all of it again
def imports_of(source: Source, package: str) -> tuple[str, ...]:
    """The paths that a source imports, inside functions too.

    In `from a import b`, b may be a module or not.
    """
    paths = []
    for node in ast.walk(ast.parse(source.text, source.file)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(parents(package)):
            module = resolve_name("." * node.level + (node.module or ""), package)
            paths += [f"{module}.{alias.name}" for alias in node.names]
    return tuple(name for path in paths for name in parents(path))


def parents(path: str) -> list[str]:
    """a.b.c or a.b:c -> a, a.b, a.b.c."""
    parts = re.findall(r"[^.:]+", path)
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def find(name: str, read: Mapping[str, Source]) -> ModuleSpec | None:
    """A module's spec. Unlike importlib's `find_spec`, this runs no parent package."""
    if name in read:
        return spec_from_file_location(name, read[name].file)
    parent, _, leaf = name.rpartition(".")
    if not parent:
        finders = () if name == "__main__" else sys.meta_path
        found = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        # A script, or a module whose folder has left sys.path.
        file = getattr(sys.modules.get(name), "__file__", None)
        return found or (spec_from_file_location(name, file) if file and Path(file).is_file() else None)
    folders = (outer := find(parent, read)) and list(outer.submodule_search_locations or ())
    if not folders:
        return None
    # By its last name: a namespace package's spec would look for its parent in sys.modules.
    found = PathFinder.find_spec(leaf, folders)
    if found and found.origin:
        return spec_from_file_location(name, found.origin)
    if found:
        found = ModuleSpec(name, None, is_package=True)
        found.submodule_search_locations = [str(Path(folder, leaf)) for folder in folders]
    return found


def owner_of(package: str) -> str:
    """Whose a package is: `python`, `installed` or `user`. An editable install is the user's."""
    # Once Python has loaded one of the first two kinds, a user's file of that name is never imported.
    for spec in (getattr(sys.modules.get(package), "__spec__", None), find(package, {})):
        places = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
        if any(map(in_site_packages, places)):
            return "python" if package in sys.stdlib_module_names else "installed"
        if any(place in ("built-in", "frozen") or Path(place).is_relative_to(stdlib()) for place in places):
            return "python"
    return "user"


def in_site_packages(place: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts))


@cache
def stdlib() -> str:
    return sysconfig.get_path("stdlib")


@cache
def distributions_of_packages() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


@cache  # as Python does not load an installed package again
def version_of(package: str) -> str:
    versions = []
    for distribution in map(metadata.distribution, sorted(set(distributions_of_packages().get(package, ())))):
        versions.append(distribution.version)
        # From a folder or git: edits leave its version as it is.
        if distribution.read_text("direct_url.json"):
            files = (file for file in distribution.files or () if file.parts[0].startswith(package))
            versions += sorted(
                file.hash.value for file in files if file.hash and file.suffix in (".py", ".so")
            )
    return " ".join(versions)
