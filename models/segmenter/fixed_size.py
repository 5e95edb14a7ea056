"""A whole prediction as one module, for images of one size: resizing, tiling, the network and the argmax.

Shapes: B batch, T tiles, H W pixels.
"""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..pixel_head import normalize_bands
from .batching import Batcher, Pass
from .compositing import composite_labels
from .forward import compute_score_maps
from .model import Segmenter
from .network import Resizer, normalize_images
from .stitching import merge_passes
from .tiles import split_into_tiles

CHUNK_ROWS = 1024


def build_resize_matrix(old_size: int, new_size: int, kernel: Image.Resampling) -> Tensor:
    """Return (old_size, new_size): Pillow's weights along one axis, obtained by resizing an identity matrix."""
    parts = []
    for start in range(0, old_size, CHUNK_ROWS):
        identity = np.eye(min(CHUNK_ROWS, old_size - start), old_size, start, np.float32)
        parts.append(np.asarray(Image.fromarray(identity).resize((new_size, len(identity)), kernel)))
    return torch.from_numpy(np.concatenate(parts))


class Resize(nn.Module):
    """(B, H, W, C) -> the network's input (B, C, H, W) at another size. As in Pillow, RGB is rounded on each axis."""

    horizontal: Tensor
    vertical: Tensor
    statistics: Tensor

    def __init__(self, old_size: tuple[int, int], new_size: tuple[int, int], resizer: Resizer) -> None:
        super().__init__()
        kernel = resizer.resampling
        self.register_buffer("statistics", torch.tensor(resizer.band_statistics or []))
        self.register_buffer("horizontal", build_resize_matrix(old_size[0], new_size[0], kernel))
        self.register_buffer("vertical", build_resize_matrix(old_size[1], new_size[1], kernel).T.contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels[..., :3].permute(0, 3, 1, 2).float()
        x = (x @ self.horizontal).round().clamp(0, 255)
        x = (self.vertical @ x).round().clamp(0, 255)
        images = normalize_images(x.permute(0, 2, 3, 1))
        if pixels.shape[3] == 3:
            return images
        bands = pixels[..., 3:].permute(0, 3, 1, 2)
        has_no_data = self.vertical.abs() @ bands.isnan().float() @ self.horizontal.abs() > 0
        bands = self.vertical @ bands.masked_fill(bands.isnan(), 0) @ self.horizontal
        bands = bands.masked_fill(has_no_data, torch.nan)
        if len(self.statistics):
            bands = normalize_bands(bands, self.statistics[0], self.statistics[1])
        return torch.cat([images, bands], 1)


class FixedPass(nn.Module):
    """One pass of `FixedSize`. All its tiles have one size, so they form one batch."""

    def __init__(self, model: Segmenter, batcher: Batcher, pass_: Pass, size: tuple[int, int]) -> None:
        super().__init__()
        self.model = model
        self.pass_ = pass_
        self.tiles = split_into_tiles(size, pass_.tile)
        tile_size = self.tiles[0].box.size
        input_size, detail_size = batcher.compute_sizes(pass_, tile_size)
        self.resize = Resize(tile_size, input_size, batcher.resizer)
        self.resize_detail = Resize(tile_size, detail_size, batcher.resizer) if detail_size else None

    def stitch_tiles(self, maps: Tensor) -> Tensor:
        """Map the tiles' `maps` (B * T, H, W) to the images' (B, H, W)."""
        maps_by_tile = maps.unflatten(0, (-1, len(self.tiles))).unbind(1)
        parts = [
            (core.top, tile_maps[(..., *core.relative_to_box(box).slices)])
            for (box, core), tile_maps in zip(self.tiles, maps_by_tile)
        ]
        rows = groupby(parts, key=lambda part: part[0])
        return torch.cat([torch.cat([part for _, part in row], 2) for _, row in rows], 1)

    def forward(self, pixels: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        crops = torch.stack([pixels[(slice(None), *box.slices)] for box, _ in self.tiles], 1).flatten(0, 1)
        detail = self.resize_detail(crops) if self.resize_detail else None
        groups = [self.model.added[index] for index in self.pass_.group_indices]
        score_maps = compute_score_maps(self.model, self.resize(crops), self.pass_.with_base, groups, detail)
        labels, confidence = composite_labels(score_maps, crops.shape[1:3], torch.int32)
        distances = score_maps[-1].distances
        if groups:
            distances = distances.unflatten(0, (-1, len(self.tiles))).amin(1)
        return (self.stitch_tiles(labels), self.stitch_tiles(confidence)), distances


class FixedSize(nn.Module):
    """uint8 (B, H, W, 3) -> labels, uint8 (B, H, W), and their probabilities, equal to `Segmenter.predict`'s."""

    def __init__(self, model: Segmenter, size: tuple[int, int], tile: int | None = None) -> None:
        """`size` is (W, H)."""
        super().__init__()
        batcher = model.build_batcher(tile)
        self.groups = list(model.added)
        self.passes: Any = nn.ModuleList(FixedPass(model, batcher, x, size) for x in batcher.list_passes(size))

    def forward(self, pixels: Tensor, bands: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A model that has a `band_count` also needs float32 `bands` (B, H, W, N), with NaN for no data."""
        pixels = pixels.float()  # TensorRT takes uint8 only at a graph's edge, and only to and from floats
        if bands is not None:
            pixels = torch.cat([pixels, bands], 3)
        labels_by_pass = {}
        distances = {}
        for module in self.passes:
            labels_by_pass[module.pass_], distances[module.pass_] = module(pixels)
        labels, confidence = merge_passes(self.groups, labels_by_pass, distances)
        return labels.float().byte(), confidence.float() / 255
