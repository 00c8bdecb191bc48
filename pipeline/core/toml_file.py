"""Reading TOML, with a message for the usual mistake: a Windows path in double quotes."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.files import BACKSLASH_REMEDY, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# These parse without an error, so "data\train" would name a folder with a tab in it.
ESCAPES = {"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f", "\x1b": r"\e"}


def read_toml(path: Path) -> dict[str, Any]:
    """Parses a TOML file. No value may hold an escaped control character."""
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = BACKSLASH_REMEDY if "\\" in text else "Correct it: TOML takes straight quotes and plain spaces."
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from error
    for key, value in _strings("", values):
        for character, escape in ESCAPES.items():
            if character in value and escape in text:
                raise InputError(
                    f'`{key}` of {path} is "{value}", where TOML reads {escape} as a control character. '
                    + BACKSLASH_REMEDY
                )
    return values


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields every string at any depth, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(key, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(name, item)
