"""Our method: the matcher, which takes no gradient step. Its masks are those of `predict.py --quick`.

Shapes: B queries, E episodes, H W pixels, h w grid, K classes.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from models.matcher import Bank, apply_edge_aware_smoothing, compute_edge_weights, compute_probabilities
from models.segmenter.files import prefetch
from models.segmenter.layers import label_maps
from models.segmenter.network import upload_images

from ..samples import Sample
from .protocol import EpisodeId, Method, QueryBatch, QueryImage, Task

BANK_CACHE_SIZE = 3  # for each run; queries come roughly in the order of their episodes


def build_bank(task: Task, episode_id: EpisodeId) -> Bank:
    model = task.model
    assert model.matcher
    supports = []
    for support in task.supports(episode_id):
        feature_maps, labels = task.load(support)
        [features] = model.select_matcher_features(feature_maps)
        supports.append(model.matcher.prepare_support(features, torch.from_numpy(labels), len(task.novel)))
    return model.matcher.build_bank(supports)


def load_edge_weights(task: Task, samples: list[Sample]) -> list[Tensor]:
    """Return the smoothing weights of `samples` at their input size, and then at their detail size if they have one."""
    resizer = task.model.get_resizer()
    original_size = samples[0].size
    sizes = list(filter(None, [resizer.compute_size(*original_size), resizer.compute_detail_size(*original_size)]))

    def load_resized(sample: Sample) -> list[np.ndarray]:
        image = sample.load_image()
        return [np.asarray(image.resize(size, resizer.resampling)) for size in sizes]

    batches = (np.stack(x) for x in zip(*prefetch(load_resized, samples, task.worker_count)))
    return [compute_edge_weights(upload_images(images_uint8, task.model.device)) for images_uint8 in batches]


def prepare(task: Task) -> Method:
    model = task.model
    get_bank = functools.lru_cache(BANK_CACHE_SIZE * len(task.episodes_by_run))(functools.partial(build_bank, task))

    @functools.lru_cache(1)
    def match_batch(batch: QueryBatch, *episode_ids: EpisodeId) -> tuple[Tensor, Tensor, Tensor]:
        """Return probabilities of base (B, K, h, w) and novel (B, E, 1 + K, h, w) classes, and spurious (B, E, K)."""
        assert model.matcher
        edges, *detail_edges = load_edge_weights(task, batch.samples)
        query = model.matcher.prepare_query(model.select_matcher_features(batch.maps), batch.base_logits)
        matches = [model.matcher(query, get_bank(episode_id)) for episode_id in episode_ids]
        novel = [compute_probabilities(match.logits, edges) for match in matches]
        for weights in detail_edges:
            novel = [apply_edge_aware_smoothing(x.log(), weights) for x in novel]
        spurious = torch.stack([match.spurious for match in matches], 1)
        return apply_edge_aware_smoothing(batch.base_logits, edges), torch.stack(novel, 1), spurious

    def predict(query: QueryImage, episode_ids: list[EpisodeId]) -> list[Tensor]:
        base, novel, spurious = (x[query.batch_index] for x in match_batch(query.batch, *episode_ids))
        base_labels = label_maps(base[None], query.size)  # (1, H, W)
        base_labels = base_labels.where(~spurious[:, base_labels[0].long()], 0)  # (E, H, W)
        novel_labels = label_maps(novel, query.size)  # (E, H, W), with 0 where there is no novel class
        return list(torch.where(novel_labels > 0, novel_labels + (len(model.classes) - 1), base_labels).split(1))

    return predict
