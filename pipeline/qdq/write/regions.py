"""Finding tensors whose channels can be rescaled without changing what the model computes.

    Conv ── Relu ── Conv            LayerNormalization ──┬── MatMul
     /s              *s                     /s           └── MatMul   *s

Sources divide each channel by a factor, sinks multiply it back, and the operators between commute with it.
"""

from dataclasses import dataclass, field

from onnx import NodeProto

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import ADDITIVE_OPS, CHANNEL_NORMS, GATE_OPS, POOLING_OPS, RECTIFIER_OPS
from pipeline.qdq.channels import follow


@dataclass
class Region:
    """Tensors that share one set of per-channel factors, with the nodes that divide, multiply and pass them on."""

    axis: int  # of the channels: 1, or -1
    channels: int
    tensors: list[str] = field(default_factory=list)
    sources: list[NodeProto] = field(default_factory=list)
    sinks: list[NodeProto] = field(default_factory=list)
    pass_through: list[NodeProto] = field(default_factory=list)
    closed: bool = True  # nothing else sees these tensors


def region_before(layer: Layer) -> Region:
    """Returns the region around the layer's input. It can be rescaled only if it is `closed`."""
    model = layer.model
    channels = layer.depth // layer.kernel_volume * layer.groups
    region = Region(layer.data_axis, channels, closed=layer.data_axis in (1, -1))

    def passage(node: NodeProto, tensor: str) -> list[str]:
        scaled = _scaled_together(model, node, region)
        return scaled if tensor in scaled else []

    reach = follow(model, [layer.data], passage, upstream_too=True)
    region.tensors, region.pass_through = list(reach.tensors), list(reach.through.values())
    region.closed &= not reach.leaves_model and all(_has_channels(model, name, region) for name in reach.tensors)
    for node, tensor in reach.ends if region.closed else ():
        if tensor == node.output[0] and _is_source(model, node, region):
            region.sources.append(node)
        elif tensor not in node.output and _is_sink(model, node, tensor, region):
            region.sinks.append(node)
        else:
            region.closed = False
    return region


def _has_channels(model: Model, tensor: str, region: Region) -> bool:
    """Whether the tensor has a known rank, and the region's channel count where its own is known."""
    shape = model.specs[tensor].shape
    return (
        shape is not None
        and len(shape) >= 2
        and (shape[region.axis] == region.channels or not isinstance(shape[region.axis], int))
    )


def _same_axis(model: Model, tensor: str, axis: int, region: Region) -> bool:
    rank = len(model.specs[tensor].shape or ())
    return rank > 0 and axis % rank == region.axis % rank


def _is_source(model: Model, node: NodeProto, region: Region) -> bool:
    """Whether the node can divide its output channels by the factors, through its constants."""
    if node.domain not in STANDARD_DOMAINS:
        return False
    constant_rest = all(name in model.weights for name in node.input[1:] if name)
    if layer := Layer.of(model, node):
        fits = layer.is_matrix and layer.weight.shape[layer.weight_axis] == region.channels
        return fits and constant_rest and _same_axis(model, node.output[0], layer.output_axis, region)
    if node.op_type == "LayerNormalization":
        return (
            constant_rest
            and _same_axis(model, node.output[0], attribute(node, "axis", -1), region)
            and region.axis == -1
        )
    if node.op_type in CHANNEL_NORMS:
        return constant_rest and _same_axis(model, node.output[0], 1, region)
    if node.op_type == "Div":
        return constant_rest
    return node.op_type == "Mul" and any(name in model.weights for name in node.input)


def _is_sink(model: Model, node: NodeProto, tensor: str, region: Region) -> bool:
    """Whether the node can multiply the tensor's channels by the factors, through its weight."""
    layer = Layer.of(model, node)
    if layer is None or not layer.is_matrix or layer.data != tensor or optional_input(node, 2) == tensor:
        return False
    return _same_axis(model, tensor, layer.data_axis, region)


def _scaled_together(model: Model, node: NodeProto, region: Region) -> list[str]:
    """Returns the node's tensors that are all scaled if one is; none if the node doesn't commute with the factors."""
    if not node.input:
        return []
    data = [name for name in node.input if name and name not in model.weights]
    if node.op_type in ADDITIVE_OPS:
        return [*data, node.output[0]]
    if node.op_type == "Mul" and len(data) == 2:
        gated = [name for name in data if name not in model.producer or model.producer[name].op_type not in GATE_OPS]
        return [*gated, node.output[0]] if len(gated) == 1 else []
    shape = model.specs[node.input[0]].shape or ()
    flattens_pooled = node.op_type == "Flatten" and attribute(node, "axis", 1) == 1 and set(shape[2:]) == {1}
    spatial_resize = False
    if node.op_type == "Resize":
        output_shape = model.specs[node.output[0]].shape or ()
        spatial_resize = shape[1:2] == output_shape[1:2] == (region.channels,)
    spatial = region.axis == 1 and (node.op_type in POOLING_OPS or flattens_pooled or spatial_resize)
    return [node.input[0], node.output[0]] if spatial or node.op_type in (*RECTIFIER_OPS, "Identity") else []
