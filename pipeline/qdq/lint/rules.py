"""Checks a Q/DQ graph, without TensorRT, for what a builder refuses, runs in float or gets wrong in silence."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from onnx import GraphProto, NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import all_nodes, optional_input
from pipeline.core.graph.operators import (
    CONV_OPS,
    DQ,
    MANY_INPUT_OPS,
    NOT_IN_RTX,
    PASS_THROUGH_OPS,
    PROBABILITY_OPS,
    WEIGHTED_OPS,
    Q,
    data_inputs,
    is_integer_operator,
    is_plugin,
    is_qdq,
)
from pipeline.core.graph.qdq_reader import Origin, QdqReader
from pipeline.core.graph.tail import find_tail
from pipeline.core.graph.traversal import derived_only_from, downstream, upstream
from pipeline.core.target import Target
from pipeline.qdq.prepare.opset import HALF_AND_FP8_OPSET, PER_CHANNEL_OPSET

Severity = Literal["error", "warning"]

REMEDIES = {
    "scale-value": "Calibrate again on data without NaN or infinity, and give all-zero channels a positive scale.",
    "scale-count": "Set `axis` to the axis that the scales run along, and give each scale one zero point.",
    "scale-mismatch": "Give the Q and its DQ the same scale and zero point.",
    "scale-not-constant": "Store the scale and the zero point as initializers.",
    "scale-shape": "Store the scale and the zero point as scalars of rank 0.",
    "per-channel-activation": "Quantize activations per tensor.",
    "weight-axis": "Quantize the weight along its output channels, or per tensor.",
    "zero-point": "Quantize symmetrically, to INT8 with a zero point of 0.",
    "missing-zero-point": "Add an INT8 zero point of 0.",
    "quantized-type": "Quantize both operands of a layer to INT8, or both to FP8 E4M3.",
    "integer-bias": "Keep the bias in float.",
    "integer-input": "Leave shape and index arithmetic without Q/DQ.",
    "type-mismatch": "Give the operands one float type. A DQ's output takes the type of its scale.",
    "opset": "Export the model at a later opset.",
    "duplicate-name": "Give every node a name of its own.",
    "half-quantized": "Put Q/DQ directly on both operands, or on neither.",
    "across-subgraph": "Move the activation's Q/DQ into the subgraph.",
    "conv-transpose": "Leave it in float, unless your runtime's layer list shows it in INT8.",
    "fp32-island": "Keep a following operator in FP32 with it, or keep the whole graph in FP32.",
    "decode-tail": "Leave everything behind the detector's last Convs in float.",
    "mixed-concat": "Remove the Q/DQ behind this Concat.",
    "operator-format": "Quantize the float model in Q/DQ format.",
    "plugin": "Build with --plugin unless TensorRT ships this plugin, or export without the operator.",
    "rtx-operator": "Build with classic TensorRT, or export without the operator.",
    "topk-limit": "Export with a smaller K.",
    "fixed-reshape": "Export with dynamic shapes throughout, or build for this one shape.",
}

TENSORRT_CODES = ("", "int8", "uint8", "float8_e4m3fn", "int4", "float4_e2m1fn")
FLOAT_TYPES = ("float32", "float16", "bfloat16")
LARGEST_TOPK = 3840  # TensorRT-RTX's limit
LARGEST_SUBNORMAL = float(np.nextafter(np.finfo(np.float32).tiny, np.float32(0)))
# By judgement: with a coarser step, scores in 0..1 have too few levels to rank detections.
MAX_SCORE_STEP = 1 / 64
# Before the grid is added a box is an offset of about one cell; this step is a pixel at the usual largest stride.
MAX_BOX_OFFSET_STEP = 1 / 32


@dataclass(frozen=True)
class Finding:
    """One violation of a lint rule.

    An error is refused by the builder, silently runs in float, or is silently wrong.
    """

    rule: str
    severity: Severity
    node: str
    message: str
    remedy: str
    fixable: bool = False

    def __str__(self) -> str:
        return f"{self.severity} [{self.rule}] {self.node!r}: {self.message} {self.remedy}"


FindingStream = Iterator[Finding]
LintRule = Callable[[QdqReader, NodeProto], FindingStream]


def error(rule: str, node: str, message: str, fixable: bool = False) -> Finding:
    """Returns a finding of severity "error", with the rule's remedy."""
    return Finding(rule, "error", node, message, REMEDIES[rule], fixable)


def warning(rule: str, node: str, message: str, fixable: bool = False) -> Finding:
    """Returns a finding of severity "warning", with the rule's remedy."""
    return Finding(rule, "warning", node, message, REMEDIES[rule], fixable)


def lint(model: Model, specs: Specs | None = None, target: Target | None = None) -> list[Finding]:
    """Returns the findings, errors first, each severity in graph order. Other runtimes get only the general rules."""
    runtime = (target or Target()).runtime
    checks = defaultdict(list)
    for check, runtimes, roles in CHECKS:
        if runtimes is None or runtime in runtimes:
            for role in roles:
                checks[role].append(check)
    main = QdqReader.of(model, specs)
    findings: list[Finding] = []
    for qdq in main.with_nested():
        for node in qdq.nodes:
            for check in checks[_role(qdq, node)]:
                for finding in check(qdq, node):
                    findings.append(finding if qdq is main else replace(finding, fixable=False))  # no repair goes there
    findings += tail_findings(model, main, outputs_expected=runtime != "tensorrt")
    if runtime in TENSORRT:
        findings += _fixed_reshapes(model, main)
    return sorted(findings, key=lambda finding: finding.severity)


def name_findings(graph: GraphProto) -> list[Finding]:
    """Returns a finding for each duplicate node name. Pass the file's own graph: loading renames such nodes."""
    nodes = [node for node in all_nodes(graph) if node.name]
    quantizers = Counter(node.name for node in nodes if is_qdq(node))
    findings = []
    for name, count in Counter(node.name for node in nodes).items():
        if quantizers[name] > 1:
            message = f"{count} nodes have this name, and TensorRT's parser refuses that."
            findings.append(error("duplicate-name", name, message, True))
        elif count > 1:
            message = f"{count} nodes have this name, which makes the layer list ambiguous."
            findings.append(warning("duplicate-name", name, message, True))
    return findings


def _role(qdq: QdqReader, node: NodeProto) -> str:
    """Returns which checks apply to the node: "pair", "repeat", "layer" or "other".

    A DQ that repeats its Q's parameters is a "repeat", so that a fault of the pair is reported once.
    """
    if node.op_type == Q:
        return "pair"
    if node.op_type != DQ:
        return "layer" if node.op_type in WEIGHTED_OPS else "other"
    quantize = qdq.quantizer_of(node)
    if quantize is None or len(quantize.input) != len(node.input):
        return "pair"
    if quantize.input[1:] == node.input[1:]:
        return "repeat"
    own = qdq.parameters(node)
    return "repeat" if own.scale is not None and own.matches(qdq.parameters(quantize)) else "pair"


def _scale_values(qdq: QdqReader, node: NodeProto) -> FindingStream:
    params = qdq.parameters(node)
    # GPUs flush smaller numbers to zero. A bias scale is a product of two scales and is never used alone.
    least = 0 if params.codes == "int32" else LARGEST_SUBNORMAL
    wrong = params.scales[~(np.isfinite(params.scales) & (params.scales > least))]
    if wrong.size:
        yield error("scale-value", node.name, f"It has the scale {wrong[0]:g}, not a positive, normal number.")


def _scale_counts(qdq: QdqReader, node: NodeProto) -> FindingStream:
    params = qdq.parameters(node)
    if params.scale is None or params.blocked:
        return
    count, shape = params.scales.size, qdq.spec(node.input[0]).shape
    if params.zeros.size != count or not count or (count > 1 and params.scale.ndim > 1):
        message = f"It has scales of shape {list(params.scale.shape)} and {params.zeros.size} zero points."
        yield error("scale-count", node.name, message)
    elif count > 1 and shape is not None:
        size = shape[params.axis] if -len(shape) <= params.axis < len(shape) else 0
        if isinstance(size, int) and size != count:
            message = f"It has {count} scales for axis {params.axis} of a tensor of shape {list(shape)}."
            yield error("scale-count", node.name, message, fixable=shape.count(count) == 1)


def _pairs_agree(qdq: QdqReader, node: NodeProto) -> FindingStream:
    if node.op_type == DQ and (quantize := qdq.quantizer_of(node)):
        own, other = qdq.parameters(node), qdq.parameters(quantize)
        if own.scale is not None and other.scale is not None and not own.matches(other):
            message = f"Its scale or zero point differs from that of {quantize.name!r}, so values come out rescaled."
            yield error("scale-mismatch", node.name, message)


def needed_opset(qdq: QdqReader, node: NodeProto) -> int:
    """Returns the lowest opset that allows a Q or DQ node's types and granularity."""
    params = qdq.parameters(node)
    if params.codes.startswith("float8") or qdq.type_name(optional_input(node, 1)) in FLOAT_TYPES[1:]:
        return HALF_AND_FP8_OPSET
    return PER_CHANNEL_OPSET if params.per_channel else 10


def _opset(qdq: QdqReader, node: NodeProto) -> FindingStream:
    needed = needed_opset(qdq, node)
    if not node.domain and needed > qdq.opset:
        yield error("opset", node.name, f"Its form needs opset {needed}, and the model has {qdq.opset}.", True)


def _float_inputs(qdq: QdqReader, node: NodeProto) -> FindingStream:
    kind = qdq.type_name(node.input[0])
    if node.op_type == Q and kind not in ("", *FLOAT_TYPES):
        yield error("integer-input", node.name, f"It quantizes {node.input[0]!r}, a tensor of {kind}.")


def _operand_types(qdq: QdqReader, node: NodeProto) -> FindingStream:
    if node.op_type not in WEIGHTED_OPS and node.op_type not in MANY_INPUT_OPS:
        return
    kinds = set(map(qdq.type_name, node.input)).intersection(FLOAT_TYPES)
    if len(kinds) > 1:
        yield error("type-mismatch", node.name, f"This {node.op_type} mixes {' and '.join(sorted(kinds))}.")


def _quantized_operands(qdq: QdqReader, node: NodeProto) -> dict[int, Origin]:
    operands = {}
    for port, name in enumerate(node.input[:2]):
        origin = qdq.origin(name)
        if origin:
            operands[port] = origin
    return operands


def _weight_axes(qdq: QdqReader, node: NodeProto) -> FindingStream:
    for port, origin in _quantized_operands(qdq, node).items():
        wanted = qdq.channel_axis(node, port)
        # TensorRT's releases disagree on ConvTranspose, and in a depthwise one axis 0 is the channels.
        checked = node.op_type != "ConvTranspose" and qdq.is_constant(node.input[port])
        if checked and origin.axis not in (None, wanted):
            message = f"Its weight has scales along axis {origin.axis}, not {wanted}, so it runs in float."
            yield error("weight-axis", node.name, message, fixable=origin.direct and origin.qdq is qdq)


def _constant_parameters(qdq: QdqReader, node: NodeProto) -> FindingStream:
    for name in node.input[1:]:
        if name and not qdq.is_constant(name):
            message = f"{name!r} is known only at run time, which crashes the builder."
            yield error("scale-not-constant", node.name, message)
            return


def _code_types(qdq: QdqReader, node: NodeProto) -> FindingStream:
    params, constant = qdq.parameters(node), qdq.is_constant(node.output[0])
    if params.codes == "int8" and optional_input(node, 2) and not params.zeros.any():
        return
    repairable = params.scale is not None and (constant or qdq.is_closed_pair(node))
    if params.codes == "int32":
        yield error("integer-bias", node.name, "It dequantizes INT32, which TensorRT's parser refuses.", constant)
    elif params.codes not in TENSORRT_CODES:
        yield error("quantized-type", node.name, f"TensorRT has no Q/DQ of {params.codes}.")
    elif params.zeros.any():
        message = f"Its zero point is {params.zeros[params.zeros != 0][0]:g}, and TensorRT's parser accepts only 0."
        yield error("zero-point", node.name, message, repairable and params.codes in ("int8", "uint8"))
    elif params.codes == "uint8" and node.op_type == Q and not optional_input(node, 2):
        message = "It has no zero point: TensorRT then computes in INT8 and ONNX Runtime in UINT8."
        yield error("missing-zero-point", node.name, message, repairable)
    elif params.codes == "uint8" and (optional_input(node, 2) or qdq.quantizer_of(node) is None):
        yield error("zero-point", node.name, "It is UINT8, which TensorRT silently treats as INT8.", repairable)
    elif params.codes == "int8" and not optional_input(node, 2):
        message = "It has no zero point, which TensorRT 8.6 needs."
        yield warning("missing-zero-point", node.name, message, params.scale is not None)


def _activation_scales(qdq: QdqReader, node: NodeProto) -> FindingStream:
    for port, origin in _quantized_operands(qdq, node).items():
        params = origin.parameters
        if qdq.is_constant(node.input[port]) or params.scale is None or params.blocked:
            continue
        # TensorRT-RTX accepts either on a Gemm or MatMul; the documented rule is a scalar.
        report, result = (error, "so it runs") if node.op_type in CONV_OPS else (warning, "so it may run")
        if params.per_channel:
            yield report("per-channel-activation", node.name, f"Its input has a scale per channel, {result} in float.")
        elif any(part.scale is not None and part.scale.ndim for part in origin.pair_parameters()):
            yield report("scale-shape", node.name, f"Its input's scale has shape [1], {result} in float.", True)


def _operand_codes(qdq: QdqReader, node: NodeProto) -> FindingStream:
    codes = {origin.parameters.codes for origin in _quantized_operands(qdq, node).values()}
    if codes == {"int8", "float8_e4m3fn"}:
        yield error("quantized-type", node.name, "One operand is INT8 and the other FP8, which the builder refuses.")


def _half_quantized(qdq: QdqReader, node: NodeProto) -> FindingStream:
    operands = _quantized_operands(qdq, node)
    if len(operands) != 1:
        return
    [(port, origin)] = operands.items()
    if qdq.is_constant(node.input[port]):
        # Block and 4-bit weights are deliberate weight-only quantization, to save memory.
        deliberate = origin.parameters.blocked or origin.parameters.codes in ("int4", "float4_e2m1fn")
        report = warning if deliberate else error
        yield report("half-quantized", node.name, "Only its weight has Q/DQ, so it runs in float.")
    elif origin.direct:
        unshared_pair = len(origin.qdq.readers(origin.node.output[0])) == 1 and origin.qdq.quantizer_of(origin.node)
        report = error if unshared_pair and qdq.is_constant(node.input[1 - port]) else warning
        yield report("half-quantized", node.name, "Only one activation operand has Q/DQ, so it runs in float.")


def _across_subgraphs(qdq: QdqReader, node: NodeProto) -> FindingStream:
    operands = _quantized_operands(qdq, node)
    if len(operands) != 2:
        return
    for port, origin in operands.items():
        if origin.qdq is not qdq and not qdq.is_constant(node.input[port]):
            yield error("across-subgraph", node.name, "Its input's Q/DQ is outside its subgraph, so it runs in float.")
            return


def _transposed_convs(qdq: QdqReader, node: NodeProto) -> FindingStream:
    if node.op_type == "ConvTranspose" and len(_quantized_operands(qdq, node)) == 2:
        message = "TensorRT-RTX runs ConvTranspose in float, and classic releases disagree on its weight axis."
        yield warning("conv-transpose", node.name, message)


def _lone_fp32_layers(qdq: QdqReader, node: NodeProto) -> FindingStream:
    """Reports a lone FP32 layer: FP16 ── Cast ── Conv ── Cast ── FP16."""
    if qdq.type_name(node.output[0]) != "float32":
        return
    before = [qdq.producer(name) for name in node.input[:2] if not qdq.is_constant(name)]
    after = qdq.readers(node.output[0])
    from_fp16 = all(cast and cast.op_type == "Cast" and qdq.type_name(cast.input[0]) == "float16" for cast in before)
    to_fp16 = all(cast.op_type == "Cast" and qdq.type_name(cast.output[0]) == "float16" for cast in after)
    if before and from_fp16 and to_fp16 and node.output[0] not in qdq.outputs:
        message = "It is alone in FP32 between FP16 Casts, so TensorRT-RTX computes it, weights included, in FP16."
        yield error("fp32-island", node.name, message)


def _operators(qdq: QdqReader, node: NodeProto) -> FindingStream:
    if is_integer_operator(node):
        yield error("operator-format", node.name, f"TensorRT's parser refuses {node.op_type}.")
    elif is_plugin(node) or node.domain in ("com.microsoft", "ai.onnx.ml"):
        yield warning("plugin", node.name, f"{node.op_type!r} is not a standard operator, so it needs a plugin.")
    elif node.op_type in NOT_IN_RTX:
        yield warning("rtx-operator", node.name, f"TensorRT-RTX cannot build {node.op_type}.")
    elif node.op_type == "TopK":
        k = qdq.value(optional_input(node, 1))
        if k is not None and k.max() > LARGEST_TOPK:
            yield warning("topk-limit", node.name, f"K is {k.max()}, and TensorRT-RTX allows {LARGEST_TOPK}.")


def _fixed_reshapes(model: Model, qdq: QdqReader) -> FindingStream:
    open_axes: set[str] = set()
    for spec in model.inputs:
        open_axes.update(dim for dim in spec.shape or () if isinstance(dim, str))
    if not open_axes:
        return
    for node in model.nodes_of("Reshape"):
        shape = qdq.value(optional_input(node, 1))
        if shape is None or not (shape > 0).all() or open_axes.isdisjoint(model.specs[node.input[0]].shape or ()):
            continue
        message = f"It fixes a dynamic tensor at shape {shape.tolist()}: the engine builds, and fails at other sizes."
        yield warning("fixed-reshape", node.name, message)


def tail_findings(model: Model, qdq: QdqReader, outputs_expected: bool) -> Iterator[Finding]:
    """Yields the mixed-concat and decode-tail findings.

    `outputs_expected` means that the runtime needs Q/DQ on the last layers' own outputs.
    """
    if not any(map(is_qdq, model.nodes)):
        return
    decode, mixed = decode_nodes(model, qdq), mixed_quantizers(model, qdq)
    last_quantizers = {concat: quantize for quantize, concat in mixed.items()}
    for concat, quantize in last_quantizers.items():
        step = qdq.parameters(model.node[quantize]).scales.max()
        message = f"It joins scores in 0..1 with larger values, and {quantize!r} rounds all to steps of {step:.3g}."
        yield error("mixed-concat", concat, message, qdq.is_closed_pair(model.node[quantize]))
    decoded = _decoded_tensors(model, decode)
    copied_to_outputs = upstream(model.nodes, model.output_names, _pass_through_inputs)
    for node in model.nodes_of(Q):
        if node.name not in decode or node.name in mixed:
            continue
        fixable = qdq.is_closed_pair(node)
        coarse = qdq.parameters(node).scales.max(initial=0) > MAX_BOX_OFFSET_STEP
        if node.input[0] in decoded and (coarse or node.output[0] in copied_to_outputs):
            message = f"It rounds {node.input[0]!r}, in the arithmetic that decodes boxes and scores."
            yield error("decode-tail", node.name, message, fixable)
        elif node.input[0] in decoded or not outputs_expected:
            message = f"It rounds {node.input[0]!r}, behind the detector's last layers, which costs some accuracy."
            yield warning("decode-tail", node.name, message, fixable)


def decode_nodes(model: Model, qdq: QdqReader) -> frozenset[str]:
    """Returns the names of the nodes in the model's decode tail."""
    return find_tail(model, qdq.specs).decode


def mixed_quantizers(model: Model, qdq: QdqReader) -> dict[str, str]:
    """Maps each Q that coarsely rounds scores concatenated with other values, at an output, to their Concat."""
    scores = derived_only_from(
        model.nodes, starts=lambda node: node.op_type in PROBABILITY_OPS, edges=_pass_through_inputs
    )

    def mixes_scores(node: NodeProto) -> bool:
        return node.output[0] not in scores and not scores.isdisjoint(_pass_through_inputs(node))

    mixed = downstream(model.nodes, starts=mixes_scores, edges=_pass_through_inputs)

    def first_concat(tensor: str) -> str:
        node = model.producer[tensor]
        while not mixed.isdisjoint(_pass_through_inputs(node)):
            node = model.producer[next(name for name in _pass_through_inputs(node) if name in mixed)]
        return node.name

    copied_to_outputs = upstream(model.nodes, model.output_names, _pass_through_inputs)
    found = {}
    for node in model.nodes_of(Q):
        is_at_output = node.input[0] in mixed and node.output[0] in copied_to_outputs
        if is_at_output and qdq.parameters(node).scales.max(initial=0) > MAX_SCORE_STEP:
            found[node.name] = first_concat(node.input[0])
    return found


def _pass_through_inputs(node: NodeProto) -> list[str]:
    """Returns the inputs whose values reach the node's output unchanged."""
    return data_inputs(node) if node.op_type in PASS_THROUGH_OPS else []


def _decoded_tensors(model: Model, decode: frozenset[str]) -> set[str]:
    """Returns the tail's tensors that hold decoded values, as opposed to the last layers' rearranged logits."""
    tail = [node for node in model.nodes if node.name in decode]
    decoded = downstream(tail, starts=lambda node: node.op_type not in PASS_THROUGH_OPS, edges=_pass_through_inputs)
    # A MatMul's bias is an Add of its own, and still part of the last layer.
    for add in model.nodes_of("Add"):
        for source in map(model.producer.get, add.input):
            if source and source.op_type == "MatMul" and source.name not in decode:
                decoded.discard(add.output[0])
    return decoded


# Each check, with the runtimes that it is for (None: all) and the nodes that it looks at. The DLA takes its scales
# from a calibration cache, so Q/DQ placement has no effect there.
TENSORRT, GPU = ("tensorrt", "tensorrt-dla"), ("tensorrt",)
CHECKS: tuple[tuple[LintRule, tuple[str, ...] | None, tuple[str, ...]], ...] = (
    (_scale_values, None, ("pair",)),
    (_scale_counts, None, ("pair", "repeat")),
    (_pairs_agree, None, ("pair",)),
    (_opset, None, ("pair",)),
    (_float_inputs, None, ("pair",)),
    (_operand_types, None, ("layer", "other")),
    (_weight_axes, None, ("layer",)),
    (_constant_parameters, TENSORRT, ("pair",)),
    (_code_types, TENSORRT, ("pair",)),
    (_activation_scales, TENSORRT, ("layer",)),
    (_operand_codes, TENSORRT, ("layer",)),
    (_operators, TENSORRT, ("layer", "other")),
    (_half_quantized, GPU, ("layer",)),
    (_across_subgraphs, GPU, ("layer",)),
    (_transposed_convs, GPU, ("layer",)),
    (_lone_fp32_layers, GPU, ("layer",)),
)
