"""What a model keeps of each support image: enough to recognize its copies, and its labels.

Shapes: H W pixels.
"""

import io
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..pixel_head import apply_gaussian_blur
from . import class_names
from .masks import IGNORE_INDEX

THUMBNAIL_SIZE = 64
NOISE_LEVEL = 2  # gray levels
QUANTIZATION_SCALE = 32  # the edges are within about 4 of 0, and are stored as int8


class SupportRecord(NamedTuple):
    edges: Tensor  # int8, from `compute_edge_thumbnail`
    labels_png: bytes | None  # None where the labels were an unreviewed prediction
    names: list[str]  # of the labels from 1


def compute_edge_thumbnail(image: Image.Image) -> Tensor:
    """Return int8 (THUMBNAIL_SIZE, THUMBNAIL_SIZE): a thumbnail's edges, each at full contrast."""
    thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX).convert("L")
    gray = torch.from_numpy(np.array(thumbnail, np.float32))[None, None]
    edges = gray - apply_gaussian_blur(gray, 2)
    edges /= apply_gaussian_blur(edges.square(), 4).sqrt() + NOISE_LEVEL
    return (QUANTIZATION_SCALE * edges[0, 0]).round().clamp(-127, 127).to(torch.int8)


def correlate_thumbnails(thumbnail: Tensor, others: list[Tensor]) -> Tensor:
    """Return (others, THUMBNAIL_SIZE, THUMBNAIL_SIZE): the correlation of `thumbnail` with each, at every shift."""
    edges = torch.stack([thumbnail, *others]).float()
    centered = edges - edges.mean((1, 2), keepdim=True)
    spectra = torch.fft.rfft2(F.normalize(centered.flatten(1)).view_as(edges))
    return torch.fft.irfft2(spectra[:1] * spectra[1:].conj())


def encode_labels(labels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(labels).save(buffer, "PNG")
    return buffer.getvalue()


def open_labels(record: SupportRecord) -> Image.Image:
    assert record.labels_png
    return Image.open(io.BytesIO(record.labels_png))


def overlay_labels(predicted: np.ndarray, labels: np.ndarray, names: list[str], classes: list[str]) -> np.ndarray:
    """Return `predicted` (H, W), labeled by `classes`, with a user's `labels` on top, in which 1 is `names[0]`.

    The user's background erases only the classes in `names`: it says nothing about the others.
    """
    values = [class_names.index(classes, name) if class_names.contains(classes, name) else 0 for name in names]
    lookup_table = np.zeros(IGNORE_INDEX + 1, np.uint8)
    lookup_table[1 : len(names) + 1] = values
    user_labels = lookup_table.take(labels)
    is_decided = (user_labels > 0) | ((labels != IGNORE_INDEX) & np.isin(predicted, values))
    return np.where(is_decided & (predicted != IGNORE_INDEX), user_labels, predicted)
