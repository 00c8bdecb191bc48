"""The float model's one run over the calibration data. Besides the statistics it gives the reference outputs, and
samples of what each layer reads, which wait on disk until the layer is fitted.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model, Specs
from pipeline.core.options import Compute
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays, Batch, Source
from pipeline.data.array_cache import ArrayCache, CachedRunner

# All are chosen to bound time and memory. A Hessian needs several im2col columns for each weight of a filter.
LEAST_SAMPLES, MOST_SAMPLES = 48, 128
FEWEST_COLUMNS, MOST_COLUMNS, COLUMNS_PER_WEIGHT = 8192, 12288, 4
COLUMNS_PER_DEPTHWISE_WEIGHT = 128  # such a filter has few weights, and its layer many filters to sample
FEWEST_BATCHES = 3  # one for each fold, and one to hold out
HELD_OUT_EVERY = 5  # the usual 80/20 split
MOST_JUDGED_SAMPLES = 512  # the standard error is then a few percent of the loss
SPOOLED_BYTES = 4 << 30  # in the temporary folder at a time; beyond it, the model runs again for the other layers


@dataclass(frozen=True)
class Im2colSamples:
    """One layer's sampled input, by batch."""

    layer: Layer
    cache: ArrayCache
    batch_count: int
    divisors: np.ndarray | None = None  # of the input channels, where they are equalized
    limit: float = math.inf  # larger magnitudes are clipped

    def read(self, batches: Sequence[int]) -> np.ndarray:
        """Returns these batches' samples as one [group, depth, position] array."""
        layer = self.layer
        values = np.concatenate([self.cache.read(index, [layer.name])[layer.name] for index in batches], axis=1)
        if self.divisors is not None:
            values /= np.repeat(self.divisors, layer.kernel_volume)[:, None]
        return values.clip(-self.limit, self.limit, out=values).reshape(layer.groups, layer.depth, -1)


class Im2colSampler:
    """Takes the samples during calibration, as far as they fit. They don't depend on which layers are quantized."""

    def __init__(
        self, model: Model, layers: Sequence[Layer], expected: Sequence[Layer], specs: Specs, data: Source
    ) -> None:
        """`layers` are all that could be fitted, and `expected` those that probably will be."""
        rows = len(data.spread(len(data)).batch(0).samples)
        self._model = model
        self._positions = {
            layer.name: layer.positions(specs[layer.node.output[0]].static_shape or (1, 1)) / rows for layer in layers
        }
        spatial = [layer for layer in layers if self._positions[layer.name] > 1] or layers
        fewest = max((_wanted(layer) / max(self._positions[layer.name], 1) for layer in spatial), default=0)
        samples = min(max(fewest, LEAST_SAMPLES), MOST_SAMPLES)
        self.source = data.spread(rows * max(math.ceil(samples / rows), FEWEST_BATCHES))
        self._index = _batches_by_names(self.source, data, rows)
        training, _ = split_batches(self.source.batch_count)
        unseen = [at for at in range(len(data)) if at // rows not in training]
        seen = [at for at in range(len(self.source)) if at // rows in training]
        self.unseen_count = min(len(unseen), MOST_JUDGED_SAMPLES)
        # The samples that no weight is fitted on, and then the others.
        self.unseen_first = data.spread(len(data)).subset(unseen[:MOST_JUDGED_SAMPLES] + seen)
        self._start(next(self._rounds(expected), []))

    def listen(self, batch: Batch, arrays: Arrays) -> None:
        """Samples a batch, if it is one of those that are wanted."""
        index = self._index.get(tuple(sample.name for sample in batch.samples))
        if index is not None:
            self._sample(index, batch, arrays)

    def gather(self, names: Sequence[str], make_runner: Callable[[], Runner]) -> Iterator[tuple[list[str], ArrayCache]]:
        """Yields the layers' samples, a round at a time. A runner gives the inputs that calibration has not."""
        held = {layer.name for layer in self._layers}
        if ready := [name for name in names if name in held]:
            yield ready, self._completed(make_runner())
        further = [
            layer for name in names if name not in held and (layer := Layer.of(self._model, self._model.node[name]))
        ]
        for taken in self._rounds(further):
            self._start(taken)
            yield [layer.name for layer in taken], self._completed(make_runner())

    def _start(self, layers: list[Layer]) -> None:
        self._layers, self._cache = layers, ArrayCache(math.inf)

    def _rounds(self, layers: Sequence[Layer]) -> Iterator[list[Layer]]:
        """Splits the layers into rounds that fit the disk budget."""
        taken: list[Layer] = []
        room = float(SPOOLED_BYTES)
        for layer in layers:
            columns = min(_wanted(layer), len(self.source) * self._positions[layer.name])
            size = 4 * layer.groups * layer.depth * columns
            if taken and size > room:
                yield taken
                taken, room = [], SPOOLED_BYTES
            taken.append(layer)
            room -= size
        if taken:
            yield taken

    def _completed(self, runner: Runner) -> ArrayCache:
        def sample(index: int) -> None:
            batch = self.source.batch(index)
            self._sample(index, batch, runner.infer(batch.feed))

        missing = [index for index in range(self.source.batch_count) if index not in self._cache]
        for _ in track(in_order(sample, missing), "Sampling the layers' inputs", len(missing)):
            pass
        return self._cache

    def _sample(self, index: int, batch: Batch, arrays: Arrays) -> None:
        parts = {}
        for layer in self._layers:
            data = batch.without_padding(arrays[layer.data])
            shape = layer.output_shape(data.shape)
            total = layer.positions(shape)
            positions = np.arange(total)
            if total > (count := math.ceil(_wanted(layer) / self.source.batch_count)):
                random = np.random.default_rng([index, self._model.position[layer.name]])
                positions = np.sort(random.choice(total, count, replace=False))
            parts[layer.name] = _distinct_columns(layer.im2col(data, shape, positions))
        self._cache.keep(index, parts)


def split_batches(count: int) -> tuple[list[int], list[int]]:
    """Returns the batches that the weights are fitted on, and those that are held out to tell whether that helps."""
    batches = list(range(count))
    held_out = batches[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY] or batches[-1:]
    return [index for index in batches if index not in held_out], held_out


def _batches_by_names(source: Source, whole: Source, rows: int) -> dict[tuple[str, ...], int]:
    """Returns the index of each batch that its samples' names identify. Two files may have one name."""
    names, uses, found = source.sample_names(), Counter(whole.sample_names()), {}
    for start in range(0, len(names), rows):
        batch = tuple(names[start : start + rows])
        if all(uses[name] == 1 for name in batch):
            found[batch] = start // rows
    return found


def _wanted(layer: Layer) -> int:
    if layer.groups > 1 and layer.depth * COLUMNS_PER_DEPTHWISE_WEIGHT < FEWEST_COLUMNS:
        return layer.depth * COLUMNS_PER_DEPTHWISE_WEIGHT
    return min(max(COLUMNS_PER_WEIGHT * layer.depth, FEWEST_COLUMNS), MOST_COLUMNS)


def _distinct_columns(values: np.ndarray) -> np.ndarray:
    """Drops repeated columns, as from a letterbox's border.

    They all have the same rounding error, and a bias that corrected it would put that error on every other position.
    """
    signature = np.einsum("k,kp->p", _signature_weights(len(values)), values)
    first = np.unique(signature, return_index=True)[1]
    return values if len(first) == values.shape[1] else values[:, np.sort(first)]


@cache
def _signature_weights(depth: int) -> np.ndarray:
    return np.random.default_rng(0).random(depth)


class FloatPass:
    """Listens to calibration, and keeps the judged outputs and the layers' im2col samples.

    Where the statistics were reused or came from a cluster, it runs the same graph itself, so that results are equal.
    """

    def __init__(
        self,
        model: Model,
        tensors: Sequence[str],
        sampler: Im2colSampler,
        reference: CachedRunner,
        outputs: Sequence[str],
        compute: Compute,
    ) -> None:
        self.tensors, self.sampler = list(dict.fromkeys([*tensors, *outputs])), sampler
        self._reference, self._outputs = reference, outputs
        self._judged = set(sampler.unseen_first.sample_names())
        self._model, self._device = model, compute.device

    def listen(self, batch: Batch, arrays: Arrays) -> None:
        """Keeps what is needed of one batch's tensors."""
        self.sampler.listen(batch, arrays)
        if self._outputs and batch.samples[0].name in self._judged:
            self._reference.keep(batch.feed, {name: arrays[name] for name in self._outputs})

    def runner(self) -> OnnxRunner:
        """Returns a runner of the graph that calibration runs."""
        return OnnxRunner(self._model.extract(self.tensors), device=self._device)
