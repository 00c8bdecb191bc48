"""The bodies of If and Loop nodes as models of their own, and the way back into their graph."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.model_file import from_proto, sort_and_prune
from pipeline.core.graph.nodes import (
    ONE_GRAPH,
    all_graphs,
    all_nodes,
    attribute,
    captured,
    initializers_of,
    outputs_of,
    rename_tensors,
    subgraphs,
)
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
        return attribute(self.node, self.attribute)


def bodies_of(model: Model) -> list[Body]:
    """Returns the bodies of the main graph's nodes that hold a Conv, a GEMM or the like, at any depth."""
    bodies = []
    for node in model.nodes_of(*CONTROL_OPS):
        for attr in node.attribute:
            if attr.type == ONE_GRAPH and any(inner.op_type in MULTIPLYING_OPS for inner in all_nodes(attr.g)):
                bodies.append(Body(node, attr.name))
    return bodies


def as_model(model: Model, body: Body) -> Model:
    """Returns the body as a model. Its own inputs come first, and then the outer tensors that it reads."""
    proto = ModelProto(ir_version=model.proto.ir_version, opset_import=model.proto.opset_import, graph=body.graph)
    given = [np.int64, np.bool_, *(model.specs[name].dtype for name in body.node.input[2:])]
    for value, dtype in zip(proto.graph.input, given, strict=False):
        if not value.type.tensor_type.elem_type and dtype is not None:
            value.CopyFrom(TensorSpec(value.name, np.dtype(dtype), None).value_info())
    weights = {}
    for name in dict.fromkeys(captured(body.graph)):
        if name in model.weights:
            weights[name] = model.weights[name]
        else:
            proto.graph.input.append(model.specs[name].value_info())
    return from_proto(proto, f"{body.key} of {model.label}", weights=weights)


def with_bodies(model: Model, replacements: Mapping[str, Model], kept_names: Container[str]) -> Model:
    """Returns the model with other bodies, by key. What they add is renamed, but for the nodes in `kept_names`."""
    proto = model.copy_proto()
    for body in bodies_of(Model(proto, model.weights)):
        if body.key in replacements:
            _replace(body, replacements[body.key], kept_names)
    return sort_and_prune(proto, model.weights, model.label)


def _replace(body: Body, replacement: Model, kept_names: Container[str]) -> None:
    graph, new = body.graph, replacement.to_proto().graph
    added = {*replacement.weights, *replacement.producer.keys() - outputs_of(graph.node)}
    renamed = {name: f"{body.key}/{name}" for name in added}
    for inner in all_graphs(new):
        for value in (*inner.initializer, *inner.output):
            value.name = renamed.get(value.name, value.name)
        rename_tensors(inner.node, renamed)
    for node in new.node:
        if node.name not in kept_names:
            node.name = f"{body.key}/{node.name}"
    for part in ("node", "initializer", "output"):
        graph.ClearField(part)
        getattr(graph, part).extend(getattr(new, part))
    graph.ClearField("value_info")


def hoisted(model: Model) -> Model:
    """Returns a model for lookups only, in which the nodes of all bodies stand before the node that holds them."""
    proto, weights = model.copy_proto(), dict(model.weights)
    proto.graph.ClearField("node")

    def add_nodes(nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node):
                weights.update(initializers_of(graph))
                proto.graph.input.extend(graph.input)
                proto.graph.output.extend(graph.output)
                add_nodes(graph.node)
            proto.graph.node.append(node)

    add_nodes(model.nodes)
    return Model(proto, weights, model.label)
