"""Instances in a mask: connected components, split by a watershed under a rule that is fitted to the supports."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from models.segmenter import class_names
from models.segmenter.masks import IGNORE_INDEX, list_used_values
from models.segmenter.model import ObjectRule, Segmenter

CONNECTED_COMPONENTS_RULE = ObjectRule(width=0, min_pixels=1, neck=0)  # for a class that has no rule

MIN_LABELED_AREA_RATIO = 0.01  # to the median area; a smaller region in a support is a labeling error

# Which classes are split
MIN_EXAMPLES = 3
MIN_SOLIDITY = 0.87  # area over that of the convex hull
MAX_ELONGATION = 3.5  # area over that of the largest disc inside
MAX_BORDER_FRACTION = 0.6  # of the class's area, in objects that touch the image's border, as sky and ground do

# How they are split
NECK_RATIOS = (0.8, 0.9, 0.7, 0.6)  # in order of preference
NECK_TOLERANCE = 2  # points of F1
CONVEX_SOLIDITY = 0.97  # a component that is more solid is never split
DISTANCE_SIGMA = 0.03  # of the distance transform's blur, in typical widths
MAX_WIDTH_RATIO = 4  # to the typical width; a wider component is never split

# An object's minimum area is the lesser of these two
MIN_AREA_PER_SQUARED_WIDTH = 0.18
MIN_AREA_PER_SMALL_AREA = 0.3
SMALL_AREA_PERCENTILE = 10

# Images at another scale than the supports
MIN_SCALE = 1 / 6
MAX_SCALE = 4
SAME_SCALE_RATIO = 1.6  # objects within this factor of the typical width leave the rule as it is
MAX_MEASURED_REGIONS = 50

MIN_MATCH_IOU = 0.5
REDUCED_WIDTH = 32  # a wide object is measured and split on a coarser grid, where its mean width is at least this


class Region(NamedTuple):
    mask: np.ndarray  # bool, within its bounding box
    left: int
    top: int

    @property
    def pixel_count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def box(self) -> tuple[slice, slice]:
        height, width = self.mask.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def compute_mean(self, values: np.ndarray) -> float:
        """Return the mean of `values` (H, W) over this region."""
        import cv2

        return cv2.mean(values[self.box], self.mask.view(np.uint8))[0]

    def touches_edge(self, shape: Sequence[int]) -> bool:
        return any(side.start == 0 or side.stop == length for side, length in zip(self.box, shape))


class ClassObjects(NamedTuple):
    """The objects of one class."""

    counted: list[Region]
    too_small: list[Region]


ObjectsByLabel = Iterator[tuple[int, ClassObjects]]


def list_present_labels(labels: np.ndarray, background: int) -> list[int]:
    return [label for label in list_used_values(Image.fromarray(labels)) if label not in (background, IGNORE_INDEX)]


def find_components(mask: np.ndarray, connectivity: int = 8) -> Iterator[Region]:
    import cv2

    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return
    rows = slice(top - top % 2, top + height)  # OpenCV numbers them by blocks of 2x2 pixels
    columns = slice(left - left % 2, left + width)
    cropped = mask[rows, columns].view(np.uint8)
    _, ids, statistics, _ = cv2.connectedComponentsWithStats(cropped, connectivity=connectivity)
    for instance_id, (x, y, w, h, _) in enumerate(statistics[1:].tolist(), 1):
        yield Region(ids[y : y + h, x : x + w] == instance_id, columns.start + x, rows.start + y)


def extract_regions(ids: np.ndarray, left: int = 0, top: int = 0) -> list[Region]:
    from .skimage_functions import regionprops

    return [Region(x.image, left + x.bbox[1], top + x.bbox[0]) for x in regionprops(ids)]


def draw_instance_ids(regions: Iterable[Region], ids: np.ndarray, first_id: int) -> None:
    for value, region in enumerate(regions, first_id):
        ids[region.box][region.mask] = value


def build_instance_map(regions: Iterable[Region], shape: Sequence[int]) -> np.ndarray:
    """Return int32 `shape`, with the regions' ids from 1, and 0 elsewhere."""
    ids = np.zeros(shape, np.int32)
    draw_instance_ids(regions, ids, first_id=1)
    return ids


def find_holes(mask: np.ndarray) -> Iterator[Region]:
    for hole in find_components(np.pad(~mask, 1, constant_values=True), connectivity=4):
        if hole.left and hole.top:  # otherwise it is the exterior
            yield Region(hole.mask, hole.left - 1, hole.top - 1)


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's Euclidean distance to the nearest pixel outside `mask`."""
    import cv2

    distance = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
    return np.sqrt(np.rint(distance * distance))  # OpenCV's last bit varies between calls, which would break ties


def reduce_mask(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return `mask` on a grid that is coarser by an integer factor, and that factor. No thin part is lost."""
    import cv2

    if min(mask.shape) < 2 * REDUCED_WIDTH:
        return mask, 1
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    mean_width = 2 * np.count_nonzero(mask) // sum(map(len, contours))
    factor = max(1, int(mean_width) // REDUCED_WIDTH)
    block_maxima = cv2.dilate(mask.view(np.uint8), np.ones((factor, factor), np.uint8), anchor=(0, 0))
    return block_maxima[::factor, ::factor] > 0, factor


def measure_width(mask: np.ndarray) -> float:
    """Return the diameter of the largest inscribed disc."""
    reduced, factor = reduce_mask(mask)
    return factor * (2 * float(compute_distance_transform(reduced).max()) - 1)


def measure_elongation(mask: np.ndarray) -> float:
    return np.count_nonzero(mask) / (np.pi / 4 * measure_width(mask) ** 2)


def measure_solidity(mask: np.ndarray) -> float:
    import cv2

    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), cv2.convexHull(np.concatenate(contours)), 1)
    return np.count_nonzero(mask) / np.count_nonzero(hull)


def split_by_watershed(component: Region, rule: ObjectRule) -> list[Region]:
    """Split `component` between peaks of its distance transform, where the neck is narrower than `rule.neck`."""
    is_too_small = component.pixel_count < 2 * rule.min_pixels
    if not rule.neck or is_too_small or measure_solidity(component.mask) > CONVEX_SOLIDITY:
        return [component]

    import cv2

    from .skimage_functions import local_maxima, reconstruction, watershed

    reduced, factor = reduce_mask(component.mask)
    typical_width = rule.width / factor
    filled = reduced.copy()
    for hole in find_holes(reduced):
        filled[hole.box] |= hole.mask & (factor**2 * hole.pixel_count < rule.min_pixels)
    distance = compute_distance_transform(filled)
    if 2 * distance.max() > MAX_WIDTH_RATIO * typical_width:
        return [component]
    distance = cv2.GaussianBlur(distance, (0, 0), max(DISTANCE_SIGMA * typical_width, 0.5)) * filled
    plateaus = reconstruction(rule.neck * distance, distance)
    count, seeds = cv2.connectedComponents(local_maxima(plateaus).view(np.uint8))
    if count <= 2:
        return [component]

    def run_watershed() -> np.ndarray:
        basins = watershed(-distance, seeds, connectivity=2, mask=filled)
        height, width = component.mask.shape
        return basins.repeat(factor, 0).repeat(factor, 1)[:height, :width] * component.mask

    basins = run_watershed()
    is_small = np.bincount(basins.ravel(), minlength=count) < rule.min_pixels
    if is_small[1:].all():
        return [component]
    if is_small[1:].any():  # they are merged into their neighbors
        seeds[is_small[seeds]] = 0
        basins = run_watershed()
    pieces = extract_regions(basins, component.left, component.top)
    elongation = np.average([measure_elongation(x.mask) for x in pieces], weights=[x.pixel_count for x in pieces])
    return [component] if elongation > MAX_ELONGATION else pieces


def rescale_rule(rule: ObjectRule, regions: list[Region], shape: Sequence[int]) -> ObjectRule:
    """Return `rule` at the scale of `regions`, the connected components of one class in an image of `shape`."""
    regions = [region for region in regions if region.pixel_count >= rule.min_pixels * MIN_SCALE**2]
    if rule.image_size is None or not regions:
        return rule
    regions = sorted(regions, key=lambda region: region.pixel_count)[:: -math.ceil(len(regions) / MAX_MEASURED_REGIONS)]
    widths = np.sort([measure_width(region.mask) for region in regions])
    median_width = widths[np.searchsorted(widths.cumsum(), widths.sum() / 2)]  # by width, so that noise counts little
    # One or two small regions may be errors. They are objects only as far as the image itself is smaller.
    size_ratio = max(shape) / rule.image_size if rule.image_size else 1
    min_scale = MIN_SCALE if len(regions) >= MIN_EXAMPLES else min(1, size_ratio)
    max_scale = MAX_SCALE if len(regions) >= MIN_EXAMPLES else max(1, size_ratio)
    scale = float(np.clip(median_width / rule.width, min_scale, max_scale))
    if 1 / SAME_SCALE_RATIO < scale < SAME_SCALE_RATIO:
        return rule
    return rule._replace(width=scale * rule.width, min_pixels=max(1, round(scale**2 * rule.min_pixels)))


def find_class_objects(mask: np.ndarray, rule: ObjectRule) -> ClassObjects:
    objects = ClassObjects([], [])
    components = list(find_components(mask))
    rule = rescale_rule(rule, components, mask.shape)
    for component in components:
        if component.pixel_count < rule.min_pixels:
            objects.too_small.append(component)
        else:
            objects.counted.extend(split_by_watershed(component, rule))
    return objects


def find_objects(labels: np.ndarray, rules: Mapping[int, ObjectRule], background: int) -> ObjectsByLabel:
    """Yield each present label's objects. One class at a time bounds the memory."""
    for label in list_present_labels(labels, background):
        yield label, find_class_objects(labels == label, rules.get(label, CONNECTED_COMPONENTS_RULE))


def get_rules_by_label(model: Segmenter) -> dict[int, ObjectRule]:
    known = (name for name in model.object_rules if class_names.contains(model.classes, name))
    return {class_names.index(model.classes, name): model.object_rules[name] for name in known}


def list_labeled_objects(labels: np.ndarray, instance_ids: np.ndarray | None, label: int) -> list[Region]:
    """Return the objects of `label`: by `instance_ids`, or without those by connected components."""
    mask = labels == label
    return list(find_components(mask)) if instance_ids is None else extract_regions(instance_ids * mask)


def count_matches(targets: list[Region], predictions: list[Region], shape: Sequence[int]) -> int:
    """Count the pairs with an IoU above MIN_MATCH_IOU. At that threshold no object has two matches."""
    ids = build_instance_map(predictions, shape)
    matches = 0
    for target in targets:
        instance_ids, overlaps = np.unique(ids[target.box][target.mask], return_counts=True)
        for instance_id, overlap in zip(instance_ids[instance_ids > 0], overlaps[instance_ids > 0]):
            union = target.pixel_count + predictions[instance_id - 1].pixel_count - overlap
            matches += bool(overlap > MIN_MATCH_IOU * union)
    return matches


def build_rule_for_width(width: float, neck: float = NECK_RATIOS[0]) -> ObjectRule:
    return ObjectRule(width, max(1, round(MIN_AREA_PER_SQUARED_WIDTH * width**2)), neck)


def fit_object_rule(images: list[tuple[list[Region], Sequence[int]]]) -> ObjectRule | None:
    """Fit one class's rule. `images` has each dense support's objects of that class, and its shape."""
    areas = sorted(region.pixel_count for regions, _ in images for region in regions)
    if not areas:
        return None
    median_area = areas[np.searchsorted(np.cumsum(areas), sum(areas) / 2)]  # the area of the median pixel's object
    min_area = MIN_LABELED_AREA_RATIO * median_area
    images = [([x for x in regions if x.pixel_count >= min_area], shape) for regions, shape in images]
    labeled = [(region, region.touches_edge(shape)) for regions, shape in images for region in regions]
    uncut = [region for region, is_cut in labeled if not is_cut] or [region for region, _ in labeled]
    areas = [region.pixel_count for region, _ in labeled]
    rule = build_rule_for_width(float(np.median([measure_width(region.mask) for region in uncut])), neck=0)
    small_area = np.percentile([region.pixel_count for region in uncut], SMALL_AREA_PERCENTILE)
    rule = rule._replace(min_pixels=min(rule.min_pixels, max(1, round(MIN_AREA_PER_SMALL_AREA * small_area))))
    rule = rule._replace(image_size=round(median(max(shape) for _, shape in images)))

    def is_compact(mask: np.ndarray) -> bool:
        return measure_solidity(mask) >= MIN_SOLIDITY and measure_elongation(mask) <= MAX_ELONGATION

    are_compact = np.average([is_compact(region.mask) for region, _ in labeled], weights=areas) > 0.5
    border_fraction = np.average([is_cut for _, is_cut in labeled], weights=areas)
    if len(labeled) < MIN_EXAMPLES or not are_compact or border_fraction > MAX_BORDER_FRACTION:
        return rule

    def compute_f1(neck: float) -> float:
        matches = 0
        object_count = len(labeled)
        for regions, shape in images:
            predictions = find_class_objects(build_instance_map(regions, shape) > 0, rule._replace(neck=neck)).counted
            matches += count_matches(regions, predictions, shape)
            object_count += len(predictions)
        return 200 * matches / object_count

    scores = {neck: compute_f1(neck) for neck in (*NECK_RATIOS, 0)}
    best = max(scores.values())
    return rule._replace(neck=next(neck for neck, score in scores.items() if score >= best - NECK_TOLERANCE))


def describe_rule(rule: ObjectRule) -> str:
    touching = f"split at necks under {rule.neck:.0%} of their width" if rule.neck else "never split"
    return f"about {rule.width:.0f} px wide, {touching}, and counted from {rule.min_pixels} pixels"
