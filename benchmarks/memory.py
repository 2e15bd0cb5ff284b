"""The memory estimate of `arms check`, beside what the allocator really hands out for a step."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from ablations.runs.accumulation import estimate_of
from ablations.runs.run import Run
from ablations.training.memory import lasting_bytes, peak_memory
from benchmarks.timing import Row, mixed_precision
from tests.spectral.building import run_of

ARMS = ("less", "full", "additive")
SIZES = {
    "cpu": {"tiny": "model=tiny", "small": "model=small finetune.batch_size=2"},
    "cuda": {
        "tiny": "model=tiny finetune.batch_size=256",
        "small": "model=small data.window=8 attn.attn_drop=0.1",
    },
}


def measured_bytes(run: Run, device: torch.device) -> int:
    module = run.task.module("finetune").to(device).train()
    samples = module.batches.batch_size
    if device.type == "cuda":
        with mixed_precision(device):
            return peak_memory(module, samples)
    batch = module.batches.training(0, range(samples))
    # The profiler also sees what an operator allocates inside, which the estimate cannot.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        module.loss(batch).backward()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return lasting_bytes(module) + max(
        accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    )


def measure(device: torch.device) -> list[Row]:
    accelerator, rows = "gpu" if device.type == "cuda" else "cpu", []
    for size, settings in SIZES[device.type].items():
        for arm in ARMS:
            run = run_of(
                f"attn={arm}", "pretrain.steps=0", f"trainer.accelerator={accelerator}", *settings.split()
            )
            estimated, measured = estimate_of(run, "finetune").total(1), measured_bytes(run, device)
            detail = f"estimated {estimated / 1e6:,.0f} MB, measured {measured / 1e6:,.0f} MB"
            error = 100 * abs(estimated / measured - 1)
            rows.append(
                Row(f"The estimate for `{arm}`, size {size}", "a real step", error, 15, "% off", True, detail)
            )
    return rows
