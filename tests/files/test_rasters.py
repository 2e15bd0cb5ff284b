"""What real ENVI files, GeoTIFFs and label maps do."""

import os

import numpy as np
import pytest
import rasterio

from ablations.data.files import access
from ablations.data.files.alignment import check_aligned
from ablations.data.files.opening import open_image, open_labels
from ablations.data.raster import NO_CODE
from ablations.errors import InputError
from tests.files.writers import (
    UTM,
    UTM_MAP_INFO,
    braces,
    make_cube,
    make_wavelengths,
    whole,
    write_envi,
    write_geotiff,
    write_npy,
    write_png,
)

CUBE, WAVELENGTHS = make_cube(), make_wavelengths()


@pytest.mark.parametrize("name", ["cube", "cube.img", "cube.BIL", "flight.v2.dat"])
def test_envi_opens_by_its_header_or_its_data(tmp_path, name):
    header = write_envi(tmp_path / name, CUBE)
    for path in (header, tmp_path / name):
        np.testing.assert_array_equal(whole(open_image(path)), CUBE)
    for path in (header.rename(tmp_path / f"{name}.hdr"), tmp_path / name):
        np.testing.assert_array_equal(whole(open_image(path)), CUBE)


@pytest.mark.parametrize(
    "fields",
    [
        {"wavelength": braces(WAVELENGTHS / 1000), "wavelength_units": "Micrometers"},
        {"wavelength": braces(WAVELENGTHS / 1000)},
        {"wavelength": braces(WAVELENGTHS), "wavelength_units": "Micrometers"},
        {"Wavelength": braces(WAVELENGTHS), "wavelength_units": "Unknown"},
        {"band_names": braces(f"{value} Nanometers" for value in WAVELENGTHS)},
    ],
)
def test_envi_wavelengths_in_any_unit(tmp_path, fields):
    image = open_image(write_envi(tmp_path / "a.img", CUBE, **fields))
    np.testing.assert_array_equal(image.wavelengths_nm, WAVELENGTHS)


def test_an_envi_header_saved_on_windows_keeps_all_its_facts(tmp_path):
    cube = CUBE.copy()
    cube[:, 2, 3] = -9999
    header = write_envi(
        tmp_path / "a.img",
        cube,
        WAVELENGTHS,
        description="{\nbands = 3, " + "long " * 3000 + "}\n; lines = 1",
        bbl=braces([1, 0.0, 1, 1, 0, 1]),
        data_ignore_value="-9.99900000e+003",
        data_gain_values=braces(range(1, 7)),
        map_info=UTM_MAP_INFO,
    )
    header.write_text(header.read_text(), encoding="utf-8-sig", newline="\r\n")
    image = open_image(header)
    assert (image.bad_bands, image.resolution_m, image.dtype) == ((1, 4), 20, "int16")
    assert image.georeferencing["transform"] == UTM["transform"]
    assert rasterio.CRS.from_wkt(image.georeferencing["crs"]).to_epsg() == 32616
    expected = np.where(cube == -9999, np.nan, cube * np.arange(1, 7)[:, None, None])
    np.testing.assert_array_equal(whole(image), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lines": None}, "lacks `lines`"),
        ({"samples": "many"}, "samples = many"),
        ({"data_type": 6}, "data type = 6"),
        ({"data_type": 1}, "has 1,848 bytes, but a.hdr describes 924"),
        ({"bands": 5000}, "limit of 4,096"),
        ({"bbl": "{1, 0}"}, "`bbl = 1, 0`, which has 2 values, not 6"),
        ({"file_compression": 1}, "gunzip"),
        ({"wavelength": "{400, 500"}, "no closing brace"),
        ({"wavelength": "{400, 500}"}, "6 bands, but the file itself lists 2 wavelengths"),
        ({"wavelength": "{400, 500, x, 700, 800, 900}"}, "not a number"),
        ({"wavelength": "{400, 500, 0.6, 700, 800, 900}"}, "band 2 .* 0.6"),
        ({"wavelength": braces(WAVELENGTHS), "wavelength_units": "Wavenumber"}, "in Wavenumber"),
    ],
)
def test_a_wrong_envi_header_is_explained(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        open_image(write_envi(tmp_path / "a.img", CUBE, **fields))


def test_envi_needs_exactly_one_pair_of_files(tmp_path):
    header = write_envi(tmp_path / "a.img", CUBE)
    write_envi(tmp_path / "a.dat", CUBE)
    with pytest.raises(InputError, match=r"a\.dat and a\.img"):
        open_image(header)
    with pytest.raises(InputError, match="no data file"):
        open_image(header.rename(tmp_path / "b.hdr"))
    with pytest.raises(InputError, match=r"no ENVI header a\.hdr"):
        open_image(tmp_path / "a.img")


def test_a_list_of_wavelengths_replaces_the_images_own(tmp_path):
    header = write_envi(tmp_path / "a.img", CUBE, [400, -1])
    np.savetxt(tmp_path / "bands.txt", WAVELENGTHS)
    np.testing.assert_array_equal(
        open_image(header, wavelengths=tmp_path / "bands.txt").wavelengths_nm, WAVELENGTHS
    )
    np.savetxt(tmp_path / "bands.txt", WAVELENGTHS[:5])
    with pytest.raises(InputError, match=r"6 bands, but .*bands\.txt lists 5"):
        open_image(header, wavelengths=tmp_path / "bands.txt")


def test_band_numbers_and_years_are_not_wavelengths(tmp_path):
    assert open_image(write_envi(tmp_path / "a.img", CUBE, range(1, 7))).wavelengths_nm is None
    assert (
        open_image(write_envi(tmp_path / "a.img", CUBE, band_names=braces(range(2015, 2021)))).wavelengths_nm
        is None
    )


@pytest.mark.parametrize("compress", ["none", "deflate"])
@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("int16", -32768, -32768),
        ("uint16", 0, 0),
        ("float32", np.nan, None),
        ("float32", np.inf, None),
        ("float32", -9999.9, -9999.9),
        ("float32", np.finfo("f4").min, -3.4e38),
        ("float64", np.finfo("f8").min, None),
    ],
)
def test_geotiff_no_data_becomes_nan(tmp_path, compress, dtype, value, tag):
    cube, expected = CUBE.astype(dtype), CUBE.astype("f4")
    cube[1], cube[:, 4, 5] = value, value
    expected[1], expected[:, 4, 5] = np.nan, np.nan
    image = open_image(write_geotiff(tmp_path / "a.tif", cube, nodata=tag, compress=compress))
    np.testing.assert_array_equal(whole(image), expected)
    assert image.wavelengths_nm is None and image.georeferencing is None


def test_a_geotiffs_mask_scale_and_offset_apply(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", CUBE, **UTM)
    with rasterio.open(path, "r+") as file:
        file.write_mask(CUBE[0] > 1000)
        file.scales, file.offsets = [0.5] * 6, range(6)
    expected = np.where(CUBE[0] > 1000, CUBE / 2 + np.arange(6)[:, None, None], np.nan)
    np.testing.assert_array_equal(
        open_image(path).read(open_image(path).extent, np.array([4, 1])), expected[[4, 1]]
    )


@pytest.mark.parametrize(
    "tag",
    [
        lambda file, band, value: file.update_tags(band, WAVELENGTH=value / 1000),
        lambda file, band, value: file.update_tags(band, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=value / 1000),
        lambda file, band, value: file.set_band_description(band, f"Band {band} ({value} nm)"),
        lambda file, band, value: file.update_tags(wavelength=braces(WAVELENGTHS)),
    ],
)
def test_geotiff_wavelengths_in_any_tag(tmp_path, tag):
    path = write_geotiff(tmp_path / "a.tif", CUBE, **UTM)
    with rasterio.open(path, "r+") as file:
        for band, value in enumerate(WAVELENGTHS, 1):
            tag(file, band, value)
    np.testing.assert_array_equal(open_image(path).wavelengths_nm, WAVELENGTHS)


def test_a_header_describes_a_tiff_only_if_it_says_so(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", CUBE)
    write_envi(tmp_path / "a.img", CUBE, WAVELENGTHS)
    assert open_image(path).wavelengths_nm is None
    header = write_envi(tmp_path / "a.img", CUBE * 0, WAVELENGTHS, file_type="TIFF")
    for image in (open_image(path), open_image(header)):
        np.testing.assert_array_equal(image.wavelengths_nm, WAVELENGTHS)
        np.testing.assert_array_equal(whole(image), CUBE)


@pytest.mark.parametrize(
    ("crs", "metres"), [("EPSG:32616", 20), ("EPSG:2263", 6.096012), ("EPSG:4326", None), (None, None)]
)
def test_resolution_needs_a_projected_crs(tmp_path, crs, metres):
    assert open_image(write_geotiff(tmp_path / "a.tif", CUBE, **UTM | {"crs": crs})).resolution_m == metres


def test_wrong_paths_and_options_name_their_key(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", CUBE)
    for call, message in [
        (lambda: open_image(tmp_path / "b.tif"), "does not exist. Check data.image"),
        (lambda: open_labels(tmp_path), "is not a file. Check data.labels"),
        (lambda: open_image(path, wavelengths=tmp_path / "b.txt"), "Check data.wavelengths"),
        (lambda: open_image(path, band_axis="second"), "data.band_axis=second"),
        (lambda: open_image(path, variable="cube"), "Leave data.variable unset"),
        (lambda: open_labels(path), "6 bands, but labels are one"),
        (lambda: open_image(write_png(tmp_path / "a.png", CUBE[0].astype("u1"))), "only for labels"),
        (lambda: open_image(write_geotiff(tmp_path / "c.tif", CUBE.astype("c8"))), "complex64"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_block_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(InputError, match=r"read whole.*TILED=YES"):
        open_image(write_geotiff(tmp_path / "a.tif", CUBE, compress="lzw"))
    np.testing.assert_array_equal(whole(open_image(write_geotiff(tmp_path / "b.tif", CUBE))), CUBE)


@pytest.mark.parametrize(
    ("dtype", "code", "no_data"), [("u4", 3301090205, 0), ("f8", -3301090205, np.nan), ("i8", 2**62 + 1, -1)]
)
def test_class_codes_stay_exact(tmp_path, dtype, code, no_data):
    labels = open_labels(
        write_geotiff(tmp_path / "a.tif", np.array([[code, no_data, 7]], dtype), nodata=no_data)
    )
    assert labels.read(labels.extent).tolist() == [[code, NO_CODE, 7]]


@pytest.mark.parametrize(
    ("dtype", "code", "message"),
    [
        ("f4", 2.5, "not an integer"),
        ("f4", 3301090205, "float32 cannot hold"),
        ("u8", 2**63, "beyond int64"),
    ],
)
def test_codes_that_would_change_are_refused(tmp_path, dtype, code, message):
    labels = open_labels(write_npy(tmp_path / "a.npy", np.array([[1, 1], [code, 1]], dtype)))
    with pytest.raises(InputError, match=f"row 1, column 0, which .*{message}"):
        labels.read(labels.extent)


def test_coloured_and_truncated_pngs_are_refused(tmp_path):
    with pytest.raises(InputError, match="colours, not class codes"):
        open_labels(write_png(tmp_path / "a.png", CUBE[:3].astype("u1")))
    path = write_png(tmp_path / "b.png", CUBE[0].astype("u1"))
    os.truncate(path, path.stat().st_size - 60)
    with pytest.raises(InputError, match=r"b\.png.*truncated"):
        open_labels(path)


def test_labels_must_lie_on_the_images_grid(tmp_path):
    image = open_image(write_geotiff(tmp_path / "image.tif", CUBE, **UTM))

    def check(codes, transform):
        place = UTM | {"transform": transform} if transform else {}
        check_aligned(image, open_labels(write_geotiff(tmp_path / "labels.tif", codes, **place)))

    check(CUBE[0], None)
    check(CUBE[0], rasterio.Affine(20, 0, 500_010, 0, -20, 4_479_990))
    for codes, transform, message in [
        (CUBE[0, 1:], None, "labels.tif is 10 x 14 pixels, but .*image.tif is 11 x 14. Crop"),
        (CUBE[0].T, None, "Transpose"),
        (CUBE[0], rasterio.Affine(20, 0, 500_000, 0, 20, 4_479_780), "flipped"),
    ]:
        with pytest.raises(InputError, match=message):
            check(codes, transform)
