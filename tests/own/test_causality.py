"""Planted leaks of the future are all caught, and causal models all pass."""

import random

import pytest

from tests.own.folder import check, said, task_of, write

MODEL = """
class Planted(nn.Module):
    def __init__(self, length, mixer, leak, at, reach, when):
        super().__init__()
        self.mixer, self.leak, self.at, self.reach, self.when = mixer, leak, at, reach, when
        self.embed, self.head = nn.Embedding(SYMBOLS, 8), nn.Linear(8, SYMBOLS)
        self.places, self.gate = nn.Parameter(torch.randn(length, 8)), nn.Parameter(torch.zeros(()))
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True)

    def mix(self, x):
        length = x.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        if self.mixer == "topk":
            scores = (x @ x.mT).masked_fill(future, -1e9)
            return scores.masked_fill(scores < scores.topk(3).values[..., -1:], -1e9).softmax(-1) @ x
        if self.mixer == "fft":
            signal, response = (torch.fft.rfft(u, 2 * length, dim=-2) for u in (x, self.places / length))
            return torch.fft.irfft(signal * response, dim=1)[:, :length]
        if self.mixer == "experts":  # the shape that dropout sees follows later tokens
            chosen = x[..., 0] > 0
            return x.cumsum(1).index_put((chosen,), F.dropout(x[chosen], 0.5, self.training))
        return self.gru(x)[0] if self.mixer == "gru" else self.layer(x, future)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places
        mixed, here = self.mix(x), (torch.arange(x.shape[1]) == self.at)[:, None]
        if self.leak and self.when != ("eval" if self.training else "training"):
            later = x[:, self.at + self.reach, None]
            if self.leak == "choice":  # of one of its own features, so no gradient leads to the future
                later = x[:, self.at, None].gather(2, later.topk(1).indices)
            mixed = mixed + self.gate * here * later
        return self.head(mixed)

def model(length=16, mixer="gru", leak=None, at=0, reach=1, when="always", form="positions"):
    net = Planted(length, mixer, leak, at, reach, when)
    net.form = form
    return net

def data(split, length=16):
    return torch.randint(SYMBOLS, (8, length + 1))

def loss(model, batch):
    logits = (model.forward if model.form == "unhooked" else model)(batch[:, :-1])
    each = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none")
    each = each.view(len(batch), -1)
    forms = {"positions": each, "samples": each.mean(1), "weights": (each, batch[:, 1:] > 0)}
    return forms.get(model.form, (each.mean(), each.numel()))
"""
MIXERS = "attention", "gru", "topk", "fft", "experts"
FORMS = "positions", "samples", "weights", "mean", "unhooked"


@pytest.mark.parametrize("seed", range(18))
def test_a_leak_at_one_position_is_caught(seed):
    write(MODEL)
    draw = random.Random(seed)
    length = draw.choice([4, 8, 11, 24, 40])  # also that of the batch, the width and the vocabulary
    at = draw.randrange(length - 1)
    when = ("always", "training", "eval")[seed % 3]
    found = task_of(
        length=length,
        at=at,
        reach=draw.choice([1, 1, draw.randint(1, length - 1 - at)]),
        when=when,
        leak=("value", "choice")[seed % 2],
        mixer=draw.choice(MIXERS),
        form=FORMS[seed % 5],
    ).lookahead
    modes = {"always": {False, True}, "training": {True}, "eval": {False}}[when]
    assert {training for _, training in found.seen} == modes


@pytest.mark.parametrize("seed", range(10))
def test_a_causal_model_passes(seed):
    write(MODEL)
    draw = random.Random(seed)
    task = task_of(length=draw.choice([4, 8, 11, 24]), mixer=MIXERS[seed % 5], form=draw.choice(FORMS))
    assert task.lookahead.detail == "early positions do not depend on later ones."


def test_a_classifier_may_read_its_whole_input():
    write("""
def loss(model, batch):
    return F.cross_entropy(model(batch[:, 1:])[:, -1], batch[:, 0], reduction="none")
""")
    assert task_of(mixer="all").lookahead.outcome == "not applicable"


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_model_is_measured():
    write("def model(): return torch.jit.script(nn.Embedding(SYMBOLS, SYMBOLS))")
    assert task_of().lookahead.outcome == "passed"


def test_a_model_that_takes_no_reordered_input_is_unverified():
    write("""
def data(split): return torch.rand(8, 9).cumsum(1)
def model(): return nn.Linear(1, 3)
def loss(model, batch): return model(batch.diff().log()[..., None]).square().mean(2)
""")
    assert task_of().lookahead.outcome == "unverified"


def test_looking_ahead_can_be_the_comparison(capsys):
    check("own.allow_lookahead=true", mixer="mean,all")
    assert "Causality warning" in said(capsys)
