"""The outputs of one image of predict.py: its mask, its overlay and its measurements."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from models.segmenter.files import InputError, compute_pixel_digest
from models.segmenter.images import read_image, read_image_size
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.model import Segmenter
from models.segmenter.stitching import Segmentation
from models.segmenter.support_records import open_labels, overlay_labels

from .. import drawing
from ..labels.checksums import compute_mask_checksum, encode_mask
from ..labels.mask_values import read_predicted_mask
from ..labels.predicted import ImagePage
from .colors import assign_class_colors
from .journal import ClassArea, ImageResult
from .objects import draw_instance_ids, find_objects, get_rules_by_label, list_present_labels
from .tiffs import encode_probabilities, read_georeference

JPEG_QUALITY = 88
HAS_TOOLS = all(map(find_spec, ("cv2", "skimage", "tifffile", "imagecodecs")))


class Outputs(NamedTuple):
    image: ImagePage
    files: dict[str, bytes]  # contents by relative path
    result: ImageResult


def measure_areas(segmentation: Segmentation) -> list[ClassArea]:
    """Return the pixel count and the mean confidence of each predicted class."""
    labels, confidence, *_ = segmentation
    return [
        ClassArea(label, pixel_count, int((confidence * (labels == label)).sum()) / (255 * pixel_count))
        for label, pixel_count in enumerate(Image.fromarray(labels).histogram())
        if pixel_count and label != IGNORE_INDEX
    ]


class Renderer(torch.utils.data.Dataset):
    """Maps the key (image, segmentation) to the image's outputs, or to an error message. It holds no weights."""

    def __init__(self, model: Segmenter) -> None:
        self.classes = model.classes
        self.added_names = model.added_names
        self.colors = model.colors
        self.bands = model.bands
        self.support_records = {digest: x for digest, x in model.support_records.items() if x.labels_png}
        self.support_sizes = {open_labels(record).size for record in self.support_records.values()}
        self.background = drawing.get_background_label(model)
        self.rules = get_rules_by_label(model)

    def restore_support_labels(self, image: Image.Image, segmentation: Segmentation) -> Segmentation:
        """If `image` was a support, return `segmentation` with the user's labels in place of the predicted ones."""
        record = self.support_records.get(compute_pixel_digest(image)) if image.size in self.support_sizes else None
        if not record:
            return segmentation
        labels = overlay_labels(segmentation.labels, np.array(open_labels(record)), record.names, self.classes)
        is_changed = labels != segmentation.labels
        if segmentation.probabilities is not None:
            one_hot = F.one_hot(torch.from_numpy(labels[is_changed]).long(), len(self.classes))
            segmentation.probabilities[:, torch.from_numpy(is_changed)] = one_hot.T.float()
        confidence = np.where(is_changed, np.uint8(255), segmentation.confidence)
        return segmentation._replace(labels=labels, confidence=confidence)

    def count_objects(self, segmentation: Segmentation, areas: list[ClassArea]) -> np.ndarray | None:
        """Add the objects' counts and confidences to `areas`. Return their instance ids (H, W), if there are rules."""
        instance_ids = np.zeros(segmentation.labels.shape, np.int32) if self.rules else None
        first_id = 1
        for index, (_, (objects, _)) in enumerate(find_objects(segmentation.labels, self.rules, IGNORE_INDEX)):
            confidences = bytes(round(region.compute_mean(segmentation.confidence)) for region in objects)
            areas[index] = areas[index]._replace(objects=len(objects), confidences=confidences.hex())
            if instance_ids is not None:
                draw_instance_ids(objects, instance_ids, first_id)
                first_id += len(objects)
        return instance_ids

    def render_outputs(self, page: ImagePage, segmentation: Segmentation) -> Outputs:
        image = read_image(page.path, page.page, self.bands)  # again, to spare the main process relaying it
        if image.size != segmentation.labels.shape[::-1]:
            raise OSError(f"{page.path} changed while it was predicted")
        segmentation = self.restore_support_labels(image, segmentation.mask_no_data(image))
        areas = measure_areas(segmentation)
        instance_ids = self.count_objects(segmentation, areas) if HAS_TOOLS else None
        legend = drawing.build_legend({area.label for area in areas}, self.classes, self.background)
        colors = assign_class_colors(dict(legend), self.classes, self.added_names, self.colors)
        reduced = drawing.reduce_image(image)
        overlay = drawing.draw_overlay(reduced, segmentation.labels, colors, instance_ids=instance_ids)
        overlay = drawing.append_legend(overlay, legend, colors)
        files = {page.mask: encode_mask(segmentation.labels, is_prediction=True)}
        files[page.overlay] = drawing.encode_image(overlay, "JPEG", quality=JPEG_QUALITY)
        if segmentation.probabilities is not None:
            georeference = read_georeference(page.path, page.page)
            files[page.probabilities] = encode_probabilities(segmentation.probabilities.numpy(), georeference)
        checksum = compute_mask_checksum(segmentation.labels)
        return Outputs(page, files, ImageResult(areas, segmentation.distance, checksum))

    def __getitem__(self, key: tuple[ImagePage, Segmentation]) -> Outputs | str:
        try:
            return self.render_outputs(*key)
        except OSError as error:
            return str(error)


def read_saved_mask(directory: Path, image: ImagePage, classes: list[str]) -> np.ndarray:
    """Return the labels (H, W) in the image's mask file, with any corrections that the user has made."""
    path = directory / image.mask
    labels = read_predicted_mask(path, len(classes))
    width, height = read_image_size(image.path, image.page)
    if labels.shape != (height, width):
        raise InputError(f"{path} is {labels.shape[1]}x{labels.shape[0]}, expected its image's size, {width}x{height}")
    if max(list_present_labels(labels, IGNORE_INDEX), default=0) >= len(classes):
        raise InputError(f"{path} holds a value that classes.txt does not name")
    return labels
