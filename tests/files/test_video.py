import dataclasses
import multiprocessing
import os
import pickle
import struct

import av
import numpy as np
import pytest

from ablations.data.files import open_video, read_minecraft, read_real_estate
from ablations.errors import InputError
from ablations.tasks.video.clips import find_clips, sampled_digest
from tests.files.writers import make_frames, write_minecraft, write_real_estate, write_video

FRAMES = make_frames(40)
KINDS = {
    "plain": {},
    "open groups": {"x264": "keyint=8:bframes=3:b-adapt=0:open-gop=1"},
    "variable rate": {"times": np.cumsum(np.arange(40) % 3 + 1)},
    "late start": {"times": range(50, 90)},
    "cut without encoding": {"times": range(-3, 37)},
    "fragmented": {"movflags": "frag_keyframe+empty_moov"},
    "HEVC with leading frames": {"codec": "libx265", "x264": "keyint=8:min-keyint=8:open-gop=0:radl=2"},
    "MPEG-4, as OpenCV writes": {"codec": "mpeg4"},
}


def full_decode(path):
    with av.open(str(path)) as container:
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation="AREA") for frame in container.decode(video=0)]
        )


def assert_reads_as_a_full_decode(video, step=1):
    decoded = full_decode(video.path)
    assert (video.frames, video.height, video.width) == decoded.shape[:3]
    for frames in [
        *([frame] for frame in range(video.frames - 1, -1, -step)),
        [30, 2, 2, 17, 16, 15],
        range(0, video.frames, 3),
        [],
    ]:
        np.testing.assert_array_equal(video.read(frames, *decoded.shape[1:3]), decoded[list(frames)])


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_gives_the_frames_of_a_full_decode(tmp_path, kind):
    video = pickle.loads(
        pickle.dumps(open_video(write_video(tmp_path / "vidéo 1.MP4", FRAMES, **KINDS[kind])))
    )
    assert video.seekable and not video.corrections
    assert_reads_as_a_full_decode(video, step=3 if "codec" in KINDS[kind] else 1)


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


def grow_box(path, names, addition):
    """Add to the end of the last of these nested boxes. The movie box comes last, so no frame moves."""
    content = bytearray(path.read_bytes())
    start = content.rindex(b"moov")
    for name in ["moov", "trak", *names]:
        start = content.index(name.encode(), start)
        size = int.from_bytes(content[start - 4 : start])
        content[start - 4 : start] = (size + len(addition)).to_bytes(4)
    path.write_bytes(content[: start - 4 + size] + addition + content[start - 4 + size :])
    return path


def copied(path, first=0, untimed=False):
    """The packets from `first` on, as a recorder or `ffmpeg -c copy` would store them."""
    source = write_video(path.with_name("source.mp4"), FRAMES)
    with av.open(str(source)) as given, av.open(str(path), "w") as copy:
        stream = copy.add_stream_from_template(given.streams.video[0])
        for number, packet in enumerate(list(given.demux(video=0))[first:-1]):
            packet.stream = stream
            if untimed:
                packet.pts = packet.dts = 1024 * number
            copy.mux(packet)
    return path


def replayed(path):
    grow_box(write_video(path, FRAMES), ["edts", "elst"], struct.pack(">3i", 2500, 5 * 1024, 2**16))
    return replace_bytes(path, b"elst" + (1).to_bytes(8), b"elst" + (2).to_bytes(8))


def refreshed(path):
    return write_video(path, make_frames(40, 64, 128), x264="intra-refresh=1:keyint=12:bframes=0")


UNSEEKABLE = {
    "intra-refresh": refreshed,
    "intra-refresh, not by x264": lambda path: replace_bytes(refreshed(path), b"x264 - ", b"other- "),
    "starts between key frames": lambda path: copied(path, first=4),
    "reordered without times": lambda path: copied(path, untimed=True),
    "no table of key frames": lambda path: replace_bytes(
        write_video(path, FRAMES, codec="mpeg4"), b"stss", b"free"
    ),
    "an edit that replays": replayed,
}


@pytest.mark.parametrize("kind", UNSEEKABLE)
def test_a_clip_that_misleads_a_seek_is_decoded_from_its_start(tmp_path, kind):
    video = open_video(UNSEEKABLE[kind](tmp_path / "a.mp4"))
    assert video.corrections
    assert_reads_as_a_full_decode(video, step=5)


def test_a_bad_key_frame_that_opening_missed_is_not_trusted(tmp_path):
    video = open_video(refreshed(tmp_path / "a.mp4"))
    assert_reads_as_a_full_decode(dataclasses.replace(video, seekable=True), step=3)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_clip_is_turned_as_players_show_it(tmp_path, quarters, mirrored):
    path = write_video(tmp_path / "a.mp4", FRAMES[:3], turn=(90 * quarters, mirrored))
    shown = np.rot90(full_decode(path), quarters, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    video = open_video(path)
    assert (video.height, video.width) == shown.shape[1:3]
    np.testing.assert_array_equal(video.read(range(3), video.height, video.width), shown)
    # Runs on the unturned frames of the same bytes must not be reused, and all others must.
    (clip,), _ = find_clips(tmp_path)
    assert (clip.pixels_digest == sampled_digest(path)) == (not quarters and not mirrored)


def test_a_slanted_display_matrix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.mp4 has a display matrix whose rotation"):
        open_video(write_video(tmp_path / "a.mp4", FRAMES[:3], turn=(30,)))


def test_the_clean_aperture_is_cut_out_before_turning(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:3], turn=(90,))
    shown = np.rot90(full_decode(path)[:, 2:26, 6:46], axes=(1, 2))
    aperture = struct.pack(">I4s8i", 40, b"clap", 40, 1, 48, 2, 2, 1, -2, 1)
    video = open_video(grow_box(path, ["mdia", "minf", "stbl", "stsd", "avc1"], aperture))
    assert (video.height, video.width) == (40, 24)
    np.testing.assert_array_equal(video.read(range(3), 40, 24), shown)


def test_damage_outside_the_frames_asked_for_is_never_decoded(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    expected, content = open_video(path).read(range(26, 30), 32, 48), bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        for entry in list(container.streams.video[0].index_entries)[8:16]:
            content[entry.pos + 5 : entry.pos + entry.size] = bytes(entry.size - 5)
    path.write_bytes(content)
    np.testing.assert_array_equal(open_video(path).read(range(26, 30), 32, 48), expected)
    with pytest.raises(InputError, match=r"a\.mp4"):
        open_video(path).read(range(40), 32, 48)


def test_frames_are_resized_in_rgb(tmp_path):
    video = open_video(write_video(tmp_path / "a.mp4", FRAMES))
    expected = FRAMES[[20]].reshape(1, 16, 2, 24, 2, 3).mean(axis=(2, 4))
    assert np.abs(video.read([20], 16, 24) - expected).mean() < 15
    with pytest.raises(IndexError, match="has 40 frames"):
        video.read([40], 16, 24)


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
def test_a_truncated_video_is_refused_at_opening(tmp_path, options):
    path = write_video(tmp_path / "a.mp4", FRAMES, **options)
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(InputError, match=r"a\.mp4.*truncated"):
        open_video(path)


@pytest.mark.parametrize("short", [False, True])
def test_minecraft_poses_line_up_with_the_last_frames(tmp_path, short):
    actions, poses = write_minecraft(tmp_path / "a.npz", 9, short=short)
    play = read_minecraft(tmp_path / "a.npz", 9)
    np.testing.assert_array_equal(play.actions, actions, strict=True)
    np.testing.assert_array_equal(play.poses, [poses[0], *poses[-8:]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"poses": np.zeros((9, 5))}, "no `actions`, only poses"),
        ({"actions": np.zeros((8, 8))}, "8 rows of actions, but its video has 9 frames"),
        ({"actions": np.zeros((9, 8)), "poses": np.zeros((7, 5))}, "7 rows of poses"),
        ({"actions": np.zeros((9, 8)), "poses": np.full((9, 5), np.nan)}, "not finite in row 0"),
        ({"actions": np.zeros((9, 25))}, r"\[frames, 8\]"),
        ({"actions": np.full((9, 8), 0.5)}, "not integers"),
        ({"actions": np.zeros((9, 8), object)}, "pickled"),
    ],
)
def test_wrong_minecraft_arrays_are_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_minecraft(tmp_path / "a.npz", 9)


def test_real_estate_cameras(tmp_path):
    path = tmp_path / "a.txt"
    rows = write_real_estate(path, 4)
    url, *lines = path.read_text().splitlines()
    for kept in ([url, *lines], [*lines, ""]):
        path.write_text("\n".join(kept), encoding="utf-8-sig", newline="\r\n")
        cameras = read_real_estate(path, 4)
        assert cameras.times_us.tolist() == rows[:, 0].tolist()
        assert cameras.intrinsics[3].tolist() == [0.48, 0.86, 0.5, 0.5]
        assert cameras.world_to_camera[2].tolist() == [[1, 0, 0, 0.25], [0, 1, 0, 0], [0, 0, 1, 0]]
    with pytest.raises(InputError, match="4 rows of cameras, but its video has 5 frames"):
        read_real_estate(path, 5)
    path.write_text("\n".join([url, *lines])[:-30])
    with pytest.raises(InputError, match=r"Line 5 of .*a\.txt is not 19 numbers"):
        read_real_estate(path, 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reads_after_its_parent_has(tmp_path):
    video = open_video(write_video(tmp_path / "a.mp4", FRAMES))
    expected = video.read([3, 20], 16, 24)
    with multiprocessing.get_context("fork").Pool(1) as worker:
        found = worker.apply_async(video.read, ([3, 20], 16, 24)).get(timeout=20)
    np.testing.assert_array_equal(found, expected)
