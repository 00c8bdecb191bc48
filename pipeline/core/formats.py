"""Reading stored formats, each of which has a version: our own JSON records, and the TOML that users write."""

import difflib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.core.errors import InputError
from pipeline.core.files import BACKSLASH_REMEDY, read_text
from pipeline.core.recipe import PUBLIC_NAMES

R = TypeVar("R", bound=BaseModel)
if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# These parse without an error, so "data\train" would name a folder with a tab in it.
ESCAPES = {"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f", "\x1b": r"\e"}


class Record(BaseModel):
    """The base class of stored data. An unknown key, NaN and infinity are errors."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)  # so that `load` starts quickly


def check_version(values: Mapping[str, Any], newest: int, path: Path, title: str) -> None:
    """Refuses a file whose `version` this release cannot read. A file without the key is version 1."""
    found = str(values.get("version", 1))
    if found not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{path} is a version {found} {title}, and this release reads up to {newest}. Upgrade trt-pipeline."
        )


def load_record(path: Path, kind: type[R], remedy: str, migrate: Callable[[dict[str, Any]], None] | None = None) -> R:
    """Reads a JSON file as `kind`, whose `format` and `version` fields have the newest values as defaults."""
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {remedy}") from error
    name = kind.model_fields["format"].default
    if not isinstance(values, dict) or values.get("format", name) != name:
        raise InputError(f"{path} is not a {name} file. {remedy}")
    check_version(values, kind.model_fields["version"].default, path, f"{name} file")
    if migrate:
        migrate(values)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {describe_invalid(error, _keys(kind))} {remedy}") from error


def _keys(kind: type[BaseModel]) -> list[str]:
    """Returns the keys of a record and of all records inside it."""
    schema = kind.model_json_schema()
    keys = list(schema.get("properties", ()))
    for inner in schema.get("$defs", {}).values():
        keys += inner.get("properties", ())
    return keys


def describe_invalid(error: ValidationError, known: Iterable[str]) -> str:
    """Returns the first validation error as a message with a remedy. Misspelt keys are matched against `known`."""
    problem = error.errors()[0]
    where = ".".join(PUBLIC_NAMES.get(str(part), str(part)) for part in problem["loc"])
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        close = difflib.get_close_matches(str(problem["loc"][-1]), list(known), 1)
        return f"unknown key {where!r}. " + (f"Did you mean {close[0]!r}?" if close else "Remove it.")
    return f"{where}: {problem['msg']}, got {str(problem['input'])[:80]!r}. Correct it."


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
