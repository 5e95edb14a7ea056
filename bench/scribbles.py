"""Simulated scribbles: the first ones on each label, and corrections of a prediction's largest errors."""

import math

import numpy as np
from scipy import ndimage
from skimage.measure import label as connected
from skimage.morphology import skeletonize

from models.segmenter.masks import IGNORE_INDEX

SCRIBBLES_PER_LABEL = 3
CORRECTION_COUNT = 2
LENGTH = 0.15  # this and the next are fractions of the image's long side
RADIUS = 0.005
MIN_RADIUS = 1.5
MOMENTUM = 0.8
NEIGHBOR_OFFSETS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]


def draw_scribble(skeleton: np.ndarray, start: tuple, side: int) -> np.ndarray:
    """Return a bool mask: the straightest path along `skeleton` from `start`, widened, in an image of long `side`."""
    unvisited = np.pad(skeleton, 1)
    path = np.zeros_like(unvisited)
    row, column = np.add(start, 1)
    direction = np.zeros(2)
    for _ in range(math.ceil(LENGTH * side)):
        path[row, column] = True
        unvisited[row, column] = False
        steps = [step for step in NEIGHBOR_OFFSETS if unvisited[row + step[0], column + step[1]]]
        if not steps:
            break
        step = steps[int(np.argmax(np.array(steps) @ direction))]
        direction = MOMENTUM * direction + step
        row += step[0]
        column += step[1]
    return ndimage.distance_transform_edt(~path[1:-1, 1:-1]) <= max(MIN_RADIUS, RADIUS * side)


def compute_skeleton(mask: np.ndarray) -> np.ndarray:
    return skeletonize(np.pad(mask, 1))[1:-1, 1:-1]


def draw_initial_scribbles(target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask with scribbles from random points of each label's skeleton, and IGNORE_INDEX elsewhere."""
    scribbles = np.full_like(target, IGNORE_INDEX)
    for label in np.setdiff1d(target, [IGNORE_INDEX]):
        skeleton = compute_skeleton(target == label)
        points = np.argwhere(skeleton)
        for start in points[rng.integers(len(points), size=SCRIBBLES_PER_LABEL)]:
            scribbles[draw_scribble(skeleton, start, max(target.shape)) & (target == label)] = label
    return scribbles


def add_corrections(scribbles: np.ndarray, target: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Return `scribbles` with one more from the widest point of each of the prediction's largest errors."""
    errors = connected(np.where((target != prediction) & (target != IGNORE_INDEX), target.astype(int) + 1, 0))
    for error in 1 + np.argsort(-np.bincount(errors.ravel())[1:])[:CORRECTION_COUNT]:
        label = target[errors == error][0]
        skeleton = compute_skeleton(errors == error)
        widths = ndimage.distance_transform_edt(np.pad(errors == error, 1))[1:-1, 1:-1]
        start = np.unravel_index((widths * skeleton).argmax(), target.shape)
        scribbles = np.where(draw_scribble(skeleton, start, max(target.shape)) & (target == label), label, scribbles)
    return scribbles
