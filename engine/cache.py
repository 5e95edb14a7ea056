"""The feature cache: a frozen encoder sees each flip of an image once.

A file's name is a digest of all that its features depend on. It holds one raw (h, w, C) map and then its CRC-32.
Shapes: B batch, C channels, H W pixels, h w grid.
"""

import math
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from data import SegmentationDataset, stack_padded
from models.segmenter.files import CORES, compute_digest, group_into_batches, open_atomic, prefetch
from models.segmenter.layers import stack_edge_padded
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.network import EncoderDecoder, get_max_batch_size, to_device

VERSION = 4  # increment it when preprocessing or the encoder's arithmetic changes
CHECKSUM_BYTES = 4
RESERVED_DISK_BYTES = 2**30  # left free for checkpoints
MAX_MAPPED_FILES = 2**13  # preloaded on a CPU, where each also keeps its labels in memory


@dataclass(eq=False, kw_only=True)
class FeatureDataset(SegmentationDataset):
    """Items are an image's cached features (C, h, w) and its labels."""

    paths: list[Path]
    shapes: list[tuple[int, int, int]]  # (h, w, C)
    dtype: torch.dtype
    preloaded: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # all the items, on the model's device
    is_encoded = True

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self.preloaded:
            return self.preloaded[index]
        shape = self.shapes[index]
        features = torch.from_file(str(self.paths[index]), size=math.prod(shape), dtype=self.dtype)
        return features.view(shape).permute(2, 0, 1), self.load_labels(index)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, list[tuple[int, ...]]]:
        features, labels = zip(*items)
        return stack_edge_padded(features), stack_padded(labels, IGNORE_INDEX).long(), [tuple(x.shape) for x in labels]

    def count_bytes(self, index: int) -> int:
        return math.prod(self.shapes[index]) * self.dtype.itemsize

    def has_valid_file(self, index: int) -> bool:
        if not self.paths[index].exists():
            return False
        content = memoryview(self.paths[index].read_bytes())
        payload = content[:-CHECKSUM_BYTES]
        return len(payload) == self.count_bytes(index) and compute_checksum(payload) == content[-CHECKSUM_BYTES:]

    def write_file(self, index: int, features: Tensor) -> None:
        payload = features.permute(1, 2, 0).contiguous().view(torch.uint8).flatten().numpy().data
        with open_atomic(self.paths[index]) as file:
            file.writelines([payload, compute_checksum(payload)])

    def preload(self, device: torch.device) -> None:
        """Keep all items on `device` if they fit: in half of a GPU's free memory, or as memory-mapped files."""
        indices = range(len(self))
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            label_sizes = (self.get_input_size(i) if self.resize_labels else self.get_sample(i).size for i in indices)
            fits = sum(map(self.count_bytes, indices)) + sum(map(math.prod, label_sizes)) < free_bytes / 2
        else:
            fits = len(self) <= MAX_MAPPED_FILES and self.resize_labels
        if fits:
            items = prefetch(self.__getitem__, indices, CORES)
            self.preloaded = [(features.to(device), labels.to(device)) for features, labels in items]


def compute_checksum(payload: memoryview) -> bytes:
    return zlib.crc32(payload).to_bytes(CHECKSUM_BYTES, "little")


def get_loader_options(dataset: SegmentationDataset, device: torch.device, worker_count: int) -> dict[str, Any]:
    """Return DataLoader's keywords. Features that are already on the device need no workers and no pinning."""
    if isinstance(dataset, FeatureDataset) and dataset.preloaded:
        return {}
    return {"num_workers": worker_count, "pin_memory": device.type == "cuda"}


def group_by_input_size(dataset: SegmentationDataset, indices: Iterable[int], device: torch.device) -> list[list[int]]:
    """Split `indices` into batches that stack without padding."""
    get_size = dataset.get_input_size
    return group_into_batches(indices, get_size, lambda index: get_max_batch_size(device, get_size(index)))


def collate_unpadded(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, list[Tensor]]:
    """Stack inputs of one size. Their labels may differ in size, and stay a list."""
    inputs, labels = zip(*items)
    if inputs[0].is_contiguous():
        return torch.stack(inputs), list(labels)
    channels_last = torch.stack([x.movedim(0, -1) for x in inputs])  # the layout of cached maps
    return channels_last.movedim(-1, 1), list(labels)


@torch.no_grad()
def iterate_feature_maps(
    model: EncoderDecoder, dataset: SegmentationDataset, batches: list[list[int]], worker_count: int
) -> Iterator[tuple[list[int], list[Tensor], list[Tensor]]]:
    """Yield the indices, feature maps (B, C, h, w) and labels of each batch, whose inputs must have one size."""
    options = get_loader_options(dataset, model.device, worker_count)
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate_unpadded, **options)
    for indices, (inputs, labels) in zip(batches, loader):
        inputs = to_device(inputs, model.device)
        yield indices, [inputs] if dataset.is_encoded else model.encode(inputs), labels


def describe_cache(model: EncoderDecoder, dataset: SegmentationDataset, directory: Path) -> FeatureDataset:
    """Return `dataset` with the path and shape of each item's features. No file is read or written."""
    stride = model.encoder.strides[-1]
    paths = []
    shapes = []
    for index in range(len(dataset)):
        axes = dataset.get_flip_axes(index)
        flips = (1 in axes, 0 in axes)  # horizontal, vertical
        image_digest = dataset.get_sample(index).file_digest
        digest = compute_digest(VERSION, image_digest, flips, model.size, model.precision, model.encoder_id)
        paths.append(directory / digest)
        width, height = dataset.get_input_size(index)
        shapes.append((height // stride, width // stride, model.encoder.channels[-1]))
    return FeatureDataset(**vars(dataset), paths=paths, shapes=shapes, dtype=model.dtype)


def cache_features(
    model: EncoderDecoder, dataset: SegmentationDataset, cache: str | Path, worker_count: int = 0
) -> SegmentationDataset:
    """Return `dataset` with cached features in place of its images, after encoding those that `cache` lacks.

    It is returned unchanged if the encoder trains, if it gives a pyramid, which is too large, or if the disk is full.
    """
    if not model.frozen or len(model.encoder.channels) > 1:
        return dataset
    directory = Path(cache, f"{model.enc}-{model.size}-{model.precision}")
    features = describe_cache(model, dataset, directory)
    checks = prefetch(features.has_valid_file, range(len(dataset)), CORES)
    progress = tqdm(checks, "checking the cache", len(dataset), leave=False, delay=2)
    missing = [index for index, is_valid in enumerate(progress) if not is_valid]
    if missing:
        directory.mkdir(parents=True, exist_ok=True)
        needed_bytes = sum(map(features.count_bytes, missing))
        free_bytes = shutil.disk_usage(directory).free
        if needed_bytes + RESERVED_DISK_BYTES > free_bytes:
            print(
                f"The feature cache needs {needed_bytes / 1e9:.1f} GB and {RESERVED_DISK_BYTES / 1e9:.1f} GB to spare, "
                f"and {cache} has {free_bytes / 1e9:.1f} GB free. Continuing without it, which is far slower; "
                "--cache DIR puts it on another disk."
            )
            return dataset
        index_batches = group_by_input_size(dataset, missing, model.device)
        batches = iterate_feature_maps(model, dataset, index_batches, worker_count)
        encoded = (pair for indices, [maps], _ in batches for pair in zip(indices, maps.cpu()))
        writes = prefetch(lambda pair: features.write_file(*pair), encoded, worker_count)
        list(tqdm(writes, "encoding", len(missing), unit="image"))
    features.preload(model.device)
    return features
