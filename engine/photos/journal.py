"""The journal in predict.py's output directory: which model it belongs to, and which images are done."""

import functools
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from models.segmenter.class_names import casefold_path

from ..files import JOURNAL, PREDICT_OUTPUTS
from ..labels.predicted import SELECT_RESULTS, ImagePage, iterate_existing_images
from ..output_directory import OutputDirectory, choose_directory


class ClassArea(NamedTuple):
    label: int
    pixels: int
    confidence: float  # their mean probability
    objects: int | None = None  # their count, if the tools are installed
    confidences: str = ""  # each object's, in 255ths, as hexadecimal bytes


class ImageResult(NamedTuple):
    areas: list[ClassArea]
    distance: float | None  # from the nearest support
    mask_digest: str | None = None  # of the predicted labels, which an editor's re-saving does not change


def encode_name_key(name: str) -> bytes:
    return os.fsencode(casefold_path(name))


def find_common_directory(directories: Iterable[Path]) -> Path | None:
    """Return None if there is none, as for paths on two Windows drives."""
    try:
        return Path(os.path.commonpath(list(directories)))
    except ValueError:
        return None


@functools.lru_cache  # consecutive images share a directory
def get_relative_directory(start: Path, directory: Path) -> Path:
    return Path(os.path.relpath(directory, start)) if directory.drive == start.drive else directory


def get_relative_path(start: Path, file: Path) -> Path:
    return get_relative_directory(start, file.parent) / file.name


class Journal(OutputDirectory):
    """An image is identified by its content and by its path relative to this directory, so a project can move."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.resolved_path = path.resolve()
        self.claimed: set[bytes] = set()
        self.execute("CREATE TABLE IF NOT EXISTS models (id PRIMARY KEY)")
        self.execute("CREATE TABLE IF NOT EXISTS results (key PRIMARY KEY, name, source, page, content, result)")
        self.execute("CREATE TABLE IF NOT EXISTS settings (name PRIMARY KEY, value)")
        self.execute("CREATE INDEX IF NOT EXISTS by_source ON results (source, page)")

    def register_model(self, model_id: str) -> None:
        self.execute("INSERT OR IGNORE INTO models VALUES (?)", model_id)

    def get_setting(self, name: str) -> Any:
        row = self.fetch_row("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(row[0]) if row else None

    def set_setting(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def encode_source(self, path: Path) -> bytes:
        return os.fsencode(get_relative_path(self.resolved_path, path))

    def remove_outdated(self, path: Path, content: str, pages: Collection[int] | None = None) -> None:
        """Remove the results and files of an image whose `content` has changed, or that lacks some of its `pages`.

        A corrected mask of the earlier image keeps its name, in a row with no page, and the new image gets another.
        """
        source = self.encode_source(path)
        rows = self.execute("SELECT key, name, page, content FROM results WHERE source = ?", source).fetchall()
        images = {key: ImagePage(path, page, os.fsdecode(name)) for key, name, page, _ in rows}

        def list_corrections(key: bytes) -> list[str]:
            return list(filter(self.should_keep, (images[key].mask, images[key].labelme)))

        is_name_released = any(page is None and not list_corrections(key) for key, _, page, _ in rows)
        has_other_pages = pages is not None and any(page is not None and page not in pages for _, _, page, _ in rows)
        for key, _, page, earlier_content in rows:
            is_current = page is not None and earlier_content == content and not has_other_pages
            corrections = [] if is_current and not is_name_released else list_corrections(key)
            if is_current and (corrections or not is_name_released):
                continue
            if corrections:
                self.execute("UPDATE results SET page = NULL, result = NULL WHERE key = ?", key)
            else:
                self.execute("DELETE FROM results WHERE key = ?", key)
            if corrections and page is not None:
                edited = ", ".join(corrections)
                print(f"{path} has changed since you edited {edited}, which is kept and is in no table.")
            for file in images[key].list_files():
                if os.path.isfile(self.path / file) and not self.should_keep(file):
                    (self.path / file).unlink()

    def list_images(self) -> set[Path]:
        return {image.path for image, _, _ in iterate_existing_images(self.execute(SELECT_RESULTS), self.resolved_path)}

    def find_name(self, source: bytes, page: int, content: str, candidate_names: list[str]) -> tuple[str, str | None]:
        """Return the image's earlier output name and result, or else the first free name and None."""
        existing = self.fetch_row("SELECT name, result FROM results WHERE source = ? AND page = ?", source, page)
        if existing:
            return os.fsdecode(existing[0]), existing[1]
        numbered = (f"{candidate_names[-1]}-{number}" for number in itertools.count(2))
        for name in itertools.chain(candidate_names, numbered):
            key = encode_name_key(name)
            owner = self.fetch_row("SELECT name, page, content, result FROM results WHERE key = ?", key)
            if not owner:
                break
            if owner[1:3] == (page, content) and key not in self.claimed:  # this image, moved or copied
                return os.fsdecode(owner[0]), owner[3]
        return name, None

    def claim(
        self,
        path: Path,
        page: int,
        content: str,
        candidate_names: list[str],
        with_probabilities: bool = False,
        with_objects: bool = False,
    ) -> ImagePage | None:
        """Reserve the image's output name. Return None if it is done, unchanged and still has its outputs."""
        source = self.encode_source(path)
        name, result = self.find_name(source, page, content, candidate_names)
        image = ImagePage(path, page, name)
        for output in [image.mask, image.overlay] + [image.probabilities] * with_probabilities:
            if not os.path.isfile(self.path / output):
                result = None
            self.should_keep(output)
        if result and with_objects and any(ClassArea(*area).objects is None for area in json.loads(result)[0]):
            result = None  # it was predicted before the tools were installed
        self.claimed.add(encode_name_key(name))
        values = encode_name_key(name), os.fsencode(name), source, page, content, result
        self.execute("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", *values)
        return None if result else image

    def record_result(self, image: ImagePage, result: ImageResult) -> None:
        self.execute("UPDATE results SET result = ? WHERE key = ?", json.dumps(result), encode_name_key(image.name))

    def done(self) -> Iterator[tuple[ImagePage, ImageResult]]:
        """Yield each predicted image that still exists, with its result."""
        for image, _, result in iterate_existing_images(self.execute(SELECT_RESULTS), self.resolved_path):
            areas, distance, *mask_digest = json.loads(result)
            is_known = isinstance(distance, float)  # directories of 0.5 have an overlay's size there
            yield image, ImageResult([ClassArea(*area) for area in areas], distance if is_known else None, *mask_digest)


class JournalCopy:
    """The finished journal's results, for torchrun's other processes. Its writes are no-ops."""

    def __init__(self, journal: Journal) -> None:
        self.path = journal.resolved_path
        self.resolved_path = journal.resolved_path
        self.results = list(journal.done())

    def done(self) -> Iterator[tuple[ImagePage, ImageResult]]:
        return iter(self.results)

    def write(self, name: str, content: bytes) -> None: ...

    def try_write(self, name: str, content: bytes) -> None: ...


def open_journal(out: str | None, name: str, model_id: str) -> Journal:
    """Lock the output directory. `model_id` is a digest of all that the masks depend on, except the images."""

    def find_conflict(directory: Path) -> str | None:
        if not (directory / JOURNAL).exists():
            return "predict.py did not write that"
        with closing(Journal(directory)) as journal:
            is_same_model = journal.fetch_row("SELECT 1 FROM models WHERE id = ?", model_id)
        return None if is_same_model else "holds the outputs of another model, support set, set of flags or release"

    journal = Journal(choose_directory(out, name, PREDICT_OUTPUTS, find_conflict))
    if not any((journal.path / output).exists() for output in PREDICT_OUTPUTS):
        journal.execute("DELETE FROM models")
        journal.execute("DELETE FROM results")
        journal.execute("DELETE FROM settings")
    journal.register_model(model_id)
    journal.remove_partial_files(["masks", "overlays", "labelme", "objects", "probabilities", "pages"])
    return journal
