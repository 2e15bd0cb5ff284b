"""How a command begins and ends."""

import argparse
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import for_hydra
from ablations.config.composing import config_groups, new_hydra, written_values
from ablations.config.mistakes import compose_study, explained
from ablations.config.schema import CONF
from ablations.errors import InputError, shortage
from ablations.identity.snapshot import code_snapshot
from ablations.store.folders import closed
from ablations.training.signals import Stopped, interruptible

Action = Callable[[DictConfig, DictConfig, ConfigLoader], Any]  # gets the config, and Hydra's section of it


@contextmanager
def plain_exits() -> Iterator[None]:
    """What the user caused, or can fix, ends in a message and a non-zero status, not a traceback."""
    try:
        with interruptible():
            yield
            sys.stdout.flush()
    except Exception as error:
        if isinstance(error, BrokenPipeError) and reader_has_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the exit's own flush would fail
            sys.exit(128 + signal.SIGPIPE)
        if (lack := shortage(error)) or isinstance(error, InputError):
            sys.exit(lack or str(error))
        if isinstance(error, PermissionError) and ".locks" in Path(error.filename or "").parts:
            sys.exit(closed(error.filename))
        raise
    except (Stopped, KeyboardInterrupt) as stop:
        print("Stopped. The same command continues from the last saved step.", file=sys.stderr)
        sys.exit(128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT))


def reader_has_left() -> bool:
    """Whether the reader of standard output has closed it, as `head` does."""
    output = select.poll()
    output.register(1, select.POLLERR)
    return bool(output.poll(0))


@dataclass(frozen=True)
class CommandLine:
    config_name: str
    overrides: list[str]
    flags: argparse.Namespace
    others: set[str]  # the words that only Hydra knows, such as --info
    hydra: Any

    @property
    def loader(self) -> ConfigLoader:
        return self.hydra.config_loader

    @cached_property
    def multirun(self) -> DictConfig | None:
        """The composed config if this command is a multirun. None if it is a single run, or only prints."""
        if self.others or self.flags.cfg:
            return None
        config = compose_study(self.loader, self.config_name, self.overrides)
        return config if self.flags.multirun or config.hydra.mode == RunMode.MULTIRUN else None

    def hand_to_hydra(self, action: Action) -> None:
        """Let Hydra run `action`. `hydra.main` would compose once more, and be slow to answer a mistake."""

        def task_function(config: DictConfig) -> Any:
            # Exits here, since Hydra would put a line of its own above an exception.
            with plain_exits(), explained(self.loader, [], self.config_name):
                section: Any = HydraConfig.get()
                return action(config, section, self.loader)

        if self.others in ({"-h"}, {"--help"}):
            show_help(self.loader, compose_study(self.loader, self.config_name, self.overrides))
        elif self.others or self.flags.cfg:
            os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and not Hydra's own printing
            GlobalHydra.instance().clear()
            hydra.main(str(CONF), self.config_name, version_base="1.3")(task_function)()
        elif self.multirun:
            self.hydra.multirun(self.config_name, task_function, [*self.overrides, "hydra.mode=MULTIRUN"])
        else:
            self.hydra.run(self.config_name, task_function, self.overrides)


@contextmanager
def command_line(config_name: str) -> Iterator[CommandLine]:
    """Parse Hydra's flags and overrides, and keep Hydra set up for the length of the command."""
    sys.argv[1:] = map(for_hydra, sys.argv[1:])
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name", default=config_name)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-r", "--run", action="store_true")
    parser.add_argument("-c", "--cfg")  # or it would be read as -cd
    flags, words = parser.parse_known_args()
    overrides = [word for word in words if word.startswith("~") or ("=" in word and word[0] != "-")]
    with (
        plain_exits(),
        code_snapshot(),
        new_hydra(overrides, flags.config_dir, flags.config_path) as instance,
        explained(instance.config_loader, overrides, flags.config_name),
    ):
        yield CommandLine(flags.config_name, overrides, flags, set(words) - set(overrides), instance)


def show_help(loader: ConfigLoader, config: DictConfig) -> None:
    """Print the help. Hydra's own takes over a second to list the groups."""
    groups = [f"{name}: {', '.join(sorted(options))}\n" for name, options in config_groups(loader).items()]
    template, settings = Template(config.hydra.help.template), OmegaConf.to_yaml(written_values(config))
    print(template.safe_substitute(APP_CONFIG_GROUPS="".join(sorted(groups)), CONFIG=settings))
