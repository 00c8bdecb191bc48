"""Appending arithmetic to a model, one expression at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.model_file import sort_and_prune
from pipeline.core.graph.nodes import attribute

TO_THE_END = np.iinfo(np.int32).max  # TensorRT 8.6 has no wider index
AXES_ARE_INPUTS_FROM = 18  # the opset from which ReduceMax takes its axes so
BLANK_OPSET, BLANK_IR_VERSION = 17, 8


class GraphBuilder:
    """Adds nodes named `prefix/Operator`. Each method takes and returns the names of tensors.

    The model needs opset 13 or later. `specs` are its tensors' shapes, where more is known than it declares.
    """

    def __init__(self, model: Model, prefix: str, specs: Mapping[str, TensorSpec] | None = None) -> None:
        self.model, self.editor, self.prefix = model, Editor(model), prefix
        self.specs = specs or model.specs

    @classmethod
    def blank(cls, inputs: Sequence[TensorSpec], prefix: str, label: str) -> "GraphBuilder":
        """Returns the builder of a new model with these inputs."""
        graph = helper.make_graph([], prefix, [spec.value_info() for spec in inputs], [])
        opsets = [helper.make_opsetid("", BLANK_OPSET)]
        return cls(
            Model(helper.make_model(graph, opset_imports=opsets, ir_version=BLANK_IR_VERSION), {}, label), prefix
        )

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node with one output."""
        return self.editor.add(op, f"{self.prefix}/{op}", inputs, (), **attributes)

    def floats(self, values: Any) -> str:
        """Adds an FP32 constant."""
        return self.editor.constant(f"{self.prefix}/constant", np.array(values, np.float32))

    def integers(self, values: Any) -> str:
        """Adds an INT64 constant."""
        return self.editor.constant(f"{self.prefix}/indices", np.array(values, np.int64))

    def as_float(self, tensor: str) -> str:
        """Casts to FP32, unless the tensor is known to be that."""
        if tensor in self.specs and self.specs[tensor].dtype == np.float32:
            return tensor
        return self.add("Cast", tensor, to=TensorProto.FLOAT)

    def cut(self, tensor: str, start: int, end: int = TO_THE_END, axis: int = 2) -> str:
        """Slices one axis, in FP32. A Concat's whole input is read in its place, so that the others are not needed."""
        if part := self._concatenated(tensor, start, end, axis):
            return self.as_float(part)
        bounds = [self.integers([value]) for value in (start, end, axis)]
        return self.add("Slice", self.as_float(tensor) if tensor in self.specs else tensor, *bounds)

    def join(self, *tables: str) -> str:
        """Puts tables of [N, rows, columns] side by side."""
        return self.add("Concat", *tables, axis=2)

    def swapped(self, table: str) -> str:
        """Swaps a table's rows and columns."""
        return self.add("Transpose", table, perm=[0, 2, 1])

    def reshaped(self, tensor: str, shape: Sequence[int]) -> str:
        """Reshapes. A size of 0 keeps the input's."""
        return self.add("Reshape", tensor, self.integers(shape))

    def unsqueezed(self, tensor: str, *axes: int) -> str:
        """Inserts axes of size 1."""
        return self.add("Unsqueeze", tensor, self.integers(axes))

    def size(self, tensor: str, axis: int) -> str:
        """Returns the size of an axis, as a list of one number."""
        return self.add("Gather", self.add("Shape", tensor), self.integers([axis]))

    def highest(self, table: str, keepdims: int = 1) -> str:
        """Returns the largest value of each row."""
        if self.model.opset >= AXES_ARE_INPUTS_FROM:
            return self.add("ReduceMax", table, self.integers([2]), keepdims=keepdims)
        return self.add("ReduceMax", table, axes=[2], keepdims=keepdims)

    def top(self, values: str, count: str) -> tuple[str, str]:
        """Returns the largest values along the last axis, best first, and their indices."""
        found, places = (self.editor.unique_name(f"{self.prefix}/top_{part}") for part in ("values", "indices"))
        self.editor.add("TopK", f"{self.prefix}/TopK", [values, count], [found, places], axis=-1)
        return found, places

    def divided(self, indices: str, divisor: str) -> tuple[str, str]:
        """Returns the quotients and the remainders of integers."""
        quotients = self.add("Div", indices, divisor)
        return quotients, self.add("Sub", indices, self.add("Mul", quotients, divisor))

    def finish(self, outputs: Mapping[str, str], declared: Sequence[TensorSpec] = ()) -> Model:
        """Returns the model with only these outputs, given as {name: tensor}. `declared` has their types and shapes."""
        for name, tensor in outputs.items():
            if name != tensor:
                self.editor.add("Identity", f"{self.prefix}/Identity", [tensor], [name])
        edited = self.editor.finish(list(outputs))
        known = {spec.name: spec for spec in (*self.model.outputs, *declared)}
        edited.proto.graph.ClearField("output")
        for name in outputs:
            edited.proto.graph.output.append(known.get(name, TensorSpec(name, None, None)).value_info())
        return sort_and_prune(edited.proto, edited.weights, edited.label)

    def _concatenated(self, tensor: str, start: int, end: int, axis: int) -> str | None:
        """Returns the input of a Concat that lies at exactly this range of the tensor."""
        source = self.model.producer.get(tensor)
        if source and source.op_type == "Cast" and self.specs[source.input[0]].dtype == np.float16:
            source = self.model.producer.get(source.input[0])
        if source is None or source.op_type != "Concat":
            return None
        if attribute(source, "axis") not in (axis, axis - len(self.specs[tensor].shape or ())):
            return None
        position = 0
        for name in source.input:
            width = self.specs[name].size(axis)
            if not width:
                return None
            if (position, position + width) == (start, end):
                return name
            position += width
        return None
