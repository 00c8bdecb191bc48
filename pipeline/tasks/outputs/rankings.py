"""Pairing the rows that follow a TopK. Any noise changes their order, and which of the weakest are listed."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.core.samples import Arrays
from pipeline.tasks.outputs.selections import Selection

# All of these are chosen bounds.
TIE_IN_NOISE = 8  # a score within this many median changes of the last one may drop off the list
WIDEST_TIE = 0.05  # of the largest score
UNSCORED_SHARE = 0.25  # of the rows, where no score tells which are near the end
MOST_KEYS = 16  # columns of whole numbers that identify a row
ROWS_AT_ONCE = 256  # bounds the memory of the distances


class Paired(NamedTuple):
    """One output of the candidate, with its rows in the reference's order."""

    output: str
    candidate: np.ndarray
    counts: np.ndarray  # of the same shape: whether a value is compared
    scores: tuple[np.ndarray, np.ndarray] | None  # both models' in their own order, if this output holds them


class _Rows(NamedTuple):
    """How one output is seen as [lists, rows, columns]."""

    shape: tuple[int, ...]
    axis: int
    depth: int  # its leading axes that hold separate lists, once the rows' axis is taken out

    @property
    def lists(self) -> int:
        return math.prod(self._moved[: self.depth])

    @property
    def _moved(self) -> tuple[int, ...]:
        others = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return (*others[: self.depth], self.shape[self.axis], *others[self.depth :])

    def table(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axis, self.depth).reshape(self.lists, self.shape[self.axis], -1)

    def array(self, table: np.ndarray) -> np.ndarray:
        return np.moveaxis(table.reshape(self._moved), self.depth, self.axis)


def paired_outputs(selections: Mapping[str, Selection], reference: Arrays, candidate: Arrays) -> Iterator[Paired]:
    """Yields the outputs behind a TopK. Those behind the same one are paired together, so that a row stays whole."""
    groups: dict[tuple[str, int, int], dict[str, _Rows]] = {}
    for name, array in reference.items():
        selection = selections.get(name)
        is_comparable = array.size and array.dtype.kind in "fiub" and array.shape == candidate[name].shape
        if selection and selection.ranking and is_comparable and (rows := _rows_of(array.shape, selection)):
            groups.setdefault((selection.ranking.node, rows.lists, array.shape[rows.axis]), {})[name] = rows
    for group in groups.values():
        yield from _paired(group, reference, candidate)


def _rows_of(shape: tuple[int, ...], selection: Selection) -> _Rows | None:
    """Finds the axis of the rows: where the TopK has it, or else the first of that length."""
    assert selection.ranking is not None
    _, length, rank = selection.ranking
    axes = [axis for axis, size in enumerate(shape) if size == length or (length is None and size > 1)]
    if not axes:
        return None
    axis = selection.axis if selection.axis in axes else axes[0]
    is_like_the_source = len(shape) == rank and axis == selection.axis
    return _Rows(shape, axis, rank - 1 if is_like_the_source else min(axis, selection.axis))


def _paired(group: dict[str, _Rows], reference: Arrays, candidate: Arrays) -> Iterator[Paired]:
    first, second = _as_one_table(group, reference), _as_one_table(group, candidate)
    is_whole = (first == np.rint(first)).all(axis=(0, 1))
    partners, distances = _nearest(first, second, np.flatnonzero(is_whole)[:MOST_KEYS])
    column = _score_column(first, is_whole)
    if column is None:
        counts = _without_the_worst(distances)
    else:
        counts = _clear_of_the_end(first[..., column], np.take_along_axis(second[..., column], partners, axis=1))
    start = 0
    for name, rows in group.items():
        table = np.take_along_axis(rows.table(candidate[name]), partners[..., None], axis=1)
        scores = None
        if column is not None and start <= column < start + table.shape[2]:
            scores = first[..., column], second[..., column]
        start += table.shape[2]
        yield Paired(name, rows.array(table), rows.array(np.broadcast_to(counts[..., None], table.shape)), scores)


def _as_one_table(group: dict[str, _Rows], outputs: Arrays) -> np.ndarray:
    return np.concatenate([rows.table(outputs[name]) for name, rows in group.items()], axis=2, dtype=np.float64)


def _nearest(first: np.ndarray, second: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's nearest in the other list, and how far it is. Every column counts alike."""
    scale = np.sqrt(np.square(first).mean(axis=(0, 1))).clip(1e-30)
    first, second = first / scale, second / scale
    lengths = np.square(second).sum(axis=2)[:, None]
    partners, distances = [], []
    for start in range(0, first.shape[1], ROWS_AT_ONCE):
        part = first[:, start : start + ROWS_AT_ONCE]
        apart = np.square(part).sum(axis=2)[..., None] + lengths - 2 * part @ second.swapaxes(1, 2)
        for key in keys:  # the next index is another thing altogether
            apart += part[..., key, None] != second[:, None, :, key]
        partners.append(apart.argmin(axis=2))
        distances.append(apart.min(axis=2))
    return np.concatenate(partners, axis=1), np.concatenate(distances, axis=1)


def _score_column(table: np.ndarray, is_whole: np.ndarray) -> int | None:
    """Returns the column by which the rows are sorted, if the outputs have it."""
    steps = np.diff(table, axis=1)
    is_sorted = (steps <= 0).all(axis=(0, 1)) | (steps >= 0).all(axis=(0, 1))
    columns = np.flatnonzero(is_sorted & steps.any(axis=(0, 1)) & ~is_whole)
    return int(columns[0]) if len(columns) else None


def _clear_of_the_end(scores: np.ndarray, of_partners: np.ndarray) -> np.ndarray:
    """Returns the rows that noise cannot push off the list. The best row always counts."""
    margin = min(TIE_IN_NOISE * np.median(np.abs(of_partners - scores)), WIDEST_TIE * np.abs(scores).max())
    counts = np.abs(scores - scores[:, -1:]) > margin
    counts[:, 0] = True
    return np.asarray(counts)


def _without_the_worst(distances: np.ndarray) -> np.ndarray:
    """Returns all rows but those of the lower half that have the poorest partners."""
    count = distances.shape[1]
    half = (count + 1) // 2
    worst = half + np.argsort(-distances[:, half:], axis=1, kind="stable")[:, : math.ceil(UNSCORED_SHARE * count)]
    counts = np.ones(distances.shape, bool)
    np.put_along_axis(counts, worst, False, axis=1)
    return counts
