"""Converting images of more than 8 bits to 8-bit RGB."""

import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

TAIL_PERCENT = 0.1  # of the pixels at each end, which are clipped
MIN_LEVELS = 8  # with fewer between its extremes, an image is a drawing, and the extremes are part of it
SAMPLE_SIZE = 2**22


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    image.getexif()[ExifTags.Base.Orientation] = int(orientation)
    return ImageOps.exif_transpose(image)


def compute_percentile_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, [TAIL_PERCENT, 100 - TAIL_PERCENT], method="nearest")
    return float(low), float(high)


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values that become black and white. Neither hot pixels nor a no-data value move them."""
    step = math.ceil(math.sqrt(values.size / SAMPLE_SIZE))
    sample = values[::step, ::step]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0, 0
    low, high = compute_percentile_range(sample)
    # A no-data value that covers more than a tail is now one of the two ends, so measure again between them.
    between = sample[(low < sample) & (sample < high)]
    if len(np.unique(between)) >= MIN_LEVELS:
        return compute_percentile_range(between)
    if low < high:
        return low, high
    return float(sample.min()), float(sample.max())


def scale_to_uint8(values: np.ndarray, value_range: tuple[float, float] | None = None) -> np.ndarray:
    """Map `value_range` of (H, W) or (H, W, 3) to 0 to 255. The channels share it, so that colors keep their hue."""
    low, high = value_range or compute_value_range(values)
    if low == high:
        return np.zeros(values.shape, np.uint8)
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    np.nan_to_num(scaled, copy=False, nan=low)
    scaled.clip(low, high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    return scaled.round(out=scaled).astype(np.uint8)


def read_deep_color(image: Any) -> Image.Image:
    """Decode a 16-bit color PNG or PPM that Pillow has opened and not yet loaded."""
    import cv2

    image.fp.seek(0)
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    bgr = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), flags)
    exif = Image.Image.getexif(image)  # a PNG's own method would decode it, and a second reading would lose the bits
    return apply_orientation(Image.fromarray(scale_to_uint8(bgr[..., ::-1])), exif.get(ExifTags.Base.Orientation, 1))
