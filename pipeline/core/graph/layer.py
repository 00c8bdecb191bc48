"""Conv, Gemm and MatMul in one form, output = weight matrix @ im2col(input) + bias, and any node's multiply-adds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import CONV_OPS, MULTIPLYING_OPS, RECURRENT_OPS, WEIGHTED_OPS, weight_axis

ELLIPSIS_LABELS = "0123456789"


@dataclass(frozen=True)
class Layer:
    """A weighted node with one constant operand."""

    model: Model
    node: NodeProto
    weight_port: int

    @classmethod
    def of(cls, model: Model, node: NodeProto) -> "Layer | None":
        """Returns the node as a layer, or None unless exactly one operand is a constant matrix or kernel."""
        if node.op_type not in WEIGHTED_OPS or node.domain not in STANDARD_DOMAINS:
            return None
        ports = [port for port in (0, 1) if node.input[port] in model.weights]
        if len(ports) != 1 or model.weights[node.input[ports[0]]].ndim < 2:
            return None
        if ports == [0] and node.op_type != "MatMul":
            return None
        return cls(model, node, ports[0])

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def data(self) -> str:
        """The name of the activation input."""
        return self.node.input[1 - self.weight_port]

    @property
    def weight(self) -> np.ndarray:
        return self.model.weights[self.node.input[self.weight_port]]

    @cached_property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @cached_property
    def weight_axis(self) -> int:
        """The weight's axis of output channels."""
        return weight_axis(self.node, self.weight_port, self.weight.ndim)

    @property
    def data_axis(self) -> int:
        """The data's axis of input channels."""
        if self.node.op_type == "MatMul":
            return -1 if self.weight_port else -2
        return 0 if attribute(self.node, "transA", 0) else 1

    @property
    def output_axis(self) -> int:
        """The output's channel axis."""
        return self.data_axis if self.node.op_type == "MatMul" else 1

    @property
    def is_matrix(self) -> bool:
        """Whether `matrix` and `im2col` apply."""
        return self.node.op_type == "Conv" or (self.node.op_type != "ConvTranspose" and self.weight.ndim == 2)

    @property
    def kernel_volume(self) -> int:
        """The number of spatial kernel elements; 1 for Gemm and MatMul."""
        return math.prod(self.weight.shape[2:]) if self.node.op_type in CONV_OPS else 1

    @property
    def depth(self) -> int:
        """The reduction size K: input channels per group times kernel volume."""
        return self.weight.size // self.weight.shape[self.weight_axis]

    def matrix(self, weight: np.ndarray | None = None) -> np.ndarray:
        """Returns the layer's weight, or the given one, as [group, output channel, input channel x kernel element]."""
        weight = self.weight if weight is None else weight
        return np.moveaxis(weight, self.weight_axis, 0).reshape(self.groups, -1, self.depth)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Returns a matrix in the weight's own layout. The inverse of `matrix`."""
        shape = np.moveaxis(self.weight, self.weight_axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), 0, self.weight_axis))

    def with_input_factors(self, weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Returns a weight of this layer, multiplied by one factor for each input channel."""
        columns = np.repeat(factors, self.kernel_volume).reshape(self.groups, 1, -1)
        return self.from_matrix(self.matrix(weight) * columns)

    def input_importance(self) -> np.ndarray:
        """Returns, for each input channel, the output power that a unit of noise in it causes."""
        matrix = self.matrix()
        return np.einsum("gok,gok->gk", matrix, matrix).reshape(-1, self.kernel_volume).sum(1, dtype=np.float64)

    @cached_property
    def bias_port(self) -> tuple[NodeProto, int] | None:
        """The node and port where a constant bias is or can be added: on the layer, or on the Add after a MatMul."""
        if self.node.op_type != "MatMul":
            bias = optional_input(self.node, 2)
            usable = (not bias or bias in self.model.weights) and attribute(self.node, "beta", 1.0) != 0
            return (self.node, 2) if usable else None
        add = self.model.only_consumer(self.node.output[0])
        if add is None or add.op_type != "Add" or not self.weight_port:
            return None
        for port in (0, 1):
            if add.input[port] in self.model.weights:
                return add, port
        return None

    def positions(self, output_shape: tuple[int, ...]) -> int:
        """Returns the number of output values in each channel."""
        return math.prod(output_shape) // output_shape[self.output_axis]

    def output_shape(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the output's shape for an input of the given shape."""
        channels = self.weight.shape[self.weight_axis]
        if self.node.op_type == "Gemm":
            return data_shape[1 - self.data_axis], channels
        shape = list(data_shape)
        shape[self.data_axis] = channels
        for axis, (span, stride) in enumerate(zip(self._spans, self._strides, strict=True)):
            if attribute(self.node, "auto_pad", "NOTSET").startswith("SAME"):
                shape[2 + axis] = -(-shape[2 + axis] // stride)
            else:
                padding = sum(attribute(self.node, "pads", [])[axis :: len(self._spans)])
                shape[2 + axis] = (shape[2 + axis] + padding - span) // stride + 1
        return tuple(shape)

    @cached_property
    def _strides(self) -> list[int]:
        return list(attribute(self.node, "strides", [1] * (self.weight.ndim - 2)))

    @cached_property
    def _dilations(self) -> list[int]:
        return list(attribute(self.node, "dilations", [1] * (self.weight.ndim - 2)))

    @cached_property
    def _spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.weight.shape[2:], self._dilations, strict=True)]

    def im2col(self, data: np.ndarray, output_shape: tuple[int, ...], positions: np.ndarray) -> np.ndarray:
        """Returns the input values for the given output positions, as [input channel x kernel element, position]."""
        if self.node.op_type != "Conv":
            return _columns(data, self.data_axis, positions)
        row, *coordinates = np.unravel_index(positions, (output_shape[0], *output_shape[2:]))
        kernel = self.weight.shape[2:]
        strides, dilations = self._strides, self._dilations
        flat = np.broadcast_to(row, (self.kernel_volume, len(row)))
        inside = np.ones((self.kernel_volume, len(row)), bool)
        for axis, offsets in enumerate(np.indices(kernel).reshape(len(kernel), -1, 1)):
            size = data.shape[2 + axis]
            extent = (output_shape[2 + axis] - 1) * strides[axis] + self._spans[axis]
            at = coordinates[axis] * strides[axis] + offsets * dilations[axis] - self._pad_before(axis, extent - size)
            inside &= (at >= 0) & (at < size)
            flat = flat * size + at.clip(0, size - 1)
        gathered = _columns(data, 1, flat.reshape(-1))
        gathered[:, np.flatnonzero(~inside)] = 0
        return gathered.reshape(-1, len(positions))

    def _pad_before(self, axis: int, needed: int) -> int:
        mode = attribute(self.node, "auto_pad", "NOTSET")
        if mode.startswith("SAME"):
            return (max(needed, 0) + (mode == "SAME_LOWER")) // 2
        return int(attribute(self.node, "pads", [0] * (axis + 1))[axis])


def _columns(array: np.ndarray, channel_axis: int, positions: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, channel_axis, 0).reshape(array.shape[channel_axis], -1).take(positions, axis=1)


def channel_count(model: Model, tensor: str) -> int:
    """Returns the tensor's size on axis 1, or 0 where it is unknown."""
    return model.specs[tensor].size(1)


class Equation(NamedTuple):
    """One label for each axis of each operand, and of the result."""

    operands: list[str]
    result: str


def read_equation(node: NodeProto, ranks: Sequence[int]) -> Equation:
    """Returns the node's equation with any ellipsis spelt out, and the result even where it was implicit."""
    left, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [0] * len(terms)  # how many axes each ellipsis stands for
    for index, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        if "..." in term:
            spans[index] = rank - len(term.replace("...", ""))
    broadcast, operands = ELLIPSIS_LABELS[: max(*spans, 0)], []
    for term, span in zip(terms, spans, strict=True):
        operands.append(term.replace("...", broadcast[len(broadcast) - span :]))
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return Equation(operands, result.replace("...", broadcast))


def multiply_adds(node: NodeProto, specs: Specs) -> int:
    """Returns the multiply-adds of a node that has matrix products, else 0. Unknown dimensions count as 1."""
    if node.op_type not in MULTIPLYING_OPS or len(node.input) < 2:
        return 0

    def dims(name: str) -> list[int]:
        return specs[name].sizes(unknown=1) or [1, 1]

    data, weight = dims(node.input[0]), dims(node.input[1])
    if node.op_type == "Einsum":
        shapes = [dims(name) for name in node.input]
        sizes: dict[str, int] = {}
        for labels, shape in zip(read_equation(node, list(map(len, shapes))).operands, shapes, strict=True):
            for label, size in zip(labels, shape, strict=False):
                sizes[label] = max(size, sizes.get(label, 1))
        return math.prod(sizes.values())
    if node.op_type == "Attention":
        if node.domain not in STANDARD_DOMAINS:  # ONNX Runtime's own projects its input, then attends to it
            return math.prod(data) * (weight[-1] + 2 * data[-2])
        past = dims(node.input[4])[-2] if optional_input(node, 4) else 0
        return (math.prod(data) + math.prod(dims(node.output[0]))) * (weight[-2] + past)
    if node.op_type in RECURRENT_OPS:
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(dims(node.input[2])))
    if node.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(weight[1:])
    if node.op_type == "Conv":
        return math.prod(dims(node.output[0])) * math.prod(weight[1:])
    depth = weight[-1] if attribute(node, "transB", 0) or len(weight) == 1 else weight[-2]
    return math.prod(dims(node.output[0])) * depth
