"""Do jobs side by side on this machine, each in a process of its own."""

import gc
import signal
import warnings
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, suppress
from multiprocessing import Pipe

import torch
from loky import BrokenProcessPool, ProcessPoolExecutor
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from ablations.config.keys import read_only
from ablations.console import console, printable, say
from ablations.errors import InputError
from ablations.launchers.job import Job
from ablations.launchers.slots import Slot
from ablations.launchers.states import fail_lost_runs, write_shared_stages
from ablations.launchers.worker import join_pool, work_in_pool
from ablations.runs.unfinished import save_failure
from ablations.store.result import read_progress, read_state
from ablations.store.study import Study
from ablations.training.hardware import RUNS_PER_GPU
from ablations.training.signals import StopFlag, Stopped, stop_flag

DIED = "Its process died. If memory ran out, lower parallel; otherwise parallel=1 may show the cause."


class Worker:
    """A pool of one, since a process that dies breaks its pool and all the jobs in it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.executor: ProcessPoolExecutor | None = None

    def start(self, job: Job) -> Future:
        if self.executor is None:
            env = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self.slot.threads))
            if self.slot.gpu:
                env |= {"CUDA_VISIBLE_DEVICES": self.slot.gpu, RUNS_PER_GPU: str(self.slot.runs_per_gpu)}
            listener, self.signals = Pipe(duplex=False)
            arguments = listener, self.slot.cores
            self.executor = ProcessPoolExecutor(1, initializer=join_pool, initargs=arguments, env=env)
        try:
            return self.executor.submit(work_in_pool, job)
        except BrokenProcessPool:  # it died between two jobs
            self.close()
            return self.start(job)

    def close(self, kill: bool = False) -> None:
        if self.executor:
            self.executor.shutdown(kill_workers=kill)
        self.executor = None


class Pool(AbstractContextManager["Pool"]):
    """Its processes start when they are first needed, and serve all the waves of a study."""

    def __init__(self, slots: list[Slot]) -> None:
        self.workers = [Worker(slot) for slot in slots]

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        for worker in self.workers:
            worker.close(kill=error is not None)

    def launch(self, study: Study, jobs: list[Job]) -> None:
        slot, count = self.workers[0].slot, min(len(self.workers), len(jobs))
        threads = "one thread" if slot.threads == 1 else f"{slot.threads} threads"
        say(f"\nTraining {count} at a time, each on {threads}. Jobs: {len(jobs)}.")
        if slot.runs_per_gpu > 1:
            say(f"Up to {slot.runs_per_gpu} runs share a GPU, so their own times enter no comparison.")
        if torch.cuda.is_initialized():  # the checks' models must leave the GPU to a worker
            gc.collect()
            torch.cuda.empty_cache()
        write_shared_stages(study, jobs)
        title, is_log = TextColumn("{task.description}", markup=False), not console.is_terminal
        columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        bars = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_log)
        with stop_flag() as stop, bars, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="loky")  # that it has renewed a grown process
            self.hand_out(jobs, stop, bars)
            if stop.number:
                raise Stopped(stop.number)
        fail_lost_runs(study, jobs)

    def hand_out(self, jobs: list[Job], stop: StopFlag, bars: Progress) -> None:
        """A job is given out once all that it needs has succeeded, and never if one of those fails."""
        waiting, idle, succeeded = list(jobs), list(self.workers), set[str]()
        busy: dict[Future, tuple[Worker, Job, TaskID]] = {}
        total, told = bars.add_task("Jobs", total=len(jobs)), set[Worker]()
        while True:
            ready = (job for job in list(waiting) if succeeded.issuperset(job.needs))
            while idle and not stop.number and (job := next(ready, None)):
                waiting.remove(job)
                worker = idle.pop(0)
                busy[worker.start(job)] = worker, job, bars.add_task(f"  {printable(job.title)}", total=None)
            if not busy:
                return
            for worker, job, bar in busy.values():
                show_progress(bars, bar, job)
                if stop.number and worker not in told:  # a run saves at the end of its step
                    told.add(worker)
                    worker.signals.send(signal.SIGTERM)
            bars.refresh()
            for future in wait(busy, timeout=0.25, return_when=FIRST_COMPLETED).done:
                worker, job, bar = busy.pop(future)
                bars.remove_task(bar)
                bars.advance(total)
                collect(future, worker, job, stop)
                if read_state(job.folder).status in ("finished", "diverged"):
                    succeeded.add(job.name)
                else:  # after an error on its GPU, a process cannot use CUDA again
                    worker.close()
                idle.append(worker)


def show_progress(bars: Progress, bar: TaskID, job: Job) -> None:
    with suppress(InputError):
        if now := read_progress(job.folder):
            title = f"{job.title}: {now.stage}" if len(job.config["task"]["stages"]) > 1 else job.title
            bars.update(bar, description=f"  {printable(title)}", completed=now.step, total=now.steps)


def collect(future: Future, worker: Worker, job: Job, stop: StopFlag) -> None:
    try:
        output, stopped_by = future.result()
    except BrokenProcessPool as error:
        worker.close()
        if not stop.number:
            failure = InputError(DIED)
            failure.__cause__ = error
            save_failure(job.folder, read_only(job.config), failure, rank=0)
            say(f"{printable(job.title)}: Failed. {DIED}", "red")
        return
    stop.number = stop.number or stopped_by
    if lines := output.strip().splitlines():
        say((": " if len(lines) == 2 else "\n  ").join(lines), "red" if "Failed." in lines[-1] else None)
