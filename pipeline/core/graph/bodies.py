"""The bodies of If and Loop nodes as models of their own, and the way back into their graph."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.model_file import from_proto, sort_and_prune
from pipeline.core.graph.nodes import ONE_GRAPH, all_graphs, reads, subgraphs
from pipeline.core.graph.operators import CONTROL_OPS, MULTIPLYING_OPS


class Body(NamedTuple):
    """One branch of an If, or a Loop's body."""

    node: NodeProto
    attribute: str

    @property
    def key(self) -> str:
        """The body's name in a plan."""
        return f"{self.node.name}/{self.attribute}"

    @property
    def graph(self) -> GraphProto:
        return next(each.g for each in self.node.attribute if each.name == self.attribute)


def bodies_of(model: Model) -> list[Body]:
    """Returns the bodies of the main graph's nodes that hold a Conv, a GEMM or the like, at any depth."""
    controls = (node for node in model.nodes if node.op_type in CONTROL_OPS)
    found = (Body(node, each.name) for node in controls for each in node.attribute if each.type == ONE_GRAPH)
    return [body for body in found if any(node.op_type in MULTIPLYING_OPS for node in nested_nodes(body.graph))]


def nested_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yields the nodes of the graph, and of every graph inside it."""
    return (node for inner in all_graphs(graph) for node in inner.node)


def as_model(model: Model, body: Body) -> Model:
    """Returns the body as a model. Its own inputs come first, and then the outer tensors that it reads."""
    proto = ModelProto(ir_version=model.proto.ir_version, opset_import=model.proto.opset_import, graph=body.graph)
    captured = list(dict.fromkeys(reads(helper.make_node("", [], [], body=body.graph))))
    given = [np.int64, np.bool_, *(model.specs[name].dtype for name in body.node.input[2:])]
    for value, dtype in zip(proto.graph.input, given, strict=False):
        if not value.type.tensor_type.elem_type and dtype is not None:
            value.CopyFrom(TensorSpec(value.name, np.dtype(dtype), None).value_info())
    proto.graph.input.extend(model.specs[name].value_info() for name in captured if name not in model.weights)
    weights = {name: model.weights[name] for name in captured if name in model.weights}
    return from_proto(proto, f"{body.key} of {model.label}", weights=weights)


def with_bodies(model: Model, replacements: Mapping[str, Model], kept_names: Container[str]) -> Model:
    """Returns the model with other bodies, by key. What they add is renamed, but for the nodes in `kept_names`."""
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for body in bodies_of(Model(proto, model.weights)):
        if body.key in replacements:
            _replace(body, replacements[body.key], kept_names)
    return sort_and_prune(proto, model.weights, model.label)


def _replace(body: Body, replacement: Model, kept_names: Container[str]) -> None:
    graph, new = body.graph, replacement.to_proto().graph
    known = {name for node in graph.node for name in node.output}
    added = [*replacement.weights, *(name for name in replacement.producer if name not in known)]
    renamed = {name: f"{body.key}/{name}" for name in added}
    for inner in (new, *(each for node in new.node for outer in subgraphs(node) for each in all_graphs(outer))):
        for value in (*inner.initializer, *inner.output):
            value.name = renamed.get(value.name, value.name)
        for node in inner.node:
            for ports in (node.input, node.output):
                ports[:] = [renamed.get(name, name) for name in ports]
    for node in new.node:
        node.name = node.name if node.name in kept_names else f"{body.key}/{node.name}"
    for part in ("node", "initializer", "output"):
        graph.ClearField(part)
        getattr(graph, part).extend(getattr(new, part))
    graph.ClearField("value_info")


def hoisted(model: Model) -> Model:
    """Returns a model for lookups only, in which the nodes of all bodies stand before the node that holds them."""
    proto, weights = ModelProto(), dict(model.weights)
    proto.CopyFrom(model.proto)
    proto.graph.ClearField("node")

    def add_nodes(nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node):
                weights.update((tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer)
                proto.graph.input.extend(graph.input)
                proto.graph.output.extend(graph.output)
                add_nodes(graph.node)
            proto.graph.node.append(node)

    add_nodes(model.nodes)
    return Model(proto, weights, model.label)
