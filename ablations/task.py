"""What the harness asks of a task. Runs, studies and reports know no more (docs/adding-a-task.md).

A user's task imports all that it needs from here.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from omegaconf import DictConfig
from torch.nn.modules.batchnorm import _BatchNorm

from ablations.config import rules
from ablations.config.constructors import construct
from ablations.config.glossary import Glossary, Measure, Subset
from ablations.config.keys import Values, flatten, plain
from ablations.config.schema import Schema, imported
from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.identity.sketch import watching
from ablations.identity.snapshot import load_user_code
from ablations.import_paths import in_harness
from ablations.models.initialisation import digests, initialise
from ablations.models.weights import read_weights
from ablations.store.migrations import without_first_exemptions
from ablations.store.result import Result, Scores, Series
from ablations.store.study import Check
from ablations.training.batches import Batch, Batches, stream
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import Hardware
from ablations.training.module import StageModule
from ablations.training.named_streams import built_from_seed, names_in_order
from ablations.training.optimisers import Recipe

__all__ = [
    "Batch",
    "Batches",
    "Check",
    "Evaluation",
    "Evaluator",
    "Glossary",
    "Hardware",
    "InputError",
    "Measure",
    "Schema",
    "Series",
    "StageModule",
    "Subset",
    "Task",
    "build_data",
    "rules",
    "stream",
]

IN_USE: WeakValueDictionary[tuple, Any] = WeakValueDictionary()
DATA_FILES: dict[str, list[str]] = {}  # those that a user's data class opened, by its settings


class Evaluation:
    """What `eval.py` scores. This one repeats the run's own test."""

    def __init__(
        self, kind: "type[Task]", config: DictConfig, hardware: Hardware, result: Result, options: Values
    ) -> None:
        """`options` has a value for each of the schema's `eval_rules`."""
        self.task = kind(config, hardware)
        self.data_fingerprint = self.task.data_fingerprint()
        identity = self.task.data_identity(self.task.stages[-1])
        if result.fingerprints.data == fingerprint(without_first_exemptions(identity)):
            self.data_fingerprint = result.fingerprints.data
        self.changes: dict[str, Any] = {}  # from the run's own test: a name for people -> what identifies it
        self.has_truth = True

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:
        self.task.draw(module, evaluator, folder)


class Task(ABC):
    schema: Schema  # of the class. A task may extend its own with what only its settings tell
    evaluation: ClassVar[type[Evaluation]] = Evaluation
    keeps_initialisation: ClassVar[bool] = False  # whether the model's own stays, or the harness draws anew
    hashes_all_data = False  # whether `data_identity` covers every sample, so that a manifest need read few

    def __init__(self, config: DictConfig, hardware: Hardware) -> None:
        """Must raise InputError for any setting that would fail later."""
        self.config, self.hardware = config, hardware
        self.stages = list(config.task.stages)  # those that this run trains; the last one's model is tested
        self.metrics = [f"test/{name}" for name in self.schema.glossary.measures]  # the first is the default
        self.notices: list[str] = []
        self.corrections: dict[str, str] = {}  # a name -> how this run was once trained wrongly

    @classmethod
    def has_users_model(cls) -> bool:
        return not any(in_harness(base.__module__) for base in cls.__mro__ if base is not Task)

    @abstractmethod
    def batches(self, stage: str) -> Batches: ...

    @abstractmethod
    def module(self, stage: str) -> StageModule:
        """The stage's module on the CPU, with any weights."""

    def data_identity(self, stage: str) -> Values:
        """What tells this data from other data. Of files, that is their content."""
        return flatten({"data": plain(self.config.get("data"))})

    def data_files(self) -> list[str]:
        """The files that loading the data opened. They stand in for training data too large to read."""
        return list(DATA_FILES.get(json.dumps(plain(self.config.get("data"))), ()))

    def batch_keys(self) -> list[str]:
        """The settings that may change the batches."""
        return ["data", *(f"{stage}.batch_size" for stage in self.stages), *self.schema.batch_keys]

    def mixes_samples(self, module: StageModule) -> bool:
        """Whether samples affect each other in training, so that the number of micro-batches counts."""
        return self.has_users_model() and any(isinstance(one, _BatchNorm) for one in module.modules())

    def model_identity(self, stage: str) -> Values:
        """What can change the stage's result besides settings, code and data, such as stored weights."""
        return {}

    def test_identity(self) -> Values | None:
        """What changes the run's test and none of its stages, such as further test sets."""
        return None

    def initialise(self, module: StageModule, earlier: Path | None, device: torch.device) -> None:
        """Move the module to the device with its initial weights, given the file of the stage before."""
        seed, network = self.config.seed, module.network
        if self.keeps_initialisation or self.has_users_model():  # then also a bare parameter follows the seed

            def build() -> torch.nn.Module:
                return self.module(module.batches.stage).network

            network.load_state_dict(built_from_seed(build, names_in_order(build), seed).state_dict())
        module.initial_weights = digests(network) if self.keeps_initialisation else initialise(network, seed)
        if earlier is not None:
            network.load_state_dict(load_weights(earlier))
        module.to(device)

    def most_pieces(self, stage: str) -> int:
        """The most micro-batches in a batch. Ranks times gradient accumulation must divide it."""
        return self.config[stage].batch_size

    def validation_metric(self, stage: str, test_metric: str) -> str:
        """What chooses among the stage's learning rates, when `test_metric` is the aim."""
        return test_metric.replace("test/", "val/", 1)

    def checks(self, module: StageModule) -> list[Check]:
        """The task's checks, of any name, on the first stage's module with its initial weights."""
        return []

    def model_checks(self) -> list[Check]:
        """The checks of a model that is wholly a user's. They precede all others, and a single run too."""
        return []

    def split_checks(self) -> list[Check]:
        """The checks of splits that a user's code makes. A single run must pass them too."""
        return []

    def group_checks(self, arms: Mapping[str, "Task"]) -> list[Check]:
        """Checks across the arms that a study compares, given by label. It is called on the first of them."""
        return []

    @classmethod
    def check_arm(cls, config: DictConfig, hardware: Hardware, baseline: DictConfig | None) -> list[Check]:
        """Test a user's own operator, without data. `baseline` is the config of a study's baseline."""
        return [Check("Operator", "unverified", f"task={config.task.name} does not test its arms.")]

    def head_checks(self) -> list[Check]:
        """Whether a user's operator, once it has passed, serves the model's head and the data's sizes."""
        return []

    def leaks(self) -> list[str] | None:
        """Where validation or test inputs overlap training inputs. None if the task has not looked."""
        return None

    def costs(self, module: StageModule) -> dict[str, float]:
        """The costs of one training sample's forward pass, such as `flops`."""
        return {}

    def unverified_costs(self, module: StageModule) -> list[str]:
        """The names of the `costs` that could not be measured."""
        return []

    def stated_costs(self, module: StageModule) -> list[str]:
        """The names of the `unverified_costs` that a formula of the user's gives in full."""
        return []

    def baselines(self, evaluator: Evaluator) -> dict[str, Scores]:
        return self.references("test", evaluator)

    def references(self, split: str, evaluator: Evaluator) -> dict[str, Scores]:
        """The scores of simple methods. Those on `val` stand beside the trials of `plan.tune`."""
        return {}

    def series(self, module: StageModule, evaluator: Evaluator, metrics: Scores) -> list[Series]:
        """Further plots for the report, given the test scores. All ranks call it."""
        return []

    def backend(self, device: torch.device) -> str | None:
        """The sparse kernel that runs on this device, once it has agreed with the reference."""
        return None

    def draw(self, module: StageModule, evaluator: Evaluator, folder: Path) -> None:  # noqa: B027
        """Write `prediction.png`. All ranks call it; rank 0 writes."""

    def export(self, module: StageModule, folder: Path) -> None:  # noqa: B027
        """Leave whatever else users need in a finished run's folder."""

    def data_fingerprint(self) -> str:
        return fingerprint(self.data_identity(self.stages[-1]))

    def recipe(self, stage: str, lr: float) -> Recipe:
        settings = self.config[stage]
        steps = settings.steps
        if steps is None:
            steps = math.ceil(settings.epochs * self.batches(stage).epoch_size / settings.batch_size)
        optimizer, betas = settings.optimizer, tuple(settings.betas)
        return Recipe(steps, lr, optimizer, betas, settings.weight_decay, settings.warmup, settings.clip)


def task_class(config: DictConfig) -> type[Task]:
    load_user_code(config.task._target_)
    return imported("task._target_", config.task._target_)


def forget_files() -> None:
    """Drop the cached data sets, since their files may have changed since an earlier call."""
    shared.cache_clear()
    IN_USE.clear()
    DATA_FILES.clear()


def build_data(data: DictConfig | Values) -> Any:
    """The runs of one command share a data set, which is read and fingerprinted once."""
    return shared(read_data, json.dumps(plain(data)))


@lru_cache(maxsize=8)
def shared(read: Callable[[Any], Any], source: Hashable) -> Any:
    """Call `read(source)` once for all runs.

    The latest few results are cached, and the rest live while a run holds them.
    """
    if (found := IN_USE.get((read, source))) is None:
        found = read(source)
        with suppress(TypeError):  # a task's data may be a tuple or a dict, which has no weak references
            IN_USE[read, source] = found
    return found


def read_data(settings: str) -> Any:
    options = json.loads(settings)
    path = options.pop("_target_")
    with nullcontext() if in_harness(path) else watching(DATA_FILES.setdefault(settings, [])):
        return construct("data", imported("data._target_", path), **options)


def load_weights(path: Path, owner: Path | None = None) -> dict[str, torch.Tensor]:
    """Read weights.

    `owner` is the folder of the run or stage that made them; by default, the one that holds them.
    """
    try:
        return read_weights(path)
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError) as error:
        folder = owner or path.parent
        record = folder / ("stage.json" if (folder / "stage.json").exists() else "result.json")
        raise InputError(
            f"{path} is missing or damaged ({getattr(error, 'strerror', error)}).\n"
            f"Restore it, or delete {record} and repeat the training command, which then redoes only that."
        ) from error
