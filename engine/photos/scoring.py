"""Scoring a model on a user's labeled images, with classes matched by name, and drawing its errors."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm

from models.pixel_head import is_scribble_mask
from models.segmenter import class_names
from models.segmenter.bands import check_band_count
from models.segmenter.files import InputError, compute_digest, compute_pixel_digest, prefetch
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.model import Segmenter
from models.segmenter.stitching import Segmentation
from models.segmenter.support_records import compute_edge_thumbnail, correlate_thumbnails

from ..drawing import LINE_HEIGHT, MARGIN, Colors, Legend, append_legend, draw_overlay, get_background_label, load_font
from ..metric import ConfusionMatrix, compute_mean
from ..samples import Sample
from .objects import (
    CONNECTED_COMPONENTS_RULE,
    count_matches,
    find_class_objects,
    get_rules_by_label,
    list_labeled_objects,
    list_present_labels,
)
from .outputs import HAS_TOOLS

WORST_IMAGE_COUNT = 8
MIN_COPY_CORRELATION = 0.7  # of two thumbnails' edges, for a copy that was resized or compressed again
OTHER = "(another class)"

PANEL_SIZE = (640, 640)
ERROR_NAMES = {1: "missed", 2: "false", 3: "wrong class"}
ERROR_COLORS: Colors = {1: (0, 170, 255), 2: (255, 30, 30), 3: (255, 230, 0)}
ERROR_TINT = 0.7


class ScoredImage(NamedTuple):
    miou: float
    sample: Sample
    prediction: np.ndarray


class ClassMapping(NamedTuple):
    names: list[str]  # the labels' classes, and then OTHER if they have no background
    background: int
    lookup_table: np.ndarray  # from the model's labels to indices of `names`


def match_classes(model: Segmenter, classes: list[str]) -> ClassMapping:
    """Map the model's classes to `classes`, whose first is the background unless the model has it as an object."""
    objects = model.classes[1:] if get_background_label(model) == 0 else model.classes
    has_background = not class_names.contains(objects, classes[0])
    shared = [name for name in objects if class_names.contains(classes, name)]
    if not shared:
        raise InputError(
            f"the model knows none of these classes: {', '.join(classes[1:])}. "
            "Pass the model.pt that predict.py --support wrote as --ckpt."
        )
    unknown = [name for name in classes[1:] if not class_names.contains(objects, name)]
    if unknown:
        print(f"The model does not know {', '.join(unknown)}, and so scores 0 there.")
    if has_background and len(shared) < len(objects):
        print(f'{len(objects) - len(shared)} of its classes are not in the labels, and count as "{classes[0]}".')
    lookup_table = np.full(IGNORE_INDEX + 1, 0 if has_background else len(classes), np.uint8)
    for name in shared:
        lookup_table[model.classes.index(name)] = class_names.index(classes, name)
    if has_background:
        return ClassMapping(classes, 0, lookup_table)
    return ClassMapping([*classes, OTHER], IGNORE_INDEX, lookup_table)


def split_off_seen(model: Segmenter, samples: list[Sample], worker_count: int) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to score, and those that were the model's supports or training images."""
    if any(not group.image_digests for group in model.added):
        print("This checkpoint does not record its supports, so they cannot be excluded. Fit the classes again.")
    training_digests = {digest for group in model.added for digest in group.image_digests}
    training_digests.update(model.trained_on.get("photos", []))
    thumbnails = [record.edges for record in model.support_records.values()]

    def is_training_image(sample: Sample) -> bool:
        image = sample.load_image(model.bands)
        check_band_count(image, model.band_count)
        rgb_digest = compute_digest(np.asarray(image))  # a model that was fitted on three bands knows images by those
        if training_digests & {compute_pixel_digest(image), rgb_digest, sample.file_digest}:
            return True
        if not thumbnails:
            return False
        correlations = correlate_thumbnails(compute_edge_thumbnail(image), thumbnails)[:, 0, 0]  # without a shift
        return bool(correlations.max() > MIN_COPY_CORRELATION)

    is_seen = dict(zip(samples, prefetch(is_training_image, samples, worker_count)))
    return [sample for sample in samples if not is_seen[sample]], [sample for sample in samples if is_seen[sample]]


class ObjectScores:
    """Instance counts by class, over the dense masks whose labels separate the objects."""

    def __init__(self, model: Segmenter, mapping: ClassMapping) -> None:
        self.rules = {int(mapping.lookup_table[label]): rule for label, rule in get_rules_by_label(model).items()}
        self.mapping = mapping
        self.counts: dict[str, list[tuple[int, int, int]]] = defaultdict(list)  # labeled, predicted and matched

    def count_objects(
        self, sample: Sample, target: np.ndarray, prediction: np.ndarray
    ) -> dict[str, tuple[int, int, int]]:
        if not HAS_TOOLS or is_scribble_mask(torch.from_numpy(target)):
            return {}
        instance_ids = sample.load_instance_ids()
        counts = {}
        for label, name in enumerate(self.mapping.names):
            rule = self.rules.get(label, CONNECTED_COMPONENTS_RULE)
            if label != self.mapping.background and name != OTHER and (instance_ids is not None or rule.neck):
                labeled = list_labeled_objects(target, instance_ids, label)
                regions = find_class_objects(prediction == label, rule).counted
                regions = [x for x in regions if (target[x.box] == IGNORE_INDEX).mean(where=x.mask) <= 0.5]
                counts[name] = len(labeled), len(regions), count_matches(labeled, regions, target.shape)
        return counts

    def add(self, counts: dict[str, tuple[int, int, int]]) -> None:
        for name, class_counts in counts.items():
            self.counts[name].append(class_counts)

    def compute_metrics(self) -> dict[str, dict[str, float | None]]:
        """Return percentages: F1 over all images, and the mean relative count error over those with the class."""
        f1s: dict[str, float | None] = {}
        errors: dict[str, float | None] = {}
        for name, counts in self.counts.items():
            target_counts, predicted_counts, match_counts = np.array(counts).T
            total = (target_counts + predicted_counts).sum()
            f1s[name] = float(200 * match_counts.sum() / total) if total else None
            has_class = target_counts > 0
            relative_errors = abs(predicted_counts - target_counts)[has_class] / target_counts[has_class]
            errors[name] = float(100 * relative_errors.mean()) if has_class.any() else None
        return {"object_f1": f1s, "count_error": errors}


def score_images(
    model: Segmenter,
    samples: list[Sample],
    mapping: ClassMapping,
    tile: int | None,
    worker_count: int,
    reviewed: set[Sample],
) -> tuple[ConfusionMatrix, ObjectScores, list[ScoredImage], list[Sample]]:
    """Return the scores, the worst images by their own mIoU, and those excluded as this model's own predictions.

    Such an image's labels show an object, equal the prediction in every pixel, and are not among `reviewed`.
    """
    predictions = []
    total = ConfusionMatrix(len(mapping.names))
    objects = ObjectScores(model, mapping)

    def score_image(job: tuple[Sample, Segmentation]) -> tuple[Sample, np.ndarray, ConfusionMatrix, dict | None]:
        sample, result = job
        target = np.where(result.labels == IGNORE_INDEX, result.labels, sample.load_labels())  # where it has no data
        prediction = mapping.lookup_table.take(result.labels)
        confusion = ConfusionMatrix(len(mapping.names))
        confusion.add(torch.from_numpy(target), torch.from_numpy(prediction))
        is_equal = ((target == prediction) | (result.labels == IGNORE_INDEX)).all()
        if is_equal and sample not in reviewed and len(list_present_labels(target, IGNORE_INDEX)) > 1:
            return sample, prediction, confusion, None
        return sample, prediction, confusion, objects.count_objects(sample, target, prediction)

    def iterate_scores() -> Iterator[ScoredImage]:
        images = prefetch(lambda sample: sample.load_image(model.bands), samples, worker_count)
        results = model.segment_images(images, tile, worker_count)
        compared = prefetch(score_image, zip(samples, results), worker_count)
        for sample, prediction, confusion, counts in tqdm(compared, "scoring", len(samples), unit="image"):
            if counts is None:
                predictions.append(sample)
                continue
            total.counts += confusion.counts
            objects.add(counts)
            if confusion.get_matrix().any():
                yield ScoredImage(compute_mean(confusion.compute_iou()), sample, prediction)

    worst = heapq.nsmallest(WORST_IMAGE_COUNT, iterate_scores(), key=lambda image: image.miou)
    return total, objects, worst, predictions


def classify_errors(target: np.ndarray, prediction: np.ndarray, background: int) -> np.ndarray:
    """Return 0 where the prediction is correct or the pixel is ignored, and otherwise a key of ERROR_NAMES."""
    is_correct = (target == prediction) | (target == IGNORE_INDEX)
    return np.select([is_correct, prediction == background, target == background], [0, 1, 2], 3).astype(np.uint8)


def add_title(figure: Image.Image, title: str) -> Image.Image:
    titled = ImageOps.expand(figure, (0, LINE_HEIGHT, MARGIN, 0), "white")
    ImageDraw.Draw(titled).text((MARGIN, MARGIN // 2), title, "black", load_font())
    return titled


def draw_error_panels(
    image: Image.Image, target: np.ndarray, prediction: np.ndarray, background: int, legend: Legend, colors: Colors
) -> Image.Image:
    resized = ImageOps.contain(image, PANEL_SIZE)
    gray = resized.convert("L").convert("RGB")
    errors = draw_overlay(gray, classify_errors(target, prediction, background), ERROR_COLORS, ERROR_TINT)
    panels = [
        add_title(append_legend(draw_overlay(resized, target, colors), legend, colors), "Labels"),
        add_title(append_legend(draw_overlay(resized, prediction, colors), legend, colors), "Prediction"),
        add_title(append_legend(errors, list(ERROR_NAMES.items()), ERROR_COLORS), "Errors"),
    ]
    figure = Image.new("RGB", (len(panels) * panels[0].width, max(panel.height for panel in panels)), "white")
    for index, panel in enumerate(panels):
        figure.paste(panel, (index * panel.width, 0))
    return figure
