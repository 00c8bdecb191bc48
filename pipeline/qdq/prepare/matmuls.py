"""Rewriting Einsum and opset 23's Attention with MatMuls, which every TensorRT builds and can run in INT8.

    x ── Transpose ── Reshape ── MatMul ── Reshape ── Transpose      An Einsum that is a matrix product keeps its name.
    w, rearranged once ───────────┘                                  Each step appears only where it is needed.

Attention becomes MatMul, Softmax and MatMul. TensorRT has the operator only in its newest versions, and not in FP32.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import read_equation
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import COMPOSITE_OPS

MASKED_SCORE = -1e4  # as in BERT: low enough for a Softmax, and within FP16's range
KNOWN_ATTRIBUTES = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "softmax_precision"}


def as_matmuls(model: Model) -> Model:
    """Returns the model with each Einsum and Attention rewritten, where its form allows that."""
    composite = [node for node in model.nodes if node.op_type in COMPOSITE_OPS and node.domain in STANDARD_DOMAINS]
    if not composite:
        return model
    editor = Editor(model)
    for node in composite:
        (rewrite_einsum if node.op_type == "Einsum" else rewrite_attention)(editor, node)
    return editor.finish()


def rewrite_einsum(editor: Editor, node: NodeProto) -> bool:
    """Replaces the node, and returns whether it could: diagonals, sums and elementwise products stay."""
    model, names = editor.model, list(node.input)
    shapes = [model.specs[name].shape for name in names]
    if len(names) != 2 or None in shapes or not model.specs[names[0]].is_float:
        return False
    (first, second), result = read_equation(node, [len(shape or ()) for shape in shapes])
    if names[0] in model.weights:
        names, shapes, first, second = names[::-1], shapes[::-1], second, first
    batch = [label for label in result if label in first and label in second]
    summed = [label for label in first if label in second and label not in result]
    rows, columns = ([label for label in result if label not in other] for other in (second, first))
    is_product = len(first) == len(batch + rows + summed) and len(second) == len(batch + summed + columns)
    sizes = {
        label: size
        for labels, shape in zip((first, second), shapes, strict=True)
        for label, size in zip(labels, shape or (), strict=True)
        if isinstance(size, int)
    }
    merged_rows = rows if batch else []  # without a batch, MatMul takes any number of leading axes
    merged = [label for group in (merged_rows, summed, columns) if len(group) != 1 for label in group]
    if not (is_product and summed and columns and rows) or not sizes.keys() >= set(merged):
        return False

    def arranged(name: str, labels: str, kept: list[str], groups: list[list[str]]) -> str:
        order = [labels.index(label) for label in (*kept, *(label for group in groups for label in group))]
        is_plain = all(len(group) == 1 for group in groups)
        shape = [0] * len(kept) + [math.prod(sizes.get(label, -1) for label in group) for group in groups]
        if name in model.weights:
            weight = model.weights[name].transpose(order)
            return editor.constant(
                f"{node.name}_weight", weight.reshape(*weight.shape[: len(kept)], *shape[len(kept) :]).copy()
            )
        name = transposed(editor, node, name, order)
        return name if is_plain else reshaped(editor, node, name, shape)

    if sum(label not in sizes for label in (*merged_rows, *summed, *columns)) > 1 and merged:
        return False  # a Reshape infers one size at most
    left = arranged(names[0], first, batch, [rows, summed]) if batch else arranged(names[0], first, rows, [summed])
    right = arranged(names[1], second, batch, [summed, columns])
    product = editor.replace(node.name, "MatMul", [left, right])
    if len(columns) > 1 or len(merged_rows) > 1:
        kept = len(batch) if batch else len(rows)
        product = reshaped(editor, node, product, [0] * kept + [sizes.get(each, -1) for each in merged_rows + columns])
    product = transposed(editor, node, product, [(batch + rows + columns).index(label) for label in result])
    editor.rename_output(product, node.output[0])
    return True


def transposed(editor: Editor, node: NodeProto, tensor: str, order: list[int]) -> str:
    """Returns the tensor with its axes in this order."""
    return tensor if order == sorted(order) else editor.add("Transpose", f"{node.name}_Transpose", [tensor], perm=order)


def reshaped(editor: Editor, node: NodeProto, tensor: str, shape: list[int]) -> str:
    """Returns the tensor in this shape, where 0 keeps an axis."""
    sizes = editor.constant(f"{node.name}_shape", np.array(shape, np.int64))
    return editor.add("Reshape", f"{node.name}_Reshape", [tensor, sizes])


def rewrite_attention(editor: Editor, node: NodeProto) -> bool:
    """Replaces the node, and returns whether it could: it must have fixed head sizes, and no further outputs."""
    shapes = [editor.model.specs[name].shape or () for name in node.input[:3]]
    if any(node.input[6:]) or any(node.output[3:]) or not {each.name for each in node.attribute} <= KNOWN_ATTRIBUTES:
        return False
    is_flat = len(shapes[0]) == 3
    heads: list[Any] = [
        attribute(node, f"{side}_num_heads") if is_flat else (shape or (0, None))[1]
        for side, shape in zip(("q", "kv", "kv"), shapes, strict=True)
    ]
    widths = [shape[-1] for shape in shapes if shape and isinstance(shape[-1], int)]
    if len(widths) < 3 or not all(isinstance(count, int) for count in heads):
        return False
    widths = [width // count if is_flat else width for width, count in zip(widths, heads, strict=True)]
    steps = _Steps(editor, node)
    query, key, value = map(steps.by_head, node.input[:3], heads) if is_flat else node.input[:3]
    for port in range(1, len(node.output)):
        editor.set_output(node.name, port, "")
    key, value = (steps.with_past(tensor, port) for port, tensor in ((1, key), (2, value)))
    if heads[0] != heads[1]:
        shared = steps.integers(np.arange(heads[0]) // (heads[0] // heads[1]))
        key, value = (steps.add("Gather", tensor, shared, axis=1) for tensor in (key, value))
    scaled = steps.add("Mul", query, steps.number(attribute(node, "scale", widths[0] ** -0.5)))
    scores = steps.add("MatMul", scaled, transposed(editor, node, key, [0, 1, 3, 2]))
    if cap := attribute(node, "softcap", 0):
        scores = steps.add("Mul", steps.add("Tanh", steps.add("Div", scores, steps.number(cap))), steps.number(cap))
    result = editor.replace(node.name, "MatMul", [steps.add("Softmax", steps.masked(scores), axis=-1), value])
    if is_flat:
        result = reshaped(editor, node, transposed(editor, node, result, [0, 2, 1, 3]), [0, 0, heads[0] * widths[2]])
    editor.rename_output(result, node.output[0])
    return True


@dataclass
class _Steps:
    """Adds nodes that are named after the Attention."""

    editor: Editor
    node: NodeProto

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.editor.add(op, f"{self.node.name}_{op}", inputs, (), **attributes)

    def number(self, value: float) -> str:
        return self.editor.constant(f"{self.node.name}_constant", np.float32(value))

    def integers(self, values: Any) -> str:
        return self.editor.constant(f"{self.node.name}_indices", np.array(values, np.int64))

    def by_head(self, tensor: str, heads: int) -> str:
        split = reshaped(self.editor, self.node, tensor, [0, 0, heads, -1])
        return transposed(self.editor, self.node, split, [0, 2, 1, 3])

    def with_past(self, tensor: str, port: int) -> str:
        """Appends the keys or values to their cache, and writes the result to the node's output for it."""
        past, present = optional_input(self.node, 3 + port), self.node.output[port : port + 1]
        tensor = self.add("Concat", past, tensor, axis=2) if past else tensor
        if any(present):
            self.editor.add("Identity", f"{self.node.name}_present", [tensor], present)
        return tensor

    def masked(self, scores: str) -> str:
        """Applies the node's mask, and its causal one."""
        if mask := optional_input(self.node, 3):
            is_boolean = self.editor.model.specs[mask].dtype == np.bool_
            scores = (
                self.add("Where", mask, scores, self.number(MASKED_SCORE))
                if is_boolean
                else self.add("Add", scores, mask)
            )
        if not attribute(self.node, "is_causal", 0):
            return scores
        queries, keys = (self._positions(self._size(scores, axis)) for axis in (2, 3))
        if past := optional_input(self.node, 4):
            queries = self.add("Add", queries, self._size(past, 2))
        is_later = self.add("Greater", keys, self.add("Unsqueeze", queries, self.integers([1])))
        return self.add("Where", is_later, self.number(MASKED_SCORE), scores)

    def _size(self, tensor: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", tensor), self.integers(axis))

    def _positions(self, count: str) -> str:
        return self.add("Range", self.integers(0), count, self.integers(1))
