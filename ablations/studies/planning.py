"""Name a grid's runs, and fix the plan that they will be judged by."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, combinations
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from ablations.config.keys import Values, as_typed, flatten, is_under, plain, read_only, unknown_key
from ablations.config.schema import HOOKS
from ablations.config.settings import Composed, Settings, resolve
from ablations.console import with_progress
from ablations.errors import InputError
from ablations.grouping import grouped
from ablations.runs.run import Run
from ablations.store.study import Plan, PlannedRun, Question
from ablations.studies.axes import keys_of
from ablations.studies.grid import Grid
from ablations.training.hardware import Hardware

# Where a run is kept, and how it is watched and judged, as opposed to what it computes.
INCIDENTAL = (
    *("seed", "arm", "out", "fresh", "stale", "revisions", "parallel", "detach", "wandb", "plan"),
    *("task.schema", *HOOKS),
)

Arm = tuple[str, str]  # its group and its label


class GridRun(NamedTuple):
    planned: PlannedRun
    settings: Settings
    run: Run

    @property
    def arm(self) -> Arm:
        return self.planned.group, self.planned.label

    @property
    def title(self) -> str:
        return " on ".join(filter(None, [self.planned.label, self.planned.group]))

    @property
    def name(self) -> str:
        """That of its folder, under `out`."""
        return self.planned.folder_name

    def named(self, name: str) -> "GridRun":
        return self._replace(planned=replace(self.planned, folder_name=name))

    def with_values(self, changes: Mapping[str, Any]) -> "GridRun":
        """A copy of this run with values that the study has derived."""
        run = self.run.with_values(changes)
        return self._replace(run=run).named(run.folder.name)

    def __reduce__(self) -> tuple:
        """Only the configs go to a follow-up job, which builds the run anew."""
        planned, settings, run = self
        return rebuilt, (planned, settings.composed, plain(run.config), run.hardware, run.group)


def rebuilt(planned: PlannedRun, composed: Composed, config: Values, hardware: Hardware, by: str) -> GridRun:
    if (run := Run(read_only(config), hardware, by)).folder.name != planned.folder_name:
        raise InputError("A file that the runs read has changed since the study was launched.")
    return GridRun(planned, resolve(composed), run)


def make_plan(grid: Grid, find_hardware: Callable[[DictConfig], Hardware]) -> tuple[Plan, list[GridRun]]:
    first, stated = grid.points[0], plain(grid.points[0].config.plan)
    if len({point.config.trainer.compile for point in grid.points}) > 1:
        raise InputError(
            "Times in different modes do not compare, so give all arms one value of trainer.compile. "
            "`arms check --pilot` names the fastest."
        )
    if stray := [key for key in grid.swept if is_under(key, INCIDENTAL)]:
        raise InputError(f"{stray[0]} does not change what a run computes, so it cannot be swept.")
    if stated.get("cost") and stated.get("choose") != "cheapest":
        raise InputError("plan.cost has no use without plan.choose=cheapest. Set that too, or leave it out.")
    looks = planned_looks(grid)
    known = {*first.rules, *flatten(plain(first.config)), *first.choices, *grid.swept}
    for key in (*grid.by, *(stated["varies"] or ())):
        if not any(is_under(name, [key]) for name in known):
            raise InputError(f"The plan names {key}. {unknown_key(key, known)}")

    by_folder: dict[tuple[str, str], GridRun] = {}
    for point in with_progress("Planning", grid.points):
        by = " ".join(value_of(point, key) for key in grid.by)
        run, group = Run.checked(point, find_hardware(point.config.trainer), by), f"{by} {point.rung}".strip()
        planned = PlannedRun(label_of(point, grid), group, point.config.seed, run.folder.name)
        twin = by_folder.setdefault((group, run.folder.name), GridRun(planned, point, run)).planned
        if twin != planned:
            raise InputError(
                f"'{twin.label}' and '{planned.label}' are the same run: what differs cannot change a "
                "result. Give that setting one value."
            )
    runs, varies = list(by_folder.values()), stated["varies"]
    if varies is None:
        varies = grid.varied + [key for key in differing_keys(runs) if not is_under(key, grid.varied)]
    elif bundled := keys_of(chain(*grid.arms.values())):
        # A bundle states its differences, and a group such as `model` brings its own.
        varies += [key for key in differing_keys(runs) if is_under(key, bundled) and key not in varies]
    seeds = grid.planned_seeds or sorted({each.planned.seed for each in runs})
    groups = grouped((each.planned.group, each) for each in runs)
    questions = [question(name, group, stated["margin"]) for name, group in groups.items()]
    ladder = {name: list(map(str, rung)) for name, rung in grid.rungs.items() if name} or None
    choice = {key: stated.get(key) for key in ("choose", "cost")}
    plan = Plan(varies, baseline(runs, stated["baseline"]), seeds, questions, looks, ladder=ladder, **choice)
    for each, other in beside_baselines(plan, runs) if looks else ():
        if other and each.run.task.data_fingerprint() != other.run.task.data_fingerprint():
            raise InputError(
                f"'{each.planned.label}' has other data than '{plan.baseline}', so plan.looks would have no "
                "pairs to judge. Give all arms the same data, or keep them apart with plan.by."
            )
    if ladder:
        refuse_unlike_rungs(runs, len(ladder))
    return plan, runs


def refuse_unlike_rungs(runs: list[GridRun], rungs: int) -> None:
    """Refuse a ladder unless each rung trains the same arms, on the same data, to another result."""
    ladders = grouped(((each.run.group, each.planned.label, each.planned.seed), each) for each in runs)
    for (_, label, _), ladder in ladders.items():
        if len(ladder) < rungs:
            raise InputError(f"In plan.ladder, not every rung has '{label}'. No rung may choose the arm.")
        for low, high in combinations(ladder, 2):
            pair = f"In plan.ladder, '{low.settings.rung}' and '{high.settings.rung}'"
            if low.name == high.name:
                raise InputError(f"{pair} are the same run of {label}. Give each rung more steps or width.")
            if low.run.task.data_fingerprint() != high.run.task.data_fingerprint():
                raise InputError(f"{pair} have other data, so their scores do not compare. Use plan.by.")


def planned_looks(grid: Grid) -> list[int] | None:
    """The study's looks. If its file is tried with fewer seeds, it keeps the looks that those allow."""
    first, seeds = grid.points[0], len({point.config.seed for point in grid.points})
    looks = plain(first.config.plan.looks)
    if looks is None or seeds == looks[-1]:
        return looks
    if seeds < looks[-1] == len(grid.planned_seeds) and "plan.looks" not in first.overrides:
        return [*(look for look in looks if look < seeds), seeds] if seeds > looks[0] else None
    raise InputError(
        f"plan.looks={as_typed(looks)} ends at {looks[-1]} seeds, but the study has {seeds}. "
        f"Set 'seed=range({looks[-1]})', or change plan.looks."
    )


def value_of(point: Settings, key: str) -> str:
    chosen = point.by.get(key) or point.overrides.get(key) or point.choices.get(key)
    return str(chosen or as_typed(plain(OmegaConf.select(point.config, key)))).strip("'\"")


def label_of(point: Settings, grid: Grid) -> str:
    """The arm's name, then the varied values that it uses, each by its last name if that is clear."""
    words, varied, module_key = [point.name or point.config.arm], grid.varied, point.schema.module_key
    if module_key in varied and not point.name:  # the arm's name says it, unless two classes have one name
        modules = {other.overrides.get(module_key) for other in grid.points if other.config.arm == words[0]}
        varied = [key for key in varied if key != module_key or len(modules) > 1]
    leaves = [key.split(".")[-1] for key in varied]
    for key, leaf in zip(varied, leaves, strict=True):
        if key in point.overrides and key != point.schema.arm_key:
            sections = [*point.config.task.stages, *point.schema.named_sections]
            clear = leaves.count(leaf) == 1 and not is_under(key, sections)
            words.append(f"{leaf if clear else key}={value_of(point, key)}")
    return " ".join(words)


def differing_keys(runs: list[GridRun]) -> list[str]:
    """Settings that two runs of one group both use, with different values."""
    differing, seen = set(), dict[tuple[str, str], object]()
    for planned, settings, run in runs:
        for key, value in run.resolved_values.items():
            if seen.get((planned.group, key), ...) == value:
                continue
            source = settings.interpolations.get(key, key)
            source = source if source in settings.rules else key
            ignored = is_under(key, INCIDENTAL) or settings.why_unused(key)
            if not ignored and seen.setdefault((planned.group, key), value) != value:
                names_code = key.endswith("._target_") or key == settings.schema.module_key
                differing.add(key.split(".")[0] if names_code else source)
    return sorted(differing)


def question(group: str, runs: list[GridRun], margin: float | None) -> Question:
    objective, *others = dict.fromkeys(each.run.objective for each in runs)
    if others:
        raise InputError(
            f"The runs would be judged by both {objective.metric} and {others[0].metric}. "
            "Set plan.metric, or keep them apart with plan.by."
        )
    margin = runs[0].run.measure(objective.metric).margin if margin is None else margin
    return Question(group, *objective, margin, runs[0].settings.rung or None)


def baseline(runs: list[GridRun], stated: str | None) -> str:
    labels = list(dict.fromkeys(each.planned.label for each in runs))
    if stated is None:
        usual = (each.planned.label for each in runs if each.run.config.arm == each.settings.schema.baseline)
        return next(usual, labels[0])
    # An arm's name still serves when further overrides have split it into several labels.
    if not (matching := [label for label in labels if set(stated.split()) <= set(label.split())]):
        options = ", ".join(f"'{label}'" for label in labels)
        raise InputError(f"plan.baseline={stated} is not an arm of this study. Set it to one of {options}.")
    return stated if stated in labels else matching[0]


def beside_baselines(plan: Plan, runs: list[GridRun]) -> Iterator[tuple[GridRun, GridRun | None]]:
    """Each arm of each group at its first seed, with the baseline if the group has it."""
    for group in grouped((each.planned.group, each) for each in runs).values():
        arms = {each.planned.label: each for each in group if each.planned.seed == group[0].planned.seed}
        yield from ((each, arms.get(plan.baseline)) for each in arms.values())
