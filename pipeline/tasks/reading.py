"""Reading any runner's outputs: first made finite, then split by sample and decoded.

What had to be repaired is a fault, and fails the gate.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.tasks.task import Task

MAX_MAGNITUDE = 1e15  # chosen so that its square still fits a float32


class Reading(NamedTuple):
    """One runner's outputs for one sample, with the decoded prediction and its grade."""

    sample: Sample
    outputs: Arrays
    feed: Arrays
    prediction: Any
    grade: Any = None
    user_metric: Any = None


@dataclass
class Screened:
    """Finite outputs of the expected shapes, and the faults that were repaired to get them."""

    arrays: Arrays = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # by output
    non_finite: Counter[str] = field(default_factory=Counter)


def read_batch(task: Task, outputs: Arrays, batch: Batch) -> list[Reading]:
    """Splits a batch's outputs by sample, and decodes each."""
    each_outputs = task.split(batch.with_padding_zeroed(outputs), batch)
    each_feed = task.split(batch.feed, batch)
    readings = []
    for sample, own, feed in zip(batch.samples, each_outputs, each_feed, strict=True):
        readings.append(Reading(sample, own, feed, task.read(own, feed)))
    return readings


def screen_reference(outputs: Arrays) -> Screened:
    """Makes the float model's outputs finite. NaN is a fault; infinity is not, as masked logits use it."""
    result = Screened()
    for name, value in outputs.items():
        array = _as_array(value)
        result.arrays[name] = _finite(array)
        if result.arrays[name] is not array and np.isnan(array).any():
            result.faults[name] = f"The reference itself gives NaN in output {name!r}"
    return result


def screen(outputs: Arrays, reference: Arrays, task: Task) -> Screened:
    """Checks a candidate's outputs against the unscreened `reference`, and puts zeros in place of unusable ones."""
    result = Screened()
    for name, value in reference.items():
        expected = _as_array(value)
        if name not in outputs:
            result.arrays[name], result.faults[name] = np.zeros_like(expected), f"Output {name!r} is missing"
            continue
        given = _as_array(outputs[name])
        fault = _misfit(name, given, expected, task)
        if fault:
            result.arrays[name], result.faults[name] = np.zeros_like(expected), fault
            continue
        result.arrays[name] = _finite(given)
        if result.arrays[name] is given:
            continue
        count = _newly_non_finite(given, expected)
        if count:
            result.faults[name] = f"Output {name!r} holds NaN or infinity, or a huge value"
            result.non_finite[name] = count
    return result


def _misfit(name: str, given: np.ndarray, expected: np.ndarray, task: Task) -> str | None:
    """Returns why an output cannot be compared with the reference's, if it cannot."""
    if not task.fits(name, expected.shape, given.shape):
        return f"Output {name!r} has shape {list(given.shape)}, not {list(expected.shape)}"
    if _family(given) != _family(expected):
        return f"Output {name!r} has type {given.dtype}, not {expected.dtype}"
    return None


def _as_array(value: Any) -> np.ndarray:
    """Converts an output to an array, concatenating ONNX sequences and maps and widening FP16."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return np.concatenate([_as_array(item).ravel() for item in items] or [np.zeros(0)])
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _family(array: np.ndarray) -> str:
    """Returns the dtype's kind, with all integers as one: an engine may give int32 for int64."""
    return "i" if array.dtype.kind in "iub" else array.dtype.kind


def _finite(array: np.ndarray) -> np.ndarray:
    """Returns a copy with NaN and huge values replaced, or the array itself if it has none."""
    if array.dtype.kind != "f" or (array.min(initial=0) >= -MAX_MAGNITUDE and array.max(initial=0) <= MAX_MAGNITUDE):
        return array
    lowest = array.min(where=np.abs(array) < MAX_MAGNITUDE, initial=0)
    masked = np.where(array <= -MAX_MAGNITUDE, lowest - 1, array)  # stays the lowest, without dominating the error
    return np.minimum(np.nan_to_num(masked, posinf=0), MAX_MAGNITUDE).astype(array.dtype)


def _newly_non_finite(given: np.ndarray, expected: np.ndarray) -> int:
    """Counts the NaN, infinite and huge values that the reference does not have."""
    broken = ~(np.abs(given) < MAX_MAGNITUDE)
    if given.shape == expected.shape:
        # A mask's -inf, or the lowest float in its place, may be either in the candidate.
        is_same_mask = (np.abs(expected) >= MAX_MAGNITUDE) & (np.sign(given) == np.sign(expected))
        broken &= ~is_same_mask & ~np.isnan(expected)
    return int(np.count_nonzero(broken))
