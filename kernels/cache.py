"""Long-term memory attention for generation: one chunk at a time, with the past in a cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ablations.kernels.block_sparse import attend, check_alike, compute_dtype
from ablations.kernels.selection import mass_recall, select_tiles
from ablations.kernels.selectors import Selector, find_selector, mean
from ablations.kernels.settings import check_settings, is_count
from ablations.kernels.tiling import Tiles, Tiling, cached_tiling


class LtmCache:
    """One layer's memory of the chunks committed so far. `frame` is a frame's rows and columns of tokens.

    Reading and then committing each chunk gives the output of one `ltm_attention(..., chunk=chunk)` call.
    Both write only the chunk at hand, into spare room behind the past. The room doubles when it runs out.
    """

    def __init__(
        self,
        *,
        frame: Sequence[int],
        tile: Sequence[int],
        topk: int,
        chunk: int,
        backend: str = "auto",
        select: str | Selector = "mean",
    ) -> None:
        check_settings(tile=tile, topk=topk, chunk=chunk, backend=backend)
        if chunk is None:
            raise ValueError("Streaming needs a chunk.\nGive the frames in one, such as chunk=1.")
        if not (isinstance(frame, Sequence) and len(frame) == 2 and all(map(is_count, frame))):
            raise ValueError(f"frame={frame!r} is not two positive integers.\nGive its rows and columns.")
        self._frame, self._tile = tuple(frame), tuple(tile)
        self._topk, self._chunk, self._backend = topk, chunk, backend
        self._frames = self._tiles = 0
        self._selector = find_selector(select)
        self._summaries = ["means"] if self._selector is mean else ["means", "minima", "maxima"]
        self._held: dict[str, Tensor] = {}  # by name, each with the tiles on its third axis: [B,H,room,...]
        self._kind: tuple = ()  # of the chunks

    @property
    def frames(self) -> int:
        """How many frames have been committed."""
        return self._frames

    @torch.compiler.disable
    def read(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        generator: torch.Generator | None = None,
        on_select: Callable[[Tensor], object] | None = None,
        on_recall: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """Attend from one chunk to the past and to itself, and remember nothing: [B,H,L,D] -> [B,H,L,D].

        The options are those of `ltm_attention`. Tiles are numbered from the first frame on.
        """
        check_alike(q=q, k=k, v=v)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            raise ValueError(
                "No gradient flows through an LtmCache.\n"
                "Read it under torch.no_grad(), and train with ltm_attention."
            )
        tiling = self._write(k, v)
        q = tiling.tile(q)
        queries, past = tiling.summarise(q), self._past_and_chunk(tiling)
        queries.frames = past.frames[self._tiles :]
        indices = select_tiles(queries, past, self._topk, self._selector, generator=generator)
        if on_select is not None:
            on_select(indices)
        if on_recall is not None:
            on_recall(mass_recall(queries, past, indices))
        # The kernel gets the spare room too, which no list names: a slice would have to be copied.
        keys, values = self._held["keys"].flatten(2, 3), self._held["values"].flatten(2, 3)
        return tiling.untile(attend(q, keys, values, indices, self._held["sizes"][0, 0], self._backend))

    @torch.compiler.disable
    def commit(self, k: Tensor, v: Tensor) -> None:
        """Add a finished chunk's keys and values [B,H,L,D] to the past."""
        check_alike(k=k, v=v)
        self._tiles += len(self._write(k, v).sizes)
        self._frames += k.shape[2] // (self._frame[0] * self._frame[1])

    def _past_and_chunk(self, tiling: Tiling) -> Tiles:
        held = {name: x[:, :, : self._tiles + len(tiling.sizes)] for name, x in self._held.items()}
        sizes, in_frame = held["sizes"][0, 0], tiling.tiles_in_frame
        numbers = torch.arange(len(sizes), device=sizes.device)
        tiles = Tiles(held["keys"], sizes, numbers // in_frame * self._tile[0], numbers % in_frame)
        vars(tiles).update({name: held[name] for name in self._summaries})
        return tiles

    @torch.no_grad()
    def _write(self, k: Tensor, v: Tensor) -> Tiling:
        """Put a chunk right behind the past, over whatever an earlier read left there."""
        tiling = cached_tiling((self._count_frames(k), *self._frame), self._tile, 1, k.device)
        dtype, start, end = compute_dtype(k, v), self._tiles, self._tiles + len(tiling.sizes)
        kind = (*k.shape[:2], k.shape[3], dtype, k.device)
        if start and kind != self._kind:
            raise ValueError(
                f"The chunk's batch, heads, width, dtype and device are {kind}, and the cache's {self._kind}."
                "\nStart a new LtmCache for a new sequence."
            )
        self._kind = kind
        keys, values = (tiling.summarise(tiling.tile(x)) for x in (k, v))
        chunk = {name: getattr(keys, name) for name in self._summaries} | {"sizes": tiling.sizes[None, None]}
        chunk |= {"keys": keys.tokens.to(dtype), "values": values.tokens.to(dtype)}
        for name, new in chunk.items():
            old = self._held[name] if start else new[:, :, :0]
            if end > old.shape[2]:
                # Tensors made under inference_mode could not be written outside it. 1 is a valid size.
                with torch.inference_mode(False):
                    self._held[name] = new.new_ones(*new.shape[:2], max(end, 2 * start), *new.shape[3:])
                self._held[name][:, :, :start] = old[:, :, :start]
            self._held[name][:, :, start:end] = new
        return tiling

    def _count_frames(self, k: Tensor) -> int:
        if self._frames % self._chunk:
            raise ValueError(
                f"The last chunk committed was shorter than chunk={self._chunk}, which ends the sequence.\n"
                "Commit full chunks until the last one."
            )
        rows, columns = self._frame
        frames, rest = divmod(k.shape[2], rows * columns)
        if rest or not 1 <= frames <= self._chunk:
            raise ValueError(
                f"The input has {k.shape[2]} tokens, which is not 1 to {self._chunk} frames "
                f"of {rows} x {columns}.\nPass one chunk at a time."
            )
        return frames
