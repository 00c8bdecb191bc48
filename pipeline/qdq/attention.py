"""Finding attention in a graph, and what keeps it from the form that TensorRT runs as one kernel.

queries ── MatMul ── scale, mask ── Softmax ── MatMul ──      That form has one head size
keys ────────┘                        values ────┘            for queries, keys and values.
"""

from dataclasses import dataclass

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute
from pipeline.core.graph.operators import MASKING_OPS, QDQ_OPS
from pipeline.core.graph.traversal import producer_chain
from pipeline.core.plan import Plan
from pipeline.qdq.fusion import Dataflow


@dataclass(frozen=True)
class Attention:
    """Two MatMuls of activations with a Softmax between them. Nothing else reads the scores."""

    scores: NodeProto
    softmax: NodeProto
    mixing: NodeProto  # the second MatMul
    between: tuple[NodeProto, ...]  # all nodes between the MatMuls
    transpose: NodeProto | None  # of the Softmax's result, where the values are the left operand
    padding: int  # how much narrower the heads of queries and keys are than those of the values
    key_scaling: tuple[NodeProto, ...]  # the keys' Transpose, and the Mul behind it

    @property
    def values_port(self) -> int:
        return 0 if self.transpose else 1

    @property
    def can_be_rearranged(self) -> bool:
        return bool(self.transpose or self.padding or self.key_scaling)

    def is_rearranged(self, plan: Plan) -> bool:
        """Whether the plan writes it in the fused form. With a node in FP32 it stays as the user has it."""
        if self.softmax.name not in plan.rearranged_attention:
            return False
        for node in (*self.key_scaling, self.scores, *self.between, self.mixing):
            entry = plan.nodes[node.name]
            is_quantized_matmul = entry.quantized and node.op_type == "MatMul" and not entry.wide
            if entry.precision != "fp16" and not is_quantized_matmul:
                return False
        return True


def find_attention(flow: Dataflow) -> list[Attention]:
    """Returns each attention of the graph, in running order."""
    found = []
    for node in flow.nodes:
        if _multiplies_activations(flow, node) and (attention := _starting_at(flow, node)):
            found.append(attention)
    return found


def added_moves(written: Model, float_model: Model) -> set[str]:
    """Returns the Pads and Transposes that rearranging its attention added to a model."""
    operands: list[str] = []
    for attention in find_attention(Dataflow(float_model)):
        for matmul in (attention.scores, attention.mixing):
            if matmul.name in written.node:
                operands += written.node[matmul.name].input
    found = set()
    for operand in operands:
        node = written.producer.get(producer_chain(written, operand, QDQ_OPS)[-1])
        if node and node.op_type in ("Pad", "Transpose") and node.name not in float_model.node:
            found.add(node.name)
    return found


def _multiplies_activations(flow: Dataflow, node: NodeProto) -> bool:
    return node.op_type == "MatMul" and len(flow.data_ports[node.name]) == 2


def _starting_at(flow: Dataflow, scores: NodeProto) -> Attention | None:
    between = []
    node = _only_reader(flow, scores)
    while node and node.op_type in (*MASKING_OPS, "Softmax", "Transpose"):
        between.append(node)
        node = _only_reader(flow, node)
    steps = [each for each in between if each.op_type not in MASKING_OPS]
    if node is None or not _multiplies_activations(flow, node) or not steps:
        return None
    model, softmax, mixing = flow.model, steps.pop(0), node
    rank = model.specs[softmax.input[0]].rank
    if softmax.op_type != "Softmax" or attribute(softmax, "axis", -1) not in (-1, rank - 1):
        return None
    transpose = None
    if steps:
        transpose = between[-1]
        if steps != [transpose] or not _is_transposed_operand(model, transpose, mixing):
            return None
    elif flow.tensor(mixing, 0) != between[-1].output[0]:
        return None
    query_size = _size(model, scores.input[0], -1)
    value_size = _size(model, mixing.input[0], -2) if transpose else _size(model, mixing.input[1], -1)
    padding = max(value_size - query_size, 0) if query_size and _size(model, scores.input[1], -2) else 0
    return Attention(scores, softmax, mixing, tuple(between), transpose, padding, _key_scaling(model, scores))


def _only_reader(flow: Dataflow, node: NodeProto) -> NodeProto | None:
    """An IsNaN doesn't count: with a Where it clears the rows that a mask hides wholly, inside the kernel."""
    readers = [reader for reader, _ in flow.readers[node.output[0]] if reader.op_type != "IsNaN"]
    return readers[0] if len(readers) == 1 and node.output[0] not in flow.outputs else None


def _is_transposed_operand(model: Model, node: NodeProto, mixing: NodeProto) -> bool:
    """Whether the node swaps the last two axes, for the MatMul's right side alone."""
    rank = model.specs[mixing.input[0]].rank
    swaps = rank >= 2 and list(attribute(node, "perm", ())) == [*range(rank - 2), rank - 1, rank - 2]
    return swaps and mixing.input[1] == node.output[0] and model.only_consumer(node.output[0]) is not None


def _size(model: Model, tensor: str, axis: int) -> int:
    """Returns the size of a matrix's axis, or 0 where it is open or unknown."""
    spec = model.specs[tensor]
    return spec.size(axis) if spec.rank >= 2 else 0


def _key_scaling(model: Model, scores: NodeProto) -> tuple[NodeProto, ...]:
    """Returns the Transpose and the Mul of keys that are scaled last, as PyTorch exports them, or nothing."""
    scaling = model.producer.get(scores.input[1])
    if scaling is None or scaling.op_type != "Mul":
        return ()
    transpose = model.producer.get(scaling.input[0])
    if transpose is None or transpose.op_type != "Transpose" or model.only_consumer(transpose.output[0]) is None:
        return ()
    return (transpose, scaling) if model.specs[scaling.input[1]].static_shape in ((), (1,)) else ()
