"""Per-channel factors on what a matrix product reads, where no constant upstream can take them.

    LayerNormalization ──┬── Mul(1/f) ── Q/DQ ── MatMul(weight x f)
                         └── residual Add

The residual Add must see the norm's own output, and no factor crosses a GELU. So a Mul ends the pointwise run.
"""

import numpy as np

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import subgraphs
from pipeline.core.graph.operators import FUSES_A_MUL_OPS
from pipeline.core.plan import Plan


def matrix_readers(model: Model, tensor: str) -> list[Layer]:
    """Returns the layers that could take factors on the tensor's last axis back; none if it can have no Mul."""
    node, readers = model.producer.get(tensor), model.consumers(tensor)
    if node is None or node.op_type not in FUSES_A_MUL_OPS or tensor in model.output_names:
        return []
    if any(any(subgraphs(reader)) for reader in readers):
        return []
    layers = [Layer.of(model, reader) for reader in readers if reader.op_type == "MatMul"]
    return [layer for layer in layers if layer and layer.is_matrix and layer.data_axis == -1]


def apply_input_factors(editor: Editor, plan: Plan, tensor: str, factors: np.ndarray) -> bool:
    """Divides the tensor for its quantized layers, and returns whether it has any. Other readers get it undivided."""
    model = editor.model
    sinks = {layer.name: layer for layer in matrix_readers(model, tensor) if plan.nodes[layer.name].quantized}
    if not sinks:
        return False
    node, raw = model.producer[tensor], editor.unique_name(f"{tensor}_unscaled")
    editor.set_output(node.name, 0, raw)
    editor.add("Mul", f"{node.name}_rescale", [raw, editor.constant(f"{node.name}_factors", 1 / factors)], [tensor])
    for reader in model.consumers(tensor):
        if layer := sinks.get(reader.name):
            editor.set_constant(layer.name, layer.weight_port, layer.with_input_factors(layer.weight, factors))
            continue
        for port, name in enumerate(reader.input):
            if name == tensor:
                editor.set_input(reader.name, port, raw)
    return True
