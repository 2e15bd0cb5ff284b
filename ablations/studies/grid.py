"""The points of a multirun's grid, each composed and checked before anything runs."""

import math
import re
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from ablations.config.command_line import by_key, key_of
from ablations.config.composing import written_values
from ablations.config.keys import Values, as_typed, assign, flatten, is_under, plain
from ablations.config.mistakes import compose_leniently, misplaced, refuse_additions
from ablations.config.schema import LOOKS
from ablations.config.settings import Composed, Settings, refuse_unused, resolve
from ablations.console import with_progress
from ablations.errors import InputError
from ablations.studies.axes import MAX_POINTS, Axis, blaming, keys_of, parse_axes, parse_bundles, parse_ladder

# What Hydra would do for a multirun of its own, and what a study does instead.
NOT_READ = {
    "hydra.sweep": "a study's folder lies under out=DIR",
    "hydra.callbacks": "a study calls Lightning's callbacks (docs/hooks.md)",
    "hydra.job.chdir": "jobs stay in the working folder",
    "hydra.launcher.name": "a study names its jobs, to find them again",
    "hydra.launcher.submitit_folder": "the logs lie in the study's folder",
}
OF_THE_LAUNCH = re.compile(r"[^$]*(\$\{(now|oc\.env):[^${}]*\}[^$]*)+")  # a time or a variable, and no key
OF_HYDRA = re.compile(r"\$\{hydra:(runtime\.(cwd|choices\.[^${}]+))\}")  # no job has Hydra set up
MAY_DIFFER = ("plan.metric", "plan.direction")  # among groups


class Grid:
    """A study's `points`, with the `arms` and `rungs` of its plan, and the keys that are `swept`.

    Those keys either make groups (`by`) or tell arms apart (`varied`). The seed is neither.
    `master` is what `overrides` compose to, without the swept ones.
    """

    def __init__(self, overrides: list[str], loader: ConfigLoader, master: DictConfig) -> None:
        for key, instead in NOT_READ.items():
            if any(is_under(one, [key]) for one in by_key(master.hydra.overrides.hydra)):
                raise InputError(f"A study does not use {key}: {instead}. Leave it out.")
        self.loader, self.master, self.hydra = loader, master, master.hydra
        self.words = [word for word in overrides if word not in self.hydra.overrides.hydra]
        values, params = written_values(master), plain(self.hydra.sweeper.params) or {}
        plan, self.typed = values["plan"], parse_axes(self.words, loader)
        planned = parse_axes([f"{key}={texts}" for key, texts in params.items()], loader)  # in its file
        seeds = (seed for axis in planned if axis.key == "seed" for seed in axis.values)
        self.planned_seeds = [int(seed) for seed in seeds if seed.isdecimal()]
        self.arms = parse_bundles("plan.arms", plan["arms"], {"the command": self.typed}, loader)
        of_arms = list(chain(*self.arms.values()))
        self.replaced = [axis for axis in planned if len(axis.values) > 1 and axis.keys & keys_of(of_arms)]
        axes = parse_axes(self.words, loader, [axis for axis in planned if axis not in self.replaced])
        self.axes = with_seeds_for(plan["looks"], axes, keys_of(self.typed))
        swept = [axis for axis in self.axes if len(axis.values) > 1 and axis.key != "seed"]
        self.swept = [key_of(axis.key) for axis in swept]
        others = {"the command": self.typed, "plan.arms": of_arms, "the study's grid": swept}
        self.rungs = parse_ladder(values, others, loader)
        if len(self.arms) * len(self.rungs) * math.prod(len(axis.values) for axis in self.axes) > MAX_POINTS:
            raise InputError(f"The grid has more than {MAX_POINTS:,} points. Split it into several studies.")
        self.points = self.compose_points(swept, plan["by"] or [])
        refuse_disagreement(plan, self.points)
        stated = self.points[0].config.plan
        self.name = stated.name or self.hydra.runtime.choices.get("sweep") or "multirun"
        # Runs on different data are never compared, so such keys make groups too.
        data = [key for key in self.swept if is_under(key, ["data"]) and stated.varies is None]
        self.by = list(dict.fromkeys([*stated.by, *data]))
        self.varied = [key for key in self.swept if key not in self.by]

    def compose_points(self, swept: list[Axis], by_keys: list[str]) -> list[Settings]:
        bundled = keys_of(chain(*self.arms.values(), *self.rungs.values()))
        composer = Composer(self.loader, self.master, self.axes, bundled)
        for axis in (axis for axis in self.axes if len(set(axis.values)) < len(axis.values)):
            composer.point({one: one.values[0] for one in self.axes}, [])  # it may be a list without brackets
            raise InputError(f"{axis} repeats a value, which would count one run twice. List each once.")
        # Seeds vary slowest, so that an unfinished study already holds whole pairs.
        axes, points = sorted(self.axes, key=lambda axis: axis.key != "seed"), dict[tuple, Settings]()
        combinations = list(product(*(axis.values for axis in axes)))
        for index, texts in enumerate(with_progress("Composing", combinations), 1):
            position = dict(zip(axes, texts, strict=True))
            by = {key_of(axis.key): position[axis] for axis in swept if key_of(axis.key) in by_keys}
            for rung, name in product(self.rungs, self.arms):
                point = composer.point(position, self.arms[name] + self.rungs[rung])
                identity = name, rung, *by.values(), *point.overrides.items()  # without the ignored values
                points.setdefault(identity, replace(point, name=name, rung=rung, by=by))
            if index == math.prod(len(axis.values) for axis in swept):  # the first seed tells
                self.refuse_idle_overrides(list(points.values()))
        return sorted(points.values(), key=lambda point: list(self.rungs).index(point.rung))

    def refuse_idle_overrides(self, points: list[Settings]) -> None:
        self.refuse_idle(self.axes, [axis for axis in self.axes if axis in self.typed], points)
        for name, bundle in self.arms.items():
            with blaming("plan.arms", name):
                self.refuse_idle(bundle, bundle, its := [point for point in points if point.name == name])
                refuse_falling_back([axis for axis in self.replaced if axis.keys - keys_of(bundle)], its)
        for name, bundle in self.rungs.items():
            with blaming("plan.ladder", name):
                self.refuse_idle(bundle, bundle, [point for point in points if point.rung == name])

    def refuse_idle(self, axes: list[Axis], typed: list[Axis], points: list[Settings]) -> None:
        """Refuse an unknown key among the axes, and a typed one that reaches none of the points."""
        known = {key for point in points for key in (*point.rules, *point.choices)}
        refuse_additions([f"{axis.key}=" for axis in axes], known, self.loader)
        keys = [key for axis in typed for key in sorted(axis.keys)]
        refuse_unused(keys, points)
        for key in keys:
            if not any(key in point.overrides for point in points):
                raise misplaced(key, self.loader)


def with_seeds_for(looks: Any, axes: list[Axis], typed: set[str]) -> list[Axis]:
    """Add the seeds that `plan.looks` needs, unless the command lists some or the looks' own file does."""
    has_seeds = "seed" in typed or ("seed" in keys_of(axes) and "plan.looks" not in typed)
    if has_seeds or not LOOKS.accepts(looks):
        return axes
    seeds = Axis("seed", tuple(map(str, range(min(looks[-1], MAX_POINTS + 1)))))
    return [seeds, *(axis for axis in axes if axis.key != "seed")]


class Composer:
    """Composes points. That is slow, so values that choose no file are written into an earlier config."""

    def __init__(self, loader: ConfigLoader, master: DictConfig, axes: list[Axis], bundled: set[str]) -> None:
        self.loader, self.master, self.compose = loader, master, cache(self.compose_anew)
        self.at_launch = cache(lambda text: OmegaConf.create([text])[0])
        self.plain_values: dict[Axis, dict[str, Any]] = {}  # text -> value
        parser = OverridesParser.create(loader)
        for axis in axes:
            key, others = key_of(axis.key), bundled | keys_of(other for other in axes if other != axis)
            touched = is_under(key, others) or any(is_under(other, [key]) for other in others)
            if len(axis.values) > 1 and not (touched or "@" in key or loader.get_group_options(key)):
                values = {text: parser.parse_override(f"{key}={text}").value() for text in axis.values}
                if not any(isinstance(value, dict) for value in values.values()):
                    self.plain_values[axis] = values

    def compose_anew(self, *words: str) -> Composed:
        ours, load = self.master.hydra, partial(self.loader.load_sweep_config, self.master)
        config = compose_leniently(load, self.loader, ours.job.config_name, words)
        for section in ("launcher", "sweeper"):
            if OmegaConf.to_container(config.hydra[section]) != OmegaConf.to_container(ours[section]):
                raise InputError(
                    f"A file that only some runs use sets hydra/{section} or its settings, but a study has "
                    f"one {section}. Choose it in the command, or in a file that all runs use."
                )
        composed = Composed.of(config, config.hydra)
        for key, text in flatten(composed.values).items():  # later waves must see the same
            if isinstance(text, str) and (OF_HYDRA.search(text) or OF_THE_LAUNCH.fullmatch(text)):
                text = OF_HYDRA.sub(lambda found: str(OmegaConf.select(config.hydra, found[1])), text)
                assign(composed.values, key, self.at_launch(text) if OF_THE_LAUNCH.fullmatch(text) else text)
        return composed

    def point(self, texts: dict[Axis, str], bundle: list[Axis]) -> Settings:
        def composed(texts: dict[Axis, str]) -> Composed:
            return self.compose(*(f"{axis.key}={text}" for axis, text in texts.items()), *map(str, bundle))

        first = composed(texts | {axis: axis.values[0] for axis in self.plain_values})
        changes = {
            key_of(axis.key): (self.plain_values[axis][text], text)
            for axis, text in texts.items()
            if axis in self.plain_values and key_of(axis.key) in first.overrides
        }
        if not changes.keys() <= flatten(first.values).keys():  # such as an item of a list
            return resolve(composed(texts))
        return resolve(first.with_overrides(changes))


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
    keys, already_read = ("out", "fresh", "stale", "parallel", "detach"), plan.keys() & {"arms", "ladder"}
    found = [{"plan": p.composed.values["plan"]} | {key: p.config.get(key) for key in keys} for p in points]
    usual = flatten(found[0] | {"plan": found[0]["plan"] | {key: plan[key] for key in already_read}})
    for values in map(flatten, found):
        for key in sorted(usual.keys() | values.keys()):
            if usual.get(key) != values.get(key) and not is_under(key, MAY_DIFFER):
                raise InputError(f"{key} belongs to the whole study, so it cannot be swept. Give one value.")
