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
    ours, theirs = image.georeferencing or {}, labels.georeferencing or {}
    if not (ours and theirs) and image.start and labels.start and image.start != labels.start:
        raise InputError(
            f"By `y start` and `x start`, {labels.name} begins at {labels.start} of the scene, but "
            f"{image.name} at {image.start}. {FIX}"
        )
    if all(ours.get(key) == theirs.get(key) for key in ("crs", "transform", "gcps")):
        return
    with reading(labels.name):
        (grid, crs), (other, other_crs) = _grid(ours), _grid(theirs)
    # Control points fit an affine grid only roughly, so they are compared only with their like.
    if grid is None or other is None or ("gcps" in ours) != ("gcps" in theirs):
        return
    corners = np.array([(0, 0, 1), (image.columns, 0, 1), (0, image.rows, 1)]).T
    reprojected = crs and other_crs and crs != other_crs
    shifts = (
        _reproject(other @ corners, other_crs, crs) if reprojected else other @ corners
    ) - grid @ corners
    with np.errstate(invalid="ignore"):
        if crs and crs.is_geographic:
            shifts[0] = (shifts[0] + 180) % 360 - 180
        distance = np.abs(np.linalg.pinv(grid[:, :2]) @ shifts).max()  # in pixels
    if distance <= 1.001:
        return
    if reprojected and _name(crs) != _name(other_crs):
        raise InputError(
            f"{labels.name} has the CRS {_name(other_crs)}, and does not lie on the grid of {image.name}, "
            f"which has {_name(crs)}. {FIX}"
        )
    raise InputError(
        f"{labels.name} is shifted or flipped: a corner lies {distance:.0f} pixels "
        f"from that of {image.name}. {FIX}"
    )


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


def _name(crs: Any) -> str:
    return ":".join(crs.to_authority() or ()) or crs.to_proj4()


def overlapping(images: list[Image]) -> list[tuple[int, int]]:
    """The indices of each two images whose footprints overlap in one CRS."""
    from scipy.spatial import KDTree

    boxes: dict[str, dict[int, np.ndarray]] = defaultdict(dict)  # by CRS: centre and size, [2,2]
    for index, image in enumerate(images):
        if (stated := image.georeferencing) and "crs" in stated and (grid := stated.get("transform")):
            centre = np.reshape(tuple(grid)[:6], (2, 3)) @ (image.columns / 2, image.rows / 2, 1)
            boxes[stated["crs"]][index] = np.array([centre, (image.columns * grid.a, image.rows * grid.e)])
    found: list[tuple[int, int]] = []
    for own in boxes.values():
        indices, (centres, sizes) = np.array(list(own)), np.stack(list(own.values()), 1)
        first, second = KDTree(centres).query_pairs(abs(sizes).max(), p=np.inf, output_type="ndarray").T
        reach = 0.999 * (abs(sizes[first]) + abs(sizes[second])) / 2
        meet = (abs(centres[first] - centres[second]) < reach).all(1)
        found += zip(indices[first[meet]].tolist(), indices[second[meet]].tolist(), strict=True)
    return found
