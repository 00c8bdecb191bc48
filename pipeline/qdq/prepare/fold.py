"""Folding constants, BatchNorm, per-channel arithmetic and Pad into the layers that they belong to."""

from collections.abc import Container

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import attribute, optional_input
from pipeline.core.graph.operators import (
    BIASED_OPS,
    CONSTANT_READING_OPS,
    is_plugin,
)
from pipeline.core.graph.traversal import constant_tensors, producer_chain
from pipeline.qdq.read.trained import constant_values

Affine = tuple[np.ndarray, np.ndarray]


def fold_constants(model: Model) -> Model:
    """Returns the model with the constant operands of its layers and arithmetic computed into initializers."""
    known = constant_tensors(model)
    computed = known.intersection(model.producer).difference(model.output_names)
    wanted: dict[str, None] = {}
    for node in model.nodes_of(*CONSTANT_READING_OPS):
        for name in node.input:
            if name in computed and node.output[0] not in known:
                wanted[name] = None
    if not wanted:
        return model
    values, to_compute = {}, []
    for name in wanted:
        source = producer_chain(model, name, ("Identity",))[-1]
        if source in model.weights:
            values[name] = model.weights[source]
        else:
            to_compute.append(name)
    values.update(constant_values(model, to_compute))
    editor = Editor(model)
    for name in wanted:
        producer = model.producer[name]
        editor.set_output(producer.name, list(producer.output).index(name), editor.unique_name(f"{name}_folded"))
        editor.weights[name] = values[name]
    return editor.finish()


def fold_into_layers(model: Model, keep: Container[str] = ()) -> Model:
    """Returns the model with BatchNorm, per-channel Mul and Add, and zero Pad folded into Conv and Gemm.

    Layers in `keep` retain their weights, because their trained scales would not fit others.
    """
    affines, pads = {}, {}
    for layer in model.nodes_of(*BIASED_OPS):
        if not all(name in model.weights for name in layer.input[1:] if name):
            continue
        following, padding = _following_affine(model, layer), _preceding_pad(model, layer)
        if following and layer.name not in keep:
            affines[layer.name] = following
        if padding:
            pads[layer.name] = padding
    if not affines and not pads:
        return model
    editor = Editor(model)
    for name, (source, amounts) in pads.items():
        editor.set_input(name, 0, source)
        editor.nodes[name].attrs.pop("auto_pad", None)
        editor.nodes[name].attrs["pads"] = amounts
    for name, (followers, affine) in affines.items():
        _fold_affine(editor, model.node[name], affine)
        for follower in followers:
            editor.remove(follower.name)
        editor.set_output(name, 0, followers[-1].output[0])
    return editor.finish()


def _output_channels(model: Model, layer: NodeProto) -> int:
    shape = model.weights[layer.input[1]].shape
    if layer.op_type == "ConvTranspose":
        return int(shape[1] * attribute(layer, "group", 1))
    return int(shape[0] if layer.op_type == "Conv" or attribute(layer, "transB", 0) else shape[1])


def _following_affine(model: Model, layer: NodeProto) -> tuple[list[NodeProto], Affine] | None:
    """Returns the chain of per-channel affine nodes after a layer, and their combined gain and shift."""
    channels, rank = _output_channels(model, layer), model.weights[layer.input[1]].ndim
    gain, shift = np.ones(channels), np.zeros(channels)
    followers, tensor = [], layer.output[0]
    while node := model.only_consumer(tensor):
        step = _as_affine(model, node, tensor, channels, rank)
        if step is None or not all(np.isfinite(part).all() for part in step):
            break
        gain, shift = gain * step[0], shift * step[0] + step[1]
        followers.append(node)
        tensor = node.output[0]
    return (followers, (gain, shift)) if followers else None


def _as_affine(model: Model, node: NodeProto, tensor: str, channels: int, rank: int) -> Affine | None:
    others = [name for name in node.input if name != tensor]
    if not others or not all(name in model.weights for name in others) or is_plugin(node):
        return None
    if node.op_type == "BatchNormalization" and len(node.output) == 1 and not attribute(node, "training_mode", 0):
        gamma, beta, mean, variance = (model.weights[name].astype(np.float64) for name in node.input[1:])
        gain = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))  # ONNX's default
        return gain, beta - mean * gain
    operand = model.weights[others[0]]
    shape = (1,) * (rank - operand.ndim) + operand.shape
    if len(shape) != rank or shape[1] not in (1, channels) or operand.size != shape[1]:
        return None
    values = operand.reshape(-1).astype(np.float64)
    if node.op_type == "Mul":
        return values, np.zeros(1)
    if node.op_type == "Add":
        return np.ones(1), values
    return None


def _fold_affine(editor: Editor, layer: NodeProto, affine: Affine) -> None:
    gain, shift = affine
    weight = editor.weights[layer.input[1]]
    bias = editor.weights.get(optional_input(layer, 2), np.zeros(1)) * attribute(layer, "beta", 1.0)
    if layer.op_type == "ConvTranspose":
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        scaled = (grouped * gain.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    elif layer.op_type == "Conv" or attribute(layer, "transB", 0):
        scaled = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
    else:
        scaled = weight * gain
    editor.nodes[layer.name].attrs.pop("beta", None)
    editor.set_input(layer.name, 1, editor.constant(f"{layer.name}_weight", scaled.astype(weight.dtype)))
    editor.set_input(layer.name, 2, editor.constant(f"{layer.name}_bias", (bias * gain + shift).astype(weight.dtype)))


def _preceding_pad(model: Model, layer: NodeProto) -> tuple[str, list[int]] | None:
    """Returns the input of a spatial zero Pad before a Conv, and the Conv's `pads` with that Pad folded in."""
    pad = model.producer.get(layer.input[0])
    if layer.op_type != "Conv" or pad is None or pad.op_type != "Pad" or optional_input(pad, 3):
        return None
    amounts = model.weights.get(pad.input[1])
    fill = model.weights.get(pad.input[2]) if optional_input(pad, 2) else np.zeros(1)
    auto_padded = attribute(layer, "auto_pad", "VALID") not in ("NOTSET", "VALID")
    if auto_padded or attribute(pad, "mode", "constant") != "constant":
        return None
    if amounts is None or fill is None or fill.any() or (amounts < 0).any():
        return None
    sides = amounts.reshape(2, -1)
    if sides[:, :2].any():
        return None
    return pad.input[0], (sides[:, 2:].reshape(-1) + np.asarray(attribute(layer, "pads", 0))).tolist()
