"""From an image of any bands to a grid of tokens."""

from einops import rearrange
from torch import Tensor, nn

from ablations.models.attention.base import PatchGrid
from ablations.models.spectral.positions import Positions
from ablations.models.spectral.transformer import EVERY_TOKEN, Architecture, Arm, GridTransformer, Part


class SpectralEncoder(GridTransformer):
    def __init__(self, architecture: Architecture, arm: Arm) -> None:
        super().__init__(architecture, arm)
        dim = architecture.dim
        self.embed = nn.Sequential(
            nn.Linear(architecture.patch_size**2, 2 * dim), nn.ReLU(inplace=True), nn.Linear(2 * dim, dim)
        )
        self.add_cls_tokens()

    def forward(
        self, image: Tensor, wavelengths_nm: Tensor, resolution_m: float = 30.0, *, read: Part = EVERY_TOKEN
    ) -> Tensor:
        """[B,C,H,W], [C] -> [B,C+1,N+1,D], or the part of it that is `read`."""
        return self.encode(*self.patchify(image, wavelengths_nm, resolution_m), read)

    def patchify(
        self, image: Tensor, wavelengths_nm: Tensor, resolution_m: float
    ) -> tuple[Tensor, Positions]:
        """[B,C,H,W] -> [B,C,N,P*P], and where those patches lie."""
        size = self.architecture.patch_size
        _, bands, height, width = image.shape
        if height % size or width % size:
            raise ValueError(f"The image is {height} x {width}. Crop or pad it to whole patches of {size}.")
        if wavelengths_nm.shape != (bands,):
            raise ValueError(f"wavelengths_nm is {list(wavelengths_nm.shape)}, but there are {bands} bands.")
        positions = Positions.unmasked(
            wavelengths_nm.to(image.device), (height // size, width // size), resolution_m
        )
        return to_patches(image, size), positions

    def encode(self, pixels: Tensor, positions: Positions, read: Part = EVERY_TOKEN) -> Tensor:
        real = self.embed(pixels.flatten(0, 2)).unflatten(0, pixels.shape[:3])
        return self.transform(self.with_cls_tokens(real), positions, read)

    def flops(
        self, bands: int, patches: int, patch_grid: PatchGrid | None = None, read: Part = EVERY_TOKEN
    ) -> int:
        dim, size = self.architecture.dim, self.architecture.patch_size
        embedding = 4 * bands * patches * dim * (size**2 + dim)
        return embedding + self.block_flops(bands, patches, patch_grid, read)


def to_patches(image: Tensor, size: int) -> Tensor:
    return rearrange(image, "b c (h p) (w q) -> b c (h w) (p q)", p=size, q=size)
