"""The files that name a labeled directory's classes: lists of names, and CVAT's color map."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from models.segmenter import class_names
from models.segmenter.class_names import BACKGROUND
from models.segmenter.files import InputError
from models.segmenter.masks import BLACK, IGNORE_INDEX, Color

from ..files import read_lines

LIST_FILES = ("classes.txt", "class_names.txt", "labels.txt")  # segshot's, then labelme's two
IMAGE_DIRECTORIES = ("images", "img_dir")
LABEL_MAP = "labelmap.txt"
LABELME_BACKGROUND = "_background_"
LABELME_IGNORE = "__ignore__"


class ClassList(NamedTuple):
    names: list[str]  # empty if there is no file
    colors: dict[Color, int]  # empty if there is no label map
    source: Path


def validate_class_names(names: list[str], source: Path) -> list[str]:
    """Return `names`, or raise an InputError that names `source`."""
    if not 2 <= len(names) <= IGNORE_INDEX:
        raise InputError(f"{source} must name 2 to {IGNORE_INDEX} classes, background first. It has {len(names)}.")
    class_names.check_printable(names, source)
    duplicates = class_names.find_duplicates(names)
    if duplicates:
        raise InputError(f'{source} has "{duplicates[0]}" twice. Give each class its own name.')
    return names


def normalize_name(name: object) -> str:
    return unicodedata.normalize("NFC", str("" if name is None else name).strip())


def get_reserved_label(name: str, classes: list[str]) -> int | None:
    """Return IGNORE_INDEX or 0 for a shape or category that is not an object, and otherwise None."""
    if name == LABELME_IGNORE:
        return IGNORE_INDEX
    return 0 if class_names.is_background(name) and not class_names.contains(classes[1:], name) else None


def normalize_background_name(name: str) -> str:
    return BACKGROUND if class_names.is_background(name) and name.startswith("_") else name


def merge_categories(
    classes: list[str], categories: dict[int, str], ignore_value: int | None, source: Path
) -> tuple[list[str], dict[int, int]]:
    """Return `classes` extended by the names in `categories`, and the label of each category id."""
    labels = {}
    for key, name in categories.items():
        if not name:
            raise InputError(f"{source} has a class without a name. Name it.")
        reserved = IGNORE_INDEX if key == ignore_value else get_reserved_label(name, classes)
        if reserved is not None:
            labels[key] = reserved
        else:
            classes = classes if class_names.contains(classes, name) else validate_class_names([*classes, name], source)
            labels[key] = class_names.index(classes, name)
    return classes, labels


def read_names(path: Path) -> list[str]:
    """Return the name of each mask value, from 0. labelme's first line, for the value -1, is dropped."""
    names = read_lines(path)
    if names[:1] == [LABELME_IGNORE]:
        names = names[1:]
        if not class_names.is_background("".join(names[:1])):
            raise InputError(f"{path} starts with {LABELME_IGNORE}, so its next line must be {LABELME_BACKGROUND}.")
    if LABELME_IGNORE in names or any(normalize_background_name(name) != name for name in names[1:]):
        raise InputError(f"{path} has {LABELME_IGNORE} or {LABELME_BACKGROUND} among its classes. They come first.")
    return [normalize_background_name(name) for name in names]


def read_label_map(path: Path) -> dict[str, Color]:
    """Parse CVAT's name:R,G,B:parts:actions lines into colors by name, with the background first."""
    pairs = []
    for line in read_lines(path):
        match = re.match(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:|$)", line)
        if line.startswith("#") and not match:
            continue
        if not match:
            raise InputError(f'{path} has the line "{line}", expected name:R,G,B.')
        name = normalize_background_name(match[1])
        pairs.append((name, tuple(map(int, match.group(2, 3, 4)))))
    colors = dict(pairs)
    black = next((name for name, color in pairs if color == BLACK), None)
    backgrounds = [name for name, color in pairs if class_names.casefold_name(name) == BACKGROUND and color != BLACK]
    if black and backgrounds and (backgrounds != [BACKGROUND] or class_names.casefold_name(black) == BACKGROUND):
        raise InputError(f'{path} has two backgrounds: "{backgrounds[0]}", and "{black}", which is black. Rename one.')
    if len(colors) < len(set(pairs)):
        raise InputError(f"{path} gives one class two colors. Give each class one line.")
    if len(set(colors.values())) < len(colors):
        raise InputError(f"{path} gives two classes the same color. Give each its own, and export the masks again.")
    background = next(name for name in (*backgrounds, black, BACKGROUND) if name)
    return {background: BLACK} | colors


def find_class_files(directory: Path) -> tuple[Path | None, Path | None]:
    """Return the list file and the label map, from the nearest of `directory` and its parents that has either."""
    is_nested = directory.parent.name in IMAGE_DIRECTORIES  # as images/train is
    for candidate in (directory, *directory.parents[: 1 + is_nested]):
        names = next((candidate / name for name in LIST_FILES if (candidate / name).exists()), None)
        label_map = candidate / LABEL_MAP if (candidate / LABEL_MAP).exists() else None
        if names or label_map:
            return names, label_map
    return None, None


def read_class_list(directory: Path) -> ClassList:
    list_file, map_file = find_class_files(directory)
    if not map_file:
        return ClassList(read_names(list_file) if list_file else [], {}, list_file or directory / LIST_FILES[0])
    label_map = read_label_map(map_file)
    background, *objects = (name for name in label_map if name != LABELME_IGNORE)
    names = read_names(list_file) if list_file else [background, *objects]
    colors = {label_map[background]: 0}
    if list_file and class_names.contains(names[1:], background):
        raise InputError(f'"{background}" is the background in {map_file}, and not in {list_file}. Make them agree.')
    for name in objects:
        if not class_names.contains(names, name):
            raise InputError(f'{map_file} has "{name}", and {list_file} does not. Make them agree.')
        colors[label_map[name]] = class_names.index(names, name)
    if LABELME_IGNORE in label_map:
        colors[label_map[LABELME_IGNORE]] = IGNORE_INDEX
    return ClassList(validate_class_names(names, list_file or map_file), colors, list_file or map_file)


def merge_class_lists(lists: list[ClassList]) -> ClassList:
    """Return the class list of a dataset's splits, which must all have the same."""
    first = lists[0]
    for other in lists:
        if not class_names.are_equal(first.names, other.names) or first.colors != other.colors:
            raise InputError(f"{first.source} and {other.source} are different class lists. Give both splits one.")
    return first
