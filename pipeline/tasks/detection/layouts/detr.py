"""DETR, RT-DETR, D-FINE and RF-DETR without a TopK tail: a box and class logits for each query, in any order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.tasks.detection.head import Columns, FinalHead, Head, HeadHints, Size
from pipeline.tasks.detection.layouts.boxes_scores import TablePair, box_and_score_tables
from pipeline.tasks.detection.layouts.values import (
    MAX_NORMALIZED,
    MOST_QUERIES,
    are_corners,
    are_probabilities,
    are_sizes,
    float_tables,
)
from pipeline.tasks.task import softmax

FEWEST_QUERIES = 4  # chosen: fewer rows cannot show what the background looks like
MOST_NO_OBJECT = 0.3  # a chosen share: a no-object class wins more of the queries, even in a crowded image


@dataclass(frozen=True, kw_only=True)
class QueryHead(FinalHead):
    """Boxes [N, queries, 4] and scores [N, queries, classes], in two outputs or side by side in one.

    With a no-object class the scores are a softmax, and each query gives its best class. Without one they are
    sigmoids, and the best pairs of query and class are kept, as many as there are queries.
    """

    classes: int
    logits: bool
    no_object: int | None = None  # its column

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator[Head]:
        if hints.extras or hints.layout not in (None, "detr", "detr-sigmoid"):
            return
        pairs = box_and_score_tables(outputs)
        for name, array in float_tables(outputs):  # or both in one output
            if array.shape[2] > 4 and (hints.layout or (name in hints.selected and are_probabilities(array[..., 4:]))):
                pairs.append(TablePair(name, name, array[..., :4], array[..., 4:]))
        for pair in pairs:
            if outputs[pair.scores].shape[1] != pair.box_table.shape[1]:
                continue
            heads = _possible_heads(pair, hints)
            # With few classes, sigmoid logits may have one winner throughout. A softmax then detects nothing.
            if len(heads) > 1 and heads[0].frames(outputs, (1, 1))[0].scores.max(initial=0) < 0.5:
                heads = heads[1:]
            if heads:
                yield from heads
                return

    @property
    def layout(self) -> str:
        return "detr-sigmoid" if self.no_object is None else "detr"

    def length_axis(self, output: str) -> None:
        return None

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        boxes = nodes.cut(self.boxes, 0, 4)
        scores = nodes.cut(self.scores, 4) if self.scores == self.boxes else nodes.as_float(self.scores)
        if self.no_object is not None:
            if self.logits:
                scores = nodes.add("Softmax", scores, axis=2)
            first = int(self.no_object == 0)
            return Columns(boxes, nodes.cut(scores, first, first + self.classes)).with_best_class(nodes)
        best, pairs = nodes.top(nodes.reshaped(scores, [0, -1]), nodes.size(scores, 1))
        queries, classes = nodes.divided(nodes.unsqueezed(pairs, 2), nodes.integers([self.classes]))
        if self.logits:
            best = nodes.add("Sigmoid", best)
        boxes = nodes.add("GatherElements", boxes, nodes.add("Tile", queries, nodes.integers([1, 1, 4])), axis=1)
        return Columns(boxes, nodes.unsqueezed(best, 2), nodes.as_float(classes))

    def describe(self) -> str:
        kind = "sigmoid scores" if self.no_object is None else "a softmax with a no-object class"
        return f"{super().describe()}, {kind} from {self.scores}"


def _possible_heads(pair: TablePair, hints: HeadHints) -> list[QueryHead]:
    scores, width = pair.score_table, pair.score_table.shape[2]
    if not hints.layout and not (FEWEST_QUERIES <= scores.shape[1] <= MOST_QUERIES and are_sizes(pair.box_table)):
        return []
    logits = not are_probabilities(scores)
    probabilities = softmax(scores, axis=2) if logits else scores
    wins = (probabilities > 0.5).mean(axis=(0, 1))
    no_object = 0 if wins[0] > max(wins[-1], MOST_NO_OBJECT) else width - 1
    is_softmax = wins[no_object] > MOST_NO_OBJECT and (logits or np.allclose(scores.sum(axis=2), 1, atol=1e-2))
    if logits:
        is_sigmoid = np.median(scores.max(axis=2)) < 0
    else:  # probabilities in a fixed order are a dense head's, which gets NMS
        is_sigmoid = pair.scores in hints.selected and not is_softmax
    if hints.layout:
        is_softmax, is_sigmoid = hints.layout == "detr", hints.layout == "detr-sigmoid"
    elif is_softmax and not (logits or hints.has_attention or pair.scores in hints.selected):
        return []  # an SSD with few priors
    elif logits and (np.abs(pair.box_table).max() > MAX_NORMALIZED and pair.scores not in hints.selected):
        return []
    head = QueryHead(
        boxes=pair.boxes, scores=pair.scores, classes=width, logits=logits, corners=are_corners(pair.box_table)
    )
    heads = []
    if is_softmax and width > 1:
        heads.append(replace(head, classes=width - 1, no_object=no_object))
    if is_sigmoid:
        heads.append(head)
    return heads
