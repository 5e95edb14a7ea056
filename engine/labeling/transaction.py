"""Changing several files of a directory at once: after a crash, either all of them have changed or none has."""

import os
import shutil
from pathlib import Path

from models.segmenter.files import open_atomic

PENDING = ".pending"  # files of a transaction that is committed, and not yet all moved to their paths
DELETED = b""  # the content that deletes a file
Files = dict[str, bytes]  # contents by relative path


def commit_files(directory: Path, files: Files) -> None:
    """Write `files` under `directory`. One rename commits them."""
    staging = directory / f"{PENDING}-draft"
    finish_commit(directory)
    shutil.rmtree(staging, ignore_errors=True)
    for name, content in files.items():
        with open_atomic(staging / name) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    staging.rename(directory / PENDING)
    finish_commit(directory)


def finish_commit(directory: Path) -> None:
    """Apply a committed transaction, if one is pending. Deletions come first, from the top level down."""
    pending = directory / PENDING
    files = [path for path in pending.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: (file.stat().st_size > 0, len(file.parts))):
        target = directory / file.relative_to(pending)
        if file.stat().st_size:
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        else:
            target.unlink(missing_ok=True)
    shutil.rmtree(pending, ignore_errors=True)
