import json

import pytest
import torch
from PIL import Image

from ablations.api.train import compose_run
from tests.commands import QUICK, evaluate, only_run, refusal, result_of, run_folders, train
from tests.spectral.building import mistake, run_of, task_of

SMALL = "task=video", "memory=random", "model.dim=16", "model.denoising_steps=2", "trainer.validations=1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("video")
    train(out, *SMALL)
    return only_run(out)


def test_a_run_reports_memory_and_its_cost(finished):
    result = result_of(finished)
    scores = [part + measure for measure in ("psnr", "ssim") for part in ("revisit/", "first_visit/", "")]
    scores += ["revisit/hit_rate", "mass_recall", "loss"]
    assert list(result["baselines"]) == ["copy the last frame", "mean colour"]
    assert 0 < result["metrics"]["test/mass_recall"] < 0.2  # 4 of at least 36 tiles, by chance
    assert list(result["metrics"]) == [f"test/{name}" for name in scores]
    assert list(result["stages"][0]["scores"]) == [f"val/{name}" for name in scores]
    assert result["backend"] == "torch" and 0 < result["costs"]["tile_density"] < 1


def test_eval_repeats_the_scores_and_draws(finished):
    evaluate(f"run={finished}")
    assert (
        json.loads((finished / "eval/scores.json").read_text())["metrics"] == result_of(finished)["metrics"]
    )
    with Image.open(finished / "eval/rollout.gif") as animation:
        assert animation.n_frames == 16
    for name in ("prediction.png", "tiles.png"):
        assert (finished / "eval" / name).read_bytes() == (finished / name).read_bytes()


def test_eval_refuses_other_videos(finished):
    assert "scored on its own data" in refusal(evaluate, f"run={finished}", "data=clips", "data.root=.")


def test_a_memory_that_keeps_every_tile_is_called_dense():
    fewer, every = (task_of("task=video", "memory=random", f"ltm.topk={topk}").notices for topk in (63, 64))
    assert not fewer and "is the dense one" in every[0]


def test_a_rollout_never_reads_the_frames_that_it_is_scored_against():
    module = task_of(*SMALL).module("finetune").eval()
    batch, rollouts = module.batches.evaluation(module.batches.data, "test", [0]), []
    for _ in range(2):
        torch.manual_seed(0)
        rollouts.append(module.attempts(module.batches.data, batch)[0].rollout)
        batch["frames"][:, 8:] *= -1
    assert (rollouts[0] == rollouts[1]).all() and rollouts[0][8:].std() > 0.01


def test_without_ground_positions_the_model_gets_only_the_moves():
    told, untold = (run_of("task=video", f"data.positions={positions}") for positions in ("ground", "frame"))
    batch = untold.task.batches("finetune").evaluation(untold.task.data, "test", [0])
    known, unknown = (run.task.module("finetune").camera(batch) for run in (told, untold))
    assert known.offsets.any() and not unknown.offsets.any() and unknown.controls.any()
    assert told.folder != untold.folder


def test_the_back_end_is_no_part_of_the_identity_but_the_tiles_are(finished):
    def name(override):
        return run_of(*QUICK, *SMALL, override).folder.name

    assert name("ltm.backend=reference") == finished.name != name("ltm.topk=5")


def test_a_file_of_tile_settings_needs_no_selector(tmp_path):
    (tmp_path / "ltm").mkdir()
    (tmp_path / "ltm/mine.yaml").write_text("topk: 4\ntile: [1, 2, 2]\nbackend: auto\n")
    mine = compose_run("task=video", "ltm=mine", config_dir=tmp_path).config
    assert mine.memory == compose_run("task=video").config.memory


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ltm.topk=0", "ltm.topk=0 is not valid"),
        ("ltm.tile=[2,2]", "three positive integers"),
        ("ltm.tile=[2,2,2]", "would see the future"),
        ("ltm.tile=[1,4,40]", "larger than a sample's [16,4,4]"),
        ("data=indian_pines", "Set data=flights or data=clips"),
        ("memory=window ltm.topk=8", "selects no tiles"),
        ("memory=random ltm.select=recent", "ranks no tiles"),
        ("ltm.select=quest", "Use one of mean, minmax, recent, oracle"),
        ("ltm.select=absent.rank", "Cannot import ltm.select=absent.rank"),
        ("data.test_frames=16", "must be above data.frames=16"),
        ("data.test_context=12", "belongs to data.test_frames"),
        ("data.test_frames=32 data.test_context=32", "leaves no frame to generate"),
        ("model.chunk=3", "data.context=8 is not a whole number of chunks"),
        ("model.patch_size=5", "Check model.patch_size=5"),
        ("model.num_heads=3", "Check model.num_heads=3"),
        ("model.denoising_steps=0", "model.denoising_steps=0 is not valid"),
        ("data.context=16", "leaves no frame to generate"),
        ("data.size=64", "at most 32"),
        ("data.absence=15", "Too few flights"),
        ("data.frames=9999999", "pass the limit"),
    ],
)
def test_bad_settings_are_refused_before_training(overrides, message):
    assert message in mistake("task=video", *overrides.split())


def test_a_refused_command_leaves_no_run(tmp_path):
    assert "ltm.backend=triton" in refusal(train, tmp_path, "task=video", "ltm.backend=triton")
    assert not run_folders(tmp_path)
