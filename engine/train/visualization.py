"""A trained model's predictions beside their images and labels."""

import numpy as np
from PIL import Image

from ..drawing import build_legend, build_row, draw_sheet, draw_thumbnail
from ..samples import Sample


def draw_predictions(
    samples: list[Sample], predictions: list[np.ndarray], classes: list[str], background: int
) -> Image.Image:
    """Return a sheet with a column for each sample: its image, its labels and its prediction."""
    columns = []
    present = set()
    for sample, prediction in zip(samples, predictions):
        image = sample.load_image()
        target = sample.load_labels()
        columns.append([draw_thumbnail(image, mask, background) for mask in (None, target, prediction)])
        present.update(np.unique([target, prediction]).tolist())
    rows = list(map(build_row, ["Images", "Truth", "Predictions"], zip(*columns)))
    return draw_sheet(rows, build_legend(present, classes, background))
