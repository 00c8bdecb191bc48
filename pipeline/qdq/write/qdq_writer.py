"""Rendering a plan as Q/DQ, in the form that TensorRT 8.6 to 11 all read: float weights behind a Q and a DQ,
rank-0 activation scales, explicit zero points and axes.
"""

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, optional_input
from pipeline.core.graph.operators import TYPE_RANGES, WEIGHTED_OPS
from pipeline.core.plan import Plan, Quantizer
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.grid import CODE_TYPES, Grid
from pipeline.qdq.offsets import per_im2col_row, subtract_offsets


def write_qdq(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """Returns the model with the plan's Q/DQ, and everything else in FP32. It must be prepared and rescaled first."""
    model, input_offsets = subtract_offsets(model, plan)
    writer = _Writer(model, plan, fitted, input_offsets)
    quantized = [node for node in model.nodes if node.name in plan.nodes and plan.nodes[node.name].quantized]
    for node in quantized:
        writer.quantize_outputs(node)
    for node in quantized:
        writer.quantize_inputs(node)
    return writer.editor.finish()


class _Writer:
    """Inserts Q/DQ pairs and fitted weights, with one pair for each tensor and quantizer."""

    def __init__(self, model: Model, plan: Plan, fitted: Fitted, input_offsets: dict[str, np.ndarray]) -> None:
        self.input_offsets = input_offsets
        self.model, self.plan, self.fitted, self.editor = model, plan, fitted, Editor(model)
        self.dequantized: dict[tuple[str, str], str] = {}  # (tensor, quantizer) -> the DQ's output
        self.parameters: dict[str, list[str]] = {}

    def quantize_outputs(self, node: NodeProto) -> None:
        """Adds Q/DQ on a node's outputs. The DQ takes the tensor's name, so every consumer reads quantized values."""
        for port, quantizer in self.plan.nodes[node.name].outputs.items():
            tensor, raw = node.output[port], self.editor.unique_name(f"{node.output[port]}_raw")
            self.editor.set_output(node.name, port, raw)
            self.dequantized[tensor, quantizer] = self._add_qdq(raw, quantizer, tensor)

    def quantize_inputs(self, node: NodeProto) -> None:
        """Adds Q/DQ on a node's inputs and weight, and corrects its bias."""
        entry, layer = self.plan.nodes[node.name], Layer.of(self.model, node)
        if node.op_type in WEIGHTED_OPS and not {0, 1} <= entry.inputs.keys():
            raise InputError(
                f"Node {node.name!r} has no quantizers in the plan, so it cannot be {entry.precision}. Set it back."
            )
        for port, quantizer in sorted(entry.inputs.items()):
            if layer and port == layer.weight_port:
                result = self._weight(layer, quantizer)
            else:
                key = (node.input[port], quantizer)
                if key not in self.dequantized:
                    self.dequantized[key] = self._add_qdq(*key)
                result = self.dequantized[key]
            self.editor.set_input(node.name, port, result)
        if layer:
            self._bias(layer)

    def _weight(self, layer: Layer, name: str) -> str:
        quantizer, tensor = self._validated_quantizer(name), layer.node.input[layer.weight_port]
        scale_count = 1 if quantizer.axis is None else layer.weight.shape[layer.weight_axis]
        if quantizer.axis not in (None, layer.weight_axis) or np.size(quantizer.scale or 0) != scale_count:
            raise InputError(
                f"Quantizer {name!r} needs one scale and no axis, or one for each channel on axis {layer.weight_axis}."
            )
        if (tensor, name) not in self.dequantized:
            weight = self.fitted.weight(layer.name, quantizer.scheme.dtype)
            if weight is None and _is_narrow(quantizer):
                weight = Grid.of(quantizer, layer.weight.ndim).rounded(layer.weight)
            own = self.editor.set_constant(layer.name, layer.weight_port, layer.weight if weight is None else weight)
            self.dequantized[tensor, name] = self._add_qdq(own, name)
        return self.dequantized[tensor, name]

    def _bias(self, layer: Layer) -> None:
        if layer.bias_port is None:
            return
        node, port = layer.bias_port
        tensor, shift = optional_input(node, port), self.fitted.bias_shift(layer.name)
        if layer.name in self.input_offsets:
            shift = (0 if shift is None else shift) + self._offset_correction(layer)
        bias = self.model.weights.get(tensor)
        if shift is not None:
            bias = (0 if bias is None else bias) + shift / np.float32(attribute(node, "beta", 1.0))
            self.editor.set_constant(node.name, port, bias)
        if self.plan.target.bias_bits and bias is not None and port == 2:
            self._integer_bias(layer, bias, self.plan.target.bias_bits)

    def _offset_correction(self, layer: Layer) -> np.ndarray:
        """Returns what the input's offset takes from each output channel.

        It uses the quantized weights, or their rounding error would be multiplied by the offset.
        """
        quantizer = self.plan.quantizers[self.plan.nodes[layer.name].inputs[layer.weight_port]]
        fitted = self.fitted.weight(layer.name, quantizer.scheme.dtype)
        rounded = Grid.of(quantizer, layer.weight.ndim).rounded(layer.weight if fitted is None else fitted)
        correction = layer.matrix(rounded).astype(np.float64) @ per_im2col_row(layer, self.input_offsets[layer.name])
        return (correction.reshape(-1) * attribute(layer.node, "alpha", 1.0)).astype(np.float32)

    def _integer_bias(self, layer: Layer, bias: np.ndarray, bits: int) -> None:
        """Writes the bias as INT32 behind a DQ. Its scale is the accumulator's: the input's times the weight's."""
        data, weight = (self._validated_quantizer(self.plan.nodes[layer.name].inputs[port]).scale for port in (0, 1))
        scale = np.maximum(np.asarray(data, np.float32) * np.asarray(weight, np.float32), np.finfo(np.float32).tiny)
        if bias.ndim != 1 or scale.size not in (1, bias.size):
            return
        codes = np.rint(bias.astype(np.float64) / scale).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(np.int32)
        parts = {"codes": codes, "scale": scale, "zero_point": np.zeros(scale.shape, np.int32)}
        inputs = [self.editor.constant(f"{layer.name}_bias_{part}", values) for part, values in parts.items()]
        axis = {"axis": 0} if scale.ndim else {}
        dequantized = self.editor.add("DequantizeLinear", f"{layer.name}_bias_DequantizeLinear", inputs, (), **axis)
        self.editor.set_input(layer.name, 2, dequantized)

    def _add_qdq(self, tensor: str, name: str, output: str = "") -> str:
        """Adds a Q and a DQ of the named quantizer on the tensor, and returns the DQ's output."""
        quantizer = self._validated_quantizer(name)
        grid, stem = Grid.of(quantizer, (quantizer.axis or 0) + 1), output or tensor
        if name not in self.parameters:
            shape = () if quantizer.axis is None else (-1,)
            zero = grid.zero.reshape(shape).astype(CODE_TYPES[quantizer.scheme.dtype])
            self.parameters[name] = [
                self.editor.constant(f"{stem}_scale", grid.scale.reshape(shape)),
                self.editor.constant(f"{stem}_zero_point", zero),
            ]
        if quantizer.kind == "activation" and _is_narrow(quantizer):
            limits = [self.editor.constant(f"{stem}_limit", np.float32(end)) for end in grid.ends]
            tensor = self.editor.add("Clip", f"{stem}_Clip", [tensor, *limits])
        axis = {} if quantizer.axis is None else {"axis": quantizer.axis}
        codes = self.editor.add(
            "QuantizeLinear", f"{stem}_QuantizeLinear", [tensor, *self.parameters[name]], (), **axis
        )
        outputs = [output] if output else []
        return self.editor.add(
            "DequantizeLinear", f"{stem}_DequantizeLinear", [codes, *self.parameters[name]], outputs, **axis
        )

    def _validated_quantizer(self, name: str) -> Quantizer:
        """Returns the named quantizer, after validating its scale and zero point."""
        quantizer = self.plan.quantizers[name]
        with np.errstate(over="ignore"):
            scale = np.asarray(0 if quantizer.scale is None else quantizer.scale, np.float32)
        if not (np.isfinite(scale) & (scale > 0)).all() or (quantizer.kind == "activation" and scale.ndim):
            raise InputError(
                f"Quantizer {name!r} needs a finite, positive scale (one only, on an activation). Correct the plan."
            )
        zero = np.asarray(quantizer.zero_point)
        if zero.size not in (1, scale.size) or (zero.any() and quantizer.scheme.symmetric):
            raise InputError(
                f"Quantizer {name!r} needs a zero point for each scale, all 0 if symmetric. Correct the plan."
            )
        return quantizer


def _is_narrow(quantizer: Quantizer) -> bool:
    """Whether the scheme uses less than its type's range. QuantizeLinear alone does not enforce such a range."""
    return (quantizer.scheme.qmin, quantizer.scheme.qmax) != TYPE_RANGES[quantizer.scheme.dtype]
