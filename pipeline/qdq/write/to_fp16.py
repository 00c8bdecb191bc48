"""Running the non-quantized layers in FP16, behind the model's own input and output types."""

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import reads, subgraphs
from pipeline.core.graph.operators import ANY_TYPE_OPS, INSERTED_OPS, is_plugin, is_qdq
from pipeline.core.graph.traversal import plugin_dependent
from pipeline.core.plan import Plan
from pipeline.qdq.prepare.opset import HALF_AND_FP8_OPSET, raise_opset

FP16_MAX = float(np.finfo(np.float16).max)
FP16_TINY = float(np.finfo(np.float16).tiny)
HEADROOM = 4  # between the calibrated amax and FP16's maximum; by judgement, for data that calibration did not see


def why_not_fp16(model: Model, node: NodeProto, tensor_amax: Mapping[str, float]) -> str | None:
    """Returns why the node cannot run in FP16, or None if it can. `tensor_amax` comes from calibration."""
    if not _fp16_ports(model, node):
        return "has no FP16 form"
    for name in (*node.input, *node.output):
        weight = model.weights.get(name)
        if weight is not None and weight.dtype == np.float32 and weight.size:
            amax = float(max(-weight.min(), weight.max()))
            if FP16_MAX < amax < np.inf or 0 < amax < FP16_TINY:
                return f"{name} is {amax:.3g}, beyond FP16's range"
        else:
            amax = tensor_amax.get(name, 1.0)
            if amax * HEADROOM > FP16_MAX or 0 < amax < FP16_TINY * HEADROOM**2:
                return f"{name} has an amax of {amax:.3g}, too near the end of FP16's range"
    return None


def to_fp16(written: Model, plan: Plan) -> Model:
    """Returns the Q/DQ model with the plan's FP16 nodes converted. Inserted nodes follow their consumers' type."""
    half = set()
    for name, entry in plan.nodes.items():
        if entry.precision == "fp16" or (entry.quantized and not entry.wide):
            half.add(name)
    for node in reversed(written.nodes):
        readers = written.consumers(node.output[0])
        inserted = node.op_type in INSERTED_OPS and node.name not in plan.nodes
        if inserted and all(reader.name in half for reader in readers):
            half.add(node.name)
    return _Fp16Converter(written, half).run()


def all_fp16(model: Model) -> Model:
    """Returns the model with every node that allows it in FP16: the baseline that an INT8 engine has to beat."""
    if any(map(is_qdq, model.nodes)):
        model = raise_opset(model, HALF_AND_FP8_OPSET)
    half = {node.name for node in model.nodes if not why_not_fp16(model, node, {})}
    return _Fp16Converter(model, half).run()


def _fp16_ports(model: Model, node: NodeProto) -> list[int]:
    """Returns the float32 inputs that can be FP16; none unless the float outputs then are too."""
    if is_plugin(node) or node.domain or subgraphs(node) or node.op_type in ANY_TYPE_OPS:
        return []
    if any(model.specs[name].dtype is None for name in (*node.input, *node.output) if name):
        return []
    schema = onnx.defs.get_schema(node.op_type, model.opset)
    allowed = {rule.type_param_str for rule in schema.type_constraints if "tensor(float16)" in rule.allowed_type_strs}
    ports, halved = [], set()
    for port, variable in _type_variables(model, node.input, schema.inputs).items():
        is_roi = node.op_type == "Resize" and port > 0  # a parameter, not data
        if variable in allowed and not is_roi:
            ports.append(port)
            halved.add(variable)
    if is_qdq(node) or halved.issuperset(_type_variables(model, node.output, schema.outputs).values()):
        return ports
    return []


def _type_variables(
    model: Model, tensors: Iterable[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> dict[int, str]:
    """Returns the schema's type variable, such as T, for each port that holds float32."""
    variables = {}
    for port, name in enumerate(tensors):
        if name and model.specs[name].dtype == np.float32:
            variables[port] = formal[min(port, len(formal) - 1)].type_str  # the last may be variadic
    return variables


class _Fp16Converter:
    """Converts the named nodes to FP16, with Casts where they meet FP32 nodes."""

    def __init__(self, model: Model, half: Container[str]) -> None:
        self.model, self.editor = model, Editor(model)
        self.ports = {node.name: _fp16_ports(model, node) for node in model.nodes if node.name in half}
        self.forms: dict[tuple[str, bool], str] = {}  # (tensor, in FP16?) -> its name in that type
        self.named_outside = set(model.output_names)
        # The tensors that enter a plugin are compared by name, in place of the outputs behind it.
        hidden = plugin_dependent(model)
        for node in model.nodes:
            if subgraphs(node) or not hidden.isdisjoint(node.output):
                self.named_outside.update(reads(node))

    def run(self) -> Model:
        """Returns the converted model."""
        for node in self.model.nodes:
            ports = self.ports.get(node.name, [])
            for port, name in enumerate(node.input):
                if name and self.model.specs[name].dtype == np.float32:
                    if node.op_type in ANY_TYPE_OPS and (name, False) not in self.forms:  # it needs no Cast
                        form = self.forms.get((name, True), name)
                    else:
                        form = self._form(name, port in ports)
                    self.editor.set_input(node.name, port, form)
            for port, name in enumerate(node.output):
                if ports and name and self.model.specs[name].dtype == np.float32:
                    self._set_fp16_output(node, port, name)
        return self.editor.finish()

    def _set_fp16_output(self, node: NodeProto, port: int, name: str) -> None:
        """Records that an output is now FP16. A graph output or captured tensor is cast back under its own name."""
        self.forms[name, True] = name
        if name in self.named_outside:
            self.forms[name, True] = self.editor.unique_name(f"{name}_fp16")
            self.editor.set_output(node.name, port, self.forms[name, True])
            self.forms[name, False] = self.editor.add(
                "Cast", f"{name}_to_fp32", [self.forms[name, True]], [name], to=TensorProto.FLOAT
            )

    def _form(self, name: str, half: bool) -> str:
        """Returns the tensor in FP16 or FP32, adding a Cast or a converted constant on first use."""
        if (name, half) not in self.forms:
            producer = self.model.producer.get(name)
            if not half and self.forms.get((name, True)) == name:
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
