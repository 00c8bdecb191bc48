"""Measuring the error that has built up at each quantized layer's output."""

from dataclasses import dataclass
from functools import partial
from operator import methodcaller

from pipeline.core.memory import release_memory
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.sqnr import ErrorSums
from pipeline.qdq.write.qdq_writer import write_qdq
from pipeline.quantization.base import Pass
from pipeline.quantization.state import QuantizationState

SAMPLES = 2  # the figure is only shown, and each sample gives thousands of values a layer


@dataclass(frozen=True)
class AccumulatedError(Pass):
    """Adds the accumulated noise to each layer's sensitivity."""

    needs = ("weights",)
    standard_only = True

    def run(self, state: QuantizationState) -> None:
        plan = state.plan
        if plan.sensitivity:
            shares = state.evaluator.trial("accumulated error", plan, [state.fitted], partial(_noise_shares, state))
            for name, share in shares.items():
                plan.sensitivity[name].accumulated = share
            release_memory()


def _noise_shares(state: QuantizationState) -> dict[str, float]:
    plan, model, source = state.plan, state.observed.model, state.evaluator.data.spread(SAMPLES)
    quantized = write_qdq(model, plan, state.fitted)
    float_outputs = {name: model.node[name].output[0] for name in plan.sensitivity}
    quantized_outputs = {name: quantized.node[name].output[0] for name in plan.sensitivity}
    reference = OnnxRunner(model.extract(float_outputs.values()), device=state.evaluator.compute.device)
    candidate = state.evaluator.simulator.runner(quantized.extract(quantized_outputs.values()))
    totals = dict.fromkeys(plan.sensitivity, ErrorSums())
    for batch in source:
        expected, found = in_order(methodcaller("infer", batch.feed), (reference, candidate))
        for name in totals:
            signal, other = expected.pop(float_outputs[name]), found.pop(quantized_outputs[name])
            if signal.shape == other.shape:
                totals[name] += ErrorSums.of(signal, other)
    usable = {name: sums for name, sums in totals.items() if sums.signal > 0 and not sums.non_finite}
    return {name: float(f"{sums.noise / sums.signal:.4g}") for name, sums in usable.items()}
