"""Writing a converted module as Q/DQ ONNX, by the ONNX path's own placement and writer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import helper

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import save_model
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.wording import listed
from pipeline.eager.fake_quant import FakeQuantizers, quantizers_of
from pipeline.eager.nested import Call, as_array
from pipeline.eager.observation import remove_hooks
from pipeline.eager.sites import Site
from pipeline.eager.traced import Traced, frozen_copy, layer_weights, trace
from pipeline.qdq.grid import Grid, representable
from pipeline.qdq.placement.place import USER
from pipeline.qdq.placement.quantizers import regroup
from pipeline.qdq.read.trained import WHOLE_PLACEMENT
from pipeline.qdq.write.render import render
from pipeline.qdq.write.rescale import rescaled


def export(
    module: torch.nn.Module,
    example: Any,
    path: str | Path,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_batch: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> Path:
    """Writes the module with its trained scales, and returns the path. A float module is written without Q/DQ.

    `example` is a tensor, a tuple of arguments or a dict of keyword arguments.
    """
    copied, tracker = frozen_copy(module)
    remove_hooks(copied)
    call, quantizers = Call.of(example), quantizers_of(copied) or FakeQuantizers()
    rounded = {}
    for site, weight in layer_weights(copied, tracker, call).items():
        if quantizer := quantizers.at(site, 1):
            rounded[site] = quantizer(weight)
    names = list(input_names or _input_names(call))
    axes = {name: {0: "batch"} for name in names} if dynamic_batch else None
    traced = trace(copied, tracker, call, rounded, input_names=names, output_names=output_names, dynamic_axes=axes)
    written = traced.prepared.model
    notes = {key: str(value) for key, value in (metadata or {}).items()}
    if quantizers.names:
        written = _with_qdq(traced, quantizers, rounded)
        notes[WHOLE_PLACEMENT] = "1"
    helper.set_model_props(written.proto, notes)
    return save_model(_with_plain_outputs(written, keep=output_names is not None), Path(path))[0]


def _input_names(call: Call) -> list[str]:
    """Names the positional tensors. Keyword ones are passed in the order of the signature, and keep torch's names."""
    count = sum(isinstance(each, torch.Tensor) for each in call.args)
    return ["input"] if count == 1 else [f"input{index}" for index in range(count)]


def _with_plain_outputs(model: Model, keep: bool) -> Model:
    """Renames the outputs. The exporter numbers them by the graph's size, which differs from the float module's."""
    if keep:
        return model
    editor = Editor(model)
    names = []
    for at, name in enumerate(model.output_names):
        names.append(editor.add("Identity", f"output{at}_name", [name], [editor.unique_name(f"output{at}")]))
    renamed = editor.finish(names).extract(names)
    for value, spec in zip(renamed.proto.graph.output, model.outputs, strict=True):
        value.CopyFrom(replace(spec, name=value.name).value_info())
    return renamed


def _with_qdq(traced: Traced, quantizers: FakeQuantizers, rounded: Mapping[Site, torch.Tensor]) -> Model:
    model = traced.prepared.model
    trained = {}
    for key, operand in traced.ports.items():
        if own := quantizers.at(*operand):
            trained[key] = own
    plan = traced.placed({name for name, _ in trained if model.node[name].op_type in WEIGHTED_OPS})
    untrained = []
    for name in plan.movable_groups:
        if any((name, port) not in trained for port in plan.nodes[name].inputs):
            untrained.append(name)
    plan.move_to_fp32(dict.fromkeys(untrained, USER))
    placed: set[tuple[str, int]] = set()
    for name, node in plan.nodes.items():
        if node.quantized:
            placed.update((name, port) for port in node.inputs)
    lost = [str(traced.ports[key][0]) for key in trained.keys() - placed]
    if lost:
        raise InputError(
            f"The graph has no place for the trained quantizer of {listed(lost)}. Give the example of `convert`."
        )
    scale_of = {key: id(own.log_gain) for key, own in trained.items()}
    regroup(model, plan, lambda node, port, _: scale_of.get((node, port)))
    fitted = quantizers.adjustments.add_to(model, plan, traced.ports)
    with_factors = rescaled(model, plan, fitted)
    for name, port in placed:
        quantizer, own = plan.quantizers[plan.nodes[name].inputs[port]], trained[name, port]
        step = as_array(own.step)
        if quantizer.kind == "weight":
            layer, weight = Layer.of(with_factors, with_factors.node[name]), rounded[traced.ports[name, port][0]]
            assert layer is not None
            step = _folded_steps(layer, as_array(weight if own.factors is None else weight / own.factors), step)
        Grid(quantizer.scheme, step, np.zeros_like(step)).store_in(quantizer)
    return render(model, plan, fitted)


def _folded_steps(layer: Layer, weight: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns each channel's step, times any BatchNorm's gain or factor that was folded into it. Codes stay."""
    before = np.abs(weight).reshape(len(weight), -1).max(axis=1)
    after = np.abs(layer.matrix()).reshape(len(weight), -1).max(axis=1)
    return representable(steps.ravel() * np.where(before * after > 0, after / np.maximum(before, 1e-30), 1), "fp32")
