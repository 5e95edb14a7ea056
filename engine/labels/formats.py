"""The table of label formats, and the detection of a directory's format."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.masks import IGNORE_INDEX

from ..files import abbreviate_list
from . import coco, labelme, mask_folders, predicted, yolo
from .class_lists import validate_class_names
from .pairing import Labelled
from .user_labels import list_label_directories, prefer_user_labels


class LabelFormat(NamedTuple):
    contents: str  # what a directory of this format holds, for error messages
    matches: Callable[[Path], bool]
    read: Callable[[list[Path], int | None], Labelled]  # from a dataset's splits, and --void


def read_predictions(directories: list[Path], ignore_value: int | None) -> Labelled:
    """Read predict.py's outputs. Where one of its inputs lies in a labeled directory, those labels are on top."""
    labeled = predicted.read_prediction_directories(directories, ignore_value)
    predictions = [sample for split in labeled.samples for sample in split if sample.is_prediction]
    for directory in list_label_directories(predictions):
        formats = (x for x in FORMATS if x.read is not read_predictions and x.matches(directory))
        try:
            source = next((label_format.read([directory], ignore_value) for label_format in formats), None)
        except (InputError, OSError) as error:
            print(f"The labels in {directory} cannot be read, so the predictions of its images are used: {error}")
            continue
        if source:
            print(f"{directory} has your own labels, which replace the predictions of the same images.")
            labeled = prefer_user_labels(labeled, source)
    return labeled


# The first format that matches a directory reads it.
FORMATS = [
    LabelFormat("Roboflow's _classes.csv", mask_folders.is_roboflow, mask_folders.read_roboflow),
    LabelFormat("CVAT's SegmentationClass/", mask_folders.is_voc, mask_folders.read_voc),
    LabelFormat("images/ with masks/", mask_folders.is_plain, mask_folders.read_plain),
    LabelFormat("predict.py's outputs", predicted.is_prediction_directory, read_predictions),
    LabelFormat("labelme JSON", labelme.is_labelme_source, labelme.read_labelme),
    LabelFormat("COCO JSON", coco.is_coco_source, coco.read_coco),
    LabelFormat("YOLO's images/ with labels/", yolo.is_yolo_source, yolo.read_yolo),
]


def detect_format(directory: Path) -> LabelFormat:
    if not directory.is_dir() and not (directory.is_file() and directory.suffix.lower() == ".json"):
        raise FileNotFoundError(f"{directory} is not a directory, nor a JSON file of labelme or COCO.")
    for candidate in FORMATS:
        if candidate.matches(directory):
            return candidate
    message = f"{directory} has none of these: {'; '.join(candidate.contents for candidate in FORMATS)}."
    subdirectories = [path.name for path in sorted(directory.glob("[!.]*")) if path.is_dir()]
    message += "\nTo make labels, paint a few scribbles with label.py, or draw objects in labelme or CVAT."
    if subdirectories:
        message += f" If they are in one of its subdirectories ({abbreviate_list(subdirectories)}), pass that one."
    raise FileNotFoundError(message)


def read_remapped(path: Path, read: Callable[[Path], np.ndarray], labels: list[int]) -> np.ndarray:
    mask = read(path)
    if (mask[mask != IGNORE_INDEX] >= len(labels)).any():
        raise InputError(f"{path} holds a label past the {len(labels)} classes of its class list")
    lookup_table = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
    lookup_table[: len(labels)] = labels
    return lookup_table.take(mask)


def merge_by_class_name(parts: list[Labelled], source: Path) -> Labelled:
    """Renumber `parts` to one class list. Their backgrounds are merged, whatever their names."""
    if len(parts) == 1:
        return parts[0]
    classes = class_names.deduplicate([parts[0].classes[0], *(name for part in parts for name in part.classes[1:])])
    splits = []
    for part in parts:
        labels = [0, *(class_names.index(classes, name) for name in part.classes[1:])]
        for samples in part.samples:
            splits.append([replace(x, read=partial(read_remapped, read=x.read, labels=labels)) for x in samples])
    descriptions = "; ".join(dict.fromkeys(part.description for part in parts))
    colors = {name: color for part in reversed(parts) for name, color in part.colors.items()}
    return Labelled(descriptions, validate_class_names(classes, source) if classes[1:] else classes, splits, colors)


def read_separate_directories(directories: list[Path], ignore_value: int | None = None) -> Labelled:
    """Read each directory by itself, and match the classes by name."""
    parts = [detect_format(directory).read([directory], ignore_value) for directory in directories]
    return merge_by_class_name(parts, directories[0])


def read_split_directories(directories: list[Path], ignore_value: int | None = None) -> Labelled:
    """Read a dataset's splits. If they share a format, the masks' encoding is detected once for all."""
    formats = {detect_format(directory) for directory in directories}
    return (
        formats.pop().read(directories, ignore_value)
        if len(formats) == 1
        else read_separate_directories(directories, ignore_value)
    )


def is_mask(path: Path, root: Path) -> bool:
    """Return whether the image file `path`, under `root`, is a mask of a labeled directory."""
    directories = [root / directory for directory in path.relative_to(root).parents[:-1]]
    return (
        mask_folders.is_roboflow_mask(path)
        or any(map(mask_folders.holds_plain_masks, directories))
        or any(map(mask_folders.holds_voc_masks, directories))
    )
