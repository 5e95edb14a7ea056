"""Cropping, resizing and batching a stream of images. It needs no weights, so it can run in DataLoader workers.

Shapes: B batch, C channels, H W pixels.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from .bands import count_bands, crop_image
from .files import prefetch
from .network import Resizer, get_max_batch_size
from .tiles import Tile, choose_panorama_tile, split_into_tiles

CPU_WINDOW_LENGTH = 128  # consecutive images, among which batches are formed
GPU_WINDOW_LENGTH = 512
FREE_PIXELS = 2**18  # of each image, which do not count toward the next limit
MAX_WINDOW_PIXELS = 2**24
IndexedImage = tuple[int, Image.Image]


class Pass(NamedTuple):
    """One run of the network over an image, for the classes that share a scale."""

    order: int  # among the image's passes; later ones overlay earlier ones
    tile: int | None
    zoom: float
    with_base: bool
    group_indices: tuple[int, ...]


class Crop(NamedTuple):
    """One input of the network: a whole image, or a tile of it."""

    image_index: int
    image_size: tuple[int, int]
    crop_count: int  # of that image, over all passes
    pass_: Pass
    tile: Tile


class Batch(NamedTuple):
    crops: list[Crop]  # of one pass, sorted by size
    resized: np.ndarray  # (B, H, W, C)
    resized_detail: np.ndarray | None  # the same crops at their detail size, if they have one


def take_window(images: Iterator[IndexedImage], length: int) -> Iterator[IndexedImage]:
    """Yield the next `length` of `images`, or fewer where they are large."""
    pixel_count = 0
    for index, image in islice(images, length):
        yield index, image
        pixel_count += max(0, image.width * image.height * (count_bands(image) or 1) - FREE_PIXELS)
        if pixel_count >= MAX_WINDOW_PIXELS:
            return


class Batcher(NamedTuple):
    """What determines a model's inputs. `Segmenter.build_batcher` makes one."""

    resizer: Resizer
    device: torch.device
    keeps_base: bool
    group_scales: list[tuple[int | None, float]]  # each class group's tile and zoom
    group_has_head: list[bool]
    tile: int | None = None  # for the classes that have no tile size of their own
    with_probabilities: bool = False  # which are so large that images go one at a time

    def list_passes(self, image_size: tuple[int, int]) -> list[Pass]:
        """The base classes come first. They share the pass of the first group that has no tile size of its own."""
        assert self.resizer.size
        tile = self.tile or choose_panorama_tile(image_size, self.resizer.size)
        base_scale = tile, next((zoom for group_tile, zoom in self.group_scales if group_tile in (None, tile)), 1)
        indices_by_scale: dict[tuple[int | None, float], list[int]] = defaultdict(list, {base_scale: []})
        for index, (group_tile, zoom) in enumerate(self.group_scales):
            indices_by_scale[group_tile or tile, zoom].append(index)
        passes = [
            Pass(order, *scale, self.keeps_base and scale == base_scale, tuple(indices))
            for order, (scale, indices) in enumerate(indices_by_scale.items())
        ]
        return [pass_ for pass_ in passes if pass_.with_base or pass_.group_indices] or passes

    def compute_sizes(self, pass_: Pass, size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int] | None]:
        """Return the input size of a crop of `size`, and its detail size, which only a group without a head needs."""
        resizer = self.resizer._replace(scale=pass_.zoom)
        needs_detail = not all(self.group_has_head[index] for index in pass_.group_indices)
        return resizer.compute_size(*size), resizer.compute_detail_size(*size) if needs_detail else None

    def list_crops(self, image_index: int, size: tuple[int, int]) -> list[Crop]:
        pairs = [(pass_, tile) for pass_ in self.list_passes(size) for tile in split_into_tiles(size, pass_.tile)]
        return [Crop(image_index, size, len(pairs), pass_, tile) for pass_, tile in pairs]

    def get_batch_key(self, crop: Crop) -> tuple:
        return crop.pass_, self.compute_sizes(crop.pass_, crop.tile.box.size)

    def get_batch_size(self, crop: Crop) -> int:
        if self.device.type == "cpu" and any(self.group_has_head[index] for index in crop.pass_.group_indices):
            return 1  # one image's full-size maps already fill the CPU's cache
        input_size, _ = self.compute_sizes(crop.pass_, crop.tile.box.size)
        return get_max_batch_size(self.device, input_size)

    def group_crops(self, images: Iterable[IndexedImage]) -> Iterator[list[tuple[Crop, Image.Image]]]:
        """Yield each batch's crops with their images: as soon as it is full, or else after the last image."""
        groups = defaultdict(list)
        for index, image in images:
            for crop in self.list_crops(index, image.size):
                key = self.get_batch_key(crop)
                groups[key].append((crop, image))
                if len(groups[key]) == self.get_batch_size(crop):
                    yield groups.pop(key)
        yield from groups.values()

    def build_batch(self, pairs: list[tuple[Crop, Image.Image]]) -> Batch:
        pairs = sorted(pairs, key=lambda pair: pair[0].tile.box.size)
        crops = [crop for crop, _ in pairs]
        input_size, detail_size = self.compute_sizes(crops[0].pass_, crops[0].tile.box.size)
        cropped = [crop_image(image, crop.tile.box) if crop.pass_.tile else image for crop, image in pairs]
        resized = np.stack([self.resizer.resize(image, input_size) for image in cropped])
        detail = np.stack([self.resizer.resize(image, detail_size) for image in cropped]) if detail_size else None
        return Batch(crops, resized, detail)

    def iterate_batches(self, images: Iterable[IndexedImage], thread_count: int = 0) -> Iterator[Batch]:
        """Yield all crops of `images`, in batches that `thread_count` threads resize ahead."""
        length = CPU_WINDOW_LENGTH if self.device.type == "cpu" else GPU_WINDOW_LENGTH
        remaining = iter(images)
        for first in remaining:
            window = take_window(chain([first], remaining), 1 if self.with_probabilities else length)
            yield from prefetch(self.build_batch, self.group_crops(window), thread_count)
