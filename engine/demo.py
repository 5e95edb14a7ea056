"""Generated scenes, for trying the scripts without a dataset. Scores on them say nothing about real images."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from models.segmenter.masks import build_palette_image

WIDTH = 448
HEIGHT = 320
STRIP_HEIGHT = 112
# Each class's corner count, color and stripe frequencies.
SHAPES = {
    "disc": (48, (220, 50, 50), (0, 0)),
    "triangle": (3, (250, 200, 40), (1, 1)),
    "square": (4, (50, 90, 220), (1, 0)),
    "pentagon": (5, (40, 170, 80), (0, 1)),
    "hexagon": (6, (240, 130, 30), (3, 0)),
    "heptagon": (7, (160, 60, 200), (0, 3)),
    "octagon": (8, (40, 200, 210), (2, -2)),
    "nonagon": (9, (245, 245, 245), (4, 4)),
}


def draw_shape(pixels: np.ndarray, mask: np.ndarray, label: int, circle: tuple, rng: np.random.Generator) -> None:
    corners, color, (x_frequency, y_frequency) = list(SHAPES.values())[label - 1]
    outline = Image.new("1", mask.shape[::-1])
    ImageDraw.Draw(outline).regular_polygon(circle, corners, rng.uniform(0, 360), fill=1)
    y, x = np.array(outline).nonzero()
    stripes = np.sin((x_frequency * x + y_frequency * y)[:, None] / 6)
    pixels[y, x] = (0.8 + 0.2 * stripes) * color
    mask[y, x] = label


def generate_scene(rng: np.random.Generator, first_label: int) -> tuple[Image.Image, np.ndarray]:
    """Return two striped shapes on a noise background. That of `first_label` is large enough for a support."""
    clouds = Image.fromarray(rng.integers(70, 150, (5, 7, 3), np.uint8))
    pixels = np.array(clouds.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC), np.float32)
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    second_label = int(rng.integers(1, len(SHAPES) + 1))
    radii = rng.uniform(60, 100), 125
    for label, radius, column in zip((second_label, first_label), radii, rng.permutation([120, 328])):
        draw_shape(pixels, mask, label, (int(column), rng.uniform(125, HEIGHT - 125), radius), rng)
    return Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.SMOOTH), mask


def generate_crowded_scene(rng: np.random.Generator, first_label: int) -> tuple[Image.Image, np.ndarray]:
    """Return `generate_scene`'s image above a strip of small shapes of fold 0's base classes.

    Adaptation needs base objects in the supports as negatives. Real images have many, and two shapes are too few.
    """
    image, mask = generate_scene(rng, first_label)
    pixels = np.pad(np.array(image), ((0, STRIP_HEIGHT), (0, 0), (0, 0)), constant_values=110)
    mask = np.pad(mask, ((0, STRIP_HEIGHT), (0, 0)))
    columns = range(STRIP_HEIGHT // 2, WIDTH - STRIP_HEIGHT // 2 + 1, STRIP_HEIGHT)
    for label, column in zip(rng.permutation(range(3, len(SHAPES) + 1)), columns):
        draw_shape(pixels, mask, int(label), (column, HEIGHT + STRIP_HEIGHT / 2, 0.45 * STRIP_HEIGHT), rng)
    return Image.fromarray(pixels), mask


def generate_dataset(root: Path, train_count: int = 64, val_count: int = 48) -> Path:
    """Write labeled train/ and val/ directories to `root`, unless it exists."""
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=root.parent, prefix=".demo") as temporary_directory:
        staging = Path(temporary_directory, "demo")
        for split, count in (("train", train_count), ("val", val_count)):
            (staging / split / "images").mkdir(parents=True)
            (staging / split / "masks").mkdir()
            for i in range(count):
                image, mask = generate_crowded_scene(rng, 1 + i % len(SHAPES))
                image.save(staging / split / "images" / f"{i:02}.jpg", quality=90)
                build_palette_image(mask).save(staging / split / "masks" / f"{i:02}.png")
        (staging / "classes.txt").write_text("\n".join(["background", *SHAPES]) + "\n")
        with suppress(OSError):  # another run has just written the same scenes
            os.rename(staging, root)
    return root
