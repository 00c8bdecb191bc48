"""Comparing the tensors inside a candidate with those of the float model, on a few samples.

Tensors are paired by name, which quantizers keep. They are fetched a slice of the graph at a time, to bound memory.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.nodes import attribute, outputs_of
from pipeline.core.graph.operators import DQ, WEIGHTED_OPS
from pipeline.core.graph.qdq_reader import QdqReader
from pipeline.core.graph.traversal import input_dependent
from pipeline.core.memory import release_memory
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.samples import Arrays, Source
from pipeline.core.sqnr import ErrorSums, to_decibels
from pipeline.data.array_cache import ArrayCache
from pipeline.qdq.read.offsets import InsertedOffsets
from pipeline.verify.findings import Clipping, Probe

PRE_QUANTIZE_OPS = ("Clip", "Cast")  # what a writer may put before a QuantizeLinear as part of the quantizer
TRACED_SAMPLES = 8  # chosen: a gross error shows in a few
SLICE_ELEMENTS = 24 << 20  # a chosen memory budget: about 100 MB of FP32 tensors from each model
UNKNOWN_ELEMENTS = 1 << 20  # a guess at the size of a tensor without a static shape


@dataclass
class QdqPair:
    """An activation's Q/DQ pair in the candidate, with the error and clipping that it causes alone."""

    tensor: str  # as the float model names it: writers give that name to either end
    source: str
    entry: str  # the node that reads the source
    result: str
    step: float
    low: float
    high: float
    alone: ErrorSums = ErrorSums()
    amax: float = 0.0  # of what enters Q, after any offset
    values: int = 0
    clipped: int = 0

    def add(self, before: np.ndarray, after: np.ndarray, offset: np.ndarray) -> None:
        """Accumulates the error and the clipped values of one batch. An `offset` is no part of the signal."""
        if self.low == 0:  # an unsigned range stands in for a Relu that its writer removed
            before = np.maximum(before, 0)
        sums = ErrorSums.of(before, after)
        self.amax = max(self.amax, sums.amax)
        self.alone += ErrorSums.of(before + offset, after + offset) if offset.any() else sums
        self.values += before.size
        self.clipped += int(np.count_nonzero((before > self.high + self.step) | (before < self.low - self.step)))

    @property
    def clipped_share(self) -> float:
        return self.clipped / max(self.values, 1)


class Tracer:
    """Measures the error of a candidate's inner tensors against the float model's.

    `skip` names tensors whose scale differs by design, as after equalization.
    """

    def __init__(self, reference: Model, candidate: Model, source: Source, skip: Container[str] = ()) -> None:
        self.reference, self.candidate, self.source = reference, candidate, source.spread(TRACED_SAMPLES)
        self.specs = specs_for(reference, self.source.batch(0).feed)
        self.offsets = InsertedOffsets(candidate, reference)
        self.pairs = {pair.result: pair for pair in _find_pairs(candidate, reference, self.offsets)}
        self.sums: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self.parts: dict[str, list[ErrorSums]] = {}  # of the Concats behind the last weighted layer, one for each input
        self.rescaled = skip
        self.counterpart = self._match(skip)  # each float tensor's counterpart in the candidate
        self._concats = self._late_concats()

    def trace(self, tensors: Iterable[str]) -> None:
        """Compares these tensors of the float model, and measures every quantizer."""
        wanted = {name: self.counterpart[name] for name in tensors if name in self.counterpart}
        expected, found = _Fetcher(self.reference), _Fetcher(self.candidate)
        for names, pairs in self._slices(wanted):
            in_float, in_candidate = list(names), [wanted[name] for name in names]
            for name in sorted(self._concats.intersection(names)):
                in_float += self.reference.producer[name].input
            for pair in pairs:
                in_candidate += [pair.source, pair.result]
            expected.move_on(in_float)
            found.move_on(in_candidate)
            release_memory()
            for index, batch in enumerate(self.source):
                self._add(names, pairs, *in_order(methodcaller("fetch", index, batch.feed), (expected, found)))

    def noise(self, tensor: str) -> float:
        """Returns noise power over signal power of a traced tensor, or of its worst part."""
        return max(sums.noise_share for sums in (self.sums[tensor], *self.parts.get(tensor, ())))

    def _add(self, names: Sequence[str], pairs: Sequence[QdqPair], expected: Arrays, found: Arrays) -> None:
        def measure(pair: QdqPair) -> None:
            before = found[pair.source]
            pair.add(before, found[pair.result], self.offsets.amount(pair.source, before.ndim).astype(np.float32))

        def compare(name: str) -> None:
            left, right = expected[name], found[self.counterpart[name]]
            if np.shape(left) != np.shape(right):  # a shape that depends on the data, or another layout
                return
            self.sums[name] += ErrorSums.of(left, right)
            if name in self._concats:
                node = self.reference.producer[name]
                axis = attribute(node, "axis")
                cuts = np.cumsum([expected[part].shape[axis] for part in node.input])[:-1]
                parts = self.parts.setdefault(name, [ErrorSums()] * len(node.input))
                pieces = zip(np.split(left, cuts, axis), np.split(right, cuts, axis), strict=True)
                for index, piece in enumerate(pieces):
                    parts[index] += ErrorSums.of(*piece)

        list(in_order(measure, pairs))
        list(in_order(compare, names))

    def _match(self, skip: Container[str]) -> dict[str, str]:
        """Maps each float tensor to the candidate's: the one after Q/DQ if every reader takes that."""
        after = {pair.source: pair.result for pair in self.pairs.values()}
        entries = {pair.entry for pair in self.pairs.values()}
        activations = input_dependent(self.reference)
        matched = {}
        for name in self.reference.producer:
            if (
                name in activations
                and name in self.candidate.producer
                and self.specs[name].is_float
                and name not in skip
                and not self.offsets.awaits_bias(name)
            ):
                only_quantized = all(reader.name in entries for reader in self.candidate.consumers(name))
                matched[name] = name
                if only_quantized and name not in self.candidate.output_names:
                    matched[name] = after.get(name, name)
        return matched

    def _late_concats(self) -> set[str]:
        """Returns the outputs of the Concats that no weighted layer follows."""
        weighted = [node.output[0] for node in self.reference.nodes if node.op_type in WEIGHTED_OPS]
        early = {node.name for node in self.reference.upstream(weighted)}
        return {node.output[0] for node in self.reference.nodes if node.op_type == "Concat" and node.name not in early}

    def _slices(self, wanted: dict[str, str]) -> Iterator[tuple[list[str], list[QdqPair]]]:
        """Yields the tensors and quantizers to fetch together, about SLICE_ELEMENTS values at a time."""
        originals = {counterpart: name for name, counterpart in wanted.items()}
        names: list[str] = []
        pairs: list[QdqPair] = []
        elements = 0
        for tensor in self.candidate.producer:
            if tensor in originals:
                names.append(originals[tensor])
                elements += self._elements(originals[tensor])
            if tensor in self.pairs:
                pairs.append(self.pairs[tensor])
                elements += self._elements(self.pairs[tensor].tensor)
            if elements > SLICE_ELEMENTS:
                yield names, pairs
                names, pairs, elements = [], [], 0
        if names or pairs:
            yield names, pairs

    def _elements(self, tensor: str) -> int:
        shape = self.specs[tensor].static_shape if tensor in self.specs else None
        return UNKNOWN_ELEMENTS if shape is None else math.prod(shape)


class _Fetcher:
    """Fetches any tensors of a model: computed, fed or constant. Each slice starts where the one before it ended."""

    def __init__(self, model: Model) -> None:
        self._model, self._activations = model, input_dependent(model)
        self._pending = set(model.node)  # the nodes that no slice has run
        self._kept: list[str] = []  # the tensors that those nodes read
        self._cache = ArrayCache(math.inf)

    def move_on(self, tensors: Sequence[str]) -> None:
        """Makes `fetch` return these tensors."""
        model = self._model
        computed = [name for name in tensors if name in model.producer]
        nodes = model.upstream(computed, self._kept)
        written = set(outputs_of(nodes))
        given = [name for name in self._kept if name not in written]
        self._pending.difference_update(node.name for node in nodes)
        self._kept = list(filter(self._is_needed_later, sorted({*given, *written})))
        self._earlier, self._cache = self._cache, ArrayCache(math.inf)
        self._constants = {name: model.weights[name] for name in tensors if name in model.weights}
        outputs = [name for name in (*computed, *self._kept) if name not in given]
        inputs = [*model.inputs, *(_of_any_size(model.specs[name]) for name in given)]
        self._runner = OnnxRunner(model.extract(outputs, inputs)) if outputs else None

    def fetch(self, index: int, feed: Arrays) -> Arrays:
        arrays = feed | self._constants
        if index in self._earlier:
            arrays |= self._earlier.read(index)
        if self._runner:
            arrays |= self._runner.infer(arrays)
        self._cache.keep(index, {name: arrays[name] for name in self._kept})
        return arrays

    def _is_needed_later(self, tensor: str) -> bool:
        """Only activations of NumPy's own types are kept. Anything else is computed again."""
        dtype = self._model.specs[tensor].dtype
        if tensor not in self._activations or dtype is None or not issubclass(dtype.type, np.number | np.bool_):
            return False
        return any(reader.name in self._pending for reader in self._model.consumers(tensor))


def _of_any_size(spec: TensorSpec) -> TensorSpec:
    if spec.shape is None:
        return spec
    return replace(spec, shape=(None,) * spec.rank)


def probe(tracer: Tracer) -> Probe:
    """Measures the error at each weighted layer and activation quantizer, as every report shows it."""
    ends = {}
    for node in tracer.reference.nodes:
        if node.op_type in WEIGHTED_OPS:
            ends[node.name] = _layer_end(tracer, node)
    tracer.trace(ends.values())
    found = Probe(samples=len(tracer.source))
    for name, end in ends.items():
        if end in tracer.sums:
            found.layer_sqnr[name] = to_decibels(tracer.noise(end))
    for pair in tracer.pairs.values():
        sqnr = to_decibels(pair.alone.noise_share)
        found.quantizers.append(
            Clipping(tensor=pair.tensor, low=pair.low, high=pair.high, share=pair.clipped_share, sqnr=sqnr)
        )
    return found


def _layer_end(tracer: Tracer, node: NodeProto) -> str:
    """Returns the layer's output or, after a folded BatchNorm or Relu, the next tensor that both models have."""
    tensor = node.output[0]
    while tensor not in tracer.counterpart:
        reader = tracer.reference.only_consumer(tensor)
        if reader is None or reader.op_type in WEIGHTED_OPS:
            break
        tensor = reader.output[0]
    return tensor


def _find_pairs(model: Model, reference: Model, offsets: InsertedOffsets) -> Iterator[QdqPair]:
    """Yields the activation Q/DQ pairs that have one constant scale and a type of known range."""
    reader, activations = QdqReader.of(model), input_dependent(model)
    for dequantize in model.nodes:
        if dequantize.op_type != DQ or dequantize.output[0] not in activations:
            continue
        quantize = reader.quantizer_of(dequantize)
        if quantize is None or quantize.output[0] != dequantize.input[0]:
            continue
        parameters = reader.parameters(quantize)
        if parameters.scales.size != 1 or parameters.zeros.size != 1:
            continue
        low, high = (float(end[0]) for end in parameters.real_range())
        if not math.isfinite(high - low):
            continue
        source, entry = quantize.input[0], quantize
        # A Clip to a narrower range of codes, or a Cast, that the writer added is part of the quantizer.
        lead = model.producer.get(source)
        while lead and lead.op_type in PRE_QUANTIZE_OPS and lead.name not in reference.node:
            source, entry = lead.input[0], lead
            lead = model.producer.get(source)
        names = (source, dequantize.output[0], offsets.original_name(source))
        tensor = next((name for name in names if name in reference.specs), source)
        yield QdqPair(tensor, source, entry.name, dequantize.output[0], float(parameters.scales[0]), low, high)
