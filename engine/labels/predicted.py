"""predict.py's output directory as labels: its masks, with the images that its journal names."""

import functools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.segmenter.files import InputError, compute_digest
from models.segmenter.masks import IGNORE_INDEX

from ..files import JOURNAL
from ..samples import Sample
from .checksums import compute_mask_checksum, is_unchanged_mask
from .class_lists import merge_class_lists, read_class_list, validate_class_names
from .mask_values import read_predicted_mask
from .pairing import Labelled

SELECT_RESULTS = "SELECT source, page, name, content, result FROM results WHERE result IS NOT NULL ORDER BY key"


class ImagePage(NamedTuple):
    """One image of predict.py, or one page of a TIFF, with the relative paths of its outputs."""

    path: Path
    page: int
    name: str  # its outputs' path under masks/ and overlays/, without a suffix

    @property
    def mask(self) -> str:
        return f"masks/{self.name}.png"

    @property
    def overlay(self) -> str:
        return f"overlays/{self.name}.jpg"

    @property
    def probabilities(self) -> str:
        return f"probabilities/{self.name}.tif"

    @property
    def labelme(self) -> str:
        return f"labelme/{self.name}.json"

    @property
    def geotiff(self) -> str:
        return f"masks/{self.name}.tif"

    @property
    def objects(self) -> str:
        return f"objects/{self.name}.png"

    @property
    def page_copy(self) -> str:
        return f"pages/{self.name}.png"

    def list_files(self) -> list[str]:
        return [self.mask, self.overlay, self.probabilities, self.labelme, self.geotiff, self.objects, self.page_copy]


def iterate_existing_images(rows: Iterable[tuple], directory: Path) -> Iterator[tuple[ImagePage, str, str]]:
    """Yield each image in `rows` of SELECT_RESULTS that exists, with its file's digest and its result as JSON."""
    for source, page, name, content, result in rows:
        path = Path(os.path.normpath(directory / os.fsdecode(source)))
        if path.exists():
            yield ImagePage(path, page, os.fsdecode(name)), content, result


def read_predicted_images(directory: Path) -> dict[ImagePage, str | None]:
    """Map each predicted image that has not changed since to the checksum of its predicted labels."""
    directory = directory.resolve()
    try:
        with closing(sqlite3.connect(directory / JOURNAL, timeout=0)) as db:  # a URI cannot hold a UNC path
            rows = db.execute(SELECT_RESULTS).fetchall()
    except sqlite3.Error as error:
        raise OSError(f"cannot read {directory / JOURNAL} ({error}). Let predict.py finish there first.") from error
    digest_file = functools.cache(compute_digest)
    images = {}
    for image, content, result in iterate_existing_images(rows, directory):
        if digest_file(image.path) == content:
            _, _, *mask_digest = json.loads(result)
            images[image] = mask_digest[0] if mask_digest else None
    if len(images) < len(rows):
        print(f"{len(rows) - len(images)} images of {directory} have moved or changed, and are excluded.")
    return images


def is_unchanged_prediction(path: Path, mask_digest: str | None, num_classes: int) -> bool:
    """An editor that saves a mask again drops its checksum, so its labels are also compared with `mask_digest`."""
    if is_unchanged_mask(path):
        return True
    with suppress(OSError, InputError):  # an unreadable mask is reported when it is used
        return compute_mask_checksum(read_predicted_mask(path, num_classes)) == mask_digest
    return False


def read_labels(path: Path, num_classes: int, ignore_value: int | None) -> np.ndarray:
    labels = read_predicted_mask(path, num_classes)
    return np.where(labels == ignore_value, np.uint8(IGNORE_INDEX), labels)


def is_prediction_directory(directory: Path) -> bool:
    return (directory / JOURNAL).is_file() and (directory / "masks").is_dir() and not (directory / "images").is_dir()


def build_samples(directory: Path, classes: list[str], ignore_value: int | None) -> list[Sample]:
    """An image whose mask the user has deleted is excluded."""
    read = functools.partial(read_labels, num_classes=len(classes), ignore_value=ignore_value)
    images = read_predicted_images(directory)
    kept = []
    for image, mask_digest in images.items():
        mask = directory / image.mask
        if mask.exists():
            name = f"{directory.name}/{image.name}"
            is_prediction = is_unchanged_prediction(mask, mask_digest, len(classes))
            kept.append(Sample(name, image.path, mask, read, image.page, is_prediction))
    if len(kept) < len(images):
        print(f"{len(images) - len(kept)} masks were deleted from {directory}, and their images are excluded.")
    if (directory / "labelme").exists() or (directory / "coco.json").exists():
        print(f"Reading {directory / 'masks'}. For corrections made in labelme/ or coco.json, name that instead.")
    return kept


def read_prediction_directories(directories: list[Path], ignore_value: int | None) -> Labelled:
    names, _, source = merge_class_lists([read_class_list(directory) for directory in directories])
    classes = validate_class_names(names, source)
    splits = [build_samples(directory, classes, ignore_value) for directory in directories]
    return Labelled("predict.py's outputs", classes, splits)
