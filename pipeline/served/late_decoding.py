"""Picking a few anchors as early in a detector's head as the arithmetic allows, so that only those are decoded.

    logits ── Softmax ── Conv ── Add(grid) ── Mul(stride) ── Gather(best)       8,400 anchors throughout
    logits ── Gather(best) ── Softmax ── Conv ── Add(Gather(grid)) ── Mul(...)  the same values

A node is copied where it treats each anchor alone. The original goes once nothing reads it.
"""

import math

from onnx import NodeProto

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import DQ, POINTWISE_OPS
from pipeline.core.graph.traversal import downstream, value_reads

COPY_SUFFIX = "/picked"


class AnchorPicker:
    """Gives any tensor of the model at the anchors `indices`, which are [N, count]. The builder's specs are static.

    Without `late` it only gathers from the tensor itself.
    """

    def __init__(self, nodes: GraphBuilder, indices: str, count: int, late: bool = True) -> None:
        self.nodes, self.model, self.indices, self.count, self.late = nodes, nodes.model, indices, count, late
        inputs = [spec.name for spec in self.model.inputs]
        self._per_image = {*inputs, *downstream(self.model.nodes, inputs, edges=value_reads)}
        self._picked: dict[tuple[str, int], str] = {}

    def pick(self, tensor: str, axis: int) -> str:
        """Returns the tensor with only the picked anchors along `axis`."""
        if (tensor, axis) not in self._picked:
            node = self.model.producer.get(tensor)
            inputs = self._picked_inputs(node, axis) if self.late and node and tensor in self._per_image else None
            if node and inputs:
                self._copy(node, inputs, axis)
            else:
                self._picked[tensor, axis] = self._gathered(tensor, axis, len(self._shape(tensor)))
        return self._picked[tensor, axis]

    def _picked_inputs(self, node: NodeProto, axis: int) -> list[str] | None:
        """Returns the inputs of the node's copy, or None if the node mixes anchors or images."""
        tensors = [name for name in (*node.input, *node.output) if name]
        if node.domain not in STANDARD_DOMAINS or any(self.nodes.specs[name].static_shape is None for name in tensors):
            return None
        first, *others = node.input
        shape = self._shape(node.output[0])
        if node.op_type in POINTWISE_OPS:
            return self._broadcast_inputs(node, axis, len(shape))
        if node.op_type == "Transpose":
            order = attribute(node, "perm", range(len(shape))[::-1])
            return [self.pick(first, order[axis])] if order[0] == 0 else None
        if node.op_type == "Reshape":
            return self._reshape_inputs(first, shape, axis)
        if node.op_type == "Conv":
            return [self.pick(first, axis), *others] if axis > 1 and self._is_pointwise_conv(node) else None
        touched = self._axes(node, len(shape))
        if touched is None or not touched.isdisjoint((0, axis)):
            return None
        if node.op_type == "Concat":
            return [self.pick(name, axis) for name in node.input]
        return [self.pick(first, axis), *others]

    def _axes(self, node: NodeProto, rank: int) -> set[int] | None:
        """Returns the axes along which a node works, or None for an operator that is not known to have such."""
        if node.op_type in ("Concat", "Split"):
            return {attribute(node, "axis", 0) % rank}
        if node.op_type == "Softmax":
            return {attribute(node, "axis", -1) % rank}
        if node.op_type == "Slice" and (axes := optional_input(node, 3)) in self.model.weights:
            return {axis % rank for axis in self.model.weights[str(axes)].tolist()}
        return None

    def _is_pointwise_conv(self, conv: NodeProto) -> bool:
        source = self.model.producer.get(conv.input[0])
        if source and source.op_type == DQ:  # a Gather behind DQ would put the Conv in float
            return False
        keeps_size = self._shape(conv.input[0])[2:] == self._shape(conv.output[0])[2:]
        return keeps_size and math.prod(self._shape(conv.input[1])[2:]) == 1 and not any(attribute(conv, "pads", ()))

    def _broadcast_inputs(self, node: NodeProto, axis: int, rank: int) -> list[str] | None:
        if any(name in self._per_image and len(self._shape(name)) != rank for name in node.input):
            return None
        inputs = []
        for name in node.input:
            shape = self._shape(name) if name else ()
            own_axis = axis - rank + len(shape)
            if own_axis < 0 or shape[own_axis] == 1:
                inputs.append(name)
            elif len(shape) == rank:
                inputs.append(self.pick(name, axis))
            else:
                inputs.append(self._gathered(name, axis, rank))
        return inputs

    def _reshape_inputs(self, source: str, shape: tuple[int, ...], axis: int) -> list[str] | None:
        before = self._shape(source)
        for own_axis in range(1, len(before)):
            is_same_place = math.prod(before[:own_axis]) == math.prod(shape[:axis])
            if is_same_place and before[own_axis] == shape[axis] and before[0] == shape[0]:
                target = [-1, *shape[1:axis], self.count, *shape[axis + 1 :]]
                return [self.pick(source, own_axis), self.nodes.integers(target)]
        return None

    def _copy(self, node: NodeProto, inputs: list[str], axis: int) -> None:
        editor = self.nodes.editor
        outputs = [editor.unique_name(name + COPY_SUFFIX) for name in node.output]
        editor.add(node.op_type, node.name + COPY_SUFFIX, inputs, outputs, **editor.nodes[node.name].attrs)
        for name, copy in zip(node.output, outputs, strict=True):
            self._picked[name, axis] = copy

    def _gathered(self, tensor: str, axis: int, rank: int) -> str:
        """Gathers the anchors. `axis` counts in `rank` axes, to which a constant is broadcast."""
        nodes, shape = self.nodes, self._shape(tensor)
        if len(shape) == rank and (tensor in self._per_image or shape[0] > 1):
            spread = nodes.reshaped(self.indices, [-1, *(self.count if at == axis else 1 for at in range(1, rank))])
            repeats = [1 if at in (0, axis) else size for at, size in enumerate(shape)]
            return nodes.add("GatherElements", tensor, nodes.add("Tile", spread, nodes.integers(repeats)), axis=axis)
        if len(shape) == rank:  # such as a grid, which is the same for each image
            tensor = nodes.add("Gather", tensor, nodes.integers(0))
        elif len(shape) < rank - 1:
            tensor = nodes.unsqueezed(tensor, *range(rank - 1 - len(shape)))
        gathered = nodes.add("Gather", tensor, self.indices, axis=axis - 1)
        return nodes.add("Transpose", gathered, perm=[axis - 1, *range(axis - 1), *range(axis, rank)])

    def _shape(self, tensor: str) -> tuple[int, ...]:
        return self.nodes.specs[tensor].static_shape or ()
