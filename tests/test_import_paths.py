"""The project takes one import name, even in its checkout, and says where an old path has gone."""

import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import ablations
from ablations.identity.hashing import fingerprint
from ablations.identity.snapshot import code_snapshot, load_user_code
from ablations.identity.sources import project_files
from ablations.identity.user_code import code_identity
from tests.commands import QUICK, ROOT, arms, refusal, train
from tests.outside.test_own_code import users_folder, write  # noqa: F401

TOY = (ROOT / "tests/own/toy.py").read_text()


@pytest.fixture(autouse=True)
def without_installed_kernels(monkeypatch):
    """Hide the package `kernels` that transformers installs. Tests that want another write their own."""
    find_spec = PathFinder.find_spec

    def find(name, path=None, target=None):
        spec = find_spec(name, path, target)
        if name != "kernels" or not spec or "site-packages" not in str(spec.origin):
            return spec
        return find_spec(name, [place for place in path or sys.path if "site-packages" not in place], target)

    monkeypatch.setattr(PathFinder, "find_spec", find)
    monkeypatch.delitem(sys.modules, "kernels", raising=False)


def python(code, *path):
    """What a bare Python prints in the checkout."""
    environment = os.environ | {"PYTHONPATH": ":".join(map(str, path))}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    return (done.stdout + done.stderr).strip()


def identity_of(path):
    with code_snapshot():
        return fingerprint(code_identity(load_user_code(path)))


def test_models_and_kernels_load_none_of_the_harness():
    code = "import sys; from ablations.kernels import use_ltm; import ablations.models; print(*sys.modules)"
    loaded = set(python(code).split())
    assert "ablations.models" in loaded and not loaded & {"hydra", "omegaconf", "lightning"}


def test_the_checkouts_folders_give_way_to_other_packages(tmp_path):
    write(**{"site__models": "A = 1", "site__conf": "B = 2", "site__sweeps": "C = 3"})
    Path("site/kernels").mkdir()
    Path("site/kernels/__init__.py").write_text("from kernels.settings import D")
    Path("site/kernels/settings.py").write_text("D = 4")
    code = "import models, conf, sweeps; from kernels import D; print(models.A, conf.B, sweeps.C, D)"
    assert python(f"{code}; from ablations.kernels.settings import SELECTORS", tmp_path / "site") == "1 2 3 4"
    assert python("from models.attention import Mixer").endswith("attn-arms has ablations.models.")


@pytest.mark.parametrize("module", ["models", "models.gpt", "kernels", "conf.gpt"])
def test_a_users_module_trains_and_is_hashed_under_a_name_of_the_checkouts(module):
    write(**{module.replace(".", "__"): TOY})
    result = ablations.train("task=own", f"own.module={module}", *QUICK)
    assert (result.folder / f"operator/{module.replace('.', '/')}.py").read_text() == TOY


def test_our_models_and_a_users_are_told_apart_in_a_hash():
    write(models="", first="import models\nfrom ablations import models")
    ours = identity_of("first")
    write(first="import models\nimport models")
    assert identity_of("first") != ours


def test_the_projects_fingerprint_sees_behind_the_links():
    seen = {path.resolve() for path in project_files()}
    assert {ROOT / "models/attention/full.py", ROOT / "kernels/ltm.py"} <= seen


@pytest.mark.parametrize(
    ("line", "path", "other_kernels"),
    [
        ("from models.attention import FullAttention", "ablations.models.attention", False),
        ("import kernels", "ablations.kernels", False),
        ("from kernels import ltm_attention", "ablations.kernels.ltm_attention", True),
        ("import kernels\ndef model():\n    kernels.use_ltm", "ablations.kernels.use_ltm", True),
        ("from ablations.video.task import VideoTask", "ablations.tasks.video.task", False),
    ],
)
def test_an_old_import_gets_its_line_and_the_new_path(line, path, other_kernels):
    write(mine=f"{TOY}\n{line}", **({"kernels": ""} if other_kernels else {}))
    message = refusal(train, "runs", "task=own", "own.module=mine")
    assert "mine.py, line" in message and line.splitlines()[-1].strip() in message
    assert f"is now {path} " in message


def test_an_old_path_in_a_setting_gets_the_new_one():
    old = "models.attention.full.FullAttention"
    assert f"is now ablations.{old}" in refusal(train, "runs", "attn=full", f"attn._target_={old}")
    selector = "kernels.selectors.recent"
    assert f"is now ablations.{selector}" in refusal(train, "runs", "task=video", f"ltm.select={selector}")
    assert "is now ablations.models." in refusal(arms, "probe", "models.build_attention", "--inputs", "a.b")
    assert "is now" not in refusal(train, "runs", "attn=mixer", "attn.module=models.absent.Absent")


@pytest.mark.parametrize("layout", ["{}/__init__.py", "{}.py", "{}/part.py"])
def test_what_pip_put_in_a_folder_is_installed_and_what_lies_beside_it_is_not(layout, tmp_path, monkeypatch):
    name = f"library{len(layout)}"
    (file := Path("site", layout.format(name))).parent.mkdir(parents=True)
    file.write_text("")
    (info := Path(f"site/{name}-1.5.dist-info")).mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.5\n")
    (info / "RECORD").write_text(f"{layout.format(name)},,\n")
    write(site__beside=f"import {name}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    with code_snapshot():
        assert code_identity(load_user_code("beside")) == [("beside", f"import {name}"), (name, "1.5")]
