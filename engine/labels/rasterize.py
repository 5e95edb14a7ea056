"""Rasterizing COCO's polygons and run-length encodings (RLE), in time proportional to each object's size."""

from typing import Any, NamedTuple

import numpy as np

from models.segmenter.files import InputError

MIN_POLYGON_POINTS = 3
MAX_CHARACTERS = 7  # of one compressed count, which has 32 bits
MAX_COORDINATE_RATIO = 10  # to the image's side; pycocotools' memory grows with a polygon's perimeter
MAX_NORMALIZED_COORDINATE = 1.5  # a polygon within this is in fractions of the image's sides


class ObjectRuns(NamedTuple):
    runs: np.ndarray  # (N, 2): each run's start and end, in column-major order
    slivers: list[np.ndarray]  # polygons so thin that they cover no pixel's center

    @property
    def area(self) -> int:
        return int(np.diff(self.runs).sum())


def fill_polygon(mask: np.ndarray, points: np.ndarray, label: int) -> None:
    """Fill as Ultralytics and DIaM do, including the pixels that the edges cross."""
    import cv2

    cv2.fillPoly(mask, [points.astype(np.int32)], label)


def decode_rle_counts(text: str) -> np.ndarray:
    """Decode COCO's compressed counts. pycocotools only decodes them to a mask of the whole image, for each object.

    A character holds 5 bits, lowest first, and a continuation bit. Each count after the third is a difference from the
    one before last.
    """
    has_next, low_bits = np.divmod(np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0"), 32)
    ends = np.flatnonzero(has_next == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if not text or has_next[-1] or has_next.min() < 0 or has_next.max() > 1 or lengths.max() > MAX_CHARACTERS:
        raise InputError("its run lengths are not COCO's")
    starts = ends - lengths
    digit_indices = np.arange(len(has_next)) - starts.repeat(lengths)
    counts = np.add.reduceat(low_bits << 5 * digit_indices, starts)
    counts -= (low_bits[ends - 1] >= 16) << 5 * lengths  # the highest bit is the sign
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def decode_rle(encoded: dict[str, Any], width: int, height: int) -> np.ndarray:
    stated_height, stated_width = map(float, encoded["size"])
    if (stated_width, stated_height) != (width, height):
        raise InputError(f"its run lengths are for {stated_width:g}x{stated_height:g} pixels")
    counts = encoded["counts"]
    counts = np.array(decode_rle_counts(counts) if isinstance(counts, str) else counts, float)
    if counts.sum() != width * height or counts.min() < 0 or (counts % 1).any():
        raise InputError("its run lengths do not fill the image")
    ends = counts.astype(np.int64).cumsum()
    return ends[: len(ends) // 2 * 2].reshape(-1, 2)


def split_segmentation(segmentation: Any) -> list[Any]:
    """Return its polygons or RLEs. Some tools omit the list around one polygon, or write its points as pairs."""
    if isinstance(segmentation, dict):
        return [segmentation]
    are_numbers = not any(isinstance(part, list | dict) for part in segmentation)
    are_pairs = all(isinstance(part, list) and np.shape(part) == (2,) for part in segmentation)
    return [segmentation] if are_numbers or are_pairs else segmentation


def read_segmentation(segmentation: Any, size: tuple[int, int], scale: tuple[float, float] = (1, 1)) -> ObjectRuns:
    """Parse an annotation's `segmentation` in an image of `size` (W, H). `scale` applies to polygons."""
    from pycocotools import mask as coco_mask

    width, height = size
    parts = split_segmentation(segmentation)
    runs = [decode_rle(part, width, height) for part in parts if isinstance(part, dict)]
    polygons = [np.array(part, float).reshape(-1, 2) for part in parts if not isinstance(part, dict)]
    polygons = [points for points in polygons if len(points) >= MIN_POLYGON_POINTS]
    if not runs and not polygons:
        raise InputError(f"it has fewer than {MIN_POLYGON_POINTS} points")
    if polygons and all(points.max() <= MAX_NORMALIZED_COORDINATE and (points % 1).any() for points in polygons):
        raise InputError("its points are fractions, expected pixels")
    slivers = []
    for points in polygons:
        if not np.abs(points).max() <= MAX_COORDINATE_RATIO * max(size):
            raise InputError("a point is not a number, or lies far outside the image")
        points *= scale
        [encoded] = coco_mask.frPyObjects([points.ravel().tolist()], height, width)
        runs.append(decode_rle(encoded | {"counts": encoded["counts"].decode()}, width, height))
        if not len(runs[-1]):
            slivers.append(points)
    return ObjectRuns(np.concatenate(runs), slivers)


def rasterize_objects(
    objects: list[tuple[ObjectRuns, int]], size: tuple[int, int], as_instance_ids: bool = False
) -> np.ndarray:
    """Draw (runs, label) pairs into a mask (H, W), with smaller objects on top, since COCO defines no order."""
    columns = np.zeros(size, np.int32 if as_instance_ids else np.uint8)  # (W, H)
    pixels = columns.reshape(-1)
    for instance_id, (object_runs, label) in enumerate(sorted(objects, key=lambda pair: (-pair[0].area, pair[1])), 1):
        value = instance_id if as_instance_ids else label
        for start, end in object_runs.runs.tolist():
            pixels[start:end] = value
        for points in object_runs.slivers:
            fill_polygon(columns, points[:, ::-1], value)
    return np.ascontiguousarray(columns.T)
