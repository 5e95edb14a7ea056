"""Ownership of outputs: segshot replaces only files that it wrote, and only for the job that wrote them.

A directory with another job's outputs, or with foreign ones, is refused. In a job's own directory, a file that the user
has modified is kept. One job locks a directory at a time.
"""

import errno
import itertools
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from models.segmenter.files import PARTIAL_FILE_PATTERN, compute_digest, open_atomic

from .files import JOURNAL, abbreviate_list

RUNS = Path("runs")
MAX_LISTED_FILES = 20
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


def iterate_default_directories(name: str) -> Iterator[Path]:
    yield RUNS / name
    for number in itertools.count(2):
        yield RUNS / f"{name}-{number}"


def choose_directory(
    out: str | None, name: str, outputs: Sequence[str], find_conflict: Callable[[Path], str | None]
) -> Path:
    """Return `out`, or else the last directory under runs/ that this job can resume, or else a new one.

    `find_conflict` returns why the job cannot resume a directory that already has some of its `outputs`, or None.
    """

    def is_used(directory: Path) -> bool:
        return any(os.path.lexists(directory / output) for output in outputs)

    def is_free(directory: Path) -> bool:
        """A job that was killed at its start leaves an existing directory that is free."""
        if directory.exists() and not is_used(directory):
            with suppress(OSError), OutputDirectory(directory):
                return True
        return not directory.exists()

    if not out:
        used = list(filter(is_used, itertools.takewhile(Path.exists, iterate_default_directories(name))))
        new = next(filter(is_free, iterate_default_directories(name)))
        return next((directory for directory in reversed(used) if not find_conflict(directory)), new)
    directory = Path(out)
    conflict = find_conflict(directory) if is_used(directory) else None
    if conflict:
        if (directory / JOURNAL).exists():
            OutputDirectory(directory).close()  # raises if that job is still running
        existing = next(output for output in outputs if os.path.lexists(directory / output))
        raise FileExistsError(f"{directory} already has {existing}, and {conflict}. Choose another --out.")
    return directory


class OutputDirectory:
    """A locked directory. Its SQLite journal is the lock, and has each written file's digest to detect edits."""

    def __init__(self, path: Path, timeout_seconds: float = 0) -> None:
        """Wait up to `timeout_seconds` for another job's lock."""
        self.path = path
        self.kept: dict[str, None] = {}
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.db = sqlite3.connect(
                path / JOURNAL, timeout=timeout_seconds, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"cannot write to {path} ({error}). Choose another --out.") from error
        try:
            self.db.execute("PRAGMA synchronous = OFF")
            self.db.execute("BEGIN EXCLUSIVE")
            self.db.execute("PRAGMA locking_mode = EXCLUSIVE")  # the lock outlasts the transaction
            self.db.execute("CREATE TABLE IF NOT EXISTS written (name, digest, PRIMARY KEY (name, digest))")
            self.db.execute("COMMIT")
        except sqlite3.Error as error:
            self.db.close()
            raise OSError(
                f"cannot open {path / JOURNAL} ({error}). "
                f"If another job is writing to {path}, wait for it; otherwise choose another --out."
            ) from error

    def __enter__(self) -> "OutputDirectory":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.db.close()
        if self.kept:
            print(
                f"Kept what you made or changed in {self.path}: {abbreviate_list(list(self.kept), MAX_LISTED_FILES)}. "
                "Delete a file to have it written anew."
            )

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self.db.execute(statement, values)
        except sqlite3.Error as error:
            raise OSError(f"cannot write {self.path / JOURNAL} ({error}). Fix that, or change --out.") from error

    def fetch_row(self, statement: str, *values: object) -> Any:
        return self.execute(statement, *values).fetchone()

    def is_modified_by_user(self, name: str) -> bool:
        """Return whether the file `name` exists with content that segshot did not write."""
        if not os.path.isfile(self.path / name):
            return False
        digest = compute_digest(self.path / name)
        return not self.fetch_row("SELECT 1 FROM written WHERE name = ? AND digest = ?", os.fsencode(name), digest)

    def should_keep(self, name: str) -> bool:
        """Like `is_modified_by_user`, and record the file for the message that `close` prints."""
        if self.is_modified_by_user(name):
            self.kept[name] = None
        return name in self.kept

    def write(self, name: str, content: bytes) -> None:
        if self.should_keep(name):
            return
        # The record comes first, so that a kill between the two steps cannot make our file look like the user's.
        self.execute("INSERT OR IGNORE INTO written VALUES (?, ?)", os.fsencode(name), compute_digest(content))
        with open_atomic(self.path / name) as file:
            file.write(content)

    def try_write(self, name: str, content: bytes) -> OSError | None:
        """Like `write`, but return an OSError instead of raising it, unless the disk is full."""
        try:
            self.write(name, content)
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise
            return error
        return None

    def remove_partial_files(self, subdirectories: Sequence[str] = ()) -> None:
        for pattern in (PARTIAL_FILE_PATTERN, *(f"{name}/**/{PARTIAL_FILE_PATTERN}" for name in subdirectories)):
            for path in list(self.path.glob(pattern)):
                path.unlink()


def check_output_file(path: Path, flag: str, is_export: Callable[[Path], bool]) -> None:
    """Raise OSError unless `path` can be written, and is new or an earlier export."""
    if path.exists() and not is_export(path):
        raise FileExistsError(f"{path} exists, and is not an earlier export. Move it, or choose another {flag}.")
    directory = next(parent for parent in path.parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise OSError(f"cannot write {flag} {path}: {directory} is not a writable directory.")
