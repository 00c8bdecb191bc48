"""What stands in for the float model and for real data, where an engine is checked on the machine that serves it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.graph.model import Model
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.qdq.prepare.to_fp32 import to_fp32
from pipeline.qdq.read.trained import strip_qdq
from pipeline.tasks.detection.comparison import row_parts
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import CONFIDENT, Frame, with_same_classes
from pipeline.tasks.detection.layouts.rows import CandidatesHead
from pipeline.tasks.images import input_size
from pipeline.tasks.reading import read_batch, screen_reference
from pipeline.tasks.task import OutputPart, Task

COMPARED_ROWS = 64  # chosen: few enough that a right engine lists them all among its candidates
UNMATCHED_SHARE = 0.125  # chosen: rounding may still push a few off that list
LEAST_COMPARED_SCORE = 1e-5  # chosen: below it, FP16 has few digits left
# All chosen. Scores are compared by rank, which needs no pairing of boxes.
RANKS = (1, 8, 64)
LEAST_RANKED_SCORE = 1e-4  # a GPU may flush a smaller FP16 value to zero
LEAST_DRIFT = 0.1  # as a logarithm: about a tenth
STANDARD_ERRORS = 5.0
FEWEST_IMAGES = 5


def unquantized(model: Model) -> Model:
    """Returns the graph in FP32 and without Q/DQ. Its distance from the simulation shows how much rounding matters."""
    return to_fp32(strip_qdq(model)[0])


@dataclass(frozen=True, kw_only=True)
class _AnyScore(Detect):
    """A detector whose best rows are compared however low they score, as they all do on generated images.

    Scores are compared as logarithms too, since the one highest is nearly all their signal.
    """

    def predict(self, outputs: Arrays, feed: Arrays) -> list[Frame]:
        if isinstance(self.head, CandidatesHead):  # NMS would keep other anchors in each run
            images = range(len(outputs[self.head.boxes]))
            return [self.head.candidates(outputs, image, input_size(feed), 0) for image in images]
        return super().predict(outputs, feed)

    def parts(self, reference: list[Frame], candidate: list[Frame]) -> Iterator[OutputPart]:
        head = self.head
        for first, second in zip(reference, candidate, strict=True):
            rows = others = np.argsort(-first.best, kind="stable")[:COMPARED_ROWS]
            if first.classes is None:
                first, second = with_same_classes(first, second)
                scores = first.scores[rows], second.scores[rows]
            elif len(first.boxes) and len(second.boxes):
                rows, others = _same_rows(first, rows, second)
                scores = first.scores[rows], second.scores[others]
            else:
                yield from super().parts([first], [second])
                continue
            yield OutputPart(head.scores, "scores", *scores)
            yield OutputPart(head.scores, "log scores", _logarithm(scores[0]), _logarithm(scores[1]))
            yield from row_parts(first, rows, second, others, head, self.shape)


def _same_rows(reference: Frame, rows: np.ndarray, candidate: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Pairs rows with the candidate's nearest boxes of their class, except those that a right engine may not list."""
    assert reference.classes is not None and candidate.classes is not None
    rows = rows[reference.scores[rows] >= 2 * min(CONFIDENT, reference.scores.min())]
    distances = np.abs(reference.boxes[rows, None] - candidate.boxes[None]).sum(axis=2)
    distances += (reference.classes[rows, None] != candidate.classes[None]) * 4.0 * max(reference.input_size)
    kept = np.argsort(distances.min(axis=1), kind="stable")[: len(rows) - int(len(rows) * UNMATCHED_SHARE)]
    return rows[kept], distances[kept].argmin(axis=1)


def _logarithm(scores: np.ndarray) -> np.ndarray:
    logarithms: np.ndarray = np.log(np.maximum(scores, LEAST_COMPARED_SCORE) / LEAST_COMPARED_SCORE)
    return logarithms


def at_any_score(task: Task) -> Task:
    """Returns the task as it tells one engine from another, whatever the inputs show."""
    if not isinstance(task, Detect):
        return task
    return _AnyScore(
        head=task.head, shape=task.shape, classes=task.classes, selections=task.selections, squeezed=task.squeezed
    )


@dataclass
class ScoreRecorder:
    """A runner that notes each image's best scores, as the mean logarithm down to each of RANKS."""

    runner: Runner
    task: Task
    images: list[np.ndarray] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.runner.label

    def infer(self, feed: Arrays) -> Arrays:
        outputs = self.runner.infer(feed)
        batch = Batch(feed, (Sample(""),) * len(next(iter(feed.values()))))
        for reading in read_batch(self.task, screen_reference(outputs).arrays, batch):
            best = np.r_[-np.sort(-reading.prediction[0].best), np.zeros(RANKS[-1])]
            logarithms = np.log(np.maximum(best[: RANKS[-1]], LEAST_RANKED_SCORE))
            self.images.append(np.array([logarithms[:rank].mean() for rank in RANKS]))
        return outputs


def score_drift(simulation: ScoreRecorder, engine: ScoreRecorder) -> str | None:
    """Returns how the engine's scores differ on the same images, or None if chance explains it."""
    if len(engine.images) < FEWEST_IMAGES or len(engine.images) != len(simulation.images):
        return None
    changes = np.subtract(engine.images, simulation.images)
    errors = changes.std(axis=0, ddof=1) / np.sqrt(len(changes))
    for drift, error in zip(changes.mean(axis=0), errors, strict=True):
        if abs(drift) > max(LEAST_DRIFT, STANDARD_ERRORS * error):
            return f"The engine diverges from its simulation: its best scores are {np.exp(drift):.2f} times as high."
    return None
