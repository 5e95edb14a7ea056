"""The formats that `--format` can write beside the masks.

`coco` is one file, with an exact RLE for each object. `labelme` has editable polygons: each covers those before it, and
a hole is a `_background_` polygon.
"""

import base64
import importlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from models.segmenter.files import InputError, prefetch
from models.segmenter.images import has_deep_color, is_plain_image, is_tiff, list_pages, open_plain_image, read_image
from models.segmenter.model import Segmenter

from .. import cli, distributed
from ..drawing import encode_image, get_background_label
from ..files import encode_json
from ..labels.checksums import CHECKSUM_KEY, compute_annotations_checksum, compute_shapes_checksum
from ..labels.class_lists import LABELME_BACKGROUND
from ..labels.coco import SOURCE_FILE
from ..labels.predicted import ImagePage, is_unchanged_prediction
from .distributed_map import map_distributed
from .journal import ImageResult, Journal, JournalCopy, find_common_directory, get_relative_directory, get_relative_path
from .objects import ObjectsByLabel, Region, draw_instance_ids, find_holes, find_objects, get_rules_by_label
from .outputs import HAS_TOOLS, read_saved_mask
from .tables import OBJECT_COLUMNS, POWERS, PixelSizes, Row, encode_csv, format_image_name, format_object_cells
from .tiffs import encode_geotiff, read_georeference

COCO_FILE = "coco.json"
MAX_IDS = 2**16 - 1

MIN_POLYGON_PIXELS = 8  # smaller objects and holes are dropped
TOLERANCE = 0.04  # of a simplified contour, as a fraction of its object's area over its perimeter
MIN_TOLERANCE = 0.9  # in pixels, so that a staircase becomes a line
MAX_TOLERANCE = 1 / 400  # as a fraction of the image's long side
LABELME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".jfif")
LABELME_MODES = ("1", "L", "P", "RGB", "RGBA")
Output = TypeVar("Output")


class Finished(NamedTuple):
    """An output directory whose masks are all written. Under torchrun, every process calls every writer with one."""

    journal: Journal | JournalCopy
    model: Segmenter
    pixel_sizes: PixelSizes
    worker_count: int = 0

    def read(self, image: ImagePage) -> tuple[np.ndarray, ObjectsByLabel]:
        """Return the image's saved mask, and the objects in it."""
        labels = read_saved_mask(self.journal.path, image, self.model.classes)
        return labels, find_objects(labels, get_rules_by_label(self.model), get_background_label(self.model))

    def is_unchanged(self, image: ImagePage, result: ImageResult) -> bool:
        """Return whether its mask is still the prediction."""
        return is_unchanged_prediction(self.journal.path / image.mask, result.mask_digest, len(self.model.classes))

    def each(self, images: list[ImagePage], process: Callable[[ImagePage], Output]) -> Iterator[Output | str]:
        """Yield `process(image)`, or its error message. The work is sharded, and only the main process gets results."""

        def try_process(image: ImagePage) -> Output | str:
            try:
                return process(image)
            except (OSError, InputError) as error:
                return str(error)

        process_shard = partial(prefetch, try_process, worker_count=self.worker_count)
        return map_distributed(process_shard, distributed.broadcast_object(images))

    def write_files(self, files: dict[str, bytes]) -> list[str]:
        errors = (self.journal.try_write(name, content) for name, content in files.items())
        return [str(error) for error in errors if error]

    def write_each(self, images: list[ImagePage], process: Callable[[ImagePage], dict[str, bytes]]) -> list[str]:
        """Write the files that `process` returns by name for each image. Return the error messages."""
        errors = []
        for files in self.each(images, process):
            errors += [files] if isinstance(files, str) else self.write_files(files)
        return errors


def encode_rle(region: Region, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the RLE of `region` in an image of `shape`. `pycocotools.mask.encode` would scan the whole image."""
    from pycocotools import mask as coco_mask

    mask, left, top = region
    height, width = shape
    columns, rows = np.diff(mask.T, prepend=False, append=False).nonzero()
    changes, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
    counts = np.diff([0, *changes[repeats == 1], height * width])  # a run may continue in the next column
    rle = {"size": [height, width], "counts": np.trim_zeros(counts, "b").tolist()}
    return {"size": [height, width], "counts": coco_mask.frPyObjects(rle, height, width)["counts"].decode()}


def get_category_id(label: int, background: int) -> int:
    """Return an id from 1, since CVAT treats 0 as no category."""
    return label if background == 0 else label + 1


def build_coco_annotations(objects: ObjectsByLabel, shape: tuple[int, ...], background: int) -> list[dict[str, Any]]:
    """An object that is too small to count is a crowd, which COCO's evaluation ignores."""
    return [
        {
            "category_id": get_category_id(label, background),
            "segmentation": encode_rle(region, shape),
            "area": region.pixel_count,
            "bbox": [region.left, region.top, *region.mask.shape[::-1]],
            "iscrowd": is_crowd,
        }
        for label, (counted, too_small) in objects
        for is_crowd, regions in ((0, counted), (1, too_small))
        for region in regions
    ]


def encode_png_copy(finished: Finished, image: ImagePage) -> bytes:
    """Return the image as the model saw it, for a tool that cannot open its file."""
    return encode_image(read_image(image.path, image.page, finished.model.bands), "PNG")


def can_labelme_open(path: Path) -> bool:
    if path.suffix.lower() not in LABELME_SUFFIXES or not is_plain_image(path):
        return False
    with open_plain_image(path) as image:
        return image.mode in LABELME_MODES and not has_deep_color(image)


def write_coco(finished: Finished) -> list[str]:
    journal = finished.journal
    classes = finished.model.classes
    background = get_background_label(finished.model)
    done = dict(journal.done())
    images = list(done)
    # The directory that predict.py was given, whose subdirectories the outputs' names keep
    directory = find_common_directory(image.path.parents[image.name.count("/")] for image in images)
    frames = [image for image in images if is_tiff(image.path) and len(list_pages(image.path)) > 1]
    errors = finished.write_each(frames, lambda image: {image.page_copy: encode_png_copy(finished, image)})
    frame_set = set(frames)

    def describe_image(image: ImagePage) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        labels, objects = finished.read(image)
        height, width = labels.shape
        entry: dict[str, Any] = {
            "file_name": (image.path.relative_to(directory) if directory else image.path).as_posix(),
            "width": width,
            "height": height,
        }
        annotations = build_coco_annotations(objects, labels.shape, background)
        if image in frame_set:  # CVAT needs a file of its own for each image
            entry |= {"file_name": f"{image.name}.png", SOURCE_FILE: entry["file_name"], "page": image.page}
        if finished.is_unchanged(image, done[image]):
            entry[CHECKSUM_KEY] = compute_annotations_checksum(annotations)
        return entry, annotations

    results = list(finished.each(images, describe_image))
    described = [result for result in results if not isinstance(result, str)]
    annotations = [
        annotation | {"image_id": index} for index, (_, objects) in enumerate(described, 1) for annotation in objects
    ]
    content = {
        "info": {
            "description": "Model-labelled by segshot",
            "image_folder": get_relative_directory(
                journal.resolved_path, directory or journal.resolved_path
            ).as_posix(),
            "background": classes[0] if background == 0 else None,
        },
        "licenses": [],
        "images": [{"id": index} | entry for index, (entry, _) in enumerate(described, 1)],
        "categories": [
            {"id": get_category_id(label, background), "name": name}
            for label, name in enumerate(classes)
            if label != background
        ],
        "annotations": [{"id": index} | annotation for index, annotation in enumerate(annotations, 1)],
    }
    # As ASCII, since pycocotools reads it in the system's encoding.
    journal.write(COCO_FILE, json.dumps(content).encode())
    return errors + [result for result in results if isinstance(result, str)]


class Polygon(NamedTuple):
    area: float  # with its holes
    label: int | None  # None is a hole
    points: list[list[int]]


def trace_polygon(label: int | None, region: Region, long_side: int) -> Polygon:
    """Return the simplified outer contour of `region`, through the centers of its boundary pixels."""
    import cv2

    mask, *corner = region
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
    contour = max(contours, key=cv2.contourArea)
    perimeter = cv2.arcLength(contour, closed=True)
    tolerance = min(TOLERANCE * np.count_nonzero(mask) / max(perimeter, 1), MAX_TOLERANCE * long_side)
    simplified = cv2.approxPolyDP(contour, max(tolerance, MIN_TOLERANCE), closed=True)
    points = (simplified if len(simplified) >= 3 else contour)[:, 0].tolist()
    points += points[-1:] * (3 - len(points))  # a straight line one pixel wide has only two corners
    return Polygon(cv2.contourArea(contour), label, points)


def trace_polygons(labels: np.ndarray, objects: ObjectsByLabel, background: int) -> list[Polygon]:
    """Return the polygons by decreasing area, so that each is drawn over those that enclose it."""
    long_side = max(labels.shape)
    polygons = []
    for label, (counted, _) in objects:
        for region in (region for region in counted if region.pixel_count >= MIN_POLYGON_PIXELS):
            polygons.append(trace_polygon(label, region, long_side))
            for mask, left, top in find_holes(region.mask):
                hole = Region(mask, region.left + left, region.top + top)
                background_count = np.count_nonzero(
                    labels[hole.box][mask] == background
                )  # other classes cover the rest
                if background_count >= MIN_POLYGON_PIXELS:
                    polygons.append(trace_polygon(None, hole, long_side))
    return sorted(polygons, key=lambda polygon: (-polygon.area, polygon.label is not None))


def build_labelme_content(finished: Finished, image: ImagePage, result: ImageResult) -> dict[str, Any]:
    journal, model, *_ = finished
    labels, objects = finished.read(image)
    shapes: list[dict[str, Any]] = [
        {
            "label": LABELME_BACKGROUND if label is None else model.classes[label],
            "points": points,
            "group_id": None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
        }
        for _, label, points in trace_polygons(labels, objects, get_background_label(model))
    ]
    image_path = get_relative_path((journal.resolved_path / image.labelme).parent, image.path).as_posix()
    image_data = None
    if not can_labelme_open(image.path):  # the file embeds a PNG copy
        image_path = f"{image.name.rpartition('/')[2]}.png"
        image_data = base64.b64encode(encode_png_copy(finished, image)).decode()
    height, width = labels.shape
    checksum = {CHECKSUM_KEY: compute_shapes_checksum(shapes)} if finished.is_unchanged(image, result) else {}
    return checksum | {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": image_data,
        "imageHeight": height,
        "imageWidth": width,
    }


def write_labelme(finished: Finished) -> list[str]:
    results = dict(finished.journal.done())

    def encode_file(image: ImagePage) -> dict[str, bytes]:
        return {image.labelme: encode_json(build_labelme_content(finished, image, results[image]))}

    return finished.write_each(list(results), encode_file)


def write_objects(finished: Finished) -> list[str]:
    journal, model, pixel_sizes, _ = finished
    results: dict[ImagePage, ImageResult] = dict(journal.done())

    def process(image: ImagePage) -> tuple[dict[str, bytes], list[Row]]:
        labels, objects = finished.read(image)
        areas = results[image].areas if finished.is_unchanged(image, results[image]) else []
        confidences = {area.label: bytes.fromhex(area.confidences) for area in areas}
        ids = np.zeros(labels.shape, np.uint16)
        rows: list[Row] = []
        for label, (counted, _) in objects:
            if len(rows) + len(counted) > MAX_IDS:
                raise InputError(f"{image.path} has more objects than 16-bit ids allow. Pass --object-width")
            draw_instance_ids(counted, ids, len(rows) + 1)
            stored = confidences.get(label, b"")
            is_same_split = len(stored) == len(counted)  # an earlier release may have split the objects differently
            for region, confidence in zip(counted, stored if is_same_split else repeat(None)):
                cells = format_object_cells(image, region, labels.shape, confidence, pixel_sizes)
                rows.append([format_image_name(image), len(rows) + 1, model.classes[label], *cells])
        return {image.objects: encode_image(Image.fromarray(ids), "PNG", compress_level=1)}, rows

    errors = []
    table: list[Row] = [[*OBJECT_COLUMNS, *pixel_sizes.list_columns(POWERS)]]
    for output in finished.each(list(results), process):
        if isinstance(output, str):
            errors.append(output)
        else:
            files, rows = output
            errors += finished.write_files(files)
            table += rows
    journal.write("objects.csv", encode_csv(table))
    return errors


def write_geotiffs(finished: Finished) -> list[str]:
    """Write a GeoTIFF mask beside the PNG for each georeferenced image."""

    def process(image: ImagePage) -> dict[str, bytes]:
        georeference = read_georeference(image.path, image.page)
        if not georeference:
            return {}
        labels = read_saved_mask(finished.journal.path, image, finished.model.classes)
        return {image.geotiff: encode_geotiff(labels[None], georeference)}

    return finished.write_each([x for x, _ in finished.journal.done() if HAS_TOOLS and is_tiff(x.path)], process)


class OutputFormat(NamedTuple):
    write: Callable[[Finished], list[str]] | None  # returns error messages; None for a format written during prediction
    tools: tuple[str, ...]


FORMATS = {
    "labelme": OutputFormat(write_labelme, tools=("cv2", "skimage")),
    "coco": OutputFormat(write_coco, tools=("cv2", "skimage", "pycocotools")),
    "objects": OutputFormat(write_objects, tools=("cv2", "skimage")),
    "probabilities": OutputFormat(None, tools=("tifffile",)),
}


def write_formats(finished: Finished, names: list[str]) -> list[str]:
    writers = [write_geotiffs, *(FORMATS[name].write for name in names)]
    return [error for write in writers if write for error in write(finished)]


def update_formats(journal: Journal, requested: list[str]) -> list[str]:
    """Return `requested` and every format that the directory already has, so that none of its files is outdated."""
    earlier = journal.get_setting("formats")
    if earlier is None:  # a directory of 0.7 or before has no record
        earlier = [name for name in FORMATS if (journal.path / (COCO_FILE if name == "coco" else name)).exists()]
    names = [name for name in FORMATS if name in requested or name in earlier]
    check_tools(names)
    journal.set_setting("formats", names)
    return names


def parse_formats(text: str) -> list[str]:
    return cli.parse_choices(FORMATS, text)


def check_tools(names: list[str]) -> None:
    for name in names:
        for tool in FORMATS[name].tools:
            importlib.import_module(tool)
