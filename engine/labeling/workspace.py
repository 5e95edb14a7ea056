"""label.py's directory: a plain labeled directory of the painted images, with hidden files for the class ids."""

import json
import secrets
import threading
from pathlib import Path

import numpy as np
from PIL import Image

from models.segmenter.class_names import BACKGROUND
from models.segmenter.files import InputError, compute_digest, open_atomic
from models.segmenter.images import Bands, read_image_size
from models.segmenter.masks import IGNORE_INDEX

from ..drawing import encode_image
from ..files import read_lines
from ..labels.checksums import WORKSPACE_MARKER, encode_mask, is_unchanged_mask
from ..labels.mask_values import read_predicted_mask
from ..output_directory import OutputDirectory, choose_directory
from ..photos.input_files import InputFiles
from .catalog import Entry, ImageCatalog, encode_lossless_copy
from .classes import UNPAINTED, ClassTable, LabelClass
from .transaction import DELETED, Files, commit_files, finish_commit

CLASSES = "classes.txt"
MODEL = "model.pt"
OUTPUTS = (CLASSES, MODEL, "images", "masks")
REMOVED = ".removed"  # masks of class ids: the pixels of the removed classes
IMPORTED = ".imported"  # masks of class ids: the labels that were last taken from --support
DEFAULT_CLASSES = [BACKGROUND, "object"]


def encode_class_ids(class_ids: np.ndarray) -> bytes:
    """Return a 16-bit PNG, or DELETED if nothing is painted."""
    return DELETED if (class_ids == UNPAINTED).all() else encode_image(Image.fromarray(class_ids), "PNG")


class Workspace:
    """A thread holds `lock` from reading what it changes to writing it. `version` counts the changes."""

    def __init__(self, out: str, images: InputFiles, bands: Bands | None = None) -> None:
        def find_conflict(directory: Path) -> str | None:
            return None if (directory / WORKSPACE_MARKER).exists() else "label.py did not make it. Pass it as --support"

        self.output_directory = OutputDirectory(choose_directory(out, "labels", OUTPUTS, find_conflict))
        self.path = self.output_directory.path
        (self.path / WORKSPACE_MARKER).touch()
        self.output_directory.remove_partial_files(["images", "masks"])
        finish_commit(self.path)
        self.lock = threading.RLock()
        self.version = 0
        self.catalog = ImageCatalog(self.path / "images", images, bands)

        state = json.loads((self.path / WORKSPACE_MARKER).read_bytes() or "{}")  # it is empty at first, and up to 0.7
        names = read_lines(self.path / CLASSES) if (self.path / CLASSES).exists() else DEFAULT_CLASSES
        if len(names) < len(DEFAULT_CLASSES):
            raise InputError(f"{self.path / CLASSES} must name the background and a class, got {names}. Restore it.")
        self.id = state.get("id") or secrets.token_hex(8)
        self.table = ClassTable.from_names(names, [LabelClass(*fields) for fields in state.get("classes", [])])
        self.support_ids: dict[str, int] = state.get("support_ids", {})  # by name in --support, which renames keep
        if not state:
            with open_atomic(self.path / WORKSPACE_MARKER) as file:
                file.write(self.encode_state(self.table))

    def close(self) -> None:
        with self.lock:
            self.output_directory.close()

    def encode_state(self, table: ClassTable) -> bytes:
        return json.dumps({"id": self.id, "classes": table.classes, "support_ids": self.support_ids}).encode()

    def get_mask_path(self, entry: Entry) -> Path:
        return self.path / "masks" / f"{entry.name}.png"

    def list_painted(self) -> list[Entry]:
        return [entry for entry in self.catalog.entries if entry.has_copy() and self.get_mask_path(entry).exists()]

    def compute_revisions(self) -> dict[Entry, str]:
        """Return a digest of each painted image's mask file, whichever program wrote it."""
        return {entry: compute_digest(self.get_mask_path(entry)) for entry in self.list_painted()}

    def read_labels(self, entry: Entry) -> np.ndarray:
        """Return uint8 (H, W), which indexes `table.names`."""
        path = self.get_mask_path(entry)
        width, height = read_image_size(*entry.get_file_key()[:2])
        if not path.exists():
            return np.full((height, width), IGNORE_INDEX, np.uint8)
        class_count = len(self.table.names)
        labels = read_predicted_mask(path, class_count)
        if labels.shape != (height, width) or (labels[labels != IGNORE_INDEX] >= class_count).any():
            raise InputError(f"{path} does not fit its image or {CLASSES}. Restore it, or delete it")
        return labels

    def read_hidden_mask(self, directory: str, entry: Entry) -> np.ndarray | None:
        path = self.path / directory / f"{entry.name}.png"
        return np.array(Image.open(path), np.uint16) if path.exists() and self.get_mask_path(entry).exists() else None

    def read_class_ids(self, entry: Entry) -> np.ndarray:
        """Return uint16 (H, W), with the pixels of removed classes."""
        class_ids = self.table.convert_to_ids(self.read_labels(entry))
        removed = self.read_hidden_mask(REMOVED, entry)
        return class_ids if removed is None else np.where(class_ids == UNPAINTED, removed, class_ids)

    def encode_masks(self, entry: Entry, class_ids: np.ndarray, table: ClassTable, is_prediction: bool) -> Files:
        labels = table.convert_to_labels(class_ids)
        files = {f"masks/{entry.name}.png": encode_mask(labels, is_prediction)}
        if any(label_class.is_removed for label_class in (*table.classes, *self.table.classes)):
            removed = np.where(labels == IGNORE_INDEX, class_ids, np.uint16(UNPAINTED))
            files[f"{REMOVED}/{entry.name}.png"] = encode_class_ids(removed)
        return files

    def commit(self, files: Files, table: ClassTable) -> None:
        """Write `files` and `table`, and delete the model in the same transaction, since it no longer fits them."""
        files = files | {CLASSES: "".join(f"{name}\n" for name in table.names).encode()}
        files[WORKSPACE_MARKER] = self.encode_state(table)
        if not self.output_directory.should_keep(MODEL):
            files[MODEL] = DELETED
        commit_files(self.path, {name: x for name, x in files.items() if x or (self.path / name).exists()})
        self.table = table
        self.version += 1

    def write_class_ids(
        self,
        entry: Entry,
        class_ids: np.ndarray,
        is_prediction: bool = False,
        imported: np.ndarray | None = None,
        copy: tuple[str, bytes] | None = None,
    ) -> None:
        """Write the image's mask and, if it has none yet, its `copy`: by default, that of its source.

        `imported` replaces the record of its labels in --support.
        """
        files = self.encode_masks(entry, class_ids, self.table, is_prediction)
        imported_name = f"{IMPORTED}/{entry.name}.png"
        if imported is not None or not self.get_mask_path(entry).exists():
            files[imported_name] = DELETED if imported is None else encode_class_ids(imported)
        copy_path = entry.copy
        if (class_ids == UNPAINTED).all() and entry.source and entry.source[0].exists():
            copy_names = [entry.copy.relative_to(self.path).as_posix()] if entry.copy else []
            files = dict.fromkeys([*files, imported_name, *copy_names], DELETED)
            copy_path = None
        elif not entry.has_copy():
            suffix, content = copy or encode_lossless_copy(*entry.get_file_key()[:2])
            files[f"images/{entry.name}{suffix}"] = content
            copy_path = self.path / "images" / f"{entry.name}{suffix}"
        self.commit(files, self.table)
        entry.copy = copy_path

    def write_classes(self, table: ClassTable) -> None:
        """Write `table`, and every mask whose labels it renumbers."""
        files: Files = {}
        is_extended = table.ids[: len(self.table.ids)] == self.table.ids
        was_restored = any(self.table.find_class(class_id) for class_id in table.ids[len(self.table.ids) :])
        if was_restored or not is_extended:
            for entry in self.list_painted():
                is_prediction = is_unchanged_mask(self.get_mask_path(entry))
                files |= self.encode_masks(entry, self.read_class_ids(entry), table, is_prediction)
        self.commit(files, table)

    def count_pixels(self, class_id: int) -> list[int]:
        """Return the class's pixel count in each image that has it."""
        counts = (int(np.count_nonzero(self.read_class_ids(entry) == class_id)) for entry in self.list_painted())
        return list(filter(None, counts))
