"""Which jobs are needed next, given the records? A study asks until the answer is none."""

import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ablations.config.keys import plain
from ablations.console import printable, say
from ablations.grouping import grouped
from ablations.identity.hashing import fingerprint
from ablations.identity.run import Stage
from ablations.identity.sources import Source
from ablations.launchers.job import Job
from ablations.launchers.states import SharedStage, shared_folder
from ablations.runs.measuring import MEASURED
from ablations.runs.revisions import enter
from ablations.runs.run import Objective
from ablations.runs.runner import reuse
from ablations.runs.wandb_run import Tags, study_tags
from ablations.store.folders import set_aside
from ablations.store.result import read_state
from ablations.store.study import TRIALS_FOLDER, UNTUNED, PlannedRun, Study, load_study
from ablations.studies.costs import time_arms
from ablations.studies.pairing import as_far_as_needed
from ablations.studies.planning import GridRun
from ablations.studies.prespecification import log_plan, with_late_pairs
from ablations.studies.record import keep_replaced_plan
from ablations.studies.tuning import Tuner


class Waves:
    """The jobs that a study needs next, for shared stages, looks, searches and rungs alike."""

    def __init__(self, study: Study, runs: list[GridRun], environment: dict[str, str]) -> None:
        self.study, self.environment, self.tuner = study, environment, Tuner(study.plan, runs)
        self.asked, self.cleared = set[PlannedRun](), set[Path]()  # so far, by this command

    def freeze(self) -> tuple[Path, dict[str, str], dict[str, Source], bytes]:
        """What a follow-up job needs. With the user's code and the configs, no later edit reaches it."""
        sources = {name: code for each in self.tuner.runs for name, code in each.run.code.sources.items()}
        state = pickle.dumps((self.tuner.runs, self.asked, self.cleared, MEASURED))
        return self.study.folder, self.environment, sources, state

    @classmethod
    def thaw(cls, folder: Path, environment: dict[str, str], state: bytes) -> "Waves":
        """Call this under the snapshot of the user's code, since it builds the runs."""
        runs, asked, cleared, manifests = pickle.loads(state)
        MEASURED.update(manifests)  # as the launch measured them
        waves = cls(load_study(folder), runs, environment)
        waves.asked, waves.cleared = asked, cleared
        return waves

    def advance(self, first: bool = False) -> None:
        """Bring `study` as far as the records of its tuning trials allow, and store it."""
        searches, self.runs, self.trials = self.tuner.replay()
        if first or searches != self.study.searches:
            for each in self.runs + self.trials:
                enter(each.run)
            planned = [each.planned for each in self.runs]
            self.study = with_late_pairs(replace(self.study, searches=searches, runs=planned))
            if first:
                keep_replaced_plan(self.study)
            self.study.save()
            log_plan(self.study)

    def time_arms(self) -> None:
        trained = [each for each in self.runs if read_state(self.study.out / each.name).status == "finished"]
        self.study = replace(self.study, step_times=time_arms(self.study.plan, trained))
        self.study.save()

    def __iter__(self) -> Iterator[list[Job]]:
        """The caller finishes each wave before it asks for the next. A command tries each run once."""
        while True:
            self.advance()
            if self.runs[0].run.config.fresh and (old := self.folders() - self.cleared):
                # Here and once: a job would undo its own work when requeued, and a stage that it shares.
                shared = [] if self.cleared else self.study.folder.glob("*/shared-*")
                set_aside([*old, *shared], self.study.out)
                self.cleared |= old
                continue
            if not (wave := self.next_wave()):
                return
            self.asked |= {each.planned for each in wave}
            self.announce(wave)
            if remaining := sorted(reuse_ended(self.study, wave), key=self.rung_of):
                yield jobs_for(self.study, remaining, self.environment)

    def next_wave(self) -> list[GridRun]:
        """Trials come first, since the next wave waits for them. A rung waits for a cheaper one's search."""
        trials = [trial for one in self.study.searches for trial in one.trials if trial.status == "pending"]
        pending = {name for trial in trials for name in trial.folders}
        judged = {run for run in as_far_as_needed(self.study).runs if not run.folder_name.startswith(UNTUNED)}
        wave = [each for each in self.trials + self.runs if each.name in pending or each.planned in judged]
        wave = [each for each in wave if each.planned not in self.asked]
        last = min(map(self.rung_of, filter(is_trial, wave)), default=math.inf)
        return [each for each in wave if self.rung_of(each) <= last]

    def rung_of(self, each: GridRun) -> int:
        rung = next(one.rung for one in self.study.plan.questions if one.group == each.planned.group)
        return list(self.study.plan.ladder or [""]).index(rung or "")

    def folders(self) -> set[Path]:
        """The folders of all runs and trials that are known so far, and of their stages."""
        known = [each for each in self.runs + self.trials if not each.name.startswith(UNTUNED)]
        stages = {stage.folder for each in known for stage in each.run.stages}
        return stages | {self.study.out / each.name for each in known}

    def announce(self, wave: list[GridRun]) -> None:
        seeds, looks = Counter(one.arm for one in self.runs if one.planned in self.asked), defaultdict(list)
        for arm in dict.fromkeys(each.arm for each in wave if self.study.plan.looks and not is_trial(each)):
            looks[seeds[arm]].append(" ".join(arm).strip())
        if parts := [f"after {count} seeds, of {', '.join(arms)}" for count, arms in looks.items()]:
            say(f"\nThe next look is {printable('; '.join(parts))}.", "bold")
        if searched := dict.fromkeys(" ".join(each.arm).strip() for each in wave if is_trial(each)):
            say(f"\nSearching {self.study.plan.tune} for {printable(', '.join(searched))}.", "bold")


def reuse_ended(study: Study, runs: list[GridRun]) -> Iterator[GridRun]:
    """The runs that remain to be done, each once: groups may share a run."""
    first = {each.name: each for each in reversed(runs)}
    for each in (each for each in runs if first[each.name] is each):
        state = read_state(study.out / each.name)
        if state.result and state.status in ("finished", "diverged"):
            if not is_trial(each):
                reuse(each.run, state.result, tags_of(study, each))
        elif state.status != "unreadable":
            yield each


def jobs_for(study: Study, runs: list[GridRun], environment: dict[str, str]) -> list[Job]:
    """A shared stage is a job of its own, so that no run holds a GPU while it waits."""
    shared, stages, jobs = shared_stages(runs), [], {}
    for each in runs:
        tags = tags_of(study, each)
        jobs[each.name] = Job(
            name=each.name,
            title=f"{each.planned.group} {tags['label']}, seed {each.planned.seed}".strip(),
            folder=study.out / each.name,
            config=plain(each.run.resolved_config),
            sources=each.run.code.sources,
            environment=environment,
            run_folder=each.run.folder,
            tags=tags,
            tested=not is_trial(each),
            needs=tuple(stage.folder_name for stage in shared if each.name in stage.runs),
        )
    for stage in shared:
        job, folder = jobs[stage.runs[0]], shared_folder(study.folder) / stage.folder_name
        if read_state(folder).status in ("finished", "diverged", "unreadable"):
            (folder / "result.json").unlink()  # it speaks of a stage that is gone
        # In W&B it stays out of the study, whose runs each log these curves as their own.
        label = f"{job.config['arm']} {stage.stage} lr={stage.lr:g}"
        tags = {"study": f"{study.folder.name}-shared", "label": label}
        job = replace(job, name=stage.folder_name, title=stage.title, folder=folder, tags=tags)
        stages.append(replace(job, tested=False, until=(stage.stage, stage.lr), needs=tuple(stage.needs)))
    return [*stages, *jobs.values()]


def is_trial(each: GridRun) -> bool:
    return each.name.startswith(TRIALS_FOLDER)


def tags_of(study: Study, each: GridRun) -> Tags:
    """A run's tags in W&B. Those of a tuning trial keep it out of the study's panels."""
    tags = study_tags(study, each.planned)
    if is_trial(each):
        label = f"trial of {each.planned.label} at {each.run.resolved_values[study.plan.tune or '']:.3g}"
        tags |= {"label": label, "study": f"{study.folder.name}-pilots"}
    return tags


class StageOptions(NamedTuple):
    """One stage at one learning rate. Which folder it fills depends on the learning rates that won before."""

    options: tuple[Stage, ...]
    earlier_choices: str  # what those are chosen by


def shared_stages(runs: list[GridRun]) -> list[SharedStage]:
    """The shared stages that remain to be trained, each after all that it needs. No run may come twice."""
    users: dict[StageOptions, list[GridRun]] = defaultdict(list)
    needs: dict[StageOptions, list[StageOptions]] = {}
    for each in runs:
        before, choices = list[StageOptions](), dict[str, Objective]()
        for name in each.run.task.stages:
            by_lr = grouped((stage.recipe.lr, stage) for stage in each.run.stages if stage.name == name)
            layer = [StageOptions(tuple(options), fingerprint(choices)) for options in by_lr.values()]
            for training in layer:
                users[training].append(each)
                needs[training] = before
            before = before + layer
            if len(layer) > 1:
                choices[name] = each.run.chosen_by(name)
    shared: dict[StageOptions, SharedStage] = {}
    for training, sharing in users.items():
        if len(sharing) > 1 and not any((one.folder / "stage.json").exists() for one in training.options):
            earlier = [shared[other].folder_name for other in needs[training] if other in shared]
            shared[training] = shared_stage(training, sharing, earlier)
    return list(shared.values())


def shared_stage(training: StageOptions, users: list[GridRun], needs: list[str]) -> SharedStage:
    stage, (first, _, run) = training.options[0], users[0]
    identity = fingerprint([[option.identity for option in training.options], training.earlier_choices])
    lr = f" lr={stage.recipe.lr:g}" if any(len(each.run.lrs(stage.name)) > 1 for each in users) else ""
    # Of the runs' names, what they have in common.
    words = [word for word in first.label.split() if all(word in one.planned.label.split() for one in users)]
    group = first.group if all(each.planned.group == first.group for each in users) else ""
    owner = PlannedRun(" ".join(words) or run.config.arm, group, first.seed, "")
    name, title = f"shared-{stage.name}-{run.name}-{identity}", f"{stage.name}{lr} of {owner.title}"
    return SharedStage(name, title, stage.name, stage.recipe.lr, needs, [each.name for each in users])
