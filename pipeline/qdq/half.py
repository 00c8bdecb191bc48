"""Running the unquantized remainder in FP16, behind the model's own input and output types."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from pipeline.core.cost import RECURRENT_OPS
from pipeline.core.editor import Editor
from pipeline.core.model import Model
from pipeline.core.nodes import reads, subgraphs
from pipeline.core.plan import WEIGHTED_OPS, NodePlan, Plan
from pipeline.core.runner import is_plugin
from pipeline.qdq.opset import HALF_AND_FP8_OPSET, raise_opset
from pipeline.qdq.tail import LAYOUT_OPS, QDQ_OPS, SHAPE_OPS

HALF_MAX = float(np.finfo(np.float16).max)
HALF_TINY = float(np.finfo(np.float16).tiny)
HEADROOM = 4  # between the peak seen in calibration and FP16's end
ANY_TYPE_OPS = (*SHAPE_OPS, "Cast")


def keep_out_of_half(model: Model, plan: Plan, peaks: Mapping[str, float]) -> None:
    """Marks the nodes whose values FP16 cannot hold, and those that have no FP16 form."""
    for node in model.nodes:
        entry = plan.nodes.get(node.name)
        if entry is None or entry.precision == "unchanged" or (entry.precision == "fp32" and not entry.inputs):
            continue
        if trouble := _trouble(model, node, peaks):
            widen_node(entry, "overflow", trouble)


def widen_node(entry: NodePlan, rule: str, reason: str) -> None:
    entry.wide = bool(entry.inputs or entry.outputs)
    if entry.precision == "fp16":
        entry.precision, entry.rule, entry.reason = "fp32", rule, reason


def _trouble(model: Model, node: NodeProto, peaks: Mapping[str, float]) -> str | None:
    if not _half_ports(model, node):
        return "has no FP16 form"
    for name in (*node.input, *node.output):
        weight = model.weights.get(name)
        if weight is not None and weight.dtype == np.float32 and weight.size:
            peak = float(max(-weight.min(), weight.max()))
            if HALF_MAX < peak < np.inf or 0 < peak < HALF_TINY:
                return f"{name} is {peak:.3g}, beyond FP16's range"
        elif (peak := peaks.get(name, 1.0)) * HEADROOM > HALF_MAX or 0 < peak < HALF_TINY * HEADROOM**2:
            return f"{name} peaks at {peak:.3g}, too near the end of FP16's range"
    return None


def shield_fp32_layers(model: Model, plan: Plan) -> None:
    """TensorRT turns Cast > lone Conv > Cast back into FP16, weights and all, and cannot build Cast > LSTM.

    One FP32 node that does arithmetic, behind the former and before the latter, prevents both.
    """

    def readers(node: NodeProto) -> list[NodeProto]:
        return model.consumers(node.output[0])

    def feeders(node: NodeProto) -> list[NodeProto]:
        return [model.producer[name] for name in node.input[:1] if name in model.producer]

    for layer in model.nodes:
        if layer.op_type not in (*WEIGHTED_OPS, *RECURRENT_OPS) or plan.nodes[layer.name].precision != "fp32":
            continue
        neighbours = readers if layer.op_type in WEIGHTED_OPS else feeders
        pending = list(neighbours(layer))
        while pending:
            node = pending.pop()
            entry = plan.nodes[node.name]
            if entry.precision == "fp16":
                entry.precision, entry.rule = "fp32", "island"
                entry.reason = f"lets TensorRT run {layer.name} in FP32"
            entry.wide = entry.wide or entry.quantized
            if node.op_type in LAYOUT_OPS:
                pending += neighbours(node)


def in_half(written: Model, plan: Plan) -> Model:
    """Q, DQ and offsets take the type of the nodes that they serve."""
    half = {
        name for name, entry in plan.nodes.items() if entry.precision == "fp16" or (entry.quantized and not entry.wide)
    }
    for node in reversed(written.nodes):
        readers = written.consumers(node.output[0])
        serves = node.op_type in (*QDQ_OPS, "Add", "Sub") and node.name not in plan.nodes
        if serves and all(reader.name in half for reader in readers):
            half.add(node.name)
    return _Halver(written, half).run()


def all_half(model: Model) -> Model:
    """Every node that can, in FP16: the baseline that an INT8 engine has to beat."""
    model = raise_opset(model, HALF_AND_FP8_OPSET) if any(node.op_type in QDQ_OPS for node in model.nodes) else model
    return _Halver(model, {node.name for node in model.nodes if not _trouble(model, node, {})}).run()


def _half_ports(model: Model, node: NodeProto) -> list[int]:
    """The float32 inputs that can be FP16; none unless the float outputs then are too."""
    if is_plugin(node) or node.domain or any(subgraphs(node)) or node.op_type in ANY_TYPE_OPS:
        return []
    schema = onnx.defs.get_schema(node.op_type, model.opset)
    allowed = {rule.type_param_str for rule in schema.type_constraints if "tensor(float16)" in rule.allowed_type_strs}

    def kinds(names: list[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]) -> dict[int, str]:
        floats = (port for port, name in enumerate(names) if name and model.specs[name].dtype == np.float32)
        return {port: formal[min(port, len(formal) - 1)].type_str for port in floats}

    inputs = {port: kind for port, kind in kinds(list(node.input), schema.inputs).items() if kind in allowed}
    if node.op_type == "Resize":  # its roi is a parameter, not data
        inputs = {port: kind for port, kind in inputs.items() if port == 0}
    follows = node.op_type in QDQ_OPS or set(kinds(list(node.output), schema.outputs).values()) <= set(inputs.values())
    known = all(model.specs[name].dtype is not None for name in (*node.input, *node.output) if name)
    return list(inputs) if follows and known else []


class _Halver:
    def __init__(self, model: Model, half: Container[str]) -> None:
        self.model, self.editor = model, Editor(model)
        self.ports = {
            node.name: ports for node in model.nodes if node.name in half and (ports := _half_ports(model, node))
        }
        self.forms: dict[tuple[str, bool], str] = {}  # (tensor, in FP16?) -> the tensor that holds it so
        captured = (name for node in model.nodes if any(subgraphs(node)) for name in reads(node))
        self.named_outside = {*model.output_names, *captured}

    def run(self) -> Model:
        for node in self.model.nodes:
            ports = self.ports.get(node.name, [])
            for port, name in enumerate(node.input):
                if name and self.model.specs[name].dtype == np.float32:
                    stays = node.op_type in ANY_TYPE_OPS and (name, False) not in self.forms
                    self.editor.set_input(
                        node.name,
                        port,
                        self.forms.get((name, True), name) if stays else self._form(name, port in ports),
                    )
            for port, name in enumerate(node.output):
                if ports and name and self.model.specs[name].dtype == np.float32:
                    self._made_in_half(node, port, name)
        return self.editor.finish()

    def _made_in_half(self, node: NodeProto, port: int, name: str) -> None:
        self.forms[name, True] = name
        if name in self.named_outside:
            self.forms[name, True] = self.editor.fresh(f"{name}_fp16")
            self.editor.set_output(node.name, port, self.forms[name, True])
            self.forms[name, False] = self.editor.add(
                "Cast", f"{name}_to_fp32", [self.forms[name, True]], [name], to=TensorProto.FLOAT
            )

    def _form(self, name: str, half: bool) -> str:
        if (name, half) not in self.forms:
            producer = self.model.producer.get(name)
            if not half and (name, True) in self.forms and self.forms[name, True] == name:
                form = self.editor.add("Cast", f"{name}_to_fp32", [name], to=TensorProto.FLOAT)
            elif not half:
                form = name
            elif name in self.model.weights:
                form = self.editor.constant(f"{name}_fp16", self.model.weights[name].astype(np.float16))
            elif producer and producer.op_type == "Cast" and self.model.specs[producer.input[0]].dtype == np.float16:
                form = producer.input[0]
            else:
                form = self.editor.add("Cast", f"{name}_to_fp16", [name], to=TensorProto.FLOAT16)
            self.forms[name, half] = form
        return self.forms[name, half]
