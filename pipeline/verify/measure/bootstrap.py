"""A paired bootstrap: both models are scored on the same resamples, so their shared sampling noise cancels."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.tasks.task import MetricFunction
from pipeline.verify.measure.evaluation import Interval, Score

RESAMPLES = 1000  # the customary number for a percentile interval
TAIL = 0.025  # each side of a 95% interval
MOST_INTERVALS = 2000  # bounds memory: with more classes, they get no intervals of their own
SEED = 0
MAX_RETENTION = 1e6  # an arbitrary cap that keeps the ratio finite over a reference near 0


def scores(measure: MetricFunction, names: Sequence[str], samples: int, identical: bool = False) -> list[Score | None]:
    """Returns a score with intervals for each of the measure's figures, or None where one is undefined.

    `identical` outputs need no resampling.
    """
    figures = measure.at(np.ones(samples))
    if identical:
        drops, retentions = np.zeros((2, len(names))), np.ones((2, len(names)))
    elif samples < 2:
        drops = retentions = np.full((2, len(names)), np.nan)
    else:
        drops, retentions = np.full((2, 2, len(names)), np.nan)
        resampled = slice(len(names) if len(names) <= MOST_INTERVALS else len(measure.names))
        narrowed = replace(measure, at=lambda weights: measure.at(weights)[:, resampled])
        drops[:, resampled], retentions[:, resampled] = _bounds(narrowed, samples)
    return [
        _score(name, reference, candidate, drops[:, column], retentions[:, column])
        for column, (name, (reference, candidate)) in enumerate(zip(names, figures.T.tolist(), strict=False))
    ]


def retention(reference: np.ndarray | float, candidate: np.ndarray | float) -> np.ndarray:
    """Returns candidate / reference, in a form that also holds for a user's metric at or below 0."""
    drop = np.subtract(reference, candidate)
    kept = 1 - drop / np.where(reference == 0, np.nan, np.abs(reference))
    return np.clip(np.where(reference == 0, drop <= 0, kept), 0, MAX_RETENTION)


def _score(name: str, reference: float, candidate: float, drops: np.ndarray, retentions: np.ndarray) -> Score | None:
    if not math.isfinite(reference + candidate):
        return None
    drop, kept = reference - candidate, float(retention(reference, candidate))
    return Score(
        name=name,
        reference=reference,
        candidate=candidate,
        drop=drop,
        retention=kept,
        drop_interval=_interval(drops, drop),
        retention_interval=_interval(retentions, kept),
    )


def _bounds(measure: MetricFunction, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the low and high quantiles of the drop and of the retention, each as [2, figures]."""
    rng = np.random.default_rng(SEED)
    weights = (np.bincount(rng.integers(samples, size=samples), minlength=samples) for _ in range(RESAMPLES))
    reference, candidate = np.stack([measure.at(each.astype(np.float64)) for each in weights], axis=1)
    if measure.step:
        # If no prediction changed, the interval would have no width. Add half a change each way as a pseudo-count.
        steps = np.r_[np.full(len(measure.names), measure.step), np.zeros(candidate.shape[1] - len(measure.names))]
        candidate = candidate + steps * (rng.poisson(0.5, (RESAMPLES, 1)) - rng.poisson(0.5, (RESAMPLES, 1)))
    tail = _tail(samples)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a class that no resample holds
        drops, retentions = (
            np.nanquantile(values, [tail, 1 - tail], axis=0)
            for values in (reference - candidate, retention(reference, candidate))
        )
    return drops, retentions


def _tail(samples: int) -> float:
    """Returns the quantile to cut at: widened as by Student's t, since plain percentiles are narrow on few samples."""
    from scipy.special import ndtr, stdtrit

    return float(ndtr(math.sqrt(samples / (samples - 1)) * stdtrit(samples - 1, TAIL)))


def _interval(bounds: np.ndarray, value: float) -> Interval | None:
    return Interval(low=min(bounds[0], value), high=max(bounds[1], value)) if np.isfinite(bounds).all() else None
