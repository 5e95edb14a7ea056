"""Splitting a large image into tiles, so that resizing does not erase small objects."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

OVERLAP_DIVISOR = 8  # adjacent tiles overlap by at least the tile size divided by this
PANORAMA_RATIO = 4
MIN_THICKNESS = 0.75  # in patches; a class whose resized objects are thinner gets tiles
MIN_THICKNESS_WITH_HEAD = 0.3  # the same under a pixel head,
RARE_AREA_FRACTION = 0.005  # except for a class that covers less than this of its images
TARGET_THICKNESS = 1.25  # in patches, of a small object in its resized tile
SUPPORT_CROP_COUNT = 3  # per class in a support image, and as many again evenly spaced


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def relative_to_box(self, outer: "Box") -> "Box":
        """Return this box in the coordinates of `outer`."""
        return Box(self.left - outer.left, self.top - outer.top, self.right - outer.left, self.bottom - outer.top)


class Tile(NamedTuple):
    box: Box
    core: Box  # the region that takes this tile's prediction


def compute_spans(length: int, tile: int | None) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Return the (start, end) of each tile along one axis, and of its core."""
    if not tile or length <= tile:
        return [((0, length), (0, length))]
    steps = math.ceil((length - tile) / (tile - tile // OVERLAP_DIVISOR))
    starts = [step * (length - tile) // steps for step in range(steps + 1)]
    midpoints = [(first + tile + second) // 2 for first, second in pairwise(starts)]
    cuts = [0, *midpoints, length]
    return [((start, start + tile), core) for start, core in zip(starts, pairwise(cuts))]


def split_into_tiles(size: tuple[int, int], tile: int | None) -> list[Tile]:
    """Return overlapping tiles whose cores partition an image of `size` (W, H)."""
    width, height = size
    return [
        Tile(Box(left, top, right, bottom), Box(core_left, core_top, core_right, core_bottom))
        for (top, bottom), (core_top, core_bottom) in compute_spans(height, tile)
        for (left, right), (core_left, core_right) in compute_spans(width, tile)
    ]


def choose_panorama_tile(size: tuple[int, int], input_size: int) -> int | None:
    """Return a tile size for an image so elongated that it would be resized to a few patches across, or None."""
    tile = max(2 * min(size), input_size)
    return tile if max(size) > PANORAMA_RATIO * tile / 2 else None


def choose_small_object_tile(
    masks: Sequence[np.ndarray], label: int, input_size: int, patch_size: int, quick: bool
) -> int | None:
    """Return a tile size if resizing whole `masks` would make the objects of `label` too thin, or None."""
    area = 0
    perimeter = 0
    pixel_count = 0
    longest_side = 0
    for mask in masks:
        is_class = mask == label
        if is_class.any():
            area += int(np.count_nonzero(is_class))
            perimeter += sum(int(np.count_nonzero(np.diff(is_class, axis=axis))) for axis in (0, 1))
            pixel_count += mask.size
            longest_side = max(longest_side, *mask.shape)
    thickness = 4 * area / max(1, perimeter)  # a square's side
    min_thickness = MIN_THICKNESS if quick or area < RARE_AREA_FRACTION * pixel_count else MIN_THICKNESS_WITH_HEAD
    is_thin = thickness * input_size < min_thickness * patch_size * longest_side
    tile = max(input_size, round(thickness * input_size / (TARGET_THICKNESS * patch_size)))
    return tile if is_thin and 2 * tile <= longest_side else None


def select_support_crops(mask: np.ndarray, num_classes: int, tile: int | None) -> list[tuple[Box, float]]:
    """Return the tiles with most of each class and a few others, each with the number of tiles that it represents."""
    height, width = mask.shape
    boxes = [box for box, _ in split_into_tiles((width, height), tile)]
    if len(boxes) == 1:
        return [(boxes[0], 1)]
    areas = np.stack([np.bincount(mask[box.slices].ravel(), minlength=256) for box in boxes])
    weights: dict[int, float] = {}
    for label in range(1, num_classes + 1):
        largest = (-areas[:, label]).argsort(kind="stable")[:SUPPORT_CROP_COUNT]
        weights |= {i: 1 for i in largest.tolist() if areas[i, label]}
    step = math.ceil(len(boxes) / SUPPORT_CROP_COUNT)
    evenly_spaced = range(len(boxes) // (2 * SUPPORT_CROP_COUNT), len(boxes), step)
    others = [i for i in evenly_spaced if i not in weights]
    weights |= {i: (len(boxes) - len(weights)) / len(others) for i in others}
    return [(boxes[i], weights[i]) for i in sorted(weights)]
