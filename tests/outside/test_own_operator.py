"""From a user's file to a report, and what happens when the file changes."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import ablations
from ablations.identity.snapshot import code_snapshot
from ablations.launchers import worker
from tests.commands import QUICK, ROOT, evaluate, finish, only_run, result_of, run_folders, spawn, train
from tests.data.fields import make_fields, write_scene
from tests.spectral.building import run_of

SHORT = (
    *QUICK,
    "pretrain.steps=0",
    "model.depth=1",
    "finetune.band_share=[0.1,0.1]",
    "evaluation.batch_size=64",
)
GATED = ("attn=mixer", "attn.module=mine.Gated")
STUDY = ("sweep=abc", "seed=0", "attn=less,mixer", "attn.module=mine.Gated", "+attn.options.kernel=3", *SHORT)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copy(ROOT / "tests/outside/mine.py", tmp_path))


def edit(file, old, new):
    """As if within the same second, which a .pyc would not notice."""
    before = file.stat()
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def folder_of(*overrides):
    with code_snapshot():
        return run_of(*overrides).folder


def test_a_file_goes_to_a_report_and_an_edit_retrains_that_arm_alone(mine, capsys):
    first = ablations.study(*STUDY)
    assert [(row["arm"], row["baseline"], row["n"]) for row in first.comparisons] == [("Gated", "less", 1)]
    report = json.loads((first.folder / "report.json").read_text())
    assert {check["outcome"] for check in report["verification"]} == {"passed"}
    assert "attn.module=mine.Gated" in report["command"]
    page = (first.folder / "report.html").read_text()
    assert "Fine-tuning: gradient norm" in page and "Fine-tuning: effective rank" in page

    edit(mine, "sigmoid()", "tanh()   ")
    second = ablations.study(*STUDY)
    (less, old), (reused, new) = first.results, second.results
    assert reused == less and new.folder != old.folder and new.metrics != old.metrics
    assert "sigmoid" in (old.folder / "operator/mine.py").read_text()

    capsys.readouterr()
    evaluate(f"run={old.folder}")
    assert "The code of Gated has changed" in capsys.readouterr().out
    assert not (old.folder / "eval/scores.json").exists()
    evaluate(f"run={new.folder}")
    assert "These equal the run's own scores" in capsys.readouterr().out

    tuned = ablations.train(*GATED, *SHORT, "+attn.options.kernel=3", f"init_from={new.folder}")
    assert tuned.arm == "Gated"
    with pytest.raises(ablations.InputError, match=r"attn\.options"):
        ablations.train(*GATED, *SHORT, f"init_from={new.folder}")


def test_an_edit_in_mid_study_reaches_no_run(mine, monkeypatch):
    def after_an_edit(*arguments, perform=worker.perform):
        mine.write_text("raise SystemExit('edited')")
        perform(*arguments)

    monkeypatch.setattr(worker, "perform", after_an_edit)
    assert ablations.study(*GATED, *SHORT).results[0].status == "finished"


def test_the_identity_holds_the_path_every_option_and_each_imported_module(mine):
    for name, text in {
        "lab/layers/__init__.py": "",
        "lab/layers/own.py": "from mine import Gated\nfrom . import near\nimport timm\n"
        "def build(dim, backend=None):\n    from ..far import KERNEL\n    return Gated(dim, KERNEL)\n"
        "rebuild = build\n",
        "lab/layers/near.py": "# one",
        "lab/far.py": "KERNEL = 3",
        "lab/unrelated.py": "# one",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    arm = ("attn=mixer", "attn.module=lab.layers.own.build")
    assert list(run_of(*arm).code.operator.packages) == ["timm"]
    folders = [folder_of(*arm), *(folder_of(*arm, f"+attn.options.backend={name}") for name in "ab")]
    folders.append(folder_of(*arm, "attn.over=bands"))
    for file, old, new in (mine, "=5", "=7"), ("lab/layers/near.py", "one", "two"), ("lab/far.py", "3", "5"):
        edit(Path(file), old, new)
        folders.append(folder_of(*arm))
    assert len(set(folders)) == len(folders)
    with code_snapshot():
        operator = run_of(*arm).task.module("finetune").network.encoder.operator
    assert operator.mixers["grid"].mix.kernel_size == (5,)

    edit(Path("lab/unrelated.py"), "one", "two")
    mine.write_bytes(mine.read_bytes().replace(b"\n", b"\r\n"))
    assert folder_of(*arm) == folders[-1]


def test_an_installed_package_is_known_by_its_version(monkeypatch):
    arm = ("attn=mixer", "attn.module=timm.layers.Attention")
    before = folder_of(*arm)
    monkeypatch.setattr("ablations.identity.user_code.version_of", lambda package: "99.0")
    assert folder_of(*arm) != before


def test_another_target_is_another_run_but_a_released_folder_with_that_target_serves(tmp_path):
    target, out = "attn._target_=ablations.models.attention.bands.BandAttention", f"out={tmp_path}"
    released = folder_of("attn=full", out)  # release 0.1.0 gave every `_target_` this folder
    assert folder_of("attn=full", target, out) != released
    released.mkdir()
    for stored, serves in (
        ("ablations.models.attention.full.FullAttention", False),
        (target.partition("=")[2], True),
    ):
        result = {"format": 1, "status": "finished", "metrics": {}, "config": {"attn": {"_target_": stored}}}
        (released / "result.json").write_text(json.dumps(result))
        assert (folder_of("attn=full", target, out) == released) is serves


def test_an_error_on_importing_keeps_its_traceback(mine):
    edit(mine, "from torch import nn", "import absent_package")
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        ablations.check_arm(*GATED)


def test_a_file_in_another_encoding_is_named(mine):
    mine.write_text(mine.read_text(), encoding="utf-16")
    with pytest.raises(ablations.InputError, match=r"mine\.py is not UTF-8"):
        ablations.check_arm(*GATED)


def test_every_kind_of_weight_trains_under_both_optimisers_and_repeats_in_a_new_process(tmp_path):
    arm = ("attn=mixer", "attn.module=tests.outside.operators.Hybrid", "attn.over=patches", "model.depth=1")
    scene = write_scene(tmp_path, *make_fields())
    recipe = ("pretrain.optimizer=adamw", "finetune.optimizer=muon", "data.window=4", *scene)
    other = spawn(*QUICK, *arm, *recipe, f"out={tmp_path / 'there'}")
    train(tmp_path / "here", *arm, *recipe)
    finish(other)
    here, there = (only_run(tmp_path / name) for name in ("here", "there"))
    assert here.name == there.name and result_of(here)["metrics"] == result_of(there)["metrics"]
    tuned = load_file(here / "model.safetensors")
    assert_close(tuned, load_file(there / "model.safetensors"), rtol=0, atol=0)
    pretrained = load_file(next(tmp_path.glob("here/stages/pretrain-*/model.safetensors")))
    unmoved = [name for name in tuned if ".mixers." in name and tuned[name].equal(pretrained[name])]
    assert unmoved == ["encoder.blocks.0.attn.mixers.patches.shift"]


def test_two_classes_are_two_arms_and_unseen_flops_are_marked_in_every_table(tmp_path):
    modules = ",".join(f"tests.outside.operators.{name}" for name in ("PerToken", "Fourier", "StatedFourier"))
    study = ablations.study("attn=mixer", f"attn.module={modules}", *SHORT, f"out={tmp_path}")
    assert {row["arm"]: row["baseline"] for row in study.comparisons} == dict.fromkeys(
        ["Fourier", "StatedFourier"], "PerToken"
    )
    for name in ("table.tex", "table.md", "table.csv"):
        rows = [row for row in (study.folder / name).read_text().splitlines() if "Warning" not in row]
        for mark, arm in ("unverified", "Fourier"), ("stated", "StatedFourier"):
            assert [re.search(r"\w*Fourier", row)[0] for row in rows if mark in row] == [arm]
    assert len(run_folders(tmp_path)) == 3


def test_the_manual_shows_the_module_that_is_tested_and_its_other_operators_work(mine):
    page = (ROOT / "docs/adding-an-arm.md").read_text()
    gated, _, softmax, tempered, settings = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    assert gated == mine.read_text()
    Path("softmax.py").write_text(softmax)
    Path("tempered.py").write_text(tempered)
    Path("mine/attn").mkdir(parents=True)
    Path("mine/attn/tempered.yaml").write_text(settings)
    for arm in ["attn=tempered"], ["attn=mixer", "attn.module=softmax.Softmax"]:
        assert {check.outcome for check in ablations.check_arm(*arm, config_dir="mine")} == {"passed"}
