"""JSON documents, and long JSON lists an element at a time."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_text, text_chunks
from pipeline.data.limits import MAX_JSON_BYTES


def read_json(path: Path) -> Any:
    """Parses a whole JSON file, within the size limit."""
    with _parsing(path):
        _check_size(path.stat().st_size)
        return json.loads(read_text(path))


def is_json_list(path: Path) -> bool:
    """Returns whether the file's top-level value is a list, reading only its start."""
    with closing(text_chunks(path)) as chunks:
        return _skip_space("", chunks).startswith("[")


def json_elements(path: Path) -> Iterator[Any]:
    """Yields the elements of a file's top-level list. Only one element is in memory at a time."""
    with _parsing(path), closing(text_chunks(path)) as chunks:
        text = _skip_space(_skip_space("", chunks)[1:], chunks)
        while not text.startswith("]"):
            element, text = _next_value(text, chunks)
            yield element
            text = _skip_space(text, chunks)
            if not text.startswith((",", "]")):
                raise ValueError("its list is not closed")
            text = _skip_space(text.removeprefix(","), chunks)
        if _skip_space(text[1:], chunks):
            raise ValueError("more follows its list")


def _next_value(text: str, chunks: Iterator[str]) -> tuple[Any, str]:
    wanted = 1
    while True:
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            return value, text[end:]
        except json.JSONDecodeError:
            _check_size(len(text))
            if not (more := "".join(islice(chunks, wanted))):
                raise
            text += more
            wanted *= 2  # so that a long element is not parsed once for each chunk


def _skip_space(text: str, chunks: Iterator[str]) -> str:
    text = text.lstrip()
    while not text and (more := next(chunks, "")):
        text = more.lstrip()
    return text


def _check_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"it holds a value of over {MAX_JSON_BYTES >> 30} GB")


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {one_line(error)}. Export or copy it again.") from error
