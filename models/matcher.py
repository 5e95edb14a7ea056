"""Matcher: a few-shot head that fits novel classes to labeled feature maps in closed form, with no gradient step.

For each query patch and class, it computes a few match features, such as the cosine to the class's prototype. One small
MLP, shared by all classes, maps those to a logit. A second MLP revises the logit from the rest of the query. The
weights are the "matcher" entry of a segshot checkpoint.

    matcher = Matcher.from_state(torch.load("default.pt")["matcher"])
    support = matcher.prepare_support(features, labels, num_classes=2)   # (C, h, w); (H, W) of 0, 1, 2 and 255
    match = matcher(matcher.prepare_query(query_features), matcher.build_bank([support]))
    probabilities = compute_probabilities(match.logits, compute_edge_weights(query_images))

Shapes: B batch, C channels, H W pixels, h w grid, N patches, K novel classes, E exemplars, S supports.
Index 0 of 1 + K is the background: everything that is no novel class.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MATCH_FEATURES = (
    "prototype", "discriminant", "probe", "nearest", "nearest other", "region",
    "base class", "objectness", "length", "coherence",
)  # fmt: skip
MLP_INPUT_COUNT = 3 * len(MATCH_FEATURES) + 1  # per patch, 3x3 neighborhood and best match; then the shot count
CONTEXT_FEATURES = (
    "logit", "pooled widely", "pooled tightly", "blurred", "query object", "relative object", "query background",
    "peak", "area", "best rival", "attention", "pooled attention", "objectness", "shots",
)  # fmt: skip
EPS = 1e-6

# Building a bank
SHRINKAGE = 0.7  # of the within-class covariance, towards the identity
MAX_SUPPORT_EXEMPLARS = 20  # per label
MAX_BANK_EXEMPLARS = 2048  # per label
PATCHES_PER_EXEMPLAR = 4
K_MEANS_ITERATIONS = 2
FULL_WEIGHT_AREA = 10  # in patches; a smaller object has proportionally less weight in its prototype
MIN_PROBE_PENALTY = 0.05
DISCRIMINANT_PENALTY = 6  # in units of a channel's mean variance

# Matching a query
REGION_SHARPNESS = 5
BEST_MATCH_SHARPNESS = 30
LENGTH_RANGE = (0.5, 2.0)
MAX_SHOTS = 5  # the largest shot count in the MLP's training
SIMILARITY_RANGE = (0.45, 0.65)  # of a query to the supports; across it, the probe replaces the MLP
PROBE_SCALE = 8
UNEXPLAINED_TO_BACKGROUND = 0.25  # the background's share of the score that the probe gives to no label
EXEMPLAR_WEIGHT = 2
MAX_COSINE = 1.02  # above 1, so that no distance is zero
BASE_SUPPRESSION = 0.9
MIN_DECODER_PROBABILITY = 0.7  # in the supports' domain, a base class needs this mean probability,
MIN_BASE_PROBE_SCORE = 0.5  # or this mean score from the matcher's own probe

# Context features
MAX_LOGIT = 8
WIDE_POOLING_SHARPNESS = 8  # inverse temperature of a softmax over the query's patches
TIGHT_POOLING_SHARPNESS = 16
BLUR_SIZE = 5  # patches
CONFIDENT_LOGIT = 1  # patches above this logit form the query's own prototype of a class
FALLBACK_WEIGHT = 1e-4  # lets the most probable patches form it where none is confident
PEAK_PATCHES = 8
MIN_AREA = 3e-3
MIN_FOREGROUND_COSINE = 0.1
ATTENTION_SHARPNESS = 20
MIN_ATTENTION = 0.1  # relative to uniform attention

# Edge-aware smoothing
CELL_SIZE = 3  # pixels
NEIGHBOR_OFFSETS = [(0, 0)] + [
    (y * step, x * step) for step in (1, 2, 4, 7) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x
]
COLOR_SHARPNESS = 4
SMOOTHING_ITERATIONS = 3
MIN_LOG_PROBABILITY = -20  # avoids subnormal floats, which are slow


class Support(NamedTuple):
    """One support image, independent of the others in its set."""

    patches: Tensor  # (N, C), whitened and of unit length
    fractions: Tensor  # (N, 1 + K): the fraction of each patch that has each label
    exemplars: dict[int, Tensor]  # by label: k-means centroids (E, C) of its patches


class Query(NamedTuple):
    """The features of a batch of query images that do not depend on the bank."""

    patches: Tensor  # (B, N, C)
    wide_weights: Tensor  # (B, N, N): a softmax over each patch's cosines to all patches
    tight_weights: Tensor  # (B, N, N): the same, at a lower temperature
    regions: Tensor  # (B, N, C): each patch's average with similar patches
    base_scores: Tensor  # (B, N, base classes), by the matcher's own probe
    base_probabilities: Tensor  # (B, N, base classes), by the base decoder
    shared_features: Tensor  # (B, N, 3): the match features that are equal for all classes
    grid: tuple[int, int]


class Match(NamedTuple):
    logits: Tensor  # (B, K, h, w): each class against the background
    similarity: Tensor  # (B,): the mean cosine of the image's patches to their nearest exemplars
    in_domain: Tensor  # bool (B,): whether `similarity` is past the middle of SIMILARITY_RANGE
    spurious: Tensor  # bool (B, 1 + base classes): predicted only weakly, in an in-domain image


class Bank(nn.Module):
    """The statistics of a support set that matching needs."""

    prototypes: Tensor  # (K, C)
    discriminants: Tensor  # (K, C)
    probe: Tensor  # (1 + K, C)
    exemplars: Tensor  # (E, C), in the order of their labels
    base_dissimilarity: Tensor  # (K, base classes): 1 where the supports do not resemble that base class
    shots: Tensor  # (K,)

    def __init__(self, exemplar_counts: list[int], **tensors: Tensor) -> None:
        super().__init__()
        self.exemplar_counts = exemplar_counts
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def compute_centroids(patches: Tensor) -> Tensor:
    """Cluster unit vectors `patches` (N, C) by spherical k-means, and return the centroids (E, C)."""
    count = min(MAX_SUPPORT_EXEMPLARS, math.ceil(len(patches) / PATCHES_PER_EXEMPLAR))
    spacing = len(patches) // count
    centroids = patches[len(patches) // (2 * count) :: spacing][:count]
    for _ in range(K_MEANS_ITERATIONS):
        nearest = (patches @ centroids.T).argmax(1)
        centroids = F.normalize(torch.zeros_like(centroids).index_add_(0, nearest, patches))
    return centroids


def solve_ridge(gram: Tensor, penalty: Tensor, targets: Tensor) -> Tensor:
    """Solve (`gram` + diag(`penalty`)) x = target for each row of `targets` (K, C), and return (K, C)."""
    factor = torch.linalg.cholesky(gram + penalty.expand(len(gram)).diag())
    return torch.cholesky_solve(targets.T, factor).T


class Matcher(nn.Module):
    """A Query and a Bank -> a Match. Its buffers are statistics of the base classes' features."""

    mean: Tensor
    whitening: Tensor
    spread: Tensor
    base_probe: Tensor
    objectness: Tensor

    def __init__(self, channels: int, base_classes: int, width: int = 48, has_context: bool = True) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("whitening", torch.eye(channels))
        self.register_buffer("spread", torch.ones(channels) / channels)  # the patches' variance per whitened axis
        self.register_buffer("base_probe", torch.zeros(base_classes, channels))
        self.register_buffer("objectness", torch.zeros(channels))
        self.hidden = nn.Linear(MLP_INPUT_COUNT, width)
        self.output = nn.Linear(width, 1)
        self.context = None
        if has_context:
            self.context = nn.Sequential(nn.Linear(len(CONTEXT_FEATURES), width), nn.GELU(), nn.Linear(width, 1))

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "Matcher":
        has_context = "context.0.bias" in state
        matcher = cls(len(state["mean"]), len(state["base_probe"]), len(state["hidden.bias"]), has_context)
        matcher.load_state_dict(state)
        return matcher.requires_grad_(False)

    def fit_statistics(self, features: Tensor, fractions: Tensor) -> None:
        """Set the buffers from base patches `features` (N, C) and their class `fractions` (N, base classes).

        Whitening shrinks the directions that vary within a class. It ignores the background, which has the novel
        classes.
        """
        C = len(self.mean)
        identity = torch.eye(C, device=features.device)
        objects = [features[fraction > 0.5] for fraction in fractions.T]
        deviations = torch.cat([patches - patches.mean(0) for patches in objects])
        covariance = deviations.T @ deviations
        covariance = covariance / covariance.diag().mean().clamp(min=EPS**2) + SHRINKAGE * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T

        self.mean = features.mean(0)
        patches = (features - self.mean) @ whitening
        mean_length = patches.norm(dim=1).mean().clamp(min=EPS**2)
        patches = F.normalize(patches)
        spread, axes = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu())  # Apple's MPS has no eigh
        axes = axes.to(patches)
        self.spread = spread.to(patches)
        self.whitening = whitening @ axes / mean_length

        class_means = fractions.T @ patches @ axes / fractions.sum(0)[:, None].clamp(min=EPS)
        probe = class_means / (self.spread + 1 / C)
        self.base_probe = probe / (probe * class_means).sum(1, keepdim=True).clamp(min=EPS)  # a class's mean scores 1
        self.objectness = F.normalize(F.normalize(class_means).sum(0), dim=0)

    def whiten(self, features: Tensor) -> Tensor:
        """Map `features` (..., C, h, w) to whitened patches (..., N, C)."""
        return (features.flatten(-2).mT - self.mean) @ self.whitening

    def prepare_support(self, features: Tensor, labels: Tensor, num_classes: int) -> Support:
        """`features` are (C, h, w). `labels` (H, W) are 0 for background, 1 to `num_classes`, and 255 if ignored."""
        h, w = features.shape[1:]
        patches = F.normalize(self.whiten(features))
        fractions = torch.zeros(1 + num_classes, h * w, device=labels.device)
        exemplars = {}
        areas = labels.flatten().bincount()[: 1 + num_classes]
        for label in areas.nonzero().flatten().tolist():
            fraction = F.adaptive_avg_pool2d((labels == label)[None].float(), (h, w)).flatten()
            fractions[label] = fraction
            exemplars[label] = compute_centroids(patches[fraction >= fraction.max() / 2])
        return Support(patches, fractions.T.to(patches.device), exemplars)

    def build_bank(self, supports: Sequence[Support]) -> Bank:
        """Fit the probe, prototypes and discriminants to `supports`, and collect their exemplars."""
        C = len(self.mean)
        areas = torch.stack([support.fractions.sum(0) for support in supports])  # (S, 1 + K)
        sums = torch.stack([support.fractions.T @ support.patches for support in supports])  # (S, 1 + K, C)
        total_area = areas.sum().clamp(min=1)

        # The probe: ridge regression from patches to labels, weighted by 1 / sqrt(the label's area).
        label_weights = areas.sum(0).clamp(min=1).rsqrt()
        label_weights *= total_area / (areas.sum(0) @ label_weights).clamp(min=EPS)
        gram = sums.new_zeros(C, C)
        targets = torch.zeros_like(sums[0])
        for patches, fractions, _ in supports:
            weighted = patches * (fractions @ label_weights)[:, None]
            gram.addmm_(weighted.T, patches)
            targets.addmm_(F.normalize(fractions, p=1).T, weighted)
        variance = 1 - (sums.sum((0, 1)) / total_area).square().sum()  # low in a narrow domain
        probe = solve_ridge(gram, variance.clamp(min=MIN_PROBE_PENALTY), targets)

        # Prototypes, and discriminants against the supports and the base statistics together.
        class_areas = areas[:, 1:, None]
        class_sums = sums[:, 1:]
        support_weights = class_areas.clamp(max=FULL_WEIGHT_AREA)
        support_means = class_sums / class_areas.clamp(min=EPS**2)
        class_means = (support_weights * support_means).sum(0) / support_weights.sum(0).clamp(min=EPS**2)
        prototypes = F.normalize((support_weights * F.normalize(class_sums, dim=2)).sum(0))
        discriminants = solve_ridge(gram / total_area, self.spread + DISCRIMINANT_PENALTY / C, prototypes)
        discriminants /= (discriminants * class_means).sum(1, keepdim=True).clamp(min=EPS)

        exemplars = []
        for label in range(len(probe)):
            by_support = [support.exemplars[label] for support in supports if label in support.exemplars]
            label_exemplars = torch.cat(by_support) if by_support else gram.new_zeros(1, C)  # zeros if absent
            exemplars.append(label_exemplars[:: math.ceil(len(label_exemplars) / MAX_BANK_EXEMPLARS)])
        return Bank(
            [len(group) for group in exemplars],
            prototypes=prototypes,
            discriminants=discriminants,
            probe=probe,
            exemplars=torch.cat(exemplars),
            base_dissimilarity=1 - (class_means @ self.base_probe.T).clamp(0, 1),
            shots=areas[:, 1:].count_nonzero(0),
        )

    def prepare_query(self, features: Tensor, base_logits: Tensor | None = None) -> Query:
        """`features` are (B, C, h, w). `base_logits`, on any grid, are needed only if base classes are predicted."""
        h, w = features.shape[2:]
        whitened = self.whiten(features)  # (B, N, C)
        patches = F.normalize(whitened, dim=2)
        cast_patches = patches.to(features.dtype)  # the N x N products dominate the time, and need no float32
        cosines = cast_patches @ cast_patches.mT  # (B, N, N)
        regions = ((REGION_SHARPNESS * cosines).softmax(2) @ cast_patches).float()  # (B, N, C)
        objectness = patches @ self.objectness  # (B, N)
        length = whitened.norm(dim=2).clamp(*LENGTH_RANGE).log()
        coherence = regions.norm(dim=2)
        shared_features = torch.stack([objectness, length, coherence], 2)

        base_scores = (patches @ self.base_probe.T).clamp(0, 1)  # (B, N, base classes)
        if base_logits is None:
            base_probabilities = torch.zeros_like(base_scores)
        else:
            grid_probabilities = F.adaptive_avg_pool2d(base_logits.float().softmax(1), (h, w))
            base_probabilities = grid_probabilities[:, 1:].flatten(2).mT
        regions = F.normalize(regions, dim=2)
        wide = (WIDE_POOLING_SHARPNESS * cosines).softmax(2)
        tight = (TIGHT_POOLING_SHARPNESS * cosines).softmax(2)
        return Query(patches, wide, tight, regions, base_scores, base_probabilities, shared_features, (h, w))

    def compute_match_features(self, query: Query, bank: Bank) -> Tensor:
        """Return the first MLP's inputs, (B, N, K, MLP_INPUT_COUNT)."""
        patches = query.patches
        B, N, _ = patches.shape
        K = len(bank.prototypes)
        cosines = (patches @ bank.exemplars.T).split(bank.exemplar_counts, 2)
        nearest = torch.stack([group.amax(2) for group in cosines], 2)  # (B, N, 1 + K)
        first, second = nearest.topk(2).values.split(1, 2)  # (B, N, 1) each
        class_features = [
            patches @ bank.prototypes.T,
            patches @ bank.discriminants.T,
            patches @ bank.probe[1:].T,
            nearest[..., 1:],
            torch.where(nearest[..., 1:] == first, second, first),
            query.regions @ bank.prototypes.T,
            (query.base_scores[:, :, None] * bank.base_dissimilarity).amax(3),
        ]  # (B, N, K) each, in the order of MATCH_FEATURES
        shared_features = query.shared_features[:, :, None].expand(B, N, K, -1)
        at_patch = torch.cat([torch.stack(class_features, 3), shared_features], 3)  # (B, N, K, features)

        maps = at_patch.view(B, *query.grid, -1).permute(0, 3, 1, 2)
        neighborhood = F.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)
        neighborhood = neighborhood.permute(0, 2, 3, 1).reshape(at_patch.shape)

        discriminant = neighborhood[..., MATCH_FEATURES.index("discriminant")]
        weights = (BEST_MATCH_SHARPNESS * discriminant).softmax(1)  # (B, N, K)
        at_best_match = (weights[..., None] * neighborhood).sum(1, keepdim=True).expand_as(at_patch)
        shots = bank.shots.clamp(1, MAX_SHOTS).log()[:, None].expand(B, N, K, 1)
        return torch.cat([at_patch, neighborhood, at_best_match, shots], 3)

    def run_mlp(self, features: Tensor) -> Tensor:
        """Map match `features` (..., MLP_INPUT_COUNT) to logits (...)."""
        return self.output(F.gelu(self.hidden(features)))[..., 0]

    def forward(self, query: Query, bank: Bank) -> Match:
        features = self.compute_match_features(query, bank)
        nearest_class = features[..., MATCH_FEATURES.index("nearest")]  # (B, N, K)
        nearest_other = features[..., MATCH_FEATURES.index("nearest other")]

        # A base class's probability lowers a novel logit, unless the novel supports resemble that base class.
        suppression = BASE_SUPPRESSION * query.base_probabilities @ bank.base_dissimilarity.T  # (B, N, K)
        mlp_logits = self.run_mlp(features) + torch.log1p(-suppression)
        if self.context is not None:  # its weight is 1 / shots
            context_logits = self.context(compute_context_features(query, bank, mlp_logits))[..., 0]
            mlp_logits = mlp_logits.lerp(context_logits, 1 / bank.shots.clamp(min=1))

        # Logits from the supports alone. The nearest exemplars separate classes that a linear probe cannot.
        probe = query.patches @ bank.probe.T  # (B, N, 1 + K)
        unexplained = 1 - probe.sum(2, keepdim=True)
        background = probe[..., :1] + UNEXPLAINED_TO_BACKGROUND * unexplained
        distance_ratio = (MAX_COSINE - nearest_other) / (MAX_COSINE - nearest_class)
        probe_logits = PROBE_SCALE * (probe[..., 1:] - background) + EXEMPLAR_WEIGHT * distance_ratio.log()

        # They replace the MLP's in images similar to the supports, except at patches far from every exemplar.
        low, high = SIMILARITY_RANGE
        similarity = torch.maximum(nearest_class[..., :1], nearest_other[..., :1])  # (B, N, 1)
        progress = (similarity - low) / (high - low)
        image_weight = progress.mean(1, keepdim=True).clamp(0, 1)  # (B, 1, 1)
        patch_weight = (progress + 1).clamp(0, 1)
        logits = mlp_logits.lerp(probe_logits, image_weight * patch_weight)
        logits = logits.masked_fill(bank.shots == 0, -torch.inf)  # (B, N, K)

        in_domain = image_weight.flatten() > 0.5
        spurious = find_weak_base_classes(query, logits) & in_domain[:, None]
        return Match(logits.mT.unflatten(2, query.grid), similarity.mean((1, 2)), in_domain, F.pad(spurious, (1, 0)))


def compute_context_features(query: Query, bank: Bank, logits: Tensor) -> Tensor:
    """Map the first MLP's `logits` (B, N, K) to the second MLP's inputs (B, N, K, len(CONTEXT_FEATURES)).

    They extend a partial match to the whole object, where the supports show only a part of it.
    """
    patches = query.patches
    N = patches.shape[1]
    logits = logits.clamp(-MAX_LOGIT, MAX_LOGIT).masked_fill(bank.shots == 0, -MAX_LOGIT)
    probabilities = logits.sigmoid()

    # Logits averaged over similar patches, and over adjacent ones.
    def pool_patches(weights: Tensor, values: Tensor) -> Tensor:
        return (weights @ values.to(weights.dtype)).float()

    maps = logits.mT.unflatten(2, query.grid)
    blurred = F.avg_pool2d(maps, BLUR_SIZE, stride=1, padding=BLUR_SIZE // 2, count_include_pad=False).flatten(2).mT

    # Cosines to the query's own prototypes of each class and of its background.
    foreground_weights = (2 * (logits - CONFIDENT_LOGIT)).sigmoid() + FALLBACK_WEIGHT * logits.clamp(max=0).exp()
    foreground_cosines = patches @ F.normalize(patches.mT @ foreground_weights, dim=1)  # (B, N, K)
    background_cosines = patches @ F.normalize(patches.mT @ (1 - probabilities), dim=1)
    total_weight = foreground_weights.sum(1, keepdim=True)
    mean_foreground_cosine = (foreground_weights * foreground_cosines).sum(1, keepdim=True) / total_weight

    # The attention of each class's exemplars over the query's patches.
    weights = (ATTENTION_SHARPNESS * patches @ bank.exemplars.T).softmax(1).split(bank.exemplar_counts, 2)
    attention = (N * torch.stack([by_exemplar.mean(2) for by_exemplar in weights[1:]], 2) + MIN_ATTENTION).log()

    first, second = F.pad(logits, (1, 0), value=-MAX_LOGIT).topk(2).values.split(1, 2)
    features = [
        logits,
        pool_patches(query.wide_weights, logits),
        pool_patches(query.tight_weights, logits),
        blurred,
        foreground_cosines,
        foreground_cosines / mean_foreground_cosine.clamp(min=MIN_FOREGROUND_COSINE),
        background_cosines,
        logits.topk(min(N, PEAK_PATCHES), 1).values.mean(1, keepdim=True),
        (probabilities.mean(1, keepdim=True) + MIN_AREA).log(),
        torch.where(logits == first, second, first),
        attention,
        pool_patches(query.wide_weights, attention),
        query.shared_features[..., :1],
        bank.shots.clamp(1, MAX_SHOTS).log(),
    ]  # in the order of CONTEXT_FEATURES
    return torch.stack([cue.expand_as(logits) for cue in features], 3)


def find_weak_base_classes(query: Query, logits: Tensor) -> Tensor:
    """Return bool (B, base classes): those that the decoder and the probe both score low outside novel objects."""
    in_background = logits.amax(2, keepdim=True) < 0
    mass = query.base_probabilities * in_background  # (B, N, base classes)
    total = mass.sum(1)
    is_decoder_uncertain = mass.square().sum(1) < MIN_DECODER_PROBABILITY * total
    is_probe_uncertain = (mass * query.base_scores).sum(1) < MIN_BASE_PROBE_SCORE * total
    return is_decoder_uncertain & is_probe_uncertain


def shift_to_neighbors(x: Tensor) -> list[Tensor]:
    """Return `x` (B, C, h, w) shifted by each of NEIGHBOR_OFFSETS, with replicated borders."""
    h, w = x.shape[2:]
    radius = max(max(NEIGHBOR_OFFSETS))
    padded = F.pad(x, (radius, radius, radius, radius), mode="replicate")
    rows = {dy: padded.narrow(2, radius + dy, h) for dy in dict(NEIGHBOR_OFFSETS)}
    return [rows[dy].narrow(3, radius + dx, w) for dy, dx in NEIGHBOR_OFFSETS]


def compute_edge_weights(images: Tensor) -> Tensor:
    """Map normalized `images` (B, 3, H, W) to (B, neighbors, H / CELL_SIZE, W / CELL_SIZE).

    Each cell's weights sum to 1, and are highest for the neighbors that are closest in color.
    """
    colors = F.avg_pool2d(images, CELL_SIZE, ceil_mode=True)
    differences = torch.stack(shift_to_neighbors(colors), 1).sub_(colors[:, None])  # (B, neighbors, 3, h, w)
    distances = differences.abs_().sum(2)
    return (-COLOR_SHARPNESS * distances).clamp(min=MIN_LOG_PROBABILITY).softmax(1)


def apply_edge_aware_smoothing(logits: Tensor, edges: Tensor) -> Tensor:
    """Map `logits` (B, K, h, w) to probabilities on the grid of `edges`, averaged with those weights."""
    log_probabilities = logits.float().log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)
    x = F.interpolate(log_probabilities, edges.shape[2:], mode="bicubic").contiguous().softmax(1)
    weights = edges.split(1, 1)
    for _ in range(SMOOTHING_ITERATIONS):
        average = torch.zeros_like(x)
        for weight, neighbor in zip(weights, shift_to_neighbors(x)):
            average.addcmul_(weight, neighbor)
        x = average
    return x


def compute_probabilities(logits: Tensor, edges: Tensor) -> Tensor:
    """Map a Match's `logits` (B, K, h, w) to smoothed probabilities (B, 1 + K) on the grid of `edges`."""
    with_background = F.pad(logits, (0, 0, 0, 0, 1, 0))
    return apply_edge_aware_smoothing(with_background, edges)
