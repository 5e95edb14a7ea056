"""The classes of a labeling directory. A class's label is its line in classes.txt, and its id never changes."""

import itertools
import secrets
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from models.segmenter import class_names
from models.segmenter.files import InputError
from models.segmenter.masks import IGNORE_INDEX

from ..labels.class_lists import LABELME_IGNORE, normalize_name

UNPAINTED = IGNORE_INDEX  # in a mask of class ids too
ID_COUNT = 2**16
NEW_IDS = range(UNPAINTED + 1, ID_COUNT)  # drawn at random, so that tabs need not agree on them
MAX_NAME_LENGTH = 100


class LabelClass(NamedTuple):
    id: int
    name: str
    is_removed: bool = False


def check_name(name: str) -> None:
    class_names.check_printable([name], "The list")
    if not name:
        raise InputError("A class needs a name")
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"A name has at most {MAX_NAME_LENGTH} letters")
    if class_names.is_background(name) or name == LABELME_IGNORE:
        raise InputError(f"“{name}” is reserved. Choose another name")


@dataclass(frozen=True)
class ClassTable:
    """The background comes first. A removed class keeps its position, so that it can be restored."""

    classes: tuple[LabelClass, ...]

    @classmethod
    def from_names(cls, names: list[str], stored: list[LabelClass]) -> "ClassTable":
        """Give each line of classes.txt the id that `stored` has for that line, since the file may have been edited."""
        lines = iter(names)
        classes = [x if x.is_removed else x._replace(name=next(lines, "")) for x in stored]
        classes = [x for x in classes if x.name]
        used_ids = {UNPAINTED, *(x.id for x in stored)}
        free_ids = (class_id for class_id in range(ID_COUNT) if class_id not in used_ids)
        return cls((*classes, *map(LabelClass, free_ids, lines)))

    @property
    def names(self) -> list[str]:
        return [x.name for x in self.classes if not x.is_removed]

    @property
    def ids(self) -> list[int]:
        return [x.id for x in self.classes if not x.is_removed]

    def find_class(self, class_id: int) -> LabelClass | None:
        return next((x for x in self.classes if x.id == class_id), None)

    def get_editable_class(self, class_id: int) -> LabelClass:
        label_class = self.find_class(class_id)
        if not label_class or label_class == self.classes[0]:
            raise InputError(f"There is no class with the id {class_id} that can be changed")
        return label_class

    def draw_free_id(self) -> int:
        return secrets.choice(sorted(set(NEW_IDS) - {x.id for x in self.classes}))

    def find_free_name(self, name: str) -> str:
        """Return `name`, numbered if a class has it."""
        if len(self.names) >= IGNORE_INDEX:
            raise InputError(f"There can be at most {IGNORE_INDEX - 1} classes beside the background")
        candidates = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
        return next(x for x in candidates if not class_names.contains(self.names, x))

    def replace_class(self, changed: LabelClass) -> "ClassTable":
        return replace(self, classes=tuple(changed if x.id == changed.id else x for x in self.classes))

    def add_class(self, class_id: int, name: str) -> "ClassTable":
        if self.find_class(class_id):
            return self
        if class_id not in NEW_IDS:
            raise InputError(f"A new class's id must be from {NEW_IDS[0]} to {NEW_IDS[-1]}, got {class_id}")
        check_name(normalize_name(name))
        return replace(self, classes=(*self.classes, LabelClass(class_id, self.find_free_name(normalize_name(name)))))

    def rename_class(self, class_id: int, name: str) -> "ClassTable":
        name = normalize_name(name)
        check_name(name)
        if class_names.contains((x.name for x in self.classes if x.id != class_id and not x.is_removed), name):
            raise InputError(f"There is already a class named “{name}”")
        return self.replace_class(self.get_editable_class(class_id)._replace(name=name))

    def remove_class(self, class_id: int) -> "ClassTable":
        label_class = self.get_editable_class(class_id)
        if self.ids[1:] == [class_id]:
            raise InputError(f"“{label_class.name}” is the only class. Rename it, or add another first")
        return self.replace_class(label_class._replace(is_removed=True))

    def restore_class(self, class_id: int) -> "ClassTable":
        label_class = self.get_editable_class(class_id)
        if not label_class.is_removed:
            return self
        return self.replace_class(LabelClass(class_id, self.find_free_name(label_class.name)))

    def convert_to_ids(self, labels: np.ndarray) -> np.ndarray:
        """uint8 labels -> uint16 class ids."""
        lookup_table = np.full(IGNORE_INDEX + 1, UNPAINTED, np.uint16)
        lookup_table[: len(self.ids)] = self.ids
        return lookup_table[labels]

    def convert_to_labels(self, class_ids: np.ndarray) -> np.ndarray:
        """uint16 class ids -> uint8 labels. A removed class becomes IGNORE_INDEX."""
        lookup_table = np.full(ID_COUNT, IGNORE_INDEX, np.uint8)
        lookup_table[self.ids] = range(len(self.ids))
        return lookup_table[class_ids]
