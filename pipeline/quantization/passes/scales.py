"""Giving a scale to every quantizer that no earlier pass has decided."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.calibrators.rule_choice import chosen_threshold, is_user_specified
from pipeline.calibrators.threshold_rules import mse_threshold
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.nodes import optional_input
from pipeline.core.options import Options, ThresholdRule
from pipeline.core.plan import Plan
from pipeline.core.recipe import Override
from pipeline.core.stats import TensorStats
from pipeline.qdq.grid import Grid, representable, weight_grid
from pipeline.qdq.placement.quantizers import layers_of, set_threshold
from pipeline.quantization.base import Pass
from pipeline.quantization.state import QuantizationState

MEASURED = "downstream error"  # the `method` of a threshold whose clip weight was measured


@dataclass(frozen=True)
class ScaleOptions(Options):
    """The user's rules for activations and weights."""

    rule: ThresholdRule
    weight_method: Literal["max", "mse"]


@dataclass(frozen=True)
class Scales(Pass):
    """Scales activations by the user's rule or for the least weighted error, and then the weights."""

    needs = ("statistics", "quantizers", "harm", "offsets")
    gives = ("scales",)

    options: ScaleOptions

    def run(self, state: QuantizationState) -> None:
        set_scales(state, self.options)


def set_scales(state: QuantizationState, options: ScaleOptions) -> None:
    """Gives a scale to each quantizer of the state's plan that has none."""
    plan = state.plan
    for name, quantizer in plan.activation_quantizers().items():
        if quantizer.scale is not None or (stats := state.observed.pooled(quantizer)) is None:
            continue
        if name in state.harm.clip_weights:
            threshold, method = mse_threshold(stats, quantizer.scheme, state.harm.clip_weights[name]), MEASURED
        else:
            threshold, method = chosen_threshold(quantizer, stats, state.overrides.get(name), options.rule)
        set_threshold(plan, quantizer, threshold, stats, method)
    for layer in layers_of(state.observed.model, plan):
        name = plan.nodes[layer.name].inputs[layer.weight_port]
        quantizer = plan.quantizers[name]
        if quantizer.scale is None:
            quantizer.method = state.overrides.get(name, Override()).weight_method or options.weight_method
            grid = weight_grid(layer.weight, quantizer.scheme, quantizer.axis, quantizer.method, plan.float_type)
            _with_room_for_bias(grid, layer, plan).store_in(quantizer)


def undecided_quantizers(state: QuantizationState, rule: ThresholdRule) -> dict[str, TensorStats]:
    """Returns the statistics of each activation quantizer in use that has neither a scale nor a rule of the user's."""
    found = {}
    for name, quantizer in state.plan.active_quantizers().items():
        if (
            quantizer.kind == "activation"
            and quantizer.scale is None
            and not is_user_specified(state.overrides.get(name), rule)
        ):
            stats = state.observed.pooled(quantizer)
            if stats and stats.amax > 0:
                found[name] = stats
    return found


def _with_room_for_bias(grid: Grid, layer: Layer, plan: Plan) -> Grid:
    """An integer bias counts in units of both scales, and overflows where the weights are tiny."""
    bias = layer.model.weights.get(optional_input(layer.node, 2))
    data_scale = plan.quantizers[plan.nodes[layer.name].inputs[1 - layer.weight_port]].scale
    if not plan.target.bias_bits or bias is None or not isinstance(data_scale, float):
        return grid
    least = np.abs(bias).astype(np.float64) / (data_scale * 2.0 ** (plan.target.bias_bits - 2))
    least = least.reshape(grid.scale.shape) if least.size == grid.scale.size else least.max()
    return Grid(grid.scheme, representable(np.maximum(grid.scale, least), plan.float_type), grid.zero)
