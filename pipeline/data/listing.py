"""Finding the files of a data set, in an order that is the same on every machine."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.output_folder import (
    ACCEPTED,
    BUILD_LOG,
    BUILD_RECORD,
    DEMO_INPUTS,
    DEMO_LEDGER,
    FLOAT_MODEL,
    JUNIT,
    LAST_GOOD,
    LEDGER,
    MODEL,
    PLAN,
    REPLACED,
    REPORT,
    STATS,
    STEPS,
    WORK,
)
from pipeline.data.limits import MAX_SAMPLES

# HEIC cannot be decoded here. It is listed so that such a file is reported rather than silently ignored.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"}
    | {".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3"})
ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
# What each command leaves. A folder that was copied without its hidden part is known by these.
OUTPUT_PAIRS = ({FLOAT_MODEL, STATS}, {MODEL, PLAN}, {BUILD_RECORD, BUILD_LOG}, {REPORT, JUNIT})
FORMAT_PREFIX = b'{"format":"trt-pipeline-'
HEAD_BYTES = 64


def is_ignored(name: str) -> bool:
    """Returns whether a name is hidden, or a folder that a file manager, an archiver or an editor leaves."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def files_under(folder: Path) -> list[Path]:
    """Returns every file at any depth, sorted.

    Links are followed, a broken one is listed, and no folder is entered twice. Our own outputs are left out.
    """
    found: list[Path] = []
    seen, pending = set(), [folder]
    while pending:
        current = pending.pop()
        real = current.resolve()
        if real not in seen:
            seen.add(real)
            for entry in entries_of(current):
                if entry.is_dir():
                    pending.append(current / entry.name)
                else:
                    found.append(current / entry.name)
        if len(found) > MAX_SAMPLES:
            raise InputError(f"{folder} holds over {MAX_SAMPLES:,} files. Give a folder with only the samples.")
    return sorted(found, key=lambda path: path.parts)


def with_suffix(files: list[Path], suffixes: Collection[str]) -> list[Path]:
    """Returns the files with one of these lower-case suffixes, ignoring case."""
    return [path for path in files if path.suffix.lower() in suffixes]


def under(folder: Path, files: list[Path]) -> list[Path]:
    """Returns the files that lie in the folder, at any depth."""
    return [path for path in files if path.parts[: len(folder.parts)] == folder.parts]


def parse_path(text: str) -> Path:
    """Parses a path from a data set's files, which may use backslashes or `~`."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/").replace("\0", "")))  # noqa: PTH111  never raises


def normalized(path: Path) -> Path:
    """Returns the path absolute and without `..`.

    Links are not resolved, because labels lie beside a link and not beside its target.
    """
    return Path(os.path.abspath(path))  # noqa: PTH100


def exists(path: Path) -> bool:
    """Returns whether a path exists. One that is too long or not accessible counts as absent."""
    return os.path.exists(path)  # noqa: PTH110


def first_existing(paths: Iterable[Path]) -> Path | None:
    """Returns the first of these paths that exists."""
    return next(filter(exists, paths), None)


def last_folder_named(path: Path, names: Collection[str]) -> int | None:
    """Returns the index among the path's parts of the last that has one of these lower-case names."""
    for at in reversed(range(len(path.parts))):
        if path.parts[at].lower() in names:
            return at
    return None


def with_part(path: Path, at: int, name: str) -> Path:
    """Returns the path with one part replaced, as labels/val is images/val."""
    return Path(*path.parts[:at], name, *path.parts[at + 1 :])


def entries_of(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Returns what lies directly in a folder and may be data, in reverse order of name."""
    try:
        with os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found}
        names = entries.keys() - _own_outputs(folder, entries.keys())
        return (entries[name] for name in sorted(names, reverse=True) if not is_ignored(name))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def _own_outputs(folder: Path, names: Collection[str]) -> set[str]:
    """Returns which of a folder's entries this package wrote, since --out may lie among the data."""
    was_published = WORK in names and (folder / WORK / LEDGER).is_file()
    if not was_published and not any(pair.issubset(names) for pair in OUTPUT_PAIRS):
        return set()
    ours = {*STEPS, LAST_GOOD, REPLACED, ACCEPTED}
    if (folder / DEMO_INPUTS / DEMO_LEDGER).is_file():
        ours.add(DEMO_INPUTS)
    return ours


def is_own_json(path: Path) -> bool:
    """Whether the file is in one of our formats, such as exported thresholds under any name."""
    try:
        with path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
    except OSError:  # reported when it is read as a sample
        return False
    return b"".join(head.split()).startswith(FORMAT_PREFIX)
