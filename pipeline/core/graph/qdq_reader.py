"""Reading the Q/DQ of a graph from any tool: each node's parameters, and the DQ that feeds an operand."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from pipeline.core.graph.model import Model, Specs, TensorSpec, declared_specs
from pipeline.core.graph.nodes import attribute, initializers_of, optional_input, reads, subgraphs
from pipeline.core.graph.operators import DATA_MOVEMENT_OPS, DQ, IDENTITY_OPS, TYPE_RANGES, Q, weight_axis
from pipeline.core.graph.traversal import computed_from_constants

CODE_RANGES = {
    "int8": TYPE_RANGES["int8"],
    "uint8": TYPE_RANGES["uint8"],
    "float8_e4m3fn": TYPE_RANGES["fp8"],
    "int16": (-32768, 32767),
    "uint16": (0, 65535),
}
SCALE_TOLERANCE = 1e-3  # relative; covers a scale stored in FP16, which rounds by at most 2^-11


@dataclass(frozen=True, eq=False)
class QdqParameters:
    """The parameters of one Q or DQ node. `scale` and `zero` are None unless they are given as constants."""

    scale: np.ndarray | None
    zero: np.ndarray | None
    axis: int
    codes: str  # NumPy's name for the quantized type, or "" where it is unknown
    blocked: bool  # block quantization

    @property
    def per_channel(self) -> bool:
        return self.scale is not None and self.scale.size > 1 and not self.blocked

    @cached_property
    def scales(self) -> np.ndarray:
        """The scales as a flat float64 array; empty if they are not constant."""
        return np.zeros(0) if self.scale is None else self.scale.astype(np.float64).ravel()

    @cached_property
    def zeros(self) -> np.ndarray:
        """The zero points as a flat float64 array; all 0 if they are left out."""
        return np.zeros(self.scales.size) if self.zero is None else self.zero.astype(np.float64).ravel()

    def real_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and highest dequantized value for each scale; infinite for a type of unknown range."""
        lowest, highest = CODE_RANGES.get(self.codes, (-np.inf, np.inf))
        return (lowest - self.zeros) * self.scales, (highest - self.zeros) * self.scales

    def matches(self, other: "QdqParameters") -> bool:
        """Whether both have the same scales and zero points. A scale cast to FP16 on one side only still matches."""
        if self.scales.shape != other.scales.shape or not np.array_equal(self.zeros, other.zeros):
            return False
        if self.scale is other.scale:
            return True
        return np.allclose(self.scales, other.scales, rtol=SCALE_TOLERANCE, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Origin:
    """The DQ whose values a tensor holds."""

    node: NodeProto
    qdq: "QdqReader"
    parameters: QdqParameters
    axis: int | None  # of per-channel scales, in the tensor's own layout; None if per tensor, wrong or lost
    direct: bool  # no data-movement node lies between the DQ and the tensor

    def pair_parameters(self) -> list[QdqParameters]:
        """Returns the DQ's parameters, followed by those of its Q if it has one."""
        quantize = self.qdq.quantizer_of(self.node)
        return [self.parameters, self.qdq.parameters(quantize)] if quantize else [self.parameters]


class QdqReader:
    """Q/DQ lookups in one graph of a model. Names that it doesn't define are looked up in the enclosing graphs."""

    def __init__(
        self,
        graph: GraphProto,
        constants: Mapping[str, np.ndarray],
        specs: Specs,
        opset: int,
        parent: "QdqReader | None",
    ) -> None:
        self.nodes, self.opset, self.parent = list(graph.node), opset, parent
        self.outputs = {value.name for value in graph.output}
        self.specs, self._values = specs, dict[str, np.ndarray | None](constants)
        self._producer: dict[str, NodeProto] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._origins: dict[str, Origin | None] = {}
        self._parameters: dict[str, QdqParameters] = {}
        for node in self.nodes:
            for name in filter(None, node.output[:]):
                self._producer[name] = node
            for name in dict.fromkeys(reads(node)):
                self._readers[name].append(node)
        self._defined = {*constants, *self._producer, *(value.name for value in graph.input)}
        known = list(constants)
        if parent:
            known += filter(parent.is_constant, self._readers.keys() - self._defined)
        self._constant_names = computed_from_constants(self.nodes, known)
        for node in self.nodes:
            if node.op_type == "Concat":  # in topological order, so that a long chain of them needs no deep recursion
                self.origin(node.output[0])

    @classmethod
    def of(cls, model: Model, specs: Specs | None = None) -> "QdqReader":
        """Returns the reader of the model's main graph."""
        graph = model.proto.graph
        if any(map(subgraphs, model.nodes)):
            graph = _with_inner_types(model)
        return cls(graph, model.weights, model.specs if specs is None else specs, model.opset, None)

    def with_nested(self) -> Iterator["QdqReader"]:
        """Yields this reader, and one for every nested graph."""
        yield self
        for node in self.nodes:
            for graph in subgraphs(node):
                constants = initializers_of(graph)
                yield from QdqReader(graph, constants, declared_specs(graph, constants), self.opset, self).with_nested()

    def scope_of(self, tensor: str) -> "QdqReader":
        """Returns the reader of the graph that defines the tensor."""
        return self if tensor in self._defined or self.parent is None else self.parent.scope_of(tensor)

    def producer(self, tensor: str) -> NodeProto | None:
        """Returns the node that writes the tensor, in this graph or an enclosing one."""
        return self.scope_of(tensor)._producer.get(tensor)

    def readers(self, tensor: str) -> list[NodeProto]:
        """Returns the nodes of this graph that read the tensor."""
        return self._readers.get(tensor, [])

    def spec(self, tensor: str) -> TensorSpec:
        """Returns the tensor's type and shape, as far as they are known."""
        return self.scope_of(tensor).specs.get(tensor) or TensorSpec(tensor, None, None)

    def type_name(self, tensor: str) -> str:
        """Returns NumPy's name for the tensor's type, or "" where it is unknown."""
        dtype = self.spec(tensor).dtype
        return "" if dtype is None else _name_of(dtype)

    def is_constant(self, tensor: str) -> bool:
        """Whether the tensor is computed from constants alone."""
        return tensor in self.scope_of(tensor)._constant_names

    def value(self, tensor: str) -> np.ndarray | None:
        """Returns the value of a small constant, such as a scale behind a Cast; None if it cannot be computed."""
        scope = self.scope_of(tensor)
        if tensor not in scope._values and tensor in scope._constant_names and tensor in scope._producer:
            scope._values[tensor] = scope._evaluate(tensor)
        return scope._values.get(tensor)

    def parameters(self, node: NodeProto) -> QdqParameters:
        """Returns the parameters of a Q or DQ node."""
        if node.output[0] not in self._parameters:
            zero = self.value(optional_input(node, 2))
            self._parameters[node.output[0]] = QdqParameters(
                self.value(optional_input(node, 1)),
                zero,
                attribute(node, "axis", 1),
                self._codes(node) if zero is None else _name_of(zero.dtype),
                attribute(node, "block_size", 0) > 0,
            )
        return self._parameters[node.output[0]]

    def trace_data_movement(self, tensor: str) -> tuple[NodeProto | None, list[NodeProto]]:
        """Returns the node that computed the tensor's values, and the data-movement nodes after it, last first."""
        moves: list[NodeProto] = []
        node = self.producer(tensor)
        while node is not None and node.op_type in DATA_MOVEMENT_OPS:
            moves.append(node)
            node = self.producer(node.input[0])
        return node, moves

    def origin(self, tensor: str) -> Origin | None:
        """Returns the DQ whose values the tensor holds, if any. For a Concat of matching DQs, the first of them."""
        scope = self.scope_of(tensor)
        if tensor not in scope._origins:
            scope._origins[tensor] = scope._find_origin(tensor)
        return scope._origins[tensor]

    def _find_origin(self, tensor: str) -> Origin | None:
        node, moves = self.trace_data_movement(tensor)
        if node is not None and node.op_type == "Concat":
            return self._common_origin(node)
        if node is None or node.op_type != DQ:
            return None
        scope = self.scope_of(node.output[0])
        parameters = scope.parameters(node)
        return Origin(node, scope, parameters, _axis_behind(moves, parameters, scope.spec(node.input[0])), not moves)

    def _common_origin(self, concat: NodeProto) -> Origin | None:
        first = self.origin(concat.input[0])
        if first is None:
            return None
        for part in map(self.origin, concat.input[1:]):
            if part is None or not part.parameters.matches(first.parameters):
                return None
        return replace(first, axis=None, direct=False)

    def is_dequantized(self, tensor: str) -> bool:
        """Whether the tensor is the direct output of a DQ."""
        producer = self.producer(tensor)
        return producer is not None and producer.op_type == DQ

    def quantizer_of(self, dequantize: NodeProto) -> NodeProto | None:
        """Returns the Q that feeds a DQ, through any data-movement nodes; None if there is none."""
        node, _ = self.trace_data_movement(dequantize.input[0])
        return node if node is not None and node.op_type == Q else None

    def pair_nodes(self, quantize: NodeProto) -> list[NodeProto]:
        """Returns the Q, its DQs and the nodes between them; empty unless only matching DQs read its codes."""
        found, members, pending = self.parameters(quantize), [quantize], [quantize.output[0]]
        while pending:
            tensor = pending.pop()
            if tensor in self.outputs:
                return []
            for reader in self.readers(tensor):
                # Padding the codes is not padding the values that they stand for.
                if reader.op_type in DATA_MOVEMENT_OPS and reader.op_type != "Pad" and reader.input[0] == tensor:
                    pending += filter(None, reader.output)
                elif reader.op_type != DQ or not self.parameters(reader).matches(found):
                    return []
                members.append(reader)
        return members

    def is_closed_pair(self, node: NodeProto) -> bool:
        """Whether only the node's own Q/DQ pair reads its codes, so that their type and scale can change."""
        quantize = node if node.op_type == Q else self.quantizer_of(node)
        return quantize is not None and bool(self.pair_nodes(quantize))

    def channel_axis(self, layer: NodeProto, port: int) -> int:
        """Returns the output channel axis of the layer's operand at `port`."""
        return weight_axis(layer, port, len(self.spec(layer.input[port]).shape or (1, 1)))

    def _codes(self, node: NodeProto) -> str:
        """Returns the quantized type of a node whose zero point is absent or not constant."""
        codes_input = node.input[0] if node.op_type == DQ else ""
        if known := self.type_name(optional_input(node, 2) or codes_input):
            return known
        if node.op_type == DQ:
            return ""
        return np.dtype(helper.tensor_dtype_to_np_dtype(attribute(node, "output_dtype") or onnx.TensorProto.UINT8)).name

    def _evaluate(self, tensor: str) -> np.ndarray | None:
        node = self._producer[tensor]
        if node.op_type == "Identity":
            return self.value(node.input[0])
        feed = {name: self.value(name) for name in node.input if name}
        if any(value is None for value in feed.values()):
            return None
        from onnx.reference import ReferenceEvaluator

        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(node, opsets={"": self.opset}).run([tensor], feed)
        except (RuntimeError, TypeError, ValueError):  # an unsupported operator leaves the value unknown
            return None
        return np.asarray(next(iter(results)))


def _axis_behind(moves: list[NodeProto], parameters: QdqParameters, codes: TensorSpec) -> int | None:
    """Returns the axis of a DQ's per-channel scales behind the nodes that move its values, given last first."""
    if not parameters.per_channel or not codes.rank:
        return None
    axis = parameters.axis % codes.rank
    if codes.size(axis) not in (0, parameters.scales.size):
        return None
    for move in reversed(moves):
        if move.op_type == "Transpose":
            axis = list(attribute(move, "perm", reversed(range(codes.rank)))).index(axis)
        elif move.op_type not in IDENTITY_OPS:
            return None
    return axis


@cache
def _name_of(dtype: np.dtype) -> str:
    """Returns `dtype.name`, cached because NumPy is slow to build it."""
    return dtype.name


def _with_inner_types(model: Model) -> GraphProto:
    try:
        return onnx.shape_inference.infer_shapes(model.skeleton()).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model.proto.graph
