"""What makes two runs the same: config, code and data go in, and the names of their folders come out.

A run is a chain of stages, and a stage is reused if its hash is. That hash covers:

    settings   all but the exempt ones below, as the task has resolved them
    code       the source of each module of the user's that a setting names or that one of those imports,
               and the versions of installed packages (`user_code.py`). What was hashed is what runs
               (`snapshot.py`). The project's own code is measured, and not hashed
    data       its content, as `Task.data_identity` gives it, so that files may move
    the past   the hash of the stage before it, and any stored weights that it starts from
    revision   which of the behaviours that were measured under all of the above it has (`runs/revisions.py`)

A run's hash adds how its stages are chosen and tested. A folder whose record disagrees with the run that
asks for it is refused. Hashes do not change between releases (`store/migrations.py`), unless a stored result
was wrong (`corrections.py`).
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from ablations.config.keys import Values, as_typed, flatten, plain, without
from ablations.config.schema import HOOKS, Schema
from ablations.errors import InputError
from ablations.identity.hashing import canonical, fingerprint, readable
from ablations.identity.user_code import RunCode, code_identity, targets
from ablations.import_paths import in_harness
from ablations.store import migrations
from ablations.store.manifest import TEST, Manifest, difference, ledger_path, read_manifest
from ablations.store.records import read_record
from ablations.store.result import Fingerprints, Result, StageResult, read_state
from ablations.store.study import TRIALS_FOLDER

if TYPE_CHECKING:
    from ablations.task import Task
    from ablations.training.optimisers import Recipe

MOVE_AWAY = "Move it away, or add fresh=true."
SPEED_KEYS = ["accelerator", "devices", "nodes", "workers", "accumulate", "gpu_memory_gb"]
SPEED_KEYS += ["activation_checkpointing", "compile"]
# The settings that no hash covers -> the reason.
EXEMPT = {
    **dict.fromkeys(["out", "fresh", "stale", "parallel", "detach"], "it says where and when a run trains"),
    **dict.fromkeys(["wandb", *HOOKS, "trainer.log_every", "trainer.validations"], "it only watches"),
    "revisions": "each stage hashes its own",
    "trainer.checkpoint_every": "a resumed run equals an unbroken one",
    **{f"trainer.{key}": "it distributes or speeds up the same computation" for key in SPEED_KEYS},
    "evaluation.batch_size": "each sample is scored once, whatever its batch",
    "trainer.precision": "the precision that it comes to is hashed",
    "evaluation.val_samples": "it is hashed as `val_samples`",
    "evaluation.test_samples": "it is hashed for the run, and changes no stage",
    "plan": "it chooses runs and judges them. What chooses among learning rates is hashed for the run",
    "task.stages": "each stage hashes its name and the stage before it",
    **dict.fromkeys(["task._target_", "task.schema"], "a user's is hashed with its code"),
}


def exemptions(schema: Schema, values: Values, stage: str) -> dict[str, str]:
    """All settings that stay out of this stage's hash, each with the reason."""
    owners = {name: name for name in values["task"]["stages"]} | schema.stage_of
    found = {section: f"it is hashed for {owner}" for section, owner in owners.items() if owner != stage}
    found[f"{stage}.epochs"] = "the steps that it comes to are hashed"
    found[f"{schema.arm_key}._target_"] = "a built-in arm is hashed by its name, and any other by its path"
    if schema.fingerprinted and in_harness(values["data"]["_target_"]):
        keys = [f"data.{key}" for key in ("_target_", *schema.fingerprinted)]
        found |= dict.fromkeys(keys, "the data that it gives is hashed")
    return EXEMPT | found | schema.exempt


@dataclass(frozen=True)
class Stage:
    name: str
    recipe: "Recipe"
    identity: str
    folder: Path


def learning_rates(config: DictConfig, stage: str) -> list[float]:
    """Where `lr` is a list, a stage has one candidate for each of its values."""
    lrs = plain(config[stage].lr)
    return sorted(map(float, lrs if isinstance(lrs, list) else [lrs]))


class Identity:
    """The `folder` of a run, and all `stages` that it might train, whichever candidates win."""

    def __init__(
        self, config: DictConfig, schema: Schema, code: RunCode, task: "Task", chosen_by: Values
    ) -> None:
        """`chosen_by` tells, for each stage with several candidates, what chooses among them."""
        self.config, self.schema, self.code, self.task, self.chosen_by = config, schema, code, task, chosen_by
        self.out, self.name = Path(config.out), f"{readable(config.arm)}-seed{config.seed}"
        parts = [*task.stages, TEST]
        self.revisions = dict(zip(parts, config.get("revisions") or [0] * len(parts), strict=True))
        values = self.without_added(plain(task.config))
        self.settings = {stage: self.hashed_settings(values, stage) for stage in task.stages}
        self.name_folders(self.arm_identity() if code.operator else None)
        key = f"{schema.arm_key}._target_"
        if not code.operator and (target := flatten(values).get(key)) and self.must_hash(key, target):
            self.name_folders([code.arm or [target], None, []])
        stored = None if config.fresh else read_state(self.folder).result
        if stored and (reason := self.disagreement(stored)):
            raise InputError(f"{self.folder} holds another run: {reason}. {MOVE_AWAY}")

    def name_folders(self, operator: object) -> None:
        self.operator, self.stages = operator, list[Stage]()
        self.hashed = {name: self.hashed_besides_recipe(name) for name in self.task.stages}
        self.families: dict[str, str] = {}  # of each stage and the test: what one manifest serves
        layer: list = [None]
        for name in self.task.stages:
            common = {"seed": None, "earlier": list(self.families.values())}
            self.families[name] = self.stage_hash(name, self.task.recipe(name, 0), common)
            layer = [stage for earlier in layer for stage in self.candidates(name, earlier)]
            self.stages += layer
        test = {"test_samples": self.config.evaluation.test_samples, "tests": self.task.test_identity()}
        self.families[TEST] = fingerprint([self.families, test])
        test |= {"chosen_by": self.chosen_by, "revision": self.revisions[TEST] or None}
        identity = fingerprint(test | {"stages": [stage.identity for stage in layer]})
        self.folder = self.out / f"{self.name}-{identity}"

    def candidates(self, name: str, earlier: Stage | None) -> Iterator[Stage]:
        """The stage of this name after `earlier`, at each of its learning rates."""
        past = {"earlier": earlier and earlier.identity, "revision": self.revisions[name] or None}
        for lr in learning_rates(self.config, name):
            identity = self.stage_hash(name, recipe := self.task.recipe(name, lr), past)
            yield Stage(name, recipe, identity, self.out / "stages" / f"{name}-{self.name}-{identity}")

    def stage_hash(self, name: str, recipe: "Recipe", replaced: Values) -> str:
        section = self.settings[name][name] | asdict(recipe)
        return fingerprint(merged(self.hashed[name], {"recipe": section}) | replaced)

    def hashed_besides_recipe(self, name: str) -> Values:
        settings = without(self.settings[name], [name])
        data = flatten({"data": settings.pop("data")} if "data" in settings else {})
        derived = {
            "stage": name,
            "operator": self.operator,
            "code": self.other_code_identity(name),
            "corrections": sorted(self.task.corrections) or None,
            "precision": self.task.hardware.precision,
            "val_samples": self.config.evaluation.val_samples,
            "data": merged(data, self.task.data_identity(name)),
        }
        return merged(settings, derived, self.task.model_identity(name))

    def without_added(self, values: Values) -> Values:
        """The settings, less those that were added later and still have their old behaviour."""
        flat, added = flatten(values), {"trainer.deterministic": False} | self.schema.added
        return without(values, [key for key, old in added.items() if flat.get(key) == old])

    def hashed_settings(self, values: Values, stage: str) -> Values:
        """Every setting that is not exempt, nested as in the config."""
        settings, key = without(values, exemptions(self.schema, values, stage)), self.schema.arm_key
        if self.code.operator:  # `arm_identity` has all of its section
            return settings | {key: migrations.without_first_exemptions(values[key])}
        return {key: {}} | settings if key in values else settings

    def arm_identity(self) -> list[Any]:
        """The import paths, settings and code of a user's operator."""
        key = self.schema.arm_key
        options = self.without_added({key: plain(self.config.get(key))})[key]
        return [self.code.arm, json.dumps(options, sort_keys=True), code_identity(self.code.operator)]

    def other_code_identity(self, stage: str) -> Values | None:
        """The identity of all the user's code that is not the arm's."""
        code = self.code
        found = {
            key: [path, code.identities[path]] for key, path in code.by_key.items() if path not in code.arm
        }
        # A setting without a rule goes to that code as it is, and there null differs from a default.
        rules, settings = self.schema.all_rules(self.task.stages), flatten(self.settings[stage])
        nulls = sorted(key for key in settings.keys() - rules if settings[key] is None)
        return found | {"nulls": nulls} if found else None

    def must_hash(self, key: str, target: str) -> bool:
        """Whether a built-in operator's path must be hashed, as its arm's name may mean another in `out`."""
        if (stored := read_state(self.folder).result) and stored.config:
            return flatten(stored.config).get(key) != target
        unhashed = filter(migrations.hashed_no_target, stored_runs(self.out, self.name))
        if self.code.arm or any(flatten(one.config).get(key, target) != target for one in unhashed):
            return True
        for stage in self.stages:  # the run may have been moved away
            with suppress(InputError):
                record = read_record(stage.folder / "stage.json", StageResult)
                if migrations.is_of_unknown_arm(record, self.config.arm):
                    return True
        return False

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """What a run's record keeps of its code and data, to be compared with later."""
        data, corrections = self.task.data_fingerprint(), sorted(self.task.corrections)
        return replace(self.code.fingerprints, data=data, corrections=corrections)

    def disagreement(self, stored: Result, ignored: Iterable[str] = ()) -> str | None:
        """How a stored run differs from this one. What its record lacks cannot differ."""
        ours = {key: value for hashed in self.settings.values() for key, value in flatten(hashed).items()}
        # These have several spellings: learning rates in any order, and steps as epochs.
        spelled = {f"{stage}.{key}" for stage in self.task.stages for key in ("lr", "steps")}
        theirs = flatten(stored.config)
        for key, value in without(ours, {*spelled, *ignored}).items():
            if canonical(theirs.get(key, value)) != canonical(value):
                return f"{key} is {as_typed(theirs[key])} there, and {as_typed(value)} here"
        if stored.fingerprints.data not in ("", self.fingerprints.data):
            return "its data was another"
        return (edited := self.code.edited_since(stored)) and f"the code of {edited} was another"

    def manifest(self, part: str) -> Manifest | None:
        """That of a stage or of the test, as the launch has entered it in the ledger."""
        return read_manifest(ledger_path(self.out, self.families[part], self.revisions[part]))

    def refuse_other_manifest(self, folder: Path, part: str, stored: Manifest | None) -> None:
        """Refuse work that does not belong to its revision, as when it was copied from another `out`."""
        now = self.manifest(part) if stored and stored.family == self.families[part] else None
        if stored and now and (change := difference(stored, now)):
            raise InputError(f"{folder} was made before a change in {change}. {MOVE_AWAY}")

    def versions(self, seeds: Iterable[int], tuned: str) -> Iterator[Result]:
        """The stored runs and tuning trials of these seeds that have this run's settings, of any revision."""
        for out, seed in product([self.out, self.out / TRIALS_FOLDER], seeds):
            found = stored_runs(out, f"{readable(self.config.arm)}-seed{seed}")
            yield from (one for one in found if not self.disagreement(one, ["seed", tuned]))

    def why_new(self) -> str | None:
        """Why no stored run of this arm and seed serves, if its code is the reason."""
        code = self.code
        if self.operator and not code.arm:
            return f"Here, another operator was trained as {self.config.arm}"
        for stored in stored_runs(self.out, self.name) if code.by_key else ():
            named, then = flatten(stored.config) | dict(targets(stored.config)), stored.fingerprints
            if not (paths := [path for key, path in code.by_key.items() if named.get(key) == path]):
                continue
            if edited := code.edited_since(stored):
                return f"The code of {edited} has changed since {stored.folder.name}"
            for path in paths:
                if (
                    then.code
                    and path not in then.own_code
                    and code.fingerprints.own_code[path] != then.operator
                ):
                    return f"{stored.folder.name} does not record the code of {path}"
            made = then.corrections or ()
            if faults := [text for name, text in self.task.corrections.items() if name not in made]:
                return f"In {stored.folder.name}, {' and '.join(faults)}"
        return None


def merged(*parts: Values) -> Values:
    """Like `|`, but no part can hide another's value: where they differ, both stay."""
    found: Values = {}
    for part in parts:
        for key, value in part.items():
            if value is not None:
                found[key] = value if found.get(key, value) == value else [found[key], value]
    return found


def stored_runs(out: Path, name: str) -> Iterator[Result]:
    """The readable runs of one arm and seed."""
    for file in sorted(out.glob(f"{name}-*/result.json")):
        with suppress(OSError):
            if result := result_as_of(file.parent, file.stat().st_mtime_ns):
                yield result


@lru_cache(maxsize=1024)  # each point of a grid asks for the same records
def result_as_of(folder: Path, modified: int) -> Result | None:
    return read_state(folder).result
