"""Fitting a model's classes again and again, as their masks are edited: from scratch, or from a warm start."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image

from . import fitting
from .mask_conventions import convert_masks_to_labels
from .masks import build_label_lookup_table
from .model import Segmenter


class IncrementalFitter:
    """Replaces all of the model's classes. `classes` starts with the background, and masks index it."""

    def __init__(self, model: Segmenter) -> None:
        self.model = model
        self.fitted_groups: list[fitting.FittedGroup] = []

    def fit(self, images: Iterable[Image.Image], masks: list[np.ndarray], classes: list[str]) -> None:
        """Give the model what `add_classes` would."""
        self.install_groups(self.fit_groups(images, masks, classes), classes)

    def fit_groups(
        self, images: Iterable[Image.Image], masks: list[np.ndarray], classes: list[str]
    ) -> list[fitting.FittedGroup]:
        """Leave the model's classes as they are, so that this work may be cancelled."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no mask shows")
            masks = convert_masks_to_labels(masks, classes[1:])
        options = fitting.FitOptions(forecast=False)
        return fitting.fit_novel_classes(self.model.eval(), self.model.encodings, images, masks, classes[1:], options)

    @torch.no_grad()
    def update(self, index: int, image: Image.Image, mask: np.ndarray, classes: list[str]) -> None:
        """Approximate `fit` after the mask at `index` has changed, or was appended. It must label some pixels."""
        fitted_groups = []
        for result in self.fitted_groups:
            labels = build_label_lookup_table([0, *result.labels]).take(mask)
            fitted_groups.append(result._replace(group=result.fitter.update(index, image, labels, result.group)))
        self.model.encodings.keep_only([crop.resized for result in fitted_groups for crop in result.fitter.crops])
        self.install_groups(fitted_groups, classes)

    def install_groups(self, fitted_groups: list[fitting.FittedGroup], classes: list[str]) -> None:
        del self.model.added[:]
        self.model.added_names = []
        self.model.drop_base_classes(first=classes)
        self.model.attach_groups(fitted_groups, classes[1:])
        self.fitted_groups = fitted_groups
