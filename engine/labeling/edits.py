"""Applying the page's edits. An edit names its image by digest and its classes by id, so any tab may send it late.

Every edit has an `id`, by which a retry is recognized, and a `type`:

    paint                          `image`, `digest`, `step`, `spans`, and `only_unpainted` for an accepted prediction
    undo, redo                     `image`, `digest`, `step`
    add_class, rename_class        `class_id`, `name`
    remove_class, restore_class    `class_id`

A step is the paint edits of one stroke. Spans are triples of a start in row-major order, a length and a class id.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from models.segmenter.files import InputError, compute_digest
from models.segmenter.masks import IGNORE_INDEX

from .catalog import Entry
from .classes import UNPAINTED
from .workspace import Workspace


def encode_spans(class_ids: np.ndarray) -> np.ndarray:
    """Return uint32 (N, 3): the spans of the painted pixels of `class_ids`."""
    flat = class_ids.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    spans = np.column_stack([starts, np.diff(starts, append=len(flat)), flat[starts]])
    return spans[spans[:, 2] != UNPAINTED].astype("<u4")


def paint_spans(class_ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Paint `spans` on the contiguous `class_ids`, in place, and return it."""
    flat = class_ids.reshape(-1)
    for start, length, class_id in spans.tolist():
        flat[start : start + length] = class_id
    return class_ids


def parse_spans(values: list[Any], pixel_count: int, valid_ids: list[int]) -> np.ndarray:
    if len(values) % 3 or not all(type(value) is int and 0 <= value < 2**32 for value in values):
        raise InputError("spans must be triples of unsigned 32-bit integers")
    spans = np.array(values, np.int64).reshape(-1, 3)
    starts, lengths, class_ids = spans.T
    if (starts + lengths > pixel_count).any() or lengths.sum() > pixel_count:
        raise InputError(f"spans must lie within the image's {pixel_count} pixels, and must not overlap")
    if not np.isin(class_ids, valid_ids).all():
        raise InputError("These strokes have a class that is no longer in classes.txt")
    return spans.astype(np.uint32)


@dataclass
class PaintLog:
    """One image's paint edits from all tabs. Replaying them without a step undoes that step alone."""

    initial_spans: np.ndarray
    digest: str  # of the mask that the log gives; another program's change to the mask starts a new log
    paints: list[tuple[str, np.ndarray]] = field(default_factory=list)  # a step and its spans
    undone_steps: set[str] = field(default_factory=set)

    def replay(self, shape: tuple[int, ...], undone_steps: set[str]) -> np.ndarray:
        class_ids = paint_spans(np.full(shape, UNPAINTED, np.uint16), self.initial_spans)
        for step, spans in self.paints:
            if step not in undone_steps:
                paint_spans(class_ids, spans)
        return class_ids


class Editor:
    """Its records change only after the files have, so a failed edit may be sent again."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.applied_ids: set[str] = set()
        self.logs: dict[Entry, PaintLog] = {}

    def apply_edit(self, edit: Any) -> None:
        if not isinstance(edit, dict) or not isinstance(edit.get("id"), str):
            raise InputError("an edit must be an object with a string id")
        with self.workspace.lock:
            if edit["id"] not in self.applied_ids:
                self.dispatch_edit(edit)
                self.applied_ids.add(edit["id"])

    def dispatch_edit(self, edit: dict[str, Any]) -> None:
        workspace = self.workspace
        match edit:
            case {"type": "paint", "image": str(name), "digest": str(digest), "step": str(step), "spans": list(spans)}:
                self.paint(workspace.catalog.find_entry(name, digest), step, spans, bool(edit.get("only_unpainted")))
            case {"type": "undo" | "redo" as kind, "image": str(name), "digest": str(digest), "step": str(step)}:
                self.set_step_undone(workspace.catalog.find_entry(name, digest), step, kind == "undo")
            case {"type": "add_class", "class_id": int(class_id), "name": str(name)}:
                workspace.write_classes(workspace.table.add_class(class_id, name))
            case {"type": "rename_class", "class_id": int(class_id), "name": str(name)}:
                workspace.write_classes(workspace.table.rename_class(class_id, name))
            case {"type": "remove_class", "class_id": int(class_id)}:
                workspace.write_classes(workspace.table.remove_class(class_id))
            case {"type": "restore_class", "class_id": int(class_id)}:
                workspace.write_classes(workspace.table.restore_class(class_id))
            case _:
                raise InputError(f"an edit with the keys {', '.join(edit)} has an unknown type, or lacks a field")

    def get_log(self, entry: Entry, class_ids: np.ndarray) -> PaintLog:
        digest = compute_digest(class_ids)
        if entry not in self.logs or self.logs[entry].digest != digest:
            self.logs[entry] = PaintLog(encode_spans(class_ids), digest)
        return self.logs[entry]

    def paint(self, entry: Entry, step: str, span_values: list[Any], only_unpainted: bool) -> None:
        table = self.workspace.table
        class_ids = self.workspace.read_class_ids(entry)
        spans = parse_spans(span_values, class_ids.size, [UNPAINTED, *(x.id for x in table.classes)])
        if only_unpainted:
            accepted = paint_spans(np.full_like(class_ids, UNPAINTED), spans)
            accepted[table.convert_to_labels(class_ids) != IGNORE_INDEX] = UNPAINTED
            spans = encode_spans(accepted)
        log = self.get_log(entry, class_ids)
        self.workspace.write_class_ids(entry, paint_spans(class_ids, spans))
        log.paints.append((step, spans))
        log.digest = compute_digest(class_ids)

    def set_step_undone(self, entry: Entry, step: str, is_undone: bool) -> None:
        class_ids = self.workspace.read_class_ids(entry)
        log = self.get_log(entry, class_ids)
        if step not in dict(log.paints):
            raise InputError(
                f"That step is final: label.py has restarted, or another program has changed “{entry.name}”"
            )
        undone_steps = log.undone_steps | {step} if is_undone else log.undone_steps - {step}
        class_ids = log.replay(class_ids.shape, undone_steps)
        self.workspace.write_class_ids(entry, class_ids)
        log.undone_steps = undone_steps
        log.digest = compute_digest(class_ids)
