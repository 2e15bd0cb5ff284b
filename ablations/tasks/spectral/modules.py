"""The Lightning modules of pretraining and fine-tuning."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ablations.data.imagery import UNLABELLED, Tiling
from ablations.models.spectral.autoencoder import reconstruction_loss
from ablations.models.spectral.upsampling import PieceNorm
from ablations.operators.recall import mass_recall, sparse_arms
from ablations.store.confusion import Confusion
from ablations.tasks.spectral.batches import SpectralBatches
from ablations.tasks.spectral.scores import confusion_matrix, map_scores, mean_average_precision
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.module import StageModule


class SpectralModule(StageModule):
    batches: SpectralBatches

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        masks = [batch[name] for name in ("visible_bands", "visible_patches") if name in batch]
        return network(batch["image"], batch["wavelengths_nm"], self.batches.imagery.resolution_m, *masks)

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        """Validation sees only the training bands."""
        names = ["id"] if split == "val" else list(self.batches.band_sets)
        scores = {
            f"{split}/{name}/{metric}": value
            for name in names
            for metric, value in self.score_bands(split, self.batches.band_sets[name], evaluator).items()
        }
        if arms := sparse_arms(self.network.get_submodule("encoder")):
            tiles, run = self.tiles(split), partial(self.run, network=self.network)
            make = partial(self.batches.evaluation, tiles, self.batches.band_sets[names[0]])
            scores[f"{split}/{names[0]}/mass_recall"] = mass_recall(
                arms, run, evaluator, split, len(tiles), make
            )
        return scores

    def tiles(self, split: str) -> Tiling:
        return self.val_tiles if split == "val" else self.batches.imagery.tiles(self.batches.stage, split)

    @cached_property
    def val_tiles(self) -> Tiling:
        """One object for all validations, so that they keep their loader."""
        return self.batches.imagery.tiles(self.batches.stage, "val")

    def score_bands(self, split: str, bands: np.ndarray, evaluator: Evaluator) -> dict[str, float]:
        tiles = self.tiles(split)
        tallies = evaluator.measure(
            split, len(tiles), partial(self.batches.evaluation, tiles, bands), self.tally
        )
        return self.summarise(tallies, split)

    @abstractmethod
    def tally(self, batch: Batch) -> Any: ...

    @abstractmethod
    def summarise(self, tallies: list[Any], split: str) -> dict[str, float]: ...


class Pretraining(SpectralModule):
    def sample_losses(self, batch: Batch) -> Tensor:
        visible = batch["visible_bands"], batch["visible_patches"]
        return reconstruction_loss(self.run(batch, self.network), batch["image"], batch["valid"], *visible)

    def loss(self, batch: Batch) -> Tensor:
        return self.sample_losses(batch).mean()

    def tally(self, batch: Batch) -> np.ndarray:
        return self.sample_losses(batch).double().cpu().numpy()

    def summarise(self, tallies: list[np.ndarray], split: str) -> dict[str, float]:
        return {"loss": float(np.concatenate(tallies).mean())}


class Segmentation(SpectralModule):
    def __init__(self, network: nn.Module, batches: SpectralBatches) -> None:
        super().__init__(network, batches)
        self.confusion: Confusion | None = None  # of the first band set in the latest test
        self.seen: dict[PieceNorm, list[Tensor]] = {  # in each pass of the current step
            module: [] for module in network.modules() if isinstance(module, PieceNorm)
        }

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

    def predict(self, batch: Batch) -> np.ndarray:
        return self.run(batch, self.network).argmax(1).cpu().numpy()

    def tally(self, batch: Batch) -> tuple[float, np.ndarray]:
        logits, labels = self.run(batch, self.network), batch["labels"]
        confusion = confusion_matrix(labels.cpu().numpy(), logits.argmax(1).cpu().numpy(), logits.shape[1])
        return self.pixel_losses(logits, labels).sum(dtype=torch.float64).item(), confusion

    def score(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        self.confusion = None
        return super().score(split, evaluator)

    def summarise(self, tallies: list[tuple[float, np.ndarray]], split: str) -> dict[str, float]:
        losses, confusions = zip(*tallies, strict=True)
        confusion, classes = np.sum(confusions, axis=0), self.batches.imagery.classes
        names = classes.names if classes and split == "test" else ()
        if names and self.confusion is None:
            self.confusion = Confusion(list(names), confusion.tolist())
        return {"loss": sum(losses) / max(int(confusion.sum()), 1), **map_scores(confusion, names)}


class Tagging(SpectralModule):
    """Which classes occur in a tile. The labels hold for all of it, so its windows' logits are averaged."""

    def run(self, batch: Batch, network: nn.Module) -> Tensor:
        image, side = batch["image"], self.batches.imagery.window
        windows = rearrange(image, "b c (y h) (x w) -> (b y x) c h w", h=side, w=side)
        return super().run(batch | {"image": windows}, network).float().unflatten(0, (len(image), -1)).mean(1)

    def loss(self, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.run(batch, self.network), batch["present"])

    def tally(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.run(batch, self.network).cpu(), batch["present"].cpu()

    def summarise(self, tallies: list[tuple[Tensor, Tensor]], split: str) -> dict[str, float]:
        logits, present = (torch.cat(part) for part in zip(*tallies, strict=True))
        loss = F.binary_cross_entropy_with_logits(logits.double(), present.double()).item()
        return {"loss": loss, "map": mean_average_precision(logits, present)}
