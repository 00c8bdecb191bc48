"""Grouping a graph's nodes as TensorRT fuses them. The groups depend on the generation, but not on any precision.

8.6 and 10    [Conv SiLU] [Conv SiLU] [Add] [Concat] [Conv Add Relu]
11 and RTX    [Conv] [SiLU] [Conv] [SiLU Add Concat] [Conv] [Add Relu]
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from onnx import NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.operators import (
    CONV_OPS,
    EPILOGUE_OPS,
    FEATURE_MAP_MOVES,
    LAYER_OPS,
    STANDALONE_OPS,
    VIEW_OPS,
    is_plugin,
)
from pipeline.core.graph.tail import find_tail
from pipeline.core.graph.traversal import upstream, value_reads
from pipeline.core.recipe import TrtVersion
from pipeline.core.speed_records import Goal
from pipeline.qdq.attention import find_attention
from pipeline.qdq.fusion import Dataflow

STEM_CHANNELS = 4  # an image's 3 channels get a format of their own, with one channel of padding
Port = tuple[str, int]  # a node, and the index of one of its inputs
GroupKind = Literal["layer", "pointwise", "standalone", "concat", "view"]


@dataclass(frozen=True)
class Generation:
    """What one line of TensorRT releases fuses and how it stores tensors, as real layer lists show."""

    fuses_activations: bool  # a Conv's kernel also runs its activation and the Q behind it
    int8_channel_multiple: int
    has_int8_stem_format: bool
    has_fp8: bool
    fuses_attention: bool = True  # 8.6 does so on some GPUs only, and in a narrower pattern
    fuses_fp16_activations: bool = False  # an FP16 Conv's kernel runs its activation, though a quantized one's doesn't
    per_channel_conv_writes_fp32: bool = False  # even in an FP16 graph; with one weight scale it writes FP16
    int8_moves_are_reformats: bool = False  # Split, Concat and Resize take INT8 out of its layout and back

    def stored_channels(self, channels: int, dtype: str) -> int:
        """Returns the number of channels in memory, with the padding of the format that tensor cores read."""
        multiple = {"int8": self.int8_channel_multiple, "fp8": 16, "fp16": 8}.get(dtype, 1)
        if channels <= STEM_CHANNELS and (dtype == "fp16" or (dtype == "int8" and self.has_int8_stem_format)):
            multiple = STEM_CHANNELS
        return -(-channels // multiple) * multiple


GENERATIONS: dict[TrtVersion, Generation] = {
    "8.6": Generation(True, 32, True, has_fp8=False, fuses_attention=False),
    "10": Generation(True, 32, True, has_fp8=True),
    "11": Generation(False, 32, False, has_fp8=True, int8_moves_are_reformats=True),
    "rtx": Generation(False, 16, True, has_fp8=True, fuses_fp16_activations=True, per_channel_conv_writes_fp32=True),
}


def has_fp8(goal: Goal) -> bool:
    """Whether the GPU and the runtime both have FP8 kernels."""
    return bool(goal.gpu and goal.gpu.fp8_tflops) and GENERATIONS[goal.trt_version].has_fp8


class Read(NamedTuple):
    """One activation input of a node, as plain values: protobuf's are slow to get, and the search asks very often."""

    port: Port
    op: str
    tensor: str  # seen through Q, DQ and Cast


@dataclass(eq=False)
class FusedGroup:
    """Nodes that run as one kernel, or as none. For a "layer", the first is the Conv or GEMM."""

    kind: GroupKind
    nodes: list[NodeProto] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # of other groups' tensors
    writes: list[str] = field(default_factory=list)  # the tensors that other groups or the caller read

    @cached_property
    def name(self) -> str:
        return self.nodes[0].name

    @cached_property
    def ops(self) -> list[str]:
        return [node.op_type for node in self.nodes]


class FusedGraph(Dataflow):
    """The groups of a model, in running order."""

    def __init__(self, model: Model, specs: Specs, generation: Generation) -> None:
        super().__init__(model)
        self.specs, self.generation = specs, generation
        self.group_of: dict[str, FusedGroup] = {}  # by node
        self.writer: dict[str, FusedGroup] = {}  # by tensor
        self.outside_readers: dict[str, list[Port]] = defaultdict(list)  # by tensor: those beyond its writer's group
        self._activations: dict[str, list[NodeProto]] = {}
        self._before_activation: dict[str, FusedGroup] = {}  # by last tensor: the layers that could run a residual Add
        self.groups = self._form_groups()
        self._connect()
        self.attention = find_attention(self) if generation.fuses_attention else []

    def is_feature_map(self, tensor: str) -> bool:
        """Returns whether the tensor is stored in a format with padded channels."""
        return self.specs[tensor].rank in (4, 5)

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
        for place, node in enumerate(self.nodes, 1):
            if node.name in self.group_of:
                continue
            kind, layer = self._kind(node), self._layer_that_runs(node)
            members, last = [node], place
            if layer:
                group = layer
                members += self._epilogue(node)
                groups.remove(group)  # it runs once the skip is there too
                groups.append(group)
            elif kind == "pointwise":
                last = max((waits_for[name] for name in self.inputs(node)), default=0)
                if last not in pointwise:
                    pointwise[last] = FusedGroup(kind)
                    groups.append(pointwise[last])
                group = pointwise[last]
            else:
                group = FusedGroup(kind)
                groups.append(group)
                if kind == "layer":
                    members += self._in_kernel(node, group)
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
            if node.op_type == "Concat":
                return "concat"
            return "standalone" if node.op_type == "Resize" else "view"
        return "pointwise"

    def _is_between_layers(self, node: NodeProto) -> bool:
        """Returns whether the node moves feature maps for a Conv. Others are compiled with their neighbours."""
        return self.is_feature_map(node.output[0]) and node.output[0] in self._feeding_layers

    @cached_property
    def _feeding_layers(self) -> set[str]:
        convs = (node.input[0] for node in self.nodes if node.op_type in CONV_OPS and node.name not in self._decode)
        return upstream(self.model.nodes, convs, value_reads)

    @cached_property
    def _decode(self) -> frozenset[str]:
        return find_tail(self.model, self.specs).decode

    def _in_kernel(self, layer: NodeProto, group: FusedGroup) -> list[NodeProto]:
        """Returns the epilogue that runs in a layer's kernel, and notes whether a residual Add could follow it."""
        if layer.op_type in CONV_OPS and not self.generation.fuses_activations:
            return []
        run = self._epilogue(layer)
        end = (run or [layer])[-1].output[0]
        is_bias_at_most = [node.op_type for node in run] in ([], ["Add"])
        if is_bias_at_most and self.reader_count(end) == 1:
            self._before_activation[end] = group
        return run

    def _layer_that_runs(self, node: NodeProto) -> FusedGroup | None:
        """Returns the layer's group that a residual Add joins. Any other node joins none."""
        if node.op_type != "Add":
            return None
        ports = [port for port in self.data_ports[node.name] if self.tensor(node, port) in self._before_activation]
        if not ports:
            return None
        return self._before_activation[self.tensor(node, self.main_port(node, ports))]

    def _epilogue(self, first: NodeProto) -> list[NodeProto]:
        def is_free(node: NodeProto) -> bool:
            # No real layer list shows an offset's Sub inside a Conv's kernel.
            is_offset = node.op_type == "Sub" and first.output[0] not in self.inputs(node)
            return node.name not in self.group_of and not is_offset

        return self.epilogue(first, EPILOGUE_OPS, is_free)

    def _connect(self) -> None:
        for group in self.groups:
            for node in group.nodes:
                for port, tensor in zip(self.data_ports[node.name], self.inputs(node), strict=True):
                    if self.writer.get(tensor) is not group:
                        group.reads.append(Read((node.name, port), node.op_type, tensor))
                        self.outside_readers[tensor].append((node.name, port))
            if group.kind == "pointwise" and set(group.ops).issubset(VIEW_OPS):
                group.kind = "view"
        for tensor, group in self.writer.items():
            if tensor in self.outside_readers or tensor in self.outputs:
                group.writes.append(tensor)
