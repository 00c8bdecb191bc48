"""Taking feeds apart into their rows, so that a verdict does not depend on how the samples were batched."""

from dataclasses import replace

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Source
from pipeline.core.sqnr import ErrorSums
from pipeline.data.arrays.files import Spool
from pipeline.data.arrays.source import ArrayItem, InputSlice
from pipeline.data.items import ItemSource
from pipeline.data.limits import MAX_SAMPLES
from pipeline.tasks.outputs.selections import find_selections

MOST_NOISE = 1e-6  # of a row's power; chosen to allow for kernels that sum in another order at another batch


def by_row(source: Source, model: Model, runner: Runner) -> Source:
    """Returns a source with one sample for each row, where the feeds' first axis is a batch.

    It is one if the float model answers a row alike without the others. Time steps and points stay together.
    """
    if not isinstance(source, ItemSource) or source.stacked or source.axis is None:
        return source
    items = [item for item in source.items if isinstance(item, ArrayItem)]
    rows = [_row_count(item) for item in items]
    if len(items) < len(source) or 0 in rows or not len(items) < sum(rows) <= MAX_SAMPLES:
        return source
    is_fixed = source.axis.size is not None
    if is_fixed and len({item.shapes for item in items}) > 1:  # their rows could not share a batch
        return source
    if not _is_batch(items[int(np.argmax(rows))].load()[0], model, runner, is_fixed):
        return source
    spool = Spool(items[0].where)
    return replace(source, items=[row for item in items for row in _rows_of(item, spool)], stacked=True)


def _row_count(item: ArrayItem) -> int:
    """Returns the length of the first axis, or 0 where the inputs have none in common or are only a signal."""
    lengths = {shape[0] for shape in item.shapes}
    has_rows = len(lengths) == 1 and max(map(len, item.shapes)) > 1
    return lengths.pop() if has_rows and item.target is None and item.class_index is None else 0


def _is_batch(feed: Arrays, model: Model, runner: Runner, is_fixed: bool) -> bool:
    """Returns whether the last row gets the same outputs alone or, in a fixed batch, among copies of itself."""
    rows = len(next(iter(feed.values())))
    together = runner.infer(feed)
    try:
        alone = runner.infer({name: array[[-1] * (rows if is_fixed else 1)] for name, array in feed.items()})
    except InputError:
        return False
    listed = {name for name, selection in find_selections(model).items() if not selection.ranking}
    for name, whole in together.items():
        if name in listed:  # its length depends on the values, so its rows cannot be told apart
            continue
        if not isinstance(whole, np.ndarray) or whole.ndim != alone[name].ndim:
            return False
        axes = [axis for axis, size in enumerate(whole.shape[:1] if is_fixed else whole.shape) if size == rows]
        if not any(_same(whole.take(-1, axis), alone[name].take(-1, axis)) for axis in axes):
            return False
    return not (is_fixed and listed)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or np.asarray(first).dtype.kind != "f":
        return np.array_equal(first, second)
    return ErrorSums.of(first, second).noise_share <= MOST_NOISE


def _rows_of(item: ArrayItem, spool: Spool) -> list[ArrayItem]:
    count = item.shapes[0][0]
    if count == 1:
        return [item]
    stored = [spool.keep(part.read()) for part in item.parts]
    rows = []
    for at in range(count):
        parts = [
            InputSlice(part.spec, each, at, (1, *part.shape[1:])) for part, each in zip(item.parts, stored, strict=True)
        ]
        rows.append(ArrayItem(f"{item.name}[{at}]", f"{item.where}, sample {at}", parts))
    return rows
