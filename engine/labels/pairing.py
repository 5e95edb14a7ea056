"""Pairing images with their mask files."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.masks import IGNORE_INDEX, Color

from ..files import abbreviate_list, image_files
from ..samples import Sample
from .checksums import is_unchanged_mask
from .class_lists import ClassList, merge_class_lists
from .mask_values import detect_encoding


class Labelled(NamedTuple):
    """What a label format's reader returns."""

    description: str
    classes: list[str]
    samples: list[list[Sample]]  # for each directory
    colors: Mapping[str, Color] = {}  # by class name, where there is a label map


class MaskPair(NamedTuple):
    id: str
    image: Path
    mask: Path  # the expected path, if it is missing


def get_relative_name(path: Path, root: Path) -> str:
    return unicodedata.normalize("NFC", path.relative_to(root).as_posix())


def group_by_stem(paths: list[Path], root: Path) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[get_relative_name(path.with_suffix(""), root)].append(path)
    return groups


class ImageIndex:
    """The images under a directory by file name, for label files whose image paths do not exist."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @functools.cached_property
    def images_by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for image in image_files(self.directory):
            by_name[class_names.casefold_path(image.name)].append(image)
            by_name[class_names.casefold_path(f"{image.stem}.*")].append(image)
        return by_name

    def find_unique(self, name: str, source: Path) -> Path | None:
        """Return the image called `name`, which may be "STEM.*". Of several, prefer a directory named as `source`'s."""
        matches = self.images_by_name.get(class_names.casefold_path(name), [])
        matches = [image for image in matches if image.parent.name == source.parent.name] or matches
        if len(matches) > 1:
            raise InputError(f"{source} names an image that may be {matches[0]} or {matches[1]}. Rename one.")
        return matches[0] if matches else None


def find_mask_suffix(image_stems: set[str], masks: dict[str, list[Path]]) -> str:
    """Return what most masks append to their image's stem, such as "_mask", or an empty string."""
    suffix_counts: Counter[str] = Counter()
    for stem in masks:
        split_points = [len(stem), *(separator.start() for separator in re.finditer(r"[-_. ]", stem))]
        suffix_counts.update(stem[point:] for point in split_points if stem[:point] in image_stems)
    best = [suffix for suffix, count in suffix_counts.items() if count == max(suffix_counts.values())]
    if len(best) > 1 and "" not in best:
        directory = next(iter(masks.values()))[0].parent
        raise InputError(f'the masks in {directory} end in both "{best[0]}" and "{best[1]}". Keep one kind there.')
    return best[0] if len(best) == 1 else ""


def pair_masks(split: str, images: list[Path], image_root: Path, masks: list[Path], mask_root: Path) -> list[MaskPair]:
    images_by_stem = group_by_stem(images, image_root)
    masks_by_stem = group_by_stem(masks, mask_root)
    suffix = find_mask_suffix(set(images_by_stem), masks_by_stem)
    pairs = []
    for image in images:
        name = get_relative_name(image, image_root)
        stem = get_relative_name(image.with_suffix(""), image_root)
        matches = masks_by_stem.get(name, [])  # predict.py keeps an image's suffix where two share a stem
        if not matches:
            matches = masks_by_stem.get(stem + suffix, [])
            candidates = [x for x in images_by_stem[stem] if get_relative_name(x, image_root) not in masks_by_stem]
            if matches and len(candidates) > 1:
                raise InputError(f"{matches[0]} may be the mask of {candidates[0]} or of {candidates[1]}. Rename one.")
        if len(matches) > 1:
            raise InputError(f"{image} has two masks, {matches[0]} and {matches[1]}. Remove one.")
        pairs.append(MaskPair(f"{split}/{name}", image, matches[0] if matches else mask_root / f"{stem}{suffix}.png"))
    unpaired = sorted(set(masks) - {matches.mask for matches in pairs})
    if unpaired:
        print(f"{len(unpaired)} masks have no image, and are excluded: {abbreviate_list(unpaired, max_count=20)}")
    return pairs


def read_pairs(
    description: str, pairs: list[list[MaskPair]], lists: list[ClassList], ignore_value: int | None
) -> Labelled:
    """`pairs` and `lists` have an item for each directory."""
    class_list = merge_class_lists(lists)
    encoding = detect_encoding([pair.mask for split in pairs for pair in split], class_list, ignore_value)
    colors = {encoding.classes[label]: color for color, label in class_list.colors.items() if 0 < label < IGNORE_INDEX}
    samples = [
        [Sample(*pair, encoding.read, None, is_unchanged_mask(pair.mask), encoding.read_instance_ids) for pair in split]
        for split in pairs
    ]
    return Labelled(f"{description}, with {encoding.description}", encoding.classes, samples, colors)
