"""Atomic writes, content hashes, and reading text."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.core.errors import InputError, MachineError

PARTIAL_SUFFIX = ".partial"
CHUNK_CHARACTERS = 1 << 20  # a chosen read size
# Decoding leaves a surrogate for each byte that is not UTF-8. NUL is valid, but it is what UTF-16 is full of.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BACKSLASH_REMEDY = "In double quotes a backslash starts an escape: write paths with /, or in single quotes."


def given_path(value: str | Path, subject: str) -> Path:
    """Returns a user's path. Empty text, as of an unset variable, is refused: Path would make it the working folder."""
    if isinstance(value, str) and not value.strip():
        raise InputError(f"{subject} is empty. Give a path; if it comes from a variable, check that it is set.")
    return Path(value)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content appears under `path` whole, or not at all."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise MachineError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another --out."
        ) from error


def write_atomic(path: Path, content: bytes | str) -> None:
    """Writes a file whole, or not at all. Text is encoded as UTF-8."""
    with atomic_file(path) as stream:
        stream.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)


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


def read_record(path: Path) -> dict[str, Any]:
    """Reads a JSON object of bookkeeping. An absent or damaged file gives an empty one."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
