"""Which code, libraries and hardware made a result. These are recorded, not hashed."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from ablations.identity.hashing import fingerprint
from ablations.identity.snapshot import load_user_code
from ablations.identity.sources import Source, project_files
from ablations.identity.user_code import code_identity
from ablations.import_paths import PACKAGE
from ablations.store.files import write_text
from ablations.store.records import read_record, write_record
from ablations.store.result import USER_CODE, Git, Provenance

ROOT = PACKAGE.parent
LIBRARIES = ("torch", "timm", "lightning", "hydra-core", "numpy")


def digest_files(root: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


@cache
def project_fingerprint() -> str:
    return digest_files(ROOT, project_files())


def code_fingerprint(task: type) -> str:
    """A digest of the project's packages, and of the task's code if a user wrote it."""
    custom = code_identity(load_user_code(task.__module__))
    return project_fingerprint() + (f"+{fingerprint(custom)}" if custom else "")


def keep_sources(sources: dict[str, Source], run: Path) -> None:
    """Copy a user's sources into the run's folder, as they would be imported. They never run unasked."""
    for name, source in sources.items():
        parts = [*name.split("."), *["__init__"] * source.file.endswith("__init__.py")]
        (copy := run.joinpath(USER_CODE, *parts).with_suffix(".py")).parent.mkdir(parents=True, exist_ok=True)
        write_text(copy, source.text)


@cache
def git_state() -> Git:
    if (ROOT / "git.json").exists():
        return read_record(ROOT / "git.json", dict[str, Git])["git"]
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return Git()

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, errors="replace").stdout

    return Git(git("rev-parse", "HEAD").strip(), git("diff", "HEAD"))


def processor_name(info: Path = Path("/proc/cpuinfo")) -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.+)", info.read_text(), re.MULTILINE)) if info.exists() else {}
    name: str = fields.get("model name", platform.machine())
    # Virtual machines give processors of very different speed one name, such as "AMD EPYC".
    if "cpu family" in fields and not re.search(r"\d", name):
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return name


def rounding_platform() -> str:
    """What decides the last bits of a random draw or a sum."""
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {instructions}, {torch.get_num_threads()} threads"


def provenance(device: torch.device, devices: int) -> Provenance:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name()
    return Provenance(
        {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}},
        git_state(),
        {"device": name, "devices": devices, "threads": torch.get_num_threads()},
        os.environ.get("SLURM_JOB_ID"),
    )


def snapshot_code(out: Path) -> Path:
    """Copy the code under `out`, so that later edits do not reach queued or requeued jobs."""
    (out / "code").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out / "code") as scratch:
        copy = Path(scratch) / "code"
        shutil.copytree(PACKAGE, copy / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
        write_record(copy / "git.json", {"git": git_state()})
        # Named by all that it holds: band tables and the commit change while the Python files do not.
        snapshot = out / "code" / digest_files(copy, (path for path in copy.rglob("*") if path.is_file()))
        if not snapshot.exists():
            copy.rename(snapshot)
    return snapshot
