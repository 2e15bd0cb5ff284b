"""Was a comparison planned before its scores were known? Runs are shared, so it may not have been."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.store.records import read_record, write_record
from ablations.store.result import read_state
from ablations.store.study import PlannedRun, Study, load_study


class Pair(NamedTuple):
    run: PlannedRun
    baseline: PlannedRun
    metric: str
    rules: str  # all else that can turn the verdict or a choice

    @property
    def name(self) -> str:
        """The same in every study, whichever of the two is its baseline."""
        return " ".join([*sorted([self.run.folder_name, self.baseline.folder_name]), self.metric])

    @property
    def key(self) -> str:
        return fingerprint([self.name, self.rules])


@dataclass(frozen=True)
class LoggedPlan:
    """An entry of the log in `<out>/plans/`. Entries are added, and never rewritten."""

    comparisons: int
    pairs: dict[str, bool | None]  # whether each is prespecified, by its key

    @classmethod
    def of(cls, study: Study) -> "LoggedPlan":
        pairs = {pair.key: known for pair, known in prespecified_pairs(study).items()}
        return cls(study.count_comparisons(), pairs)


def log_plan(study: Study) -> None:
    entry = LoggedPlan.of(study)
    if entry.pairs and not (path := study.out / "plans" / f"{fingerprint(vars(entry))}.json").exists():
        path.parent.mkdir(exist_ok=True)
        write_record(path, entry)


def earlier_plans(out: Path) -> Iterator[LoggedPlan]:
    """The log's entries, and the stored studies, which may be older than the log."""
    for path in [*out.glob("plans/*.json"), *out.glob("studies/*/study.json")]:
        with suppress(InputError):
            is_study = path.name == "study.json"
            yield LoggedPlan.of(load_study(path.parent)) if is_study else read_record(path, LoggedPlan)


def planned_pairs(study: Study) -> Iterator[Pair]:
    groups, plan = study.arms(), study.plan
    rungs = [sorted(overrides) for overrides in (plan.ladder or {}).values()]
    choice = plan.choose, (plan.cost or "flops") if plan.choose == "cheapest" else None
    for question in plan.questions:
        arms = groups[question.group]
        baseline = {run.seed: run for run in arms.pop(plan.baseline, [])}
        seeds = list(baseline) if plan.looks else sorted(baseline)  # looks take them in order
        rules = repr([float(question.margin), question.direction, plan.looks, seeds, rungs, choice])
        for run in (run for runs in arms.values() for run in runs if run.seed in baseline):
            yield Pair(run, baseline[run.seed], question.metric, rules)


def prespecified_pairs(study: Study) -> dict[Pair, bool | None]:
    """Whether each pair of a stored study is prespecified; None where that is not known."""
    if study.late_pairs is None:
        return {pair: begun_after_plan(study, pair) or None for pair in planned_pairs(study)}
    known = dict.fromkeys(study.undated_pairs) | dict.fromkeys(study.late_pairs, False)
    return {pair: known.get(pair.name, True) for pair in planned_pairs(study)}


def begun_after_plan(study: Study, pair: Pair) -> bool:
    """Whether a run of the pair began after the plan was written. That serves where no pair was dated."""
    written = (study.folder / "study.json").stat().st_mtime
    results = (read_state(study.folder_of(run)).result for run in (pair.run, pair.baseline))
    with suppress(ValueError):
        return any(not one or datetime.fromisoformat(one.started).timestamp() >= written for one in results)
    return False


def with_late_pairs(study: Study) -> Study:
    """Mark the pairs that finished before their plan.

    A pair keeps what an earlier plan of the same rules found. A plan of more comparisons does not count:
    leaving arms out narrows the intervals of the rest.
    """
    earlier: dict[str, set[bool | None]] = defaultdict(set)
    for plan in earlier_plans(study.out):
        for key, prespecified in plan.pairs.items() if plan.comparisons <= study.count_comparisons() else ():
            earlier[key].add(prespecified)
    outs = [study.out, *study.out.glob("replaced/*")]  # fresh=true repeats scores that were seen
    states = ((run, read_state(out / run.folder_name)) for run in study.runs for out in outs)
    finished = {run for run, state in states if state.status == "finished"}
    found = {}
    for pair in planned_pairs(study):
        answers = earlier[pair.key] or {not {pair.run, pair.baseline} <= finished}
        found[pair.name] = max(answers, key=[False, None, True].index)
    return replace(
        study,
        late_pairs=[name for name, prespecified in found.items() if prespecified is False],
        undated_pairs=[name for name, prespecified in found.items() if prespecified is None],
        covers_rules=True,
    )
