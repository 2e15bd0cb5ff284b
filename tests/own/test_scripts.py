"""Training scripts in their authors' style: their own loops give our scores, and our weights."""

import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.own.folder import check, said, task_of, train

pytestmark = pytest.mark.usefixtures("few_cuts")

SCRIPTS = Path(__file__).parent / "scripts"
WHOLE = "evaluation.test_samples=null"


def trained(name, *overrides):
    """The script's names, its run, and the stored weights."""
    source = Path(shutil.copy(SCRIPTS / f"{name}.py", "toy.py")).read_text()
    assert len(source.partition("# Added for task=own.")[2].splitlines()) < 15
    result = train(WHOLE, *overrides)
    return runpy.run_path("toy.py"), result, load_file(result.folder / "model.safetensors")


def test_a_gpt_trains_and_scores_as_in_its_own_loop(capsys):
    script, result, weights = trained("gpt", "fit.steps=6", "fit.lr=0.01")
    assert script["evaluate"](weights) == pytest.approx(result.metrics["test/loss"], abs=1e-5)
    module = task_of().module("fit")
    batches = [module.batches.first(step)["batch"] for step in range(6)]
    assert len(list(script["train"](module.network, batches, 0.01))) == 6
    for key in [key for key in weights if key.endswith("c_attn.bias")]:  # the keys' has only rounding errors
        weights[key] = module.network.state_dict()[key]
    assert_close(module.network.state_dict(), weights, atol=1e-5, rtol=0)
    check(decay="0.0,0.1")
    shown = said(capsys)
    assert "Causality passed" in shown and "Leakage passed" in shown and "no effect" not in shown


def test_a_transformers_model_on_padded_batches(capsys):
    pytest.importorskip("transformers")
    script, result, weights = trained("llama", "trainer.accumulate=2")
    assert script["evaluate"](weights) == pytest.approx(result.metrics["test/loss"], abs=1e-5)
    check(attention="sdpa,eager")
    shown = said(capsys)
    assert all(f"{name} passed Every arm" in shown for name in ("Causality", "Samples", "FLOPs")), shown


def test_a_timm_classifier_with_a_random_split():
    script, result, weights = trained("resnet")
    sets = task_of().splits.sets
    assert sorted(sets["train"].subset.indices + sets["val"].indices + sets["test"].indices) == [*range(60)]
    assert script["evaluate"](weights, sets["test"]) == pytest.approx(result.metrics["test/loss"], abs=1e-5)
