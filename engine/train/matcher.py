"""Training the matcher on base classes alone.

In each round a few base classes are held out as novel. The matcher's statistics exclude them and the round's queries,
so its MLP sees the features that a truly novel class gives. The context MLP is then trained on the first MLP's logits,
in as many new rounds.
Shapes: B batch, C channels, H W pixels, h w grid, N patches, K classes, R rows.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from data import SegmentationDataset
from models.matcher import CONTEXT_FEATURES, MATCH_FEATURES, Bank, Matcher, Query, Support, compute_context_features
from models.segmenter.files import group_into_batches
from models.segmenter.masks import IGNORE_INDEX, build_label_lookup_table, resize_mask
from models.segmenter.network import EncoderDecoder, to_device

from ..cache import cache_features, group_by_input_size, iterate_feature_maps
from ..checks import ClassPixelCounts
from ..samples import Sample

MAX_IMAGES = 1000  # held in memory
LABELS_PER_PATCH = 4  # along each side

# Episodes
ROUND_COUNT = 12
MAX_WAYS = 5
QUERIES_PER_ROUND = 100
SETS_PER_ROUND = 12
SETS_PER_QUERY = 3
QUERY_BATCH_PATCHES = 2**13  # the queries in a batch share their support sets
SHOTS = (1, 1, 1, 2, 3, 5)
SMALL_OBJECT = 0.01  # of its image; supports are preferred whose object is larger than this,
LARGE_OBJECT = 0.08  # and mostly larger than this
ROUND_PATCHES = 24_000  # for the statistics
FINAL_PATCHES = 4 * ROUND_PATCHES

# Sampling patches
ROWS_PER_MAP = 128
HARD_DISCRIMINANT = 0.2  # a negative patch that scores this is always kept,
HARD_LOGIT = -1  # as is, for the second MLP, one with this logit from the first
MIN_SAMPLING_RATE = 0.02

# Fitting the MLP
STEP_COUNT = 2000
WARMUP_STEPS = 20
BATCH_SIZE = 1024
LR = 1e-2
WEIGHT_DECAY = 0.05
NOISE = 0.5  # in standard deviations of each feature
CONTEXT_NOISE = 0.3
# IoU peaks at a threshold below 0.5, and unlabeled similar objects in the queries bias the logits down.
FIRST_BIAS = 0.2  # that MLP decides where there are several supports, which cover more of a class
CONTEXT_BIAS = 1.0
ONE_SHOT_BIAS = 0.4  # added for the context MLP


# Returns an MLP's inputs (B, N, K, inputs), and each one's hardness as a negative (B, N, K)
FeatureFunction = Callable[[Matcher, Query, Bank], tuple[Tensor, Tensor]]


class BaseImage(NamedTuple):
    features: Tensor  # (C, h, w)
    labels: np.ndarray  # (H, W), small
    fractions: Tensor  # (N, K)
    areas: list[float]  # the fraction of the image that each class covers


class Rows(NamedTuple):
    """Pairs of a patch and a class."""

    features: Tensor  # (R, inputs)
    fractions: Tensor  # (R,): the class's fraction of the patch's labeled pixels
    weights: Tensor  # (R,)
    classes: Tensor  # (R,)


def load_base_images(model: EncoderDecoder, dataset: SegmentationDataset, worker_count: int) -> list[BaseImage]:
    batches = group_by_input_size(dataset, range(len(dataset)), model.device)
    batches_of_maps = iterate_feature_maps(model, dataset, batches, worker_count)
    class_labels = np.arange(len(dataset.classes))[:, None, None]
    images = []
    for _, feature_maps, masks in tqdm(batches_of_maps, "reading for the matcher", len(batches), leave=False, delay=2):
        for features, mask in zip(model.select_matcher_features(feature_maps), masks):
            _, h, w = features.shape
            labels = resize_mask(mask.cpu().numpy(), (LABELS_PER_PATCH * w, LABELS_PER_PATCH * h))
            fractions = F.avg_pool2d(torch.from_numpy(labels == class_labels).float(), LABELS_PER_PATCH).flatten(1).T
            images.append(BaseImage(features, labels, fractions.to(model.device), fractions.mean(0).tolist()))
    return images


def select_samples(samples: list[Sample], pixel_counts: ClassPixelCounts, base: list[int]) -> list[Sample]:
    """Return at most MAX_IMAGES of `samples`, picked round-robin by class so that rare classes are among them."""
    ranks = dict.fromkeys(samples, len(samples))
    for label in base[1:]:
        for rank, sample in enumerate(sample for sample in samples if pixel_counts[sample][label]):
            ranks[sample] = min(rank, ranks[sample])
    return sorted(samples, key=ranks.__getitem__)[:MAX_IMAGES]


def build_matcher(images: list[BaseImage], held_out: list[int], patch_count: int) -> Matcher:
    """Return a matcher with the statistics of `images`, in which the `held_out` classes are background."""
    device = images[0].features.device
    draws = [torch.randperm(len(image.fractions))[: patch_count // len(images)] for image in images]
    indices_by_image = to_device(torch.cat(draws), device).split(list(map(len, draws)))
    features = torch.cat([x.features.flatten(1).T[indices] for x, indices in zip(images, indices_by_image)]).float()
    fractions = torch.cat([image.fractions[indices] for image, indices in zip(images, indices_by_image)])
    fractions[:, held_out] = 0
    matcher = Matcher(features.shape[1], fractions.shape[1] - 1).to(device)
    matcher.fit_statistics(features, fractions[:, 1:])
    return matcher


def sample_support_sets(
    matcher: Matcher, images: list[BaseImage], novel: list[int], rng: random.Random
) -> Iterator[tuple[Tensor, Bank]]:
    """Yield (classes, bank) for varied ways and shots. As in the benchmark, large objects are preferred."""

    @functools.cache
    def get_support(index: int, label: int, classes: tuple[int, ...]) -> Support:
        lookup_table = build_label_lookup_table([0, *classes], ignored=set(classes) - {label})
        labels = torch.from_numpy(lookup_table[images[index].labels])
        return matcher.prepare_support(images[index].features, labels, len(classes))

    for set_index in range(SETS_PER_ROUND):
        classes = novel if set_index % 3 else rng.sample(novel, rng.randint(1, len(novel)))
        shots = rng.choice(SHOTS)
        preferred_area = rng.choice([SMALL_OBJECT, LARGE_OBJECT, LARGE_OBJECT])
        supports = []
        for label in classes:
            areas = {i: image.areas[label] for i, image in enumerate(images) if image.areas[label]}
            pool = sorted(areas, key=lambda i: (areas[i] < preferred_area, areas[i] < SMALL_OBJECT, rng.random()))
            supports += [get_support(index, label, tuple(classes)) for index in pool[:shots]]
        yield to_device(torch.tensor(classes), matcher.mean.device), matcher.build_bank(supports)


def compute_first_inputs(matcher: Matcher, query: Query, bank: Bank) -> tuple[Tensor, Tensor]:
    features = matcher.compute_match_features(query, bank)
    column = MATCH_FEATURES.index("discriminant")
    discriminant = torch.maximum(features[..., column], features[..., len(MATCH_FEATURES) + column])
    return features, (discriminant.clamp(min=0) / HARD_DISCRIMINANT).square()


def compute_context_inputs(trained: Matcher, matcher: Matcher, query: Query, bank: Bank) -> tuple[Tensor, Tensor]:
    logits = trained.run_mlp(matcher.compute_match_features(query, bank))
    return compute_context_features(query, bank, logits), (logits - HARD_LOGIT).exp()


def sample_rows(features: Tensor, hardness: Tensor, fractions: Tensor, classes: Tensor, image_weights: Tensor) -> Rows:
    """Keep positives and hard negatives. Easy negatives are subsampled, and weighted by the inverse rate."""
    labeled = fractions.sum(2, keepdim=True)  # (B, N, 1)
    class_fractions = fractions[..., classes]  # (B, N, K)
    rate = torch.where(class_fractions > 0, 1, hardness.clamp(MIN_SAMPLING_RATE, 1))
    rate *= (ROWS_PER_MAP / rate.sum(1, keepdim=True)).clamp(max=1)
    drawn = ((torch.rand_like(rate) < rate) & (labeled > 0)).nonzero(as_tuple=True)
    weights = image_weights[:, None, None] * labeled / rate
    return Rows(features[drawn], (class_fractions / labeled)[drawn], weights[drawn], classes[drawn[2]])


def iterate_query_batches(images: list[BaseImage], novel: list[int]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield features (B, C, h, w), fractions (B, N, K) and weights (B,).

    Half of the images without a `novel` class are enough, at twice the weight.
    """
    weights = [1 if any(image.areas[label] for label in novel) else 2 for image in images]
    indices = [index for index, weight in enumerate(weights) if index % weight == 0]

    def get_batch_size(index: int) -> int:
        return max(1, QUERY_BATCH_PATCHES // len(images[index].fractions))

    for batch in group_into_batches(indices, lambda index: images[index].features.shape, get_batch_size):
        features = torch.stack([images[index].features for index in batch])
        fractions = torch.stack([images[index].fractions for index in batch])
        yield features, fractions, to_device(torch.tensor([weights[index] for index in batch]), features.device)


def iterate_episode_rows(
    images: list[BaseImage], compute_inputs: FeatureFunction, rng: random.Random
) -> Iterator[Rows]:
    present = [label for label in range(1, len(images[0].areas)) if any(image.areas[label] for image in images)]
    ways = min(MAX_WAYS, math.ceil(len(present) / 4))
    num_queries = min(QUERIES_PER_ROUND, math.ceil(len(images) / 3))
    label_queue: list[int] = []
    for _ in tqdm(range(ROUND_COUNT), "matcher episodes", leave=False, delay=2):
        label_queue += rng.sample(present, len(present))
        held_out = list(dict.fromkeys(label_queue[:ways]))
        del label_queue[:ways]
        shuffled = rng.sample(images, len(images))
        queries = shuffled[:num_queries]
        others = shuffled[num_queries:]
        novel = [label for label in held_out if any(image.areas[label] for image in others)]
        if not novel:
            continue
        matcher = build_matcher(others, held_out, ROUND_PATCHES)
        sets = list(sample_support_sets(matcher, others, novel, rng))
        for features, fractions, weights in iterate_query_batches(queries, novel):
            query = matcher.prepare_query(features)
            for classes, bank in rng.sample(sets, SETS_PER_QUERY):
                yield sample_rows(*compute_inputs(matcher, query, bank), fractions, classes, weights)


def fit_mlp(mlp: nn.Sequential, rows: Rows, noise: float, bias: float, extra_bias: Tensor) -> None:
    """Train `mlp` on `rows`, with equal total weight for each class, to predict the logit plus both biases."""
    mean = rows.features.mean(0)
    std = rows.features.std(0, correction=0) + 1e-3
    features = (rows.features - mean) / std
    class_areas = rows.weights.new_zeros(IGNORE_INDEX).index_add_(0, rows.classes, rows.fractions * rows.weights)
    areas = class_areas[rows.classes]
    weights = rows.weights / (areas + areas.median() / 4 + 1)
    weights = weights / weights.mean()
    optimizer = torch.optim.AdamW(mlp.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LR * (min(1, (step + 1) / WARMUP_STEPS) * (1 - step / STEP_COUNT))
        batch = torch.randint(len(features), (BATCH_SIZE,), device=features.device)
        inputs = features[batch]
        with torch.enable_grad():
            logits = mlp(inputs + noise * torch.randn_like(inputs))[:, 0] - extra_bias[batch]
            F.binary_cross_entropy_with_logits(logits, rows.fractions[batch], weights[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    hidden_weight, hidden_bias, _, output_bias = mlp.parameters()
    # An input that never varied, such as a rival's logit where there are few base classes, has an untrained weight.
    hidden_weight.mul_(rows.features.amax(0) > rows.features.amin(0))
    hidden_weight.div_(std)  # folds the normalization into the layer
    hidden_bias.sub_(hidden_weight @ mean)
    output_bias.add_(bias)


def fit_first_mlp(matcher: Matcher, rows: Rows) -> None:
    mlp = nn.Sequential(matcher.hidden, nn.GELU(), matcher.output)
    fit_mlp(mlp, rows, NOISE, FIRST_BIAS, torch.zeros_like(rows.weights))


def fit_context_mlp(matcher: Matcher, images: list[BaseImage], seed: int) -> None:
    rows = gather_rows(images, seed + 1, functools.partial(compute_context_inputs, matcher))
    if rows and matcher.context:
        is_one_shot = rows.features[:, CONTEXT_FEATURES.index("shots")] == 0  # the feature is a logarithm
        fit_mlp(matcher.context, rows, CONTEXT_NOISE, CONTEXT_BIAS, ONE_SHOT_BIAS * is_one_shot)
    else:
        matcher.context = None


def gather_rows(
    images: list[BaseImage], seed: int, compute_inputs: FeatureFunction = compute_first_inputs
) -> Rows | None:
    torch.manual_seed(seed)
    parts = list(iterate_episode_rows(images, compute_inputs, random.Random(seed)))
    if not any(part.fractions.any() for part in parts):
        return None
    return Rows(*map(torch.cat, zip(*parts)))


@torch.no_grad()
def train_matcher(
    model: EncoderDecoder,
    samples: list[Sample],
    pixel_counts: ClassPixelCounts,
    base: list[int],
    seed: int,
    cache: str | Path,
    worker_count: int,
) -> Matcher | None:
    """Train on the `base` labels of `samples`. Return None if no base class is in enough of them."""
    samples = select_samples(samples, pixel_counts, base)
    lookup_table = build_label_lookup_table(base)
    dataset = SegmentationDataset(samples, model.classes, model.get_resizer(), lookup_table, resize_labels=False)
    images = load_base_images(model, cache_features(model, dataset, cache, worker_count), worker_count)
    rows = gather_rows(images, seed)
    if not rows:
        print("No base class is in enough training images for a matcher, so this model has none.")
        return None
    matcher = build_matcher(images, [], FINAL_PATCHES)
    fit_first_mlp(matcher, rows)
    fit_context_mlp(matcher, images, seed)
    return matcher.requires_grad_(False)
