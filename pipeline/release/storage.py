"""Hashing and duplicating files without reading or copying a large one twice."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.core.files import hash_file

# Smaller files are copied, so that editing one in place cannot touch its twin in the cache or the last good release.
LARGE_BYTES = 64 << 20
REMEMBERED_BYTES = 1 << 20  # a smaller file can be written twice within one tick of the file system's clock


class Hasher:
    """Remembers large files for the length of one command."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, path: Path) -> str | None:
        """None where there is no such file."""
        if not path.is_file():
            return None
        if path.stat().st_size < REMEMBERED_BYTES:
            return hash_file(path)
        if (key := identity(path)) not in self._known:
            self._known[key] = hash_file(path)
        return self._known[key]


def identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def duplicate(source: Path, target: Path) -> None:
    """`target` must be in a private folder: it is not written atomically."""
    target.unlink(missing_ok=True)
    if source.stat().st_size >= LARGE_BYTES:
        with suppress(OSError):  # not every file system has hard links
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    if os.name == "posix":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def empty_folder(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def read_record(path: Path) -> dict[str, Any]:
    """Bookkeeping that is absent or damaged counts as empty."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
