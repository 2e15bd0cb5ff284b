"""A character-level GPT with its own parameter groups and cosine schedule."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

BLOCK, VOCAB, WARMUP = 16, 27, 2
WORDS = "the of and to in is that it was for on are as with his they at be this from".split()  # noqa: SIM905
TEXT = " ".join(random.Random(0).choices(WORDS, k=600))
TOKENS = torch.tensor([max(ord(letter) - 96, 0) for letter in TEXT])


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, width=16, layers=2, heads=2, block=BLOCK):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, width), nn.Embedding(block, width)
        self.h = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, VOCAB, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        logits = self.lm_head(self.ln_f(self.h(self.wte(idx) + self.wpe(torch.arange(idx.size(1))))))
        return logits, F.cross_entropy(logits.view(-1, VOCAB), targets.reshape(-1), ignore_index=-1)

    def configure_optimizers(self, weight_decay, learning_rate):
        groups = [
            {"params": [p for p in self.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() < 2], "lr": 2 * learning_rate},
        ]
        return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.99), weight_decay=0.0)


def get_lr(it, max_iters):
    if it < WARMUP:
        return (it + 1) / (WARMUP + 1)
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (it - WARMUP) / (max_iters - WARMUP)))


def get_split(name):
    n = len(TOKENS)
    part = {
        "train": TOKENS[: n * 8 // 10],
        "val": TOKENS[n * 8 // 10 : n * 9 // 10],
        "test": TOKENS[n * 9 // 10 :],
    }
    return part[name].unfold(0, BLOCK + 1, BLOCK)


def train(net, batches, learning_rate):
    opt = net.configure_optimizers(0.1, learning_rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda it: get_lr(it, len(batches)))
    for rows in batches:
        _, step_loss = net(rows[:, :-1], rows[:, 1:])
        step_loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        scheduler.step()
        yield step_loss.item()


@torch.no_grad()
def evaluate(weights):
    net, rows = GPT().eval(), get_split("test")
    net.load_state_dict(weights)
    return net(rows[:, :-1], rows[:, 1:])[1].item()


# Added for task=own.
model, data, schedule = GPT, get_split, get_lr


def optimizer(model, lr, decay=0.1):
    return model.configure_optimizers(decay, lr)


def loss(model, batch):
    return model(batch[:, :-1], batch[:, 1:])[1], batch[:, 1:].numel()
