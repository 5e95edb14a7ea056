"""predict.py's supports: reading them, and fitting their classes and object rules."""

import argparse
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from models.pixel_head import is_scribble_mask
from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.fitting import LOW_IOU, LowIoUWarning, describe_group, format_low_iou_warning
from models.segmenter.masks import Color
from models.segmenter.model import Segmenter

from ..checks import MaskStatistics, check_masks
from ..drawing import get_background_label
from ..labels.checksums import find_unreviewed
from ..labels.formats import read_separate_directories
from ..samples import Sample
from .objects import (
    build_rule_for_width,
    describe_rule,
    fit_object_rule,
    get_rules_by_label,
    list_labeled_objects,
    list_present_labels,
)


class Supports(NamedTuple):
    classes: list[str]
    statistics: MaskStatistics
    colors: Mapping[str, Color]
    unreviewed: set[Sample]


def merge_supports(parts: list[list[Sample]]) -> list[Sample]:
    """Concatenate `parts`. A later label of an image replaces an earlier one, unless it is only a prediction."""
    kept = parts[0]
    for later in parts[1:]:
        labeled = {sample.pixel_digest for sample in kept if not sample.is_prediction}
        later = [sample for sample in later if not (sample.is_prediction and sample.pixel_digest in labeled)]
        relabeled = {sample.pixel_digest for sample in later}
        kept = [sample for sample in kept if sample.pixel_digest not in relabeled] + later
    replaced = sum(map(len, parts)) - len(kept)
    if replaced:
        print(f"{replaced} images are labeled again in a later --support, whose labels are used unless predicted.")
    return kept


def read_supports(sources: list[Path], out: str | None, ignore_value: int | None) -> Supports:
    if out and any(Path(out).is_relative_to(source) for source in sources):
        raise InputError(f"--out {out} is inside the supports, and would mix with them. Choose another --out.")
    description, classes, parts, colors = read_separate_directories(sources, ignore_value)
    for source, samples in zip(sources, parts):
        if not samples:
            raise FileNotFoundError(f"there are no labeled images in {source}.")
    samples = merge_supports(parts)
    named = ", ".join(map(str, sources))
    print(f'Support: {len(samples)} images in {named} ({description}). "{classes[0]}" is the background.')
    predictions = {sample for source, part in zip(sources, parts) for sample in find_unreviewed(part, source)}
    predictions &= set(samples)
    if predictions:
        print(f"{len(predictions)} of them are unchanged predictions, which cross-validation does not score.")
    return Supports(classes, check_masks(samples, classes), colors, predictions)


def fit_supports(model: Segmenter, supports: Supports, args: argparse.Namespace) -> None:
    """Add the classes to `model`, and print each one's cross-validated IoU."""
    known_names = list(model.added_names if args.only_new else model.classes)
    earlier_groups = list(model.added)
    if args.only_new:
        model.drop_base_classes(first=supports.classes)
    pixel_counts = supports.statistics.class_pixel_counts
    images = (sample.load_image(model.bands) for sample in tqdm(pixel_counts, "fitting", leave=False, unit="image"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no mask shows")  # the table says so
        warnings.filterwarnings("ignore", category=LowIoUWarning)  # and this follows it
        masks = [sample.load_labels() for sample in pixel_counts]
        options = {"tile": args.tile, "quick": args.quick, "may_zoom": args.size is None, "seed": args.seed}
        unreviewed_indices = [index for index, sample in enumerate(pixel_counts) if sample in supports.unreviewed]
        ious = model.add_classes(images, masks, supports.classes[1:], unchecked=unreviewed_indices, **options)
    model.encodings.keep_only([])
    model.colors |= supports.colors
    for group in model.added:
        if group not in earlier_groups:
            print(f"Chosen for {describe_group(group, model.size)}")

    width = max(map(len, ious))
    print(f"{'':{width}}  images  held-out IoU")
    for label, (name, iou) in enumerate(ious.items(), 1):
        image_count = sum(bool(pixels[label]) for pixels in pixel_counts.values())
        if iou is not None:
            summary = f"{iou:.1f}"
        elif image_count:
            summary = "unknown: it needs dense, reviewed masks of two different images"
        else:
            summary = "not learned: no image shows it"
        if class_names.contains(known_names, name):
            summary += "  (refines the model's class)"
        print(f"{name:{width}}  {image_count:6}  {summary}")
    for name, iou in ious.items():
        if iou is not None and iou < LOW_IOU:
            print(f"Warning: {format_low_iou_warning(name, iou, args.quick)}")


def fit_object_rules(model: Segmenter, supports: Supports) -> None:
    """Fit each class's rule to the dense supports. Scribbles do not show an object's size."""
    objects_by_label: list[list] = [[] for _ in supports.classes]
    for sample in supports.statistics.class_pixel_counts:
        labels = sample.load_labels()
        if not is_scribble_mask(torch.from_numpy(labels)):
            instance_ids = sample.load_instance_ids()
            for label in list_present_labels(labels, background=0):
                objects_by_label[label].append((list_labeled_objects(labels, instance_ids, label), labels.shape))
    for name, images in zip(supports.classes, objects_by_label):
        rule = fit_object_rule(images)
        if rule:
            model.object_rules[model.classes[class_names.index(model.classes, name)]] = rule
    if not any(objects_by_label):
        print("Scribbles do not show an object's size. To split and filter objects, pass --object-width.")


def set_object_width(model: Segmenter, width: float) -> None:
    """Set the rule of the added classes, or of all classes if none was added."""
    for name in model.added_names or model.classes[get_background_label(model) == 0 :]:
        model.object_rules[name] = build_rule_for_width(width)


def print_rules(model: Segmenter) -> None:
    for label, rule in sorted(get_rules_by_label(model).items()):
        print(f'Objects of "{model.classes[label]}" are {describe_rule(rule)}.')
