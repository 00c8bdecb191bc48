"""One streaming pass of the float model over the data, into Stats."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from pipeline.core.stats import BINS, Stats, TensorStats, bins_of, joint_range, summed_counts
from pipeline.data.sources import split_holdout

# The first three are chosen, and affect time and memory only.
MOST_PARTS = 8  # histograms that wait to be added up
ARRAY_OVERHEAD = 256  # the cost of holding one array object, in values
CHUNK = 1 << 16  # values that are counted at a time: as many as there are bins, and few enough to stay in cache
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


class TensorObserver:
    """The running statistics of one tensor. Safe to add to from several threads."""

    def __init__(self, channel_axis: int | None = None) -> None:
        self._channel_axis, self._lock = channel_axis, threading.Lock()
        self._counted: list[tuple[np.ndarray, np.ndarray]] = []  # occupied bins, and their counts
        # Small arrays are observed together. They wait as [value, channel], by their number of channels.
        self._waiting: dict[int, list[np.ndarray]] = {}
        self._waiting_size = 0
        self._range: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, values: np.ndarray) -> None:
        """Adds one batch of the tensor's values."""
        if not values.size:
            return
        values = np.asarray(values, np.float32, order="C")
        planes = _plane_ranges(values) if self._channel_axis in (None, 1) else None
        if planes is not None:
            self._widen(*_extremes(planes, self._channel_axis))
            self._count(_sampled_histogram(values, planes))
            return
        if values.size >= CHUNK:
            self._observe(values, self._channel_axis)
            return
        last = values[..., None] if self._channel_axis is None else values.swapaxes(self._channel_axis, -1)
        channels = last.shape[-1]
        with self._lock:
            self._waiting.setdefault(channels, []).append(last.copy().reshape(-1, channels))
            self._waiting_size += values.size + ARRAY_OVERHEAD
        if self._waiting_size >= CHUNK:
            self._observe_waiting()

    def result(self) -> TensorStats:
        """Returns the statistics so far. A channel with no finite value gets the range 0..0."""
        self._observe_waiting()
        low, high = self._range or np.zeros((2, 1), np.float32)
        any_finite = low <= high
        return TensorStats(*summed_counts(self._counted), np.where(any_finite, low, 0), np.where(any_finite, high, 0))

    def _widen(self, low: np.ndarray, high: np.ndarray) -> None:
        with self._lock:
            if self._range is not None:
                low, high = joint_range([(low, high), self._range])
            self._range = low, high

    def _observe(self, values: np.ndarray, channel_axis: int | None) -> None:
        self._widen(*_extremes(values, channel_axis))
        self._count(_histogram(bins_of(values)))

    def _observe_waiting(self) -> None:
        with self._lock:
            ready, self._waiting, self._waiting_size = self._waiting, {}, 0
        for arrays in ready.values():
            self._observe(np.concatenate(arrays), 1)

    def _count(self, histogram: np.ndarray) -> None:
        bins = np.flatnonzero(histogram != 0)
        with self._lock:
            self._counted.append((bins.astype(np.uint16), histogram[bins]))
            if len(self._counted) > MOST_PARTS:
                self._counted = [summed_counts(self._counted)]


def _histogram(bins: np.ndarray) -> np.ndarray:
    counts = np.bincount(bins[: 2 * CHUNK], minlength=BINS)
    for start in range(2 * CHUNK, len(bins), 2 * CHUNK):
        counts += np.bincount(bins[start : start + 2 * CHUNK], minlength=BINS)
    return counts


def _plane_ranges(values: np.ndarray) -> np.ndarray | None:
    """Returns [sample, channel, (min, max)] of a large, finite feature map; None for any other tensor."""
    if values.ndim != 4 or min(values.shape[2:]) < MIN_SAMPLED_SIDE:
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
    bins = bins_of(values).reshape(values.shape)
    rows = [bins[:, first::stride, first::stride] for first in range(stride)]
    counts = _histogram(np.concatenate(rows, axis=None, dtype=np.intp))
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
