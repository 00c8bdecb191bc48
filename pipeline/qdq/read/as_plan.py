"""Reading the Q/DQ of any model as a plan, or finding the plan.json that it was written from."""

from pathlib import Path

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.layer import multiply_adds
from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import unused_name
from pipeline.core.graph.operators import (
    INTEGER_LAYERS,
    PRODUCT_OPS,
    RUNTIME_INTEGER_LAYERS,
    WEIGHTED_OPS,
    is_qdq,
)
from pipeline.core.graph.qdq_reader import SCALE_TOLERANCE, Origin, QdqReader
from pipeline.core.output_folder import PLAN
from pipeline.core.plan import NodePlan, Plan, Precision, Quantizer, Rule, load_plan
from pipeline.core.runtime.progress import log
from pipeline.core.target import Target
from pipeline.qdq.read.trained import quantizer_at

FLOAT_PRECISIONS: dict[str, Precision] = {"float16": "fp16", "bfloat16": "fp16", "float32": "fp32", "float64": "fp32"}


def read_plan(model: Model, specs: Specs | None = None) -> Plan:
    """Returns the plan that a model's Q/DQ describes. Its Q and DQ nodes appear as quantizers, not as nodes."""
    specs = model.specs if specs is None else specs
    qdq = QdqReader.of(model, specs)
    plan = Plan(model_digest=model.digest, target=Target(name="as found"), nodes={})
    for node in model.nodes:
        if not is_qdq(node):
            plan.nodes[node.name] = _integer_layer(node, specs) or _read_node(qdq, node, specs, plan.quantizers)
    if any(node.precision == "fp16" for node in plan.nodes.values()):
        plan.goal.float_type = "fp16"
    return plan


def _read_node(qdq: QdqReader, node: NodeProto, specs: Specs, quantizers: dict[str, Quantizer]) -> NodePlan:
    weighted = node.op_type in PRODUCT_OPS
    operands = node.input[:2] if weighted else node.input
    origins = {}
    for index, name in enumerate(operands):
        if (weighted or qdq.is_dequantized(name)) and (origin := qdq.origin(name)):
            origins[index] = origin
    precision, rule, reason = _precision(qdq, node, origins)
    entry = NodePlan(op=node.op_type, precision=precision, rule=rule, reason=reason, macs=multiply_adds(node, specs))
    if weighted:
        entry.group = node.name
    for index, origin in origins.items():
        source = (origin.qdq.quantizer_of(origin.node) or origin.node).input[0]
        quantizer, name = quantizer_at(origin, source), source
        if quantizer is None:
            continue
        if source in quantizers and quantizers[source] != quantizer:
            name = unused_name(source, quantizers)
        quantizers[name], entry.inputs[index] = quantizer, name
    return entry


def _precision(qdq: QdqReader, node: NodeProto, origins: dict[int, Origin]) -> tuple[Precision, Rule, str]:
    codes = {origin.parameters.codes for origin in origins.values()}
    if node.op_type in PRODUCT_OPS and len(origins) == 2 and not codes & {"int16", "uint16", "int32"}:
        is_fp8 = any(name.startswith("float") for name in codes)
        return "fp8" if is_fp8 else "int8", "weighted", "both operands have Q/DQ"
    precision = _float_precision(qdq, node)
    if node.op_type in WEIGHTED_OPS:
        return precision, "as found", "not both operands have 8-bit Q/DQ" if origins else "it has no Q/DQ"
    return precision, "as found", "it computes no floats" if precision == "unchanged" else "it has no weights"


def _float_precision(qdq: QdqReader, node: NodeProto) -> Precision:
    """Goes by the first output, or else the first input. Where both types are unknown, it is FP32."""
    types = [qdq.type_name(name) for name in (*node.output[:1], *node.input[:1])]
    for name in types:
        if name in FLOAT_PRECISIONS:
            return FLOAT_PRECISIONS[name]
    return "unchanged" if any(types) else "fp32"


def _integer_layer(node: NodeProto, specs: Specs) -> NodePlan | None:
    """Returns the entry for a layer in QOperator format, or None for any other node."""
    known = INTEGER_LAYERS.get(node.op_type) or RUNTIME_INTEGER_LAYERS.get(node.op_type)
    if known is None:
        return None
    op, weight = known
    operands = [node.input[0], node.input[weight]]
    float_node = NodeProto(op_type=op, input=operands, output=node.output, attribute=node.attribute)
    macs = multiply_adds(float_node, specs)
    return NodePlan(op=op, precision="int8", rule="weighted", reason=f"it is a {node.op_type}", macs=macs)


def plan_beside(model_path: Path, model: Model) -> Plan | None:
    """Returns the plan.json in the model's folder, if it has the model's layers and all its activation scales."""
    path = model_path.with_name(PLAN)
    if not path.is_file():
        return None
    try:
        plan = load_plan(path)
    except InputError as error:
        log.warning("Going by the model's own Q/DQ, not by the plan beside it: %s", error)
        return None
    found = read_plan(model)
    if _layer_names(plan) != _layer_names(found):
        return None
    planned, present = _activation_scales(plan), _activation_scales(found)
    known = all(np.isclose(planned, scale, SCALE_TOLERANCE, 0).any() for scale in present)
    return plan if known and bool(planned) == bool(present) else None


def _layer_names(plan: Plan) -> set[str]:
    return {name for name, node in plan.nodes.items() if node.op in WEIGHTED_OPS}


def _activation_scales(plan: Plan) -> list[float]:
    scales = []
    for quantizer in plan.active_quantizers().values():
        if quantizer.kind == "activation" and isinstance(quantizer.scale, float):
            scales.append(quantizer.scale)
    return scales
