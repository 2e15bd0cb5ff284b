"""A `transformers` language model, built from a config and trained on padded batches."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BatchEncoding, LlamaConfig

rng = random.Random(0)
DOCUMENTS = [{"input_ids": [1, *rng.choices(range(2, 50), k=rng.randint(5, 24))]} for _ in range(90)]
SPLITS = {"train": DOCUMENTS[:60], "val": DOCUMENTS[60:70], "test": DOCUMENTS[70:]}


def build(attention="sdpa"):
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def pad(features):
    ids = pad_sequence([torch.tensor(f["input_ids"]) for f in features], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels})


def train(net, epochs=3):
    opt = torch.optim.AdamW(net.parameters(), 1e-3)
    for _ in range(epochs):
        for batch in DataLoader(SPLITS["train"], 8, shuffle=True, collate_fn=pad):
            net(**batch).loss.backward()
            opt.step()
            opt.zero_grad()


@torch.no_grad()
def evaluate(weights):
    net, total, tokens = build().eval(), 0.0, 0
    net.load_state_dict(weights)
    for batch in DataLoader(SPLITS["test"], 7, collate_fn=pad):
        count = (batch.labels[:, 1:] != -100).sum().item()
        total, tokens = total + net(**batch).loss.item() * count, tokens + count
    return total / tokens


# Added for task=own.
model, collate = build, pad


def data(split):
    return SPLITS[split]


def loss(model, batch):
    return model(**batch).loss, (batch.labels[:, 1:] != -100).sum()
