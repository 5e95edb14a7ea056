"""labelme's JSON files: shapes drawn on the EXIF-transposed image."""

import base64
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from models.segmenter import class_names
from models.segmenter.files import InputError, check_pixel_count
from models.segmenter.images import read_image_size
from models.segmenter.masks import IGNORE_INDEX

from ..files import image_files, iterate_files, read_json
from ..samples import Sample, get_image_file
from .checksums import CHECKSUM_KEY, compute_shapes_checksum
from .class_lists import (
    BACKGROUND,
    find_class_files,
    get_reserved_label,
    normalize_name,
    read_names,
    validate_class_names,
)
from .pairing import ImageIndex, Labelled, get_relative_name, group_by_stem

LINE_WIDTH = 10  # this and the next are labelme's values
POINT_RADIUS = 5
SCRIBBLE_TYPES = {"line", "linestrip", "point"}
LABEL_DIRECTORIES = ("annotations", "labels", "json", "jsons", "labelme")  # their images are in a sibling directory
BOX_TYPES = {"rectangle", "rotation", "oriented_rectangle"}


class Annotation(NamedTuple):
    """A file's metadata. Its points and its embedded image are read only when they are used."""

    shapes: list[dict[str, Any]]  # their names and types
    is_prediction: bool  # predict.py wrote it, and nobody has changed it
    image_path: str
    has_image_data: bool


def may_have_keys(path: Path, *keys: str) -> bool:
    """Return whether a JSON file's text has all `keys`, which is much faster than parsing it."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    return all(f'"{key}"' in text for key in keys)


def iterate_json_files(source: Path) -> Iterator[Path]:
    return (path for path in (iterate_files(source) if source.is_dir() else [source]) if path.suffix.lower() == ".json")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def is_labelme_source(source: Path) -> bool:
    return any(may_have_keys(path, "shapes") and is_labelme(read_json(path)) for path in iterate_json_files(source))


def get_shape_name(shape: Any, path: Path) -> str:
    name = normalize_name(shape.get("label") if isinstance(shape, dict) else None)
    if not name:
        raise InputError(f"{path} has a shape without a label. Name or delete it in labelme.")
    return name


def get_shape_types(shapes: list[dict[str, Any]]) -> set[str]:
    return {str(shape.get("shape_type") or "polygon") for shape in shapes}


def collect_class_names(names_drawn: list[str], directory: Path) -> list[str]:
    """Use a class list's order if it has all `names_drawn`. Otherwise sort them, in their most frequent spellings."""
    by_frequency = (name for name, _ in Counter(names_drawn).most_common() if get_reserved_label(name, []) is None)
    drawn = sorted(class_names.deduplicate(by_frequency))
    list_file, _ = find_class_files(directory)
    names = read_names(list_file) if list_file else []
    unlisted = [name for name in drawn if not class_names.contains(names, name)]
    if list_file and not unlisted:
        has_background = bool(names) and not class_names.contains(drawn, names[0])
        return validate_class_names(names if has_background else [BACKGROUND, *names], list_file)
    if list_file and list_file.parent == directory:
        raise InputError(f'{list_file} does not have "{unlisted[0]}", which is drawn. Add it, or correct the shapes.')
    return validate_class_names([BACKGROUND, *drawn], directory) if drawn else [BACKGROUND]


def find_image(
    path: Path, annotation: Annotation, directory: Path, images_by_stem: dict[str, list[Path]], image_index: ImageIndex
) -> Path:
    """Try the image with the file's stem, then its imagePath, then the embedded one, then a unique name match."""
    image_path = annotation.image_path
    written = PureWindowsPath(image_path)
    named = path.parent / (image_path if os.path.isfile(path.parent / image_path) else written.as_posix())
    if named.stem == path.stem and named.is_file():
        return named
    same_stem = images_by_stem.get(get_relative_name(path.with_suffix(""), directory), [])
    if len(same_stem) > 1:
        raise InputError(f"{path} names an image that is not here, and may belong to {same_stem[0]} or {same_stem[1]}.")
    for image_file in (*same_stem, named, path.parent / written.name):
        if image_file.is_file():
            return image_file
    if annotation.has_image_data:
        return path
    return image_index.find_unique(written.name, path) or image_index.find_unique(f"{path.stem}.*", path) or named


def draw_shape(mask: Image.Image, shape: Any, label: int) -> None:
    draw = ImageDraw.Draw(mask)
    kind = shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    xs, ys = zip(*points)
    if not all(map(math.isfinite, xs + ys)):
        raise InputError("a point is not a number")
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        draw.polygon(points, label)
    elif kind == "rectangle":  # dragged from any corner
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), label)
    elif kind in ("circle", "point"):
        x, y = points[0]
        radius = math.dist(*points) if kind == "circle" else POINT_RADIUS
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), label)
    elif kind in ("line", "linestrip"):
        draw.line(points, label, LINE_WIDTH, joint="curve")
    elif kind == "mask":
        patch = np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"])))) > 0
        if all(value.is_integer() for value in xs + ys):  # then the corners cut the patch
            patch = patch[: int(np.ptp(ys)) + 1, : int(np.ptp(xs)) + 1]
        draw.bitmap((round(min(xs)), round(min(ys))), Image.fromarray(patch), label)
    else:
        raise InputError(f"unknown type {kind}")


def read_labels(
    path: Path, image_file: Path, labels: dict[str, int], fill_value: int, as_instance_ids: bool = False
) -> np.ndarray:
    """Rasterize the shapes, later ones on top. Shapes that share a `group_id` are one instance."""
    content = read_json(path)
    size = content.get("imageWidth"), content.get("imageHeight")
    if not all(isinstance(side, int) and side > 0 for side in size):
        size = read_image_size(get_image_file(image_file))
    check_pixel_count(path, *size)
    mask = Image.new("I" if as_instance_ids else "L", size, fill_value)
    groups: dict[str, int] = {}
    for instance_id, shape in enumerate(content["shapes"], 1):
        name = get_shape_name(shape, path)
        if shape.get("group_id") is not None:
            instance_id = groups.setdefault(str(shape["group_id"]), instance_id)
        try:
            draw_shape(mask, shape, instance_id if as_instance_ids else labels[name])
        except (ValueError, TypeError, LookupError, OSError, OverflowError) as error:
            raise InputError(f'{path} has an invalid "{name}" shape ({error}). Draw it again') from error
    return np.array(mask)


def read_annotation(path: Path, content: Any) -> Annotation:
    shapes = [{"label": get_shape_name(x, path), "shape_type": x.get("shape_type")} for x in content["shapes"]]
    is_prediction = False
    with suppress(ValueError, TypeError, LookupError):  # an invalid shape is reported when it is drawn
        is_prediction = CHECKSUM_KEY in content and content[CHECKSUM_KEY] == compute_shapes_checksum(content["shapes"])
    image_path = str(content.get("imagePath") or f"{path.stem}.jpg")
    return Annotation(shapes, is_prediction, image_path, bool(content.get("imageData")))


def read_annotations(source: Path) -> dict[Path, Annotation]:
    contents = ((path, read_json(path)) for path in sorted(iterate_json_files(source)))
    return {path: read_annotation(path, content) for path, content in contents if is_labelme(content)}


def find_scribble_files(shapes: dict[Path, list[dict[str, Any]]]) -> set[Path]:
    """Return the files that have only lines and points, if any of them labels the background."""
    scribble_files = {path for path, drawn in shapes.items() if drawn and get_shape_types(drawn) <= SCRIBBLE_TYPES}
    has_background = any(class_names.is_background(shape["label"]) for path in scribble_files for shape in shapes[path])
    return scribble_files if has_background else set()


def read_labelme(sources: list[Path], ignore_value: int | None) -> Labelled:
    """Images without a labelme file are excluded, since labelme writes none for a skipped image."""
    annotations = [read_annotations(source) for source in sources]
    directories = [source if source.is_dir() else source.parent for source in sources]
    shapes = {path: annotation.shapes for by_path in annotations for path, annotation in by_path.items()}
    names = [shape["label"] for drawn in shapes.values() for shape in drawn]
    classes = collect_class_names(names, directories[0])
    labels = {}
    for name in set(names):
        reserved = get_reserved_label(name, classes)
        label = class_names.index(classes, name) if reserved is None else reserved
        labels[name] = IGNORE_INDEX if label == ignore_value else label

    scribble_files = find_scribble_files(shapes)
    if scribble_files:
        print(f"{len(scribble_files)} labelme files hold only scribbles, so the rest of their images is unlabeled.")
    box_files = [path for path, drawn in shapes.items() if drawn and get_shape_types(drawn) <= BOX_TYPES]
    if box_files:
        print(f"{len(box_files)} labelme files hold only rectangles. These boxes are taken as masks.")

    splits = []
    for source, directory, by_path in zip(sources, directories, annotations):
        images = image_files(directory)
        images_by_stem = group_by_stem(images, directory)
        is_label_directory = not images and directory.name.lower() in LABEL_DIRECTORIES
        image_index = ImageIndex(directory.parent if is_label_directory else directory)
        samples = []
        for path, annotation in by_path.items():
            image_file = find_image(path, annotation, directory, images_by_stem, image_index)
            fill_value = IGNORE_INDEX if path in scribble_files else 0
            read_shapes = partial(read_labels, image_file=image_file, labels=labels, fill_value=fill_value)
            read_ids = partial(read_shapes, as_instance_ids=True)
            name = f"{directory.name}/{get_relative_name(path, directory)}"
            samples.append(Sample(name, image_file, path, read_shapes, None, annotation.is_prediction, read_ids))
        unlabeled = set(images) - {sample.image_path for sample in samples}
        if unlabeled and source.is_dir():
            print(f"{len(unlabeled)} images in {directory} have no labelme file, and are excluded.")
        splits.append(samples)
    return Labelled("labelme shapes", classes, splits)
