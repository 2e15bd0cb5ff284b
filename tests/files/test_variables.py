"""MATLAB, HDF5, NetCDF-4 and npy: which array, which axis, and what the attributes say."""

import numpy as np
import pytest

from ablations.data.files import access
from ablations.data.files.opening import open_image, open_labels
from ablations.errors import InputError
from tests.files import writers

CUBE, WAVELENGTHS = writers.make_cube(), writers.make_wavelengths()
LAST = CUBE.transpose(1, 2, 0)


@pytest.mark.parametrize(
    "write",
    [
        writers.write_matlab,
        writers.write_matlab_73,
        lambda path, **arrays: writers.write_hdf5(path.with_suffix(".h5"), arrays),
    ],
)
def test_several_candidates_are_named_with_the_key_that_chooses(tmp_path, write):
    path = write(tmp_path / "a.mat", raw=LAST, clean=LAST[..., :4], train=CUBE[0], test=CUBE[1])
    with pytest.raises(InputError, match=r"raw \(11 x 14 x 6\) and clean \(11 x 14 x 4\).*data\.variable="):
        open_image(path)
    with pytest.raises(InputError, match=r"test \(11 x 14\).*data\.labels_variable="):
        open_labels(path)
    with pytest.raises(InputError, match=r"no cube .* named train, only raw"):
        open_image(path, variable="train")
    assert open_image(path, variable="clean", band_axis="last").bands == 4
    labels = open_labels(path, variable="test")
    np.testing.assert_array_equal(labels.read(labels.extent), CUBE[1])


def test_a_file_without_a_cube_lists_what_it_has(tmp_path):
    with pytest.raises(InputError, match=r"no cube.*a \(3 x 3\) and b/c \(3 x 3\)"):
        open_image(writers.write_hdf5(tmp_path / "a.h5", {"a": np.eye(3), "b/c": np.eye(3)}))


@pytest.mark.parametrize("array", [CUBE, LAST])
def test_the_band_axis_follows_the_evidence(tmp_path, array):
    path = writers.write_npy(tmp_path / "a.npy", array)
    for evidence in (
        {"wavelengths": WAVELENGTHS},
        {"label_shape": (11, 14)},
        {"band_axis": "first" if array is CUBE else "last"},
    ):
        image = open_image(path, **evidence)
        np.testing.assert_array_equal(image.read(image.extent, np.arange(6)), CUBE)
    with pytest.raises(InputError, match=r"data\.band_axis=first for \d+ bands.*data\.band_axis=last"):
        open_image(path)
    with pytest.raises(InputError, match="lists 5 wavelengths"):
        open_image(path, wavelengths=WAVELENGTHS[:5])


def test_evidence_that_fits_both_axes_decides_nothing(tmp_path):
    path = writers.write_npy(tmp_path / "a.npy", writers.make_cube(6, 9, 6))
    with pytest.raises(InputError, match="band_axis"):
        open_image(path, wavelengths=WAVELENGTHS)
    assert open_image(path, wavelengths=WAVELENGTHS, label_shape=(9, 6)).rows == 9


def test_matlab_has_its_bands_last_unless_evidence_differs(tmp_path):
    path = writers.write_matlab(tmp_path / "a.mat", cube=CUBE)
    assert open_image(path).bands == 14
    assert (
        open_image(path, label_shape=(11, 14)).bands == open_image(path, wavelengths=WAVELENGTHS).bands == 6
    )


def test_netcdf_is_unpacked_and_georeferenced(tmp_path):
    packed = CUBE.copy()
    packed[:, 0, 0], packed[2, 1, 1], packed[0, 2, 2] = -1, -2, -3
    coordinates = {
        "band": np.arange(1, 7),
        "y": 4_479_990 - 20.0 * np.arange(11),
        "x": 500_010 + 20.0 * np.arange(14),
    }
    attributes = {"_FillValue": np.int16(-1), "missing_value": np.int16(-2), "_Unsigned": "true"}
    path = writers.write_netcdf(
        tmp_path / "a.nc",
        packed,
        coordinates,
        crs="EPSG:32616",
        scale_factor=[0.25],
        add_offset=3,
        **attributes,
    )
    image = open_image(path)
    expected = np.where(np.isin(packed, (-1, -2)), np.nan, packed.view("u2") / 4 + 3)
    np.testing.assert_array_equal(image.read(image.extent, np.arange(6)), expected)
    assert (image.wavelengths_nm, image.resolution_m) == (None, 20)
    assert image.georeferencing["transform"] == writers.UTM["transform"]


def test_each_cube_takes_the_wavelengths_of_its_own_group(tmp_path):
    arrays = {"swir/cube": LAST, "swir/wl": WAVELENGTHS + 9, "vnir/cube": LAST, "vnir/wl": WAVELENGTHS}
    path = writers.write_hdf5(tmp_path / "a.h5", arrays | {"vnir/good_wavelengths": [1, 1, 0, 1, 1, 1]})
    vnir, swir = (open_image(path, variable=f"/{group}/cube") for group in ("vnir", "swir"))
    np.testing.assert_array_equal(
        [vnir.wavelengths_nm, swir.wavelengths_nm], [WAVELENGTHS, np.round(WAVELENGTHS + 9, 2)]
    )
    assert (vnir.bad_bands, swir.bad_bands) == ((2,), ())


def test_older_formats_get_a_way_to_convert(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"CDF\x01" + bytes(28))
    with pytest.raises(InputError, match=r"NetCDF-3.*nccopy"):
        open_image(tmp_path / "a.nc")


def test_pickled_arrays_are_never_loaded(tmp_path):
    with pytest.raises(InputError, match="pickled"):
        open_image(writers.write_npy(tmp_path / "a.npy", CUBE.astype(object)))


def test_limits_are_refused_at_opening(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="5,000 bands, over the limit"):
        open_image(writers.write_npy(tmp_path / "a.npy", np.zeros((5000, 1, 2))), band_axis="first")
    monkeypatch.setattr(access, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(InputError, match=r"read whole.*-v7\.3"):
        open_image(writers.write_matlab(tmp_path / "a.mat", cube=LAST))
    with pytest.raises(InputError, match="smaller chunks"):
        open_image(writers.write_matlab_73(tmp_path / "b.mat", cube=LAST))
