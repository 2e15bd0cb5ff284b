"""Pretraining: reconstruct masked bands and masked patches."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ablations.models.spectral.encoder import SpectralEncoder, to_patches
from ablations.models.spectral.positions import Positions
from ablations.models.spectral.transformer import (
    REAL_TOKENS,
    Architecture,
    Arm,
    GridTransformer,
    frame_grid,
    learned_token,
)


class Decoder(GridTransformer):
    def __init__(self, architecture: Architecture, arm: Arm, encoder_dim: int) -> None:
        super().__init__(architecture, arm)
        self.embed = nn.Linear(encoder_dim, architecture.dim)
        self.mask_token = learned_token(architecture.dim)
        self.row_mask_token = learned_token(architecture.dim)
        self.column_mask_token = learned_token(architecture.dim)
        self.to_pixels = nn.Linear(architecture.dim, architecture.patch_size**2)

    def forward(
        self,
        encoded: Tensor,
        positions: Positions,
        bands: Tensor,
        patches: Tensor,
        paths: list[Tensor] | None = None,
    ) -> Tensor:
        """Visible tokens [B,C'+1,N'+1,D] at indices [B,C'] x [B,N'] -> all pixels [B,C,N,P*P]."""
        shape = len(encoded), positions.wavelengths_nm.shape[1], positions.patches.shape[1], -1
        masked = self.mask_token.expand(shape)
        grid = frame_grid(masked, self.mask_token, self.row_mask_token, self.column_mask_token)
        rows, columns = (nn.functional.pad(indices + 1, (1, 0)) for indices in (bands, patches))
        grid[crossing(rows, columns)] = self.embed(encoded).to(grid.dtype)
        return self.to_pixels(self.transform(grid, positions, REAL_TOKENS, paths))


class MaskedAutoencoder(nn.Module):
    def __init__(self, encoder: SpectralEncoder, *, dim: int, depth: int, num_heads: int) -> None:
        super().__init__()
        self.encoder = encoder
        architecture = replace(encoder.architecture, dim=dim, depth=depth, num_heads=num_heads)
        self.decoder = Decoder(architecture, encoder.arm, encoder.architecture.dim)

    def forward(
        self, image: Tensor, wavelengths_nm: Tensor, resolution_m: float, bands: Tensor, patches: Tensor
    ) -> Tensor:
        """All pixels [B,C,N,P*P] from the visible `bands` [B,C'] x `patches` [B,N'], both ascending."""
        pixels, positions = self.encoder.patchify(image, wavelengths_nm, resolution_m)
        paths = self.decoder.draw_paths(len(image))  # before the encoder's blocks draw
        encoded = self.encoder.encode(pixels[crossing(bands, patches)], positions.select(bands, patches))
        return self.decoder(encoded, positions, bands, patches, paths)

    def flops(self, bands: int, patch_grid: tuple[int, int], visible_bands: int, visible_patches: int) -> int:
        patches, decoder = patch_grid[0] * patch_grid[1], self.decoder
        visible_grid = patch_grid if visible_patches == patches else None
        encoding = self.encoder.flops(visible_bands, visible_patches, visible_grid)
        embedding = 2 * (visible_bands + 1) * (visible_patches + 1) * decoder.embed.weight.numel()
        pixels = 2 * bands * patches * decoder.to_pixels.weight.numel()
        return encoding + embedding + decoder.block_flops(bands, patches, patch_grid, REAL_TOKENS) + pixels


def reconstruction_loss(
    predicted: Tensor, image: Tensor, valid: Tensor, bands: Tensor, patches: Tensor
) -> Tensor:
    """Each sample's squared error over masked patches, plus that over masked bands: -> [B].

    `image` and `valid` are [B,C,H,W]; the rest is as in `MaskedAutoencoder.forward`.
    """
    size = round(predicted.shape[-1] ** 0.5)
    target, valid = to_patches(image, size), to_patches(valid, size)
    errors = torch.where(valid, predicted.float() - target, 0).square().sum(-1)  # [B,C,N]
    counts = valid.sum(-1)

    def mean_over_masked(visible: Tensor, other_axis: int) -> Tensor:
        error, count = (values.sum(other_axis).scatter(1, visible, 0).sum(1) for values in (errors, counts))
        return error / count.clamp(min=1)

    return mean_over_masked(patches, other_axis=1) + mean_over_masked(bands, other_axis=2)


def crossing(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An index that picks each sample's rows [B,C'] x columns [B,N'] from [B,C,N,...]."""
    return torch.arange(len(rows), device=rows.device)[:, None, None], rows[:, :, None], columns[:, None]
