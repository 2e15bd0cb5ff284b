"""mp4 files. A read gives the frames that decoding from the start would, and seeks wherever that is safe."""

import bisect
import functools
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ablations.data.files.access import Stamp, check_complete, existing, reading, unchanged, version
from ablations.data.raster import Window
from ablations.errors import InputError

FIRST_PACKETS = 32  # more than any encoder reorders
CLEAN_APERTURE = b"\0\0\0\x28clap"  # the box's size and name


class Display(NamedTuple):
    """How the coded pictures are to be shown: cropped, then turned or mirrored."""

    crop: Window | None = None
    transposed: bool = False
    flipped: tuple[int, ...] = ()  # axes of the transposed picture

    def show(self, frame: Any, scaler: Any, height: int, width: int) -> np.ndarray:
        """uint8 [height, width, 3]."""
        if self.crop:
            coded = scaler.reformat(frame, format="rgb24", interpolation="AREA", threads=1).to_ndarray()
            frame = type(frame).from_ndarray(coded[self.crop.slices].copy(), "rgb24")
        size = (height, width) if self.transposed else (width, height)
        picture = scaler.reformat(frame, *size, "rgb24", interpolation="AREA", threads=1).to_ndarray()
        return np.flip(picture.swapaxes(0, 1) if self.transposed else picture, self.flipped)


def _display(path: Path, frame: Any) -> Display:
    crop, stated = _crop(path, frame.height, frame.width), frame.side_data.get("DISPLAYMATRIX")
    if stated is None:
        return Display(crop)
    # A coded pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.sign(np.frombuffer(stated, np.int32)[:5]).tolist()
    if (a or d) and (b or c):
        fault = "has a display matrix whose rotation is no multiple of 90 degrees"
        raise InputError(f"{path} {fault}. Encode it again upright, as ffmpeg -i does.")
    return Display(crop, bool(b), tuple(axis for axis, sign in enumerate((d or b, a or c)) if sign < 0))


def _crop(path: Path, height: int, width: int) -> Window | None:
    """The clean aperture, which PyAV neither applies nor reports."""
    _, found, rest = _movie_box(path).partition(CLEAN_APERTURE)
    fractions = struct.unpack(">8i", rest[:32]) if found else (0,) * 8
    if not all(fractions[1::2]):
        return None
    across, down, right, lower = np.divide(fractions[::2], fractions[1::2]).tolist()
    top, left = int((height - down) / 2 + lower), int((width - across) / 2 + right)
    crop = Window(top, left, round(down), round(across))
    inside = 0 <= top < top + crop.height <= height and 0 <= left < left + crop.width <= width
    return crop if inside and crop[2:] != (height, width) else None  # players ignore one that does not fit


def _movie_box(path: Path) -> bytes:
    with path.open("rb") as file:
        while len(header := file.read(16)) == 16:
            size, name, long_size = struct.unpack(">I4sQ", header)
            size = long_size if size == 1 else size
            if name == b"moov":
                return file.read(size or -1)  # 0 stands for the rest of the file
            if size < 8:
                break
            file.seek(size - 16, 1)
    return b""


@dataclass(frozen=True, slots=True)
class Video:
    """Holds no open file."""

    path: Path
    frames: int
    height: int  # as shown
    width: int
    display: Display
    seekable: bool  # each packet is a frame, its time gives its index, and decoding can start at a key frame
    stamp: Stamp

    @property
    def corrections(self) -> str:
        """What sets its frames apart from the coded pictures that seeking finds. Empty for most clips."""
        return "" if self.seekable and self.display == Display() else str((*self.display, self.seekable))

    def read(self, frames: Sequence[int] | np.ndarray, height: int, width: int) -> np.ndarray:
        """uint8 [len(frames), height, width, 3] in RGB, stretched to that size, in the order asked."""
        from av.video.reformatter import VideoReformatter

        wanted = sorted({int(frame) for frame in frames})
        if wanted and not 0 <= wanted[0] <= wanted[-1] < self.frames:
            raise IndexError(f"{self.path} has {self.frames} frames, so not {wanted[0]} to {wanted[-1]}.")
        pictures = np.empty((len(wanted), height, width, 3), np.uint8)
        # PyAV's shared scaler keeps a pool of threads, for which a forked worker would wait for ever.
        scaler = VideoReformatter()
        with unchanged(self.stamp), reading(self.path):
            for position, frame in enumerate(self._decode(wanted)):
                if frame is None or frame.is_corrupt:
                    raise EOFError(f"frame {wanted[position]} does not decode")
                pictures[position] = self.display.show(frame, scaler, height, width)
        return pictures[np.searchsorted(wanted, frames)]

    def _decode(self, wanted: list[int]) -> Iterator[Any]:
        """The frames at these rising indices, with None for one that is missing."""
        times, keys = _timeline(self.path, version(self.path))
        if self.seekable and len(times) != self.frames:
            raise EOFError(f"it has {len(times)} of its {self.frames} frames")
        with _open(self.path) as stream:
            decoded, reached = stream.container.decode(stream), times[0]
            if not self.seekable or len(set(times)) < len(times):
                numbered = enumerate(decoded)
                for index in wanted:
                    yield next((frame for number, frame in numbered if number == index), None)
                return
            for position, time in enumerate(times[index] for index in wanted):
                passed = bisect.bisect_right(keys, time)
                if passed and keys[passed - 1] > reached:
                    decoded = _from_key(stream, keys[passed - 1])
                if decoded is None:
                    yield from replace(self, seekable=False)._decode(wanted[position:])
                    return
                frame, reached = next((frame for frame in decoded if frame.pts >= time), None), time
                yield frame if frame is not None and frame.pts == time else None


def open_video(path: str | Path) -> Video:
    file = existing(path)
    with reading(file), _open(file) as stream:
        entries = stream.index_entries
        check_complete(file, max((entry.pos + entry.size for entry in entries), default=0))
        # A clip cut without re-encoding keeps frames that are never shown.
        frames = sum(1 for entry in entries if not entry.is_discard)
        replays = any(later.pos <= entry.pos for entry, later in itertools.pairwise(entries))  # by its edits
        packets = stream.container.demux(stream)
        head = list(itertools.islice(packets, FIRST_PACKETS))
        decoded = (frame for packet in itertools.chain(head, packets) for frame in packet.decode())
        if (first := next(decoded, None)) is None:
            raise InputError(f"{file} holds no frames. Remove it, or export it again.")
        times = [packet.pts for packet in head if packet.size and not packet.is_discard]
        # Frames may be reordered though their times say not, and an interlaced one may take two packets.
        doubtful = first.interlaced_frame or (stream.codec_context.has_b_frames and times == sorted(times))
        early = [frame.pts for frame in (first, *itertools.islice(decoded, 8 if doubtful else 0))]
        timed = all(shown == stated for shown, stated in zip(early, sorted(times), strict=False))
        if not timed:
            frames = len(early) + sum(1 for _ in decoded)
        elif not stream.frames:  # a fragmented file states no count
            frames = len(_timeline(file, version(file))[0])
        display = _display(file, first)
        size = display.crop[2:] if display.crop else (first.height, first.width)
        height, width = reversed(size) if display.transposed else size
        seekable = timed and not replays and _keys_stand_alone(stream, bytes(head[0]))
        return Video(file, frames, height, width, display, seekable, Stamp.of(file))


def _keys_stand_alone(stream: Any, first_packet: bytes) -> bool:
    """Whether decoding can start at a key frame: by x264's note in the first packet, or else by a trial."""
    from av import InvalidDataError

    if note := re.search(rb"x264 - core (\d+)[ -~]*", first_packet):
        # Before build 151, x264 wrote 4:4:4 wrongly, which a decoder allows for only if it saw the note.
        return b"intra_refresh=1" not in note[0] and (int(note[1]) >= 151 or "444" not in stream.format.name)
    keys = [entry.timestamp for entry in stream.index_entries if entry.is_keyframe and not entry.is_discard]
    if len(keys) > 1:
        stream.container.seek(keys[1], stream=stream, backward=False)  # the index has times of decoding
        key = next((packet.pts for packet in stream.container.demux(stream) if packet.is_keyframe), None)
        with suppress(InvalidDataError):  # damage matters only to a read that meets it
            return key is None or _from_key(stream, key) is not None
    return True


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """The file's first video stream that is no cover picture."""
    import av

    # Left to guess the format, FFmpeg follows playlists to other files and hosts.
    with av.open(str(path), format="mp4", metadata_errors="replace") as container:
        if not (streams := container.streams.video):
            raise InputError(f"{path} holds no video, or is truncated. Copy or export it again.")
        stream = min(streams, key=lambda stream: av.stream.Disposition.attached_pic in stream.disposition)
        stream.thread_count = 1  # the loader's workers are the parallelism
        yield stream


@functools.lru_cache(maxsize=128)
def _timeline(path: Path, _version: object) -> tuple[list[int], list[int]]:
    """The times of all frames and of the key frames. No frame rate is assumed, and nothing is decoded."""
    times, keys = [], []
    with _open(path) as stream:
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise EOFError("a frame is incomplete")
            if packet.size and not packet.is_discard:
                times.append(packet.pts)
            if packet.size and packet.is_keyframe:
                keys.append(packet.pts)
    return sorted(times), sorted(keys)


def _from_key(stream: Any, time: int) -> Iterator[Any] | None:
    """The frames from a key frame on. None if it is no complete picture: with intra-refresh, few are."""
    from av.video.frame import PictureType

    stream.container.seek(time, stream=stream)
    decoded = stream.container.decode(stream)
    first = next((frame for frame in decoded if frame.pts >= time), None)
    complete = first is not None and first.pts == time and first.pict_type == PictureType.I
    return itertools.chain([first], decoded) if complete else None
