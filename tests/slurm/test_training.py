"""Jobs of two ranks, jobs that fail, and jobs that are requeued in mid-stage."""

import json
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from ablations.store.curves import read_curves
from ablations.store.records import read_record
from ablations.store.result import Progress
from ablations.store.study import find_study
from tests.commands import ROOT, arms, finish, only_run, refusal, result_of, spawn, wait_for
from tests.data.fields import write_spectral_earth
from tests.offline_wandb import read_runs
from tests.slurm.cluster import ON_SLURM, PLANTED, SMALL, ask, described, has_jobs, launch, runs_of, stages_of
from tests.slurm.planted import PASS

pytestmark = pytest.mark.slurm

STEPS = 60
# No periodic checkpoint falls due, so only a signal can save the work.
TRAINING = (f"finetune.steps={STEPS}", "trainer.checkpoint_every=1000", "trainer.workers=2")
DROPOUT = "attn.attn_drop=0.1"
TWO_RANKS = "hydra.launcher.gpus_per_node=2"
OFFLINE = "wandb.mode=offline"
EARTH = (
    *("sweep=abc_spectral_earth", "seed=0", "plan.baseline=watched", "model=tiny", "decoder.depth=1"),
    *("data.window=16", f"pretrain.steps={STEPS // 2}", "finetune.steps=2", "finetune.lr=1e-4"),
    *("trainer.checkpoint_every=1000", "trainer.validations=1", "trainer.workers=0"),
)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """A study of a run that fails on its second rank and a run that finishes, and its last words."""
    out = tmp_path_factory.mktemp("two_ranks")
    return out, refusal(launch, out, "attn=faulty,watched", *TRAINING, DROPOUT, ON_SLURM, TWO_RANKS)


def test_two_tasks_train_one_model(two_ranks):
    state, job = runs_of(two_ranks[0])[1]
    assert (state.status, described(job)["JobState"]) == ("finished", "COMPLETED")
    assert state.result.provenance.hardware["devices"] == 2
    logs = sorted(job.log.parent.glob("*_log.out"))
    assert [log.read_text().count(PASS) >= STEPS for log in logs] == [True, True]


def test_a_failure_on_the_second_rank_is_shown_everywhere(two_ranks, capsys):
    out, last_words = two_ranks
    state, job = runs_of(out)[0]
    assert "1 of 2 runs did not finish" in last_words
    assert described(job)["JobState"] == "FAILED"
    arms("status", out)
    status, log = capsys.readouterr().out, state.folder / "error-rank1.log"
    assert re.search(r"faulty +0 +failed", status)
    assert (
        "ArithmeticError: the second rank broke" in status and str(log) in status and str(job.log) in status
    )
    assert "planted.py" in log.read_text()
    assert "the second rank broke" in (find_study(out).folder / "report.html").read_text()


def in_mid_stage(command, state, job):
    """Give SLURM the command while the job trains."""
    progress = state.folder / "progress.json"
    wait_for(lambda: progress.exists() and read_record(progress, Progress).step > 2)
    ask(*command.split(), job.id)


@pytest.fixture(scope="module")
def requeued(tmp_path_factory):
    """Two studies with a job requeued in each. SLURM makes those wait, so all else that is slow runs then."""
    outs = SimpleNamespace(
        **{name: tmp_path_factory.mktemp(name) for name in ("earth", "unbroken_earth", "pair", "one_task")}
    )
    earth = (*EARTH, f"data.root={write_spectral_earth(tmp_path_factory.mktemp('tiles'))}")
    grid = ("attn=watched,less", "data.task=enmap_cdl,enmap_corine", ON_SLURM, OFFLINE)

    def interfere():
        in_mid_stage("scancel --signal=USR2", *runs_of(outs.pair)[0])
        command = [sys.executable, str(ROOT / "train.py"), *SMALL, "trainer.devices=2"]
        script = shlex.join([*command, f"out={outs.one_task}"])
        ask("sbatch", "--ntasks=1", "--mem=1G", f"--output={outs.one_task}/log", f"--wrap={script}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAWDLE", "0.5")
        study = spawn("-m", *PLANTED, *SMALL, *earth, *grid, f"out={outs.earth}", cwd=ROOT)
        launch(outs.unbroken_earth, *earth, "attn=watched", "data.task=enmap_cdl")
        wait_for(lambda: has_jobs(outs.earth), study)
        in_mid_stage("scontrol requeue", *stages_of(outs.earth)[0])
        launch(
            outs.pair, "attn=watched", *TRAINING, DROPOUT, ON_SLURM, TWO_RANKS, OFFLINE, meanwhile=interfere
        )
    finish(study)
    wait_for(lambda: not ask("squeue", "--noheader"))
    return outs


def assert_lost_no_step(state, job, passes_per_step):
    assert [described(job)[key] for key in ("JobState", "Restarts")] == ["COMPLETED", "1"]
    first_attempt, step, _ = re.split(r"resuming at step (\d+)", job.log.read_text())
    assert 2 < first_attempt.count(PASS) / passes_per_step == int(step) < state.result.stages[-1].steps
    assert not list(state.folder.glob("*error*"))


def assert_same_end(run, unbroken):
    assert_close(*(load_file(folder / "model.safetensors") for folder in (run, unbroken)), atol=0, rtol=0)
    assert result_of(run)["metrics"] == result_of(unbroken)["metrics"]


def assert_whole_in_wandb(folder, stage, curves):
    (offline,) = read_runs(folder)
    losses = [(p.step, p.value) for p in curves if (p.stage, p.metric) == (stage, "train/loss")]
    assert offline.curve(stage, "train/loss") == losses != []


def test_two_ranks_requeued_by_sigusr2_end_like_unbroken_ones_in_wandb_too(requeued, two_ranks):
    ((state, job),) = runs_of(requeued.pair)
    assert_lost_no_step(state, job, passes_per_step=1)
    assert_same_end(state.folder, runs_of(two_ranks[0])[1][0].folder)
    assert_whole_in_wandb(state.folder, "finetune", read_curves(state.folder))


def test_a_shared_pretraining_requeued_by_scontrol_ends_like_an_unbroken_one_in_wandb_too(requeued):
    (stage, job), (run, _) = stages_of(requeued.earth)[0], runs_of(requeued.earth)[0]
    assert_lost_no_step(stage, job, passes_per_step=2)  # the encoder's and the decoder's
    assert_same_end(run.folder, only_run(requeued.unbroken_earth))
    for folder in (stage.folder, run.folder):
        assert_whole_in_wandb(folder, "pretrain", read_curves(run.folder))


def test_two_tasks_wait_for_one_pretraining_of_each_arm_and_end_in_a_report(requeued):
    pretrainings = {state.result.arm: (state, described(job)) for state, job in stages_of(requeued.earth)}
    assert len(pretrainings) == len(list(requeued.earth.glob("stages/pretrain-*"))) == 2
    assert len(runs_of(requeued.earth)) == 4
    for state, job in runs_of(requeued.earth):
        pretraining, its_job = pretrainings[state.result.arm]
        assert state.result.stages[0].folder == pretraining.result.stages[0].folder
        assert described(job)["StartTime"] >= its_job["EndTime"]
        assert "pretrain: reusing" in job.log.read_text() and "Waiting" not in job.log.read_text()
    report = json.loads((find_study(requeued.earth).folder / "report.json").read_text())
    compared = [(row["arm"], row["metric"], row["n"]) for row in report["comparisons"]]
    assert compared == [("less", "test/id/miou", 1), ("less", "test/id/map", 1)]


def test_a_job_of_one_task_starts_its_other_ranks_itself(requeued):
    result = result_of(only_run(requeued.one_task))
    assert (result["status"], result["provenance"]["hardware"]["devices"]) == ("finished", 2)
