import subprocess
import sys
from subprocess import PIPE

import pytest

from tests.commands import ROOT, refusal, train
from tests.runs.quick import failure


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+atn=additive", "Did you mean attn?"),
        ("+attn=full", "without the plus"),
        ("finetune.step=3", "Did you mean finetune.steps?"),
        ("model.rank=2", "Did you mean attn.rank?"),
        ("additive", "Cannot read the override additive"),
        ("model.num_heads=5", "does not divide into num_heads=5. Use a multiple.\nCheck model.num_heads=5."),
        ("decoder.dim=40", "rotate by patch"),
        ("attn.spatial_head_dim=8", "Check attn.spatial_head_dim=8"),
        ("model.patch_size=3", "model.patch_size=3 does not divide data.window=4"),
        ("attn=additive fusion_init_scale=-1", "fusion_init_scale=-1 is not valid"),
        ("attn=additive fusion_init_scale=nan", "fusion_init_scale=nan is not valid"),
        ("attn=additive fusion_init_scale=inf", "fusion_init_scale=inf is not valid"),
        ("fusion_init_scale=0.5", "No run of this command uses fusion_init_scale"),
        ("ltm.topk=8", "No run of this command uses ltm.topk: attn=less selects no tiles"),
        ("attn=full attn.rank=2", "No run of this command uses attn.rank"),
        ("memory=dense", "No run of this command uses memory"),
        ("pretrain.steps=0 pretrain.lr=1e-3", "pretraining is skipped"),
        (
            "attn=full model.attention_radius_m=50",
            "must be null.\nCheck attn=full, model.attention_radius_m=50",
        ),
        ("attn=sparse ltm.topk=0", "ltm.topk=0 is not valid"),
        ("attn=sparse ltm.tile=[4,4]", "three positive integers"),
        ("attn=sparse ltm.backend=triton", "ltm.backend=triton"),
        ("seed=-1", "seed=-1 is not valid"),
        ("finetune=3", "finetune"),
        ("finetune.steps=0", "finetune.steps=0 is not valid"),
        ("trainer.accumulate=3", "multiple of 3"),
        ("trainer.accelerator=gpu trainer.devices=4 trainer.nodes=1", "CUDA devices"),
        ("trainer.nodes=2", "hydra/launcher=slurm_h100"),
        ("init_from=nowhere", "nowhere/config.json is missing"),
        ("+experiment=none", "Name the one that holds it: -cd DIR"),
        ("data.image=cube.tif", "Add the kind of data, such as data=scene"),
        ("data=flights", "task=spectral cannot use video"),
        ("task=video pretrain.steps=2", "task=video has no such stage"),
        ("task.schema=nowhere.SCHEMA", "Cannot import task.schema=nowhere.SCHEMA"),
        ("+callbacks.mine._target_=nowhere.Mine", "Cannot import callbacks.mine._target_=nowhere.Mine"),
        ("+callbacks.mine._target_=pathlib.Path", "is no Lightning Callback"),
        ("+logger.name=mine", "logger.name names no class"),
        ("callbacks=model_summary callbacks.model_summary=3", "callbacks.model_summary names no class"),
        ("logger=tensorboard +logger.tensorboard._args_=[1]", "logger.tensorboard cannot be built"),
        ("data.block=2", "data.block=2 cannot hold"),
    ],
)
def test_a_bad_setting_is_named_before_any_training(tmp_path, overrides, message):
    assert message in failure(tmp_path, *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attn=ful", "There is no attn=ful. Choose from additive, "),
        ("atn=additive", "There is no setting atn. Did you mean attn?"),
        ("~seed", "would remove"),
        ("attn=less,full", "Add -m to sweep them, or write a list: attn=[less,full]"),
        ("seed=${nowhere}", "nowhere"),
        ("hydra/launcher=slurm_h100", "Add -m"),
        ("model.dim=30", "model.dim"),
    ],
)
def test_the_command_exits_with_such_a_message(tmp_path, overrides, message):
    assert message in refusal(train, tmp_path, *overrides.split())
    assert not list(tmp_path.iterdir())


def test_an_unwritable_out_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write in out=" in refusal(train, tmp_path / "file/runs")


@pytest.mark.parametrize(
    ("module", "arguments", "status"),
    [
        ("train", "--help", 0),
        ("train", "ltm.topk=8", 1),
        ("train", "-m sweep=abc seed=1,1", 1),
        ("evaluate", "run=nowhere", 1),
        ("arms", "status .", 1),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(tmp_path, module, arguments, status):
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from ablations.commands.{module} import main; main()"
    )
    command = [sys.executable, "-X", "importtime", "-c", script, *arguments.split()]
    answer = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert answer.returncode == status and "Traceback" not in answer.stderr
    assert not any(line.endswith(" torch") for line in answer.stderr.splitlines())


def test_help_ends_quietly_when_its_reader_has_left():
    with subprocess.Popen([sys.executable, ROOT / "train.py", "--help"], stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
