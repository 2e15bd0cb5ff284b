from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def h100(monkeypatch):
    """Make torch report an H100, for tests that ask what would run and launch nothing."""
    h100 = SimpleNamespace(capability=(9, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: h100.capability)
    return h100
