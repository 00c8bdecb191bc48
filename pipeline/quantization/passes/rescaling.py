"""What the passes that move per-channel factors share: measuring whether the factors help."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeline.calibrators.observe import channel_axes_of, observe
from pipeline.calibrators.threshold_rules import is_user_specified
from pipeline.core.graph.model import Model
from pipeline.core.plan import Rescaling
from pipeline.core.runtime.memo import CacheEntry
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Arrays
from pipeline.core.stats import StatsFile, TensorStats, packed, unpacked
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.write.qdq_writer import write_qdq
from pipeline.qdq.write.rescale import rescaled_with_divisors
from pipeline.quantization.evaluator import Evaluator
from pipeline.quantization.passes.scales import ScaleOptions, set_scales
from pipeline.quantization.state import Pass, Products, QuantizationState

ONE = np.ones((), np.float32)
STATISTICS = "calibration pass"
# Both are set by judgement.
LEAST_GAIN = 0.9  # of the noise; a smaller gain is within the error of predicting or measuring it
QUIET_CHANNEL = 1 / 4  # of the median amax: a channel that was quiet in calibration may not stay so


@dataclass(frozen=True)
class RescalingPass(Pass):
    """Keeps the factors that `choose` finds only if together they lower the measured error."""

    needs: ClassVar[Products] = ("statistics", "quantizers")
    gives: ClassVar[Products] = ("factors",)
    standard_only = True
    least_gain: ClassVar[float] = LEAST_GAIN

    scales: ScaleOptions

    @abstractmethod
    def choose(self, state: QuantizationState, fitted: Fitted) -> list[Rescaling]:
        """Returns the places worth rescaling, and stores their factors in `fitted`."""

    def run(self, state: QuantizationState) -> None:
        before = state.observed
        trial = replace(state, fitted=Fitted(dict(state.fitted.arrays)))
        found = self.choose(state, trial.fitted)
        if not found:
            return
        trial.plan = state.plan.model_copy(update={"rescalings": [*state.plan.rescalings, *found]})
        model, divisors = rescaled_with_divisors(state.model, trial.plan, trial.fitted)
        tensors = [tensor for rescaling in found for tensor in rescaling.tensors if tensor in before.stats]
        ratios = {name: divisors.get(name, ONE) / before.divisors.get(name, ONE) for name in tensors}
        # The trial's thresholds are amax, which follows from the channels' ranges. A rule of the user's needs more.
        changed = _with_ranges_divided(before.stats, ratios)
        is_exact = len(changed) < len(ratios) or bool(state.overrides) or is_user_specified(None, self.scales.rule)
        if is_exact:
            changed = _observed(state.evaluator, model, tensors, len(state.evaluator.data))
        trial.observed = replace(before, model=model, divisors=divisors, stats=before.stats | changed)
        errors = self._error(state), self._error(trial)
        left = 100 * errors[1] / max(errors[0], 1e-30)
        techniques = ", ".join(dict.fromkeys(each.technique for each in found))
        log.info("Per-channel factors (%s) in %d places leave %.0f%% of the error", techniques, len(found), left)
        if errors[1] < self.least_gain * errors[0]:
            if not is_exact:  # a few samples give the bulk of a histogram, and the ranges of all give its tail
                few = _observed(state.evaluator, model, tensors, 2 * state.evaluator.probe_samples)
                changed = {name: changed[name].with_histogram_of(few[name]) for name in tensors}
            state.plan.rescalings, state.fitted, state.observed = trial.plan.rescalings, trial.fitted, trial.observed
            state.observed.half_stats.update(_with_ranges_divided(before.half_stats, ratios))
            state.observed.stats.update(changed)
            state.observed.changed_stats.update(changed)

    def _error(self, state: QuantizationState) -> float:
        """Measures the output error. Thresholds are amax by default, since the harm of clipping is not yet known."""
        plan, evaluator, scales = state.plan.model_copy(deep=True), state.evaluator, self.scales
        if not is_user_specified(None, scales.rule):
            scales = scales.changed(method="max")
        set_scales(replace(state, plan=plan), scales)

        def simulate() -> float:
            return evaluator.probe_judge.score(
                evaluator.simulator(write_qdq(state.observed.model, plan, Fitted()))
            ).error

        return float(evaluator.trial("rescaling", plan, [state.fitted], simulate))


def floored(values: np.ndarray) -> np.ndarray:
    """Returns per-channel values, none of them far below the median."""
    return np.maximum(values, QUIET_CHANNEL * np.median(values[values > 0])) if values.any() else np.ones_like(values)


def _with_ranges_divided(stats: Mapping[str, TensorStats], divisors: Arrays) -> dict[str, TensorStats]:
    """Returns the statistics of the tensors that have a range for each channel. Their histograms stay as they were."""
    return {
        name: replace(stats[name], low=stats[name].low / each, high=stats[name].high / each)
        for name, each in divisors.items()
        if np.shape(each) in ((), stats[name].low.shape)
    }


def _observed(evaluator: Evaluator, model: Model, tensors: list[str], samples: int) -> dict[str, TensorStats]:
    """Returns the statistics of these tensors of an equalized model."""
    data = evaluator.data.spread(samples)
    key = [evaluator.key, model.digest, tensors, len(data)]
    known = evaluator.memo.load(STATISTICS, key)
    if known is None:
        axes = channel_axes_of(model)
        stats = observe(model, {name: axes.get(name) for name in tensors}, data, evaluator.compute)
        known = CacheEntry(*packed(StatsFile([stats])))
        evaluator.memo.store(STATISTICS, key, known)
    return unpacked(*known).merged().tensors
