"""The actions and camera poses that come with a clip."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.data.files.access import check_whole, existing, read_text, reading
from ablations.errors import InputError

ACTION_COLUMNS, POSE_COLUMNS, CAMERA_COLUMNS = 8, 5, 19


class Play(NamedTuple):
    actions: np.ndarray  # int64 [frames, 8], categorical; row t produced frame t
    poses: np.ndarray | None  # float64 [frames, 5]: x, y, z, then pitch and yaw in degrees


class Cameras(NamedTuple):
    times_us: np.ndarray  # int64 [frames]
    intrinsics: np.ndarray  # float64 [frames, 4]: fx, fy, cx, cy as fractions of the image
    world_to_camera: np.ndarray  # float64 [frames, 3, 4]


def read_minecraft(path: str | Path, frames: int) -> Play:
    """The npz beside a clip of `frames` frames. If the first frame has no pose, it takes the second's."""
    file = existing(path)
    with reading(file), file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
        size = sum(item.file_size for item in zipfile.ZipFile(stream).infolist())
        check_whole(str(file), size, "Keep only actions and poses in it.")
        if "actions" not in arrays:
            raise InputError(f"{file} has no `actions`, only {', '.join(arrays) or 'nothing'}. Add them.")
        actions = _table(file, arrays, "actions", ACTION_COLUMNS)
        poses = _table(file, arrays, "poses", POSE_COLUMNS) if "poses" in arrays else None
    if (actions != np.rint(actions)).any():
        raise InputError(f"{file} has actions that are not integers. Save them as integer categories.")
    _check_count(file, "actions", len(actions), frames)
    if poses is not None:
        poses = np.concatenate([poses[:1], poses]) if len(poses) == frames - 1 else poses
        _check_count(file, "poses", len(poses), frames)
    return Play(actions.astype(np.int64), poses)


def read_real_estate(path: str | Path, frames: int) -> Cameras:
    """The text file of a clip of `frames` frames: a URL, then one row for each frame."""
    text = read_text(file := existing(path))
    lines = [(line, words) for line, words in enumerate(map(str.split, text.split("\n")), 1) if words]
    lines = lines[1:] if lines and len(lines[0][1]) == 1 else lines
    table = np.full((len(lines), CAMERA_COLUMNS), np.nan)
    for row, (line, words) in zip(table, lines, strict=True):
        with suppress(ValueError):
            row[:] = np.array(words, np.float64).reshape(CAMERA_COLUMNS)
        if not np.isfinite(row).all():
            raise InputError(
                f"Line {line} of {file} is not {CAMERA_COLUMNS} numbers (the time, fx, fy, cx, cy, "
                "two zeros and a 3 x 4 matrix). Correct it."
            )
    _check_count(file, "cameras", len(table), frames)
    return Cameras(table[:, 0].astype(np.int64), table[:, 1:5], table[:, 7:].reshape(-1, 3, 4))


def _table(path: Path, arrays: np.lib.npyio.NpzFile, name: str, columns: int) -> np.ndarray:
    where, fix = f"`{name}` in {path}", f"Save it as a plain array of [frames, {columns}] numbers."
    try:
        table = arrays[name]
    except ValueError as error:
        raise InputError(f"{where} is pickled or damaged. {fix}") from error
    if table.dtype.kind not in "biuf" or table.shape[1:] != (columns,):
        raise InputError(f"{where} is {table.dtype.name} {list(table.shape)}. {fix}")
    if not (finite := np.isfinite(table).all(axis=1)).all():
        raise InputError(f"{where} is not finite in row {finite.argmin()}. Correct it, or remove the clip.")
    return table.astype(np.float64)


def _check_count(path: Path, what: str, count: int, frames: int) -> None:
    if count != frames:
        raise InputError(
            f"{path} has {count} rows of {what}, but its video has {frames} frames. "
            "Give one row for each frame: cut both to the same frames, or remove the clip."
        )
