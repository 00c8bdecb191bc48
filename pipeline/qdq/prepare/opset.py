"""Changing a model's opset without changing what it computes.

ONNX's converter raises it. It has few steps downward, so the way to 17, the last that TensorRT 8.6 reads, is here.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, version_converter

from pipeline.core.errors import InputError, one_line
from pipeline.core.graph.model import Model, TensorSpec, is_inline
from pipeline.core.graph.model_file import from_proto, sort_and_prune
from pipeline.core.graph.nodes import (
    STANDARD_DOMAINS,
    all_graphs,
    all_nodes,
    attribute,
    constant_value,
    initializers_of,
    optional_input,
)
from pipeline.core.graph.operators import is_plugin
from pipeline.core.speed_records import Goal

# The ONNX opsets that introduced these forms of Q/DQ.
PER_CHANNEL_OPSET = 13
HALF_AND_FP8_OPSET = 19
LAST_OF_TENSORRT_8 = 17
PLUGIN_DOMAIN = "trt-pipeline.plugin"
IR_VERSION = 8  # that of opset 17
NEWER_MODES = (b"wrap", b"max", b"min", b"half_pixel_symmetric")  # of Pad, Scatter and Resize


def opset_for(goal: Goal, has_fp8: bool) -> int:
    """Returns the opset that the goal's runtime reads and its types need."""
    if goal.gpu and goal.trt_version == "8.6":
        return LAST_OF_TENSORRT_8
    return HALF_AND_FP8_OPSET if has_fp8 or goal.float_type == "fp16" else PER_CHANNEL_OPSET


def raise_opset(model: Model, opset: int) -> Model:
    """Returns the model converted to this opset, or unchanged if its own is at least as high."""
    if model.opset >= opset:
        return model
    try:
        converted = version_converter.convert_version(_convertible(model), opset)
    except (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"Cannot raise {model.label} from opset {model.opset} to {opset}: {one_line(error)}. "
            f"Export it at opset {opset} or later."
        ) from error
    proto = model.copy_proto()
    for part in ("node", "initializer"):
        proto.graph.ClearField(part)
        getattr(proto.graph, part).extend(getattr(converted.graph, part))
    _set_opset(proto, opset)
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    for node in all_nodes(proto.graph):
        if node.domain == PLUGIN_DOMAIN:
            node.domain = ""
        if node.op_type == "Resize" and model.opset < 11:
            _keep_old_sampling(node)
    return from_proto(proto, model.label, weights=model.weights)


def _set_opset(proto: ModelProto, opset: int) -> None:
    for entry in proto.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = opset


def _convertible(model: Model) -> ModelProto:
    """Returns a proto for the version converter: large weights become inputs, and plugins get their own domain."""
    small = {name: array for name, array in model.weights.items() if is_inline(array)}
    proto = Model(model.proto, small).to_proto()
    for name, array in model.weights.items():
        if name not in small:
            proto.graph.input.append(TensorSpec(name, array.dtype, array.shape).value_info())
    for node in all_nodes(proto.graph):
        if is_plugin(node) and not node.domain:
            node.domain = PLUGIN_DOMAIN
    proto.opset_import.append(helper.make_opsetid(PLUGIN_DOMAIN, 1))
    return proto


def _keep_old_sampling(node: onnx.NodeProto) -> None:
    """Pins a Resize to its sampling before opset 11. The converter ignores the new half-pixel default."""
    mode = attribute(node, "mode", "nearest")
    node.ClearField("attribute")
    wanted = {
        "mode": "linear" if "linear" in mode else mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    node.attribute.extend(helper.make_attribute(name, value) for name, value in wanted.items())


def lower_opset(model: Model) -> Model:
    """Returns the model at opset 17 or lower. Its constants must be folded."""
    if model.opset <= LAST_OF_TENSORRT_8:
        return model
    proto = model.copy_proto()
    constants = dict(model.weights)
    for graph in all_graphs(proto.graph):
        constants.update(initializers_of(graph))
        for node in graph.node:
            value = constant_value(node)
            if value is not None:
                constants[node.output[0]] = value
            if node.domain in STANDARD_DOMAINS and not is_plugin(node) and not _lower(node, model, constants):
                raise InputError(
                    f"TensorRT 8.6 reads up to opset 17, which lacks this form of {node.op_type} (node {node.name!r}). "
                    f"Export {model.label} at opset 17, or plan for another --trt-version."
                )
    _set_opset(proto, LAST_OF_TENSORRT_8)
    proto.ir_version = min(proto.ir_version, IR_VERSION)
    return sort_and_prune(proto, model.weights, model.label)


def _lower(node: NodeProto, model: Model, constants: Mapping[str, np.ndarray]) -> bool:
    """Gives a node its form in opset 17, and returns whether it has one."""
    if not onnx.defs.has(node.op_type, LAST_OF_TENSORRT_8):
        return False
    new, old = onnx.defs.get_schema(node.op_type, model.opset), onnx.defs.get_schema(node.op_type, LAST_OF_TENSORRT_8)
    if new.since_version == old.since_version:
        return True
    if node.op_type == "GridSample" and attribute(node, "mode", "") in ("linear", "cubic"):
        mode = next(each for each in node.attribute if each.name == "mode")
        mode.s = b"bi" + mode.s
    if node.op_type.startswith("Reduce") and "axes" in old.attributes:
        axes = optional_input(node, 1)
        if axes and axes not in constants:
            return False
        del node.input[1:]
        if axes and constants[axes].size:
            node.attribute.append(helper.make_attribute("axes", constants[axes].tolist()))
    for each in [each for each in node.attribute if each.name not in old.attributes]:
        if not _can_drop(node, each, new, model):
            return False
        node.attribute.remove(each)
    has_newer_value = any(each.s in NEWER_MODES for each in node.attribute) and node.op_type != "RoiAlign"
    return not has_newer_value and not any(node.input[old.max_input :])


def _can_drop(node: NodeProto, given: onnx.AttributeProto, schema: onnx.defs.OpSchema, model: Model) -> bool:
    """Whether the node computes the same without an attribute that opset 17 lacks."""
    value = helper.get_attribute_value(given)
    if given.name == "num_outputs":  # without it, Split makes equal parts or refuses
        spec = model.specs.get(node.input[0])
        return spec is None or spec.size(attribute(node, "axis", 0)) % value == 0
    if given.name == "dilations":
        return set(value) == {1}
    if given.name == "noop_with_empty_axes" and attribute(node, "axes"):
        return True
    default = schema.attributes[given.name].default_value
    return bool(default.type) and value == helper.get_attribute_value(default)
