"""Conventions of users' masks that hold for a whole set: black-and-white masks, and consistent palettes."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageOps

from .files import InputError
from .masks import (
    BLACK,
    IGNORE_INDEX,
    MAX_COLORS,
    VOC_COLORS,
    Color,
    MaskValue,
    convert_to_labels,
    decode_mask,
    format_color,
    ignore_no_data,
    open_mask,
)

MAX_TINT = 30  # the largest channel difference in a gray pixel, which JPEG perturbs
MIN_GRAY_LEVEL = 32  # a lower level is black with noise
MIN_WHITE_LEVEL = 224
MAX_LABEL_LEVELS = 16


def find_palette_conflict(sources: Mapping[MaskValue, object], num_classes: int) -> str | None:
    """Return why the palette indices cannot be class ids, or None. `sources` names a mask that has each value."""
    entries = [entry for entry in sources if entry.kind == "palette" and entry.value != IGNORE_INDEX]
    by_color: dict[Color | None, MaskValue] = {}
    by_index: dict[int | None, MaskValue] = {}
    for entry in entries:
        color = format_color(entry.color)
        other = by_color.setdefault(entry.color, entry)
        if other.value != entry.value and sources[other] != sources[entry]:
            return f"the palettes of {sources[other]} and {sources[entry]} give the color {color} different indices"
        if entry.level == entry.value:  # grayscale ids, saved with a palette
            continue
        other = by_index.setdefault(entry.value, entry)
        if other.color != entry.color:
            return f"the palettes of {sources[other]} and {sources[entry]} give index {entry.value} different colors"
    in_voc_colors = all(VOC_COLORS.get(entry.color or (), IGNORE_INDEX) < num_classes for entry in entries)
    for entry in entries:
        if entry.color == BLACK and entry.value and 0 in by_index and by_index[0].color != BLACK:
            return f"the palette of {sources[entry]} has black at index {entry.value}, and a color at index 0"
        if in_voc_colors and VOC_COLORS[entry.color or ()] != entry.value:
            return f"the palette of {sources[entry]} has VOC's color {format_color(entry.color)} at index {entry.value}"
    return None


def compute_brightness(mask: Image.Image) -> np.ndarray:
    """Return uint8 (H, W). Transparent pixels are black, unless all pixels are transparent."""
    if mask.mode[0] in "IF":
        values = np.nan_to_num(np.array(mask, np.float32))
        peak = values.max()
        whites = (1, 255) if mask.mode == "F" else (255,)
        white = next((white for white in whites if peak <= white), 65535)
        values[values < 0] = white / 2  # neither black nor white
        return np.ceil(values * 255 / white).clip(0, 255).astype(np.uint8)  # rounded up, so that small ids stay nonzero
    rgba = mask.convert("RGBA")
    gray = rgba.convert("L")
    alpha = rgba.getchannel("A")
    if mask.mode != "P" and alpha.getbbox():
        gray = ImageChops.darker(gray, alpha)
    return np.array(gray)


def has_color(mask: Image.Image) -> bool:
    if mask.mode not in ("P", "RGB", "RGBA"):
        return False
    colors = mask.convert("RGBA").getcolors(MAX_COLORS)
    return colors is None or any(np.ptp(np.array(rgba)[:3]) > MAX_TINT for _, rgba in colors)


def are_black_and_white(masks: Iterable[Image.Image], ignore_value: int | None = None) -> bool:
    """Return whether `masks` are binary, perhaps with soft edges or JPEG noise, rather than labels.

    Labels fill constant regions, and the gray levels of edges and noise do not.
    """
    counts = np.zeros(256, np.int64)
    flat_counts = np.zeros(256, np.int64)
    for mask in masks:
        if has_color(mask):
            return False
        gray = compute_brightness(mask)
        inner = gray[:-1, :-1]
        is_flat = (inner == gray[1:, :-1]) & (inner == gray[:-1, 1:])
        counts += Image.fromarray(gray).histogram()
        flat_counts += Image.fromarray(inner).histogram(Image.fromarray(is_flat))
    levels = [level for level in np.flatnonzero(counts).tolist() if level != ignore_value]
    if not levels or levels[-1] < MIN_WHITE_LEVEL or levels[-2:] == [1, IGNORE_INDEX]:
        return False
    if len(levels) > MAX_LABEL_LEVELS:
        gray_levels = [level for level in levels if MIN_GRAY_LEVEL <= level < MIN_WHITE_LEVEL]
    else:
        gray_levels = [level for level in levels[:-1] if level]
    return bool(2 * flat_counts[gray_levels].sum() <= counts[gray_levels].sum())


def threshold_mask(mask: Image.Image, ignore_value: int | None = None) -> np.ndarray:
    gray = compute_brightness(mask)
    labels = (gray >= 128).astype(np.uint8)
    if ignore_value is not None:
        labels[gray == ignore_value] = IGNORE_INDEX
    return ignore_no_data(labels, mask)


def load_mask_image(mask: Any) -> Image.Image:
    """Return a caller's mask upright. A TIFF is read from its file, since Pillow inverts one whose white is zero."""
    if mask.format == "TIFF" and mask.tile and mask.filename and not mask.is_animated:
        return open_mask(Path(mask.filename))
    return ImageOps.exif_transpose(mask)


def convert_masks_to_labels(masks: Sequence[Image.Image | np.ndarray], names: Sequence[str]) -> list[np.ndarray]:
    """Return each of a caller's `masks` as uint8 (H, W), in which label 1 is `names[0]`."""
    images = {i: load_mask_image(mask) for i, mask in enumerate(masks) if isinstance(mask, Image.Image)}
    is_binary = len(names) == 1 and are_black_and_white(images.values())
    labels = []
    for index, mask in enumerate(masks):
        try:
            if index not in images:
                values = np.asarray(mask)
            elif is_binary or images[index].mode == "1":
                values = threshold_mask(images[index])
            else:
                values = convert_to_labels(images[index])
        except InputError as error:
            raise InputError(f"mask {index} {error}.") from error
        is_map = values.ndim == 2 and values.dtype.kind in "biu"
        if not is_map or not np.isin(values, [*range(len(names) + 1), IGNORE_INDEX]).all():
            raise InputError(
                f"mask {index} must hold 0 for background, 1 to {len(names)} for classes, {IGNORE_INDEX} if ignored."
            )
        labels.append(values.astype(np.uint8))
    indexed = [(index, image) for index, image in images.items() if image.mode == "P" and not is_binary]
    sources = {
        entry: f"mask {index}" for index, image in indexed[::-1] for entry in decode_mask(image).entries.values()
    }
    conflict = find_palette_conflict(sources, len(names) + 1)
    if conflict:
        raise InputError(f"{conflict}. Pass arrays of class ids.")

    absent_names = [name for label, name in enumerate(names, 1) if not any((mask == label).any() for mask in labels)]
    if len(absent_names) == len(names):
        raise InputError("no mask shows an object, so there is nothing to learn.")
    used_labels = np.flatnonzero(np.sum([Image.fromarray(mask).histogram() for mask in labels], 0)).tolist()
    if used_labels[1:] == [IGNORE_INDEX]:
        raise InputError(f'only "{names[used_labels[0] - 1]}" is labeled. Add a few scribbles on the background.')
    if absent_names:
        warnings.warn(f"no mask shows {', '.join(absent_names)}, so nothing is learned of that.", stacklevel=3)
    return labels
