"""Score a finished run again, on whatever its task makes of the request."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ablations.config.keys import plain, with_values
from ablations.config.schema import Values
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.agreement import changed_code
from ablations.identity.hashing import fingerprint, readable
from ablations.identity.own_code import RunCode
from ablations.runs.display import default_style, show_scores
from ablations.runs.provenance import OWN_CODE
from ablations.runs.runner import trained_module
from ablations.store.migrations import settings_as_trained
from ablations.store.records import read_record, write_record
from ablations.store.result import Result, Scores
from ablations.task import task_class
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import local_hardware
from ablations.training.randomness import importing
from ablations.training.ranks import Ranks
from ablations.training.signals import StopFlag


@dataclass(frozen=True)
class StoredScores:
    """The contents of `scores.json`."""

    run: str
    request: dict[str, Any]
    metrics: Scores


def rescore(result: Result, config: DictConfig, options: Values, other_data: bool, out: Path) -> None:
    run, kind, hardware = result.folder, task_class(config), local_hardware(config.trainer)
    with importing():
        now = RunCode.of(config).fingerprints()
    as_trained = with_values(config, settings_as_trained(result))
    evaluation = kind.evaluation(kind, as_trained, hardware, result, options)
    task, changes = evaluation.task, evaluation.changes
    if evaluation.data_fingerprint != result.fingerprints.data and not other_data:
        other = " To score it as other data, add its kind: data=..." if kind.schema.other_data else ""
        raise InputError(
            f"The data has changed since {run} was trained, or is now read otherwise (docs/files.md), so its "
            f"split no longer holds. Restore it, or train again.{other}"
        )
    if edited := changed_code(result, now):
        kept = f" The code that trained it is in {run / OWN_CODE}." if (run / OWN_CODE).exists() else ""
        say(f"The code of {edited[0]} has changed, so these are not the run's own scores.{kept}", "yellow")
        changes["other code"] = now.own_code
    if changes or holds_another_run(out, run):
        name = "-".join(readable(label) for label in changes) or readable(run.name)
        out /= f"{name}-{fingerprint([run.name, changes])[:8]}"
    ranks = Ranks(config.trainer, hardware, StopFlag())
    for notice in task.notices if changes else ():
        ranks.say(notice)
    evaluator = Evaluator(ranks, task.config.evaluation)
    module = trained_module(task, run, ranks)
    metrics = module.score("test", evaluator) if evaluation.has_truth else {}
    out.mkdir(exist_ok=True)
    with default_style():
        evaluation.draw(module, evaluator, out)
    if not ranks.leads:
        return
    request = {"data": plain(task.config.get("data"))} | options
    write_record(out / "scores.json", StoredScores(run.name, request, metrics))
    if metrics:
        show_scores(task, {result.arm: metrics} | ({} if changes else result.baselines))
    if not changes:
        gap = max(abs(value - result.metrics.get(name, value)) for name, value in metrics.items())
        say(
            f"These differ from the run's own by up to {gap:.2g}."
            if gap
            else "These equal the run's own scores."
        )
    say(f"Wrote {', '.join(sorted(path.name for path in out.iterdir() if path.is_file()))} in {out}")


def holds_another_run(out: Path, run: Path) -> bool:
    scores = out / "scores.json"
    return out != run / "eval" and scores.exists() and read_record(scores, StoredScores).run != run.name
