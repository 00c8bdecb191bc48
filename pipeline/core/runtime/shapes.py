"""Every tensor's shape for one feed: inferred, or measured in one run where inference leaves it open."""

import numpy as np
from onnx import helper

from pipeline.core.graph.model import Model, Specs, TensorSpec
from pipeline.core.graph.operators import MULTIPLYING_OPS
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays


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
