"""Masks as images: their palette, and the conversion of their pixel values to labels."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from .files import VALID_PIXELS, InputError
from .images import get_only_page, import_tiff, is_plain_image, open_plain_image, translate_image_errors

IGNORE_INDEX = 255
Color = tuple[int, ...]

BLACK = (0, 0, 0)
MAX_COLORS = 2**16


def compute_voc_color(label: int) -> Color:
    """Distribute the bits of `label` over red, green and blue in turn, from each channel's highest bit down."""
    color = [0, 0, 0]
    for bit in range(label.bit_length()):
        bit_index, channel = divmod(bit, 3)
        if label & (1 << bit):
            color[channel] += 128 >> bit_index
    return tuple(color)


VOC_COLORS = {compute_voc_color(label): label for label in range(256)}
PALETTE = b"".join(bytes(color) for color in VOC_COLORS)


def build_palette_image(labels: np.ndarray) -> Image.Image:
    image = Image.fromarray(labels)
    image.putpalette(PALETTE)
    return image


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `mask` to `size` (width, height), by center-aligned nearest neighbor."""
    return np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def build_label_lookup_table(kept: list[int], ignored: Iterable[int] = ()) -> np.ndarray:
    """Return a uint8 (256,) table that maps `kept[i]` to i, `ignored` to IGNORE_INDEX and other labels to 0."""
    lookup_table = np.zeros(IGNORE_INDEX + 1, np.uint8)
    lookup_table[kept] = range(len(kept))
    lookup_table[[*ignored, IGNORE_INDEX]] = IGNORE_INDEX
    return lookup_table


class MaskValue(NamedTuple):
    """One of a mask's distinct pixel values."""

    kind: str  # "gray", "palette" or "color"
    value: int | None  # a gray level or a palette index
    color: Color | None  # a 16-bit level has none
    transparent: bool = False

    @property
    def level(self) -> int | None:
        """The gray level, or None if the color is not gray."""
        if self.color is None:
            return self.value
        return self.color[0] if is_gray(self.color) else None


LabelRule = Callable[[MaskValue], int | None]  # returns a value's label, or None if it has none


class DecodedMask(NamedTuple):
    codes: np.ndarray  # (H, W)
    entries: dict[int, MaskValue]  # for each code in use


def is_gray(color: Color) -> bool:
    return len(set(color)) == 1


def list_used_values(image: Image.Image) -> list[int]:
    return [value for value, count in enumerate(image.histogram()) if count]


def decode_gray_mask(image: Image.Image) -> DecodedMask:
    entries = {level: MaskValue("gray", level, (level,) * 3) for level in list_used_values(image)}
    return DecodedMask(np.array(image), entries)


def decode_deep_mask(image: Image.Image) -> DecodedMask:
    values = np.array(image)
    levels = np.unique(values)
    if not np.isfinite(levels).all() or (levels != levels.round()).any():
        raise InputError("holds fractions, expected integer labels. Save it with an integer type")
    entries = {code: MaskValue("gray", int(level), None) for code, level in enumerate(levels)}
    return DecodedMask(levels.searchsorted(values), entries)


def decode_palette_mask(image: Image.Image) -> DecodedMask:
    palette_strip = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency
    palette_strip.frombytes(bytes(range(256)))
    rgba = np.array(palette_strip.convert("RGBA"))[0].tolist()
    entries = {
        i: MaskValue("palette", i, tuple(rgba[i][:3]), transparent=not rgba[i][3]) for i in list_used_values(image)
    }
    if len(entries) > 1 and len({entry.color for entry in entries.values()}) == 1:  # a blank palette
        entries = {index: MaskValue("gray", index, None) for index in entries}
    return DecodedMask(np.array(image), entries)


def decode_color_mask(image: Image.Image) -> DecodedMask:
    rgba = np.array(image.convert("RGBA"))
    alpha = rgba[..., 3]
    is_transparent = (alpha == 0) & alpha.any()  # a fully transparent mask is read by its colors
    if is_transparent.any() and not rgba[~is_transparent, :3].any():
        raise InputError("is only black and transparent, and either may be the object. Save it without transparency")
    rgba[..., 3] = 255
    rgba[is_transparent] = 0
    color_counts = Image.fromarray(rgba).getcolors(MAX_COLORS)
    if color_counts is None:
        raise InputError("holds thousands of colors, expected one for each class. Save it as PNG with hard edges")
    rgba_values = np.array([color for _, color in color_counts], np.uint8)  # (colors, 4)
    rgba_values = rgba_values[rgba_values.view("<u4")[:, 0].argsort()]
    colors = [tuple(color) for color in rgba_values[:, :3].tolist()]
    if all(map(is_gray, colors)) and not all(color in VOC_COLORS for color in colors):
        return decode_gray_mask(Image.fromarray(rgba[..., 0]))
    entries = {code: MaskValue("color", None, color, not rgba_values[code, 3]) for code, color in enumerate(colors)}
    return DecodedMask(rgba_values.view("<u4")[:, 0].searchsorted(rgba.view("<u4")[..., 0]), entries)


def decode_mask(mask: Image.Image) -> DecodedMask:
    """An InputError's message has no subject: the caller prepends the mask's name."""
    if mask.mode == "P":
        return decode_palette_mask(mask)
    if mask.mode in ("1", "L"):
        return decode_gray_mask(mask.convert("L"))
    if mask.mode[0] in "IF":
        return decode_deep_mask(mask)
    return decode_color_mask(mask)


def format_color(color: Color | None) -> str:
    return ",".join(map(str, color or ()))


def get_label_by_id(entry: MaskValue, ignore_value: int | None = None) -> int | None:
    value = VOC_COLORS.get(entry.color or ()) if entry.value is None else entry.value
    return IGNORE_INDEX if value is not None and value == ignore_value else value


def convert_to_labels(
    mask: Image.Image, rule: LabelRule = get_label_by_id, palette_name: str = "the VOC palette"
) -> np.ndarray:
    """Return uint8 (H, W). `palette_name` names the colors that `rule` knows, for error messages."""
    codes, entries = decode_mask(mask)
    lookup_table = np.zeros(max(entries) + 1, np.uint8)
    unknown = []
    for code, entry in entries.items():
        label = rule(entry)
        if label is None:
            unknown.append(format_color(entry.color))
        elif not 0 <= label <= IGNORE_INDEX:
            raise InputError(
                f"holds the label {label}. Expected 0 to {IGNORE_INDEX}; to ignore it, pass --void {label}"
            )
        else:
            lookup_table[code] = label
    if unknown:
        shown = " ".join(unknown if len(unknown) <= 8 else [*unknown[:8], "..."])
        raise InputError(
            f"holds colors that are not in {palette_name}: {shown}. "
            "Save it as PNG with hard edges, and give each color a line name:R,G,B in labelmap.txt"
        )
    are_labels = codes.dtype == np.uint8 and all(lookup_table[code] == code for code in entries)
    return ignore_no_data(codes if are_labels else lookup_table.take(codes), mask)


def open_mask(path: Path) -> Image.Image:
    with translate_image_errors(path):
        if not is_plain_image(path):
            return import_tiff().read_mask_frame(path, get_only_page(path))
        with open_plain_image(path) as image:
            return ImageOps.exif_transpose(image)


def ignore_no_data(labels: np.ndarray, image: Image.Image) -> np.ndarray:
    """Return `labels` (H, W) with IGNORE_INDEX wherever `image`, a mask or an image, has no data."""
    is_valid = image.info.get(VALID_PIXELS)
    return labels if is_valid is None else np.where(is_valid, labels, np.uint8(IGNORE_INDEX))


def read_mask(path: Path, rule: LabelRule = get_label_by_id, palette_name: str = "the VOC palette") -> np.ndarray:
    """Return the labels of the mask file at `path`, uint8 (H, W)."""
    try:
        return convert_to_labels(open_mask(path), rule, palette_name)
    except InputError as error:
        raise InputError(f"{path} {error}") from error
