"""What Hydra refuses, and what it would wrongly accept, said in terms of the user's overrides."""

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from hydra import errors
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from ablations.config.command_line import OPTIONAL_GROUPS, command, key_of
from ablations.config.composing import config_groups
from ablations.config.keys import flatten, is_under, unknown_key
from ablations.config.rules import BUNDLES, COMMON_RULES
from ablations.config.schema import HOOKS
from ablations.errors import InputError

COMPOSITION_ERRORS = (errors.HydraException, OmegaConfBaseException, YAMLError)


@contextmanager
def explained(loader: ConfigLoader, overrides: Sequence[str], config_name: str = "train") -> Iterator[None]:
    try:
        yield
    except COMPOSITION_ERRORS as error:
        raise explain(error, loader, overrides, config_name) from error
    except RecursionError as error:
        if "_create_defaults_tree" not in (frame.name for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise InputError(
            "A config file has itself among its defaults. To extend a built-in file, give yours another name."
        ) from error


def compose_leniently(
    compose: Callable[[list[str]], DictConfig],
    loader: ConfigLoader,
    config_name: str,
    overrides: Sequence[str],
) -> DictConfig:
    """Compose without the overrides that this config has no key for, which other points may take."""
    try:
        # Hydra would merge a typed ladder into that of the study's file.
        reset = ["plan.ladder=null"] * any(word.startswith("plan.ladder={") for word in overrides)
        return compose([*reset, *overrides])
    except errors.ConfigCompositionException as error:
        lacking = refused_override(error, loader, overrides, config_name)
        if lacking is None or lacking.startswith("+") or is_under(key_of(lacking), ["hydra", "plan"]):
            raise explain(error, loader, overrides, config_name) from error
        rest = [word for word in overrides if word != lacking]
        return compose_leniently(compose, loader, config_name, rest)


def compose_study(loader: ConfigLoader, config_name: str, overrides: Sequence[str]) -> DictConfig:
    """What a multirun's runs have in common. Hydra skips the overrides that have several values."""
    compose = partial(loader.load_configuration, config_name, run_mode=RunMode.MULTIRUN)
    return compose_leniently(compose, loader, config_name, overrides)


def explain(error: Exception, loader: ConfigLoader, overrides: Sequence[str], config_name: str) -> InputError:
    refuse_removals(overrides)
    if isinstance(error, errors.OverrideParseException):
        form = "key=value, or \"key='odd text'\""
        if is_under(key := key_of(error.override), BUNDLES):
            example = "{narrow:[],wide:['model.dim=48']}" if key in BUNDLES else "['model.dim=48']"
            form = f'each override in quotes, as in "{key}={example}"'
        return InputError(f"Cannot read the override {error.override}. Write {form}.")
    if isinstance(error, errors.MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return InputError(f"There is no {group}={option}. Choose from {', '.join(error.options)}.")
    if refused := refused_override(error, loader, overrides, config_name):
        key = key_of(refused)
        if refused.startswith("+"):
            return InputError(f"{key} already has a default. Set it without the plus: {key}=...")
        return misplaced(key, loader)
    if isinstance(error, errors.ConfigCompositionException):
        with suppress(*COMPOSITION_ERRORS):  # then more is wrong than a missing -m
            loader.load_configuration(config_name, list(overrides), RunMode.MULTIRUN)
            for word in OverridesParser.create(loader).parse_overrides(list(overrides)):
                if word.is_sweep_override():
                    as_list = str(word.input_line).replace("=", "=[", 1) + "]"
                    fix = f"Add -m to sweep them, or write a list: {as_list}."
                    return InputError(f"{word.input_line} has several values. {fix}")
    if "HydraConfig was not set" in str(error):
        return InputError("A setting uses a ${hydra:...} that only a single run has. Type its value.")
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, ConfigKeyError) and ".options." in str(cause.full_key):  # typed within a dict
        return misplaced(str(cause.full_key), loader)
    if isinstance(cause, OmegaConfBaseException) and "is not Optional" in str(cause):
        why = " A job has one task for each GPU." * (cause.full_key == "hydra.launcher.tasks_per_node")
        return InputError(f"{cause.full_key} cannot be null.{why} Give it a value, or leave it out.")
    if isinstance(cause, OmegaConfBaseException):  # its further lines describe OmegaConf's own objects
        return InputError(": ".join(filter(None, [cause.full_key, str(cause).splitlines()[0]])))
    return InputError(" ".join(str(error).split()))


def refused_override(
    error: Exception, loader: ConfigLoader, overrides: Sequence[str], config_name: str
) -> str | None:
    """The override that the composed config has no key for, or that adds a group which it has."""
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        return next((word for word in overrides if is_under(key_of(word), [str(cause.full_key)])), None)
    groups = config_groups(loader)
    options = [word for word in overrides if key_of(word) in groups]
    with suppress(*COMPOSITION_ERRORS):
        bringing = [word.lstrip("+") for word in options if key_of(word) in ("task", "sweep", "experiment")]
        defaults = loader.compute_defaults_list(config_name, bringing, RunMode.MULTIRUN)
        present = defaults.overrides.known_choices
        return next((word for word in options if word.startswith("+") == (key_of(word) in present)), None)
    return None


def settings_on_offer(loader: ConfigLoader) -> dict[str, str]:
    """The keys that any option of any group sets -> the first such `group=option`."""
    found: dict[str, str] = {}
    for group, options in (config_groups(loader) | config_groups(loader, "model")).items():
        for option, source in sorted(options.items()):
            with suppress(*COMPOSITION_ERRORS):
                file = source.load_config(f"{group}/{option}")
                values: Any = OmegaConf.to_container(file.config)
                at_top = file.header["package"] == "_global_" or "/" in group
                for key in flatten(values if at_top else {group: values}):
                    found.setdefault(key, f"{group}={option}")
    return found


def misplaced(key: str, loader: ConfigLoader) -> InputError:
    if key.startswith("hydra.launcher."):
        return InputError(
            f"The launcher has no setting {key}. Those of hydra/launcher=slurm_h100 are listed by "
            f"{command('arms-train', 'hydra/launcher=slurm_h100', '--cfg', 'hydra', '-p', 'hydra.launcher')}"
        )
    groups, offered = config_groups(loader), settings_on_offer(loader)
    if key in OPTIONAL_GROUPS and key not in groups:
        return InputError(f"There is no folder {key}/ to choose from. Name the one that holds it: -cd DIR.")
    if ".options." in key and (arm := offered.get(key.partition(".options.")[0] + ".options")):
        return InputError(f"{key} is an argument for the module of {arm}. Add it with a plus: +{key}=...")
    if key not in groups and key not in offered:
        return unknown_key(key, {*groups, *offered, *flatten(COMMON_RULES)})
    fix = "Leave it out."
    if key.startswith("data."):
        fix = f"Add the kind of data, such as {offered[key]}."
    elif key.endswith(".module"):
        fix = f"Add the arm that takes it, {offered[key]}."
    return InputError(f"No run of this command uses {key}: the chosen task, arm and data lack it. {fix}")


def refuse_removals(overrides: Iterable[str]) -> None:
    for override in overrides:
        if override.startswith("~"):
            key = key_of(override)
            raise InputError(f"{override} would remove a setting. Give it a value, such as {key}=null.")


def refuse_additions(overrides: Collection[str], known: Collection[str], loader: ConfigLoader) -> None:
    """Refuse `+key` for an unknown key, which would do nothing, and `~key`, which would leave a hole."""
    refuse_removals(overrides)
    for key in (key_of(override) for override in overrides if override.startswith("+")):
        if key not in known and not is_under(key, [*HOOKS, *BUNDLES]) and ".options." not in f"{key}.":
            raise misplaced(key, loader)
