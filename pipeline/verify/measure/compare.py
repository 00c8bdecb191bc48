"""One streaming pass that compares any number of candidates with a reference."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.core.runtime.parallel import in_order, over_shards
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Source
from pipeline.tasks.reading import Reading, Screened, read_batch, screen, screen_reference
from pipeline.tasks.task import Task
from pipeline.verify.findings import Speed
from pipeline.verify.measure.conclude import conclude
from pipeline.verify.measure.evaluation import Evaluation
from pipeline.verify.measure.metric_probe import MetricProbe, probe_metric
from pipeline.verify.measure.tally import Tally
from pipeline.verify.measure.user_metric import UserMetric

# Chosen: enough runs for a median, at a few seconds' cost to the gate.
MIN_RUNS, MAX_RUNS, TIME_BUDGET_SECONDS = 5, 50, 3.0


def evaluate(
    reference: Runner,
    candidates: Mapping[str, Runner],
    source: Source,
    task: Task,
    scheduler: str | None = None,
    metric: Any = None,
) -> dict[str, Evaluation]:
    """Evaluates each candidate against the reference, in one pass over the data.

    With a `scheduler` the runners must be picklable. `metric` is the user's own, as --metric gives it.
    """
    user_metric = None if metric is None else UserMetric(metric)
    probed = probe_metric(user_metric, reference, source, task) if user_metric else MetricProbe()
    work = _CompareShard(reference, dict(candidates), task, metric)
    tallies = _merged(over_shards(work, source, scheduler), candidates)
    evaluations = {}
    for name, runner in candidates.items():
        if probed.fault:
            tallies[name].faults["--metric"] = probed.fault
        names = reference.label, runner.label
        evaluations[name] = conclude(tallies[name], task, names, user_metric, source.labelled, probed.reads)
    return evaluations


def tally_batch(
    reference: Runner, candidates: Mapping[str, Runner], task: Task, batch: Batch, metric: UserMetric | None = None
) -> dict[str, Tally]:
    """Runs one batch, and returns each candidate's record of its samples."""
    outputs = reference.infer(batch.feed)
    screened: dict[str | None, Screened] = {None: screen_reference(outputs)}
    for name, runner in candidates.items():
        screened[name] = screen(runner.infer(batch.feed), outputs, task)
    readings = {name: _graded(task, each, batch) for name, each in screened.items()}
    if metric is not None:
        readings = {name: _with_user_metric(metric, name, readings, screened[name]) for name in readings}
    tallies = {name: Tally() for name in candidates}
    for name, tally in tallies.items():
        tally.add_faults(screened[name], batch)
        tally.add_faults(screened[None], batch)
        tally.add_shapes(batch)
        for pair in zip(readings[None], readings[name], strict=True):
            tally.add(task, *pair)
            tally.add_example(task, *pair)
            tally.add_local(task, *pair)
    return tallies


@dataclass(frozen=True)
class _CompareShard:
    reference: Runner
    candidates: dict[str, Runner]
    task: Task
    metric: Any

    def __call__(self, source: Source) -> dict[str, Tally]:
        metric = UserMetric(self.metric) if self.metric is not None else None

        def compare(index: int) -> dict[str, Tally]:
            return tally_batch(self.reference, self.candidates, self.task, source.batch(index), metric)

        tallies = in_order(compare, range(source.batch_count))
        return _merged(track(tallies, "Verifying", source.batch_count), self.candidates)


def _graded(task: Task, screened: Screened, batch: Batch) -> list[Reading]:
    readings = read_batch(task, screened.arrays, batch)
    return [each._replace(grade=task.grade(each.prediction, each.sample)) for each in readings]


def _with_user_metric(
    metric: UserMetric, name: str | None, readings: Mapping[str | None, list[Reading]], screened: Screened
) -> list[Reading]:
    """Returns one runner's readings with the user's metric added. The metric never sees outputs that had faults."""

    def value(own: Reading, reference: Reading) -> Any:
        if name is None:
            return metric.of_reference(own.outputs, own.sample)
        return None if screened.faults else metric(own.outputs, reference.outputs, own.sample)

    pairs = zip(readings[name], readings[None], strict=True)
    return [own._replace(user_metric=value(own, reference)) for own, reference in pairs]


def _merged(pieces: Iterable[dict[str, Tally]], keys: Iterable[str]) -> dict[str, Tally]:
    totals = {key: Tally() for key in keys}
    for piece in pieces:
        for key, tally in piece.items():
            totals[key].extend(tally)
    return totals


def measure_speed(reference: Runner, candidate: Runner, feed: Arrays) -> Speed:
    """Times both runners on one feed. They are interleaved, so that other load on the machine slows both alike."""

    def milliseconds(runner: Runner) -> float:
        start = time.perf_counter()
        runner.infer(feed)
        return 1000 * (time.perf_counter() - start)

    for runner in (reference, candidate):
        runner.infer(feed)
    rounds: list[tuple[float, float]] = []
    deadline = time.monotonic() + TIME_BUDGET_SECONDS
    while len(rounds) < MIN_RUNS or (len(rounds) < MAX_RUNS and time.monotonic() < deadline):
        rounds.append((milliseconds(reference), milliseconds(candidate)))
    float_ms, candidate_ms = map(statistics.median, zip(*rounds, strict=True))
    return Speed(float_ms=float_ms, candidate_ms=candidate_ms, runs=len(rounds))
