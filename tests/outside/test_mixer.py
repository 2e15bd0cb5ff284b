"""What a mixer is given, and which of its weights decay."""

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.testing import assert_close

from ablations.models.attention import ARMS, trusted_flops
from ablations.models.attention.mixer import Mixer
from ablations.models.decay import marked_matrices
from ablations.models.spectral.positions import Positions, rotary_tables
from ablations.training.optimisers import Recipe
from tests.outside.operators import Marked

HOME = "tests.outside.operators"


def mixer(name, **settings):
    torch.manual_seed(0)
    return Mixer(32, 4, module=f"{HOME}.{name}", **settings)


@pytest.mark.parametrize(
    ("over", "name"), [("grid", "full"), *((n, n) for n in ("bands", "patches", "axial"))]
)
def test_softmax_attention_with_rotate_is_the_built_in_arm(over, name):
    custom, built_in = mixer("Rotary", over=over), ARMS[name](32, 4, qkv_bias=True)
    built_in.load_state_dict(dict(zip(built_in.state_dict(), custom.state_dict().values(), strict=True)))
    whole = Positions.unmasked(torch.linspace(450, 2400, 6), (2, 3), 1.0)
    drawn = whole.select(torch.tensor([[0, 2, 5], [1, 2, 3]]), torch.tensor([[0, 1, 4, 5], [1, 2, 3, 5]]))
    for positions in whole, drawn:
        rope = rotary_tables(positions, custom.rotary_widths, 100.0, (400.0, 2500.0))
        grid = torch.randn(2, positions.wavelengths_nm.shape[1] + 1, positions.patches.shape[1] + 1, 32)
        assert_close(custom(grid, None, rope), built_in(grid, None, rope))
    assert trusted_flops(custom, 6, 6, (2, 3)) == built_in.flops(6, 6)


@pytest.mark.parametrize(
    ("name", "settings", "heads", "newly_given"),
    [
        ("Multihead", {}, 4, []),
        ("Heads", {}, 4, ["heads"]),
        ("Heads", {"options": {"heads": 2}}, 2, []),
        ("Heads", {"options": {"heads": "@num_heads"}}, 4, []),
        ("Heads", {"interface": 1}, 8, []),
        ("HeadsByOptions", {}, 4, ["dim", "heads"]),
        ("TwoHeads", {}, 2, []),
    ],
)
def test_the_head_count_arrives_under_any_name_unless_it_is_set(name, settings, heads, newly_given):
    built = mixer(name, **settings)
    assert (built.mixers["grid"].attention.num_heads, built.newly_given) == (heads, newly_given)


def test_a_mixer_that_is_given_nothing_new_is_the_same_model():
    assert not Mixer(32, 8, module=f"{HOME}.Heads").newly_given
    grid = torch.randn(1, 3, 3, 32)
    for name in "TwoHeads", "OwnSwitch":
        assert torch.equal(mixer(name)(grid), mixer(name, interface=1)(grid))


def test_multihead_attention_is_self_attention_that_forms_no_weights():
    built, grid = Mixer(32, 4, module="torch.nn.MultiheadAttention"), torch.randn(2, 3, 5, 32)
    inner, tokens, weights = built.mixers["grid"], grid.flatten(1, 2), []
    expected = inner(tokens, tokens, tokens)[0].view_as(grid)
    inner.register_forward_hook(lambda module, inputs, output: weights.append(output[1]))
    assert_close(built(grid), expected)
    assert inner.batch_first and weights == [None]


@pytest.mark.parametrize(("over", "sequences"), [("grid", 1), ("bands", 1), ("patches", 1), ("axial", 2)])
def test_a_stated_formula_is_for_one_sequence(over, sequences):
    assert trusted_flops(mixer("StatedFourier", over=over), 5, 3, None) == sequences * 3 * 24 * 32 * 32


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_mark_takes_away_the_decay_and_nothing_else(optimizer):
    model = nn.Sequential(Marked(4), Marked(4))
    one, other = model
    other.map.load_state_dict(one.map.state_dict())
    other.map.weight._no_weight_decay, initial = True, one.map.weight.clone()
    recipe = Recipe(1, 0.1, optimizer, (0.9, 0.95), weight_decay=0.5, warmup=0, clip=1.0)
    stepper, x = (
        recipe.optimizer_for(list(model.parameters()), marked_matrices(model).values()),
        torch.randn(3, 4),
    )
    (one(x) + other(x)).square().sum().backward()
    stepper.step()
    assert [value.mean().item() for value in (one.flagged, one.listed, one.plain)] == pytest.approx(
        [1, 1, 0.95]
    )
    assert_close(other.map.weight - one.map.weight, 0.05 * initial)


def test_a_file_stands_for_its_class_of_the_same_name(tmp_path, monkeypatch):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/PerToken.py").write_text(f"from {HOME} import PerToken")
    monkeypatch.syspath_prepend(tmp_path)
    assert Mixer(32, 4, module="scans.PerToken").built_as == "PerToken(dim=32)"


def test_timms_names_are_followed():
    model = VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=1)
    assert marked_matrices(model).keys() == {"cls_token", "pos_embed"}
    model.no_weight_decay = lambda: {"blocks.*.attn.qkv.weight", "head"}
    assert marked_matrices(model).keys() == {"blocks.0.attn.qkv.weight", "head.weight"}
