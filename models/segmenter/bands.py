"""Images of more than three bands.

Such an image is an RGB image, which a frozen encoder and people see, with all its bands in `info[ALL_BANDS]`.
At the network's input it has 3 + N channels: red, green and blue, and then the N bands.
Shapes: H W pixels, N bands.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..pixel_head import measure_bands, normalize_bands
from .contrast import scale_to_uint8
from .files import ALL_BANDS, SOURCE_NAME, VALID_PIXELS, InputError

MAX_BAND_COUNT = 32  # of an image with more, only three are used
STATISTICS_SIZE = (128, 128)  # at which an image's bands are sampled
BandStatistics = list[list[float]]  # each band's center, and each band's scale


class BandStack(NamedTuple):
    values: list[np.ndarray]  # (H, W) each, as they are stored
    no_data: float | None = None


def attach_bands(image: Image.Image, values: list[np.ndarray], no_data: float | None = None) -> None:
    if 3 < len(values) <= MAX_BAND_COUNT:
        image.info[ALL_BANDS] = BandStack(values, no_data)


def count_bands(image: Image.Image) -> int | None:
    """Return None for an image of three bands or fewer."""
    return len(image.info[ALL_BANDS].values) if ALL_BANDS in image.info else None


def check_band_count(image: Image.Image, expected: int | None) -> None:
    """With `expected` None, the model uses three bands of any image."""
    if expected and count_bands(image) != expected:
        count = count_bands(image) or f"at most 3, or more than {MAX_BAND_COUNT},"
        name = image.info.get(SOURCE_NAME, "this image")
        raise InputError(f"{name} has {count} bands, and the model takes {expected}")


def crop_image(image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """Crop `image` to `box`, with the arrays in its `info`."""
    cropped = image.crop(box)
    left, top, right, bottom = box
    if VALID_PIXELS in image.info:
        cropped.info[VALID_PIXELS] = image.info[VALID_PIXELS][top:bottom, left:right]
    if stack := image.info.get(ALL_BANDS):
        cropped.info[ALL_BANDS] = stack._replace(values=[band[top:bottom, left:right] for band in stack.values])
    return cropped


def convert_band(image: Image.Image, index: int) -> np.ndarray:
    """Return float32 (H, W), with NaN where the band has no data."""
    values, no_data = image.info[ALL_BANDS]
    is_valid = np.isfinite(values[index]) & image.info.get(VALID_PIXELS, True)
    if no_data is not None:
        is_valid &= values[index] != no_data
    return np.where(is_valid, values[index].astype(np.float32), np.float32("nan"))


def resize_bands(image: Image.Image, size: tuple[int, int], resampling: Image.Resampling) -> np.ndarray:
    """Return float32 (N, H, W) at `size`, which is (W, H)."""
    bands = (Image.fromarray(convert_band(image, index)) for index in range(count_bands(image) or 0))
    return np.stack([np.asarray(band.resize(size, resampling)) for band in bands])


def compute_band_statistics(images: Iterable[Image.Image]) -> BandStatistics:
    samples = [resize_bands(image, STATISTICS_SIZE, Image.Resampling.NEAREST) for image in images]
    return [x.tolist() for x in measure_bands(torch.from_numpy(np.concatenate(samples, 1)).flatten(1))]


def append_bands(
    pixels: np.ndarray, image: Image.Image, resampling: Image.Resampling, statistics: BandStatistics | None
) -> np.ndarray:
    """Return float32 (H, W, 3 + N): the resized RGB `pixels`, and the bands, normalized by any `statistics`."""
    bands = torch.from_numpy(resize_bands(image, (pixels.shape[1], pixels.shape[0]), resampling))
    if statistics:
        bands = normalize_bands(bands, *torch.tensor(statistics))
    return np.concatenate([pixels, bands.permute(1, 2, 0).numpy()], 2)


def render_bands(image: Image.Image, indices: Sequence[int]) -> Image.Image:
    """Return three bands as red, green and blue, each at its own full contrast."""
    return Image.merge("RGB", [Image.fromarray(scale_to_uint8(convert_band(image, index))) for index in indices])
