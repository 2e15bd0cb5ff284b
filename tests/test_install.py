"""The installed project runs from an empty folder."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

from ablations.import_paths import LINKED
from tests.commands import QUICK, ROOT, only_run, result_of

OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")


def run(*command, cwd=None):
    answer = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert answer.returncode == 0, answer.stdout + answer.stderr
    return answer.stdout


def repository(tmp_path, links):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file() or (links and (ROOT / name).is_symlink()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for words in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@invalid commit --no-gpg-sign -m test",
    ):
        run("git", *words.split(), cwd=folder)
    return folder


def install(source, tmp_path):
    """Into an environment that borrows this one's libraries, and has another package named `kernels`."""
    environment, empty = tmp_path / "environment", tmp_path / "empty"
    venv.create(environment, symlinks=True)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("site-packages"))
    )
    run(environment / "bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, source)
    # Only now: setuptools loads a plugin of the real one, which transformers brings.
    (site / "kernels").mkdir()
    (site / "kernels/__init__.py").write_text("def get_kernel(): ...")
    empty.mkdir()
    return environment / "bin/arms-train", empty


def test_the_wheel_holds_the_tree_under_one_name_and_runs_a_study_of_a_users_module(tmp_path):
    clone = repository(tmp_path, links=False)
    tree = {
        Path("ablations" * (name != "ablations"), path.relative_to(clone)).as_posix()
        for name in ("ablations", *LINKED)
        for path in (clone / name).rglob("*")
        if path.is_file()
    }
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == tree

    train, empty = install(wheel, tmp_path)
    shutil.copy(ROOT / "tests/outside/mine.py", empty)
    mixer = "attn=mixer", "attn.module=mine.Gated", "plan.baseline=Gated"
    run(train, "-m", "sweep=abc", *mixer, "seed=0", "pretrain.steps=0", *QUICK, cwd=empty)
    assert result_of(only_run(empty / "runs"))["status"] == "finished"
    assert list(empty.glob("runs/studies/abc-*/report.html"))


def test_an_install_from_git_trains_a_users_models_py_and_names_its_own_commands(tmp_path):
    train, empty = install(f"git+{repository(tmp_path, links=True).as_uri()}", tmp_path)
    toy = (ROOT / "tests/own/toy.py").read_text()
    (empty / "models.py").write_text(f"{toy}\nfrom kernels import get_kernel\nfrom ablations import kernels")
    assert "arms-eval run=" in run(train, "task=own", "own.module=models", *QUICK, cwd=empty)
    assert result_of(only_run(empty / "runs"))["status"] == "finished"
