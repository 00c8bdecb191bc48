"""Hashing and duplicating files without reading or copying a large one twice."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pipeline.core.files import hash_file

# Both sizes are chosen by judgement. Files from this size are hard-linked. Smaller ones are copied, so that an edit
# in place cannot change the copy in the cache or in the last good release.
LARGE_BYTES = 64 << 20
CACHED_HASH_BYTES = 1 << 20  # a smaller file can be written twice within one tick of the file system's clock


class Hasher:
    """A file hasher that caches the hashes of large files for the length of one command."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, path: Path) -> str | None:
        """Returns the file's SHA-256, or None if there is no such file."""
        if not path.is_file():
            return None
        if path.stat().st_size < CACHED_HASH_BYTES:
            return hash_file(path)
        key = identity(path)
        if key not in self._known:
            self._known[key] = hash_file(path)
        return self._known[key]


def identity(path: Path) -> tuple[int, ...]:
    """Returns a file's device, inode, size and modification time, which change when it is rewritten."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def duplicate(source: Path, target: Path) -> None:
    """Copies a file, or hard-links a large one. `target` must be in a private folder: the write is not atomic."""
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
    """Creates an empty folder, deleting any that is there, and returns its path."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path
