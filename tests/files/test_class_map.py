import numpy as np
import pytest
import rasterio

from ablations.data.files import write_class_map
from ablations.data.files.opening import open_image, open_labels
from ablations.data.raster import NO_CODE, Window
from tests.files.writers import UTM, UTM_MAP_INFO, make_cube, write_envi, write_geotiff


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        ([], "uint8"),
        ([0, 1, 255], "uint8"),
        (range(256), "uint16"),
        ([-128, 5], "int8"),
        ([-1, 200], "int16"),
        ([0, 3301090205], "uint32"),
        ([-1, 70_000], "int32"),
        ([-(2**31), 2**62 + 1], "int64"),
    ],
)
def test_codes_and_place_survive_in_the_smallest_type(tmp_path, classes, dtype):
    image = open_image(write_envi(tmp_path / "a.img", make_cube(1, 40, 300), map_info=UTM_MAP_INFO))
    codes = np.resize(np.array([*classes, NO_CODE]), (40, 300))
    path = tmp_path / "cartes é" / "map.tif"
    write_class_map(path, image, ((tile, codes[tile.slices]) for tile in Window(0, 0, 40, 250).tiles(16, 99)))
    codes[:, 250:] = NO_CODE
    np.testing.assert_array_equal(open_labels(path).read(image.extent), codes)
    with rasterio.open(path) as file:
        assert (file.dtypes[0], file.crs.to_epsg(), file.transform) == (dtype, 32616, UTM["transform"])
    assert list(path.parent.iterdir()) == [path]


def test_ground_control_points_are_kept(tmp_path):
    points = [
        rasterio.control.GroundControlPoint(row, column, column + 7, -row)
        for row, column in [(0, 0), (0, 9), (9, 0)]
    ]
    image = open_image(write_geotiff(tmp_path / "a.tif", make_cube(), gcps=points, crs="EPSG:4326"))
    write_class_map(tmp_path / "map.tif", image, [])
    with rasterio.open(tmp_path / "map.tif") as file:
        assert ([point.x for point in file.gcps[0]], file.gcps[1].to_epsg()) == ([7, 16, 7], 4326)


def test_an_interrupted_map_leaves_the_old_one(tmp_path):
    image = open_image(write_geotiff(tmp_path / "a.tif", make_cube()))
    write_class_map(tmp_path / "map.tif", image, [(image.extent, np.ones((11, 14), np.int64))])

    def interrupted():
        yield image.extent, np.zeros((11, 14), np.int64)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_class_map(tmp_path / "map.tif", image, interrupted())
    assert (open_labels(tmp_path / "map.tif").read(image.extent) == 1).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "map.tif"]
