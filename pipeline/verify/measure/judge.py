"""A quick verdict without labels, for a search that tries many candidates on the same samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.options import Budget
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import track, warn_unless_reported
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Batch, Source
from pipeline.core.sqnr import MAX_DB
from pipeline.tasks.reading import read_batch, screen, screen_reference
from pipeline.tasks.task import POINTS, Task
from pipeline.verify.measure.output_error import MAX_NOISE_RATIO
from pipeline.verify.measure.tally import Tally
from pipeline.verify.measure.worst_cases import worst_cases

FEED_BYTES = 60 << 20  # a chosen memory budget; feeds that don't fit are read again
FIRST_BATCHES = 4  # chosen: a model that predicts anything nearly always does so on these


@dataclass(frozen=True)
class Judgement:
    """A candidate's label-free accuracy on the judge's samples."""

    retention: float  # what the gate would find on these samples without labels
    error: float  # smooth and about additive over sources of noise; 0 is identical
    sqnr: float = MAX_DB  # of the worst output or part, for --min-sqnr
    # They add up to `error`. There are none after a fault, or if the model predicts nothing on these samples.
    sample_errors: tuple[float, ...] = ()
    measure: str = ""  # the name of `retention`
    samples: int = 0

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Judgement":
        """Returns the judgement whose fields these are."""
        return replace(cls(**values), sample_errors=tuple(values["sample_errors"]))

    def meets(self, budget: Budget) -> bool:
        """Returns whether the candidate is within the accuracy budget."""
        return self.retention >= budget.retention and self.sqnr >= budget.min_sqnr

    def allowed_error(self, budget: Budget) -> float:
        """Returns the error that the budget allows, as a multiple of this one."""
        by_retention = (1 - budget.retention) / max(1 - self.retention, 1e-12)
        by_sqnr = 10 ** min((self.sqnr - budget.min_sqnr) / 10, 12)
        return float(min(by_retention, by_sqnr))

    @property
    def uncertainty(self) -> float:
        """The standard error of `retention`."""
        return (1 - self.retention) * _standard_error(np.array(self.sample_errors)) / max(self.error, 1e-30)

    def improves_on(self, other: "Judgement") -> bool:
        """Returns whether the error is lower by two standard errors of the paired differences.

        A gain that is all in one sample never reaches two, so one will do where over half of the error goes.
        """
        gain = other.error - self.error
        if len(self.sample_errors) != len(other.sample_errors):
            return gain > 0
        uncertainty = _standard_error(np.subtract(other.sample_errors, self.sample_errors))
        return gain > (uncertainty if gain > other.error / 2 else 2 * uncertainty)


def _standard_error(parts: np.ndarray) -> float:
    """Returns the standard error of the parts' sum."""
    return float(parts.std() * np.sqrt(len(parts))) if len(parts) else 0.0


class Judge:
    """Scores candidates without labels. Its `reference` should be recorded, since every score asks for it again.

    Picklable: a copy reads the feeds again.
    """

    def __init__(self, model: Model, reference: Runner, source: Source, task: Task) -> None:
        self.task, self.samples = task, len(source)
        self._label, self._reference, self._source = model.label, reference, source
        self._batches: dict[int, Batch] = {}
        for batches in dict.fromkeys((min(FIRST_BATCHES, source.batch_count), source.batch_count)):
            own = self._tally([None], range(batches))
            self._basis, scoring = own.without_labels(task, own.errors())
            if self._basis != "outputs":
                break
        self.measure: str = scoring.metrics.names[0]
        for note in scoring.notes:
            warn_unless_reported(note)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": {}}

    def score(self, candidate: Runner, samples: int | None = None) -> Judgement:
        """Scores a candidate on all samples, or on the first batches that hold `samples`."""
        return self.scorer([candidate])(samples or self.samples)

    def loses_a_part(self, candidate: Runner, min_sqnr: float) -> bool:
        """Returns whether the gate's worst-case check would fail: a sample, a channel or the like is lost."""
        tally = self._tally([candidate], range(self._source.batch_count), local=True)
        cases = worst_cases(tally.local, tally.errors().totals, self.task.tolerated_share)
        return any(case.margin(min_sqnr) < 0 for case in cases)

    def scorer(self, candidates: Sequence[Runner]) -> Callable[[int], Judgement]:
        """Returns `score` as a function of a growing number of samples. The candidates take the batches in turn."""
        total, done = Tally(), 0

        def score(samples: int) -> Judgement:
            nonlocal done
            wanted = min(math.ceil(samples / len(self._batch(0).samples)), self._source.batch_count)
            total.extend(self._tally(candidates, range(done, wanted)))
            done = wanted
            return self._judgement(total)

        return score

    def _judgement(self, tally: Tally) -> Judgement:
        samples = len(tally.records)
        if tally.faults:
            return Judgement(0.0, MAX_NOISE_RATIO, -MAX_DB, (), self.measure, samples)
        errors = tally.errors()
        basis = self._basis
        if basis == "outputs":
            scoring = errors.scoring()
        else:
            basis, scoring = tally.without_labels(self.task, errors)
        kept = scoring.metrics.at(np.ones(samples))[1, 0] / POINTS
        if self._basis != "outputs" and (others := self.task.other_heads(errors.names, self.task.scored)):
            # The gate holds these to the same limit.
            least = min(errors.of_output(name).at(np.ones(samples))[1, 0] for name in others) / POINTS
            kept = min(kept, least)
            scoring = replace(scoring, sample_errors=scoring.sample_errors + errors.noise_of(others))
        worst_sqnr = min((each.sqnr for each in errors.outputs({})), default=MAX_DB)
        sample_errors = tuple(scoring.sample_errors.tolist()) if basis == self._basis else ()
        return Judgement(float(kept), scoring.error, worst_sqnr, sample_errors, self.measure, samples)

    def _batch(self, index: int) -> Batch:
        batch = self._batches.get(index) or self._source.batch(index)
        if (index + 1) * sum(array.nbytes for array in batch.feed.values()) <= FEED_BYTES:
            self._batches[index] = batch
        return batch

    def _tally(self, candidates: Sequence[Runner | None], batches: range, local: bool = False) -> Tally:
        """Compares the candidates with the float model on these batches. None compares float with itself."""

        def compare(index: int) -> Tally:
            batch, candidate, tally = self._batch(index), candidates[index % len(candidates)], Tally()
            outputs = self._reference.infer(batch.feed)
            expected = screen_reference(outputs)
            tally.add_faults(expected, batch)
            for fault in tally.faults.values():
                raise InputError(f"{self._label}: {fault} Check the data and its preprocessing.")
            given = expected if candidate is None else screen(candidate.infer(batch.feed), outputs, self.task)
            tally.add_faults(given, batch)
            readings = [read_batch(self.task, side.arrays, batch) for side in (expected, given)]
            for pair in zip(*readings, strict=True):
                tally.add(self.task, *pair)
                if local:
                    tally.add_local(self.task, *pair)
            return tally

        total = Tally()
        for tally in track(in_order(compare, batches), "Simulating", len(batches)):
            total.extend(tally)
        return total
