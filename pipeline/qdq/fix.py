"""Repairs for the linter's findings. Each says whether the model computes something else afterwards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from pipeline.core.editor import Editor
from pipeline.core.model import Model
from pipeline.core.nodes import optional_input
from pipeline.core.plan import WEIGHTED_OPS
from pipeline.core.target import Scheme, Target
from pipeline.qdq.bypass import Clamps, bypass, real_range
from pipeline.qdq.grid import weight_grid
from pipeline.qdq.lint import lint, needed_opset
from pipeline.qdq.lint_tail import decode_nodes, mixed_quantizers
from pipeline.qdq.opset import raise_opset
from pipeline.qdq.read import constant_values, fold
from pipeline.qdq.scope import DQ, Q, Scope, is_qdq

INT8_MAX = 127


@dataclass(frozen=True)
class Change:
    rule: str
    nodes: list[str]
    what: str
    changes_arithmetic: bool

    def __str__(self) -> str:
        where = repr(self.nodes[0]) + (f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else "")
        effect = "This changes the arithmetic." if self.changes_arithmetic else "The arithmetic is the same."
        return f"fixed [{self.rule}] {where}: {self.what} {effect}"


# What was done to a node, and whether that changes the arithmetic.
Outcome = tuple[str, bool]
Repair = Callable[[Editor, Scope, list[NodeProto]], dict[str, Outcome]]


def repair(model: Model, target: Target | None = None) -> tuple[Model, list[Change]]:
    changes, findings = [], lint(model, target=target)
    if early := [finding.node for finding in findings if finding.rule == "opset" and finding.fixable]:
        scope = Scope.of(model)
        model = raise_opset(model, max(needed_opset(scope, model.node[name]) for name in early))
        changes.append(Change("opset", early, f"Raised the model's opset to {model.opset}.", False))
        findings = lint(model, target=target)
    for rule, apply in REPAIRS.items():
        names = dict.fromkeys(finding.node for finding in findings if finding.rule == rule and finding.fixable)
        if not names:
            continue
        editor = Editor(model)
        outcomes = apply(editor, Scope.of(model), [model.node[name] for name in names])
        for outcome in dict.fromkeys(outcomes.values()):
            changes.append(Change(rule, [name for name, own in outcomes.items() if own == outcome], *outcome))
        model = editor.finish()
        findings = lint(model, target=target)
    return model, changes


def _pair(scope: Scope, node: NodeProto) -> list[NodeProto]:
    """The Q (if any) and every DQ that share the node's codes."""
    quantize = node if node.op_type == Q else scope.quantizer_of(node)
    members = [] if quantize is None else scope.pair_nodes(quantize) or [quantize]
    return list({member.name: member for member in (*members, node) if is_qdq(member)}.values())


def _set_parameters(editor: Editor, scope: Scope, node: NodeProto, scale: np.ndarray) -> None:
    """Makes the node's pair symmetric INT8 with this scale."""
    scale = scale.reshape(np.asarray(scope.parameters(node).scale).shape)
    zero = editor.constant(f"{node.name}_zero_point", np.zeros(scale.shape, np.int8))
    for member in _pair(scope, node):
        dtype = scope.spec(member.input[1]).dtype or np.dtype(np.float32)
        editor.set_input(member.name, 1, editor.constant(f"{member.name}_scale", scale.astype(dtype)))
        editor.set_input(member.name, 2, zero)
        if member.op_type == Q:
            editor.nodes[member.name].attrs.pop("output_dtype", None)
    for member in scope.pair_nodes(node) if node.op_type == Q else ():
        if member.op_type == "Cast":
            editor.nodes[member.name].attrs["to"] = TensorProto.INT8


def _find_axes(editor: Editor, scope: Scope, nodes: list[NodeProto]) -> dict[str, Outcome]:
    for node in nodes:
        shape = scope.spec(node.input[0]).shape or ()
        editor.nodes[node.name].attrs["axis"] = shape.index(scope.parameters(node).scales.size)
    return {
        node.name: ("Set `axis` to the only axis with as many channels as there are scales.", False) for node in nodes
    }


def _add_zero_points(editor: Editor, scope: Scope, nodes: list[NodeProto]) -> dict[str, Outcome]:
    outcomes = {}
    for node in nodes:
        found = scope.parameters(node)
        _set_parameters(editor, scope, node, found.scales)
        unsigned = found.codes == "uint8"
        what = "Added an INT8 zero point" + (", as TensorRT assumes; ONNX Runtime assumed UINT8." if unsigned else ".")
        outcomes[node.name] = what, unsigned
    return outcomes


def _clear_tail(editor: Editor, scope: Scope, _: list[NodeProto]) -> dict[str, Outcome]:
    """The whole tail goes back to float, with the constants that it reads."""
    model = editor.model
    decode = decode_nodes(model, scope) | set(mixed_quantizers(model, scope))
    tail = [node for node in model.nodes if node.name in decode]
    quantizers = {node.name: node for node in tail if node.op_type == Q and scope.is_closed_pair(node)}
    operands = (
        scope.origin(name) for node in tail if not is_qdq(node) for name in node.input if scope.is_constant(name)
    )
    stored = {}
    for dequantize in (origin.node for origin in operands if origin):
        if any(
            reader.op_type in WEIGHTED_OPS and reader.name not in decode
            for reader in scope.readers(dequantize.output[0])
        ):
            continue
        if quantize := scope.quantizer_of(dequantize):
            quantizers[quantize.name] = quantize
        else:
            stored[dequantize.name] = dequantize
    fold(editor, list(stored.values()))
    bypass(editor, scope, quantizers.values())
    rounded = (
        "Stored the tail's constants as float. The file holds them rounded: quantize the float model to do better."
    )
    return dict.fromkeys(quantizers, ("Removed the Q/DQ.", True)) | dict.fromkeys(stored, (rounded, False))


def _float_biases(editor: Editor, _: Scope, nodes: list[NodeProto]) -> dict[str, Outcome]:
    fold(editor, nodes)
    return {node.name: ("Stored the INT32 values as the floats that they stand for.", False) for node in nodes}


def _make_symmetric(editor: Editor, scope: Scope, nodes: list[NodeProto]) -> dict[str, Outcome]:
    outcomes, clamps, done = {}, Clamps(scope), set[str]()
    stored = constant_values(editor.model, [node.input[0] for node in nodes if _is_stored(scope, node)])
    for node in nodes:
        found = scope.parameters(node)
        if node.name in done:
            continue
        done.update(member.name for member in _pair(scope, node))
        centred = found.codes == "uint8" and bool((found.zeros == INT8_MAX + 1).all())
        lowest, highest = real_range(found)
        scale = found.scales if centred else np.maximum(-lowest, highest) / INT8_MAX
        _set_parameters(editor, scope, node, scale)
        if _is_stored(scope, node):
            _recode(editor, scope, node, stored[node.input[0]], scale)
        elif node.op_type == Q and (clamped := clamps.restore(editor, node, node.input[0])) != node.input[0]:
            editor.set_input(node.name, 0, clamped)
        outcomes[node.name] = (
            ("Moved UINT8 with zero point 128 to INT8.", False)
            if centred
            else ("Made it symmetric INT8 over the same range, at up to twice the step.", True)
        )
    return outcomes


def _is_stored(scope: Scope, node: NodeProto) -> bool:
    """A DQ of codes that the file holds."""
    return node.op_type == DQ and scope.quantizer_of(node) is None


def _recode(editor: Editor, scope: Scope, node: NodeProto, codes: np.ndarray, scale: np.ndarray) -> None:
    found = scope.parameters(node)
    shape = [-1 if found.per_channel and axis == found.axis % codes.ndim else 1 for axis in range(codes.ndim)]
    moved = np.rint((codes - found.zeros.reshape(shape)) * (found.scales / scale).reshape(shape))
    editor.set_input(node.name, 0, editor.constant(f"{node.name}_codes", moved.astype(np.int8)))


def _make_scalar(editor: Editor, scope: Scope, layers: list[NodeProto]) -> dict[str, Outcome]:
    origins = (scope.origin(name) for layer in layers for name in layer.input[:2] if not scope.is_constant(name))
    for member in (member for origin in origins if origin for member in _pair(scope, origin.node)):
        for port in (1, 2):
            values = scope.value(optional_input(member, port))
            if values is not None and values.ndim and values.size == 1:
                editor.set_input(member.name, port, editor.constant(member.input[port], values.reshape(())))
    return {layer.name: ("Made its input's scale a scalar.", False) for layer in layers}


def _requantize_weights(editor: Editor, scope: Scope, layers: list[NodeProto]) -> dict[str, Outcome]:
    outcomes = {}
    for layer in layers:
        port = int(scope.is_constant(layer.input[1]))
        origin = scope.origin(layer.input[port])
        if origin is None or origin.parameters.codes != "int8":
            continue
        quantize = scope.quantizer_of(origin.node)
        source = quantize.input[0] if quantize else origin.node.output[0]
        values, axis = constant_values(editor.model, [source])[source], scope.channel_axis(layer, port)
        grid = weight_grid(values.astype(np.float32), Scheme(), axis, "max", "fp16" if values.itemsize == 2 else "fp32")
        scale = editor.constant(f"{layer.name}_weight_scale", grid.scale.reshape(-1).astype(values.dtype))
        zero = editor.constant(f"{layer.name}_weight_zero_point", np.zeros(grid.scale.size, np.int8))
        tensor = editor.constant(f"{layer.name}_weight", values)
        for op in (Q, DQ):
            tensor = editor.add(op, f"{layer.name}_weight_{op}", [tensor, scale, zero], axis=axis)
        editor.set_input(layer.name, port, tensor)
        outcomes[layer.name] = "Quantized its weight again, along its output channels.", True
    return outcomes


# In this order: a pair needs its axis and its type before its values can be read.
REPAIRS: dict[str, Repair] = {
    "scale-count": _find_axes,
    "missing-zero-point": _add_zero_points,
    "mixed-concat": _clear_tail,
    "decode-tail": _clear_tail,
    "integer-bias": _float_biases,
    "zero-point": _make_symmetric,
    "scale-shape": _make_scalar,
    "weight-axis": _requantize_weights,
}
