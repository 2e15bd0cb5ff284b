"""The reader that compares the tags itself gives GDAL's values, or declines the file."""

import numpy as np
import pytest
import tifffile

from ablations.data.files import open_image
from ablations.data.files.gdal import open_dataset
from ablations.data.files.plain_tiff import open_plain_tiff
from ablations.data.raster import Window
from tests.files.writers import UTM, make_cube, make_wavelengths, write_geotiff

WINDOW, BANDS = Window(2, 3, 8, 9), np.array([4, 0, 5])


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "float32"])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("packing", [{}, {"compress": "deflate"}, {"compress": "lzw", "predictor": 2}])
def test_it_reads_the_window_and_its_no_data(tmp_path, dtype, interleave, packing):
    cube = make_cube(dtype=dtype)
    cube[:, 3:5, 4] = 0
    profile = {"nodata": 0, "interleave": interleave, "blockysize": 4, **packing, **UTM}
    image = open_plain_tiff(write_geotiff(tmp_path / "a.tif", cube, make_wavelengths(), **profile))
    expected = np.where(cube == 0, np.nan, cube)[BANDS, *WINDOW.slices]
    np.testing.assert_array_equal(image.read(WINDOW, BANDS), expected)


@pytest.mark.parametrize(
    "profile",
    [{"compress": "lerc"}, {"tiled": True}, {"endianness": "big"}, {"bigtiff": "yes"}, {"nbits": 13}],
)
def test_it_declines_other_layouts(tmp_path, profile):
    assert open_plain_tiff(write_geotiff(tmp_path / "a.tif", make_cube(dtype="uint16"), **profile)) is None


def edited(edit):
    def change(path):
        with open_dataset(path, "r+", driver="GTiff") as file:
            edit(file)

    return change


@pytest.mark.parametrize(
    "change",
    [
        edited(lambda file: setattr(file, "scales", [0.5] * 6)),
        edited(lambda file: setattr(file, "offsets", [1] * 6)),
        edited(lambda file: file.write_mask(np.eye(11, 14, dtype=bool))),
        lambda path: path.with_name("a.tif.aux.xml").write_text(
            '<PAMDataset><PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand></PAMDataset>'
        ),
        lambda path: path.with_name("a.hdr").write_text(
            "ENVI\nfile type = TIFF\nbands = 6\ndata gain values = {2,2,2,2,2,2}\n"
        ),
    ],
)
def test_it_declines_whatever_changes_the_values(tmp_path, change):
    path = write_geotiff(tmp_path / "a.tif", make_cube(), **UTM)
    change(path)
    assert not np.array_equal(open_image(path).read(WINDOW, BANDS), make_cube()[BANDS, *WINDOW.slices])
    assert open_plain_tiff(path) is None


@pytest.mark.parametrize("compress", ["none", "deflate"])
def test_it_declines_a_file_that_is_cut_anywhere(tmp_path, compress):
    path = write_geotiff(tmp_path / "a.tif", make_cube(), make_wavelengths(), nodata=0, compress=compress)
    whole = path.read_bytes()
    assert open_plain_tiff(path)  # so its layout is known
    for size in range(0, len(whole), 37):
        (tmp_path / "a.tif").write_bytes(whole[:size])
        assert open_plain_tiff(tmp_path / "a.tif") is None


@pytest.mark.parametrize("compress", ["none", "deflate"])
def test_files_of_one_layout_each_give_their_own_values_and_no_data(tmp_path, compress):
    for index, no_data in enumerate((0, 0, 7)):
        cube = np.random.default_rng(index).integers(10, size=(6, 11, 14), dtype="int16")
        path = write_geotiff(tmp_path / f"{index}.tif", cube, nodata=no_data, compress=compress)
        expected = np.where(cube == no_data, np.nan, cube)[BANDS, *WINDOW.slices]
        np.testing.assert_array_equal(open_plain_tiff(path).read(WINDOW, BANDS), expected)


def test_files_of_one_layout_may_start_their_values_at_different_bytes(tmp_path):
    starts = set()
    for seed, description in enumerate(("short", "long" * 50)):
        cube, path = make_cube(seed=seed), tmp_path / f"{seed}.tif"
        tifffile.imwrite(path, cube, planarconfig="separate", description=description, metadata=None)
        image = open_plain_tiff(path)
        np.testing.assert_array_equal(image.read(WINDOW, BANDS), cube[BANDS, *WINDOW.slices])
        starts.add(image.source.start)
    assert len(starts) == 2
