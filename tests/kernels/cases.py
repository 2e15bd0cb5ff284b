"""Hard cases that every back end must pass. As a script, this runs them in Triton's interpreter."""

from dataclasses import dataclass

import torch
from torch import nn

from ablations.kernels import block_sparse_attention, use_ltm, verify_backend
from ablations.kernels.verify import compare_with_reference, output_and_gradients


@dataclass(frozen=True)
class Case:
    slots: int
    width: int
    sizes: tuple[int, ...]
    query_tiles: int = 3
    batch: int = 1
    logit_scale: float = 1
    logit_shift: float = 0

    def build(self, dtype, device="cpu"):
        """q, k, v and the output's gradient; the lists, of which the first is empty; the sizes."""
        generator = torch.Generator().manual_seed(0)
        heads, key_tiles = 2, len(self.sizes)
        q, d_output = torch.randn(
            2, self.batch, heads, self.query_tiles * self.slots, self.width, generator=generator
        )
        k, v = torch.randn(2, self.batch, heads, key_tiles * self.slots, self.width, generator=generator)
        q *= self.logit_scale
        if self.logit_shift:
            q[..., 0], k[..., 0] = self.logit_shift * self.width**0.5, 1
        sizes = torch.tensor(self.sizes)
        padding = (torch.arange(self.slots) >= sizes[:, None]).flatten()
        k[:, :, padding], v[:, :, padding] = 1000, -1000

        indices = torch.rand(self.batch, heads, self.query_tiles, key_tiles, generator=generator).argsort()
        counts = torch.arange(indices[..., 0].numel()).view(*indices.shape[:3], 1) % (key_tiles + 1)
        indices.masked_fill_(torch.arange(key_tiles) >= counts, -1)
        return [x.to(device, dtype) for x in (q, k, v, d_output)], indices.to(device), sizes.to(device)


CASES = {
    "h100_tiles": Case(64, 128, sizes=(64, 24, 64)),
    "width_72": Case(64, 72, sizes=(64, 32, 12, 64), query_tiles=2),
    "smallest": Case(16, 32, sizes=(16, 3, 16, 9, 16, 16, 1), query_tiles=4, batch=3),
    "largest": Case(128, 64, sizes=(128, 1, 65), query_tiles=2),
    "uneven_tiles": Case(24, 40, sizes=(24, 5, 24, 17), query_tiles=5),
    "one_token_tiles": Case(32, 64, sizes=(1, 1, 1, 1)),
    "large_logits": Case(64, 64, sizes=(64, 1, 40), logit_scale=30),
    "very_negative_logits": Case(16, 32, sizes=(16, 2, 7), logit_shift=-100),
}


def check_case(backend, case, dtype, device="cpu"):
    tensors, indices, sizes = case.build(dtype, device)
    output, dq, dk, dv = compare_with_reference(backend, tensors, indices, sizes)
    assert output.dtype == dtype
    assert not output[0, 0, : case.slots].any()
    assert not dq[0, 0, : case.slots].any()
    padding = (torch.arange(case.slots, device=device) >= sizes[:, None]).flatten()
    assert not dk[:, :, padding].any()
    assert not dv[:, :, padding].any()


def check_nothing_listed(backend, dtype, device="cpu"):
    tensors, indices, sizes = CASES["uneven_tiles"].build(dtype, device)
    for result in output_and_gradients(backend, tensors, torch.full_like(indices, -1), sizes):
        assert not result.any()


def check_any_layout(backend, dtype, device="cpu"):
    """Strided tensors and int32 tables give the very same result."""
    (q, k, v, _), indices, sizes = CASES["uneven_tiles"].build(dtype, device)
    strided = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, indices.int())]
    assert torch.equal(
        block_sparse_attention(*strided, sizes.int().repeat_interleave(2)[::2], backend=backend),
        block_sparse_attention(q, k, v, indices, sizes, backend=backend),
    )


def check_a_model_on_triton(device, dtype, tolerance):
    """A layer with a CLS token trains through `use_ltm` as it does with the reference."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 1, 32, dropout=0.0, batch_first=True).to(device, dtype)
    tokens, results = 2 * torch.randn(1, 1 + 6 * 8, 32).to(device, dtype), []
    for backend in "triton", "reference":
        with use_ltm(grid=(1, 6, 8), tile=(1, 4, 4), topk=2, prefix=1, backend=backend):
            output = layer(tokens)
        results.append([output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


if __name__ == "__main__":
    check_a_model_on_triton("cpu", torch.float32, 1e-4)
    for name, case in CASES.items():
        print(name, flush=True)
        check_case("triton", case, torch.float32)
        if "logits" in name or name == "width_72":  # the other cases differ only in their indexing
            check_case("triton", case, torch.float16)
    check_nothing_listed("triton", torch.float16)
    check_any_layout("triton", torch.float16)
    verify_backend("triton", device="cpu", dtype=torch.float16, head_dim=32, tile_slots=16)
