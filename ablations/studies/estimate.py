"""The checks of a study's costs: what is left to train, how long it may take, and whether it fits."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator

from rich import filesize

from ablations.identity.run import Stage
from ablations.launchers.slots import make_slots
from ablations.runs.accumulation import USABLE, gpu_bytes
from ablations.runs.run import Run
from ablations.store.result import read_state
from ablations.store.study import UNTUNED, Check, Plan
from ablations.studies.costs import Cost, Costs
from ablations.studies.planning import GridRun
from ablations.studies.tuning import MAX_TRIALS, Tuner

PASSES = 3  # a backward pass has twice the FLOPs of the forward one
# What is assumed where steps have not been timed, at best and at worst. In bf16, 35% and 2% of the peak.
H100_TFLOPS, CPU_TFLOPS = {"bf16": (350, 20), "fp32": (40, 5)}, (0.2, 0.005)
LAUNCH_MICROSECONDS = (8, 20)  # that the host needs for one kernel


class Training:
    """One stage at one learning rate. Its times are at best and at worst, and NaN if nothing tells them."""

    def __init__(self, run: Run, stage: Stage, cost: Cost, certain: bool) -> None:
        self.stage, self.cost, self.certain = stage, cost, certain  # a look or a search may spare it
        samples, steps, ranks = run.config[stage.name].batch_size, stage.recipe.steps, run.hardware.ranks
        self.flops = PASSES * (cost.flops or math.nan) * samples * steps
        self.step_bytes = cost.sample_bytes * samples
        self.tflops = H100_TFLOPS[run.hardware.precision] if run.hardware.accelerator == "gpu" else CPU_TFLOPS
        if cost.step_seconds is None:
            device = (self.flops / steps / ranks / (speed * 1e12) for speed in self.tflops)
            calls = cost.kernel_calls * run.config.trainer.accumulate
            host = (calls * microseconds / 1e6 for microseconds in LAUNCH_MICROSECONDS)
            self.step_seconds = list(map(max, device, host))  # the two work side by side
        else:
            self.step_seconds = [cost.step_seconds + cost.wait_seconds] * 2
        self.device_hours = [seconds * steps * ranks / 3600 for seconds in self.step_seconds]


def trainings_of(each: GridRun, costs: Costs, certain: bool) -> dict[tuple[str, bool], Training]:
    """A run's trainings, by identity and by whether the run awaits tuning, so that no folder serves them."""
    found, earlier, untuned = dict[tuple[str, bool], Training](), None, each.name.startswith(UNTUNED)
    for name, cost in costs[each.arm].items():
        stages = each.run.candidates(name, earlier)
        found |= {(stage.identity, untuned): Training(each.run, stage, cost, certain) for stage in stages}
        earlier = stages[0]  # whichever learning rate wins, the next stage costs the same
    return found


def trainings_left(plan: Plan, runs: list[GridRun], costs: Costs) -> list[Training]:
    searches, judged, trials = Tuner(plan, runs).replay()
    later = list(dict.fromkeys(each.planned.seed for each in judged))[plan.looks[0] :] if plan.looks else []
    found: dict[tuple[str, bool], Training] = {}
    for each in sorted(judged + trials, key=lambda one: one.planned.seed not in later):  # the certain last
        if read_state(each.run.out / each.name).status not in ("finished", "diverged"):
            found |= trainings_of(each, costs, each.planned.seed not in later)
    left = [one for key, one in found.items() if key[1] or not (one.stage.folder / "stage.json").exists()]

    by_name = {each.name: trainings_of(each, costs, certain=False) for each in trials}
    for search in (one for one in searches if any(trial.status == "pending" for trial in one.trials)):
        first, *others = (ChainMap(*map(by_name.__getitem__, t.folders)) for t in search.trials if t.folders)
        # A further trial repeats the stages that follow the value.
        anew = [one for key, one in others[-1].items() if key not in first] if others else [*first.values()]
        left += anew * (MAX_TRIALS - len(search.trials))
    return left


def cost_check(plan: Plan, runs: list[GridRun], costs: Costs, trains_here: bool) -> Check:
    if not (most := trainings_left(plan, runs, costs)):
        return Check("Cost", "not applicable", "No training is left.")
    fewest, cap = [one for one in most if one.certain], runs[0].run.config.plan.max_gpu_hours
    low, high = sum(one.device_hours[0] for one in fewest), sum(one.device_hours[1] for one in most)
    sentences = [f"Trainings left: {span(len(fewest), len(most), '{:,.0f}'.format)}"]
    if math.isfinite(flops := sum(one.flops for one in most)):
        sentences[0] += f", of {span(sum(one.flops for one in fewest), flops, '{:.1e}'.format)} FLOPs"

    if math.isnan(high):
        sentences.append("The task counts no FLOPs, so only `arms check --pilot` can tell the time")
    else:
        on_gpus = runs[0].run.hardware.accelerator == "gpu"
        if trains_here:
            at_once = len(make_slots([each.run for each in runs]))
            sentences.append(f"About {duration_range(low / at_once, high / at_once)}, {at_once} at a time")
        if on_gpus:
            sentences.append(f"About {span(low, high)} GPU-hours")
        elif cap or not trains_here:
            sentences.append(f"About {duration_range(low, high)} on CPUs, summed over all runs and ranks")
        if assumed := next((one.tflops for one in most if one.cost.step_seconds is None), None):
            device = "an H100" if on_gpus else "a rank's cores"
            sentences.append(
                f"That assumes {span(*assumed[::-1])} TFLOP/s of {device}, {span(*LAUNCH_MICROSECONDS)} µs "
                "for the host to launch a kernel, and no wait for data. `arms check --pilot` measures it"
            )
        if on_gpus:
            rate = max(one.step_bytes / one.step_seconds[0] for one in most)
            sentences.append(f"A run's loaders must deliver up to {filesize.decimal(int(rate))} a second")
        sentences.append("Starting, validation and testing come on top")

    if over := bool(cap) and not high <= cap:
        sentences.append(f"That may exceed plan.max_gpu_hours={cap:g}: raise it, or shrink the study")
    return Check("Cost", "failed" if over else "estimate", ". ".join(sentences) + ".")


def rounded(value: float) -> str:
    """A number to two digits, without an exponent above 1."""
    return f"{float(f'{value:.2g}'):,g}"


def span(low: float, high: float, show: Callable[[float], str] = rounded) -> str:
    return " to ".join(dict.fromkeys([show(low), show(high)]))


def duration_range(low_hours: float, high_hours: float) -> str:
    units = [("hours", 1), ("minutes", 60)]
    unit, count = next((one for one in units if high_hours * one[1] >= 2), ("seconds", 3600))
    return f"{span(low_hours * count, high_hours * count)} {unit}"


def memory_checks(arms: list[GridRun], costs: Costs) -> Iterator[Check]:
    """The Memory check of jobs on GPUs, from the estimates."""
    capacity = gpu_bytes(arms[0].run, trains_here=False)
    steps = {f"{stage} of {each.title}": cost for each in arms for stage, cost in costs[each.arm].items()}
    for name in (name for name, cost in steps.items() if cost.peak_memory_bytes is None):
        yield Check("Memory", "unverified", f"The shapes in {name} depend on its values.")
    if needs := {name: cost.peak_memory_bytes for name, cost in steps.items() if cost.peak_memory_bytes}:
        name, size = max(needs.items(), key=lambda need: need[1])
        amount = f"{filesize.decimal(size)} of {capacity / 1e9:g} GB"
        detail = f"The largest step, {name}, needs an estimated {amount}."
        if size <= USABLE * capacity:
            yield Check("Memory", "passed", detail)
        else:
            fix = "Set trainer.accumulate=auto, or for another GPU trainer.gpu_memory_gb."
            yield Check("Memory", "warning" if USABLE * size <= capacity else "failed", f"{detail} {fix}")


def ladder_checks(plan: Plan, arms: list[GridRun], costs: Costs) -> Iterator[Check]:
    """Check that the rungs come cheapest first, by the FLOPs of training the baseline."""
    ladders: dict[str, dict[str, float]] = defaultdict(dict)
    for each in (each for each in arms if plan.ladder and each.planned.label == plan.baseline):
        stages = {one.stage.name: one.flops for one in trainings_of(each, costs, True).values()}
        ladders[each.run.group][each.settings.rung] = sum(stages.values())
    for flops in ladders.values():
        ratios = {rung: count / next(iter(flops.values())) for rung, count in flops.items()}
        listed = ", ".join(f"{rung} {ratio:.3g}" for rung, ratio in ratios.items())
        detail = f"The baseline's training FLOPs, over those of the first rung: {listed}."
        if any(map(math.isnan, ratios.values())):
            yield Check("Ladder", "unverified", "The task counts no FLOPs, so the rungs' order is as given.")
        elif list(ratios.values()) == sorted(ratios.values()):
            yield Check("Ladder", "passed", detail)
        else:
            yield Check("Ladder", "failed", f"{detail} List the rungs of plan.ladder cheapest first.")
