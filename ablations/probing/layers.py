"""Allocate one setting's tiles among the layers, and test that on other inputs.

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
from ablations.probing.measuring import Probe
from ablations.probing.result import Measurement, PerLayer
from ablations.probing.settings import Setting

TUNING_PART = 4  # one input in so many sets the allocation. Each of those takes a pass for each layer
MIN_MISSED = 1e-4  # below it, a layer's error is rounding


class OneLayer(Interception):
    """Runs one layer under a setting, and notes the mass recall that each further tile adds there."""

    def __init__(self, probe: Probe, setting: Setting, layer: int) -> None:
        super().__init__(*probe.layout)
        self.setting, self.backend, self.layer = setting, probe.backend, layer

    def reroute(self, call: AttentionCall) -> Tensor:
        if self.rerouted != self.layer:
            return call.dense()
        tiling = cached_tiling(self.grid, self.setting.tile, 1, call.query.device)
        q, k = (tiling.summarise(tiling.tile(x[:, :, self.prefix :])) for x in as_ltm_inputs(call)[:2])
        self.gains = recall_gains(q, k, find_selector(self.setting.select)).mean(1)  # [B,T]
        return sparse_call(call, self.prefix, grid=self.grid, backend=self.backend, **self.setting.options)


def allocate_tiles(gains: np.ndarray, errors: np.ndarray, topk: int) -> list[int]:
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
    # Listed by rank and then by layer, so that ties are spread evenly.
    taken = np.argsort(-savings.T, axis=None, kind="stable")[: len(gains) * (topk - 1)]
    return (1 + np.bincount(taken % len(gains), minlength=len(gains))).tolist()


def topk_by_layer(probe: Probe, base: Measurement) -> PerLayer | None:
    """The first inputs set each layer's topk, and the others test it.

    None where the inputs cannot be split: one batch, whose attention does not have a row for each input.
    """
    if len(references := probe.references) > 1:
        count = max(len(references) // TUNING_PART, 1)
        tuning, testing, rows = references[:count], references[count:], None
    elif 1 < references[0].inputs == references[0].attention_batch:
        tuning, testing, rows = references, references, max(references[0].inputs // TUNING_PART, 1)
    else:
        return None
    layers, inputs = len(base.recalls), rows or sum(reference.inputs for reference in tuning)
    gains, alone = np.zeros((layers, probe.layout.tiles(base.setting.tile))), np.zeros(layers)
    for reference, layer in with_progress("One layer at a time", list(product(tuning, range(layers)))):
        found = probe.errors(reference, sparse := OneLayer(probe, base.setting, layer))[:rows]
        alone[layer] += sum(found) / inputs
        gains[layer] += sparse.gains[:rows].mean(0).cpu().numpy() * len(found) / inputs
    topk, errors = allocate_tiles(gains, alone, base.setting.topk), []
    for reference in with_progress("A top-k for each layer", testing):
        errors += probe.errors(reference, probe.switch(**base.setting.options | {"topk": topk}))[rows:]
    return PerLayer(errors, base, topk)
