"""One streaming pass that holds any number of candidates against a reference."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.parallel import in_order, over_shards
from pipeline.core.progress import track
from pipeline.core.recipe import Recipe
from pipeline.core.runner import Runner
from pipeline.core.samples import Batch, Source
from pipeline.tasks.task import Task
from pipeline.verify.conclude import conclude
from pipeline.verify.evaluation import Evaluation
from pipeline.verify.screening import Screened, screen, screen_reference
from pipeline.verify.tally import Reading, Tally, read_batch
from pipeline.verify.user_metric import UserMetric

Pair = tuple[str | None, str]  # None is the reference


def evaluate(
    reference: Runner,
    candidates: Mapping[str, Runner],
    source: Source,
    task: Task,
    recipe: Recipe,
    between: Sequence[tuple[str, str]] = (),
) -> dict[str, Evaluation]:
    """An evaluation for each candidate, and one under "a->b" for each pair (a, b) of candidates in `between`.

    Every runner sees every batch once. With `recipe.scheduler` the runners must be picklable.
    """
    pairs: dict[str, Pair] = {name: (None, name) for name in candidates}
    pairs.update((f"{first}->{second}", (first, second)) for first, second in between)
    metric = UserMetric(recipe.metric) if recipe.metric is not None else None
    work = _Pass(reference, dict(candidates), pairs, task, recipe)
    tallies = _joined(over_shards(work, source, recipe.scheduler), pairs)
    labels: dict[str | None, str] = {name: runner.label for name, runner in candidates.items()}
    labels[None] = reference.label
    return {
        key: conclude(tallies[key], task, (labels[first], labels[second]), recipe.conf, metric, source.labelled)
        for key, (first, second) in pairs.items()
    }


@dataclass(frozen=True)
class _Pass:
    reference: Runner
    candidates: dict[str, Runner]
    pairs: dict[str, Pair]
    task: Task
    recipe: Recipe

    def __call__(self, source: Source) -> dict[str, Tally]:
        metric = UserMetric(self.recipe.metric) if self.recipe.metric is not None else None
        tallies = in_order(lambda index: self._compare(source.batch(index), metric), range(source.batch_count))
        return _joined(track(tallies, "Verifying", source.batch_count), self.pairs)

    def _compare(self, batch: Batch, metric: UserMetric | None) -> dict[str, Tally]:
        outputs = self.reference.infer(batch.feed)
        screened: dict[str | None, Screened] = {None: screen_reference(outputs)}
        for name, runner in self.candidates.items():
            screened[name] = screen(runner.infer(batch.feed), outputs, self.task)
        readings = {name: self._read(each, batch) for name, each in screened.items()}
        if metric is not None:
            readings = {name: _measured(metric, name, readings, screened[name]) for name in readings}
        tallies = {key: Tally() for key in self.pairs}
        for key, (first, second) in self.pairs.items():
            tallies[key].add_faults(screened[second], batch)
            if first is None:
                tallies[key].add_faults(screened[None], batch)
            for pair in zip(readings[first], readings[second], strict=True):
                tallies[key].add(self.task, *pair)
                tallies[key].add_example(self.task, *pair)
        return tallies

    def _read(self, screened: Screened, batch: Batch) -> list[Reading]:
        readings = read_batch(self.task, screened.arrays, batch)
        return [each._replace(grade=self.task.grade(each.prediction, each.sample)) for each in readings]


def _measured(
    metric: UserMetric, name: str | None, readings: Mapping[str | None, list[Reading]], screened: Screened
) -> list[Reading]:
    """The readings of one runner with the user's metric, which never sees outputs that had to be repaired."""

    def value(own: Reading, reference: Reading) -> float:
        if name is None:
            return metric.of_reference(own.outputs, own.sample)
        return math.nan if screened.faults else metric(own.outputs, reference.outputs, own.sample)

    pairs = zip(readings[name], readings[None], strict=True)
    return [own._replace(own_metric=value(own, reference)) for own, reference in pairs]


def _joined(pieces: Iterable[dict[str, Tally]], keys: Iterable[str]) -> dict[str, Tally]:
    totals = {key: Tally() for key in keys}
    for piece in pieces:
        for key, tally in piece.items():
            totals[key].extend(tally)
    return totals
