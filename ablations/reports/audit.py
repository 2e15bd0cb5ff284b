"""The audit: whether the comparison was fair, judged from what the runs recorded."""

from ablations.console import counted, listing
from ablations.reports.findings import Comparison, Finding
from ablations.reports.wording import name_seeds
from ablations.store.result import Result
from ablations.store.study import Check, Study
from ablations.studies.gate import FAILURES, audit, confounds

PASSES = {
    "Data": "saw the same data",
    "Start": "started from the same shared weights",
    "Batches": "saw the same batches",
    "Code": "were made by code that behaved as it did at the study's launch",
}


def compared_in_part(ours: Result, theirs: Result) -> bool:
    """Whether some stage of a pair has no digest of all its batches that the other run shares."""
    shared = ours.fingerprints.consumed.keys() & theirs.fingerprints.consumed.keys()
    return len(shared) != max(len(ours.stages), len(theirs.stages), 1)


def verify_pairs(study: Study, name: str, comparisons: list[Comparison]) -> Check:
    answers: list[bool | None] = []
    culprits, confounded, partly = [], False, 0
    for one in comparisons:
        ours, theirs = one.arm.results, one.baseline.results
        answers += (by_seed := audit(name, ours, theirs)).values()
        partly += sum(compared_in_part(ours[seed], theirs[seed]) for seed in by_seed)
        if seeds := [seed for seed, answer in by_seed.items() if answer is False]:
            culprits.append(f"{one.arm.label}{one.finding.where} ({name_seeds(seeds)})")
            confounded |= bool(confounds(study, name, ours, theirs))
    total = counted(len(answers), "pair")
    if not answers:
        return Check(name, "not applicable", "No pair has finished.")
    if culprits:
        detail = f"{answers.count(False):,} of {total} {FAILURES[name]}: {listing(culprits)}."
        return Check(name, "failed" if confounded else "varies by plan", detail)
    if unknown := answers.count(None):
        return Check(name, "unverified", f"{unknown:,} of {total} recorded nothing that compares.")
    detail = f"{len(answers):,} of {total} {PASSES[name]}."
    if name == "Batches" and partly:
        detail += f" For {partly:,}, of unequal length or partly recorded, only two batches were compared."
    return Check(name, "passed", detail)


def verify_hardware(study: Study, findings: list[Finding]) -> Check:
    if not any("step_seconds" in finding.costs for finding in findings):
        return Check("Hardware", "not applicable", "No run was timed.")
    if cause := next((finding.untimed for finding in findings if finding.untimed), ""):
        return Check("Hardware", "failed", f"The arms are not compared by time, since {cause}.")
    if study.step_times:
        return Check("Hardware", "passed", "The arms were timed together, in turns.")
    if all(run.result.provenance.hardware for finding in findings for run in finding.finished):
        return Check("Hardware", "passed", "The arms trained in turns, on the same hardware.")
    return Check("Hardware", "unverified", "Some timed runs did not record their hardware.")


def verify(study: Study, findings: list[Finding]) -> list[Check]:
    comparisons = [one for finding in findings for one in finding.comparisons.values()]
    return [*(verify_pairs(study, name, comparisons) for name in PASSES), verify_hardware(study, findings)]
