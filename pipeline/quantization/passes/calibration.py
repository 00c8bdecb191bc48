"""Collecting activation statistics, and correcting the placement by what they show."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.calibrators.observe import Observation, calibration_parts
from pipeline.core.errors import InputError
from pipeline.core.graph.operators import is_qdq
from pipeline.core.memory import release_memory
from pipeline.core.samples import shape_ranges
from pipeline.core.stats import StatsFile
from pipeline.qdq.placement.quantizers import layers_of, regroup
from pipeline.quantization.float_pass import FloatPass, Im2colSampler
from pipeline.quantization.state import Pass, QuantizationState

# By judgement, enough to give a float layer a spare scale, in case the plan is edited. Such a scale is not in use.
SAMPLES_FOR_UNUSED_SCALES = 16
# Sharing a scale saves one reformat. By judgement, that is not worth more than 3 of a tensor's 8 bits.
WIDEST_SHARED_RANGE = 8


@dataclass(frozen=True)
class Calibration(Pass):
    """Observes the quantized tensors, and those that other passes ask for."""

    needs = ("placement",)
    gives = ("statistics",)

    effort: Literal["fast", "standard"]

    def run(self, state: QuantizationState) -> None:
        observations, listener = self._observations(state), None
        if self.effort == "standard":
            state.observed.float_pass = listener = _float_pass(state, observations[0].tensors)
        parts = state.collect_stats(state.model, observations, listener)
        stats = StatsFile(parts).merged()
        state.observed.stats, state.observed.half_stats = dict(stats.tensors), dict(parts[0].tensors)
        state.plan.input_shapes = shape_ranges(stats.input_shapes)
        if state.evaluator.data.token_range:  # the engine must take any text, not only the lengths seen here
            for smallest, _, largest in state.plan.input_shapes.values():
                smallest[1], largest[1] = state.evaluator.data.token_range
        for name, shape in state.evaluator.data.smallest_shapes().items():  # and any short line or recording
            state.plan.input_shapes[name][0] = list(shape)
        release_memory()

    def _observations(self, state: QuantizationState) -> list[Observation]:
        tensors = [name for quantizer in state.plan.activation_quantizers().values() for name in quantizer.tensors]
        further = [name for step in state.passes for name in step.observed_tensors(state)]
        half, rest, few = calibration_parts(state.evaluator.data)
        main = tensors
        if self.effort == "fast" and len(few) >= SAMPLES_FOR_UNUSED_SCALES:  # most need not run to the float layers
            in_use = {name for quantizer in state.plan.active_quantizers().values() for name in quantizer.tensors}
            main = [name for name in tensors if name in in_use]
        return [
            Observation(half, main + further),
            Observation(rest, main + further),
            Observation(few, tensors + further),
        ]


@dataclass(frozen=True)
class NonFiniteTensors(Pass):
    """Refuses NaN, and keeps the consumers of infinities in FP32: Q would turn both into ordinary numbers."""

    needs = ("statistics",)
    gives = ("quantizers",)

    def run(self, state: QuantizationState) -> None:
        users = state.plan.quantizer_users()
        for name, quantizer in state.plan.activation_quantizers().items():
            for tensor in quantizer.tensors:
                if state.observed.stats[tensor].has_nan:
                    raise InputError(
                        f"The float model computes NaN in {tensor!r} on this data. Check its range and preprocessing."
                    )
                if state.observed.stats[tensor].non_finite:
                    state.plan.move_to_fp32(dict.fromkeys(users[name], ("infinite", f"{tensor} holds infinities")))


@dataclass(frozen=True)
class SplitSharedScales(Pass):
    """Gives a tensor its own scale if it is far smaller than those with which it shares one."""

    needs = ("statistics",)
    gives = ("quantizers",)

    def run(self, state: QuantizationState) -> None:
        if state.plan.target.quantize_outputs:  # such a runtime's Concat and MaxPool need one scale throughout
            return
        apart: set[str] = set()
        for quantizer in state.plan.activation_quantizers().values():
            if quantizer.scale is None:
                amax = {name: state.observed.stats[name].amax for name in quantizer.tensors}
                widest = max(amax.values())
                apart.update(name for name in amax if 0 < amax[name] * WIDEST_SHARED_RANGE < widest)
        if apart:
            regroup(state.model, state.plan, lambda _node, _port, tensor: tensor if tensor in apart else "")


def _float_pass(state: QuantizationState, observed: list[str]) -> FloatPass:
    model, plan, evaluator = state.model, state.plan, state.evaluator
    source = evaluator.source
    layers = [layer for layer in layers_of(model, plan) if layer.is_matrix]
    expected = [layer for layer in layers if plan.nodes[layer.name].quantized]
    sampler = Im2colSampler(model, layers, expected, evaluator.specs, evaluator.data)
    outputs = evaluator.simulator.judged_part(source).output_names
    # Preparing removes trained Q/DQ and FP16, and the reference must have them.
    is_plain = not any(map(is_qdq, source.nodes)) and all(spec.dtype != np.float16 for spec in source.specs.values())
    shared = outputs if is_plain and all(name in model.producer for name in outputs) else []
    tensors = [*observed, *(layer.data for layer in layers)]
    return FloatPass(model, tensors, sampler, evaluator.reference, shared, evaluator.compute)
