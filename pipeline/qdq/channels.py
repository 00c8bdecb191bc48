"""Following a per-channel factor or an offset through the nodes that pass it on, to those at which it ends.

Behind a smooth activation a factor needs a Mul of its own, because SiLU(x / f) is not SiLU(x) / f:

    Conv ── SiLU ── Mul(1/f) ── Split, Concat, MaxPool, Resize, residual Add ── Q/DQ ── Conv(weight x f)
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer, channel_count
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute
from pipeline.core.graph.operators import CHANNELWISE_OPS, SHAPE_OPS, extrapolates, is_smooth
from pipeline.core.graph.traversal import Ties
from pipeline.core.plan import Plan

# Gives the tensors to which a node passes on what this tensor of it carries; none where that ends at the node.
Passage = Callable[[NodeProto, str], Sequence[str]]
FIXED = "fixed"  # tied to every channel that must keep its values


@dataclass
class Reach:
    """All that a factor or an offset reaches."""

    tensors: dict[str, None] = field(default_factory=dict)
    through: dict[str, NodeProto] = field(default_factory=dict)
    ends: list[tuple[NodeProto, str]] = field(default_factory=list)  # each with the tensor that it reads or writes
    leaves_model: bool = False  # it holds an output, or when followed upstream an input


def follow(model: Model, starts: Iterable[str], passage: Passage, upstream_too: bool = False) -> Reach:
    """Returns all that is reached from these tensors."""
    reach, pending = Reach(), list(starts)
    while pending:
        tensor = pending.pop()
        if tensor in reach.tensors:
            continue
        reach.tensors[tensor] = None
        nodes = [node for node in model.consumers(tensor) if node.op_type not in SHAPE_OPS]
        if upstream_too and tensor in model.producer:
            nodes.insert(0, model.producer[tensor])
        reach.leaves_model |= tensor in model.output_names or (upstream_too and tensor not in model.producer)
        for node in nodes:
            if node.domain in STANDARD_DOMAINS and not extrapolates(node) and (onward := passage(node, tensor)):
                reach.through[node.name] = node
                pending += onward
            else:
                reach.ends.append((node, tensor))
    return reach


@dataclass
class ChannelRegion:
    """Tensors whose factors depend on each other. Channels that are added together share one factor."""

    factor_index: dict[str, np.ndarray] = field(default_factory=dict)  # by tensor: each channel's, or -1 for none
    sources: list[str] = field(default_factory=list)  # the tensors behind which a Mul goes
    sinks: list[Layer] = field(default_factory=list)
    factor_count: int = 0

    @property
    def tensors(self) -> list[str]:
        return list(self.factor_index)

    def factors_of(self, tensor: str, factors: np.ndarray) -> np.ndarray:
        """Returns the factor of each of the tensor's channels."""
        return np.append(factors, np.float32(1))[self.factor_index[tensor]]


def channel_regions(model: Model, plan: Plan) -> list[ChannelRegion]:
    """Returns the regions that have a factor to choose. They depend on the fusion groups, and not on precisions."""
    return _ChannelTracker(model, plan).regions()


def apply_channel_factors(editor: Editor, region: ChannelRegion, factors: np.ndarray) -> None:
    """Divides the region's sources by their factors, and multiplies its sinks' weights. Tensors keep their names."""
    for tensor in region.sources:
        own = region.factors_of(tensor, factors)
        if (own != 1).any():
            node, raw = editor.model.producer[tensor], editor.unique_name(f"{tensor}_unscaled")
            editor.set_output(node.name, 0, raw)
            rank = editor.model.specs[tensor].rank
            operand = editor.constant(f"{node.name}_factors", 1 / own.reshape(1, -1, *[1] * (rank - 2)))
            editor.add("Mul", f"{node.name}_rescale", [raw, operand], [tensor])
    for layer in region.sinks:
        editor.set_constant(
            layer.name, 1, layer.with_input_factors(layer.weight, region.factors_of(layer.data, factors))
        )


class _ChannelTracker:
    """Names every channel of every source, and follows the names through the graph."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.sources = model, _activation_outputs(model, plan)
        self.channels: dict[str, list[str]] = {}
        self.channel_ties, self.tensor_ties = Ties(), Ties()
        self.sinks: list[Layer] = []
        reach = follow(model, self.sources, self._passage)
        for node in model.nodes:
            if node.name in reach.through:
                self._pass_on(node)
            elif node.output[0] in self.sources:
                output = node.output[0]
                self.channels[output] = [f"{index}:{output}" for index in range(self._width(output))]
        for name in model.output_names:
            self._fix(name)
        for node, tensor in sorted(reach.ends, key=lambda end: model.position[end[0].name]):
            layer = Layer.of(model, node) if node.op_type == "Conv" else None
            if layer and [name for name in node.input if name in reach.tensors] == [layer.data]:
                self.sinks.append(layer)
            else:
                self._fix(tensor)

    def regions(self) -> list[ChannelRegion]:
        regions: dict[str, ChannelRegion] = defaultdict(ChannelRegion)
        index = {self.channel_ties.root(FIXED): -1}
        for tensor, names in self.channels.items():
            region, roots = regions[self.tensor_ties.root(tensor)], list(map(self.channel_ties.root, names))
            for root in roots:
                if root not in index:
                    index[root] = region.factor_count
                    region.factor_count += 1
            region.factor_index[tensor] = np.array([index[root] for root in roots])
            if tensor in self.sources:
                region.sources.append(tensor)
        for layer in self.sinks:
            regions[self.tensor_ties.root(layer.data)].sinks.append(layer)
        return [region for region in regions.values() if region.factor_count and region.sinks]

    def _passage(self, node: NodeProto, _: str) -> list[str]:
        return list(node.output) if node.output[0] not in self.sources and self._passed_on(node) else []

    def _pass_on(self, node: NodeProto) -> None:
        self.tensor_ties.join([*(name for name in node.input if name in self.channels), *node.output])
        self.channels.update(zip(node.output, self._passed_on(node), strict=True))
        if node.op_type == "Add":
            for pair in zip(*map(self._channels_of, node.input), strict=True):
                self.channel_ties.join(pair)

    def _channels_of(self, tensor: str) -> list[str]:
        return self.channels.get(tensor, [FIXED] * self._width(tensor))

    def _passed_on(self, node: NodeProto) -> list[list[str]]:
        """Returns the channels of each output, or nothing where a factor would change the node's result."""
        widths = [self._width(name) for name in node.output]
        inputs = [self._channels_of(name) for name in node.input if name]
        if not all(widths):
            return []
        if node.op_type == "Concat" and attribute(node, "axis") == 1 and all(inputs):
            return [list(chain.from_iterable(inputs))]
        if node.op_type == "Split" and attribute(node, "axis", 0) == 1:
            return [inputs[0][end - width : end] for width, end in zip(widths, accumulate(widths), strict=True)]
        if node.op_type == "Slice" and (kept := self._sliced_channels(node)):
            return [inputs[0][kept]]
        if node.op_type in CHANNELWISE_OPS and widths == [len(inputs[0])]:
            return inputs[:1]
        ranks = {self.model.specs[name].rank for name in node.input if name}
        if node.op_type == "Add" and widths * 2 == list(map(len, inputs)) and len(ranks) == 1:
            return inputs[:1]
        return []

    def _sliced_channels(self, node: NodeProto) -> slice | None:
        """Returns the channels that a Slice keeps, if it has constant bounds, cuts only channels and has no step."""
        bounds = [self.model.weights.get(name, np.zeros(0)).tolist() for name in node.input[1:]]
        if bounds[2:] in ([[1]], [[1], [1]]) and bounds[0] and bounds[1]:
            return slice(bounds[0][0], bounds[1][0])
        return None

    def _fix(self, tensor: str) -> None:
        self.channel_ties.join([FIXED, *self.channels.get(tensor, ())])

    def _width(self, tensor: str) -> int:
        return channel_count(self.model, tensor) if tensor else 0


def _activation_outputs(model: Model, plan: Plan) -> set[str]:
    """Returns the output of each Conv's smooth activation, before any residual Add that follows it."""
    found = set()
    for group, nodes in fusion_groups(model, plan).items():
        if plan.nodes[nodes[-1].name].inputs:
            nodes.pop()
        if plan.nodes[group].op == "Conv" and is_smooth(nodes) and channel_count(model, nodes[-1].output[0]):
            found.add(nodes[-1].output[0])
    return found


def fusion_groups(model: Model, plan: Plan) -> dict[str, list[NodeProto]]:
    """Returns the nodes of each of the plan's fusion groups, in running order."""
    groups = defaultdict(list)
    for node in model.nodes:
        entry = plan.nodes.get(node.name)
        if entry and entry.group:
            groups[entry.group].append(node)
    return dict(groups)
