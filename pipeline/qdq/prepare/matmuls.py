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
    composite = [node for node in model.nodes_of(*COMPOSITE_OPS) if node.domain in STANDARD_DOMAINS]
    if not composite:
        return model
    editor = Editor(model)
    for node in composite:
        if node.op_type == "Einsum":
            _rewrite_einsum(_Steps(editor, node))
        else:
            _rewrite_attention(_Steps(editor, node))
    return editor.finish()


@dataclass
class _Steps:
    """Adds nodes that are named after the one that they replace."""

    editor: Editor
    node: NodeProto

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.editor.add(op, f"{self.node.name}_{op}", inputs, (), **attributes)

    def number(self, value: float) -> str:
        return self.editor.constant(f"{self.node.name}_constant", np.float32(value))

    def integers(self, values: Any) -> str:
        return self.editor.constant(f"{self.node.name}_indices", np.array(values, np.int64))

    def transposed(self, tensor: str, order: list[int]) -> str:
        if order == sorted(order):
            return tensor
        return self.add("Transpose", tensor, perm=order)

    def reshaped(self, tensor: str, shape: list[int]) -> str:
        """Returns the tensor in this shape, where 0 keeps an axis."""
        return self.add("Reshape", tensor, self.editor.constant(f"{self.node.name}_shape", np.array(shape, np.int64)))

    def by_head(self, tensor: str, heads: int) -> str:
        return self.transposed(self.reshaped(tensor, [0, 0, heads, -1]), [0, 2, 1, 3])

    def with_past(self, tensor: str, port: int) -> str:
        """Appends the keys or values to their cache, and writes the result to the node's output for it."""
        past, present = optional_input(self.node, 3 + port), self.node.output[port : port + 1]
        if past:
            tensor = self.add("Concat", past, tensor, axis=2)
        if any(present):
            self.editor.add("Identity", f"{self.node.name}_present", [tensor], present)
        return tensor

    def masked(self, scores: str) -> str:
        """Applies the node's mask, and its causal one."""
        mask, past = optional_input(self.node, 3), optional_input(self.node, 4)
        if mask and self.editor.model.specs[mask].dtype == np.bool_:
            scores = self.add("Where", mask, scores, self.number(MASKED_SCORE))
        elif mask:
            scores = self.add("Add", scores, mask)
        if not attribute(self.node, "is_causal", 0):
            return scores
        queries, keys = self._positions(self._size(scores, 2)), self._positions(self._size(scores, 3))
        if past:
            queries = self.add("Add", queries, self._size(past, 2))
        is_later = self.add("Greater", keys, self.add("Unsqueeze", queries, self.integers([1])))
        return self.add("Where", is_later, self.number(MASKED_SCORE), scores)

    def _size(self, tensor: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", tensor), self.integers(axis))

    def _positions(self, count: str) -> str:
        return self.add("Range", self.integers(0), count, self.integers(1))


def _rewrite_einsum(steps: _Steps) -> None:
    """Replaces a matrix product. Diagonals, sums and elementwise products stay."""
    editor, node = steps.editor, steps.node
    specs = [editor.model.specs[name] for name in node.input]
    if len(specs) != 2 or specs[0].shape is None or specs[1].shape is None or not specs[0].is_float:
        return
    (first, second), result = read_equation(node, [specs[0].rank, specs[1].rank])
    if specs[0].name in editor.model.weights:
        specs, first, second = specs[::-1], second, first
    batch = [label for label in result if label in first and label in second]
    summed = [label for label in first if label in second and label not in result]
    rows = [label for label in result if label not in second]
    columns = [label for label in result if label not in first]
    is_product = len(first) == len(batch + rows + summed) and len(second) == len(batch + summed + columns)
    if not (is_product and summed and columns and rows):
        return
    sizes = {}
    for labels, spec in zip((first, second), specs, strict=True):
        for label, size in zip(labels, spec.shape or (), strict=True):
            if isinstance(size, int):
                sizes[label] = size
    merged_rows = rows if batch else []  # without a batch, MatMul takes any number of leading axes
    merged = []
    for group in (merged_rows, summed, columns):
        if len(group) != 1:
            merged += group
    unknown = {*merged_rows, *summed, *columns} - sizes.keys()
    if not unknown.isdisjoint(merged) or (merged and len(unknown) > 1):  # a Reshape infers one size at most
        return
    if batch:
        left = _arranged(steps, specs[0].name, first, batch, [rows, summed], sizes)
    else:
        left = _arranged(steps, specs[0].name, first, rows, [summed], sizes)
    right = _arranged(steps, specs[1].name, second, batch, [summed, columns], sizes)
    product = editor.replace(node.name, "MatMul", [left, right])
    if len(columns) > 1 or len(merged_rows) > 1:
        spread = [sizes.get(label, -1) for label in merged_rows + columns]
        product = steps.reshaped(product, [0] * len(batch or rows) + spread)
    product = steps.transposed(product, [(batch + rows + columns).index(label) for label in result])
    editor.rename_output(product, node.output[0])


def _arranged(
    steps: _Steps, tensor: str, labels: str, kept: list[str], groups: list[list[str]], sizes: dict[str, int]
) -> str:
    """Returns an operand with the `kept` axes first, and then one axis for each group."""
    order, merged_sizes = list(map(labels.index, kept)), []
    for group in groups:
        order += map(labels.index, group)
        merged_sizes.append(math.prod(sizes.get(label, -1) for label in group))
    if tensor in steps.editor.model.weights:
        weight = steps.editor.model.weights[tensor].transpose(order)
        weight = weight.reshape(*weight.shape[: len(kept)], *merged_sizes)
        return steps.editor.constant(f"{steps.node.name}_weight", weight.copy())
    tensor = steps.transposed(tensor, order)
    if len(order) == len(kept) + len(groups):
        return tensor
    return steps.reshaped(tensor, [0] * len(kept) + merged_sizes)


def _rewrite_attention(steps: _Steps) -> None:
    """Replaces an Attention that has fixed head sizes, and no further outputs."""
    editor, node = steps.editor, steps.node
    if any(node.input[6:]) or any(node.output[3:]) or not {each.name for each in node.attribute} <= KNOWN_ATTRIBUTES:
        return
    specs = [editor.model.specs[name] for name in node.input[:3]]
    is_flat = specs[0].rank == 3
    if is_flat:
        heads = [attribute(node, f"{side}_num_heads") for side in ("q", "kv", "kv")]
    else:
        heads = [spec.size(1) for spec in specs]
    widths = [spec.size(-1) for spec in specs]
    if not all(heads + widths):
        return
    query, key, value = node.input[:3]
    if is_flat:
        widths = [width // count for width, count in zip(widths, heads, strict=True)]
        query, key, value = map(steps.by_head, (query, key, value), heads)
    for port in range(1, len(node.output)):
        editor.set_output(node.name, port, "")
    key, value = steps.with_past(key, 1), steps.with_past(value, 2)
    if heads[0] != heads[1]:
        shared = steps.integers(np.arange(heads[0]) // (heads[0] // heads[1]))
        key, value = steps.add("Gather", key, shared, axis=1), steps.add("Gather", value, shared, axis=1)
    scaled = steps.add("Mul", query, steps.number(attribute(node, "scale", widths[0] ** -0.5)))
    scores = steps.add("MatMul", scaled, steps.transposed(key, [0, 1, 3, 2]))
    cap = attribute(node, "softcap", 0)
    if cap:
        scores = steps.add("Mul", steps.add("Tanh", steps.add("Div", scores, steps.number(cap))), steps.number(cap))
    result = editor.replace(node.name, "MatMul", [steps.add("Softmax", steps.masked(scores), axis=-1), value])
    if is_flat:
        result = steps.reshaped(steps.transposed(result, [0, 2, 1, 3]), [0, 0, heads[0] * widths[2]])
    editor.rename_output(result, node.output[0])
