"""`arms-eval`: score a finished run or study again, on its own data or as its task allows."""

import argparse
import copy
import math
import shlex
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf

from ablations.commands.entry import command_line
from ablations.config.command_line import by_key, command, key_of, parse_value
from ablations.config.keys import Values, is_under, plain
from ablations.config.mistakes import misplaced, refuse_additions
from ablations.config.rules import check_values
from ablations.config.schema import Schema, find_schema
from ablations.config.settings import make_paths_absolute, refuse_missing, restore_typed_paths
from ablations.errors import InputError
from ablations.identity.sources import find
from ablations.launchers.worker import import_training
from ablations.store.folders import check_writable
from ablations.store.migrations import unused_settings
from ablations.store.result import USER_CODE, Result, read_result
from ablations.store.study import Question, Study, find_study
from ablations.studies.axes import parse_axes
from ablations.studies.pairing import finished, read_runs
from ablations.studies.rescored import Variant, folder_name, rescored, study_of_one

LTM_KEYS = ("ltm.topk", "ltm.tile", "ltm.select")  # they change no weight, so a trained model can take others
OF_TRAINING = ("ltm", "own", "attn", "memory", "model")
NO_CHANGE = ("run", "out", "trainer")
MAX_VARIANTS = 64


def main() -> None:
    with command_line("eval") as line:
        words = [word for word in line.overrides if is_under(key_of(word), OF_TRAINING)]
        variants = ltm_variants(words, line.loader, line.flags.multirun)
        flags = argparse.Namespace(**vars(line.flags) | {"multirun": line.flags.multirun and not words})
        rest = replace(line, overrides=[word for word in line.overrides if word not in words], flags=flags)
        rest.hand_to_hydra(partial(evaluate, variants, words))


def ltm_variants(words: list[str], loader: ConfigLoader, multirun: bool) -> list[Variant]:
    """Each combination of the typed values."""
    for key in (key_of(word) for word in words if key_of(word) not in LTM_KEYS):
        hint = " For a further test set, name it in own.tests when training." * key.startswith("own.")
        raise InputError(f"{key} is fixed by the trained run. Only {', '.join(LTM_KEYS)} can change.{hint}")
    values = {}
    for axis in parse_axes([word.lstrip("+") for word in words], loader):
        values[axis.key] = list(map(parse_value, dict.fromkeys(axis.values)))
        if len(values[axis.key]) > 1 and not multirun:
            raise InputError(f"{axis.key} has several values. Add -m to compare them.")
    if math.prod(map(len, values.values())) > MAX_VARIANTS:
        raise InputError(f"These are more than {MAX_VARIANTS} settings to score with. Give fewer values.")
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def evaluate(
    variants: list[Variant], words: list[str], composed: DictConfig, hydra: DictConfig, loader: ConfigLoader
) -> None:
    if OmegaConf.is_missing(composed, "run") or not composed.run:
        raise InputError("Name the run or the study to score: run=DIR.")
    request, overrides = plain(composed), list(hydra.overrides.task)
    refuse_missing(request)
    source = run_or_study(Path(str(request["run"])).expanduser().absolute())
    results = [source] if isinstance(source, Result) else list(finished(read_runs(source)).values())
    if not results:
        raise InputError(f"No run of {source.folder} has finished, so there is no model to score.")
    for key in variants[0]:
        if not any(key in used_by(result, variants[0]) for result in results):
            arms = " or ".join(dict.fromkeys(result.arm for result in results))
            raise InputError(f"{arms} does not use {key}, so it would change no score. Leave it out.")
    config_for = partial(scoring_config, request, overrides, loader)
    for result, variant in product({one.arm: one for one in results}.values(), variants):
        config_for(result, used_by(result, variant))  # so that a mistake is answered before any scoring
    out = Path(str(request["out"] or source.folder / "eval")).expanduser().absolute()
    check_writable(out)
    import_training()

    from ablations.reports import write_report
    from ablations.runs.rescoring import Rescoring
    from ablations.task import forget_files

    forget_files()
    if isinstance(source, Result):
        if len(variants) == 1:
            return Rescoring(source, config_for(source, variants[0]), request).report(out)
        source = as_study(source)
    if request["trainer"]["devices"] != 1:
        raise InputError("Several runs are scored in turn, on one device. Leave out trainer.devices.")

    def score(result: Result, variant: Variant, folder: Path) -> Result:
        return Rescoring(result, config_for(result, variant), request).score(folder)

    asked = {key: text for key, text in by_key([*overrides, *words]).items() if not is_under(key, NO_CHANGE)}
    line = command("arms-eval", *["-m"] * (len(variants) > 1), *overrides, *words)
    write_report(rescored(source, variants, used_by, score, out / folder_name(asked), line))


def used_by(result: Result, variant: Variant) -> Variant:
    unused = unused_settings(result) if "ltm" in result.config else ["ltm"]
    return {key: value for key, value in variant.items() if not is_under(key, unused)}


def as_study(result: Result) -> Study:
    glossary, metric = find_schema(result.config["task"]).glossary, result.config["plan"]["metric"]
    measure = glossary.measure(metric)
    assert measure is not None  # or the run would have been refused
    question = Question("", metric, result.config["plan"]["direction"] or measure.direction, measure.margin)
    return replace(study_of_one(result, question), glossary=glossary, cautions=[])


def scoring_config(
    request: Values, overrides: list[str], loader: ConfigLoader, result: Result, variant: Variant
) -> Values:
    """A run's stored config, with the request's hardware and data and the variant's settings."""
    refuse_absent_code(result)
    schema, typed = find_schema(result.config["task"]), by_key(overrides)
    rules = schema.all_rules(stages=()) | schema.eval_rules
    refuse_additions(overrides, rules, loader)
    for key in typed:
        if not is_under(key, [*NO_CHANGE, "data", *schema.eval_rules]):
            raise InputError(f"{key} does not apply to scoring a {result.task} run. Leave it out.")

    changed = {"trainer": result.config["trainer"] | request["trainer"] | {"nodes": 1}}
    if data := requested_data(result, schema, request["data"], typed, loader):
        changed["data"] = data
    restore_typed_paths(changed, rules, typed)
    options = {key: request.get(key) for key in schema.eval_rules}
    check_values(changed | options | dict(variant), rules, schema.open_sections)
    make_paths_absolute(changed, rules)
    config = copy.deepcopy(result.config | changed)
    for key, value in variant.items():  # the arm's section repeats the settings of `ltm`, so both change
        name, arm = key.removeprefix("ltm."), config[schema.arm_key]
        if name not in arm and name != "select":
            raise InputError(f"This arm takes {key} under another name, so it cannot change after training.")
        config["ltm"][name] = arm[name] = value
    if variant:
        schema.settle(copy.deepcopy(config), ())  # it refuses a tile that does not suit the model
    return config


def refuse_absent_code(result: Result) -> None:
    """A run's copy of the user's code may be a stranger's, so it runs only when asked for."""
    kept = result.folder / USER_CODE
    named = {path.partition(".")[0].partition(":")[0] for path in result.fingerprints.own_code}
    names = {path.name.partition(".")[0] for path in kept.glob("[!._]*")} & named - {"ablations"}
    if absent := sorted(name for name in names if not find(name, {})):
        raise InputError(
            f"The run needs the module {absent[0]}, which is not here. {kept}/ has a copy. If you trust it:\n"
            f"PYTHONPATH={shlex.quote(str(kept))} {command('arms-eval', f'run={result.folder}')}"
        )


def requested_data(
    result: Result, schema: Schema, given: Values, typed: dict[str, str], loader: ConfigLoader
) -> Values:
    """The data to score on: `data=...` names other data, and paths alone say where the run's has moved."""
    stored = result.config.get("data", {})
    named = {key.removeprefix("data.") for key in typed if key.startswith("data.")}
    if "_target_" not in given:
        if foreign := sorted(named - stored.keys()):
            raise misplaced(f"data.{foreign[0]}", loader)
        return stored | {key: given[key] for key in named}
    if schema.other_data is None:
        raise InputError(
            f"A {result.task} run is scored on its own data, so leave out data=... "
            "If its files have moved, set their path alone."
        )
    return schema.other_data(stored, given, named)


def run_or_study(folder: Path) -> Result | Study:
    if (result := read_result(folder)) is None:
        inside = sorted(path.parent for path in folder.glob("*/result.json"))
        named = (folder.parent / "studies" / folder.name).is_dir()
        if named or (folder / "study.json").exists() or any(folder.glob("studies/*/study.json")):
            return find_study(folder)
        hint = f", such as run={inside[0]}" if inside else ""
        raise InputError(f"run={folder} holds no result.json. Name the folder of a run or a study{hint}.")
    if result.status != "finished" or not result.config:
        raise InputError(f"run={folder} has status {result.status}, and no model to score. Finish it first.")
    return result
