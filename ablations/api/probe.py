"""Top-k and tile for a model that is already trained."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from numbers import Real
from pathlib import Path
from typing import Any

from ablations.console import printable, say
from ablations.errors import InputError
from ablations.probing.result import ProbeResult
from ablations.probing.settings import (
    MAX_ERROR,
    SELECTORS,
    SHARES,
    Layout,
    Select,
    Setting,
    name_of,
    plan_settings,
)


def probe(
    model: Any,
    batches: Iterable[Any],
    *,
    grid: Sequence[int] | None = None,
    prefix: int | None = None,
    tiles: Sequence[Sequence[int]] | None = None,
    keep: Sequence[float] | float = SHARES,
    select: Sequence[Select] | Select = SELECTORS,
    max_error: float = MAX_ERROR,
    measure: Callable[[Any, Any], Any] | None = None,
    backend: str = "auto",
    name: str | None = None,
    out: str | Path | None = None,
) -> ProbeResult:
    """Run the model with each tile, share and selector, and compare its output with the dense one.

    model: an nn.Module, which is put in eval mode for the while, or any function.
    batches: each a tensor, a tuple of arguments or a dict of keyword arguments.
    grid, prefix: as in `use_ltm`. A timm ViT gives its own, and is judged by `forward_features`.
    measure: (sparse output, dense output) -> an error for each input, in place of the relative L2 error.
    out: the folder for the page, the table and the figures. By default a new one in runs/probes.
    """
    from ablations.kernels.interception import NothingRerouted
    from ablations.kernels.selectors import SelectorError, find_selector
    from ablations.probing import output, timm_models
    from ablations.probing.facts import cautions_of, facts_of
    from ablations.probing.layers import share_by_layer
    from ablations.probing.measuring import Subject, run_trials
    from ablations.probing.passes import evaluating, list_batches
    from ablations.reports.wording import counted

    started = time.perf_counter(), time.process_time()
    if not callable(model):
        raise InputError(f"The model is of type {type(model).__name__}.\nGive an nn.Module or a function.")
    check_max_error(max_error)
    name, listed = name or name_of(model), list_batches(batches)
    if timm_models.is_timm(model):
        grid = timm_models.grid_of(model, listed) if grid is None else grid
        prefix = getattr(model, "num_prefix_tokens", 0) if prefix is None else prefix
        model = model.forward_features
    if grid is None:
        raise InputError("The grid of the model's tokens is not known.\nGive its frames, rows and columns.")
    with as_input_errors(ValueError):
        layout = Layout.checked(grid, prefix or 0)
        settings = plan_settings(layout, tiles, keep, select, backend)
        for setting in settings:
            find_selector(setting.select)
    folder = None if out is None else Path(out).expanduser()
    output.check_writable(folder or output.PROBES)

    say(f"Probing {printable(name)}: {counted(len(settings), 'setting')} on {layout.tokens:,} tokens.")
    subject = Subject(model, layout, measure, backend)
    with evaluating(model), as_input_errors(NothingRerouted, SelectorError):
        trials, references, survey = run_trials(subject, listed, settings)
        facts, cautions = facts_of(survey, trials), cautions_of(survey, trials, references[0])
        error = name_of(measure) if measure else "relative error of the output"
        found = ProbeResult(name, layout, float(max_error), error, trials, facts, cautions)
        if found.best_sparse and survey.rerouted > 1 and found.inputs > 1:
            found.per_layer = share_by_layer(subject, references, found.best_sparse)
            if not found.per_layer:
                cautions.append("A share for each layer needs two batches: one to set it, one to judge it.")
    return publish(found, folder, started)


def probe_text(
    model: Any, documents: list[Any], settings: list[Setting], max_error: float, name: str, out: Path | None
) -> ProbeResult:
    """Measure a language model's loss on the ordinary text and on the quotes of each document."""
    from ablations.kernels.interception import NothingRerouted
    from ablations.kernels.selectors import SelectorError
    from ablations.probing.documents import Losses
    from ablations.probing.facts import cautions_of, facts_of
    from ablations.probing.language_models import run_text_trials
    from ablations.probing.measuring import Subject
    from ablations.probing.passes import evaluating

    started, tokens = (time.perf_counter(), time.process_time()), documents[0].shape[1]
    say(f"Probing {printable(name)}: {len(settings)} settings on {tokens:,} tokens.")
    subject = Subject(Losses(model), Layout((), 0), None, "auto")
    with evaluating(subject.model), as_input_errors(NothingRerouted, SelectorError):
        trials, survey = run_text_trials(subject, documents, settings)
    facts = facts_of(survey, trials) | {"Tokens": f"{tokens:,} of each document, the last eighth in quotes"}
    cautions, (text, quoted) = cautions_of(survey, trials), trials[0].losses
    if not quoted < text / 2:
        cautions.append(
            "With dense attention, too, this model hardly predicts the quotes, so they test no recall."
        )
    measure = "rise of the loss on text"
    return publish(
        ProbeResult(name, subject.layout, max_error, measure, [*trials], facts, cautions), out, started
    )


def publish(found: ProbeResult, folder: Path | None, started: tuple[float, float]) -> ProbeResult:
    from ablations.probing import output

    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    found.facts["Took"] = f"{wall:,.0f} s, and {cpu:,.0f} s of CPU time"

    output.print_result(found)
    found.folder = folder or output.default_folder(found)
    output.write_files(found, found.folder)
    say(f"\nTook {found.facts['Took']}. Page: {printable(str(found.folder / 'probe.html'))}")
    return found


def check_max_error(max_error: Any) -> None:
    if not (isinstance(max_error, Real) and 0 <= float(max_error) < inf):
        raise InputError(f"max_error={max_error!r} is no tolerance.\nGive a number from 0 up, such as 0.2.")


@contextmanager
def as_input_errors(*kinds: type[Exception]) -> Iterator[None]:
    """The kernels know nothing of InputError, and name their settings as a run's config does."""
    try:
        yield
    except kinds as error:
        raise InputError(str(error).removeprefix("ltm.")) from error
