"""What missions state by conventions of their own: PRISMA, NEON, Tanager, EnMAP and DESIS."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ablations.data.files.access import read_text, reading
from ablations.data.files.attributes import text
from ablations.data.files.envi import map_georeferencing
from ablations.data.files.rasters import FileImage, zeros_in
from ablations.data.files.units import StatedWavelengths

PRISMA_CUBE = re.compile(r"/?HDFEOS/SWATHS/PRS_(L\w+)_(HCO|HRC)/Data Fields/(VNIR|SWIR)_Cube")


def prisma_cubes(names: list[str]) -> list[str]:
    """The two spectrometers' co-registered cubes, VNIR first."""
    return sorted((name for name in names if PRISMA_CUBE.fullmatch(name) and "_HCO" in name), reverse=True)


def describe_hdf5(image: FileImage, dataset: Any) -> None:
    if prisma := PRISMA_CUBE.fullmatch(dataset.name):
        _prisma(image, dataset.file.attrs, prisma[1], prisma[3].title())
    elif dataset.name.startswith("/HDFEOS/GRIDS/"):
        _eos_grid(image, dataset)
    else:
        _neon(image, dataset.parent)


def _prisma(image: FileImage, stated: Any, level: str, part: str) -> None:
    if f"List_Cw_{part}" in stated:
        image.stated_wavelengths = StatedWavelengths(stated[f"List_Cw_{part}"], "nm")
    if len(flags := stated.get(f"List_Cw_{part}_Flags", ())) == image.bands:
        image.bad_bands = zeros_in(flags)
    if f"L2Scale{part}Max" in stated:
        low, high = (np.asarray(stated[f"L2Scale{part}{end}"], float) for end in ("Min", "Max"))
        image.set_scaling((high - low) / 65535, low)
    elif f"ScaleFactor_{part}" in stated:
        scale = 1 / np.asarray(stated[f"ScaleFactor_{part}"], float)
        image.set_scaling(scale, -np.asarray(stated.get(f"Offset_{part}", 0), float))
    if level == "L2D" and "Product_ULcorner_easting" in stated:
        image.no_data += (0,)  # the corners of the map, outside the swath
        left, top = (np.asarray(stated[f"Product_ULcorner_{axis}ing"]).item() for axis in ("east", "north"))
        # The corner is given by its pixel's centre, and pixels are 30 m.
        image.georeferencing = _north_up(stated["Epsg_Code"], left - 15, top + 15, 30, -30)


def _eos_grid(image: FileImage, dataset: Any) -> None:
    """HDF-EOS describes its grids in a text. Tanager adds the CRS."""
    grid, described = dataset.parent.parent, dataset.file.get("HDFEOS INFORMATION/StructMetadata.0")
    corners = re.search(
        rf'GridName="{re.escape(Path(grid.name).name)}".*?'
        r"UpperLeftPointMtrs=\(([^,]+),([^)]+)\)\s*LowerRightMtrs=\(([^,]+),([^)]+)\)",
        "" if described is None else text(described[()]),
        re.S,
    )
    if corners and "epsg_code" in grid.attrs:
        left, top, right, bottom = map(float, corners.groups())
        sides = (right - left) / image.columns, (bottom - top) / image.rows
        image.georeferencing = _north_up(grid.attrs["epsg_code"], left, top, *sides)


def _neon(image: FileImage, group: Any) -> None:
    """NEON states its map as ENVI does. Its windows are the bands that water vapour absorbs."""
    windows = [group.attrs[name] for name in group.attrs if re.fullmatch(r"Band_Window_\d_Nanometers", name)]
    centres = np.ravel(image.stated_wavelengths.values if image.stated_wavelengths else ())
    if windows and len(centres) == image.bands:
        absorbed = np.any([(low <= centres) & (centres <= high) for low, high in windows], axis=0)
        image.bad_bands = tuple(sorted({*image.bad_bands, *np.flatnonzero(absorbed).tolist()}))
    system = group.get("Metadata/Coordinate_System", {})
    keys = {"map info": "Map_Info", "coordinate system string": "Coordinate_System_String"}
    if fields := {key: text(system[name][()]).strip("{} ") for key, name in keys.items() if name in system}:
        image.georeferencing = map_georeferencing(fields)


def _north_up(epsg: Any, left: float, top: float, across: float, down: float) -> dict[str, Any]:
    from rasterio import CRS, Affine

    crs = CRS.from_epsg(int(np.asarray(epsg).item())).to_wkt()
    return {"transform": Affine(across, 0, left, 0, down, top), "crs": crs}


def describe_from_xml(image: FileImage, path: Path) -> None:
    """EnMAP and DESIS deliver NAME-METADATA.XML beside NAME-SPECTRAL_IMAGE, with each band's calibration."""
    product, found, _ = path.name.partition("SPECTRAL_IMAGE")
    files = (path.with_name(f"{product}METADATA{suffix}") for suffix in (".XML", ".xml") if found)
    if (file := next(filter(Path.is_file, files), None)) is None:
        return
    with reading(file):
        elements = ElementTree.fromstring(read_text(file)).iterfind(".//{*}bandCharacterisation/*")
        bands = [{item.tag.rpartition("}")[2].lower(): item.text or "" for item in band} for band in elements]
        if len(bands) != image.bands:  # it describes another cube, of which this is a part
            return
        centres = [band["wavelengthcenterofband"] for band in bands]
        image.stated_wavelengths = image.stated_wavelengths or StatedWavelengths(centres, "nm")
        if image.scaling is None:
            pairs = [(band.get("gainofband", 1), band.get("offsetofband", 0)) for band in bands]
            image.set_scaling(*np.array(pairs, float).T)
