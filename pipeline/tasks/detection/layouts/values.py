"""What a column of a detector's output looks like."""

from collections.abc import Iterator

import numpy as np

from pipeline.core.samples import Arrays
from pipeline.data.model.yolo import ANCHORS_PER_CELL, cell_counts
from pipeline.tasks.detection.head import HeadHints

# All of these are chosen bounds.
BACKGROUND_SCORE = 0.02  # most anchors are background, so a trained score's median is below this
ROUNDING = 1e-3  # how far rounding may take a probability outside 0 to 1
SOFTMAX_ROUNDING = 5e-3  # of a row's sum, in FP16
MIN_VALID_BOXES = 0.9  # the share of boxes that must be well formed for a layout to fit
MAX_NORMALIZED = 2.0  # coordinates up to here are normalized, not pixels; boxes may reach past the image's edge
MOST_QUERIES = 1000  # a transformer has 100 to 900, and a dense head thousands of anchors


def float_tables(outputs: Arrays, rank: int = 3) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the float outputs of this rank."""
    for name, array in outputs.items():
        if array.dtype.kind == "f" and array.ndim == rank and (rank == 2 or len(array)):
            yield name, array


def are_detections(table: np.ndarray, corners: bool = True) -> bool:
    """Returns whether the rows look like box, score and class."""
    real = table[table[..., 4] > 0]
    are_boxes = are_corners(real[:, :4]) if corners else are_sizes(real[:, :4])
    return are_probabilities(real[:, 4]) and are_integers(table[..., 5]) and are_boxes


def are_corners(boxes: np.ndarray) -> bool:
    """Returns whether the boxes' second point lies below and to the right of their first."""
    return not boxes.size or bool((boxes[..., 2:] >= boxes[..., :2]).all(axis=-1).mean() > MIN_VALID_BOXES)


def are_sizes(boxes: np.ndarray) -> bool:
    """Returns whether the boxes' last two values can be widths and heights."""
    return not boxes.size or bool((boxes[..., 2:4] >= 0).mean() > MIN_VALID_BOXES)


def are_probabilities(values: np.ndarray) -> bool:
    """Returns whether all values lie from 0 to 1."""
    return bool(values.min(initial=0) >= -ROUNDING and values.max(initial=0) <= 1 + ROUNDING)


def background_column(scores: np.ndarray) -> int | None:
    """Returns the first or the last column, if the scores are a softmax in which it wins most rows, as SSD's does."""
    if scores.shape[-1] < 2 or not np.allclose(scores.sum(axis=-1), 1, atol=SOFTMAX_ROUNDING):
        return None
    for column in (0, scores.shape[-1] - 1):
        if np.median(scores[..., column]) > 0.5:
            return column
    return None


def are_integers(values: np.ndarray) -> bool:
    """Returns whether all values are whole numbers, of any type."""
    return values.dtype.kind in "iu" or bool((values == np.rint(values)).all())


def are_anchors(output: str, rows: int, hints: HeadHints) -> bool:
    """Returns whether an output has a row for every anchor, as opposed to rows that the graph has selected."""
    cells = cell_counts(*hints.input_size)
    is_pyramid = rows in cells or rows / ANCHORS_PER_CELL in cells
    return output not in hints.selected and (is_pyramid or rows > MOST_QUERIES)
