"""Top-k and tile for a model that is already trained."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

from ablations.console import counted, printable, say
from ablations.errors import InputError
from ablations.kernels.selectors import find_selector
from ablations.kernels.settings import check_grid
from ablations.probing import output, settings, timm_models
from ablations.probing.layers import topk_by_layer
from ablations.probing.measuring import Probe
from ablations.probing.passes import evaluating, list_batches
from ablations.probing.result import ProbeResult
from ablations.probing.settings import Layout, Select, name_of


def probe(
    model: Any,
    batches: Iterable[Any],
    *,
    grid: Sequence[int] | None = None,
    prefix: int | None = None,
    tiles: Sequence[Sequence[int]] | None = None,
    keep: Sequence[float] | float = settings.FRACTIONS,
    select: Sequence[Select] | Select = settings.SELECTORS,
    max_error: float = settings.MAX_ERROR,
    measure: Callable[[Any, Any], Any] | None = None,
    backend: str = "auto",
    name: str | None = None,
    out: str | Path | None = None,
) -> ProbeResult:
    """Run the model with each tile, fraction and selector, and compare its output with the dense one.

    model: an nn.Module, which is put in eval mode meanwhile, or any function.
    batches: each a tensor, a tuple of arguments or a dict of keyword arguments.
    grid, prefix: as in `use_ltm`. A timm ViT gives its own, and is judged by `forward_features`.
    measure: (sparse output, dense output) -> an error for each input, in place of the relative L2 error.
    out: the folder for the page, the table and the figures. By default a new one in runs/probes.
    """
    if not callable(model):
        raise InputError(f"The model is of type {type(model).__name__}.\nGive an nn.Module or a function.")
    settings.check_max_error(max_error)
    name, listed = name or name_of(model), list_batches(batches)
    if timm_models.is_timm(model):
        grid = timm_models.grid_of(model, listed) if grid is None else grid
        prefix = getattr(model, "num_prefix_tokens", 0) if prefix is None else prefix
        model = model.forward_features
    if grid is None:
        raise InputError("The grid of the model's tokens is not known.\nGive its frames, rows and columns.")
    with settings.as_input_errors(ValueError):
        check_grid(grid, prefix or 0)
        layout = Layout(tuple(map(int, grid)), int(prefix or 0))
        planned = settings.plan_settings(layout, tiles, keep, select, backend)
        for setting in planned:
            find_selector(setting.select)
    folder, tokens = None if out is None else Path(out).expanduser(), layout.prefix + prod(layout.grid)
    output.check_writable(folder)

    say(f"Probing {printable(name)}: {counted(len(planned), 'setting')} on {tokens:,} tokens.")
    with evaluating(model):
        probe = Probe(model, listed, layout, measure, backend)
        trials = probe.run(planned)
        error = name_of(measure) if measure else "relative error of the output"
        facts, warnings = probe.facts(trials), probe.warnings(trials)
        found = ProbeResult(name, layout, float(max_error), error, trials, facts, warnings)
        if found.best_sparse and probe.survey.rerouted > 1 and found.inputs > 1:
            found.per_layer = topk_by_layer(probe, found.best_sparse)
            if not found.per_layer:
                warnings.append("A top-k for each layer needs two batches: one to set it, one to test it.")
    output.publish(found, folder, probe.started)
    return found
