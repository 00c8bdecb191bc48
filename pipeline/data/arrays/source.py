"""Arrays as a Source: feeds one by one, or one file whose leading axis counts the samples."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, TensorSpec, raw_bytes
from pipeline.core.options import DataOptions
from pipeline.core.samples import Arrays, Sample
from pipeline.data.arrays.feeds import (
    OTHER_LABEL_KEYS,
    TARGET_KEYS,
    as_input_type,
    by_input,
    check_numeric,
    fits,
    label_of,
    wrong_shape,
)
from pipeline.data.arrays.files import Index, Spool, StoredArray
from pipeline.data.items import BatchAxis, Item, ItemSource
from pipeline.data.limits import MAX_SAMPLE_BYTES, MAX_SAMPLES
from pipeline.data.model.charset import is_ctc
from pipeline.data.model.classes import model_classes
from pipeline.data.model.inputs import fixed_size
from pipeline.data.model.kinds import gives_a_map, is_classifier, is_unstated


@dataclass(frozen=True)
class FeedRecord:
    """The arrays of one file, or of one step of a data loader. `where` identifies it in messages."""

    name: str
    where: str
    arrays: Mapping[str, StoredArray]


@dataclass(frozen=True)
class InputSlice:
    """One input of one sample: a slice of a stored array, and the shape in which the model takes it."""

    spec: TensorSpec
    stored: StoredArray | np.ndarray
    index: Index
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """Returns a copy of the values, in the shape that the model takes."""
        if isinstance(self.stored, np.ndarray):
            return self.stored.copy().reshape(self.shape)
        return self.stored.read(self.index).reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles spooled arrays by value, since another machine cannot see this one's temporary files."""
        if isinstance(self.stored, StoredArray) and self.stored.spool is not None:
            return InputSlice, (self.spec, self.read(), self.index, self.shape)
        return InputSlice, (self.spec, self.stored, self.index, self.shape)


class ArrayItem(Item):
    """One sample of array data: a slice for each model input."""

    def __init__(self, name: str, where: str, parts: list[InputSlice], class_index: int | None = None) -> None:
        self.name, self.where, self.parts, self.class_index = name, where, parts, class_index
        self.target: InputSlice | None = None
        for part in parts:
            if math.prod(part.shape) * part.stored.dtype.itemsize > MAX_SAMPLE_BYTES:
                raise InputError(f"{where}: {part.spec.name!r} is over {MAX_SAMPLE_BYTES >> 30} GB. Split the feed.")

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(part.shape for part in self.parts)

    def load(self) -> tuple[Arrays, Sample]:
        feed = {part.spec.name: as_input_type(part.read(), part.spec, self.where) for part in self.parts}
        return feed, Sample(self.name, class_index=self.class_index, target=self.target.read() if self.target else None)

    def hash_content(self) -> str:
        """Returns a hash of the converted inputs, so that it does not depend on how they were saved."""
        digest = hashlib.sha256()
        for array in self.load()[0].values():
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(raw_bytes(array))
        return digest.hexdigest()

    def label_values(self) -> Any:
        if self.target:
            return hashlib.sha256(raw_bytes(self.target.read())).hexdigest()
        return self.class_index


def source_of_feeds(records: Iterable[FeedRecord], model: Model, options: DataOptions, labels: bool) -> ItemSource:
    """Returns a source with one sample for each record.

    Records that are labelled or do not fill a fixed batch give one sample for each row.
    """
    axis, listed = BatchAxis.of(model), list(records)
    feeds = [_whole_parts(record, model, axis) for record in listed]
    by_row = False
    if axis is not None:
        sizes = {part.shape[0] for part in chain.from_iterable(feeds)}
        is_uneven = axis.size is not None and sizes != {axis.size}
        by_row = is_uneven or _has_labels(listed[0], model, options) or _has_targets(listed[0], model, options)
    spool = Spool(listed[0].where)
    groups = []
    for record, parts in zip(listed, feeds, strict=True):
        groups.append(_rows(record, parts, spool) if by_row else [ArrayItem(record.name, record.where, parts)])
    if axis and by_row and axis.size not in (None, 1):
        _check_stackable(list(chain.from_iterable(groups)))
    return _source(listed, groups, by_row, model, options, labels)


def source_of_stack(record: FeedRecord, model: Model, options: DataOptions, labels: bool) -> ItemSource:
    """Returns a source whose samples lie along the leading axis of one file's arrays.

    That axis counts rows if it replaces the batch axis, and whole feeds if it comes before it.
    """
    axis, inputs = BatchAxis.of(model), _inputs(record, model)
    if all(spec.shape is not None and len(stored.shape) < len(spec.shape) for spec, stored in inputs):
        return source_of_feeds([record], model, options, labels)
    spool = Spool(record.where)
    if axis is not None and all(len(stored.shape) == len(spec.shape or ()) for spec, stored in inputs):
        rows = _rows(record, _whole_parts(record, model, axis), spool)
        return _source([record], [rows], True, model, options, labels)
    columns = [_feeds_along(spec, stored, record.where, spool) for spec, stored in inputs]
    counts = {column[0].spec.name: len(column) for column in columns if column[0].index is not None}
    count = _common_count(counts, record.where) if counts else 1
    items = []
    for at in range(count):
        parts = [column[at % len(column)] for column in columns]
        items.append(ArrayItem(f"{record.name}[{at}]", f"{record.where}, sample {at}", parts))
    one_row_each = axis is not None and all(shape[0] == 1 for shape in items[0].shapes)
    return _source([record], [items], one_row_each, model, options, labels)


def _inputs(record: FeedRecord, model: Model) -> list[tuple[TensorSpec, StoredArray]]:
    if len(record.arrays) == 1:  # a dict saved by np.save: its keys cannot be seen
        ((name, stored),) = record.arrays.items()
        check_numeric(stored.dtype, name, record.where)
    arrays = by_input(record.arrays, model, record.where)
    for name, stored in arrays.items():
        check_numeric(stored.dtype, name, record.where)
    return [(spec, arrays[spec.name]) for spec in model.inputs]


def _whole_parts(record: FeedRecord, model: Model, axis: BatchAxis | None) -> list[InputSlice]:
    """Returns each input unsliced, adding a missing batch axis. A shared batch axis may have any length."""
    parts = []
    for spec, stored in _inputs(record, model):
        dims = (None, *spec.shape[1:]) if axis and spec.shape else spec.shape
        shapes = [stored.shape, (1, *stored.shape)]
        if stored.shape == (1,):
            shapes.append(())
        shape = next((shape for shape in shapes if fits(shape, dims)), None)
        if shape is None or (axis and shape[0] == 0):
            raise wrong_shape(record.where, spec, stored.shape)
        parts.append(InputSlice(spec, stored, None, shape))
    return parts


def _rows(record: FeedRecord, parts: list[InputSlice], spool: Spool) -> list[ArrayItem]:
    count = _common_count({part.spec.name: part.shape[0] for part in parts}, record.where)
    if count == 1:
        return [ArrayItem(record.name, record.where, parts)]
    arrays = [(part, part.stored.seekable(spool)) for part in parts if isinstance(part.stored, StoredArray)]
    items = []
    for at in range(count):
        row = [InputSlice(part.spec, stored, at, (1, *part.shape[1:])) for part, stored in arrays]
        items.append(ArrayItem(f"{record.name}[{at}]", f"{record.where}, sample {at}", row))
    return items


def _feeds_along(spec: TensorSpec, stored: StoredArray, where: str, spool: Spool) -> list[InputSlice]:
    """Splits one input into feeds: stacked on a new axis, concatenated on its first, or one scalar for all."""
    if not stored.shape and fits((), spec.shape):
        return [InputSlice(spec, stored, None, ())]
    total, inner = (stored.shape or (0,))[0], stored.shape[1:]
    _common_count({spec.name: total}, where)
    if fits(inner, spec.shape):
        seekable = stored.seekable(spool)
        return [InputSlice(spec, seekable, at, inner) for at in range(total)]
    step = fixed_size((spec.shape or (1,))[0]) or 1
    if total % step or not fits((step, *inner), spec.shape):
        raise wrong_shape(where, spec, stored.shape)
    seekable = stored.seekable(spool)
    return [InputSlice(spec, seekable, slice(at, at + step), (step, *inner)) for at in range(0, total, step)]


def _common_count(counts: dict[str, int], where: str) -> int:
    count = max(counts.values())
    if min(counts.values()) != count:
        raise InputError(f"{where} has different numbers of samples for its inputs: {counts}. Save as many of each.")
    if not 0 < count <= MAX_SAMPLES:
        raise InputError(f"{where} has {count:,} samples. Give from 1 to {MAX_SAMPLES:,}.")
    return count


def _check_stackable(items: list[ArrayItem]) -> None:
    for item in items:
        if item.shapes != items[0].shapes:
            raise InputError(
                f"{item.where} and {items[0].where} differ in shape, so they cannot share the model's fixed batch. "
                "Save whole batches."
            )


def _has_labels(record: FeedRecord, model: Model, options: DataOptions) -> bool:
    return _class_labels(record, model) is not None and is_classifier(model, options)


def _class_labels(record: FeedRecord, model: Model) -> StoredArray | None:
    """Returns `label`, or else a column of whole numbers under a name such as `y`: that may be a saved output too."""
    if stored := label_of(record.arrays, model):
        return stored
    stored = label_of(record.arrays, model, OTHER_LABEL_KEYS)
    if stored is None or stored.dtype.kind not in "fiub" or math.prod(stored.shape[1:]) != 1:
        return None
    values = stored.read().astype(np.float64)
    return stored if np.array_equal(values, np.floor(values)) else None


def _has_targets(record: FeedRecord, model: Model, options: DataOptions) -> bool:
    stored = label_of(record.arrays, model, TARGET_KEYS)
    return stored is not None and len(stored.shape) > 1 and gives_a_map(model, options)


def _add_targets(record: FeedRecord, items: list[ArrayItem], model: Model) -> None:
    stored = label_of(record.arrays, model, TARGET_KEYS)
    if stored is None or (len(items) > 1 and stored.shape[:1] != (len(items),)):
        raise InputError(f"{record.where} has no `target` or `mask` for each of its samples. Give all or none.")
    check_numeric(stored.dtype, "target", record.where)
    spec = TensorSpec("target", stored.dtype, None)
    if len(items) == 1:
        items[0].target = InputSlice(spec, stored, None, stored.shape)
        return
    seekable = stored.seekable(Spool(record.where))
    for at, item in enumerate(items):
        item.target = InputSlice(spec, seekable, at, stored.shape[1:])


def _source(
    records: list[FeedRecord],
    groups: list[list[ArrayItem]],
    stacked: bool,
    model: Model,
    options: DataOptions,
    labels: bool,
) -> ItemSource:
    source = ItemSource(list(chain.from_iterable(groups)), BatchAxis.of(model), stacked)
    if not labels:
        return source
    if any(_has_labels(record, model, options) for record in records):
        classes = model_classes(model, options)
        for record, group in zip(records, groups, strict=True):
            for item, index in zip(group, _class_indices(record, len(group), classes.count, model), strict=True):
                item.class_index = index
        source.labelled, source.class_names = True, classes.names
    elif any(_has_targets(record, model, options) for record in records):
        for record, group in zip(records, groups, strict=True):
            _add_targets(record, group, model)
        source.labelled = True
    elif is_ctc(model, options) and label_of(records[0].arrays, model) is not None:
        raise InputError(
            f"{records[0].where} has labels, but arrays cannot hold transcripts. Give the images or the recordings "
            "with their transcripts, or leave the labels out."
        )
    elif is_unstated(options) and label_of(records[0].arrays, model) is not None:
        raise InputError(
            f"{records[0].where} has labels, but the first output of {model.label} is neither class scores nor a map. "
            "Give --task classify to use them. With any other --task, such as raw, they are left out."
        )
    return source


def _class_indices(record: FeedRecord, samples: int, class_count: int | None, model: Model) -> list[int]:
    stored = _class_labels(record, model)
    if stored is None:
        raise InputError(f"{record.where} has no `label`, though other samples do. Label all of them or none.")
    check_numeric(stored.dtype, "label", record.where)
    if math.prod(stored.shape) != samples:
        raise InputError(
            f"{record.where} has labels of shape {list(stored.shape)} for {samples} samples. "
            "Give one class index for each."
        )
    values = stored.read().ravel().astype(np.float64)
    valid = (values >= 0) & (values < (class_count or 2**31)) & (values == np.floor(values))
    if not valid.all():
        raise InputError(
            f"{record.where} has the label {values[~valid][0]:g}, and {model.label} has {class_count} classes. "
            "Give class indices that count from 0."
        )
    return values.astype(int).tolist()
