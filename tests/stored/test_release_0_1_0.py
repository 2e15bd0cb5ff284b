"""What release 0.1.0 (commit 544ef6f) really wrote, by way of `0.1.0/make`."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from ablations.store.records import encode, read_record
from ablations.store.result import Result, StageResult
from ablations.store.study import Study
from ablations.studies.timing_jobs import Timings
from tests.commands import ROOT, arms, evaluate, result_of, run_folders

HERE = Path(__file__).parent
SPECTRAL, VIDEO = ((HERE / f"0.1.0/{task}.txt").read_text().split() for task in ("spectral", "video"))
ROUNDING = 1e-3  # another processor adds in another order


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(HERE / "0.1.0/finished", tmp_path / "finished")


def contents(out):
    files = [*out.glob("*-seed0-*/*"), *out.glob("stages/*-seed0-*/*")]
    return {path: path.read_bytes() for path in files if path.is_file()}


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


@pytest.mark.parametrize(
    ("name", "kind"), [("result", Result), ("stage", StageResult), ("study", Study), ("timings/*", Timings)]
)
def test_its_records_open_whole(name, kind):
    paths = list(HERE.rglob(f"{name}.json"))
    assert paths
    for path in paths:
        again = json.loads(json.dumps(encode(read_record(path, kind)), default=encode))
        stored = re.sub(
            r'"ablations\.(?=infill|own|spectral|synthetic|video)', '"ablations.tasks.', path.read_text()
        )
        assert holds({"format": 1, **again}, json.loads(stored.replace('"models.', '"ablations.models.')))


def test_the_same_commands_reuse_its_runs_and_its_study(finished):
    before, (folder,) = contents(finished), finished.glob("studies/*")
    assert ablations.study("attn=less,additive", *SPECTRAL, f"out={finished}").folder == folder
    assert ablations.train(*VIDEO, f"out={finished}").status == "finished"
    assert contents(finished) == before
    assert sorted(ablations.load_results(finished)["arm"]) == ["additive", "less", "ltm"]


@pytest.mark.parametrize("arm", ["additive", "ltm"])
def test_its_runs_are_scored_again(finished, arm):
    (run,) = finished.glob(f"{arm}-*")
    evaluate(f"run={run}")
    scores = json.loads((run / "eval/scores.json").read_text())["metrics"]
    stored = result_of(run)["metrics"]  # today there are more
    assert {name: scores[name] for name in stored} == pytest.approx(stored, rel=ROUNDING)


def test_its_killed_run_resumes_and_ends_like_its_unbroken_one(finished, tmp_path, capsys):
    killed = shutil.copytree(HERE / "0.1.0/killed", tmp_path / "killed")
    result = ablations.train("attn=additive", *SPECTRAL, f"out={killed}")
    printed = capsys.readouterr().out
    assert "pretrain: reusing" in printed and "finetune: resuming at step 4" in printed
    assert run_folders(killed) == [result.folder]
    ours, theirs = (load_file(out / result.folder.name / "model.safetensors") for out in (killed, finished))
    assert_close(ours, theirs, rtol=ROUNDING, atol=ROUNDING)


def test_its_study_is_reported_as_it_was(finished, capsys):
    (folder,) = finished.glob("studies/*")
    before = {
        name: (folder / name).read_text() for name in ("report.json", "table.md", "table.csv", "table.tex")
    }
    for name in before:
        (folder / name).unlink()
    arms("report", finished)
    after = {name: (folder / name).read_text() for name in before}
    old, new = (json.loads(texts.pop("report.json")) for texts in (before, after))
    # Today's report says more: what that release did not record, and what a reader must know.
    old["verification"][2]["detail"] += (
        " For 1, of unequal length or partly recorded, only two batches were compared."
    )
    # Without manifests the code is unverified, and its two runs were timed one after the other.
    for index, outcome in (3, "unverified"), (4, "failed"):
        old["verification"][index] = {"outcome": outcome}
    assert set(old.pop("cautions")) <= set(new["cautions"]) and holds(new, old)
    assert new["comparisons"][0]["prespecified"] is None and "mosaics" in " ".join(new["cautions"])
    assert holds(*(list(csv.DictReader(texts.pop("table.csv").splitlines())) for texts in (after, before)))
    for name, text in before.items():
        assert all(line in after[name] for line in text.replace("Caution", "Warning").splitlines()), name
    arms("status", finished)
    assert "multirun: 2 finished" in capsys.readouterr().out


def test_a_users_copy_of_its_task_file_still_names_the_same_run(finished, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/mine.yaml").write_text(
        (ROOT / "conf/task/video.yaml")
        .read_text()
        .replace("  schema:", "  # schema:")
        .replace(".tasks.", ".")
    )
    (tmp_path / "model/tiny").mkdir(parents=True)
    shutil.copy(ROOT / "conf/model/tiny/video.yaml", tmp_path / "model/tiny/mine.yaml")
    result = ablations.train("task=mine", *VIDEO[1:], f"out={finished}", config_dir=tmp_path)
    assert result.started == result_of(HERE / "0.1.0/finished" / result.folder.name)["started"]
