"""The four flaws of the published study, each looked for in the model that a run really builds."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from ablations.models.attention import FactorisedAttention
from tests.spectral.building import initialised, task_of


def fusion_maps(module):
    return {name: value for name, value in module.state_dict().items() if ".P_" in name}


def test_the_fusion_scale_survives_initialisation():
    unit, scaled = (
        initialised("attn=additive", "fusion=unit"),
        initialised("attn=additive", "fusion_init_scale=0.25"),
    )
    assert any(name.startswith("network.decoder") for name in fusion_maps(unit))
    assert all(value.any() for name, value in fusion_maps(unit).items() if name.endswith("weight"))
    for name, value in unit.state_dict().items():
        assert torch.equal(scaled.state_dict()[name], value * (0.25 if ".P_" in name else 1))


def deviations_on_the_first_batch(module):
    """Without the calibration's own code: `proj` is undone by least squares."""
    found = []

    def measure(arm, inputs, output):
        fused = torch.linalg.solve(
            arm.proj.weight.double(), (output - arm.proj.bias).double().flatten(0, 2).T
        )
        found.append(fused.std().item())

    for arm in module.modules():
        if isinstance(arm, FactorisedAttention):
            arm.register_forward_hook(measure)
    with torch.no_grad():
        module.eval().loss(module.batches.training(0, range(module.batches.batch_size)))
    return found


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_calibration_uses_the_built_model_and_a_real_batch(stage):
    common = ("seed=3", "attn.proj_drop=0.3", "model.drop_path=0.3", "finetune.band_share=[0.1,0.1]")
    calibrated = initialised("attn=additive", *common, stage=stage)
    target = deviations_on_the_first_batch(initialised("attn=less", *common, stage=stage))
    assert len(calibrated.notes["fusion_scales"]) == len(target)
    assert deviations_on_the_first_batch(calibrated) == pytest.approx(target, rel=0.01)
    uncalibrated = initialised("attn=additive", "fusion=unit", *common, stage=stage)
    assert deviations_on_the_first_batch(uncalibrated) != pytest.approx(target, rel=0.1)


@pytest.mark.parametrize("arm", ["less", "full", "additive", "sparse"])
def test_the_decoder_knows_where_masked_tokens_lie(arm):
    module = initialised(f"attn={arm}", "model.wavelength_code=0")  # rotary positions alone
    batch = module.batches.training(0, range(1))
    predicted = module.run(batch, module.network)[0].double()
    bands = [c for c in range(predicted.shape[0]) if c not in batch["visible_bands"][0]]
    patches = [n for n in range(predicted.shape[1]) if n not in batch["visible_patches"][0]]
    masked = predicted[bands][:, patches]
    assert (masked[0] - masked[-1]).abs().amax(-1).min() > 1e-5
    assert (masked[:, 0] - masked[:, -1]).abs().amax(-1).min() > 1e-5


@pytest.mark.parametrize(
    ("overrides", "clash"),
    [
        ("attn=less", False),
        ("attn=additive data.window=8", False),
        ("attn=less model.rope_period=null", True),
        ("attn=less model.rope_period=2 data.window=8", True),
        ("attn=full model.rope_period=null", False),
    ],
)
def test_a_run_says_when_patches_share_a_rotary_position(overrides, clash):
    task = task_of(*overrides.split())
    encoder, side = task.network("finetune").encoder, task.dataset.window
    image = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    shifted = [image.roll(shift, -1) for shift in range(2, side, 2)]
    with torch.no_grad():
        tokens, *moved = (encoder(x, torch.tensor([500.0, 900, 1600]))[:, 0, 0] for x in (image, *shifted))
    assert any(torch.allclose(tokens, other, atol=1e-5) for other in moved) == clash
    assert any("same rotary position" in notice for notice in task.notices) == clash


def test_one_seed_gives_all_arms_one_initialisation():
    starts = [initialised(f"attn={arm}").state_dict() for arm in ("less", "full", "additive", "sparse")]
    for one, other in itertools.combinations(starts, 2):
        shared = one.keys() & other.keys()
        assert len(shared) > 40
        assert_close(
            {name: one[name] for name in shared}, {name: other[name] for name in shared}, atol=0, rtol=0
        )
    reseeded = initialised("seed=1").state_dict()
    assert not any(torch.equal(value, reseeded[name]) for name, value in starts[0].items() if value.ndim > 1)
