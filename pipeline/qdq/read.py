"""Reading the Q/DQ of a trained model, or of another tool's: as scales to keep, or as a plan."""

from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from pipeline.core.cost import Specs, multiply_adds
from pipeline.core.editor import Editor
from pipeline.core.errors import InputError
from pipeline.core.model import Model
from pipeline.core.nodes import unused_name
from pipeline.core.plan import WEIGHTED_OPS, NodePlan, Plan, Precision, Quantizer
from pipeline.core.runner import OnnxRunner
from pipeline.core.samples import Arrays
from pipeline.core.target import FP8, Scheme, Target
from pipeline.qdq.bypass import bypass
from pipeline.qdq.scope import (
    DQ,
    INTEGER_LAYERS,
    RUNTIME_INTEGER_LAYERS,
    Origin,
    Q,
    Scope,
    is_integer_operator,
    is_qdq,
)

FLOAT_PRECISIONS: dict[str, Precision] = {"float16": "fp16", "bfloat16": "fp16", "float32": "fp32", "float64": "fp32"}


@dataclass
class Trained:
    """The scales that a model came with, under the names of its float form. False if there are none."""

    activations: dict[str, Quantizer] = field(default_factory=dict)
    edges: dict[tuple[str, int], Quantizer] = field(default_factory=dict)  # where one tensor has several scales
    weights: dict[str, Quantizer] = field(default_factory=dict)  # by node; the axis is the one that the node sees
    clamped: dict[str, str] = field(default_factory=dict)  # tensors that only a Relu or Clip reads, and its output

    def __bool__(self) -> bool:
        return bool(self.activations or self.weights)

    def activation(self, node: NodeProto, index: int) -> Quantizer | None:
        return self.edges.get((node.name, index)) or self.activations.get(node.input[index])

    def thresholds(self) -> dict[str, float]:
        """The largest magnitude that each tensor keeps. Rounding before a Relu on its output's grid changes nothing."""
        inherited = {name: self.activations[after] for name, after in self.clamped.items() if after in self.activations}
        scales = {name: in_scheme(held, Scheme()).scale for name, held in (inherited | self.activations).items()}
        return {name: scale * Scheme().qmax for name, scale in scales.items() if isinstance(scale, float)}


def in_scheme(quantizer: Quantizer, scheme: Scheme) -> Quantizer:
    """The same scale where the target's codes can carry it; otherwise the finest that covers the same range."""
    own = quantizer.scheme
    scale, zero = np.asarray(quantizer.scale, np.float64), np.asarray(quantizer.zero_point, np.float64)
    lowest, highest = (own.qmin - zero) * scale, (own.qmax - zero) * scale
    as_many_codes = abs(own.qmax - own.qmin - (scheme.qmax - scheme.qmin)) <= 1
    if not as_many_codes or (scheme.symmetric and not _centred(quantizer)):
        reach = np.maximum(-lowest, highest)
        scale = reach / scheme.qmax if scheme.symmetric else (highest - lowest) / (scheme.qmax - scheme.qmin)
    zero = np.zeros_like(scale) if scheme.symmetric else np.rint(scheme.qmin - lowest / scale)
    zero_point = np.clip(zero, scheme.qmin, scheme.qmax).astype(int).tolist() if zero.any() else 0
    return quantizer.model_copy(update={"scheme": scheme, "scale": scale.tolist(), "zero_point": zero_point})


def strip_qdq(model: Model) -> tuple[Model, Trained]:
    """The float model, with the weights that the Q/DQ model really used, and its scales.

    Q/DQ that is part of the interface (an INT8 input or output) or lies inside a subgraph stays.
    """
    if stray := next(filter(is_integer_operator, model.nodes), None):
        raise InputError(
            f"{model.label} is quantized in operator format: node {stray.name!r} is a {stray.op_type}. "
            "Give the float model, or quantize it again in Q/DQ format."
        )
    if not any(map(is_qdq, model.nodes)):
        return model, Trained()
    scope, editor = Scope.of(model), Editor(model)
    constant = [node for node in model.nodes if node.op_type == DQ and scope.is_constant(node.output[0])]
    fold(editor, [node for node in constant if node.output[0] not in model.output_names])
    renamed = bypass(editor, scope, activation_quantizers(scope))
    stripped = editor.finish()
    trained = _trained_activations(scope, stripped, renamed)
    trained.weights = _trained_weights(scope)
    clamps = (node for node in stripped.nodes if node.op_type in ("Relu", "Clip"))
    trained.clamped = {node.input[0]: node.output[0] for node in clamps if stripped.only_consumer(node.input[0])}
    return stripped, trained


def activation_quantizers(scope: Scope) -> list[NodeProto]:
    return [node for node in scope.nodes if node.op_type == Q and not scope.is_constant(node.input[0])]


def constant_values(model: Model, tensors: list[str]) -> Arrays:
    """Of tensors that depend on no input, as ONNX Runtime computes them."""
    computed = [name for name in tensors if name not in model.weights]
    values = OnnxRunner(model.extract(computed, [])).infer({}) if computed else {}
    return {name: values[name] if name in values else model.weights[name] for name in tensors}


def fold(editor: Editor, nodes: list[NodeProto]) -> None:
    """Replaces nodes that read only constants by their values."""
    editor.weights.update(constant_values(editor.model, [node.output[0] for node in nodes]))
    for node in nodes:
        editor.remove(node.name)


def read_plan(model: Model, specs: Specs | None = None) -> Plan:
    """What a file asks for, whoever wrote it. Its Q and DQ nodes appear as quantizers, not as nodes."""
    specs = model.specs if specs is None else specs
    scope = Scope.of(model, specs)
    plan = Plan(model_digest=model.digest, target=Target(name="as found"), nodes={})
    for node in model.nodes:
        if not is_qdq(node):
            plan.nodes[node.name] = _integer_layer(node, specs) or _read_node(scope, node, specs, plan.quantizers)
    if any(node.precision == "fp16" for node in plan.nodes.values()):
        plan.float_type = "fp16"
    return plan


def _read_node(scope: Scope, node: NodeProto, specs: Specs, quantizers: dict[str, Quantizer]) -> NodePlan:
    weighted = node.op_type in WEIGHTED_OPS
    operands = node.input[:2] if weighted else node.input
    origins = {
        index: origin
        for index, name in enumerate(operands)
        if (weighted or _is_dequantized(scope, name)) and (origin := scope.origin(name))
    }
    precision, rule, reason = _precision(scope, node, origins)
    entry = NodePlan(op=node.op_type, precision=precision, rule=rule, reason=reason, macs=multiply_adds(node, specs))
    entry.group = node.name if weighted else None
    for index, origin in origins.items():
        source = (origin.scope.quantizer_of(origin.node) or origin.node).input[0]
        if quantizer := _quantizer(origin, source):
            name = source if quantizers.get(source, quantizer) == quantizer else unused_name(source, quantizers)
            quantizers[name], entry.inputs[index] = quantizer, name
    return entry


def _precision(scope: Scope, node: NodeProto, origins: dict[int, Origin]) -> tuple[Precision, str, str]:
    codes = {origin.parameters.codes for origin in origins.values()}
    if node.op_type in WEIGHTED_OPS and len(origins) == 2 and not codes & {"int16", "uint16", "int32"}:
        return (
            "fp8" if any(name.startswith("float") for name in codes) else "int8",
            "weighted",
            "both operands have Q/DQ",
        )
    types = [scope.type_name(name) for name in (*node.output[:1], *node.input[:1])]
    unknown: Precision = "unchanged" if any(types) else "fp32"
    precision = next((FLOAT_PRECISIONS[name] for name in types if name in FLOAT_PRECISIONS), unknown)
    if node.op_type in WEIGHTED_OPS:
        return precision, "as found", "not both operands have 8-bit Q/DQ" if origins else "it has no Q/DQ"
    return precision, "as found", "it computes no floats" if precision == "unchanged" else "it has no weights"


def _integer_layer(node: NodeProto, specs: Specs) -> NodePlan | None:
    if (known := (INTEGER_LAYERS | RUNTIME_INTEGER_LAYERS).get(node.op_type)) is None:
        return None
    op, weight = known
    twin = NodeProto(
        op_type=op, input=[node.input[0], node.input[weight]], output=node.output, attribute=node.attribute
    )
    macs = multiply_adds(twin, specs)
    return NodePlan(op=op, precision="int8", rule="weighted", reason=f"it is a {node.op_type}", macs=macs)


def _is_dequantized(scope: Scope, tensor: str) -> bool:
    producer = scope.producer(tensor)
    return producer is not None and producer.op_type == DQ


def _quantizer(origin: Origin, tensor: str) -> Quantizer | None:
    """None for what a plan cannot hold: other types, block scales, scales that aren't positive constants."""
    found = origin.parameters
    usable = found.scales.size and np.all(np.isfinite(found.scales) & (found.scales > 0))
    if (
        not usable
        or found.blocked
        or found.zeros.size != found.scales.size
        or (found.per_channel and origin.axis is None)
    ):
        return None
    shifted = bool(found.zeros.any())
    scheme = {
        "int8": Scheme(symmetric=not shifted),
        "uint8": Scheme(dtype="uint8", qmin=0, qmax=255, symmetric=False),
        "float8_e4m3fn": FP8,
    }.get(found.codes)
    if scheme is None:
        return None
    scales, zeros = found.scales.tolist(), found.zeros.astype(int).tolist()
    return Quantizer(
        kind="weight" if origin.scope.is_constant(origin.node.input[0]) else "activation",
        tensors=[tensor],
        scheme=scheme,
        axis=origin.axis,
        method="trained",
        scale=scales if found.per_channel else scales[0],
        zero_point=zeros if found.per_channel and shifted else zeros[0],
    )


def _trained_activations(scope: Scope, stripped: Model, renamed: dict[str, str]) -> Trained:
    trained, edges = Trained(), {}
    for node in scope.nodes:
        for index, name in enumerate(node.input):
            moved = node.op_type in WEIGHTED_OPS and index < 2
            if not is_qdq(node) and (moved or _is_dequantized(scope, name)):
                edges[node.name, index] = name
    ends = [name for name in stripped.output_names if _is_dequantized(scope, name)]
    for edge, name in [*edges.items(), *((None, name) for name in ends)]:
        origin, tensor = scope.origin(name), renamed.get(name, name)
        quantizer = _quantizer(origin, tensor) if origin else None
        if quantizer is None or quantizer.kind == "weight" or quantizer.axis is not None:
            continue
        if trained.activations.setdefault(tensor, quantizer) != quantizer and edge:
            trained.edges[edge] = quantizer
    return trained


def _trained_weights(scope: Scope) -> dict[str, Quantizer]:
    """Scales along any axis but the output channels are left out: no integer kernel can apply them."""
    found = {}
    for node in (node for node in scope.nodes if node.op_type in WEIGHTED_OPS):
        for index, name in enumerate(node.input[:2]):
            origin = scope.origin(name) if scope.is_constant(name) else None
            quantizer = _quantizer(origin, name) if origin else None
            if quantizer and quantizer.axis in (None, scope.channel_axis(node, index)):
                found[node.name] = quantizer
    return found


def _centred(quantizer: Quantizer) -> bool:
    """Zero sits in the middle of its codes, as with UINT8 and a zero point of 128."""
    middle = (quantizer.scheme.qmin + quantizer.scheme.qmax + 1) // 2
    return bool(np.all(np.asarray(quantizer.zero_point) == middle))
