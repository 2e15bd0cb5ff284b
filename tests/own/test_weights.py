"""Losses with weights, padded batches, and the optional functions."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from ablations.store.curves import read_curves
from ablations.store.result import read_result
from tests.commands import only_run, train_on_two_ranks
from tests.own.folder import OWN, said, task_of, train, write

pytestmark = pytest.mark.usefixtures("few_cuts")

PADDED = """
def data(split):
    return [torch.randint(SYMBOLS, (length,)) for length in torch.randint(1, LENGTH, (24,)).tolist()]

def collate(samples):
    rows = nn.utils.rnn.pad_sequence([F.pad(row, (1, 0)) for row in samples], True, -100)
    lengths = list(map(len, samples))
    return {"x": rows[:, :-1].clamp(min=0), "y": rows[:, 1:], "lengths": lengths, "none": None}

def logits(model, batch):
    assert max(batch["lengths"]) == batch["x"].shape[1] and batch["none"] is None
    return model(F.pad(batch["x"], (0, LENGTH - batch["x"].shape[1])))[:, : batch["x"].shape[1]].mT

def each(model, batch):
    return F.cross_entropy(logits(model, batch), batch["y"], reduction="none")

def loss(model, batch):
    return each(model, batch), batch["y"] != -100

def scores(model, batch):
    return {"accuracy": (logits(model, batch).argmax(1) == batch["y"], batch["y"] != -100)}

def optimizer(model, lr):  # unlike Adam, it shows the size of a gradient
    return torch.optim.SGD(model.parameters(), lr)
"""
AUGMENTED = """
class Rows(list):
    def __getitem__(self, index): return Augmented(super().__getitem__(index)[None])[0]

def data(split, plain=data): return Rows(plain(split)) if split == "train" else plain(split)
"""
MEAN_AND_COUNT = """
def loss(model, batch):
    return F.cross_entropy(logits(model, batch), batch["y"]), sum(batch["lengths"])
"""
MASKED_BY_HAND = """
def loss(model, batch):
    losses = F.cross_entropy(logits(model, batch), batch["y"].clamp(min=0), reduction="none")
    return losses.masked_fill_(batch["y"] < 0, 0).mean(1)
"""
WORDS = "fit.lr=1", "evaluation.test_samples=null", "+own.options.std=0.3"


def weights(result):
    return load_file(result.folder / "model.safetensors")


def assert_same_run(one, other):
    assert_close(weights(one), weights(other), atol=1e-5, rtol=0)
    assert one.metrics == pytest.approx(other.metrics, abs=1e-5)
    curves = [[point.value for point in read_curves(run.folder)] for run in (one, other)]
    assert curves[0] == pytest.approx(curves[1], abs=1e-5)
    assert one.fingerprints.consumed == other.fingerprints.consumed


def test_a_weighted_run_with_augmentation_ignores_gradient_accumulation_and_ranks():
    write(PADDED + AUGMENTED)
    whole = train(*WORDS)
    assert_same_run(train(*WORDS, "out=cut", "trainer.accumulate=4", "evaluation.batch_size=5"), whole)
    train_on_two_ranks("two", *OWN, *WORDS, "trainer.accumulate=2")
    assert_same_run(two := read_result(only_run("two")), whole)
    assert two.provenance.hardware["devices"] == 2

    task = task_of(*WORDS)
    (model := task.functions.model(0).eval()).load_state_dict(weights(whole))
    batch = task.functions.module.collate(task.splits.sets["test"])
    expected = torch.nn.functional.cross_entropy(task.functions.module.logits(model, batch), batch["y"])
    assert whole.metrics["test/loss"] == pytest.approx(expected.item(), abs=1e-6)
    write(PADDED + AUGMENTED + MEAN_AND_COUNT)
    assert_same_run(train(*WORDS, "trainer.accumulate=2"), whole)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("loss = each", "(losses, weights)"),
        (MASKED_BY_HAND, "(losses, weights)"),
        ("usual = model\ndef model(std): return usual('next', std=std)", "Causality: its early"),
        ("def loss(model, batch): return each(model, batch).mean(1)", "(losses, weights)"),
        ("def loss(model, b): return logits(model, b)[:, 0].square() * (b['y'] >= 0)", "(losses, weights)"),
        ("def scores(model, b): return {'acc': logits(model, b).argmax(1) == b['y']}", "as a pair too"),
        ("def loss(model, b): return each(model, b).mean(), b['y'].numel()", "Samples: "),
        ("def loss(model, b): return logits(model, b)[:, 0].square()", "Samples: "),
        ("def loss(model, b): return each(model, b), each(model, b).mean()", "of one shape"),
        ("def loss(model, b): return each(model, b), each(model, b)", "weights with a gradient"),
        ("def loss(model, b): return each(model, b), b['y']", "numbers from 0 up"),
        (
            "pad = collate\ndef collate(rows): return pad(random.sample(rows, len(rows)))",
            "collate() is random",
        ),
        ("def optimizer(model): pass", "will be called as optimizer(model, lr)"),
        ("def optimizer(model, lr): return torch.optim.LBFGS(model.parameters())", "several passes"),
        ("def optimizer(net, lr): return torch.optim.SGD(model().parameters(), lr)", "not of the model"),
        ("def optimizer(model, lr): return torch.optim.SGD(model.parameters(), 0.1)", "fit.lr is not used"),
        ("def schedule(step, steps): return -1", "a number from 0 up"),
    ],
)
def test_what_would_give_a_wrong_result_is_refused(added, message, tmp_path):
    write(PADDED + added)
    with pytest.raises(ablations.InputError, match=re.escape(message)):
        train(*WORDS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_solved_position_is_not_taken_for_an_ignored_one():
    write("""
def loss(model, batch):
    logits = model(batch[:, 1:]) + 200 * (batch[:, 1:, None] < 5) * F.one_hot(batch[:, 1:], SYMBOLS)
    return F.cross_entropy(logits.mT, batch[:, 1:], reduction="none")
""")
    module = task_of().module("fit")
    assert 0.2 < (module.losses(module.batches.first()).values == 0).float().mean() < 0.8


def test_optimizers_that_take_no_closure_follow_the_schedule_and_resume():
    write("""
class Climbing(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["sum"] = self.state[weight].get("sum", 0) + group["lr"]
                weight.data.fill_(self.state[weight]["sum"])

def optimizer(model, lr, faster=3):
    return Climbing([model.places], {"lr": lr}), Climbing([model.embed.weight], {"lr": faster * lr})

def schedule(step, steps): return step / steps
""")
    found = weights(train("fit.lr=0.1"))
    assert [found[name].mean().item() for name in ("places", "embed.weight")] == pytest.approx([0.15, 0.45])
    task = task_of()
    first, second = (task.functions.optimizer(task.functions.model(0), 0.5) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.param_groups[1]["params"][0].mean() == 3
    for setting in "weight_decay", "warmup":
        with pytest.raises(ablations.InputError, match=f"fit.{setting} is not used"):
            task_of(f"fit.{setting}=0.5")


def test_a_run_that_ignored_a_function_is_not_reused(monkeypatch, capsys):
    write("def flops(model): return 1234\ndef schedule(step, steps): return 1")
    with monkeypatch.context() as patch:
        patch.setattr("ablations.tasks.own.under_test.ONCE_IGNORED", ())
        before = train()
    after = train()
    assert after.folder != before.folder and "schedule() was ignored" in said(capsys)
    assert (after.costs["flops"], after.stated_costs) == (1234, ["flops"])


def test_a_further_test_set_trains_nothing(capsys):
    write("usual = data\ndef data(split): return usual(split) // 4 if split == 'low' else usual(split)")
    before, after = train(), train("own.tests=[low]", "plan.metric=test/low/loss")
    assert "fit: reusing" in said(capsys) and after.stages[0].folder == before.stages[0].folder
    assert after.metrics["test/loss"] == before.metrics["test/loss"] != after.metrics["test/low/loss"]
    write("usual = data\ndef data(split): return usual(split).repeat(1, 1 + (split == 'long'))")
    with pytest.raises(RuntimeError, match=r'before training.*data\("long"\)'):
        task_of("own.tests=[long]")


def test_a_test_score_that_is_not_finite_is_refused():
    write("""
usual = data
def data(split): return usual(split).clamp(min=1) * (split != "test")
def scores(model, batch): return {"ratio": 1 / batch[:, 0]}
""")
    with pytest.raises(ablations.InputError, match="test/ratio is not finite"):
        train()
    assert read_result(only_run("runs")).status == "failed"
    write("""
def data(split): return torch.ones(9, 2).index_fill(0, torch.tensor([7]), torch.nan if split == "test" else 0)
def model(): return nn.Linear(2, 1)
def loss(model, batch): return model(batch)[:, 0].square()
""")
    with pytest.raises(ablations.InputError, match=re.escape('Sample 7 of toy.data("test") is not finite')):
        task_of()
