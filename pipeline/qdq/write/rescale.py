"""Folding a plan's per-channel equalization factors into the weights."""

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import ADDITIVE_OPS, SCALING_OPS
from pipeline.core.plan import Plan, Rescaling
from pipeline.core.samples import Arrays
from pipeline.qdq.channels import apply_channel_factors, channel_regions
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.write.input_factors import apply_input_factors, matrix_readers
from pipeline.qdq.write.regions import Region, region_before


def rescaled(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """Returns the model with the plan's rescalings applied, which keeps its float function."""
    return rescaled_with_divisors(model, plan, fitted)[0]


def rescaled_with_divisors(model: Model, plan: Plan, fitted: Fitted) -> tuple[Model, Arrays]:
    """Also returns what each channel of each changed tensor is divided by."""
    divisors: Arrays = {}
    for step in (_equalized, _with_ranges, _with_input_factors):
        model = step(model, plan, fitted, divisors)
    return model, divisors


def _with_input_factors(model: Model, plan: Plan, fitted: Fitted, divisors: Arrays) -> Model:
    wanted = [rescaling for rescaling in plan.rescalings if rescaling.technique == "outliers"]
    if not wanted:
        return model
    editor = Editor(model)
    for rescaling in wanted:
        tensor = rescaling.tensors[0]
        if not matrix_readers(model, tensor):
            raise _misfit(rescaling)
        if apply_input_factors(editor, plan, tensor, fitted.factors(tensor)):
            divisors[tensor] = fitted.factors(tensor)
    return editor.finish()


def _with_ranges(model: Model, plan: Plan, fitted: Fitted, divisors: Arrays) -> Model:
    wanted = [rescaling for rescaling in plan.rescalings if rescaling.technique == "ranges"]
    if not wanted:
        return model
    editor, regions = Editor(model), {region.tensors[0]: region for region in channel_regions(model, plan)}
    for rescaling in wanted:
        region = regions.get(rescaling.tensors[0])
        if region is None or region.tensors != rescaling.tensors:
            raise _misfit(rescaling)
        if any(plan.nodes[layer.name].quantized for layer in region.sinks):
            factors = fitted.factors(region.tensors[0])
            apply_channel_factors(editor, region, factors)
            for tensor in region.tensors:
                divisors[tensor] = divisors.get(tensor, 1) * region.factors_of(tensor, factors)
    return editor.finish()


def _misfit(rescaling: Rescaling) -> InputError:
    return InputError(
        f"The plan's rescaling at {rescaling.nodes[0]!r} doesn't fit the model. Leave `rescalings` unedited."
    )


def _equalized(model: Model, plan: Plan, fitted: Fitted, divisors: Arrays) -> Model:
    """A layer that stays float keeps its own weights, and a Mul applies its factors."""
    editor = None
    for rescaling in (each for each in plan.rescalings if each.technique in ("equalization", "smoothquant")):
        layer = Layer.of(model, model.node[rescaling.nodes[0]]) if rescaling.nodes[0] in model.node else None
        region = None if layer is None else region_before(layer)
        if region is None or region.tensors != rescaling.tensors:
            raise _misfit(rescaling)
        if any(plan.nodes[node.name].quantized for node in (*region.sources, *region.pass_through, *region.sinks)):
            editor, factors = editor or Editor(model), fitted.factors(region.tensors[0])
            _Rescaler(editor, plan, region, factors).apply()
            divisors.update(dict.fromkeys(region.tensors, factors))
    return editor.finish() if editor else model


class _Rescaler:
    """Applies one region's factors."""

    def __init__(self, editor: Editor, plan: Plan, region: Region, factors: np.ndarray) -> None:
        self.editor, self.model, self.plan, self.region, self.factors = editor, editor.model, plan, region, factors

    def apply(self) -> None:
        """Divides the sources and the constants added in between by the factors, and multiplies the sinks."""
        for node in self.region.sources:
            self._source(node)
        for node in self.region.pass_through:
            if node.op_type in ADDITIVE_OPS:
                for port in self._constant_ports(node):
                    self._scale(node, port, 1 / self._factors_for(node.output[0]))
        for node in self.region.sinks:
            self._sink(node)

    def _source(self, node: NodeProto) -> None:
        layer, output = Layer.of(self.model, node), node.output[0]
        if layer and not self.plan.nodes[node.name].quantized:
            raw = self.editor.unique_name(f"{output}_unscaled")
            self.editor.set_output(node.name, 0, raw)
            self._multiply(node, raw, 1 / self._factors_for(output), [output])
        elif layer:
            shape = [-1 if axis == layer.weight_axis else 1 for axis in range(layer.weight.ndim)]
            self._scale(node, layer.weight_port, 1 / self.factors.reshape(shape))
            for port in self._constant_ports(node)[1:]:
                self._scale(node, port, 1 / self.factors)
        elif node.op_type in SCALING_OPS:
            factors = self._factors_for(output)
            self._scale(node, self._constant_ports(node)[-1], factors if node.op_type == "Div" else 1 / factors)
        else:
            for port in self._constant_ports(node)[:2]:
                self._scale(node, port, 1 / self.factors)

    def _sink(self, node: NodeProto) -> None:
        layer = Layer.of(self.model, node)
        assert layer is not None  # sinks are layers
        if self.plan.nodes[node.name].quantized:
            current = self.editor.weights[self.editor.input(node.name, layer.weight_port)]
            self.editor.set_constant(node.name, layer.weight_port, layer.with_input_factors(current, self.factors))
        else:
            restored = self._multiply(node, layer.data, self._factors_for(layer.data), [])
            self.editor.set_input(node.name, 1 - layer.weight_port, restored)

    def _multiply(self, node: NodeProto, tensor: str, factors: np.ndarray, outputs: list[str]) -> str:
        operand = self.editor.constant(f"{node.name}_factors", factors)
        return self.editor.add("Mul", f"{node.name}_rescale", [tensor, operand], outputs)

    def _scale(self, node: NodeProto, port: int, factors: np.ndarray) -> None:
        self.editor.set_constant(node.name, port, self.editor.weights[self.editor.input(node.name, port)] * factors)

    def _constant_ports(self, node: NodeProto) -> list[int]:
        return [port for port, name in enumerate(node.input) if name in self.model.weights]

    def _factors_for(self, tensor: str) -> np.ndarray:
        """Returns the factors, shaped to broadcast along the tensor's channel axis."""
        rank = len(self.model.specs[tensor].shape or ())
        return self.factors if self.region.axis == -1 else self.factors.reshape(1, -1, *[1] * (rank - 2))
