"""The task of docs/adding-a-task.md, in a user's folder that the project knows nothing of."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ablations
from tests.commands import ROOT, arms, call, evaluate, refusal, train_command

HERE = Path(__file__).parent
TASK = ("task=largest", "wandb.mode=disabled")


@pytest.fixture(autouse=True)
def users_folder(tmp_path):
    shutil.copy(HERE / "largest.py", tmp_path)
    shutil.copytree(HERE / "mine", tmp_path / "mine")
    with chdir(tmp_path):
        yield


def train(*overrides):
    return ablations.train(*TASK, "debug=smoke", *overrides, config_dir="mine")


def check(*overrides):
    arms("check", "-cd", "mine", *TASK, "parallel=1", "pooling=max,mean", *overrides)


def test_a_run_whose_marks_were_ignored_is_not_reused(monkeypatch):
    marked = """
usual = Pooling.__init__
def init(self, *arguments):
    usual(self, *arguments)
    next(self.parameters())._optim = {"lr": 0.0}
Pooling.__init__ = init
"""
    Path("largest.py").write_text(Path("largest.py").read_text() + marked)
    with monkeypatch.context() as patch:
        patch.setattr("ablations.runs.run.model_corrections", lambda model: {})
        before = train()
    assert (after := train()).folder != before.folder and after.fingerprints.corrections == ["optim"]


def test_the_manual_shows_this_task():
    page = (ROOT / "docs/adding-a-task.md").read_text()
    assert all((HERE / name).read_text() in page for name in ("largest.py", "mine/task/largest.yaml"))


def test_it_goes_through_check_study_report_and_eval(capsys):
    check()
    checks = capsys.readouterr().out
    assert re.search(r"Order +passed +max: reversal", checks) and re.search("Leakage +unverified", checks)

    call(train_command.main, "-m", "-cd", "mine", *TASK, "pooling=max,mean", "seed=0,1,2", "parallel=1")
    (study,) = Path("runs/studies").iterdir()
    assert (
        f"-cd {Path('mine').absolute()} task=largest"
        in json.loads((study / "study.json").read_text())["command"]
    )
    run = ablations.load_results().query("arm == 'max' and seed == 1").iloc[0]
    assert run["status"] == "finished" and run["data.length"] == 8
    evaluate(f"run={run['folder']}")
    assert re.search(r"absolute error.*These equal the run's own scores", capsys.readouterr().out, re.S)

    Path("largest.py").unlink()  # a report needs none of the task's code
    arms("report", "runs")
    assert "On test absolute error, max is better than mean." in capsys.readouterr().out
    assert "<dt>Order</dt>" in (study / "report.html").read_text()


def edit(old, new):
    text = Path("largest.py").read_text()
    assert old in text
    Path("largest.py").write_text(text.replace(old, new))


def test_its_dropout_and_bare_parameters_follow_the_seed_whatever_their_names():
    edit("    keeps_initialisation = True\n", "")
    edit(
        "self.pool = {",
        "self.h, self.bare = nn.Dropout(), nn.Parameter(torch.randn(16))\n        self.pool = {",
    )
    edit("self.embed(numbers[..., None])", "self.h(self.embed(numbers[..., None]) + self.bare)")
    first = train()
    torch.rand(1)
    assert train("out=again").metrics == first.metrics != train("seed=1").metrics


@pytest.mark.parametrize(("keeps", "std"), [(True, 5), (False, 0.34)])
def test_it_keeps_its_initialisation_if_it_says_so(keeps, std):
    edit("keeps_initialisation = True", f"keeps_initialisation = {keeps}")
    edit("self.pool = {", "nn.init.normal_(self.embed.weight, std=5)\n        self.pool = {")
    found = ablations.study(*TASK, "debug=smoke", "pooling=max,mean", "fit.lr=1e-9", config_dir="mine")
    initial = load_file(found.results[0].folder / "model.safetensors")["embed.weight"]
    assert initial.std().item() == pytest.approx(std, rel=0.5)


def test_its_own_check_stops_a_study():
    edit("gap < 1e-5", "gap < 0")
    assert "Failed: Order" in refusal(check)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.length=1", "data.length=1 is not valid. It must be a whole number from 2 up"),
        ("data.lenght=3", "Did you mean data.length?"),
        ("pooling=sum", "It must be mean or max"),
        ("attn=less", "No run of this command uses attn"),
        ("finetune.steps=3", "task=largest has no such stage"),
        ("plan.metric=test/loss", "Choose from test/mae"),
    ],
)
def test_its_settings_have_their_rules(override, message):
    with pytest.raises(ablations.InputError, match=re.escape(message)):
        train(override)


def test_smoke_shortens_its_stage_and_its_settings_are_its_identity():
    usual, *others = (train(*words) for words in ([], ["data.length=9"], ["pooling=max"], ["fit.steps=5"]))
    assert [result.stages[0].steps for result in (usual, *others)] == [4, 4, 4, 5]
    assert len({result.folder for result in (usual, *others)}) == 4
    assert train("trainer.log_every=1") == usual


def test_an_edit_of_a_module_that_it_imports_is_a_new_run(capsys):
    edit("self.embed(numbers[..., None]).relu()", "act(self.embed(numbers[..., None]))")
    edit("from torch import nn", "from torch import nn\nfrom net import act")
    Path("net.py").write_text("from torch import relu as act")
    before = train()
    Path("net.py").write_text("from torch import tanh as act")
    after = train()
    assert after.folder != before.folder and after.metrics != before.metrics
    assert after.fingerprints.code != before.fingerprints.code
    assert "relu" in (before.folder / "operator/net.py").read_text()
    assert f"The code of largest.Largest has changed since {before.folder.name}" in capsys.readouterr().out
    evaluate(f"run={before.folder}")
    assert "these are not the run's own scores" in capsys.readouterr().out


def test_the_learning_rate_is_chosen_in_the_plans_direction():
    usual, reverse = (train("fit.lr=[1e-6,1e-2]", f"plan.direction={way}") for way in ("null", "max"))
    lowest, highest = sorted(usual.stages[0].candidates, key=lambda candidate: candidate.score)
    assert (usual.stages[0].lr, reverse.stages[0].lr) == (lowest.lr, highest.lr)
    assert train("fit.lr=[1e-6,1e-2]", "plan.direction=min").folder == usual.folder != reverse.folder
