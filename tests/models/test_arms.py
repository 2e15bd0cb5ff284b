"""The contract of an arm, for every YAML file in conf/attn; then what is particular to each."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from ablations.models import build_attention
from ablations.models.attention import ARMS
from ablations.operators.settings import BUILT_IN_ARMS
from tests.models.building import ARM_FILES, arm_factory, noise, random_rope, scrambled
from tests.models.literal import literal_forward, pool

every_arm = pytest.mark.parametrize("name", ARM_FILES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)  # dropout, and the weights of an arm that is not scrambled


@every_arm
@pytest.mark.parametrize("patch_grid", [(2, 3), None])
def test_every_weight_learns_and_samples_stay_apart(name, patch_grid):
    arm = scrambled(arm_factory(name)(32, 2))
    x, rope = noise(3, 6, 7, 32), random_rope(arm, 3, 5, 6)
    y = arm(x, None, rope, patch_grid)
    assert y.shape == x.shape
    assert_close(
        arm(x[1:2], None, tuple(table[1:2] for table in rope), patch_grid), y[1:2], atol=1e-4, rtol=1e-4
    )
    y.square().sum().backward()
    assert [name for name, parameter in arm.named_parameters() if not parameter.grad.any()] == []


@every_arm
def test_positions_matter_to_an_arm_that_asks_for_them(name):
    arm, x = scrambled(arm_factory(name)(32, 2)), noise(1, 6, 7, 32)
    unmoved = torch.allclose(arm(x), arm(x, None, random_rope(arm, 1, 5, 6)), atol=1e-4)
    assert unmoved == (arm.rotary_widths == (0, 0))


@every_arm
def test_runs_under_bf16(name):
    options = {"qk_norm": True} if "qk_norm" in ARM_FILES[name].read_text() else {}
    arm, x = arm_factory(name, **options)(32, 2), noise(2, 5, 5, 32)
    rope = random_rope(arm, 1, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = arm(x, None, rope, (2, 2))
    assert y.dtype == torch.bfloat16
    assert (y - arm(x, None, rope, (2, 2))).norm() < 0.05 * y.norm()


@every_arm
def test_dropout_acts_only_in_training(name):
    arm, x = arm_factory(name, proj_drop=0.5)(32, 2), noise(1, 4, 5, 32)
    assert not torch.equal(arm(x), arm(x))
    assert torch.equal(arm.eval()(x), arm(x))


@every_arm
def test_a_mask_is_obeyed_or_refused(name):
    arm, x, mask = scrambled(arm_factory(name)(32, 2)), noise(1, 4, 5, 32), torch.eye(5, dtype=torch.bool)
    if arm.takes_spatial_mask:
        assert torch.allclose(arm(x, mask), arm(x)) == (name == "none")  # which sees no other patch anyway
    else:
        with pytest.raises(ValueError, match="spatial_mask"):
            arm(x, mask)


def counted_flops(run):
    # The counter reports nothing for fused attention on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@every_arm
@pytest.mark.parametrize(("bands", "patch_grid"), [(8, (2, 4)), (2, (8, 8))])
def test_flops_match_the_counter(name, bands, patch_grid):
    patches = patch_grid[0] * patch_grid[1]
    arm = arm_factory(name)(32, 2)
    counted = counted_flops(lambda: arm(noise(1, bands + 1, patches + 1, 32), patch_grid=patch_grid))
    # Arm D also multiplies the padding of its last tile of CLS tokens.
    assert arm.flops(bands, patches, patch_grid) == pytest.approx(
        counted, rel=0.05 if name == "sparse" else 0
    )


@pytest.mark.parametrize("name", ["less", "additive"])
@pytest.mark.parametrize("options", [{"rank": 3, "qk_norm": True}, {"skip_pool": True}])
def test_flops_follow_the_options(name, options):
    arm = arm_factory(name, **options)(32, 2)
    assert arm.flops(4, 6) == counted_flops(lambda: arm(noise(1, 5, 7, 32)))


@pytest.mark.parametrize("name", ["less", "additive"])
@pytest.mark.parametrize(("bands", "patches"), [(9, 4), (1, 40)])  # arm A contracts V first, then U first
def test_fast_form_equals_the_literal_one(name, bands, patches):
    mask = (noise(patches + 1, patches + 1) > 0) | torch.eye(patches + 1, dtype=torch.bool)
    for rank, qkv_bias, qk_norm, skip_pool in itertools.product([1, 2], *[[False, True]] * 3):
        options = {"rank": rank, "qkv_bias": qkv_bias, "qk_norm": qk_norm, "skip_pool": skip_pool}
        arm = scrambled(build_attention(name, dim=32, num_heads=2, **options)).double()
        x = noise(2, bands + 1, patches + 1, 32).double().requires_grad_()
        rope = tuple(table.double() for table in random_rope(arm, 2, bands, patches))
        fast, literal = arm(x, mask, rope), literal_forward(arm, x, mask, rope)
        assert_close(fast, literal)
        assert_close(arm.proj(arm.fuse(*arm.branches(x, mask, rope))), literal)
        inputs = [x, *arm.parameters()]
        assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (fast, literal)))


def test_pool_keeps_its_value_bias_right_under_dropout():
    arm = scrambled(build_attention("less", dim=32, num_heads=2, qkv_bias=True, attn_drop=0.5))
    module, norm, z = arm.low_dim_pool.channel_pool, arm.low_dim_pool.channel_norm, noise(2, 3, 7, 8)
    torch.manual_seed(0)
    fast = module(z, norm)
    torch.manual_seed(0)
    assert_close(fast, z[:, :, 0] + pool(module, norm(z)))


@pytest.mark.parametrize("patch_grid", [(3, 5), None])
def test_sparse_with_every_tile_equals_full(patch_grid):
    sparse = scrambled(arm_factory("sparse", topk=100, qk_norm=True)(32, 2))
    full = arm_factory("full", qk_norm=True)(32, 2)
    full.load_state_dict(sparse.state_dict())
    x, rope = noise(2, 6, 16, 32).requires_grad_(), random_rope(full, 2, 5, 15)
    ours, theirs = sparse(x, None, rope, patch_grid), full(x, None, rope)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)), atol=1e-3, rtol=1e-3)


def test_sparse_reads_topk_tiles_and_every_cls_token():
    arm = scrambled(arm_factory("sparse", topk=1)(32, 1))
    x = noise(1, 5, 17, 32).requires_grad_()
    y = arm(x, patch_grid=(4, 4))
    read_by_real, read_by_cls = (
        torch.autograd.grad(y[0, *position].sum(), x, retain_graph=True)[0][0].any(-1)
        for position in [(2, 3), (0, 3)]
    )
    assert read_by_cls.all() and read_by_real[0].all() and read_by_real[:, 0].all()
    read_by_real[2, 3] = False  # its own query
    bands, patches = read_by_real[1:, 1:].nonzero().T
    assert len(bands) in (7, 8)
    assert (
        len({(c // 2, n // 8, n % 4 // 2) for c, n in zip(bands.tolist(), patches.tolist(), strict=True)})
        == 1
    )


@pytest.mark.parametrize(
    ("name", "options", "reach"),
    [
        ("none", {}, lambda row, column: row & column),
        ("mean", {}, lambda row, column: row | column),
        ("bands", {}, lambda row, column: column),
        ("patches", {}, lambda row, column: row),
        ("mixer", {"over": "bands"}, lambda row, column: column),
        ("mixer", {"over": "patches"}, lambda row, column: row),
        *((name, {}, lambda row, column: row | ~row) for name in ("axial", "linear", "mixer")),
    ],
)
def test_a_control_reads_just_the_tokens_that_it_should(name, options, reach):
    x = noise(1, 4, 5, 32).requires_grad_()
    scrambled(arm_factory(name, **options)(32, 2))(x)[0, 2, 3].sum().backward()
    row, column = torch.broadcast_tensors(torch.arange(4)[:, None] == 2, torch.arange(5) == 3)
    assert torch.equal(x.grad[0].any(-1), reach(row, column))


def test_linear_attention_equals_its_quadratic_form():
    arm, x = scrambled(arm_factory("linear")(32, 2)).double(), noise(2, 4, 5, 32).double()
    q, k, v = arm.qkv(x).view(2, 20, 3, 2, 16).permute(2, 0, 3, 1, 4)
    weights = (torch.nn.functional.elu(q) + 1) @ (torch.nn.functional.elu(k) + 1).mT
    attended = weights / weights.sum(-1, keepdim=True) @ v
    assert_close(arm(x), arm.proj(attended.transpose(1, 2).reshape_as(x)), atol=1e-6, rtol=0)


def test_the_schema_knows_the_built_in_arms():
    assert {name: f"{arm.__module__}.{arm.__name__}" for name, arm in ARMS.items()} == BUILT_IN_ARMS


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cubic", {}, "Choose from less, full"),
        ("full", {"num_heads": 3}, "dim=32 does not divide"),
        ("less", {"channel_dim": 5}, "channel_dim=5 must be a multiple"),
        ("less", {"channel_dim": 8, "spatial_dim": 16}, "Kronecker fusion needs"),
        ("less", {"rank": 0}, "at least 1"),
        ("additive", {"fusion_init_scale": -1}, "finite and at least 0"),
        ("additive", {"fusion_init_scale": float("nan")}, "finite and at least 0"),
        ("sparse", {"topk": 0}, "topk=0"),
        ("sparse", {"attn_drop": 0.1}, "attn_drop=0.1"),
        ("linear", {"attn_drop": 0.1}, "attn_drop=0.1"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        build_attention(name, **{"dim": 32, "num_heads": 2, **options})
