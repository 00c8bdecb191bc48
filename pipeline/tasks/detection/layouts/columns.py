"""EfficientNMS, RT-DETR and D-FINE with their TopK, torchvision and MMDeploy: detections as separate outputs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import Columns, FinalHead, Head, HeadHints, Size, row_columns
from pipeline.tasks.detection.layouts.values import are_integers, are_probabilities


class ColumnNames(NamedTuple):
    """The outputs that hold each column. Where `scores` is `boxes`, the score is that output's fifth column."""

    boxes: str
    scores: str
    labels: str
    counts: str | None


@dataclass(frozen=True, kw_only=True)
class ColumnsHead(FinalHead):
    """Boxes, scores and classes, with a count or without."""

    labels: str
    count: str | None = None

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        if hints.allows("columns") and (names := find_columns(outputs)):
            yield cls(boxes=names.boxes, scores=names.scores, labels=names.labels, count=names.counts)

    @property
    def layout(self) -> str:
        return "columns"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*super().outputs, *filter(None, (self.labels, self.count)))

    def length_axis(self, output: str) -> int | None:
        return None if output == self.count else super().length_axis(output)

    @property
    def decodes_in_graph(self) -> bool:
        return self.batched and self.count is None

    def tables(self, outputs: Arrays, input_size: Size) -> Arrays:
        names = (self.boxes, self.scores, self.labels)
        length = min(outputs[name].shape[1] for name in names)
        tables = {name: outputs[name][:, :length] for name in names}
        if self.count:  # a row with a score of 0 is padding
            tables[self.scores] = tables[self.scores].copy()
            for scores, count in zip(tables[self.scores], outputs[self.count].ravel(), strict=False):
                scores[max(int(count), 0) :] = 0
        return tables

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        return row_columns(nodes, side_by_side(nodes, (self.boxes, self.scores, self.labels)))

    def describe(self) -> str:
        return f"{super().describe()}, scores in {self.scores}"


def side_by_side(nodes: GraphBuilder, names: Sequence[str]) -> str:
    """Returns these outputs as one table. One of [N, rows] is a column."""
    parts = []
    for name in dict.fromkeys(names):
        part = nodes.as_float(name)
        if len(nodes.specs[name].shape or ()) == 2:
            part = nodes.unsqueezed(part, 2)
        parts.append(part)
    return nodes.join(*parts)


def find_columns(outputs: Arrays) -> ColumnNames | None:
    """Returns the outputs that look like boxes, scores, classes and a count."""
    boxes = next((name for name, array in outputs.items() if array.ndim == 3 and array.shape[2] in (4, 5)), None)
    if boxes is None or not len(outputs[boxes]):
        return None
    rows, width = outputs[boxes].shape[:2], outputs[boxes].shape[2]
    columns = [name for name, array in outputs.items() if array.shape in (rows, (*rows, 1))]
    columns.sort(key=lambda name: _label_likeness(name, outputs[name]))
    if len(columns) != 6 - width or not are_integers(outputs[columns[-1]]):
        return None
    if width == 4:
        scores, values = columns[0], outputs[columns[0]]
    else:
        scores, values = boxes, outputs[boxes][..., 4]
    if not are_probabilities(values):
        return None
    for name, array in outputs.items():
        is_a_count = array.dtype.kind in "iu" and array.shape[1:] in ((), (1,)) and array.size == rows[0]
        if is_a_count and name not in columns:
            return ColumnNames(boxes, scores, columns[-1], name)
    return ColumnNames(boxes, scores, columns[-1], None)


def _label_likeness(name: str, array: np.ndarray) -> tuple[bool, ...]:
    """Returns a key that sorts classes after scores. The name decides only where both columns are all zero."""
    return (
        array.dtype.kind != "f",
        are_integers(array),
        not are_probabilities(array),
        bool(re.search("cl|label", name, re.I)),
    )
