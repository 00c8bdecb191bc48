"""Removing Q/DQ pairs from a graph, while keeping its interface and any ReLU that a pair implied."""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import NodeProto, helper

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, captured, subgraphs
from pipeline.core.graph.operators import (
    CONVERSION_OPS,
    DQ,
    NON_NEGATIVE_OPS,
    SIGN_KEEPING_OPS,
    Q,
    data_inputs,
)
from pipeline.core.graph.qdq_reader import QdqReader
from pipeline.core.graph.traversal import derived_only_from


class Clamps:
    """Finds Qs that imply a ReLU or ReLU6: tools often delete one before a Q whose range starts at zero."""

    def __init__(self, qdq: QdqReader) -> None:
        self._scope = qdq
        self._non_negative = derived_only_from(qdq.nodes, starts=self._is_never_negative, edges=_sign_keeping_inputs)

    def ceiling(self, quantize: NodeProto) -> float | None:
        """Returns the top of the range of a Q that cuts off negative values; None for any other."""
        return None if quantize.input[0] in self._non_negative else self._ceiling(quantize)

    def restore(self, editor: Editor, quantize: NodeProto, source: str, outputs: Collection[str] = ()) -> str:
        """Returns `source`, clamped as the Q clamped it."""
        ceiling = self.ceiling(quantize)
        if ceiling is None:
            return source
        name = f"{quantize.name}_clamp"
        if self._scope.opset < 11:
            return editor.add("Clip", name, [source], [*outputs], min=0.0, max=ceiling)
        dtype = self._scope.spec(quantize.input[0]).dtype or np.dtype(np.float32)
        limits = [editor.constant(f"{name}_limit", np.array(limit, dtype)) for limit in (0, ceiling)]
        return editor.add("Clip", name, [source, *limits], [*outputs])

    def _ceiling(self, quantize: NodeProto) -> float | None:
        params = self._scope.parameters(quantize)
        if params.scales.size != 1 or params.zeros.size != 1:
            return None
        lowest, highest = params.real_range()
        return float(highest[0]) if lowest[0] == 0 else None

    def _is_never_negative(self, node: NodeProto) -> bool:
        if node.op_type in NON_NEGATIVE_OPS or (node.op_type == Q and self._ceiling(node) is not None):
            return True
        if node.op_type == "Clip":
            floor = self._scope.value(node.input[1]) if len(node.input) > 1 else attribute(node, "min")
            return floor is not None and bool(np.all(floor >= 0))
        return False


def _sign_keeping_inputs(node: NodeProto) -> list[str]:
    return data_inputs(node) if node.op_type in SIGN_KEEPING_OPS else []


def bypass(editor: Editor, qdq: QdqReader, quantizers: Iterable[NodeProto]) -> dict[str, str]:
    """Removes the pairs that start at these Qs. Returns the new name of each tensor that lost its own."""
    model, clamps = editor.model, Clamps(qdq)
    members: set[str] = set()
    for quantize in quantizers:
        members.update(node.name for node in qdq.pair_nodes(quantize))
    renamed: dict[str, str] = {}
    for node in model.nodes_of(*CONVERSION_OPS):
        if node.name not in members:
            continue
        source = renamed.get(node.input[0], node.input[0])
        editor.remove(node.name)
        if node.op_type == Q:
            source = clamps.restore(editor, node, source)
        elif node.op_type == DQ:
            source = _in_type_of(editor, qdq, node, source)
        renamed[node.output[0]] = source
    return _rewire(editor, renamed)


def _in_type_of(editor: Editor, qdq: QdqReader, dequantize: NodeProto, source: str) -> str:
    """Returns `source` in the DQ's output type, with a Cast if the pair converted between float types."""
    quantize = qdq.quantizer_of(dequantize)
    before, after = qdq.spec(quantize.input[0] if quantize else "").dtype, qdq.spec(dequantize.output[0]).dtype
    if before is None or after is None or before == after:
        return source
    return editor.add("Cast", f"{dequantize.name}_cast", [source], to=helper.np_dtype_to_tensor_dtype(after))


def _rewire(editor: Editor, renamed: dict[str, str]) -> dict[str, str]:
    """Connects consumers to the renamed tensors, and returns the final names.

    Graph outputs and tensors that subgraphs capture keep their names: their new producers take them over.
    """
    pinned = _pinned(editor.model)
    produced: set[str] = set()
    for node in editor.nodes.values():
        produced.update(tensor.name for tensor in node.outputs)
    taken_over: dict[str, str] = {}
    for name, source in renamed.items():
        if name in pinned and source in produced and source not in pinned and source not in taken_over:
            taken_over[source] = name
        elif name in pinned:
            editor.add("Identity", f"{name}_identity", [source], [name])
    final = {name: taken_over.get(source, source) for name, source in renamed.items()} | taken_over
    for name, node in editor.nodes.items():
        for index, tensor in enumerate(list(node.inputs)):
            if tensor.name in final:
                editor.set_input(name, index, final[tensor.name])
        for index, tensor in enumerate(list(node.outputs)):
            if tensor.name in taken_over:
                editor.set_output(name, index, taken_over[tensor.name])
    return final


def _pinned(model: Model) -> set[str]:
    """Returns the tensors whose names must stay: graph outputs, and those that subgraphs capture."""
    pinned = set(model.output_names)
    for node in model.nodes:
        for graph in subgraphs(node):
            pinned.update(captured(graph))
    return pinned
