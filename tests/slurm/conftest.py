import os
import signal

import pytest

from tests.slurm.cluster import ask

LIMIT_SECONDS = 600


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A time limit, fixtures included: a job that SLURM has lost would be awaited for ever."""
    if not item.get_closest_marker("slurm"):
        return (yield)
    if "TEST_CLUSTER" not in os.environ:
        pytest.exit("These tests submit and cancel jobs, so they need their own cluster: make test-slurm", 2)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"took more than {LIMIT_SECONDS} s"))
    signal.alarm(LIMIT_SECONDS)
    try:
        return (yield)
    finally:
        signal.alarm(0)
        ask("scancel", "--user=root")
