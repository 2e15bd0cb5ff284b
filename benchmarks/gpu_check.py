"""Everything that needs a GPU, in under 10 minutes: `make gpu-check` writes `runs/gpu-check.md`."""

import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.timing import stamp

RECORD = Path("runs/gpu-check.md")
SECONDS = 570
CHECK_SECONDS = 280  # of those, for the tests and smoke runs, which are not timed and so run side by side
BENCHMARKS = ("arms", "ltm", "probe", "steps", "memory", "pretraining", "harness", "scaling")


class Outcome(NamedTuple):
    arguments: list[str]
    verdict: str
    output: str


def run(arguments: list[str], deadline: float) -> Outcome:
    """A step that fails or hangs is recorded, and does not stop the others."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=max(deadline - time.monotonic(), 0))[0]
        verdict = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output, verdict = process.communicate()[0], "out of time"
    print(f"{verdict:12}python {shlex.join(arguments)}", flush=True)
    return Outcome(arguments, verdict, output)


def checks(out: str) -> list[list[str]]:
    smoke = ["train.py", "debug=smoke", "trainer.accelerator=gpu", "wandb.mode=disabled", f"out={out}"]
    # Heads of 32 features and tiles of 16 tokens are the smallest that the Triton kernels take.
    wide = ["model.dim=64", "decoder.dim=64", "data.window=8"]
    arms = ["-c", "from ablations.commands.arms import main; main()"]
    vit = ["benchmarks.probe.vit", "--inputs=benchmarks.probe.images"]
    tested = [f"tests/{folder}" for folder in ("kernels", "models", "probing", "training")]
    graphs = [*smoke, "trainer.compile=cuda_graphs", "trainer.accumulate=2", "model.depth=1"]
    conv = ["finetune.head=conv", "finetune.norm_pieces=2"]
    return [
        ["-m", "pytest", "-q", "-m", "gpu", "-n4", *tested],
        [*arms, "probe", *vit, "--keep=0.25,1", "--backend=triton", f"--out={out}/probe"],
        *([*smoke, *wide, f"attn={arm}"] for arm in ("less", "full", "additive")),
        [*smoke, *wide, "attn=sparse", "ltm=spectral_h100", "ltm.backend=triton"],
        [*smoke, "task=video", "ltm.tile=[1,4,4]", "ltm.backend=triton"],
        [
            *smoke,
            *wide,
            "attn=additive",
            "seed=1",
            "trainer.compile=true",
            "trainer.activation_checkpointing=true",
        ],
        [*smoke, *wide, "attn=mixer", "attn.module=timm.layers.Attention"],
        [*smoke, "sweep=abc", "seed=2,3", "trainer.workers=2", "trainer.accumulate=2"],
        [*graphs, *wide, "attn=full", *conv],
        [*graphs, *wide, "attn=sparse", "ltm=spectral_h100", "ltm.backend=triton", "pretrain.steps=0"],
        *([*graphs, "task=video", f"memory={arm}", "ltm.tile=[1,4,4]"] for arm in ("ltm", "random")),
        [*graphs, "task=video", "memory=dense"],
        [
            smoke[0],
            "-m",
            *smoke[1:],
            "task=infill",
            "attn=less,full",
            "seed=0,1",
            "parallel=4",
            "trainer.deterministic=true",
        ],
        [*arms, "check", "--pilot", "task=infill", "attn=less,full", "model.depth=1", f"out={out}"],
    ]


def write_record(outcomes: list[Outcome], hardware: str, path: Path) -> None:
    sections = [
        f"## {o.verdict}: `python {shlex.join(o.arguments)}`\n\n````\n{o.output}````\n" for o in outcomes
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([f"# GPU check\n\n{hardware}\n", *sections]))


def main() -> int | str:
    if not torch.cuda.is_available():
        return "This machine has no CUDA device. `make test` and `make bench` run without one."
    start, hardware = time.monotonic(), stamp(torch.device("cuda"))
    with TemporaryDirectory() as out, ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda arguments: run(arguments, start + CHECK_SECONDS), checks(out)))
    for index, name in enumerate(BENCHMARKS):
        write_record(outcomes, hardware, RECORD)
        reserved = 25 * (len(BENCHMARKS) - 1 - index)  # for those still to come
        outcomes.append(run(["-m", "benchmarks", name], start + SECONDS - reserved))
    write_record(outcomes, hardware, RECORD)
    print(f"Wrote {RECORD}.")
    return any(outcome.verdict != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
