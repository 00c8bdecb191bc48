"""Simulating a trial on ONNX Runtime. Where it leaves the first layers alone, only the rest of it is run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from onnx import NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.traversal import before_plugins, input_dependent
from pipeline.core.options import Compute
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays, Source
from pipeline.data.array_cache import CACHED_BYTES, CachedRunner
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.integer_arithmetic import with_integer_arithmetic

SEGMENTS = (12, 6, 3)  # chosen: a trial repeats half a segment on average. Fewer are made where the disk budget says so


class FloatActivations:
    """The tensors that cross a few cuts through a float model. Results don't depend on which trials ran before."""

    def __init__(self, model: Model, macs: Mapping[str, int], specs: Specs, batches: int, compute: Compute) -> None:
        self._model, self._tensors = model, []
        for segments in SEGMENTS:
            tensors = _crossing(model, macs, segments)
            values = sum(math.prod(specs[name].static_shape or ()) for name in tensors if name in specs)
            if 4 * values * batches <= CACHED_BYTES / 2:
                self._tensors = tensors
                break
        self._upstream = OnnxRunner(model.extract(self._tensors), device=compute.device)
        self._runner = CachedRunner(self._upstream)

    def record(self, samples: Source) -> None:
        """Computes the tensors now, so that this model is not in memory beside the trials."""
        if self._tensors:
            list(in_order(lambda index: self._runner.infer(samples.batch(index).feed, ()), range(samples.batch_count)))
        self._upstream.close()

    def downstream_part(self, trial: Model) -> Model:
        """Returns the trial, with the recorded tensors that it leaves unchanged as further inputs."""
        base = self._model
        same = {spec.name for spec in base.inputs}
        same.update(name for name, array in trial.weights.items() if array is base.weights.get(name))
        for node in trial.nodes:
            twin = base.node.get(node.name)
            if twin is not None and same.issuperset(reads(node)) and _signature(node) == _signature(twin):
                same.update(node.output)
        usable = [name for name in self._tensors if name in same and name not in trial.output_names]
        read = {name for node in trial.upstream(trial.output_names, usable) for name in reads(node)}
        return trial.extract(
            trial.output_names, [*trial.inputs, *(base.specs[name] for name in usable if name in read)]
        )

    def resumed(self, runner: OnnxRunner) -> Runner:
        """Returns a runner of a `downstream_part` that takes the model's own feeds."""
        recorded = [spec.name for spec in runner.model.inputs if spec.name in self._model.producer]
        return _Resumed(runner, self._runner, recorded) if recorded else runner


@dataclass(frozen=True)
class _Resumed:
    runner: Runner
    upstream: CachedRunner
    tensors: list[str]
    label: str = "trial"

    def infer(self, feed: Arrays) -> Arrays:
        return self.runner.infer(feed | self.upstream.infer(feed, self.tensors))


def _signature(node: NodeProto) -> tuple[object, ...]:
    return node.op_type, list(node.input), list(node.output), {each.name: each for each in node.attribute}


def _crossing(model: Model, macs: Mapping[str, int], segments: int) -> list[str]:
    """Returns the activations that pass from one segment to a later one. Each starts at a layer, with equal work."""
    work = [macs.get(node.name, 0) for node in model.nodes]
    total, segment, segment_of = max(sum(work), 1), 0, {}
    for node, own, done in zip(model.nodes, work, accumulate(work), strict=True):
        if own:
            segment = (done - own) * segments // total
        segment_of[node.name] = segment
    activations = input_dependent(model)
    crossing = []
    for node in model.nodes:
        for name in reads(node):
            if name in model.producer and segment_of[model.producer[name].name] < segment_of[node.name]:
                crossing.append(name)
    return [name for name in dict.fromkeys(crossing) if name in activations and model.specs[name].dtype is not None]


@dataclass(frozen=True)
class Simulator:
    """Runs a model as far as it is judged: up to any plugin, and up to `outputs` where those are given."""

    compute: Compute
    outputs: list[str] | None = None
    on_integers: bool = False
    activations: FloatActivations | None = None

    def judged_part(self, model: Model, further_outputs: Sequence[str] = ()) -> Model:
        """Returns the part of the model that is run."""
        return before_plugins(model) if self.outputs is None else model.extract([*self.outputs, *further_outputs])

    def __call__(self, candidate: Model, further_outputs: Sequence[str] = ()) -> Runner:
        """Returns a runner of the judged part."""
        part = self.judged_part(candidate, further_outputs)
        if self.activations is None:
            return self.runner(part)
        return self.activations.resumed(self.runner(self.activations.downstream_part(part)))

    def runner(self, model: Model) -> OnnxRunner:
        """Returns a runner that rounds as an engine would."""
        rounding = with_fp16_rounding(model, before_quantizers=False)
        simulated = with_integer_arithmetic(rounding) if self.on_integers else rounding
        return OnnxRunner(simulated, device=self.compute.device)
