"""A module's owner and imports, found without running it. The location of its file tells the owner."""

import ast
import os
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
from ablations.import_paths import LIBRARIES, PACKAGE, find_top_level, in_harness

STDLIB = sysconfig.get_path("stdlib")
distributions_of_packages = cache(metadata.packages_distributions)


class Source(NamedTuple):
    file: str
    text: str


@dataclass(frozen=True)
class UserCode:
    """Code that is not the project's."""

    sources: dict[str, Source] = field(default_factory=dict)  # by module
    packages: frozenset[str] = frozenset()  # installed ones, which are known by their versions

    def __or__(self, other: "UserCode") -> "UserCode":
        return UserCode(self.sources | other.sources, self.packages | other.packages)

    def __bool__(self) -> bool:
        return bool(self.sources or self.packages)


def is_built_in_module(name: str) -> bool:
    """Whether the module is the project's. One in `models` or `kernels` that it never uses is not."""
    return in_harness(name) or (name.startswith("ablations.") and name in built_in_modules())


@cache
def built_in_modules() -> frozenset[str]:
    files = [file for file in project_files() if file.relative_to(PACKAGE).parts[0] not in LIBRARIES]
    named = re.findall(r"ablations\.(?:models|kernels)[.\w]*", b"".join(map(Path.read_bytes, files)).decode())
    named += [f"ablations.kernels.backends.{file.stem}" for file in PACKAGE.glob("kernels/backends/[!_]*.py")]
    inside = tuple(f"ablations.{name}" for name in LIBRARIES)
    return frozenset(follow_imports(named, {}, lambda name: not name.startswith(inside)).sources)


def project_files() -> list[Path]:
    """The project's Python files, also behind its links, which `rglob` would skip."""
    walk = os.walk(PACKAGE, followlinks=True)
    return [Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py")]


def follow_imports(
    paths: Iterable[str], read: Mapping[str, Source], left_out: Callable[[str], bool] = is_built_in_module
) -> UserCode:
    """The modules on these import paths, and all that they import. `read` takes the place of their files."""
    sources: dict[str, Source] = {}
    installed, seen, waiting = set(), set(), [name for path in paths for name in parents(path)]
    while waiting:
        name = waiting.pop()
        if name in seen or left_out(name):
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if top not in read and top != "ablations" and (owner := owner_of(top)) != "user":
            installed |= {top} if owner == "installed" else set()
        elif (spec := find(name, read)) and spec.origin and spec.origin.endswith(".py"):
            sources[name] = read.get(name) or read_source(Path(spec.origin).absolute())
            waiting += imports_of(sources[name], spec.parent or "")
    return UserCode(sources, frozenset(installed))


def read_source(file: Path) -> Source:
    try:
        return Source(str(file), decode_source(file.read_bytes()))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not UTF-8 text ({error}). Save it as that.") from error


@cache  # each import of a user's package walks all of it again
def imports_of(source: Source, package: str) -> tuple[str, ...]:
    """The paths that a source imports, inside functions too. In `from a import b`, b may be no module."""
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
        found = None if name == "__main__" else find_top_level(name)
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
    for location in paths_of(package):
        if in_site_packages(location) or installed_beside(location):
            return "python" if package in sys.stdlib_module_names else "installed"
        if location in ("built-in", "frozen") or Path(location).is_relative_to(STDLIB):
            return "python"
    return "user"


def paths_of(package: str) -> list[str]:
    """The file or the folders of a top-level module, as it is loaded and as it would be found."""
    # Once Python has loaded a library, a user's file of that name is never imported.
    specs = filter(None, (getattr(sys.modules.get(package), "__spec__", None), find(package, {})))
    return [location for spec in specs for location in spec.submodule_search_locations or [spec.origin or ""]]


def in_site_packages(location: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(location).parts))


@cache
def installed_beside(location: str) -> list[metadata.Distribution]:
    """The distributions whose records claim this file or folder, as after `pip install --target`."""
    path, claim = Path(location), re.compile(rf"^{re.escape(Path(location).name)}[/,]", re.MULTILINE)
    beside = map(metadata.PathDistribution, sorted(path.parent.glob("*.dist-info")))
    return [one for one in beside if claim.search(one.read_text("RECORD") or "")]


@cache  # as Python does not load an installed package again
def version_of(package: str) -> str:
    versions, names = [], sorted(set(distributions_of_packages().get(package, ())))
    apart = [one for at in paths_of(package)[:1] if not in_site_packages(at) for one in installed_beside(at)]
    for distribution in apart or map(metadata.distribution, names):
        versions.append(distribution.version)
        # From a folder or git: edits leave its version as it is.
        if distribution.read_text("direct_url.json"):
            files = (file for file in distribution.files or () if file.parts[0].startswith(package))
            versions += sorted(one.hash.value for one in files if one.hash and one.suffix in (".py", ".so"))
    return " ".join(versions)
