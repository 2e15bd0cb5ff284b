"""The heads on an encoder: for a class map, with the published convolutional one, and for sets of labels."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, PATCH_SUMMARIES, REAL_TOKENS

READOUTS = {"mean": REAL_TOKENS, "cls": PATCH_SUMMARIES}
LAST_WIDTH = 32  # before the classes; each stage before it has twice as many


class SubBatchNorm(nn.BatchNorm2d):
    """BatchNorm over each `sub_batch_size` samples, however many of them a device is given at once.

    A forward pass changes no running statistic. It leaves its statistics in `seen`, for `remember`.
    """

    seen: Tensor  # [2,K]: the mean and the variance, averaged over the sub-batches

    def __init__(self, width: int, sub_batch_size: int) -> None:
        super().__init__(width)
        self.sub_batch_size = sub_batch_size

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        normalised, seen = [], []
        for part in x.split(self.sub_batch_size):
            mean, variance = (x.new_zeros(self.num_features, dtype=self.weight.dtype) for _ in range(2))
            normalised.append(F.batch_norm(part, mean, variance, self.weight, self.bias, True, 1.0, self.eps))
            seen.append(torch.stack([mean, variance]))
        self.seen = torch.stack(seen).mean(0)
        return torch.cat(normalised)

    def remember(self, seen: Tensor) -> None:
        """Call it once a step, with the mean of `seen` over all that step's passes and devices."""
        for running, value in zip((self.running_mean, self.running_var), seen, strict=True):
            assert running is not None and self.momentum is not None
            running.lerp_(value, self.momentum)


class UpsamplingHead(nn.Sequential):
    """[B,D,H/P,W/P] -> [B,classes,H,W], in log2(P) stages."""

    def __init__(self, dim: int, classes: int, patch_size: int, sub_batch_size: int) -> None:
        stages = patch_size.bit_length() - 1
        if stages < 1 or patch_size != 2**stages:
            raise ValueError(
                f"The convolutional head doubles each side, so patch_size={patch_size} must be "
                "a power of 2, from 2 up."
            )
        widths = [dim, *(LAST_WIDTH * 2**level for level in reversed(range(stages - 1)))]
        layers: list[nn.Module] = []
        for given, made in pairwise(widths):
            # The norm would cancel a bias, whose gradient is then rounding error that Adam magnifies.
            layers += [*doubling(given, made, bias=False), SubBatchNorm(made, sub_batch_size), nn.ReLU()]
        super().__init__(*layers, *doubling(widths[-1], classes, bias=True))

    def flops(self, patches: int) -> int:
        weights = [layer.weight.numel() for layer in self if isinstance(layer, nn.Conv2d)]
        return 2 * patches * sum(4**stage * count for stage, count in enumerate(weights, 1))


def doubling(given: int, made: int, bias: bool) -> list[nn.Module]:
    return [nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(given, made, 3, padding=1, bias=bias)]


class Segmenter(nn.Module):
    """Reads each patch as the `mean` of its bands' tokens, or from its `cls` token.

    The head is a linear map to the patch's pixels, unless one is given.
    """

    def __init__(
        self, encoder: SpectralEncoder, classes: int, readout: str = "mean", head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.encoder, self.read = encoder, READOUTS[readout]
        self.head: Any = head or nn.Linear(
            encoder.architecture.dim, classes * encoder.architecture.patch_size**2
        )

    def forward(self, image: Tensor, wavelengths_nm: Tensor, resolution_m: float = 30.0) -> Tensor:
        """[B,C,H,W], [C] -> logits [B,classes,H,W]."""
        patches = self.encoder(image, wavelengths_nm, resolution_m, read=self.read).mean(1)
        size = self.encoder.architecture.patch_size
        rows = image.shape[2] // size
        if isinstance(self.head, UpsamplingHead):
            return self.head(rearrange(patches, "b (h w) d -> b d h w", h=rows))
        return rearrange(self.head(patches), "b (h w) (k p q) -> b k (h p) (w q)", h=rows, p=size, q=size)

    def flops(self, bands: int, patch_grid: tuple[int, int]) -> int:
        patches, head = patch_grid[0] * patch_grid[1], self.head
        flops = head.flops(patches) if isinstance(head, UpsamplingHead) else 2 * patches * head.weight.numel()
        return self.encoder.flops(bands, patches, patch_grid, self.read) + flops


class Classifier(nn.Module):
    def __init__(self, encoder: SpectralEncoder, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.architecture.dim, classes)

    def forward(self, image: Tensor, wavelengths_nm: Tensor, resolution_m: float = 30.0) -> Tensor:
        """[B,C,H,W], [C] -> logits [B,classes]."""
        return self.head(self.encoder(image, wavelengths_nm, resolution_m, read=GLOBAL_SUMMARY)[:, 0, 0])

    def flops(self, bands: int, patch_grid: tuple[int, int]) -> int:
        patches = patch_grid[0] * patch_grid[1]
        return self.encoder.flops(bands, patches, patch_grid, GLOBAL_SUMMARY) + 2 * self.head.weight.numel()
