"""The Selector check of a user's ranking of tiles. It cannot choose a forbidden tile, since it sees none."""

import torch
from omegaconf import DictConfig
from torch import Tensor

from ablations.config.keys import Values
from ablations.kernels.ltm import ltm_attention
from ablations.kernels.selectors import SelectorError
from ablations.store.study import Check

SAMPLES = 3


@torch.no_grad()
def selector_checks(arm: Values, model: DictConfig) -> list[Check]:
    """Try it on whole and partial tiles. An exception of its own passes, with its traceback."""
    tile, heads = arm["tile"], model.num_heads
    grid = 6 * tile[0], tile[1] + 1, tile[2] + 1
    shape = 2, 2, SAMPLES, heads, grid[0] * grid[1] * grid[2], model.dim // heads
    inputs, others = torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def choice(inputs: Tensor) -> Tensor:
        (q, k), chosen = inputs, list[Tensor]()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            ltm_attention(
                q, k, k, grid=grid, tile=tile, topk=4, select=arm["select"], on_select=chosen.append
            )
        return chosen[0]

    try:
        first = choice(inputs)
    except SelectorError as error:
        return [Check("Selector", "failed", " ".join(str(error).splitlines()))]
    if not torch.equal(first, choice(inputs)):
        detail = "one seed gives two choices. Draw from torch's global generator, and keep no state."
        return [Check("Selector", "failed", detail)]
    others[:, 1] = inputs[:, 1]
    if not torch.equal(first[1], choice(others)[1]):
        return [Check("Selector", "failed", "a sample's tiles depend on the other samples of its batch.")]
    return [
        Check("Selector", "passed", "it ranks whole and partial tiles, repeats, and keeps samples apart."),
        Check("FLOPs", "unverified", "they leave out the selector's own work."),
    ]
