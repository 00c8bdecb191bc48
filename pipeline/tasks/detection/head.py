"""The interface of a detector's layout. Each layout is a module of `layouts/`.

A layout's decoding is written once, as ONNX nodes. ONNX Runtime runs them on a model's outputs, and the served graph
and the exports append them to the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.model import TensorSpec
from pipeline.core.recipe import HeadLayout
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.boxes import upright_around
from pipeline.tasks.detection.frames import Frame
from pipeline.tasks.outputs.selections import equal_except_axis

MAX_CLASS = 1 << 13  # a chosen cap, so that garbage in a class column cannot size the per-class tables
DECODED = "decoded/"  # keeps the decoder's outputs apart from those of the model
Size = tuple[int, int]  # width, height


class Columns(NamedTuple):
    """The FP32 tensors of a decoded head, each [N, rows, columns]."""

    boxes: str
    scores: str  # a column for each class, or one beside `classes`
    classes: str | None = None
    extras: str | None = None  # it may have no columns

    def with_best_class(self, nodes: GraphBuilder) -> "Columns":
        """Returns the columns with only the best class of each row."""
        if self.classes is not None:
            return self
        classes = nodes.as_float(nodes.add("ArgMax", self.scores, axis=2))
        return self._replace(scores=nodes.highest(self.scores), classes=classes)


def row_columns(nodes: GraphBuilder, table: str) -> Columns:
    """Splits rows of box, score, class and extras into those four."""
    return Columns(nodes.cut(table, 0, 4), nodes.cut(table, 4, 5), nodes.cut(table, 5, 6), nodes.cut(table, 6))


@dataclass(frozen=True)
class HeadHints:
    """What is known of a detector before its layout is found."""

    classes: int | None = None  # from the model's metadata
    extras: int = 0  # channels of keypoints, mask coefficients or an angle
    layout: HeadLayout | None = None  # the user's word
    selected: frozenset[str] = frozenset()  # the outputs behind a TopK or an NMS, whose order is noise
    input_size: tuple[int, int] = (1, 1)
    oriented: bool = False
    rows: int | None = None  # of the batch
    has_attention: bool = False  # as a transformer's decoder has

    def allows(self, layout: HeadLayout) -> bool:
        """Returns whether the user has left this layout open."""
        return self.layout in (None, layout)


@dataclass(frozen=True, kw_only=True)
class Head(ABC):
    """A layout of a detector's outputs."""

    boxes: str  # the output that holds them
    scores: str
    prototypes: str | None = None
    corners: bool = True  # x1, y1, x2, y2, and not centre and size
    normalized: bool = False  # coordinates are shares of the input's size
    oriented: bool = False  # the one extra is an angle
    batched: bool = True
    background: int | None = None  # the column of a softmax's scores that is no class

    @classmethod
    @abstractmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator["Head"]:
        """Yields each way in which these outputs can be read in this layout. More than one is an ambiguity."""

    @abstractmethod
    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        """Adds the nodes that read `tables`, with the boxes as the model writes them."""

    @property
    @abstractmethod
    def layout(self) -> str:
        """The layout as --layout spells it."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that this layout reads."""
        return tuple(dict.fromkeys(filter(None, (self.boxes, self.scores, self.prototypes))))

    @property
    def decodes_in_graph(self) -> bool:
        """Whether `tables` are the model's outputs as they are, so that `decode` can be appended to it."""
        return self.batched

    def tables(self, outputs: Arrays, input_size: Size) -> Arrays:
        """Returns what `columns` reads: arrays with a row for each image."""
        return {name: outputs[name] for name in self.outputs if name != self.prototypes}

    def decode(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        """Adds the nodes that give boxes in input pixels: corners, or an oriented box's centre and size."""
        columns = self.columns(nodes, input_size)
        boxes = columns.boxes
        if self.normalized:
            boxes = nodes.add("Mul", boxes, nodes.floats(input_size * 2))
        if not (self.corners or self.oriented):
            centres = nodes.cut(boxes, 0, 2)
            halves = nodes.add("Mul", nodes.cut(boxes, 2, 4), nodes.floats(0.5))
            boxes = nodes.join(nodes.add("Sub", centres, halves), nodes.add("Add", centres, halves))
        return columns._replace(boxes=boxes)

    def class_scores(self, nodes: GraphBuilder, scores: str, classes: int) -> str:
        """Returns the scores without any background column."""
        if self.background is None:
            return scores
        first = int(self.background == 0)
        return nodes.cut(scores, first, first + classes)

    def frames(self, outputs: Arrays, input_size: Size) -> list[Frame]:
        """Decodes a batch's outputs into one frame for each image."""
        if not self.batched:
            outputs = with_batch_axis(outputs)
        tables = {name: np.asarray(array, np.float32) for name, array in self.tables(outputs, input_size).items()}
        ranks = tuple((name, array.ndim) for name, array in tables.items())
        decoded = _decoder(self, ranks, input_size).infer(tables)
        found = []
        for image in range(len(decoded[f"{DECODED}boxes"])):
            own = {name.removeprefix(DECODED): array[image] for name, array in decoded.items()}
            prototypes = outputs[self.prototypes][image] if self.prototypes else None
            found.append(self.frame(self.rows(own), prototypes, input_size))
        return found

    def rows(self, decoded: Arrays) -> Arrays:
        """Returns one image's decoded columns as a `Frame` holds them."""
        return decoded

    def frame(self, rows: Arrays, prototypes: np.ndarray | None, input_size: Size, needs_nms: bool = False) -> Frame:
        """Returns the frame of one image's rows."""
        boxes = rows["boxes"]
        extras = rows.get("extras", boxes[:, :0])
        oriented = None
        if self.oriented:
            oriented = np.column_stack([boxes, extras])
            boxes = upright_around(oriented)
        return Frame(boxes, rows["scores"], rows.get("classes"), extras, prototypes, input_size, oriented, needs_nms)

    def of_image(self, outputs: Arrays, image: int) -> Arrays:
        """Returns one image's part of those outputs that list a whole batch's detections."""
        return {}

    def fits(self, output: str, reference: tuple[int, ...], candidate: tuple[int, ...]) -> bool:
        """Returns whether a candidate's output may have this shape."""
        return equal_except_axis(self.length_axis(output), reference, candidate)

    def length_axis(self, output: str) -> int | None:
        """Returns the output's axis whose size may differ between two runs on one image, if any."""
        return None

    def describe(self) -> str:
        """Returns the layout with what else tells two readings apart."""
        return f"{self.layout}: {'corners' if self.corners else 'centre and size'} in {self.boxes}"

    def explain(self) -> str:
        """Returns all that was assumed, for a summary."""
        units = "as shares of the input" if self.normalized else "in input pixels"
        if self.background is not None:
            units += f"; score {self.background} is the background"
        return f"{self.describe()}, {units}; {'no NMS is added' if isinstance(self, FinalHead) else 'NMS is added'}"


@dataclass(frozen=True, kw_only=True)
class FinalHead(Head):
    """Detections that need no NMS. Their order, and perhaps their number, change with any noise."""

    def length_axis(self, output: str) -> int | None:
        return None if output == self.prototypes else int(self.batched)

    def rows(self, decoded: Arrays) -> Arrays:
        scores, classes = decoded["scores"][:, 0], decoded["classes"][:, 0]
        is_real = (scores > 0) & (classes > -0.5)  # the other rows are padding
        decoded = decoded | {"scores": scores, "classes": class_indices(classes)}
        return {name: column[is_real] for name, column in decoded.items()}


@dataclass(frozen=True, kw_only=True)
class ListedHead(FinalHead):
    """Detections that come as one list, which only the host can split by image."""

    @abstractmethod
    def listed(self, outputs: Arrays, input_size: Size) -> np.ndarray:
        """Returns one image's rows of box, score and class."""

    @property
    def decodes_in_graph(self) -> bool:
        return False

    def tables(self, outputs: Arrays, input_size: Size) -> Arrays:
        return {self.boxes: self.listed(outputs, input_size)[None]}

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        return row_columns(nodes, self.boxes)


def class_indices(column: np.ndarray) -> np.ndarray:
    """Returns a column of classes as integers."""
    return np.rint(column.clip(0, MAX_CLASS)).astype(int)


@lru_cache(maxsize=8)
def _decoder(head: Head, ranks: tuple[tuple[str, int], ...], input_size: Size) -> OnnxRunner:
    inputs = [TensorSpec(name, np.dtype(np.float32), (None,) * rank) for name, rank in ranks]
    nodes = GraphBuilder.blank(inputs, "decode", f"the decoding of the layout {head.layout}")
    columns = head.decode(nodes, input_size)._asdict()
    outputs = {DECODED + field: tensor for field, tensor in columns.items() if tensor}
    return OnnxRunner(nodes.finish(outputs), fresh_noise=True)


def with_batch_axis(outputs: Arrays) -> Arrays:
    """Returns the outputs with a leading axis of size 1."""
    return {name: array[None] for name, array in outputs.items()}
