"""The scale and georeference that a TIFF states, and the TIFFs that predict.py writes."""

import io
import math
import re
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from models.segmenter.images import is_plain_image, translate_image_errors
from models.segmenter.masks import IGNORE_INDEX, VOC_COLORS
from models.segmenter.tiff import get_frame, get_header, is_georeferenced, open_raster, open_tiff

MAP_UNITS = {1.0: "m", 0.3048: "ft", 0.3048006: "usft"}  # by their length in meters
GEOCENTRIC_CRS = "EPSG:4978"
MAX_AREA_ERROR = 0.02
MAX_ASPECT_ERROR = 0.01  # by how much a pixel's sides may differ
MICRONS = re.compile(r"[µμ]m|microns?|micromet(er|re)s?", re.IGNORECASE)
JAVA_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
NO_UNITS = ("", "pixel", "pixels", "px")
Georeference = dict[str, Any]  # keywords of rasterio.open


class PixelSize(NamedTuple):
    side: float
    unit: str


def normalize_unit(text: str) -> str:
    unit = unicodedata.normalize("NFC", JAVA_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text.strip()))
    return "um" if MICRONS.fullmatch(unit) else unit


def measure_ground_areas(raster: Any) -> np.ndarray:
    """Return the area in square meters on the ellipsoid of a pixel at each corner of `raster`, and at its center."""
    from rasterio import warp

    areas = []
    for x, y in np.array([(0, 0), (1, 0), (0, 1), (1, 1), (0.5, 0.5)]) * (raster.width, raster.height):
        xs, ys = zip(*(raster.xy(y + down, x + right, offset="ul") for down, right in ((0, 0), (0, 1), (1, 0))))
        origin, right, below = np.transpose(warp.transform(raster.crs, GEOCENTRIC_CRS, xs, ys, [0, 0, 0]))
        areas.append(np.linalg.norm(np.cross(right - origin, below - origin)))
    return np.array(areas)


def read_map_scale(path: Path) -> tuple[float, float, str] | None:
    """Use the map's own units if they are true on the ground, or else meters if one scale fits the whole image."""
    with open_raster(path) as raster:
        if not (raster.crs and raster.crs.is_projected) or raster.transform.is_identity:
            return None
        _, meters_per_unit = raster.crs.linear_units_factor
        width, height = raster.res
        try:
            ground_areas = measure_ground_areas(raster)
        except Exception:  # GDAL's errors have no public class; the image is outside its projection, or off Earth
            return None
    unit = MAP_UNITS.get(round(meters_per_unit, 7))
    if unit and np.allclose(width * height * meters_per_unit**2, ground_areas, MAX_AREA_ERROR, 0):
        return width, height, unit
    if np.allclose(ground_areas[-1], ground_areas, MAX_AREA_ERROR, 0):
        scale = math.sqrt(ground_areas[-1] / (width * height))
        return scale * width, scale * height, "m"
    return None


def read_scale(path: Path) -> tuple[float, float, str] | None:
    """Return a pixel's width, height and unit. A resolution alone is a camera's or a scanner's default."""
    with open_tiff(path) as tiff:
        if is_georeferenced(tiff.pages.first):
            return read_map_scale(path)
        if tiff.is_ome:
            images = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")
            keys = [("PhysicalSizeX", ""), ("PhysicalSizeY", ""), ("PhysicalSizeXUnit", "um")]
            [(width, height, unit)] = {tuple(image.get(*key) for key in keys) for image in images}
            return float(width), float(height or width), unit
        if tiff.is_imagej:
            columns_per_unit, rows_per_unit = tiff.pages.first.resolution
            return 1 / columns_per_unit, 1 / rows_per_unit, str(tiff.imagej_metadata["unit"])
    return None


def read_pixel_size(path: Path) -> PixelSize | None:
    """Return None unless the file states one size, of square pixels, in a unit of length."""
    with suppress(OSError, ValueError, LookupError, TypeError, ZeroDivisionError, SyntaxError):
        width, height, unit = read_scale(path) or (0, 0, "")
        if width > 0 and math.isclose(width, height, rel_tol=MAX_ASPECT_ERROR) and unit.lower() not in NO_UNITS:
            return PixelSize(math.sqrt(width * height), normalize_unit(unit))
    return None


def read_georeference(path: Path, page: int) -> Georeference:
    """Return an empty dictionary for an image that has none."""
    if is_plain_image(path):
        return {}
    with translate_image_errors(path):
        with open_tiff(path) as tiff:
            header = get_header(tiff, get_frame(path, page))
            if not is_georeferenced(header):
                return {}
            if header.tags.valueof("Orientation", 1) != 1:
                message = f"{path} is stored rotated, so its georeference does not fit its mask, and is omitted."
                print(message, file=sys.stderr)  # which all of torchrun's processes have
                return {}
        with open_raster(path, header.index) as raster:
            gcps, gcp_crs = raster.gcps
            position = {"gcps": gcps, "crs": gcp_crs} if gcps else {"transform": raster.transform, "crs": raster.crs}
            return position | {"rpcs": raster.rpcs}


def encode_geotiff(bands: np.ndarray, georeference: Georeference) -> bytes:
    """`bands` are float32 probabilities (K, H, W), with NaN for no data, or uint8 labels (1, H, W)."""
    import rasterio

    count, height, width = bands.shape
    is_mask = bands.dtype == np.uint8
    options = {"nodata": IGNORE_INDEX if is_mask else np.nan, "compress": "deflate", "zlevel": 1, "interleave": "band"}
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", width, height, count, dtype=bands.dtype, **georeference, **options) as raster:
            if is_mask:
                raster.write_colormap(1, {label: color for color, label in VOC_COLORS.items()})
            raster.write(bands)
        return file.read()


def encode_probabilities(probabilities: np.ndarray, georeference: Georeference) -> bytes:
    """Return a band for each class in a GeoTIFF, and a page for each in any other TIFF."""
    import tifffile

    if georeference:
        return encode_geotiff(probabilities, georeference)
    buffer = io.BytesIO()
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "photometric": "minisblack"}
    tifffile.imwrite(buffer, probabilities, **options)
    return buffer.getvalue()
