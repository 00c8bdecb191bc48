"""Simulating a candidate at its profile's smallest and largest shapes, which the data may not have."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from pipeline.core.engine import Profile, Shape
from pipeline.core.errors import InputError, one_line
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Sample, Source
from pipeline.core.sqnr import ErrorSums, decibels
from pipeline.core.wording import listed
from pipeline.execution.shapes import feeds_at
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.reading import read_batch, screen, screen_reference
from pipeline.tasks.task import Task
from pipeline.verify.findings import Check, checked
from pipeline.verify.measure.output_error import ErrorTable, PartKey
from pipeline.verify.measure.tally import reading_errors

# All are chosen bounds.
MOST_VALUES = 32 << 20  # in one feed, to bound memory. A larger batch is cut to fit
ROW_NOISE_RATIO, ROW_NOISE_FLOOR = 4, 1e-4  # a row's noise may be this many times its noise alone, plus this share
SMALL_FEED, FURTHER_FEEDS = 1 << 18, 7  # a feed of at most so many values says little alone
ENOUGH_ROWS = 8  # a feed with so many, all of them right, needs no further ones
MOST_NOISE, MOST_NOISE_GROWTH = 0.25, 10  # a share of the signal; times the share at the data's own shape
MOST_SCORE_NOISE, CONFIDENT_SCORE = 0.8, 0.5  # a detector's few scores on one made-up image vary far more
FEWEST_DISCRETE_VALUES = 64
WEAK_RESPONSE = 0.25  # of the amax at the data's own shape; below it, a cropped input has left nothing to compare


@dataclass(frozen=True)
class ShapeCheck:
    """Compares a candidate with the float model on feeds that are cut or joined from the data."""

    reference: Runner
    candidate: Runner
    source: Source
    task: Task

    def check(self, profiles: Sequence[Profile]) -> tuple[list[Check], list[str]]:
        """Returns the check of all the profiles' shapes, and a note for each that the float model cannot run."""
        own = {name: array.shape for name, array in self._own_feed.items()}
        points = {describe_shapes(shapes): shapes for shapes in _shapes_to_try(profiles, own) if shapes != own}
        faults, notes = [], []
        for text, shapes in points.items():
            feeds = feeds_at(self.source, shapes)
            feed = next(feeds)
            try:
                expected = self.reference.infer(feed)
            except InputError:  # samples that were cut or repeated to fit may mean nothing to the model
                notes.append(f"The float model cannot run samples made to fit {text}, so that shape was not checked.")
                continue
            is_small = sum(array.size for array in feed.values()) <= SMALL_FEED
            if fault := self._fault(feed, expected, islice(feeds, FURTHER_FEEDS * is_small)):
                faults.append(f"At {text}, {fault.rstrip('.')}.")
        if len(points) == len(notes):
            return [], notes
        message = faults[0] if faults else f"It also agrees with the float model at {listed(list(points))}."
        remedy = "Make the candidate again, or narrow the profile with --max-batch, --min-shapes and --max-shapes."
        return [checked("shapes", not faults, message, remedy, len(faults), 0)], notes

    def _fault(self, feed: Arrays, expected: Arrays, further_feeds: Iterable[Arrays]) -> str | None:
        try:
            screened = screen(self.candidate.infer(feed), expected, self.task)
        except InputError as error:
            return f"the candidate cannot run. {one_line(error.__cause__, 200)}"
        if screened.faults:
            return f"the candidate is wrong. {next(iter(screened.faults.values()))}"
        rows = self._errors(feed, expected, screened.arrays)
        if len(rows) > 1 and self._batched(feed) and (fault := self._row_fault(feed, rows)):
            return fault
        if len(rows) >= ENOUGH_ROWS and self._lost_output(rows) is None:
            return None
        further = [row for other in further_feeds for row in self._errors_of(other)]
        return self._lost_output([*rows, *further])

    def _lost_output(self, rows: list[dict[PartKey, ErrorSums]]) -> str | None:
        """Names an output that is far noisier in these rows than at the data's own shape."""
        for key, sums in ErrorTable(rows).totals.items():
            at_own_shape = self._usual_errors.get(key, ErrorSums())
            if self._is_lost(key, sums, at_own_shape):
                return f"output {key[0]} is at {decibels(sums.sqnr)}, against {decibels(at_own_shape.sqnr)} on the data"
        return None

    def _is_lost(self, key: PartKey, sums: ErrorSums, at_own_shape: ErrorSums) -> bool:
        if sums.noise_share <= max(MOST_NOISE, MOST_NOISE_GROWTH * at_own_shape.noise_share):
            return False
        if isinstance(self.task, Detect) and key[0] in self.task.decoded:
            return key[1] == "scores" and sums.amax >= CONFIDENT_SCORE and sums.noise_share > MOST_SCORE_NOISE
        if sums.discrete:
            return sums.signal >= FEWEST_DISCRETE_VALUES
        return sums.amax >= WEAK_RESPONSE * at_own_shape.amax

    @cached_property
    def _own_feed(self) -> Arrays:
        return self.source.batch(0).feed

    @cached_property
    def _usual_errors(self) -> dict[PartKey, ErrorSums]:
        return ErrorTable(self._errors_of(self._own_feed)).totals

    def _batched(self, feed: Arrays) -> list[str]:
        """Returns the inputs that have more rows than the data's one."""
        return [name for name, array in feed.items() if self._own_feed[name].shape[:1] == (1,) != array.shape[:1]]

    def _row_fault(self, feed: Arrays, rows: list[dict[PartKey, ErrorSums]]) -> str | None:
        """Names a row of the batch that is much further from float than the same sample is alone."""

        def errors_alone(row: int) -> dict[PartKey, ErrorSums]:
            return self._errors_of(feed | {name: feed[name][row : row + 1] for name in self._batched(feed)})[0]

        try:
            rows_alone = list(in_order(errors_alone, range(len(rows))))
        except InputError:  # the first axis is no batch
            return None
        for row, (together, alone) in enumerate(zip(rows, rows_alone, strict=True)):
            for key, sums in together.items():
                single = alone.get(key, ErrorSums())
                allowed = ROW_NOISE_RATIO * single.noise
                is_independent = math.isclose(sums.signal, single.signal, rel_tol=1e-2)
                if is_independent and sums.noise > allowed + ROW_NOISE_FLOOR * sums.signal:
                    figures = f"{decibels(sums.sqnr)}, and at {decibels(single.sqnr)} alone"
                    return f"row {row + 1} of output {key[0]} is at {figures}"
        return None

    def _errors_of(self, feed: Arrays) -> list[dict[PartKey, ErrorSums]]:
        expected = self.reference.infer(feed)
        return self._errors(feed, expected, screen(self.candidate.infer(feed), expected, self.task).arrays)

    def _errors(self, feed: Arrays, expected: Arrays, given: Arrays) -> list[dict[PartKey, ErrorSums]]:
        """Returns the error of each part, for each row of a batch."""
        rows = {len(feed[name]) for name in self._batched(feed)}
        own = self.source.batch(0)
        batch = Batch(feed, (Sample(""),) * rows.pop()) if len(rows) == 1 else replace(own, feed=feed, real_tokens=None)
        sides = (read_batch(self.task, arrays, batch) for arrays in (screen_reference(expected).arrays, given))
        return [reading_errors(self.task, *pair) for pair in zip(*sides, strict=True)]


def _shapes_to_try(profiles: Sequence[Profile], own: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """Yields each profile's smallest and largest shapes, and its usual ones with two rows."""
    for profile in profiles:
        smallest, usual, largest, batched = dict(own), dict(own), dict(own), []
        values = 0
        for name, bounds in profile.items():
            if name not in own or len(bounds.max) != len(own[name]):
                continue
            smallest[name], usual[name], largest[name] = bounds.min, bounds.opt, bounds.max
            values += math.prod(bounds.max)
            has_a_range = bool(bounds.max) and bounds.min[0] < bounds.max[0]
            if has_a_range and bounds.min[0] <= 2 <= bounds.max[0]:
                batched.append(name)
        excess = max(math.ceil(values / MOST_VALUES), 1)
        for name in batched:
            usual[name] = (2, *usual[name][1:])
            largest[name] = (max(largest[name][0] // excess, 2), *largest[name][1:])
        yield from (smallest, usual, largest)


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Returns shapes as --max-shapes takes them."""
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
