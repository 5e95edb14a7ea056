"""Running batches of crops through the network, and returning each image's segmentation once it is complete."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .batching import Batch, Crop
from .class_groups import NovelClassGroup
from .compositing import ScoreMap, composite_labels
from .feature_store import FeatureStore
from .files import group_into_batches
from .forward import compute_score_maps, score_groups
from .network import EncoderDecoder, get_max_batch_size, upload_images
from .stitching import Segmentation, Stitcher

UPSAMPLING_BATCH_FACTOR = 2  # labels are upsampled for this many batches' worth of pixels at once


def score_batch(
    network: EncoderDecoder, all_groups: Sequence[NovelClassGroup], store: FeatureStore, batch: Batch
) -> list[ScoreMap]:
    pass_ = batch.crops[0].pass_
    groups = [all_groups[index] for index in pass_.group_indices]
    if groups and not pass_.with_base and batch.resized_detail is None and batch.resized in store:
        return score_groups(network, store.get_features(network, batch.resized), groups)
    detail = None if batch.resized_detail is None else upload_images(batch.resized_detail, network.device)
    return compute_score_maps(network, upload_images(batch.resized, network.device), pass_.with_base, groups, detail)


def upsample_batch(crops: list[Crop], score_maps: list[ScoreMap]) -> list[tuple[list[Crop], Tensor, Tensor]]:
    """Return runs of `crops` of one size, with their labels and confidence (B, 2, H, W) and distances (B, groups)."""
    device = score_maps[0].scores.device

    def get_batch_size(crop: Crop) -> int:  # a crop may be far larger than the network's input
        return UPSAMPLING_BATCH_FACTOR * get_max_batch_size(device, crop.tile.box.size)

    results = []
    start = 0
    for same_size in group_into_batches(crops, lambda crop: crop.tile.box.size, get_batch_size):
        sliced = [score_map.slice_batch(start, len(same_size)) for score_map in score_maps]
        maps = torch.stack(composite_labels(sliced, same_size[0].tile.box.size[::-1]), 1)
        results.append((same_size, maps, sliced[-1].distances))
        start += len(same_size)
    return results


@torch.no_grad()
def segment_batches(
    network: EncoderDecoder,
    groups: Sequence[NovelClassGroup],
    store: FeatureStore,
    batches: Iterable[Batch],
    with_probabilities: bool = False,
) -> Iterator[tuple[int, Segmentation]]:
    """Yield (image index, segmentation) in the order in which the images are completed."""
    if network.training:
        network.eval()
    stitchers: dict[int, Stitcher] = defaultdict(Stitcher)
    completed: list[tuple[int, Segmentation]] = []
    for batch in batches:
        score_maps = score_batch(network, groups, store, batch)
        upsampled = upsample_batch(batch.crops, score_maps)
        yield from completed  # the caller works on the previous batch while a GPU computes this one
        completed = []
        for index, crop in enumerate(batch.crops if with_probabilities else []):
            sliced = [score_map.slice_batch(index) for score_map in score_maps]
            stitchers[crop.image_index].add_probabilities(crop, sliced, len(network.classes))
        for crops, maps, distances in upsampled:
            for crop, crop_maps, crop_distances in zip(crops, maps.cpu().numpy(), distances.cpu().numpy()):
                stitchers[crop.image_index].add_labels(crop, crop_maps, crop_distances)
                if stitchers[crop.image_index].added_count == crop.crop_count:
                    completed.append((crop.image_index, stitchers.pop(crop.image_index).build_segmentation(groups)))
    yield from completed
