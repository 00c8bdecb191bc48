"""Finding the files of a data set, in an order that is the same on every machine."""

import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.limits import MAX_SAMPLES

# HEIC cannot be decoded here. It is listed so that such a photo is named, and not passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"}
    | {".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")


def is_stray(name: str) -> bool:
    """Left by a file manager, an archiver or an editor."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def files_under(folder: Path) -> list[Path]:
    """Every file at any depth. Links are followed, a broken one is listed, and no folder is entered twice."""
    found: list[Path] = []
    seen, pending = set(), [folder]
    while pending:
        current = pending.pop()
        if (real := current.resolve()) not in seen:
            seen.add(real)
            for entry in _entries(current):
                (pending if entry.is_dir() else found).append(current / entry.name)
        if len(found) > MAX_SAMPLES:
            raise InputError(f"{folder} holds over {MAX_SAMPLES:,} files. Give a folder with only the samples.")
    return sorted(found, key=lambda path: path.parts)


def with_suffix(files: list[Path], suffixes: frozenset[str]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def written_path(text: str) -> Path:
    """A path as a data set's own files spell it, on any system."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/").replace("\0", "")))  # noqa: PTH111  never raises


def normalized(path: Path) -> Path:
    """Absolute and without `..`. Links stay, because labels lie beside a link and not beside its target."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def exists(path: Path) -> bool:
    """False too for a path that is too long or may not be looked at."""
    return os.path.exists(path)  # noqa: PTH110


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return iter(sorted((e for e in entries if not is_stray(e.name)), key=lambda e: e.name, reverse=True))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
