"""Each mistake in a user's functions gets an error that says what to write."""

import re
import traceback

import pytest

import ablations
from tests.own.folder import task_of, train, write

OWN_GENERATOR = """
class Set:
    def __len__(self): return 4
    def __getitem__(self, index): return np.random.default_rng().random()
def data(split): return Set()
"""


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("del loss", "toy.py has no function loss(model, batch)"),
        ("def data(): pass", "toy.data() will be called as data(split)"),
        ("def model(width): pass", "toy.model() needs width. Add +own.options.width=..."),
        ("def model(): return Toy", "It must return an nn.Module"),
        ("def model(): return nn.LazyLinear(3)", "has lazy layers"),
        ("def loss(model, batch): return model(batch[:, 1:]).mean()", 'pass reduction="none"'),
        ("def loss(model, batch): return model(batch[:, 1:])", "of shape [2, 16, 11] for 2 samples"),
        ("def loss(model, batch): return model(batch[:, 1:])[..., 0].flatten()", "as with .view(B, -1)"),
        ("def loss(model, batch): return model(batch[:, 1:])[:, 0, :1] - batch[:, 0]", "the shape [B,B]"),
        ("def scores(model, batch): return {'hits': 0.5}", "returned a float as hits"),
        ("def scores(model, batch): return {'a/b': batch}", "cannot call a score 'a/b'"),
        ("def data(split): return [] if split == 'val' else [0]", 'toy.data("val") is empty'),
        ("def data(split): yield 0", "returned an iterable data set"),
        ("def data(split): return torch.utils.data.ChainDataset([])", "returned an iterable data set"),
        ("def data(split): return torch.utils.data.DataLoader([0])", "Return its Dataset"),
        ("def data(split): return torch.ones(4, 2), torch.ones(4)", "such as TensorDataset(inputs, targets)"),
        ("def data(split): return [torch.ones(2), torch.ones(3)]", "Pad or crop each field"),
        (OWN_GENERATOR, "gives two samples for one index and seed"),
    ],
)
def test_a_mistake_in_the_module(added, message):
    write(added)
    with pytest.raises(ablations.InputError, match=re.escape(message)):
        train()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+own.options.mixre=mean", "takes own.options.mixre. Did you mean own.options.mixer?"),
        ("+own.options.smoothing=0.1", "loss() and scores() get none"),
        ("own.options.mixer=mean", "Add it with a plus"),
        ("own.module=absent", "Cannot import own.module=absent"),
        ("own.module=../toy.py", "names no module"),
        ("plan.metric=test/wer", "Is more wer better? Say so with plan.direction"),
        ("trainer.activation_checkpointing=true", "No run of this command uses"),
    ],
)
def test_a_mistake_in_the_command(override, message):
    write("""
usual = loss
def loss(model, batch, smoothing=0.0): return usual(model, batch)
def scores(model, batch): return {"wer": batch[:, 0]}
""")
    with pytest.raises(ablations.InputError, match=re.escape(message)):
        train(override)


@pytest.mark.parametrize("function", ["model()", "data(split)", "loss(model, batch)", "scores(model, batch)"])
def test_an_exception_of_the_user_keeps_its_traceback(function):
    write(f"def {function}:\n    raise ValueError('mine')")
    with pytest.raises(ValueError, match="mine") as caught:
        train()
    last = traceback.extract_tb(caught.tb)[-1]
    assert caught.type is ValueError and last.filename.endswith("toy.py") and function.startswith(last.name)


def test_options_go_to_the_functions_that_name_them_and_the_rest_to_keywords():
    write("usual = model\ndef model(held_out, **rest): return usual(**rest)")
    given = task_of(held_out=3, augment=True, dim=12).functions.given
    assert given == {"model": {"held_out": 3, "dim": 12}, "data": {"held_out": 3, "augment": True}}
