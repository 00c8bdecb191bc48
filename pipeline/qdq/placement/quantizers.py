"""Editing a plan's quantizers: setting a threshold, splitting a shared scale, keeping trained scales."""

from collections.abc import Callable

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import unused_name
from pipeline.core.plan import Plan, Quantizer
from pipeline.core.stats import TensorStats
from pipeline.qdq.grid import SMALLEST_SCALE, Grid
from pipeline.qdq.read.trained import WHOLE_PLACEMENT, Trained, in_scheme


def layers_of(model: Model, plan: Plan) -> list[Layer]:
    """Returns the layers that have quantizers, whether in use or not."""
    layers = []
    for node in model.nodes:
        layer = Layer.of(model, node)
        if layer and plan.nodes[node.name].inputs:
            layers.append(layer)
    return layers


def set_threshold(plan: Plan, quantizer: Quantizer, threshold: float, stats: TensorStats | None, method: str) -> None:
    """Sets a quantizer's scale and zero point from a threshold. `stats` narrows an asymmetric range."""
    low, high = -threshold, threshold
    if stats is not None and not quantizer.scheme.symmetric:
        low, high = max(low, stats.minimum), min(high, stats.maximum)
    Grid.from_range(quantizer.scheme, low, high, plan.float_type).store_in(quantizer)
    quantizer.method = method


def regroup(model: Model, plan: Plan, label: Callable[[str, int, str], object]) -> None:
    """Splits activation quantizers, so that ports share one only where `label(node, port, tensor)` is equal too.

    An output's port is -1.
    """
    old = plan.activation_quantizers()
    plan.quantizers = {name: quantizer for name, quantizer in plan.quantizers.items() if name not in old}
    names: dict[tuple[str, object], str] = {}
    for node in model.nodes:
        entry = plan.nodes[node.name]
        for ports, tensors in ((entry.inputs, node.input), (entry.outputs, node.output)):
            for port, name in ports.items():
                if name not in old:
                    continue
                key = (name, label(node.name, port if ports is entry.inputs else -1, tensors[port]))
                if key not in names:
                    names[key] = unused_name(f"activation:{tensors[port]}", plan.quantizers)
                    plan.quantizers[names[key]] = old[name].model_copy(update={"tensors": []})
                ports[port] = names[key]
                members = plan.quantizers[names[key]].tensors
                if tensors[port] not in members:
                    members.append(tensors[port])


def keep_trained(model: Model, plan: Plan, trained: Trained) -> None:
    """Copies a QAT model's scales into the plan, splitting shared quantizers whose trained scales differ."""
    if not trained and WHOLE_PLACEMENT not in model.metadata:
        return

    def of_port(node: str, port: int, tensor: str) -> Quantizer | None:
        return trained.activations.get(tensor) if port < 0 else trained.activation(model.node[node], port)

    def trained_parameters(node: str, port: int, tensor: str) -> object:
        found = of_port(node, port, tensor)
        return (found.scale, found.zero_point) if found else None

    regroup(model, plan, trained_parameters)
    for node in model.nodes:
        entry = plan.nodes[node.name]
        ports = [(port, node.input[port], name) for port, name in entry.inputs.items()]
        ports += [(-1, node.output[port], name) for port, name in entry.outputs.items()]
        for port, tensor, name in ports:
            own = plan.quantizers[name]
            found = trained.weights.get(node.name) if own.kind == "weight" else of_port(node.name, port, tensor)
            if found and (own.kind == "weight" or found.axis is None):
                found = in_scheme(found, own.scheme)
                own.axis, own.scale, own.zero_point, own.method = found.axis, found.scale, found.zero_point, "trained"
                # A dead channel's scale would round to 0 in FP16.
                own.scale = np.maximum(np.asarray(own.scale, float), SMALLEST_SCALE[plan.float_type]).tolist()
    if WHOLE_PLACEMENT in model.metadata:
        for name in plan.movable_groups:
            if any(plan.quantizers[used].scale is None for used in plan.nodes[name].inputs.values()):
                plan.move_to_float({name: ("user", "it was trained in float")})
