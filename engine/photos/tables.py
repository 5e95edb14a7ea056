"""predict.py's tables: areas.csv, review.csv, and the rows of objects.csv."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from models.segmenter.images import is_tiff

from ..labels.predicted import ImagePage
from .journal import ClassArea, Journal
from .measures import measure_centroid, measure_length, measure_perimeter
from .objects import Region
from .outputs import HAS_TOOLS
from .review import compute_uncertainty, is_out_of_distribution, sort_for_review
from .tiffs import PixelSize, read_pixel_size

AREA_COLUMNS = ["photo", "mask", "class", "pixels", "percent", "confidence", "objects"]
OBJECT_COLUMNS = ["photo", "id", "class", "pixels", "x", "y", "left", "top", "right", "bottom"]
OBJECT_COLUMNS += ["perimeter", "length", "mean_width", "confidence", "touches_edge", "mask"]
POWERS = {"area": 2, "perimeter": 1, "length": 1, "mean_width": 1}
Row = list[object]
FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_formula(cell: object) -> object:
    """Prefix a text cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


class PixelSizes:
    """Each image's pixel size: the `given` one, or else its TIFF's. Each unit has its own columns."""

    def __init__(self, images: Iterable[ImagePage], given: PixelSize | None) -> None:
        self.given = given
        tiffs = {image.path for image in images if is_tiff(image.path)} if HAS_TOOLS and not given else set()
        self.stated = {path: read_pixel_size(path) for path in tiffs}
        self.units = sorted({size.unit for size in (given, *self.stated.values()) if size})

    def print_summary(self) -> None:
        if self.given:
            print(f"The tables use a pixel of {self.given.side:.4g} {self.given.unit}.")
        for size, count in Counter(self.stated.values()).most_common(3):
            if size:
                print(f"{count} TIFFs state a pixel of {size.side:.4g} {size.unit}, which the tables use.")
            else:
                print(f"{count} TIFFs state no size of a square pixel. For real units, pass --pixel-size.")

    def list_columns(self, measures: Iterable[str]) -> list[str]:
        return [f"{name}_{unit}{'2' * (POWERS[name] == 2)}" for unit in self.units for name in measures]

    def format_cells(self, image: ImagePage, **in_pixels: float) -> list[str]:
        size = self.given or self.stated.get(image.path)
        return [
            f"{value * size.side ** POWERS[name]:.6g}" if size and size.unit == unit else ""
            for unit in self.units
            for name, value in in_pixels.items()
        ]


def format_image_name(image: ImagePage) -> str:
    return Path(image.name).with_name(image.path.name).as_posix()


def write_areas(journal: Journal, classes: list[str], pixel_sizes: PixelSizes) -> None:
    rows: list[Row] = [[*AREA_COLUMNS, *pixel_sizes.list_columns(["area"])]]
    for image, result in journal.done():
        areas_by_label = {area.label: area for area in result.areas}
        total = max(1, sum(area.pixels for area in result.areas))
        for label, name in enumerate(classes):
            _, pixels, confidence, objects, _ = areas_by_label.get(label, ClassArea(label, 0, 0, 0))
            values = [pixels, f"{100 * pixels / total:.3f}", f"{confidence:.3f}" if pixels else "", objects]
            values += pixel_sizes.format_cells(image, area=pixels)
            rows.append([format_image_name(image), image.mask, name, *values])
    journal.write("areas.csv", encode_csv(rows))


def write_review(journal: Journal) -> None:
    rows = [["photo", "mask", "uncertainty", "unlike_supports"]]
    for image, result in sort_for_review(journal):
        is_unlike = {True: "yes", False: "no", None: ""}[is_out_of_distribution(result)]
        rows.append([format_image_name(image), image.mask, f"{compute_uncertainty(result.areas):.4f}", is_unlike])
    journal.write("review.csv", encode_csv(rows))


def format_object_cells(
    image: ImagePage, region: Region, shape: tuple[int, ...], confidence: int | None, pixel_sizes: PixelSizes
) -> Row:
    """Return the cells of objects.csv from the column `pixels` on. `confidence` is in 255ths."""
    row_range, column_range = region.box
    center_x, center_y = measure_centroid(region.mask)
    length = measure_length(region.mask)
    sizes = {"perimeter": measure_perimeter(region.mask), "length": length, "mean_width": region.pixel_count / length}
    return [
        region.pixel_count,
        *(f"{center:.2f}" for center in (region.left + center_x, region.top + center_y)),
        *(column_range.start, row_range.start, column_range.stop, row_range.stop),
        *(f"{size:.2f}" for size in sizes.values()),
        "" if confidence is None else f"{confidence / 255:.3f}",
        "yes" if region.touches_edge(shape) else "no",
        image.mask,
        *pixel_sizes.format_cells(image, area=region.pixel_count, **sizes),
    ]
