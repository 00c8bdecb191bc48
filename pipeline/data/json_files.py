"""JSON documents, and long JSON lists an element at a time."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import CHUNK_CHARACTERS, read_text, text_chunks
from pipeline.data.limits import MAX_JSON_BYTES


def read_json(path: Path) -> Any:
    """Parses a whole JSON file, within the size limit."""
    with _parsing(path):
        _check_size(path.stat().st_size)
        return json.loads(read_text(path))


def is_json_list(path: Path) -> bool:
    """Returns whether the file's top-level value is a list, reading only its start."""
    for chunk in text_chunks(path):
        if not chunk.isspace():
            return chunk.lstrip().startswith("[")
    return False


def json_elements(path: Path) -> Iterator[Any]:
    """Yields the elements of a file's top-level list. Only one element is in memory at a time."""
    import ijson

    # `ijson.items` would do this, but its memory grows with the square of the nesting.
    events, builder = ijson.sendable_list(), ijson.ObjectBuilder()
    parser = ijson.basic_parse_coro(events, use_float=True)
    depth = element_size = 0
    with _parsing(path, ijson.JSONError), closing(text_chunks(path)) as chunks:
        # The parser reads an unfinished string again with each piece, so the pieces grow with the element.
        while piece := "".join(islice(chunks, 1 + element_size // CHUNK_CHARACTERS)):
            element_size += len(piece)
            _check_size(element_size)
            parser.send(piece.encode())
            for event, value in events:
                builder.event(event, value)
                depth += event.startswith("start") - event.startswith("end")
                if depth == 1 and builder.value:
                    element_size = 0
                    yield builder.value.pop()
            events.clear()
        parser.close()


def _check_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"it holds a value of over {MAX_JSON_BYTES >> 30} GB")


@contextmanager
def _parsing(path: Path, syntax_error: type[Exception] = ValueError) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError, syntax_error) as error:
        raise InputError(f"Cannot read {path} as JSON: {one_line(error)}. Export or copy it again.") from error
