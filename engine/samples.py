"""Labeled images, and datasets of them."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from models.segmenter.files import compute_digest, compute_pixel_digest
from models.segmenter.images import Bands, File, read_image, read_image_size, translate_image_errors
from models.segmenter.masks import read_mask

from .files import read_json


class EmbeddedImage(io.BytesIO):
    """The image that a labelme file embeds."""

    def __init__(self, path: Path) -> None:
        with translate_image_errors(path):
            super().__init__(base64.b64decode(read_json(path)["imageData"]))
        self.path = path

    def __str__(self) -> str:
        return str(self.path)


def get_image_file(path: Path) -> File:
    return EmbeddedImage(path) if path.suffix.lower() == ".json" else path


@dataclass(frozen=True)
class Sample:
    id: str
    image_path: Path
    mask_path: Path
    read: Callable[[Path], np.ndarray] = field(default=read_mask, compare=False)
    page: int | None = None  # of a TIFF that has several
    is_prediction: bool = False  # predict.py wrote its labels, and nobody has changed them
    read_instance_ids: Callable[[Path], np.ndarray] | None = field(default=None, compare=False)
    bands: Bands | None = None  # the default of `load_image`

    def __hash__(self) -> int:
        return hash(self.id)  # hashing the paths is several times slower

    def load_image(self, bands: Bands | None = None) -> Image.Image:
        return read_image(get_image_file(self.image_path), self.page, bands or self.bands)

    def load_labels(self) -> np.ndarray:
        """Class ids, uint8 (H, W)."""
        return self.read(self.mask_path)

    def load_instance_ids(self) -> np.ndarray | None:
        """Return (H, W), with an id for each drawn object, or None if the label format has no instances."""
        return self.read_instance_ids(self.mask_path) if self.read_instance_ids else None

    @cached_property
    def size(self) -> tuple[int, int]:
        return read_image_size(get_image_file(self.image_path), self.page)

    @cached_property
    def file_digest(self) -> str:
        return compute_digest(self.image_path, *filter(None, (self.page, self.bands)))

    @cached_property
    def pixel_digest(self) -> str:
        return compute_pixel_digest(self.load_image())

    def set_cached_properties(self, size: tuple[int, int], file_digest: str, pixel_digest: str | None) -> None:
        """Set the values that an earlier run has stored, so that the image file need not be opened."""
        vars(self).update(size=size, file_digest=file_digest)
        if pixel_digest:
            vars(self).update(pixel_digest=pixel_digest)


@dataclass
class Dataset:
    variant: str
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    folds: list[list[str]] = field(default_factory=list)  # each one's novel classes
    fixed_split: bool = False  # its authors chose the validation images, and users cannot change them
    is_official: bool = False  # it has the size of the benchmark itself
    one_mask_file: bool = False  # a split's masks are all in one file, so their statistics can be cached
    queries_per_run: int | None = None  # where a few-shot run scores only a part of the validation list

    def get_image_digest(self, sample: Sample) -> str:
        """Digest the pixels or, in a large benchmark, only the file."""
        return sample.file_digest if self.is_official else sample.pixel_digest
