"""Shrinking the few channels that set a transformer's thresholds, where equalization has no place for a factor."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.plan import Rescaling
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.offsets import is_tensorrt_int8
from pipeline.qdq.write.input_factors import matrix_readers
from pipeline.quantization.passes.equalization import STRENGTHS, Sink
from pipeline.quantization.passes.rescaling import LEAST_GAIN, RescalingPass
from pipeline.quantization.state import QuantizationState


@dataclass(frozen=True)
class OutlierChannels(RescalingPass):
    """Chooses each factor by predicted noise. `qdq/write/input_factors.py` has the graph side."""

    needs = ("statistics", "quantizers", "equalized")
    switch = "equalization"

    def applies(self, state: QuantizationState) -> bool:
        return super().applies(state) and is_tensorrt_int8(state.plan.target)

    def choose(self, state: QuantizationState, fitted: Fitted) -> list[Rescaling]:
        plan, observed, users = state.plan, state.observed, state.plan.quantizer_users()
        taken = {tensor for rescaling in plan.rescalings for tensor in rescaling.tensors}
        found = []
        for name, quantizer in plan.active_quantizers().items():
            tensor = quantizer.tensors[0]
            if quantizer.kind != "activation" or len(quantizer.tensors) > 1 or tensor in taken:
                continue
            layers = matrix_readers(observed.model, tensor)
            names = [layer.name for layer in layers]
            if set(users[name]) != set(names) or not all(_is_free(layer, state, users) for layer in layers):
                continue
            if (factors := _factors(layers, state)) is not None:
                fitted.set_factors(tensor, factors.astype(np.float32))
                found.append(Rescaling(technique="outliers", tensors=[tensor], nodes=names))
        return found


def _is_free(layer: Layer, state: QuantizationState, users: dict[str, list[str]]) -> bool:
    """Whether the layer is quantized, with a weight of its own, and no scale that the user or training has decided."""
    inputs = state.plan.nodes[layer.name].inputs
    if not state.plan.nodes[layer.name].quantized:
        return False
    decided = any(state.plan.quantizers[name].scale is not None or name in state.overrides for name in inputs.values())
    return not decided and len(users[inputs[layer.weight_port]]) == 1


def _factors(layers: list[Layer], state: QuantizationState) -> np.ndarray | None:
    """Returns the best factors, if those made from half of the samples still gain on the amax of all."""
    stats, half = state.observed.stats[layers[0].data], state.observed.half_stats[layers[0].data]
    amax = stats.channel_amax.astype(np.float64)
    if amax.shape != (layers[0].depth,) or not half.channel_amax.any():
        return None
    sinks = [Sink(layer, amax, stats) for layer in layers]
    noise = {
        strength: sum(sink.noise(_shrinking(half.channel_amax, strength)) for sink in sinks)
        for strength in (0, *STRENGTHS)
    }
    best = min(noise, key=noise.__getitem__)
    return _shrinking(amax, best) if noise[best] < LEAST_GAIN * noise[0] else None


def _shrinking(amax: np.ndarray, strength: float) -> np.ndarray:
    """Returns factors for the channels above the median. A quiet one may not stay quiet, so it is not amplified."""
    return np.maximum(amax / np.median(amax[amax > 0]), 1) ** strength
