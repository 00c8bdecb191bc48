"""Comparing the tensors inside a candidate with those of the float model, on a few samples.

Tensors are paired by name, which quantizers keep. They are fetched a slice of the graph at a time, to bound memory.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from pipeline.core.cost import specs_for
from pipeline.core.model import Model
from pipeline.core.nodes import attribute, optional_input, reads
from pipeline.core.plan import WEIGHTED_OPS
from pipeline.core.runner import OnnxRunner
from pipeline.core.samples import Arrays, Source
from pipeline.core.target import TYPE_RANGES
from pipeline.verify.evaluation import MAX_DB
from pipeline.verify.findings import Clipping, Probe

Q, DQ = "QuantizeLinear", "DequantizeLinear"
LEAD_INS = ("Clip", "Cast")
TRACED_SAMPLES = 8
SLICE_ELEMENTS = 24 << 20
UNKNOWN_ELEMENTS = 1 << 20
WORST_NOISE = 10 ** (MAX_DB / 10)


def to_decibels(noise: float) -> float:
    return 10 * math.log10(1 / min(max(noise, 1 / WORST_NOISE), WORST_NOISE))


@dataclass
class Tally:
    """Sums over the samples, for one tensor or one part of it."""

    signal: float = 0.0
    error: float = 0.0
    peak: float = 0.0
    broken: bool = False  # NaN or inf where the reference has none

    def add(self, expected: np.ndarray, found: np.ndarray) -> None:
        expected, found = (np.asarray(array, np.float32).ravel() for array in (expected, found))
        with np.errstate(all="ignore"):
            difference = found - expected
            signal, error = float(expected @ expected), float(difference @ difference)
        if not math.isfinite(signal + error):  # masks hold -inf by design, and large values overflow when squared
            finite = np.isfinite(expected)
            self.broken |= not np.isfinite(found[finite]).all()
            finite &= np.isfinite(found)
            expected = expected[finite].astype(np.float64)
            signal, error = float(expected @ expected), float(np.square(found[finite] - expected).sum())
        self.signal += signal
        self.error += error
        self.peak = max(self.peak, float(expected.max(initial=0)), -float(expected.min(initial=0)))

    @property
    def noise(self) -> float:
        """The error's power as a share of the signal's, at most 1."""
        if self.broken:
            return 1.0
        return min(self.error / self.signal, 1.0) if self.signal else float(self.error > 0)


@dataclass
class Pair:
    """An activation's Q/DQ in the candidate, and what it does to the values that reach it."""

    tensor: str  # as the float model names it: writers give that name to either end
    source: str
    entry: str  # the node that reads the source
    result: str
    step: float
    low: float
    high: float
    alone: Tally = field(default_factory=Tally)
    values: int = 0
    clipped: int = 0

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        if self.low == 0:  # an unsigned range stands in for a Relu that its writer removed
            before = np.maximum(before, 0)
        self.alone.add(before, after)
        self.values += before.size
        self.clipped += int(np.count_nonzero((before > self.high + self.step) | (before < self.low - self.step)))

    @property
    def clipped_share(self) -> float:
        return self.clipped / max(self.values, 1)


class Tracer:
    """`skip` names tensors whose scale differs by design, as equalization leaves them."""

    def __init__(self, reference: Model, candidate: Model, source: Source, skip: Container[str] = ()) -> None:
        self.reference, self.candidate, self.source = reference, candidate, source.spread(TRACED_SAMPLES)
        self.specs = specs_for(reference, self.source.batch(0).feed)
        self.pairs = {pair.result: pair for pair in _find_pairs(candidate, reference)}
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.parts: dict[str, list[Tally]] = {}  # of the Concats behind the last weighted layer, one for each input
        self.twin = self._match(skip)
        self._joins = self._late_joins()

    def trace(self, tensors: Iterable[str]) -> None:
        """Compares these tensors of the float model, and measures every quantizer."""
        wanted = {name: self.twin[name] for name in tensors if name in self.twin}
        for names, pairs in self._slices(wanted):
            inputs = [held for name in names if name in self._joins for held in self.reference.producer[name].input]
            ends = [end for pair in pairs for end in (pair.source, pair.result)]
            expected = _Fetcher(self.reference, [*names, *inputs])
            found = _Fetcher(self.candidate, [*map(wanted.__getitem__, names), *ends])
            for batch in self.source:
                self._add(names, pairs, expected(batch.feed), found(batch.feed))

    def noise(self, tensor: str) -> float:
        return max(tally.noise for tally in (self.tallies[tensor], *self.parts.get(tensor, ())))

    def _add(self, names: Sequence[str], pairs: Sequence[Pair], expected: Arrays, found: Arrays) -> None:
        for pair in pairs:
            pair.add(found[pair.source], found[pair.result])
        for name in names:
            left, right = expected[name], found[self.twin[name]]
            if np.shape(left) != np.shape(right):  # a shape that depends on the data, or another layout
                continue
            self.tallies[name].add(left, right)
            if name in self._joins:
                node = self.reference.producer[name]
                axis = attribute(node, "axis")
                cuts = np.cumsum([expected[held].shape[axis] for held in node.input])[:-1]
                tallies = self.parts.setdefault(name, [Tally() for _ in node.input])
                for tally, *halves in zip(
                    tallies, np.split(left, cuts, axis), np.split(right, cuts, axis), strict=True
                ):
                    tally.add(*halves)

    def _match(self, skip: Container[str]) -> dict[str, str]:
        """For each float tensor, the candidate's as its readers see it: after Q/DQ, if they all read it so."""
        after = {pair.source: pair.result for pair in self.pairs.values()}
        entries = {pair.entry for pair in self.pairs.values()}
        varying = {spec.name for spec in self.reference.inputs}
        twins = {}
        for node in self.reference.nodes:
            if varying.isdisjoint(reads(node)):
                continue
            varying.update(filter(None, node.output))
            for name in filter(None, node.output):
                if name in self.candidate.producer and self.specs[name].is_float and name not in skip:
                    only_quantized = all(reader.name in entries for reader in self.candidate.consumers(name))
                    hidden = only_quantized and name not in self.candidate.output_names
                    twins[name] = after.get(name, name) if hidden else name
        return twins

    def _late_joins(self) -> set[str]:
        weighted = [node.output[0] for node in self.reference.nodes if node.op_type in WEIGHTED_OPS]
        early = {node.name for node in self.reference.upstream(weighted)}
        return {node.output[0] for node in self.reference.nodes if node.op_type == "Concat" and node.name not in early}

    def _slices(self, wanted: dict[str, str]) -> Iterator[tuple[list[str], list[Pair]]]:
        originals = {twin: name for name, twin in wanted.items()}
        names: list[str] = []
        pairs: list[Pair] = []
        held = 0
        for tensor in self.candidate.producer:
            if tensor in originals:
                names.append(originals[tensor])
                held += self._elements(originals[tensor])
            if tensor in self.pairs:
                pairs.append(self.pairs[tensor])
                held += self._elements(self.pairs[tensor].tensor)
            if held > SLICE_ELEMENTS:
                yield names, pairs
                names, pairs, held = [], [], 0
        if names or pairs:
            yield names, pairs

    def _elements(self, tensor: str) -> int:
        shape = self.specs[tensor].static_shape if tensor in self.specs else None
        return UNKNOWN_ELEMENTS if shape is None else math.prod(shape)


class _Fetcher:
    """Any tensors of a model: computed, fed or constant."""

    def __init__(self, model: Model, tensors: Sequence[str]) -> None:
        computed = [name for name in tensors if name in model.producer]
        self._constants = {name: model.weights[name] for name in tensors if name in model.weights}
        self._runner = OnnxRunner(model.extract(computed)) if computed else None

    def __call__(self, feed: Arrays) -> Arrays:
        return {**feed, **self._constants, **(self._runner.infer(feed) if self._runner else {})}


def probe(tracer: Tracer) -> Probe:
    """The light look that every report gets: the weighted layers and the quantizers."""
    ends = {node.name: _layer_end(tracer, node) for node in tracer.reference.nodes if node.op_type in WEIGHTED_OPS}
    tracer.trace(ends.values())
    errors = {name: to_decibels(tracer.noise(end)) for name, end in ends.items() if end in tracer.tallies}
    quantizers = [
        Clipping(
            tensor=pair.tensor,
            low=pair.low,
            high=pair.high,
            share=pair.clipped_share,
            sqnr=to_decibels(pair.alone.noise),
        )
        for pair in tracer.pairs.values()
    ]
    return Probe(samples=len(tracer.source), layer_sqnr=errors, quantizers=quantizers)


def _layer_end(tracer: Tracer, node: NodeProto) -> str:
    """The layer's output, or the next that both models have where a BatchNorm or a Relu was folded into it."""
    tensor = node.output[0]
    while tensor not in tracer.twin and (reader := tracer.reference.only_consumer(tensor)):
        if reader.op_type in WEIGHTED_OPS:
            break
        tensor = reader.output[0]
    return tensor


def _find_pairs(model: Model, reference: Model) -> Iterator[Pair]:
    """Those with one constant scale, of a type with a known range, on a tensor that the input reaches."""
    varying = {spec.name for spec in model.inputs}
    for node in model.nodes:
        if varying.isdisjoint(reads(node)):
            continue
        varying.update(filter(None, node.output))
        first = model.producer.get(node.input[0]) if node.op_type == DQ else None
        if first is None or first.op_type != Q:
            continue
        scale = model.weights.get(first.input[1])
        zero = model.weights.get(optional_input(first, 2), np.zeros((), np.uint8))
        codes = TYPE_RANGES.get("fp8" if zero.dtype.name == "float8_e4m3fn" else zero.dtype.name)
        if scale is not None and scale.size == 1 and codes and math.isfinite(step := float(scale.item())):
            low, high = ((code - float(zero.item())) * step for code in codes)
            source, entry = first.input[0], first
            # A Clip to a narrower range of codes, or a Cast, that the writer added is part of the quantizer.
            while (lead := model.producer.get(source)) and lead.op_type in LEAD_INS and lead.name not in reference.node:
                source, entry = lead.input[0], lead
            names = (source, node.output[0], _before_offset(model, reference, source))
            tensor = next((name for name in names if name in reference.producer), source)
            yield Pair(tensor, source, entry.name, node.output[0], step, low, high)


def _before_offset(model: Model, reference: Model, tensor: str) -> str:
    """The float model's name for a tensor from which a constant was taken."""
    node = model.producer.get(tensor)
    if node is not None and node.op_type == "Sub" and node.name not in reference.node:
        node = model.producer.get(tensor := node.input[0])
    own = reference.node.get(node.name) if node else None
    return dict(zip(node.output, own.output, strict=False)).get(tensor, tensor) if node and own else tensor
