"""What release 0.2.0 (commit 6b1ca2e) really wrote, by way of `6b1ca2e/make`."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from ablations import models
from ablations.identity.snapshot import code_snapshot
from ablations.models import attention
from tests.commands import arms, call, evaluate, only_run, refusal, result_of, train_command
from tests.outside.test_own_operator import edit
from tests.stored.folder_names import STUDIES, folder_names
from tests.stored.test_release_0_1_0 import ROUNDING, holds
from tests.stored.test_release_6d7b62c import records

STORED = Path(__file__).parent / "6b1ca2e"
COMMANDS = {
    name: words for name, *words in map(str.split, (STORED / "commands.txt").read_text().splitlines())
}
USUAL = "debug=smoke", "wandb.mode=disabled", "trainer.accelerator=cpu"
FOLDERS = json.loads((STORED / "folders.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The stored files, after their owner has taken the upgrade step."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "own")
    edit(Path("tempered.py"), "from models.", "from ablations.models.")
    edit(Path("tiny.py"), "import kernels", "from ablations import kernels")
    for name in ("renamed", "inside"):
        edit(Path(f"mine/attn/{name}.yaml"), "models.", "ablations.models.")
    return tmp_path / "stored"


def repeat(name, out):
    call(train_command.main, *COMMANDS[name], *USUAL, f"out={out}")


@pytest.mark.parametrize("sweep", sorted({*FOLDERS, *STUDIES}))
def test_a_built_in_study_is_planned_with_its_seeds_and_keeps_the_names_of_its_folders(sweep, tmp_path):
    names = folder_names(sweep, tmp_path)
    assert names == FOLDERS.get(sweep, names)


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"ladder", "inside"}))
def test_a_run_is_reused_and_scored(stored, name):
    repeat(name, stored / name)
    assert records(stored / name) == records(STORED / name)
    evaluate(f"run={(run := only_run(stored / name))}")
    scores = json.loads((run / "eval/scores.json").read_text())["metrics"]
    assert scores == pytest.approx(result_of(run)["metrics"], rel=ROUNDING)


def test_a_subclass_resumes_once_its_import_is_changed_and_ends_like_its_unbroken_run(stored, capsys):
    shutil.copy(STORED / "own/tempered.py", "tempered.py")
    assert "is now ablations.models.attention" in refusal(repeat, "tempered", stored / "killed")
    edit(Path("tempered.py"), "from models.", "from ablations.models.")
    repeat("tempered", stored / "killed")
    assert "resuming at step 4" in capsys.readouterr().out
    ours, theirs = (load_file(only_run(stored / out) / "model.safetensors") for out in ("killed", "tempered"))
    assert_close(ours, theirs, rtol=ROUNDING, atol=ROUNDING)


@pytest.mark.parametrize(("name", "kind"), [("spectral", "AdditiveAttention"), ("tempered", "Tempered")])
def test_an_encoder_opens(stored, name, kind):
    with code_snapshot():
        assert type(models.load_encoder(only_run(stored / name) / "encoder").operator).__name__ == kind


def test_a_users_file_among_our_operators_is_reused_until_it_is_edited(stored, monkeypatch, capsys):
    """The file lies in a copy of the package's links, so that the checkout stays as it is."""
    package = stored / "package/ablations"
    (package / "models/attention").mkdir(parents=True)
    for name in ("", "models", "models/attention"):
        for path in (Path(ablations.__file__).parent / name).iterdir():
            if not (package / name / path.name).exists():
                (package / name / path.name).symlink_to(path)
    own = Path(shutil.copy("tempered.py", package / "models/attention/inside.py"))
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(attention, "__path__", [str(own.parent)])

    repeat("inside", stored / "inside")
    assert records(stored / "inside") == records(STORED / "inside")
    evaluate(f"run={only_run(stored / 'inside')}")
    assert (only_run(stored / "inside") / "eval/scores.json").exists()
    edit(own, "q / 2", "q / 3")
    repeat("inside", stored / "inside")
    assert len(records(stored / "inside")) == 2 and "code of inside has changed" in capsys.readouterr().out


def test_a_tuned_ladder_is_reported_as_it_was_and_launches_nothing(stored):
    (study,) = (out := stored / "ladder").glob("studies/*")
    before = json.loads((study / "report.json").read_text())
    for command in (lambda: arms("report", out)), (lambda: repeat("ladder", out)):
        (study / "report.json").unlink()
        command()
        assert holds(json.loads((study / "report.json").read_text())["comparisons"], before["comparisons"])
    assert list(out.glob("studies/*")) == [study] and not (out / "stages").exists()
    for folder in ("ladder", "ladder/pilots"):
        assert records(stored / folder) == records(STORED / folder)


def test_a_probe_gives_the_record_that_it_gave(stored):
    options = "--grid", "4,4", "--tiles", "2,2", "--keep", "0.5", "1", "--select", "mean"
    arms("probe", "vit.build", "--inputs", "vit.inputs", *options, "--out", "again")
    then, now = (json.loads((out / "probe.json").read_text()) for out in (stored / "probe", Path("again")))
    assert then.keys() <= now.keys() and (now["format"], now["choice"]) == (1, then["choice"])
    for old, new in zip(then["rows"], now["rows"], strict=True):
        assert old.keys() <= new.keys() and new["errors"] == pytest.approx(old["errors"], abs=1e-5)
