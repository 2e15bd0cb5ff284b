"""A study whose next jobs depend on the results of earlier ones, and whose command does not stay."""

import json
import re
import shutil
import subprocess

import pytest

import ablations
from ablations.launchers.queue import read_submissions
from ablations.store.study import find_study
from tests.commands import QUICK, arms, refusal, spawn, train, wait_for
from tests.slurm.cluster import HELD, ON_SLURM, ask, described, launch, runs_of

pytestmark = pytest.mark.slurm

TINY = ("task=synthetic", *QUICK, "trainer.accelerator=cpu")
# Only `additive` has the key, and a margin this wide decides at the first look.
PLAN = ("plan.tune=fusion_init_scale", "plan.looks=[3,4]", "plan.margin=10", "plan.baseline=none")
TUNED = (*TINY, *PLAN, "attn=none,additive", "fusion_init_scale=1", "finetune.lr=1e-9")


def queued():
    return ask("squeue", "--noheader", "--array", "--states=pending,running", "--format=%i").split()


def report_of(out):
    wait_for(lambda: list(out.glob("studies/*/report.html")) and not queued())
    return json.loads((find_study(out).folder / "report.json").read_text())


def status_of(out, capsys):
    capsys.readouterr()
    arms("status", out)
    return " ".join(capsys.readouterr().out.split())


def sbatch_that(tmp_path, monkeypatch, lines):
    """Put a site's rule in front of the real sbatch."""
    (script := tmp_path / "bin/sbatch").parent.mkdir()
    script.write_text(f'#!/bin/bash\n{lines}\nexec {shutil.which("sbatch")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=":")


def test_a_tuned_study_with_looks_outlives_its_killed_command_and_equals_a_local_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    command = spawn("-m", *TUNED, ON_SLURM, f"out={(out := tmp_path / 'there')}")
    wait_for(lambda: any(read_submissions(one).follow_up for one in out.glob("studies/*")), command)
    command.kill()
    here, report = ablations.study(*TUNED, f"out={tmp_path / 'here'}"), report_of(out)
    assert report["comparisons"] == here.comparisons
    assert [(row["verdict"], row["n"]) for row in here.comparisons] == [("equivalent", 3)]
    record = read_submissions((study := find_study(out)).folder)
    assert len(record.jobs) == 6 + len(study.pilots()) and (record.follow_up, record.stall) == ("", "")


def test_a_detached_study_grows_without_a_job_twice_and_cancelling_ends_all_of_it(tmp_path, capsys):
    study = ("-m", *TINY, ON_SLURM, HELD, "detach=true")
    for seeds, count in ("0", 2), ("0", 2), ("0,1", 4):
        train(tmp_path, *study, "plan.name=fusion", "attn=mean,none", f"seed={seeds}")
        assert len(queued()) == count + 1  # and one follow-up job
    train(tmp_path, *study, "attn=mean,linear")  # another study, which shares a run
    assert len(queued()) == 4 + 1 + 1 + 1
    status = status_of(tmp_path / "fusion", capsys)
    assert "4 pending (JobHeldUser): it is held" in status and "submits the rest" in status
    subprocess.run(re.search(r"scancel \S+", status)[0].split(), check=True)
    assert len(queued()) == 2


def test_where_no_job_may_submit_the_status_gives_the_command(tmp_path, monkeypatch, capsys):
    sbatch_that(tmp_path, monkeypatch, '[[ $OURS ]] && echo "sbatch: error: Access denied" >&2 && exit 1')
    limit = "hydra.launcher.setup=['export OURS=1']"
    train(out := tmp_path / "runs", "-m", *TUNED, ON_SLURM, "detach=true", limit)
    wait_for(lambda: not queued())
    status = status_of(out, capsys)
    assert re.search(r"does not go on by itself.*Access denied.*repeat it: .* -m .*detach=true", status)


def test_a_study_over_the_limit_on_submissions_goes_in_by_parts(tmp_path, monkeypatch):
    rule = """
    array=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
    if (( $(squeue -hr -t pending,running | wc -l) + ${array:-0} + 1 > 3 )); then
        echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
    fi"""
    sbatch_that(tmp_path, monkeypatch, rule)
    train(out := tmp_path / "runs", "-m", *TINY, ON_SLURM, "attn=mean,none", "seed=0,1", "detach=true")
    assert [row["n"] for row in report_of(out)["comparisons"]] == [2]


def test_the_last_job_reports_on_a_study_of_one_wave_also_without_srun(tmp_path, monkeypatch):
    def leave():
        raise SystemExit

    monkeypatch.setenv("SBATCH_PARTITION", "brief")
    words = "+hydra.launcher.use_srun=false", "hydra.launcher.partition=main"
    with pytest.raises(SystemExit):
        launch(tmp_path, ON_SLURM, *words, meanwhile=leave)
    assert [run["status"] for run in report_of(tmp_path)["runs"]] == ["finished"]
    ((_, job),) = runs_of(tmp_path)
    assert described(job)["Partition"] == "main"
    assert "#SBATCH --signal=B:USR2" in next(job.log.parent.glob("*.sh")).read_text()


def test_a_job_that_can_never_start_or_dies_at_once_says_why(tmp_path, capsys):
    train(tmp_path / "long", "-m", *TINY, ON_SLURM, "hydra.launcher.partition=brief", "detach=true")
    wait_for(lambda: "lower hydra.launcher.timeout_min" in status_of(tmp_path / "long", capsys))
    ask("scancel", "--user=root")
    broken = "hydra.launcher.setup=['module load cuda || exit']"
    assert "did not finish" in refusal(train, tmp_path / "broken", "-m", *TINY, ON_SLURM, broken)
    assert "module: command not found" in status_of(tmp_path / "broken", capsys)
