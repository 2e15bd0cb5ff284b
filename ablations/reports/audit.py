"""Was the comparison fair? Evidence from what the runs recorded."""

from collections.abc import Callable, Iterable, Iterator

from ablations.reports.findings import Arm, Comparison, Finding, distinct
from ablations.reports.wording import counted, listing, name_seeds
from ablations.store.result import Fingerprints
from ablations.store.study import Check, Outcome, Study
from ablations.studies.pairing import same_data

UNSTEADY = 1.3  # the slowest seed's step over the fastest's
SHORTEST_TIMED_SECONDS = 10  # start-up blurs the step time of a shorter run


def same_initial_weights(first: Fingerprints, second: Fingerprints) -> bool | None:
    ours, theirs = first.initial_weights, second.initial_weights
    shared = ours.keys() & theirs.keys()
    return all(ours[name] == theirs[name] for name in shared) if shared else None


def same_batches(first: Fingerprints, second: Fingerprints) -> bool | None:
    """Whether two runs had the same batches: the first two, and all those of stages of equal length."""
    if any(
        first.consumed[stage] != second.consumed[stage] for stage in first.consumed.keys() & second.consumed
    ):
        return False
    return first.batches == second.batches if first.batches and second.batches else None


def compared_in_full(comparison: Comparison) -> Iterator[bool]:
    for ours, theirs in comparison.finished_pairs.values():
        stages = (run.result.fingerprints.consumed.keys() for run in (ours, theirs))
        yield len(set.intersection(*map(set, stages))) == max(
            len(ours.result.stages), len(theirs.result.stages), 1
        )


def same_code(first: Fingerprints, second: Fingerprints) -> bool | None:
    if any(second.own_code.get(path, digest) != digest for path, digest in first.own_code.items()):
        return False  # a path that one run alone names is a difference by design
    # Two runs that each saw two versions need not have changed over at the same step.
    return len({*first.code, *second.code}) == 1 if first.code and second.code else None


# Each test answers None where the runs did not record enough to tell.
TESTS: dict[str, tuple[Callable[[Fingerprints, Fingerprints], bool | None], str, str]] = {
    "Data": (same_data, "saw the same data", "saw different data and are left out"),
    "Start": (same_initial_weights, "started from the same shared weights", "started from different weights"),
    "Batches": (same_batches, "saw the same batches", "saw different batches"),
    "Code": (same_code, "were made by the same code", "were made by different code"),
}


def arm_name(arm: Arm, group: str) -> str:
    return f"{arm.label} on {group}" if group else arm.label


def verify_pairs(name: str, findings: list[Finding], varies_by_plan: bool) -> Check:
    test, agreed, differed = TESTS[name]
    answers: list[bool | None] = []
    culprits = []
    comparisons = [(finding.heading, one) for finding in findings for one in finding.comparisons.values()]
    for heading, comparison in comparisons:
        by_seed = {seed: test(*pair) for seed, pair in comparison.fingerprints.items()}
        answers += by_seed.values()
        if seeds := [seed for seed, answer in by_seed.items() if answer is False]:
            culprits.append(f"{arm_name(comparison.arm, heading)} ({name_seeds(seeds)})")
    total = counted(len(answers), "pair")
    if not answers:
        return Check(name, "not applicable", "No pair has finished.")
    if culprits:
        outcome: Outcome = "varies by plan" if varies_by_plan else "warning" if name == "Code" else "failed"
        return Check(name, outcome, f"{answers.count(False):,} of {total} {differed}: {listing(culprits)}.")
    if None in answers:
        return Check(name, "unverified", f"{answers.count(None):,} of {total} recorded nothing to compare.")
    detail = f"{len(answers):,} of {total} {agreed}."
    if name == "Batches" and (
        partly := [full for _, one in comparisons for full in compared_in_full(one)].count(False)
    ):
        detail += f" For {partly:,}, of unequal length or partly recorded, only two batches were compared."
    return Check(name, "passed", detail)


def unsteady(arm: Arm) -> bool:
    """Whether an arm's step times show a changing load. All its seeds do the same work."""
    costs = [run.costs for run in arm.finished.values() if "step_seconds" in run.costs]
    steps = [own["step_seconds"] for own in costs if own.get("train_seconds", 0) >= SHORTEST_TIMED_SECONDS]
    return bool(steps) and max(steps) > UNSTEADY * min(steps)


def machines_of(arms: Iterable[Arm]) -> list[str]:
    runs = (run for arm in arms for run in arm.finished.values() if "step_seconds" in run.costs)
    return distinct(run.environment.get("Hardware", "") for run in runs)


def times_compare(arms: list[Arm]) -> bool:
    return len(set(machines_of(arms)) - {""}) < 2 and not any(map(unsteady, arms))


def verify_hardware(findings: list[Finding]) -> Check:
    timed = [  # the rungs of a ladder are compared with each other too
        machines_of(arm for finding in findings if finding.question.by == by for arm in finding.arms)
        for by in distinct(finding.question.by for finding in findings)
    ]
    for machines in timed:
        if len(known := [f"({machine})" for machine in machines if machine]) > 1:
            detail = f"Costs were timed on different hardware, so times do not compare: {listing(known)}."
            return Check("Hardware", "warning", detail)
    for finding in findings:  # a run is reused whichever back end trained it
        backends = [run.result.backend for arm in finding.arms for run in arm.finished.values()]
        if len(named := distinct(filter(None, backends))) > 1:
            detail = f"The sparse kernel ran on {listing(named)}, so times compare back ends as well as arms."
            return Check("Hardware", "warning", detail)
    if arms := [arm_name(arm, f.heading) for f in findings for arm in f.arms if unsteady(arm)]:
        detail = (
            f"Step times vary by over {UNSTEADY - 1:.0%} among the seeds of {listing(arms)}. "
            "The machine's load changed, so times do not compare; scores are not affected."
        )
        return Check("Hardware", "warning", detail)
    if not any(timed):
        return Check("Hardware", "not applicable", "No run was timed.")
    if any("" in machines for machines in timed):
        return Check("Hardware", "unverified", "Some timed runs did not record their hardware.")
    return Check("Hardware", "passed", "The arms were timed on the same hardware.")


def verify(study: Study, findings: list[Finding]) -> list[Check]:
    excused = ("varies by plan", "warning")  # a warning before the study is a caution already
    expected = {check.name for check in study.checks if check.outcome in excused} & {"Start", "Batches"}
    return [*(verify_pairs(name, findings, name in expected) for name in TESTS), verify_hardware(findings)]
