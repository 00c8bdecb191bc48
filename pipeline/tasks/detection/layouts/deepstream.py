"""DeepStream-Yolo's exports: each anchor's box, best score and best class, with NMS left to DeepStream."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import Columns, Head, HeadHints, Size, class_indices, row_columns
from pipeline.tasks.detection.layouts.columns import find_columns, side_by_side
from pipeline.tasks.detection.layouts.values import are_anchors, are_corners, are_detections, float_tables


@dataclass(frozen=True, kw_only=True)
class BestClassHead(Head):
    """[N, anchors, 6], or the same as three outputs. Older exporters give centre and size, and newer ones corners."""

    labels: str

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        if not hints.allows("deepstream") or hints.extras:
            return
        names = [(name, name, name) for name, array in float_tables(outputs) if array.shape[2] == 6]
        if columns := find_columns(outputs):
            names.append(columns[:3])
        for boxes, scores, labels in names:
            table = np.column_stack([outputs[name][0] for name in dict.fromkeys((boxes, scores, labels))])
            is_dense = hints.layout or are_anchors(boxes, len(table), hints)
            if is_dense and are_detections(table, corners=False) and (hints.layout or not _is_yolov5(table)):
                yield cls(boxes=boxes, scores=scores, labels=labels, corners=are_corners(table[:, :4]))
                return

    @property
    def layout(self) -> str:
        return "deepstream"

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.boxes, self.scores, self.labels)))

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        return row_columns(nodes, side_by_side(nodes, self.outputs))

    def rows(self, decoded: Arrays) -> Arrays:
        classes = class_indices(decoded["classes"][:, 0])
        scores = np.zeros((len(classes), classes.max(initial=0) + 1), np.float32)
        scores[np.arange(len(classes)), classes] = decoded["scores"][:, 0]
        return {"boxes": decoded["boxes"], "scores": scores}


def _is_yolov5(table: np.ndarray) -> bool:
    """Returns whether the last column is a one-class YOLOv5's class score, which saturates at 1."""
    return bool((table[:, 5] == 1).all()) and not are_corners(table[:, :4])
