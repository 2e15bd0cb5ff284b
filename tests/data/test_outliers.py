"""A few wild values count as no-data. Anything that is common enough to be a part of the scene stays."""

import numpy as np
import pytest

from ablations.data.dataset import Region
from ablations.data.raster import MemoryImage
from ablations.data.scene import Scene

CLEAN = np.random.default_rng(0).normal(100, 5, (4, 96, 96)).astype(np.float32)


def scene_with(pixels, value):
    cube = CLEAN.copy()
    cube[1:3, 40].reshape(2, -1)[:, :pixels] = value
    image = MemoryImage.of("cube", cube, wavelengths_nm=np.array([500.0, 600, 700, 800]))
    return Scene(image, None, window=4)


@pytest.mark.parametrize(
    ("pixels", "value", "masked"), [(2, 5000, 2), (5, -9999, 5), (1, 1e30, 1), (2, 200, 0), (90, 5000, 0)]
)
def test_only_a_few_far_values_are_masked_and_counted(pixels, value, masked):
    scene, clean = scene_with(pixels, value), scene_with(0, 0)
    read = scene.read(Region(scene.image, None, scene.image.extent), scene.image.extent, np.arange(4))
    assert np.isnan(read).sum() == 2 * masked and scene.identity("pretrain").get("outliers", 0) == masked
    assert any(f"out: {masked}." in notice for notice in scene.notices) == bool(masked)
    if masked:
        np.testing.assert_allclose(scene.statistics, clean.statistics, rtol=0.01)
