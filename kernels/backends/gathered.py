"""The `torch` back end: gather the listed keys of a few query tiles at a time and use batched products.

The backward pass computes the weights again, so only the inputs and the output are kept for it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ablations.kernels.backends import listed_sizes
from ablations.kernels.compiling import Gradients, attention_operator

# Elements in a span's largest temporary. A CPU wants it in cache; a GPU wants few launches.
CPU_SPAN = 2**19
GPU_SPAN = 2**26


class _Spans:
    """The query tiles of all samples and heads on one axis, cut into spans of n, and the steps on one."""

    def __init__(self, q: Tensor, indices: Tensor, kv_sizes: Tensor) -> None:
        batch, heads, query_tiles, listed = indices.shape
        self.slots, self.width = q.shape[2] // query_tiles, q.shape[3]
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.scale = self.width**-0.5

        first_tiles = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1) * len(kv_sizes)
        self.tiles = (indices.clamp(min=0) + first_tiles).reshape(-1, listed)  # [B*H*Tq,K]
        self.sizes = listed_sizes(indices, kv_sizes).reshape(-1, listed)
        self.nonempty = self.sizes[:, :1, None] > 0
        on_cpu = q.device.type == "cpu"
        # Elsewhere, asking would make the host wait for the device.
        self.all_real = on_cpu and bool((self.sizes == self.slots).all())
        # Row s masks a tile with s real tokens. The fill is finite, so an empty list gives no NaN.
        fill = q.new_full((self.slots + 1, self.slots), torch.finfo(self.dtype).min, dtype=self.dtype)
        self.masks = fill.triu()

        per_query_tile = listed * self.slots * max(self.slots, self.width)
        threads = torch.get_num_threads() if on_cpu else 1  # each thread takes whole matrices of a product
        self.length = max((CPU_SPAN if on_cpu else GPU_SPAN) // per_query_tile // threads, 1) * threads
        self._buffers: dict[str, Tensor] = {}

    def __iter__(self) -> Iterator[slice]:
        for start in range(0, len(self.tiles), self.length):
            yield slice(start, start + self.length)

    def by_tile(self, x: Tensor) -> Tensor:
        """[B,H,T*S,D] -> [B*H*T,S,D], in the type of the arithmetic."""
        return x.reshape(-1, self.slots, self.width).to(self.dtype)

    def buffer(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """Room that every span uses again: on a CPU, faulting in new pages costs as much as a product."""
        if name not in self._buffers:
            self._buffers[name] = like.new_empty(shape)
        return self._buffers[name][: shape[0]]

    def product(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right, out=self.buffer(name, left, *left.shape[:2], right.shape[2]))

    def gather(self, name: str, x: Tensor, span: slice) -> Tensor:
        """The listed tiles of k or v: [B,H,Tk*S,D] -> [n,K*S,D]."""
        tiles, elements = self.tiles[span], self.slots * self.width
        listed = self.buffer(name, x, tiles.numel(), elements)
        torch.index_select(x.view(-1, elements), 0, tiles.flatten(), out=listed)
        return listed.view(len(tiles), -1, self.width).to(self.dtype)

    def scatter_add(self, total: Tensor, span: slice, listed: Tensor) -> None:
        """The transpose of `gather`."""
        elements = self.slots * self.width
        total.view(-1, elements).index_add_(0, self.tiles[span].flatten(), listed.view(-1, elements))

    def weights(self, scaled_queries: Tensor, keys: Tensor, span: slice) -> Tensor:
        """[n,S,D], [n,K*S,D] -> [n,S,K*S]."""
        scores = self.product("weights", scaled_queries, keys.mT)
        if not self.all_real:
            scores += self.masks.index_select(0, self.sizes[span].flatten()).view(len(scores), 1, -1)
        return torch.softmax(scores, 2, out=scores)


def _results(q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the output, in the type of the arithmetic. A span holds whole rows, so no sums are kept."""
    return q.new_empty(q.shape, dtype=torch.promote_types(q.dtype, torch.float32)), q.new_empty(0)


def _forward(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kv_sizes: Tensor) -> tuple[Tensor, Tensor]:
    spans, results = _Spans(q, indices, kv_sizes), _results(q)
    queries, outputs = spans.by_tile(q), spans.by_tile(results[0])
    for span in spans:
        weights = spans.weights(queries[span] * spans.scale, spans.gather("listed", k, span), span)
        torch.bmm(weights, spans.gather("listed", v, span), out=outputs[span])
    if not spans.all_real:
        outputs *= spans.nonempty
    return results


def _backward(d_output: Tensor, output: Tensor, _: Tensor, inputs: list[Tensor]) -> Gradients:
    q, k, v, indices, sizes = inputs
    spans = _Spans(q, indices, sizes)
    queries, outputs, d_outputs = map(spans.by_tile, (q, output, d_output))
    if not spans.all_real:
        d_outputs = d_outputs * spans.nonempty
    dq = torch.empty_like(queries)
    dk, dv = torch.zeros_like(k, dtype=spans.dtype), torch.zeros_like(v, dtype=spans.dtype)
    for span in spans:
        scaled_queries, d_rows = queries[span] * spans.scale, d_outputs[span]
        values = spans.gather("listed", v, span)
        d_weights = spans.product("d_weights", d_rows, values.mT)
        keys = spans.gather("listed", k, span)
        weights = spans.weights(scaled_queries, keys, span)
        # The softmax's Jacobian takes each row's weighted mean of d_weights off it.
        d_scores = d_weights.sub_((d_rows * outputs[span]).sum(2, keepdim=True)).mul_(weights)
        torch.bmm(d_scores, keys, out=dq[span])
        # The keys have served, and their room is still in cache.
        spans.scatter_add(dk, span, torch.bmm(d_scores.mT, scaled_queries, out=keys))
        spans.scatter_add(dv, span, torch.bmm(weights.mT, d_rows, out=keys))
    return dq.mul_(spans.scale).view_as(q).to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


attention = attention_operator("gathered", _forward, _backward, fake=_results)
