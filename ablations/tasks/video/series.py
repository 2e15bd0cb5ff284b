"""The report's plots of long episodes."""

import statistics
import time
from functools import partial
from timeit import repeat

import torch

from ablations.store.result import Scores
from ablations.task import Batch, Evaluator, Series
from ablations.tasks.video.episodes import VideoDataset
from ablations.tasks.video.module import VideoModule
from ablations.tasks.video.scores import absences

REPEATS = 7


def by_absence(data: VideoDataset, metrics: Scores) -> Series:
    names = {frames: f"test/{name}" for frames, name in absences(data).items() if f"test/{name}" in metrics}
    return Series(
        title="Revisits by absence",
        x_title="frames since the ground was last in view, at most",
        y_title="test PSNR (dB)",
        x=list(names),
        y=[metrics[name] for name in names.values()],
        log_x=True,
        caption="Each point covers the absences above the point before it. "
        f"Training flights have {(data.short or data).frames} frames, and test flights {data.frames}.",
        metrics=list(names.values()),
    )


def by_past(module: VideoModule, evaluator: Evaluator) -> Series:
    data = module.batches.data
    samples = len(evaluator.samples("test", min(evaluator.settings.batch_size, data.count("test"))))
    make = partial(module.batches.evaluation, data, "test")
    (times,) = evaluator.measure("test", samples, make, partial(frame_times, module))
    return Series(
        title="Time for a frame",
        x_title="frames in the past",
        y_title="milliseconds",
        x=list(times),
        y=[1000 * seconds for seconds in times.values()],
        from_zero=True,
        caption="A frame's time covers its denoising steps and its commit, "
        f"for each sample in a batch of {samples}.",
    )


def clock(device: torch.device) -> float:
    """On a CPU, the time that this thread has worked: other runs on the machine do not add to it."""
    if device.type != "cuda":
        return time.thread_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def frame_times(module: VideoModule, batch: Batch) -> dict[int, float]:
    """Frames in the past -> seconds for one frame of one sample, over its denoising steps and its commit."""
    network, frames, camera = module.network, batch["frames"], module.camera(batch)
    chunk, past, times = network.architecture.chunk, network.new_past(*frames.shape[3:]), {}
    chunks = frames.shape[1] // chunk
    timed = {chunks - 1, *(2**power for power in range(chunks.bit_length()))}
    for number in range(chunks):
        now = slice(number * chunk, (number + 1) * chunk)
        x, view = frames[:, now], camera.during(now)
        if number in timed:
            denoise = partial(network.denoise, x, 1.0, view, past)
            passes = repeat(denoise, timer=partial(clock, x.device), repeat=REPEATS, number=1)
            times[past.frames] = (module.denoising_steps + 1) * statistics.median(passes) / (len(x) * chunk)
        network.commit(x, view, past)
    return times
