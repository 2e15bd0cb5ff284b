"""Each key that changes a value or its validity is honoured, or refused by name."""

import struct

import h5py
import numpy as np
import pytest
import rasterio

from ablations.data.files.gdal import open_dataset
from ablations.data.files.opening import open_image, open_labels
from ablations.data.files.plain_tiff import open_plain_tiff
from ablations.data.raster import NO_CODE, Window
from ablations.data.scene import scene_from_files
from ablations.errors import InputError
from tests.files.writers import (
    UTM,
    braces,
    make_cube,
    make_wavelengths,
    set_attributes,
    whole,
    write_envi,
    write_geotiff,
    write_hdf5,
    write_png,
)

CUBE, WAVELENGTHS = make_cube(), make_wavelengths()
CODES = (CUBE[0] % 5).astype("u1")


def each(value):
    return braces([value] * 6)


def hdf5(folder, array=CUBE, **attributes):
    return set_attributes(
        write_hdf5(folder / "a.h5", {"cube": array, "wl": WAVELENGTHS}), "cube", **attributes
    )


def codes_in(path):
    labels = open_labels(path)
    return labels.read(labels.extent)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reflectance_scale_factor": 10000.0}, CUBE / 10000),
        ({"reflectance_scale_factor": 0}, CUBE),
        ({"reflectance_scale_factor": 100, "data_gain_values": each(1)}, CUBE / 100),
        ({"reflectance_scale_factor": 100, "data_gain_values": each(0.01)}, CUBE / 100),
        ({"reflectance_scale_factor": 100, "data_offset_values": each(-50)}, (CUBE - 50) / 100),
        ({"data_reflectance_gain_values": each(2), "data_reflectance_offset_values": each(1)}, CUBE * 2 + 1),
        ({"data_reflectance_gain_values": each(2), "data_gain_values": each(3)}, CUBE * 3),
        ({"major_frame_offsets": "{0, 0}", "minor_frame_offsets": 0}, CUBE),
    ],
)
def test_envi_is_scaled_once(tmp_path, fields, expected):
    np.testing.assert_allclose(
        whole(open_image(write_envi(tmp_path / "a.img", CUBE, **fields))), expected, 1e-6
    )


@pytest.mark.parametrize(("interleave", "order"), [("bil", (1, 0, 2)), ("bip", (1, 2, 0))])
def test_envi_skips_the_padding_of_each_line(tmp_path, interleave, order):
    path = tmp_path / "a.img"
    write_envi(path, CUBE, interleave=interleave, byte_order=1, offset=2, major_frame_offsets="{5, 2}")
    path.write_bytes(
        b"--" + b"".join(b"<<<<<%s>>" % line.tobytes() for line in CUBE.transpose(order).astype(">i2"))
    )
    image = open_image(path)
    np.testing.assert_array_equal(whole(image), CUBE)
    np.testing.assert_array_equal(image.read(Window(2, 3, 4, 5), np.array([4, 1])), CUBE[[4, 1], 2:6, 3:8])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("major frame offsets", "{8, 4}"),  # with BSQ
        ("major frame offsets", "{-8, 4}"),
        ("minor frame offsets", "{0, 2}"),
        ("file type", "ENVI Spectral Library"),
        ("file type", "ENVI Meta File"),
        ("read procedures", "{own_spatial, own_spectral}"),
        ("reflectance scale factor", "-1"),
    ],
)
def test_an_envi_key_that_is_not_read_is_named(tmp_path, key, value):
    with pytest.raises(InputError, match=f"a.hdr has `{key} = "):
        open_image(write_envi(tmp_path / "a.img", CUBE, **{key: value}))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"Scale_Factor": [10000.0]}, CUBE / 10000),
        ({"Scale Factor": "100"}, CUBE / 100),
        ({"reflectance_scale_factor": 100, "scale_factor": 1}, CUBE / 100),
        ({"reflectance_scale_factor": 100, "scale_factor": 0.01}, CUBE / 100),
        ({"ScaleFactor": 0.5, "Offset": 0}, CUBE / 2),
        ({"Slope": 2.0, "Intercept": -1.0}, CUBE * 2 - 1),
        ({"scale_factor": 2.0, "Offset": 7}, CUBE * 2),
        ({"scale_factor": np.arange(1, 7)}, CUBE * np.arange(1, 7)[:, None, None]),
        ({"add_offset": 3.0}, CUBE + 3),
        ({"MissingValue": CUBE[0, 0, 0]}, np.where(CUBE[0, 0, 0] == CUBE, np.nan, CUBE)),
        ({"valid_min": np.int16(900)}, np.where(CUBE < 900, np.nan, CUBE)),
        ({"valid_max": CUBE[0, 0, 0]}, np.where(CUBE[0, 0, 0] < CUBE, np.nan, CUBE)),
        ({"valid_range": np.int16([0, 900]), "scale_factor": 0.5}, np.where(CUBE > 900, np.nan, CUBE / 2)),
        ({"valid_range": [0.0, 450.0], "scale_factor": 0.5}, np.where(CUBE > 900, np.nan, CUBE / 2)),
        ({"valid_range": np.int16([900, -2]), "_Unsigned": "true"}, np.where(CUBE < 900, np.nan, CUBE)),
    ],
)
def test_hdf5_attributes_in_any_spelling(tmp_path, attributes, expected):
    np.testing.assert_allclose(whole(open_image(hdf5(tmp_path, **attributes))), expected, 1e-6)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"ScaleFactor": 0.5, "Offset": 3}, "has ScaleFactor and Offset"),
        ({"Scale_Factor": 100, "add_offset": 3}, "has Scale_Factor and add_offset"),
        ({"scale_factor": [1, 2]}, "scale_factor of cube in .* has 2 values, not 1 or 6"),
        ({"scale_factor": 0}, "scale_factor of cube .* is 0"),
        ({"valid_range": "wide open"}, "valid_range .* is not a number"),
        ({"valid_range": [5, 1]}, "valid_range .* leaves no value valid"),
    ],
)
def test_an_hdf5_attribute_that_is_unclear_is_named(tmp_path, attributes, message):
    with pytest.raises(InputError, match=message):
        open_image(hdf5(tmp_path, **attributes))


@pytest.mark.parametrize(
    ("dtype", "fill", "read"), [("i2", -32767, np.nan), ("u2", 65535, np.nan), ("u1", 255, 255)]
)
def test_what_netcdf_never_wrote_is_no_data(tmp_path, dtype, fill, read):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("cube", (2, 1, 2), dtype, fillvalue=fill)[..., 0] = 7
    np.testing.assert_array_equal(whole(open_image(tmp_path / "a.nc", band_axis="first")), [[[7, read]]] * 2)


def test_a_missing_hdf5_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("cube", CUBE.shape, "i2", compression=32015, allow_unknown_filter=True)
    with pytest.raises(InputError, match="HDF5 filter 32015"):
        open_image(tmp_path / "a.h5")


def tagged(folder, cube, band=0, **tags):
    with rasterio.open(write_geotiff(folder / "a.tif", cube, **UTM), "r+") as file:
        for index in file.indexes if band else [0]:
            file.update_tags(index, **tags)
    return folder / "a.tif"


@pytest.mark.parametrize(
    ("dtype", "tags", "expected"),
    [
        ("i2", {"Scale_Factor": 10000}, CUBE / 10000),
        ("i2", {"band": 1, "scale_factor": 0.5, "add_offset": 1}, CUBE / 2 + 1),
        ("i2", {"_FillValue": CUBE[0, 0, 0]}, np.where(CUBE[0, 0, 0] == CUBE, np.nan, CUBE)),
        ("f4", {"scale_factor": 0.5, "nodata": None}, CUBE),
    ],
)
def test_a_converted_geotiff_keeps_its_meaning_as_text(tmp_path, dtype, tags, expected):
    path = tagged(tmp_path, CUBE.astype(dtype), **tags)
    np.testing.assert_allclose(whole(open_image(path)), expected, 1e-6)
    assert open_plain_tiff(path) is None


def test_a_geotiffs_mask_and_no_data_value_both_apply(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", CUBE, nodata=CUBE.max(), **UTM)
    with rasterio.open(path, "r+") as file:
        file.write_mask(CODES > 0)
    np.testing.assert_array_equal(
        whole(open_image(path)), np.where((CODES > 0) & (CUBE.max() > CUBE), CUBE, np.nan)
    )


def test_each_band_may_have_its_own_no_data_value(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.int16([[[1, 2, 3]]] * 2))
    bands = (
        f'<PAMRasterBand band="{band}"><NoDataValue>{band}</NoDataValue></PAMRasterBand>' for band in (1, 2)
    )
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")
    np.testing.assert_array_equal(whole(open_image(path)), [[[np.nan, 2, 3]], [[1, np.nan, 3]]])


def test_an_alpha_band_masks_pixels(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.concatenate([CUBE, [CODES]]), **UTM)
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [*file.colorinterp[:6], rasterio.enums.ColorInterp.alpha]
    np.testing.assert_array_equal(whole(open_image(path)), np.where(CODES > 0, CUBE, np.nan))
    assert open_plain_tiff(path) is None
    four = np.stack([CODES + 1] * 3 + [CODES])
    path = write_geotiff(tmp_path / "b.tif", four)
    np.testing.assert_array_equal(whole(open_image(path)), four)
    colours = open_image(path, wavelengths=WAVELENGTHS[:3])
    np.testing.assert_array_equal(whole(colours), np.where(CODES > 0, four[:3], np.nan))


@pytest.mark.parametrize(
    ("order", "bigtiff"), [("little", "no"), ("big", "no"), ("little", "yes"), ("big", "yes")]
)
def test_a_turned_tiff_is_refused(tmp_path, order, bigtiff):
    path = write_geotiff(tmp_path / "a.tif", CODES, endianness=order, bigtiff=bigtiff)
    entry = struct.Struct(("<" if order == "little" else ">") + ("HHQH" if bigtiff == "yes" else "HHIH"))
    content = path.read_bytes()
    path.write_bytes(content.replace(entry.pack(284, 3, 1, 1), entry.pack(274, 3, 1, 1)))
    np.testing.assert_array_equal(codes_in(path), CODES)
    path.write_bytes(content.replace(entry.pack(284, 3, 1, 1), entry.pack(274, 3, 1, 4)))
    with pytest.raises(InputError, match="Orientation = 4"):
        open_labels(path)


def test_transparent_labels_are_no_data(tmp_path):
    alpha = np.where(CODES < 2, 0, 255).astype("u1")
    profile = {"height": 11, "width": 14, "count": 1, "dtype": "uint8"}
    with open_dataset(tmp_path / "palette.png", "w", driver="PNG", **profile) as file:
        file.write(CODES, 1)
        file.write_colormap(1, {code: (code, 0, 0, 0 if code < 2 else 255) for code in range(5)})
    for path in (
        tmp_path / "palette.png",
        write_png(tmp_path / "grey.png", np.stack([CODES, alpha])),
        write_png(tmp_path / "rgba.png", np.stack([CODES] * 3 + [alpha])),
        write_geotiff(tmp_path / "grey.tif", np.stack([CODES, alpha]), alpha="yes"),
        write_geotiff(tmp_path / "value.png", CODES * (CODES >= 2), driver="PNG", nodata=0),
        set_attributes(write_hdf5(tmp_path / "a.h5", {"gt": CODES}), "gt", valid_min=2),
    ):
        np.testing.assert_array_equal(codes_in(path), np.where(CODES < 2, NO_CODE, CODES.astype(int)))


def test_packed_labels_are_unpacked_or_refused(tmp_path):
    def packed(scale, offset):
        path = write_hdf5(tmp_path / f"{scale}.h5", {"gt": CODES * 10})
        return set_attributes(path, "gt", scale_factor=np.float32(scale), add_offset=offset)

    np.testing.assert_array_equal(codes_in(packed(0.1, 1)), CODES + 1)
    with pytest.raises(InputError, match=r"not an integer, by the file's scale of 0\.001"):
        codes_in(packed(0.001, 0))
    inherited = write_envi(tmp_path / "a.img", CODES, reflectance_scale_factor=10000)
    np.testing.assert_array_equal(codes_in(inherited), CODES)


def test_a_scenes_identity_follows_the_values_that_are_meant(tmp_path):
    def identity(**fields):
        header = write_envi(tmp_path / "a.img", CUBE, WAVELENGTHS, **fields)
        return scene_from_files(image=header, window=4).identity("pretrain")

    assert identity() == identity(reflectance_scale_factor=1) != identity(reflectance_scale_factor=10000)
    assert identity(reflectance_scale_factor=10000) == identity(data_gain_values=each(0.0001))
