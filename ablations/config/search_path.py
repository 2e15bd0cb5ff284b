"""Where Hydra looks for configs. A user's file wins, so that a release never takes a name from them."""

from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from ablations.config.schema import CONF

LAST = "schema"  # Hydra puts a user's -cd before the providers of this name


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


class ShippedLast(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for place in search_path.get_path():
            if place.path.removeprefix("file://") == str(CONF):
                place.provider = LAST
        search_path.append(LAST, f"{SweepSource.scheme()}://{CONF.parent / 'sweeps'}")


def put_first(loader: Any, config_dir: str | Path | None, searchpath: str | None) -> None:
    """The folder of -cd, and those of `hydra.searchpath` as typed, which Hydra would put after ours."""
    places = [("command-line", f"file://{Path(config_dir).absolute()}")] if config_dir else []
    if searchpath and isinstance(
        listed := OverridesParser.create().parse_override(f"_={searchpath}").value(), list
    ):
        places += [("hydra.searchpath", str(path)) for path in listed]
    for provider, path in places:
        loader.get_search_path().prepend(provider, path, SearchPathQuery(provider=LAST))
    loader.repository.initialize_sources(loader.get_search_path())
