"""What is measured of a user's model and data before training."""

import re
from pathlib import Path

import pytest

import ablations
from ablations.tasks.own.leakage import leakage_check
from tests.commands import refusal
from tests.own.folder import check, said, study, task_of, train, write

pytestmark = pytest.mark.usefixtures("few_cuts")

APART = """
def data(split):
    tokens = torch.randint(SYMBOLS, (8, LENGTH + 1))
    return [{"x": row[:-1], "y": row[1:], "source": torch.randn(LENGTH)} for row in tokens]

def loss(model, batch):
    logits = model(batch["x"]) * batch["source"].mean(1)[:, None, None]
    return F.cross_entropy(logits.mT, batch["y"], reduction="none")
"""


def outcomes(**values):
    return {check.name: check.outcome for check in task_of(**values).model_checks()}


def test_an_arm_that_sees_the_future_is_stopped_before_training(capsys):
    with pytest.raises(ablations.InputError, match="Failed: Causality"):
        study(mixer="mean,gated,all,next,chunks")
    blamed = re.findall(r"mixer=(\w+) sees the future, and toy mixer=mean does not", said(capsys))
    assert blamed == ["all", "next", "chunks"] and not list(Path().glob("runs/*"))


def test_a_field_that_all_arms_may_see_whole_hides_no_other(capsys):
    write(APART)
    assert "Failed: Causality" in refusal(lambda: check(mixer="mean,next"))
    assert "early losses depend on later positions of batch['x']. Is its mask right?" in said(capsys)


def test_arms_that_all_look_both_ways_get_a_warning(capsys):
    check(mixer="all", dim="8,12")
    assert "Causality warning Every arm: its early losses depend on later positions" in said(capsys)


def test_a_sound_model_passes_every_check():
    names = ["Gradients", "Samples", "Repeats", "Seed", "FLOPs", "Causality"]
    assert outcomes(mixer="gated", drop=0.5, augment=True) == dict.fromkeys(names, "passed")


@pytest.mark.parametrize(
    ("flaw", "name", "outcome"),
    [
        ("batch_mean", "Samples", "failed"),
        ("batch_norm", "Samples", "warning"),
        ("always_dropout", "Repeats", "failed"),
        ("unused", "Gradients", "warning"),
        ("not_finite", "Gradients", "failed"),
        ("unseeded", "Seed", "failed"),
        ("counter", "Seed", "failed"),
    ],
)
def test_a_flaw_is_named_by_its_own_check_alone(flaw, name, outcome):
    assert {name: found for name, found in outcomes(flaw=flaw).items() if found != "passed"} == {
        name: outcome
    }


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("MODEL = model()\ndef model(): return MODEL", "returns parameters that it returned before"),
        (
            "def data(split): return np.random.default_rng().integers(9, size=(8, 17))",
            "other samples each time",
        ),
        ("usual = loss\ndef loss(model, batch): return usual(model, batch).detach()", "has no gradient"),
    ],
)
def test_a_single_run_is_checked_too(added, message):
    write(added)
    with pytest.raises(ablations.InputError, match=message):
        train()


def test_an_option_without_effect_is_named(capsys):
    check(flaw="null,unknown", drop=0.5)
    assert "changing own.options.flaw has no effect" in said(capsys)


def test_flops_are_those_of_one_sample():
    task = task_of()
    assert task.costs(task.module("fit")) == {"flops": 2 * 16 * 8 * (16 + 8 + 11)}


def test_a_held_out_sample_in_training_fails_unless_that_is_allowed(capsys):
    write("""
ROWS = torch.randint(SYMBOLS, (12, LENGTH + 1))
def data(split):
    rows = {"train": ROWS[:8], "val": ROWS[8:10], "test": ROWS[[10, 11, 5]]}[split]
    return [(row, index, f"{split}-{index}") for index, row in enumerate(rows)]
usual = loss
def loss(model, batch): return usual(model, batch[0])
""")
    assert "Failed: Leakage" in refusal(lambda: check(mixer="mean,gated"))
    assert "has 1 of the held-out samples, such as test[2], which is train[5]" in said(capsys)
    with pytest.raises(ablations.InputError, match="Leakage: Training has 1"):
        train()
    check("own.allow_leaks=true", mixer="mean,gated")
    assert "Leakage warning" in said(capsys)


def test_leakage_passes_only_where_every_sample_was_compared(monkeypatch):
    assert leakage_check(task_of(augment=True).splits)[0] == "unverified"
    assert leakage_check(splits := task_of().splits)[0] == "passed"
    monkeypatch.setattr("ablations.tasks.own.leakage.MAX_SEARCHED", 10)
    assert "only 22 of 36 samples" in leakage_check(splits)[1]


def test_arms_that_are_scored_on_other_samples_must_be_kept_apart(capsys):
    assert "Failed: Data" in refusal(lambda: check(held_out="4,6"))
    check("plan.by=[own.options.held_out]", held_out="4,6", mixer="mean,gated")
    assert "Start passed All 4 parameters" in said(capsys)
