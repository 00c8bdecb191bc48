"""Data that a Python caller holds: an array, a dict of arrays, image paths, or any iterable of batches.

It is read once, and copied to a temporary file. So a generator may be used up, and the caller's arrays never change.
"""

import os
import re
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
from pipeline.data.file_source import audio_source, image_source
from pipeline.data.items import ItemSource
from pipeline.data.labels.files import unlabelled
from pipeline.data.labels.targets import with_targets
from pipeline.data.limits import MAX_SAMPLES
from pipeline.data.listing import AUDIO_SUFFIXES

POSITIONAL = re.compile(r"arr_(\d+)")


@dataclass(frozen=True)
class HeldData:
    """The feeds or the images. A stack is one record whose leading axis counts the samples."""

    name: Path
    records: Sequence[FeedRecord] = ()
    is_stack: bool = False
    images: Sequence[Path] = ()

    @classmethod
    def of(cls, data: Any, name: Path, limit: int | None) -> "HeldData":
        """Reads the caller's object. `limit` stops an iterable early."""
        if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
            return cls(name, images=[Path(each).absolute() for each in data])
        is_stack = (
            isinstance(data, Mapping) or hasattr(data, "shape") or (isinstance(data, tuple) and _is_labelled_pair(data))
        )
        if not is_stack and (not isinstance(data, Iterable) or isinstance(data, bytes)):
            raise InputError(f"{name} is a {type(data).__name__}. Give a path, arrays, or an iterable of batches.")
        with running_user_code(f"Reading {name} failed", "Each batch is an array, a dict of them, or a tuple."):
            batches = iter([data]) if is_stack else islice(data, limit or MAX_SAMPLES + 1)
            if not (first := list(islice(batches, 1))):
                raise InputError(f"{name} gives no batch. If it is a generator that was already used, make a new one.")
            return cls(name, spooled_records(map(_named, chain(first, batches)), name, Spool(name)), is_stack)

    def open(self, model: Model, options: DataOptions, labels: bool) -> ItemSource:
        """Returns the data as the same files would give it."""
        if self.images and self.images[0].suffix.lower() in AUDIO_SUFFIXES:
            root = Path(os.path.commonpath([path.parent for path in self.images]))
            return audio_source(unlabelled(root, self.images), self.name, model, options)
        if self.images:
            return source_of_images(self.images, self.name, model, options, labels)
        records = [_by_position(record, model) for record in self.records]
        if self.is_stack:
            return source_of_stack(replace(records[0], name=str(self.name)), model, options, labels)
        return source_of_feeds(records, model, options, labels)


def source_of_images(
    images: Sequence[Path], name: Path, model: Model, options: DataOptions, labels: bool
) -> ItemSource:
    """Returns a source of image files that were given one by one. Their only labels are those of --targets."""
    root = Path(os.path.commonpath([image.parent for image in images]))
    plain = unlabelled(root, images)
    paired = with_targets(plain, root, options) if labels and options.targets else None
    return image_source(paired or plain, name, model, options)


def _is_labelled_pair(data: tuple[Any, ...]) -> bool:
    """Returns whether a tuple is (inputs, labels), and not two batches."""
    return len(data) == 2 and all(hasattr(each, "shape") for each in data) and data[0].shape[1:] != data[1].shape[1:]


def _named(batch: Any) -> dict[str, np.ndarray]:
    if isinstance(batch, Mapping):
        return {str(name): to_numpy(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping):
        return _named(batch[0]) | ({"label": to_numpy(batch[1])} if batch[1:] else {})
    is_several = isinstance(batch, list | tuple) and batch and hasattr(batch[0], "shape")
    return {f"arr_{at}": to_numpy(value) for at, value in enumerate(batch if is_several else [batch])}


def _by_position(record: FeedRecord, model: Model) -> FeedRecord:
    """Names a tuple's arrays after the model's inputs, in order. The next one is the label."""
    names = [*(spec.name for spec in model.inputs), "label"]
    positions = {name: int(found[1]) for name in record.arrays if (found := POSITIONAL.fullmatch(name))}
    renamed = {name: names[at] for name, at in positions.items() if at < len(names)}
    return replace(record, arrays={renamed.get(name, name): array for name, array in record.arrays.items()})
