import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ablations
from ablations.operators.settings import BUILT_IN_ARMS
from ablations.tasks.synthetic.skills import UNSCORED, Parity, Recall, Shift
from tests.commands import QUICK
from tests.spectral.building import initialised, mistake, task_of


def drawn(skill):
    return skill.draw(np.random.default_rng(0), 50)


def test_recall_asks_for_the_value_under_a_key_of_the_same_column():
    cells, targets = drawn(Recall(bands=4, patches=3, symbols=5))
    values, keys, queries = (part.argmax(-1) for part in np.split(cells, [5, 9], -1))
    for sample, band, patch in np.ndindex(targets.shape):
        column = dict(zip(keys[sample, :, patch], values[sample, :, patch], strict=True))
        assert len(column) == 4 and targets[sample, band, patch] == column[queries[sample, band, patch]]
    assert (keys[:, :, 0] != keys[:, :, 1]).any()


def test_shift_asks_for_the_band_before():
    cells, targets = drawn(Shift(bands=4, patches=3, symbols=5))
    assert (targets[:, 0] == UNSCORED).all() and (targets[:, 1:] == cells.argmax(-1)[:, :-1]).all()


def test_parity_needs_pooling_along_both_axes():
    cells, targets = drawn(Parity(bands=40, patches=40))
    pooled = (cells[..., 0].mean(2, keepdims=True) > 0) ^ (cells[..., 1].mean(1, keepdims=True) > 0)
    alone = (cells[..., 0] > 0) ^ (cells[..., 1] > 0)
    assert (pooled == targets).all() and (alone == targets).mean() == pytest.approx(0.733, abs=0.01)


def test_a_batch_does_not_depend_on_its_slicing_and_no_step_repeats():
    batches = task_of("task=synthetic").batches("finetune")
    whole = batches.training(3, range(16))["cells"]
    assert torch.equal(whole[4:8], batches.training(3, range(4, 8))["cells"])
    assert not torch.equal(whole, batches.training(4, range(16))["cells"])


@pytest.mark.parametrize("arm", sorted(BUILT_IN_ARMS))
def test_every_arm_takes_a_step(arm):
    module = initialised("task=synthetic", f"attn={arm}", "finetune.batch_size=2", stage="finetune")
    loss = module.loss(module.batches.first())
    loss.backward()
    assert loss.item() == pytest.approx(math.log(8), rel=0.6) and module.network.embed.weight.grad.any()


@pytest.mark.parametrize("data", ["recall", "parity"])
def test_the_flops_are_what_pytorch_counts(data):
    task = task_of("task=synthetic", f"data={data}", "attn=axial", "finetune.batch_size=1")
    module = task.module("finetune")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.loss(module.batches.first())
    assert task.costs(module)["flops"] == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_parity_gets_the_bare_model_unless_told_otherwise():
    def layers(*overrides):
        network = task_of("task=synthetic", "data=parity", *overrides).network()
        return len(network.blocks), any(
            "mlp" in name or name.startswith("norm") for name in network.state_dict()
        )

    assert (layers(), layers("model.bare=false")) == ((1, False), (2, True))


def test_a_grid_with_few_states_leaks():
    assert task_of("task=synthetic", "finetune.steps=2").leaks() == []
    assert task_of(
        "task=synthetic", "data=shift", "data.bands=2", "data.patches=1", "finetune.steps=2"
    ).leaks()


def test_a_users_mixer_is_checked_and_learns(tmp_path, capsys):
    own = ("attn=mixer", "attn.module=timm.layers.Attention", "attn.over=bands", "model.positions=absolute")
    short = ("finetune.steps=40", "finetune.batch_size=8", "model.depth=1", "evaluation.test_samples=8")
    result = ablations.train("task=synthetic", "data=shift", *own, *QUICK, *short, f"out={tmp_path}")
    assert "Samples" in capsys.readouterr().out
    assert result.metrics["test/accuracy"] > 1.5 * result.baselines["chance"]["test/accuracy"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=synthetic data=indian_pines", "Set data=recall, shift or parity"),
        ("data=recall", "synthetic grids"),
        ("task=synthetic data=parity model.depth=3", "model.bare=false"),
        ("task=synthetic data.bands=100000", "Lower data.bands"),
        ("task=synthetic data.symbols=1", "data.symbols=1 is not valid"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    assert message in mistake(*overrides.split())
