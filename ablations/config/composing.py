"""Hydra, set up to compose our configs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import by_key
from ablations.config.schema import CONF, Values
from ablations.config.search_path import ShippedLast, SweepSource, put_first
from ablations.errors import InputError


@contextmanager
def own_hydra(
    overrides: Iterable[str] = (), config_dir: str | Path | None = None, config_path: str | None = None
) -> Iterator[Any]:
    """Set up Hydra without its command line, also inside a user's own Hydra program.

    The folders are those of -cd and -cp.
    """
    for folder in filter(None, (config_dir, config_path)):
        if not Path(folder).is_dir():
            raise InputError(f"The config directory {folder} is not a folder. Check its path.")
    OmegaConf.register_new_resolver("tiles_holding", lambda n, tile: n // math.prod(tile), replace=True)
    OmegaConf.register_new_resolver("product", lambda *factors: math.prod(factors), replace=True)
    ConfigStore.instance().store("study", {"params": None}, "hydra/sweeper")  # only data: we launch
    for plugin in (SweepSource, ShippedLast):
        Plugins.instance().register(plugin)
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        initialize_config_dir(str(Path(config_path or CONF).absolute()), "train", version_base="1.3")
        put_first(
            GlobalHydra.instance().config_loader(), config_dir, by_key(overrides).get("hydra.searchpath")
        )
        yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = outer


def is_study(config: DictConfig) -> bool:
    """Whether a multirun is a study.

    With any other sweeper, such as Optuna's, it is a series of single runs.
    """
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
