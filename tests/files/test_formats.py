"""One cube in every format, and what holds for all of them."""

import multiprocessing
import os
import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ablations.data.files import access, rasters
from ablations.data.files.opening import open_image, open_labels
from ablations.data.raster import Window
from ablations.errors import InputError
from tests.files import writers

CUBE, WAVELENGTHS = writers.make_cube(7, 19, 37), writers.make_wavelengths(7)[[0, 1, 3, 2, 4, 5, 6]]
LAST = CUBE.transpose(1, 2, 0)
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}


def envi(**options):
    return ".img", lambda path: writers.write_envi(path, CUBE, WAVELENGTHS, **options) and path


def geotiff(**options):
    return ".tif", lambda path: writers.write_geotiff(path, CUBE, WAVELENGTHS, **options)


def hdf5(array, **options):
    return ".h5", lambda path: writers.write_hdf5(
        path, {"a/cube": array, "b/Wavelength": WAVELENGTHS}, **options
    )


def netcdf(array, *dimensions):
    coordinates = {name: WAVELENGTHS.astype("f4") if name == "wavelength" else None for name in dimensions}
    return ".nc", lambda path: writers.write_netcdf(path, array, coordinates)


def npy(array):
    return ".npy", lambda path: writers.write_npy(path, array)


FORMATS = {
    **{
        f"envi-{interleave}-{order}": envi(interleave=interleave, byte_order=order)
        for interleave in ("bsq", "bil", "BIP")
        for order in (0, 1, None)
    },
    "envi-offset": envi(offset=128),
    **{
        f"tiff-{interleave}-{order}-{name}": geotiff(interleave=interleave, endianness=order, **options)
        for interleave in ("pixel", "band")
        for order in ("little", "big")
        for name, options in {"strips": {"blockysize": 4}, "tiles": TILED, "lzw": {"compress": "lzw"}}.items()
    },
    "bigtiff": geotiff(bigtiff="yes"),
    "matlab-5": (".mat", lambda path: writers.write_matlab(path, note="a", cube=LAST, wl=WAVELENGTHS)),
    "matlab-7.3": (".mat", lambda path: writers.write_matlab_73(path, cube=LAST, wl=WAVELENGTHS / 1000)),
    "hdf5-first": hdf5(CUBE),
    "hdf5-last-big": hdf5(LAST.astype(">f8"), compression="gzip"),
    "netcdf-dated": netcdf(CUBE[None], "time", "wavelength", "y", "x"),
    "netcdf-middle": netcdf(CUBE.transpose(1, 0, 2), "y", "wavelength", "x"),
    "npy-first": npy(CUBE),
    "npy-last-big": npy(LAST.astype(">i4", order="C")),
    "npy-first-fortran": npy(np.asfortranarray(CUBE)),
    "npy-last-fortran": npy(np.asfortranarray(LAST)),
}
ONE_OF_EACH = [
    "envi-bil-0",
    "bigtiff",
    "tiff-pixel-little-lzw",
    "matlab-5",
    "matlab-7.3",
    "netcdf-dated",
    "npy-first",
]


def written(folder, name, case=str.lower):
    suffix, write = FORMATS[name]
    return write(folder / f"scène {name} #1{case(suffix)}")


def opened(path):
    return open_image(path, wavelengths=WAVELENGTHS if path.suffix.lower() == ".npy" else None)


def assert_reads_the_cube(image):
    generator = np.random.default_rng(0)
    np.testing.assert_array_equal(image.read(image.extent, np.arange(7)), CUBE.astype("f4"), strict=True)
    for bands in ([6, 0], [3], [2, 2, 1], [1, 2, 3], [5, 4, 3, 2, 1, 0]):
        row, column = generator.integers(19), generator.integers(37)
        window = Window(row, column, generator.integers(19 - row) + 1, generator.integers(37 - column) + 1)
        values = image.read(window, np.array(bands))
        np.testing.assert_array_equal(values, CUBE[bands, *window.slices])
        assert values.flags.c_contiguous and values.flags.writeable
        values[:] = 0  # must not reach a cache


@pytest.mark.parametrize(
    ("name", "case"), [(name, str.lower) for name in FORMATS] + [(name, str.upper) for name in ONE_OF_EACH]
)
def test_every_format_gives_the_same_reads(tmp_path, monkeypatch, name, case):
    image = opened(written(tmp_path, name, case))
    assert (image.rows, image.columns, image.bands) == (19, 37, 7)
    np.testing.assert_array_equal(image.wavelengths_nm, WAVELENGTHS)
    assert_reads_the_cube(image)
    # The paths that large files take: seeking past gaps, and reading in pieces.
    monkeypatch.setattr(rasters, "SKIPPED_BYTES", 8)
    monkeypatch.setattr(rasters, "CACHED_VALUES", 100)
    monkeypatch.setattr(rasters, "READ_BYTES", 300)
    assert_reads_the_cube(pickle.loads(pickle.dumps(image)))


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "tiff-band-big-tiles"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.6, 0.995])
def test_a_truncated_file_is_refused_at_opening(tmp_path, name, kept):
    path = (
        writers.write_matlab(tmp_path / "a.mat", cube=LAST) if name == "matlab-5" else written(tmp_path, name)
    )
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(InputError, match=re.escape(path.name) + ".*(truncated|empty)"):
        opened(path)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_file_that_breaks_later_is_named(tmp_path, name):
    path = written(tmp_path, name)
    image = opened(path)
    image.read(image.extent, np.arange(7))
    os.truncate(path, 200)
    with pytest.raises(InputError, match=re.escape(path.name)):
        image.read(image.extent, np.arange(7))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_what_the_parent_has_already_read(tmp_path, method):
    images = [opened(written(tmp_path, name)) for name in ONE_OF_EACH]
    for image in images:
        assert_reads_the_cube(image)
    with ProcessPoolExecutor(2 if method == "fork" else 1, multiprocessing.get_context(method)) as workers:
        reads = [workers.submit(image.read, image.extent, np.arange(7)) for image in images * 3]
        for read in reads:
            np.testing.assert_array_equal(read.result(), CUBE)


def test_many_images_hold_few_files_and_no_values(tmp_path):
    before = len(list(Path("/dev/fd").iterdir()))
    images = []
    for copy in range(6):
        (tmp_path / str(copy)).mkdir()
        images += [opened(written(tmp_path / str(copy), name)) for name in ONE_OF_EACH]
    for image in images:
        image.read(image.extent, np.arange(7))
        assert len(pickle.dumps(image)) < CUBE.nbytes / 4
    assert len(list(Path("/dev/fd").iterdir())) <= before + access.MAX_OPEN_FILES


CODES = CUBE[0] % 5
LABEL_FORMATS = {
    "envi.img": lambda path: writers.write_envi(path, CODES.astype("u1")),
    "float.tif": lambda path: writers.write_geotiff(path, CODES.astype("f4"), compress="deflate"),
    "grey.PNG": lambda path: writers.write_png(path, CODES.astype("u2")),
    "grey as rgb.png": lambda path: writers.write_png(path, np.stack([CODES.astype("u1")] * 3)),
    "5.mat": lambda path: writers.write_matlab(path, cube=LAST, gt=CODES, wl=WAVELENGTHS, classes=5),
    "7.mat": lambda path: writers.write_matlab_73(path, cube=LAST, gt=CODES.astype(float), wl=WAVELENGTHS),
    "first.h5": lambda path: writers.write_hdf5(path, {"cube": CUBE[0, 0], "gt": CODES[None]}),
    "last.npy": lambda path: writers.write_npy(path, np.asfortranarray(CODES[..., None].astype(">u8"))),
}


@pytest.mark.parametrize("name", LABEL_FORMATS)
def test_every_format_gives_the_same_labels(tmp_path, name):
    labels = pickle.loads(pickle.dumps(open_labels(LABEL_FORMATS[name](tmp_path / name))))
    np.testing.assert_array_equal(labels.read(labels.extent), CODES.astype(np.int64), strict=True)
    np.testing.assert_array_equal(labels.read(Window(2, 30, 5, 7)), CODES[2:7, 30:])
