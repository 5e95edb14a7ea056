"""An object's perimeter and length in pixels, along smoothed curves, since a pixel staircase overestimates both."""

import numpy as np

from .objects import compute_distance_transform, find_components, measure_solidity, reduce_mask

CONTOUR_KERNEL = np.array([1, 2, 3, 2, 1]) / 9
UNIT_STEPS = np.array([1, 1j, -1, -1j])
SKELETON_TOLERANCE = 1  # in pixels, of the polygonal approximation
STRAIGHT_SOLIDITY = 0.9  # a more solid object's length is its extent
MAX_SPUR_RADII = 2  # a branch that ends within this many radii of its junction is pruned


def measure_centroid(mask: np.ndarray) -> tuple[float, float]:
    import cv2

    moments = cv2.moments(mask.view(np.uint8))
    return moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]


def trace_pixel_edges(contour: np.ndarray) -> np.ndarray:
    """Map OpenCV's `contour` of pixel centers (N, 1, 2) to the pixel edges along it, as complex unit steps."""
    if len(contour) == 1:
        return UNIT_STEPS
    x, y = (np.roll(contour, -1, 0) - contour)[:, 0].T
    chain_codes = np.rint(np.arctan2(-y, x) * 4 / np.pi).astype(int)  # each move's direction, in eighths of a turn
    # A pixel's outer edges turn counterclockwise, from the move that enters it to the move that leaves it.
    first = np.roll(chain_codes, 1) // 2  # in quarter turns
    last = (chain_codes + 1) // 2
    offsets = np.arange(len(UNIT_STEPS))
    is_outer = offsets <= (last - first)[:, None] % len(UNIT_STEPS)
    return UNIT_STEPS.take((first[:, None] + offsets)[is_outer], mode="wrap")


def measure_perimeter(mask: np.ndarray) -> float:
    """Return the total length of the contours of `mask`, including those of its holes.

    They are those of `skimage.measure.find_contours`, which takes far longer on a large mask.
    """
    import cv2

    total = 0.0
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    for edges in map(trace_pixel_edges, contours):
        steps = (edges + np.roll(edges, 1)) / 2  # between the edges' midpoints
        if len(steps) > 2 * len(CONTOUR_KERNEL):
            steps = sum(weight * np.roll(steps, shift) for shift, weight in enumerate(CONTOUR_KERNEL))
        total += np.abs(steps).sum()
    return float(total)


def measure_extent(mask: np.ndarray) -> float:
    """Return the long side of the minimum-area bounding rectangle."""
    import cv2

    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    _, sides, _ = cv2.minAreaRect(np.concatenate(contours))
    return max(sides) + 1


def count_neighbors(pixels: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.boxFilter(pixels.view(np.uint8), -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT) - pixels


def compute_skeleton(mask: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the skeleton of `mask` without spurs. `radii` is its distance transform."""
    from .skimage_functions import skeletonize

    skeleton = skeletonize(mask)
    degree = count_neighbors(skeleton)
    junctions = skeleton & (degree > 2)
    is_beside_junction = count_neighbors(junctions) > 0
    for branch in find_components(skeleton & ~junctions):
        branch_radii = radii[branch.box][branch.mask]
        at_end = branch_radii[degree[branch.box][branch.mask] == 1]
        at_junction = branch_radii[is_beside_junction[branch.box][branch.mask]]
        if len(at_end) and len(at_junction) and branch.pixel_count + at_end.max() < MAX_SPUR_RADII * at_junction.max():
            skeleton[branch.box][branch.mask] = False
    return skeletonize(skeleton)


def measure_length(mask: np.ndarray) -> float:
    """Return the length of the skeleton with all its branches, extended to the object's tips."""
    import cv2

    if measure_solidity(mask) > STRAIGHT_SOLIDITY:
        return measure_extent(mask)
    reduced, factor = reduce_mask(mask)  # thinning takes time in proportion to the area times the width
    radii = compute_distance_transform(reduced)
    skeleton = compute_skeleton(reduced, radii)
    contours, _ = cv2.findContours(skeleton.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    simplified = (cv2.approxPolyDP(contour, SKELETON_TOLERANCE, closed=True) for contour in contours)
    double_length = sum(cv2.arcLength(contour, closed=True) for contour in simplified)
    tip_lengths = (radii[skeleton & (count_neighbors(skeleton) == 1)] - 0.5).sum()
    return max(factor * float(double_length / 2 + tip_lengths), measure_extent(mask))
