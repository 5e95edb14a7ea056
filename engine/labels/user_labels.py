"""The user's own labels of predict.py's inputs, which outrank its predictions when those are read as labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from models.segmenter import class_names
from models.segmenter.support_records import overlay_labels

from ..samples import Sample
from .pairing import Labelled

IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages")


def list_label_directories(samples: list[Sample]) -> list[Path]:
    """Return the directories that may hold the labels of these images."""
    parents = dict.fromkeys(sample.image_path.parent for sample in samples)
    directories = []
    for parent in parents:
        above = [path.parent for path in (parent, *parent.parents) if path.name in IMAGE_DIRECTORY_NAMES]
        directories += [parent, *above[:1]]
    return list(dict.fromkeys(directories))


def read_overlaid(
    path: Path, read: Callable[[Path], np.ndarray], source: Sample, names: list[str], classes: list[str]
) -> np.ndarray:
    return overlay_labels(read(path), source.load_labels(), names, classes)


def prefer_user_labels(predicted: Labelled, source: Labelled) -> Labelled:
    """Return `predicted` with the labels of `source` over each unchanged prediction of the same image file."""
    names = source.classes[1:]
    if not any(class_names.contains(predicted.classes[1:], name) for name in names):
        return predicted
    by_image = {x.image_path.resolve(): x for split in source.samples for x in split if not x.is_prediction}

    def overlay(sample: Sample) -> Sample:
        labeled = by_image.get(sample.image_path.resolve()) if sample.is_prediction else None
        if not labeled or (labeled.page or 0) != (sample.page or 0):
            return sample
        read = partial(read_overlaid, read=sample.read, source=labeled, names=names, classes=predicted.classes)
        return replace(sample, read=read)

    return predicted._replace(samples=[list(map(overlay, split)) for split in predicted.samples])
