"""Compositing the scores of base classes and of added classes into one label map.

Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import label_maps

TIE_BREAK = 1 + 1e-5


class ScoreMap(NamedTuple):
    """The scores of the base classes, or of all novel classes, for a batch."""

    scores: Tensor  # (B, C, h, w)
    labels: Tensor  # (B, C): each channel's class. A class that was added twice has two channels
    confidence: Tensor  # (B, 1, h, w): the highest probability
    distances: Tensor  # (B, groups): each image's distance from each class group's supports

    def slice_batch(self, start: int, count: int = 1) -> "ScoreMap":
        """Return the `count` images from index `start`."""
        return ScoreMap(*(tensor[start : start + count] for tensor in self))

    def upsample_labels(self, size: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return labels and confidence in 255ths, both (B, H, W), at `size` (H, W)."""
        confidence = F.interpolate(255 * self.confidence, tuple(size), mode="bilinear")[:, 0]
        return label_maps(self.scores, size, self.labels.to(dtype)), confidence.round_().to(dtype)


def overlay_objects(lower: tuple[Tensor, Tensor], upper: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge two (labels, confidence) pairs: `upper` wins wherever its label is not the background."""
    is_object = upper[0] > 0
    return torch.where(is_object, upper[0], lower[0]), torch.where(is_object, upper[1], lower[1])


def composite_labels(
    score_maps: Sequence[ScoreMap], size: Sequence[int], dtype: torch.dtype = torch.uint8
) -> tuple[Tensor, Tensor]:
    """Return labels and confidence in 255ths, both (B, H, W). Later score maps overlay earlier ones."""
    result = score_maps[0].upsample_labels(size, dtype)
    for score_map in score_maps[1:]:
        result = overlay_objects(result, score_map.upsample_labels(size, dtype))
    return result


def composite_scores(score_maps: Sequence[ScoreMap], num_classes: int) -> Tensor:
    """Return (B, K, h, w) on the last score map's grid, with the argmax that `composite_labels` gives there."""
    scores, labels, *_ = score_maps[-1]
    for score_map in score_maps[-2::-1]:  # its best class replaces the background of the map above
        lower = F.interpolate(score_map.scores, scores.shape[2:], mode="bilinear")
        lower = scores[:, :1] * lower / lower.amax(1, keepdim=True)
        scores = torch.cat([lower, scores[:, 1:]], 1)
        labels = torch.cat([score_map.labels, labels[:, 1:]], 1)
    B, _, h, w = scores.shape
    by_class = scores.new_zeros(B, num_classes, h, w)
    return by_class.scatter_reduce(1, labels[..., None, None].expand_as(scores), scores, "amax")


def upsample_probabilities(score_map: ScoreMap, size: Sequence[int], num_classes: int, are_logits: bool) -> Tensor:
    """Return (K, H, W) for a score map of one image."""
    [scores] = F.interpolate(score_map.scores.float(), tuple(size), mode="bilinear")
    by_channel = scores.softmax(0) if are_logits else scores
    labels = score_map.labels[0, :, None, None].expand_as(by_channel)
    return by_channel.new_zeros(num_classes, *size).scatter_reduce_(0, labels, by_channel, "amax")


def composite_probabilities(lower: Tensor, upper: Tensor) -> Tensor:
    """Merge two (K, H, W) maps: the best class of `lower` replaces the background of `upper`."""
    lower *= upper[0] / lower.amax(0)
    lower[1:] = torch.maximum(lower[1:], upper[1:])
    return lower


def enforce_argmax(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Normalize `probabilities` (K, H, W) in place, with `labels` (H, W) as the argmax despite any rounding."""
    highest = probabilities.amax(0, keepdim=True)
    probabilities.scatter_(0, labels[None].long(), highest * TIE_BREAK)
    return probabilities.div_(probabilities.sum(0))
