"""What reaches SLURM, and what a study does while its jobs wait."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ablations.import_paths import LINKED
from ablations.runs.provenance import code_fingerprint, digest_files
from ablations.store.study import find_study
from ablations.task import Task
from tests.commands import ROOT, arms, refusal, wait_for
from tests.slurm.cluster import HELD, ON_SLURM, SMALL, ask, described, has_jobs, launch, runs_of

pytestmark = pytest.mark.slurm


def test_a_job_array_runs_the_code_and_config_of_its_submission(tmp_path, capsys):
    project, out = tmp_path / "a project", tmp_path / "the runs"
    for folder in ("ablations", *LINKED):
        shutil.copytree(
            ROOT / folder, project / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(ROOT / "train.py", project)
    (project / "models/novelty.py").write_text("# Tells this copy from the installed project.\n")
    submitted = digest_files(project, python_files(project))
    own = shutil.copy(ROOT / "tests/outside/mine.py", project)
    study = (
        "sweep=abc",
        "seed=0",
        "attn=less,mixer",
        "attn.module=mine.Gated",
        *SMALL,
        f"out={out}",
        ON_SLURM,
        HELD,
    )
    command = [sys.executable, "train.py", "-m", *study]
    submitter = subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    wait_for(lambda: has_jobs(out), submitter)

    arms("status", out)
    status = capsys.readouterr().out
    assert "abc: 2 queued" in status
    assert re.search(r"Gated +0 +queued +\d+_1 pending \(JobHeldUser\)", status)

    (project / "models/__init__.py").write_text("raise SystemExit('edited after the submission')\n")
    Path(own).write_text("raise SystemExit('edited after the submission')\n")
    (project / "conf/task/spectral.yaml").write_text("edited: [\n")
    ask("scontrol", "release", ",".join(job.id for _, job in runs_of(out)))
    output = submitter.communicate()[0]
    assert submitter.returncode == 0, output
    for state, job in runs_of(out):
        assert (state.status, described(job)["JobState"]) == ("finished", "COMPLETED")
        assert state.result.fingerprints.code == [submitted] != [code_fingerprint(Task)]
    assert len({described(job)["ArrayJobId"] for _, job in runs_of(out)}) == 1
    report = json.loads((find_study(out).folder / "report.json").read_text())
    assert [(row["arm"], row["n"]) for row in report["comparisons"]] == [("Gated", 1)]


def python_files(project):
    return [path for name in ("", *LINKED) for path in (project / "ablations" / name).rglob("*.py")]


def test_after_ctrl_c_the_same_command_waits_and_submits_only_what_was_lost(tmp_path, monkeypatch, capsys):
    def ctrl_c(seconds):
        raise KeyboardInterrupt  # a shell that starts the tests in the background has them ignore SIGINT

    def interrupted(*overrides):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(
                "ablations.launchers.waiting.time", SimpleNamespace(**vars(time) | {"sleep": ctrl_c})
            )
            launch(tmp_path, ON_SLURM, HELD, *overrides)
        return capsys.readouterr().out

    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")  # it must not hide the study's jobs
    assert "The jobs go on" in interrupted()
    assert "already in the queue (1)" in interrupted()
    monkeypatch.delenv("SQUEUE_PARTITION")
    ((_, job),) = runs_of(tmp_path)
    assert ask("squeue", "--noheader", "--format=%i").split() == [job.id]

    message = refusal(launch, tmp_path, ON_SLURM, "fresh=true")
    ask(*message.partition("First: ")[2].split())
    arms("status", tmp_path)
    assert "its job ended before the run began" in capsys.readouterr().out
    interrupted()
    ((_, second),) = runs_of(tmp_path)
    assert ask("squeue", "--noheader", "--format=%i").split() == [second.id] != [job.id]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "partition=spot account=lab timeout_min=90 gpus_per_node=4",
            {"Partition": "spot", "Account": "lab", "TimeLimit": "01:30:00", "NumTasks": "4"}
            | {"TresPerNode": "gres:gpu:h100:4", "MemPerTres": "gres:gpu:65536"},
        ),
        ("gres=null gpus_per_node=2 mem_gb=10", {"TresPerNode": "gres:gpu:2", "MinMemoryNode": "10G"}),
        ("gpus_per_node=0", {"TresPerNode": None, "NumTasks": "1"}),
    ],
)
def test_slurm_grants_what_the_overrides_ask_for(tmp_path, overrides, expected):
    def look_and_cancel():
        ((_, job),) = runs_of(tmp_path)
        # Later releases of SLURM write gres/gpu.
        granted = {key: value.replace("gres/", "gres:") for key, value in described(job).items()}
        assert {key: granted.get(key) for key in expected} == expected
        ask("scancel", job.id)

    with pytest.raises(SystemExit, match="1 of 1 runs did not finish"):
        settings = [f"hydra.launcher.{override}" for override in overrides.split()]
        launch(tmp_path, ON_SLURM, HELD, *settings, meanwhile=look_and_cancel)


@pytest.mark.parametrize(
    ("override", "reason"),
    [("partition=nowhere", "invalid partition specified: nowhere"), ("gres=gpu:a100", "node config")],
)
def test_a_refused_submission_gives_slurms_reason(tmp_path, override, reason):
    message = refusal(launch, tmp_path, "seed=0,1", ON_SLURM, f"hydra.launcher.{override}")
    assert message.startswith("SLURM refused the jobs") and reason in message
