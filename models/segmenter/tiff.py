"""TIFF frames, as tifffile's series and axes describe them, and their no-data masks, as GDAL does.

A frame is one image: a time point or a slice, with all its channels as bands. Its id is its first page's index.
Shapes: H W pixels.
"""

import functools
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .bands import MAX_BAND_COUNT, attach_bands
from .contrast import apply_orientation, compute_value_range, scale_to_uint8
from .files import GEOREFERENCE_TAGS, NO_DATA_TAG, VALID_PIXELS, ImageError, check_pixel_count

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # photometric interpretations
ALPHA_SAMPLES = (1, 2)  # ExtraSamples values: associated and unassociated alpha
VALUE_RANGE_KEY = "segshot_value_range"  # in a copy of one frame: the range of the stack that it came from
CACHED_FILE_COUNT = 32
STACK_RANGE_LOCK = threading.Lock()  # so that only one thread reads a whole stack
File = Path | io.BytesIO


class Frame(NamedTuple):
    pages: tuple[int, ...]  # one for each channel
    data_offset: int | None  # set where only the first page has a header, as in ImageJ's stacks of over 4 GB


def open_tiff(file: File) -> Any:
    import tifffile

    if isinstance(file, io.BytesIO):
        file.seek(0)
    return tifffile.TiffFile(file, _multifile=False)


@contextmanager
def open_raster(file: File, frame_id: int = 0) -> Iterator[Any]:
    import rasterio

    if isinstance(file, io.BytesIO):
        file.seek(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        raster = rasterio.open(f"GTIFF_DIR:{frame_id + 1}:{file}" if frame_id else file)
    with raster:
        yield raster


def get_file_version(file: File) -> tuple[int, ...]:
    """Return a cache key that changes with the file. A buffer is its own key."""
    if isinstance(file, io.BytesIO):
        return ()
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def list_series_frames(file: File, series: Any) -> Iterator[Frame]:
    page_count = series.size // series.keyframe.size
    page_axis_count = next(i for i in range(series.ndim + 1) if math.prod(series.shape[:i]) == page_count)
    page_axes = series.axes[:page_axis_count]
    if set(page_axes) & set("XY") or series.keyframe.imagedepth > 1:
        raise ImageError(f"{file} has the axes {series.axes}, in pages that are not images. Save it as OME-TIFF")
    page_numbers = np.arange(page_count).reshape(series.shape[:page_axis_count])
    channel_axes = [axis for axis, name in enumerate(page_axes) if name in "CS"]
    channel_count = math.prod(page_numbers.shape[axis] for axis in channel_axes)
    for numbers in np.moveaxis(page_numbers, channel_axes, range(-len(channel_axes), 0)).reshape(-1, channel_count):
        if series.is_truncated:
            yield Frame(tuple(numbers.tolist()), series.dataoffset)
        elif any(series[int(number)] is None for number in numbers):
            raise ImageError(f"{file} lacks some of its planes, or they are in other files. Save it as one file")
        else:
            yield Frame(tuple(series[int(number)].index for number in numbers), None)


@functools.lru_cache(CACHED_FILE_COUNT)
def read_frame_table(file: File, _version: tuple[int, ...]) -> dict[int, Frame]:
    with open_tiff(file) as tiff:
        all_series = [x for x in tiff.series if not (x.keyframe.is_reduced or x.keyframe.is_mask)] or tiff.series[:1]
        frames = [frame for series in all_series for frame in list_series_frames(file, series)]
    if not frames:
        raise ValueError("it has no page")
    return {frame.pages[0]: frame for frame in sorted(frames)}


def list_frames(file: File) -> dict[int, Frame]:
    """Return the frames by id, without thumbnails, overviews and masks."""
    return read_frame_table(file, get_file_version(file))


def get_frame(file: File, page: int) -> Frame:
    """Return the frame that has `page` among its pages."""
    frames = list_frames(file)
    return frames.get(page) or next((x for x in frames.values() if page in x.pages), Frame((page,), None))


def get_header(tiff: Any, frame: Frame) -> Any:
    """Return the TiffPage that has the frame's tags."""
    return tiff.pages[0 if frame.data_offset else frame.pages[0]].aspage()


def read_bands(file: File, tiff: Any, frame: Frame) -> list[np.ndarray]:
    """Return each band's stored values (H, W)."""
    header = get_header(tiff, frame)
    check_pixel_count(file, header.imagewidth, header.imagelength)
    bands = []
    for page in frame.pages:
        if frame.data_offset:
            offset = frame.data_offset + page * header.nbytes
            values = tiff.filehandle.read_array(tiff.byteorder + header.dtype.char, header.size, offset)
        else:
            values = tiff.pages[page].asarray()
        planes = values.reshape(header.shaped)[:, 0]  # (separate bands, H, W, interleaved bands)
        bands += [plane[..., index] for plane in planes for index in range(plane.shape[2])]
    return bands


def find_alpha_bands(header: Any) -> list[int]:
    """Return the numbers, from 1, of the bands that the file declares to be alpha."""
    first = header.samplesperpixel - len(header.extrasamples) + 1
    return [number for number, kind in enumerate(header.extrasamples, first) if kind in ALPHA_SAMPLES]


def count_bands(header: Any, frame: Frame) -> int:
    return header.samplesperpixel * len(frame.pages)


def select_bands(file: File, header: Any, frame: Frame, requested: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the numbers of the bands that serve as red, green and blue, or of the one band of a gray image."""
    band_count = count_bands(header, frame)
    if requested and max(requested) > band_count:
        raise ImageError(f"{file} has {band_count} bands, and --bands has {max(requested)}. Change --bands")
    if requested:
        return requested
    numbers = [number for number in range(1, band_count + 1) if number not in find_alpha_bands(header)]
    return (*numbers, numbers[0]) if len(numbers) == 2 else tuple(numbers[:3])


def list_data_bands(header: Any, frame: Frame, selected: tuple[int, ...]) -> list[int]:
    """Return the numbers of the bands that are not alpha, unless `selected`. CMYK's are colors, and not bands."""
    alpha = set(find_alpha_bands(header)) - set(selected)
    numbers = [number for number in range(1, count_bands(header, frame) + 1) if number not in alpha]
    return list(selected) if header.photometric == CMYK else numbers


def count_data_bands(file: File, page: int, requested: tuple[int, ...] | None) -> int:
    frame = get_frame(file, page)
    with open_tiff(file) as tiff:
        header = get_header(tiff, frame)
        return len(list_data_bands(header, frame, select_bands(file, header, frame, requested)))


def orient_band(band: np.ndarray, orientation: int) -> np.ndarray:
    return band if orientation == 1 else np.array(apply_orientation(Image.fromarray(band.astype("f4")), orientation))


def stack_bands(bands: list[np.ndarray], numbers: tuple[int, ...]) -> np.ndarray:
    return bands[numbers[0] - 1] if len(numbers) == 1 else np.stack([bands[number - 1] for number in numbers], 2)


@functools.lru_cache(CACHED_FILE_COUNT)
def read_stack_range(
    file: File, _version: tuple[int, ...], dtype: np.dtype, requested: tuple[int, ...] | None
) -> tuple[float, float]:
    """Return the smallest range that covers the range of every frame of `dtype` that is not constant."""
    ranges = []
    with open_tiff(file) as tiff:
        for frame in list_frames(file).values():
            header = get_header(tiff, frame)
            if header.dtype == dtype:
                numbers = select_bands(file, header, frame, requested)
                ranges.append(compute_value_range(stack_bands(read_bands(file, tiff, frame), numbers)))
    lows, highs = zip(*([(low, high) for low, high in ranges if low < high] or [(0, 0)]))
    return min(lows), max(highs)


def find_stack_range(file: File, tiff: Any, dtype: np.dtype, requested: tuple[int, ...] | None) -> Any:
    """Return the (low, high) that the file's frames share, or None for an image that has its own."""
    if len(list_frames(file)) > 1:
        with STACK_RANGE_LOCK:
            return read_stack_range(file, get_file_version(file), dtype, requested)
    return tiff.shaped_metadata[0].get(VALUE_RANGE_KEY) if tiff.shaped_metadata and not requested else None


def is_georeferenced(header: Any) -> bool:
    return any(code in header.tags for code in GEOREFERENCE_TAGS)


def read_valid_pixels(file: File, header: Any, bands: list[np.ndarray], used: tuple[int, ...]) -> np.ndarray | None:
    """Return bool (H, W), False where a GeoTIFF has no data, or None if it has data everywhere."""
    if not is_georeferenced(header) and NO_DATA_TAG not in header.tags:
        return None
    with open_raster(file, header.index) as raster:
        # Alpha is applied below: GDAL takes a fourth band for alpha even where it is used as data.
        has_gdal_alpha = any(flag.name == "alpha" for flag in raster.mask_flag_enums[0])
        is_valid = np.ones(bands[0].shape, bool) if has_gdal_alpha else raster.dataset_mask() > 0
    for number in set(find_alpha_bands(header)) - set(used):
        is_valid &= bands[number - 1] > 0
    return None if is_valid.all() else is_valid


def convert_to_uint8(file: File, header: Any, bands: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Return the colors, (H, W) or (H, W, 3), of a frame of at most 8 bits. `values` are its selected bands."""
    if header.photometric == PALETTE:
        return (header.colormap.T >> 8).astype(np.uint8)[values.astype(np.uint8)]
    if header.photometric == CMYK:
        return np.array(Image.merge("CMYK", [Image.fromarray(band) for band in bands[:4]]).convert("RGB"))
    is_jpeg = header.photometric == YCBCR and header.compression.name.endswith("JPEG")  # which is decoded to RGB
    if header.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) and not is_jpeg:
        raise ImageError(f"{file} has the color space {header.photometric.name}. Save it as RGB")
    pixels = values.astype(np.uint8) * np.uint8(255 // (2**header.bitspersample - 1))
    return 255 - pixels if header.photometric == WHITE_IS_ZERO else pixels


def read_frame(file: File, page: int, requested_bands: tuple[int, ...] | None = None) -> Image.Image:
    """Return an upright RGB image, with ALL_BANDS and VALID_PIXELS in its `info` where they apply."""
    frame = get_frame(file, page)
    with open_tiff(file) as tiff:
        header = get_header(tiff, frame)
        numbers = select_bands(file, header, frame, requested_bands)
        bands = read_bands(file, tiff, frame)
        values = stack_bands(bands, numbers)
        if values.dtype in (np.uint8, bool):
            pixels = convert_to_uint8(file, header, bands, values)
        else:
            pixels = scale_to_uint8(values, find_stack_range(file, tiff, header.dtype, requested_bands))
        is_valid = read_valid_pixels(file, header, bands, numbers)
        orientation = header.tags.valueof("Orientation", 1)
        data_bands = [orient_band(bands[number - 1], orientation) for number in list_data_bands(header, frame, numbers)]
        no_data = header.nodata if NO_DATA_TAG in header.tags else None
    image = apply_orientation(Image.fromarray(pixels), orientation).convert("RGB")
    attach_bands(image, data_bands, no_data)
    if is_valid is not None:
        image.info[VALID_PIXELS] = np.array(apply_orientation(Image.fromarray(is_valid), orientation))
    return image


def read_mask_frame(file: File, page: int) -> Image.Image:
    """Return a mask's stored values, whatever the file's white is. No-data pixels are as in `read_frame`."""
    frame = get_frame(file, page)
    with open_tiff(file) as tiff:
        header = get_header(tiff, frame)
        bands = read_bands(file, tiff, frame)
        is_color = header.photometric in (RGB, YCBCR) and header.dtype == np.uint8
        if not is_color and len(bands) - len(find_alpha_bands(header)) > 1:
            raise ImageError(f"{file} has {len(bands)} bands, and a mask has one. Save its labels as one band")
        values = np.stack(bands[:4], 2) if is_color else bands[0]
        # Tools set a no-data value of 0 on masks whose background is 0, so 0 stays a label.
        has_zero_no_data = NO_DATA_TAG in header.tags and header.nodata == 0
        is_valid = None if has_zero_no_data or is_color else read_valid_pixels(file, header, bands, (1,))
        colormap = header.colormap if header.photometric == PALETTE and values.dtype == np.uint8 else None
        orientation = header.tags.valueof("Orientation", 1)
    if is_valid is not None:  # a value that is in use, so that the no-data value is not taken for a class
        values = np.where(is_valid, values, values[is_valid].min() if is_valid.any() else values.dtype.type(0))
    if values.dtype.kind in "iu" and values.dtype not in (np.uint8, np.uint16):
        if not np.array_equal(values, values.astype(np.int32)):
            raise ImageError(f"{file} holds the label {values.max()}, which is past 32 bits. Number its labels anew")
        values = values.astype(np.int32)
    mask = Image.fromarray(values.astype(np.float32) if values.dtype.kind == "f" else values)
    if colormap is not None:
        mask.putpalette((colormap.T >> 8).astype(np.uint8).tobytes())
    mask = apply_orientation(mask, orientation)
    if is_valid is not None:
        mask.info[VALID_PIXELS] = np.array(apply_orientation(Image.fromarray(is_valid), orientation))
    return mask


def read_frame_size(file: File, page: int) -> tuple[int, int, int]:
    """Return the stored width and height, and the orientation."""
    with open_tiff(file) as tiff:
        header = get_header(tiff, get_frame(file, page))
        check_pixel_count(file, header.imagewidth, header.imagelength)
        return header.imagewidth, header.imagelength, header.tags.valueof("Orientation", 1)


def describe_unused_bands(file: File, requested: tuple[int, ...] | None) -> str | None:
    """Return a sentence that names the bands in use, if the file has others."""
    frame = next(iter(list_frames(file).values()))
    with open_tiff(file) as tiff:
        header = get_header(tiff, frame)
        if count_bands(header, frame) <= 3 or header.photometric == CMYK:
            return None
        used = ",".join(map(str, select_bands(file, header, frame, requested)))
        description = (
            f"{file} has {count_bands(header, frame)} bands. {used} serve as red, green and blue; see --bands."
        )
        if count_bands(header, frame) > MAX_BAND_COUNT:
            return f"{description} The others are not used, since the limit is {MAX_BAND_COUNT}."
        return f"{description} A new pixel head, or an encoder that trains, takes them all."


def copy_frame(file: File, page: int) -> bytes:
    """Return a TIFF of one frame's stored values, which `read_frame` reads with the same contrast."""
    import tifffile

    frame = get_frame(file, page)
    buffer = io.BytesIO()
    with open_tiff(file) as tiff:
        header = get_header(tiff, frame)
        bands = read_bands(file, tiff, frame)
        options = {"photometric": RGB if header.photometric == YCBCR else header.photometric}
        if len(bands) > 1:
            options["planarconfig"] = "separate"
        if header.extrasamples and len(frame.pages) == 1:
            options["extrasamples"] = header.extrasamples
        if header.photometric == PALETTE:
            options["colormap"] = header.colormap
        if header.dtype not in (np.uint8, bool):
            options["metadata"] = {VALUE_RANGE_KEY: find_stack_range(file, tiff, header.dtype, None)}
        orientation = ("Orientation", "H", 1, int(header.tags.valueof("Orientation", 1)))
    values = np.stack(bands) if len(bands) > 1 else bands[0]
    tifffile.imwrite(buffer, values, compression="zlib", extratags=[orientation], **options)
    return buffer.getvalue()
