"""A new cluster's first commands, and its limits."""

import os
import re
import shutil
from pathlib import Path

import pytest

from ablations.launchers.queue import read_submissions
from ablations.store.study import find_study
from tests.commands import arms, refusal
from tests.slurm.cluster import (
    HELD,
    ON_SLURM,
    TINY,
    ask,
    await_empty_queue,
    launch,
    queued,
    runs_of,
    status_of,
    until,
)

pytestmark = pytest.mark.slurm

# A site's rules, in front of the real sbatch.
SBATCH = r"""#!/bin/bash
[[ -e $0.denied ]] && echo "sbatch: error: Access denied" >&2 && exit 1
array=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
if (( $(squeue -hr -t pending,running | wc -l) + ${array:-0} + 1 > 3 )); then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
fi
exec %s "$@"
"""


def test_a_timing_job_measures_and_a_cap_then_submits_nothing(tmp_path, capsys):
    study = (*TINY, "attn=full", "seed=0,1")
    arms("check", "--pilot", *study, ON_SLURM, f"out={tmp_path}")
    output = " ".join(capsys.readouterr().out.split())
    assert all(f"{name} passed" in output for name in ("Jobs", "Locks", "Attention"))
    assert [path.name for path in tmp_path.iterdir()] == ["timings"]

    jobs = ask("squeue", "--states=all", "--format=%i")
    assert "plan.max_gpu_hours" in refusal(launch, tmp_path, *study, "plan.max_gpu_hours=1e-9")
    output = capsys.readouterr().out
    assert "measured 1 of 1 arms" in output and "assumes" not in output
    assert ask("squeue", "--states=all", "--format=%i") == jobs


@pytest.fixture
def short_arrays():
    config = Path(os.environ["SLURM_CONF"])
    usual = config.read_text()
    config.write_text(f"{usual}MaxArraySize=2\n")
    ask("scontrol", "reconfigure")
    yield
    config.write_text(usual)
    ask("scontrol", "reconfigure")


def test_a_study_outgrows_an_array_and_jobs_that_die_at_once_say_why(
    tmp_path, short_arrays, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_SERVICE", "a socket")  # of this node, so no job may get it
    broken = "hydra.launcher.setup=['printenv WANDB_SERVICE && exit', 'module load cuda || exit']"
    assert "3 of 3 runs did not finish" in refusal(launch, tmp_path, *TINY, "attn=none", "seed=0,1,2", broken)
    assert len({run.job.partition("_")[0] for run in runs_of(tmp_path)}) == 2
    assert status_of(tmp_path, capsys).count("module: command not found") == 3
    assert os.environ["WANDB_SERVICE"] == "a socket"


def test_a_job_that_can_never_start_says_why(tmp_path, capsys):
    launch(tmp_path, *TINY, "attn=none", "hydra.launcher.partition=brief", "detach=true")
    until(lambda: "lower hydra.launcher.timeout_min" in status_of(tmp_path, capsys))


def test_a_study_over_the_limit_goes_in_by_parts_until_no_job_may_submit(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "sbatch").write_text(SBATCH % shutil.which("sbatch"))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    launch(out := tmp_path / "runs", *TINY, "attn=none", "seed=range(6)", HELD, "detach=true")
    first = read_submissions(folder := find_study(out).folder)
    part = [run.job for run in runs_of(out)[:2]]  # a third has made room for the follow-up job
    assert sorted(queued()) == sorted([*part, first.follow_up])

    ask("scancel", *part)
    until(lambda: read_submissions(folder) != first and first.follow_up not in queued())
    *earlier, third = (run.job for run in runs_of(out)[:3])  # the running follow-up job took a place too
    assert earlier == part and sorted(queued()) == sorted([third, read_submissions(folder).follow_up])

    script.with_suffix(".denied").touch()
    ask("scancel", third)
    await_empty_queue()
    status = status_of(out, capsys)
    assert re.search(r"does not go on by itself.*Access denied.*repeat it: .* -m .*detach=true", status)
