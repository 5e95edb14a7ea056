"""The model behind label.py's page: it is refitted whenever the labels change, and predicts the requested images.

A stroke gets a warm start. Once nothing more urgent is left, the model is fitted from scratch, and only that is saved.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from models.segmenter.feature_store import MAX_CACHED_QUERIES
from models.segmenter.files import InputError, prefetch
from models.segmenter.incremental import IncrementalFitter
from models.segmenter.masks import IGNORE_INDEX, resize_mask
from models.segmenter.model import Segmenter

from ..photos.journal import ImageResult
from ..photos.outputs import measure_areas
from ..photos.review import compute_review_priority, is_out_of_distribution
from .catalog import THUMBNAIL_SIZE, Entry
from .edits import encode_spans
from .workspace import MODEL, Workspace

SAMPLE_COUNT = 16  # images from across the directory that are always predicted, so that they can be ranked
PREDICTION_CACHE_SIZE = 2 * MAX_CACHED_QUERIES
POLL_SECONDS = 1  # on Windows, Ctrl-C does not end a wait


class Prediction(NamedTuple):
    version: int  # of the labels that the model was fitted to
    fit_index: int
    spans: bytes
    thumbnail_labels: np.ndarray
    review_priority: tuple[float, float]
    is_out_of_distribution: bool


class Cancelled(Exception):
    """More urgent work has arrived."""


class CancelWhen(TorchFunctionMode):
    """Raises Cancelled at this thread's first tensor operation for which `condition` holds."""

    def __init__(self, condition: Callable[[], bool]) -> None:
        super().__init__()
        self.condition = condition

    def __torch_function__(self, function: Any, _types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if args and isinstance(args[0], torch.Tensor) and self.condition():
            raise Cancelled
        return function(*args, **(kwargs or {}))


class LiveModel:
    """One thread calls `run`, which does all of the model's work."""

    def __init__(self, model: Segmenter, workspace: Workspace, worker_count: int = 0) -> None:
        self.model = model
        self.fitter = IncrementalFitter(model)
        self.workspace = workspace
        self.worker_count = worker_count  # threads that read the painted images
        self.version = -1  # of the labels that the model is fitted to
        self.table = workspace.table  # the classes,
        self.revisions: dict[Entry, str] = {}  # and the masks, in the fitter's order
        self.fit_index = 0
        self.has_fit = False
        self.is_final = False  # whether that fit was from scratch, or there can be none
        self.entries_with_background: set[Entry] = set()
        self.band_count: int | None = None  # that the fit takes
        self.error = ""  # why there is no model, or why it is not saved
        self.requested_indices = [0]  # the image on the screen, and then those that may come next
        self.predictions: dict[int, Prediction] = {}
        self.done_indices: set[int] = set()  # of the queue's images that this fit has predicted
        self.state_changed = threading.Condition()
        self.state_version = 0

    def notify_state_changed(self) -> None:
        with self.state_changed:
            self.state_version += 1
            self.state_changed.notify_all()

    def set_prediction_queue(self, indices: list[int]) -> None:
        self.requested_indices = indices[: MAX_CACHED_QUERIES - SAMPLE_COUNT]

    def is_stale(self) -> bool:
        return self.version != self.workspace.version

    def has_urgent_work(self) -> bool:
        return self.is_stale() or self.requested_indices[0] not in self.done_indices

    def run(self) -> None:
        while True:
            state_version = self.state_version
            if self.run_next_task():
                self.notify_state_changed()
                continue
            with self.state_changed:
                if state_version == self.state_version:
                    self.state_changed.wait(POLL_SECONDS)

    def run_next_task(self) -> bool:
        """Return whether there was one."""
        image_count = len(self.workspace.catalog.entries)
        queue = [*self.requested_indices, *(i * image_count // SAMPLE_COUNT for i in range(SAMPLE_COUNT))]
        if self.is_stale():
            self.refit(allow_warm_start=True)
        self.done_indices &= set(queue)
        index = next((index for index in queue if index not in self.done_indices), None)
        if index == queue[0]:
            self.predict(index)
        elif not self.is_final:
            with suppress(Cancelled):
                self.refit(cancellation=CancelWhen(self.has_urgent_work))
        elif index is not None:
            with suppress(Cancelled), CancelWhen(self.is_stale):
                self.predict(index)
        else:
            return False
        return True

    def save_final_model(self) -> None:
        """Make model.pt fit the labels, before the process ends."""
        if self.is_stale() or not self.is_final or self.error or self.revisions != self.workspace.compute_revisions():
            self.refit()

    def read_changed_masks(self, revisions: dict[Entry, str]) -> dict[Entry, np.ndarray] | None:
        """Return the masks that differ from the fitted ones, or None if a warm start cannot follow the change."""
        if not self.has_fit or self.workspace.table.ids != self.table.ids or self.revisions.keys() - revisions:
            return None
        changed = [entry for entry in revisions if revisions[entry] != self.revisions.get(entry)]
        masks = {entry: self.workspace.read_labels(entry) for entry in changed}
        return None if any((mask == IGNORE_INDEX).all() for mask in masks.values()) else masks

    def refit(self, allow_warm_start: bool = False, cancellation: AbstractContextManager | None = None) -> None:
        workspace = self.workspace
        try:
            with workspace.lock:
                version = workspace.version
                table = workspace.table
                revisions = workspace.compute_revisions()
                changed = self.read_changed_masks(revisions) if allow_warm_start else None
                masks = {entry: workspace.read_labels(entry) for entry in revisions} if changed is None else changed
            self.entries_with_background &= revisions.keys() - masks
            self.entries_with_background |= {entry for entry, mask in masks.items() if (mask == 0).any()}
            images = prefetch(workspace.catalog.load_image, masks, self.worker_count)
            if changed is None:
                with cancellation or nullcontext():
                    learned = self.fitter.fit_groups(images, list(masks.values()), table.names)
                self.fitter.install_groups(learned, table.names)
            else:
                revisions = self.revisions | revisions  # a newly painted image comes last
                self.fitter.install_groups(self.fitter.fitted_groups, table.names)  # for renamed classes
                for (entry, mask), image in zip(masks.items(), images):
                    self.fitter.update(list(revisions).index(entry), image, mask, table.names)
        except (InputError, OSError) as error:
            self.error = str(error)
            del self.model.added[:]
            self.has_fit = False
            self.is_final = True
            self.predictions = {}
        else:
            self.table = table
            self.revisions = revisions
            self.error = self.write_model(version) if changed is None else ""
            self.has_fit = True
            self.is_final = changed is None
        self.band_count = self.model.band_count
        self.fit_index += 1
        self.done_indices = set()
        self.version = version

    def write_model(self, version: int) -> str:
        """Write model.pt if the labels are still at `version`. Return why it cannot be written, or an empty string."""
        output_directory = self.workspace.output_directory
        content = self.model.serialize()
        try:
            with self.workspace.lock:
                if version == self.workspace.version:
                    output_directory.write(MODEL, content)
        except OSError as error:
            return str(error)
        if MODEL in output_directory.kept:
            return f"{MODEL} was replaced by another file, and is kept. Move it, and start again."
        return ""

    def predict(self, index: int) -> None:
        """Without a fit, only encode the image, so that the first strokes are answered sooner."""
        catalog = self.workspace.catalog
        with suppress(OSError, InputError):  # the page gets the error when it opens this image
            image = catalog.load_image(catalog.entries[index])
            self.model.cache_image_features(image)
            if self.has_fit:
                [segmentation] = self.model.segment_images([image])
                result = ImageResult(measure_areas(segmentation), segmentation.distance)
                prediction = Prediction(
                    self.version,
                    self.fit_index,
                    encode_spans(self.table.convert_to_ids(segmentation.labels)).tobytes(),
                    resize_mask(segmentation.labels, THUMBNAIL_SIZE),
                    compute_review_priority(result),
                    bool(is_out_of_distribution(result)),
                )
                others = [pair for pair in self.predictions.items() if pair[0] != index]
                self.predictions = dict([*others, (index, prediction)][-PREDICTION_CACHE_SIZE:])
        self.done_indices.add(index)
