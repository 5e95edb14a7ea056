"""File helpers: user-facing errors, digests, atomic writes, batching and prefetching."""

import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar
from uuid import uuid4

import numpy as np
from PIL import Image

CHUNK_BYTES = 2**20
GEOREFERENCE_TAGS = (33550, 33922, 34264, 34735, 50844)  # scale, tie points, transformation, keys, camera model
NO_DATA_TAG = 42113
VALID_PIXELS = "segshot_valid_pixels"  # a key of Image.info: bool (H, W), False where a GeoTIFF has no data
ALL_BANDS = "segshot_all_bands"  # another: see bands.py
SOURCE_NAME = "segshot_source_name"  # another: the file, for error messages
MAX_PIXELS = 250_000_000  # of one image

PARTIAL_FILE_PATTERN = f".{'[0-9a-f]' * 32}.partial"  # the temporary files of `open_atomic`

CORES = min(16, os.cpu_count() or 1)
Input = TypeVar("Input")
Output = TypeVar("Output")


class InputError(ValueError):
    """Invalid input from the user. The message names the file or flag, the cause and the fix."""


class ImageError(OSError):
    """An image file that cannot be used. The message names the file."""


def check_pixel_count(file: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{file} is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels. Split or downscale it")


def compute_digest(*parts: object) -> str:
    """Return a hexadecimal SHA-256 prefix of `parts`. A Path is hashed by its file's content."""
    total = hashlib.sha256()
    for part in parts:
        part_hash = hashlib.sha256()
        if isinstance(part, Path):
            with part.open("rb") as file:
                for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
                    part_hash.update(chunk)
        elif isinstance(part, np.ndarray):
            part_hash.update(repr(part.shape).encode())
            part_hash.update(np.ascontiguousarray(part).data)
        else:
            part_hash.update(part if isinstance(part, bytes) else repr(part).encode())
        total.update(part_hash.digest())
    return total.hexdigest()[:32]


def compute_pixel_digest(image: Image.Image) -> str:
    """Return a digest of the pixels, which does not depend on metadata, lossless format or the displayed bands."""
    return compute_digest(*image.info[ALL_BANDS].values if ALL_BANDS in image.info else [np.asarray(image)])


class WriteError(OSError):
    def __init__(self, path: Path, cause: BaseException | None) -> None:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
        super().__init__(f"cannot write {path} ({reason}). Check the free disk space and the write permission")
        self.errno = getattr(cause, "errno", None)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is renamed to `path` once it is completely written."""
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            yield file
        os.replace(temporary_path, path)
    except OSError as error:
        raise WriteError(path, error) from error
    except RuntimeError as error:  # how torch.save reports a full disk
        raise WriteError(path, error.__context__ or error) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def group_into_batches(
    items: Iterable[Input], key: Callable[[Input], Hashable], size: Callable[[Input], int]
) -> list[list[Input]]:
    """Split `items` into batches that share a `key`, each no longer than the `size` of its first item."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    batches = []
    for group in groups.values():
        length = size(group[0])
        batches += [group[start : start + length] for start in range(0, len(group), length)]
    return batches


def prefetch(function: Callable[[Input], Output], items: Iterable[Input], worker_count: int) -> Iterator[Output]:
    """Yield `map(function, items)` in order, computed up to `worker_count` items ahead in as many threads."""
    if not worker_count:
        yield from map(function, items)
        return
    pending: deque[Future[Output]] = deque()
    pool = ThreadPoolExecutor(worker_count)

    def submit_all() -> Iterator[Future[Output]]:
        try:
            yield from (pool.submit(function, item) for item in items)
        except Exception as error:  # re-raised in order, as map would
            failed: Future[Output] = Future()
            failed.set_exception(error)
            yield failed

    try:
        for future in submit_all():
            pending.append(future)
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
