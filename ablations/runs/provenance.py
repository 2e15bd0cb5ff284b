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
from omegaconf import DictConfig

from ablations.config.own_arm import find_own_arm, find_own_code
from ablations.config.own_code import load_own_code
from ablations.config.sources import PACKAGES, ROOT, Source
from ablations.store.files import write_text
from ablations.store.identity import fingerprint
from ablations.store.records import read_record, write_record
from ablations.store.result import Fingerprints, Git, Provenance

OWN_CODE = "operator"
LIBRARIES = ("torch", "timm", "lightning", "hydra-core", "numpy")


def digest_files(root: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


@cache
def project_fingerprint() -> str:
    return digest_files(ROOT, (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")))


def code_fingerprint(task: type) -> str:
    """A digest of the project's packages, and of the task's code if a user wrote it."""
    own = load_own_code(task.__module__).identity()
    return project_fingerprint() + (f"+{fingerprint(own)}" if own else "")


def own_fingerprints(config: DictConfig) -> Fingerprints:
    """The fingerprints of a user's code, as it is hashed."""
    arm = find_own_arm(config)
    return Fingerprints(
        operator=fingerprint(arm.code.identity()) if arm and not arm.only_renamed else "",
        own_code={path: fingerprint(code.identity()) for path, code in find_own_code(config).values()},
    )


def keep_sources(sources: dict[str, Source], run: Path) -> None:
    """Copy a user's sources into the run's folder, for the record. These copies are never run."""
    for name, source in sources.items():
        (run / OWN_CODE).mkdir(exist_ok=True)
        write_text(run / OWN_CODE / f"{name}.py", source.text)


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
        draft = Path(scratch) / "code"
        for package in PACKAGES:
            shutil.copytree(ROOT / package, draft / package, ignore=shutil.ignore_patterns("__pycache__"))
        write_record(draft / "git.json", {"git": git_state()})
        # Named by all that it holds: band tables and the commit change while the Python files do not.
        snapshot = out / "code" / digest_files(draft, (path for path in draft.rglob("*") if path.is_file()))
        if not snapshot.exists():
            draft.rename(snapshot)
    return snapshot
