"""`trainer.compile` on infill with `less`: what it gains, and what a second seed pays for it."""

from functools import partial
from time import perf_counter

import torch
from torch._inductor.utils import fresh_cache

from ablations.config.keys import as_typed
from ablations.training.compiled import CompiledLoss
from benchmarks.timing import Row, interleaved_medians, milliseconds
from tests.training.building import prepared

ROUNDS = 50


def compile_and_time(seed: int, mode: bool | str, device: torch.device) -> tuple[float, dict[str, float]]:
    """The seconds until the loss can be used, its trial included, and those of a pass with and without it."""
    module, on_gpu = (
        prepared("task=infill", "attn=less", f"seed={seed}", mode=mode, device=device),
        device.type == "cuda",
    )
    samples, began = module.batches.batch_size, perf_counter()
    compiled = CompiledLoss(module, samples, "bf16" if on_gpu else "fp32")
    batch = module.on_device(module.batches.training(0, range(samples)))

    def forward_and_backward(eager: bool) -> None:
        module.zero_grad()
        compiled.begin(batch)
        with compiled.autocast():
            loss = (module.loss if eager else module.training_loss)(batch)
        loss.backward()

    with compiled.in_use():
        works = {
            "eager": partial(forward_and_backward, True),
            "compiled": partial(forward_and_backward, False),
        }
        return perf_counter() - began, interleaved_medians(works, device, rounds=ROUNDS, warm_up=3)


def measure(device: torch.device) -> list[Row]:
    rows = []
    for mode in [True, "cuda_graphs"] if device.type == "cuda" else [True]:
        with fresh_cache():
            (first, medians), (second, _) = (compile_and_time(seed, mode, device) for seed in range(2))
        work, gain = (
            f"Infill with `less`, forward + backward, compile={as_typed(mode)}",
            medians["eager"] / medians["compiled"],
        )
        rows += [
            Row(work, "eager", gain, 1.5, detail=milliseconds(medians)),
            Row(
                "Compiling it for a second seed",
                "the first",
                second / first,
                0.2,
                "of the time",
                at_most=True,
                detail=f"{second:.1f} s against {first:.0f} s",
            ),
        ]
    return rows
