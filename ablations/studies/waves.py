"""Which jobs are needed next, given the records? A study asks until the answer is none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ablations.config.keys import plain
from ablations.console import printable, say
from ablations.launchers.job import Job
from ablations.launchers.queue import shared_folder
from ablations.runs.run import Run
from ablations.runs.runner import reuse
from ablations.runs.tracking import Tags
from ablations.store.folders import set_aside
from ablations.store.state import read_state
from ablations.store.study import PlannedRun, Study
from ablations.studies.looks import as_far_as_needed
from ablations.studies.planning import GridRun
from ablations.studies.sharing import shared_stages


def waves(study: Study, runs: list[GridRun], environment: dict[str, str]) -> Iterator[list[Job]]:
    """The caller finishes each wave before it asks for the next. A command tries each run once."""
    if runs[0].run.config.fresh:
        # Here and once: a job would undo its own work when requeued, and a stage that it shares.
        folders = [folder for each in runs for folder in each.run.folders]
        set_aside([*folders, *study.folder.glob("*/shared-*")], study.out)
    asked: set[PlannedRun] = set()
    while needed := set(as_far_as_needed(study).runs) - asked:
        asked |= needed
        if study.plan.looks:
            say(f"\nThe next look is {describe_look(study, asked, needed)}.", "bold")
        if remaining := reuse_ended(study, [each for each in runs if each.planned in needed]):
            yield jobs_for(study, remaining, environment)


def reuse_ended(study: Study, runs: list[GridRun]) -> list[GridRun]:
    """Returns the runs that remain to be done, each once: groups may share a run."""
    remaining, seen = [], set()
    for each in runs:
        if each.run.folder in seen:
            continue
        seen.add(each.run.folder)
        state = read_state(each.run.folder)
        if state.result and state.status in ("finished", "diverged"):
            reuse(each.run, state.result, tags_of(study, each.planned))
        elif state.status != "unreadable":
            remaining.append(each)
    return remaining


def jobs_for(study: Study, runs: list[GridRun], environment: dict[str, str]) -> list[Job]:
    """A shared stage is a job of its own, so that no run holds its card while it waits for another."""

    def job(run: Run, name: str, folder: Path, title: str, tags: Tags) -> Job:
        return Job(
            name=name,
            title=title,
            folder=folder,
            config=plain(run.resolved_config),
            sources=run.sources,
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
        jobs.append(replace(own, until=(stage.stage, stage.lr), needs=tuple(stage.needs)))
    for name, (planned, _, run) in by_name.items():
        title = f"{planned.group} {planned.label}, seed {planned.seed}".strip()
        own = job(run, name, study.folder_of(planned), title, tags_of(study, planned))
        jobs.append(replace(own, needs=tuple(stage.folder_name for stage in shared if name in stage.runs)))
    return jobs


def tags_of(study: Study, planned: PlannedRun) -> Tags:
    return {"study": study.folder.name, "label": planned.label, "question": planned.group}


def describe_look(study: Study, reached: set[PlannedRun], new: set[PlannedRun]) -> str:
    seeds, names = Counter((run.group, run.label) for run in reached), defaultdict(list)
    for arm in dict.fromkeys((run.group, run.label) for run in study.runs if run in new):
        names[seeds[arm]].append(" ".join(arm).strip())
    return printable("; ".join(f"after {count} seeds, of {', '.join(own)}" for count, own in names.items()))
