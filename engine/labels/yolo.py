"""YOLO segmentation: images/ beside labels/, whose text files hold a polygon a line."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.images import read_image_size

from ..files import abbreviate_list, image_files, iterate_files, read_lines, read_text
from ..samples import Sample
from .class_lists import BACKGROUND, LIST_FILES, merge_categories, normalize_name
from .pairing import Labelled, get_relative_name, group_by_stem
from .rasterize import MAX_NORMALIZED_COORDINATE, MIN_POLYGON_POINTS, fill_polygon

BOX_VALUE_COUNT = 4  # after the class index
VISIBLE = 2  # a keypoint's third number is 0, 1 or this
ROUNDING_MARGIN = 0.1  # in pixels; a fraction with few decimals may fall short of its pixel by this
BOX_TOLERANCE = 0.02  # of a box's extent
POLYGON_HINT = "Draw polygons, and export for segmentation"


class YoloConfig(NamedTuple):
    source: Path
    names: dict[int, str]
    lists_unopened_images: bool  # CVAT and Label Studio write an empty file for an image that nobody has opened


def list_directory_pairs(directory: Path) -> list[tuple[Path, Path]]:
    """Return each directory of images, with the directory of their labels."""
    if directory.parent.name == "images":
        pairs = [(directory, directory.parent.with_name("labels") / directory.name)]
    else:
        candidates = [directory / "images", *sorted(directory.glob("[!.]*/images"))]
        pairs = [(images, images.with_name("labels")) for images in candidates]
    return [(images, labels) for images, labels in pairs if images.is_dir() and labels.is_dir()]


def list_label_files(root: Path) -> list[Path]:
    return [path for path in iterate_files(root) if path.suffix.lower() == ".txt" and path.name not in LIST_FILES]


def is_yolo_source(directory: Path) -> bool:
    return any(list_label_files(labels) for _, labels in list_directory_pairs(directory))


def read_yaml(path: Path) -> Any:
    import yaml

    try:
        return yaml.load(read_text(path), yaml.BaseLoader)  # which leaves names such as "no" as text
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML. Export it again.") from error


def parse_yaml_config(path: Path, content: dict[str, Any]) -> YoloConfig:
    if "kpt_shape" in content:
        raise InputError(f"{path} has kpt_shape, so its files hold the keypoints of poses. {POLYGON_HINT}.")
    if content.get("task") == "obb":
        raise InputError(f"{path} is for oriented boxes. {POLYGON_HINT}.")
    try:
        pairs = enumerate(content["names"]) if isinstance(content["names"], list) else content["names"].items()
        names = dict(sorted((int(index), normalize_name(name)) for index, name in pairs))
    except (ValueError, AttributeError) as error:
        raise InputError(f'{path} must have "names:", a list of the classes. Export it again.') from error
    is_from_cvat = content.get("path") == "." and any(str(value).endswith(".txt") for value in content.values())
    return YoloConfig(path, names, is_from_cvat)


def read_config(directory: Path) -> YoloConfig | None:
    """Read a YAML file of any name in `directory`, or else a list whose first line is class 0."""
    contents = {
        path: read_yaml(path) for pattern in ("[!.]*.yaml", "[!.]*.yml") for path in sorted(directory.glob(pattern))
    }
    configs = [parse_yaml_config(path, x) for path, x in contents.items() if isinstance(x, dict) and "names" in x]
    for other in configs:
        if other.names != configs[0].names:
            raise InputError(f"{configs[0].source} and {other.source} name different classes. Remove one.")
    if configs:
        return configs[0]
    source = next((directory / name for name in LIST_FILES if (directory / name).is_file()), None)
    if not source:
        return None
    names = read_lines(source)
    if class_names.is_background("".join(names[:1])):
        print(f"In YOLO's files, class 0 is the first line of {source}. So its polygons are taken as background.")
    notes = directory / "notes.json"
    is_from_label_studio = notes.is_file() and "Label Studio" in read_text(notes)
    return YoloConfig(source, dict(enumerate(map(normalize_name, names))), is_from_label_studio)


def find_config(directory: Path) -> YoloConfig:
    """Search `directory`, its label directories, and the parent of a split such as train/ or images/train/."""
    label_roots = [labels for _, labels in list_directory_pairs(directory)]
    among_labels = [path for root in label_roots for path in (root, *sorted(root.glob("[!.]*/")))]
    above = [directory.parent, directory.parent.parent] if directory.parent.name == "images" else [directory.parent]
    for candidate in (directory, *among_labels, *above):
        config = read_config(candidate)
        if config:
            return config
    raise FileNotFoundError(f'{directory} has YOLO labels, and no {LIST_FILES[0]} or YAML file with "names:". Add one.')


def read_polygon(line: str, path: Path) -> tuple[int, np.ndarray]:
    """Return the class index and the points (N, 2) of one line."""
    try:
        index, *numbers = map(float, line.split())
    except ValueError as error:
        raise InputError(f'{path} has the line "{line[:40]}", expected a class and its points') from error
    if len(numbers) == BOX_VALUE_COUNT:
        raise InputError(f"{path} has a box without a polygon. {POLYGON_HINT}")
    visibilities = set(numbers[BOX_VALUE_COUNT + 2 :: 3])
    if len(numbers) % 3 == BOX_VALUE_COUNT % 3 and VISIBLE in visibilities and visibilities <= {0, 1, VISIBLE}:
        raise InputError(f"{path} holds the keypoints of poses. {POLYGON_HINT}")
    if len(numbers) < 2 * MIN_POLYGON_POINTS or len(numbers) % 2 or not index.is_integer():
        raise InputError(f'{path} has the line "{line[:40]}", which is not a class and three or more points')
    if not np.abs(numbers).max() <= MAX_NORMALIZED_COORDINATE:
        raise InputError(f"{path} has points outside the image. They must be fractions of its sides, not pixels")
    return int(index), np.reshape(numbers, (-1, 2))


def check_not_boxes(files: list[Path], root: Path) -> None:
    """Refuse oriented boxes, which are written as polygons of four corners. A minority may be clipped."""
    corners = []
    for path in files:
        for line in read_lines(path):
            if len(line.split()) != 1 + 2 * 4:
                return
            corners.append(read_polygon(line, path)[1])
    if not corners:
        return
    first, second, third, fourth = np.stack(corners, 1)  # (objects, 2) each
    tolerance = BOX_TOLERANCE * np.ptp(corners, axis=1).max(1)
    is_box = np.abs(first + third - second - fourth).max(1) <= tolerance
    is_rotated = np.abs(second - first).min(1) > tolerance
    if is_box.mean() > 0.5 and (is_box & is_rotated).any():
        raise InputError(f"{root} holds oriented boxes, not polygons. {POLYGON_HINT}.")
    if is_box.all():
        print(f"{root} holds only boxes, which are taken as masks.")


def read_labels(
    path: Path, image_file: Path, labels: dict[int, int], source: Path, as_instance_ids: bool = False
) -> np.ndarray:
    """Rasterize the polygons as Ultralytics does, with smaller ones on top."""
    import cv2

    width, height = read_image_size(image_file)
    objects = []
    for line in read_lines(path):
        index, fractions = read_polygon(line, path)
        if index not in labels:
            raise InputError(f"{path} has the class {index}, which {source.name} does not name")
        points = (fractions * (width, height) + ROUNDING_MARGIN).astype(np.int32)
        area = cv2.contourArea(points) + cv2.arcLength(points, closed=True) / 2  # with the edge's pixels
        objects.append((area, labels[index], points))
    mask = np.zeros((height, width), np.int32 if as_instance_ids else np.uint8)
    for instance_id, (_, label, points) in enumerate(sorted(objects, key=lambda drawn: (-drawn[0], drawn[1])), 1):
        fill_polygon(mask, points, instance_id if as_instance_ids else label)
    return mask


def build_samples(directory: Path, labels: dict[int, int], config: YoloConfig) -> list[Sample]:
    samples = []
    for image_root, label_root in list_directory_pairs(directory):
        images = group_by_stem(image_files(image_root), image_root)
        texts = list_label_files(label_root)
        check_not_boxes(texts, label_root)
        files = {stem: paths[0] for stem, paths in group_by_stem(texts, label_root).items()}
        paired = sorted(images.keys() & files.keys())
        opened = [stem for stem in paired if not config.lists_unopened_images or read_lines(files[stem])]
        for stem in opened:
            image_file, *duplicates = images[stem]
            if duplicates:
                raise InputError(f"{files[stem]} may label {image_file} or {duplicates[0]}. Rename one.")
            read_polygons = partial(read_labels, image_file=image_file, labels=labels, source=config.source)
            name = f"{directory.name}/{get_relative_name(image_file, directory)}"
            read_ids = partial(read_polygons, as_instance_ids=True)
            samples.append(Sample(name, image_file, files[stem], read_polygons, read_instance_ids=read_ids))
        if len(opened) < len(images):
            print(f"{len(images) - len(opened)} images in {image_root} have no labels, and are excluded.")
        unpaired = [path for stem, path in files.items() if stem not in images]
        if unpaired:
            print(f"{len(unpaired)} label files have no image, and are excluded: {abbreviate_list(unpaired)}")
    return samples


def read_yolo(directories: list[Path], ignore_value: int | None) -> Labelled:
    """`ignore_value` is the index of a class to ignore."""
    classes = [BACKGROUND]
    splits = []
    for directory in directories:
        config = find_config(directory)
        classes, labels = merge_categories(classes, config.names, ignore_value, config.source)
        splits.append(build_samples(directory, labels, config))
    return Labelled("YOLO polygons", classes, splits)
