"""YOLOX's default export, whose boxes are still offsets within a cell and logarithms of sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.data.model.yolo import STRIDE_SETS
from pipeline.tasks.detection.head import Columns, Head, HeadHints, Size
from pipeline.tasks.detection.layouts.values import are_probabilities, float_tables

# Both are chosen bounds.
MOST_CELLS_AWAY = 32  # an offset is a few cells, and a centre in pixels spans the input
MOST_CORRELATION = 0.5  # a decoded centre follows its cell's place, and an offset does not
MAX_LOG_SIZE = 20  # keeps a damaged candidate's sizes finite


@dataclass(frozen=True, kw_only=True)
class GridHead(Head):
    """[N, cells, 5 + classes]: offset, log size, objectness and class scores, for each cell of a stride pyramid."""

    classes: int
    strides: tuple[int, ...]
    corners: bool = False

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        if not hints.allows("yolox") or hints.extras:
            return
        for name, array in float_tables(outputs):
            if name in hints.selected or array.shape[2] < 6 or not are_probabilities(array[..., 4:]):
                continue
            for strides in STRIDE_SETS:
                grid = cell_grid(hints.input_size, strides)
                if len(grid) == array.shape[1] and (hints.layout or _are_offsets(array[0, :, :2], grid)):
                    yield cls(boxes=name, scores=name, classes=array.shape[2] - 5, strides=strides)
                    return

    @property
    def layout(self) -> str:
        return "yolox"

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        table, grid = self.boxes, cell_grid(input_size, self.strides)
        centres = nodes.add("Add", nodes.cut(table, 0, 2), nodes.floats(grid[:, :2]))
        sizes = nodes.add("Exp", nodes.add("Min", nodes.cut(table, 2, 4), nodes.floats(MAX_LOG_SIZE)))
        boxes = nodes.add("Mul", nodes.join(centres, sizes), nodes.floats(grid[:, 2:]))
        return Columns(boxes, nodes.add("Mul", nodes.cut(table, 5), nodes.cut(table, 4, 5)))

    def describe(self) -> str:
        return f"yolox: offsets and log sizes in {self.boxes}, on strides {', '.join(map(str, self.strides))}"


@lru_cache(maxsize=16)
def cell_grid(input_size: tuple[int, int], strides: tuple[int, ...]) -> np.ndarray:
    """Returns the column, row and stride of every cell, level by level."""
    levels = []
    for stride in strides:
        rows, columns = np.indices([math.ceil(input_size[1] / stride), math.ceil(input_size[0] / stride)]).reshape(
            2, -1
        )
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(levels).astype(np.float32)


def grid_correlation(values: np.ndarray, grid: np.ndarray) -> float:
    """Returns how closely each cell's two values follow its place in the picture."""
    places = grid[:, :2] * grid[:, 2:]
    values, places = values - values.mean(axis=0), places - places.mean(axis=0)
    return float((values * places).sum() / max(np.linalg.norm(values) * np.linalg.norm(places), 1e-12))


def _are_offsets(values: np.ndarray, grid: np.ndarray) -> bool:
    return bool(np.abs(values).max() <= MOST_CELLS_AWAY) and grid_correlation(values, grid) <= MOST_CORRELATION
