"""How long a frame takes to generate, as the past grows."""

import statistics
import time

import torch
from torch import Tensor

from ablations.models.video.transformer import Camera, VideoTransformer

REPEATS = 7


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
