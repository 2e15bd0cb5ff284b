"""Long-term memory attention for generation: one chunk at a time, with the past in a cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ablations.kernels.block_sparse import attend, check_alike, compute_dtype
from ablations.kernels.selection import mass_recall, select_tiles
from ablations.kernels.selectors import Selector, find_selector, mean
from ablations.kernels.settings import check_settings, is_count
from ablations.kernels.summaries import Tiles
from ablations.kernels.tiling import Tiling, cached_tiling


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
        # Keys and values are [B,H,room,S,D], the keys' summaries [B,H,room,D] and the sizes [room].
        self._keys = self._values = self._sizes = torch.empty(0)
        kept = ["means"] if self._selector is mean else ["means", "minima", "maxima"]
        self._summaries = dict.fromkeys(kept, torch.empty(0))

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
        keys, values = self._keys.flatten(2, 3), self._values.flatten(2, 3)
        return tiling.untile(attend(q, keys, values, indices, self._sizes, self._backend))

    @torch.compiler.disable
    def commit(self, k: Tensor, v: Tensor) -> None:
        """Add a finished chunk's keys and values [B,H,L,D] to the past."""
        check_alike(k=k, v=v)
        self._tiles += len(self._write(k, v).sizes)
        self._frames += k.shape[2] // (self._frame[0] * self._frame[1])

    def _past_and_chunk(self, tiling: Tiling) -> Tiles:
        end = self._tiles + len(tiling.sizes)
        numbers = torch.arange(end, device=self._sizes.device)
        frames, places = numbers // tiling.tiles_in_frame * self._tile[0], numbers % tiling.tiles_in_frame
        tiles = Tiles(self._keys[:, :, :end], self._sizes[:end], frames, places)
        for name, summary in self._summaries.items():
            setattr(tiles, name, summary[:, :, :end])
        return tiles

    @torch.no_grad()
    def _write(self, k: Tensor, v: Tensor) -> Tiling:
        """Put a chunk right behind the past, over whatever an earlier read left there."""
        tiling = cached_tiling((self._count_frames(k), *self._frame), self._tile, 1, k.device)
        dtype = compute_dtype(k, v)
        wanted = (*k.shape[:2], k.shape[3], dtype, k.device)
        held = (*self._keys.shape[:2], self._keys.shape[-1], self._keys.dtype, self._keys.device)
        if self._tiles and wanted != held:
            raise ValueError(
                f"The chunk's batch, heads, width, dtype and device are {wanted} but the cache's {held}.\n"
                "Start a new LtmCache for a new sequence."
            )
        place = slice(self._tiles, self._tiles + len(tiling.sizes))
        if wanted != held or place.stop > len(self._sizes):
            self._make_room(max(place.stop, 2 * self._tiles), tiling.slots, k, dtype)
        k, v = tiling.tile(k), tiling.tile(v)
        self._keys[:, :, place] = k.unflatten(2, (-1, tiling.slots))
        self._values[:, :, place] = v.unflatten(2, (-1, tiling.slots))
        tiles = tiling.summarise(k)
        for name, summary in self._summaries.items():
            summary[:, :, place] = getattr(tiles, name)
        self._sizes[place] = tiling.sizes
        return tiling

    def _count_frames(self, k: Tensor) -> int:
        if self._frames % self._chunk:
            raise ValueError(
                f"The last chunk committed was shorter than chunk={self._chunk}, which ends the sequence.\n"
                "Commit whole chunks until the last one."
            )
        rows, columns = self._frame
        frames, rest = divmod(k.shape[2], rows * columns)
        if rest or not 1 <= frames <= self._chunk:
            raise ValueError(
                f"The input has {k.shape[2]} tokens, which is not 1 to {self._chunk} frames "
                f"of {rows} x {columns}.\nPass one chunk at a time."
            )
        return frames

    def _make_room(self, tiles: int, slots: int, k: Tensor, dtype: torch.dtype) -> None:
        batch, heads, _, width = k.shape
        # Tensors made under inference_mode could not be written outside it.
        with torch.inference_mode(False):
            keys = k.new_zeros(batch, heads, tiles, slots, width, dtype=dtype)
            values = torch.zeros_like(keys)
            summaries = {
                name: k.new_zeros(batch, heads, tiles, width, dtype=torch.float32) for name in self._summaries
            }
            sizes = k.new_full((tiles,), slots, dtype=torch.int32)
        if past := self._tiles:
            held = self._keys, self._values, *self._summaries.values()
            for new, old in zip((keys, values, *summaries.values()), held, strict=True):
                new[:, :, :past] = old[:, :, :past]
            sizes[:past] = self._sizes[:past]
        self._keys, self._values, self._summaries, self._sizes = keys, values, summaries, sizes
