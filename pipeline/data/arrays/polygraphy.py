"""Polygraphy's two ways to give inputs: a data-loader script, and the JSON of `--save-inputs`.

The JSON is decoded here, because Polygraphy's own decoder reads it whole and unpickles torch tensors.
"""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.runtime.user_code import load_named, running_user_code
from pipeline.data.arrays.feeds import to_numpy
from pipeline.data.arrays.files import ARCHIVE_ERRORS, READ_ERRORS, UNNAMED, Spool
from pipeline.data.arrays.source import FeedRecord
from pipeline.data.json_files import is_json_list, json_elements, read_json
from pipeline.data.limits import MAX_SAMPLES

DEFAULT_FUNCTION = "load_data"


def script_records(script: Path, function: str, limit: int | None) -> list[FeedRecord]:
    """Runs a data loader and returns its feeds.

    It runs once, since it may be slow or random, and the feeds are kept in a temporary file.
    """
    loader = load_named(f"{script}:{function}", "The data loader")
    with running_user_code(f"{function}() of {script} failed", "Correct it."):
        feeds = islice(loader(), limit or MAX_SAMPLES + 1)
        return spooled_records(map(_from_script, feeds), script, Spool(script))


def json_records(paths: Iterable[Path], origin: Path) -> list[FeedRecord]:
    """Returns the feeds in Polygraphy's JSON files. Each file holds a list of feeds, or one."""
    spool, records = Spool(origin), []
    for path in paths:
        feeds = json_elements(path) if is_json_list(path) else [read_json(path)]
        records += spooled_records(_from_json(feeds, path), path, spool)
    return records


def spooled_records(feeds: Iterable[Mapping[str, np.ndarray]], path: Path, spool: Spool) -> list[FeedRecord]:
    """Keeps the feeds in a temporary file, and returns a record for each."""
    records = []
    for at, feed in enumerate(feeds):
        arrays = {name: spool.keep(array) for name, array in feed.items()}
        records.append(FeedRecord(f"{path.name}[{at}]", f"{path}, feed {at}", arrays))
    if not 0 < len(records) <= MAX_SAMPLES:
        raise InputError(f"{path} gives {len(records):,} feeds. Give from 1 to {MAX_SAMPLES:,}.")
    return records


def _from_script(feed: Any) -> dict[str, np.ndarray]:
    if isinstance(feed, Mapping):
        return {str(name): to_numpy(value) for name, value in feed.items()}
    if hasattr(feed, "shape"):
        return {UNNAMED: to_numpy(feed)}
    raise TypeError(f"it yields a {type(feed).__name__}, not a dict of input names and arrays")


def _from_json(feeds: Iterable[Any], path: Path) -> Iterator[dict[str, np.ndarray]]:
    other = InputError(
        f"{path} is neither a COCO annotation file, which has `images` and `annotations`, "
        "nor inputs saved by Polygraphy. Give one of those."
    )
    for feed in feeds:
        if not feed or not isinstance(feed, dict):
            raise other
        arrays = {}
        for name, value in feed.items():
            if isinstance(value, dict) and "tensor" in value:
                raise InputError(f"{path} holds pickled torch tensors, which are never loaded. Save NumPy arrays.")
            if not isinstance(value, dict) or "array" not in value:
                raise other
            arrays[name] = _decode(value["array"], name, path)
        yield arrays


def _decode(text: Any, name: str, path: Path) -> np.ndarray:
    """Decodes one base64 array. Older Polygraphy versions wrote Latin-1 text, and wrapped the array in an archive."""
    try:
        if text.startswith(("\x93NUMPY", "PK\x03\x04")):
            raw = text.encode("latin-1")
        else:
            raw = base64.b64decode(text)
        loaded = np.load(io.BytesIO(raw), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]
    except (*READ_ERRORS, *ARCHIVE_ERRORS, AttributeError, IndexError, MemoryError) as error:
        raise InputError(f"{path}: {name!r} is damaged or pickled. Save the inputs again as plain arrays.") from error
