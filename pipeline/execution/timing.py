"""Timing engines as trtexec does: by CUDA events around a replayed graph, after a warm-up by time."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.samples import Source
from pipeline.core.speed_records import Latency
from pipeline.execution.runner import EngineRunner
from pipeline.execution.shapes import feeds_at, shapes_at

WARM_UP_MS = 200  # trtexec's default, in which the GPU's clocks rise
MIN_RUNS = 10  # trtexec's default
# Chosen: each engine runs for a second, in turns that are too short for the GPU's temperature to change.
DURATION_MS = 1000
TURN_MS = 50
SHORTEST_RUN_MS = 0.05  # a quicker run counts as this long, which bounds the number of runs and of events


def measure_latency(engines: Sequence[EngineRunner], rows: int) -> list[Latency]:
    """Times each engine's last inference, which was of `rows` samples, without the copies to and from the GPU.

    The engines take turns, so that throttling slows all alike.
    """
    turns = [_warm_up(engine) for engine in engines]
    times: list[list[float]] = [[] for _ in engines]
    while not all(len(taken) >= MIN_RUNS and _duration(taken) >= DURATION_MS for taken in times):
        for engine, runs, taken in zip(engines, turns, times, strict=True):
            taken.extend(engine.time_runs(runs))
    return [_summary(taken, rows) for taken in times]


def _warm_up(engine: EngineRunner) -> int:
    """Runs an engine for WARM_UP_MS, and returns the number of runs that fill a turn."""
    runs, spent = 1, 0.0
    while spent < WARM_UP_MS:
        taken = engine.time_runs(runs)
        spent += _duration(taken)
        runs = max(1, round(TURN_MS * len(taken) / _duration(taken)))
    return runs


def _duration(milliseconds: list[float]) -> float:
    return max(sum(milliseconds), SHORTEST_RUN_MS * len(milliseconds))


def _summary(milliseconds: list[float], rows: int) -> Latency:
    median, p99 = np.percentile(milliseconds, (50, 99)).tolist()
    runs = len(milliseconds)
    return Latency(median_ms=median, p99_ms=p99, throughput=1000 * rows * runs / sum(milliseconds), runs=runs)


def load_opt_feed(engine: EngineRunner, source: Source) -> int:
    """Runs one feed of the first profile's opt shapes, for `measure_latency` to time. Returns its rows."""
    feed = next(feeds_at(source, shapes_at(engine.profiles[0], "opt")))
    engine.infer(feed, 0)
    return next((len(array) for array in feed.values() if array.ndim), 1)
