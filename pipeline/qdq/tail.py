"""Finding, by structure, a model's last layers and the decode arithmetic behind them.

    Conv ── Reshape ── Softmax ── Conv(1 channel) ── Mul(stride) ──┐ boxes, 0..640
                                                                   Concat ── output
    Conv ── Reshape ── Sigmoid ────────────────────────────────────┘ scores, 0..1

One scale cannot serve both ranges, and noise here reaches the output unfiltered.
"""

from dataclasses import dataclass

from onnx import NodeProto

from pipeline.core.cost import Specs
from pipeline.core.model import Model
from pipeline.core.nodes import reads
from pipeline.core.plan import WEIGHTED_OPS
from pipeline.core.runner import is_plugin
from pipeline.qdq.fold import constant_tensors

SHAPE_OPS = ("Shape", "Size")
LAYOUT_OPS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast")
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
SQUASHING_OPS = ("Sigmoid", "Softmax", "Exp", "ArgMax")
SELECTING_OPS = ("NonMaxSuppression", "TopK")


@dataclass(frozen=True)
class Tail:
    """`decode` and `last_layers` are empty unless the model ends as a detector does."""

    decode: frozenset[str]
    last_layers: frozenset[str]
    final_layers: frozenset[str]  # the weighted layers that feed no other, in any model


def find_tail(model: Model, specs: Specs) -> Tail:
    constants = constant_tensors(model)
    layers = {
        node.name
        for node in model.nodes
        if node.op_type in WEIGHTED_OPS
        and sum(name in constants for name in node.input[:2]) == 1
        and not _takes_expectation(model, node, specs)
    }
    feeding: set[str] = set()
    for node in reversed(model.nodes):
        if (node.name in layers or node.name in feeding) and node.op_type not in SHAPE_OPS:
            feeding.update(model.producer[name].name for name in reads(node) if name in model.producer)
    final = frozenset(layers - feeding)
    behind = {name for layer in final for name in model.node[layer].output}
    tail = []
    for node in model.nodes:
        if node.name not in feeding and node.name not in layers and behind.intersection(reads(node)):
            tail.append(node)
            behind.update(filter(None, node.output))
    if final == layers or not _decodes(tail, specs):
        return Tail(frozenset(), frozenset(), final)
    return Tail(frozenset(node.name for node in tail), final, final)


def _decodes(tail: list[NodeProto], specs: Specs) -> bool:
    joins = any(node.op_type == "Concat" and specs[node.output[0]].dtype != "int64" for node in tail)
    squashes = any(node.op_type in SQUASHING_OPS for node in tail)
    return (joins and squashes) or any(node.op_type in SELECTING_OPS or is_plugin(node) for node in tail)


def _takes_expectation(model: Model, node: NodeProto, specs: Specs) -> bool:
    """Distribution focal loss: a Softmax over distances, reduced to its mean by one row of weights."""
    source = model.producer.get(node.input[0])
    while source is not None and source.op_type in (*LAYOUT_OPS, *QDQ_OPS):
        source = model.producer.get(source.input[0])
    shape = specs[node.input[1]].shape or (0,)
    single_row = shape[0] == 1 if node.op_type == "Conv" else len(shape) == 1 or shape[-1] == 1
    return source is not None and source.op_type == "Softmax" and single_row
