import numpy as np
import pytest

from ablations.data.preview import false_colour
from ablations.data.raster import MemoryImage


def in_memory(cube, **facts):
    bands, rows, columns = cube.shape
    return MemoryImage(
        name="cube", rows=rows, columns=columns, bands=bands, dtype="float32", cube=cube, **facts
    )


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def grey(band):
    return false_colour(in_memory(band[None]))[..., 0]


def test_colour_infrared_follows_wavelengths_and_avoids_bad_and_empty_bands():
    cube = noise(7, 20, 30)
    cube[3] = 0
    wavelengths = np.array([850.0, 560, 870, 660, 670, 2200, 450])
    picture = false_colour(in_memory(cube, wavelengths_nm=wavelengths, bad_bands=(0,)))
    assert picture.dtype == np.uint8
    np.testing.assert_array_equal(picture, np.dstack([grey(cube[band]) for band in (2, 4, 1)]))


@pytest.mark.parametrize("wavelengths", [None, np.array([1500.0, 1600, 2200])])
def test_other_cubes_show_three_different_bands(wavelengths):
    cube = noise(3, 9, 9)
    picture = false_colour(in_memory(cube, wavelengths_nm=wavelengths))
    np.testing.assert_array_equal(picture, np.dstack([grey(band) for band in cube[::-1]]))


def test_a_large_image_is_sampled_at_its_stride():
    image = in_memory(noise(1, 601, 4500))
    np.testing.assert_array_equal(false_colour(image, 700)[..., 0], grey(image.cube[0, ::7, ::7]))


def test_no_data_is_black():
    cube = np.ones((2, 4, 5), np.float32)
    cube[:, 0] = np.nan
    picture = false_colour(in_memory(cube))
    assert not picture[0].any() and picture[1:].all()
    assert not false_colour(in_memory(cube * np.nan)).any()
