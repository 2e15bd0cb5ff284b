from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ablations.kernels import SELECTORS, LtmCache, ltm_attention, selectors
from ablations.training.memory import PeakMemory
from tests.kernels.layouts import allowed_tokens, draw_inputs, draw_settings, in_mode
from tests.kernels.test_ltm import MODES, SMALL, choice, numbers_of_tokens, token_mask


def nosy(queries, keys):
    """Its scores depend on every tile that it is shown, and it writes over what it is given."""
    scores = queries.means @ (keys.means - keys.tokens.mean((2, 3))[:, :, None]).sin().mT + keys.frames / 9
    for tiles in queries, keys:
        tiles.tokens.zero_()
    return scores


EVERY = [*SELECTORS, nosy]


def case(seed, mode):
    settings = in_mode(draw_settings(seed), mode)
    inputs = draw_inputs(seed, settings["grid"], 1 + settings["teacher_forcing"])
    return settings, inputs, allowed_tokens(settings["grid"], settings["chunk"], settings["teacher_forcing"])


def dense_weights(q, k, allowed):
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~allowed, -torch.inf).softmax(3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("select", EVERY)
def test_a_selector_keeps_topk_allowed_tiles_and_recalls_no_more_than_the_oracle(select, mode):
    for seed in range(4):
        (settings, inputs, allowed), chosen, recalls = case(seed, mode), [], []
        output = ltm_attention(
            *inputs, **settings, select=select, on_select=chosen.append, on_recall=recalls.append
        )
        ltm_attention(*inputs, **settings, select="oracle", on_recall=recalls.append)
        mask = token_mask(chosen[0], numbers_of_tokens(settings))
        assert not (mask & ~allowed).any() and torch.equal(chosen[0] >= 0, choice(*inputs, **settings) >= 0)
        assert_close(output, F.scaled_dot_product_attention(*inputs, mask))
        assert_close(recalls[0], (dense_weights(*inputs[:2], allowed) * mask).sum(3).mean(2))
        assert (recalls[0] <= recalls[1] + 1e-6).all()


@pytest.mark.parametrize("select", ["minmax", "oracle"])
@pytest.mark.parametrize("seed", range(4))
def test_a_selector_follows_its_formula(seed, select):
    settings, (q, k, v), allowed = case(seed, "teacher_forcing")
    members = F.one_hot(numbers_of_tokens(settings)).T.bool()  # [T,L]
    averaging = members / members.sum(1, keepdim=True)
    if select == "oracle":
        scores = averaging @ dense_weights(q, k, allowed) @ members.T.float()
    else:
        products = [(averaging @ q)[:, :, :, None] * k[:, :, None, own] for own in members]
        scores = torch.stack([product.amax(3).sum(3) for product in products], dim=3)
    scores = scores.masked_fill(averaging @ allowed.float() @ averaging.T == 0, -torch.inf)
    chosen = choice(q, k, v, **settings, select=select)
    found = scores.gather(3, chosen.clamp(min=0)).masked_fill(chosen < 0, -torch.inf)
    assert_close(found, scores.topk(chosen.shape[3]).values)


def test_recent_keeps_the_first_frame_and_then_the_nearest():
    inputs, settings = draw_inputs(0, (6, 1, 2)), {"grid": (6, 1, 2), "tile": (1, 1, 1), "select": "recent"}
    assert choice(*inputs, **settings, topk=5, chunk=1)[0, 0, 9].tolist() == [1, 0, 9, 8, 7]
    assert choice(*inputs, **settings, topk=7)[0, 0, 6].tolist() == [0, 1, 6, 7, 4, 5, 8]


@pytest.mark.parametrize("select", EVERY)
@pytest.mark.parametrize("seed", range(4))
def test_a_selector_chooses_alike_in_training_and_in_a_cache_which_holds_no_future(seed, select):
    grid, tile, topk, chunk = (settings := draw_settings(seed)).values()
    both = draw_inputs(seed, grid, copies=2)
    cache, outputs = LtmCache(frame=grid[1:], tile=tile, topk=topk, chunk=chunk, select=select), []
    copies = [copy.split(chunk * grid[1] * grid[2], dim=3) for copy in both.chunk(2, dim=3)]
    for clean, noisy in zip(*copies, strict=True):
        outputs.append(cache.read(*noisy))
        cache.commit(*clean[1:])
    whole = ltm_attention(*both, **settings, teacher_forcing=True, select=select)
    assert_close(torch.cat(outputs, dim=2), whole.chunk(2, dim=2)[1])


def test_a_cache_measures_recall_over_its_past():
    (q, k, v), chosen, recalls = draw_inputs(1, (2, 3, 3)), [], []
    cache = LtmCache(frame=(3, 3), tile=(1, 2, 2), topk=3, chunk=1)
    cache.commit(k[:, :, :9], v[:, :, :9])
    cache.read(q[:, :, 9:], k[:, :, 9:], v[:, :, 9:], on_select=chosen.append, on_recall=recalls.append)
    numbers = numbers_of_tokens({"grid": (2, 3, 3), "tile": (1, 2, 2), "teacher_forcing": False})
    mask = (chosen[0][:, :, numbers[:9], :, None] == numbers).any(3)
    assert_close(recalls[0], (dense_weights(q[:, :, 9:], k, torch.tensor(True)) * mask).sum(3).mean(2))


@pytest.mark.parametrize("select", EVERY)
def test_scoring_in_blocks_bounds_the_memory_and_keeps_the_choice(select, monkeypatch):
    settings = {"grid": (64, 4, 4), "tile": (1, 1, 2), "topk": 2, "select": select}
    inputs = draw_inputs(0, settings["grid"])[:, :, :1, :, :2]
    at_once = choice(*inputs, **settings)
    monkeypatch.setattr(selectors, "CPU_SCORES", 2**15)
    with PeakMemory() as counted:
        assert torch.equal(choice(*inputs, **settings, on_recall=lambda recall: None), at_once)
    assert counted.peak < 4 * 512**2  # one score for each pair of tiles


@pytest.mark.parametrize("score", [torch.inf, -torch.inf, True, 3])
def test_no_score_changes_how_many_tiles_are_kept_or_which_are_allowed(score):
    inputs = draw_inputs(0, SMALL["grid"])
    chosen = choice(*inputs, **SMALL, select=lambda queries, keys: torch.full((len(keys),), score))
    assert ((chosen >= 0) & (chosen // 4 <= torch.arange(16)[:, None] // 4)).all()


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("quest", "is not a selector"),
        ("math.absent", "Cannot import"),
        ("math.pi", "is no function"),
        (lambda queries, keys: None, "returned NoneType"),
        (lambda queries, keys: keys.means, r"returned \[1, 2, 4, 8\]"),
        (partial(lambda queries, keys: (keys.tokens / keys.tokens).sum((0, 1, 3, 4))), "returned NaN"),
    ],
)
def test_a_wrong_selector_is_named(select, message):
    with pytest.raises(ValueError, match=message):
        ltm_attention(*draw_inputs(0, SMALL["grid"]), **SMALL, select=select)
