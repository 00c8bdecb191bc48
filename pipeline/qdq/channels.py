"""Following a per-channel factor or an offset through the nodes that pass it on, to those at which it ends."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute
from pipeline.core.graph.operators import SHAPE_OPS

# Gives the tensors to which a node passes on what this tensor of it carries; none where that ends at the node.
Passage = Callable[[NodeProto, str], Sequence[str]]


@dataclass
class Route:
    """All that a factor or an offset reaches."""

    tensors: dict[str, None] = field(default_factory=dict)
    through: dict[str, NodeProto] = field(default_factory=dict)
    ends: list[tuple[NodeProto, str]] = field(default_factory=list)  # each with the tensor that it reads or writes
    leaves_model: bool = False  # it holds an output, or when followed upstream an input


def follow(model: Model, starts: Iterable[str], passage: Passage, upstream_too: bool = False) -> Route:
    """Returns the route from these tensors."""
    route, pending = Route(), list(starts)
    while pending:
        tensor = pending.pop()
        if tensor in route.tensors:
            continue
        route.tensors[tensor] = None
        nodes = [node for node in model.consumers(tensor) if node.op_type not in SHAPE_OPS]
        if upstream_too and tensor in model.producer:
            nodes.insert(0, model.producer[tensor])
        route.leaves_model |= tensor in model.output_names or (upstream_too and tensor not in model.producer)
        for node in nodes:
            # A Resize that extrapolates fills with a constant, which would carry nothing.
            fills = attribute(node, "coordinate_transformation_mode", "") == "tf_crop_and_resize"
            if node.domain in STANDARD_DOMAINS and not fills and (onward := passage(node, tensor)):
                route.through[node.name] = node
                pending += onward
            else:
                route.ends.append((node, tensor))
    return route
