"""Giving each quantizer a scale: from the file of --thresholds, or by a rule."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline.calibrators.threshold_file import read_thresholds
from pipeline.calibrators.threshold_rules import chosen_threshold, is_user_specified, mse_threshold
from pipeline.core.errors import InputError
from pipeline.core.graph.layer import Layer
from pipeline.core.graph.nodes import optional_input
from pipeline.core.options import Options, ThresholdRule
from pipeline.core.plan import Plan
from pipeline.core.recipe import Override
from pipeline.core.runtime.progress import log
from pipeline.core.stats import TensorStats
from pipeline.qdq.grid import Grid, representable, weight_grid
from pipeline.qdq.placement.quantizers import layers_of, set_threshold
from pipeline.quantization.state import Pass, QuantizationState

MEASURED = "downstream error"  # the `method` of a threshold whose clipping penalty was measured


@dataclass(frozen=True)
class ScaleOptions(Options):
    """The user's rules for activations and weights."""

    rule: ThresholdRule
    weight_method: Literal["max", "mse"]


@dataclass(frozen=True)
class Scales(Pass):
    """Scales activations by the user's rule or for the least weighted error, and then the weights."""

    needs = ("statistics", "quantizers", "output effects", "offsets")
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
        if name in state.effects.clipping_penalties:
            threshold, method = mse_threshold(stats, quantizer.scheme, state.effects.clipping_penalties[name]), MEASURED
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


@dataclass(frozen=True)
class ImportedThresholds(Pass):
    """Sets the scale of each quantizer that --thresholds has a value for."""

    gives = ("quantizers",)
    enters_bodies = False

    thresholds: Path | None

    def run(self, state: QuantizationState) -> None:
        if self.thresholds is None:
            return
        known = read_thresholds(self.thresholds)
        quantizers = state.plan.activation_quantizers().values()
        imported = 0
        for quantizer in quantizers:
            if threshold := max(known.get(name, 0.0) for name in quantizer.tensors):
                set_threshold(state.plan, quantizer, threshold, None, "imported")
                imported += 1
        if quantizers and not imported:
            raise InputError(f"{self.thresholds} names none of the model's quantized tensors. Give this model's cache.")
        log.info("%d of %d thresholds come from %s", imported, len(quantizers), self.thresholds)
