"""Assembling an image's segmentation from the predictions of its crops and passes.

Shapes: B batch, H W pixels, K classes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .batching import Crop, Pass
from .class_groups import NovelClassGroup, find_suppressed_labels
from .compositing import ScoreMap, composite_probabilities, enforce_argmax, overlay_objects, upsample_probabilities
from .files import SOURCE_NAME, InputError
from .masks import IGNORE_INDEX, ignore_no_data

MAX_PROBABILITIES = 2**28  # classes times pixels, which is 1 GiB


class Segmentation(NamedTuple):
    labels: np.ndarray  # uint8 (H, W)
    confidence: np.ndarray  # uint8 (H, W), in 255ths
    distance: float | None = None  # from the nearest support, if the model has its supports' descriptors
    probabilities: Tensor | None = None  # (K, H, W), if they were requested

    def mask_no_data(self, image: Image.Image) -> "Segmentation":
        """Set the labels to IGNORE_INDEX, and the probabilities to NaN, where `image` has no data."""
        labels = ignore_no_data(self.labels, image)
        if self.probabilities is not None:
            self.probabilities.masked_fill_(torch.from_numpy(labels == IGNORE_INDEX), torch.nan)
        return self._replace(labels=labels)


def check_probability_count(image: Image.Image, num_classes: int) -> None:
    if num_classes * image.width * image.height > MAX_PROBABILITIES:
        raise InputError(
            f"{image.info.get(SOURCE_NAME, 'this image')} is {image.width}x{image.height}, so the probabilities of "
            f"{num_classes} classes are past the limit of {MAX_PROBABILITIES:,} values. "
            "Split the image, or keep fewer classes"
        )


def merge_passes(
    groups: Sequence[NovelClassGroup], maps: dict[Pass, tuple[Tensor, Tensor]], distances: dict[Pass, Tensor]
) -> tuple[Tensor, Tensor]:
    """Merge each pass's labels and confidence, (B, H, W) each. `distances` are (B, the pass's groups)."""
    by_group = {
        index: x[:, column] for pass_, x in distances.items() for column, index in enumerate(pass_.group_indices)
    }
    suppressed = find_suppressed_labels(groups, [by_group[index] for index in range(len(groups))])
    pairs = []
    for pass_ in sorted(maps):
        labels, confidence = maps[pass_]
        in_pass = [suppressed[index] for index in pass_.group_indices]
        for label in set().union(*in_pass):
            is_suppressed = torch.stack([group[label].float() for group in in_pass if label in group]).amin(0) > 0
            labels = labels.masked_fill((labels == label) & is_suppressed[:, None, None], 0)
        pairs.append((labels, confidence))
    return functools.reduce(overlay_objects, pairs)


class Stitcher:
    """Collects the predictions of one image's crops."""

    def __init__(self) -> None:
        self.added_count = 0
        self.maps: dict[Pass, np.ndarray] = {}  # uint8 (2, H, W): labels and confidence
        self.distances: dict[Pass, np.ndarray] = {}  # (groups,): the minimum over the tiles
        self.probabilities: dict[Pass, Tensor] = {}  # (K, H, W)

    def add_labels(self, crop: Crop, maps: np.ndarray, distances: np.ndarray) -> None:
        """`maps` are the crop's labels and confidence, (2, H, W)."""
        box, core = crop.tile
        if crop.pass_ not in self.maps:
            self.maps[crop.pass_] = np.empty((2, *crop.image_size[::-1]), np.uint8)
        self.maps[crop.pass_][(..., *core.slices)] = maps[(..., *core.relative_to_box(box).slices)]
        self.distances[crop.pass_] = np.minimum(self.distances.get(crop.pass_, distances), distances)
        self.added_count += 1

    def add_probabilities(self, crop: Crop, score_maps: list[ScoreMap], num_classes: int) -> None:
        """`score_maps` are of this crop alone."""
        box, core = crop.tile
        if crop.pass_ not in self.probabilities:
            self.probabilities[crop.pass_] = torch.empty(num_classes, *crop.image_size[::-1])
        are_logits = not crop.pass_.group_indices
        upsampled = (upsample_probabilities(x, box.size[::-1], num_classes, are_logits) for x in score_maps)
        in_core = functools.reduce(composite_probabilities, upsampled)[(..., *core.relative_to_box(box).slices)]
        self.probabilities[crop.pass_][(..., *core.slices)] = in_core.cpu()

    def build_segmentation(self, groups: Sequence[NovelClassGroup]) -> Segmentation:
        if len(self.maps) > 1:
            maps = {pass_: (torch.from_numpy(x[:1]), torch.from_numpy(x[1:])) for pass_, x in self.maps.items()}
            distances = {pass_: torch.from_numpy(x[None]) for pass_, x in self.distances.items()}
            labels, confidence = torch.cat(merge_passes(groups, maps, distances)).numpy()
        else:
            [(labels, confidence)] = self.maps.values()
        probabilities = None
        if self.probabilities:
            by_pass = (self.probabilities[pass_] for pass_ in sorted(self.probabilities))
            probabilities = enforce_argmax(functools.reduce(composite_probabilities, by_pass), torch.from_numpy(labels))
        known_distances = [
            distance
            for pass_, by_group in self.distances.items()
            for index, distance in zip(pass_.group_indices, by_group.tolist())
            if groups[index].descriptors is not None
        ]
        return Segmentation(labels, confidence, min(known_distances, default=None), probabilities)
