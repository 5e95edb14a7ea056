"""The images that label.py offers: the user's files, and the copies of the painted ones in its directory."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from models.segmenter.class_names import casefold_path
from models.segmenter.files import InputError, compute_digest, compute_pixel_digest
from models.segmenter.images import Bands, is_tiff, list_pages, read_image, translate_image_errors
from models.segmenter.tiff import copy_frame, get_file_version

from ..drawing import reduce_image
from ..files import image_files
from ..photos.input_files import InputFiles, list_page_names

IMAGE_CACHE_SIZE = 8
DIGEST_CACHE_SIZE = 4096
THUMBNAIL_CACHE_SIZE = 256
THUMBNAIL_SIZE = (224, 160)
FileKey = tuple[Path, int | None, tuple[int, ...]]  # a path, a page, and a version that changes with the file


@dataclass(eq=False)
class Entry:
    """An image, or one page of a TIFF."""

    name: str  # its path under images/ and masks/, without a suffix
    source: tuple[Path, int] | None = None  # the user's file and page
    copy: Path | None = None  # in images/, once it is painted

    def has_copy(self) -> bool:
        return bool(self.copy and self.copy.exists())

    def get_file_key(self) -> FileKey:
        path, page = self.source if self.source and not self.has_copy() else (self.copy, None)
        if not path:
            raise FileNotFoundError(f"{self.name} has no file")
        with translate_image_errors(path):
            return path, page, get_file_version(path)


def encode_lossless_copy(path: Path, page: int | None) -> tuple[str, bytes]:
    """Return a suffix and the content: the file itself or, of several pages, only `page`."""
    if len(list_pages(path)) == 1:
        return path.suffix, path.read_bytes()
    return ".tif", copy_frame(path, page or 0)


class ImageCatalog:
    """`entries` has the painted images, wherever they came from, and then the others."""

    def __init__(self, copy_directory: Path, images: InputFiles, bands: Bands | None = None) -> None:
        self.bands = bands
        self.decode = functools.lru_cache(IMAGE_CACHE_SIZE)(lambda key: read_image(key[0], key[1], bands))
        self.digest = functools.lru_cache(DIGEST_CACHE_SIZE)(lambda key: compute_pixel_digest(self.decode(key)))
        self.shrink = functools.lru_cache(THUMBNAIL_CACHE_SIZE)(
            lambda key: ImageOps.contain(reduce_image(read_image(key[0], key[1], bands)), THUMBNAIL_SIZE)
        )
        copies = image_files(copy_directory)
        self.entries = [Entry(x.relative_to(copy_directory).with_suffix("").as_posix(), copy=x) for x in copies]
        self.reserved_names = {casefold_path(entry.name) for entry in self.entries}
        by_name = {entry.name: entry for entry in self.entries}
        by_content = {compute_digest(entry.copy): entry for entry in self.entries}
        copy_sizes = {path.stat().st_size for path in copies}
        for path in map(Path, images.paths):
            if path.resolve().is_relative_to(copy_directory.resolve()):
                continue
            try:
                for page, [name, *_] in list_page_names(path, images.list_output_names(path)).items():
                    painted = by_content.get(compute_digest(path)) if path.stat().st_size in copy_sizes else None
                    if not painted and name in by_name and is_tiff(path):
                        page_digest = compute_pixel_digest(read_image(path, page, bands))
                        painted = by_name[name] if self.get_digest(by_name[name]) == page_digest else None
                    if painted:
                        painted.source = path, page
                    else:
                        self.entries.append(Entry(self.reserve_name(name), (path, page)))
            except OSError as error:
                print(f"Excluded: {error}")
        if not self.entries:
            raise InputError("none of the images can be read.")

    def reserve_name(self, requested: str) -> str:
        candidates = itertools.chain([requested], (f"{requested}-{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if casefold_path(name) not in self.reserved_names)
        self.reserved_names.add(casefold_path(name))
        return name

    def load_image(self, entry: Entry) -> Image.Image:
        return self.decode(entry.get_file_key())

    def load_thumbnail(self, entry: Entry) -> Image.Image:
        return self.shrink(entry.get_file_key())

    def get_digest(self, entry: Entry) -> str:
        """Return the digest of its pixels, which its copy shares."""
        return self.digest(entry.get_file_key())

    def find_entry(self, name: str, digest: str) -> Entry:
        """Return the image that has these pixels, under `name` or among the painted ones."""
        named = [entry for entry in self.entries if entry.name == name]
        for entry in [*named, *(entry for entry in self.entries if entry.has_copy())]:
            try:
                if self.get_digest(entry) == digest:
                    return entry
            except OSError:
                continue
        raise InputError(f"The photo “{name}” has been deleted or replaced since you painted it")
