"""Was the comparison fair? Evidence from what the runs recorded."""

from collections.abc import Iterator

from ablations.reports.findings import Arm, Comparison, Finding
from ablations.reports.wording import counted, listing, name_seeds
from ablations.store.study import Check, Study
from ablations.studies.gate import FAILURES, audit, confounds

PASSES = {
    "Data": "saw the same data",
    "Start": "started from the same shared weights",
    "Batches": "saw the same batches",
    "Code": "were made by code that behaved as it did at the study's launch",
}


def compared_in_full(comparison: Comparison) -> Iterator[bool]:
    for ours, theirs in comparison.finished_pairs.values():
        stages = (run.result.fingerprints.consumed.keys() for run in (ours, theirs))
        yield len(set.intersection(*map(set, stages))) == max(
            len(ours.result.stages), len(theirs.result.stages), 1
        )


def arm_name(arm: Arm, group: str) -> str:
    return f"{arm.label} on {group}" if group else arm.label


def verify_pairs(study: Study, name: str, findings: list[Finding]) -> Check:
    answers: list[bool | None] = []
    culprits, confounded = [], False
    comparisons = [(finding.heading, one) for finding in findings for one in finding.comparisons.values()]
    for heading, comparison in comparisons:
        arms = comparison.arm.results, comparison.baseline.results
        answers += (by_seed := audit(name, *arms)).values()
        if seeds := [seed for seed, answer in by_seed.items() if answer is False]:
            culprits.append(f"{arm_name(comparison.arm, heading)} ({name_seeds(seeds)})")
            confounded |= bool(confounds(study, name, *arms))
    total = counted(len(answers), "pair")
    if not answers:
        return Check(name, "not applicable", "No pair has finished.")
    if culprits:
        detail = f"{answers.count(False):,} of {total} {FAILURES[name]}: {listing(culprits)}."
        return Check(name, "failed" if confounded else "varies by plan", detail)
    if None in answers:
        return Check(
            name, "unverified", f"{answers.count(None):,} of {total} recorded nothing that compares."
        )
    detail = f"{len(answers):,} of {total} {PASSES[name]}."
    if name == "Batches" and (
        partly := [full for _, one in comparisons for full in compared_in_full(one)].count(False)
    ):
        detail += f" For {partly:,}, of unequal length or partly recorded, only two batches were compared."
    return Check(name, "passed", detail)


def verify_hardware(study: Study, findings: list[Finding]) -> Check:
    if not any("step_seconds" in run.costs for finding in findings for run in finding.finished):
        return Check("Hardware", "not applicable", "No run was timed.")
    if cause := next((finding.untimed for finding in findings if finding.untimed), ""):
        return Check("Hardware", "failed", f"No front, multiplier or choice goes by time, since {cause}.")
    if study.step_times:
        return Check("Hardware", "passed", "The arms were timed together, in turns.")
    if all(run.result.provenance.hardware for finding in findings for run in finding.finished):
        return Check("Hardware", "passed", "The arms trained in turns, on the same hardware.")
    return Check("Hardware", "unverified", "Some timed runs did not record their hardware.")


def verify(study: Study, findings: list[Finding]) -> list[Check]:
    return [*(verify_pairs(study, name, findings) for name in PASSES), verify_hardware(study, findings)]
