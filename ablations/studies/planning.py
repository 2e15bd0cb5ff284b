"""Name a grid's runs, and fix the plan that they will be judged by."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, combinations
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from ablations.config.keys import as_typed, flatten, is_under, plain, unknown_key
from ablations.config.schema import HOOKS
from ablations.config.settings import Settings
from ablations.console import with_progress
from ablations.errors import InputError
from ablations.runs.run import Run
from ablations.store.study import Plan, PlannedRun, Question
from ablations.studies.axes import settings_of
from ablations.studies.grid import Grid
from ablations.training.hardware import Hardware

# Where a run is kept, and how it is watched and judged, as opposed to what it computes.
INCIDENTAL = (
    *("seed", "arm", "out", "fresh", "stale", "revisions", "parallel", "detach", "wandb", "plan"),
    *("task.schema", *HOOKS),
)


class GridRun(NamedTuple):
    planned: PlannedRun
    settings: Settings
    run: Run

    def with_values(self, changes: Mapping[str, Any]) -> "GridRun":
        """A copy of this run with values that the study has derived."""
        run = self.run.with_values(changes)
        return GridRun(replace(self.planned, folder_name=run.folder.name), self.settings, run)


def make_plan(grid: Grid, find_hardware: Callable[[DictConfig], Hardware]) -> tuple[Plan, list[GridRun]]:
    first, swept = grid.points[0], grid.swept
    stated = plain(first.config.plan)
    if len({point.config.trainer.compile for point in grid.points}) > 1:
        raise InputError(
            "Times in different modes do not compare, so give all arms one value of trainer.compile. "
            "`arms check --pilot` names the fastest."
        )
    if stray := [key for key in swept if is_under(key, INCIDENTAL)]:
        raise InputError(
            f"{stray[0]} does not change what a run computes, so it cannot be swept. Give one value."
        )
    by, looks = grouping_keys(grid), planned_looks(grid)
    known = {*first.rules, *flatten(plain(first.config)), *first.choices, *swept}
    for key in (*by, *(stated["varies"] or ())):
        if not any(is_under(name, [key]) for name in known):
            raise InputError(f"The plan names {key}. {unknown_key(key, known)}")
    varied = [key for key in swept if key not in by]

    by_folder: dict[tuple[str, str], GridRun] = {}
    for point in with_progress("Planning", grid.points):
        run = Run.checked(
            point, find_hardware(point.config.trainer), " ".join(value_of(point, key) for key in by)
        )
        group = f"{run.group} {point.rung}".strip()
        planned = PlannedRun(label_of(point, varied, grid), group, point.config.seed, run.folder.name)
        twin = by_folder.setdefault((group, run.folder.name), GridRun(planned, point, run)).planned
        if twin != planned:
            raise InputError(
                f"'{twin.label}' and '{planned.label}' are the same run: what differs cannot change a "
                "result. Give that setting one value."
            )
    runs = list(by_folder.values())
    varies = stated["varies"]
    if varies is None:
        varies = varied + [key for key in differing_keys(runs) if not is_under(key, varied)]
    elif bundled := settings_of(chain(*grid.arms.values())):
        # A bundle states its differences, and a group such as `model` brings its own.
        varies += [key for key in differing_keys(runs) if is_under(key, bundled) and key not in varies]
    seeds = grid.planned_seeds or sorted({each.planned.seed for each in runs})
    questions = [question(name, group, stated["margin"]) for name, group in grouped(runs).items()]
    if stated.get("cost") and stated.get("choose") != "cheapest":
        raise InputError("plan.cost has no use without plan.choose=cheapest. Set that too, or leave it out.")
    plan = Plan(
        varies,
        baseline(runs, stated["baseline"]),
        seeds,
        questions,
        looks,
        ladder={name: [axis.words[0] for axis in rung] for name, rung in grid.rungs.items() if name} or None,
        choose=stated.get("choose"),
        cost=stated.get("cost"),
    )
    if looks:
        refuse_unpaired(plan, runs)
    if plan.ladder:
        refuse_unlike_rungs(runs)
    return plan, runs


def refuse_overwritten(runs: list[GridRun]) -> None:
    """What is trained is what was asked for: each override must hold in a run that it was given to."""
    held, overwritten = set[tuple[str, str]](), {}
    for _, settings, run in runs:
        for key, text in settings.overrides.items() - held:
            asked, used = plain(OmegaConf.select(settings.config, key)), run.resolved_values.get(key)
            if used is None or asked in (used, "auto", None) or is_under(key, INCIDENTAL):
                held.add((key, text))
            else:
                overwritten[key, text] = as_typed(used)
    for key, text in sorted(overwritten.keys() - held):
        raise InputError(
            f"No run would train with {key}={text}: plan.match or the launcher makes it "
            f"{overwritten[key, text]}. Leave it out."
        )


def refuse_unpaired(plan: Plan, runs: list[GridRun]) -> None:
    """Refuse looks over arms with different data. Such pairs do not count, so no look could ever decide."""
    for each, baseline in beside_baselines(plan, runs):
        if baseline and each.run.task.data_fingerprint() != baseline.run.task.data_fingerprint():
            raise InputError(
                f"'{each.planned.label}' has other data than '{plan.baseline}', so plan.looks would have no "
                "pairs to judge. Give all arms the same data, or keep them apart with plan.by."
            )


def refuse_unlike_rungs(runs: list[GridRun]) -> None:
    """Refuse a ladder unless each rung trains the same arms, on the same data, to another result."""
    ladders: dict[tuple, list[GridRun]] = defaultdict(list)
    for each in runs:
        ladders[each.run.group, each.planned.label, each.planned.seed].append(each)
    rungs = len({each.settings.rung for each in runs})
    for (_, label, _), own in ladders.items():
        if len(own) < rungs:
            raise InputError(
                f"In plan.ladder, not every rung has the arm '{label}'. No rung may choose the arm."
            )
        for low, high in combinations(own, 2):
            pair = f"In plan.ladder, '{low.settings.rung}' and '{high.settings.rung}'"
            if low.run.folder == high.run.folder:
                raise InputError(f"{pair} are the same run of {label}. Give each rung more steps or width.")
            if low.run.task.data_fingerprint() != high.run.task.data_fingerprint():
                raise InputError(
                    f"{pair} have other data, so their scores do not compare. Use plan.by for that."
                )


def grouping_keys(grid: Grid) -> list[str]:
    plan = plain(grid.points[0].config.plan)
    # Runs on different data are never compared.
    data = [key for key in grid.swept if is_under(key, ["data"])] if plan["varies"] is None else []
    return list(dict.fromkeys([*plan["by"], *data]))


def group_values(grid: Grid, runs: list[GridRun]) -> dict[str, dict[str, str]]:
    keys = grouping_keys(grid)
    return {
        name: {key: value_of(first.settings, key) for key in keys}
        | ({"rung": first.settings.rung} if first.settings.rung else {})
        for name, (first, *_) in grouped(runs).items()
    }


def factors(grid: Grid, runs: list[GridRun]) -> dict[str, dict[str, str]]:
    """The overrides that make each arm, by label. A key keeps its plus, so that it can be pasted."""
    varied, found = [key for key in grid.swept if key not in grouping_keys(grid)], {}
    for planned, point, _ in runs:
        keys = [*varied, *sorted(settings_of(grid.arms[point.name]))]
        added = settings_of(axis for axis in grid.axes + grid.arms[point.name] if axis.key.startswith("+"))
        found[planned.label] = {
            "++" * (key in added) + key: point.overrides[key] for key in keys if key in point.overrides
        }
    return found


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


def grouped(runs: Iterable[GridRun]) -> dict[str, list[GridRun]]:
    groups = defaultdict(list)
    for each in runs:
        groups[each.planned.group].append(each)
    return groups


def value_of(point: Settings, key: str) -> str:
    chosen = point.by.get(key) or point.overrides.get(key) or point.choices.get(key)
    return str(chosen or as_typed(plain(OmegaConf.select(point.config, key)))).strip("'\"")


def label_of(point: Settings, varied: list[str], grid: Grid) -> str:
    """The arm's name, then the varied values that it uses, each by its last name if that is clear."""
    words, module_key = [point.name or point.config.arm], point.schema.module_key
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
    differing = set()
    seen: dict[tuple[str, str], object] = {}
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
    usual_margin = runs[0].run.measure(objective.metric).margin
    return Question(
        group, *objective, usual_margin if margin is None else margin, runs[0].settings.rung or None
    )


def baseline(runs: list[GridRun], stated: str | None) -> str:
    labels = list(dict.fromkeys(each.planned.label for each in runs))
    if stated is None:
        usual = (
            planned.label for planned, settings, run in runs if run.config.arm == settings.schema.baseline
        )
        return next(usual, labels[0])
    # An arm's name still serves when further overrides have split it into several labels.
    matching = [label for label in labels if set(stated.split()) <= set(label.split())]
    if not matching:
        options = ", ".join(f"'{label}'" for label in labels)
        raise InputError(f"plan.baseline={stated} is not an arm of this study. Set it to one of {options}.")
    return stated if stated in labels else matching[0]


def beside_baselines(plan: Plan, runs: list[GridRun]) -> Iterator[tuple[GridRun, GridRun | None]]:
    """Each arm of each group at its first seed, with the baseline if the group has it."""
    for group in grouped(runs).values():
        arms = {each.planned.label: each for each in group if each.planned.seed == group[0].planned.seed}
        yield from ((each, arms.get(plan.baseline)) for each in arms.values())
