"""Calibration statistics: a histogram and a range for each tensor.

The histogram counts the top 16 bits of each float32. It needs no range, keeps the sign, resolves 1 part in 128
at every magnitude, and merges exactly in any order.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.array_file import load_arrays, save_arrays
from pipeline.core.samples import Arrays

BINS = 1 << 16
SIGN_BIN = 1 << 15
UPPER_HALF = int(sys.byteorder == "little")  # of the two in a float32
FIRST_INFINITE_BIN = 0x7F80  # the top 16 bits of float32's infinity; NaNs follow it
FORMAT, VERSION = "trt-pipeline-stats", 1
FIELDS = {"bins": np.uint16, "counts": np.int64, "low": np.float32, "high": np.float32}


@dataclass(frozen=True)
class TensorStats:
    """One tensor's histogram and range.

    Only occupied bins are stored. `low` and `high` are the finite extremes, per channel or per tensor.
    """

    bins: np.ndarray
    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def minimum(self) -> float:
        return float(self.low.min())

    @property
    def maximum(self) -> float:
        return float(self.high.max())

    @property
    def amax(self) -> float:
        return max(-self.minimum, self.maximum, 0.0)

    @property
    def channel_amax(self) -> np.ndarray:
        return np.maximum(np.maximum(-self.low, self.high), 0)

    @property
    def non_finite(self) -> float:
        """How many values were NaN or infinite."""
        return float(self.counts[self.bins % SIGN_BIN >= FIRST_INFINITE_BIN].sum())

    @property
    def has_nan(self) -> bool:
        return bool((self.bins % SIGN_BIN > FIRST_INFINITE_BIN).any())

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the signed bin centres in ascending order, and their counts."""
        finite = self.bins % SIGN_BIN < FIRST_INFINITE_BIN
        bins = self.bins[finite].astype(np.uint32)
        centres = np.where(bins % SIGN_BIN, (bins << 16 | SIGN_BIN).view(np.float32), 0).astype(np.float64)
        order = np.argsort(centres, kind="stable")
        return centres[order].clip(self.minimum, self.maximum), self.counts[finite][order]

    def magnitudes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bin centres of |x| in ascending order, and their counts."""
        centres, counts = self.values()
        distinct, index = np.unique(np.abs(centres), return_inverse=True)
        return distinct, np.bincount(index, counts, len(distinct))

    def shifted(self, amount: float) -> "TensorStats":
        """Returns the statistics of the tensor minus `amount`."""
        centres, counts = self.values()
        bins, index = np.unique(bins_of((centres - amount).astype(np.float32)), return_inverse=True)
        counts = np.bincount(index, counts, len(bins)).astype(np.int64)
        return TensorStats(bins.astype(np.uint16), counts, self.low - amount, self.high - amount)

    def with_histogram_of(self, part: "TensorStats") -> "TensorStats":
        """Returns these ranges, with the scaled histogram of some of the samples and the extremes that it lacks."""
        counts = np.rint(part.counts * (self.counts.sum() / max(part.counts.sum(), 1))).astype(np.int64)
        beyond = np.concatenate([self.low[self.low < part.minimum], self.high[self.high > part.maximum]])
        extremes = np.unique(bins_of(beyond.astype(np.float32)), return_counts=True)
        return TensorStats(*summed_counts([(part.bins, counts), extremes]), self.low, self.high)

    def merged(self, other: "TensorStats") -> "TensorStats":
        """Returns the statistics of both sets of values together."""
        return pooled((self, other))


def bins_of(values: np.ndarray) -> np.ndarray:
    """Returns the histogram bin of each value of a contiguous float32 array, as a view of it."""
    return values.reshape(-1).view(np.uint16)[UPPER_HALF::2]


def pooled(parts: Iterable[TensorStats]) -> TensorStats:
    """Returns the merged statistics of one or more tensors."""
    given = list(parts)
    if len(given) == 1:
        return given[0]
    bins, counts = summed_counts([(part.bins, part.counts) for part in given])
    return TensorStats(bins, counts, *joint_range([(part.low, part.high) for part in given]))


def summed_counts(histograms: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sum of histograms, each given as its occupied bins and their counts."""
    total = np.zeros(BINS, np.int64)
    for bins, counts in histograms:
        total[bins] += counts
    occupied = np.flatnonzero(total != 0)
    return occupied.astype(np.uint16), total[occupied]


def joint_range(ranges: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the low and high ends that cover all the ranges. They stay per channel if all have the same channels."""
    lows, highs = zip(*ranges, strict=True)
    if len({low.shape for low in lows}) == 1:
        return reduce(np.minimum, lows), reduce(np.maximum, highs)
    return np.concatenate(lows).min(keepdims=True), np.concatenate(highs).max(keepdims=True)


@dataclass(frozen=True)
class Stats:
    """The statistics of a model's tensors. `key` identifies the model, data and preprocessing that were observed."""

    key: str = ""
    samples: int = 0
    tensors: dict[str, TensorStats] = field(default_factory=dict)
    input_shapes: dict[str, list[list[int]]] = field(default_factory=dict)  # every distinct shape, sorted

    def merged(self, other: "Stats") -> "Stats":
        """Returns the statistics that one pass over the samples of both would give."""
        tensors = {**other.tensors, **self.tensors}
        for name in other.tensors:
            if name in self.tensors:
                tensors[name] = self.tensors[name].merged(other.tensors[name])
        shapes = {}
        for name in {**self.input_shapes, **other.input_shapes}:
            distinct = {tuple(shape) for part in (self, other) for shape in part.input_shapes.get(name, [])}
            shapes[name] = sorted(map(list, distinct))
        return Stats(self.key, self.samples + other.samples, tensors, shapes)


@dataclass(frozen=True)
class StatsFile:
    """The content of stats.npz."""

    parts: list[Stats]  # of samples that don't overlap
    rescaled: Stats = field(default_factory=Stats)  # the tensors that the plan equalizes, after equalization
    origin: dict[str, Any] = field(default_factory=dict)  # the options that opened the data

    def merged(self) -> Stats:
        """Returns the statistics of all parts together."""
        return reduce(Stats.merged, self.parts, Stats())


def save_stats_file(stats: StatsFile, path: Path) -> None:
    """Writes stats.npz."""
    save_arrays(path, FORMAT, VERSION, *packed(stats))


def packed(stats: StatsFile) -> tuple[dict[str, Any], Arrays]:
    """Returns a header and arrays. Each field's arrays are concatenated, and `sizes` holds their lengths."""
    parts = [*stats.parts, stats.rescaled]
    tensors = [tensor for part in parts for tensor in part.tensors.values()]
    arrays = {
        name: np.concatenate([np.zeros(0, kind), *(vars(tensor)[name] for tensor in tensors)])
        for name, kind in FIELDS.items()
    }
    sizes = [[len(vars(tensor)[name]) for name in FIELDS] for tensor in tensors]
    arrays["sizes"] = np.array(sizes, np.int64).reshape(-1, len(FIELDS))
    header = {"parts": [{**vars(part), "tensors": list(part.tensors)} for part in parts], "origin": stats.origin}
    return header, arrays


def load_stats_file(path: Path) -> StatsFile:
    """Reads a stats.npz."""
    return unpacked(*load_arrays(path, FORMAT, VERSION))


def unpacked(header: dict[str, Any], arrays: Arrays) -> StatsFile:
    """The inverse of `packed`."""
    columns = (np.split(arrays[name], ends) for name, ends in zip(FIELDS, arrays["sizes"].cumsum(0).T, strict=True))
    tensors = (TensorStats(*fields) for fields in zip(*columns, strict=True))
    parts = []
    for part in header["parts"]:
        part_tensors = {name: next(tensors) for name in part["tensors"]}
        parts.append(Stats(**{**part, "tensors": part_tensors}))
    *parts, rescaled = parts
    return StatsFile(parts, rescaled, header["origin"])


def load_stats(path: Path) -> Stats:
    """Returns a file's merged statistics as the quantizers see them, that is, after equalization."""
    stored = load_stats_file(path)
    stats = stored.merged()
    return replace(stats, tensors={**stats.tensors, **stored.rescaled.tensors})
