"""Lint rules for Q/DQ in a detector's decode tail, which builds and runs but destroys accuracy."""

from collections.abc import Iterator

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import (
    PASS_THROUGH_OPS,
    PROBABILITY_OPS,
    Q,
    data_inputs,
    is_qdq,
)
from pipeline.core.graph.qdq_reader import QdqReader
from pipeline.core.graph.tail import find_tail
from pipeline.core.graph.traversal import derived_only_from, downstream, upstream
from pipeline.qdq.lint.finding import Finding, error, warning

# By judgement: with a coarser step, scores in 0..1 have too few levels to rank detections.
MAX_SCORE_STEP = 1 / 64
# Before the grid is added a box is an offset of about one cell; this step is a pixel at the usual largest stride.
MAX_BOX_OFFSET_STEP = 1 / 32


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
    for node in model.nodes:
        if node.op_type != Q or node.name not in decode or node.name in mixed:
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
        while earlier := [name for name in _pass_through_inputs(node) if name in mixed]:
            node = model.producer[earlier[0]]
        return node.name

    copied_to_outputs = upstream(model.nodes, model.output_names, _pass_through_inputs)
    return {
        node.name: first_concat(node.input[0])
        for node in model.nodes
        if node.op_type == Q and node.input[0] in mixed and node.output[0] in copied_to_outputs
        if qdq.parameters(node).scales.max(initial=0) > MAX_SCORE_STEP
    }


def _pass_through_inputs(node: NodeProto) -> list[str]:
    """Returns the inputs whose values reach the node's output unchanged."""
    return data_inputs(node) if node.op_type in PASS_THROUGH_OPS else []


def _decoded_tensors(model: Model, decode: frozenset[str]) -> set[str]:
    """Returns the tail's tensors that hold decoded values, as opposed to the last layers' rearranged logits."""
    tail = [node for node in model.nodes if node.name in decode]
    decoded = downstream(tail, starts=lambda node: node.op_type not in PASS_THROUGH_OPS, edges=_pass_through_inputs)
    # A MatMul's bias is an Add of its own, and still part of the last layer.
    return decoded - {name for node in model.nodes if _is_bias(model, node, decode) for name in node.output}


def _is_bias(model: Model, node: NodeProto, decode: frozenset[str]) -> bool:
    """Whether the node is the bias Add of a MatMul outside the decode tail."""
    sources = (model.producer.get(name) for name in node.input)
    return node.op_type == "Add" and any(
        source is not None and source.op_type == "MatMul" and source.name not in decode for source in sources
    )
