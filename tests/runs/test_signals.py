"""A signal at any moment stops the study."""

import signal
from contextlib import suppress

import pytest

from ablations.runs import runner
from ablations.studies import checks
from tests.commands import result_of, run_folders, train
from tests.runs.quick import SYNTHETIC

STUDY = ("-m", *SYNTHETIC, "seed=0,1", "parallel=1")


def just_signal(number):
    signal.raise_signal(number)


def swallow(number):
    """As Python does in a finaliser."""
    with suppress(BaseException):
        signal.raise_signal(number)


def signal_and_fail(number):
    swallow(number)
    raise OSError("interrupted system call")


@pytest.mark.parametrize(
    ("module", "moment", "act", "number", "statuses"),
    [
        (runner, "finish", just_signal, signal.SIGTERM, ["finished"]),
        (runner, "finish", just_signal, signal.SIGINT, ["finished"]),
        (runner, "trained_module", signal_and_fail, signal.SIGTERM, ["failed"]),
        (checks, "show_costs", swallow, signal.SIGTERM, []),
        (checks, "build_arm", signal_and_fail, signal.SIGTERM, []),
    ],
)
def test_no_further_run_begins(tmp_path, monkeypatch, module, moment, act, number, statuses):
    real, handler = getattr(module, moment), signal.getsignal(number)
    monkeypatch.setattr(module, moment, lambda *arguments: act(number) or real(*arguments))
    monkeypatch.setattr("ablations.reports.write_report", lambda study: None)  # for speed
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(tmp_path, *STUDY)
    assert [result_of(run)["status"] for run in run_folders(tmp_path)] == statuses
    assert signal.getsignal(number) == handler
