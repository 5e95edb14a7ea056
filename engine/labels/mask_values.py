"""Detecting how a set of masks encodes its labels. It is decided once for the set, and refused if ambiguous."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import CORES, InputError, prefetch
from models.segmenter.mask_conventions import are_black_and_white, find_palette_conflict, threshold_mask
from models.segmenter.masks import (
    BLACK,
    IGNORE_INDEX,
    VOC_COLORS,
    Color,
    DecodedMask,
    MaskValue,
    decode_mask,
    get_label_by_id,
    open_mask,
    read_mask,
)

from .class_lists import BACKGROUND, LABEL_MAP, ClassList, validate_class_names

WHITE = (255, 255, 255)
MIN_GRAY_STEP = 10  # closer levels may be the ids of classes that the list omits
MIN_INSTANCE_COUNT = 8  # fewer ids may be classes that the list omits
MIN_CONNECTED_FRACTION = 0.8  # of an instance's area in its largest component, and of a set's ids that are instances
SAMPLED_MASKS = 10
IGNORE_INDEX_16_BIT = 65535
UNLABELED_NAMES = re.compile(
    r"un(label+ed|painted|annotated|assigned|known)|(no|not)[ _-].*|void|ignored?|none|nothing"
)


class MaskEncoding(NamedTuple):
    description: str
    classes: list[str]
    read: Callable[[Path], np.ndarray]
    read_instance_ids: Callable[[Path], np.ndarray] | None = None


def decode_file(path: Path) -> DecodedMask:
    mask = open_mask(path)
    try:
        return decode_mask(mask)
    except InputError as error:
        raise InputError(f"{path} {error}") from error


def read_predicted_mask(path: Path, num_classes: int) -> np.ndarray:
    """Read a mask of predict.py by its colors, since an editor may have changed the palette's indices."""
    mask = open_mask(path)
    if num_classes == 2 and mask.mode != "P" and are_black_and_white([mask]):
        return threshold_mask(mask)

    def get_label(entry: MaskValue) -> int | None:
        is_gray_id = entry.value is not None and entry.level == entry.value
        return entry.value if is_gray_id else get_label_by_color(entry, VOC_COLORS, gray_ids=True, ignore_value=None)

    return read_mask(path, get_label)


def collect_mask_values(masks: list[Path], ignore_value: int | None) -> dict[MaskValue, Path]:
    """Map each distinct value in `masks` to a file that has it. Invalid files are reported later, by `check_masks`."""

    def read_values(path: Path) -> list[MaskValue]:
        try:
            return list(decode_file(path).entries.values())
        except (OSError, InputError):
            return []

    sources: dict[MaskValue, Path] = {}
    for path, values in zip(masks, prefetch(read_values, masks, CORES)):
        for entry in values:
            if ignore_value is None or ignore_value not in (entry.value, entry.level):
                sources.setdefault(entry, path)
    return sources


def get_label_by_color(
    entry: MaskValue, colors: dict[Color, int], gray_ids: bool, ignore_value: int | None
) -> int | None:
    if entry.color is None or (gray_ids and entry.kind == "gray"):
        return get_label_by_id(entry, ignore_value)
    if entry.color in colors:
        return IGNORE_INDEX if colors[entry.color] == ignore_value else colors[entry.color]
    if entry.value is not None and entry.value in (IGNORE_INDEX, ignore_value):
        return IGNORE_INDEX
    return 0 if entry.transparent else None


def get_label_by_level(entry: MaskValue, labels: dict[int, int], ignore_value: int | None) -> int | None:
    if ignore_value is not None and ignore_value in (entry.value, entry.level):
        return IGNORE_INDEX
    return None if entry.level is None else labels.get(entry.level)


def get_binary_label(entry: MaskValue, ignored_values: set[int | None]) -> int:
    return IGNORE_INDEX if entry.value in ignored_values else int(entry.value != 0)


def look_up_value(entry: MaskValue, labels: dict[int, int]) -> int | None:
    return labels.get(entry.value or 0)


def read_instance_ids(path: Path) -> np.ndarray:
    return decode_file(path).codes.astype(np.int32) + 1


def read_black_and_white_mask(path: Path, ignore_value: int | None) -> np.ndarray:
    return threshold_mask(open_mask(path), ignore_value)


def rank_gray_levels(levels: set[int], num_classes: int) -> dict[int, int]:
    """Map evenly spaced `levels`, such as 0, 128 and 255, to labels. Return {} unless there is one for each class."""
    for ranked in (sorted(levels), sorted(levels - {IGNORE_INDEX})):
        steps = np.diff(ranked)
        fits = len(ranked) == num_classes and steps.min() >= MIN_GRAY_STEP and np.ptp(steps) <= 1
        if fits and (ranked[-1] == max(levels) or len(ranked) > 2):
            return {IGNORE_INDEX: IGNORE_INDEX} | {level: rank for rank, level in enumerate(ranked)}
    return {}


def are_single_objects(masks: list[Path]) -> bool:
    """Return whether most ids are one connected component each, in a sample of `masks`."""
    import cv2

    is_connected_counts: Counter[bool] = Counter()
    for path in masks[:: max(1, len(masks) // SAMPLED_MASKS)]:
        codes, entries = decode_file(path)
        for code in (code for code, entry in entries.items() if entry.value not in (0, IGNORE_INDEX)):
            _, _, statistics, _ = cv2.connectedComponentsWithStats((codes == code).view(np.uint8))
            areas = statistics[1:, cv2.CC_STAT_AREA]
            is_connected_counts[areas.max() >= MIN_CONNECTED_FRACTION * areas.sum()] += 1
    return is_connected_counts[True] >= MIN_CONNECTED_FRACTION * is_connected_counts.total()


def prepend_background(class_list: ClassList) -> list[str]:
    """Return the class names, with the background added to a list that has only one."""
    names = class_list.names or ["object"]
    return validate_class_names([BACKGROUND, *names] if len(names) == 1 else names, class_list.source)


def detect_instance_ids(
    sources: dict[MaskValue, Path], masks: list[Path], class_list: ClassList, ignore_value: int | None
) -> MaskEncoding | None:
    ids = {entry.value for entry in sources if entry.value is not None}
    if len(class_list.names) > 2 or min(ids, default=-1) < 0 or any(entry.kind == "color" for entry in sources):
        return None
    exceeds_uint8 = any(IGNORE_INDEX < value < IGNORE_INDEX_16_BIT for value in ids)
    if not exceeds_uint8 and (len(ids - {0, IGNORE_INDEX}) < MIN_INSTANCE_COUNT or not are_single_objects(masks)):
        return None
    ignored_values = {ignore_value, IGNORE_INDEX_16_BIT}
    if not exceeds_uint8 and IGNORE_INDEX - 1 not in ids:  # the ids never reach 255, so that is no id
        ignored_values.add(IGNORE_INDEX)
    classes = prepend_background(class_list)
    read = partial(read_mask, rule=partial(get_binary_label, ignored_values=ignored_values))
    return MaskEncoding(f'instance ids: each is "{classes[1]}"', classes, read, read_instance_ids)


def detect_binary_masks(masks: list[Path], class_list: ClassList, ignore_value: int | None) -> MaskEncoding | None:
    if len(class_list.names) > 2 or class_list.colors.get(BLACK, 0) != 0 or class_list.colors.get(WHITE, 1) != 1:
        return None
    if ignore_value not in (None, *range(256)) or not are_black_and_white(map(open_mask, masks), ignore_value):
        return None
    classes = prepend_background(class_list)
    description = f'black-and-white masks: white is "{classes[1]}"'
    return MaskEncoding(description, classes, partial(read_black_and_white_mask, ignore_value=ignore_value))


def build_label_map_encoding(
    sources: dict[MaskValue, Path], class_list: ClassList, ignore_value: int | None
) -> MaskEncoding:
    names, colors, _ = class_list
    gray_values = [entry for entry in sources if entry.kind == "gray" and entry.value != IGNORE_INDEX]
    grays_are_colors = all(entry.color in colors for entry in gray_values)
    gray_ids = not grays_are_colors and all(entry.value in range(len(names)) for entry in gray_values)
    rule = partial(get_label_by_color, colors=colors, gray_ids=gray_ids, ignore_value=ignore_value)
    description = "masks of class ids" if gray_ids else "masks in the label map's colors"
    return MaskEncoding(description, names, partial(read_mask, rule=rule, palette_name="its label map"))


def detect_gray_levels(
    sources: dict[MaskValue, Path], names: list[str], ignore_value: int | None
) -> MaskEncoding | None:
    """Handle masks whose colors are all gray, in any mode, since optimizing a palette changes its indices."""
    levels = {entry.level for entry in sources if entry.level is not None}
    if len(names) < 2 or not sources or any(entry.level is None for entry in sources):
        return None
    indexed = [entry for entry in sources if entry.kind == "palette"]
    indices_may_be_ids = not find_palette_conflict(sources, len(names))
    if levels <= {*range(len(names)), IGNORE_INDEX}:
        if indices_may_be_ids and levels <= {0, IGNORE_INDEX} and indexed:  # white is only how a class's index is shown
            return None
        labels = {level: level for level in levels}
        description = "masks of class ids"
    else:
        labels = rank_gray_levels(levels, len(names))
        ranked = [f'{level} is "{names[rank]}"' for level, rank in sorted(labels.items()) if rank != IGNORE_INDEX]
        description = f"ranked gray levels: {', '.join(ranked)}"
        for entry in indexed if labels and indices_may_be_ids else []:
            if entry.value in range(len(names)) and entry.value != get_label_by_level(entry, labels, ignore_value):
                raise InputError(f"the palette of {sources[entry]} has its grays out of order. Add a {LABEL_MAP}.")
    if not labels:
        return None
    rule = partial(get_label_by_level, labels=labels, ignore_value=ignore_value)
    return MaskEncoding(description, names, partial(read_mask, rule=rule))


def detect_one_based_labels(
    sources: dict[MaskValue, Path], class_list: ClassList, ignore_value: int | None
) -> MaskEncoding | None:
    """Handle ilastik's and napari's masks, whose labels start at 1 and whose 0 is unlabeled."""
    names, _, source = class_list
    values = {entry.value or 0 for entry in sources} - {IGNORE_INDEX}
    if not values or min(values) < 1 or max(values) > len(names):
        return None
    lacks_one_name = max(values) == len(names)
    if ignore_value != 0:
        if lacks_one_name:
            raise InputError(
                f"there is no 0 in any mask, and their last value is past the end of {source}.\n"
                "If they count from 1, as ilastik's do, pass --void 0. If not, name the background on its first line."
            )
        return None
    names_zero = bool(UNLABELED_NAMES.fullmatch(class_names.casefold_name(names[0]).strip("_")))
    if lacks_one_name == names_zero:
        raise InputError(
            f'with --void 0, "{names[0]}" in {source} may stand for 0 or for 1.\n'
            'Start the list with a line "unlabeled", and then name each value from 1.'
        )
    labeled_names = names[1:] if names_zero else names
    background = next(filter(class_names.is_background, labeled_names), names[0] if names_zero else BACKGROUND)
    classes = [background, *(name for name in labeled_names if name != background)]
    labels = {value: classes.index(name) for value, name in enumerate(labeled_names, 1)}
    labels |= {0: IGNORE_INDEX, IGNORE_INDEX: IGNORE_INDEX}
    description = f'values that count from 1, which is "{labeled_names[0]}"'
    return MaskEncoding(description, classes, partial(read_mask, rule=partial(look_up_value, labels=labels)))


def build_class_id_encoding(sources: dict[MaskValue, Path], names: list[str], ignore_value: int | None) -> MaskEncoding:
    conflict = find_palette_conflict(sources, len(names))
    if conflict:
        raise InputError(f"{conflict}.\nSay what each color means in a {LABEL_MAP}, with lines of name:R,G,B.")
    rule = partial(get_label_by_id, ignore_value=ignore_value)
    return MaskEncoding("masks of class ids or VOC's colors", names, partial(read_mask, rule=rule))


def detect_encoding(masks: list[Path], class_list: ClassList, ignore_value: int | None) -> MaskEncoding:
    """Return the first encoding that fits all `masks`. `ignore_value` is a further value to ignore."""
    masks = [path for path in masks if path.exists()]
    encoding = detect_binary_masks(masks, class_list, ignore_value)
    if encoding:
        return encoding
    sources = collect_mask_values(masks, ignore_value)
    if len(class_list.names) < 2 and sources and all(get_label_by_id(entry) == 0 for entry in sources):
        return MaskEncoding("masks that show no object", [BACKGROUND], read_mask)
    if not class_list.names:
        raise FileNotFoundError(f"{class_list.source} is missing or empty. Its line i names mask value i, from 0.")
    if class_list.colors:
        return build_label_map_encoding(sources, class_list, ignore_value)
    encoding = detect_one_based_labels(sources, class_list, ignore_value)
    if not encoding:
        encoding = detect_gray_levels(sources, class_list.names, ignore_value)
    if not encoding:
        encoding = detect_instance_ids(sources, masks, class_list, ignore_value)
    if not encoding:
        encoding = build_class_id_encoding(sources, class_list.names, ignore_value)
    validate_class_names(encoding.classes, class_list.source)
    return encoding
