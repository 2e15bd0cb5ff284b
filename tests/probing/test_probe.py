"""`ablations.probe`, on tiny models with random weights."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ablations
from ablations import InputError, kernels
from ablations.kernels.selection import recall_gains
from ablations.kernels.selectors import mean
from ablations.kernels.tiling import cached_tiling
from ablations.probing import measuring
from ablations.probing.layers import allocate_tiles
from ablations.probing.result import Measurement, ProbeResult
from ablations.probing.settings import Layout, Setting, default_tiles
from ablations.probing.wording import detail
from ablations.training.memory import PeakMemory
from tests.kernels.test_switch import vit

GRID, TILE = (1, 4, 6), (1, 2, 2)
probe = partial(ablations.probe, grid=GRID, prefix=1, tiles=[TILE], keep=[0.5], select="mean")


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring, "MAX_ROUNDS", 1)


class Layers(nn.Module):
    """The first layer's attention is sharp and local, and the second's is spread out."""

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.positions = (
            6 * F.pad(F.one_hot(kernels.tile_numbers(GRID, TILE).flatten()), (0, 2, 1, 0)).float()
        )

    def forward(self, tokens, gain=1.0):
        x = self.dropout(tokens)[:, None]
        x = F.scaled_dot_product_attention(x + self.positions, x + self.positions, x)
        return gain * (x + F.scaled_dot_product_attention(x, x, x))[:, 0]


def tokens(*counts):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(count, 25, 8, generator=generator) for count in counts]


def test_the_table_holds_what_the_switch_gives():
    model, batches = Layers(), tokens(1, 4)
    found = probe(model, batches, keep=[1 / 3, 1.0], select=["mean", "oracle"])
    assert model.training  # as it was; and dropout was off, or no error would be 0
    assert " ".join(found.table) == "tile select keep topk density mass_recall error error_high speedup"
    assert found.table[["select", "topk"]].values.tolist() == [
        [s, k] for s in ("mean", "oracle") for k in (2, 6)
    ]

    inputs, recalls = torch.cat(batches), []
    dense = model.eval()(inputs)
    with kernels.use_ltm(grid=GRID, tile=TILE, topk=2, prefix=1, on_recall=recalls.append):
        errors = ((model(inputs) - dense).norm(dim=(1, 2)) / dense.norm(dim=(1, 2))).numpy()
    row, full = found.table.iloc[0], found.table.iloc[1]
    assert row.error == pytest.approx(errors.mean(), rel=1e-4)
    assert row.error_high == pytest.approx(stats.ttest_1samp(errors, 0).confidence_interval().high, rel=1e-4)
    assert row.mass_recall == pytest.approx(torch.stack(recalls).mean().item())
    assert (full.error, full.mass_recall) == pytest.approx((0, 1), abs=1e-5)
    assert (found.table.speedup > 0).all()


def test_density_is_the_kernels_arithmetic_with_its_padding():
    tile, q = (1, 4, 4), torch.randn(1, 1, 25, 8)
    row = probe(Layers(), tokens(1), tiles=[tile]).table.iloc[0]
    switch = kernels.use_ltm(grid=GRID, tile=tile, topk=int(row.topk), prefix=1, select="recent")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), switch:
        F.scaled_dot_product_attention(q, q, q)
    assert row.density == pytest.approx(counter.get_total_flops() / (4 * 8 * 25**2))


def test_the_choice_is_the_cheapest_row_whose_upper_end_is_within_and_its_code_applies_it():
    model, (batch,) = Layers().eval(), tokens(4)
    run = partial(probe, model, [batch], keep=[5 / 6, 1 / 6, 0.5], select="minmax")
    table = (strict := run(max_error=0)).table
    assert strict.choice is None
    assert run(max_error=table.error[2]).choice.topk == 5
    found = run(max_error=table.error_high[2])
    assert found.choice.topk == 3
    names = {"ablations": ablations, "model": model, "batch": batch}
    exec(f"{found.code}\n    output = model(batch)", names)
    errors = (names["output"] - model(batch)).norm(dim=(1, 2)) / model(batch).norm(dim=(1, 2))
    assert errors.mean().item() == pytest.approx(found.choice.error)


def test_of_equal_densities_the_least_error_is_chosen_and_a_clearly_faster_row_is_named():
    def result(speedup):
        trials = [
            Measurement([0.12, 0.12, 0.12], Setting(TILE, "minmax", 0.5, 3, 0.5), [1], 0.9, "torch"),
            Measurement([0.08, 0.10, 0.12], Setting(TILE, "mean", 0.5, 3, 0.5), [1], 0.9, "torch"),
            Measurement([0.10, 0.10, 0.10], Setting((1, 4, 2), "mean", 0.6, 2, 0.6), [1], speedup, "torch"),
            Measurement([0.90, 0.90, 0.90], Setting((1, 4, 2), "mean", 0.3, 1, 0.3), [1], 9, "torch"),
        ]
        return ProbeResult("model", Layout(GRID, 0), 0.2, "error", trials, {}, [])

    assert result(1.5).choice.name == 1
    assert "fastest within that error keeps 2 of 3 tiles" in detail(result(1.5))
    assert "fastest" not in detail(result(1.01))


def test_batches_of_each_form_give_one_result_even_if_the_model_draws_and_overwrites():
    def model(tokens, gain=1.0):
        return {"features": Layers().eval()(tokens.add_(torch.randn(25, 8)), gain), "steps": torch.tensor(3)}

    batches = tokens(2, 2)
    forms = (
        batches,
        [(x, 2.0) for x in batches],
        ({"tokens": x, "gain": 2.0} for x in batches),
        torch.cat(batches),
    )
    errors = [probe(model, form, keep=[0.5, 1]).table.error.tolist() for form in forms]
    assert errors == [pytest.approx([errors[0][0], 0], abs=1e-5)] * 4
    assert all(map(torch.equal, batches, tokens(2, 2)))


def test_a_timm_model_gives_its_layout_and_is_judged_by_its_features():
    model, images = vit("vit_small_patch14_reg4_dinov2")
    found = ablations.probe(model, [images], keep=0.5)
    explicit = ablations.probe(
        lambda x: model.forward_features(x), [images], keep=0.5, grid=(1, 5, 6), prefix=5
    )
    assert found.layout == ((1, 5, 6), 5) and found.table.error.equals(explicit.table.error)


def test_a_measure_of_ones_own():
    def largest(sparse, dense):
        return dense.sub_(sparse).abs().amax((1, 2))

    found = probe(Layers(), tokens(2, 2), keep=[0.5, 1], measure=largest)
    assert found.inputs == 4 and found.table.error[0] > 0.01 and found.table.error[1] < 1e-5
    flat = probe(Layers(), tokens(2, 2), measure=lambda sparse, dense: 0.5)
    assert flat.trials[0].errors == [0.5, 0.5]
    assert "no width" in str(flat.warnings) and "no width" not in str(found.warnings)
    broken = probe(Layers(), tokens(2, 2), measure=lambda sparse, dense: float("nan"))
    assert broken.choice is None and "not finite" in broken.warnings[-1]


def test_dense_outputs_are_computed_once_for_each_input():
    dense_passes = []

    def model(x):
        output = Layers().eval()(x)
        with torch._C.DisableTorchFunction():
            dense_passes.append(torch.equal(output, Layers().eval()(x)))
        return output

    probe(model, tokens(1, 1, 1), keep=[1 / 6, 1 / 3, 0.5])
    assert sum(dense_passes) == 3 + 2  # two more on the first batch look for cross-attention


def test_memory_grows_neither_with_the_settings_nor_with_the_square_of_the_tokens(monkeypatch):
    monkeypatch.setattr("ablations.kernels.selectors.CPU_SCORES", 2**15)
    monkeypatch.setattr("ablations.kernels.backends.gathered.CPU_SPAN", 2**15)

    def model(x):
        return F.scaled_dot_product_attention(*[F.scaled_dot_product_attention(x, x, x)] * 3)

    def peak(frames, keep):
        batches = list(torch.randn(2, 1, 1, 256 * frames, 8))
        with PeakMemory() as memory:
            probe(model, batches, grid=(frames, 16, 16), prefix=0, tiles=[(1, 4, 4)], keep=keep)
        return memory.peak

    small = peak(1, [0.5])
    assert peak(1, [0.125, 0.25, 0.375, 0.5]) < 1.05 * small
    assert peak(4, [0.125]) < 4 * small


@pytest.mark.parametrize("counts", [(6,), (1,) * 6])
def test_the_layers_topks_keep_the_budget_and_are_judged_on_other_inputs(counts):
    model, inputs = Layers().eval(), tokens(6)[0]
    layers = probe(model, inputs.split(counts)).per_layer
    assert layers.topk == [1, 5]  # the local layer needs one tile, of the 3 that each had
    with kernels.use_ltm(grid=GRID, tile=TILE, topk=layers.topk, prefix=1):
        sparse = model(inputs[1:])
    errors = (sparse - model(inputs[1:])).norm(dim=(1, 2)) / model(inputs[1:]).norm(dim=(1, 2))
    assert layers.errors == pytest.approx(errors.tolist(), rel=1e-4) and layers.difference[2] < 0

    inputs[1:] *= 100  # which, were they counted, would make both layers alike
    assert probe(model, inputs.split(counts)).per_layer.topk == [1, 5]


def test_tiles_go_where_they_save_most_error_and_ties_are_spread_evenly():
    even = np.full((3, 4), 0.25)
    assert allocate_tiles(even, np.ones(3), 2) == allocate_tiles(even, np.zeros(3), 2) == [2, 2, 2]
    assert allocate_tiles(even, np.array([1.0, 9.0, 1.0]), 2) == [1, 4, 1]
    # The first layer misses nothing with two tiles, which does not show that it could do with one.
    assert allocate_tiles(np.array([[0.5, 0.5, 0, 0], [0.7, 0.1, 0.1, 0.1]]), np.array([0.0, 1.0]), 2) == [
        2,
        2,
    ]


def test_recall_gains_add_up_to_mass_recall():
    q, k = torch.randn(2, 2, 3, 30, 8, generator=torch.Generator().manual_seed(0))
    tiling, recalls = cached_tiling((1, 5, 6), (1, 2, 4), 1, q.device), []
    gains = recall_gains(*(tiling.summarise(tiling.tile(x)) for x in (q, k)), mean)
    for topk in range(1, 7):
        kernels.ltm_attention(q, k, k, grid=(1, 5, 6), tile=(1, 2, 4), topk=topk, on_recall=recalls.append)
    torch.testing.assert_close(gains.cumsum(2), torch.stack(recalls, 2))


def test_default_tiles_suit_the_grid():
    assert default_tiles((1, 32, 32)) == [(1, 4, 4), (1, 8, 8)]
    assert default_tiles((1, 14, 14)) == [(1, 2, 2), (1, 4, 4)]
    assert default_tiles((21, 30, 52)) == [(4, 4, 4), (4, 8, 4)]
    assert default_tiles((1, 1, 3)) == [(1, 1, 1)]


def test_one_input_is_measured_but_says_that_it_has_no_interval(capsys):
    found = probe(Layers(), tokens(1), max_error=100)
    assert found.choice is None and found.table.error[0] > 0 and found.table.error_high.isna().all()
    assert "too few for an interval" in capsys.readouterr().out


def windowed(x):
    windows = x[:, 1:].reshape(-1, 1, 4, 8)
    return F.scaled_dot_product_attention(windows, windows, windows)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": nn.Linear(8, 8)}, "never called"),
        ({"model": windowed}, r"(?s)queries \[12, 1, 4, 8\].*in windows"),
        ({"prefix": 0}, r"make 24 tokens.*\[2, 1, 25, 8\]"),
        ({"grid": None}, "grid of the model's tokens"),
        ({"grid": (81, 480, 832)}, "not pixels"),
        ({"batches": []}, "no batches"),
        ({"batches": iter(lambda: (), None)}, "too many"),
        ({"batches": ["photo.png"]}, "of type str"),
        ({"batches": [(tokens(2)[0], 0.0)]}, "zero or not finite"),
        ({"model": lambda x: Layers()(x).argmax(2)}, "without floating-point"),
        ({"tiles": [(1, 64, 64)]}, "mostly padding"),
        ({"tiles": (1, 2, 2)}, "three positive integers"),
        ({"keep": [25]}, "not a fraction"),
        ({"keep": []}, "nothing to try"),
        ({"select": "absent.selector"}, "Cannot import"),
        ({"select": lambda queries, keys: None}, "returned NoneType"),
        ({"backend": "triton"}, "^backend=triton"),
        ({"max_error": -1}, "no tolerance"),
        ({"measure": lambda sparse, dense: sparse}, r"returned \[2, 25, 8\]"),
        ({"out": Path(__file__) / "probe"}, "Cannot write"),
    ],
)
def test_bad_input_is_named(changes, words):
    with pytest.raises(InputError, match=words):
        probe(**{"model": Layers(), "batches": tokens(2)} | changes)


@pytest.mark.plots
def test_it_writes_a_page_a_table_and_figures():
    found = probe(Layers(), tokens(2, 2), keep=[1 / 6, 0.5], max_error=10, name="<b>mine</b>")
    assert found.folder.parent == Path("runs/probes")
    page = (found.folder / "probe.html").read_text()
    assert page.count("<img") == 4 and "<b>mine" not in page and found.code in page
    assert len([path for path in found.folder.glob("figures/*") if path.stat().st_size > 1000]) == 8
    stored = pd.read_csv(found.folder / "probe.csv")
    pd.testing.assert_frame_equal(stored, found.table.assign(tile="1x2x2"))
    record = json.loads((found.folder / "probe.json").read_text())
    assert (record["format"], record["choice"], record["rows"][1]["errors"]) == (1, 0, found.trials[1].errors)


def test_timing_waits_for_any_accelerator(monkeypatch):
    waits, apple = [], torch.device("mps")  # whose own `synchronize` takes no device
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    measuring.best_seconds([lambda: waits.append("work")], apple)
    assert waits == [apple, "work", apple]


def attend(x, context):
    return x + F.scaled_dot_product_attention(x, context, 2 * context)


def after_self_attention(x, text):
    return attend(attend(x, x), text.sin())


def before_self_attention(x, text):
    return attend(x := attend(x, text), x)


def with_a_text_encoder(x, text):
    encoded = attend(text.sin(), text.sin())
    return attend(attend(x, x), encoded)


@pytest.mark.parametrize(
    ("model", "call"), [(after_self_attention, 2), (before_self_attention, 1), (with_a_text_encoder, 3)]
)
def test_cross_attention_of_the_grids_length_is_refused(model, call):
    x, text = 3 * torch.randn(2, 2, 1, 24, 8, generator=torch.Generator().manual_seed(0))
    batch = (x, text) if model is before_self_attention else {"x": x, "text": text.long()}
    with pytest.raises(InputError, match=f"call {call} of .* is cross-attention"):
        probe(model, [batch], prefix=0)
