"""Splitting an engine's error three ways: float to simulation, simulation to engine, and float to engine.

Two correct runs of one Q/DQ graph round differently, so an engine may be as far from its simulation as both are
from float. It is blamed only where it is several times further, for one part and one row, in most batches.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.core.sqnr import ErrorSums
from pipeline.execution.shapes import Point
from pipeline.tasks.reading import Reading, read_batch, screen, screen_reference
from pipeline.tasks.task import Task
from pipeline.verify.engine.engine_checks import ErrorSplit, ShapeCheck
from pipeline.verify.measure.output_error import ErrorTable, PartKey
from pipeline.verify.measure.tally import reading_errors

NOISE_RATIO = 4.0  # twice the ratio of noise powers that independent rounding gives, as a chosen margin
# Chosen: it widens that ratio up to fivefold where a few values carry the noise, which then varies more.
SPARSE_NOISE_MARGIN = 4.0
NOISE_FLOOR = 10 ** (-46 / 10)  # 0.5% of the signal's amplitude: a chosen allowance for FP16 and TF32 kernels


class RowError(NamedTuple):
    """The three errors of one output part, for one row of a batch."""

    row: int
    float_to_simulation: ErrorSums
    simulation_to_engine: ErrorSums
    float_to_engine: ErrorSums


@dataclass(frozen=True)
class Comparison:
    """Compares an engine with the float model and the simulation.

    Without a `simulation`, the engine's own output for the same sample in another row stands in for it.
    """

    reference: Runner
    simulation: Runner | None
    task: Task
    min_sqnr: float
    random_outputs: Collection[str] = ()  # the engine draws other noise for these than any reference

    def at(self, point: Point, engine: Callable[[Arrays], Arrays], feeds: Iterable[Arrays]) -> ShapeCheck:
        """Runs the feeds of one profile shape and returns the error of each output part."""
        check = ShapeCheck(profile=point.profile, point=point.name, shapes=point.shapes, batches=0)
        trials: dict[PartKey, list[RowError]] = defaultdict(list)
        faults: dict[str, str] = {}
        for feed in feeds:
            check.batches += 1
            for key, trial in self._trials(engine, feed, faults):
                trials[key].append(trial)
        shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in point.shapes.items())
        where = f"At the {point.name} shape ({shapes})"
        check.splits = [self._split(key, errors, where) for key, errors in trials.items() if key[0] not in faults]
        for output, fault in faults.items():
            note = f"{where}, the engine's output is invalid. {fault}."
            check.splits.append(ErrorSplit(part=output, blame="engine", note=note))
        return check

    def _trials(
        self, engine: Callable[[Arrays], Arrays], feed: Arrays, faults: dict[str, str]
    ) -> list[tuple[PartKey, RowError]]:
        """Runs one batch and returns the errors of each part and row. Invalid outputs are added to `faults`."""
        first = next(iter(feed.values()))
        batch = Batch(feed, (Sample(""),) * (len(first) if first.ndim else 1))
        computed, given = self.reference.infer(feed), engine(feed)
        # Behind a plugin there is nothing to compare with, and the tensors that enter it are no outputs of the engine.
        expected = {
            name: array for name, array in computed.items() if name in given and name not in self.random_outputs
        }
        unmatched = screen_reference({name: array for name, array in given.items() if name not in expected})
        faults.update((name, f"Output {name!r} holds NaN") for name in unmatched.faults)
        task = self.task if set(self.task.decoded) <= expected.keys() else Task(sections=self.task.sections)
        floats = read_batch(task, screen_reference(expected).arrays, batch)
        screened = screen(given, expected, task)
        engines = read_batch(task, screened.arrays, batch)
        if self.simulation:
            simulated = screen(self.simulation.infer(feed), expected, task)
            simulations, simulation_faults = read_batch(task, simulated.arrays, batch), simulated.faults
        else:
            simulations, simulation_faults = _best_of_two_rows(task, engine, batch, expected, floats, engines), {}
        faults.update((name, fault) for name, fault in screened.faults.items() if name not in simulation_faults)
        trials = []
        for row, (float_row, simulated_row, engine_row) in enumerate(zip(floats, simulations, engines, strict=True)):
            quantization = reading_errors(task, float_row, simulated_row)
            added = reading_errors(task, simulated_row, engine_row)
            for key, overall in reading_errors(task, float_row, engine_row).items():
                errors = RowError(row, quantization.get(key, ErrorSums()), added.get(key, ErrorSums()), overall)
                trials.append((key, errors))
        return trials

    def _split(self, key: PartKey, trials: list[RowError], where: str) -> ErrorSplit:
        """Sums one part's errors, and decides whether the engine or quantization is at fault."""
        quantization_sums = sum((trial.float_to_simulation for trial in trials), ErrorSums())
        added_sums = sum((trial.simulation_to_engine for trial in trials), ErrorSums())
        overall_sums = sum((trial.float_to_engine for trial in trials), ErrorSums())
        quantization, added, overall = (
            ErrorTable([{key: sums}]).outputs({})[0] for sums in (quantization_sums, added_sums, overall_sums)
        )
        split = ErrorSplit(part=overall.label, float_to_engine=overall.sqnr)
        if self.simulation:
            split.float_to_simulation, split.simulation_to_engine = quantization.sqnr, added.sqnr
        rows = _rows_at_fault(trials, usual_noise=quantization_sums.noise / len(trials))
        if rows:
            split.blame, split.worst_row = "engine", rows[0]
            against = "its simulation" if self.simulation else "its own output for the same sample in another row"
            place = ""
            if len(rows) != len({trial.row for trial in trials}):
                numbers = ", ".join(str(row + 1) for row in sorted(rows))
                place = f" in {'rows' if len(rows) > 1 else 'row'} {numbers} of the batch"
            split.note = (
                f"{where}, the engine diverges from {against} in {split.part}{place}: "
                f"{added.sqnr:.1f} dB apart, where quantization alone gives {quantization.sqnr:.1f} dB."
            )
        elif self.simulation and quantization.sqnr < self.min_sqnr:
            split.blame = "quantization"
            split.note = (
                f"{where}, {split.part} is at {quantization.sqnr:.1f} dB in simulation too; the engine matches it."
            )
        return split


def _rows_at_fault(trials: list[RowError], usual_noise: float) -> list[int]:
    """Returns the rows where the engine adds too much noise in most batches, worst first. Empty parts are skipped."""
    votes: dict[int, list[bool]] = defaultdict(list)
    noise: dict[int, float] = defaultdict(float)
    for row, quantization, added, _ in trials:
        if added.signal or added.noise:
            effective_count = max(1.0, quantization.noise / quantization.max_abs**2) if quantization.max_abs else 1.0
            ratio = NOISE_RATIO * (1 + SPARSE_NOISE_MARGIN / math.sqrt(effective_count))
            votes[row].append(added.noise > ratio * max(quantization.noise, usual_noise) + NOISE_FLOOR * added.signal)
            noise[row] += added.noise
    at_fault = [row for row, over in votes.items() if 2 * sum(over) > len(over)]
    return sorted(at_fault, key=noise.__getitem__, reverse=True)


def _best_of_two_rows(
    task: Task,
    engine: Callable[[Arrays], Arrays],
    batch: Batch,
    expected: Arrays,
    floats: list[Reading],
    engines: list[Reading],
) -> list[Reading]:
    """Returns each sample's engine output from its own row or from the next, whichever is closer to float."""
    rows = len(batch.samples)
    if rows == 1 or any(array.shape[:1] != (rows,) for array in (*batch.feed.values(), *expected.values())):
        return engines
    moved = engine({name: np.roll(array, 1, 0) for name, array in batch.feed.items()})
    back = screen({name: np.roll(array, -1, 0) for name, array in moved.items()}, expected, task)

    def distance(first: Reading, second: Reading) -> float:
        return ErrorTable([reading_errors(task, first, second)]).scoring().error

    choices = zip(floats, engines, read_batch(task, back.arrays, batch), strict=True)
    return [own if distance(wanted, own) <= distance(wanted, other) else other for wanted, own, other in choices]
