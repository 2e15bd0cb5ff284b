"""Random splits are disjoint, and overlapping windows are found."""

import pytest
import torch

from ablations.models.initialisation import derive_seed
from ablations.tasks.own.leakage import leakage_check
from ablations.training.randomness import seeded
from tests.own.folder import task_of, write

ANY_DATA = """
def model(): return nn.Linear(1, 1)
def loss(model, batch): return model(batch.float().flatten(1)[:, :1] + 0.5)[:, 0].square()
def parts(rows, split, held_out=40):
    return rows.tensor_split([held_out, 2 * held_out])[("test", "val", "train").index(split)]
own = torch.Generator().manual_seed(0)
POOL, NOISE = torch.arange(1000)[:, None], torch.randint(16, (4000,), generator=own)
def shuffled(rows): return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

from pydoc_data.topics import topics
LINES = list(dict.fromkeys(" ".join(line.split()) for line in "".join(topics.values()).splitlines()))
def encoded(text): return torch.tensor(list(text.encode()))
TEXT = encoded(" ".join(LINES)[:30_000])
def padded(texts, side="right"):
    return nn.utils.rnn.pad_sequence([encoded(text)[:100] for text in texts], True, padding_side=side)
SENTENCES = [line for line in LINES if 20 < len(line) < 70][:500]
PROMPTED = [f"Please {('sum up', 'translate')[len(s) % 2]} this line: {s} Thank you." for s in SENTENCES]
"""


def splits_of(rows):
    write(f"{ANY_DATA}\ndef data(split): return {rows}")
    return task_of().splits


@pytest.mark.parametrize(
    "rows",
    [
        "parts(POOL[torch.randperm(1000)], split)",
        "parts(POOL[np.random.permutation(1000)], split, held_out=5)",
        "parts(POOL[random.sample(range(1000), 1000)], split)",
        "parts(torch.cat([POOL[:40], POOL[40 + torch.randperm(960)]]), split)",
    ],
)
def test_a_random_split_of_one_pool_is_disjoint(rows):
    assert torch.cat(list(splits_of(rows).sets.values())).unique().numel() == 1000


@pytest.mark.parametrize(
    "rows",
    [
        "torch.randn(30, 4)",
        "torch.randint(2, (30, 6))",
        "parts(torch.randn(100, 4), split)",
        "parts(POOL, split)[torch.randperm(40)]",
    ],
)
def test_data_that_draws_its_samples_keeps_a_seed_for_each_split(rows):
    splits = splits_of(rows)
    for split, found in splits.sets.items():
        with seeded(derive_seed("data", split)):
            assert torch.equal(found, splits.function(split))


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ("parts(shuffled(NOISE[:400].unfold(0, 17, 1)), split)", "failed"),
        ("parts(shuffled(NOISE.unfold(0, 32, 24)), split, 20)", "failed"),
        ("parts(shuffled(TEXT.unfold(0, 64, 32)), split)", "failed"),
        ("parts(F.pad(shuffled(NOISE.unfold(0, 32, 8)), (1, 5), value=99), split)", "failed"),
        ("parts(shuffled(NOISE.float().sin().view(-1, 2).unfold(0, 24, 6)), split)", "failed"),
        ("parts(shuffled(NOISE.unfold(0, 17, 17)), split)", "passed"),
        ("parts(shuffled(TEXT.unfold(0, 49, 48)), split)", "passed"),
        ("parts(TEXT[:6000], split, 1500).unfold(0, 49, 1 if split == 'train' else 48)", "passed"),
        ("parts(shuffled(padded(SENTENCES)), split)", "passed"),
        ("parts(shuffled(padded(SENTENCES, 'left')), split)", "passed"),
        ("parts(padded(PROMPTED), split)", "passed"),
        (
            "parts(shuffled(torch.randint(2, (400, 32), generator=torch.Generator().manual_seed(0))), split)",
            "passed",
        ),
    ],
)
def test_windows_fail_only_if_they_overlap(rows, outcome):
    found, detail = leakage_check(splits_of(rows))
    assert found == outcome and "overlap" in detail
