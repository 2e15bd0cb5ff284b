"""Files that change under a run, and memory that must not grow with the number of runs."""

import os

import numpy as np
import pytest

from ablations.data import caching
from ablations.data.files import open_video
from ablations.data.files.opening import open_image, open_labels
from ablations.errors import InputError
from ablations.task import build_data, forget_files, shared
from ablations.tasks.video.clips import Controls, find_clips
from tests.data.fields import WAVELENGTHS, make_fields
from tests.files import writers

CUBE = writers.make_cube()


def rewrite(path):
    """As a writer that keeps the file's size and inode would."""
    status = path.stat()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 1))


@pytest.mark.parametrize("name", ["cube.img", "cube.tif", "cube.npy", "cube.h5"])
def test_a_cube_that_has_changed_is_not_read(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".h5":
        writers.write_hdf5(path, {"cube": CUBE})
    else:
        {".img": writers.write_envi, ".tif": writers.write_geotiff, ".npy": writers.write_npy}[path.suffix](
            path, CUBE
        )
    image = open_image(path.with_suffix(".hdr") if path.suffix == ".img" else path, band_axis="first")
    np.testing.assert_array_equal(writers.whole(image), CUBE)
    for change in (rewrite, lambda path: path.write_bytes(b"half a copy")):
        change(path)
        with pytest.raises(InputError, match=f"{name} has changed"):
            writers.whole(image)


def test_nor_are_labels_clips_and_their_actions(tmp_path):
    labels = open_labels(writers.write_npy(tmp_path / "labels.npy", CUBE[0]))
    writers.write_video(tmp_path / "clip.mp4", writers.make_frames(4))
    writers.write_minecraft(tmp_path / "clip.npz", 4)
    video, (clips, kind) = open_video(tmp_path / "clip.mp4"), find_clips(tmp_path)
    controls = Controls(clips, kind)
    reads = {
        "labels.npy": lambda: labels.read(labels.extent),
        "clip.mp4": lambda: video.read([0], 8, 8),
        "clip.npz": lambda: controls.read(clips[0], range(2)),
    }
    for name, read in reads.items():
        rewrite(tmp_path / name)
        with pytest.raises(InputError, match=f"{name} has changed"):
            read()


def test_runs_share_what_any_of_them_still_holds():
    class Data:
        def __init__(self, setting):
            self.setting = setting

    first, second = ([shared(Data, setting) for setting in range(20)] for _ in range(2))
    assert first == second and shared(tuple, "no weak reference")
    forget_files()
    assert shared(Data, 0) is not first[0]


def test_splits_of_one_scene_share_its_pixels_in_memory_and_on_disk(tmp_path, monkeypatch):
    image = writers.write_geotiff(tmp_path / "a.tif", make_fields()[0], WAVELENGTHS, compress="deflate")
    scene = {"_target_": "ablations.data.scene.scene_from_files", "image": str(image), "window": 4}

    def images():
        forget_files()
        return [build_data(scene | {"split_seed": seed}).image for seed in (0, 1)]

    first, second = images()
    assert first.cube is second.cube
    monkeypatch.setattr(caching, "MEMORY_BYTES", 0)
    first, second = images()
    assert first.file is second.file
