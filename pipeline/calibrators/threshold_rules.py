"""From a tensor's statistics to its threshold: the largest magnitude that quantization keeps."""

import math
from typing import Protocol

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.options import ThresholdRule
from pipeline.core.plan import Quantizer
from pipeline.core.recipe import Override
from pipeline.core.runtime.user_code import load_named, running_user_code
from pipeline.core.stats import TensorStats
from pipeline.core.target import Scheme

KL_BINS, KL_LEVELS = 2048, 128  # as in the entropy calibrator of NVIDIA's pytorch-quantization
CANDIDATE_RATIOS = np.geomspace(1, 2.0**-16, 16 * 16 + 1)  # threshold / amax; a chosen grid, 16 octaves in 4% steps
# By judgement: clipping cuts the strongest activations, so it harms more than rounding noise of the same energy.
DEFAULT_CLIPPING_PENALTY = 16.0
FP8_SMALLEST_STEP = 2.0**-9  # E4M3's smallest subnormal
FP8_RELATIVE_STEP = 2.0**-3.5  # three mantissa bits, averaged over an octave


class Calibrator(Protocol):
    """The interface of a user's own threshold rule."""

    def threshold(self, name: str, stats: TensorStats) -> float: ...


def threshold(stats: TensorStats, method: str, scheme: Scheme, percentile: float = 99.999) -> float:
    """Returns the tensor's threshold by one of the methods max, percentile, entropy and mse."""
    if stats.amax == 0 or method == "max":
        return stats.amax
    if method == "percentile":
        return _percentile(stats, percentile)
    return _entropy(stats) if method == "entropy" else mse_threshold(stats, scheme)


def _percentile(stats: TensorStats, percentile: float) -> float:
    magnitudes, counts = stats.magnitudes()
    index = np.searchsorted(np.cumsum(counts), counts.sum() * percentile / 100)
    if index >= len(counts) - 1:
        return stats.amax
    return float(magnitudes[index]) or stats.amax


def scale_for(stats: TensorStats, scheme: Scheme, thresholds: np.ndarray) -> np.ndarray:
    """Returns the scale that each threshold gives under the scheme."""
    if scheme.symmetric:
        return thresholds / scheme.qmax
    span = np.minimum(thresholds, max(stats.maximum, 0)) + np.minimum(thresholds, max(-stats.minimum, 0))
    return span / (scheme.qmax - scheme.qmin)


def mse_threshold(stats: TensorStats, scheme: Scheme, clipping_penalty: float = 1.0) -> float:
    """Returns the threshold that minimizes rounding noise plus `clipping_penalty` times the squared clipping error."""
    if stats.amax == 0:
        return 0.0
    candidates = stats.amax * CANDIDATE_RATIOS
    errors = squared_error(stats, scheme, candidates, scale_for(stats, scheme, candidates), clipping_penalty)
    return float(candidates[np.argmin(errors)])


def squared_error(
    stats: TensorStats, scheme: Scheme, limits: np.ndarray, steps: np.ndarray, clipping_penalty: float
) -> np.ndarray:
    """Returns rounding noise plus `clipping_penalty` times the squared clipping error, for each limit and its step."""
    magnitudes, counts = stats.magnitudes()
    # The sums of 1, |x| and x^2 from each bin upward.
    count, first, second = (
        np.concatenate([[0], np.cumsum((counts * magnitudes**power)[::-1])])[::-1] for power in range(3)
    )
    kept = np.searchsorted(magnitudes, limits, "right")
    clipping = np.maximum(second[kept] - 2 * limits * first[kept] + limits**2 * count[kept], 0)
    if scheme.dtype == "fp8":
        steps = steps * FP8_SMALLEST_STEP
        clipping += (second[0] - second[kept]) * FP8_RELATIVE_STEP**2 / 12
    # A value far below one step rounds to zero, and its error is the value itself.
    small = np.minimum(np.searchsorted(magnitudes, steps / np.sqrt(12)), kept)
    rounding = second[0] - second[small] + (count[small] - count[kept]) * steps**2 / 12
    return rounding + clipping_penalty * clipping


def _entropy(stats: TensorStats) -> float:
    """Returns the threshold whose 128-level histogram has the least KL divergence from the clipped original."""
    histogram = _linear_histogram(stats)
    histogram[0] = histogram[1]  # the spike of zeros behind a Relu says nothing about the range
    mass, occupied = (np.concatenate([[0], np.cumsum(part)]) for part in (histogram, histogram > 0))
    self_information = np.concatenate([[0], np.cumsum(histogram * _log(histogram))])
    cuts = np.arange(KL_LEVELS, KL_BINS + 1)
    edges = -(-cuts[:, None] * np.arange(KL_LEVELS + 1) // KL_LEVELS)
    level_mass = np.diff(mass[edges])
    log_q = _log(level_mass / np.maximum(np.diff(occupied[edges]), 1))
    last, tail = histogram[cuts - 1], mass[-1] - mass[cuts]
    p_log_p = self_information[cuts - 1] + (last + tail) * _log(last + tail)
    p_log_q = (level_mass * log_q).sum(1) + tail * log_q[:, -1]
    divergence = (p_log_p - p_log_q) / mass[-1] + _log(mass[cuts]) - _log(mass[-1:])
    divergence[(tail > 0) & (last == 0)] = np.inf
    best = len(cuts) - 1 - np.argmin(np.round(divergence, 12)[::-1])
    return float(cuts[best] * stats.amax / KL_BINS)


def _linear_histogram(stats: TensorStats) -> np.ndarray:
    """Returns KL_BINS equal bins of |x| up to amax. Each stored bin's count is spread evenly over its width."""
    magnitudes, counts = stats.magnitudes()
    half_width = 2.0 ** (np.frexp(magnitudes)[1] - 9)  # a stored bin keeps 8 significant bits
    knots = np.stack([magnitudes - half_width, magnitudes + half_width], 1) * (magnitudes > 0)[:, None]
    cumulative = np.cumsum(counts)
    heights = np.stack([cumulative - counts, cumulative], 1)
    inner_edges = np.linspace(0, stats.amax, KL_BINS + 1)[1:-1]
    below = np.interp(inner_edges, np.maximum.accumulate(knots.reshape(-1)), heights.reshape(-1))
    return np.diff(below, prepend=0, append=cumulative[-1])


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.where(values > 0, values, 1))


def is_user_specified(override: Override | None, rule: ThresholdRule) -> bool:
    """Whether the user set a threshold, method or calibrator, in the override or in the recipe."""
    override = override or Override()
    in_override = any((override.threshold, override.method, override.percentile, override.calibrator))
    return in_override or any((rule.method, rule.calibrator))


def chosen_threshold(
    quantizer: Quantizer, stats: TensorStats, override: Override | None, rule: ThresholdRule
) -> tuple[float, str]:
    """Returns the quantizer's threshold, and the name of the rule that gave it. An override takes precedence."""
    override = override or Override()
    override_method = override.method or ("percentile" if override.percentile else None)
    if override.threshold:
        return override.threshold, "override"
    recipe_calibrator = None if override_method else rule.calibrator
    if calibrator := override.calibrator or recipe_calibrator:
        return _run_calibrator(calibrator, quantizer.tensors[0], stats), "calibrator"
    # FP8's error is relative to the value, so clipping gains it nothing.
    default_method = "max" if quantizer.scheme.dtype == "fp8" else None
    if method := override_method or rule.method or default_method:
        return threshold(stats, method, quantizer.scheme, override.percentile or rule.percentile), method
    return mse_threshold(stats, quantizer.scheme, DEFAULT_CLIPPING_PENALTY), "weighted mse"


def _run_calibrator(reference: object, tensor: str, stats: TensorStats) -> float:
    """Returns the threshold that the user's calibrator gives, after validating it."""
    loaded = load_named(reference, "calibrator")
    with running_user_code(f"The calibrator failed on {tensor!r}", "It needs a method threshold(name, stats)."):
        calibrator: Calibrator = loaded() if isinstance(loaded, type) else loaded
        value = float(calibrator.threshold(tensor, stats))
    if not (math.isfinite(value) and (value > 0 or stats.amax == 0)):
        raise InputError(f"The calibrator gave {value} for {tensor!r}. Return a finite, positive threshold.")
    return value
