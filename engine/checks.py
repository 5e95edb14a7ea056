"""The checks of a dataset before any work: valid masks, and no overlap between training and validation."""

import functools
from collections.abc import Collection
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from models.segmenter import class_names
from models.segmenter.checkpoint import read_tensors, write_tensors
from models.segmenter.files import CORES, InputError, compute_digest, prefetch
from models.segmenter.images import TRANSPOSING_ORIENTATIONS, read_stored_size
from models.segmenter.masks import IGNORE_INDEX, read_mask

from .files import abbreviate_list
from .samples import Dataset, Sample, get_image_file

MAX_SCRIBBLE_FRACTION = 0.1
MIN_CACHED_SAMPLES = 1000  # fewer are checked in about a second
STATISTICS_VERSION = 2  # increment it when masks are rasterized differently
ClassPixelCounts = dict[Sample, np.ndarray]  # each mask's pixel count by class


class MaskStatistics(NamedTuple):
    class_pixel_counts: ClassPixelCounts
    digest: str  # changes with an image or a mask, but not with the dataset's path


def check_sample(sample: Sample, num_classes: int) -> tuple[np.ndarray, str]:
    """Return the mask's pixel count by class and the sample's digest, or raise InputError."""
    width, height = sample.size
    mask = sample.load_labels()
    if mask.shape != (height, width):
        detail = "" if sample.mask_path.stem == sample.image_path.stem else f" ({sample.image_path.name})"
        *_, orientation = read_stored_size(get_image_file(sample.image_path), sample.page)
        if mask.shape == (width, height) and orientation in TRANSPOSING_ORIENTATIONS:
            detail += ", once it is rotated by its EXIF orientation. Label the upright image, or remove its EXIF data"
        raise InputError(
            f"{sample.mask_path} is {mask.shape[1]}x{mask.shape[0]} and its image is {width}x{height}{detail}"
        )
    pixel_counts = np.array(Image.fromarray(mask).histogram())
    unknown = [label for label in range(num_classes, IGNORE_INDEX) if pixel_counts[label]]
    if unknown:
        hint = "does the class list leave out background? If 0 means unlabeled, pass --void 0"
        if unknown != [num_classes]:
            hint = f"name it, or pass --void {unknown[-1]} to ignore it"
        raise InputError(
            f"{sample.mask_path} holds the label {unknown[-1]} and the classes end at {num_classes - 1} ({hint})"
        )
    return pixel_counts[:num_classes].astype(np.int32), compute_digest(sample.id, sample.file_digest, mask)


def check_masks(samples: list[Sample], classes: list[str]) -> MaskStatistics:
    """Check all `samples` now, and report every invalid file in one error."""

    def try_check(sample: Sample) -> tuple[np.ndarray, str] | str:
        try:
            return check_sample(sample, len(classes))
        except (OSError, InputError) as error:
            return str(error)

    results = list(tqdm(prefetch(try_check, samples, CORES), "checking masks", len(samples), leave=False, delay=2))
    errors = [result for result in results if isinstance(result, str)]
    if errors:
        raise InputError(f"fix or remove {len(errors)} of the {len(samples)} samples:\n{'; '.join(errors)}.")
    pixel_counts, digests = zip(*results)
    if not any(counts[1:].any() for counts in pixel_counts):
        raise InputError(
            f"the masks in {samples[0].mask_path.parent} show no object: only 0 and 255, which is ignored.\n"
            "Save objects as 1, 2, ... or, for black-and-white masks, list just one class after the background."
        )
    total = np.sum(pixel_counts, 0)
    labels_background = any(count and class_names.is_background(name) for count, name in zip(total[1:], classes[1:]))
    if labels_background and total[1:].sum() < MAX_SCRIBBLE_FRACTION * total.sum():
        raise InputError(
            f"the masks in {samples[0].mask_path.parent} look like scribbles. If 0 means unlabeled, pass --void 0."
        )
    negative_count = sum(bool(counts[0] and not counts[1:].any()) for counts in pixel_counts)
    if negative_count:
        print(f"{negative_count} of the {len(samples)} images show no object, and are taken as negative examples.")
    return MaskStatistics(dict(zip(samples, pixel_counts)), compute_digest(digests))


def read_size_and_mtime(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):  # `check_masks` reports it
        entry = path.stat()
        return entry.st_size, entry.st_mtime_ns
    return None


def check_masks_cached(samples: list[Sample], dataset: Dataset, cache: Path) -> MaskStatistics:
    """Like `check_masks`, and also digest the images. It is repeated only after a file has changed."""
    get_version = functools.lru_cache(read_size_and_mtime)  # the samples may share one mask file
    versions = [(x.id, x.bands, get_version(x.image_path), get_version(x.mask_path)) for x in samples]
    mask_file = samples[0].mask_path if dataset.one_mask_file else None  # which is digested by its content
    key = compute_digest(STATISTICS_VERSION, versions, mask_file, dataset.classes, dataset.is_official)
    file = cache / "census" / f"{key}.pt"
    with suppress(FileNotFoundError, ValueError):  # it is missing, or damaged
        saved = read_tensors(file)
        digests = zip_longest(saved["photos"].split(), saved["pixel_digests"].split())
        for sample, size, (file_digest, pixel_digest) in zip(samples, saved["sizes"].tolist(), digests):
            sample.set_cached_properties(tuple(size), file_digest, pixel_digest)
        return MaskStatistics(dict(zip(samples, saved["areas"].numpy())), saved["digest"])
    statistics = check_masks(samples, dataset.classes)
    entry = {
        "sizes": torch.tensor([sample.size for sample in samples]),
        "photos": " ".join(sample.file_digest for sample in samples),
        "pixel_digests": "" if dataset.is_official else " ".join(compute_image_digests(samples, dataset)),
        "areas": torch.from_numpy(np.stack([statistics.class_pixel_counts[sample] for sample in samples])),
        "digest": statistics.digest,
    }
    write_tensors(entry, file)
    return statistics


def check_dataset(dataset: Dataset, cache: str | Path, training: bool = True) -> MaskStatistics:
    """Check the validation split, and with `training` both splits."""
    splits = [dataset.train, dataset.val] if training else [dataset.val]
    if not dataset.one_mask_file:
        samples = [sample for split in splits for sample in split]
        depends_on_files_alone = all(sample.read is read_mask for sample in samples)
        if depends_on_files_alone and len(samples) >= MIN_CACHED_SAMPLES:
            return check_masks_cached(samples, dataset, Path(cache))
        return check_masks(samples, dataset.classes)
    for split in splits:
        if missing := [sample.image_path for sample in split if not sample.image_path.exists()]:
            raise FileNotFoundError(
                f"{split[0].mask_path} lists {len(missing)} images that are missing: {abbreviate_list(missing)}."
            )
    parts = [check_masks_cached(split, dataset, Path(cache)) for split in splits]
    pixel_counts = {sample: pixels for part in parts for sample, pixels in part.class_pixel_counts.items()}
    return MaskStatistics(pixel_counts, compute_digest([part.digest for part in parts]))


def compute_image_digests(samples: list[Sample], dataset: Dataset) -> list[str]:
    digests = prefetch(dataset.get_image_digest, samples, 0 if dataset.is_official else CORES)
    return list(tqdm(digests, "checking images", len(samples), leave=False, delay=2))


def check_no_overlap(train_ids: Collection[str], train_digests: list[str], dataset: Dataset) -> None:
    """Raise InputError if a validation image is a training image, by id or by content."""
    shared = sorted(set(train_ids) & {sample.id for sample in dataset.val})
    if not shared:
        id_by_digest = dict(zip(train_digests, train_ids))
        for sample, content in zip(dataset.val, compute_image_digests(dataset.val, dataset)):
            train_id = id_by_digest.get(content) or id_by_digest.get(sample.file_digest)
            if train_id:
                shared.append(f"{sample.id} (the same image as {train_id})")
    if not shared:
        return
    message = f"training and validation share {len(shared)} images: {abbreviate_list(shared)}."
    if not dataset.fixed_split:
        raise InputError(f"{message} Take them out of one.")
    print(f"In this dataset's own split, {message}")
