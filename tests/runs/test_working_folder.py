"""Neither the working folder's name nor what lies in it changes a run."""

import matplotlib
import pytest
import torch

from ablations.config.keys import plain, read_only, with_values
from tests.commands import evaluate, only_run, result_of, train
from tests.data.fields import printed


@pytest.mark.parametrize("text", ["${x}", "a/${seed}/b", "${", r"\${x}", r"\\${x}\\", "${a${b}}$", r"c:\d"])
def test_a_stored_value_is_never_interpolated_again(text):
    values = {"seed": 0, "out": text, "listed": [text]}
    assert plain(with_values(read_only(values), {})) == values


@pytest.mark.predictions
def test_a_study_ignores_the_folder_that_it_starts_in(tmp_path, small, monkeypatch, capsys):
    words = *small, "pretrain.steps=0", "evaluation.batch_size=64"
    folder = tmp_path / "${x}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    torch.save({"state_dict": {}}, "hpc_ckpt_1.ckpt")  # Lightning would resume from it under SLURM
    monkeypatch.setenv("SLURM_NTASKS", "1")
    with matplotlib.rc_context({"savefig.dpi": 10, "font.size": 40}):  # as from a matplotlibrc
        train("runs", "-m", *words, "logger=tensorboard")
    run = only_run(folder / "runs")
    assert result_of(run)["config"]["out"] == str(folder / "runs") and (run / "tensorboard").exists()

    train(folder / "runs", *words)
    evaluate(f"run={run}")
    output = printed(capsys)
    assert "already finished" in output and "These equal the run's own scores" in output
    assert (run / "eval/prediction.png").read_bytes() == (run / "prediction.png").read_bytes()
