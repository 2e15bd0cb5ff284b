"""The report's plots of long episodes."""

import statistics
import time
from functools import partial

import torch
from torch import Tensor

from ablations.models.video.transformer import Camera, VideoTransformer
from ablations.store.result import Scores, Series
from ablations.tasks.video.footage import Footage
from ablations.tasks.video.module import VideoModule
from ablations.tasks.video.scores import absences
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator

REPEATS = 7


def by_absence(footage: Footage, metrics: Scores) -> Series:
    names = {
        frames: f"test/{name}" for frames, name in absences(footage).items() if f"test/{name}" in metrics
    }
    return Series(
        title="Revisits by absence",
        x_title="frames since the ground was last in view, at most",
        y_title="test PSNR (dB)",
        x=list(names),
        y=[metrics[name] for name in names.values()],
        log_x=True,
        caption="Each point covers the absences above the point before it. "
        f"Training flights have {footage.training_frames} frames, and test flights {footage.frames}.",
        metrics=list(names.values()),
    )


def by_past(module: VideoModule, evaluator: Evaluator) -> Series:
    def measure(batch: Batch) -> dict[int, float]:
        return frame_times(module.network, batch["frames"], module.camera(batch), module.denoising_steps)

    samples = min(evaluator.settings.batch_size, module.batches.footage.count("test"))
    samples = len(evaluator.samples("test", samples))
    (times,) = evaluator.measure("test", samples, partial(module.batches.evaluation, "test"), measure)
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


def frame_times(network: VideoTransformer, frames: Tensor, camera: Camera, steps: int) -> dict[int, float]:
    """Frames in the past -> seconds for one frame of one sample, over its denoising steps and its commit."""
    chunk, past, times = network.architecture.chunk, network.new_past(*frames.shape[3:]), {}
    chunks = frames.shape[1] // chunk
    timed = {chunks - 1, *(2**power for power in range(chunks.bit_length()))}
    for number in range(chunks):
        now = slice(number * chunk, (number + 1) * chunk)
        x, view = frames[:, now], camera.during(now)
        if number in timed:
            passes = []
            for _ in range(REPEATS):
                start = clock(x.device)
                network.denoise(x, 1.0, view, past)
                passes.append(clock(x.device) - start)
            times[past.frames] = (steps + 1) * statistics.median(passes) / (len(x) * chunk)
        network.commit(x, view, past)
    return times
