import pytest

from tests.data.fields import make_fields, write_scene


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The overrides of a two-stage run of one block, on a scene of 12 bands."""
    return "model.depth=1", *write_scene(tmp_path_factory.mktemp("scene"), *make_fields(64, 64))
