"""Cubes and labels as MATLAB, missions and benchmarks store them."""

import pickle

import h5py
import numpy as np
import pytest
import scipy.sparse
import tifffile
from rasterio import CRS

from ablations.data.files.opening import open_image, open_labels
from ablations.data.inspection import describe
from ablations.data.raster import Window
from ablations.errors import InputError
from tests.files import writers
from tests.files.writers import UTM, braces, set_attributes, whole, write_hdf5

CUBE, WAVELENGTHS = writers.make_cube(), writers.make_wavelengths()
LAST, MIDDLE, CODES = CUBE.transpose(1, 2, 0), CUBE.transpose(1, 0, 2), CUBE[0] % 5
MATRIX = LAST.reshape(-1, 6, order="F").T  # as MATLAB's reshape(cube, [], 6)' gives
GRID = {"nRow": np.array(11.0), "nCol": np.array(14.0)}
EITHER_VERSION = pytest.mark.parametrize("write", [writers.write_matlab, writers.write_matlab_73])


def assert_holds(image, cube, wavelengths=WAVELENGTHS):
    image = pickle.loads(pickle.dumps(image))
    np.testing.assert_allclose(whole(image), cube, 1e-6)
    np.testing.assert_allclose(image.read(Window(2, 3, 4, 5), np.array([5, 1])), cube[[5, 1], 2:6, 3:8], 1e-6)
    np.testing.assert_array_equal(image.wavelengths_nm, wavelengths)


def assert_on_the_map(image, metres=20):
    assert image.georeferencing["transform"][:6] == (metres, 0, 500_000, 0, -metres, 4_480_000)
    assert (CRS.from_wkt(image.georeferencing["crs"]).to_epsg(), image.resolution_m) == (32616, metres)


@EITHER_VERSION
@pytest.mark.parametrize("matrix", [MATRIX, MATRIX.T])
def test_a_matrix_of_pixels_is_folded_column_by_column(tmp_path, write, matrix):
    path = write(
        tmp_path / "a.mat", Y=matrix, gt=CODES.ravel("F"), wl=WAVELENGTHS, nBand=np.array(224), **GRID
    )
    assert_holds(open_image(path), CUBE)
    labels = open_labels(path)
    np.testing.assert_array_equal(labels.read(labels.extent), CODES)
    with pytest.raises(InputError, match="needs nRow and nCol"):
        open_image(write(tmp_path / "b.mat", Y=matrix))


@EITHER_VERSION
def test_selected_bands_pick_the_good_bands_or_their_wavelengths(tmp_path, write):
    image = open_image(write(tmp_path / "a.mat", Y=MATRIX, SlectBands=np.array([2, 3, 5]), **GRID))
    assert image.bad_bands == (0, 3, 5)
    sensor, chosen = writers.make_wavelengths(9), np.array([2, 3, 4, 6, 7, 9])
    image = open_image(write(tmp_path / "b.mat", Y=MATRIX, SlectBands=chosen, waveLength=sensor, **GRID))
    assert_holds(image, CUBE, sensor[chosen - 1])
    assert image.bad_bands == ()


@EITHER_VERSION
def test_bands_are_wavelengths_unless_they_number_bands(tmp_path, write):
    good = np.array([1, 1, 0, 1, 1, 1])
    image = open_image(write(tmp_path / "a.mat", rad=LAST, rgb=LAST[..., :3], bands=WAVELENGTHS, bbl=good))
    assert_holds(image, CUBE)
    assert image.bad_bands == (2,)
    numbered = write(tmp_path / "b.mat", cube=LAST, bands=np.array([1, 2, 4, 5, 8, 9]))
    assert open_image(numbered).wavelengths_nm is None


def test_matlab_structs_cells_and_sparse_labels(tmp_path):
    hsi = {
        "Data": LAST,
        "info": {"wavelength": WAVELENGTHS, "name": "a"},
        "truth": {"labels": CODES, "x": CUBE[1]},
    }
    cell = np.empty(1, object)
    cell[0] = {"gt": CODES}
    path = writers.write_matlab(tmp_path / "a.mat", hsi=hsi)
    assert_holds(open_image(path), CUBE)
    with pytest.raises(InputError, match=r"hsi/truth/labels \(11 x 14\)"):
        open_labels(path)
    for labels in (
        open_labels(path, variable="hsi.truth.labels"),
        open_labels(writers.write_matlab(tmp_path / "b.mat", GT=cell)),
        open_labels(
            writers.write_matlab(tmp_path / "c.mat", gt=scipy.sparse.csc_matrix(CODES.astype(float)))
        ),
    ):
        np.testing.assert_array_equal(labels.read(labels.extent), CODES)


@pytest.mark.parametrize(
    "evidence", [{"band_axis": "middle"}, {"wavelengths": WAVELENGTHS}, {"label_shape": (11, 14)}]
)
def test_bands_may_be_the_middle_axis(tmp_path, evidence):
    np.testing.assert_array_equal(
        whole(open_image(writers.write_npy(tmp_path / "a.npy", MIDDLE), **evidence)), CUBE
    )


def test_the_middle_axis_loses_a_tie(tmp_path):
    path = writers.write_npy(tmp_path / "a.npy", writers.make_cube(9, 6, 6))
    assert open_image(path, wavelengths=WAVELENGTHS).read(Window(0, 0, 1, 2), np.array([0])).tolist() == [
        [np.load(path)[0, :2, 0].tolist()]
    ]


@pytest.mark.parametrize("imagej", [False, True])
def test_a_stack_with_tags_for_its_first_page_alone_is_a_cube(tmp_path, imagej):
    """ImageJ writes every stack over 4 GB like that."""
    tifffile.imwrite(path := tmp_path / "a.tif", CUBE, imagej=imagej, truncate=True, photometric="minisblack")
    assert_holds(open_image(path, wavelengths=WAVELENGTHS), CUBE)


@pytest.mark.parametrize("array", [CUBE, LAST])
def test_a_tiff_of_pages_is_a_cube(tmp_path, array):
    path = writers.write_geotiff(tmp_path / "a #1.tif", array[0])
    for page in array[1:]:
        writers.write_geotiff(path, page, append_subdataset="yes")
    assert_holds(open_image(path, wavelengths=WAVELENGTHS), CUBE)
    with pytest.raises(InputError, match=f"holds {len(array)} images as pages"):
        open_labels(path)


@pytest.mark.parametrize(
    ("listed", "good", "bad"),
    [
        (WAVELENGTHS * [0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1], [0, 1, 2, 3]),
        (WAVELENGTHS * [0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 1, 5]),
        (WAVELENGTHS * [-1, 1, np.nan, 1, 1, 1], [0, 1, 0, 1, 1, 1], [0, 2]),
    ],
)
def test_an_uncalibrated_band_is_a_bad_one(tmp_path, listed, good, bad):
    facts = describe(open_image(writers.write_envi(tmp_path / "a.img", CUBE, listed, bbl=braces(good))))
    expected = np.where(listed > 0, listed, 0)
    assert (facts["bad_bands"], facts["wavelengths_nm"]) == (bad, expected.tolist())
    np.savetxt(tmp_path / "bands.txt", expected, "%g")
    bare = open_image(writers.write_npy(tmp_path / "a.npy", CUBE), wavelengths=tmp_path / "bands.txt")
    assert list(bare.bad_bands) == bad


@pytest.mark.parametrize(
    ("unit", "nanometres"), [("Angstroms", 0.1), ("Millimeters", 1e6), ("Centimeters", 1e7)]
)
def test_envis_rarer_units(tmp_path, unit, nanometres):
    writers.write_envi(tmp_path / "a.pix", CUBE, WAVELENGTHS / nanometres, wavelength_units=unit)
    assert_holds(open_image(tmp_path / "a.hdr"), CUBE)


def write_prisma(path, level, **attributes):
    fields = f"HDFEOS/SWATHS/PRS_{level}_HCO/Data Fields"
    stored = MIDDLE.astype("u2")
    stored[0, :, 0] = 0
    cubes = {
        "VNIR_Cube": stored[:, :4],
        "SWIR_Cube": stored[:, 4:],
        "VNIR_PIXEL_L2_ERR_MATRIX": stored[:, :4],
    }
    write_hdf5(path, {f"{fields}/{name}": cube for name, cube in cubes.items()})
    listed = {
        "List_Cw_Vnir": np.float32([0, 977.4, 700.1, 402.4]),
        "List_Cw_Swir": np.float32([2497.1, 943.4]),
    }
    return set_attributes(path, "/", **listed, List_Cw_Swir_Flags=np.uint8([1, 0]), **attributes), stored


def test_prisma_joins_its_spectrometers(tmp_path):
    scales = {"L2ScaleVnirMin": 0.0, "L2ScaleVnirMax": 1.0, "L2ScaleSwirMin": 0.25, "L2ScaleSwirMax": 0.75}
    corner = {"Product_ULcorner_easting": 500_015.0, "Product_ULcorner_northing": 4_479_985.0}
    path, stored = write_prisma(tmp_path / "a.he5", "L2D", Epsg_Code=np.uint32(32616), **scales, **corner)
    fractions = np.where(stored == 0, np.nan, stored / 65535).transpose(1, 0, 2)
    image = open_image(path)
    assert_holds(
        image,
        np.concatenate([fractions[:4], 0.25 + fractions[4:] / 2]),
        [0, 977.4, 700.1, 402.4, 2497.1, 943.4],
    )
    assert image.bad_bands == (0, 5)
    assert_on_the_map(image, 30)

    path, stored = write_prisma(tmp_path / "b.he5", "L1", ScaleFactor_Swir=100.0, Offset_Swir=2.0)
    swir = open_image(path, variable="SWIR_Cube")
    np.testing.assert_allclose(whole(swir), stored[:, 4:].transpose(1, 0, 2) / 100 - 2, 1e-6)


def write_pace(path, cubes, lists):
    """Dimensions are at the root, and the variables along them are in groups."""
    with h5py.File(path, "w") as file:
        for name, (values, dimensions) in (cubes | lists).items():
            file[name] = values
            for axis, dimension in enumerate(dimensions):
                scale = file.require_dataset(dimension, (values.shape[axis],), "f4")
                scale.make_scale("This is a netCDF dimension but not a netCDF variable.")
                file[name].dims[axis].attach_scale(scale)
    return path


def test_pace_takes_the_list_along_the_cubes_own_dimension(tmp_path):
    cube = LAST, ["number_of_lines", "pixels_per_line", "wavelength_3d"]
    lists = {
        "sensor/wavelength": (WAVELENGTHS + 50, ["number_of_bands"]),
        "sensor/wavelength_3d": (WAVELENGTHS, []),
    }
    assert_holds(
        open_image(write_pace(tmp_path / "a.nc", {"data/Rrs": cube, "data/Rrs_unc": cube}, lists)), CUBE
    )

    parts = {"blue": slice(0, 3), "red": slice(3, 6)}
    cubes = {
        f"data/rhot_{part}": (CUBE[span], [f"{part}_bands", "scans", "pixels"])
        for part, span in parts.items()
    }
    lists = {
        f"sensor/{part}_wavelength": (WAVELENGTHS[span], [f"{part}_bands"]) for part, span in parts.items()
    }
    cubes["data/coarse"] = CUBE[:3, :5], ["red_bands", "few_scans", "pixels"]
    path = write_pace(tmp_path / "b.nc", cubes, lists)
    assert_holds(open_image(path, variable="rhot_blue+rhot_red"), CUBE)
    with pytest.raises(InputError, match="11 x 14 and 5 x 14 pixels, so they cannot be joined"):
        open_image(path, variable="rhot_blue+coarse")


def test_neon(tmp_path):
    arrays = {
        "Reflectance_Data": np.where(CODES[..., None], LAST, np.int16(-9999)),
        "Metadata/Spectral_Data/Wavelength": WAVELENGTHS,
        "Metadata/Ancillary_Imagery/Weather_Quality_Indicator": LAST[..., :3],
        "Metadata/Coordinate_System/Map_Info": "UTM, 1.000, 1.000, 500000.00, 4480000.0, 1.00, 1.00, "
        "16, North, WGS-84, units=Meters, 0",
    }
    path = write_hdf5(tmp_path / "a.h5", {f"SITE/Reflectance/{name}": item for name, item in arrays.items()})
    set_attributes(path, "SITE/Reflectance", Band_Window_1_Nanometers=[1200, 1445])
    set_attributes(path, "SITE/Reflectance/Reflectance_Data", Scale_Factor=[1e4], Data_Ignore_Value=[-9999.0])
    image = open_image(path)
    assert_holds(image, np.where(CODES, CUBE / 1e4, np.nan))
    assert image.bad_bands == (2,)
    assert_on_the_map(image, 1)


def test_tanager(tmp_path):
    cube = "HDFEOS/GRIDS/HYP/Data Fields/surface_reflectance"
    grid = 'GridName="HYP"\n\tUpperLeftPointMtrs=(500000.0,4480000.0)\n\tLowerRightMtrs=(500280.0,4479780.0)'
    arrays = {
        cube: CUBE,
        f"{cube}_uncertainty": CUBE // 9,
        "HDFEOS INFORMATION/StructMetadata.0": np.bytes_(grid),
    }
    path = set_attributes(write_hdf5(tmp_path / "a.h5", arrays), "HDFEOS/GRIDS/HYP", epsg_code=32616)
    image = open_image(
        set_attributes(path, cube, wavelengths=WAVELENGTHS, good_wavelengths=[1, 0, 1, 1, 1, 1])
    )
    assert_holds(image, CUBE)
    assert image.bad_bands == (1,)
    assert_on_the_map(image)


@pytest.mark.parametrize(
    ("suffix", "gain", "offset"),
    [("XML", "GainOfBand", "OffsetOfBand"), ("xml", "gainOfBand", "offsetOfBand")],
)
def test_enmap_and_desis_are_described_by_their_xml(tmp_path, suffix, gain, offset):
    bands = "".join(
        f"<band><wavelengthCenterOfBand>{centre}</wavelengthCenterOfBand>"
        f"<{gain}>0.0001</{gain}><{offset}>2</{offset}></band>"
        for centre in WAVELENGTHS
    )
    described = (
        f"<level_X><specific><bandCharacterisation>{bands}</bandCharacterisation></specific></level_X>"
    )
    (tmp_path / f"L2A-METADATA.{suffix}").write_text(described)
    assert_holds(
        open_image(writers.write_geotiff(tmp_path / "L2A-SPECTRAL_IMAGE.TIF", CUBE, **UTM)), CUBE / 1e4 + 2
    )
    part = open_image(writers.write_geotiff(tmp_path / "L2A-SPECTRAL_IMAGE_SWIR.TIF", CUBE[2:]))
    assert part.wavelengths_nm is None
