"""Which pooling finds the largest of some numbers?"""

from functools import partial

import numpy as np
import torch
from torch import nn

from ablations.task import Batches, Check, Glossary, Measure, Schema, StageModule, Task, rules, stream


class Numbers(Batches):
    def __init__(self, config, stage):
        super().__init__(config.seed, stage, config[stage].batch_size, epoch_size=1024)
        self.length = config.data.length

    def training(self, step, positions):
        return self.samples("train", [self.sample_index(step, position) for position in positions])

    def samples(self, split, indices):
        numbers = np.stack([stream(split, index).random(self.length, np.float32) for index in indices])
        return {"numbers": torch.from_numpy(numbers)}  # [B,L]


class Pooling(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.read = nn.Linear(1, 16), nn.Linear(16, 1)
        self.pool = {"mean": torch.mean, "max": torch.amax}[kind]

    def forward(self, numbers):
        return self.read(self.pool(self.embed(numbers[..., None]).relu(), 1))[:, 0]


class Regression(StageModule):
    def errors(self, batch):
        return self.network(batch["numbers"]) - batch["numbers"].amax(1)

    def loss(self, batch):
        return self.errors(batch).square().mean()

    def score(self, split, evaluator):
        make = partial(self.batches.samples, split)
        errors = evaluator.measure(split, 64, make, lambda batch: self.errors(batch).cpu())
        return {f"{split}/mae": torch.cat(errors).abs().mean().item()}


class Largest(Task):
    keeps_initialisation = True
    schema = Schema(
        arm_key="pooling",
        rules={"pooling": rules.one_of("mean", "max"), "data": {"length": rules.whole(2)}},
        glossary=Glossary({"mae": Measure("absolute error", "min", margin=0.005)}),
        baseline="mean",
    )

    def batches(self, stage):
        return Numbers(self.config, stage)

    def module(self, stage):
        return Regression(Pooling(self.config.pooling), self.batches(stage))

    def checks(self, module):
        numbers = module.on_device(module.batches.first())["numbers"]
        gap = (module.network(numbers) - module.network(numbers.flip(1))).abs().max().item()
        return [Check("Order", "passed" if gap < 1e-5 else "failed", f"reversal changes {gap:.1g}.")]
