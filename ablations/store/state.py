"""What has become of a run, read from its folder."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ablations.errors import InputError
from ablations.store.folders import is_held
from ablations.store.result import Result, read_result


@dataclass(frozen=True)
class RunState:
    folder: Path
    status: str  # a stored status, or missing, interrupted or unreadable
    cause: str = ""
    result: Result | None = None


def read_state(folder: Path) -> RunState:
    """Never raises for a bad file: one run must not hide the others."""
    try:
        result = read_result(folder)
        if result and result.status == "running" and not is_held(folder):
            result = read_result(folder)  # it may have ended since the first look
            if result and result.status == "running":
                cause = "its process ended; the same command resumes it"
                return RunState(folder, "interrupted", cause, result)
    except InputError as error:
        return RunState(folder, "unreadable", str(error))
    if result is None:
        return RunState(folder, "missing", "has not started")
    return RunState(folder, result.status, result.cause, result)


def tally(states: Iterable[RunState]) -> str:
    counts = Counter(state.status for state in states)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no runs"
