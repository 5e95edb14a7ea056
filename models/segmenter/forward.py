"""From normalized images to score maps, for the base classes and any groups of novel classes.

Everything here is a function of tensors alone, so it batches, compiles and exports.
Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..matcher import apply_edge_aware_smoothing, compute_edge_weights
from ..vit import ViT
from .class_groups import NovelClassGroup, QueryFeatures, score_base_classes, score_novel_classes
from .compositing import ScoreMap
from .network import EncoderDecoder


def encode_for_head(network: EncoderDecoder, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the feature maps, and a pixel head's features (B, C, h, w): an earlier layer, then the matcher's."""
    if isinstance(network.encoder, ViT):
        depth = network.encoder.size.depth
        channels = network.select_encoder_channels(images)
        with network.autocast_encoder(images.device):
            layers = network.encoder.forward_intermediates(channels, [depth // 2, depth])
        return [layers[-1].to(network.dtype)], torch.cat(layers, 1).to(network.dtype)
    feature_maps = network.encode(images)
    features = network.select_matcher_features(feature_maps)
    h, w = features.shape[2:]
    earlier = feature_maps[: network.matcher_map_indices[0]][-1:]  # empty if the encoder gives too few maps
    return feature_maps, torch.cat([*(F.adaptive_avg_pool2d(x, (h, w)) for x in earlier), features], 1)


def compute_base_logits(network: EncoderDecoder, feature_maps: list[Tensor]) -> Tensor:
    with network.autocast(feature_maps[0].device):
        return network.decoder(feature_maps)


def compute_query_features(
    network: EncoderDecoder,
    images: Tensor,
    matcher_features: Tensor,
    head_features: Tensor | None,
    base_logits: Tensor | None = None,
    detail_images: Tensor | None = None,
) -> QueryFeatures:
    """`detail_images` are `images` at a higher resolution, for a second edge-aware smoothing."""
    assert network.matcher is not None
    edges = compute_edge_weights(images[:, :3])
    detail_edges = None if detail_images is None else compute_edge_weights(detail_images[:, :3])
    base_probabilities = None if base_logits is None else apply_edge_aware_smoothing(base_logits, edges)
    query = network.matcher.prepare_query(matcher_features, base_logits)
    return QueryFeatures(images, head_features, query, edges, detail_edges, base_probabilities)


def score_groups(network: EncoderDecoder, features: QueryFeatures, groups: Sequence[NovelClassGroup]) -> list[ScoreMap]:
    """Return the base classes' score map, if `features` has their probabilities, and then the novel classes'."""
    assert network.matcher is not None
    matches = [network.matcher(features.query, group.bank) for group in groups]
    novel = score_novel_classes(features, groups, matches)
    if features.base_probabilities is None:
        return [novel]
    return [score_base_classes(features.base_probabilities, groups, matches), novel]


def compute_score_maps(
    network: EncoderDecoder,
    images: Tensor,
    with_base: bool,
    groups: Sequence[NovelClassGroup],
    detail_images: Tensor | None = None,
) -> list[ScoreMap]:
    """Return what `composite_labels` takes. Without `groups` the scores are logits, and otherwise probabilities."""
    has_head = any(group.head is not None for group in groups)
    feature_maps, head_features = encode_for_head(network, images) if has_head else (network.encode(images), None)
    base_logits = compute_base_logits(network, feature_maps) if with_base else None
    if len(groups) > 0:
        matcher_features = network.select_matcher_features(feature_maps)
        features = compute_query_features(network, images, matcher_features, head_features, base_logits, detail_images)
        return score_groups(network, features, groups)
    logits = images.new_zeros(images.shape[0], 1, 1, 1) if base_logits is None else base_logits.float()
    B, K = logits.shape[:2]
    labels = torch.arange(K, device=logits.device).expand(B, K)
    return [ScoreMap(logits, labels, logits.softmax(1).amax(1, keepdim=True), logits.new_empty(B, 0))]
