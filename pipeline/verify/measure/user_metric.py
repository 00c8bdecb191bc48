"""A user's own metric, of which more is better.

A function `metric(outputs, reference, sample)` gives one number for a sample, and their mean counts. An object with
the methods `collect(outputs, reference, sample)` and `compute(values)` gives one number for a whole data set.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.runtime.user_code import load_named, running_user_code
from pipeline.core.samples import Arrays, Sample
from pipeline.tasks.task import MetricFunction

PER_SAMPLE = "It is called as metric(outputs, reference, sample) and must return one number."
WHOLE_SET = "Its collect(outputs, reference, sample) returns anything but None, and compute(values) one number."


class UserMetric:
    """The function, class or object that --metric names, with its failures turned into InputError."""

    def __init__(self, reference: Any) -> None:
        named = load_named(reference, "--metric")
        self.name = getattr(named, "__name__", type(named).__name__)
        self.is_per_sample = not (hasattr(named, "collect") and hasattr(named, "compute"))
        if self.is_per_sample and not callable(named):
            raise InputError(f"--metric {reference!r} is not a function. Write metric(outputs, reference, sample).")
        with running_user_code(f"--metric {self.name} cannot be made", "Its class must need no arguments."):
            self._metric = named() if isinstance(named, type) and not self.is_per_sample else named

    def __call__(self, outputs: Arrays, reference: Arrays, sample: Sample) -> Any:
        """Returns what the metric takes from one sample: a number or NaN, or whatever `collect` gives."""
        copies = ({name: array.copy() for name, array in arrays.items()} for arrays in (outputs, reference))
        with running_user_code(
            f"--metric {self.name} failed on {sample.name}", PER_SAMPLE if self.is_per_sample else WHOLE_SET
        ):
            if self.is_per_sample:
                return _number(self._metric(*copies, sample))
            return self._metric.collect(*copies, sample)

    def of_reference(self, outputs: Arrays, sample: Sample) -> Any:
        """Returns the same for the float model, where a number must be finite."""
        value = self(outputs, outputs, sample)
        if self.is_per_sample and math.isnan(value):
            raise InputError(f"--metric {self.name} is not finite for the float model on {sample.name}. Correct it.")
        return value

    def total(self, values: Sequence[Any]) -> float:
        """Returns the metric of these samples, or NaN if it is not finite. None stands for outputs that had faults."""
        if any(value is None for value in values):
            return math.nan
        if self.is_per_sample:
            return float(np.mean(values))
        with running_user_code(f"--metric {self.name} failed in compute()", WHOLE_SET):
            return _number(self._metric.compute(list(values)))

    def measure(self, pairs: Sequence[tuple[Any, Any]]) -> MetricFunction:
        """Returns the metric of (reference, candidate) values as a measure, which the bootstrap can resample."""
        sides = list(zip(*pairs, strict=True))
        if self.is_per_sample:
            values = np.nan_to_num(np.array(sides, np.float64))
            return MetricFunction(
                (self.name,), lambda weights: (values * weights).sum(axis=1, keepdims=True) / weights.sum()
            )
        if math.isnan(self.total(sides[0])):
            raise InputError(f"--metric {self.name} is not finite for the float model. {WHOLE_SET}")

        def at(weights: np.ndarray) -> np.ndarray:
            drawn = np.repeat(np.arange(len(weights)), weights.astype(int)).tolist()
            totals = np.array([[self.total([side[index] for index in drawn])] for side in sides])
            return np.nan_to_num(totals) if (weights == 1).all() else totals

        return MetricFunction((self.name,), at)


def _number(value: Any) -> float:
    number = float(np.asarray(value).item())
    return number if math.isfinite(number) else math.nan
