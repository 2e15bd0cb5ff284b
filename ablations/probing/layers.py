"""Deal one setting's tiles out among the layers, and judge that on other inputs.

Mass recall alone is a poor guide: the same missed weight harms the output far more in one layer than in
another. So each layer is made sparse in turn, to see what its missed weight costs.
"""

from itertools import product

import numpy as np
from torch import Tensor

from ablations.console import with_progress
from ablations.kernels.interception import AttentionCall, Interception
from ablations.kernels.selection import recall_gains
from ablations.kernels.selectors import find_selector
from ablations.kernels.switch import as_ltm_inputs, sparse_call
from ablations.kernels.tiling import cached_tiling
from ablations.probing.measuring import Reference, Subject
from ablations.probing.result import Measurement, PerLayer
from ablations.probing.settings import Setting

SETTING_PART = 4  # one input in so many sets the shares. Each of those takes a pass for each layer
MIN_MISSED = 1e-4  # below it, a layer's error is rounding


class OneLayer(Interception):
    """Runs one layer under a setting, and notes the mass recall that each further tile adds there."""

    def __init__(self, subject: Subject, setting: Setting, layer: int) -> None:
        super().__init__(*subject.layout)
        self.setting, self.backend, self.layer = setting, subject.backend, layer

    def reroute(self, call: AttentionCall) -> Tensor:
        if self.rerouted != self.layer:
            return call.dense()
        tiling = cached_tiling(self.grid, self.setting.tile, 1, call.query.device)
        queries, keys = (
            tiling.summarise(tiling.tile(x[:, :, self.prefix :])) for x in as_ltm_inputs(call)[:2]
        )
        self.gains = recall_gains(queries, keys, find_selector(self.setting.select)).mean(1)  # [B,T]
        return sparse_call(call, self.prefix, grid=self.grid, backend=self.backend, **self.setting.options)


def deal_tiles(gains: np.ndarray, errors: np.ndarray, topk: int) -> list[int]:
    """Each layer's topk, from its recall gains [layers,T] and the error that it alone causes at `topk`.

    A layer's error is taken to be proportional to the weight that it misses, and layers' errors to add as
    squares. Each layer gets one tile, and each further tile goes where it lowers that sum most.
    """
    missed = (1 - gains.cumsum(1)).clip(min=0)  # with 1 tile, with 2, ...
    known = (missed[:, topk - 1] > MIN_MISSED) & np.isfinite(errors)
    costs = abs(errors) / missed[:, topk - 1].clip(min=MIN_MISSED)
    costs[~known] = costs[known].max(initial=0) or 1
    savings = -np.diff((costs[:, None] * missed) ** 2)
    savings = np.minimum.accumulate(savings, axis=1)  # a tile comes only after those before it
    # Listed by rank and then by layer, so that ties are dealt evenly.
    taken = np.argsort(-savings.T, axis=None, kind="stable")[: len(gains) * (topk - 1)]
    return (1 + np.bincount(taken % len(gains), minlength=len(gains))).tolist()


def share_by_layer(subject: Subject, references: list[Reference], base: Measurement) -> PerLayer | None:
    """The first inputs set each layer's topk, and the others measure it.

    None where the inputs cannot be parted: one batch, whose attention does not have a row for each input.
    """
    if len(references) > 1:
        part = max(len(references) // SETTING_PART, 1)
        setters, judges, rows = references[:part], references[part:], None
    elif 1 < references[0].inputs == references[0].attention_batch:
        setters, judges, rows = references, references, max(references[0].inputs // SETTING_PART, 1)
    else:
        return None
    layers, inputs = len(base.recalls), rows or sum(reference.inputs for reference in setters)
    gains, alone = np.zeros((layers, subject.layout.tiles(base.setting.tile))), np.zeros(layers)
    for reference, layer in with_progress("One layer at a time", list(product(setters, range(layers)))):
        found = subject.errors(reference, sparse := OneLayer(subject, base.setting, layer))[:rows]
        alone[layer] += sum(found) / inputs
        gains[layer] += sparse.gains[:rows].mean(0).cpu().numpy() * len(found) / inputs
    topk = deal_tiles(gains, alone, base.setting.topk)
    errors: list[float] = []
    for reference in with_progress("A share for each layer", judges):
        errors += subject.errors(reference, subject.switch(**base.setting.options | {"topk": topk}))[rows:]
    return PerLayer(errors, base, topk)
