"""Finding the dense tensors from which a model's TopK or NMS selects.

Which rows such a node keeps, and in which order, changes with any noise. The tensors before it change smoothly.
"""

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.operators import BEST_OF_OPS, LAYOUT_OPS, SELECTION_OPS, SLICING_OPS, WEIGHTED_OPS
from pipeline.core.graph.traversal import downstream, producer_chain, upstream, value_reads

# On the way from a dense head to its selection, these only rearrange or summarize it.
SUMMARIZING_OPS = (*LAYOUT_OPS, *SLICING_OPS, *BEST_OF_OPS)


def outputs_before_selection(model: Model) -> list[str] | None:
    """Returns the model's outputs, with the dense tensors in place of those selected. None if it selects nothing."""
    layer_inputs = (name for node in model.nodes if node.op_type in WEIGHTED_OPS for name in reads(node))
    feeding_layers = upstream(model.nodes, layer_inputs, value_reads)
    selected = downstream(
        model.nodes, starts=lambda node: node.op_type in SELECTION_OPS and feeding_layers.isdisjoint(node.output)
    )
    if selected.isdisjoint(model.output_names):
        return None
    computed = downstream(model.nodes, starts=lambda node: node.op_type in WEIGHTED_OPS, edges=value_reads)
    entering = (name for node in model.nodes if not selected.isdisjoint(node.output) for name in value_reads(node))
    roots = [producer_chain(model, name, SUMMARIZING_OPS)[-1] for name in entering if name in computed - selected]
    dense = [name for name in dict.fromkeys(roots) if name in model.producer and model.specs[name].is_float]
    # Corner boxes that are computed from a dense head add nothing to the head itself.
    heads = [name for name in dense if not _follows_from(model, name, set(dense) - {name}, computed)]
    return (
        list(dict.fromkeys([*heads, *(name for name in model.output_names if name not in selected)])) if heads else None
    )


def _follows_from(model: Model, tensor: str, others: set[str], computed: set[str]) -> bool:
    """Whether no layer's output reaches the tensor except through the others."""

    def edges(node: NodeProto) -> list[str]:
        return [name for name in value_reads(node) if name in computed and name not in others]

    sources = (model.producer[name] for name in upstream(model.nodes, [tensor], edges))
    return not any(node.op_type in WEIGHTED_OPS for node in sources)
