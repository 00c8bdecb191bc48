"""Graph edits, through onnx-graphsurgeon, that keep the model's interface, metadata and weights in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, ValueInfoProto

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.model_file import sort_and_prune
from pipeline.core.graph.nodes import subgraphs, unused_name
from pipeline.core.memory import moved_to_disk


class Editor:
    """A working copy of a model, addressed by name. `finish` sorts it and drops whatever became unused."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.weights = dict(model.weights)
        self._taken = set(model.names)
        self._graph = gs.import_onnx(model.copy_proto())  # its export renames the tensors that it was given
        self._tensors: dict[str, gs.Tensor] = {tensor.name: tensor for tensor in self._graph.inputs}
        self._inputs: dict[str, TensorSpec] = {}
        self.nodes: dict[str, gs.Node] = {}
        for node in self._graph.nodes:
            self.nodes[node.name] = node
            for tensor in (*node.inputs, *node.outputs):
                self._tensors[tensor.name] = tensor

    def unique_name(self, wanted: str) -> str:
        """Reserves and returns an unused name for a new node or tensor."""
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def constant(self, wanted: str, values: Any) -> str:
        """Adds an initializer and returns its name, which is `wanted` unless that is taken."""
        name = self.unique_name(wanted)
        self.weights[name] = self._stored(np.asarray(values))
        return name

    def add(self, op: str, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node and returns its first output, which is a new tensor unless `outputs` are given."""
        name = self.unique_name(name)
        outputs = outputs or [self.unique_name(f"{name}_output")]
        node = gs.Node(op, name, attributes, [*map(self._tensor, inputs)], [*map(self._tensor, outputs)])
        self.nodes[name] = node
        return outputs[0]

    def remove(self, node: str) -> None:
        """Removes a node. The caller must rewire its consumers."""
        del self.nodes[node]

    def replace(self, node: str, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Puts another operator in a node's place, under its name, and returns its output, which is a new tensor."""
        self.nodes[node].outputs.clear()
        output = self.unique_name(f"{node}_output")
        self.nodes[node] = gs.Node(op, node, attributes, [*map(self._tensor, inputs)], [self._tensor(output)])
        return output

    def rename_output(self, tensor: str, name: str) -> None:
        """Makes the node that writes an unread tensor write to `name` in its place."""
        self.set_output(self._tensors[tensor].inputs[0].name, 0, name)

    def input(self, node: str, index: int) -> str:
        """Returns the name of the tensor that a node's input now reads."""
        return str(self.nodes[node].inputs[index].name)

    def set_input(self, node: str, index: int, tensor: str) -> None:
        """Connects a node's input to a tensor. Optional inputs before it stay empty."""
        inputs = self.nodes[node].inputs
        while len(inputs) <= index:
            inputs.append(gs.Variable.empty())
        inputs[index] = self._tensor(tensor)

    def set_constant(self, node: str, index: int, values: np.ndarray) -> str:
        """Sets a constant input for this node only, and returns its name. A shared constant is not overwritten."""
        inputs = [tensor.name for tensor in self.nodes[node].inputs]
        name = inputs[index] if index < len(inputs) else ""
        unshared = name not in self.model.weights or (self.model.only_consumer(name) and inputs.count(name) == 1)
        if name in self.weights and unshared:
            self.weights[name] = self._stored(values)
        else:
            name = self.constant(f"{node}_input{index}", values)
            self.set_input(node, index, name)
        return name

    def set_output(self, node: str, index: int, tensor: str) -> None:
        """Makes a node's output write to the named tensor."""
        self.nodes[node].outputs[index] = self._tensor(tensor)

    def replace_input(self, name: str, spec: TensorSpec) -> None:
        """Declares another graph input in the place of one that a node now writes."""
        self._inputs[name] = spec

    def finish(self, more_outputs: Sequence[str] = ()) -> Model:
        """Returns the edited model, sorted and pruned, with `more_outputs` as additional graph outputs."""
        proto = self.model.copy_proto()  # graphsurgeon's export would drop metadata and doc strings
        proto.graph.ClearField("node")
        for value in proto.graph.input:
            if value.name in self._inputs:
                value.CopyFrom(self._inputs[value.name].value_info())
        proto.graph.output.extend(ValueInfoProto(name=name) for name in more_outputs)
        self._graph.nodes = list(self.nodes.values())
        proto.graph.node.extend(gs.export_onnx(self._graph, do_type_check=False).graph.node)
        for node in proto.graph.node:
            if node.name in self.model.node:
                _restore_extras(node, self.model.node[node.name])
        return sort_and_prune(proto, self.weights, self.model.label)

    def _stored(self, values: np.ndarray) -> np.ndarray:
        return moved_to_disk(values) if self.model.is_huge else values

    def _tensor(self, name: str) -> gs.Tensor:
        if not name:
            return gs.Variable.empty()
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]


def _restore_extras(node: NodeProto, original: NodeProto) -> None:
    """Restores a node's doc string, metadata and subgraphs, none of which are edited here."""
    if original.doc_string:
        node.doc_string = original.doc_string
    node.metadata_props.extend(original.metadata_props)
    if subgraphs(original):
        node.ClearField("attribute")
        node.attribute.extend(original.attribute)
