"""The order in which predictions should be reviewed, and the contact sheet that shows the first ones."""

import math
from contextlib import suppress
from statistics import fmean

from PIL import Image, ImageOps

from models.segmenter.class_groups import OOD_DISTANCE
from models.segmenter.files import prefetch
from models.segmenter.images import read_image
from models.segmenter.model import Segmenter

from .. import drawing
from ..labels.predicted import ImagePage
from .colors import assign_class_colors
from .journal import ClassArea, ImageResult, Journal
from .outputs import JPEG_QUALITY, read_saved_mask

SHEET_IMAGE_COUNT = 48
SHEET_UNCERTAIN_COUNT = 24  # the others are evenly spaced over the rest
SHEET_COLUMNS = 6
MAX_TITLE_LENGTH = 24


def compute_uncertainty(areas: list[ClassArea]) -> float:
    """Return 1 minus the confidence, averaged over the predicted classes, so that small ones count equally."""
    return 1 - fmean(area.confidence for area in areas) if areas else 0


def is_out_of_distribution(result: ImageResult) -> bool | None:
    return None if result.distance is None else result.distance >= OOD_DISTANCE


def compute_review_priority(result: ImageResult) -> tuple[float, float]:
    """Out-of-distribution images rank highest, by distance, since confidence is unreliable there."""
    return (result.distance or 0) if is_out_of_distribution(result) else 0, compute_uncertainty(result.areas)


def sort_for_review(journal: Journal) -> list[tuple[ImagePage, ImageResult]]:
    return sorted(journal.done(), key=lambda pair: compute_review_priority(pair[1]), reverse=True)


def write_contact_sheet(journal: Journal, model: Segmenter, thread_count: int) -> None:
    """Show the first images of review.csv, and then others at even steps through it."""
    ordered = sort_for_review(journal)
    others = ordered[SHEET_UNCERTAIN_COUNT:]
    step = max(1, math.ceil(len(others) / (SHEET_IMAGE_COUNT - SHEET_UNCERTAIN_COUNT)))
    shown = dict(ordered[:SHEET_UNCERTAIN_COUNT] + others[::step])
    labels = {area.label for result in shown.values() for area in result.areas}
    legend = drawing.build_legend(labels, model.classes, drawing.get_background_label(model))
    colors = assign_class_colors(dict(legend), model.classes, model.added_names, model.colors)

    def draw_thumbnail(image: ImagePage) -> Image.Image | None:
        with suppress(OSError, ValueError):  # the user may have deleted an earlier run's mask
            reduced = drawing.reduce_image(read_image(image.path, image.page, model.bands))
            mask = read_saved_mask(journal.path, image, model.classes)
            return drawing.draw_overlay(ImageOps.contain(reduced, drawing.THUMBNAIL_SIZE), mask, colors)
        return None

    thumbnails = prefetch(draw_thumbnail, shown, thread_count)
    cells = [(image.name[-MAX_TITLE_LENGTH:], thumbnail) for image, thumbnail in zip(shown, thumbnails) if thumbnail]
    rows = [cells[start : start + SHEET_COLUMNS] for start in range(0, len(cells), SHEET_COLUMNS)]
    if rows:
        sheet = drawing.draw_sheet(rows, legend, colors)
        journal.write("contact_sheet.jpg", drawing.encode_image(sheet, "JPEG", quality=JPEG_QUALITY))
