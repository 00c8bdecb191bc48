"""Running only the part of a trial that lies downstream of its change, from the float model's recorded tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from onnx import NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.traversal import input_dependent
from pipeline.core.options import Compute
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays
from pipeline.data.recording import RECORDED_BYTES, RecordedRunner

SEGMENTS = (12, 6, 3)  # chosen: a trial repeats half a segment on average. Fewer are made where the disk budget says so


class Checkpoints:
    """The tensors that cross a few cuts through a float model. Results don't depend on which trials ran before."""

    def __init__(self, model: Model, macs: Mapping[str, int], specs: Specs, batches: int, compute: Compute) -> None:
        self._model, self._tensors = model, []
        for segments in SEGMENTS:
            tensors = _crossing(model, macs, segments)
            values = sum(math.prod(specs[name].static_shape or ()) for name in tensors if name in specs)
            if 4 * values * batches <= RECORDED_BYTES / 2:
                self._tensors = tensors
                break
        self._runner = RecordedRunner(OnnxRunner(model.extract(self._tensors), device=compute.device))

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
    upstream: RecordedRunner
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
        segment = (done - own) * segments // total if own else segment
        segment_of[node.name] = segment
    activations = input_dependent(model)
    crossing = (
        name
        for node in model.nodes
        for name in reads(node)
        if name in model.producer and segment_of[model.producer[name].name] < segment_of[node.name]
    )
    return [name for name in dict.fromkeys(crossing) if name in activations and model.specs[name].dtype is not None]
