"""`arms status`: where each run and shared stage of a study stands."""

from collections import Counter

from rich.table import Column, Table
from rich.text import Text

from ablations.console import console, plain_table, printable
from ablations.errors import InputError
from ablations.launchers.queue import (
    QueuedJob,
    SharedStage,
    States,
    read_queue,
    read_shared_stages,
    run_states,
    stage_states,
)
from ablations.store.records import read_record
from ablations.store.result import Progress
from ablations.store.state import RunState
from ablations.store.study import Study
from ablations.studies.looks import as_far_as_needed

UNTROUBLED = {"finished": "green", "running": "cyan", "missing": "dim", "queued": "dim", "waiting": "dim"}
STYLES = UNTROUBLED | {"interrupted": "yellow"}


def read_progress(state: RunState) -> tuple[str, str]:
    """The stage and the step that a run last reported."""
    path = state.folder / "progress.json"
    if not path.exists():
        return "", ""
    try:
        progress = read_record(path, Progress)
        return printable(progress.stage), f"{progress.step:,}/{progress.steps:,}"
    except InputError:
        return "unknown", ""


def show_status(study: Study) -> None:
    queue, planned, study = read_queue(study), len(study.runs), as_far_as_needed(study)
    runs, stages = run_states(study, queue), stage_states(study, queue)
    unfinished = {name for name, (state, _) in runs.items() if state.status != "finished"}
    shared = [stage for stage in read_shared_stages(study) if unfinished.intersection(stage.runs)]

    counts = Counter(state.status for state, _ in runs.values())
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no runs"
    if spared := planned - len(study.runs):
        tally += f"; plan.looks has not called for {spared:,} more"
    console.print(printable(f"{study.name}: {tally}"), style="bold")
    console.print(printable(str(study.folder)), end="\n\n", style="dim")
    if shared:
        console.print(stage_table(shared, stages), "", soft_wrap=False)
    console.print(run_table(study, runs), soft_wrap=False)
    for stage in shared:
        show_trouble(printable(stage.title), *stages[stage.folder_name])
    for run in study.runs:
        show_trouble(run.title, *runs[run.folder_name])


def stage_table(shared: list[SharedStage], states: States) -> Table:
    table = plain_table(
        "Shared stage", Column("Runs", justify="right"), "State", Column("Step", justify="right"), "Job"
    )
    for stage in shared:
        state, job = states[stage.folder_name]
        _, step = read_progress(state)
        table.add_row(printable(stage.title), str(len(stage.runs)), status_text(state), step, job_text(job))
    return table


def run_table(study: Study, states: States) -> Table:
    grouped, queued = any(run.group for run in study.runs), any(job for _, job in states.values())
    table = plain_table(
        *(["Group", "Arm"] if grouped else ["Arm"]),
        Column("Seed", justify="right"),
        "State",
        "Stage",
        Column("Step", justify="right"),
        *(["Job"] if queued else []),
    )
    for run in study.runs:
        state, job = states[run.folder_name]
        where = map(printable, [run.group, run.label] if grouped else [run.label])
        last = [job_text(job)] if queued else []
        table.add_row(*where, str(run.seed), status_text(state), *read_progress(state), *last)
    return table


def status_text(state: RunState) -> Text:
    return Text(state.status, STYLES.get(state.status, "red"))


def job_text(job: QueuedJob | None) -> str:
    return printable(f"{job.id} {job.state}") if job else ""


def show_trouble(title: str, state: RunState, job: QueuedJob | None) -> None:
    if state.status in UNTROUBLED:
        return
    console.print(f"\n{title}: {state.status}", style=STYLES.get(state.status, "red"))
    console.print(printable(f"  {state.cause or 'no cause was recorded'}"))
    if state.result and state.result.log:
        console.print(printable(f"  log: {state.folder / state.result.log}"))
    if job and job.log.exists():
        console.print(printable(f"  log of job {job.id}: {job.log}"))
