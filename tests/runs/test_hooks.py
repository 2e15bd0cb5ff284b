"""Lightning's callbacks and loggers, and Hydra's experiments and sweepers."""

import math

import pytest
import yaml
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ablations
from ablations.store.curves import read_curves
from tests.commands import QUICK, call, only_run, refusal, result_of, run_folders, train_command
from tests.runs.quick import SYNTHETIC

LIGHTNING = "lightning.pytorch"


class Watcher(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, *rest):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(module.batches.stage, module.step, "train/loss" in trainer.callback_metrics, file=file)


class Impatient(Callback):
    def on_train_batch_end(self, trainer, module, *rest):
        trainer.should_stop = module.step == 3


class Crasher(Callback):
    def on_train_batch_end(self, trainer, module, *rest):
        return 1 / (3 - module.step)


class Averager(Callback):
    def on_train_end(self, trainer, module):
        next(module.parameters()).data.mul_(0.5)


def train(out, *overrides, **options):
    return ablations.train(*QUICK, f"out={out}", *overrides, **options)


def assert_in_tensorboard(result):
    (folder,) = result.folder.glob("tensorboard/*")
    events = EventAccumulator(str(folder)).Reload()
    for stage, step, metric, value in read_curves(result.folder):
        assert {e.step: e.value for e in events.Scalars(f"{stage}/{metric}")}[step] == pytest.approx(value)
    assert events.Scalars("test/id/miou")[0].value == pytest.approx(result.metrics["test/id/miou"])


def test_hooks_are_called_and_recorded_but_change_nothing(tmp_path, small, capsys):
    (tmp_path / "callbacks").mkdir()
    callbacks = {
        "watcher": {"_target_": f"{__name__}.Watcher", "path": str(tmp_path / "seen")},
        "lr": {"_target_": f"{LIGHTNING}.callbacks.LearningRateMonitor", "logging_interval": "step"},
        "keep": {"_target_": f"{LIGHTNING}.callbacks.ModelCheckpoint", "dirpath": str(tmp_path / "kept")},
    }
    (tmp_path / "callbacks/mine.yaml").write_text(yaml.dump(callbacks))
    hooks = (*small, "callbacks=[mine,model_summary]", "logger=tensorboard")
    csv = f"+logger.csv._target_={LIGHTNING}.loggers.CSVLogger"
    hooked = train(tmp_path / "hooked", *hooks, csv, config_dir=tmp_path)
    plain = train(tmp_path / "plain", *small)

    assert (hooked.folder.name, hooked.metrics) == (plain.folder.name, plain.metrics)
    assert callbacks.items() <= hooked.config["callbacks"].items()
    assert hooked.config["logger"].keys() == {"tensorboard", "csv"}
    seen = [f"{stage} {step} {step > 1}" for stage in ("pretrain", "finetune") for step in range(1, 5)]
    assert (tmp_path / "seen").read_text().splitlines() == seen
    assert "Trainable params" in capsys.readouterr().out and list(tmp_path.glob("kept/*.ckpt"))
    (table,) = hooked.folder.rglob("metrics.csv")
    assert "lr-AdamW" in table.read_text()
    assert_in_tensorboard(hooked)

    for _ in range(2):  # a finished run is logged from its files, once
        assert train(tmp_path / "plain", *hooks, config_dir=tmp_path) == plain
        assert_in_tensorboard(plain)
    assert "the callbacks are not called" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("callback", "deed"),
    [
        (f"_target_:{__name__}.Impatient", "stopped, at step 3,"),
        (f"_target_:{__name__}.Averager", "replaced"),
        (
            f"_target_:{LIGHTNING}.callbacks.GradientAccumulationScheduler,scheduling:{{0:2}}",
            "changed the accum",
        ),
    ],
)
def test_a_callback_that_changes_the_result_fails_the_run_and_leaves_nothing_to_resume(
    tmp_path, callback, deed
):
    with pytest.raises(ablations.InputError, match=f"A callback {deed}"):
        train(tmp_path, *SYNTHETIC, f"+callbacks.mine={{{callback}}}")
    assert result_of(only_run(tmp_path))["status"] == "failed"
    assert not [*tmp_path.rglob("stage.json"), *tmp_path.rglob("resume.ckpt")]


def test_work_done_under_a_callback_says_so_when_it_is_resumed_or_reused(tmp_path, capsys):
    run = (*QUICK, "task=synthetic", "attn=none", f"out={tmp_path}")
    with pytest.raises(ZeroDivisionError):
        ablations.train(*run, f"+callbacks._target_={__name__}.Crasher")
    for doing in ("resuming at step 2", "has already finished"):
        assert ablations.train(*run).stages[0].callbacks == ["Crasher"]
        assert f"{doing}. It trained under the callbacks Crasher" in " ".join(capsys.readouterr().out.split())


def test_an_experiment_overrides_groups_and_keys_and_yields_to_the_command_line(tmp_path, small):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/wide.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /attn: full\n  - override /logger: tensorboard\n"
        "seed: 7\nmodel: {dim: 64}\nfinetune: {steps: 5000, lr: 0.002}\n"
    )
    (tmp_path / "experiment/bare.yaml").write_text("seed: 7\n")
    command = (train_command.main, "-cd", tmp_path, *QUICK, *small, f"out={tmp_path / 'runs'}")
    call(*command, "+experiment=wide", "seed=3")
    result = result_of(run := only_run(tmp_path / "runs"))
    assert (result["arm"], result["seed"], result["config"]["model"]["dim"]) == ("full", 3, 64)
    assert [result["stages"][1][key] for key in ("lr", "steps")] == [0.002, 4]  # debug=smoke still shortens
    study = ablations.study(
        "+experiment=wide", *QUICK, *small, "seed=3", f"out={run.parent}", config_dir=tmp_path
    )
    assert [one.folder for one in study.results] == [run] and (run / "tensorboard").is_dir()
    assert "Choose from bare, wide" in refusal(call, *command, "+experiment=narrow")
    assert "# @package _global_" in refusal(call, *command, "+experiment=bare")


def search(out, small, direction):
    optuna = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", f"hydra.sweeper.direction={direction}")
    settings = ("pretrain.steps=0", "plan.metric=test/id/loss", "finetune.lr=choice(1e-6,1e-2,1e30)")
    call(train_command.main, "-m", *QUICK, *small, *optuna, *settings, f"out={out}", f"hydra.sweep.dir={out}")


@pytest.mark.filterwarnings("ignore:.*(experimental|deprecated)")
def test_optuna_optimises_the_validation_score(tmp_path, small):
    assert "Set hydra.sweeper.direction=minimize" in refusal(search, tmp_path, small, "maximize")
    search(tmp_path, small, "minimize")
    scores = {
        result["config"]["finetune"]["lr"]: (result["stages"] or [{}])[0]
        .get("scores", {})
        .get("val/id/loss", math.inf)
        for result in map(result_of, run_folders(tmp_path))
    }
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(scores) == 3 and scores[1e30] == math.inf
    assert found["best_value"] == scores[found["best_params"]["finetune.lr"]] == min(scores.values())
