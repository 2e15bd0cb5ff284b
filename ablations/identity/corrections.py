"""Where a user's operator or model once trained wrongly.

Its code and settings are the same, so only a correction in the hash keeps such a run from being reused.
"""

from collections.abc import Iterable

from omegaconf import DictConfig
from torch import nn

from ablations.models.attention.mixer import Mixer
from ablations.models.decay import marked_matrices, optim_marks
from ablations.models.initialisation import uncompiled


def model_corrections(model: nn.Module) -> dict[str, str]:
    """The corrections of any model: each one's hashed name, and what was wrong before it."""
    found = {}
    for name, parameter in model.named_parameters():
        if optim_marks(parameter):
            found["optim"] = f"the mark _optim of {name.rpartition('.')[2]} was ignored"
        if uncompiled(name) != name:
            found["compiled"] = "torch.compile changed the initialisation"
    return found


def corrections(networks: Iterable[nn.Module], config: DictConfig) -> dict[str, str]:
    """The corrections of a run whose networks hold a user's operator."""
    model = nn.ModuleList(networks)
    found = model_corrections(model)
    if any(isinstance(part, Mixer) for part in model.modules()):  # its initialisation never followed names
        found.pop("compiled", None)
    if given := [name for part in model.modules() if isinstance(part, Mixer) for name in part.newly_given]:
        found["arguments"] = f"the mixer was not given {', '.join(dict.fromkeys(given))}"
    decays = any(config[stage].weight_decay for stage in config.task.stages)
    if decays and (marked := marked_matrices(model)):
        found["decay"] = f"{next(iter(marked)).rpartition('.')[2]} decayed, though it is marked not to"
    return found
