"""The mode of a step is recorded, and times from different modes are kept apart."""

from dataclasses import replace

import torch

import ablations
from ablations.studies.gate import why_apart
from ablations.tasks.synthetic.task import SkillModule
from ablations.training.hardware import RUNS_PER_GPU
from tests.commands import QUICK, refusal, train
from tests.training.building import killed_at

TINY = ("task=synthetic", "attn=mean", "model.depth=1")


def run(out, *overrides):
    return ablations.train(*TINY, *QUICK, f"out={out}", *overrides)


def test_determinism_holds_for_its_own_run_alone(tmp_path, monkeypatch):
    seen, loss = set(), SkillModule.loss

    def watched(module, batch):
        if module.step == 1:
            seen.add(torch.are_deterministic_algorithms_enabled())
        return loss(module, batch)

    monkeypatch.setattr(SkillModule, "loss", watched)
    exact = run(tmp_path, "trainer.deterministic=true")
    assert True in seen and not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32
    usual = run(tmp_path)
    assert usual.folder != exact.folder and usual.metrics == exact.metrics
    assert "different modes" in why_apart([[[usual], [exact]]])
    assert why_apart([[[usual], [replace(usual, stages=[replace(usual.stages[0], modes=[])])]]]) == ""


def test_a_run_that_shared_its_gpu_before_it_was_resumed_enters_no_comparison(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, killed_at(2):
        patch.setenv(RUNS_PER_GPU, "4")
        run(tmp_path)
    resumed = run(tmp_path)
    assert "side by side" in why_apart([[[resumed], [resumed]]])


def test_modes_that_cannot_serve_are_refused_before_training(tmp_path):
    arms = "plan.arms={a:['attn=mean'],b:['attn=none','trainer.compile=true']}"
    assert "one value of trainer.compile" in refusal(train, tmp_path, "-m", "task=synthetic", arms)
    on_cpu = ("trainer.accelerator=cpu", "trainer.compile=cuda_graphs")
    assert "needs a GPU" in refusal(train, tmp_path, *TINY, *on_cpu)
    assert not list(tmp_path.glob("*/result.json"))
