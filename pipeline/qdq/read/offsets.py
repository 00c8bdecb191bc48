"""Finding, in a written model, the nodes that `qdq/offsets.py` inserted, so that its tensors compare with float's."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.layer import channel_count
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.graph.traversal import downstream
from pipeline.qdq.attention import added_moves


class InsertedOffsets:
    """The Subs that start an offset, the Pads that carry it to a Conv, and the Adds that restore the values."""

    def __init__(self, quantized: Model, float_model: Model) -> None:
        self._quantized, self._float_model = quantized, float_model
        subs = {node.name for node in quantized.nodes if self._is_offset_sub(node)}
        self._shifted = downstream(quantized.nodes, starts=lambda node: node.name in subs, edges=self._carried_inputs)
        # Attention's Pads and Transposes are exact too, and their tensors go by the name of their input.
        self.nodes = subs | added_moves(quantized, float_model)
        for node in quantized.nodes:
            if (self._is_new(node, "Add") or self._is_new(node, "Pad")) and node.input[0] in self._shifted:
                self.nodes.add(node.name)

    def original_name(self, tensor: str) -> str:
        """Returns the float model's name for a tensor that carries an offset, or else the tensor's own."""
        node = self._quantized.producer.get(tensor)
        while node is not None and node.name in self.nodes and node.op_type != "Add":
            tensor = node.input[0]
            node = self._quantized.producer.get(tensor)
        if node is None or node.name not in self._float_model.node:
            return tensor
        renamed = dict(zip(node.output, self._float_model.node[node.name].output, strict=False))
        return renamed.get(tensor, tensor)

    def awaits_bias(self, tensor: str) -> bool:
        """Returns whether the tensor is the product of a MatMul whose input has an offset, which its bias undoes."""
        node = self._quantized.producer.get(tensor)
        return node is not None and node.op_type == "MatMul" and node.input[0] in self._shifted

    def amount(self, tensor: str, rank: int) -> np.ndarray:
        """Returns what has been subtracted from the tensor: one number, or one for each channel after a Concat."""
        node = self._quantized.producer.get(tensor)
        if node is None or tensor not in self._shifted:
            return np.zeros(())
        if node.op_type == "Concat":
            widths = [channel_count(self._quantized, name) for name in node.input]
            if not all(widths):
                return np.zeros(())
            parts = [np.resize(self.amount(name, rank), width) for name, width in zip(node.input, widths, strict=True)]
            return np.concatenate(parts).reshape(-1, *[1] * (rank - 2))
        amount = np.zeros(())
        for name in node.input:
            if name in self._shifted:
                amount = self.amount(name, rank)
                break
        if self._is_offset_sub(node):
            return amount + self._quantized.weights[node.input[1]]
        return amount

    def _is_new(self, node: NodeProto, op: str) -> bool:
        """Whether the node applies `op` to a tensor and a constant, and the float model lacks it."""
        is_new = node.op_type == op and node.name not in self._float_model.node
        return is_new and node.input[1] in self._quantized.weights

    def _is_offset_sub(self, node: NodeProto) -> bool:
        if not self._is_new(node, "Sub") or node.output[0] in self._float_model.producer:
            return False
        return self._quantized.weights[node.input[1]].ndim == 0

    def _carried_inputs(self, node: NodeProto) -> Sequence[str]:
        """Returns the inputs whose offset passes to the output. It ends at a layer, or at a float model's tensor."""
        ends = node.op_type in WEIGHTED_OPS or node.output[0] in self._float_model.producer
        return () if ends else list(node.input)
