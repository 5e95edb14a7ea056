"""Comparing class names, ignoring letter case, spacing and Unicode normalization."""

import unicodedata
from collections.abc import Iterable, Sequence

from .files import InputError

BACKGROUND = "background"


def casefold_path(name: str) -> str:
    """Return a key that is equal for file names that a case-insensitive file system treats as one."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def casefold_name(name: str) -> str:
    """Return a key that is equal for all spellings of one class name."""
    return casefold_path(" ".join(name.split()))


def is_background(name: str) -> bool:
    """Also true of labelme's _background_ and ISAT's __background__."""
    return casefold_name(name).strip("_- ") == BACKGROUND


def deduplicate(names: Iterable[str]) -> list[str]:
    """Return each name once, in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(casefold_name(name), name)
    return list(spellings.values())


def contains(names: Iterable[str], name: str) -> bool:
    return casefold_name(name) in map(casefold_name, names)


def index(names: Sequence[str], name: str) -> int:
    if name in names:
        return names.index(name)
    return [casefold_name(other) for other in names].index(casefold_name(name))


def find_duplicates(names: Sequence[str]) -> list[str]:
    keys = [casefold_name(name) for name in names]
    return [name for i, name in enumerate(names) if keys[i] in keys[:i]]


def are_equal(first: Sequence[str], second: Sequence[str]) -> bool:
    return [casefold_name(name) for name in first] == [casefold_name(name) for name in second]


def check_printable(names: Iterable[str], source: object) -> None:
    """Refuse control characters and line separators, since classes.txt has one line for each class."""
    for name in names:
        if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in name):
            raise InputError(f"{source} has the class name {name!r}, which holds a control character. Rename it.")
