"""One image's detections in input pixels: the form into which every layout is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.tasks.detection.boxes import NMS_IOU, iou, nms, oriented_iou, oriented_nms

CONFIDENT = 0.25  # Ultralytics' default confidence threshold
MAP_MIN_CONF = 0.001  # Ultralytics' confidence threshold for validation
MAX_CANDIDATES = 30_000  # Ultralytics' max_nms
MAX_DETECTIONS = 300  # Ultralytics' max_det


class Detections(NamedTuple):
    """One image's detections, best first. `rows` index the frame."""

    rows: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Detections":
        """Returns the detections at this index."""
        return Detections(self.rows[index], self.classes[index], self.scores[index])


@dataclass(frozen=True)
class Frame:
    """One image's output, in input pixels.

    Dense: a row for each anchor, `scores` [rows, classes], no `classes`. Final: a row for each detection.
    """

    boxes: np.ndarray  # of an oriented box, the upright one around it
    scores: np.ndarray
    classes: np.ndarray | None
    extras: np.ndarray  # mask coefficients or keypoints
    prototypes: np.ndarray | None
    input_size: tuple[int, int]  # width, height
    oriented: np.ndarray | None = None  # centre x, centre y, width, height, radians
    needs_nms: bool = False  # the rows have classes, and are candidates, best first

    @cached_property
    def best(self) -> np.ndarray:
        """The highest score of each row."""
        if self.classes is not None:
            return self.scores
        # Along a short last axis, NumPy's argmax is quicker than its max.
        return self.scores[np.arange(len(self.scores)), self.scores.argmax(axis=1)]

    def detections(
        self, floor: float, overlap: float = NMS_IOU, limit: int | None = None, wanted: Sequence[int] | None = None
    ) -> Detections:
        """Returns the `wanted` classes' detections that score at least `floor`, after multi-label NMS where needed."""
        found = self._ranked(floor)
        if wanted is not None:
            found = found.take(np.isin(found.classes, wanted))
        if self.classes is not None and not self.needs_nms:
            return found.take(slice(limit))
        rows, classes = found.rows[:MAX_CANDIDATES], found.classes[:MAX_CANDIDATES]
        return found.take(self.suppress(rows, classes, limit or MAX_DETECTIONS, overlap))

    def _ranked(self, floor: float) -> Detections:
        """Returns every pair of row and class that scores at least `floor`, best first."""
        if self.classes is not None and self.needs_nms:
            count = np.count_nonzero(self.scores >= floor)
            return Detections(np.arange(count), self.classes[:count], self.scores[:count])
        rows = np.flatnonzero(self.best >= floor)
        if self.classes is None:
            places, classes = np.nonzero(self.scores[rows] >= floor)
            found = Detections(rows[places], classes, self.scores[rows[places], classes])
        else:
            found = Detections(rows, self.classes[rows], self.scores[rows])
        return found.take(np.argsort(-found.scores, kind="stable"))

    def take(self, found: Detections) -> "Frame":
        """Returns the final frame of these detections."""
        rows = found.rows
        oriented = None if self.oriented is None else self.oriented[rows]
        return Frame(
            self.boxes[rows], found.scores, found.classes, self.extras[rows], self.prototypes, self.input_size, oriented
        )

    def suppress(self, rows: np.ndarray, classes: np.ndarray, limit: int, overlap: float = NMS_IOU) -> np.ndarray:
        """Runs per-class NMS on rows sorted best first, and returns the indices of those kept."""
        if self.oriented is None:
            return nms(self.boxes[rows], classes, limit, overlap)
        return oriented_nms(self.oriented[rows], classes, limit, overlap)

    def overlaps(self, rows: np.ndarray, other: "Frame", others: np.ndarray) -> np.ndarray:
        """Returns the IoU of these rows with another frame's. The two index arrays broadcast."""
        if self.oriented is None or other.oriented is None:
            return iou(self.boxes[rows], other.boxes[others])
        return oriented_iou(self.oriented[rows], other.oriented[others])


def with_same_classes(first: Frame, second: Frame) -> tuple[Frame, Frame]:
    """Pads two dense frames' scores to one width. A layout with only each anchor's best class has no fixed one."""
    missing = first.scores.shape[1] - second.scores.shape[1]
    if missing > 0:
        second = replace(second, scores=np.pad(second.scores, ((0, 0), (0, missing))))
    elif missing < 0:
        first = replace(first, scores=np.pad(first.scores, ((0, 0), (0, -missing))))
    return first, second
