"""Measure a run's manifests: what its data, model, recipe and scoring do, on a CPU and at seed 0."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ablations.config.keys import is_under, with_values
from ablations.data.dataset import evenly
from ablations.identity.hashing import fingerprint
from ablations.identity.sketch import Sketch, file_digests, watching
from ablations.models.counting import Observer
from ablations.models.initialisation import derive_seed, uncompiled
from ablations.runs.provenance import code_fingerprint
from ablations.runs.run import Run
from ablations.store.manifest import TEST, Manifest
from ablations.training.batches import Batch
from ablations.training.evaluation import Evaluator
from ablations.training.hardware import Hardware
from ablations.training.memory import make_room_for
from ablations.training.module import StageModule
from ablations.training.randomness import CPU, seeded
from ablations.training.ranks import Ranks
from ablations.training.signals import StopFlag

T = TypeVar("T")

MIN_SAMPLES, MAX_SAMPLES, WORK = 2, 32, 2**26  # the model sees WORK / (parameters x a sample's values)
MAX_READ_SAMPLES, MAX_READ_BYTES = 2**16, 2**30  # of the training data
READ_AT_ONCE, FEW_READ = 32, 4
LR, GRADIENT_SIZES = 0.5, (1e-7, 10, 1e-2)  # these show epsilon, clipping and both betas
WEIGHT_SIZE = 100  # so that a small weight decay shows beside the update

MEASURED: dict[str, Manifest] = {}  # in this command, by family
SKETCHES: dict[str, tuple[dict[str, str], dict[str, Any]]] = {}  # likewise, of data that arms share


def manifests_of(run: Run) -> dict[str, Manifest]:
    """The manifest of each stage and of the test. Each family is measured once."""
    families = run.identity.families
    for part, family in families.items():
        if family not in MEASURED:
            for manifest in measure(run, run.task.stages[-1] if part == TEST else part):
                MEASURED.setdefault(manifest.family, manifest)
    return {part: MEASURED[family] for part, family in families.items()}


def measure(run: Run, stage: str) -> list[Manifest]:
    """The stage's manifest and, for the last stage, that of its model's test."""
    task, families, code = run.task, run.identity.families, code_fingerprint(type(run.task))
    # A GPU's back end is checked against the reference where it runs.
    changes = {key: "auto" for key in run.schema.exempt if key.endswith(".backend")} | {"seed": 0}
    if changes := {key: new for key, new in changes.items() if run.resolved_values.get(key, new) != new}:
        task = type(task)(with_values(run.config, changes), run.hardware)
    with seeded(0):
        make_room_for(module := task.module(stage))
    keys = {key: value for key, value in run.resolved_values.items() if is_under(key, task.batch_keys())}
    source = [task.data_identity(stage), stage, keys]
    found = ManifestBuilder(Manifest(families[stage], code), module, source, task.hashes_all_data)
    ranks = Ranks(run.config.trainer, Hardware("cpu", "fp32", 1, 1), StopFlag())
    found.attempt(found.read_training_data, task.data_files())
    found.attempt(task.initialise, module, None, CPU)
    recipe = task.recipe(stage, LR)
    found.attempt(lambda: module.prepare(recipe, activation_checkpointing=False, compile=False))
    found.attempt(found.run_model)
    if found.attempt(task.mixes_samples, module):
        micro_batches = run.hardware.ranks * run.config.trainer.accumulate
        found.manifest.exact["the number of micro-batches, on which this model depends"] = str(micro_batches)
    splits = {"val": found}
    if stage == task.stages[-1]:
        splits["test"] = replace(found, manifest=Manifest(families[TEST], code))
    for split, each in splits.items():
        each.attempt(each.run_scoring, split, Sampling(ranks, run.config.evaluation, measurement=each))
    found.attempt(found.run_recipe, type(module) if task.has_users_model() else StageModule)
    return [each.manifest for each in splits.values()]


@dataclass
class ManifestBuilder:
    """The steps that fill in a manifest."""

    manifest: Manifest
    module: StageModule
    source: object  # the settings that fix the batches
    is_hashed: bool  # whether the folder's name covers all the data, so that a few samples suffice
    samples: int = MIN_SAMPLES
    is_rough: bool = False  # whether the model computes in half precision of its own accord
    reads: int = 0

    def attempt(self, step: Callable[..., T], *arguments: object) -> T | None:
        """Take one step. What fails here may work on a GPU, and if it is a mistake, training will say so."""
        try:
            with seeded(0), torch.compiler.set_stance("force_eager"):
                return step(*arguments)
        except (Exception, SystemExit):
            self.manifest = replace(self.manifest, measured=False)
            return None

    def note(self, name: str, values: Iterable[float], is_rough: bool = False) -> None:
        self.manifest.numbers[name] = [float(f"{one:.7g}") if math.isfinite(one) else None for one in values]
        if is_rough:
            self.manifest.rough.append(name)

    def read(self, title: str, count: int, first: Batch, rest: Callable[[Sketch], dict[str, str]]) -> None:
        """Sketch some data, unless another arm has. `rest` reads on, and returns any further digests."""
        sketch = Sketch([first])
        key = fingerprint([self.source, title, count, sketch.digest.hexdigest(), sketch.floats("")])
        if key not in SKETCHES:
            further = rest(sketch)
            SKETCHES[key] = {title: sketch.digest.hexdigest()} | further, sketch.floats(title)
        self.manifest.exact.update(SKETCHES[key][0])
        self.manifest.data.update(SKETCHES[key][1])

    def read_training_data(self, opened: list[str]) -> None:
        batches, first = self.module.batches, self.module.batches.training(0, range(1))
        size = sum(map(Tensor.numel, self.module.parameters())) * sum(map(Tensor.numel, first.values()))
        self.samples = min(max(WORK // max(size, 1), MIN_SAMPLES), MAX_SAMPLES)
        batches.max_first_samples = self.samples

        def epoch(sketch: Sketch) -> dict[str, str]:
            steps, size = math.ceil(batches.epoch_size / batches.batch_size), batches.batch_size
            steps, positions = (2, range(min(size, FEW_READ))) if self.is_hashed else (steps, range(size))
            with nullcontext() if self.is_hashed else watching(opened):
                for step in range(steps):
                    for at in positions[::READ_AT_ONCE]:
                        if sketch.bytes > MAX_READ_BYTES or step * len(positions) >= MAX_READ_SAMPLES:
                            return file_digests(list(opened))
                        sketch.add(batches.training(step, positions[at : at + READ_AT_ONCE]))
            return {}

        self.read("the training data", batches.epoch_size, first, epoch)

    def run_model(self) -> None:
        with torch.no_grad():
            for name, parameter in self.trained():  # so that a gate which starts shut hides nothing
                inputs = parameter[0].numel() if parameter.ndim > 1 else 64
                parameter.add_(noise_like(parameter, "weights", name), alpha=inputs**-0.5)
        batch = self.module.batches.first()
        with WithoutDropout() as observer:
            loss = self.module.train().loss(batch)
            dropped = sorted(observer.units.items())  # now, since checkpointing would count them again
            loss.backward()
        if not loss.isfinite():
            raise FloatingPointError
        self.is_rough, self.manifest.exact["the dropout"] = observer.saw_half_precision, str(dropped)
        self.note("the model's loss", [loss.item()], self.is_rough)
        norms = (math.nan if one.grad is None else norm(one.grad) for _, one in self.trained())
        self.note("the model's gradients", norms, self.is_rough)

    def run_scoring(self, split: str, evaluator: Evaluator) -> None:
        self.module.eval()
        for name, score in self.module.score(split, evaluator).items():
            self.note(f"the score {name}", [score, 0.01], self.is_rough)  # one near 0 is all rounding

    def run_recipe(self, hooks: type[StageModule]) -> None:
        """Note the schedule, and how far the optimiser moves each parameter under fixed gradients."""
        module, steps, named = self.module, self.module.recipe.steps, self.trained()
        factors = np.array([module.lr_at(step, 1.0) for step in evenly(steps, 4096)])
        means = [part.mean() for part in np.array_split(factors, min(steps, 24))]
        self.note("the schedule", [*factors[:8], *means])
        module.step = evenly(steps, 4096)[factors.argmax()]
        sparse = {name for name, one in named if one.grad is not None and one.grad.is_sparse}
        before = [parameter.detach().mul_(WEIGHT_SIZE).clone() for _, parameter in named]
        with WithoutDropout() as observer:
            for size in GRADIENT_SIZES:
                for name, parameter in named:
                    gradient = size * noise_like(parameter, size, name)
                    parameter.grad = gradient.to_sparse(1) if name in sparse else gradient
                hooks.on_before_optimizer_step(module, module.optimizer)
                module.optimizer.step()
        moves = [(parameter.detach() - old, old) for (_, parameter), old in zip(named, before, strict=True)]
        along = [(move * old.conj()).sum().real.item() / (norm(old) or 1) for move, old in moves]
        self.note("the optimiser", [*(norm(move) for move, _ in moves), *along], observer.saw_half_precision)

    def trained(self) -> list[tuple[str, nn.Parameter]]:
        """The trained parameters in the order of their names, which outlasts a refactoring."""
        named = {uncompiled(name): one for name, one in self.module.network.named_parameters()}
        dense = {name: one for name, one in named.items() if one.numel() and one.layout == torch.strided}
        return [(name, one) for name, one in sorted(dense.items()) if one.requires_grad]


@dataclass
class Sampling(Evaluator):
    """An evaluator that sketches every sample of a split, and scores a few."""

    measurement: ManifestBuilder = field(kw_only=True)

    def measure(
        self, split: str, count: int, make: Callable[[list[int]], Batch], measure: Callable[[Batch], T]
    ) -> list[T]:
        found, indices = self.measurement, self.samples(split, count)

        def rest(sketch: Sketch) -> dict[str, str]:
            for position in evenly(len(indices), FEW_READ if found.is_hashed else None)[1:]:
                sketch.add(make([indices[position]]))
            return {}

        found.reads += 1
        title = f"the {split} data" + f", part {found.reads}" * (found.reads > 1)
        found.read(title, len(indices), make(indices[:1]), rest)
        with torch.no_grad():  # one by one, so that evaluation.batch_size changes nothing
            return [measure(make([indices[position]])) for position in evenly(len(indices), found.samples)]


class WithoutDropout(Observer):
    """Keeps every unit that dropout would draw for, and counts them by their probability."""

    def __init__(self) -> None:
        super().__init__()
        self.units, self.saw_half_precision = Counter[float](), False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.bernoulli_.float:
            self.units[args[1] if args[1:] else 0.5] += args[0].numel()
            return args[0].fill_(1)
        result = func(*args, **(kwargs or {}))
        self.saw_half_precision |= getattr(result, "dtype", None) in (torch.bfloat16, torch.float16)
        return result


def noise_like(parameter: Tensor, *path: object) -> Tensor:
    """Uniform in (-1/2, 1/2), which unlike `randn` has the same bits on every processor."""
    generator = torch.Generator().manual_seed(derive_seed("manifest", *map(str, path)))
    return (torch.rand(parameter.shape, generator=generator) - 0.5).to(parameter.dtype)


def norm(values: Tensor) -> float:
    return values.to_dense().abs().double().norm().item()
