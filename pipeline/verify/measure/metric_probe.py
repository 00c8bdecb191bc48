"""Trying the user's metric on damaged outputs: it can gate a release only if damage lowers it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Source
from pipeline.tasks.reading import read_batch, screen_reference
from pipeline.tasks.task import Task
from pipeline.verify.measure.user_metric import UserMetric

FIRST_SAMPLES = 32  # chosen: most metrics show their direction on these. One of rare events needs all the data
BLIND_METRIC = (
    "Your metric {} does not fall when the outputs are replaced by zeros or by noise, so it verifies nothing. "
    "Make it depend on `outputs`"
)
REVERSED_METRIC = (
    "Your metric {} rises when the outputs are replaced by zeros or by noise, so it would pass a broken model. "
    "Higher must be better: return 100 minus an error rate, or negate an error and gate it with --max-drop"
)
Damage = tuple[str, str | None]  # its kind, and the one output that it befalls, or None for all


@dataclass(frozen=True)
class MetricProbe:
    """What damage showed of a user's metric."""

    fault: str = ""
    reads: tuple[str, ...] = ()  # the outputs that it depends on


def probe_metric(metric: UserMetric, reference: Runner, source: Source, task: Task) -> MetricProbe:
    """Returns whether the metric falls as the float model's outputs are damaged, and which of them it notices."""
    for count in sorted({min(FIRST_SAMPLES, len(source)), len(source)}):
        changes = _changes(metric, reference, source.spread(count), task)
        # A metric may like one kind of damage, as a rate of false alarms likes zeros, so the kinds vote.
        votes = sum(
            np.sign(change) for (_, output), change in changes.items() if output is None and not math.isnan(change)
        )
        if votes < 0:
            break
    reads = tuple(dict.fromkeys(output for (_, output), change in changes.items() if output and change != 0))
    if votes < 0:
        return MetricProbe(reads=reads)
    return MetricProbe((REVERSED_METRIC if votes else BLIND_METRIC).format(metric.name), reads)


def _changes(metric: UserMetric, reference: Runner, source: Source, task: Task) -> dict[Damage, float]:
    """Returns how far each damage moves the metric. It is NaN where the metric cannot score such outputs."""
    random = np.random.default_rng(0)
    pairs: dict[Damage, list[tuple[Any, Any]]] = defaultdict(list)
    for batch in source:
        for reading in read_batch(task, screen_reference(reference.infer(batch.feed)).arrays, batch):
            right = metric.of_reference(reading.outputs, reading.sample)
            for damage, outputs in _damaged(reading.outputs, random):
                value = None
                with suppress(InputError), np.errstate(all="ignore"):
                    value = metric(outputs, reading.outputs, reading.sample)
                pairs[damage].append((right, value))
    changes = dict.fromkeys(pairs, math.nan)
    for damage, values in pairs.items():
        before, after = zip(*values, strict=True)
        with suppress(InputError), np.errstate(all="ignore"):
            changes[damage] = metric.total(after) - metric.total(before)
    return changes


def _damaged(outputs: Arrays, random: np.random.Generator) -> Iterator[tuple[Damage, Arrays]]:
    """Yields the outputs with each kind of damage, to all of them and then to each alone."""
    kinds = {
        "zeros": {name: np.zeros_like(array) for name, array in outputs.items()},
        "shuffled": {name: random.permutation(array.ravel()).reshape(array.shape) for name, array in outputs.items()},
        "noise": {name: _noisy(array, random) for name, array in outputs.items()},
    }
    for kind, damaged in kinds.items():
        yield (kind, None), damaged
        for name in outputs:
            yield (kind, name), outputs | {name: damaged[name]}


def _noisy(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns floats with as much noise as signal, and indices that are off by one."""
    if array.dtype.kind == "f":
        return (array * (1 + random.standard_normal(array.shape))).astype(array.dtype)
    return np.asarray(array ^ True) if array.dtype.kind in "iub" else array
