"""The squared error over masked, valid pixels."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from ablations.models.spectral.positions import Positions
from ablations.operators.grid_task import GridModule
from ablations.task import Batch, Evaluator, InputError
from ablations.tasks.infill.samples import HELD_OUT, InfillBatches


class InfillModule(GridModule):
    batches: InfillBatches

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        grid, resolution_m = (self.batches.side,) * 2, self.batches.dataset.resolution_m
        positions = Positions.unmasked(batch["wavelengths_nm"], grid, resolution_m)
        return network(batch["cells"], positions).float()

    def errors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's sum of squared errors, and its number of scored pixels."""
        scored = batch["scored"]
        squares = (self.run(batch, self.network) - batch["targets"]).square() * scored
        return squares.sum((1, 2, 3)), scored.sum((1, 2, 3))

    def loss(self, batch: Batch) -> Tensor:
        squares, pixels = self.errors(batch)
        return (squares / pixels.clamp(min=1)).mean()

    def totals(self, batch: Batch) -> tuple[float, int]:
        squares, pixels = self.errors(batch)
        return squares.double().sum().item(), int(pixels.sum())

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        samples = split, HELD_OUT[split], partial(self.batches.evaluation, split)
        recall = {f"{split}/{name}": value for name, value in self.tile_scores(evaluator, *samples).items()}
        return pooled_error(split, evaluator.measure(*samples, self.totals)) | recall


def pooled_error(split: str, totals: Iterable[tuple[float, int]]) -> dict[str, float]:
    """A split's mean squared error, from sums of squared errors with their numbers of pixels."""
    squares, pixels = map(sum, zip(*totals, strict=True))
    if not pixels:
        raise InputError(
            f"The {split} samples mask no valid pixel, so there is nothing to score. "
            f"Raise evaluation.{split}_samples or infill.share, or use a cube with less no-data."
        )
    return {f"{split}/mse": squares / pixels}
