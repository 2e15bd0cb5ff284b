"""What a step really costs, and what it will need on a GPU."""

import re
import weakref
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loops import _TrainingEpochLoop
from omegaconf import OmegaConf
from torch.autograd.graph import saved_tensors_hooks

import ablations
from ablations.runs.accumulation import USABLE, estimate_of, min_accumulation
from ablations.studies.costs import measure_cost
from ablations.training import loop, stopwatch
from ablations.training.memory import FusedKernels, peak_memory
from ablations.training.module import StageModule
from ablations.training.workers import count_workers
from tests.commands import QUICK, arms, refusal
from tests.spectral.building import run_of

TINY = (*QUICK, "task=synthetic", "model.depth=1")
ON_GPU = ("trainer.accelerator=gpu", "pretrain.steps=0", "model.depth=1")


def test_the_wait_for_data_is_no_part_of_a_step(tmp_path, monkeypatch):
    """On a clock that moves 3 s for loading a micro-batch, and 1 s for a step of the optimiser."""
    clock = SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def timed(*arguments, **options):
            clock.now += seconds
            return function(*arguments, **options)

        return timed

    for module in loop, stopwatch:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(loop, "micro_batch", taking(3, loop.micro_batch))
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", taking(1, torch.nn.utils.clip_grad_norm_))
    costs = ablations.train(*TINY, "attn=none", "trainer.accumulate=2", f"out={tmp_path}").costs
    assert (costs["step_seconds"], costs["data_wait_seconds"]) == (1, 6)


def test_a_large_model_is_checked_and_trained_with_no_earlier_one_in_memory(tmp_path, monkeypatch):
    weights, held, prepare = [], [], StageModule.prepare

    def watched(self, *arguments, **options):
        held.append(sum(earlier() is not None for earlier in weights))
        weights.append(weakref.ref(next(self.parameters())))
        prepare(self, *arguments, **options)

    monkeypatch.setattr(StageModule, "prepare", watched)
    monkeypatch.setattr("ablations.training.memory.LARGE_BYTES", 0)
    ablations.study(*TINY, "finetune.steps=1", "attn=less,mean", "parallel=1", f"out={tmp_path}")
    assert held == [0] * 10  # each arm is measured, checked, trained, and timed twice


def test_measuring_memory_teaches_batch_norm_nothing():
    module = run_of("attn=mixer", "attn.module=tests.outside.operators.BatchNormed").task.module("finetune")
    before = {name: value.clone() for name, value in module.state_dict().items()}
    assert peak_memory(module, 2) > 0
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        "attn=less",
        "attn=full trainer.activation_checkpointing=true",
        "attn=sparse",
        "task=video memory=random",
    ],
)
def test_the_estimate_is_near_a_real_step(settings):
    run = run_of(*settings.split(), "finetune.batch_size=8")
    estimated, module = estimate_of(run, "finetune").total(1), run.task.module("finetune")
    module.set_activation_checkpointing(run.config.trainer.activation_checkpointing)
    assert estimated == pytest.approx(peak_memory(module, 8), rel=0.15)


def test_on_a_gpu_attention_dropout_keeps_no_weights_and_the_largest_step_counts():
    def step(*overrides):
        return estimate_of(run_of(*ON_GPU, "attn=full", *overrides), "finetune").step

    assert step("attn.attn_drop=0.1") == step()
    assert step("finetune.band_share=[0.5,0.55]") == step("finetune.band_share=[0.55,0.55]")


def test_auto_takes_the_fewest_micro_batches_in_which_every_arm_fits():
    def micro_batches(memory, *names):
        runs = [
            run_of(*ON_GPU, f"attn={name}", f"trainer.gpu_memory_gb={memory / USABLE / 1e9}")
            for name in names
        ]
        return min_accumulation(runs, trains_here=False)

    small, large = (estimate_of(run_of(*ON_GPU, f"attn={name}"), "finetune") for name in ("none", "axial"))
    memory = small.total(1) + 1
    assert large.total(1) > memory and micro_batches(memory, "none") == 1
    assert micro_batches(memory, "none", "axial") == min(n for n in (2, 4, 8) if large.total(n) <= memory)
    with pytest.raises(ablations.InputError, match="Even in 16 micro-batches, finetune of axial"):
        micro_batches(small.lasting, "axial", "none")


def test_a_study_that_cannot_fit_is_refused_before_submission_and_auto_makes_it_fit(capsys):
    study = ("attn=less,full", *ON_GPU, "hydra/launcher=slurm_h100", "trainer.gpu_memory_gb=0.005")
    assert "would not fit on the GPU" in refusal(arms, "check", *study)
    capsys.readouterr()
    arms("check", *study, "trainer.accumulate=auto")
    output = capsys.readouterr().out
    assert re.search(r"auto comes to (2|4|8), for every arm", output) and re.search("Memory +passed", output)


@pytest.mark.parametrize(
    ("workers", "on_gpu", "cores", "requests", "expected"),
    [
        ("auto", True, 8, 99, 7),
        ("auto", True, 64, 99, 16),
        ("auto", True, 8, 1, 0),
        ("auto", False, 8, 99, 0),
        (3, False, 1, 99, 3),
    ],
)
def test_workers_follow_the_jobs_cores(monkeypatch, workers, on_gpu, cores, requests, expected):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(cores))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    assert count_workers(OmegaConf.create({"workers": workers, "devices": 4}), on_gpu, requests) == expected


@pytest.mark.parametrize(
    "settings",
    [
        "task=video data.size=12",
        "task=infill attn=sparse",
        "task=synthetic attn=sparse data.patches=9",
        "attn=sparse data.window=6 finetune.band_share=[0.1,0.1] finetune.mosaic=null pretrain.mosaic=null",
    ],
)
def test_poorly_filled_tiles_cost_padding_and_both_remedies_fill_them(settings):
    def task_and_notices(*more):
        task = run_of(*settings.split(), *more).task
        return task, [notice for notice in task.notices if "fill only" in notice]

    task, (notice,) = task_and_notices()
    costs = task.costs(task.module("finetune"))
    assert costs["padded_flops"] > costs["flops"]
    for remedy in notice.partition(" use ")[2].removesuffix(".").split(", or "):
        assert not task_and_notices(*remedy.split())[1]


def test_a_worker_of_the_pool_loads_with_its_own_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "32")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8))
    assert count_workers(OmegaConf.create({"workers": "auto", "devices": 1}), True, 99) == 7


def test_on_a_gpu_torchs_attention_keeps_no_weights_under_dropout():
    def most_kept(on_gpu):
        layer, x, saved = torch.nn.MultiheadAttention(4, 1, 0.1), torch.ones(64, 1, 4), []
        with FusedKernels(on_gpu), saved_tensors_hooks(saved.append, lambda _: None):
            layer(x, x, x, need_weights=False)
        return max(tensor.numel() for tensor in saved)

    assert most_kept(on_gpu=True) < 64 * 64 <= most_kept(on_gpu=False)


def test_on_a_gpu_addcmul_keeps_wide_copies():
    def kept(on_gpu):
        narrow, saved = torch.ones(3, dtype=torch.bfloat16, requires_grad=True), []
        with FusedKernels(on_gpu), saved_tensors_hooks(saved.append, lambda _: None):
            torch.addcmul(torch.ones(3), narrow, torch.ones(3, requires_grad=True))
        return {tensor.dtype for tensor in saved}

    assert kept(on_gpu=True) == {torch.float32} < kept(on_gpu=False)


def test_a_step_is_timed_only_once_its_shape_has_been_seen(monkeypatch):
    run = run_of("model.depth=1", "finetune.batch_size=2", "finetune.band_share=[0.05,0.3]")
    clock, seen = SimpleNamespace(now=0), set()
    module = run.task.module("finetune")
    run.task.initialise(module, None, torch.device("cpu"))

    def plan_for_a_new_shape(part, inputs):
        clock.now += 1 if inputs[0].shape in seen else 400
        seen.add(inputs[0].shape)

    module.network.encoder.blocks[0].register_forward_pre_hook(plan_for_a_new_shape)
    monkeypatch.setattr("ablations.studies.costs.time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert measure_cost(run, module, timed=True).step_seconds == 1 and len(seen) == 3


@pytest.mark.parametrize(("drop", "backend", "busy"), [(0, "flash", 0.95), (0.1, "math", 0.3)])
def test_a_stage_records_its_attention_and_its_gpus_busy_time(tmp_path, monkeypatch, drop, backend, busy):
    monkeypatch.setattr(loop, "BUSY_WINDOW_SECONDS", 0)
    monkeypatch.setattr(loop, "busy_share", lambda device: busy)
    result = ablations.train(*TINY, "attn=full", f"attn.attn_drop={drop}", f"out={tmp_path}")
    (stage,) = result.stages
    assert stage.attention_backends == [backend] and stage.is_bound_by_host == (busy < 0.8)
    assert result.costs["busy_seconds"] == pytest.approx(
        busy * (stage.step_seconds + stage.data_wait_seconds)
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_tells_its_busy_time(tmp_path):
    settings = ("task=synthetic", "attn=full", "wandb.mode=disabled", "finetune.steps=600")
    (stage,) = ablations.train(*settings, "trainer.accelerator=gpu", f"out={tmp_path}").stages
    assert stage.busy_seconds > 0 and stage.is_bound_by_host and stage.attention_backends


def test_lightning_does_not_poll_the_other_ranks_before_each_micro_batch(tmp_path, monkeypatch):
    polls, advance = [], _TrainingEpochLoop.advance

    def as_among_ranks(self, *arguments):
        self._broadcast_sigterm_tensor()
        advance(self, *arguments)

    monkeypatch.setattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor", polls.append)
    monkeypatch.setattr(_TrainingEpochLoop, "advance", as_among_ranks)
    assert ablations.train(*TINY, "attn=none", f"out={tmp_path}").metrics and not polls
