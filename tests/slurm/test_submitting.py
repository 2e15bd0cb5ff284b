"""What reaches SLURM, and what a study does while its jobs wait."""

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
from ablations.task import Task
from tests.commands import ROOT, refusal
from tests.slurm.cluster import (
    HELD,
    ON_SLURM,
    TINY,
    ask,
    described,
    launch,
    report_of,
    runs_of,
    status_of,
    until,
)

pytestmark = pytest.mark.slurm

ONE_RUN = (*TINY, "attn=none")


def test_a_job_without_srun_runs_the_code_of_its_submission_and_reports_for_a_killed_command(
    tmp_path, monkeypatch, capsys
):
    project, out = tmp_path / "a project", tmp_path / "the runs"
    for folder in ("ablations", *LINKED):
        shutil.copytree(
            ROOT / folder, project / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(ROOT / "train.py", project)
    (project / "models/novelty.py").write_text("# Tells this copy from the installed project.\n")
    submitted = digest_files(project, python_files(project))
    mixer = shutil.copy(ROOT / "tests/outside/mine.py", project)
    monkeypatch.setenv("SBATCH_PARTITION", "brief")  # what is typed wins
    site = "+hydra.launcher.use_srun=false", "hydra.launcher.partition=main"
    words = *TINY, "attn=mixer", "attn.module=mine.Gated", f"out={out}", ON_SLURM, HELD, *site
    with subprocess.Popen([sys.executable, "train.py", "-m", *words], cwd=project) as command:
        until(lambda: command.poll() or (list(out.glob("studies/*/slurm/jobs.json")) and runs_of(out)[0].job))
        command.kill()
    assert re.search(r"1 queued .* Gated 0 queued \d+ pending \(JobHeldUser\)", status_of(out, capsys))

    (project / "models/__init__.py").write_text("raise SystemExit('edited after the submission')\n")
    Path(mixer).write_text("raise SystemExit('edited after the submission')\n")
    (project / "conf/task/synthetic.yaml").write_text("edited: [\n")
    ask("scontrol", "release", runs_of(out)[0].job)
    assert [run["status"] for run in report_of(out)["runs"]] == ["finished"]
    (run,) = runs_of(out)
    assert [described(run)[key] for key in ("JobState", "Partition")] == ["COMPLETED", "main"]
    assert run.result.fingerprints.code == [submitted] != [code_fingerprint(Task)]
    assert "#SBATCH --signal=B:USR2" in next(run.job_log.parent.glob("*.sh")).read_text()


def python_files(project):
    return [path for name in ("", *LINKED) for path in (project / "ablations" / name).rglob("*.py")]


def test_after_ctrl_c_the_same_command_waits_and_submits_only_what_was_lost(tmp_path, monkeypatch, capsys):
    def ctrl_c(seconds):
        raise KeyboardInterrupt  # a shell that starts the tests in the background has them ignore SIGINT

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(
                "ablations.launchers.submitter.time", SimpleNamespace(**vars(time) | {"sleep": ctrl_c})
            )
            launch(tmp_path, *ONE_RUN, HELD)
        return capsys.readouterr().out

    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")  # it must not hide the study's jobs
    assert "The jobs go on" in interrupted()
    assert "already in the queue (1)" in interrupted()
    monkeypatch.delenv("SQUEUE_PARTITION")
    (first,) = runs_of(tmp_path)
    assert ask("squeue", "--noheader", "--format=%i").split() == [first.job]

    message = refusal(launch, tmp_path, *ONE_RUN, "fresh=true")
    ask(*message.partition("First: ")[2].split())
    assert "its job ended before the run began" in status_of(tmp_path, capsys)
    interrupted()
    (second,) = runs_of(tmp_path)
    assert ask("squeue", "--noheader", "--format=%i").split() == [second.job] != [first.job]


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
    settings = [f"hydra.launcher.{override}" for override in overrides.split()]
    launch(tmp_path, *ONE_RUN, HELD, "detach=true", *settings)
    # Later releases of SLURM write gres/gpu.
    granted = {key: value.replace("gres/", "gres:") for key, value in described(*runs_of(tmp_path)).items()}
    assert {key: granted.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "reason"),
    [("partition=nowhere", "invalid partition specified: nowhere"), ("gres=gpu:a100", "node config")],
)
def test_a_refused_submission_gives_slurms_reason(tmp_path, override, reason):
    message = refusal(launch, tmp_path, *ONE_RUN, "seed=0,1", f"hydra.launcher.{override}")
    assert message.startswith("SLURM refused the jobs") and reason in message
