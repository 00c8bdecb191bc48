"""Running our quantized layers on ONNX Runtime's integer GEMM, for trials. The gate runs the file as it is.

    x ── Q ── DQ ──┬── Conv         x ── Transpose ── Q ── im2col ──┬── MatMulIntegerToFloat ── Transpose
    w ── Q ── DQ ──┘                                   w's codes ───┘

It is what an engine computes: products of codes, summed in INT32 and then scaled. It is quicker than float, and needs
no float copy of the weights. ONNX Runtime cancels the Transposes between layers.
"""

from functools import cache

import numpy as np
from onnx import NodeProto, TensorProto, helper

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, optional_input
from pipeline.core.graph.operators import DQ, MATRIX_OPS, Q
from pipeline.core.memory import release_mapped_pages
from pipeline.core.runtime.runner import OnnxRunner

GEMM, DOMAIN = "MatMulIntegerToFloat", "com.microsoft"
UNSIGNED_ZERO = 128  # the GEMM takes activations as UINT8
FEWEST_CHANNELS = 5  # measured: im2col of an image copies so few bytes at a time that a float Conv is quicker
END = np.iinfo(np.int64).max


def with_integer_arithmetic(model: Model) -> Model:
    """Returns a model for simulation on a CPU. Tensors outside the quantized layers keep their names."""
    layers = [layer for node in model.nodes if (layer := _quantized_layer(model, node))]
    if not layers:
        return model
    rewriter = _Rewriter(model)
    for layer in layers:
        rewriter.rewrite(layer)
    rewritten = rewriter.editor.finish()
    if all(entry.domain != DOMAIN for entry in rewritten.proto.opset_import):
        rewritten.proto.opset_import.add(domain=DOMAIN, version=1)
    return rewritten


@cache
def signed_weights_are_exact() -> bool:
    """Whether this CPU multiplies UINT8 by INT8 exactly. An x86 without VNNI saturates the sum of each pair."""
    node = helper.make_node("MatMulInteger", ["x", "w"], ["y"], "product")
    ends = [helper.make_tensor_value_info(*end, None) for end in (("x", TensorProto.UINT8), ("y", TensorProto.INT32))]
    graph = helper.make_graph([node], "probe", ends[:1], ends[1:])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    runner = OnnxRunner(Model(proto, {"w": np.full((32, 32), 127, np.int8)}))
    return bool((runner.infer({"x": np.full((32, 32), 255, np.uint8)})["y"] == 32 * 127 * 255).all())


def _int8_quantizer(model: Model, tensor: str) -> NodeProto | None:
    """Returns the Q of the symmetric INT8 Q/DQ pair with FP32 scales that gives this tensor."""
    dequantize = model.producer.get(tensor)
    quantize = model.producer.get(dequantize.input[0]) if dequantize and dequantize.op_type == DQ else None
    if quantize is None or quantize.op_type != Q:
        return None
    scale, zero = (model.weights.get(optional_input(quantize, port)) for port in (1, 2))
    if scale is None or zero is None or scale.dtype != np.float32 or zero.dtype != np.int8 or zero.any():
        return None
    return quantize


def _quantized_layer(model: Model, node: NodeProto) -> Layer | None:
    """Returns the node as a layer over its float weight, if one integer GEMM computes it."""
    if node.op_type not in MATRIX_OPS:
        return None
    data, weight = (_int8_quantizer(model, name) for name in node.input[:2])
    if data is None or weight is None or data.input[0] in model.weights or weight.input[0] not in model.weights:
        return None
    array, bias = model.weights[weight.input[0]], optional_input(node, 2)
    layer = Layer(Model(model.proto, {node.input[1]: array}), node, 1)
    if bias and (bias not in model.weights or model.weights[bias].shape != (array.shape[layer.weight_axis],)):
        return None
    if node.op_type == "Conv":  # without VNNI, im2col costs more than the integers save
        is_plain = array.ndim == 4 and layer.groups == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        is_worth_it = is_plain and array.shape[1] >= FEWEST_CHANNELS
        return layer if is_worth_it and signed_weights_are_exact() else None
    is_plain = attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1 and not attribute(node, "transA", 0)
    return layer if is_plain and array.ndim == 2 else None


class _Rewriter:
    def __init__(self, model: Model) -> None:
        self.model, self.editor = model, Editor(model)
        self.zero = self.editor.constant("unsigned_zero", np.uint8(UNSIGNED_ZERO))
        self.codes: dict[tuple[str, bool], str] = {}
        self.indices: dict[tuple[int, ...], str] = {}

    def rewrite(self, layer: Layer) -> None:
        editor, node, is_conv = self.editor, layer.node, layer.node.op_type == "Conv"
        data, weight = (self.model.producer[self.model.producer[name].input[0]] for name in node.input[:2])
        rows = self._im2col(layer, self._data_codes(data, True)) if is_conv else self._data_codes(data, False)
        codes, weight_zero = self._weight_codes(layer, self.model.weights[weight.input[1]])
        inputs = [rows, codes, data.input[1], weight.input[1], self.zero, weight_zero, optional_input(node, 2)]
        result = editor.replace(node.name, GEMM, inputs)
        editor.nodes[node.name].domain = DOMAIN
        if is_conv:
            editor.add("Transpose", f"{node.name}_nchw", [result], node.output, perm=[0, 3, 1, 2])
        else:
            editor.rename_output(result, node.output[0])

    def _data_codes(self, quantize: NodeProto, channels_last: bool) -> str:
        if (key := (quantize.name, channels_last)) not in self.codes:
            tensor, scale = quantize.input[:2]
            if channels_last:
                tensor = self.editor.add("Transpose", f"{quantize.name}_nhwc", [tensor], perm=[0, 2, 3, 1])
            self.codes[key] = self.editor.add(Q, f"{quantize.name}_unsigned", [tensor, scale, self.zero])
        return self.codes[key]

    def _weight_codes(self, layer: Layer, scale: np.ndarray) -> tuple[str, str]:
        """Returns the codes as [depth, output channel], with a Conv's input channels innermost, and their zero."""
        weight = layer.weight.transpose(2, 3, 1, 0) if layer.weight.ndim == 4 else layer.matrix()[0].T
        codes = np.rint(weight / scale).clip(-128, 127).astype(np.int8, order="C").reshape(layer.depth, -1)
        release_mapped_pages()
        if signed_weights_are_exact():
            return self.editor.constant(f"{layer.name}_codes", codes), ""
        unsigned = self.editor.constant(f"{layer.name}_codes", codes.view(np.uint8) ^ np.uint8(UNSIGNED_ZERO))
        return unsigned, self.editor.constant(f"{layer.name}_zero", np.full(scale.shape, UNSIGNED_ZERO, np.uint8))

    def _im2col(self, layer: Layer, codes: str) -> str:
        """Returns [batch, height, width, depth]: a shifted view of the codes for each element of the kernel."""
        node, kernel = layer.node, layer.weight.shape[2:]
        strides, dilations = (attribute(node, name, [1, 1]) for name in ("strides", "dilations"))
        top, left, bottom, right = pads = attribute(node, "pads", [0] * 4)
        if any(pads):
            amounts = self._ints(0, top, left, 0, 0, bottom, right, 0)
            codes = self.editor.add("Pad", f"{node.name}_pad", [codes, amounts, self.zero])
        for axis in (1, 0):  # width first, so that height then copies long runs
            size, stride, dilation = kernel[axis], strides[axis], dilations[axis]
            bounds = [(at * dilation, (at + 1 - size) * dilation or END, axis + 1, stride) for at in range(size)]
            if size > 1 or stride > 1:
                views = [
                    self.editor.add("Slice", f"{node.name}_view", [codes, *map(self._ints, each)]) for each in bounds
                ]
                codes = self.editor.add("Concat", f"{node.name}_im2col", views, axis=3)
        return codes

    def _ints(self, *values: int) -> str:
        if values not in self.indices:
            self.indices[values] = self.editor.constant("indices", np.array(values, np.int64))
        return self.indices[values]
