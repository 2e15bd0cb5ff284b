"""Score a finished run again, on whatever its task makes of the request."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ablations.config.keys import Values, as_typed, plain, read_only, with_values
from ablations.config.schema import find_schema
from ablations.console import say
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint, readable
from ablations.identity.user_code import RunCode
from ablations.runs.display import default_style, show_scores
from ablations.runs.runner import trained_module
from ablations.store.migrations import settings_as_trained
from ablations.store.records import read_record, write_record
from ablations.store.result import USER_CODE, Result, Scores
from ablations.task import task_class
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import local_hardware
from ablations.training.randomness import importing
from ablations.training.ranks import Ranks
from ablations.training.signals import StopFlag

LTM_CHANGES = ("topk_", "tile_", "select_")


@dataclass(frozen=True)
class StoredScores:
    """The contents of `scores.json`."""

    run: str
    request: dict[str, Any]
    metrics: Scores


class Rescoring:
    """A finished run, set up for a request. `changes` tells how that differs from the run's own test."""

    def __init__(self, result: Result, values: Values, request: Values) -> None:
        """`values` is the config to score with, and `request` that of `eval.py`."""
        self.result, run, config = result, result.folder, read_only(values)
        self.options = {key: request.get(key) for key in find_schema(config.task).eval_rules}
        kind, hardware = task_class(config), local_hardware(config.trainer)
        with importing():
            code = RunCode(config)
        as_trained = with_values(config, settings_as_trained(result))
        self.evaluation = evaluation = kind.evaluation(kind, as_trained, hardware, result, self.options)
        self.task, self.changes = evaluation.task, evaluation.changes
        if evaluation.data_fingerprint != result.fingerprints.data and "_target_" not in request["data"]:
            other = " To score it as other data, add its kind: data=..." if kind.schema.other_data else ""
            raise InputError(
                f"The data has changed since {run} was trained, or is now read otherwise (docs/files.md), "
                f"so its split no longer holds. Restore it, or train again.{other}"
            )
        for key, value in (values.get("ltm") or {}).items():
            if value != result.config["ltm"].get(key, "mean"):
                self.changes[f"{key}_{as_typed(value)}"] = value
        if edited := code.edited_since(result):
            kept = f" The code that trained it is in {run / USER_CODE}." if (run / USER_CODE).exists() else ""
            say(f"The code of {edited} has changed, so these are not the run's own scores.{kept}", "yellow")
            self.changes["other code"] = code.fingerprints.own_code
        self.ranks = Ranks(config.trainer, hardware, StopFlag())

    def score(self, out: Path) -> Result:
        """Score and draw into `out`. Of the run's own record, the answer keeps what still holds."""
        result, task, evaluator = self.result, self.task, Evaluator(self.ranks, self.task.config.evaluation)
        module = trained_module(task, result.folder, self.ranks)
        metrics = module.score("test", evaluator) if self.evaluation.has_truth else {}
        out.mkdir(exist_ok=True)
        with default_style():
            self.evaluation.draw(module, evaluator, out)
        if not self.changes:
            return replace(result, folder=out, metrics=metrics)
        same_test = all(name.startswith(LTM_CHANGES) for name in self.changes)
        kept = {name: cost for name, cost in result.costs.items() if name == "parameters" or "train_" in name}
        return replace(
            result,
            folder=out,
            metrics=metrics,
            costs=kept | task.costs(module),
            baselines=result.baselines if same_test else {},
            series=[],
            config=plain(task.config),
            stages=[replace(stage, scores={}) for stage in result.stages],
            fingerprints=replace(result.fingerprints, data=self.evaluation.data_fingerprint),
        )

    def report(self, out: Path) -> None:
        """Score the run, print its scores, and store them in `out`, or in a folder there for the changes."""
        result, task, changes, run = self.result, self.task, self.changes, self.result.folder
        path = out / "scores.json"
        is_taken = out != run / "eval" and path.exists()
        if changes or (is_taken and read_record(path, StoredScores).run != run.name):
            name = "-".join(readable(label) for label in changes) or readable(run.name)
            out /= f"{name}-{fingerprint([run.name, changes])[:8]}"
        for note in task.notices if changes else ():
            self.ranks.say(note)
        metrics = self.score(out).metrics
        if not self.ranks.leads:
            return
        request = {"data": plain(task.config.get("data"))} | self.options
        request |= {"ltm": plain(task.config.ltm)} if any(n.startswith(LTM_CHANGES) for n in changes) else {}
        write_record(out / "scores.json", StoredScores(run.name, request, metrics))
        if metrics:
            show_scores(task, {result.arm: metrics} | ({} if changes else result.baselines))
        if not changes:
            gap = max(abs(value - result.metrics.get(name, value)) for name, value in metrics.items())
            differ = f"These differ from the run's own by up to {gap:.2g}."
            say(differ if gap else "These equal the run's own scores.")
        say(f"Wrote {', '.join(sorted(path.name for path in out.iterdir() if path.is_file()))} in {out}")
