"""Do jobs side by side on this machine, each in a process of its own."""

import gc
import signal
import warnings
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from multiprocessing import Pipe

import torch
from loky import BrokenProcessPool, ProcessPoolExecutor
from rich import progress

from ablations.config.keys import read_only
from ablations.console import console, printable, say
from ablations.errors import InputError
from ablations.launchers.job import Job
from ablations.launchers.pool_worker import Ending, prepare, work_quietly
from ablations.launchers.queue import fail_lost_runs, write_shared_stages
from ablations.launchers.slots import Slot
from ablations.runs.unfinished import save_failure
from ablations.store.records import read_record
from ablations.store.result import Progress
from ablations.store.state import read_state
from ablations.store.study import Study
from ablations.training.hardware import RUNS_PER_GPU
from ablations.training.signals import StopFlag, Stopped, stop_flag

DIED = "Its process died. If memory ran out, lower parallel; otherwise parallel=1 may show the cause."


class Worker:
    """A pool of one, since a process that dies breaks its pool and all the jobs in it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.executor: ProcessPoolExecutor | None = None

    def start(self, job: Job) -> Future[Ending]:
        if self.executor is None:
            environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self.slot.threads))
            if self.slot.gpu:
                environment |= {
                    "CUDA_VISIBLE_DEVICES": self.slot.gpu,
                    RUNS_PER_GPU: str(self.slot.runs_per_gpu),
                }
            listener, self.signals = Pipe(duplex=False)
            arguments = listener, self.slot.cores
            self.executor = ProcessPoolExecutor(1, initializer=prepare, initargs=arguments, env=environment)
        try:
            return self.executor.submit(work_quietly, job)
        except BrokenProcessPool:  # it died between two jobs
            self.close()
            return self.start(job)

    def stop(self) -> None:
        """A run saves at the end of its step."""
        self.signals.send(signal.SIGTERM)

    def close(self, kill: bool = False) -> None:
        if self.executor:
            self.executor.shutdown(kill_workers=kill)
        self.executor = None


class Display:
    """A bar for the study and one for each busy worker. A log gets only what the runs have printed."""

    def __init__(self, jobs: int) -> None:
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self.study = self.bars.add_task("Jobs", total=jobs)
        self.shown: dict[Worker, tuple[progress.TaskID, Job]] = {}

    def begin(self, worker: Worker, job: Job) -> None:
        self.shown[worker] = self.bars.add_task(f"  {printable(job.title)}", total=None), job

    def refresh(self) -> None:
        for bar, job in self.shown.values():
            with suppress(InputError):  # it has yet to take a step
                now = read_record(job.folder / "progress.json", Progress)
                stage = f": {now.stage}" if len(job.config["task"]["stages"]) > 1 else ""
                title = f"  {printable(job.title + stage)}"
                self.bars.update(bar, description=title, completed=now.step, total=now.steps)
        self.bars.refresh()

    def end(self, worker: Worker) -> None:
        self.bars.remove_task(self.shown.pop(worker)[0])
        self.bars.advance(self.study)


class Pool:
    """Its processes start when they are first needed, and serve all the waves of a study."""

    def __init__(self, slots: list[Slot]) -> None:
        self.workers = [Worker(slot) for slot in slots]

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        for worker in self.workers:
            worker.close(kill=error is not None)

    def launch(self, study: Study, jobs: list[Job]) -> None:
        threads, count = self.workers[0].slot.threads, min(len(self.workers), len(jobs))
        share = "one thread" if threads == 1 else f"{threads} threads"
        say(f"\nTraining {count} at a time, each on {share}. Jobs: {len(jobs)}.")
        if (sharing := self.workers[0].slot.runs_per_gpu) > 1:
            say(f"Up to {sharing} runs share a GPU, so their own times enter no comparison.")
        if torch.cuda.is_initialized():  # the checks' models must leave the GPU to a worker
            gc.collect()
            torch.cuda.empty_cache()
        write_shared_stages(study, jobs)
        display = Display(len(jobs))
        with stop_flag() as stop, display.bars, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="loky")  # that it has renewed a grown process
            self.hand_out(jobs, stop, display)
            if stop.number:
                raise Stopped(stop.number)
        fail_lost_runs(study, jobs)

    def hand_out(self, jobs: list[Job], stop: StopFlag, display: Display) -> None:
        """A job is given out once all that it needs has succeeded, and never if one of those fails."""
        waiting, idle, succeeded = list(jobs), list(self.workers), set[str]()
        busy: dict[Future[Ending], tuple[Worker, Job]] = {}
        told = False
        while True:
            ready = (job for job in list(waiting) if succeeded.issuperset(job.needs))
            while idle and not stop.number and (job := next(ready, None)):
                waiting.remove(job)
                worker = idle.pop(0)
                busy[worker.start(job)] = worker, job
                display.begin(worker, job)
            if not busy:
                return
            if stop.number and not told:
                told = True
                for worker, _ in busy.values():
                    worker.stop()
            for future in wait(busy, timeout=0.25, return_when=FIRST_COMPLETED).done:
                worker, job = busy.pop(future)
                display.end(worker)
                conclude(future, worker, job, stop)
                if read_state(job.folder).status in ("finished", "diverged"):
                    succeeded.add(job.name)
                else:  # after an error on its GPU, a process cannot use CUDA again
                    worker.close()
                idle.append(worker)
            display.refresh()


def conclude(future: Future[Ending], worker: Worker, job: Job, stop: StopFlag) -> None:
    try:
        ending = future.result()
    except BrokenProcessPool as error:
        worker.close()
        if not stop.number:
            failure = InputError(DIED)
            failure.__cause__ = error
            save_failure(job.folder, read_only(job.config), failure, rank=0)
            say(f"{printable(job.title)}: Failed. {DIED}", "red")
        return
    stop.number = stop.number or ending.stopped_by
    if lines := ending.output.strip().splitlines():
        title, *rest = lines
        say(
            f"{title}: {rest[0]}" if len(rest) == 1 else "\n  ".join(lines),
            "red" if "Failed." in lines[-1] else None,
        )
