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
from pipeline.core.stats import BINS, Stats, TensorStats, widest

CHUNK = 1 << 17  # values counted at a time, so that their indices stay in cache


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
        bins, counts = count_bins(values)
        extremes = _extremes(values, self.channel_axis)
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


def count_bins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The occupied bins of contiguous float32 values, and their counts."""
    top = values.reshape(-1).view(np.uint16)[1::2]
    counts = np.bincount(top[:CHUNK])
    for start in range(CHUNK, len(top), CHUNK):
        more = np.bincount(top[start : start + CHUNK], minlength=len(counts))
        more[: len(counts)] += counts
        counts = more
    bins = np.flatnonzero(counts != 0)
    return bins.astype(np.min_scalar_type(BINS - 1)), counts[bins]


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
