"""The error that has built up at each quantized layer's output."""

import numpy as np

from pipeline.core.model import Model
from pipeline.core.plan import Plan
from pipeline.core.recipe import Recipe
from pipeline.core.runner import OnnxRunner
from pipeline.core.samples import Source

SAMPLES = 4


def record_accumulated(float_model: Model, quantized: Model, plan: Plan, source: Source, recipe: Recipe) -> None:
    """Both models must be rescaled alike."""
    tensors = {name: float_model.node[name].output[0] for name in plan.sensitivity}
    if not tensors:
        return
    twins = {name: quantized.node[name].output[0] for name in tensors}
    reference = OnnxRunner(float_model.extract(tensors.values()), device=recipe.device)
    candidate = OnnxRunner(quantized.extract(twins.values()), device=recipe.device)
    powers = {name: np.zeros(2) for name in tensors}
    for batch in source.spread(SAMPLES):
        wanted, got = reference.infer(batch.feed), candidate.infer(batch.feed)
        for name, tensor in tensors.items():
            if (signal := wanted.pop(tensor)).shape == (other := got.pop(twins[name])).shape:
                powers[name] += [_power(other - signal), _power(signal)]
    for name, (noise, power) in powers.items():
        if power > 0 and np.isfinite(noise / power):
            plan.sensitivity[name].accumulated = float(f"{noise / power:.4g}")


def _power(values: np.ndarray) -> float:
    return float(np.vdot(values, values))
