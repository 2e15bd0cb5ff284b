"""How rasters lie to each other on the map: labels on their image's grid, and chips on the same ground."""

from collections import defaultdict
from typing import Any

import numpy as np

from ablations.data.files.access import reading
from ablations.data.files.gdal import parse_crs
from ablations.data.raster import Image, Raster
from ablations.errors import InputError

FIX = "Crop, resample or reproject the labels to the image's grid."


def check_aligned(image: Raster, labels: Raster) -> None:
    """Refuse labels of another size or, where both files say where they lie, over a pixel away or flipped."""
    if labels.extent != image.extent:
        swapped = (labels.columns, labels.rows) == (image.rows, image.columns)
        raise InputError(
            f"{labels.name} is {labels.rows} x {labels.columns} pixels, but {image.name} is "
            f"{image.rows} x {image.columns}. {'Transpose the labels.' if swapped else FIX}"
        )
    stated, other = image.georeferencing or {}, labels.georeferencing or {}
    if not (stated and other) and image.start and labels.start and image.start != labels.start:
        starts = f"{labels.name} begins at {labels.start} of the scene, but {image.name} at {image.start}"
        raise InputError(f"By `y start` and `x start`, {starts}. {FIX}")
    if all(stated.get(key) == other.get(key) for key in ("crs", "transform", "gcps")):
        return
    with reading(labels.name):
        (grid, crs), (label_grid, label_crs) = _grid(stated), _grid(other)
    # Control points fit an affine grid only roughly, so they are compared only with their like.
    if grid is None or label_grid is None or ("gcps" in stated) != ("gcps" in other):
        return
    corners = np.array([(0, 0, 1), (image.columns, 0, 1), (0, image.rows, 1)]).T
    label_corners, reprojected = label_grid @ corners, crs and label_crs and crs != label_crs
    shifts = (_reproject(label_corners, label_crs, crs) if reprojected else label_corners) - grid @ corners
    with np.errstate(invalid="ignore"):
        if crs and crs.is_geographic:
            shifts[0] = (shifts[0] + 180) % 360 - 180
        distance = np.abs(np.linalg.pinv(grid[:, :2]) @ shifts).max()  # in pixels
    if distance <= 1.001:
        return
    fault = f"is shifted or flipped: a corner lies {distance:.0f} pixels from that of {image.name}"
    if reprojected:
        name, label_name = (":".join(one.to_authority() or ()) or one.to_proj4() for one in (crs, label_crs))
        if name != label_name:
            fault = f"has the CRS {label_name}, and does not lie on the grid of {image.name}, in {name}"
    raise InputError(f"{labels.name} {fault}. {FIX}")


def _grid(stated: dict[str, Any]) -> tuple[np.ndarray | None, Any]:
    """[2,3] from pixels to coordinates, and the CRS if it is one of the Earth."""
    from rasterio.transform import from_gcps

    crs = parse_crs(stated["crs"]) if "crs" in stated else None
    crs = crs if crs and (crs.is_projected or crs.is_geographic) else None
    transform = from_gcps(stated["gcps"]) if len(stated.get("gcps", ())) > 2 else stated.get("transform")
    # Without a CRS, pixels of size 1 are what programs write for an image that lies nowhere.
    if transform is None or (crs is None and abs(transform.determinant) == 1):
        return None, None
    return np.reshape(tuple(transform)[:6], (2, 3)), crs


def _reproject(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    from rasterio.warp import transform

    try:
        return np.array(transform(source, target, *points))
    except Exception:  # they lie outside the projection, for which rasterio has no public error
        return np.full_like(points, np.nan)


def overlapping(images: list[Image]) -> list[tuple[int, int]]:
    """The indices of each two images whose footprints overlap in one CRS."""
    from scipy.spatial import KDTree

    boxes: dict[str, dict[int, np.ndarray]] = defaultdict(dict)  # by CRS: centre and size, [2,2]
    for index, image in enumerate(images):
        if (stated := image.georeferencing) and "crs" in stated and (grid := stated.get("transform")):
            centre = np.reshape(tuple(grid)[:6], (2, 3)) @ (image.columns / 2, image.rows / 2, 1)
            boxes[stated["crs"]][index] = np.array([centre, (image.columns * grid.a, image.rows * grid.e)])
    found: list[tuple[int, int]] = []
    for group in boxes.values():
        indices, (centres, sizes) = np.array(list(group)), np.stack(list(group.values()), 1)
        first, second = KDTree(centres).query_pairs(abs(sizes).max(), p=np.inf, output_type="ndarray").T
        reach = 0.999 * (abs(sizes[first]) + abs(sizes[second])) / 2
        meet = (abs(centres[first] - centres[second]) < reach).all(1)
        found += zip(indices[first[meet]].tolist(), indices[second[meet]].tolist(), strict=True)
    return found
