"""Hydra, set up to compose our configs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import by_key, parse_value
from ablations.config.keys import Values
from ablations.config.schema import CONF
from ablations.errors import InputError

LAST = "schema"  # Hydra puts a user's -cd before the providers of this name
# On import, since a follow-up job resolves configs without setting Hydra up.
OmegaConf.register_new_resolver("tiles_holding", lambda n, tile: n // math.prod(tile), replace=True)
OmegaConf.register_new_resolver("product", lambda *factors: math.prod(factors), replace=True)


class SweepSource(ConfigSource):
    """The files of `sweeps/` as the group `sweep`. By itself, Hydra finds no group outside `conf/`."""

    @staticmethod
    def scheme() -> str:
        return "sweeps"

    def available(self) -> bool:
        return True

    def files(self) -> dict[str, Path]:
        return {f"sweep/{file.stem}": file for file in sorted(Path(self.path).glob("*.yaml"))}

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "sweep")

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("sweep/") and config_path.removesuffix(".yaml") in self.files()

    def load_config(self, config_path: str) -> ConfigResult:
        config = OmegaConf.load(self.files()[config_path.removesuffix(".yaml")])
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, {"package": "_global_"})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "sweep" and results_filter != ObjectType.GROUP:
            return [file.stem for file in self.files().values()]
        return ["sweep"] if not config_path and results_filter != ObjectType.CONFIG else []


class BuiltInLast(SearchPathPlugin):
    """A user's file wins over ours, so that a release never takes a name from them."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for entry in search_path.get_path():
            if entry.path.removeprefix("file://") == str(CONF):
                entry.provider = LAST
        search_path.append(LAST, f"{SweepSource.scheme()}://{CONF.parent / 'sweeps'}")


@contextmanager
def new_hydra(
    overrides: Iterable[str] = (), config_dir: str | Path | None = None, config_path: str | None = None
) -> Iterator[Any]:
    """Set up Hydra without its command line, also inside a user's own Hydra program.

    The folders are those of -cd and -cp.
    """
    for folder in filter(None, (config_dir, config_path)):
        if not Path(folder).is_dir():
            raise InputError(f"The config directory {folder} is not a folder. Check its path.")
    ConfigStore.instance().store("study", {"params": None}, "hydra/sweeper")  # only data: we launch
    for plugin in (SweepSource, BuiltInLast):
        Plugins.instance().register(plugin)
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        initialize_config_dir(str(Path(config_path or CONF).absolute()), "train", version_base="1.3")
        loader: Any = GlobalHydra.instance().config_loader()
        first = [("command-line", f"file://{Path(config_dir).absolute()}")] if config_dir else []
        typed = by_key(overrides).get("hydra.searchpath")
        if typed and isinstance(paths := parse_value(typed), list):
            first += [("hydra.searchpath", str(path)) for path in paths]  # Hydra would put them after ours
        for provider, path in first:
            loader.get_search_path().prepend(provider, path, SearchPathQuery(provider=LAST))
        loader.repository.initialize_sources(loader.get_search_path())
        yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = outer


def is_study(config: DictConfig) -> bool:
    """Whether a multirun is a study. With another sweeper, such as Optuna's, it is a series of runs."""
    return "_target_" not in config.hydra.sweeper


def written_values(composed: DictConfig) -> Values:
    """The config as a dict, without Hydra's own section and with interpolations unresolved."""
    values: Any = OmegaConf.to_container(composed)
    values.pop("hydra", None)
    return values


def config_groups(loader: ConfigLoader, parent: str = "") -> dict[str, dict[str, ConfigSource]]:
    """The source of each option of each config group, except Hydra's own groups."""
    groups: dict[str, dict[str, ConfigSource]] = {}
    for source in loader.get_sources():
        names = source.list(parent, ObjectType.GROUP) if source.is_group(parent) else []
        for group in (f"{parent}/{name}".lstrip("/") for name in names if name != "hydra"):
            if options := dict.fromkeys(source.list(group, ObjectType.CONFIG), source):
                groups[group] = options | groups.get(group, {})
    return groups
