"""`arms status`: where each run and shared stage of a study stands."""

import time
from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from ablations.console import console, print_columns, printable
from ablations.errors import InputError
from ablations.launchers.queue import (
    Queue,
    QueuedJob,
    States,
    job_log,
    last_words,
    read_queue,
    read_shared_stages,
    read_submissions,
    run_states,
    stage_states,
)
from ablations.launchers.waiting import cancel_command, pending_reasons
from ablations.store.result import Progress, read_progress
from ablations.store.state import RunState, tally
from ablations.store.study import UNTUNED, PlannedRun, Study, Trial, load_study
from ablations.studies.looks import as_far_as_needed

UNDER_WAY = ("running", "queued", "waiting")
UNTROUBLED = {"finished": "green", "running": "cyan"} | dict.fromkeys(
    ["missing", "queued", "waiting", "awaits tuning"], "dim"
)
STYLES = UNTROUBLED | {"interrupted": "yellow"}
NUMBERS = ("Seed", "Runs", "Step", "Loss", "Score", "Time", "Left")


class Row(NamedTuple):
    names: dict[str, str]  # the columns that say what it is
    cells: dict[str, str]
    remark: str = ""  # after its job, in place of any progress


def show_status(study: Study) -> bool:
    """Print the status, and return whether any of the study is still under way."""
    queue, planned, study = read_queue(study), len(study.runs), as_far_as_needed(study)
    states, stages = run_states(study, queue), stage_states(study, queue)
    for name, (state, job) in states.items():
        states[name] = (replace(state, status="awaits tuning") if name.startswith(UNTUNED) else state), job
    progress = {name: progress_of(state) for name, (state, _) in (states | stages).items()}
    unfinished = {name for name, (state, _) in states.items() if state.status != "finished"}
    shared = [stage for stage in read_shared_stages(study) if unfinished.intersection(stage.runs)]
    # A diverged pilot has done its job.
    pilots = [
        one for one in study.pilots() if states[one.folder_name][0].status not in ("finished", "diverged")
    ]

    def tally_of(runs: list[PlannedRun]) -> str:
        return tally(states[name][0] for name in dict.fromkeys(run.folder_name for run in runs))

    def row_of(run: PlannedRun, kind: str) -> Row:
        names, name = place_of(study, run.group) | {kind: run.label}, run.folder_name
        return job_row(names, {"Seed": str(run.seed)}, *states[name], progress[name])

    headline = tally_of(study.runs)
    if spared := planned - len(study.runs):
        headline += f"; plan.looks has not called for {spared:,} more"
    if study.searches:
        headline += f"; pilots: {tally_of(study.pilots())}"
    console.print(printable(f"{study.name}: {headline}"), style="bold", soft_wrap=False)
    console.print(printable(str(study.folder)), style="dim")
    print_rows(search_rows(study, states))
    print_rows(
        [
            job_row({"Shared stage": one.title}, {"Runs": str(len(one.runs))}, *stages[name], progress[name])
            for one in shared
            for name in [one.folder_name]
        ]
    )
    print_rows([row_of(run, "Pilot") for run in pilots])
    order = {
        place: index for index, place in enumerate(dict.fromkeys((r.group, r.label) for r in study.runs))
    }
    print_rows(
        [row_of(run, "Arm") for run in sorted(study.runs, key=lambda run: order[run.group, run.label])]
    )
    if metrics := dict.fromkeys(own.metric for own in progress.values() if own and own.score is not None):
        console.print(f"\nScore is the latest {printable(' or '.join(metrics))}.", style="dim")
    for line in filter(None, [time_left(study, states, progress), *pending_reasons(own_jobs(study, queue))]):
        console.print(line, style="red" if "never" in line else None, soft_wrap=False)
    for stage in shared:
        show_trouble(printable(stage.title), *stages[stage.folder_name])
    for run in pilots + study.runs:
        show_trouble(run.title, *states[run.folder_name])
    show_follow_up(study, queue)
    return bool(queue) or any(state.status in UNDER_WAY for state, _ in (states | stages).values())


def watch(study: Study, seconds: float) -> None:
    """Show the status anew until nothing has been under way for two looks: a wave may just have ended."""
    idle = 0
    while True:
        with console:  # drawn at once, so that it does not flicker
            console.clear()
            idle = 0 if show_status(load_study(study.folder)) else idle + 1
        if idle == 2:
            return
        time.sleep(seconds)


def progress_of(state: RunState) -> Progress | None:
    """What a run last reported. Once it has finished, its result has the exact figures."""
    try:
        progress = read_progress(state.folder)
    except InputError:
        return Progress("unknown", 0, 0)
    if state.status == "finished" and state.result and state.result.stages:
        last, seconds = state.result.stages[-1], state.result.costs.get("train_seconds")
        progress = progress or Progress(last.name, last.steps, last.steps)
        metric = last.chosen_by or progress.metric
        return replace(
            progress, score=last.scores.get(metric), metric=metric, seconds=seconds, seconds_left=None
        )
    return progress


def job_row(
    names: dict[str, str], first: dict[str, str], state: RunState, job: QueuedJob | None, now: Progress | None
) -> Row:
    cells = first | {"State": state.status, "Job": job.id if job else ""}
    if now:
        stages = state.result.config.get("task", {}).get("stages", ()) if state.result else ()
        cells |= {
            "Stage": "" if len(stages) == 1 else now.stage,
            "Step": f"{now.step:,}/{now.steps:,}" if now.steps else "",
            "Loss": figure(now.loss),
            "Score": figure(now.score),
            "Time": duration(now.seconds),
            "Left": duration(now.seconds_left) if state.status in UNDER_WAY else "",
        }
    return Row(names, cells, job.state if job and not now and state.status == "queued" else "")


def figure(value: float | None) -> str:
    return (
        "" if value is None else f"{value:z.3f}" if 1e-3 <= abs(value) < 100 or not value else f"{value:.3g}"
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02}"
        if minutes >= 60
        else f"{minutes}m{rest:02}"
        if minutes
        else f"{rest}s"
    )


def time_left(study: Study, states: States, progress: dict[str, Progress | None]) -> str:
    """The training that remains, once it is known of each arm. A run that has not begun is like its arm's."""
    totals, left = defaultdict(list), {}
    for run in study.runs:
        now, status = progress[run.folder_name], states[run.folder_name][0].status
        if now and now.seconds is not None and (now.seconds_left is not None or status == "finished"):
            totals[run.group, run.label].append(now.seconds + (now.seconds_left or 0))
        if status in (*UNDER_WAY, "missing", "awaits tuning"):
            left[run.folder_name] = run, now.seconds_left if now else None
    if not left or any(own is None and not totals[run.group, run.label] for run, own in left.values()):
        return ""
    seconds = sum(median(totals[run.group, run.label]) if own is None else own for run, own in left.values())
    return f"About {duration(seconds)} of training is left, summed over {len(left):,} unfinished."


def own_jobs(study: Study, queue: Queue | None) -> Queue:
    ids = set(read_submissions(study.folder).jobs.values())
    return {job: state for job, state in (queue or {}).items() if job in ids}


def show_follow_up(study: Study, queue: Queue | None) -> None:
    record = read_submissions(study.folder)
    job, stall = record.follow_up, record.stall
    if queue is None:
        console.print("\nsqueue does not answer, so the jobs' states are not known.", style="yellow")
    elif job in queue:
        console.print(f"\nJob {job}, {queue[job]}, submits the rest and writes the report.")
        console.print(f"To end the study: {cancel_command(study)}")
    elif stall or job:
        cause = stall or f"Its follow-up job {job} ended early{last_words(job_log(study.folder, job))}."
        console.print(f"\nThe study does not go on by itself. {printable(cause)}", style="yellow")
        console.print("Unless its command is still running, repeat it:")
        console.print(printable(f"  {study.command}"))


def place_of(study: Study, group: str) -> dict[str, str]:
    """The columns that say which question a row belongs to."""
    question = next(question for question in study.plan.questions if question.group == group)
    return {name: text for name, text in {"Group": question.by, "Rung": question.rung}.items() if text}


def trial_text(trial: Trial, states: States) -> str:
    """A trial's value, and its state unless it has finished.

    Its pilots' records tell, since the study's is written only between waves.
    """
    ended = trial.pilots and all(states[name][0].status == "finished" for name in trial.pilots)
    return f"{trial.value:.3g}" + ("" if ended else f" ({trial.status})")


def search_rows(study: Study, states: States) -> list[Row]:
    rows = []
    for search in study.searches:
        trials = sorted(search.trials, key=lambda trial: trial.value)
        if search.chosen is not None:
            chosen = f"{search.chosen:.3g}" + " (at an edge)" * search.at_edge
        else:
            chosen = "not yet" if any(one.status == "pending" for one in trials) else "none: all diverged"
        cells = {
            "Chosen": chosen,
            f"{study.plan.tune} tried": ", ".join(trial_text(t, states) for t in trials),
        }
        rows.append(Row(place_of(study, search.group) | {"Arm": search.label}, cells))
    return rows


def print_rows(rows: list[Row]) -> None:
    """Print the columns that any row fills."""
    if not rows:
        return
    titles = max((row.names | row.cells for row in rows), key=len)
    header = [title for title in titles if any((row.names | row.cells).get(title) for row in rows)]
    table = []
    for row in rows:
        cells = [printable((row.names | row.cells).get(title, "")) for title in header]
        table.append(
            [*cells[: header.index("Job")], f"{row.cells['Job']} {row.remark}"] if row.remark else cells
        )

    def style_of(title: str, cell: str) -> str:
        return STYLES.get(cell, "red") if title == "State" else ""

    print_columns(header, table, len(rows[0].names) - 1, set(header) - set(NUMBERS), style_of)


def show_trouble(title: str, state: RunState, job: QueuedJob | None) -> None:
    if state.status in UNTROUBLED:
        return
    console.print(f"\n{title}: {state.status}", style=STYLES.get(state.status, "red"))
    console.print(printable(f"  {state.cause or 'no cause was recorded'}"))
    if state.result and state.result.log:
        console.print(printable(f"  log: {state.folder / state.result.log}"))
    if job and job.log.exists():
        console.print(printable(f"  log of job {job.id}: {job.log}"))
