"""Giving a plan's quantizers their scales: those that were trained or chosen first, then the rest."""

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.core.model import Model
from pipeline.core.nodes import optional_input, unused_name
from pipeline.core.plan import Plan, Quantizer
from pipeline.core.recipe import Override, Recipe
from pipeline.core.stats import TensorStats
from pipeline.qdq.grid import Grid, representable, weight_grid
from pipeline.qdq.layer import Layer
from pipeline.qdq.patterns import matching, matching_nodes
from pipeline.qdq.read import Trained, in_scheme

# Sharing a scale saves a conversion; it is not worth more than this many times a tensor's rounding step.
WIDEST_TIE = 8


def activation_quantizers(plan: Plan) -> dict[str, Quantizer]:
    return {name: quantizer for name, quantizer in plan.quantizers.items() if quantizer.kind == "activation"}


def layers_of(model: Model, plan: Plan) -> list[Layer]:
    """Those that have quantizers, be they in use or not."""
    return [layer for node in model.nodes if (layer := Layer.of(model, node)) and plan.nodes[node.name].inputs]


def set_threshold(plan: Plan, quantizer: Quantizer, threshold: float, stats: TensorStats | None, method: str) -> None:
    low, high = -threshold, threshold
    if stats is not None and not quantizer.scheme.symmetric:
        low, high = max(low, stats.minimum), min(high, stats.maximum)
    Grid.spanning(quantizer.scheme, low, high, plan.float_type).store_in(quantizer)
    quantizer.method = method


def regroup(model: Model, plan: Plan, label: Callable[[str, int, str], object]) -> None:
    """Splits activation quantizers, so that ports share one only where `label(node, port, tensor)` is equal too.

    An output's port is -1.
    """
    old = activation_quantizers(plan)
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
                if tensors[port] not in (members := plan.quantizers[names[key]].tensors):
                    members.append(tensors[port])


def loosen_ties(model: Model, plan: Plan, stats: Mapping[str, TensorStats]) -> None:
    """A tensor far smaller than those it is tied to gets a scale of its own."""
    apart: set[str] = set()
    for quantizer in activation_quantizers(plan).values():
        peaks = {name: stats[name].amax for name in quantizer.tensors if name in stats}
        if quantizer.scale is None and not plan.target.quantize_outputs:
            widest = max(peaks.values(), default=0)
            apart.update(name for name, peak in peaks.items() if 0 < peak * WIDEST_TIE < widest)
    if apart:
        regroup(model, plan, lambda _node, _port, tensor: tensor if tensor in apart else "")


def keep_trained(model: Model, plan: Plan, trained: Trained) -> None:
    def of_port(node: str, port: int, tensor: str) -> Quantizer | None:
        return trained.activations.get(tensor) if port < 0 else trained.activation(model.node[node], port)

    regroup(model, plan, lambda *port: (found := of_port(*port)) and (found.scale, found.zero_point))
    for node in model.nodes:
        entry = plan.nodes[node.name]
        ports = [(port, node.input[port], name) for port, name in entry.inputs.items()]
        for port, tensor, name in ports + [(-1, node.output[port], name) for port, name in entry.outputs.items()]:
            own = plan.quantizers[name]
            found = trained.weights.get(node.name) if own.kind == "weight" else of_port(node.name, port, tensor)
            if found and (own.kind == "weight" or found.axis is None):
                found = in_scheme(found, own.scheme)
                own.axis, own.scale, own.zero_point, own.method = found.axis, found.scale, found.zero_point, "trained"


def overrides_by_quantizer(model: Model, plan: Plan, recipe: Recipe) -> dict[str, Override]:
    """What the recipe says of each quantizer; later entries win, key by key."""
    holding: dict[str, list[str]] = {}
    for name, quantizer in plan.quantizers.items():
        for tensor in quantizer.tensors:
            holding.setdefault(tensor, []).append(name)
    found: dict[str, dict[str, object]] = {}
    for override in recipe.overrides:
        given = {
            key: value
            for key, value in vars(override).items()
            if value is not None and key not in ("node", "tensor", "precision")
        }
        if override.node:
            names = [
                name
                for node in matching_nodes(model, override.node, "overrides.node")
                for name in plan.nodes[node].inputs.values()
            ]
        else:
            subject = "tensor that has a quantizer"
            names = [
                name
                for tensor in matching(holding, override.tensor or "", "overrides.tensor", subject)
                for name in holding[tensor]
            ]
        for name in names if given else ():
            found.setdefault(name, {}).update(given)
    return {name: Override(**given) for name, given in found.items()}  # type: ignore[arg-type]


def fix_chosen_weights(model: Model, plan: Plan, overrides: Mapping[str, Override]) -> None:
    for layer in layers_of(model, plan):
        name = plan.nodes[layer.name].inputs[layer.weight_port]
        quantizer, override = plan.quantizers[name], overrides.get(name, Override())
        if override.granularity:
            quantizer.axis, quantizer.scale = layer.weight_axis if override.granularity == "channel" else None, None
        if threshold := override.weight_threshold or (override.threshold if override.tensor else None):
            quantizer.axis = None
            set_threshold(plan, quantizer, threshold, None, "override")


def scale_weights(model: Model, plan: Plan, recipe: Recipe, overrides: Mapping[str, Override]) -> None:
    """For those that lack a scale. The activations' scales must be set."""
    for layer in layers_of(model, plan):
        ports = plan.nodes[layer.name].inputs
        quantizer = plan.quantizers[ports[layer.weight_port]]
        if quantizer.scale is None:
            quantizer.method = overrides.get(ports[layer.weight_port], Override()).weight_method or recipe.weight_method
            grid = weight_grid(layer.weight, quantizer.scheme, quantizer.axis, quantizer.method, plan.float_type)
            _with_room_for_bias(grid, layer, plan).store_in(quantizer)


def _with_room_for_bias(grid: Grid, layer: Layer, plan: Plan) -> Grid:
    """An integer bias counts in units of both scales, and overflows where the weights are tiny."""
    bias = layer.model.weights.get(optional_input(layer.node, 2))
    data_scale = plan.quantizers[plan.nodes[layer.name].inputs[1 - layer.weight_port]].scale
    if not plan.target.bias_bits or bias is None or not isinstance(data_scale, float):
        return grid
    least = np.abs(bias).astype(np.float64) / (data_scale * 2.0 ** (plan.target.bias_bits - 2))
    least = least.reshape(grid.scale.shape) if least.size == grid.scale.size else least.max()
    return Grid(grid.scheme, representable(np.maximum(grid.scale, least), plan.float_type), grid.zero)
