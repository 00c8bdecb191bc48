"""What lies upstream and downstream of a tensor. Nodes are in topological order, so one sweep is enough."""

from collections.abc import Callable, Container, Iterable, Sequence

from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import reads, subgraphs
from pipeline.core.graph.operators import RANDOM_OPS, SHAPE_OPS, is_plugin

NodeTest = Callable[[NodeProto], bool]
# The inputs of a node that a sweep follows. None are followed where the sweep should stop at the node.
Edges = Callable[[NodeProto], Sequence[str]]


def downstream(
    nodes: Sequence[NodeProto], tensors: Iterable[str] = (), starts: NodeTest | None = None, edges: Edges = reads
) -> set[str]:
    """Returns the given tensors, the outputs of the `starts` nodes, and every tensor that depends on any of them."""
    found = set(tensors)
    for node in nodes:
        if (starts and starts(node)) or not found.isdisjoint(edges(node)):
            found.update(filter(None, node.output))
    return found


def derived_only_from(
    nodes: Sequence[NodeProto], tensors: Iterable[str] = (), starts: NodeTest | None = None, edges: Edges = reads
) -> set[str]:
    """Returns the given tensors, the outputs of the `starts` nodes, and every tensor that depends on those alone."""
    found = set(tensors)
    for node in nodes:
        followed = edges(node)
        if (starts and starts(node)) or (followed and found.issuperset(followed)):
            found.update(filter(None, node.output))
    return found


def upstream(nodes: Sequence[NodeProto], tensors: Iterable[str], edges: Edges = reads) -> set[str]:
    """Returns the given tensors and every tensor that they depend on."""
    found = set(tensors)
    for node in reversed(nodes):
        if not found.isdisjoint(node.output[:]):
            found.update(edges(node))
    return found


def producer_chain(model: Model, tensor: str, through: Container[str]) -> list[str]:
    """Returns the tensor, then the first input of each producer for as long as its operator is in `through`."""
    chain = [tensor]
    while tensor in model.producer and model.producer[tensor].op_type in through:
        tensor = model.producer[tensor].input[0]
        chain.append(tensor)
    return chain


def value_reads(node: NodeProto) -> list[str]:
    """Returns the tensors whose values the node reads, as opposed to only their shapes."""
    return [] if node.op_type in SHAPE_OPS else reads(node)


def input_dependent(model: Model, edges: Edges = reads) -> set[str]:
    """Returns the model's inputs and every tensor that depends on them."""
    return downstream(model.nodes, model.input_names, edges=edges)


def computed_from_constants(
    nodes: Sequence[NodeProto], constants: Iterable[str], blocks: NodeTest | None = None
) -> set[str]:
    """Returns the constants and what is computed from them alone, except through random and `blocks` nodes."""
    found = set(constants)
    for node in nodes:
        if found.issuperset(reads(node)) and node.op_type not in RANDOM_OPS and not (blocks and blocks(node)):
            found.update(filter(None, node.output))
    return found


def constant_tensors(model: Model) -> set[str]:
    """Returns the weights and the tensors that constant folding can compute from them."""
    return computed_from_constants(model.nodes, model.weights, lambda node: is_plugin(node) or any(subgraphs(node)))


def plugin_dependent(model: Model) -> set[str]:
    """Returns the tensors that ONNX Runtime cannot compute, because they depend on a plugin."""
    return downstream(model.nodes, starts=is_plugin)


def before_plugins(model: Model) -> Model:
    """Returns the part that ONNX Runtime can run. The tensors that enter a plugin replace outputs behind it."""
    hidden = plugin_dependent(model)
    if not hidden:
        return model
    outputs = [name for name in model.output_names if name not in hidden]
    for node in model.nodes:
        if not hidden.isdisjoint(node.output):
            outputs += [name for name in reads(node) if name in model.producer and name not in hidden]
    if not outputs:
        raise InputError(
            f"{model.label} starts with an operator that ONNX Runtime lacks. Export it without that plugin."
        )
    return model.extract(outputs)


class Ties:
    """A union-find over names."""

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}

    def root(self, name: str) -> str:
        """Returns the representative of the name's set."""
        while (parent := self._parent.get(name, name)) != name:
            self._parent[name] = self._parent.get(parent, parent)
            name = parent
        return name

    def join(self, names: Sequence[str]) -> None:
        """Merges the sets of all the names."""
        for name in names[1:]:
            self._parent[self.root(name)] = self.root(names[0])
