"""Where files say that their pixels lie, and whether labels lie on their image."""

import h5py
import numpy as np
import pytest
from rasterio import CRS, Affine
from rasterio.control import GroundControlPoint

from ablations.data.files.alignment import check_aligned
from ablations.data.files.opening import open_image, open_labels
from ablations.errors import InputError
from tests.files.writers import (
    UTM,
    make_cube,
    set_attributes,
    write_envi,
    write_geotiff,
    write_netcdf,
    write_png,
)

CUBE = make_cube()
CODES = (CUBE[0] % 5).astype("u1")
GRID = UTM["transform"]
SHIFTED = Affine(20, 0, 500_060, 0, -20, 4_480_000)
CENTRES = {"band": None, "y": 4_479_990 - 20.0 * np.arange(11), "x": 500_010 + 20.0 * np.arange(14)}
ZONE_16 = {
    "grid_mapping_name": np.bytes_("transverse_mercator"),
    "longitude_of_central_meridian": -87.0,
    "latitude_of_projection_origin": 0.0,
    "scale_factor_at_central_meridian": 0.9996,
    "false_easting": 500_000.0,
    "false_northing": 0.0,
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
}


def check(folder, image=UTM, **labels):
    check_aligned(
        open_image(write_geotiff(folder / "image.tif", CUBE, **image)),
        open_labels(write_geotiff(folder / "labels.tif", CODES, **labels)),
    )


@pytest.mark.parametrize(
    ("crs", "transform", "message"),
    [
        ("EPSG:32617", GRID, "CRS EPSG:32617, and does not lie on the grid of .* EPSG:32616"),
        ("EPSG:4326", GRID, "CRS EPSG:4326"),  # no such latitude
        ("EPSG:26916", SHIFTED, "CRS EPSG:26916"),
        (None, SHIFTED, "a corner lies 3 pixels"),
    ],
)
def test_labels_that_lie_elsewhere_are_refused(tmp_path, crs, transform, message):
    with pytest.raises(InputError, match=message):
        check(tmp_path, crs=crs, transform=transform)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:26916", GRID),
        ("EPSG:32716", Affine(20, 0, 500_000, 0, -20, 14_480_000)),
        (None, GRID),
        (None, Affine(1, 0, 0, 0, -1, 11)),
    ],
)
def test_the_same_ground_may_be_stated_in_other_terms(tmp_path, crs, transform):
    assert check(tmp_path, crs=crs, transform=transform) is None


def test_control_points_world_files_and_envi_starts_are_compared(tmp_path):
    def points(grid):
        corners = [(0, 0), (14, 0), (0, 11)]
        gcps = [
            GroundControlPoint(row, column, grid.c + 20 * column, grid.f - 20 * row)
            for column, row in corners
        ]
        return {"crs": UTM["crs"], "gcps": gcps}

    check(tmp_path, points(GRID), **points(GRID))
    with pytest.raises(InputError, match="3 pixels"):
        check(tmp_path, points(GRID), **points(SHIFTED))

    (tmp_path / "a.pgw").write_text("20\n0\n0\n-20\n500070\n4479990\n")
    with pytest.raises(InputError, match="3 pixels"):
        check_aligned(
            open_image(write_geotiff(tmp_path / "a.tif", CUBE, **UTM)),
            open_labels(write_png(tmp_path / "a.png", CODES)),
        )

    image = open_image(write_envi(tmp_path / "b.img", CUBE, x_start=101, y_start=7))
    check_aligned(image, open_labels(write_envi(tmp_path / "c.img", CODES, x_start=101, y_start=7)))
    with pytest.raises(InputError, match=r"`x start`, .*c\.hdr begins at \(7, 1\)"):
        check_aligned(image, open_labels(write_envi(tmp_path / "c.img", CODES, x_start=1, y_start=7)))


@pytest.mark.parametrize(
    ("stated", "metres"),
    [("{2, 8, units=Meters}", 4), ("{1e1, 1e1, units=Feet}", 3.048), ("{1, 1, units=Degrees}", None)],
)
def test_envi_states_its_pixel_size_without_a_map(tmp_path, stated, metres):
    assert open_image(write_envi(tmp_path / "a.img", CUBE, pixel_size=stated)).resolution_m == metres


def with_units(path, y, x):
    return set_attributes(set_attributes(path, "y", units=np.bytes_(y)), "x", units=np.bytes_(x))


def test_netcdf_is_placed_by_any_form_of_grid_mapping(tmp_path):
    def write(name, coordinates=CENTRES, **options):
        return write_netcdf(tmp_path / name, CUBE, coordinates, **options)

    stated = {"GeoTransform": " ".join(map(str, GRID.to_gdal()))}
    packed = write("packed.nc", CENTRES | {"x": np.arange(14)}, crs=UTM["crs"])
    by_parameters, without_crs = (
        with_units(write(f"{bool(crs)}.nc", crs=crs), "m", "m") for crs in ("EPSG:4326", None)
    )
    for axis in "xy":
        set_attributes(by_parameters, axis, standard_name=np.bytes_(f"projection_{axis}_coordinate"))
    with h5py.File(by_parameters, "r+") as file:
        del file["spatial_ref"].attrs["crs_wkt"]
    for path in (
        set_attributes(write("a.nc", crs=UTM["crs"]), "reflectance", grid_mapping="spatial_ref: x y"),
        set_attributes(write("b.nc", dict.fromkeys(CENTRES), crs=UTM["crs"]), "spatial_ref", **stated),
        set_attributes(packed, "x", scale_factor=20.0, add_offset=500_010.0),
        set_attributes(by_parameters, "spatial_ref", **ZONE_16),
        without_crs,
    ):
        image = open_image(path)
        assert (image.georeferencing["transform"], image.resolution_m) == (GRID, 20)
        if path != without_crs:
            assert "+zone=16" in CRS.from_wkt(image.georeferencing["crs"]).to_proj4(), path


def test_netcdf_in_degrees_needs_no_grid_mapping(tmp_path):
    degrees = {"band": None, "y": 40.25 + np.arange(11) / 2, "x": 270.25 + np.arange(14) / 2}
    image = open_image(
        with_units(write_netcdf(tmp_path / "a.nc", CUBE, degrees), "degrees_north", "degrees_east")
    )

    def labels(transform):
        return open_labels(write_geotiff(tmp_path / "a.tif", CODES, crs="EPSG:4326", transform=transform))

    check_aligned(image, labels(Affine(0.5, 0, -90, 0, 0.5, 40)))
    with pytest.raises(InputError, match="flipped"):
        check_aligned(image, labels(Affine(0.5, 0, -90, 0, -0.5, 45.5)))
