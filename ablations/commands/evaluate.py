"""`arms-eval`: score a finished run again, on its own data or as its task allows."""

from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf

from ablations.commands.entry import command_line
from ablations.config.command_line import by_key
from ablations.config.keys import is_under, plain, read_only
from ablations.config.mistakes import misplaced, refuse_additions
from ablations.config.rules import check_values
from ablations.config.schema import Schema, Values, find_schema
from ablations.config.settings import make_paths_absolute, refuse_missing, restore_typed_paths
from ablations.errors import InputError
from ablations.store.folders import check_writable
from ablations.store.result import Result, read_result


def main() -> None:
    with command_line("eval") as line:
        line.hand_to_hydra(evaluate)


def evaluate(composed: DictConfig, hydra: DictConfig, loader: ConfigLoader) -> None:
    if OmegaConf.is_missing(composed, "run") or not composed.run:
        raise InputError("Name the run to score: run=DIR, the folder that holds its result.json.")
    request, typed = plain(composed), by_key(hydra.overrides.task)
    refuse_missing(request)
    result = finished_result(Path(str(request["run"])).expanduser().absolute())
    schema = find_schema(result.config["task"])
    rules = schema.all_rules(stages=()) | schema.eval_rules
    refuse_additions(hydra.overrides.task, rules, loader)
    for key in typed:
        if not is_under(key, ["run", "out", "trainer", "data", *schema.eval_rules]):
            raise InputError(f"{key} does not apply to scoring a {result.task} run. Leave it out.")

    options = {key: request.get(key) for key in schema.eval_rules}
    changed = {"trainer": result.config["trainer"] | request["trainer"] | {"nodes": 1}}
    if data := requested_data(result, schema, request["data"], typed, loader):
        changed["data"] = data
    restore_typed_paths(changed, rules, typed)
    check_values(changed | options, rules, schema.open_sections)
    make_paths_absolute(changed, rules)
    out = Path(str(request["out"] or result.folder / "eval")).expanduser().absolute()
    check_writable(out)

    from ablations.runs.rescoring import rescore
    from ablations.task import forget_files

    forget_files()
    rescore(result, read_only(result.config | changed), options, "_target_" in request["data"], out)


def requested_data(
    result: Result, schema: Schema, given: Values, typed: dict[str, str], loader: ConfigLoader
) -> Values:
    """The data settings to score on.

    `data=...` names other data, and paths alone say where the run's has moved.
    """
    own = result.config.get("data", {})
    named = {key.removeprefix("data.") for key in typed if key.startswith("data.")}
    if "_target_" not in given:
        if foreign := sorted(named - own.keys()):
            raise misplaced(f"data.{foreign[0]}", loader)
        return own | {key: given[key] for key in named}
    if schema.other_data is None:
        raise InputError(
            f"A {result.task} run is scored on its own data, so leave out data=... "
            "If its files have moved, set their path alone."
        )
    return schema.other_data(own, given, named)


def finished_result(run: Path) -> Result:
    if (result := read_result(run)) is None:
        inside = sorted(path.parent for path in run.glob("*/result.json"))
        hint = f", such as run={inside[0]}" if inside else ""
        raise InputError(f"run={run} holds no result.json. Name the folder of one run{hint}.")
    if result.status != "finished" or not result.config:
        raise InputError(f"run={run} has status {result.status}, and no model to score. Train it to its end.")
    return result
