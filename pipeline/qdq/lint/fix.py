"""Repairs for the linter's findings. Each says whether the model computes something else afterwards."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import optional_input
from pipeline.core.graph.operators import DQ, WEIGHTED_OPS, Q, is_qdq
from pipeline.core.graph.qdq_reader import QdqReader
from pipeline.core.target import Scheme, Target
from pipeline.core.wording import listed
from pipeline.qdq.grid import along, weight_grid
from pipeline.qdq.lint.rules import Finding, decode_nodes, lint, mixed_quantizers, needed_opset
from pipeline.qdq.prepare.opset import raise_opset
from pipeline.qdq.read.bypass import Clamps, bypass
from pipeline.qdq.read.trained import constant_values, fold_nodes

INT8_MAX = 127


@dataclass(frozen=True)
class Change:
    """One repair, and the nodes that it was applied to."""

    rule: str
    nodes: list[str]
    what: str
    changes_arithmetic: bool

    def __str__(self) -> str:
        where = listed([repr(name) for name in self.nodes], 1)
        effect = "This changes the arithmetic." if self.changes_arithmetic else "The arithmetic is the same."
        return f"fixed [{self.rule}] {where}: {self.what} {effect}"


# What was done to a node, and whether that changes the arithmetic.
RepairEffect = tuple[str, bool]
Repair = Callable[[Editor, QdqReader, list[NodeProto]], dict[str, RepairEffect]]


def repair(model: Model, target: Target | None = None) -> tuple[Model, list[Change]]:
    """Returns the model with its fixable findings repaired, and the changes that were made."""
    changes, findings = [], lint(model, target=target)
    opset_nodes = _fixable_nodes(findings, "opset")
    if opset_nodes:
        qdq = QdqReader.of(model)
        model = raise_opset(model, max(needed_opset(qdq, model.node[name]) for name in opset_nodes))
        changes.append(Change("opset", opset_nodes, f"Raised the model's opset to {model.opset}.", False))
        findings = lint(model, target=target)
    for rule, apply in REPAIRS.items():
        names = _fixable_nodes(findings, rule)
        if not names:
            continue
        editor = Editor(model)
        outcomes = apply(editor, QdqReader.of(model), [model.node[name] for name in names])
        by_effect = defaultdict(list)
        for name, effect in outcomes.items():
            by_effect[effect].append(name)
        for effect, nodes in by_effect.items():
            changes.append(Change(rule, nodes, *effect))
        model = editor.finish()
        findings = lint(model, target=target)
    return model, changes


def _fixable_nodes(findings: list[Finding], rule: str) -> list[str]:
    return list(dict.fromkeys(finding.node for finding in findings if finding.rule == rule and finding.fixable))


def _pair(qdq: QdqReader, node: NodeProto) -> list[NodeProto]:
    """Returns the Q (if any) and every DQ that share the node's codes."""
    quantize = node if node.op_type == Q else qdq.quantizer_of(node)
    if quantize is None:
        return [node]
    members = qdq.pair_nodes(quantize) or [quantize]
    return list({member.name: member for member in (*members, node) if is_qdq(member)}.values())


def _set_parameters(editor: Editor, qdq: QdqReader, node: NodeProto, scale: np.ndarray) -> None:
    """Makes the node's pair symmetric INT8 with this scale."""
    scale = scale.reshape(np.asarray(qdq.parameters(node).scale).shape)
    zero = editor.constant(f"{node.name}_zero_point", np.zeros(scale.shape, np.int8))
    for member in _pair(qdq, node):
        dtype = qdq.spec(member.input[1]).dtype or np.dtype(np.float32)
        editor.set_input(member.name, 1, editor.constant(f"{member.name}_scale", scale.astype(dtype)))
        editor.set_input(member.name, 2, zero)
        if member.op_type == Q:
            editor.nodes[member.name].attrs.pop("output_dtype", None)
    if node.op_type == Q:
        for member in qdq.pair_nodes(node):
            if member.op_type == "Cast":
                editor.nodes[member.name].attrs["to"] = TensorProto.INT8


def _find_axes(editor: Editor, qdq: QdqReader, nodes: list[NodeProto]) -> dict[str, RepairEffect]:
    for node in nodes:
        shape = qdq.spec(node.input[0]).shape or ()
        editor.nodes[node.name].attrs["axis"] = shape.index(qdq.parameters(node).scales.size)
    what = "Set `axis` to the only axis with as many channels as there are scales."
    return {node.name: (what, False) for node in nodes}


def _add_zero_points(editor: Editor, qdq: QdqReader, nodes: list[NodeProto]) -> dict[str, RepairEffect]:
    outcomes = {}
    for node in nodes:
        params = qdq.parameters(node)
        _set_parameters(editor, qdq, node, params.scales)
        if params.codes == "uint8":
            outcomes[node.name] = "Added an INT8 zero point, as TensorRT assumes; ONNX Runtime assumed UINT8.", True
        else:
            outcomes[node.name] = "Added an INT8 zero point.", False
    return outcomes


def _unquantize_tail(editor: Editor, qdq: QdqReader, _: list[NodeProto]) -> dict[str, RepairEffect]:
    """Removes the Q/DQ from the whole decode tail, and from the constants that it reads."""
    model = editor.model
    decode = decode_nodes(model, qdq) | set(mixed_quantizers(model, qdq))
    tail = [node for node in model.nodes if node.name in decode]
    quantizers = {node.name: node for node in tail if node.op_type == Q and qdq.is_closed_pair(node)}
    stored = {}
    for dequantize in _constant_dequantizers(qdq, tail):
        readers = qdq.readers(dequantize.output[0])
        if any(reader.op_type in WEIGHTED_OPS and reader.name not in decode for reader in readers):
            continue
        if quantize := qdq.quantizer_of(dequantize):
            quantizers[quantize.name] = quantize
        else:
            stored[dequantize.name] = dequantize
    fold_nodes(editor, list(stored.values()))
    bypass(editor, qdq, quantizers.values())
    rounded = (
        "Stored the tail's constants as float. The file holds them rounded: quantize the float model to do better."
    )
    return dict.fromkeys(quantizers, ("Removed the Q/DQ.", True)) | dict.fromkeys(stored, (rounded, False))


def _constant_dequantizers(qdq: QdqReader, nodes: list[NodeProto]) -> Iterator[NodeProto]:
    """Yields the DQs of the constants that these nodes compute with."""
    for node in nodes:
        for name in node.input:
            if not is_qdq(node) and qdq.is_constant(name) and (origin := qdq.origin(name)):
                yield origin.node


def _float_biases(editor: Editor, _: QdqReader, nodes: list[NodeProto]) -> dict[str, RepairEffect]:
    fold_nodes(editor, nodes)
    return {node.name: ("Stored the INT32 values as the floats that they stand for.", False) for node in nodes}


def _make_symmetric(editor: Editor, qdq: QdqReader, nodes: list[NodeProto]) -> dict[str, RepairEffect]:
    outcomes, clamps, done = {}, Clamps(qdq), set[str]()
    stored = constant_values(editor.model, [node.input[0] for node in nodes if _is_stored(qdq, node)])
    for node in nodes:
        params = qdq.parameters(node)
        if node.name in done:
            continue
        done.update(member.name for member in _pair(qdq, node))
        centred = params.codes == "uint8" and bool((params.zeros == INT8_MAX + 1).all())
        lowest, highest = params.real_range()
        scale = params.scales if centred else np.maximum(-lowest, highest) / INT8_MAX
        _set_parameters(editor, qdq, node, scale)
        if _is_stored(qdq, node):
            _requantize_codes(editor, qdq, node, stored[node.input[0]], scale)
        elif node.op_type == Q:
            clamped = clamps.restore(editor, node, node.input[0])
            if clamped != node.input[0]:
                editor.set_input(node.name, 0, clamped)
        if centred:
            outcomes[node.name] = "Moved UINT8 with zero point 128 to INT8.", False
        else:
            outcomes[node.name] = "Made it symmetric INT8 over the same range, at up to twice the step.", True
    return outcomes


def _is_stored(qdq: QdqReader, node: NodeProto) -> bool:
    """Whether the node is a DQ without a Q, whose codes are stored in the file."""
    return node.op_type == DQ and qdq.quantizer_of(node) is None


def _requantize_codes(editor: Editor, qdq: QdqReader, node: NodeProto, codes: np.ndarray, scale: np.ndarray) -> None:
    """Requantizes a DQ's stored codes to symmetric INT8 with the given scale."""
    params = qdq.parameters(node)
    shape = along(params.axis % codes.ndim, codes.ndim) if params.per_channel else []
    requantized = np.rint((codes - params.zeros.reshape(shape)) * (params.scales / scale).reshape(shape))
    editor.set_input(node.name, 0, editor.constant(f"{node.name}_codes", np.asarray(requantized, np.int8)))


def _make_scalar(editor: Editor, qdq: QdqReader, layers: list[NodeProto]) -> dict[str, RepairEffect]:
    members = []
    for layer in layers:
        for name in layer.input[:2]:
            if not qdq.is_constant(name) and (origin := qdq.origin(name)):
                members += _pair(qdq, origin.node)
    for member in members:
        for port in (1, 2):
            values = qdq.value(optional_input(member, port))
            if values is not None and values.ndim and values.size == 1:
                editor.set_input(member.name, port, editor.constant(member.input[port], values.reshape(())))
    return {layer.name: ("Made its input's scale a scalar.", False) for layer in layers}


def _requantize_weights(editor: Editor, qdq: QdqReader, layers: list[NodeProto]) -> dict[str, RepairEffect]:
    outcomes = {}
    for layer in layers:
        port = int(qdq.is_constant(layer.input[1]))
        origin = qdq.origin(layer.input[port])
        if origin is None or origin.parameters.codes != "int8":
            continue
        quantize = qdq.quantizer_of(origin.node)
        source = quantize.input[0] if quantize else origin.node.output[0]
        values, axis = constant_values(editor.model, [source])[source], qdq.channel_axis(layer, port)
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
    "mixed-concat": _unquantize_tail,
    "decode-tail": _unquantize_tail,
    "integer-bias": _float_biases,
    "zero-point": _make_symmetric,
    "scale-shape": _make_scalar,
    "weight-axis": _requantize_weights,
}
