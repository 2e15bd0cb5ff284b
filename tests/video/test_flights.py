import numpy as np
import pytest
import torch
from torchmetrics.functional.image import structural_similarity_index_measure

from ablations.data.raster import Window
from ablations.kernels import tile_numbers
from ablations.tasks.video import flights as flights_module
from ablations.tasks.video.flights import Flights
from ablations.tasks.video.module import VideoBatches
from ablations.tasks.video.scores import Attempt, Choices, pooled_scores, reference_scores, totals_of


@pytest.fixture(scope="module")
def flights():
    return Flights(frames=16, context=8, size=16, stride=4, absence=4)


@pytest.fixture(scope="module")
def long_flights():
    return Flights(frames=16, context=8, size=16, stride=4, absence=4, pieces=3, test_frames=72)


def ground(flights, index):
    """The number of the scene's pixel that each pixel of a test flight shows."""
    return flights.held_out("test", index, np.arange(145 * 145).reshape(145, 145)).frames


def test_visits_follow_from_the_ground_that_frames_show(flights):
    for index in range(8):
        shown, visits = (
            ground(flights, index),
            flights.visits(flights.held_out("test", index).offsets),
        )
        assert not visits.revisit[:8].any() and not visits.first_visit[:8].any()
        for frame in range(8, 16):
            given, recent, earlier = (
                np.isin(shown[frame], part) for part in (shown[:8], shown[frame - 4 : frame], shown[:frame])
            )
            np.testing.assert_array_equal(visits.revisit[frame], given & ~recent)
            np.testing.assert_array_equal(visits.first_visit[frame], ~earlier)
        assert visits.revisit[8:].mean() >= 0.2 and visits.first_visit.any()


def test_no_two_flights_share_a_path(flights):
    paths = [path.tobytes() for split in flights.paths.values() for path in split]
    assert len(set(paths)) == len(paths)


def test_training_shows_only_its_own_ground(flights, monkeypatch):
    numbers = np.arange(145 * 145).reshape(145, 145)
    monkeypatch.setattr(flights, "scene", numbers)
    trained = [flights.training(index, np.random.default_rng(index)).frames for index in range(512)]
    held_out = [flights.held_out(s, i).frames for s in ("val", "test") for i in range(flights.count(s))]
    assert not np.isin(held_out, trained).any()


@pytest.mark.parametrize(
    ("split", "region", "leak"),
    [("train", Window(50, 0, 95, 70), "crosses train ground"), ("val", Window(0, 50, 64, 64), "crosses val")],
)
def test_overlapping_regions_are_found(flights, monkeypatch, split, region, leak):
    assert flights.leaks() == []
    monkeypatch.setitem(flights_module.REGIONS, split, region)
    assert flights.leaks() and all(found.startswith("test") and leak in found for found in flights.leaks())


def test_a_batch_does_not_depend_on_how_it_is_sliced(flights):
    batches = VideoBatches(flights, "finetune", 4, seed=0, chunk=2)
    whole, half = batches.training(3, range(4)), batches.training(3, range(2, 4))
    assert all(torch.equal(whole[name][2:], half[name]) for name in whole)
    assert torch.equal(whole["levels"][:, ::2], whole["levels"][:, 1::2])
    assert len(whole["levels"].unique()) == 4 * 8


def test_seeds_share_their_test_flights_and_noise_but_not_their_batches(flights):
    one, other = (VideoBatches(flights, "finetune", 2, seed, chunk=1) for seed in (0, 1))
    torch.testing.assert_close(
        one.evaluation(flights, "test", [0, 5]), other.evaluation(flights, "test", [0, 5])
    )
    assert not torch.equal(one.first()["frames"], other.first()["frames"])


def test_each_psnr_counts_only_its_own_pixels(flights):
    episode = flights.held_out("test", 0)
    truth, visits = episode.frames / 255, flights.visits(episode.offsets)
    errors = np.where(visits.revisit, 0.01, np.where(visits.first_visit, 0.1, 1.0))
    totals = totals_of(Attempt(truth, truth + errors[..., None], episode.offsets), flights)
    scores = pooled_scores([totals], flights, "")
    assert scores["revisit/psnr"] == pytest.approx(40)
    assert scores["first_visit/psnr"] == pytest.approx(20)
    assert scores["psnr"] == pytest.approx(-10 * np.log10(np.square(errors[8:]).mean()))


def test_a_hit_is_a_given_tile_that_shows_the_same_ground(flights):
    episode, shown = flights.held_out("test", 1), ground(flights, 1)
    tiles = tile_numbers((16, 4, 4), (1, 3, 2)).numpy()
    of_pixel, lists = tiles.repeat(4, 1).repeat(4, 2), np.random.default_rng(0).integers(-1, 40, (3, 64, 5))
    revisit = flights.visits(episode.offsets).revisit
    expected = [
        place in shown[:8][np.isin(of_pixel[:8], head[tile])]
        for head in lists
        for place, tile in zip(shown[revisit], of_pixel[revisit], strict=True)
    ]
    attempt = Attempt(episode.frames, episode.frames, episode.offsets, Choices(tiles, lists, 4, np.ones(1)))
    assert (
        0 < np.mean(expected) == pooled_scores([totals_of(attempt, flights)], flights, "")["revisit/hit_rate"]
    )


def test_ssim_is_that_of_torchmetrics_and_the_references_follow_their_names(flights):
    truth = flights.held_out("test", 3).frames / np.float32(255)
    scores, generated = (
        reference_scores(flights, "test", (3,)),
        torch.from_numpy(truth[8:]).permute(0, 3, 1, 2),
    )
    for name, guess in ("copy the last frame", truth[7]), ("mean colour", truth[:8].mean((0, 1, 2))):
        frames = torch.from_numpy(np.broadcast_to(guess, truth[8:].shape).copy()).permute(0, 3, 1, 2)
        ssim = structural_similarity_index_measure(frames, generated, data_range=1.0)
        assert scores[name]["test/ssim"] == pytest.approx(float(ssim), abs=1e-4)
        assert scores[name]["test/psnr"] == pytest.approx(-10 * np.log10(np.square(truth[8:] - guess).mean()))


def test_long_flights_train_short_and_stay_away_long(long_flights):
    assert len(long_flights.training(0, np.random.default_rng(0)).frames) == 16
    assert (long_flights.frames, long_flights.context, long_flights.leaks()) == (72, 64, [])
    paths = long_flights.paths["test"]
    assert np.abs(np.diff(paths, axis=1)).max() <= 12 and 48 < np.max(paths) <= 120
    away = np.concatenate([(v := long_flights.visits(path)).absence[v.revisit] for path in paths])
    assert (away > 32).mean() > 0.25


def test_each_absence_is_scored_in_its_own_range(long_flights):
    totals = []
    for index in range(8):
        episode, away = long_flights.held_out("test", index), np.zeros((72, 16, 16))
        rows, columns = np.mgrid[:16, :16]
        shown = [1000 * (rows + row) + columns + column for row, column in episode.offsets]
        for frame in range(64, 72):
            for earlier in range(frame):
                away[frame][np.isin(shown[frame], shown[earlier])] = frame - earlier
        errors = 2 ** -np.ceil(np.log2(away.clip(1)))[..., None].repeat(3, axis=3)
        totals.append(totals_of(Attempt(0 * errors, errors, episode.offsets, None), long_flights))
    scores = pooled_scores(totals, long_flights, "")
    for longest in 8, 16, 32, 64:
        assert scores[f"revisit/absence/{longest}/psnr"] == pytest.approx(20 * np.log10(longest))


def test_ground_laid_from_pieces_repeats_itself_and_stays_in_place(long_flights):
    numbers = np.arange(145 * 145).reshape(145, 145)
    episode, canvas = long_flights.held_out("test", 0, numbers), {}
    for frame, corner in zip(episode.frames, episode.offsets, strict=True):
        for place in np.ndindex(4, 4):
            value = frame[4 * place[0], 4 * place[1]]
            assert canvas.setdefault(tuple(corner // 4 + place), value) == value
    assert len(set(canvas.values())) <= 3 * 4 < len(canvas) / 4
