"""What is left of a study to train, and how long that may take (docs/cluster.md)."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich import filesize

from ablations.identity.run import Stage
from ablations.launchers.job import Launcher
from ablations.launchers.slots import make_slots
from ablations.runs.run import Run
from ablations.store.state import read_state
from ablations.store.study import UNTUNED, Check, Plan
from ablations.studies.costs import Cost, Costs
from ablations.studies.planning import GridRun
from ablations.studies.search import MAX_TRIALS
from ablations.studies.tuning import Tuner

PASSES = 3  # a backward pass has twice the FLOPs of the forward one


class Pace(NamedTuple):
    """What is assumed of a device whose steps have not been timed, at best and at worst."""

    device: str
    flops: tuple[float, float]  # each second
    call_seconds: tuple[float, float] = (8e-6, 20e-6)  # that the host needs to launch one kernel


PACES = {
    ("gpu", "bf16"): Pace("an H100", (350e12, 20e12)),  # 35% and 2% of its peak
    ("gpu", "fp32"): Pace("an H100", (40e12, 5e12)),
    **dict.fromkeys([("cpu", "fp32"), ("cpu", "bf16")], Pace("a rank's cores", (200e9, 5e9))),
}


class Training(NamedTuple):
    """One stage at one learning rate."""

    run: Run
    stage: Stage
    cost: Cost
    certain: bool  # a look or a search may spare it

    @property
    def samples(self) -> int:
        """The samples of one step."""
        return self.run.config[self.stage.name].batch_size

    @property
    def flops(self) -> float:
        return PASSES * (self.cost.flops or math.nan) * self.samples * self.stage.recipe.steps

    @property
    def pace(self) -> Pace:
        return PACES[self.run.hardware.accelerator, self.run.hardware.precision]

    def step_seconds(self, worst: bool) -> float:
        """NaN if it is neither timed nor counted. The host and the device work side by side."""
        if self.cost.step_seconds is not None:
            return self.cost.step_seconds + self.cost.wait_seconds
        device = self.flops / self.stage.recipe.steps / self.run.hardware.ranks / self.pace.flops[worst]
        host = self.cost.kernel_calls * self.run.config.trainer.accumulate * self.pace.call_seconds[worst]
        return max(device, host)

    def device_hours(self, worst: bool) -> float:
        return self.step_seconds(worst) * self.stage.recipe.steps * self.run.hardware.ranks / 3600


def trainings_left(plan: Plan, runs: list[GridRun], costs: Costs) -> list[Training]:
    searches, judged, pilots = Tuner(plan, runs).standing()

    def trainings(each: GridRun, certain: bool) -> dict[tuple[str, bool], Training]:
        untuned = each.planned.folder_name.startswith(UNTUNED)  # so its folders may not serve
        return {(one.stage.identity, untuned): one for one in stages_of(each, costs, certain)}

    found: dict[tuple[str, bool], Training] = {}
    first_look = list(dict.fromkeys(each.planned.seed for each in judged))[
        : plan.looks[0] if plan.looks else None
    ]
    work = [(each, each.planned.seed in first_look) for each in judged] + [(each, True) for each in pilots]
    for each, certain in sorted(work, key=lambda item: item[1]):  # what is certain overwrites
        if read_state(each.run.out / each.planned.folder_name).status not in ("finished", "diverged"):
            found |= trainings(each, certain)
    left = [
        one
        for (_, untuned), one in found.items()
        if untuned or not (one.stage.folder / "stage.json").exists()
    ]

    by_folder = {each.planned.folder_name: each for each in pilots}
    for search in searches:
        if any(trial.status == "pending" for trial in search.trials):
            tried = [
                {key: one for name in trial.pilots for key, one in trainings(by_folder[name], False).items()}
                for trial in search.trials
                if trial.pilots
            ]
            # A further trial repeats the stages that follow the value.
            anew = [one for key, one in tried[-1].items() if len(tried) == 1 or key not in tried[0]]
            left += anew * (MAX_TRIALS - len(search.trials))
    return left


def stages_of(each: GridRun, costs: Costs, certain: bool) -> Iterator[Training]:
    """The trainings of one run: each stage at each of its rates.

    Whichever rate wins, the next stage costs the same.
    """
    earlier = None
    for name, cost in costs[each.planned.group, each.planned.label].items():
        candidates = each.run.candidates(name, earlier)
        yield from (Training(each.run, stage, cost, certain) for stage in candidates)
        earlier = candidates[0]


def cost_check(plan: Plan, runs: list[GridRun], costs: Costs, launcher: Launcher) -> Check:
    if not (most := trainings_left(plan, runs, costs)):
        return Check("Cost", "not applicable", "No training is left.")
    fewest, first = [one for one in most if one.certain], runs[0].run
    low, high = sum(one.device_hours(False) for one in fewest), sum(one.device_hours(True) for one in most)
    sentences = [f"Trainings left: {span(len(fewest), len(most), '{:,.0f}'.format)}"]
    if math.isfinite(flops := sum(one.flops for one in most)):
        sentences[0] += f", of {span(sum(one.flops for one in fewest), flops, '{:.1e}'.format)} FLOPs"

    if math.isnan(high):
        sentences.append("The task counts no FLOPs, so only `arms check --pilot` can tell the time")
    else:
        on_gpus = first.hardware.accelerator == "gpu"
        if launcher.trains_here:
            at_once = len(make_slots(first.config.parallel, [each.run for each in runs]))
            sentences.append(f"About {duration(low / at_once, high / at_once)}, {at_once} at a time")
        if on_gpus:
            sentences.append(f"About {span(low, high, rounded)} GPU-hours")
        elif not launcher.trains_here or first.config.plan.max_gpu_hours:
            sentences.append(f"About {duration(low, high)} on CPUs, summed over all runs and ranks")
        if assumed := next((one.pace for one in most if one.cost.step_seconds is None), None):
            sentences.append(describe_pace(assumed))
        if on_gpus:
            rate = max(one.cost.sample_bytes * one.samples / one.step_seconds(False) for one in most)
            sentences.append(f"A run's loaders must deliver up to {filesize.decimal(int(rate))} a second")
        sentences.append("Starting, validation and testing come on top")

    cap = first.config.plan.max_gpu_hours
    if over := bool(cap) and not high <= cap:
        sentences.append(f"That may exceed plan.max_gpu_hours={cap:g}: raise it, or shrink the study")
    return Check("Cost", "failed" if over else "estimate", ". ".join(sentences) + ".")


def describe_pace(pace: Pace) -> str:
    (best, worst), calls = pace.flops, span(*pace.call_seconds, lambda seconds: rounded(seconds * 1e6))
    return (
        f"That assumes {span(worst / 1e12, best / 1e12, '{:g}'.format)} TFLOP/s of {pace.device}, {calls} µs "
        "for the host to launch a kernel, and no wait for data. `arms check --pilot` measures it"
    )


def span(low: float, high: float, show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([show(low), show(high)]))


def rounded(value: float) -> str:
    """A number to two digits, without an exponent above 1."""
    return f"{float(f'{value:.2g}'):,g}"


def duration(low_hours: float, high_hours: float) -> str:
    unit, count = "hours", 1
    if high_hours < 2:
        unit, count = ("minutes", 60) if high_hours * 60 >= 2 else ("seconds", 3600)
    return f"{span(low_hours * count, high_hours * count, rounded)} {unit}"
