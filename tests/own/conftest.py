import pytest

from tests.own.folder import composed, write


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ablations.api.train.compose_run", composed)
    write()


@pytest.fixture
def few_cuts(monkeypatch):
    """The Causality check as a large model gets it, for tests of other things."""
    monkeypatch.setattr("ablations.tasks.own.causality.CPU_SECONDS", 0)
