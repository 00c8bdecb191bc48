"""A detector's best candidates as one small table, [N, candidates, 6 + extras]: box, score, class and extras."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.runtime.shapes import specs_to_the_outputs
from pipeline.core.samples import Arrays
from pipeline.served.late_decoding import COPY_SUFFIX, AnchorPicker
from pipeline.tasks.detection.boxes import NMS_IOU
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import MAX_DETECTIONS
from pipeline.tasks.detection.head import Columns, FinalHead
from pipeline.tasks.detection.layouts.rows import CandidatesHead, RowsHead
from pipeline.tasks.detection.shapes import Boxes
from pipeline.tasks.images import input_size
from pipeline.tasks.outputs.squeezed import unsqueezed_in_graph

PREFIX = "served"
# Chosen: an object draws about ten candidates at a confidence of 0.25. TensorRT's TopK gives 3,840 at most.
MOST_CANDIDATES = 1024
FP32 = np.dtype(np.float32)


def with_candidates(model: Model, task: Detect, feed: Arrays, late: bool = True) -> tuple[Model, Detect]:
    """Returns the model with the table in place of its head's outputs, and the task that reads it.

    `feed` has the model's input shapes, of which only the batch may change later.
    """
    model, task = unsqueezed_in_graph(model, task.squeezed, PREFIX), replace(task, squeezed=())
    decoded, columns = _decoded(model, task, feed)
    specs = specs_to_the_outputs(decoded, feed)
    nodes = GraphBuilder(decoded, PREFIX, specs)
    _, count, classes = specs[columns.scores].static_shape or ()
    width = 6 + ((specs[columns.extras].static_shape or ())[2] if columns.extras else 0)
    name = nodes.editor.unique_name("candidates")
    head: FinalHead = RowsHead(boxes=name, scores=name)
    if not isinstance(task.head, FinalHead):
        head = CandidatesHead(boxes=name, scores=name, complete=count * classes <= MOST_CANDIDATES)
        columns = _best(nodes, columns, count, classes, late)
        count = min(count * classes, MOST_CANDIDATES)
    outputs = {name: nodes.join(*filter(None, columns))}
    if prototypes := task.head.prototypes:
        outputs[prototypes] = prototypes
    table = TensorSpec(name, FP32, (batch_dimension(model), count, width))
    head = replace(head, prototypes=prototypes, oriented=task.head.oriented, corners=not task.head.oriented)
    served = nodes.finish(outputs, [table])
    # Where the head's own arithmetic cannot be spared, picking early only makes the builder store more.
    spares_work = any(node.name + COPY_SUFFIX in served.node for node in model.nodes if node.op_type != "Cast")
    if late and not spares_work:
        return with_candidates(model, task, feed, late=False)
    return served, replace(task, head=head, selections={}, sections={}, heads={})


def batch_dimension(model: Model) -> int | str:
    """Returns the first axis of the model's inputs, as an output declares it."""
    largest = max(model.inputs, key=lambda spec: len(spec.shape or ()))
    return (largest.shape or (None,))[0] or "batch"


def _decoded(model: Model, task: Detect, feed: Arrays) -> tuple[Model, Columns]:
    """Returns the model with every anchor's columns as its outputs."""
    nodes = GraphBuilder(model, PREFIX)
    columns = task.head.decode(nodes, input_size(feed))
    if task.shape == Boxes():
        columns = columns._replace(extras=None)
    kept = filter(None, (*columns, task.head.prototypes))
    return nodes.finish({name: name for name in kept}), columns


def _best(nodes: GraphBuilder, columns: Columns, anchors: int, classes: int, late: bool) -> Columns:
    """Picks the best pairs of anchor and class. They all lie among as many anchors with the best top scores."""
    count = min(anchors, MOST_CANDIDATES)
    scores, chosen = nodes.top(nodes.highest(columns.scores, keepdims=0), nodes.integers([count]))
    found = None
    if classes > 1:
        table = AnchorPicker(nodes, chosen, count, late).pick(columns.scores, 1)
        count = min(anchors * classes, MOST_CANDIDATES)
        scores, pairs = nodes.top(nodes.reshaped(table, [0, -1]), nodes.integers([count]))
        places, indices = nodes.divided(pairs, nodes.integers([classes]))
        chosen = nodes.add("GatherElements", chosen, places, axis=1)
        found = nodes.unsqueezed(nodes.as_float(indices), 2)
    picker, scores = AnchorPicker(nodes, chosen, count, late), nodes.unsqueezed(scores, 2)
    if columns.classes:
        found = picker.pick(columns.classes, 1)
    found = found or nodes.add("Mul", scores, nodes.floats(0))
    return Columns(picker.pick(columns.boxes, 1), scores, found, columns.extras and picker.pick(columns.extras, 1))


def with_nms(model: Model, task: Detect) -> tuple[Model, Detect]:
    """Adds NMS at the task's confidence to a graph of upright candidates, for a server that runs no code of ours.

    The table keeps a fixed shape, with zeros behind the detections. A second output, `overflowed`, is 1 for an
    image that had more candidates than the graph returns. TensorRT-RTX has no NMS, and classic TensorRT waits for
    its count on the host, which no CUDA graph can capture. So `predict` keeps NMS on the host.
    """
    head, nodes = task.head, GraphBuilder(model, PREFIX)
    assert isinstance(head, CandidatesHead) and not head.oriented
    batch, count, width = model.specs[head.boxes].shape or ()
    boxes, scores, classes = (nodes.cut(head.boxes, *span) for span in ((0, 4), (4, 5), (5, 6)))
    # Boxes of different classes are moved apart, so that one NMS serves all.
    pitch = nodes.add("Sub", nodes.add("ReduceMax", boxes), nodes.add("ReduceMin", boxes))
    apart = nodes.add("Add", boxes, nodes.add("Mul", classes, pitch))
    limit = min(MAX_DETECTIONS, int(str(count)))
    floor = np.nextafter(np.float32(task.conf), np.float32(0))  # NMS wants a score above its threshold
    settings = nodes.integers([limit]), nodes.floats([NMS_IOU]), nodes.floats([floor])
    ranked = nodes.swapped(scores)
    selected = nodes.add("NonMaxSuppression", apart, ranked, *settings)
    zeros = nodes.add("Mul", ranked, nodes.floats(0))
    kept = nodes.add("ScatterND", zeros, selected, nodes.add("GatherND", ranked, selected))
    best, places = nodes.top(kept, nodes.integers([limit]))
    spread = nodes.add("Tile", nodes.swapped(places), nodes.integers([1, 1, width]))
    is_real = nodes.add("Greater", nodes.swapped(best), nodes.floats(0))
    rows = nodes.add("Where", is_real, nodes.add("GatherElements", head.boxes, spread, axis=1), nodes.floats(0))
    has_more = nodes.add("Greater", nodes.cut(ranked, -1), nodes.floats(np.inf if head.complete else floor))
    has_room = nodes.add("Equal", nodes.cut(best, -1), nodes.floats(0))
    name, flag = (nodes.editor.unique_name(each) for each in ("detections", "overflowed"))
    overflowed = nodes.reshaped(nodes.add("Cast", nodes.add("And", has_more, has_room), to=TensorProto.INT32), [0, 1])
    outputs = {name: rows, flag: overflowed}
    if head.prototypes:
        outputs[head.prototypes] = head.prototypes
    declared = [TensorSpec(name, FP32, (batch, limit, width)), TensorSpec(flag, np.dtype(np.int32), (batch, 1))]
    final = RowsHead(boxes=name, scores=name, prototypes=head.prototypes)
    return nodes.finish(outputs, declared), replace(task, head=final)
