"""Concrete tensor shapes, and the multiply-adds that follow from them."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, helper

from pipeline.core.graph.einsum import read_equation
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import MULTIPLYING_OPS, RECURRENT_OPS
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays

Specs = Mapping[str, TensorSpec]


def specs_for(model: Model, feed: Arrays | None) -> dict[str, TensorSpec]:
    """Returns every tensor's type and shape for this feed.

    The model is run only if shape inference leaves a weighted or recurrent node with an unknown shape.
    """
    if feed is None:
        return model.specs
    specs = model.infer_specs({name: array.shape for name, array in feed.items()})
    runnable = before_plugins(model)
    layers = (node for node in runnable.nodes if node.op_type in MULTIPLYING_OPS)
    layer_tensors = (name for node in layers for name in (*node.input[:2], node.output[0]) if name)
    if all(specs[name].static_shape is not None for name in layer_tensors):
        return specs
    return _measured_specs(runnable, feed, specs)


def specs_to_the_outputs(model: Model, feed: Arrays) -> dict[str, TensorSpec]:
    """Returns every tensor's type and shape for this feed. The model is run if an output's shape is left unknown."""
    specs = model.infer_specs({name: array.shape for name, array in feed.items()})
    if all(specs[name].static_shape is not None for name in model.output_names):
        return specs
    return _measured_specs(model, feed, specs)


def _measured_specs(runnable: Model, feed: Arrays, inferred: Specs) -> dict[str, TensorSpec]:
    """Returns the inferred specs with the shapes of one run."""
    specs = dict(inferred)
    tensors = [name for name in runnable.producer if specs[name].dtype is not None]
    # ONNX Runtime has no Shape for FP8, so codes are measured at the input of their Q.
    measured = {node.output[0]: node.input[0] for node in runnable.nodes if node.op_type == "QuantizeLinear"}
    probe = runnable.extract(runnable.output_names).proto
    probe.graph.ClearField("output")
    for index, name in enumerate(tensors):
        label = f"shape probe {index}"
        probe.graph.node.append(helper.make_node("Shape", [measured.get(name, name)], [label], label))
        probe.graph.output.add(name=label)
    shapes = OnnxRunner(Model(probe, runnable.weights, runnable.label)).infer(feed).values()
    for name, shape in zip(tensors, shapes, strict=True):
        specs[name] = TensorSpec(name, specs[name].dtype, tuple(np.asarray(shape).tolist()))
    return specs


def multiply_adds(node: NodeProto, specs: Specs) -> int:
    """Returns the multiply-adds of a node that has matrix products, else 0. Unknown dimensions count as 1."""
    if node.op_type not in MULTIPLYING_OPS or len(node.input) < 2:
        return 0

    def dims(name: str) -> list[int]:
        return [dim if isinstance(dim, int) else 1 for dim in specs[name].shape or (1, 1)]

    data, weight = dims(node.input[0]), dims(node.input[1])
    if node.op_type == "Einsum":
        shapes = [dims(name) for name in node.input]
        sizes: dict[str, int] = {}
        for labels, shape in zip(read_equation(node, list(map(len, shapes))).operands, shapes, strict=True):
            sizes.update((label, max(size, sizes.get(label, 1))) for label, size in zip(labels, shape, strict=False))
        return math.prod(sizes.values())
    if node.op_type == "Attention":
        if node.domain not in STANDARD_DOMAINS:  # ONNX Runtime's own projects its input, then attends to it
            return math.prod(data) * (weight[-1] + 2 * data[-2])
        past = dims(node.input[4])[-2] if optional_input(node, 4) else 0
        return (math.prod(data) + math.prod(dims(node.output[0]))) * (weight[-2] + past)
    if node.op_type in RECURRENT_OPS:
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(dims(node.input[2])))
    if node.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(weight[1:])
    if node.op_type == "Conv":
        return math.prod(dims(node.output[0])) * math.prod(weight[1:])
    depth = weight[-1] if attribute(node, "transB", 0) or len(weight) == 1 else weight[-2]
    return math.prod(dims(node.output[0])) * depth
