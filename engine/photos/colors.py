"""The colors of classes in overlays and on the labeling page."""

import math
from collections.abc import Iterable, Mapping

from models.segmenter import class_names
from models.segmenter.masks import Color

from ..drawing import Colors

# Saturated, so that they stand out from images. The first ones are the farthest apart.
PALETTE: list[Color] = [
    (255, 30, 30), (0, 230, 60), (30, 100, 255), (255, 230, 0), (255, 0, 230), (0, 235, 255), (255, 130, 0),
    (140, 30, 220), (255, 170, 200), (0, 130, 110), (180, 255, 150), (130, 70, 20), (255, 255, 255), (0, 0, 130),
    (150, 160, 0), (160, 170, 255), (140, 0, 80), (130, 130, 130),
]  # fmt: skip
MIN_DISTANCE = 80  # in RGB


def assign_class_colors(
    labels: Iterable[int],
    classes: list[str],
    first_names: Iterable[str] = (),
    fixed_colors: Mapping[str, Color] | None = None,
) -> Colors:
    """Return a color for each of `labels`: its default one, unless another present class has a similar color.

    The classes in `first_names` get the first colors of PALETTE, and those in `fixed_colors` keep theirs.
    """
    by_name = {class_names.casefold_name(name): color for name, color in (fixed_colors or {}).items()}
    indices = {name: index for index, name in enumerate(dict.fromkeys([*first_names, *classes[1:], classes[0]]))}
    present = sorted(labels, key=lambda label: indices[classes[label]])
    names = {label: class_names.casefold_name(classes[label]) for label in present}
    colors = {label: by_name[name] for label, name in names.items() if name in by_name}

    def compute_distance_to_used(color: Color) -> float:
        return min((math.dist(color, used) for used in colors.values()), default=math.inf)

    for label in present:
        if label not in colors:
            default_color = PALETTE[indices[classes[label]] % len(PALETTE)]
            is_free = compute_distance_to_used(default_color) >= MIN_DISTANCE
            colors[label] = default_color if is_free else max(PALETTE, key=compute_distance_to_used)
    return colors
