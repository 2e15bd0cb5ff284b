import gc
import os
import pickle
from unittest import mock

import pytest
from omegaconf import OmegaConf

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Tests run side by side, and bit-for-bit comparisons need one thread count throughout.
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(500_000)  # while the tests are imported


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def user_code_read_anew():
    """A run that a test builds by hand belongs to no command, so its snapshot lasts until the next one."""
    from ablations.identity.snapshot import code_snapshot

    yield
    with code_snapshot():
        pass


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Drawing takes longer than a smoke run's training, so only the tests that are marked for it do it."""
    if not request.node.get_closest_marker("plots"):
        from ablations.reports import figures

        monkeypatch.setattr(figures, "render", lambda *arguments, **options: figures.Plot(b"", b"", b""))
    if not request.node.get_closest_marker("predictions"):
        from matplotlib.image import imsave

        from ablations.tasks.spectral import picture

        class Blank(picture.Figure):
            def savefig(self, path, **options):
                imsave(path, [[0]], format="png")

        monkeypatch.setattr(picture, "Figure", Blank)


@pytest.fixture(autouse=True, scope="session")
def yaml_parsed_once():
    """Hydra parses some twenty files for each composition, which takes longer than a smoke run's steps."""
    load = OmegaConf.load
    parsed = {}

    def cached(file):
        if not hasattr(file, "read"):
            return load(file)
        if (text := file.read()) not in parsed:
            file.seek(0)
            parsed[text] = pickle.dumps(load(file))
        return pickle.loads(parsed[text])

    with mock.patch.object(OmegaConf, "load", cached):
        yield
