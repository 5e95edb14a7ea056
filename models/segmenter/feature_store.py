"""An in-memory cache of encoded images, so that fitting again does not run the encoder again."""

import numpy as np
import torch
from torch import Tensor

from .class_groups import QueryFeatures
from .files import compute_digest
from .forward import compute_query_features, encode_for_head
from .network import EncoderDecoder, upload_images

MAX_CACHED_QUERIES = 32  # images that are not supports
MAX_COMPLETE_ENTRIES = 8  # further images keep only the encoder's output, which is a fifth of the size


class FeatureStore:
    """An image's key is the digest of its `resized` pixels, (1, H, W, C)."""

    def __init__(self) -> None:
        self.head_features: dict[str, Tensor] = {}
        self.query_features: dict[str, QueryFeatures] = {}
        self.support_keys: set[str] = set()
        self.query_keys: list[str] = []  # the most recent last

    def __contains__(self, resized: np.ndarray) -> bool:
        return bool(self.head_features) and len(resized) == 1 and compute_digest(resized) in self.head_features

    def keep_only(self, supports: list[np.ndarray]) -> None:
        """Evict all supports but these. An empty list evicts the queries too."""
        self.support_keys = set(map(compute_digest, supports))
        self.query_keys = self.query_keys if supports else []
        self.evict_unused()

    def add_query(self, network: EncoderDecoder, resized: np.ndarray) -> None:
        key = compute_digest(resized)
        if key not in self.head_features:
            self.get_features(network, resized)
        self.query_keys = [*(other for other in self.query_keys if other != key), key][-MAX_CACHED_QUERIES:]
        self.evict_unused()

    def evict_unused(self) -> None:
        keys = {*self.support_keys, *self.query_keys}
        self.head_features = {key: x for key, x in self.head_features.items() if key in keys}
        self.query_features = {key: x for key, x in self.query_features.items() if key in self.support_keys}

    @torch.no_grad()
    def get_features(self, network: EncoderDecoder, resized: np.ndarray) -> QueryFeatures:
        """Return the image's features without the base classes, and compute what is not cached."""
        assert network.matcher is not None
        key = compute_digest(resized)
        if key in self.query_features and self.query_features[key].images.device == network.device:
            return self.query_features[key]
        images = upload_images(resized, network.device)
        if key not in self.head_features:
            _, self.head_features[key] = encode_for_head(network, images)
        head_features = self.head_features[key].to(network.device)
        matcher_features = head_features[:, -len(network.matcher.mean) :]
        features = compute_query_features(network, images, matcher_features, head_features)
        if len(self.query_features) < MAX_COMPLETE_ENTRIES:
            self.query_features[key] = features
        return features
