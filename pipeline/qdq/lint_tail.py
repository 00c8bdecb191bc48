"""Q/DQ that builds and runs, and ruins a detector's answers."""

from collections.abc import Iterator

from onnx import NodeProto

from pipeline.core.model import Model
from pipeline.qdq.findings import Finding, error, warning
from pipeline.qdq.scope import DQ, MOVING_OPS, Q, Scope, is_qdq
from pipeline.qdq.tail import find_tail

CARRYING_OPS = (*MOVING_OPS, Q, DQ, "Concat")
# With a coarser step, scores in 0..1 have fewer levels than a ranking of detections needs.
COARSEST_SCORE_STEP = 1 / 64
# Before the grid is added a box is an offset of about one cell; this step is a pixel at the usual largest stride.
COARSEST_OFFSET_STEP = 1 / 32


def tail_findings(model: Model, scope: Scope, outputs_expected: bool) -> Iterator[Finding]:
    """`outputs_expected`: the runtime wants Q/DQ on the last layers' own outputs."""
    if not any(map(is_qdq, model.nodes)):
        return
    decode, mixed = decode_nodes(model, scope), mixed_quantizers(model, scope)
    for concat, quantize in {concat: quantize for quantize, concat in mixed.items()}.items():
        step = scope.parameters(model.node[quantize]).scales.max()
        message = f"It joins scores in 0..1 with larger values, and {quantize!r} rounds all to steps of {step:.3g}."
        yield error("mixed-concat", concat, message, scope.is_closed_pair(model.node[quantize]))
    decoded, leaving = _decoded_tensors(model, decode), _leaving_tensors(model)
    for node in model.nodes:
        if node.op_type != Q or node.name not in decode or node.name in mixed:
            continue
        fixable = scope.is_closed_pair(node)
        coarse = scope.parameters(node).scales.max(initial=0) > COARSEST_OFFSET_STEP
        if node.input[0] in decoded and (coarse or node.output[0] in leaving):
            message = f"It rounds {node.input[0]!r}, in the arithmetic that decodes boxes and scores."
            yield error("decode-tail", node.name, message, fixable)
        elif node.input[0] in decoded or not outputs_expected:
            message = f"It rounds {node.input[0]!r}, behind the detector's last layers, which costs some accuracy."
            yield warning("decode-tail", node.name, message, fixable)


def decode_nodes(model: Model, scope: Scope) -> frozenset[str]:
    return find_tail(model, scope.specs).decode


def mixed_quantizers(model: Model, scope: Scope) -> dict[str, str]:
    """Each Q that coarsely rounds an output of scores joined with other values, and the Concat that joined them."""
    scores: set[str] = set()
    joined: dict[str, str] = {}
    for node in model.nodes:
        data = _carried(node)
        if node.op_type in ("Sigmoid", "Softmax") or (data and scores.issuperset(data)):
            scores.update(node.output)
        elif earlier := [joined[name] for name in data if name in joined]:
            joined.update(dict.fromkeys(node.output, earlier[0]))
        elif scores.intersection(data):
            joined[node.output[0]] = node.name
    leaving = _leaving_tensors(model)
    return {
        node.name: joined[node.input[0]]
        for node in model.nodes
        if node.op_type == Q and node.input[0] in joined and node.output[0] in leaving
        if scope.parameters(node).scales.max(initial=0) > COARSEST_SCORE_STEP
    }


def _carried(node: NodeProto) -> list[str]:
    """The inputs whose values reach the node's output as they are."""
    if node.op_type not in CARRYING_OPS:
        return []
    return list(node.input if node.op_type == "Concat" else node.input[:1])


def _decoded_tensors(model: Model, decode: frozenset[str]) -> set[str]:
    """Those in the tail that hold more than the last layers' logits, rearranged."""
    decoded: set[str] = set()
    for node in model.nodes:
        if node.name in decode and (node.op_type not in CARRYING_OPS or decoded.intersection(_carried(node))):
            decoded.update(node.output)
    # A MatMul's bias is an Add of its own, and still part of the last layer.
    return decoded - {name for node in model.nodes if _is_bias(model, node, decode) for name in node.output}


def _is_bias(model: Model, node: NodeProto, decode: frozenset[str]) -> bool:
    sources = (model.producer.get(name) for name in node.input)
    return node.op_type == "Add" and any(
        source is not None and source.op_type == "MatMul" and source.name not in decode for source in sources
    )


def _leaving_tensors(model: Model) -> set[str]:
    """Those whose values reach an output as they are."""
    leaving = set(model.output_names)
    for node in reversed(model.nodes):
        if leaving.intersection(node.output):
            leaving.update(_carried(node))
    return leaving
