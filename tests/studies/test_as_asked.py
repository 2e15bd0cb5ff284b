"""What is trained is what was asked for: each override holds, or is an error. A user's file wins."""

import os

import pytest
from lightning.fabric.utilities import rank_zero_only

import ablations
from ablations.api.train import compose_run
from ablations.tasks.synthetic.task import SkillModule
from tests.commands import QUICK, ROOT, grid_of, only_run, refusal, train

TINY = ("task=synthetic", "model.depth=1")


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if name.startswith("attn") else f"# @package _global_\n{text}")


def test_dicts_of_one_section_all_hold_and_replace_the_files_values(tmp_path):
    dicts = ("finetune={lr:0.005}", "finetune={weight_decay:0.3,epochs:2}", "attn={rank:2}")
    (point,) = grid_of(tmp_path, *dicts).points
    for config in (point.config, compose_run(*dicts).config):
        assert (config.finetune.lr, config.finetune.weight_decay, config.attn.rank) == (0.005, 0.3, 2)
        assert config.finetune.steps is None
    points = grid_of(tmp_path, "sweep=ltm_topk", "seed=0", "ltm={topk:2}").points
    assert [point.config.ltm.topk for point in points] == [2]


def test_an_arm_keeps_the_studys_values_that_only_another_arm_sets(tmp_path):
    plan = "plan: {arms: {plain: [attn=mean], wide: [attn=mean, model.dim=128]}}\n"
    write(
        tmp_path,
        sweep__one=plan + "hydra: {sweeper: {params: {model.dim: 64}}}",
        sweep__two=plan + "hydra: {sweeper: {params: {model.dim: '48,64'}}}",
    )
    points = grid_of(tmp_path, "-cd", tmp_path, "sweep=one").points
    assert [point.config.model.dim for point in points] == [64, 128]
    assert "'plain': it would train with model.dim=32" in refusal(
        grid_of, tmp_path, "-cd", tmp_path, "sweep=two"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("finetune.lr=0.1 finetune={lr:0.2}", "would overwrite finetune.lr=0.1"),
        ("finetune={lr:0.1,clip:2} finetune.lr=0.2,0.3", "would overwrite finetune="),
        ("finetune.betas.0=0.5 finetune.betas=[0.8,0.9]", "would overwrite finetune.betas.0"),
        ("model={dim:64} plan.arms={a:['model.dim=48']}", "the command sets model.dim too"),
        ("attn=full ltm={topk:2}", "No run of this command uses ltm.topk"),
        ("+arm=other", "attn names the arm"),
        ("hydra.sweep.dir=elsewhere", "out=DIR"),
        ("+experiment=here,cluster", "a study has one launcher"),
        ("+experiment=here,resized", "a study has one sweeper"),
        ("+experiment=here,strict", "plan.margin belongs to the whole study"),
        ("plan.match=flops plan.arms={a:[],b:['model.dim=64','finetune.steps=7']}", "finetune.steps=7"),
        ("plan.looks=[3,4] plan.arms={a:[],b:['data.bands=4']}", "'b' has other data than 'a'"),
    ],
)
def test_what_would_not_hold_is_refused(tmp_path, overrides, message):
    write(
        tmp_path,
        experiment__here="finetune: {lr: 0.1}",
        experiment__cluster="defaults: [override /hydra/launcher: slurm_h100]",
        experiment__resized="hydra: {sweeper: {params: {seed: '1,2'}}}",
        experiment__strict="plan: {margin: 0.001}",
    )
    with pytest.raises(ablations.InputError, match=message):
        ablations.study(*TINY, *overrides.split(), f"out={tmp_path / 'out'}", config_dir=tmp_path)
    assert not list(tmp_path.glob("out/*"))


def test_a_users_file_wins_over_a_built_in_one_also_as_a_parent(tmp_path):
    write(
        tmp_path,
        attn__linear="_target_: ablations.models.attention.full.FullAttention\n",
        attn__child="defaults: [linear, _self_]\nqk_norm: true\n",
        attn__full="defaults: [full, _self_]\n",
        sweep__synthetic="hydra: {sweeper: {params: {attn: 'linear,child'}}}",
    )
    for place in (["-cd", tmp_path], [f"hydra.searchpath=[file://{tmp_path}]"]):
        points = grid_of(tmp_path, *place, "sweep=synthetic").points
        assert [point.config.attn._target_ for point in points] == [
            "ablations.models.attention.full.FullAttention"
        ] * 2
    assert "give yours another name" in refusal(grid_of, tmp_path, "-cd", tmp_path, "attn=full")


def test_a_study_takes_a_primary_config_of_the_users(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [train, _self_]\nseed: 7\n")
    assert grid_of(tmp_path, "-cd", tmp_path, "-cn", "mine").points[0].config.seed == 7
    assert grid_of(tmp_path, "-cp", ROOT / "conf").points[0].config.seed == 0


def test_jobs_get_hydras_environment(tmp_path, monkeypatch):
    seen, loss = set(), SkillModule.loss
    monkeypatch.setattr(SkillModule, "loss", lambda *given: seen.add(os.environ.get("MINE")) or loss(*given))
    ablations.study(*TINY, *QUICK, f"out={tmp_path}", "+hydra.job.env_set.MINE=set")
    assert "set" in seen and "MINE" not in os.environ


def test_a_run_packed_into_another_task_of_srun_leads_itself(tmp_path, monkeypatch, capsys):
    for name, value in {"NTASKS": 2, "STEP_NUM_TASKS": 2, "PROCID": 1, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # as Lightning reads it on import
    train(tmp_path, *TINY, "logger=tensorboard")
    assert str(only_run(tmp_path)) in capsys.readouterr().out and list(tmp_path.rglob("events.out.*"))
