"""Groups of novel classes: what is stored of their supports, and their scores for a batch of images.

Shapes: B batch, C channels, H W pixels, h w grid, S supports, K classes.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..matcher import Bank, Match, Query, apply_edge_aware_smoothing, compute_probabilities
from ..pixel_head import PixelHead, resize_like
from . import class_names
from .compositing import ScoreMap
from .conv_head import ConvHead

# An image's global descriptor: its unit-length mean patch and, with these weights, its mean color and log contrast
COLOR_WEIGHT = 0.2
CONTRAST_WEIGHT = 0.2
MIN_CONTRAST = 1e-3
# Thresholds on a descriptor's distance from the nearest support's
IN_DOMAIN_DISTANCE = 0.82  # up to this, a pixel head has full weight
SAME_DOMAIN_DISTANCE = 0.95  # up to this, later supports replace earlier ones
OOD_DISTANCE = 1.05  # from this on, the image is out of distribution
RECENCY_BONUS = 1e-3  # breaks ties in favor of a later group
NO_BACKGROUND_LOGIT = 20  # added to a group's logits if its supports have no background
EPS = 1e-12


class QueryFeatures(NamedTuple):
    """The features of a batch of images that do not depend on the novel classes."""

    images: Tensor
    head_features: Tensor | None  # (B, C, h, w): several of the encoder's layers
    query: Query
    edges: Tensor
    detail_edges: Tensor | None
    base_probabilities: Tensor | None  # (B, base classes, h, w), after edge-aware smoothing


def compute_descriptors(images: Tensor, patches: Tensor) -> Tensor:
    """Return (B, C + 4). Color and contrast are included since the encoder ignores them and a pixel head does not."""
    images = images[:, :3]
    gray = F.avg_pool2d(images, 2).mean(1)
    contrast = (gray[:, 1:, 1:] - gray[:, :-1, :-1]).abs().mean((1, 2))
    color = COLOR_WEIGHT * images.mean((2, 3))
    log_contrast = CONTRAST_WEIGHT * (contrast[:, None] + MIN_CONTRAST).log()
    return torch.cat([F.normalize(patches.mean(1)), color, log_contrast], 1)


def compute_nearest_distance(descriptors: Tensor, references: Tensor) -> Tensor:
    """Return (B,): the Euclidean distance from each of `descriptors` to the nearest of `references`."""
    return (descriptors[:, None] - references).square().sum(2).amin(1).sqrt()


def compute_blend_weight(distance: Tensor) -> Tensor:
    """Map `distance` (B,) to a pixel head's weight (B, 1, 1, 1): 1 at IN_DOMAIN_DISTANCE, 0 at OOD_DISTANCE."""
    return ((OOD_DISTANCE - distance) / (OOD_DISTANCE - IN_DOMAIN_DISTANCE)).clamp(0, 1).view(-1, 1, 1, 1)


class NovelClassGroup(nn.Module):
    """Classes that were fitted to one support set, at one scale."""

    labels: Tensor  # (K,): their values in a mask
    descriptors: Tensor | None  # (S, C + 4); checkpoints before format 5 have none

    def __init__(
        self,
        names: list[str],
        labels: list[int],
        bank: Bank,
        tile: int | None = None,
        zoom: float = 1,
        head: PixelHead | ConvHead | None = None,
        descriptors: Tensor | None = None,
        has_background: bool = True,
    ) -> None:
        super().__init__()
        self.names = names
        self.bank = bank
        self.tile = tile  # the tile size in pixels, or None for whole images
        self.zoom = zoom  # the input size, as a multiple of the model's
        self.head = head
        self.has_background = has_background  # if False, every pixel of an in-domain image gets one of the classes
        self.image_digests: list[str] = []  # digests of the supports, so that they are never scored
        self.register_buffer("descriptors", descriptors)
        self.register_buffer("labels", None, persistent=False)
        self.set_labels(labels)

    def set_labels(self, labels: list[int]) -> None:
        self.labels = torch.tensor(labels).to(self.bank.shots.device)
        # The channel of each label that the supports show
        self.channels = {label: i for i, (label, shots) in enumerate(zip(labels, self.bank.shots.tolist())) if shots}

    def relabel(self, names: list[str], classes: list[str]) -> None:
        """Set the classes to `names`, with the spellings and labels that they have in `classes`."""
        values = [class_names.index(classes, name) for name in names]
        self.names = [classes[value] for value in values]
        self.set_labels(values)

    def remove_label(self, label: int) -> None:
        self.bank.shots[self.channels.pop(label)] = 0

    def compute_distance(self, descriptors: Tensor) -> Tensor:
        """Return (B,): each image's distance from the nearest support."""
        if self.descriptors is None:
            return torch.full_like(descriptors[:, 0], OOD_DISTANCE)
        return compute_nearest_distance(descriptors, self.descriptors)


def find_suppressed_labels(groups: Sequence[NovelClassGroup], distances: Sequence[Tensor]) -> list[dict[int, Tensor]]:
    """For each group, map each label that another group also has to bool (B,): True where the other predicts it.

    The latest group within SAME_DOMAIN_DISTANCE of an image predicts the label, or else the nearest group.
    """
    ranks = []
    for index, (group, distance) in enumerate(zip(groups, distances)):
        rank = distance.clamp(min=SAME_DOMAIN_DISTANCE) - RECENCY_BONUS * index
        ranks.append(distance if group.descriptors is None else rank)
    suppressed_by_group: list[dict[int, Tensor]] = [{} for _ in groups]
    for suppressed, group, rank in zip(suppressed_by_group, groups, ranks):
        for label in group.channels:
            competing_ranks = [other_rank for other, other_rank in zip(groups, ranks) if label in other.channels]
            if len(competing_ranks) > 1:
                suppressed[label] = rank > torch.stack(competing_ranks).amin(0)
    return suppressed_by_group


def add_background_logit(logits: Tensor) -> Tensor:
    """Map the matcher's `logits` (B, K, h, w) to (B, 1 + K, h, w), with 0 for the background."""
    return F.pad(logits, (0, 0, 0, 0, 1, 0))


def run_head(features: QueryFeatures, group: NovelClassGroup, match: Match, distance: Tensor) -> Tensor:
    assert group.head is not None
    if isinstance(group.head, ConvHead):
        return group.head(features.images[:, :3], features.head_features, match, features.edges)
    smooth = partial(apply_edge_aware_smoothing, edges=features.edges)
    prior_logits = add_background_logit(match.logits)
    return group.head(features.images, features.head_features, prior_logits, smooth, compute_blend_weight(distance))


def merge_group_probabilities(probability_maps: list[Tensor]) -> Tensor:
    """Merge the groups' maps (B, 1 + K, h, w) by each class's odds against its own group's background."""
    if len(probability_maps) == 1:
        return probability_maps[0]
    finest = max(probability_maps, key=lambda probabilities: probabilities.shape[2])
    logs = [resize_like(probabilities, finest).clamp(min=EPS).log() for probabilities in probability_maps]
    log_odds = torch.cat([log[:, 1:] - log[:, :1] for log in logs], 1)
    return F.pad(log_odds, (0, 0, 0, 0, 1, 0)).softmax(1)


def score_novel_classes(features: QueryFeatures, groups: Sequence[NovelClassGroup], matches: list[Match]) -> ScoreMap:
    """Channel 0 is the background. The groups without a head share one softmax, and then all are merged by odds."""
    descriptors = compute_descriptors(features.images, features.query.patches)
    distances = [group.compute_distance(descriptors) for group in groups]
    logits = []
    probability_maps = []
    suppressed_by_group = find_suppressed_labels(groups, distances)
    for group, match, distance, suppressed in zip(groups, matches, distances, suppressed_by_group):
        is_suppressed = (group.bank.shots == 0).expand(distance.shape[0], -1)  # (B, K)
        for label, in_image in suppressed.items():
            is_suppressed = is_suppressed | ((group.labels == label) & in_image[:, None])
        is_suppressed = is_suppressed[..., None, None]
        if not group.has_background:
            match = match._replace(logits=match.logits + NO_BACKGROUND_LOGIT * compute_blend_weight(distance))
        if group.head is None:
            logits.append(match.logits.masked_fill(is_suppressed, -torch.inf))
        else:
            probabilities = run_head(features, group, match, distance)
            if suppressed or len(group.channels) < len(group.labels):  # otherwise no channel can be suppressed
                background = probabilities[:, :1] + (probabilities[:, 1:] * is_suppressed).sum(1, keepdim=True)
                probabilities = torch.cat([background, probabilities[:, 1:].masked_fill(is_suppressed, 0)], 1)
            probability_maps.append(probabilities)
    if logits:
        probabilities = compute_probabilities(torch.cat(logits, 1), features.edges)
        if features.detail_edges is not None:
            probabilities = apply_edge_aware_smoothing(probabilities.log(), features.detail_edges)
        probability_maps.insert(0, probabilities)
    scores = merge_group_probabilities(probability_maps)
    labels = [group.labels for group in groups if group.head is None]
    labels += [group.labels for group in groups if group.head is not None]
    channel_labels = F.pad(torch.cat(labels), (1, 0)).expand(scores.shape[0], -1)
    return ScoreMap(scores, channel_labels, scores.amax(1, keepdim=True), torch.stack(distances, 1))


def score_base_classes(base_probabilities: Tensor, groups: Sequence[NovelClassGroup], matches: list[Match]) -> ScoreMap:
    """In an in-domain image, a base class becomes background if it is spurious, or if a group has refitted it."""
    B, K = base_probabilities.shape[:2]
    labels = torch.arange(K, device=base_probabilities.device).expand(B, K)
    for group, match in zip(groups, matches):
        refined = ((labels[..., None] == group.labels) & (group.bank.shots > 0)).any(2)
        labels = labels.masked_fill(match.spurious | (refined & match.in_domain[:, None]), 0)
    confidence = base_probabilities.amax(1, keepdim=True)
    return ScoreMap(base_probabilities, labels, confidence, base_probabilities.new_empty(B, 0))
