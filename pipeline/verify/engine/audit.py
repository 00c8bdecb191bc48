"""Checking the builder's layer list against the plan, since a build can succeed and still run layers in float."""

import math
import re
from collections import defaultdict
from typing import Literal

import numpy as np
from onnx import NodeProto
from pydantic import Field

from pipeline.build import dla
from pipeline.build.kernel_names import positions, steps, sums_products
from pipeline.core.engine import FLOAT_TYPES, EngineLayer, activation_bytes, kernels
from pipeline.core.formats import Record
from pipeline.core.graph.bodies import hoisted
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import CONVERSION_OPS, EXACT_OPS, SHAPE_OPS, WEIGHTED_OPS
from pipeline.core.graph.traversal import input_dependent, upstream, value_reads
from pipeline.core.plan import QUANTIZED, NodePlan, Plan

HALF_TYPES = ("fp16", "bf16")
REGION = re.compile(r"ForeignNode\[(.+?)\.\.\.(.+)\]")
ON_GPU = "was planned for the DLA but runs on the GPU"
NAMED_IN_SUMMARY = 3  # chosen to keep the summary to one line


class NodeAudit(Record):
    """What the builder did with one node of the plan."""

    planned: str
    built: str  # a precision; "fused" where it has no arithmetic of its own; "removed"; or "unknown"
    status: Literal["ok", "mismatch", "unknown"] = "ok"
    layers: list[str] = Field(default_factory=list)
    note: str = ""  # a sentence, where the status is not "ok" or the node fell back from the DLA


class Audit(Record):
    """The precision of every planned node in the built engine.

    The status is "unknown" where the layer list could not be read or hides a layer's precision. That never passes.
    """

    status: Literal["pass", "fail", "unknown"]
    nodes: dict[str, NodeAudit] = Field(default_factory=dict)
    kernels: int | None = None
    quantized_kernels: int | None = None
    activation_bytes: int | None = None
    quantized_share: float | None = None  # of the multiply-adds, as the engine computes them

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def mismatches(self) -> dict[str, NodeAudit]:
        """The nodes that run in another precision than planned."""
        return {name: node for name, node in self.nodes.items() if node.status == "mismatch"}

    @property
    def unknown(self) -> dict[str, NodeAudit]:
        """The nodes whose precision the layer list does not show."""
        return {name: node for name, node in self.nodes.items() if node.status == "unknown"}

    def summary(self) -> str:
        """Returns one line: the kernel counts, or the first nodes at fault."""
        if self.kernels is None:
            return "unknown: the builder's layer list could not be read"
        if not self.passed:
            faults = list((self.mismatches or self.unknown).items())
            parts = [f"{name} {node.note}" for name, node in faults[:NAMED_IN_SUMMARY]]
            if len(faults) > NAMED_IN_SUMMARY:
                parts.append(f"and {len(faults) - NAMED_IN_SUMMARY} more")
            return f"{'mismatch' if self.mismatches else 'unknown'}: {'; '.join(parts)}"
        text = f"no mismatch; {self.kernels} kernels, {self.quantized_kernels} of them quantized Conv or GEMM"
        if self.activation_bytes:
            text += f", {self.activation_bytes / 1e6:.4g} MB of activations moved"
        on_gpu = [name for name, node in self.nodes.items() if node.note == ON_GPU]
        if on_gpu:
            text += f"; {len(on_gpu)} fell back from the DLA to the GPU, first {on_gpu[0]}"
        return text


def audit(plan: Plan, model: Model, layers: list[EngineLayer] | None) -> Audit:
    """Compares each node's planned precision with that of its engine layers.

    `model` is the one that was built. Except for the DLA, the float model that it came from will do.
    """
    if not layers:
        return Audit(status="unknown")
    total = plan.macs
    quantized_bodies = {key: body for key, body in plan.bodies.items() if body.int8_share}
    if quantized_bodies:
        plan, model = plan.model_copy(update={"bodies": quantized_bodies}).flattened(), hoisted(model)
    if dla.is_for_dla(plan):
        plan = dla.as_built_on_dla(plan, model)
    layers_of, live_nodes = _layers_by_node(model, layers), _live_nodes(model)
    _match_unnamed_kernels(plan, model, layers, layers_of, live_nodes)
    regions = _region_precisions(plan, layers, layers_of)
    nodes = {}
    for name, node in plan.nodes.items():
        if node.op not in WEIGHTED_OPS:
            nodes[name] = _audit_unweighted(node, layers_of[name])
        elif name in model.node and name not in live_nodes:
            nodes[name] = NodeAudit(planned=node.precision, built="removed")
        else:
            named = layers_of[name] or _duplicate_layers(name, model, layers_of) or _unrolled(name, model, layers)
            nodes[name] = _audit_weighted(node, _compute_layers(name, named), regions)
    if dla.is_for_dla(plan):
        _audit_gpu_fallback(plan, nodes, layers, layers_of)
    quantized = sum(plan.nodes[name].macs for name, node in nodes.items() if node.built in QUANTIZED)
    return Audit(
        status=_status(nodes),
        nodes=nodes,
        kernels=len(kernels(layers)),
        quantized_kernels=sum(layer.role == "product" and layer.precision in QUANTIZED for layer in kernels(layers)),
        activation_bytes=activation_bytes(layers),
        quantized_share=quantized / total if total else 0.0,
    )


def _status(nodes: dict[str, NodeAudit]) -> Literal["pass", "fail", "unknown"]:
    found = {node.status for node in nodes.values()}
    if "mismatch" in found:
        return "fail"
    if "unknown" in found:
        return "unknown"
    return "pass"


def _region_precisions(
    plan: Plan, layers: list[EngineLayer], layers_of: dict[str, list[EngineLayer]]
) -> dict[str, set[str]]:
    """Returns, for each region that lists no layers, the planned precisions that the builder had no way to miss."""
    has_fp16 = any(node.precision == "fp16" for node in plan.nodes.values())
    regions = {}
    for layer in layers:
        if layer.kind == dla.LAYER_KIND:
            # Its layers are under constraints that the builder must obey, unless its input's type belies that.
            inside = {node.precision for name, node in plan.nodes.items() if layer in layers_of[name]}
            regions[layer.name] = {"int8", "fp16"} if layer.precision in inside else set()
        elif layer.role == "opaque" and not dla.is_for_dla(plan):
            # Without Q/DQ a layer is never INT8, and it is never FP16 in a build that has no FP16.
            half = has_fp16 or any(port.dtype in HALF_TYPES for port in (*layer.inputs, *layer.outputs))
            regions[layer.name] = {"fp16"} if half else {"fp32"}
    return regions


def _audit_gpu_fallback(
    plan: Plan, nodes: dict[str, NodeAudit], layers: list[EngineLayer], layers_of: dict[str, list[EngineLayer]]
) -> None:
    """Notes the Convs and GEMMs that fell back to the GPU, which is silent. It is a fault if all of them did."""
    weighted = [name for name, node in plan.nodes.items() if node.op in WEIGHTED_OPS and nodes[name].built != "removed"]
    on_gpu = [name for name in weighted if all(layer.kind != dla.LAYER_KIND for layer in layers_of[name])]
    if not weighted and all(layer.kind != dla.LAYER_KIND for layer in layers):
        weighted = on_gpu = list(nodes)
    for name in on_gpu:
        if on_gpu == weighted:
            nodes[name].status, nodes[name].note = "mismatch", ON_GPU
        elif nodes[name].status == "ok" and nodes[name].planned != "fp32":
            nodes[name].note = ON_GPU


def _audit_weighted(node: NodePlan, layers: list[EngineLayer], regions: dict[str, set[str]]) -> NodeAudit:
    """Audits a Conv or GEMM node. With several profiles there is a layer for each, and every one must agree."""
    verdict = NodeAudit(planned=node.precision, built="unknown", layers=[layer.name for layer in layers])
    precisions = [_compute_precision(node, layer, regions) for layer in layers]
    wrong = [built for built in precisions if built != "unknown" and not _meets_plan(node.precision, built)]
    if wrong:
        verdict.built, verdict.status = wrong[0], "mismatch"
        verdict.note = f"was planned in {node.precision.upper()} but runs in {wrong[0].upper()}"
    elif "unknown" in precisions or not layers:
        verdict.status = "unknown"
        verdict.note = "is in a layer whose precision the builder does not show" if layers else "is in no engine layer"
    else:
        verdict.built = precisions[0]
    return verdict


def _meets_plan(planned: str, built: str) -> bool:
    """Returns whether `built` meets the plan. A weakly typed builder may pick FP32 for FP16, which does no harm."""
    return built == planned or planned == "unchanged" or (planned == "fp16" and built in FLOAT_TYPES)


def _compute_precision(node: NodePlan, layer: EngineLayer, regions: dict[str, set[str]]) -> str:
    """Returns the precision that a layer multiplies in. An element-wise kernel uses float, whatever its I/O types."""
    if node.precision in regions.get(layer.name, ()):
        return node.precision
    if layer.role != "other":
        return layer.precision
    if node.quantized and _is_small_quantized_gemm(layer, node.precision):
        return node.precision
    return "fp32" if layer.precision in QUANTIZED else layer.precision


def _is_small_quantized_gemm(layer: EngineLayer, precision: str) -> bool:
    """Returns whether a generated kernel sums products of quantized values, which it reads or rounds itself."""
    if not sums_products(layer.name):
        return False
    last_sum = positions(layer.name, "Sum")[-1]
    rounds = precision == "int8" and any(index < last_sum for index in positions(layer.name, "Round"))
    return rounds or any(port.dtype == precision for port in layer.inputs)


def _audit_unweighted(node: NodePlan, layers: list[EngineLayer]) -> NodeAudit:
    """Audits a node without weights. TensorRT may propagate Q/DQ through it, so only FP32 run as FP16 is a fault."""
    running = [layer for layer in layers if layer.role != "plumbing"]
    verdict = NodeAudit(planned=node.precision, built="removed", layers=[layer.name for layer in running])
    if running:
        alone = len(running[0].nodes) == 1 and running[0].precision != "unknown"
        verdict.built = running[0].precision if alone else "fused"
    needs_fp32 = running and node.precision == "fp32" and node.op not in EXACT_OPS
    if needs_fp32 and all(_computes_in_half(node.op, layer) for layer in running):
        verdict.built, verdict.status, verdict.note = "fp16", "mismatch", "was planned in FP32 but runs in FP16"
    return verdict


def _computes_in_half(op: str, layer: EngineLayer) -> bool:
    """Returns whether the layer computes `op` in FP16 or BF16.

    A generated kernel's name lists its steps in order, and a Cast may widen those after it.
    """
    casts = positions(layer.name, "Cast")
    if not casts:
        return layer.precision in HALF_TYPES and all(port.dtype != "fp32" for port in layer.outputs)
    floats = {port.dtype for port in layer.inputs if port.dtype in FLOAT_TYPES}
    if not floats or "fp32" in floats:
        return False
    if own := positions(layer.name, op):
        return own[-1] < casts[0]
    return 0 < casts[0] == len(steps(layer.name)) - 1  # whichever steps are the operator's, none follows a Cast


def _layers_by_node(model: Model, layers: list[EngineLayer]) -> dict[str, list[EngineLayer]]:
    """Returns the engine layers that name each ONNX node."""
    layers_of = defaultdict(list)
    for layer in layers:
        # A node inside a body is listed as "node | graph (branch) | If node".
        names = [name if name in model.node else name.partition(" | ")[0] for name in layer.nodes]
        region = REGION.search(layer.name)  # without metadata, a region is known only by its first and last node
        if region and not any(name in model.node for name in names):
            first, last = (model.position.get(name, -1) for name in region.groups())
            names = [node.name for node in model.nodes[first : last + 1]] if min(first, last) >= 0 else []
        for name in names:
            layers_of[name].append(layer)
    return layers_of


def _match_unnamed_kernels(
    plan: Plan, model: Model, layers: list[EngineLayer], layers_of: dict[str, list[EngineLayer]], live_nodes: set[str]
) -> None:
    """Adds to `layers_of` the GEMM kernels that name no node, matched by their number of weights.

    TensorRT-RTX turns some 1x1 Convs into such kernels.
    """
    weighted = {name: node for name, node in plan.nodes.items() if node.op in WEIGHTED_OPS and name in live_nodes}
    named = {id(layer) for name in weighted for layer in layers_of[name]}
    unnamed = [layer for layer in layers if layer.role == "product" and id(layer) not in named]
    if not unnamed:
        return
    unmatched = [name for name in weighted if not any(layer.role == "product" for layer in layers_of[name])]
    unmatched.sort(key=lambda name: weighted[name].precision == "fp16")  # FP16 last: any float kernel suits it
    for name in unmatched:
        size = math.prod(model.specs[model.node[name].input[1]].static_shape or (-1,))
        for profile in {layer.profile for layer in unnamed}:
            fitting = [layer for layer in unnamed if (layer.profile, layer.weights) == (profile, size)]
            if fitting:
                chosen = max(fitting, key=lambda layer: layer.precision == weighted[name].precision)
                unnamed.remove(chosen)
                layers_of[name].append(chosen)


def _compute_layers(name: str, layers: list[EngineLayer]) -> list[EngineLayer]:
    """Returns the node's Conv or GEMM kernels, without those that only add its bias or convert its result."""
    gemms = [layer for layer in layers if layer.role == "product"]
    named_after = [layer for layer in gemms if _sanitized(name) in _sanitized(layer.name)]
    if gemms:
        return named_after or gemms
    running = [layer for layer in layers if layer.role != "plumbing"]
    first_of_profile: dict[int, EngineLayer] = {}
    for layer in [layer for layer in running if sums_products(layer.name)] + running:
        first_of_profile.setdefault(layer.profile, layer)
    return list(first_of_profile.values())


def _sanitized(name: str) -> str:
    """Replaces punctuation with underscores, as the builder does in some layer names."""
    return re.sub(r"\W", "_", name)


def _duplicate_layers(name: str, model: Model, layers_of: dict[str, list[EngineLayer]]) -> list[EngineLayer]:
    """Returns the layers of an identical node: of two nodes that compute the same, the builder keeps one."""
    if name not in model.node:
        return []
    for other in model.nodes:
        if other.name != name and layers_of[other.name] and _same_computation(model, model.node[name], other):
            return layers_of[other.name]
    return []


def _unrolled(name: str, model: Model, layers: list[EngineLayer]) -> list[EngineLayer]:
    """Returns the generated kernels that name no node, and multiply this node's input.

    TensorRT-RTX writes a Conv of two channels and one pixel out as products and sums.
    """
    if name not in model.node:
        return []
    its_input = re.compile(rf"{re.escape(model.node[name].input[0])}(\.\d+)?(_\d+)?_myl\d+")
    found = []
    for layer in layers:
        multiplies = layer.role == "other" and not layer.nodes and positions(layer.name, "Mul")
        if multiplies and any(its_input.match(port.name) for port in layer.inputs):
            found.append(layer)
    return found


def _same_computation(model: Model, one: NodeProto, other: NodeProto) -> bool:
    def same(first: str, second: str) -> bool:
        if first in model.weights and second in model.weights:
            return np.array_equal(model.weights[first], model.weights[second])
        made = [model.producer[name] for name in (first, second) if name in model.producer]
        converted = len(made) == 2 and made[0].op_type in CONVERSION_OPS
        return first == second or (converted and _same_computation(model, *made))

    same_operator = one.op_type == other.op_type and list(one.attribute) == list(other.attribute)
    return same_operator and len(one.input) == len(other.input) and all(map(same, one.input, other.input))


def _live_nodes(model: Model) -> set[str]:
    """Returns the nodes that depend on the input's values and reach an output. The builder removes the others."""
    live = input_dependent(model) & upstream(model.nodes, model.output_names, value_reads)
    return {node.name for node in model.nodes if node.op_type not in SHAPE_OPS and not live.isdisjoint(node.output)}
