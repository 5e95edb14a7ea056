"""Prediction checksums, which tell an unchanged prediction from a label.

predict.py stores a digest of the predicted labels in each mask, labelme file and COCO image entry. A copy of the file
keeps it, and a correction invalidates it.
"""

import io
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from models.segmenter import class_names
from models.segmenter.files import compute_digest
from models.segmenter.masks import build_palette_image

from ..files import read_lines
from ..samples import Sample

CHECKSUM_KEY = "segshot_prediction"
REVIEWED_LIST = "checked.txt"
WORKSPACE_MARKER = ".painted"  # marks a directory as label.py's


def compute_mask_checksum(labels: np.ndarray) -> str:
    return compute_digest(labels)


def encode_mask(labels: np.ndarray, is_prediction: bool) -> bytes:
    """Return a palette PNG of `labels` (H, W), with a checksum if `is_prediction`."""
    metadata = PngInfo()
    if is_prediction:
        metadata.add_text(CHECKSUM_KEY, compute_mask_checksum(labels))
    buffer = io.BytesIO()
    build_palette_image(labels).save(buffer, "PNG", pnginfo=metadata, compress_type=zlib.Z_RLE)  # fastest on masks
    return buffer.getvalue()


def compute_shapes_checksum(shapes: list[dict[str, Any]]) -> str:
    """Points are hashed as floats, since labelme saves integers again as floats."""
    return compute_digest([(shape["label"], np.array(shape["points"], float).tolist()) for shape in shapes])


def compute_annotations_checksum(annotations: list[dict[str, Any]]) -> str:
    segmentations = [(annotation["category_id"], annotation["segmentation"]) for annotation in annotations]
    pairs = [(category, rle.get("counts") if isinstance(rle, dict) else rle) for category, rle in segmentations]
    return compute_digest(pairs)


def is_unchanged_mask(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as mask:  # reported when it is read
        return CHECKSUM_KEY in mask.info and mask.info[CHECKSUM_KEY] == compute_mask_checksum(np.asarray(mask))
    return False


def find_reviewed(samples: list[Sample], source: Path) -> set[Sample]:
    """Return the `samples` that a checked.txt in `source` or its parent lists, or that were accepted in label.py."""
    lists = filter(Path.is_file, (source / REVIEWED_LIST, source.parent / REVIEWED_LIST))
    lines = {class_names.casefold_path(line) for file in lists for line in read_lines(file)}

    def is_listed(sample: Sample) -> bool:
        paths = sample.image_path, sample.mask_path
        suffixes = ("/".join(path.parts[i:]) for path in paths for i in range(len(path.parts)))
        return any(class_names.casefold_path(suffix) in lines for suffix in suffixes)

    is_workspace = (source / WORKSPACE_MARKER).exists()
    return {sample for sample in samples if (is_workspace and not sample.is_prediction) or is_listed(sample)}


def find_unreviewed(samples: list[Sample], source: Path) -> set[Sample]:
    """Return the unchanged predictions that nobody has reviewed."""
    predictions = [sample for sample in samples if sample.is_prediction]
    return set(predictions) - find_reviewed(predictions, source)
