"""A user's own code. It is read once for each command, and what was read is both hashed and run.

So neither an edit in mid-study, nor a module that a notebook imported earlier, nor a stale .pyc can put
other code behind a hash.
"""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, invalidate_caches, metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from ablations.errors import InputError

PROJECT = ("ablations", "models", "kernels")
# All that these import is shipped. Another module in `models` is a user's, such as a new arm.
SHIPPED = ("models.spectral.autoencoder", "models.spectral.heads", "models.video.flow")
EVERY_ARM_USES = ("torch", "numpy")  # their versions are recorded with each run, and not hashed


class Source(NamedTuple):
    file: str
    text: str


@dataclass
class OwnCode:
    sources: dict[str, Source] = field(default_factory=dict)  # by module
    packages: dict[str, str] = field(default_factory=dict)  # installed ones -> their versions

    def identity(self) -> list[tuple[str, str]]:
        return sorted(
            [*((name, source.text) for name, source in self.sources.items()), *self.packages.items()]
        )


class CurrentFolder:
    """Finds a user's modules, as a last resort. On `sys.path`, their `models` could hide ours."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return None if path else PathFinder.find_spec(name, [str(Path.cwd())])


class PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(Pinned.sources[fullname].text, self.path, "exec", dont_inherit=True)


class Pinned:
    """An import hook that runs modules as they were read, under their real file names."""

    sources: dict[str, Source] = {}  # noqa: RUF012 - one for the process, like sys.modules
    imported: dict[str, Source] = {}  # noqa: RUF012 - what lies behind sys.modules

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if source := cls.sources.get(name):
            return spec_from_file_location(name, source.file, loader=PinnedLoader(name, source.file))
        return None


def pin(sources: dict[str, Source]) -> None:
    if Pinned not in sys.meta_path:
        sys.meta_path.insert(0, Pinned)
    Pinned.sources |= sources
    # What imports a changed module holds its old objects, so all go together.
    if any(Pinned.imported.get(name) != source for name, source in sources.items()):
        for name in sources.keys() - {"__main__"}:
            sys.modules.pop(name, None)
    Pinned.imported |= sources
    for file, text in sources.values():  # for tracebacks
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


def unpin() -> None:
    """A new command reads the files again."""
    for file, _ in Pinned.sources.values():
        linecache.cache.pop(file, None)
    Pinned.sources = {}
    invalidate_caches()
    load_own_code.cache_clear()


@contextmanager
def pinning(sources: dict[str, Source] | None = None) -> Iterator[None]:
    """Wraps one command, or one job with the `sources` that it was sent."""
    if CurrentFolder not in sys.meta_path:
        sys.meta_path.append(CurrentFolder)
    unpin()
    pin(sources or {})
    yield


@cache
def load_own_code(*paths: str) -> OwnCode:
    """Pin and import the user's modules behind these import paths. Their exceptions pass as they are."""
    names = [name for path in paths for name in parents(path.replace(":", "."))]
    if "__main__" in names and not find("__main__"):
        raise InputError(
            f"{paths[-1]} is defined in no file, so edits to it cannot be seen. Move it into one."
        )
    sources, installed = follow_imports(names, shipped_modules())
    installed -= set(EVERY_ARM_USES) - set(names)
    pin(sources)
    for name in names:
        if name in sources:
            import_module(name)
    return OwnCode(sources, {package: version_of(package) for package in installed})


@cache
def shipped_modules() -> frozenset[str]:
    return frozenset(follow_imports([name for module in SHIPPED for name in parents(module)], ())[0])


def follow_imports(names: Iterable[str], left_out: Iterable[str]) -> tuple[dict[str, Source], set[str]]:
    """The sources of these modules and of all that they import, and the installed packages among those."""
    sources: dict[str, Source] = {}
    installed, waiting, seen = set(), list(names), set(left_out)
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name in seen or top in sys.stdlib_module_names or top == "ablations":
            continue
        seen.add(name)
        if top not in PROJECT and is_installed(top):
            installed.add(top)
        elif (spec := find(name)) and spec.origin and spec.origin.endswith(".py"):
            sources[name] = Pinned.sources.get(name) or read_source(Path(spec.origin).absolute())
            waiting += imports_of(sources[name], spec.parent or "")
    return sources, installed


def read_source(file: Path) -> Source:
    try:
        return Source(str(file), decode_source(file.read_bytes()))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not UTF-8 text ({error}). Save it as that.") from error


def imports_of(source: Source, package: str) -> Iterator[str]:
    """Those inside functions too. Of `from a import b`, b may be a module or not."""
    for node in ast.walk(ast.parse(source.text, source.file)):
        if isinstance(node, ast.Import):
            yield from (name for alias in node.names for name in parents(alias.name))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(parents(package)):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name for alias in node.names for name in parents(f"{module}.{alias.name}"))


def parents(name: str) -> list[str]:
    """a.b.c -> a, a.b, a.b.c."""
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def find(name: str) -> ModuleSpec | None:
    """Unlike importlib's own, this runs no parent package."""
    if name == "__main__":
        file = getattr(sys.modules[name], "__file__", None)
        return spec_from_file_location(name, file) if file else None
    parent, _, leaf = name.rpartition(".")
    if not parent:
        return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    if pinned := Pinned.find_spec(name):
        return pinned
    folders = (outer := find(parent)) and list(outer.submodule_search_locations or ())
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


def is_installed(package: str) -> bool:
    """An editable install is not: its files are the user's own."""
    spec = find(package)
    places = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


@cache
def distributions_of_packages() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def version_of(package: str) -> str:
    versions = []
    for distribution in map(metadata.distribution, sorted(set(distributions_of_packages().get(package, ())))):
        versions.append(distribution.version)
        if distribution.read_text(
            "direct_url.json"
        ):  # from a folder or git: edits leave its version as it is
            files = (file for file in distribution.files or () if file.parts[0].startswith(package))
            versions += sorted(
                file.hash.value for file in files if file.hash and file.suffix in (".py", ".so")
            )
    return " ".join(versions)
