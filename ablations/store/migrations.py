"""All that opens what earlier releases stored: one upgrade on reading, and one form for hashing.

    0.1.0  commit 544ef6f, and commit 6d7b62c, which added users' own operators and tasks
    0.2.0  commit 6b1ca2e

`tests/stored/` has files that each of the three wrote. An encoder opens without the harness, so its formats
are in `models/spectral/checkpoints.py`.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablations.config.keys import Values, flatten, without
from ablations.config.schema import built_in_schemas
from ablations.import_paths import moved

if TYPE_CHECKING:
    from ablations.store.result import Result, StageResult
    from ablations.store.study import Study

# By the file's name. Any other has format 1.
FORMATS = {
    "result.json": 2,  # `models` and `kernels` are a user's packages, and no longer ours
    "resume.ckpt": 2,  # one `history`
}
CODE_KEYS = ("_target_", "schema", "module", "select")
ARMS_OF_0_1_0 = ("less", "full", "additive", "sparse", "window", "ltm", "random", "dense")
# Today's spelling of an import -> that of 0.2.0, which hashes keep.
HASHED_SPELLINGS = {
    r"(?<![\w./])ablations\.(?=(models|kernels)\b)": "",
    r"\bablations\.tasks\.": "ablations.",
    r"\bfrom ablations (?=import (models|kernels)\b)": "",
}


def format_of(path: Path) -> int:
    return FORMATS.get(path.name, 1)


def upgraded(path: Path, version: int, record: Any) -> Any:
    """A record as it was read, in today's format."""
    match path.name, version:
        case "result.json", 1:
            return with_paths_moved(with_training_flops(record))
        case "resume.ckpt", 1:
            return record | {"history": record["history"] | record.get("later_history", {})}
        case "study.json", 1:
            return with_glossary_and_factors(record)
    return record


def with_paths_moved(result: "Result") -> "Result":
    own_code = result.fingerprints.own_code

    def in_settings(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: in_settings(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [in_settings(item) for item in value]
        return moved(value) if isinstance(value, str) and (key in CODE_KEYS or value in own_code) else value

    fingerprints = replace(result.fingerprints, own_code={moved(path): old for path, old in own_code.items()})
    return replace(result, config=in_settings(result.config), fingerprints=fingerprints)


def with_training_flops(result: "Result") -> "Result":
    """0.1.0 recorded no total, but that of a single stage follows from the rest."""
    if "flops" not in result.costs or len(result.stages) != 1:
        return result
    (stage,) = result.stages
    samples = stage.steps * flatten(result.config).get(f"{stage.name}.batch_size", 0)
    total = {"train_flops": samples * result.costs["flops"]} if samples else {}
    return replace(result, costs=total | result.costs)


def with_glossary_and_factors(study: "Study") -> "Study":
    """0.1.0 had only the built-in tasks' words, and told an arm's overrides only in its label."""

    def factors_in(label: str) -> dict[str, str]:
        return {
            next((key for key in study.plan.varies if f".{key}".endswith(f".{leaf}")), leaf): value
            for leaf, value in re.findall(r" (\S+?)=(.*?)(?= \S+=|$)", label)
        }

    if not study.glossary.measures:
        study = replace(study, glossary=reduce(or_, (one.glossary for one in built_in_schemas().values())))
    return replace(study, factors=study.factors or {run.label: factors_in(run.label) for run in study.runs})


def unstored_warnings(results: Iterable["Result"]) -> list[str]:
    """The warnings of the built-in tasks, which a study of 0.1.0 did not store."""
    schemas = built_in_schemas()
    known = [one for one in results if one.config and one.task in schemas]
    return list(dict.fromkeys(text for one in known for text in schemas[one.task].cautions(one.config)))


def settings_as_trained(result: "Result") -> Values:
    """The changes with which a stored model is built again. 0.1.0 gave a mixer fewer arguments."""
    is_mixer = flatten(result.config).get("attn._target_") == "ablations.models.attention.mixer.Mixer"
    return {"attn.interface": 1} if is_mixer and result.fingerprints.corrections is None else {}


def unused_settings(result: "Result") -> list[str]:
    """The keys and sections that a run ignores. Up to 0.2.0, only its arm's own settings tell."""
    flat = flatten(result.config)
    if (recorded := flat.get("plan.unused")) is not None:
        return recorded
    unused = ["fusion_init_scale"] * ("attn.fusion_init_scale" not in flat)
    if not flat.keys() & {"attn.topk", "memory.topk"}:
        return [*unused, "ltm"]
    return unused + ["ltm.select"] * str(flat.get("memory._target_")).endswith(".RandomMemory")


def earlier_shared_folder(study: Path) -> Path | None:
    """Where a study of 6d7b62c keeps the state of its shared stages: beside SLURM's logs."""
    return study / "slurm" if (study / "slurm/shared.json").exists() else None


def has_earlier_marker(folder: Path, run_id: str, settings: Values, recorded: Values) -> bool:
    """Whether 544ef6f logged the run as `settings` ask. Its markers stand for the `recorded` destination."""
    as_recorded = all(settings[key] == recorded.get(key) for key in ("entity", "project"))
    return as_recorded and (folder / f"{run_id}.{settings['mode']}-complete").exists()


def as_hashed(text: str) -> str:
    """A setting or a source file with our import paths as 0.2.0 had them, so that no hash changes."""
    if "ablations" in text:
        text = re.sub(r"\b(import ablations\.(models|kernels)) as \2\b", r"\1", text)
        for today, hashed in HASHED_SPELLINGS.items():
            text = re.sub(today, hashed, text)
    return text


def without_first_exemptions(settings: Any) -> Any:
    """Settings as 0.1.0 hashed them: without keys of these three names, at any depth."""
    dropped = ("_target_", "backend", "epochs")
    return json.loads(json.dumps(settings), object_hook=lambda part: without(part, dropped))


def hashed_no_target(result: "Result") -> bool:
    """Whether 544ef6f stored the run, which hashed an arm by its name alone. It had no `parallel`."""
    return "parallel" not in result.config


def is_of_unknown_arm(stage: "StageResult", arm: str) -> bool:
    """Whether 544ef6f trained the stage, under a name that it did not ship. It recorded no `consumed`."""
    return arm not in ARMS_OF_0_1_0 and stage.status == "finished" and not stage.consumed
