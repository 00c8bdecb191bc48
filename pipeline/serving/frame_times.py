"""The time of one `predict` call, stage by stage."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.samples import Arrays
from pipeline.serving.predictor import Predictor

# Chosen: enough frames for several to lie above the p99, within a few seconds.
WARM_UP_SECONDS, MOST_SECONDS = 0.3, 5.0
FEWEST_FRAMES, MOST_FRAMES = 10, 1000


class Spread(NamedTuple):
    """A stage's milliseconds."""

    median: float
    p99: float


@dataclass(frozen=True)
class FrameTimes:
    """The stages of a frame. `runtime` is the call to the engine with its copies, or to its simulation."""

    prepare: Spread
    runtime: Spread
    decode: Spread
    host: Spread  # prepare and decode together
    frame: Spread
    frames: int


class _Stopwatch:
    """Stands in for a runner, and notes the time inside its calls. Filling the inputs is the host's work."""

    def __init__(self, runner: Any) -> None:
        self.runner, self.inside, self.ended = runner, 0.0, 0.0

    def infer(self, feed: Arrays) -> Arrays:
        start = time.perf_counter()
        outputs: Arrays = self.runner.infer(feed)
        self.ended = time.perf_counter()
        self.inside += self.ended - start
        return outputs

    def infer_filled(self, shapes: Any, fill: Callable[[Arrays], None]) -> Arrays:
        def timed_fill(buffers: Arrays) -> None:
            began = time.perf_counter()
            fill(buffers)
            self.inside -= time.perf_counter() - began

        start = time.perf_counter()
        outputs: Arrays = self.runner.infer_filled(shapes, timed_fill)
        self.ended = time.perf_counter()
        self.inside += self.ended - start
        return outputs


def time_frames(predictor: Predictor, inputs: Sequence[Any], runner: Any = None) -> FrameTimes:
    """Calls `predict` on one input at a time, in turn. `runner` takes the place of the predictor's own."""
    watch = _Stopwatch(runner or predictor.route.runner)
    timed = copy.copy(predictor)
    timed.route = copy.copy(predictor.route)
    timed.route.runner = watch
    source = cycle(inputs)
    rows: list[tuple[float, ...]] = []
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        timed.predict(next(source))
    deadline = time.perf_counter() + MOST_SECONDS
    while len(rows) < FEWEST_FRAMES or (len(rows) < MOST_FRAMES and time.perf_counter() < deadline):
        given, watch.inside = next(source), 0.0
        start = time.perf_counter()
        timed.predict(given)
        end = time.perf_counter()
        host, decode = end - start - watch.inside, end - watch.ended
        rows.append((host - decode, watch.inside, decode, host, end - start))
    medians, tails = (1000 * np.percentile(rows, (50, 99), axis=0)).tolist()
    prepare, runtime, decoding, on_host, frame = map(Spread, medians, tails)
    return FrameTimes(prepare, runtime, decoding, on_host, frame, len(rows))
