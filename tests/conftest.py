import gc
import os

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Tests run side by side, and bit-for-bit comparisons need one thread count throughout.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of torch's modules again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_code_read_anew():
    """A run that a test builds by hand belongs to no command, so its code stays pinned until the next one."""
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
