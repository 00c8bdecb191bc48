"""YOLOv5 to YOLO26, decoded YOLOX and PP-YOLOE without post-processing: a row for each anchor, in one output."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.builder import TO_THE_END, GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.frames import Frame
from pipeline.tasks.detection.head import Columns, Head, HeadHints, Size
from pipeline.tasks.detection.layouts.values import (
    BACKGROUND_SCORE,
    ROUNDING,
    are_anchors,
    are_corners,
    are_integers,
    are_probabilities,
    are_sizes,
    background_column,
    float_tables,
)

USUAL_ANGLE = 0.1  # a chosen bound: the median angle is above it in radians, and the median score far below


@dataclass(frozen=True, kw_only=True)
class DenseHead(Head):
    """The channels are: box, objectness (YOLOv5), class scores, extras."""

    classes: int
    channels_first: bool
    objectness: bool
    corners: bool = False

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        for name, array in float_tables(outputs):
            is_allowed = hints.layout in ("yolov8", "yolov5") or (hints.layout is None and name not in hints.selected)
            if is_allowed and (head := _dense(name, array, hints)):
                yield head
                return

    @property
    def layout(self) -> str:
        return "yolov5" if self.objectness else "yolov8"

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        def channels(start: int, end: int) -> str:
            if self.channels_first:
                return nodes.swapped(nodes.cut(self.boxes, start, end, axis=1))
            return nodes.cut(self.boxes, start, end)

        first = 4 + (self.objectness or self.background is not None)
        scores = channels(first, first + self.classes)
        if self.objectness:
            scores = nodes.add("Mul", scores, channels(4, 5))
        return Columns(channels(0, 4), scores, None, channels(first + self.classes, TO_THE_END))


def _dense(name: str, array: np.ndarray, hints: HeadHints) -> Head | None:
    shorter_first = array.shape[1] < array.shape[2]
    attempts: list[tuple[int | None, bool]] = []
    if hints.classes:
        attempts += [(hints.classes, shorter_first), (hints.classes, not shorter_first)]
    attempts.append((None, shorter_first))  # metadata that fits no axis is reported by the caller
    for classes, channels_first in attempts:
        table = array.swapaxes(1, 2) if channels_first else array
        scores = table[..., 4 : table.shape[2] - hints.extras]
        width = scores.shape[2]
        if not scores.size or (classes and width - classes not in (0, 1)):
            continue
        if not are_probabilities(scores) or not are_sizes(table[..., :4]):
            continue
        # An objectness that is always 1 is no background, although a blank image's scores add up alike.
        has_background = hints.layout != "yolov5" and background_column(scores) == 0 and not (scores[..., 0] == 1).all()
        if has_background:
            objectness = False
        elif hints.layout:
            objectness = hints.layout == "yolov5" and width > 1
        elif classes:
            objectness = width > classes
        else:
            objectness = _has_objectness(scores, channels_first)
        may_have_corners = has_background or are_anchors(name, table.shape[1], hints)
        return DenseHead(
            boxes=name,
            scores=name,
            classes=width - (objectness or has_background),
            background=0 if has_background else None,
            channels_first=channels_first,
            objectness=objectness,
            corners=may_have_corners and are_corners(table[..., :4]),
        )
    return None


def _has_objectness(scores: np.ndarray, channels_first: bool) -> bool:
    """Returns whether the first score is an objectness. Class scores then stay high over the background."""
    if scores.shape[2] < 2:
        return False
    conditional = np.median(scores[..., 1:].max(axis=2)) > BACKGROUND_SCORE
    if channels_first:
        return bool(conditional and np.median(scores[..., 0]) < BACKGROUND_SCORE)
    return bool(conditional or (scores[..., 0] == 1).all())


def ends_in_an_angle(head: Head, frame: Frame, hints: HeadHints) -> bool:
    """Returns whether the one extra of a reading looks like radians, and not like a class or its score."""
    angles = frame.extras
    if are_integers(angles) or np.abs(angles).max() > math.pi + ROUNDING:
        return False
    if not isinstance(head, DenseHead):
        return True
    if not are_anchors(head.boxes, len(angles), hints) or hints.classes not in (None, head.classes):
        return False
    has_plain_scores = head.channels_first and not head.objectness and np.median(frame.best) < BACKGROUND_SCORE
    return bool(not are_probabilities(angles) or (has_plain_scores and np.median(angles) > USUAL_ANGLE))
