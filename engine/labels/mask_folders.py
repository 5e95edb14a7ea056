"""Directories of mask files: images/ beside masks/, Roboflow's export, and CVAT's or labelme's in VOC's layout."""

import csv
from pathlib import Path

from models.segmenter.files import InputError

from ..files import image_files, read_lines
from .class_lists import IMAGE_DIRECTORIES, ClassList, read_class_list, validate_class_names
from .pairing import Labelled, MaskPair, pair_masks, read_pairs

MASK_DIRECTORIES = ("masks", "annotations", "ann_dir")

ROBOFLOW_CLASSES = "_classes.csv"
ROBOFLOW_MASK = "_mask.png"

VOC_IMAGES = "JPEGImages"
VOC_MASKS = "SegmentationClass"
OLDER_LABELME_MASKS = "SegmentationClassPNG"  # there, SegmentationClass/ holds NumPy files


def find_plain_directories(directory: Path) -> tuple[Path, Path] | None:
    """Return the directories of images and masks: images/ and masks/, or images/train and masks/train."""
    if (directory / "images").is_dir() and (directory / "masks").is_dir():
        return directory / "images", directory / "masks"
    if directory.parent.name not in IMAGE_DIRECTORIES:
        return None
    candidates = (directory.parent.with_name(name) / directory.name for name in MASK_DIRECTORIES)
    return next(((directory, masks) for masks in candidates if image_files(masks)), None)


def is_plain(directory: Path) -> bool:
    return find_plain_directories(directory) is not None


def holds_plain_masks(directory: Path) -> bool:
    return directory.name == "masks" and is_plain(directory.parent)


def list_plain_pairs(directory: Path) -> list[MaskPair]:
    directories = find_plain_directories(directory)
    assert directories
    images, masks = directories
    return pair_masks(directory.name, image_files(images), images, image_files(masks), masks)


def read_plain(directories: list[Path], ignore_value: int | None) -> Labelled:
    lists = [read_class_list(directory) for directory in directories]
    return read_pairs(
        "images/ and masks/", [list_plain_pairs(directory) for directory in directories], lists, ignore_value
    )


def is_roboflow(directory: Path) -> bool:
    return (directory / ROBOFLOW_CLASSES).exists()


def is_roboflow_mask(path: Path) -> bool:
    return path.name.endswith(ROBOFLOW_MASK) and is_roboflow(path.parent)


def read_roboflow_classes(path: Path) -> ClassList:
    header, *lines = read_lines(path) or [""]
    delimiter = max(",;\t", key=header.count)
    rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if any(row)]
    name_by_value = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    names = [name_by_value.get(str(value), "") for value in range(len(rows))]
    if not all(names):
        raise InputError(f'{path} must hold a header, then "value, name" for each value from 0. Export it again.')
    return ClassList(validate_class_names(names, path), {}, path)


def list_roboflow_pairs(directory: Path) -> list[MaskPair]:
    files = image_files(directory)
    images = [path for path in files if not path.name.endswith(ROBOFLOW_MASK)]
    masks = [path for path in files if path.name.endswith(ROBOFLOW_MASK)]
    return pair_masks(directory.name, images, directory, masks, directory)


def read_roboflow(directories: list[Path], ignore_value: int | None) -> Labelled:
    lists = [read_roboflow_classes(directory / ROBOFLOW_CLASSES) for directory in directories]
    return read_pairs(
        "a Roboflow export", [list_roboflow_pairs(directory) for directory in directories], lists, ignore_value
    )


def is_voc(directory: Path) -> bool:
    return (directory / VOC_MASKS).is_dir()


def holds_voc_masks(directory: Path) -> bool:
    return directory.name.startswith((VOC_MASKS, "SegmentationObject")) and directory.with_name(VOC_IMAGES).is_dir()


def list_voc_pairs(directory: Path) -> list[MaskPair]:
    """CVAT writes no mask for a frame on which nothing was drawn."""
    images = directory / VOC_IMAGES
    if not images.is_dir():
        raise FileNotFoundError(f'{images} is missing. Put the images there, or export with "Save images".')
    masks = directory / (OLDER_LABELME_MASKS if (directory / OLDER_LABELME_MASKS).is_dir() else VOC_MASKS)
    frames = pair_masks(directory.name, image_files(images), images, image_files(masks), masks)
    labeled = [frame for frame in frames if frame.mask.exists()]
    if len(labeled) < len(frames):
        print(f"{len(frames) - len(labeled)} images in {images} have no mask, and are excluded.")
    return labeled


def read_voc(directories: list[Path], ignore_value: int | None) -> Labelled:
    pairs = [list_voc_pairs(directory) for directory in directories]
    return read_pairs(
        "a CVAT or VOC export", pairs, [read_class_list(directory) for directory in directories], ignore_value
    )
