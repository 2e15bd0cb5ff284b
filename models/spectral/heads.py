"""An encoder with a head."""

from einops import rearrange
from torch import Tensor, nn

from ablations.models.spectral.encoder import SpectralEncoder
from ablations.models.spectral.transformer import GLOBAL_SUMMARY, PATCH_SUMMARIES, REAL_TOKENS
from ablations.models.spectral.upsampling import UpsamplingHead

READOUTS = {"mean": REAL_TOKENS, "cls": PATCH_SUMMARIES}


class Segmenter(nn.Module):
    """Reads each patch as the `mean` of its bands' tokens, or from its `cls` token.

    The head is a linear map to the patch's pixels, unless one is given.
    """

    def __init__(
        self,
        encoder: SpectralEncoder,
        classes: int,
        readout: str = "mean",
        head: UpsamplingHead | None = None,
    ) -> None:
        super().__init__()
        if readout not in READOUTS:
            raise ValueError(f"readout={readout} must be mean or cls.")
        self.encoder, self.read = encoder, READOUTS[readout]
        self.head = head or nn.Linear(encoder.architecture.dim, classes * encoder.architecture.patch_size**2)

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
        own = head.flops(patches) if isinstance(head, UpsamplingHead) else 2 * patches * head.weight.numel()
        return self.encoder.flops(bands, patches, patch_grid, self.read) + own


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
