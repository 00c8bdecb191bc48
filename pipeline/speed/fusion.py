"""Grouping a graph's nodes as TensorRT fuses them. The groups depend on the generation, but not on any precision.

8.6 and 10    [Conv SiLU] [Conv SiLU] [Add] [Concat] [Conv Add Relu]
11 and RTX    [Conv] [SiLU] [Conv] [SiLU Add Concat] [Conv] [Add Relu]
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from onnx import NodeProto

from pipeline.core.graph.cost import Specs
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import (
    EPILOGUE_OPS,
    FEATURE_MAP_MOVES,
    LAYER_OPS,
    STANDALONE_OPS,
    VIEW_OPS,
    is_plugin,
)
from pipeline.core.graph.tail import find_tail
from pipeline.core.graph.traversal import upstream, value_reads
from pipeline.qdq.attention import find_attention
from pipeline.qdq.fusion import Dataflow
from pipeline.speed.generations import Generation

GroupKind = Literal["layer", "pointwise", "standalone", "concat", "view"]


@dataclass
class FusedGroup:
    """Nodes that run as one kernel, or as none. For a "layer", the first is the Conv or GEMM."""

    kind: GroupKind
    nodes: list[NodeProto]
    reads: list[tuple[NodeProto, int]] = field(default_factory=list)  # the ports that read other groups' tensors
    writes: list[str] = field(default_factory=list)  # the tensors that other groups or the caller read


class FusedGraph(Dataflow):
    """The groups of a model, in running order."""

    def __init__(self, model: Model, specs: Specs, generation: Generation) -> None:
        super().__init__(model)
        self.specs, self.generation = specs, generation
        self.group_of: dict[str, FusedGroup] = {}  # by node
        self.writer: dict[str, FusedGroup] = {}  # by tensor
        self._activations: dict[str, list[NodeProto]] = {}
        self.groups = self._form_groups()
        self._connect()
        self.attention = find_attention(self) if generation.fuses_attention else []

    def is_feature_map(self, tensor: str) -> bool:
        """Returns whether the tensor is stored in a format with padded channels."""
        return len(self.specs[tensor].shape or ()) in (4, 5)

    def activation_of(self, layer: NodeProto) -> list[NodeProto]:
        """Returns the pointwise run behind a layer, in whichever kernel it runs."""
        if layer.name not in self._activations:
            self._activations[layer.name] = self.epilogue(layer, EPILOGUE_OPS, lambda _: True)
        return self._activations[layer.name]

    def _form_groups(self) -> list[FusedGroup]:
        groups: list[FusedGroup] = []
        # Pointwise nodes fuse if the last other kernel that they wait for is the same.
        waits_for: dict[str, int] = defaultdict(int)
        pointwise: dict[int, FusedGroup] = {}
        for node in self.nodes:
            if node.name in self.group_of:
                continue
            kind = self._kind(node)
            if kind == "pointwise":
                last = max((waits_for[name] for name in self.inputs(node)), default=0)
                if last not in pointwise:
                    pointwise[last] = FusedGroup(kind, [])
                    groups.append(pointwise[last])
                group, members = pointwise[last], [node]
            else:
                group = FusedGroup(kind, [])
                groups.append(group)
                members, last = [node, *self._in_kernel(node)] if kind == "layer" else [node], len(groups)
            group.nodes += members
            for member in members:
                self.group_of[member.name] = group
                waits_for.update(dict.fromkeys(member.output, last))
                self.writer.update(dict.fromkeys(member.output, group))
        return groups

    def _kind(self, node: NodeProto) -> GroupKind:
        if node.op_type in LAYER_OPS:
            return "layer"
        if node.op_type in STANDALONE_OPS or is_plugin(node):
            return "standalone"
        if self.generation.fuses_activations and node.op_type in FEATURE_MAP_MOVES and self._is_between_layers(node):
            kinds: dict[str, GroupKind] = {"Concat": "concat", "Resize": "standalone"}
            return kinds.get(node.op_type, "view")
        return "pointwise"

    def _is_between_layers(self, node: NodeProto) -> bool:
        """Returns whether the node moves feature maps for a Conv. Others are compiled with their neighbours."""
        return self.is_feature_map(node.output[0]) and node.output[0] in self._feeding_layers

    @cached_property
    def _feeding_layers(self) -> set[str]:
        convs = (node.input[0] for node in self.nodes if "Conv" in node.op_type and node.name not in self._decode)
        return upstream(self.model.nodes, convs, value_reads)

    @cached_property
    def _decode(self) -> frozenset[str]:
        return find_tail(self.model, self.specs).decode

    def _in_kernel(self, layer: NodeProto) -> list[NodeProto]:
        """Returns the nodes that run in a layer's kernel: its epilogue, with a residual Add before the activation."""
        if "Conv" in layer.op_type and not self.generation.fuses_activations:
            return []
        run = self._epilogue(layer)
        end = (run or [layer])[-1].output[0]
        if self.reader_count(end) != 1 or end in self.outputs or [node.op_type for node in run] not in ([], ["Add"]):
            return run
        add = self.readers[end][0][0]
        is_ready = all(
            name == end or name in self.writer or name not in self.model.producer for name in self.inputs(add)
        )
        return [*run, add, *self._epilogue(add)] if add.op_type == "Add" and is_ready else run

    def _epilogue(self, first: NodeProto) -> list[NodeProto]:
        def is_free(node: NodeProto) -> bool:
            # No real layer list shows an offset's Sub inside a Conv's kernel.
            is_offset = node.op_type == "Sub" and first.output[0] not in self.inputs(node)
            return node.name not in self.group_of and not is_offset

        return self.epilogue(first, EPILOGUE_OPS, is_free)

    def _connect(self) -> None:
        for group in self.groups:
            for node in group.nodes:
                for port in self.data_ports[node.name]:
                    if self.writer.get(self.tensor(node, port)) is not group:
                        group.reads.append((node, port))
                for tensor in filter(None, node.output):
                    is_read = any(self.group_of[reader.name] is not group for reader, _ in self.readers[tensor])
                    if is_read or tensor in self.outputs:
                        group.writes.append(tensor)
            if group.kind == "pointwise" and all(node.op_type in VIEW_OPS for node in group.nodes):
                group.kind = "view"
