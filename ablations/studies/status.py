"""`arms status`: where each run and shared stage of a study stands."""

import time
from collections import defaultdict
from dataclasses import replace
from statistics import median

from ablations.console import console, print_rows, printable, say
from ablations.errors import InputError
from ablations.launchers.queue import cancel_command, explain_pending, job_log, read_queue
from ablations.launchers.states import UNDER_WAY, JobState, StudyState, last_words
from ablations.store.result import Progress, count_statuses, read_progress
from ablations.store.study import PlannedRun, Search, Study, load_study
from ablations.studies.pairing import as_far_as_needed

NOT_BEGUN = ("missing", "queued", "waiting", "awaits tuning")
UNTROUBLED = {"finished": "green", "running": "cyan"} | dict.fromkeys(NOT_BEGUN, "dim")
STYLES = UNTROUBLED | {"interrupted": "yellow"}
NUMBERS = {"Seed", "Runs", "Step", "Loss", "Score", "Time", "Left"}

Row = dict[str, str]  # by the title of the column


def show_status(study: Study) -> bool:
    """Print the status, and return whether any of the study is still under way."""
    queue, planned, study = read_queue(study.folder), len(study.runs), as_far_as_needed(study)
    found = StudyState(study, queue)
    states = found.runs | found.stages
    progress = {name: progress_of(state) for name, state in states.items()}
    unfinished = {name for name, state in found.runs.items() if state.status != "finished"}
    shared = [stage for stage in found.shared if unfinished.intersection(stage.runs)]
    # A diverged trial has done its job.
    trials = [
        run for run in study.trial_runs() if states[run.folder_name].status not in ("finished", "diverged")
    ]

    def totals(runs: list[PlannedRun]) -> str:
        return count_statuses(states[name] for name in dict.fromkeys(run.folder_name for run in runs))

    def row(name: str, first: Row) -> Row:
        return first | state_cells(states[name], progress[name])

    def run_row(kind: str, run: PlannedRun) -> Row:
        return row(run.folder_name, group_cells(study, run.group) | {kind: run.label, "Seed": str(run.seed)})

    headline = totals(study.runs)
    if spared := planned - len(study.runs):
        headline += f"; plan.looks has not called for {spared:,} more"
    if study.searches:
        headline += f"; tuning trials: {totals(study.trial_runs())}"
    console.print(printable(f"{study.name}: {headline}"), style="bold", soft_wrap=False)
    say(printable(str(study.folder)), "dim")
    show_rows("Arm", [search_row(study, search, states) for search in study.searches])
    rows = [row(one.folder_name, {"Shared stage": one.title, "Runs": str(len(one.runs))}) for one in shared]
    show_rows("Shared stage", rows)
    show_rows("Trial", [run_row("Trial", run) for run in trials])
    by_arm = (run for group in study.arms().values() for runs in group.values() for run in runs)
    show_rows("Arm", [run_row("Arm", run) for run in by_arm])
    if metrics := dict.fromkeys(now.metric for now in progress.values() if now and now.score is not None):
        say(f"\nScore is the latest {printable(' or '.join(metrics))}.", "dim")
    show_time_left(study, states, progress)
    ours = set(found.record.jobs.values())
    explain_pending([state for job, state in (queue or {}).items() if job in ours])
    for stage in shared:
        show_trouble(stage.title, states[stage.folder_name])
    for run in trials + study.runs:
        show_trouble(run.title, states[run.folder_name])
    show_follow_up(found)
    return bool(queue) or any(state.status in UNDER_WAY for state in states.values())


def watch(study: Study, seconds: float) -> None:
    """Show the status anew until nothing has been under way twice in a row: a wave may just have ended."""
    idle = 0
    while True:
        with console:  # drawn at once, so that it does not flicker
            console.clear()
            idle = 0 if show_status(load_study(study.folder)) else idle + 1
        if idle == 2:
            return
        time.sleep(seconds)


def progress_of(state: JobState) -> Progress | None:
    """What a run last reported. Once it has finished, its result has the exact figures."""
    try:
        now = read_progress(state.folder)
    except InputError:
        return Progress("unknown", 0, 0)
    if not (state.status == "finished" and state.result and state.result.stages):
        return now
    last, seconds = state.result.stages[-1], state.result.costs.get("train_seconds")
    now = now or Progress(last.name, last.steps, last.steps)
    metric = last.chosen_by or now.metric
    return replace(now, score=last.scores.get(metric), metric=metric, seconds=seconds, seconds_left=None)


def group_cells(study: Study, group: str) -> Row:
    question = next(question for question in study.plan.questions if question.group == group)
    return {"Group": question.by, "Rung": question.rung or ""}


def state_cells(state: JobState, now: Progress | None) -> Row:
    if not now:
        remark = f" {state.in_queue}" if state.status == "queued" else ""
        return {"State": state.status, "Job": state.job + remark}
    stages = state.result.config.get("task", {}).get("stages", ()) if state.result else ()
    return {
        "State": state.status,
        "Job": state.job,
        "Stage": "" if len(stages) == 1 else now.stage,
        "Step": f"{now.step:,}/{now.steps:,}" if now.steps else "",
        "Loss": figure(now.loss),
        "Score": figure(now.score),
        "Time": duration(now.seconds),
        "Left": duration(now.seconds_left) if state.status in UNDER_WAY else "",
    }


def search_row(study: Study, search: Search, states: dict[str, JobState]) -> Row:
    chosen = "not yet" if any(one.status == "pending" for one in search.trials) else "none: all diverged"
    if search.chosen is not None:
        chosen = f"{search.chosen:.3g}" + " (at an edge)" * search.at_edge
    tried = []
    for trial in sorted(search.trials, key=lambda trial: trial.value):
        # Its runs' records tell, since the study's is written only between waves.
        ended = trial.folders and all(states[name].status == "finished" for name in trial.folders)
        tried.append(f"{trial.value:.3g}" + ("" if ended else f" ({trial.status})"))
    cells = {"Arm": search.label, "Chosen": chosen, f"{study.plan.tune} tried": ", ".join(tried)}
    return group_cells(study, search.group) | cells


def show_rows(name: str, rows: list[Row]) -> None:
    """The column `name` has the long names."""
    left = {title for row in rows for title in row} - NUMBERS
    print_rows(rows, name, left, lambda title, cell: STYLES.get(cell, "red") if title == "State" else "")


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:z.3f}" if 1e-3 <= abs(value) < 100 or not value else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}"
    return f"{minutes}m{rest:02}" if minutes else f"{rest}s"


def show_time_left(study: Study, states: dict[str, JobState], progress: dict[str, Progress | None]) -> None:
    """The training that remains, once it is known of each arm. A run that has not begun is like its arm's."""
    totals, left = defaultdict[tuple, list[float]](list), {}
    for run in study.runs:
        now, status = progress[run.folder_name], states[run.folder_name].status
        alike = totals[run.group, run.label]
        if now and now.seconds is not None and (now.seconds_left is not None or status == "finished"):
            alike.append(now.seconds + (now.seconds_left or 0))
        if status in ("running", *NOT_BEGUN):
            left[run.folder_name] = alike if not now or now.seconds_left is None else [now.seconds_left]
    if left and all(left.values()):
        seconds = duration(sum(map(median, left.values())))
        say(f"About {seconds} of training is left, summed over {len(left):,} unfinished.")


def show_trouble(title: str, state: JobState) -> None:
    if state.status not in UNTROUBLED:
        say(f"\n{printable(title)}: {state.status}", STYLES.get(state.status, "red"))
        say(printable(f"  {state.cause or 'no cause was recorded'}"))
        if state.result and state.result.log:
            say(printable(f"  log: {state.folder / state.result.log}"))
        if state.job_log:
            say(printable(f"  log of job {state.job}: {state.job_log}"))


def show_follow_up(found: StudyState) -> None:
    folder, job, stall = found.study.folder, found.record.follow_up, found.record.stall
    if found.queue is None:
        say("\nsqueue does not answer, so the jobs' states are not known.", "yellow")
    elif job in found.queue:
        say(f"\nJob {job}, {found.queue[job]}, submits the rest and writes the report.")
        say(f"To end the study: {cancel_command(folder)}")
    elif stall or job:
        cause = stall or f"Its follow-up job {job} ended early{last_words(job_log(folder, job))}."
        say(f"\nThe study does not go on by itself. {printable(cause)}", "yellow")
        say(f"Unless its command is still running, repeat it:\n  {printable(found.study.command)}")
