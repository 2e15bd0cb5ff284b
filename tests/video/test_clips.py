import shutil

import numpy as np
import pytest
from PIL import Image

from ablations.errors import InputError
from ablations.tasks.video.clips import Clips
from tests.commands import only_run, refusal, result_of, train
from tests.files.writers import write_minecraft, write_real_estate, write_video


def write_clips(root, names, frames=12, sidecar=None):
    """Each frame shows its number in binary, under a pattern of the clip's own."""
    for seed, name in enumerate(names):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        bits = np.arange(frames)[:, None] >> np.arange(8) & 1
        pictures = np.zeros((frames, 16, 32, 3), np.uint8)
        pictures[:] = 255 * bits.repeat(4, axis=1)[:, None, :, None]
        pictures[:, :4] = np.random.default_rng(seed).integers(256, size=(4, 32, 1))
        write_video(path, pictures, x264="keyint=8:qp=1")
        if sidecar == ".npz":
            write_minecraft(path.with_suffix(sidecar), frames, short=seed % 2, seed=seed)
        if sidecar == ".txt":
            write_real_estate(path.with_suffix(sidecar), frames)
    return root


def load(root, **settings):
    usual = {
        "splits": None,
        "split_seed": 0,
        "frames": 6,
        "context": 2,
        "height": 16,
        "width": 32,
        "skip": None,
    }
    return Clips(root=str(root), **usual | settings)


def names(clips):
    return {split: [clip.name for clip in found] for split, found in clips.clips.items()}


def frame_numbers(episode):
    return (episode.frames[:, 12, 2::4, 0] > 127) @ 2 ** np.arange(8)


@pytest.fixture
def folder(tmp_path):
    return write_clips(tmp_path / "mes vidéos", ["a.mp4", "b.MP4", "c 1.mp4", "d/é.mp4", "d/f.x.mp4"])


def test_a_seeded_split_is_by_clip_and_survives_a_move(folder, tmp_path):
    (folder / "._a.mp4").write_text("what macOS leaves")
    clips = load(folder)
    assert [len(found) for found in names(clips).values()] == [3, 1, 1]
    assert len({name for found in names(clips).values() for name in found}) == 5 and not clips.leaks()
    assert any(load(folder, split_seed=seed).identity() != clips.identity() for seed in (1, 2))
    assert load(shutil.copytree(folder, tmp_path / "moved")).identity() == clips.identity()
    write_clips(folder, ["a.mp4"], frames=13)
    assert load(folder).identity() != clips.identity()


def test_lists_set_the_split_however_they_were_saved(folder, tmp_path):
    lists = {"train": "\ufeffname\r\nb.MP4\r\n\r\nd\\f.x\r\n", "val": "d/é.mp4", "test": "c 1\n"}
    for split, text in lists.items():
        (tmp_path / f"{split}.txt").write_bytes(text.encode())
    clips = load(folder, splits=tmp_path)
    assert names(clips) == {"train": ["b", "d/f.x"], "val": ["d/é"], "test": ["c 1"]}
    assert "1 of 5 clips are in no list" in clips.notices[0]
    for text, message in ("b.mp4", "b.mp4 is in both .*train.txt and"), ("z.mp4", "no clip under data.root"):
        (tmp_path / "test.txt").write_text(text)
        with pytest.raises(InputError, match=message):
            load(folder, splits=tmp_path)


def test_minecraft_goes_by_its_folders_and_keeps_actions_with_their_frames(tmp_path):
    root = write_clips(tmp_path, ["training/x/a.mp4", "validation/b.mp4", "test/c.mp4"], 112, ".npz")
    clips = load(root)
    assert names(clips) == {"train": ["training/x/a"], "val": ["validation/b"], "test": ["test/c"]}
    assert frame_numbers(clips.held_out("test", 0)).tolist() == list(range(100, 106))
    actions, starts = np.load(root / "training/x/a.npz")["actions"], set()
    for seed in range(6):
        episode = clips.training(0, np.random.default_rng(seed))
        starts.add(frame_numbers(episode)[0])
        assert episode.controls.shape == (6, clips.controls)
        one_hot = episode.controls[:, :24].reshape(6, 8, 3)
        np.testing.assert_array_equal(one_hot.argmax(2), actions[frame_numbers(episode)])
    assert len(starts) > 1 and min(starts) >= 100


def test_real_estate_poses_do_not_depend_on_the_world_frame(tmp_path):
    root = write_clips(tmp_path, ["train/a.mp4", "train/b.mp4", "test/c.mp4"], sidecar=".txt")
    clips = load(root, skip=3)
    assert names(clips)["test"] == ["test/c"] and names(clips)["val"][0].startswith("train/")
    before, rows = clips.held_out("test", 0).controls, np.loadtxt(root / "test/c.txt", skiprows=1)
    world = np.array([[0, -1, 0, 5], [1, 0, 0, -2], [0, 0, 1, 7], [0, 0, 0, 1]])
    rows[:, 7:] = (rows[:, 7:].reshape(-1, 3, 4) @ world).reshape(-1, 12)
    np.savetxt(root / "test/c.txt", rows)
    np.testing.assert_allclose(load(root, skip=3).held_out("test", 0).controls, before, atol=1e-5)
    assert not np.allclose(before[0], before[-1])


def test_a_copy_of_a_training_clip_is_a_leak(tmp_path):
    root = write_clips(tmp_path, ["train/a.mp4", "val/b.mp4", "test/c.mp4"])
    shutil.copy(root / "train/a.mp4", root / "test/twin.mp4")
    assert load(root).leaks() == [f"{root}/test/twin.mp4, a copy of {root}/train/a.mp4"]


def test_short_clips_are_left_out_with_a_note(tmp_path):
    write_clips(tmp_path, ["train/a.mp4", "val/b.mp4", "test/c.mp4"])
    clips = load(write_clips(tmp_path, ["train/short.mp4"], frames=5))
    assert clips.count("train") == 1 and "short.mp4" in clips.notices[0]
    with pytest.raises(InputError, match=r"need 13 frames, but the longest train clip.* has 12"):
        load(tmp_path, frames=13)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "a.mp4").write_bytes((root / "a.mp4").read_bytes()[:900]), "a.mp4"),
        (lambda root: write_minecraft(root / "a.npz", 12), "b.MP4 has no .npz file beside it"),
        (lambda root: write_clips(root, ["test/g.mp4"]), "a.mp4 lies outside the folders of the splits"),
        (lambda root: write_clips(root, ["b.mp4"]), "differ only in case"),
        (lambda root: (root / "d/loop").symlink_to(root), "links to a folder that holds it"),
        (lambda root: [shutil.rmtree(root / "d"), (root / "a.mp4").unlink()], "too few clips"),
        (lambda root: [path.unlink() for path in root.rglob("*4")], "holds no mp4 file"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_wrong_folder_is_named(folder, spoil, message):
    spoil(folder)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_a_wrong_sidecar_is_found_before_training(tmp_path):
    root = write_clips(tmp_path, ["a.mp4", "b.mp4", "c.mp4"], sidecar=".npz")
    write_minecraft(root / "c.npz", 9)
    with pytest.raises(InputError, match=r"c\.npz has 9 rows of actions"):
        load(root, skip=0)
    np.savez(root / "c.npz", actions=np.zeros((12, 8), int))
    with pytest.raises(InputError, match=r"c\.npz has none"):
        load(root, skip=0)


@pytest.mark.parametrize("sidecar", [None, ".npz"])
def test_a_run_on_clips_is_scored_by_distance(tmp_path, sidecar):
    root = write_clips(tmp_path / "mes vidéos", ["a.mp4", "b.mp4", "c.mp4"], sidecar=sidecar)
    sizes = "data.frames=7", "data.context=2", "data.skip=0", "model.chunk=2", "ltm.tile=[2,3,3]"
    small = "model.dim=16", "model.denoising_steps=1", "finetune.steps=2", "trainer.validations=1"
    train(tmp_path / "runs", "task=video", "data=clips", f"data.root={root}", *sizes, *small)
    run = only_run(tmp_path / "runs")
    parts = ["", *(f"distance/{frames}/" for frames in (1, 2, 4, 5))]
    scores = [*(part + measure for measure in ("psnr", "ssim") for part in parts), "mass_recall", "loss"]
    assert list(result_of(run)["metrics"]) == [f"test/{name}" for name in scores]
    assert all((run / name).exists() for name in ("prediction.png", "rollout.gif"))
    with Image.open(run / "tiles.png") as tiles:
        assert (np.array(tiles.convert("L")) < 60).mean() < 0.15  # though the clips are mostly black


def test_held_out_samples_may_be_longer_than_training_ones(folder):
    clips = load(folder, test_frames=11)
    assert len(clips.training(0, np.random.default_rng(0)).frames) == 6 and clips.context == 7
    assert frame_numbers(clips.held_out("test", 0)).tolist() == list(range(11))
    assert frame_numbers(clips.short.held_out("test", 0)).tolist() == list(range(6))
    with pytest.raises(InputError, match=r"data\.test_frames=13 need 13 frames, but the longest val clip"):
        load(folder, test_frames=13)


def test_clips_need_a_root(tmp_path):
    assert "data.root has no default" in refusal(train, tmp_path, "task=video", "data=clips")
