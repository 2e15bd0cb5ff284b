"""The parts of the published fine-tuning: its head, and its stages' dropout."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from ablations.errors import InputError
from ablations.runs.accumulation import accumulation_options
from tests.commands import only_run, result_of, train
from tests.data.fields import evaluated, make_fields, write_scene
from tests.spectral.building import initialised, run_of, task_of

CONV = (
    *("finetune.head=conv", "finetune.readout=cls", "finetune.norm_pieces=4", "finetune.mosaic=null"),
    *("model.patch_size=4", "data.window=8", "model.depth=1", "finetune.band_share=[0.05,0.05]"),
    *("pretrain.steps=0", "finetune.batch_size=8", "finetune.optimizer=adamw", "finetune.lr=1e-3"),
)


def test_batch_norm_does_not_depend_on_how_a_batch_is_cut(tmp_path):
    weights, scene = [], write_scene(tmp_path / "scene", *make_fields(32, 32))
    for accumulate in (1, 2):
        out = tmp_path / str(accumulate)
        train(out, *scene, *CONV, f"trainer.accumulate={accumulate}")
        weights.append(load_file(only_run(out) / "model.safetensors"))
    heads = [{name: value for name, value in run.items() if name.startswith("head.")} for run in weights]
    assert_close(*heads, atol=1e-4, rtol=1e-4)
    assert heads[0]["head.2.running_mean"].all()
    assert evaluated(only_run(out), tmp_path / "eval")[1] == result_of(only_run(out))["metrics"]


def test_the_seed_fixes_the_heads_initialisation_for_all_arms():
    less, full, other = (
        initialised(*CONV, more, stage="finetune").network.head.state_dict()
        for more in ("attn=less", "attn=full", "seed=1")
    )
    assert_close(less, full, atol=0, rtol=0)
    assert not torch.equal(less["1.weight"], other["1.weight"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.accumulate=8", "uses 4 equal sub-batches.*a multiple of 8"),
        ("finetune.norm_pieces=3", "must divide finetune.batch_size=8"),
        ("model.patch_size=1", "power of 2"),
    ],
)
def test_a_head_that_cannot_be_built_alike_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        run_of(*CONV, override)


@pytest.mark.parametrize(
    "dropping",
    [
        ["model.mlp_drop=0.5"],
        ["attn=full", "attn.attn_drop=0.5", "attn.proj_drop=0.5", "model.drop_path=0.5"],
        ["attn=mixer", "attn.module=timm.layers.Attention", "+attn.options.proj_drop=0.5"],
    ],
)
def test_only_pretraining_drops(dropping):
    task = task_of(*dropping, "finetune.dropout=false", "finetune.band_share=[0.05,0.05]")
    for stage in task.stages:
        module = task.module(stage)
        task.initialise(module, None, "cpu")
        batch = module.batches.training(0, range(2))
        assert torch.equal(module.train().loss(batch), module.loss(batch)) == (stage == "finetune")


def test_auto_cuts_a_batch_no_finer_than_the_head_allows():
    assert list(accumulation_options([run_of(*CONV)])) == [1, 2, 4]
