"""Users' files: finding images, reading lists and JSON, and writing JSON."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from models.segmenter.files import InputError

JOURNAL = ".journal.db"

PREDICT_OUTPUTS = ("masks", "overlays", "classes.txt", "areas.csv", "contact_sheet.jpg", "model.pt")
OTHER_OUTPUTS = ("review.csv", "labelme", "coco.json", "objects", "objects.csv", "probabilities", "pages", "worst")
SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")
NOT_STILL_IMAGES = ("BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")  # among the formats that Pillow knows
UNSUPPORTED_IMAGE_SUFFIXES = (
    ".heic",
    ".heif",
    ".avif",
    ".jxl",
)  # listed as images, so that an unreadable one is an error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in UTF-8 ({error}). Save it again.") from error


def encode_json(content: Any) -> bytes:
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    return text.encode("utf-8", "backslashreplace")


def abbreviate_list(names: list[str] | list[Path], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` for a message, and count the rest."""
    shown = ", ".join(map(str, names[:max_count]))
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count} more"


@functools.cache
def get_image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    readable = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in NOT_STILL_IMAGES}
    return {*readable, *UNSUPPORTED_IMAGE_SUFFIXES}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in get_image_suffixes()


def raise_error(error: OSError) -> None:
    raise error


def iterate_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` recursively, except hidden files and the outputs of earlier jobs."""
    visited = set()
    for directory, subdirectories, files in os.walk(root, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        skipped = SYSTEM_FILES + PREDICT_OUTPUTS + OTHER_OUTPUTS if JOURNAL in files else SYSTEM_FILES
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name not in skipped)
        yield from (Path(directory, name) for name in sorted(files) if name[0] != "." and name not in skipped)


def image_files(root: Path) -> list[Path]:
    """Return the sorted image files under `root`, or none if it is not a directory."""
    return sorted(filter(is_image, iterate_files(root))) if root.is_dir() else []
