"""Reading an image as a viewer shows it: EXIF-transposed, in 8-bit RGB."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .files import GEOREFERENCE_TAGS, NO_DATA_TAG, SOURCE_NAME, ImageError, check_pixel_count

TIFF_SUFFIXES = (".tif", ".tiff")
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # other formats' further frames are previews, layers or pages
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN_TIFF_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB")
WEBP_COMPRESSION = 50001
GEOTIFF_TAGS = (*GEOREFERENCE_TAGS, NO_DATA_TAG)
Tag = ExifTags.Base
File = Path | io.BytesIO
Bands = tuple[int, ...]  # those of a TIFF that serve as red, green and blue, from 1


@contextmanager
def translate_image_errors(file: File) -> Iterator[None]:
    """Convert any decoder's exception to an OSError that names `file`."""
    decoder_errors = (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, RuntimeError, struct.error)
    try:
        yield
    except ImageError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{file} is missing") from error
    except PermissionError as error:
        raise ImageError(f"{file} cannot be read ({error.strerror}). Change its permissions") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{file} is past Pillow's limit. Raise PIL.Image.MAX_IMAGE_PIXELS ({error})") from error
    except decoder_errors as error:
        raise ImageError(f"{file} cannot be read as an image ({error}). Save it again, as JPEG or PNG") from error


def is_tiff(file: File) -> bool:
    return isinstance(file, Path) and file.suffix.lower() in TIFF_SUFFIXES


def import_tiff() -> Any:
    from . import tiff  # other formats never need it

    return tiff


def is_plain_tiff(image: Any) -> bool:
    """Return whether Pillow reads all that the TIFF states: one 8-bit image, with no further band and no map."""
    tags = image.tag_v2
    return (
        not image.is_animated
        and image.mode in PLAIN_TIFF_MODES
        and set(tags.get(Tag.BitsPerSample, [1])) <= {1, 8}
        and set(tags.get(Tag.SampleFormat, [1])) == {1}  # unsigned
        and tags.get(Tag.SamplesPerPixel, 1) == len(image.getbands())
        and tags.get(Tag.PhotometricInterpretation) != 0  # white is zero, which Pillow inverts
        and tags.get(Tag.Compression) != WEBP_COMPRESSION
        and not any(code in tags for code in GEOTIFF_TAGS)
        and not re.search(r'\nimages=(?!1\b)|"truncated": true', str(tags.get(Tag.ImageDescription)))
    )


def is_plain_image(file: File) -> bool:
    """Return False for a TIFF that needs tifffile, whatever its suffix."""
    with translate_image_errors(file):
        if isinstance(file, Path):
            with file.open("rb") as stream:
                signature = stream.read(4)
        else:
            signature = file.getvalue()[:4]
        if signature not in TIFF_SIGNATURES:
            return True
        with suppress(OSError, ValueError), Image.open(file) as image:
            return is_plain_tiff(image)
    return False


def list_pages(file: File) -> list[int]:
    """Return the ids of a TIFF's frames. Any other file has the id 0."""
    if is_plain_image(file):
        return [0]
    with translate_image_errors(file):
        return list(import_tiff().list_frames(file))


def get_only_page(file: File) -> int:
    page_ids = list_pages(file)
    if len(page_ids) > 1:
        raise ImageError(f"{file} has {len(page_ids)} pages, expected one. Save each page as a file")
    return page_ids[0]


@contextmanager
def open_plain_image(file: File) -> Iterator[Image.Image]:
    with Image.open(file) as image:
        if image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
            raise ImageError(f"{file} is an animation. Save each frame as a file")
        check_pixel_count(file, *image.size)
        yield image


def has_deep_color(image: Any) -> bool:
    """Return whether Pillow would keep only the high byte of a PNG or PPM that it has not loaded yet."""
    if image.format not in ("PNG", "PPM") or image.mode[0] in "IF" or not image.tile:
        return False
    decoder_arguments = image.tile[0][3]
    if image.format == "PPM":
        return isinstance(decoder_arguments[-1], int) and decoder_arguments[-1] > 255
    return ";16" in decoder_arguments


def convert_to_upright_rgb(image: Any) -> Image.Image:
    if image.mode[0] in "IF" or has_deep_color(image):
        from .contrast import read_deep_color, scale_to_uint8  # 8-bit images never need it

        if has_deep_color(image):
            return read_deep_color(image)
        image = Image.fromarray(scale_to_uint8(np.array(ImageOps.exif_transpose(image))))
    image.load()
    if image.getexif().get(Tag.Orientation, 1) != 1:  # each step would copy the image, needed or not
        image = ImageOps.exif_transpose(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(file: File, page: int | None = None, bands: Bands | None = None) -> Image.Image:
    """Without `page`, the file must hold one image. `bands` applies only to a TIFF."""
    image = None
    with translate_image_errors(file):
        if is_plain_image(file):
            with open_plain_image(file) as opened:
                image = None if bands and opened.format == "TIFF" else convert_to_upright_rgb(opened)
        image = image or import_tiff().read_frame(file, get_only_page(file) if page is None else page, bands)
    image.info[SOURCE_NAME] = str(file)
    return image


def read_stored_size(file: File, page: int | None = None) -> tuple[int, int, int]:
    """Return the width and height before any rotation, and the EXIF orientation."""
    with translate_image_errors(file):
        if not is_plain_image(file):
            return import_tiff().read_frame_size(file, get_only_page(file) if page is None else page)
        with open_plain_image(file) as image:
            tags: Any = getattr(image, "tag_v2", None)  # Pillow reports a TIFF's size after rotation
            width, height = (tags[Tag.ImageWidth], tags[Tag.ImageLength]) if tags else image.size
            return width, height, image.getexif().get(Tag.Orientation, 1)


def read_image_size(file: File, page: int | None = None) -> tuple[int, int]:
    """Return the upright width and height, from the header alone."""
    width, height, orientation = read_stored_size(file, page)
    return (height, width) if orientation in TRANSPOSING_ORIENTATIONS else (width, height)


def print_unused_bands(paths: Iterable[Path], bands: Bands | None) -> None:
    """Describe the first TIFF among `paths`, since a job's are mostly alike."""
    for path in islice(filter(is_tiff, paths), 1):
        with suppress(OSError), translate_image_errors(path):
            if not is_plain_image(path) and (description := import_tiff().describe_unused_bands(path, bands)):
                print(description)
