"""One streaming pass of the float model over the data, into Stats."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from pipeline.core.model import Model
from pipeline.core.parallel import in_order, over_shards
from pipeline.core.progress import track
from pipeline.core.recipe import Recipe
from pipeline.core.runner import OnnxRunner
from pipeline.core.samples import Source
from pipeline.core.stats import Stats, TensorStats, widest

CHUNK = 1 << 17  # values counted at a time, so that their indices stay in cache
LARGE_SIDE = 40  # of a feature map, from which its rows are sampled
ROWS_COUNTED = 10  # at least
WIDEST_STRIDE = 16


def observe(model: Model, channel_axes: Mapping[str, int | None], source: Source, recipe: Recipe) -> Stats:
    """Observes the named tensors, with extremes for each channel where an axis is given."""
    runner = OnnxRunner(model.extract(channel_axes), device=recipe.device)
    return reduce(Stats.merged, over_shards(_Pass(runner, dict(channel_axes)), source, recipe.scheduler))


@dataclass
class Tally:
    """The running statistics of one tensor. Safe to add to from several threads."""

    channel_axis: int | None = None
    bins: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint16))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    extremes: tuple[np.ndarray, np.ndarray] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        values = np.ascontiguousarray(values, np.float32)
        if self.channel_axis in (None, 1) and (peaks := _plane_peaks(values)) is not None:
            histogram, extremes = _sampled_histogram(values, peaks), _extremes(peaks, self.channel_axis)
        else:
            histogram, extremes = _histogram(values), _extremes(values, self.channel_axis)
        bins = np.flatnonzero(histogram != 0).astype(np.uint16)
        counts = histogram[bins]
        with self.lock:
            self.extremes = widest(*(self.extremes or extremes), *extremes)
            places = np.searchsorted(self.bins, bins)
            unseen = bins != self.bins.take(places, mode="clip") if len(self.bins) else np.ones(len(bins), bool)
            if unseen.any():
                self.bins = np.insert(self.bins, places[unseen], bins[unseen])
                self.counts = np.insert(self.counts, places[unseen], 0)
                places += np.cumsum(unseen) - unseen
            self.counts[places] += counts

    def result(self) -> TensorStats:
        low, high = self.extremes or (np.zeros(1, np.float32), np.zeros(1, np.float32))
        return TensorStats(self.bins, self.counts, np.where(low <= high, low, 0), np.where(low <= high, high, 0))


def _histogram(values: np.ndarray) -> np.ndarray:
    """Of contiguous float32 values, up to the last occupied bin."""
    bits, counts = values.reshape(-1).view(np.uint32), np.zeros(0, np.int64)
    for start in range(0, len(bits), CHUNK):
        more = np.bincount((bits[start : start + CHUNK] >> 16).astype(np.intp), minlength=len(counts))
        more[: len(counts)] += counts
        counts = more
    return counts


def _plane_peaks(values: np.ndarray) -> np.ndarray | None:
    """[sample, channel, lowest and highest] of a large feature map that is finite throughout."""
    if values.ndim != 4 or min(values.shape[2:]) < LARGE_SIDE:
        return None
    planes = values.reshape(*values.shape[:2], -1)
    peaks = np.stack([planes.min(2), planes.max(2)], 2)
    return peaks if np.isfinite(peaks).all() else None


def _sampled_histogram(values: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Neighbouring rows say much the same, and counting them all would take longer than running the model.

    Each channel starts at another row, and each plane's own peaks are always counted.
    """
    stride = min(values.shape[2] // ROWS_COUNTED, WIDEST_STRIDE)
    rows = [values[:, first::stride, first::stride] for first in range(stride)]
    peak_bins = peaks.reshape(-1).view(np.uint32) >> 16
    counts = stride * _histogram(np.concatenate(rows, axis=None))
    with_peaks = np.bincount(peak_bins, minlength=len(counts))
    with_peaks[: len(counts)] += counts
    return with_peaks


def _extremes(values: np.ndarray, channel_axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    others = tuple(axis for axis in range(values.ndim) if channel_axis is None or axis != channel_axis % values.ndim)
    low, high = values.min(others), values.max(others)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):  # a mask's -inf must not set the range
        finite = np.isfinite(values)
        low, high = values.min(others, where=finite, initial=np.inf), values.max(others, where=finite, initial=-np.inf)
    return low.reshape(-1), high.reshape(-1)


@dataclass(frozen=True)
class _Pass:
    runner: OnnxRunner
    channel_axes: dict[str, int | None]

    def __call__(self, source: Source) -> Stats:
        tallies = {name: Tally(axis) for name, axis in self.channel_axes.items()}

        def see(index: int) -> dict[str, tuple[int, ...]]:
            batch = source.batch(index)
            for name, values in self.runner.infer(batch.feed).items() if tallies else ():
                values = batch.without_padding(values)
                tallies[name].add(values)
            return {name: array.shape for name, array in batch.feed.items()}

        shapes: dict[str, set[tuple[int, ...]]] = {}
        for seen in track(in_order(see, range(source.batch_count)), "Calibrating", source.batch_count):
            for name, shape in seen.items():
                shapes.setdefault(name, set()).add(shape)
        tensors = {name: tally.result() for name, tally in tallies.items()}
        return Stats("", len(source), tensors, {name: sorted(map(list, seen)) for name, seen in shapes.items()})
