"""YOLOv7, YOLO-NAS and PaddleDetection with NMS: one list of detections for the whole batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import (
    Head,
    HeadHints,
    ListedHead,
    Size,
)
from pipeline.tasks.detection.layouts.values import are_detections, are_integers, float_tables

IMAGE_PITCH = 1 << 13  # pixels between images laid side by side; chosen to exceed any input's width


@dataclass(frozen=True, kw_only=True)
class ListHead(ListedHead):
    """[detections, 7]: image and corners, then class and score (YOLOv7) or score and class (YOLO-NAS)."""

    score_first: bool = False

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        for name, array in float_tables(outputs, 2):
            if array.shape[1] != 7 or not are_integers(array[:, 0]):
                continue
            for score_first in (False, True):
                head = cls(boxes=name, scores=name, score_first=score_first)
                if hints.layout in (None, head.layout) and are_detections(head.reordered(array)):
                    yield head
                    if not len(array):  # an empty list shows no order
                        break

    @property
    def layout(self) -> str:
        return "yolo-nas-flat" if self.score_first else "yolov7-nms"

    def reordered(self, table: np.ndarray) -> np.ndarray:
        """Returns the columns as corners, score and class."""
        return table[:, 1:] if self.score_first else table[:, [1, 2, 3, 4, 6, 5]]

    def of_image(self, outputs: Arrays, image: int) -> Arrays:
        table = outputs[self.boxes]
        return {self.boxes: table[table[:, 0] == image] * (np.arange(7) > 0)}

    def length_axis(self, output: str) -> int:
        return 0

    def listed(self, outputs: Arrays, input_size: Size) -> np.ndarray:
        table = outputs[self.boxes].astype(np.float32)
        table[:, [1, 3]] += table[:, :1] * IMAGE_PITCH  # the images of an unsplit batch lie side by side
        return self.reordered(table)


@dataclass(frozen=True, kw_only=True)
class PaddleHead(ListedHead):
    """[detections, 6]: class, score, corners, beside each image's count. Class -1 marks an image without any."""

    count: str | None = None

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        counts = [name for name, array in outputs.items() if array.dtype.kind in "iu" and array.ndim < 2]
        for name, array in float_tables(outputs, 2):
            if hints.allows("paddle") and array.shape[1] == 6 and are_detections(array[:, [2, 3, 4, 5, 1, 0]]):
                count = next((each for each in counts if outputs[each].sum() in (len(array), len(array) - 1)), None)
                yield cls(boxes=name, scores=name, count=count)

    @property
    def layout(self) -> str:
        return "paddle"

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.boxes, self.count)))

    def of_image(self, outputs: Arrays, image: int) -> Arrays:
        counts = outputs[self.count].ravel() if self.count else np.zeros(0, int)
        if len(counts) < 2:
            return {self.boxes: outputs[self.boxes]}
        start = counts[:image].sum()
        return {self.boxes: outputs[self.boxes][start : start + counts[image]]}

    def length_axis(self, output: str) -> int | None:
        return None if output == self.count else 0

    def listed(self, outputs: Arrays, input_size: Size) -> np.ndarray:
        return outputs[self.boxes][:, [2, 3, 4, 5, 1, 0]]
