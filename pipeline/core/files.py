"""Files: reading a user's text, hashing, and the one way to write so that a crash loses nothing."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.core.errors import InputError, MachineError

CHUNK_CHARACTERS = 1 << 20  # a chosen read size
# Decoding leaves a surrogate for each byte that is not UTF-8. NUL is valid, but it is what UTF-16 is full of.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BACKSLASH_REMEDY = "In double quotes a backslash starts an escape: write paths with /, or in single quotes."


def given_path(value: str | Path, subject: str) -> Path:
    """Returns a user's path. Empty text, as of an unset variable, is refused: Path would make it the working folder."""
    if isinstance(value, str) and not value.strip():
        raise InputError(f"{subject} is empty. Give a path; if it comes from a variable, check that it is set.")
    return Path(value)


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 file, without any byte order mark and with LF newlines."""
    return "".join(text_chunks(path))


def text_chunks(path: Path) -> Generator[str, None, None]:
    """Yields the same text in pieces. This is the one place where a user's bytes become text."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            while chunk := stream.read(CHUNK_CHARACTERS):
                if bad := NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, bad.start())
                    what = "holds a NUL, so it is" if bad[0] == "\0" else "is"
                    raise InputError(
                        f"{path}, line {line} {what} not UTF-8 text. Save the file with the encoding UTF-8: "
                        'in Excel as "CSV UTF-8", in Notepad under Save As, in PowerShell with -Encoding utf8.'
                    )
                line += chunk.count("\n")
                yield chunk
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_record(path: Path) -> dict[str, Any]:
    """Reads a JSON object of bookkeeping. An absent or damaged file gives an empty one."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of a file's content, in hex."""
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def hash_values(*values: object) -> str:
    """Returns the SHA-256 of JSON-like values, in hex. Any other value is hashed by its `str`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def scratch_folder(destination: Path, flag: str = "--out") -> Iterator[Path]:
    """Yields an empty folder in which to write what `put_in_place` will move to a file or into a folder.

    It lies in the nearest folder that exists: that is the same file system, and bad input leaves no new folder.
    """
    nearest = next(filter(Path.is_dir, (destination, *destination.absolute().parents)))
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise cannot_write(destination, error, flag) from error


def put_in_place(
    moves: Mapping[Path, Path], remove: Iterable[Path] = (), mounted_too: bool = False, durable: bool = True
) -> None:
    """Deletes `remove`, and renames each new file or folder to its target, in the order given.

    Nothing changes until all that is new is on the disk. A target that is itself mounted, as into a container, can
    only be overwritten, which is not atomic and needs `mounted_too`. Many small files that are easily made again
    need not be `durable`: waiting for the disk would double their time.
    """
    if durable:
        for new in moves:
            for file in filter(Path.is_file, (new, *new.rglob("*"))):
                flush(file)
    for path in remove:
        path.unlink()
    for new, target in moves.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            new.replace(target)
        except OSError as error:
            if not mounted_too or error.errno not in (errno.EBUSY, errno.EXDEV):
                raise
            shutil.move(new, target, copy_function=shutil.copyfile)


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    is_windows = os.name == "nt"  # which flushes only files, and only those that are open for writing
    if is_windows and path.is_dir():
        return
    handle = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content appears under `path` whole, or not at all."""
    with scratch_folder(path) as scratch:
        with (scratch / "new").open("wb") as stream:
            yield stream
        put_in_place({scratch / "new": path})


def write_atomic(path: Path, content: bytes | str) -> None:
    """Writes a file whole, or not at all. Text is encoded as UTF-8."""
    with atomic_file(path) as stream:
        stream.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)


def cannot_write(path: Path, error: OSError, flag: str = "--out") -> MachineError:
    """Returns the error for a file or a folder that could not be written."""
    return MachineError(
        f"Cannot write {path}: {error.strerror}. Check its permissions and the free space, or choose another {flag}."
    )


def check_can_be_folder(path: Path, flag: str = "--out") -> None:
    """Raises InputError if a file stands where this folder, or one above it, must be."""
    for folder in (path, *path.parents):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, where a folder must be. Choose another {flag}.")
