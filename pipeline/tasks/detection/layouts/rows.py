"""A row for each detection: end-to-end YOLO models, Ultralytics' exports with NMS, and the served graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.frames import MAP_MIN_CONF, Frame
from pipeline.tasks.detection.head import Columns, FinalHead, Head, HeadHints, Size, row_columns
from pipeline.tasks.detection.layouts.values import are_detections, float_tables


@dataclass(frozen=True, kw_only=True)
class RowsHead(FinalHead):
    """[N, detections, 6 + extras]: box, score, class. Oriented boxes and RT-DETR give centre and size."""

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        for name, array in float_tables(outputs):
            if not hints.allows("rows") or array.shape[2] != 6 + hints.extras:
                continue
            has_corners = are_detections(array) and not hints.oriented
            may_have_centres = name in hints.selected or hints.oriented or hints.layout
            has_centres = may_have_centres and not has_corners and are_detections(array, corners=False)
            if has_corners or has_centres or hints.layout:
                yield cls(boxes=name, scores=name, corners=not (has_centres or hints.oriented))
                return

    @property
    def layout(self) -> str:
        return "rows"

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        return row_columns(nodes, self.boxes)


@dataclass(frozen=True, kw_only=True)
class CandidatesHead(RowsHead):
    """[N, candidates, 6 + extras], best first: box in input pixels, score, class."""

    complete: bool = False  # the model has no other pairs

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        return iter(())  # only deploy.json names it

    @property
    def layout(self) -> str:
        return "candidates"

    def candidates(self, outputs: Arrays, image: int, input_size: Size, floor: float) -> Frame:
        """Returns one image's candidates that score at least `floor`."""
        table = outputs[self.boxes][image]
        table = table[: np.count_nonzero(table[:, 4] >= floor)]
        rows = {
            "boxes": table[:, :4],
            "scores": table[:, 4],
            "classes": table[:, 5].astype(np.int32),
            "extras": table[:, 6:],
        }
        prototypes = outputs[self.prototypes][image] if self.prototypes else None
        return self.frame(rows, prototypes, input_size, needs_nms=True)

    def is_cut_short(self, outputs: Arrays, image: int, floor: float) -> bool:
        """Returns whether the model may have more candidates of at least `floor` than the table holds."""
        return not self.complete and bool(outputs[self.boxes][image, -1, 4] >= floor)

    def frames(self, outputs: Arrays, input_size: Size) -> list[Frame]:
        """Returns each image's detections after NMS, which can be compared in any order."""
        found = []
        for image in range(len(outputs[self.boxes])):
            frame = self.candidates(outputs, image, input_size, MAP_MIN_CONF)
            found.append(frame.take(frame.detections(MAP_MIN_CONF)))
        return found
