"""Evening out the channels behind SiLU and the like, so that one scale suits them all."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.core.plan import Rescaling
from pipeline.core.stats import TensorStats
from pipeline.qdq.channels import ChannelRegion, channel_regions
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.offsets import is_tensorrt_int8
from pipeline.quantization.passes.rescaling import RescalingPass, floored
from pipeline.quantization.state import QuantizationState

# The power of a channel's amax that it is divided by. At 1, every channel is at its limit and new data is clipped more.
# On a nano detector, 0.5 to 0.75 do equally well.
STRENGTH = 0.6
# Where a channel's amax grows more than this with twice the samples, new data is often clipped.
MOST_DRIFT = 1.6


@dataclass(frozen=True)
class ChannelRanges(RescalingPass):
    """Divides each channel by a power of its amax. `qdq/channels.py` has the graph side."""

    needs = ("statistics", "quantizers", "equalized")
    switch = "ranges"
    # Measured on calibration images: flipped roundings alone move a nano detector's figure by a quarter.
    least_gain = 0.7

    def applies(self, state: QuantizationState) -> bool:
        breaks_fusion = state.estimator.generation.fuses_activations
        return super().applies(state) and is_tensorrt_int8(state.plan.target) and not breaks_fusion

    def choose(self, state: QuantizationState, fitted: Fitted) -> list[Rescaling]:
        model, users = state.observed.model, state.plan.quantizer_users()
        regions = [each for each in channel_regions(model, state.plan) if _is_free(each, state, users)]
        regions = [each for each in regions if _amax_by_factor(each, state.observed.stats).any()]
        found = []
        for region in regions:
            amax = floored(_amax_by_factor(region, state.observed.stats))
            drift = (amax / floored(_amax_by_factor(region, state.observed.half_stats))).max()
            if drift <= MOST_DRIFT:
                factors = amax**STRENGTH
                fitted.set_factors(region.tensors[0], (factors / factors.max()).astype(np.float32))
                nodes = [layer.name for layer in region.sinks]
                found.append(Rescaling(technique="ranges", tensors=region.tensors, nodes=nodes))
        return found


def _is_free(region: ChannelRegion, state: QuantizationState, users: Mapping[str, list[str]]) -> bool:
    """Whether the region has an INT8 sink, and nothing that the user or training has decided."""
    entries = [state.plan.nodes[layer.name] for layer in region.sinks]
    if not any(entry.precision == "int8" for entry in entries) or any(entry.rule == "user" for entry in entries):
        return False
    for name in (name for entry in entries for name in entry.inputs.values()):
        quantizer = state.plan.quantizers[name]
        is_shared_weight = quantizer.kind == "weight" and len(users[name]) > 1
        if is_shared_weight or quantizer.scale is not None or name in state.overrides:
            return False
    return True


def _amax_by_factor(region: ChannelRegion, stats: Mapping[str, TensorStats]) -> np.ndarray:
    """Returns the amax of the channels that share each factor, or zeros unless every sink's are known."""
    amax = np.zeros(region.factor_count + 1)
    for layer in region.sinks:
        index = region.factor_index[layer.data]
        if layer.data not in stats or stats[layer.data].channel_amax.shape != index.shape:
            return np.zeros(region.factor_count)
        np.maximum.at(amax, index, stats[layer.data].channel_amax)
    return amax[:-1]
