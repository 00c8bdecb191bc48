"""Data that a Python caller holds: an array, a dict of arrays, image paths, or any iterable of batches.

It is read once, and copied to a temporary file. So a generator may be used up, and the caller's arrays never change.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.user_code import running_user_code
from pipeline.data.arrays.feeds import to_numpy
from pipeline.data.arrays.files import Spool
from pipeline.data.arrays.polygraphy import spooled_records
from pipeline.data.arrays.source import FeedRecord, source_of_feeds, source_of_stack
from pipeline.data.file_source import file_source
from pipeline.data.items import ItemSource
from pipeline.data.labels.files import common_folder, unlabelled
from pipeline.data.labels.targets import with_targets
from pipeline.data.limits import MAX_SAMPLES


@dataclass(frozen=True)
class HeldData:
    """The feeds or the files. A stack is one record whose leading axis counts the samples."""

    name: Path
    records: Sequence[FeedRecord] = ()
    is_stack: bool = False
    files: Sequence[Path] = ()  # images or recordings

    @classmethod
    def of(cls, data: Any, name: Path, limit: int | None) -> "HeldData":
        """Reads the caller's object. `limit` stops an iterable early."""
        if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
            return cls(name, files=[Path(each).absolute() for each in data])
        is_stack = (
            isinstance(data, Mapping) or hasattr(data, "shape") or (isinstance(data, tuple) and _is_labelled_pair(data))
        )
        if not is_stack and (not isinstance(data, Iterable) or isinstance(data, bytes)):
            raise InputError(f"{name} is a {type(data).__name__}. Give a path, arrays, or an iterable of batches.")
        with running_user_code(f"Reading {name} failed", "Each batch is an array, a dict of them, or a tuple."):
            batches = iter([data]) if is_stack else islice(data, limit or MAX_SAMPLES + 1)
            first = list(islice(batches, 1))
            if not first:
                raise InputError(f"{name} gives no batch. If it is a generator that was already used, make a new one.")
            return cls(name, spooled_records(map(_named, chain(first, batches)), name, Spool(name)), is_stack)

    def open(self, model: Model, options: DataOptions, labels: bool) -> ItemSource:
        """Returns the data as the same files would give it."""
        if self.files:
            return source_of_paths(self.files, self.name, model, options, labels)
        records = [_by_position(record, model) for record in self.records]
        if self.is_stack:
            return source_of_stack(replace(records[0], name=str(self.name)), model, options, labels)
        return source_of_feeds(records, model, options, labels)


def source_of_paths(paths: Sequence[Path], name: Path, model: Model, options: DataOptions, labels: bool) -> ItemSource:
    """Returns a source of images or recordings that were given one by one. Their only labels are those of --targets."""
    root = common_folder(paths)
    files = unlabelled(root, paths)
    if labels and options.targets:
        files = with_targets(files, root, options) or files
    return file_source(files, name, model, options)


def _is_labelled_pair(data: tuple[Any, ...]) -> bool:
    """Returns whether a tuple is (inputs, labels), and not two batches."""
    return len(data) == 2 and all(hasattr(each, "shape") for each in data) and data[0].shape[1:] != data[1].shape[1:]


def _named(batch: Any) -> dict[str, np.ndarray]:
    if isinstance(batch, Mapping):
        return {str(name): to_numpy(value) for name, value in batch.items()}
    is_sequence = isinstance(batch, list | tuple) and len(batch) > 0
    if is_sequence and isinstance(batch[0], Mapping):
        arrays = _named(batch[0])
        if len(batch) > 1:
            arrays["label"] = to_numpy(batch[1])
        return arrays
    if not (is_sequence and hasattr(batch[0], "shape")):
        batch = [batch]
    return {f"arr_{at}": to_numpy(value) for at, value in enumerate(batch)}


def _by_position(record: FeedRecord, model: Model) -> FeedRecord:
    """Names a tuple's arrays after the model's inputs, in order. The next one is the label."""
    names = [*(spec.name for spec in model.inputs), "label"]
    renamed = {f"arr_{at}": name for at, name in enumerate(names)}
    return replace(record, arrays={renamed.get(name, name): array for name, array in record.arrays.items()})
