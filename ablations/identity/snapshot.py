"""A snapshot of the user's code. Each command reads it once, and what was read is both hashed and run.

So neither an edit in mid-study, nor a module that a notebook imported earlier, nor a stale .pyc can put
other code behind a hash.
"""

import importlib
import linecache
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from ablations.errors import InputError
from ablations.identity.sources import Source, UserCode, find, follow_imports, in_site_packages, parents
from ablations.import_paths import advice_on_error, in_harness

EVERY_ARM_USES = {"torch", "numpy"}  # their versions are recorded with each run, and not hashed
PLAIN_IMPORT = importlib.import_module


class SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, source: Source, loading: list[str]) -> None:
        super().__init__(name, source.file)
        self.text, self.loading = source.text, loading

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        self.loading.append(self.name)
        try:
            super().exec_module(module)
        finally:
            self.loading.pop()


class CurrentFolder:
    """An import hook for modules in the working folder. It is asked last, so that they hide no library."""

    def __init__(self) -> None:
        self.found: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, [str(Path.cwd())])
        self.found |= {name} if spec and name not in sys.modules else set()
        return spec


class Snapshot:
    """An import hook that runs a user's modules as they were read, under their real file names."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.loaded: dict[str, UserCode] = {}  # by import path
        self.loading: list[str] = []  # the modules whose top levels are running
        self.unwritten: dict[str, set[str]] = defaultdict(set)  # by the module that imported them
        self.modules: dict[str, ModuleType] = {}  # between two jobs
        self.folder, self.added_path, self.installed = CurrentFolder(), list[str](), False

    def install(self) -> None:
        if self.installed:
            return
        importlib.invalidate_caches()
        self.path = list(sys.path)
        sys.path += self.added_path
        sys.meta_path[:] = [self, *sys.meta_path, self.folder]
        importlib.import_module = import_module
        self.displaced, self.installed = take_modules({*self.sources, *self.modules}), True
        put_modules(self.modules)

    def remove(self) -> None:
        if not self.installed:
            return
        self.modules, self.installed = take_modules({*self.sources, *self.folder.found}), False
        put_modules(self.displaced)
        importlib.import_module = PLAIN_IMPORT
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in (self, self.folder)]
        if self.sources:  # a library that was first imported meanwhile still needs what it added
            self.added_path = [entry for entry in sys.path if entry not in self.path]
            sys.path[:] = [*self.path, *filter(in_site_packages, self.added_path)]
        for file, _ in self.sources.values():
            linecache.cache.pop(file, None)

    def add(self, sources: dict[str, Source]) -> None:
        self.displaced |= take_modules(sources.keys() - self.sources.keys())
        self.sources |= sources
        for file, text in sources.values():  # for tracebacks
            linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        self.record(name)
        if source := self.sources.get(name):
            loader = SnapshotLoader(name, source, self.loading)
            return spec_from_file_location(name, source.file, loader=loader)
        return None

    def record(self, name: str) -> None:
        """Record an import that the source does not show: by a computed name, or by a new `sys.path`."""
        if not self.is_asked_by_user() or not (code := follow_imports([name], self.sources)).sources:
            return
        if self.loading:
            self.unwritten[self.loading[-1]].add(name)
        self.add(code.sources)

    def is_asked_by_user(self) -> bool:
        """Whether a module of the user's asks for the present import."""
        frame: FrameType | None = sys._getframe(3) if self.sources else None
        while frame and (name := frame.f_globals.get("__name__", "")) not in self.sources:
            if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("hydra."):
                return False
            frame = frame.f_back
        return frame is not None

    def load(self, path: str) -> UserCode:
        self.install()
        names = parents(path)
        if "__main__" in names and not find("__main__", self.sources):
            raise InputError(f"{path} is defined in no file, so edits to it go unseen. Move it into one.")
        self.add(follow_imports(names, self.sources).sources)
        for name in names:
            if name in self.sources:
                importlib.import_module(name)
        paths, code = set(names), follow_imports(names, self.sources)
        while more := {name for module in code.sources for name in self.unwritten[module]} - paths:
            paths |= more
            code = follow_imports(paths, self.sources)
        self.add(code.sources)
        return UserCode(code.sources, code.packages - (EVERY_ARM_USES - set(names)))


SNAPSHOT = Snapshot()
DEPTH = 0  # of `code_snapshot` blocks


def import_module(name: str, package: str | None = None) -> ModuleType:
    """`importlib.import_module` under a snapshot. No hook hears of a module that is loaded already."""
    if SNAPSHOT.installed:
        SNAPSHOT.record(resolve_name(name, package))
    return PLAIN_IMPORT(name, package)


@contextmanager
def code_snapshot(sources: dict[str, Source] | None = None) -> Iterator[None]:
    """Snapshot the user's code for one command or job, and restore Python's imports afterwards.

    A job passes the `sources` that it was sent. A block inside another changes nothing. Jobs that follow each
    other share the modules that they agree on.
    """
    global SNAPSHOT, DEPTH
    if not DEPTH:
        SNAPSHOT.remove()
        if sources is None or any(SNAPSHOT.sources.get(name, sent) != sent for name, sent in sources.items()):
            SNAPSHOT = Snapshot()
    SNAPSHOT.install()
    SNAPSHOT.add(sources or {})
    DEPTH += 1
    try:
        yield
    except (ImportError, AttributeError) as error:
        if advice := advice_on_error(error):
            raise InputError(advice) from error
        raise
    finally:
        DEPTH -= 1
        if not DEPTH:
            SNAPSHOT.remove()


def load_user_code(*paths: str) -> UserCode:
    """Snapshot and import the user's modules behind these import paths. Their exceptions pass as they are."""
    code = UserCode()
    for path in paths:
        if path not in SNAPSHOT.loaded and not in_harness(path):
            SNAPSHOT.loaded[path] = SNAPSHOT.load(path)
        code |= SNAPSHOT.loaded.get(path, UserCode())
    return code


def user_files() -> set[str]:
    return {source.file for source in SNAPSHOT.sources.values()}


def take_modules(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages and their submodules from `sys.modules`, and return them."""
    if not (within := tuple(f"{name}." for name in packages if name != "__main__")):  # the script stays
        return {}
    taken = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(within)}
    for parent, _, leaf in (name.rpartition(".") for name in taken):
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(leaf, None)
    return taken


def put_modules(modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        parent, _, leaf = name.rpartition(".")
        if parent in sys.modules and parent not in modules:
            setattr(sys.modules[parent], leaf, module)
    sys.modules.update(modules)
