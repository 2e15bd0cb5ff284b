"""Runs that wait for a shared stage, which fails or is cancelled."""

import re

import pytest

from ablations.store.study import find_study
from tests.commands import refusal
from tests.slurm.cluster import (
    HELD,
    SHARING,
    TWO_RANKS,
    ask,
    described,
    launch,
    runs_of,
    stages_of,
    status_of,
)

pytestmark = pytest.mark.slurm


def test_a_failure_on_a_stages_second_rank_fails_its_runs_and_fresh_starts_it_over(tmp_path, capsys):
    study = (*SHARING, "attn=faulty", TWO_RANKS)
    assert "2 of 2 runs did not finish" in refusal(launch, tmp_path, *study)
    (stage,) = stages_of(tmp_path)
    assert [described(one)["JobState"] for one in (stage, *runs_of(tmp_path))] == [
        "FAILED",
        *["CANCELLED"] * 2,
    ]
    cause = "It needs pretrain of faulty, seed 0, which failed: ArithmeticError: the second rank broke"
    status, log = status_of(tmp_path, capsys), stage.folder / "error-rank1.log"
    assert status.count(cause) == 2 and str(log) in status and str(stage.job_log) in status
    assert re.search(r"faulty \S+ 0 failed", status) and "planted.py" in log.read_text()
    assert cause in (find_study(tmp_path).folder / "report.html").read_text()

    def look_and_cancel():
        assert stages_of(tmp_path)[0].job != stage.job and not stage.folder.exists()
        ask("scancel", "--user=root")

    refusal(lambda: launch(tmp_path, *study, HELD, "fresh=true", meanwhile=look_and_cancel))
    assert list(tmp_path.glob(f"replaced/*/{stage.folder.name}/error-rank1.log"))


def test_runs_wait_for_every_learning_rate_and_leave_the_queue_when_one_is_cancelled(tmp_path, capsys):
    def look_and_cancel():
        first, second = (stage.job for stage in stages_of(tmp_path))
        for run in runs_of(tmp_path):
            assert re.findall(r"afterok:(\d+)", described(run)["Dependency"]) == [first, second]
        ask("scontrol", "release", ",".join(run.job for run in runs_of(tmp_path)))
        row = f"pretrain lr=0.001 of mean, seed 0 2 queued {first} pending (JobHeldUser)"
        assert row in status_of(tmp_path, capsys)
        ask("scancel", first, second)

    with pytest.raises(SystemExit, match="2 of 2 runs did not finish"):
        launch(tmp_path, *SHARING, "attn=mean", "pretrain.lr=[1e-3,2e-3]", HELD, meanwhile=look_and_cancel)
    cause = "It needs pretrain lr=0.001 of mean, seed 0, which was stopped"
    assert status_of(tmp_path, capsys).count(cause) == 2


def test_the_limit_on_parallel_jobs_holds_over_all_arrays(tmp_path):
    def look_and_cancel():
        first, second = stages_of(tmp_path)
        runs = list(map(described, runs_of(tmp_path)))
        assert {run["ArrayTaskThrottle"] for run in runs} == {"1"}
        assert described(first)["Dependency"] == "(null)"
        assert re.findall(r"afterany:(\d+)", described(second)["Dependency"]) == [first.job]
        ahead = re.findall(r"afterany:(\d+)", runs[-1]["Dependency"])
        assert ahead == [first.job, second.job, runs[0]["ArrayJobId"]]
        ask("scancel", "--user=root")

    with pytest.raises(SystemExit, match="4 of 4 runs did not finish"):
        limit = "hydra.launcher.array_parallelism=1"
        launch(tmp_path, *SHARING, "attn=mean", "seed=0,1", limit, HELD, meanwhile=look_and_cancel)
