"""The Lightning modules of pretraining and fine-tuning."""

from abc import abstractmethod
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ablations.data.dataset import UNLABELLED, TileIndex
from ablations.models.spectral.autoencoder import reconstruction_loss
from ablations.models.spectral.heads import SubBatchNorm
from ablations.operators.grid_task import GridModule
from ablations.store.result import Confusion
from ablations.task import Batch, Evaluator
from ablations.tasks.spectral.batches import SpectralBatches, within
from ablations.tasks.spectral.scores import confusion_matrix, map_scores, mean_average_precision


class SpectralModule(GridModule):
    network: Any
    batches: SpectralBatches

    def __init__(self, network: nn.Module, batches: SpectralBatches) -> None:
        super().__init__(network, batches)
        # One object for each split, so that all validations keep their loader.
        self.tiles = cache(partial(batches.dataset.tiles, batches.stage))

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        masks = [batch[name] for name in ("visible_bands", "visible_patches") if name in batch]
        return network(batch["image"], batch["wavelengths_nm"], self.batches.dataset.resolution_m, *masks)

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        """Validation sees only the training bands. The mass recall is that on the first band set."""
        tiles, band_sets, scores = self.tiles(split), self.batches.dataset.band_sets, dict[str, float]()
        for name in ["id"] if split == "val" else band_sets:
            samples = split, len(tiles), partial(self.batches.evaluation, tiles, band_sets[name])
            found = self.summarise(evaluator.measure(*samples, self.measure), split, name)
            found |= {} if scores else self.tile_scores(evaluator, *samples)
            scores |= {f"{split}/{name}/{metric}": value for metric, value in found.items()}
        return scores

    @abstractmethod
    def measure(self, batch: Batch) -> Any: ...

    @abstractmethod
    def summarise(self, parts: list[Any], split: str, band_set: str) -> dict[str, float]: ...


class Pretraining(SpectralModule):
    def sample_losses(self, batch: Batch) -> Tensor:
        visible = batch["visible_bands"], batch["visible_patches"]
        return reconstruction_loss(self.run(batch, self.network), batch["image"], batch["valid"], *visible)

    def loss(self, batch: Batch) -> Tensor:
        return self.sample_losses(batch).mean()

    def measure(self, batch: Batch) -> np.ndarray:
        return self.sample_losses(batch).double().cpu().numpy()

    def summarise(self, parts: list[np.ndarray], split: str, band_set: str) -> dict[str, float]:
        return {"loss": float(np.concatenate(parts).mean())}


class Segmentation(SpectralModule):
    def __init__(self, network: nn.Module, batches: SpectralBatches) -> None:
        super().__init__(network, batches)
        self.confusions: dict[str, Confusion] = {}  # of the latest test, by band set
        norms = [module for module in network.modules() if isinstance(module, SubBatchNorm)]
        self.seen: dict[SubBatchNorm, list[Tensor]] = {norm: [] for norm in norms}  # in this step's passes

    def on_before_backward(self, loss: Tensor) -> None:
        for norm, seen in self.seen.items():
            seen.append(norm.seen.clone())  # a CUDA graph's next replay overwrites it

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """All ranks keep the same running statistics, so any of them may validate or save."""
        super().on_before_optimizer_step(optimizer)
        for norm, seen in self.seen.items():
            norm.remember(self.trainer.strategy.reduce(torch.stack(seen).mean(0), reduce_op="mean"))
            seen.clear()

    def pixel_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels, ignore_index=UNLABELLED, reduction="none")

    def loss(self, batch: Batch) -> Tensor:
        losses = self.pixel_losses(self.run(batch, self.network), batch["labels"])
        labelled = (batch["labels"] != UNLABELLED).sum((1, 2))
        return (losses.sum((1, 2)) / labelled.clamp(min=1)).mean()

    def class_map(self, tiles: TileIndex, evaluator: Evaluator) -> np.ndarray:
        """The classes [H,W] of the tiles' one region, or UNLABELLED if not scored. All ranks call it."""

        def predict(batch: Batch) -> np.ndarray:
            return self.run(batch, self.network).argmax(1).cpu().numpy()

        make = partial(self.batches.evaluation, tiles, self.batches.trained_bands)
        maps = chain(*evaluator.measure("test", len(tiles), make, predict))
        predicted = np.full((area := tiles.regions[0].window)[2:], UNLABELLED)
        for index, classes in zip(evaluator.samples("test", len(tiles)), maps, strict=True):
            window = tiles[index][1]
            predicted[within(area, window)] = classes[: window.height, : window.width]
        return predicted

    def measure(self, batch: Batch) -> tuple[float, np.ndarray]:
        logits, labels = self.run(batch, self.network), batch["labels"]
        confusion = confusion_matrix(labels.cpu().numpy(), logits.argmax(1).cpu().numpy(), logits.shape[1])
        return self.pixel_losses(logits, labels).sum(dtype=torch.float64).item(), confusion

    def summarise(self, parts: list[tuple], split: str, band_set: str) -> dict[str, float]:
        losses, confusions = zip(*parts, strict=True)
        confusion, classes = np.sum(confusions, axis=0), self.batches.dataset.classes
        names = classes.names if classes and split == "test" else ()
        if names:
            self.confusions[band_set] = Confusion(list(names), confusion.tolist())
        return {"loss": sum(losses) / max(int(confusion.sum()), 1), **map_scores(confusion, names)}


class Tagging(SpectralModule):
    """Which classes occur in a tile. The labels hold for all of it, so its windows' logits are averaged."""

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        image, side = batch["image"], self.batches.dataset.window
        windows = rearrange(image, "b c (y h) (x w) -> (b y x) c h w", h=side, w=side)
        return super().run(batch | {"image": windows}, network).float().unflatten(0, (len(image), -1)).mean(1)

    def loss(self, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.run(batch, self.network), batch["present"])

    def measure(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.run(batch, self.network).cpu(), batch["present"].cpu()

    def summarise(self, parts: list[tuple], split: str, band_set: str) -> dict[str, float]:
        logits, present = (torch.cat(part) for part in zip(*parts, strict=True))
        loss = F.binary_cross_entropy_with_logits(logits.double(), present.double()).item()
        return {"loss": loss, "map": mean_average_precision(logits, present)}
