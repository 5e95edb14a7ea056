"""Visualizations: an image with its mask overlaid, and sheets of such thumbnails.

The font is the Latin, Greek, Cyrillic, Armenian and Georgian part of DejaVu Sans.
"""

import functools
import io
import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from models.segmenter import class_names
from models.segmenter.masks import IGNORE_INDEX, Color, compute_voc_color, resize_mask
from models.segmenter.network import EncoderDecoder

FONT_SIZE = 14
MAX_CAPTION_LENGTH = 60
NOT_A_CHARACTER = "\uffff"

Colors = dict[int, Color]

MARGIN = 6
LINE_HEIGHT = 22
SWATCH_SIZE = 16
MIN_LEGEND_WIDTH = 224
OVERLAY_SIDE = 1600
OVERLAY_TINT = 0.25
PIXELS_PER_CONTOUR_WIDTH = 500  # a contour is 1 px wider for each of this many on the long side
Legend = list[tuple[int, str]]


@functools.cache
def load_font() -> ImageFont.FreeTypeFont:
    file = Path(__file__).with_name("DejaVuSans.ttf")
    return ImageFont.truetype(file, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)


@functools.cache
def has_glyph(character: str) -> bool:
    return bytes(load_font().getmask(character)) != bytes(load_font().getmask(NOT_A_CHARACTER))


def collapse_whitespace(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def format_class_caption(label: int, name: str) -> str:
    """Return `name`, or "class `label`" if the font lacks one of its characters."""
    name = collapse_whitespace(name)[:MAX_CAPTION_LENGTH]
    return name if all(map(has_glyph, name)) else f"class {label}"


def format_title(title: str) -> str:
    return "".join(character if has_glyph(character) else "?" for character in collapse_whitespace(title))


def encode_image(canvas: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    canvas.save(buffer, format, **options)
    return buffer.getvalue()


def get_background_label(model: EncoderDecoder) -> int:
    """Return 0, or IGNORE_INDEX for a model without a background class, as on ADE20K and Cityscapes."""
    return 0 if model.matcher or class_names.is_background(model.classes[0]) else IGNORE_INDEX


def build_legend(labels: set[int], classes: list[str], background: int) -> Legend:
    return [(label, classes[label]) for label in sorted(labels - {background, IGNORE_INDEX})]


@functools.lru_cache
def draw_legend(width: int, entries: tuple[tuple[str, Color], ...]) -> Image.Image:
    x = MARGIN
    y = MARGIN
    items = []
    for caption, color in entries:
        length = int(load_font().getlength(caption)) + 2 * LINE_HEIGHT
        if x > MARGIN and x + length > width:
            x = MARGIN
            y += LINE_HEIGHT
        items.append((x, y, caption, color))
        x += length
    strip = Image.new("RGB", (width, y + LINE_HEIGHT), "white")
    draw = ImageDraw.Draw(strip)
    for x, y, caption, color in items:
        draw.rectangle((x, y, x + SWATCH_SIZE, y + SWATCH_SIZE), color, "black")
        draw.text((x + LINE_HEIGHT, y), caption, "black", load_font())
    return strip


def append_legend(canvas: Image.Image, legend: Legend, colors: Colors) -> Image.Image:
    entries = tuple((format_class_caption(label, name), colors[label]) for label, name in legend)
    strip = draw_legend(max(canvas.width, MIN_LEGEND_WIDTH), entries)
    combined = Image.new("RGB", (strip.width, canvas.height + strip.height), "white")
    combined.paste(canvas)
    combined.paste(strip, (0, canvas.height))
    return combined


def reduce_image(image: Image.Image) -> Image.Image:
    """Downscale `image` to at most OVERLAY_SIDE by an integer factor, which is several times faster than resizing."""
    return image.reduce(math.ceil(max(image.size) / OVERLAY_SIDE))


def find_boundaries(labels: np.ndarray, width: int) -> np.ndarray:
    """Return bool (H, W): the pixels that have another label `width` pixels above, below or beside them."""
    is_boundary = np.zeros(labels.shape, bool)
    for lines, flags in ((labels, is_boundary), (labels.T, is_boundary.T)):
        differs = lines[width:] != lines[:-width]
        flags[width:] |= differs
        flags[:-width] |= differs
    return is_boundary


def draw_overlay(
    image: Image.Image,
    labels: np.ndarray,
    colors: Colors,
    tint: float = OVERLAY_TINT,
    instance_ids: np.ndarray | None = None,
) -> Image.Image:
    """Tint the `labels` that are in `colors`, and draw their inner contours, or those of `instance_ids`."""
    labels = resize_mask(labels, image.size)
    regions = labels + np.uint8(1) if instance_ids is None else resize_mask(instance_ids, image.size)
    palette = np.zeros((IGNORE_INDEX + 1, 4), np.uint8)
    for label, color in colors.items():
        palette[label] = (*color, round(255 * tint))
    opacity = palette[:, 3].take(labels)
    is_contour = find_boundaries(regions, 1 + max(image.size) // PIXELS_PER_CONTOUR_WIDTH) & (regions > 0)
    opacity[is_contour & (opacity > 0)] = 255
    color_image = Image.fromarray(labels)
    color_image.putpalette(palette[:, :3].tobytes())
    return Image.composite(color_image.convert("RGB"), image, Image.fromarray(opacity))


THUMBNAIL_SIZE = (224, 168)
COLUMN_WIDTH = THUMBNAIL_SIZE[0] + MARGIN
ROW_HEIGHT = THUMBNAIL_SIZE[1] + MARGIN + LINE_HEIGHT
THUMBNAIL_TINT = 0.6
Cell = tuple[str, Image.Image]  # a title, which may be empty or extend over the next cells, and a thumbnail
MASK_COLORS = {label: compute_voc_color(label) for label in range(IGNORE_INDEX)}


def draw_thumbnail(image: Image.Image, labels: np.ndarray | None = None, background: int = 0) -> Image.Image:
    """Return a thumbnail, with any `labels` in the VOC palette's colors."""
    thumbnail = ImageOps.contain(image, THUMBNAIL_SIZE)
    colors = {label: color for label, color in MASK_COLORS.items() if label != background}
    return thumbnail if labels is None else draw_overlay(thumbnail, labels, colors, THUMBNAIL_TINT)


def build_row(title: str, thumbnails: Iterable[Image.Image]) -> list[Cell]:
    return [("" if column else title, thumbnail) for column, thumbnail in enumerate(thumbnails)]


def draw_sheet(rows: list[list[Cell]], legend: Legend, colors: Colors = MASK_COLORS) -> Image.Image:
    canvas = Image.new("RGB", (max(map(len, rows)) * COLUMN_WIDTH + MARGIN, len(rows) * ROW_HEIGHT), "white")
    draw = ImageDraw.Draw(canvas)
    for row_index, row in enumerate(rows):
        top = row_index * ROW_HEIGHT
        for column, (title, thumbnail) in enumerate(row):
            left = MARGIN + column * COLUMN_WIDTH
            draw.text((left, top + MARGIN // 2), format_title(title), "black", load_font())
            canvas.paste(thumbnail, (left, top + LINE_HEIGHT))
    return append_legend(canvas, legend, colors)
