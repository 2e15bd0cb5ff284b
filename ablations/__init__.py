"""The harness. Imports point down this list, and `make lint` holds them to it.

commands   train.py, eval.py and arms
api        what they call, and Python can: check, launch, report
probing    top-k and tile for a trained model
reports    tables, figures, the page, the dashboard
studies    the grid, the plan, the checks, waves of jobs, statistics
launchers  jobs, on this machine and on SLURM
runs       one run: its chain of stages, and its trackers
spectral   a task. The layers above and below name none
infill     another
own        another, made of a user's plain functions
synthetic  another
video      another
operators  what the tasks that take `attn` share, and the checks of a user's own operator
task       what a task provides
training   the one Lightning loop
data       data sets, and the readers of their files
store      typed records, identity, folders
config     composing, and checking against a task's schema
"""

try:
    from kernels import SELECTORS  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Another package has taken the name `kernels`. New releases of transformers bring one along.\n"
        "Run `pip uninstall kernels`, and install attn-arms again (docs/probe.md)."
    ) from error

from ablations.api.check_arm import check_arm
from ablations.api.probe import probe
from ablations.api.results import load_figures, load_results
from ablations.api.study import StudyResult, study
from ablations.api.train import train
from ablations.errors import InputError
from ablations.store.result import Result

__all__ = [
    "InputError",
    "Result",
    "StudyResult",
    "check_arm",
    "load_figures",
    "load_results",
    "probe",
    "study",
    "train",
]
