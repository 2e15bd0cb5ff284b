"""Which jobs are needed next, given the records? A study asks until the answer is none."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ablations.config.keys import plain
from ablations.console import printable, say
from ablations.launchers.job import Job
from ablations.launchers.queue import shared_folder
from ablations.runs.revisions import enter
from ablations.runs.run import Run
from ablations.runs.runner import reuse
from ablations.runs.wandb_run import Tags, study_tags
from ablations.store.folders import set_aside
from ablations.store.state import read_state
from ablations.store.study import PILOTS, UNTUNED, PlannedRun, Study
from ablations.studies.looks import as_far_as_needed
from ablations.studies.planning import GridRun
from ablations.studies.prespecification import log_plan, with_late_pairs
from ablations.studies.record import keep_replaced_plan
from ablations.studies.sharing import shared_stages
from ablations.studies.timing import time_arms
from ablations.studies.tuning import Tuner


class Waves:
    """The jobs that a study needs next, wave by wave: for shared stages, looks, searches and rungs alike.

    `study` is kept up to date.
    """

    def __init__(self, study: Study, runs: list[GridRun], environment: dict[str, str]) -> None:
        self.study, self.environment, self.tuner = study, environment, Tuner(study.plan, runs)
        self.asked, self.cleared = set[PlannedRun](), set[Path]()  # so far, by this command

    def advance(self, first: bool = False) -> None:
        """Bring the study as far as its pilots' records allow, and store it."""
        searches, self.runs, self.pilots = self.tuner.standing()
        if first or searches != self.study.searches:
            for each in self.runs + self.pilots:
                enter(each.run)
            planned = [each.planned for each in self.runs]
            self.study = with_late_pairs(replace(self.study, searches=searches, runs=planned))
            if first:
                keep_replaced_plan(self.study)
            self.study.save()
            log_plan(self.study)

    def time_arms(self) -> None:
        trained = [
            one for one in self.runs if read_state(self.study.folder_of(one.planned)).status == "finished"
        ]
        self.study = replace(self.study, step_times=time_arms(self.study.plan, trained))
        self.study.save()

    def __iter__(self) -> Iterator[list[Job]]:
        """The caller finishes each wave before it asks for the next. A command tries each run once."""
        asked, cleared = self.asked, self.cleared
        while True:
            self.advance()
            if self.runs[0].run.config.fresh and (old := self.folders() - cleared):
                # Here and once: a job would undo its own work when requeued, and a stage that it shares.
                set_aside([*old, *([] if cleared else self.study.folder.glob("*/shared-*"))], self.study.out)
                cleared |= old
                continue
            pilots, runs = self.needed(asked)
            if not (pilots or runs):
                return
            asked |= {each.planned for each in pilots + runs}
            announce(self.study, pilots, runs, asked)
            # Of one rung, the pilots come first: the next wave waits for them.
            remaining = sorted(reuse_ended(self.study, pilots + runs), key=self.rung_of)
            if remaining:
                yield jobs_for(self.study, remaining, self.environment)

    def needed(self, asked: set[PlannedRun]) -> tuple[list[GridRun], list[GridRun]]:
        """The pilots and the judged runs to train next.

        A rung waits while a cheaper one is still searching.
        """
        pending = {
            name
            for one in self.study.searches
            for trial in one.trials
            if trial.status == "pending"
            for name in trial.pilots
        }
        pilots = [
            each for each in self.pilots if each.planned.folder_name in pending and each.planned not in asked
        ]
        judged = {run for run in as_far_as_needed(self.study).runs if not run.folder_name.startswith(UNTUNED)}
        runs = [each for each in self.runs if each.planned in judged and each.planned not in asked]
        last = min(map(self.rung_of, pilots), default=math.inf)
        return [each for each in pilots if self.rung_of(each) <= last], [
            each for each in runs if self.rung_of(each) <= last
        ]

    def rung_of(self, each: GridRun) -> int:
        return list(self.study.plan.ladder or [""]).index(each.settings.rung)

    def folders(self) -> set[Path]:
        """The folders of all runs and pilots that are known so far, and of their stages."""
        known = [each for each in self.runs + self.pilots if not each.planned.folder_name.startswith(UNTUNED)]
        return {self.study.folder_of(each.planned) for each in known} | {
            stage.folder for each in known for stage in each.run.stages
        }


def announce(study: Study, pilots: list[GridRun], runs: list[GridRun], asked: set[PlannedRun]) -> None:
    if study.plan.looks and runs:
        say(f"\nThe next look is {describe_look(study, asked, {each.planned for each in runs})}.", "bold")
    if pilots:
        arms = dict.fromkeys(f"{each.planned.group} {each.planned.label}".strip() for each in pilots)
        say(f"\nSearching {study.plan.tune} for {printable(', '.join(arms))}.", "bold")


def reuse_ended(study: Study, runs: list[GridRun]) -> list[GridRun]:
    """The runs that remain to be done, each once: groups may share a run."""
    remaining, seen = [], set()
    for each in runs:
        if (folder := study.folder_of(each.planned)) in seen:
            continue
        seen.add(folder)
        state = read_state(folder)
        if state.result and state.status in ("finished", "diverged"):
            if not is_pilot(each):
                reuse(each.run, state.result, tags_of(study, each))
        elif state.status != "unreadable":
            remaining.append(each)
    return remaining


def jobs_for(study: Study, runs: list[GridRun], environment: dict[str, str]) -> list[Job]:
    """The jobs for these runs.

    A shared stage is a job of its own, so that no run holds a GPU while it waits.
    """

    def job(run: Run, name: str, folder: Path, title: str, tags: Tags) -> Job:
        return Job(
            name=name,
            title=title,
            folder=folder,
            config=plain(run.resolved_config),
            sources=run.code.sources,
            environment=environment,
            run_folder=run.folder,
            tags=tags,
        )

    by_name, shared, jobs = {each.planned.folder_name: each for each in runs}, shared_stages(runs), []
    for stage in shared:
        run, folder = by_name[stage.runs[0]].run, shared_folder(study) / stage.folder_name
        if read_state(folder).status in ("finished", "diverged", "unreadable"):
            (folder / "result.json").unlink()  # it speaks of a stage that is gone
        # In W&B it stays out of the study, whose runs each log these curves as their own.
        label = f"{run.config.arm} {stage.stage} lr={stage.lr:g}"
        tags = {"study": f"{study.folder.name}-shared", "label": label}
        own = job(run, stage.folder_name, folder, stage.title, tags)
        jobs.append(replace(own, tested=False, until=(stage.stage, stage.lr), needs=tuple(stage.needs)))
    for name, each in by_name.items():
        title = f"{each.planned.group} {label_of(study, each)}, seed {each.planned.seed}".strip()
        own = job(each.run, name, study.folder_of(each.planned), title, tags_of(study, each))
        needs = tuple(stage.folder_name for stage in shared if name in stage.runs)
        jobs.append(replace(own, tested=not is_pilot(each), needs=needs))
    return jobs


def is_pilot(each: GridRun) -> bool:
    return each.planned.folder_name.startswith(PILOTS)


def label_of(study: Study, each: GridRun) -> str:
    value = each.run.resolved_values.get(study.plan.tune or "")
    return f"pilot of {each.planned.label} at {value:.3g}" if is_pilot(each) else each.planned.label


def tags_of(study: Study, each: GridRun) -> Tags:
    """A run's tags in W&B. A pilot's keep it out of the study's panels."""
    tags = study_tags(study, each.planned) | {"label": label_of(study, each)}
    return tags | ({"study": f"{study.folder.name}-pilots"} if is_pilot(each) else {})


def describe_look(study: Study, reached: set[PlannedRun], new: set[PlannedRun]) -> str:
    seeds, names = Counter((run.group, run.label) for run in study.runs if run in reached), defaultdict(list)
    for arm in dict.fromkeys((run.group, run.label) for run in study.runs if run in new):
        names[seeds[arm]].append(" ".join(arm).strip())
    return printable("; ".join(f"after {count} seeds, of {', '.join(own)}" for count, own in names.items()))
