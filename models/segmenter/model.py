"""The object that users hold: from images to masks, and to and from a checkpoint.

    model = Segmenter.load()                          # the default model; or a checkpoint's path
    model.add_classes([image], [mask], ["zebra"])
    model.predict(other_image).save("mask.png")       # a palette image whose value i is model.classes[i]

Shapes: B batch, H W pixels, h w grid, K classes.
"""

import io
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..pixel_head import PixelHead
from . import checkpoint, class_names, fitting
from .bands import check_band_count, count_bands
from .batching import Batcher
from .compositing import composite_scores
from .feature_store import FeatureStore
from .files import CORES, InputError, prefetch
from .forward import compute_base_logits, compute_score_maps
from .group_checkpoint import pack_group, unpack_group
from .inference import segment_batches
from .inputs import ImageInput, convert_to_image
from .mask_conventions import convert_masks_to_labels
from .masks import IGNORE_INDEX, Color, build_palette_image
from .network import EncoderDecoder, upload_images
from .stitching import Segmentation, check_probability_count
from .support_records import SupportRecord


class ObjectRule(NamedTuple):
    """What counts as one object of a class."""

    width: float  # of a typical object, in pixels
    min_pixels: int
    neck: float  # a component is split where it narrows to this fraction of the thinner part's width; 0 never splits
    image_size: int | None = None  # the supports' long side, or 0 if unknown; None fixes the rule at any scale


class Segmenter(EncoderDecoder):
    """An encoder-decoder with groups of novel classes. The constructor takes `EncoderDecoder`'s arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.added: Any = nn.ModuleList()  # of NovelClassGroup
        self.base_classes = list(self.classes)  # the decoder's
        self.keeps_base = True  # whether those are predicted; they then come first in `classes`
        self.added_names: list[str] = []  # in the order in which they were added
        self.colors: dict[str, Color] = {}  # by class name, from a label map
        self.object_rules: dict[str, ObjectRule] = {}  # by class name
        self.support_records: dict[str, SupportRecord] = {}  # by pixel digest
        self.encodings = FeatureStore()
        self.eval()

    @classmethod
    def load(
        cls,
        path: str | Path = checkpoint.DEFAULT_MODEL,
        weights: str | Path | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> "Segmenter":
        """Load the checkpoint at `path`, or the shipped model over that encoder, such as "dinov2-s".

        `weights` is a local file of the frozen encoder's weights, which checkpoints do not hold.
        """
        if isinstance(path, str) and not os.path.isfile(path):
            path = checkpoint.SHIPPED_MODELS.get(path, path)
        saved = checkpoint.read_checkpoint(path)
        model = checkpoint.build_saved_model(cls, saved, path, weights, device, precision)
        model.restore_checkpoint(saved)
        return model

    def save(self, path: str | Path) -> None:
        checkpoint.write_tensors(self.pack_checkpoint(), Path(path))

    def serialize(self) -> bytes:
        """Return the content of the file that `save` writes."""
        buffer = io.BytesIO()
        torch.save(self.pack_checkpoint(), buffer)
        return buffer.getvalue()

    def pack_checkpoint(self) -> dict[str, Any]:
        saved = checkpoint.pack_model(self)
        saved["classes"] = self.base_classes
        saved["supports"] = {
            digest: {"edges": record.edges, "labels_png": record.labels_png, "names": record.names}
            for digest, record in self.support_records.items()
        }
        saved["added"] = [pack_group(group) for group in self.added]
        saved["outputs"] = {
            "classes": self.classes,
            "keeps_base": self.keeps_base,
            "added": self.added_names,
            "colours": self.colors,
            "objects": {name: rule._asdict() for name, rule in self.object_rules.items()},
        }
        return saved

    def restore_checkpoint(self, saved: dict[str, Any]) -> None:
        """Load all of `saved`, which must be of this architecture."""
        checkpoint.restore_model(self, saved)
        self.classes = saved["outputs"]["classes"]
        self.keeps_base = saved["outputs"]["keeps_base"]
        self.added_names = saved["outputs"]["added"]
        self.colors = saved["outputs"]["colours"]
        self.object_rules = {name: ObjectRule(**rule) for name, rule in saved["outputs"]["objects"].items()}
        self.support_records = {digest: SupportRecord(**record) for digest, record in saved["supports"].items()}
        self.added = nn.ModuleList(unpack_group(group, self.classes) for group in saved["added"]).to(self.device)
        self.encodings.keep_only([])
        self.eval()

    @property
    def band_count(self) -> int | None:
        heads = [group.head for group in self.added if isinstance(group.head, PixelHead)]
        return super().band_count or max((len(head.band_centers) for head in heads), default=0) or None

    def train(self, mode: bool = True) -> "Segmenter":
        if mode and not self.frozen:
            self.encodings.keep_only([])
        super().train(mode)
        return self

    def preprocess(self, image: Image.Image) -> Tensor:
        """Map an RGB `image` to the network's input, (1, 3, H, W)."""
        resizer = self.get_resizer()
        return upload_images(np.stack([resizer.resize(image, resizer.compute_size(*image.size))]), self.device)

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """Map normalized `images` (B, 3, H, W) to scores (B, K, h, w): logits if no class was added."""
        if len(self.added) == 0:
            return compute_base_logits(self, self.encode(images))
        return composite_scores(compute_score_maps(self, images, self.keeps_base, self.added), len(self.classes))

    def build_batcher(self, tile: int | None = None, with_probabilities: bool = False) -> Batcher:
        scales = [(group.tile, group.zoom) for group in self.added]
        has_head = [group.head is not None for group in self.added]
        return Batcher(self.get_resizer(), self.device, self.keeps_base, scales, has_head, tile, with_probabilities)

    def segment_images(
        self,
        images: Iterable[Image.Image],
        tile: int | None = None,
        thread_count: int = 0,
        with_probabilities: bool = False,
    ) -> Iterator[Segmentation]:
        """Yield each RGB image's segmentation, in order. An error in `images` is raised after the results before it."""
        pending_images: dict[int, Image.Image] = {}
        errors: list[Exception] = []

        def enumerate_until_error() -> Iterator[tuple[int, Image.Image]]:
            try:
                for index, image in enumerate(images):
                    check_band_count(image, self.band_count)
                    pending_images[index] = image
                    yield index, image
            except Exception as error:
                errors.append(error)

        batches = self.build_batcher(tile, with_probabilities).iterate_batches(enumerate_until_error(), thread_count)
        completed = {}
        next_index = 0
        for index, segmentation in segment_batches(self, self.added, self.encodings, batches, with_probabilities):
            completed[index] = segmentation.mask_no_data(pending_images.pop(index))
            while next_index in completed:
                yield completed.pop(next_index)
                next_index += 1
        if errors:
            raise errors[0]

    def predict(self, image: ImageInput, tile: int | None = None) -> Image.Image:
        """Map a PIL image, a path or an (H, W, bands) array to a palette mask whose value i is `self.classes[i]`.

        With `tile`, the image is predicted in overlapping squares of that many pixels, each resized as an image is.
        """
        [segmentation] = self.segment_images([convert_to_image(image, self.bands)], tile)
        return build_palette_image(segmentation.labels)

    def probabilities(self, image: ImageInput, tile: int | None = None) -> Tensor:
        """Return float32 (K, H, W) on the CPU, at the image's size. Its argmax is `predict`'s mask."""
        image = convert_to_image(image, self.bands)
        check_probability_count(image, len(self.classes))
        [segmentation] = self.segment_images([image], tile, with_probabilities=True)
        assert segmentation.probabilities is not None
        return segmentation.probabilities

    def predict_many(self, images: Iterable[ImageInput], tile: int | None = None) -> Iterator[Image.Image]:
        """Yield each image's mask, in order. It reads ahead, and batches images and tiles of one shape."""
        if isinstance(images, str | os.PathLike):
            raise InputError(f"`images` must be an iterable of images, got the path {images}. For one, call predict.")
        # Files are read in threads. Any other input is copied at once, since a video reader reuses its frame.
        inputs = (x if isinstance(x, str | os.PathLike) else convert_to_image(x, self.bands).copy() for x in images)
        loaded = prefetch(partial(convert_to_image, bands=self.bands), inputs, CORES)
        return (build_palette_image(segmentation.labels) for segmentation in self.segment_images(loaded, tile, CORES))

    def add_classes(
        self,
        images: Iterable[ImageInput],
        masks: Sequence[Image.Image | np.ndarray],
        names: Sequence[str],
        tile: int | None = None,
        quick: bool = False,
        may_zoom: bool = True,
        seed: int = 0,
        forecast: bool = True,
        unchecked: Collection[int] = (),
    ) -> dict[str, float | None]:
        """Fit classes to `images` and `masks`, in which 0 is background, 1 is `names[0]`, and 255 is ignored.

        A single class may have black-and-white masks. A name that the model has, in any spelling, is fitted again.
        `quick` uses the matcher without a pixel head. The images of the previous call are not encoded again.
        With `forecast`, return each class's cross-validated IoU in percent, or None where there are too few dense
        masks. The masks at the indices `unchecked` are not scored.
        """
        if not self.matcher:
            raise InputError("this model has no matcher, and so cannot add classes. Use a best.pt of train_base.py.")
        self.extend_class_list(names)  # validates the names before any work
        options = fitting.FitOptions(tile, quick, may_zoom, seed, forecast, unchecked)
        labels = convert_masks_to_labels(masks, names)
        fitted_groups = fitting.fit_novel_classes(self.eval(), self.encodings, images, labels, list(names), options)
        self.attach_groups(fitted_groups, names)
        ious = {label: iou for fitted in fitted_groups for label, iou in zip(fitted.labels, fitted.ious)}
        ious_by_name = {name: ious[label] for label, name in enumerate(names, 1)}
        for name, iou in ious_by_name.items():
            if iou is not None and iou < fitting.LOW_IOU:
                warnings.warn(fitting.format_low_iou_warning(name, iou, quick), fitting.LowIoUWarning, stacklevel=2)
        return ious_by_name

    def attach_groups(self, fitted_groups: list[fitting.FittedGroup], names: Sequence[str]) -> None:
        """Add `fitted_groups`, whose label 1 is `names[0]`, and remove the groups that they supersede."""
        classes, values = self.extend_class_list(names)
        for fitted in fitted_groups:
            fitted.group.relabel([classes[values[label - 1]] for label in fitted.labels], classes)
            self.added = nn.ModuleList(fitting.remove_superseded([*self.added, fitted.group.eval()]))
            self.support_records |= fitted.support_records
        digests = {digest for group in self.added for digest in group.image_digests}
        self.support_records = {key: record for key, record in self.support_records.items() if key in digests}
        self.classes = classes
        self.added_names = list(dict.fromkeys(self.added_names + [classes[value] for value in values]))

    def cache_image_features(self, image: Image.Image) -> None:
        """Encode `image` now, so that fitting to it, or predicting it without the base classes, need not."""
        resizer = self.get_resizer(fitting.HEAD_ZOOM)._replace(band_count=self.band_count or count_bands(image))
        self.encodings.add_query(self, np.stack([resizer.resize(image, resizer.compute_size(*image.size))]))

    def extend_class_list(self, names: Sequence[str]) -> tuple[list[str], list[int]]:
        """Return `self.classes` with `names` added, and the label of each of `names`."""
        if isinstance(names, str):
            raise InputError(f"`names` must be a list of names, got the string {names!r}.")
        class_names.check_printable(names, "names")
        duplicates = class_names.find_duplicates([self.classes[0], *names])
        if duplicates:
            raise InputError(
                f'the class "{duplicates[0]}" is named twice, or is the background, whose value must be 0.'
            )
        classes = self.classes + [name for name in names if not class_names.contains(self.classes, name)]
        if len(classes) > IGNORE_INDEX:
            raise InputError(f"a model holds at most {IGNORE_INDEX} classes, and these would make {len(classes)}.")
        return classes, [class_names.index(classes, name) for name in names]

    def drop_base_classes(self, first: Sequence[str] = ()) -> None:
        """From now on, predict only the background and the added classes, labeled in the order of their adding.

        `first` is a class list, background included, whose names take the first labels instead.
        """
        self.keeps_base = False
        self.classes = class_names.deduplicate([*(first or self.classes[:1]), *self.added_names])
        self.added_names = [self.classes[class_names.index(self.classes, name)] for name in self.added_names]
        for group in self.added:
            group.relabel(group.names, self.classes)
