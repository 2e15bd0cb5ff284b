"""Any tensor that torch can train, and work that its FLOP counter cannot see."""

import pytest
import torch
from torch.testing import assert_close

from ablations.models.counting import count_flops
from ablations.models.weights import read_weights
from tests.own.folder import task_of, train, write

pytestmark = pytest.mark.usefixtures("few_cuts")

ODD = """
class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lazy = nn.Embedding(SYMBOLS, 4, sparse=True), nn.LazyLinear(SYMBOLS)
        self.turn = nn.Parameter(torch.randn(4, 4, dtype=torch.cfloat))
        self.poles = nn.Parameter(torch.randn(4, dtype=torch.cdouble))
        self.slots, self.slow = nn.Parameter(torch.randn(0, 4)), nn.Parameter(torch.ones(4, 4))
        self.slow._optim = {"lr": 1e-5, "weight_decay": 0.0}
        self.register_buffer("graph", torch.eye(4).to_sparse())

    def forward(self, tokens):
        x = (self.embed(tokens).cfloat() @ self.turn * self.poles).real.float() + self.slots.sum(0)
        return self.lazy(x @ (self.graph @ self.slow))

def model(): return Odd()
"""
SPARSE_ADAM = """
def optimizer(model, lr):
    dense = [model.turn, model.poles, *model.lazy.parameters()]
    return torch.optim.SparseAdam([model.embed.weight], lr), torch.optim.Adam(dense, lr)
"""


@pytest.mark.parametrize(("added", "words"), [("", []), ("", ["fit.optimizer=muon"]), (SPARSE_ADAM, [])])
def test_complex_empty_sparse_lazy_and_marked_tensors_train(added, words):
    write(ODD + added)
    result, initial = train(*words), task_of(*words).functions.model(0).state_dict()
    final = read_weights(result.folder / "model.safetensors")
    moved = {name: (final[name] - initial[name]).abs().max() for name in initial.keys() - {"graph", "slots"}}
    assert (0 < moved.pop("slow") < 5e-5) == (not added) and all(1e-4 < step < 0.1 for step in moved.values())
    assert final["graph"].is_sparse and "optim" in result.fingerprints.corrections


def test_compiled_and_lazy_layers_get_the_initialisation_of_plain_ones():
    write("""
def model(kind):
    head = nn.LazyLinear(SYMBOLS) if kind == "lazy" else nn.Linear(4, SYMBOLS)
    head = torch.compile(head, backend="eager") if kind == "fast" else head
    return nn.Sequential(nn.Embedding(SYMBOLS, 4), head)
""")
    plain, *others = (task_of(kind=kind) for kind in ("plain", "fast", "lazy"))
    for task in others:
        assert_close(*(list(one.functions.model(0).parameters()) for one in (task, plain)), atol=0, rtol=0)
    assert [list(task.corrections) for task in (plain, *others)] == [[], ["compiled"], []]


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy() @ x.detach().numpy())


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_work_that_the_counter_cannot_see_is_named():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.ones(1, 1, 16, 16)
    assert count_flops(lambda: Outside.apply(x)).unseen == ["Outside"]
    assert count_flops(lambda: StraightThrough.apply(x) @ x) == (2 * 16**3, [])
    assert count_flops(lambda: flex_attention(x, x, x) @ x) == (2 * 16**3, ["flex_attention"])
