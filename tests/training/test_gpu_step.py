"""The modes of a step on a real GPU. Each compiled stage also makes its own trial against the eager step."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from ablations.store.curves import read_curves
from tests.commands import only_run, train
from tests.training.building import killed_at, weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

NOISY = (
    *("task=infill", "attn=less", "model.depth=2", "model.drop_path=0.2", "attn.proj_drop=0.1"),
    *("finetune.steps=8", "trainer.accelerator=gpu", "trainer.accumulate=2", "trainer.workers=0"),
)


@pytest.mark.parametrize("mode", ["false", "true", "cuda_graphs"])
def test_a_deterministic_run_repeats_exactly_though_it_is_killed(tmp_path, mode):
    words = (*NOISY, "trainer.deterministic=true", f"trainer.compile={mode}")
    train(tmp_path / "unbroken", *words)
    with killed_at(4):
        train(tmp_path / "killed", *words)
    train(tmp_path / "killed", *words)
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_cuda_graphs_with_gradient_accumulation_follow_the_eager_curves(tmp_path):
    counters.clear()
    for mode in ("false", "cuda_graphs"):
        train(tmp_path / mode, *NOISY, "trainer.precision=fp32", f"trainer.compile={mode}")
    eager, replayed = (
        [point.value for point in read_curves(only_run(tmp_path / mode))] for mode in ("false", "cuda_graphs")
    )
    assert replayed == pytest.approx(eager, rel=1e-2)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
