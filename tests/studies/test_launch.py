import json
import shutil

import pytest

from ablations.models.attention import FullAttention
from ablations.store.study import find_study
from ablations.studies.planning import make_plan
from ablations.tasks.synthetic.task import SkillModule
from ablations.training.hardware import local_hardware
from tests.commands import QUICK, arms, call, grid_of, refusal, result_of, run_folders, train, train_command

SMALL = ("model.depth=1", "finetune.band_share=[0.1,0.1]", "trainer.validations=1")
ONE_STEP = ("pretrain.steps=1", "finetune.steps=1")
SHORT = ("pretrain.steps=0", *SMALL)
TINY = ("task=synthetic", "model.depth=1", "trainer.validations=1")


def test_one_failed_run_stops_nothing_and_only_it_runs_again(tmp_path, monkeypatch, capsys):
    study, real = (
        ("sweep=synthetic", "data=recall", "attn=less,full,mean", "seed=0", *TINY),
        SkillModule.score,
    )

    def score(self, split, evaluator):
        if any(isinstance(module, FullAttention) for module in self.modules()):
            raise MemoryError("out of memory")
        return real(self, split, evaluator)

    with monkeypatch.context() as patch:
        patch.setattr(SkillModule, "score", score)
        assert "1 of 3 runs did not finish" in refusal(train, tmp_path, "-m", *study)
    before = {result["arm"]: result for result in map(result_of, run_folders(tmp_path))}
    assert {arm: result["status"] for arm, result in before.items()} == {
        "mean": "finished",
        "full": "failed",
        "less": "finished",
    }
    assert "out of memory" in (find_study(tmp_path).folder / "report.html").read_text()
    capsys.readouterr()
    arms("status", tmp_path)
    status = capsys.readouterr().out
    assert "The machine ran out of memory" in status and "error-rank0.log" in status

    train(tmp_path, *study)  # a study needs no -m
    after = {result["arm"]: result for result in map(result_of, run_folders(tmp_path))}
    assert after["full"]["status"] == "finished" and after["less"] == before["less"]
    report = json.loads((find_study(tmp_path).folder / "report.json").read_text())
    gap = after["full"]["metrics"]["test/accuracy"] - after["less"]["metrics"]["test/accuracy"]
    assert (report["comparisons"][0]["arm"], report["comparisons"][0]["mean"]) == ("full", pytest.approx(gap))
    assert find_study(tmp_path).plan.seeds == [0, 1, 2, 3, 4]


def test_a_plain_multirun_gets_labels_and_a_plan_and_has_each_identity_once(tmp_path):
    grid = grid_of(tmp_path, "attn=sparse,less", "ltm.topk=1,2", "attn.rank=2", *QUICK, *SHORT)
    plan, runs = make_plan(grid, local_hardware)
    assert [each.planned.label for each in runs] == ["sparse topk=1", "sparse topk=2", "less"]
    assert len({each.run.folder for each in runs}) == 3
    assert (plan.baseline, plan.varies) == ("less", ["attn", "ltm.topk"])
    (question,) = plan.questions
    assert (question.metric, question.direction, question.margin) == ("test/id/miou", "max", 0.01)
    assert runs[2].run.config.attn.rank == 2


def test_a_point_drops_the_groups_and_keys_that_its_task_lacks(tmp_path):
    grid = grid_of(tmp_path, "task=spectral,video", "attn=additive", "fusion=unit", "attn.rank=2")
    assert [list(point.overrides) for point in grid.points] == [
        ["out", "task", "attn", "fusion", "attn.rank"],
        ["out", "task"],
    ]


def test_fine_tunings_share_a_pretraining_even_when_fresh(tmp_path):
    for fresh in ("false", "true"):
        train(tmp_path, "-m", "finetune.lr=1e-3,1e-2", f"fresh={fresh}", "attn=none", *SMALL, *ONE_STEP)
    assert (
        len(list(tmp_path.glob("stages/pretrain-*")))
        == len(list(tmp_path.glob("replaced/*/pretrain-*")))
        == 1
    )
    assert "fresh" not in find_study(tmp_path).command


def test_a_damaged_result_is_kept_and_hides_no_other_run(tmp_path):
    train(tmp_path, "-m", "seed=0,1", *TINY)
    damaged, other = run_folders(tmp_path)
    (damaged / "result.json").write_text("{")
    shutil.rmtree(other)
    assert "1 of 2 runs did not finish" in refusal(train, tmp_path, "-m", "seed=0,1", *TINY)
    assert (damaged / "result.json").read_text() == "{" and result_of(other)["status"] == "finished"


def plan_of(folder, text):
    (folder / "sweep").mkdir()
    (folder / "sweep/mine.yaml").write_text(f"# @package _global_\n{text}")
    return make_plan(grid_of(folder / "out", "-cd", folder, *QUICK, *SHORT, "sweep=mine"), local_hardware)[0]


def test_a_users_own_study_may_repeat_its_comparison_by_a_key(tmp_path):
    plan = plan_of(
        tmp_path,
        """
plan: {varies: [attn], by: [data.split_seed], metric: {"0": test/all/oa, "1": test/id/loss}}
hydra: {sweeper: {params: {attn: "less,full", data.split_seed: "0,1"}}}
""",
    )
    assert [(q.group, q.metric, q.direction) for q in plan.questions] == [
        ("0", "test/all/oa", "max"),
        ("1", "test/id/loss", "min"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finetun: {steps: 3}", "Did you mean finetune.steps?"),
        ("plan: {basline: less}", "Did you mean plan.baseline?"),
        ("plan: {varies: [atn]}", "Did you mean attn?"),
        ("plan: {metric: {cdl: test/id/oa}}", "plan.metric names no metric for"),
        ("plan: [", "mine.yaml"),
    ],
)
def test_a_mistake_in_a_users_study_is_named(tmp_path, text, message):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/mine.yaml").write_text(f"# @package _global_\n{text}")
    assert message in refusal(
        call, train_command.main, "-m", "-cd", tmp_path, f"out={tmp_path}", "sweep=mine"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sweep=abd", "Choose from abc"),
        ("sweep=abc seed=0,1,0", "seed=0,1,0 repeats a value"),
        ("plan.metric=test/id/f1", "plan.metric=test/id/f1 is not a metric"),
        ("task=synthetic plan.baseline=linear", "plan.baseline=linear is not an arm"),
        ("sweep=abc seed=0 ltm.topk=8", "No run of this command uses ltm.topk"),
        ("attn=full,sparse attn.rank=2", "No run of this command uses attn.rank"),
        (
            "attn=sparse ltm.tile=1,8,8",
            "ltm.tile=1 is not valid. It must be three positive integers in brackets",
        ),
        ("seed=0,1 +atn=additive", "Did you mean attn?"),
        ("seed=range(100000000)", "more than 10,000"),
        ("task=synthetic trainer.workers=0,1", "are the same run"),
        ("seed=0,1 trainer.devices=2", "hydra/launcher=slurm_h100"),
        ("seed=0,1 hydra/launcher=slurm_h100", "no sbatch"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(tmp_path, monkeypatch, overrides, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in refusal(train, tmp_path, "-m", *overrides.split())
    assert not list(tmp_path.iterdir())
