"""Keeping the FP32 layers of an FP16 graph in FP32 once TensorRT has optimized it."""

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import LAYER_OPS, LAYOUT_OPS, WEIGHTED_OPS
from pipeline.core.plan import Plan


def protect_fp32_layers(model: Model, plan: Plan) -> None:
    """Moves the neighbours of FP32 layers to FP32, in a plan whose other non-quantized layers are FP16.

    TensorRT turns Cast > lone Conv > Cast back into FP16, weights and all, and cannot build Cast > LSTM.

    One FP32 node that does arithmetic, after the former and before the latter, prevents both.
    """
    if plan.float_type != "fp16":
        return

    def readers(node: NodeProto) -> list[NodeProto]:
        return model.consumers(node.output[0])

    def feeders(node: NodeProto) -> list[NodeProto]:
        return [model.producer[name] for name in node.input[:1] if name in model.producer]

    for layer in model.nodes:
        if layer.op_type not in LAYER_OPS or plan.nodes[layer.name].precision != "fp32":
            continue
        neighbours = readers if layer.op_type in WEIGHTED_OPS else feeders
        pending = list(neighbours(layer))
        while pending:
            node = pending.pop()
            entry = plan.nodes[node.name]
            if entry.precision == "fp16":
                entry.precision, entry.rule = "fp32", "island"
                entry.reason = f"lets TensorRT run {layer.name} in FP32"
            entry.wide = entry.wide or entry.quantized
            if node.op_type in LAYOUT_OPS:
                pending += neighbours(node)
