"""YOLO-NAS, PP-YOLOE and SSD without NMS, and what enters an NMS plugin: dense boxes and scores in two outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import Columns, Head, HeadHints, Size
from pipeline.tasks.detection.layouts.values import (
    are_corners,
    are_probabilities,
    are_sizes,
    background_column,
    float_tables,
)


@dataclass(frozen=True, kw_only=True)
class SplitHead(Head):
    """Boxes [N, anchors, 4] and scores [N, anchors, classes]. Either may have its last two axes swapped."""

    classes: int
    boxes_transposed: bool = False
    scores_transposed: bool = False

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        if not hints.allows("boxes-scores"):
            return
        for pair in box_and_score_tables(outputs):
            if are_probabilities(pair.score_table):
                background = background_column(pair.score_table)
                yield cls(
                    boxes=pair.boxes,
                    scores=pair.scores,
                    classes=pair.score_table.shape[2] - (background is not None),
                    background=background,
                    corners=are_corners(pair.box_table),
                    boxes_transposed=pair.box_table.shape[1] != outputs[pair.boxes].shape[1],
                    scores_transposed=pair.score_table.shape != outputs[pair.scores].shape,
                )
                return

    @property
    def layout(self) -> str:
        return "boxes-scores"

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        boxes, scores = nodes.as_float(self.boxes), nodes.as_float(self.scores)
        boxes = nodes.swapped(boxes) if self.boxes_transposed else nodes.reshaped(boxes, [0, -1, 4])
        if self.scores_transposed:
            scores = nodes.swapped(scores)
        return Columns(boxes, self.class_scores(nodes, scores, self.classes))

    def describe(self) -> str:
        return f"{super().describe()}, scores in {self.scores}"


class TablePair(NamedTuple):
    """Two outputs with the same rows, each as [N, rows, columns]."""

    boxes: str
    scores: str
    box_table: np.ndarray
    score_table: np.ndarray


def box_and_score_tables(outputs: Arrays) -> list[TablePair]:
    """Returns the pairs of outputs whose shapes suit boxes and class scores, the likeliest boxes first."""
    pairs = []
    for boxes, array in (*float_tables(outputs), *float_tables(outputs, 4)):
        if array.shape[2:] in ((4,), (1, 4)):
            box_table = array.reshape(*array.shape[:2], 4)
        elif array.ndim == 3 and array.shape[1] == 4:
            box_table = array.swapaxes(1, 2)
        else:
            continue
        for scores, table in float_tables(outputs):
            if table.shape[1] != box_table.shape[1]:
                table = table.swapaxes(1, 2)
            if scores != boxes and table.size and table.shape[:2] == box_table.shape[:2]:
                pairs.append(TablePair(boxes, scores, box_table, table))
    # With four classes either output may be the boxes. Scores are mostly background: near 0, or negative.
    return sorted(pairs, key=lambda pair: _unlike_boxes(pair.box_table))


def _unlike_boxes(table: np.ndarray) -> tuple[bool, bool, float]:
    return not are_sizes(table), background_column(table) is not None, -float(np.median(table))
