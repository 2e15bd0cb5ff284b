"""attn-arms. Imports point down this list, and `make lint` holds them to it.

commands   train.py, eval.py and arms
api        what they call, and Python can: check, launch, report
probing    top-k and tile for a trained model
reports    tables, figures, the page, the dashboard
studies    the grid, the plan, the checks, waves of jobs, statistics
launchers  jobs, on this machine and on SLURM
runs       one run: its chain of stages, and its trackers
tasks      the five built-in tasks. No other layer names one
operators  what the tasks that take `attn` share, and the checks of a user's own operator
task       what a task provides
training   the one Lightning loop
data       data sets, and the readers of their files
identity   what makes two runs the same
store      typed records, their old formats, and folders
config     composing, and checking against a task's schema
models     plain nn.Modules: the operators, the spectral ViT, the video model
kernels    tensor functions: tiling, selection, block-sparse attention

The names below load on first use, so that `ablations.models` and `ablations.kernels` load no Hydra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ablations.errors import InputError

if TYPE_CHECKING:
    from ablations.api.probe import probe
    from ablations.api.results import load_figures, load_results
    from ablations.api.study import StudyResult, study
    from ablations.api.train import check_arm, train
    from ablations.store.result import Result

_HOMES = {
    "Result": "store.result",
    "probe": "api.probe",
    **dict.fromkeys(["StudyResult", "study"], "api.study"),
    **dict.fromkeys(["load_figures", "load_results"], "api.results"),
    **dict.fromkeys(["check_arm", "train"], "api.train"),
}
__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("kernels", "models"):
        return import_module(f"ablations.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ablations' has no attribute {name!r}")
    return getattr(import_module(f"ablations.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
