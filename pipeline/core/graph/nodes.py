"""Attributes, inputs and subgraphs of single ONNX nodes, and topological sorting."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from pipeline.core.errors import InputError

STANDARD_DOMAINS = ("", "ai.onnx")
CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
ONE_GRAPH, MANY_GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Returns the value of a node's attribute, with a string decoded, or `default` if it is absent."""
    for attr in node.attribute:
        if attr.name == name:
            value = onnx.helper.get_attribute_value(attr)
            return value.decode() if isinstance(value, bytes) else value
    return default


def optional_input(node: NodeProto, index: int) -> str:
    """Returns the input's name, or "" where it is left out."""
    return node.input[index] if index < len(node.input) else ""


def constant_value(node: NodeProto) -> np.ndarray | None:
    """Returns the numbers that a Constant node holds; None for any other node."""
    if node.op_type != "Constant":
        return None
    attr = node.attribute[0]
    if attr.name == "value":
        return numpy_helper.to_array(attr.t)
    if attr.name in CONSTANT_TYPES:
        return np.array(onnx.helper.get_attribute_value(attr), CONSTANT_TYPES[attr.name])
    return None


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Returns the graphs in the node's attributes, such as an If's branches."""
    graphs = []
    for attr in node.attribute[:]:  # a slice is read at once, and much faster
        kind = attr.type
        if kind == ONE_GRAPH:
            graphs.append(attr.g)
        elif kind == MANY_GRAPHS:
            graphs += attr.graphs
    return graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yields the graph and every graph nested in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    """Returns the nodes of the graph, and of every graph nested in it."""
    nodes: list[NodeProto] = []
    for inner in all_graphs(graph):
        nodes += inner.node
    return nodes


def initializers_of(graph: GraphProto) -> dict[str, np.ndarray]:
    """Returns a subgraph's initializers as arrays."""
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def tensors_of(graph: GraphProto) -> list[TensorProto]:
    """Returns the tensors that a graph holds itself: its initializers, and those in its nodes' attributes."""
    tensors = list(graph.initializer)
    for node in graph.node:
        for attr in node.attribute:
            if attr.HasField("t"):
                tensors.append(attr.t)
    return tensors


def outputs_of(nodes: Iterable[NodeProto]) -> list[str]:
    """Returns the tensors that the nodes write."""
    names: list[str] = []
    for node in nodes:
        names += filter(None, node.output[:])
    return names


def reads(node: NodeProto) -> list[str]:
    """Returns the node's inputs, followed by the outer tensors that its subgraphs capture."""
    names = list(filter(None, node.input[:]))
    if node.attribute:
        for graph in subgraphs(node):
            names += captured(graph)
    return names


def captured(graph: GraphProto) -> list[str]:
    """Returns the tensors that a subgraph takes from the graphs around it."""
    local = set(outputs_of(graph.node))
    local.update(value.name for value in (*graph.input, *graph.initializer))
    used = []
    for node in graph.node:
        used += reads(node)
    used += [value.name for value in graph.output]
    return [name for name in used if name not in local]


def rename_tensors(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Gives the nodes' inputs and outputs their new names."""
    for node in nodes:
        for ports in (node.input, node.output):
            ports[:] = [names.get(name, name) for name in ports]


def topological_order(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """Returns the nodes in a topological order that keeps the given order wherever it can."""
    listed, producer = list(nodes), {}
    for index, node in enumerate(listed):
        for name in node.output[:]:
            producer[name] = index
    in_degree, successors = [0] * len(listed), defaultdict(list)
    for index, node in enumerate(listed):
        for name in reads(node):
            if name in producer:
                in_degree[index] += 1
                successors[producer[name]].append(index)
    ready = [index for index, count in enumerate(in_degree) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(listed[index])
        for successor in successors[index]:
            in_degree[successor] -= 1
            if not in_degree[successor]:
                heapq.heappush(ready, successor)
    for node, count in zip(listed, in_degree, strict=True):
        if count:
            raise InputError(f"The graph has a cycle at or before node {node.name!r}. Export the model again.")
    return ordered


def unused_name(wanted: str, taken: Container[str]) -> str:
    """Returns `wanted`, with a numeric suffix if it is taken."""
    name, serial = wanted, 1
    while name in taken:
        serial += 1
        name = f"{wanted}_{serial}"
    return name
