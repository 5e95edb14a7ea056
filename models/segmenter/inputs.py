"""Converting what a caller of `Segmenter` passes into an upright RGB image, with any further bands."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .bands import MAX_BAND_COUNT, attach_bands
from .contrast import scale_to_uint8
from .files import InputError
from .images import Bands, convert_to_upright_rgb, is_plain_tiff, read_image

ImageInput = Image.Image | np.ndarray | str | os.PathLike


def convert_band_array(values: np.ndarray, bands: Bands) -> Image.Image:
    """Return the image that a TIFF of `values` (H, W, N) would give."""
    if max(bands) > values.shape[2]:
        raise InputError(f"the array has {values.shape[2]} bands, and the model's `bands` has {max(bands)}.")
    selected = values[..., [number - 1 for number in bands]]
    image = Image.fromarray(selected if values.dtype == np.uint8 else scale_to_uint8(selected))
    attach_bands(image, list(np.moveaxis(values, 2, 0).copy()))
    return image


def convert_to_image(source: ImageInput, bands: Bands | None = None) -> Image.Image:
    """`source` is a PIL image, a path, a uint8 (H, W, 3) array, or an array of 4 bands or more, (H, W, N)."""
    if isinstance(source, Image.Image):
        unloaded: Any = source
        if source.format == "TIFF" and unloaded.tile and (bands or not is_plain_tiff(source)):
            unloaded.fp.seek(0)
            file = Path(unloaded.filename) if unloaded.filename else io.BytesIO(unloaded.fp.read())
            return read_image(file, source.tell(), bands)
        return convert_to_upright_rgb(source)
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source), bands=bands)
    if isinstance(source, np.ndarray) and source.ndim == 3 and source.size:
        if source.dtype == np.uint8 and source.shape[2] == 3:
            return Image.fromarray(source)
        if source.shape[2] == 4 and np.isin(source[..., 3], (0, 255)).all():
            raise InputError("the last channel of this (H, W, 4) array is alpha. Pass a uint8 (H, W, 3) array.")
        is_channels_last = source.shape[2] <= source.shape[0]
        if source.dtype.kind in "iuf" and 3 < source.shape[2] <= MAX_BAND_COUNT and is_channels_last:
            return convert_band_array(source, bands or (1, 2, 3))
    given = f"{source.dtype} {source.shape}" if isinstance(source, np.ndarray) else type(source).__name__
    raise InputError(
        f"an image must be a PIL image, a path, a uint8 (H, W, 3) array, or an (H, W, 4 to {MAX_BAND_COUNT}) array. "
        f"Got {given}."
    )
