"""`data.train_bands`, which concerns training and so is no argument of a data set."""

import copy
from typing import Any

from omegaconf import DictConfig

from ablations.config.keys import plain
from ablations.data.imagery import Imagery
from ablations.task import build_data, shared


def build_imagery(data: DictConfig) -> Any:
    return build_data({key: value for key, value in plain(data).items() if key != "train_bands"})


def with_train_bands(imagery: Imagery, data: DictConfig) -> Imagery:
    if data.get("train_bands") != "all" or "id" not in imagery.band_sets:
        return imagery
    return shared(with_all_bands, imagery)


def with_all_bands(imagery: Imagery) -> Imagery:
    trained_on_all = copy.copy(imagery)  # other runs share the original
    trained_on_all.band_sets = dict.fromkeys(["id", "all"], imagery.band_sets["all"])
    return trained_on_all
