"""Finding, by structure, a model's last layers and the decode arithmetic behind them.

    Conv ── Reshape ── Softmax ── Conv(1 channel) ── Mul(stride) ──┐ boxes, 0..640
                                                                   Concat ── output
    Conv ── Reshape ── Sigmoid ────────────────────────────────────┘ scores, 0..1

One scale cannot serve both ranges, and noise here reaches the output unfiltered.
"""

from dataclasses import dataclass

from onnx import NodeProto

from pipeline.core.graph.model import Model, Specs
from pipeline.core.graph.nodes import outputs_of, reads
from pipeline.core.graph.operators import LAYOUT_OPS, QDQ_OPS, SCORE_OPS, SELECTION_OPS, WEIGHTED_OPS, is_plugin
from pipeline.core.graph.traversal import constant_tensors, downstream, producer_chain, upstream, value_reads


@dataclass(frozen=True)
class Tail:
    """The nodes at a model's end. `decode` and `last_layers` are empty unless the model ends as a detector does."""

    decode: frozenset[str]
    last_layers: frozenset[str]
    final_layers: frozenset[str]  # the weighted layers that feed no other, in any model


def find_tail(model: Model, specs: Specs) -> Tail:
    """Returns the model's final layers and, if it is a detector, the decode nodes after them."""
    constants, layers, layer_inputs = constant_tensors(model), set(), []
    for node in model.nodes_of(*WEIGHTED_OPS):
        has_weight = sum(name in constants for name in node.input[:2]) == 1
        if has_weight and not _takes_expectation(model, node, specs):
            layers.add(node.name)
            layer_inputs += reads(node)
    feeding = upstream(model.nodes, layer_inputs, value_reads)
    final_nodes, others = [], []
    for node in model.nodes:
        if not feeding.isdisjoint(node.output):
            continue
        if node.name in layers:
            final_nodes.append(node)
        else:
            others.append(node)
    after_final = downstream(others, outputs_of(final_nodes))
    tail = [node for node in others if not after_final.isdisjoint(node.output)]
    final = frozenset(node.name for node in final_nodes)
    if final == layers or not _decodes(tail, specs):
        return Tail(frozenset(), frozenset(), final)
    return Tail(frozenset(node.name for node in tail), final, final)


def _decodes(tail: list[NodeProto], specs: Specs) -> bool:
    """Whether the nodes look like a detector's decode: a Concat and a score activation, or NMS, TopK or a plugin."""
    has_concat = any(node.op_type == "Concat" and specs[node.output[0]].dtype != "int64" for node in tail)
    has_scores = any(node.op_type in SCORE_OPS for node in tail)
    return (has_concat and has_scores) or any(node.op_type in SELECTION_OPS or is_plugin(node) for node in tail)


def _takes_expectation(model: Model, node: NodeProto, specs: Specs) -> bool:
    """Whether the node is a DFL head: one row of weights that reduces a Softmax over distances to its mean."""
    source = model.producer.get(producer_chain(model, node.input[0], (*LAYOUT_OPS, *QDQ_OPS))[-1])
    shape = specs[node.input[1]].shape or (0,)
    single_row = (shape[0] == 1) if node.op_type == "Conv" else (len(shape) == 1 or shape[-1] == 1)
    return source is not None and source.op_type == "Softmax" and single_row
