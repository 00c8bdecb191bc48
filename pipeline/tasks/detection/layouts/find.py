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
    """Returns the readings that fit these outputs: none if they are not a detector's, and several if ambiguous."""
    batched = next((heads for kind in LAYOUTS if (heads := _batched(kind, outputs, hints))), [])
    single = with_batch_axis(outputs)
    unbatched = [replace(head, batched=False) for kind in UNBATCHED_LAYOUTS for head in kind.fitting(single, hints)]
    # Six columns without a batch axis may start with the class, as Paddle's do, or end with it.
    is_rival = (
        batched and isinstance(batched[0], PaddleHead) and not batched[0].count and len(outputs[batched[0].boxes])
    )
    heads = batched + unbatched[:1] if is_rival or not batched else batched
    return [replace(_with_units(head, outputs, hints), oriented=hints.oriented) for head in heads]


def _batched(kind: type[Head], outputs: Arrays, hints: HeadHints) -> list[Head]:
    """Returns the layout's readings, except those that take another axis for the batch."""
    heads = list(kind.fitting(outputs, hints))
    if hints.rows is None or issubclass(kind, ListedHead):
        return heads
    return [head for head in heads if len(outputs[head.boxes]) == len(outputs[head.scores]) == hints.rows]


def _with_units(head: Head, outputs: Arrays, hints: HeadHints) -> Head:
    frames = head.frames(outputs, hints.input_size)
    boxes = np.concatenate([frame.boxes for frame in frames])
    reach = np.abs(boxes).max(initial=0)
    if not isinstance(head, FinalHead):  # the background's boxes are not trained, and a few may be huge
        reach = np.quantile(np.abs(boxes), USUAL_BOXES)
    return replace(head, normalized=bool(0 < reach <= MAX_NORMALIZED))
