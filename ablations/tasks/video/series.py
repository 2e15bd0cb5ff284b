"""The report's plots of long episodes."""

from functools import partial

from ablations.store.result import Scores, Series
from ablations.tasks.video.footage import Footage
from ablations.tasks.video.frame_times import frame_times
from ablations.tasks.video.module import VideoModule
from ablations.tasks.video.scores import absences
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator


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
