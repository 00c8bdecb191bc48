"""Finding a detector's layout from the shapes and values of one float run."""

from dataclasses import replace

import numpy as np

from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import FinalHead, Head, HeadHints, ListedHead, with_batch_axis
from pipeline.tasks.detection.layouts.batch_lists import ListHead, PaddleHead
from pipeline.tasks.detection.layouts.boxes_scores import SplitHead
from pipeline.tasks.detection.layouts.columns import ColumnsHead
from pipeline.tasks.detection.layouts.deepstream import BestClassHead
from pipeline.tasks.detection.layouts.detr import QueryHead
from pipeline.tasks.detection.layouts.rows import RowsHead
from pipeline.tasks.detection.layouts.values import MAX_NORMALIZED
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.detection.layouts.yolox import GridHead

USUAL_BOXES = 0.95  # a chosen share of the coordinates
# Where one layout's outputs also suit another, the more particular comes first.
LAYOUTS: tuple[type[Head], ...] = (
    BestClassHead,
    ColumnsHead,
    ListHead,
    PaddleHead,
    RowsHead,
    QueryHead,
    SplitHead,
    GridHead,
    DenseHead,
)
UNBATCHED_LAYOUTS: tuple[type[Head], ...] = (ColumnsHead, RowsHead)  # one image's, as torchvision exports them


def find_prototypes(outputs: Arrays) -> str | None:
    """Returns the output that holds mask prototypes: the only feature map among them, if there is one."""
    maps = [name for name, array in outputs.items() if array.ndim == 4 and min(array.shape[1:]) > 1]
    return maps[0] if len(maps) == 1 else None


def find_layouts(outputs: Arrays, hints: HeadHints) -> list[Head]:
    """Returns the heads that fit these outputs: none if they are not a detector's, and several if ambiguous."""
    heads = _batched(outputs, hints)
    # Six columns without a batch axis may start with the class, as Paddle's do, or end with it.
    if not heads or (isinstance(heads[0], PaddleHead) and not heads[0].count and len(outputs[heads[0].boxes])):
        heads += _unbatched(outputs, hints)
    return [replace(_with_units(head, outputs, hints), oriented=hints.oriented) for head in heads]


def _batched(outputs: Arrays, hints: HeadHints) -> list[Head]:
    """Returns the heads of the first layout that fits, except those that take another axis for the batch."""
    for kind in LAYOUTS:
        heads = list(kind.fitting(outputs, hints))
        if hints.rows is not None and not issubclass(kind, ListedHead):
            heads = [head for head in heads if len(outputs[head.boxes]) == len(outputs[head.scores]) == hints.rows]
        if heads:
            return heads
    return []


def _unbatched(outputs: Arrays, hints: HeadHints) -> list[Head]:
    for kind in UNBATCHED_LAYOUTS:
        for head in kind.fitting(with_batch_axis(outputs), hints):
            return [replace(head, batched=False)]
    return []


def _with_units(head: Head, outputs: Arrays, hints: HeadHints) -> Head:
    frames = head.frames(outputs, hints.input_size)
    boxes = np.concatenate([frame.boxes for frame in frames])
    reach = np.abs(boxes).max(initial=0)
    if not isinstance(head, FinalHead):  # the background's boxes are not trained, and a few may be huge
        reach = np.quantile(np.abs(boxes), USUAL_BOXES)
    return replace(head, normalized=bool(0 < reach <= MAX_NORMALIZED))
