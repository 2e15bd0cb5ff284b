"""Find the revision of each stage: the first in `<out>/manifests/` whose manifest is today's, or a new one.

A stale run is neither reused nor moved, so undoing an edit finds it again.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from ablations.config.keys import flatten
from ablations.console import printable, say
from ablations.errors import InputError
from ablations.runs.measuring import MEASURED, SKETCHES, manifests_of
from ablations.runs.run import Run
from ablations.store.manifest import TEST, Manifest, difference, enter_manifest, ledger_path, read_manifest
from ablations.store.result import read_progress, read_state

MAX_UNASKED_HOURS = 1


def revision_of(run: Run, now: Manifest) -> tuple[int, str | None]:
    """Its number and, if it is new, what differs from the revision before."""
    number, change = 0, None
    while stored := read_manifest(ledger_path(run.out, now.family, number)):
        if not (change := difference(stored, now)):
            break
        number += 1
    return number, change


def revisions(run: Run) -> dict[str, list[int]]:
    """The change to a run's config that puts it at today's revisions, if it needs one."""
    numbers = [revision_of(run, manifest)[0] for manifest in manifests_of(run).values()]
    return {} if numbers == list(run.identity.revisions.values()) else {"revisions": numbers}


def announce_stale(runs: Collection[Run], tune_seeds: Collection[int] = ()) -> None:
    """Measure a command's runs, say what has changed, and stop if that makes much work stale."""
    MEASURED.clear()
    SKETCHES.clear()
    changes, seconds = dict[str, None](), dict[tuple, float]()
    for run in runs:
        # The ledger may lack a stored run, as after a copy into another `out`.
        if not ledger_path(run.out, run.identity.families[TEST], 0).exists():
            stored = read_state(run.folder).result
            for manifest in stored.fingerprints.manifests.values() if stored else ():
                enter_manifest(run.out, manifest, 0)
        manifests = manifests_of(run)
        for index, manifest in enumerate(manifests.values()):
            if change := revision_of(run, manifest)[1]:
                changes[f"{run.config.arm}: a change in {change} makes the stored runs stale."] = None
                seconds.update(stale_work(run, list(manifests)[index:], tune_seeds))
                break
    hours = sum(seconds.values()) / 3600
    if hours > MAX_UNASKED_HOURS and next(iter(runs)).config.get("stale") != "retrain":
        raise InputError(
            f"{printable(next(iter(changes)))}\nThe stale work took {hours:.1f} hours. "
            "Undo the change, or add stale=retrain to train new runs beside the old."
        )
    for change in changes:
        say(printable(f"{change} New ones go beside them."))


def stale_work(run: Run, parts: list[str], tune_seeds: Collection[int]) -> Iterator[tuple[tuple, float]]:
    """The seconds that these stages took in the stored versions of a run, and in its tuning trials."""
    tuned, families = run.config.plan.tune or "", run.identity.families
    for stored in run.identity.versions([run.config.seed, *tune_seeds], tuned):
        trial = stored.seed, str(flatten(stored.config).get(tuned))
        for stage in (stage for stage in stored.stages if stage.name in parts):
            recipes = {(one.recipe.steps, one.recipe.lr) for one in run.stages if one.name == stage.name}
            if (stage.steps, stage.lr) in recipes or tuned.startswith(f"{stage.name}."):
                key = families[stage.name], *trial, stage.steps
                yield key, stage.seconds * max(len(stage.candidates), 1)
        with suppress(InputError):
            if not stored.stages and parts[1:] and (progress := read_progress(stored.folder)):
                yield (stored.folder,), progress.seconds or 0


def enter(run: Run) -> None:
    """Write a run's new manifests into the ledger, from which its job reads them."""
    for part, manifest in manifests_of(run).items():
        if change := difference(enter_manifest(run.out, manifest, run.identity.revisions[part]), manifest):
            raise InputError(f"Another command has just launched with a change in {change}. Repeat this one.")
