"""Fitting groups of novel classes to supports, and estimating their IoU by cross-validation.

Shapes: H W pixels, K novel classes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..matcher import Bank, Support, apply_edge_aware_smoothing
from ..pixel_head import Example, PixelHead, PixelHeadTrainer, is_scribble_mask
from .bands import count_bands, crop_image
from .class_groups import (
    SAME_DOMAIN_DISTANCE,
    NovelClassGroup,
    add_background_logit,
    compute_descriptors,
    compute_nearest_distance,
)
from .compositing import composite_labels
from .feature_store import FeatureStore
from .files import SOURCE_NAME, InputError, compute_pixel_digest
from .forward import score_groups
from .inputs import ImageInput, convert_to_image
from .masks import IGNORE_INDEX, build_label_lookup_table, resize_mask
from .network import EncoderDecoder
from .support_records import SupportRecord, compute_edge_thumbnail, correlate_thumbnails, encode_labels
from .tiles import choose_panorama_tile, choose_small_object_tile, select_support_crops

HEAD_ZOOM = 1.5  # a pixel head's input size for whole images, as a multiple of the model's
MAX_FOLDS = 10  # of cross-validation
MIN_SAME_SCENE_CORRELATION = 0.3  # of two edge thumbnails; unrelated images of one domain stay under 0.2
LOW_IOU = 20  # a class with a lower cross-validated IoU gets a warning


class FitOptions(NamedTuple):
    """The arguments of `Segmenter.add_classes`."""

    tile: int | None = None
    quick: bool = False
    may_zoom: bool = True
    seed: int = 0
    forecast: bool = True
    unchecked: Collection[int] = ()


class SupportCrop(NamedTuple):
    """A support image, or one tile of it."""

    image_index: int
    weight: float  # the number of its image's tiles that it represents
    resized: np.ndarray  # (1, H, W, 3 + bands)
    labels: Tensor  # (H, W)
    support: Support
    descriptor: Tensor


class FittedGroup(NamedTuple):
    labels: list[int]  # in the support masks
    group: NovelClassGroup
    ious: list[float | None]  # cross-validated, in percent
    fitter: "NovelClassFitter"
    support_records: dict[str, SupportRecord]  # by pixel digest


class LowIoUWarning(UserWarning):
    pass


def format_low_iou_warning(name: str, iou: float, quick: bool) -> str:
    remedies = "Label more images of it, check that each is fully labeled, or set a tile size if it is small."
    if quick:
        remedies = "Omit --quick (quick=True), so that a pixel head can learn it."
    return f'"{name}" has a cross-validated IoU of {iou:.0f}, so expect poor masks. {remedies}'


def describe_group(group: NovelClassGroup, size: int) -> str:
    scale = f"whole images at {round(group.zoom * size)} px"
    if group.tile:
        scale = f"small objects in tiles of {group.tile} px, which takes longer"
    return f"{', '.join(group.names)}: {scale}; {'the pixel head' if group.head else 'the matcher alone'}."


def group_labels_by_tile(
    model: EncoderDecoder, masks: list[np.ndarray], class_count: int, options: FitOptions
) -> dict[int | None, list[int]]:
    """Group the labels by tile size: small classes share the smallest one, and the others get None."""
    patch_size = model.encoder.strides[model.matcher_map_indices[0]]
    dense_masks = [mask for mask in masks if not is_scribble_mask(torch.from_numpy(mask))]
    tile_by_label = {}
    for label in range(1, class_count + 1):
        tile = options.tile or choose_small_object_tile(dense_masks, label, model.size, patch_size, options.quick)
        tile_by_label[label] = tile
    smallest_tile = min((tile for tile in tile_by_label.values() if tile), default=None)
    groups = defaultdict(list)
    for label, tile in tile_by_label.items():
        groups[smallest_tile if tile else None].append(label)
    return groups


def assign_scenes(thumbnails: list[Tensor]) -> list[int]:
    """Return a scene id for each image. Resized copies, and frames that overlap at any shift, share one."""
    scenes = np.arange(len(thumbnails))
    for i, thumbnail in enumerate(thumbnails[1:], 1):
        correlations = correlate_thumbnails(thumbnail, thumbnails[:i]).amax((1, 2))
        scenes[np.isin(scenes, scenes[:i][correlations.numpy() > MIN_SAME_SCENE_CORRELATION])] = i
    return scenes.tolist()


def assign_folds(scenes: list[int], has_class: np.ndarray) -> list[int]:
    """Return a fold for each image, with each class in as many folds as possible. `has_class` is (images, K)."""
    by_scene = {scene: has_class[np.equal(scenes, scene)].any(0) for scene in scenes}
    rarity = 1 / np.sum(list(by_scene.values()), 0).clip(min=1)
    class_counts = np.zeros((MAX_FOLDS, has_class.shape[1]))
    folds: dict[int, int] = {}
    for scene, classes in by_scene.items():
        overlap = class_counts @ (classes * rarity**2)
        sizes = np.bincount(list(folds.values()), minlength=MAX_FOLDS)
        folds[scene] = min(range(MAX_FOLDS), key=lambda fold: (sizes[fold] > 0, overlap[fold], sizes[fold]))
        class_counts[folds[scene]] += classes
    return [folds[scene] for scene in scenes]


def resize_labels(mask: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Resize `mask` to `size` (W, H). Unlike nearest-neighbor resizing, it keeps scribbles of any width."""
    labels = resize_mask(mask, size)
    if is_scribble_mask(torch.from_numpy(mask)):
        rows, columns = np.nonzero(mask != IGNORE_INDEX)
        labels[rows * size[1] // mask.shape[0], columns * size[0] // mask.shape[1]] = mask[rows, columns]
    return torch.from_numpy(labels)


class NovelClassFitter:
    """Fits one NovelClassGroup to support crops of one scale."""

    def __init__(
        self, model: EncoderDecoder, store: FeatureStore, class_count: int, tile: int | None, options: FitOptions
    ) -> None:
        assert model.matcher
        self.model = model
        self.store = store
        self.matcher = model.matcher
        self.class_count = class_count
        self.tile = tile
        self.zoom = HEAD_ZOOM if options.may_zoom and not options.quick and not tile else 1
        self.options = options
        self.crops: list[SupportCrop] = []
        self.head_trainer: PixelHeadTrainer | None = None

    def check_band_count(self, image: Image.Image) -> None:
        """Raise InputError unless `image` has as many bands as the earlier supports."""
        counts = [count_bands(image) or 3, *(crop.resized.shape[3] - 3 or 3 for crop in self.crops[:1])]
        if counts[0] != counts[-1]:
            name = image.info.get(SOURCE_NAME, "a support image")
            raise InputError(f"{name} has {counts[0]} bands, and the other supports have {counts[-1]}.")

    def add_image(self, image_index: int, image: Image.Image, mask: np.ndarray) -> None:
        model = self.model
        if not self.options.quick:
            self.check_band_count(image)
        resizer = model.get_resizer(self.zoom)
        if not self.options.quick and not resizer.band_count:
            resizer = resizer._replace(band_count=count_bands(image))
        tile = self.tile or choose_panorama_tile(image.size, model.size)
        for box, weight in select_support_crops(mask, self.class_count, tile):
            size = resizer.compute_size(*box.size)
            resized = np.stack([resizer.resize(crop_image(image, box), size)])
            images, features, query, *_ = self.store.get_features(model, resized)
            assert features is not None
            labels = resize_labels(mask[box.slices], size)
            original_labels = torch.from_numpy(mask[box.slices])  # resizing may erase small objects
            matcher_features = features[0, -len(self.matcher.mean) :]
            support = self.matcher.prepare_support(matcher_features, original_labels, self.class_count)
            descriptor = compute_descriptors(images, query.patches)
            self.crops.append(SupportCrop(image_index, weight, resized, labels, support, descriptor))

    def build_example(self, crop: SupportCrop, bank: Bank) -> Example:
        images, features, query, edges, *_ = self.store.get_features(self.model, crop.resized)
        assert features is not None
        logits = self.matcher(query, bank).logits
        smooth = partial(apply_edge_aware_smoothing, edges=edges)
        return Example(images, features, crop.labels, add_background_logit(logits), smooth)

    def build_group(self, crops: list[SupportCrop], bank: Bank, head: PixelHead | None) -> NovelClassGroup:
        return NovelClassGroup(
            names=[],
            labels=list(range(1, self.class_count + 1)),
            bank=bank,
            tile=self.tile,
            zoom=self.zoom,
            head=head,
            descriptors=torch.cat([crop.descriptor for crop in crops]),
            has_background=any(0 in crop.support.exemplars for crop in crops),
        )

    def fit(self, held_out_indices: Collection[int] = ()) -> NovelClassGroup:
        """Fit a group to all crops but `held_out_indices`. The first call must hold out none."""
        kept = [crop for i, crop in enumerate(self.crops) if i not in held_out_indices]
        bank = self.matcher.build_bank([crop.support for crop in kept])
        if not self.options.quick and not self.head_trainer:
            examples = [self.build_example(crop, bank) for crop in kept]
            self.head_trainer = PixelHeadTrainer(examples, self.class_count, self.options.seed)
        return self.build_group(kept, bank, self.head_trainer.fit(held_out_indices) if self.head_trainer else None)

    def update(
        self, image_index: int, image: Image.Image, mask: np.ndarray, warm_start: NovelClassGroup
    ) -> NovelClassGroup:
        """Replace or add one image's crops, and return the classes fitted from `warm_start`."""
        assert self.head_trainer and isinstance(warm_start.head, PixelHead)
        removed_indices = [i for i, crop in enumerate(self.crops) if crop.image_index == image_index]
        self.crops = [crop for crop in self.crops if crop.image_index != image_index]
        self.add_image(image_index, image, mask)
        bank = self.matcher.build_bank([crop.support for crop in self.crops])
        examples = [self.build_example(crop, bank) for crop in self.crops if crop.image_index == image_index]
        self.head_trainer.replace_examples(removed_indices, examples)
        return self.build_group(self.crops, bank, self.head_trainer.fit(warm_start=warm_start.head))

    def cross_validate(self, folds: list[int], scored_indices: set[int]) -> list[float | None]:
        """Return each class's IoU over the images of `scored_indices`, or None if fewer than two folds have it."""
        labels = torch.arange(1, self.class_count + 1)[:, None]
        crops = [crop for crop in self.crops if crop.image_index in scored_indices]
        folds_by_class = [
            {folds[x.image_index] for x in crops if label in x.support.exemplars}
            for label in range(1, self.class_count + 1)
        ]
        if max(map(len, folds_by_class)) < 2:
            return [None] * self.class_count
        intersections = torch.zeros(self.class_count)
        unions = torch.zeros(self.class_count)
        for fold in sorted({folds[crop.image_index] for crop in crops}):
            group = self.fit({i for i, crop in enumerate(self.crops) if folds[crop.image_index] == fold})
            for crop in (crop for crop in crops if folds[crop.image_index] == fold):
                score_maps = score_groups(self.model, self.store.get_features(self.model, crop.resized), [group])
                prediction, _ = composite_labels(score_maps, crop.labels.shape)
                is_labeled = crop.labels.flatten() != IGNORE_INDEX
                is_predicted = (prediction.cpu().flatten() == labels) & is_labeled
                is_target = crop.labels.flatten() == labels
                intersections += crop.weight * (is_predicted & is_target).count_nonzero(1)
                unions += crop.weight * (is_predicted | is_target).count_nonzero(1)
        ious = (100 * intersections / unions.clamp(min=1)).tolist()
        return [iou if len(class_folds) > 1 else None for iou, class_folds in zip(ious, folds_by_class)]


@torch.inference_mode(False)  # a head trains, whatever the caller's mode
@torch.no_grad()
def fit_novel_classes(
    model: EncoderDecoder,
    store: FeatureStore,
    image_inputs: Iterable[ImageInput],
    masks: list[np.ndarray],
    names: list[str],
    options: FitOptions,
) -> list[FittedGroup]:
    class_count = len(names)
    groups = group_labels_by_tile(model, masks, class_count, options)
    fitters = [(labels, NovelClassFitter(model, store, len(labels), tile, options)) for tile, labels in groups.items()]
    digests = []
    thumbnails = []
    for index, (image_input, mask) in enumerate(zip_longest(image_inputs, masks)):
        if image_input is None or mask is None:
            raise InputError(f"each image needs one mask, and there are {len(masks)} masks.")
        image = convert_to_image(image_input, model.bands)
        if image.size != mask.shape[::-1]:
            raise InputError(f"image {index} has the size {image.size}, and its mask {mask.shape[::-1]}.")
        digests.append(compute_pixel_digest(image))
        thumbnails.append(compute_edge_thumbnail(image))
        for labels, fitter in fitters:
            fitter.add_image(index, image, build_label_lookup_table([0, *labels]).take(mask))
    store.keep_only([crop.resized for _, fitter in fitters for crop in fitter.crops])

    has_class = np.array([Image.fromarray(mask).histogram()[1 : class_count + 1] for mask in masks]) > 0
    folds = assign_folds(assign_scenes(thumbnails), has_class)
    # Scribbles cover only easy pixels, and an unreviewed prediction agrees with the model, so neither is scored.
    scored_indices = {i for i, mask in enumerate(masks) if not is_scribble_mask(torch.from_numpy(mask))}
    scored_indices -= set(options.unchecked)
    records = {}
    for index, (digest, thumbnail, mask) in enumerate(zip(digests, thumbnails, masks)):
        records[digest] = SupportRecord(thumbnail, None if index in options.unchecked else encode_labels(mask), names)
    fitted = []
    for labels, fitter in fitters:
        group = fitter.fit()
        group.image_digests = list(records)
        ious = fitter.cross_validate(folds, scored_indices if options.forecast else set())
        fitted.append(FittedGroup(labels, group, ious, fitter, records))
    return fitted


def remove_superseded(groups: list[NovelClassGroup]) -> list[NovelClassGroup]:
    """Remove a label from a group if later groups with that label have the same or similar supports."""
    kept: list[NovelClassGroup] = []
    for group in reversed(groups):
        had_classes = bool(group.channels)
        for label in list(group.channels):
            later = [other for other in kept if label in other.channels and other.descriptors is not None]
            if not later:
                continue
            are_included = bool(group.image_digests) and set(group.image_digests) <= {
                digest for other in later for digest in other.image_digests
            }
            descriptors = torch.cat([other.descriptors for other in later if other.descriptors is not None])
            distances = None if group.descriptors is None else compute_nearest_distance(group.descriptors, descriptors)
            if are_included or (distances is not None and distances.max() <= SAME_DOMAIN_DISTANCE):
                group.remove_label(label)
        if group.channels or not had_classes:
            kept.append(group)
    return kept[::-1]
