"""Making ONNX Runtime round an FP16 graph wherever an engine could.

Its CPU provider computes most FP16 operators in FP32, and drops the Casts between two of them. That overestimates
accuracy. Here each operator computes in FP32, and its result goes through FP16 by Casts that ONNX Runtime keeps.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, subgraphs
from pipeline.core.graph.operators import COPYING_OPS, EPILOGUE_OPS, LOSSLESS_OPS, Q

TYPED_ATTRIBUTES = {"to", "dtype", "output_dtype", "precision", "value"}  # they tie a node to its types


def with_fp16_rounding(model: Model, before_quantizers: bool = True) -> Model:
    """Returns a model for simulation, in which every FP16 result is rounded. Tensors keep their names and types.

    Without `before_quantizers`, results on their way into a Q are not. That is a third quicker, and Q's own step is
    at least 16 times as coarse.
    """
    if not any(spec.dtype == np.float16 for spec in model.specs.values()):
        return model
    editor = Editor(model)
    widened: dict[str, str] = {}
    unrounded_tensors = set() if before_quantizers else _bound_for_quantizers(model)

    def is_half(tensor: str) -> bool:
        return bool(tensor) and model.specs[tensor].dtype == np.float16

    def in_fp32(tensor: str) -> str:
        if tensor not in widened and tensor in model.weights:
            widened[tensor] = editor.constant(f"{tensor}_wide", model.weights[tensor].astype(np.float32))
        elif tensor not in widened:
            widened[tensor] = editor.add("Cast", f"{tensor}_widen", [tensor], to=TensorProto.FLOAT)
        return widened[tensor]

    for node in model.nodes:
        if not any(map(is_half, node.input)) or not _can_widen(model, node):
            continue
        for port, tensor in enumerate(node.input):
            if is_half(tensor):
                editor.set_input(node.name, port, in_fp32(tensor))
        for port, tensor in enumerate(node.output):
            if is_half(tensor):
                unrounded = editor.unique_name(f"{tensor}_unrounded")
                editor.set_output(node.name, port, unrounded)
                editor.add("Cast", f"{tensor}_round", [unrounded], [tensor], to=TensorProto.FLOAT16)
                if node.op_type in LOSSLESS_OPS or tensor in unrounded_tensors:
                    widened[tensor] = unrounded
    return editor.finish()


def _bound_for_quantizers(model: Model) -> set[str]:
    """Returns the tensors from which every path leads to a Q, through nothing but activations and copies."""
    found: set[str] = set()

    def leads_there(reader: NodeProto) -> bool:
        if reader.op_type in (*EPILOGUE_OPS, *COPYING_OPS, "Resize"):
            return found.issuperset(reader.output)
        return reader.op_type == Q

    for node in reversed(model.nodes):
        for tensor in node.output:
            if tensor not in model.output_names and all(map(leads_there, model.consumers(tensor))):
                found.add(tensor)
    return found


def _can_widen(model: Model, node: NodeProto) -> bool:
    is_plain = node.domain in STANDARD_DOMAINS and node.op_type != "CastLike" and not any(subgraphs(node))
    is_known = all(model.specs[name].dtype is not None for name in (*node.input, *node.output) if name)
    return is_plain and is_known and TYPED_ATTRIBUTES.isdisjoint(each.name for each in node.attribute)
