"""predict.py's loop: a DataLoader of batches, the network, and a second DataLoader that renders the outputs.

Both loaders run in worker processes. An error costs only its image.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm import tqdm

from models.segmenter.bands import check_band_count
from models.segmenter.batching import Batch, Batcher
from models.segmenter.files import InputError, compute_digest
from models.segmenter.images import Bands, read_image, translate_image_errors
from models.segmenter.inference import segment_batches
from models.segmenter.model import Segmenter
from models.segmenter.stitching import check_probability_count

from .. import distributed
from ..labels.predicted import ImagePage
from .distributed_map import GATHER_COUNT, map_distributed
from .input_files import InputFiles, list_page_names
from .journal import Journal
from .outputs import HAS_TOOLS, Outputs, Renderer

IMAGES_PER_ROUND = 8192  # for each of torchrun's processes; they are looked up in the journal, and then sharded
MIN_IMAGES_PER_WORKER = 8  # fewer do not repay starting a process
RENDERERS_PER_READER = 3  # rendering an image takes about this many times as long as reading it


@dataclass(eq=False)
class BatchDataset(IterableDataset):
    """Yields batches of the crops of `images`, whose indices they carry, and then the unreadable ones' errors."""

    images: list[ImagePage]
    batcher: Batcher
    bands: Bands | None
    num_classes: int

    def read_images(self, indices: range, errors: list[str]) -> Iterator[tuple[int, Image.Image]]:
        for index in indices:
            path, page, _ = self.images[index]
            try:
                image = read_image(path, page, self.bands)
                check_band_count(image, self.batcher.resizer.band_count)
                if self.batcher.with_probabilities:
                    check_probability_count(image, self.num_classes)
            except (InputError, OSError) as error:
                errors.append(str(error))
            else:
                yield index, image

    def __iter__(self) -> Iterator[Batch | str]:
        worker = get_worker_info()
        indices = range(worker.id, len(self.images), worker.num_workers) if worker else range(len(self.images))
        errors: list[str] = []
        yield from self.batcher.iterate_batches(self.read_images(indices, errors))
        yield from errors


def keep_item(item: Any) -> Any:
    """A `collate_fn` that leaves arrays as they are. As tensors, they could fill a container's shared memory."""
    return item


def set_pixel_limit(limit: int | None, _worker_id: int) -> None:
    Image.MAX_IMAGE_PIXELS = limit  # a spawned worker does not inherit it


def predict_images(
    model: Segmenter, batcher: Batcher, max_worker_count: int, images: list[ImagePage]
) -> Iterator[Outputs | str]:
    """Yield the outputs of each of `images`, or its error message, in any order."""
    worker_count = 0 if batcher.with_probabilities else min(max_worker_count, len(images) // MIN_IMAGES_PER_WORKER)
    initialize_worker = partial(set_pixel_limit, Image.MAX_IMAGE_PIXELS)
    build_loader = partial(DataLoader, batch_size=None, collate_fn=keep_item, worker_init_fn=initialize_worker)
    errors: list[str] = []

    def iterate_batches() -> Iterator[Batch]:
        dataset = BatchDataset(images, batcher, model.bands, len(model.classes))
        for item in build_loader(dataset, num_workers=math.ceil(worker_count / RENDERERS_PER_READER)):
            if isinstance(item, str):
                errors.append(item)
            else:
                yield item

    results = segment_batches(model, model.added, model.encodings, iterate_batches(), batcher.with_probabilities)
    segmented = ((images[index], segmentation) for index, segmentation in results)
    yield from build_loader(Renderer(model), sampler=segmented, num_workers=worker_count)
    yield from errors


def predict_sharded(
    model: Segmenter, batcher: Batcher, max_worker_count: int, images: list[ImagePage]
) -> Iterator[Outputs | str]:
    """Like `predict_images`, over all of torchrun's processes. Only the main process gets results."""
    gather_count = 1 if batcher.with_probabilities else GATHER_COUNT
    return map_distributed(partial(predict_images, model, batcher, max_worker_count), images, gather_count)


def claim_pages(path: Path, names: list[str], journal: Journal, with_probabilities: bool) -> list[ImagePage | None]:
    """Return each page of the file at `path`, or None for one that is done. `names` are its candidate output names."""
    with translate_image_errors(path):
        content = compute_digest(path)
    journal.remove_outdated(path, content)  # first, since the new file may be unreadable
    names_by_page = list_page_names(path, names)
    journal.remove_outdated(path, content, names_by_page)
    return [
        journal.claim(path, page, content, page_names, with_probabilities, with_objects=HAS_TOOLS)
        for page, page_names in names_by_page.items()
    ]


def write_outputs(outputs: Outputs, journal: Journal) -> list[str]:
    """Write one image's files and record it as done. Return the error message, if a file cannot be written."""
    for name, content in outputs.files.items():
        if error := journal.try_write(name, content):
            return [str(error)]
    journal.record_result(outputs.image, outputs.result)
    return []


def predict_files(
    model: Segmenter, batcher: Batcher, max_worker_count: int, files: InputFiles, journal: Journal
) -> tuple[int, list[str]]:
    """Predict the `files` that are not done. Return the image count, with each page counted, and the error messages."""
    errors = []
    image_count = len(files.paths)
    round_size = IMAGES_PER_ROUND * distributed.get_world_size()
    for path in journal.list_images() - set(map(Path, files.paths)):  # the images of earlier runs
        with suppress(OSError):
            journal.remove_outdated(path, compute_digest(path))
    with tqdm(desc="predicting", total=image_count, unit="image") as progress:
        for start in range(0, len(files.paths), round_size):
            pending: list[ImagePage] = []
            for path in map(Path, files.paths[start : start + round_size]):
                try:
                    pages = claim_pages(path, files.list_output_names(path), journal, batcher.with_probabilities)
                except OSError as error:
                    errors.append(str(error))
                    pages = [None]
                image_count += len(pages) - 1
                progress.total = image_count
                progress.update(pages.count(None))
                pending += filter(None, pages)
            for outputs in predict_sharded(model, batcher, max_worker_count, distributed.broadcast_object(pending)):
                errors += [outputs] if isinstance(outputs, str) else write_outputs(outputs, journal)
                progress.update()
    distributed.broadcast_object(None)
    return image_count, sorted(errors)


def predict_shards(model: Segmenter, batcher: Batcher, max_worker_count: int) -> None:
    """The side of `predict_files` that torchrun's other processes run."""
    while (pending := distributed.broadcast_object(None)) is not None:
        list(predict_sharded(model, batcher, max_worker_count, pending))
