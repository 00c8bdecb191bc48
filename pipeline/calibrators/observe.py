"""One streaming pass of the float model over the data, into Stats."""

import math
import operator
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import Compute
from pipeline.core.runtime.parallel import in_order, over_shards
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays, Batch, Source
from pipeline.core.stats import BINS, Stats, TensorStats, bins_of, pooled
from pipeline.data.sources import split_holdout

# Chosen by judgement. They affect time and memory only.
MOST_PARTS = 8
CHUNK = 1 << 17  # values counted at a time, so that their indices (1 MiB) stay in cache
SMALL_ARRAY = 1 << 14  # a quarter of the number of bins; smaller arrays are buffered and sorted
ARRAY_OVERHEAD = 256  # the cost of buffering one array object, in values
# Row sampling of large feature maps. Chosen by judgement, so that every 4th to 16th row is counted.
MIN_SAMPLED_SIDE = 40
MIN_SAMPLED_ROWS = 10
MAX_ROW_STRIDE = 16
MOST_IN_HALF = 128  # samples; chosen, as more tell no better how far new data will exceed a range


class Observation(NamedTuple):
    """Tensors to observe, and the samples to observe them on."""

    data: Source
    tensors: list[str]


class Listener(Protocol):
    """Takes more than statistics from the same run of the model. On a cluster it is not called."""

    tensors: list[str]

    def listen(self, batch: Batch, arrays: Arrays) -> None:
        """Receives one batch's `tensors`, on any thread."""


def observe(model: Model, channel_axes: Mapping[str, int | None], source: Source, compute: Compute) -> Stats:
    """Returns the statistics of the named tensors, with a per-channel range where an axis is given."""
    return observer(model, channel_axes, compute)(source)


def observe_parts(model: Model, parts: list[Observation], listener: Listener | None, compute: Compute) -> list[Stats]:
    """Returns the statistics of each part that has samples."""
    axes, found = channel_axes_of(model), []
    for part in parts:
        if len(part.data):
            wanted = {name: axes.get(name) for name in part.tensors}
            found.append(observer(model, wanted, compute, listener)(part.data))
    return found


def observer(
    model: Model, channel_axes: Mapping[str, int | None], compute: Compute, listener: Listener | None = None
) -> Callable[[Source], Stats]:
    """Returns `observe` as a function of the samples, which loads the model once."""
    runner = OnnxRunner(model.extract([*(listener.tensors if listener else ()), *channel_axes]), device=compute.device)
    work = _ObserveShard(runner, dict(channel_axes), None if compute.scheduler else listener)
    return lambda source: reduce(Stats.merged, over_shards(work, source, compute.scheduler))


@dataclass
class TensorObserver:
    """The running statistics of one tensor. Safe to add to from several threads."""

    channel_axis: int | None = None
    parts: list[TensorStats] = field(default_factory=list)  # merged several at a time, which is quicker
    buffered: list[np.ndarray] = field(default_factory=list)  # small arrays of one shape, to be counted together
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, values: np.ndarray) -> None:
        """Adds one batch of the tensor's values. Small arrays are buffered and counted together."""
        if values.size >= SMALL_ARRAY or _is_large_map(values):
            self._merge(_of_large(np.ascontiguousarray(values, np.float32), self.channel_axis))
        elif values.size:
            with self.lock:
                ready, self.buffered = self.buffered, [values.astype(np.float32)]
                if (
                    ready
                    and ready[0].shape == values.shape
                    and len(ready) * (values.size + ARRAY_OVERHEAD) < SMALL_ARRAY
                ):
                    ready, self.buffered = [], ready + self.buffered
            if ready:
                self._merge(_of_small(ready, self.channel_axis))

    def result(self) -> TensorStats:
        """Returns the statistics so far. A channel with no finite value gets the range 0..0."""
        ready, self.buffered = self.buffered, []
        if ready:
            self._merge(_of_small(ready, self.channel_axis))
        empty = TensorStats(np.zeros(0, np.uint16), np.zeros(0, np.int64), *np.zeros((2, 1), np.float32))
        stats = pooled(self.parts or [empty])
        any_finite = stats.low <= stats.high
        return replace(stats, low=np.where(any_finite, stats.low, 0), high=np.where(any_finite, stats.high, 0))

    def _merge(self, more: TensorStats) -> None:
        with self.lock:
            self.parts.append(more)
            if len(self.parts) > MOST_PARTS:
                self.parts = [pooled(self.parts)]


def _of_small(arrays: list[np.ndarray], channel_axis: int | None) -> TensorStats:
    """Returns the statistics of small arrays of one shape, by sorting, which is quicker than visiting every bin."""
    values = np.array(arrays)
    bins = np.sort(bins_of(values).astype(np.uint16), kind="stable")
    starts = np.flatnonzero(np.concatenate([[True], bins[1:] != bins[:-1], [True]]))
    axis = None if channel_axis is None else channel_axis % arrays[0].ndim + 1
    return TensorStats(bins[starts[:-1]], np.diff(starts), *_extremes(values, axis))


def _of_large(values: np.ndarray, channel_axis: int | None) -> TensorStats:
    ranges = _plane_ranges(values) if channel_axis in (None, 1) else None
    histogram = _histogram(values) if ranges is None else _sampled_histogram(values, ranges)
    bins = np.flatnonzero(histogram != 0)
    extremes = _extremes(values if ranges is None else ranges, channel_axis)
    return TensorStats(bins.astype(np.uint16), histogram[bins], *extremes)


def _histogram(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    chunks = (bins_of(flat[start : start + CHUNK]).astype(np.intp) for start in range(0, len(flat), CHUNK))
    return reduce(operator.iadd, (np.bincount(chunk, minlength=BINS) for chunk in chunks))


def _is_large_map(values: np.ndarray) -> bool:
    return values.ndim == 4 and values.size > 0 and min(values.shape[2:]) >= MIN_SAMPLED_SIDE


def _plane_ranges(values: np.ndarray) -> np.ndarray | None:
    """Returns [sample, channel, (min, max)] of a large, finite feature map; None for any other tensor."""
    if not _is_large_map(values):
        return None
    planes = values.reshape(*values.shape[:2], -1)
    ranges = np.stack([planes.min(2), planes.max(2)], 2)
    return ranges if np.isfinite(ranges).all() else None


def _sampled_histogram(values: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Returns a histogram estimated from a subset of the rows, plus each plane's min and max.

    Neighbouring rows are highly correlated, and counting them all would take longer than running the model. Each
    channel starts at a different row.
    """
    stride = min(values.shape[2] // MIN_SAMPLED_ROWS, MAX_ROW_STRIDE)
    rows = [values[:, first::stride, first::stride] for first in range(stride)]
    counts = _histogram(np.concatenate(rows, axis=None))
    counts *= stride
    np.add.at(counts, bins_of(ranges), 1)
    return counts


def _extremes(values: np.ndarray, channel_axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    others = tuple(axis for axis in range(values.ndim) if channel_axis is None or axis != channel_axis % values.ndim)
    low, high = values.min(others), values.max(others)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):  # a mask's -inf must not set the range
        finite = np.isfinite(values)
        low, high = values.min(others, where=finite, initial=np.inf), values.max(others, where=finite, initial=-np.inf)
    return low.reshape(-1), high.reshape(-1)


@dataclass(frozen=True)
class _ObserveShard:
    runner: OnnxRunner
    channel_axes: dict[str, int | None]
    listener: Listener | None

    def __call__(self, source: Source) -> Stats:
        observers = {name: TensorObserver(axis) for name, axis in self.channel_axes.items()}

        def observe_batch(index: int) -> dict[str, tuple[int, ...]]:
            batch = source.batch(index)
            outputs = self.runner.infer(batch.feed) if observers else {}
            for name, each in observers.items():
                each.add(batch.without_padding(outputs[name]))
            if self.listener and outputs:
                self.listener.listen(batch, outputs)
            return {name: array.shape for name, array in batch.feed.items()}

        shapes: dict[str, set[tuple[int, ...]]] = {}
        batches = in_order(observe_batch, range(source.batch_count))
        for feed_shapes in track(batches, "Calibrating", source.batch_count):
            for name, shape in feed_shapes.items():
                shapes.setdefault(name, set()).add(shape)
        tensors = {name: each.result() for name, each in observers.items()}
        input_shapes = {name: sorted(map(list, distinct)) for name, distinct in shapes.items()}
        return Stats("", len(source), tensors, input_shapes)


def float_tensors(model: Model) -> list[str]:
    """Returns every float tensor that ONNX Runtime can compute."""
    runnable = before_plugins(model)
    names = [*(spec.name for spec in runnable.inputs), *runnable.producer]
    return [name for name in names if runnable.specs[name].is_float]


def channel_axes_of(model: Model) -> dict[str, int]:
    """Returns the channel axis of each feature map, and of each tensor that a Conv, Gemm or MatMul reads."""
    maps = {name: 1 for name in model.producer if len(model.specs[name].shape or ()) == 4}
    return maps | {layer.data: layer.data_axis for node in model.nodes if (layer := Layer.of(model, node))}


def calibration_parts(source: Source) -> tuple[Source, Source, Source]:
    """Splits the samples into the parts that are observed apart: a half, the rest, and an eighth.

    How far all samples exceed the half's ranges foretells new data. Fast effort observes more on the eighth.
    """
    most, few = split_holdout(source)
    ordered, count = most.spread(len(most)), min(math.ceil(len(source) / 2), MOST_IN_HALF, len(most))
    return ordered.subset(range(count)), ordered.subset(range(count, len(most))), few.spread(len(few))
