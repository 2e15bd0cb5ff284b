"""The points of a multirun's grid, each composed and checked before anything runs."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import by_key, key_of
from ablations.config.composing import written_values
from ablations.config.keys import as_typed, flatten, is_under, plain
from ablations.config.mistakes import compose_leniently, misplaced, refuse_additions
from ablations.config.schema import LOOKS, Values
from ablations.config.settings import Composed, Settings, refuse_unused, resolve
from ablations.console import with_progress
from ablations.errors import InputError
from ablations.studies.axes import MAX_POINTS, Axis, parse_axes, settings_of
from ablations.studies.bundles import Bundles, blaming, parse_bundles
from ablations.studies.ladder import parse_ladder

# What Hydra would do for a multirun of its own, and what a study does instead.
NOT_READ = {
    "hydra.sweep": "a study's folder lies under out=DIR",
    "hydra.callbacks": "a study calls Lightning's callbacks (docs/hooks.md)",
    "hydra.job.chdir": "jobs stay in the working folder",
    "hydra.launcher.name": "a study names its jobs, to find them again",
    "hydra.launcher.submitit_folder": "the logs lie in the study's folder",
}
MAY_DIFFER = ("plan.metric", "plan.direction")  # among groups


@dataclass(frozen=True)
class Grid:
    hydra: DictConfig  # Hydra's own section of the study's config
    typed: list[str]  # the command's other overrides
    points: list[Settings]
    swept: list[str]  # the keys with several values, apart from the seed
    planned_seeds: list[int]  # those of the study's file
    arms: Bundles  # of `plan.arms`
    rungs: Bundles  # of `plan.ladder`
    axes: list[Axis]

    @property
    def name(self) -> str:
        return self.points[0].config.plan.name or self.hydra.runtime.choices.get("sweep") or "multirun"


def expand(overrides: list[str], loader: ConfigLoader, master: DictConfig) -> Grid:
    """Compose each point of a study's grid.

    `master` is what `overrides` compose to, without the swept ones.
    """
    for key, instead in NOT_READ.items():
        if any(is_under(one, [key]) for one in by_key(master.hydra.overrides.hydra)):
            raise InputError(f"A study does not use {key}: {instead}. Leave it out.")
    words = [word for word in overrides if word not in master.hydra.overrides.hydra]
    values, params = written_values(master), plain(master.hydra.sweeper.params) or {}
    plan, typed = values["plan"], parse_axes(words, loader)
    planned = parse_axes([f"{key}={texts}" for key, texts in params.items()], loader)
    arms = parse_bundles("plan.arms", plan["arms"], {"the command": typed}, loader)
    of_arms = [axis for bundle in arms.values() for axis in bundle]
    replaced = [axis for axis in planned if len(axis.values) > 1 and axis.settings & settings_of(of_arms)]
    axes = parse_axes(words, loader, [axis for axis in planned if axis not in replaced])
    axes = with_seeds_for(plan["looks"], axes, settings_of(typed))
    swept = [axis for axis in axes if len(axis.values) > 1 and axis.key != "seed"]
    rungs = parse_ladder(
        values, {"the command": typed, "plan.arms": of_arms, "the study's grid": swept}, loader
    )
    if len(arms) * len(rungs) * math.prod(len(axis.values) for axis in axes) > MAX_POINTS:
        raise InputError(f"The grid has more than {MAX_POINTS:,} points. Split it into several studies.")

    def refuse_idle_overrides(points: list[Settings]) -> None:
        refuse_additions([f"{axis.key}=" for axis in axes], known_keys(points), loader)
        refuse_idle([axis for axis in axes if axis in typed], points, loader)
        for name, bundle in arms.items():
            with blaming("plan.arms", name):
                own = [point for point in points if point.name == name]
                refuse_idle(bundle, own, loader)
                refuse_falling_back([one for one in replaced if not one.settings <= settings_of(bundle)], own)
        for name, bundle in rungs.items():
            with blaming("plan.ladder", name):
                refuse_idle(bundle, [point for point in points if point.rung == name], loader)

    composer = Composer(loader, master, axes, settings_of(chain(of_arms, *rungs.values())))
    for axis in (axis for axis in axes if len(set(axis.values)) < len(axis.values)):
        composer.point({one: one.values[0] for one in axes}, [])  # a list without brackets, above all
        raise InputError(
            f"{axis.key}={','.join(axis.values)} repeats a value, which would count one run twice. "
            "List each once."
        )
    # Seeds vary slowest, so that an unfinished study already holds whole pairs.
    ordered, points = sorted(axes, key=lambda axis: axis.key != "seed"), dict[tuple, Settings]()
    places = [dict(zip(ordered, texts, strict=True)) for texts in product(*(axis.values for axis in ordered))]
    for index, place in enumerate(with_progress("Composing", places), 1):
        by = {key_of(axis.key): place[axis] for axis in swept if key_of(axis.key) in (plan["by"] or ())}
        for rung, name in product(rungs, arms):
            point = replace(composer.point(place, arms[name] + rungs[rung]), name=name, rung=rung, by=by)
            # An ignored value makes no other run.
            points.setdefault((name, rung, *by.values(), *point.overrides.items()), point)
        if index == math.prod(len(axis.values) for axis in swept):  # the first seed tells
            refuse_idle_overrides(list(points.values()))
    refuse_disagreement(plan, list(points.values()))
    return Grid(
        master.hydra,
        words,
        sorted(points.values(), key=lambda point: list(rungs).index(point.rung)),
        [key_of(axis.key) for axis in swept],
        [int(seed) for axis in planned if axis.key == "seed" for seed in axis.values if seed.isdecimal()],
        arms,
        rungs,
        axes,
    )


def with_seeds_for(looks: Any, axes: list[Axis], typed: set[str]) -> list[Axis]:
    """Add the seeds that `plan.looks` needs, unless the command lists some or the looks' own file does."""
    if (
        not LOOKS.accepts(looks)
        or "seed" in typed
        or ("seed" in settings_of(axes) and "plan.looks" not in typed)
    ):
        return axes
    seeds = Axis("seed", tuple(map(str, range(min(looks[-1], MAX_POINTS + 1)))))
    return [seeds, *(axis for axis in axes if axis.key != "seed")]


class Composer:
    """Composes a grid's points.

    That is slow, so values that choose no file are written into an earlier config.
    """

    def __init__(self, loader: ConfigLoader, master: DictConfig, axes: list[Axis], bundled: set[str]) -> None:
        self.loader, self.master, self.compose = loader, master, cache(self.compose_anew)
        self.plain_values: dict[Axis, dict[str, Any]] = {}  # text -> value
        parser = OverridesParser.create(loader)
        for axis in axes:
            key, others = key_of(axis.key), bundled | settings_of(other for other in axes if other != axis)
            touched = is_under(key, others) or any(is_under(other, [key]) for other in others)
            if len(axis.values) > 1 and not (touched or "@" in key or loader.get_group_options(key)):
                values = {text: parser.parse_override(f"{key}={text}").value() for text in axis.values}
                if not any(isinstance(value, dict) for value in values.values()):
                    self.plain_values[axis] = values

    def compose_anew(self, *words: str) -> Composed:
        ours, name = self.master.hydra, self.master.hydra.job.config_name
        config = compose_leniently(
            lambda some: self.loader.load_sweep_config(self.master, some), self.loader, name, words
        )
        for section in ("launcher", "sweeper"):
            if OmegaConf.to_container(config.hydra[section]) != OmegaConf.to_container(ours[section]):
                raise InputError(
                    f"A file that only some runs use sets hydra/{section} or its settings, but a study has "
                    f"one {section}. Choose it in the command, or in a file that all runs use."
                )
        return Composed.of(config, config.hydra)

    def point(self, texts: dict[Axis, str], bundle: list[Axis]) -> Settings:
        def composed(texts: dict[Axis, str]) -> Composed:
            words = (f"{axis.key}={text}" for axis, text in texts.items())
            return self.compose(*words, *(axis.words[0] for axis in bundle))

        first = composed(texts | {axis: axis.values[0] for axis in texts if axis in self.plain_values})
        changes = {
            key_of(axis.key): (self.plain_values[axis][text], text)
            for axis, text in texts.items()
            if axis in self.plain_values and key_of(axis.key) in first.overrides
        }
        if not changes.keys() <= flatten(first.values).keys():  # such as an item of a list
            return resolve(composed(texts))
        return resolve(first.with_overrides(changes))


def known_keys(points: list[Settings]) -> set[str]:
    return {key for point in points for key in (*point.rules, *point.choices)}


def refuse_idle(axes: list[Axis], points: list[Settings], loader: ConfigLoader) -> None:
    """Refuse an override of the user's that reaches no point of the grid."""
    refuse_additions([f"{axis.key}=" for axis in axes], known_keys(points), loader)
    keys = [key for axis in axes for key in sorted(axis.settings)]
    refuse_unused(keys, points)
    for key in keys:
        if not any(key in point.overrides for point in points):
            raise misplaced(key, loader)


def refuse_falling_back(axes: list[Axis], points: list[Settings]) -> None:
    """Refuse a bundle that leaves out one of these axes of the study's file, and gets a value off it."""
    for axis, point in product(axes, points):
        key = key_of(axis.key)
        value = point.choices.get(key) or OmegaConf.select(point.config, key)
        if value is not None and not point.why_unused(key) and as_typed(plain(value)) not in axis.values:
            raise InputError(
                f"it would train with {key}={as_typed(plain(value))}, but the study has "
                f"{','.join(axis.values)}. Give it a value of {key}, as the others have."
            )


def refuse_disagreement(plan: Values, points: list[Settings]) -> None:
    """Refuse a swept file that brings a plan of its own, which the study would ignore."""

    def shared(point: Settings, plan: Values) -> Values:
        return flatten(
            {"plan": plan}
            | {key: point.config.get(key) for key in ("out", "fresh", "stale", "parallel", "detach")}
        )

    read_already = {key: plan[key] for key in ("arms", "ladder") if key in plan}
    usual = shared(points[0], points[0].composed.values["plan"] | read_already)
    for own in (shared(point, point.composed.values["plan"]) for point in points):
        for key in sorted(usual.keys() | own.keys()):
            if usual.get(key) != own.get(key) and not is_under(key, MAY_DIFFER):
                raise InputError(f"{key} belongs to the whole study, so it cannot be swept. Give one value.")
