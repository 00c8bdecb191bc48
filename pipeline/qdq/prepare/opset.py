"""Raising a model's opset without changing what it computes."""

import onnx
from onnx import ModelProto, helper, version_converter

from pipeline.core.errors import InputError, one_line
from pipeline.core.graph.model import Model, TensorSpec, is_inline
from pipeline.core.graph.model_file import from_proto
from pipeline.core.graph.nodes import STANDARD_DOMAINS, all_graphs, attribute
from pipeline.core.graph.operators import is_plugin
from pipeline.core.speed_records import Goal

# The ONNX opsets that introduced these forms of Q/DQ.
PER_CHANNEL_OPSET = 13
HALF_AND_FP8_OPSET = 19
LAST_OF_TENSORRT_8 = 17
PLUGIN_DOMAIN = "trt-pipeline.plugin"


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
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for part in ("node", "initializer"):
        proto.graph.ClearField(part)
        getattr(proto.graph, part).extend(getattr(converted.graph, part))
    for entry in proto.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    for node in (node for graph in all_graphs(proto.graph) for node in graph.node):
        if node.domain == PLUGIN_DOMAIN:
            node.domain = ""
        if node.op_type == "Resize" and model.opset < 11:
            _keep_old_sampling(node)
    return from_proto(proto, model.label, weights=model.weights)


def _convertible(model: Model) -> ModelProto:
    """Returns a proto for the version converter: large weights become inputs, and plugins get their own domain."""
    small = {name: array for name, array in model.weights.items() if is_inline(array)}
    proto = Model(model.proto, small).to_proto()
    for name, array in model.weights.items():
        if name not in small:
            proto.graph.input.append(TensorSpec(name, array.dtype, array.shape).value_info())
    for node in (node for graph in all_graphs(proto.graph) for node in graph.node):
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
