"""Writing a Conv's weight under one scale. TensorRT-RTX then writes FP16 from that Conv, and otherwise FP32.

x ── Q/DQ ───────────────── Conv ── Mul(scales / common) ── Add(bias)      The codes are the same. The Mul and
codes x common ── Q/DQ ──────┘                                             the Add join the kernel behind the Conv.
"""

import math

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import optional_input
from pipeline.core.plan import Plan
from pipeline.qdq.grid import Grid
from pipeline.qdq.write.to_fp16 import FP16_MAX, FP16_TINY


def factor_weight_scales(plan: Plan) -> None:
    """Marks the per-channel quantizers that one Conv alone uses."""
    for name, users in plan.quantizer_users().items():
        quantizer = plan.quantizers[name]
        if quantizer.kind == "weight" and quantizer.axis is not None and len(users) == 1:
            quantizer.factored = plan.nodes[users[0]].op == "Conv"


def with_one_scale(written: Model, plan: Plan) -> Model:
    """Returns the Q/DQ model, still in FP32, with the plan's factored weights."""
    convs = []
    for name, entry in plan.nodes.items():
        weight = plan.quantizers.get(entry.inputs.get(1, ""))
        if entry.quantized and not entry.wide and weight and weight.factored and weight.axis is not None:
            convs.append(written.node[name])
    if not convs:
        return written
    editor = Editor(written)
    for conv in convs:
        _factor(editor, conv, plan)
    return editor.finish()


def _factor(editor: Editor, conv: NodeProto, plan: Plan) -> None:
    model, ports = editor.model, plan.nodes[conv.name].inputs
    dequantize = model.producer[conv.input[1]]
    quantize = model.producer[dequantize.input[0]]
    weight = model.weights[quantize.input[0]]
    grid = Grid.of(plan.quantizers[ports[1]], weight.ndim)
    codes = grid.codes(weight.astype(np.float16).astype(np.float32))  # as the FP16 graph would round them
    # A power of two, which keeps the codes exact, and so small that no input can make the sum overflow.
    largest_input = -float(Grid.of(plan.quantizers[ports[0]]).ends[0])
    largest_sum = largest_input * max(float(np.abs(codes).reshape(len(codes), -1).sum(1).max()), 1)
    common = min(2.0 ** math.floor(math.log2(FP16_MAX / largest_sum)), 1.0)
    bias = optional_input(conv, 2)
    if common < FP16_TINY or grid.scale.max() / common > FP16_MAX or (bias and bias not in model.weights):
        return
    editor.set_constant(quantize.name, 0, codes * np.float32(common))
    scale = editor.constant(f"{conv.name}_common_scale", np.float32(common))
    zero = editor.constant(f"{conv.name}_zero_point", np.zeros((), model.weights[quantize.input[2]].dtype))
    for node in (quantize, dequantize):
        editor.set_input(node.name, 1, scale)
        editor.set_input(node.name, 2, zero)
        del editor.nodes[node.name].attrs["axis"]
    shape = (1, -1, *[1] * (weight.ndim - 2))
    result = editor.unique_name(f"{conv.output[0]}_unscaled")
    editor.set_output(conv.name, 0, result)
    factors = editor.constant(f"{conv.name}_factors", grid.scale.reshape(shape) / np.float32(common))
    result = editor.add("Mul", f"{conv.name}_rescale", [result, factors])
    if bias:
        del editor.nodes[conv.name].inputs[2]
        bias = editor.constant(f"{conv.name}_bias", model.weights[bias].reshape(shape))
        result = editor.add("Add", f"{conv.name}_bias_Add", [result, bias])
    editor.rename_output(result, conv.output[0])
