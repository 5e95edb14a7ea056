"""Pixel head: fits novel classes to one or more images, with dense masks or scribbles, in about a second.

It has no pretrained weights, and works in three steps:

1. A ridge regression on a frozen encoder's patches gives coarse logits, in closed form.
2. Those are adapted to each image, by the image's own class prototypes and color histograms.
3. A small MLP corrects them at each pixel from a filter bank. It trains on sampled pixels, so ignored ones are free.

    examples = [Example(image, features, labels)]       # (1, 3, H, W); (1, C, h, w); (H, W) of 0 to K and 255
    head = PixelHeadTrainer(examples, num_classes=2).fit()
    probabilities = head(query_images, query_features)  # (B, 1 + K, H, W)

Images are ImageNet-normalized. Channels after the first three are further bands, in any units and with NaN for no data.
Two inputs are optional: `prior_logits` from another model, which are added to the ridge's, and `smooth`, a function
that replaces the softmax of the coarse logits.

Shapes: B batch, C channels, H W pixels, h w grid, N patches or pixels, K classes beside the background, D bands.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORE_INDEX = 255
EPS = 1e-3

# Coarse logits
RIDGE_PENALTY = 0.6
BIAS_INPUT = 10  # the constant input; it is large, so that the bias is hardly penalized
RIDGE_TARGET = 1.25  # the score of a patch's own label; the other labels' is 0
RIDGE_SCALE = 3.2  # converts scores to logits
PRIOR_WEIGHT = 0.6
MIN_PRIOR_LOGIT = -10

# Adaptation to each image
PROTOTYPE_SHARPNESS = 3  # the inverse temperature of the probabilities that weight a prototype's patches
PROTOTYPE_WEIGHT = 2  # converts a cosine to a logit
COLOR_BINS = 8  # along each of three axes
COLOR_RANGE = 5  # that the bins cover, in the image's standard deviations
MIN_COLOR_STD = 0.02
HISTOGRAM_SMOOTHING = 1 / 3  # pixels that are added to every bin
MAX_COLOR_EVIDENCE = 4  # in logits
CLASS_AREA_EXPONENT = 0.3  # 0 takes a color's likelihood ratio, and 1 its posterior
COLOR_WEIGHT = 0.55

# The filter bank and the MLP
FILTER_SCALES = ((1, 0.7), (1, 1.6), (2, 1.75), (4, 1.75))  # each is a stride, and a Gaussian's sigma in strides
FINE_SCALE_COUNT = 2  # the other scales are resized to stride 2
RGB_CHANNELS = 3
GRAY_FILTER_COUNT = 5  # per scale, for the gray image and for each band
MLP_WIDTH = 32
CHUNK_PIXELS = 2**16  # per pass of the MLP, which bounds its memory
MLP_WEIGHT = 0.75  # of the corrected probabilities, in their average with the coarse ones

# Training
SAMPLE_COUNT = 30_000
BALANCE_EXPONENT = 0.7  # 0 samples pixels uniformly, and 1 samples labels uniformly
STEP_COUNT = 250
WARM_START_STEPS = 80
WARM_START_LR_FACTOR = 0.5
BATCH_SIZE = 512
FIRST_LAYER_LR = 5e-2
LR = 8e-3
WEIGHT_DECAY = 0.1
WARMUP_FRACTION = 0.1
JITTER = 0.25  # the standard deviation of contrast and brightness noise; each channel's own is half that
COARSE_NOISE = 0.9  # in standard deviations; coarse logits are more accurate on examples than on queries

# Bands
SAMPLE_STRIDE = 4  # of the pixels from which a band's statistics are taken
RELEVANCE_SAMPLES = 200  # pixels of each label in each example
RELEVANCE_RANGE = (0.1, 0.3)  # a band's weight rises from 0 to 1 as the labels explain this much of its variance
BAND_COLOR_WEIGHT = 0.5  # in the distance between two colors
MIN_COPY_CORRELATION = 0.99  # of a band with red, green or blue
RIDGE_BAND_GAIN = 8  # a band weighs as much as this many squared encoder channels

# Scribbles
MAX_SCRIBBLE_FRACTION = 0.5  # a mask that labels more of its pixels is dense
PSEUDO_LABEL_COUNT = 20_000  # per image
COLOR_SAMPLE_COUNT = 100  # per label and image
COLOR_BANDWIDTH = 0.22
OTHER_IMAGES_WEIGHT = 0.3  # of the other images' color densities, relative to the image's own
LIKELIHOOD_EXPONENT = 0.6
EM_ITERATIONS = 10
INITIAL_CONFUSION = 0.2

SmoothingFunction = Callable[[Tensor], Tensor]  # logits (B, 1 + K, h, w) -> probabilities, on any grid


def apply_softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1)


class Example(NamedTuple):
    image: Tensor  # (1, 3 + D, H, W): normalized RGB, and any bands
    features: Tensor  # (1, C, h, w)
    labels: Tensor  # uint8 (H, W) on the CPU: 0 for the background, 1 to K, and 255 where ignored
    prior_logits: Tensor | None = None  # (1, 1 + K, h, w)
    smooth: SmoothingFunction = apply_softmax


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def apply_gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Blur `x` (B, C, H, W) along each axis. Columns serve as channels, since a convolution of few is slow."""
    radius = round(3 * sigma)
    offsets = torch.arange(-radius, radius + 1, dtype=x.dtype, device=x.device)
    kernel = (-0.5 * (offsets / sigma).square()).softmax(0)[:, None]
    maps = F.pad(x, (radius, radius, radius, radius), mode="replicate").flatten(0, 1)  # (B * C, H, W)
    for _ in range(2):
        column_count = maps.shape[2]
        columns = maps.mT[..., None].contiguous(memory_format=torch.channels_last)  # (B * C, W, H, 1)
        maps = F.conv2d(columns, kernel.expand(column_count, 1, -1, -1), groups=column_count)[..., 0]  # transposed
    return maps.unflatten(0, (-1, x.shape[1]))


def measure_bands(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center (D,) and scale (D,) of `values` (D, N). Neither NaN nor a few outliers move them."""
    if not len(values):  # an RGB image
        return values.new_empty(0), values.new_empty(0)
    centers = values.nanmedian(1).values.nan_to_num()
    deviations = (values - centers[:, None]).abs()
    scales = 2 * deviations.nanmedian(1).values
    scales = torch.where(scales > 0, scales, deviations.nanmean(1))  # for a band that is mostly constant
    return centers, torch.where(scales > 0, scales, 1)


def normalize_bands(bands: Tensor, centers: Tensor, scales: Tensor) -> Tensor:
    """`bands` are (..., D, H, W). Outliers are compressed, and no data becomes 0."""
    normalized = (bands - centers[:, None, None]) / scales[:, None, None]
    return normalized.masked_fill(normalized.isnan(), 0).asinh()


def count_filters(band_count: int) -> int:
    """Return the channel count of `apply_filter_bank`."""
    return RGB_CHANNELS + band_count + GRAY_FILTER_COUNT * (1 + band_count)


def convert_to_gray(images: Tensor) -> Tensor:
    """(B, 3 + D, H, W) -> (B, 1 + D, H, W): the mean of red, green and blue, and then the bands."""
    gray = images[:, :RGB_CHANNELS].mean(1, keepdim=True)
    return torch.cat([gray, images[:, RGB_CHANNELS:]], 1) if images.shape[1] > RGB_CHANNELS else gray


def compute_gradients(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences of `x` (..., H, W) along its height and along its width."""
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    return (x[..., 2:, 1:-1] - x[..., :-2, 1:-1]) / 2, (x[..., 1:-1, 2:] - x[..., 1:-1, :-2]) / 2


def apply_filter_bank(images: Tensor, stride: int, sigma: float) -> Tensor:
    """Map `images` (B, 3 + D, H, W) to (B, filters, H / stride, W / stride).

    The filters are the blurred colors, and then, for gray and for each band: the gradient's norm, the Hessian's two
    eigenvalues, the local standard deviation and the high-pass residual.
    """
    images = F.avg_pool2d(images, stride, ceil_mode=True) if stride > 1 else images
    color = apply_gaussian_blur(images, sigma)
    gray = convert_to_gray(color)
    high_pass = convert_to_gray(images) - gray
    dy, dx = compute_gradients(gray)
    dyy, dxy = compute_gradients(dy)
    _, dxx = compute_gradients(dx)
    gradient_norm = (dy.square() + dx.square()).sqrt()
    curvature = (dxx + dyy) / 2
    anisotropy = ((dxx - curvature).square() + dxy.square()).sqrt()
    local_std = apply_gaussian_blur(high_pass.square(), sigma).clamp(min=0).sqrt()
    return torch.cat([color, gradient_norm, curvature + anisotropy, curvature - anisotropy, local_std, high_pass], 1)


def compute_mlp_inputs(images: Tensor, coarse_maps: Tensor, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the MLP's inputs as two maps: the fine filters at stride 1, and all other inputs at stride 2."""
    maps = [apply_filter_bank(images, *scale) for scale in FILTER_SCALES]
    half = maps[FINE_SCALE_COUNT]
    coarse = [half, *(resize_like(x, half) for x in (*maps[FINE_SCALE_COUNT + 1 :], coarse_maps, log_probabilities))]
    return torch.cat(maps[:FINE_SCALE_COUNT], 1), torch.cat(coarse, 1)


def prepare_bands(images: Tensor, features: Tensor, centers: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` with their bands normalized, and `features` with each patch's mean of those."""
    if not len(centers):
        return images[:, :RGB_CHANNELS], features
    bands = normalize_bands(images[:, RGB_CHANNELS:], centers, scales)
    patch_size = math.ceil(images.shape[2] / features.shape[2]), math.ceil(images.shape[3] / features.shape[3])
    means = resize_like(F.avg_pool2d(bands, patch_size, ceil_mode=True), features)
    return torch.cat([images[:, :RGB_CHANNELS], bands], 1), torch.cat([features.float(), means], 1)


def score_image_prototypes(features: Tensor, logits: Tensor) -> Tensor:
    """Return (B, 1 + K, h, w): each patch's cosine to each label's prototype in its own image.

    A prototype is the mean of the standardized `features` (B, C, h, w), weighted by the softmax of `logits` on that
    grid. Cosines are scaled by the label's highest probability, so a label that the image lacks gets none.
    """
    patches = F.normalize(features.flatten(2))  # (B, C, N)
    weights = (PROTOTYPE_SHARPNESS * logits.flatten(2)).softmax(1)  # (B, 1 + K, N)
    prototypes = F.normalize(weights @ patches.mT, dim=2)  # (B, 1 + K, C)
    return (weights.amax(2, keepdim=True) * prototypes @ patches).view_as(logits)


def score_image_colors(images: Tensor, probabilities: Tensor) -> Tensor:
    """Return (B, 1 + K, h, w): each label's log-likelihood ratio of a cell's color, within its own image.

    The color histograms are weighted by `probabilities` (B, 1 + K, h, w), after sharpening them.
    """
    red, green, blue = resize_like(images[:, :RGB_CHANNELS], probabilities).flatten(2).unbind(1)  # (B, N) each
    colors = torch.stack([(red + green + blue) / 3**0.5, (red - blue) / 2**0.5, (red - 2 * green + blue) / 6**0.5], 1)
    colors = colors - colors.mean(2, keepdim=True)
    colors = colors / (colors.square().mean(2, keepdim=True).sqrt() + MIN_COLOR_STD)
    first, second, third = (COLOR_BINS * (colors / COLOR_RANGE + 0.5)).clamp(0, COLOR_BINS - 1).long().split(1, 1)
    weights = F.normalize(probabilities.flatten(2).square(), p=1)  # (B, 1 + K, N)
    bins = ((first * COLOR_BINS + second) * COLOR_BINS + third).expand_as(weights)
    areas = weights.mean(2, keepdim=True) + EPS**2  # (B, 1 + K, 1)
    histograms = (HISTOGRAM_SMOOTHING * areas).repeat(1, 1, COLOR_BINS**3).scatter_add(2, bins, weights)
    evidence = (F.normalize(histograms, p=1) / areas).log().clamp(-MAX_COLOR_EVIDENCE, MAX_COLOR_EVIDENCE)
    return (evidence + CLASS_AREA_EXPONENT * areas.log()).gather(2, bins).view_as(probabilities)


class PixelHead(nn.Module):
    """Images (B, 3 + D, H, W) and their features (B, C, h, w) -> probabilities (B, 1 + K, H, W)."""

    is_shown: Tensor  # bool (1 + K,): whether any example has each label
    feature_mean: Tensor  # (C + D,), of the examples' patches
    feature_std: Tensor
    band_centers: Tensor  # (D,)
    band_scales: Tensor

    def __init__(self, channels: int, num_classes: int, band_count: int = 0, is_adaptive: bool = True) -> None:
        """The heads in checkpoint formats 5 to 7 are not adaptive: they skip step 2."""
        super().__init__()
        label_count = 1 + num_classes
        self.is_adaptive = is_adaptive
        self.register_buffer("is_shown", torch.ones(label_count, dtype=torch.bool))
        self.register_buffer("feature_mean", torch.zeros(channels + band_count), persistent=is_adaptive)
        self.register_buffer("feature_std", torch.ones(channels + band_count), persistent=is_adaptive)
        self.register_buffer("band_centers", torch.zeros(band_count), persistent=band_count > 0)
        self.register_buffer("band_scales", torch.ones(band_count), persistent=band_count > 0)
        self.ridge = nn.Linear(channels + band_count, label_count)
        self.first = nn.Linear(len(FILTER_SCALES) * count_filters(band_count) + 3 * label_count, MLP_WIDTH)
        hidden = nn.Linear(MLP_WIDTH, MLP_WIDTH)
        self.rest = nn.Sequential(nn.ReLU(True), hidden, nn.ReLU(True), nn.Linear(MLP_WIDTH, label_count))
        nn.init.normal_(self.first.weight, std=0.3)

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "PixelHead":
        band_count = len(state.get("band_centers", ()))
        channels = state["ridge.weight"].shape[1] - band_count
        head = cls(channels, len(state["is_shown"]) - 1, band_count, is_adaptive="feature_mean" in state)
        head.load_state_dict(state)
        return head.requires_grad_(False)

    def compute_coarse_logits(
        self,
        images: Tensor,
        features: Tensor,
        prior_logits: Tensor | None,
        smooth: SmoothingFunction,
        blend_weight: Tensor | float = 1,
    ) -> tuple[Tensor, Tensor]:
        """Run steps 1 and 2. Return the MLP's coarse inputs, and log-probabilities (B, 1 + K) on `smooth`'s grid."""
        scores = self.ridge(features.float().movedim(1, 3)).movedim(3, 1)
        prior = torch.zeros_like(scores) if prior_logits is None else prior_logits.log_softmax(1)
        prior = prior.clamp(min=MIN_PRIOR_LOGIT)
        logits = prior.lerp(PRIOR_WEIGHT * prior + RIDGE_SCALE * scores, blend_weight)  # (B, 1 + K, h, w)
        if self.is_adaptive:
            standardized = (features - self.feature_mean[:, None, None]) / self.feature_std[:, None, None]
            logits = logits + PROTOTYPE_WEIGHT * score_image_prototypes(standardized, logits)
            smoothed = smooth(logits) + EPS
            probabilities = (smoothed.log() + COLOR_WEIGHT * score_image_colors(images, smoothed)).softmax(1)
        else:
            probabilities = smooth(logits)
        return torch.cat([prior, scores], 1), (probabilities + EPS).log()

    def forward(
        self,
        images: Tensor,
        features: Tensor,
        prior_logits: Tensor | None = None,
        smooth: SmoothingFunction = apply_softmax,
        blend_weight: Tensor | float = 1,
    ) -> Tensor:
        """`blend_weight` (B, 1, 1, 1) scales the ridge and the MLP: at 0, only `prior_logits` and step 2 are left."""
        images, features = prepare_bands(images, features, self.band_centers, self.band_scales)
        coarse_maps, log_probabilities = self.compute_coarse_logits(
            images, features, prior_logits, smooth, blend_weight
        )
        fine, coarse = compute_mlp_inputs(images, coarse_maps, log_probabilities)

        # The first layer is linear, so the coarse inputs pass through it before they are upsampled.
        B, fine_count, H, W = fine.shape
        fine_weight = self.first.weight[:, :fine_count].T.expand(B, -1, -1)
        coarse_weight = self.first.weight[:, fine_count:]
        coarse_hidden = F.linear(coarse.movedim(1, 3), coarse_weight, self.first.bias).movedim(3, 1)
        coarse_hidden = F.interpolate(coarse_hidden, (H, coarse.shape[3]), mode="bilinear")  # (B, width, H, W / 2)

        is_absent = ~self.is_shown[:, None, None]
        maps = fine, coarse_hidden, resize_like(log_probabilities, images)
        chunks = []
        for fine, coarse_hidden, log_probabilities in zip(*(x.split(max(1, CHUNK_PIXELS // W), 2) for x in maps)):
            hidden = resize_like(coarse_hidden, fine).flatten(2).mT  # (B, N, width)
            hidden.baddbmm_(fine.flatten(2).mT, fine_weight)
            correction = self.rest(hidden).mT.unflatten(2, (-1, W))  # (B, 1 + K, rows, W)
            corrected = (log_probabilities + correction).masked_fill_(is_absent, -torch.inf)
            chunks.append(log_probabilities.softmax(1).lerp(corrected.softmax(1), MLP_WEIGHT * blend_weight))
        return torch.cat(chunks, 2)


def sample_at_pixels(maps: Sequence[Tensor], positions: Tensor, size: Sequence[int]) -> Tensor:
    """Sample `maps`, (1, C, h, w) each, at N flat `positions` of an image of `size` (H, W). Return (N, all C)."""
    H, W = size
    centers = torch.stack([(positions % W + 0.5) / W, (positions // W + 0.5) / H], 1)
    grid = (2 * centers - 1)[None, None].to(maps[0].device)
    return torch.cat([F.grid_sample(x, grid, padding_mode="border", align_corners=False)[0, :, 0].T for x in maps], 1)


def is_scribble_mask(labels: Tensor) -> bool:
    """Return whether `labels` (H, W) are scribbles, and not a dense mask."""
    return int((labels != IGNORE_INDEX).count_nonzero()) < MAX_SCRIBBLE_FRACTION * labels.numel()


def estimate_color_density(colors: Tensor, samples: Tensor) -> Tensor:
    """Return the Gaussian kernel density (N,) of `samples` (M, channels) at `colors` (N, channels)."""
    exponents = torch.addmm(-0.5 * samples.square().sum(1), colors, samples.T)  # -0.5 * the squared distances,
    exponents -= 0.5 * colors.square().sum(1, keepdim=True)  # in place, since this is memory-bound
    return exponents.div_(COLOR_BANDWIDTH**2).clamp_(min=2 * MIN_PRIOR_LOGIT).exp_().mean(1)


def assign_pseudo_labels(prior: Tensor, likelihood: Tensor, is_shown: Tensor) -> Tensor:
    """Return each pixel's most probable label (N,), from its `prior` and its color's `likelihood`, (N, 1 + K) each.

    Scribbles lie on objects' centerlines, so `prior` gives a thin object its surroundings too. EM estimates the
    confusion matrix between the prior's labels and the colors' labels, which corrects that.
    """
    confusion = torch.eye(len(is_shown), device=prior.device).lerp(is_shown / is_shown.sum(), INITIAL_CONFUSION)
    for _ in range(EM_ITERATIONS):
        evidence = ((prior @ confusion) * likelihood).sum(1, keepdim=True)
        confusion = F.normalize(confusion * (prior.T @ (likelihood / evidence)), p=1)
    return ((prior @ confusion) * likelihood * is_shown).argmax(1)


def find_rgb_bands(examples: Sequence[Example]) -> Tensor:
    """Return bool (D,): whether a band is the red, green or blue of every example, and so would count twice."""
    correlations = []
    for example in examples:
        values = example.image[0, :, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].flatten(1)
        centered = F.normalize((values - values.nanmean(1, keepdim=True)).nan_to_num())
        correlations.append((centered[RGB_CHANNELS:] @ centered[:RGB_CHANNELS].T).amax(1))
    return torch.stack(correlations).amin(0) > MIN_COPY_CORRELATION


class PreparedExample(NamedTuple):
    """An example after its pixels are sampled."""

    features: Tensor
    labels: Tensor
    color_samples: dict[int, Tensor]  # (COLOR_SAMPLE_COUNT, 3 + D) for each label that has scribbles
    pixel_counts: Tensor  # (1 + K,), with pseudo-labels
    rows: Tensor  # (N, the MLP's inputs)
    row_labels: Tensor  # (N,)


class PixelHeadTrainer:
    """Samples the examples once, for any number of calls of `fit`. On a CPU, `seed` determines the result."""

    def __init__(self, examples: Sequence[Example], num_classes: int, seed: int = 0) -> None:
        self.label_count = 1 + num_classes
        self.seed = seed
        self.generator = torch.Generator().manual_seed(seed)
        self.device = examples[0].features.device
        band_samples = [x.image[0, RGB_CHANNELS:, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].flatten(1) for x in examples]
        self.band_statistics = measure_bands(torch.cat(band_samples, 1))
        prepared = list(map(self.prepare_example, examples))
        self.band_weights = self.compute_band_weights(prepared).masked_fill(find_rgb_bands(examples), EPS)  # (D,)
        maps = [example.features[0].flatten(1).float() for example in prepared]
        self.mean = torch.stack([x.mean(1) for x in maps]).mean(0)
        self.std = torch.stack([(x - self.mean[:, None]).square().mean(1) for x in maps]).mean(0).sqrt() + EPS
        self.std[len(self.std) - len(self.band_weights) :] /= RIDGE_BAND_GAIN * self.band_weights
        self.examples: list[PreparedExample] = []
        self.replace_examples((), examples)

    def prepare_example(self, example: Example) -> Example:
        image, features = prepare_bands(example.image, example.features, *self.band_statistics)
        return example._replace(image=image, features=features)

    def compute_band_weights(self, examples: Sequence[Example]) -> Tensor:
        """Return (D,), from about 0 for a band of noise to 1 for one that has a filter which tells labels apart."""
        band_count = examples[0].image.shape[1] - RGB_CHANNELS
        if not band_count:
            return torch.empty(0, device=self.device)
        rows_by_label = defaultdict(list)
        for image, _, labels, *_ in examples:
            maps = [apply_filter_bank(image, *scale) for scale in FILTER_SCALES[:: len(FILTER_SCALES) // 2]]
            for label in self.count_labels(labels).nonzero().flatten().tolist():
                positions = self.sample_positions(labels, label, RELEVANCE_SAMPLES)
                rows_by_label[label].append(sample_at_pixels(maps, positions, labels.shape))
        variances, means = map(torch.stack, zip(*(torch.var_mean(torch.cat(x), 0) for x in rows_by_label.values())))
        between = means.var(0, correction=0)
        explained = (between / (between + variances.mean(0) + EPS**2)).view(-1, count_filters(band_count)).amax(0)
        by_gray_filter = explained[RGB_CHANNELS + band_count :].view(GRAY_FILTER_COUNT, 1 + band_count)[:, 1:]
        relevance = torch.maximum(explained[RGB_CHANNELS : RGB_CHANNELS + band_count], by_gray_filter.amax(0))
        low, high = RELEVANCE_RANGE
        return ((relevance - low) / (high - low)).clamp(EPS, 1)

    def replace_examples(self, removed_indices: Collection[int], added: Sequence[Example]) -> None:
        """Remove some examples and append `added`. The others' pixels are not sampled again."""
        added = list(map(self.prepare_example, added))
        self.examples = [example for i, example in enumerate(self.examples) if i not in removed_indices]
        examples: list[Example | PreparedExample] = [*self.examples, *added]
        self.pixel_counts = torch.stack([self.count_labels(x.labels) for x in examples])  # (examples, 1 + K)
        self.gram, self.moments, self.weight = self.compute_normal_equations(examples)

        ridge = self.fit_ridge(())
        coarse = [ridge.compute_coarse_logits(x.image, x.features, x.prior_logits, x.smooth) for x in added]
        labels, color_samples = self.add_pseudo_labels(added, [log_probabilities for _, log_probabilities in coarse])

        # Rare labels are oversampled. Both counts are (examples, 1 + K).
        pixel_counts = torch.stack([*(x.pixel_counts for x in self.examples), *map(self.count_labels, labels)])
        sampling_weights = pixel_counts.sum(0).clamp(min=1) ** -BALANCE_EXPONENT
        row_counts = SAMPLE_COUNT * pixel_counts * sampling_weights / (pixel_counts @ sampling_weights).sum()
        for i, example in enumerate(added):
            index = len(self.examples)
            counts = row_counts[index].ceil().long()
            positions = [self.sample_positions(labels[i], label, n) for label, n in enumerate(counts.tolist()) if n]
            inputs = compute_mlp_inputs(example.image, *coarse[i])
            rows = sample_at_pixels(inputs, torch.cat([counts[:0], *positions]), labels[i].shape)
            row_labels = torch.arange(self.label_count).repeat_interleave(counts)
            sampled = color_samples[i], pixel_counts[index], rows, row_labels
            self.examples.append(PreparedExample(example.features, example.labels, *sampled))
        self.build_training_set(sampling_weights)

    def count_labels(self, labels: Tensor) -> Tensor:
        """Return the pixel count (1 + K,) of each label."""
        return labels.flatten().bincount(minlength=self.label_count)[: self.label_count].float()

    def count_patch_labels(self, labels: Tensor, h: int, w: int) -> Tensor:
        """Return (h * w, 1 + K): each label's pixel count in each patch."""
        H, W = labels.shape
        patch_indices = (torch.arange(H) * h // H * w)[:, None] + torch.arange(W) * w // W
        bins = patch_indices * (self.label_count + 1) + labels.clamp(max=self.label_count)  # ignored pixels come last
        return bins.flatten().bincount(minlength=h * w * (self.label_count + 1)).view(h * w, -1)[:, :-1]

    def compute_normal_equations(self, examples: Sequence[Example | PreparedExample]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ridge's X'WX, X'WY and sum of W over `examples`. W gives each label the same total weight."""
        label_weights = self.pixel_counts.sum(0).clamp(min=1).reciprocal()
        gram = self.mean.new_zeros(len(self.mean) + 1, len(self.mean) + 1)
        moments = self.mean.new_zeros(len(gram), self.label_count)
        total_weight = self.mean.new_zeros(())
        for example in examples:
            counts = self.count_patch_labels(example.labels, *example.features.shape[2:])
            [labeled] = counts.any(1).nonzero(as_tuple=True)
            weights = (counts[labeled] * label_weights).to(self.device)  # (N, 1 + K)
            patches = (example.features[0].flatten(1).T[labeled] - self.mean) / self.std
            patches = F.pad(patches, (0, 1), value=BIAS_INPUT)  # (N, C + 1)
            gram.addmm_(patches.T, patches * weights.sum(1, keepdim=True))
            moments.addmm_(patches.T, RIDGE_TARGET * weights)
            total_weight += weights.sum()
        return gram, moments, total_weight

    def fit_ridge(self, held_out_indices: Collection[int]) -> PixelHead:
        """Return a head with a random MLP, and a ridge that is fitted to all examples but `held_out_indices`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            band_count = len(self.band_weights)
            head = PixelHead(len(self.mean) - band_count, self.label_count - 1, band_count)
        head.to(self.device).requires_grad_(False)
        head.feature_mean, head.feature_std = self.mean, self.std
        head.band_centers, head.band_scales = self.band_statistics
        gram, moments, weight = self.compute_normal_equations([self.examples[i] for i in held_out_indices])
        gram = self.gram - gram
        gram.diagonal().add_(RIDGE_PENALTY * (self.weight - weight).clamp(min=EPS))
        solution = torch.linalg.solve(gram, self.moments - moments)  # (C + 1, 1 + K)
        head.ridge.weight.copy_(solution[:-1].T / self.std)
        head.ridge.bias.copy_(BIAS_INPUT * solution[-1] - head.ridge.weight @ self.mean)
        head.is_shown.copy_(self.pixel_counts.sum(0) > self.pixel_counts[list(held_out_indices)].sum(0))
        return head

    def sample(self, rows: Tensor, count: int) -> Tensor:
        """Return `count` of `rows`, drawn with replacement."""
        return rows[torch.randint(len(rows), (count,), generator=self.generator)]

    def sample_positions(self, labels: Tensor, label: int, count: int) -> Tensor:
        """Return `count` flat positions at which `labels` (H, W) is `label`."""
        return self.sample((labels.flatten() == label).nonzero().flatten(), count)

    def add_pseudo_labels(
        self, examples: Sequence[Example], priors: list[Tensor]
    ) -> tuple[list[Tensor], list[dict[int, Tensor]]]:
        """Label some pixels between scribbles, from the coarse log-probabilities `priors` and the scribbles' colors.

        Return each example's labels (H, W), and its color samples by label.
        """
        labels = [example.labels for example in examples]
        color_samples: list[dict[int, Tensor]] = [{} for _ in examples]
        scribbled = [i for i, mask in enumerate(labels) if is_scribble_mask(mask) and self.count_labels(mask).any()]
        if not scribbled:
            return labels, color_samples
        color_weights = F.pad(BAND_COLOR_WEIGHT * self.band_weights, (RGB_CHANNELS, 0), value=1)
        colors = {}  # (H * W, 3 + D) each
        for i in scribbled:
            colors[i] = apply_gaussian_blur(examples[i].image, FILTER_SCALES[0][1])[0].flatten(1).T * color_weights
            for label in self.count_labels(labels[i]).nonzero().flatten().tolist():
                color_samples[i][label] = colors[i][self.sample_positions(labels[i], label, COLOR_SAMPLE_COUNT)]
        all_samples = [*(example.color_samples for example in self.examples), *color_samples]
        pooled_samples = {}
        for label in sorted(set().union(*all_samples)):
            of_label = torch.cat([samples[label] for samples in all_samples if label in samples])
            pooled_samples[label] = self.sample(of_label, COLOR_SAMPLE_COUNT)

        positions = {i: self.sample_positions(labels[i], IGNORE_INDEX, PSEUDO_LABEL_COUNT) for i in scribbled}
        likelihoods = []
        for i in scribbled:
            unlabeled_colors = colors[i][positions[i]]
            likelihood = self.mean.new_full((PSEUDO_LABEL_COUNT, self.label_count), EPS / 10)
            for label, samples in pooled_samples.items():
                likelihood[:, label] += OTHER_IMAGES_WEIGHT * estimate_color_density(unlabeled_colors, samples)
            for label, samples in color_samples[i].items():
                likelihood[:, label] += estimate_color_density(unlabeled_colors, samples)
            likelihoods.append(likelihood**LIKELIHOOD_EXPONENT)
        prior = torch.cat([sample_at_pixels([priors[i]], positions[i], labels[i].shape) for i in scribbled]).softmax(1)
        is_shown = self.pixel_counts.any(0).to(self.device)
        pseudo_labels = assign_pseudo_labels(prior, torch.cat(likelihoods), is_shown).byte().cpu()
        for i, values in zip(scribbled, pseudo_labels.split(PSEUDO_LABEL_COUNT)):
            labels[i] = labels[i].flatten().index_put((positions[i],), values).view_as(labels[i])
        return labels, color_samples

    def build_training_set(self, sampling_weights: Tensor) -> None:
        """Concatenate, augment and normalize the examples' rows, which were sampled by `sampling_weights` (1 + K,)."""
        inputs = torch.cat([example.rows for example in self.examples])
        labels = torch.cat([example.row_labels for example in self.examples])
        row_counts = torch.tensor([len(example.rows) for example in self.examples])
        self.example_indices = torch.repeat_interleave(row_counts)  # (N,): each row's example
        self.one_hot_labels = F.one_hot(labels, self.label_count).T.float().to(self.device)  # (1 + K, N)
        inverse_weights = sampling_weights.reciprocal()
        self.pixels_per_row = (inverse_weights / inverse_weights.mean())[labels].to(self.device)
        self.coarse_log_probabilities = inputs[:, -self.label_count :].clone()

        # Each row gets random contrast and brightness, and noise on its coarse logits.
        def sample_noise(*shape: int) -> Tensor:
            return torch.randn(len(inputs), *shape, generator=self.generator).to(self.device)

        channel_weights = F.pad(self.band_weights, (RGB_CHANNELS, 0), value=1)
        gray_weights = F.pad(self.band_weights, (1, 0), value=1)
        filter_weights = torch.cat([channel_weights, gray_weights.repeat(GRAY_FILTER_COUNT)]).repeat(len(FILTER_SCALES))
        filter_count = len(filter_weights)
        coarse_count = inputs.shape[1] - filter_count
        by_scale = inputs[:, :filter_count].unflatten(1, (len(FILTER_SCALES), -1))
        colors = by_scale[..., : len(channel_weights)]
        mean_color = colors.mean(0)
        colors -= mean_color
        by_scale *= (JITTER * sample_noise(1, 1)).exp()
        colors += mean_color + JITTER * (sample_noise(1, 1) + sample_noise(1, len(channel_weights)) / 2)
        self.input_mean = inputs.mean(0)
        self.input_std = inputs.std(0, correction=0) + EPS
        inputs[:, filter_count:] += COARSE_NOISE * self.input_std[filter_count:] * sample_noise(coarse_count)
        # The filters and the coarse logits get equal total variance, whatever their counts.
        self.input_std[:filter_count] *= filter_weights.norm() / filter_weights
        self.input_std[filter_count:] *= coarse_count**0.5
        self.inputs = (inputs - self.input_mean) / self.input_std

    def fit(self, held_out_indices: Collection[int] = (), warm_start: PixelHead | None = None) -> PixelHead:
        """Fit a head to all examples but `held_out_indices`.

        Its MLP starts from that of `warm_start`, if given, and then takes fewer steps.
        """
        head = self.fit_ridge(held_out_indices)
        step_count, lr_factor = (WARM_START_STEPS, WARM_START_LR_FACTOR) if warm_start else (STEP_COUNT, 1)
        if warm_start:
            head.first.weight.copy_(warm_start.first.weight * self.input_std)  # for normalized inputs
            head.first.bias.copy_(warm_start.first(self.input_mean))
            head.rest.load_state_dict(warm_start.rest.state_dict())
        is_held_out = torch.isin(self.example_indices, torch.tensor(list(held_out_indices), dtype=torch.long))
        [rows] = (~is_held_out).nonzero(as_tuple=True)
        generator = self.generator if warm_start else torch.Generator().manual_seed(self.seed)
        batches = rows[torch.randint(len(rows), (step_count, BATCH_SIZE), generator=generator)]
        mlp = nn.Sequential(head.first, head.rest).requires_grad_()
        groups = [{"params": head.first.parameters()}, {"params": head.rest.parameters()}]
        optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        label_weights = head.is_shown / head.is_shown.sum()
        for step, batch in enumerate(batches.to(self.device)):
            progress = (step + 0.5) / step_count
            schedule = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            for group, peak_lr in zip(optimizer.param_groups, (FIRST_LAYER_LR, LR)):
                group["lr"] = peak_lr * lr_factor * schedule
            with torch.enable_grad():
                logits = (self.coarse_log_probabilities[batch] + mlp(self.inputs[batch])).T.contiguous()
                loss = compute_loss(logits, self.one_hot_labels[:, batch], self.pixels_per_row[batch], label_weights)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        head.requires_grad_(False)
        head.first.weight.div_(self.input_std)  # folds the normalization into the layer
        head.first.bias.sub_(head.first.weight @ self.input_mean)
        return head


def compute_loss(logits: Tensor, one_hot_labels: Tensor, pixels_per_row: Tensor, label_weights: Tensor) -> Tensor:
    """Return cross-entropy plus Dice loss. `logits` and `one_hot_labels` are (1 + K, N).

    Dice weights each row by `pixels_per_row` (N,), which undoes the oversampling of rare labels.
    """
    log_probabilities = logits.log_softmax(0)
    probabilities = log_probabilities.exp()
    intersections = (probabilities * one_hot_labels) @ pixels_per_row
    dice = (2 * intersections + 1) / ((probabilities + one_hot_labels) @ pixels_per_row + 1)
    return -(log_probabilities * one_hot_labels).sum(0).mean() + (1 - dice) @ label_weights
