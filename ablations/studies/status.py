"""`arms status`: where each run and shared stage of a study stands."""

from collections import Counter
from dataclasses import replace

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
from ablations.store.study import UNTUNED, PlannedRun, Study, Trial
from ablations.studies.looks import as_far_as_needed

UNTROUBLED = {"finished": "green", "running": "cyan"} | dict.fromkeys(
    ["missing", "queued", "waiting", "awaits tuning"], "dim"
)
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
    states, stages = run_states(study, queue), stage_states(study, queue)
    for name, (state, job) in states.items():
        states[name] = (replace(state, status="awaits tuning") if name.startswith(UNTUNED) else state), job
    unfinished = {name for name, (state, _) in states.items() if state.status != "finished"}
    shared = [stage for stage in read_shared_stages(study) if unfinished.intersection(stage.runs)]
    # A diverged pilot has done its job.
    pilots = [
        one for one in study.pilots() if states[one.folder_name][0].status not in ("finished", "diverged")
    ]

    headline = tally(study.runs, states)
    if spared := planned - len(study.runs):
        headline += f"; plan.looks has not called for {spared:,} more"
    if study.searches:
        headline += f"; pilots: {tally(study.pilots(), states)}"
    console.print(printable(f"{study.name}: {headline}"), style="bold")
    console.print(printable(str(study.folder)), end="\n\n", style="dim")
    if study.searches:
        console.print(search_table(study, states), "", soft_wrap=False)
    if shared:
        console.print(stage_table(shared, stages), "", soft_wrap=False)
    if pilots:
        console.print(run_table(study, pilots, states, "Pilot"), "", soft_wrap=False)
    console.print(run_table(study, study.runs, states, "Arm"), soft_wrap=False)
    for stage in shared:
        show_trouble(printable(stage.title), *stages[stage.folder_name])
    for run in pilots + study.runs:
        show_trouble(run.title, *states[run.folder_name])


def tally(runs: list[PlannedRun], states: States) -> str:
    counts = Counter(states[name][0].status for name in dict.fromkeys(run.folder_name for run in runs))
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no runs"


def place_of(study: Study, group: str) -> dict[str, str]:
    """The columns that say which question a row belongs to."""
    question = next(question for question in study.plan.questions if question.group == group)
    return {
        name: printable(text) for name, text in {"Group": question.by, "Rung": question.rung}.items() if text
    }


def trial_text(trial: Trial, states: States) -> str:
    """A trial's value, and its state unless it has finished.

    Its pilots' records tell, since the study's is written only between waves.
    """
    ended = trial.pilots and all(states[name][0].status == "finished" for name in trial.pilots)
    return f"{trial.value:.3g}" + ("" if ended else f" ({trial.status})")


def search_table(study: Study, states: States) -> Table:
    table = plain_table(
        *place_of(study, study.searches[0].group), "Arm", printable(f"{study.plan.tune} tried"), "Chosen"
    )
    for search in study.searches:
        trials = sorted(search.trials, key=lambda trial: trial.value)
        tried = ", ".join(trial_text(trial, states) for trial in trials)
        if search.chosen is not None:
            chosen = f"{search.chosen:.3g}" + " (at an edge)" * search.at_edge
        else:
            chosen = "not yet" if any(one.status == "pending" for one in trials) else "none: all diverged"
        table.add_row(*place_of(study, search.group).values(), printable(search.label), tried, chosen)
    return table


def stage_table(shared: list[SharedStage], states: States) -> Table:
    table = plain_table(
        "Shared stage", Column("Runs", justify="right"), "State", Column("Step", justify="right"), "Job"
    )
    for stage in shared:
        state, job = states[stage.folder_name]
        _, step = read_progress(state)
        table.add_row(printable(stage.title), str(len(stage.runs)), status_text(state), step, job_text(job))
    return table


def run_table(study: Study, runs: list[PlannedRun], states: States, kind: str) -> Table:
    queued = any(states[run.folder_name][1] for run in runs)
    table = plain_table(
        *(place_of(study, runs[0].group) if runs else ()),
        kind,
        Column("Seed", justify="right"),
        "State",
        "Stage",
        Column("Step", justify="right"),
        *(["Job"] if queued else []),
    )
    for run in runs:
        state, job = states[run.folder_name]
        where, last = (
            [*place_of(study, run.group).values(), printable(run.label)],
            [job_text(job)] if queued else [],
        )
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
