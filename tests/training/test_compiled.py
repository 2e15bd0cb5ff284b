"""`trainer.compile`. These tests trace for real, and spare the suite Inductor's C++ compiler."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close

import ablations
from ablations.training.compiled import CompiledLoss
from tests.commands import only_run, refusal, train
from tests.models.building import ARM_FILES
from tests.own.folder import write
from tests.training.building import killed_at, prepared, weights

SMALL = ("model.depth=1", "model.dim=16", "model.num_heads=1")
MEAN = ("task=synthetic", "attn=mean", *SMALL)
WEIGHTED = """
def loss(model, batch, usual=loss):
    losses = usual(model, batch)
    return losses, torch.arange(losses.shape[1]).expand_as(losses) % 3
"""


@pytest.fixture
def compile_with(monkeypatch):
    """Give `torch.compile` another back end and forbid graph breaks. The call returns the list of graphs."""
    real = torch.compile

    def use(backend=lambda graph, inputs: graph):
        graphs = []

        def counting(graph, inputs):
            graphs.append(graph)
            return backend(graph, inputs)

        monkeypatch.setattr(
            torch, "compile", lambda loss, options: real(loss, backend=counting, fullgraph=True)
        )
        return graphs

    return use


def with_backward(change):
    """A back end whose backward pass returns `change(gradients)`."""

    def forward(graph, inputs):
        return make_boxed_func(graph)

    def backward(graph, inputs):
        return make_boxed_func(lambda *saved: change(graph(*saved)))

    return aot_autograd(fw_compiler=forward, bw_compiler=backward)


# Tracing is slow, so three of the arms are traced in the losses of other tasks alone.
CASES = {
    **{arm: ("task=synthetic", f"attn={arm}") for arm in ARM_FILES},
    "mixer": ("task=synthetic", "attn=mixer", "attn.module=timm.layers.Attention"),
    "patches": ("attn=patches", "decoder.dim=16", "decoder.num_heads=1"),  # in pretraining
    "mean": ("task=infill", "attn=mean"),
    "none": ("attn=none", "finetune.head=conv", "finetune.band_share=[0.1,0.1]"),
    **{
        memory: ("task=video", f"memory={memory}", "data.frames=12", "model.chunk=4")
        for memory in ("window", "dense", "ltm", "random")
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_loss_is_one_graph_for_all_its_steps_and_equals_the_eager_one(compile_with, name):
    graphs, stage = compile_with(), "pretrain" if name == "patches" else "finetune"
    compiled = CompiledLoss(prepared(*CASES[name], *SMALL, stage=stage), 2, "fp32")
    assert len(compiled.examples) == (11 if stage == "pretrain" else 1)
    expected = compiled.loss_and_gradients([150, 151])
    with compiled.in_use():
        assert_close(compiled.loss_and_gradients([150, 151]), expected, atol=1e-5, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_with_dropout_ends_alike_whether_eager_compiled_or_killed(compile_with, tmp_path, precision):
    words = (
        *MEAN,
        "model.depth=2",
        "model.drop_path=0.3",
        "attn.proj_drop=0.2",
        "trainer.accumulate=2",
        f"trainer.precision={precision}",
    )
    train(tmp_path / "eager", *words)
    graphs = compile_with()
    train(tmp_path / "unbroken", *words, "trainer.compile=true")
    assert len(graphs) == 1
    assert_close(weights(tmp_path / "unbroken"), weights(tmp_path / "eager"))
    assert only_run(tmp_path / "unbroken").name == only_run(tmp_path / "eager").name
    if precision == "fp32":  # resuming is the same in both
        return

    with killed_at(3):
        train(tmp_path / "killed", *words, "trainer.compile=true")
    assert list(tmp_path.glob("killed/stages/*/resume.ckpt"))
    train(tmp_path / "killed", *words, "trainer.compile=true")
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_a_users_weighted_loss_trains_as_the_eager_one(compile_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(WEIGHTED)
    graphs, words = compile_with(), ("task=own", "own.module=toy", "trainer.accumulate=2")
    for mode in ("false", "true"):
        train(tmp_path / mode, *words, f"trainer.compile={mode}")
    assert len(graphs) == 2  # the model counts its calls, which the first graph took for a constant
    assert_close(weights(tmp_path / "true"), weights(tmp_path / "false"))


def test_a_wrong_gradient_is_refused_even_behind_a_layer_that_is_initialised_to_zero(compile_with):
    module = prepared(*MEAN)
    module.network.head.weight.data.zero_()
    before, shape = {k: v.clone() for k, v in module.state_dict().items()}, module.network.embed.weight.shape
    compile_with(
        with_backward(lambda found: [x if x is None or x.shape != shape else 1.1 * x for x in found])
    )
    with (
        pytest.raises(ablations.InputError, match=r"embed\.weight is off by 10\.0%"),
        CompiledLoss(module, 2, "fp32").in_use(),
    ):
        pass
    assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.compiled is None


def test_other_dropout_masks_are_no_fault(compile_with):
    graphs = compile_with(lambda graph, inputs: lambda *given: (torch.rand(1), graph(*given))[1])
    module = prepared(*MEAN, "attn.proj_drop=0.2")
    with CompiledLoss(module, 2, "fp32").in_use():
        assert module.training and len(graphs) == 2  # the second is without dropout


def test_a_compiler_that_fails_names_the_setting(compile_with, tmp_path):
    compile_with(lambda graph, inputs: 1 / 0)
    assert "trainer.compile=false" in refusal(train, tmp_path, *MEAN, "trainer.compile=true")


@pytest.mark.parametrize("mode", ["cuda_graphs", True])
def test_gradients_accumulate_though_each_pass_overwrites_the_last(compile_with, mode):
    memory = {}

    def in_the_same_memory(gradients):  # as a CUDA graph's replay leaves them
        return [
            x
            if x is None
            else memory.setdefault(i, x.clone(memory_format=torch.contiguous_format)).copy_(x).detach()
            for i, x in enumerate(gradients)
        ]

    compile_with(with_backward(in_the_same_memory))
    compiled = CompiledLoss(prepared(*MEAN, mode=mode), 2, "fp32")
    expected = compiled.loss_and_gradients([4, 5, 6])
    if mode == "cuda_graphs":
        with compiled.in_use():
            assert_close(compiled.loss_and_gradients([4, 5, 6]), expected)
    else:  # which does not expect that, and whose trial must notice
        with pytest.raises(ablations.InputError, match="is not the eager one"), compiled.in_use():
            pass
