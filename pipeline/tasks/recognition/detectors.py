"""Recognizing a detector: its layout, and whether it gives masks, keypoints or angles."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import NMS, SELECTION_OPS
from pipeline.core.graph.traversal import downstream, upstream
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Source
from pipeline.core.wording import listed
from pipeline.data.model.kinds import DETECTOR_TASKS
from pipeline.data.model.yolo import has_yolo_metadata
from pipeline.tasks.detection.boxes import from_xywh, iou, sizes, within_image
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import CONFIDENT, Frame
from pipeline.tasks.detection.head import FinalHead, Head, HeadHints
from pipeline.tasks.detection.layouts.columns import ColumnsHead
from pipeline.tasks.detection.layouts.detr import QueryHead
from pipeline.tasks.detection.layouts.find import find_layouts, find_prototypes
from pipeline.tasks.detection.layouts.strides import StrideHead
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.detection.layouts.values import are_anchors, are_probabilities
from pipeline.tasks.detection.layouts.yolo import DenseHead, ends_in_an_angle
from pipeline.tasks.detection.shapes import COCO_SIGMAS, Boxes, Keypoints, Masks, OrientedBoxes
from pipeline.tasks.images import image_of, input_size
from pipeline.tasks.outputs.selections import contains_op
from pipeline.tasks.recognition.clues import Clues, find_origins
from pipeline.tasks.task import Task

MIN_ANCHORS = 64  # a chosen bound: an 8x8 grid, far below the thousands of a YOLO head
FEWEST_ATTENTIONS = 6  # a decoder of three layers has six, and YOLO11 two at most
# COCO numbers its 80 categories from 1 to 90 without these. DETR and torchvision predict those numbers.
UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = tuple(number for number in range(1, 91) if number not in UNUSED_COCO_IDS)
# All of these are chosen bounds.
LEAST_SPREAD = 0.25  # of the input's side: anchors cover the picture, and offsets stay in one spot
LARGEST_BOX = 2.0  # in sides of the input
FEWEST_ANCHORS = 16  # to show a spread
TRIED_SAMPLES = 16
CLEARLY_BETTER = 0.02  # in mean IoU with the labels


def as_detector(clues: Clues) -> Detect | None:
    """Returns the detection task that the outputs suggest, if any. A layout that only seems to fit leaves a doubt."""
    hints, outputs, size = clues.hints, clues.outputs, input_size(clues.feed)
    if hints.decoder is not None:
        first = Task().split(outputs, Batch(clues.feed, (clues.sample,) * (_rows(clues.feed) or 1)))[0]
        decoding = DecoderHead.trying(hints.decoder, first, size)
        return Detect(head=decoding, conf=hints.conf, seen_classes=_seen_classes(decoding.frames(first, size)))
    if clues.declared not in (None, *DETECTOR_TASKS):
        return None
    for (head, *rivals), shape, known in _fitting_heads(clues):
        frames = head.frames(outputs, size)
        if not _is_detector(clues, head, frames[0], known):
            continue
        if known.oriented and clues.declared != "obb" and not ends_in_an_angle(head, frames[0], known):
            continue
        if doubt := _doubt(clues, head, frames[0], known):
            clues.doubts.append(f"The layout {head.layout} was tried, but {doubt}.")
            continue
        return Detect(
            head=head,
            shape=Boxes() if hints.task == "detect" else shape,
            classes=_class_count(clues, head),
            conf=hints.conf,
            has_queries=isinstance(head, QueryHead) or (isinstance(head, FinalHead) and known.has_attention),
            rival_layouts=tuple(rival.layout for rival in rivals),
            seen_classes=_seen_classes(frames),
        )
    return None


def _fitting_heads(clues: Clues) -> Iterator[tuple[list[Head], Boxes, HeadHints]]:
    """Yields the layouts that fit the outputs, with the shape that they give and what was assumed to find them."""
    outputs, size = clues.outputs, input_size(clues.feed)
    given = HeadHints(
        classes=len(clues.model_names) or None,
        layout=clues.hints.layout,
        selected=frozenset(downstream(clues.model.nodes, starts=lambda node: contains_op(node, SELECTION_OPS))),
        input_size=size,
        rows=_rows(clues.feed),
        has_attention=_is_a_transformer(clues.model),
    )
    for head in StrideHead.fitting(outputs, given):
        if len(outputs[head.boxes]) == given.rows:
            yield [head], Keypoints(head.points, 2) if head.points else Boxes(), given
    for shape, extras, prototypes in _shapes(clues):
        known = replace(given, extras=extras, oriented=isinstance(shape, OrientedBoxes))
        heads = find_layouts(outputs, known)
        if heads and replace(heads[0], oriented=False).frames(outputs, size)[0].extras.shape[1] == extras:
            yield [replace(head, prototypes=prototypes) for head in heads], shape, known


def _doubt(clues: Clues, head: Head, frame: Frame, known: HeadHints) -> str | None:
    """Returns why a guessed layout cannot be right. Rows that the graph selects have shown their own sense."""
    is_stated = clues.hints.layout or has_yolo_metadata(clues.model)
    if is_stated or head.boxes in known.selected or not head.decodes_in_graph:
        return None
    if missed := why_incomplete(clues.model, clues.outputs, head):
        return missed
    if isinstance(head, FinalHead) or known.rows is None:
        return None
    return why_implausible(frame, within_input=len(clues.feed) == 1)


def with_label_classes(task: Detect, source: Source | None) -> Detect:
    """Maps the labels' classes to the model's, where they differ by a background or by COCO's category ids."""
    listed = source.class_names if source else None
    if source is None or not listed or task.classes == len(listed):
        return task
    if task.head.background is not None and len(listed) - 1 == task.classes:
        indices = tuple(at - (task.head.background == 0) for at in range(len(listed)))
        return replace(task, label_classes=indices, class_names=without_background(listed, task.head))
    ids = source.class_ids or (COCO_IDS if len(listed) == len(COCO_IDS) else ())
    if not ids or not source.labelled:
        return task
    if task.head.background == 0:  # it was id 0
        ids = tuple(number - 1 for number in ids)
    if task.classes is None:  # only the classes that it predicts can tell
        beyond_positions = max(task.seen_classes, default=0) >= len(listed)
        by_id = beyond_positions and task.seen_classes <= set(ids)
    else:
        by_id = task.classes == max(ids) + 1
    if not by_id:
        return task
    names = dict(zip(ids, listed, strict=True))
    return replace(task, label_classes=ids, class_names=tuple(names.get(at, str(at)) for at in range(max(ids) + 1)))


def without_background(names: tuple[str, ...], head: Head) -> tuple[str, ...]:
    """Returns the names of the classes, from a list that may also name the background."""
    if head.background is None or len(names) - 1 != getattr(head, "classes", None):
        return names
    return names[1:] if head.background == 0 else names[:-1]


def _rows(feed: Arrays) -> int | None:
    image = image_of(feed)
    return None if image is None else len(image)


def _is_a_transformer(model: Model) -> bool:
    counts = Counter(node.op_type for node in model.nodes)
    return counts["Softmax"] + counts["Attention"] >= FEWEST_ATTENTIONS and not counts[NMS]


def _seen_classes(frames: list[Frame]) -> frozenset[int]:
    seen: set[int] = set()
    for frame in frames:
        if frame.classes is not None:
            seen.update(frame.classes[frame.scores >= CONFIDENT].tolist())
    return frozenset(seen)


def _class_count(clues: Clues, head: Head) -> int | None:
    named = len(without_background(clues.model_names, head)) or None
    classes = getattr(head, "classes", named)
    if named and classes != named:
        raise InputError(
            f"The metadata of {clues.model.label} names {named} classes, but its output has {classes}. "
            "Export it again, or use --task raw."
        )
    return classes


def _shapes(clues: Clues) -> list[tuple[Boxes, int, str | None]]:
    """Returns the shapes to try, each as (shape, number of extra channels, prototype output)."""
    tries: list[tuple[Boxes, int, str | None]] = []
    if prototypes := find_prototypes(clues.outputs):
        tries.append((Masks(), clues.outputs[prototypes].shape[1], prototypes))
    match clues.model.metadata_value("kpt_shape"):
        case [int(points), 2 | 3 as dimensions] if points > 0:
            return [*tries, (Keypoints(points, dimensions), points * dimensions, None)]
    labelled = next((each.keypoints for each in clues.sample.instances or () if each.keypoints), None)
    points = len(labelled) // 3 if labelled else len(COCO_SIGMAS)
    plain, posed, oriented = (Boxes(), 0, None), (Keypoints(points, 3), points * 3, None), (OrientedBoxes(), 1, None)
    if clues.declared == "pose":
        return [posed]
    if clues.declared == "obb":
        return [oriented]
    if clues.model.metadata.get("task") != "detect":
        tries.append(oriented)
    return [*tries, plain, posed]


def _is_detector(clues: Clues, head: Head, frame: Frame, known: HeadHints) -> bool:
    hints = clues.hints
    stated = clues.declared or hints.layout or (clues.model_names and "stride" in clues.model.metadata)
    if stated or clues.sample.instances is not None or hints.preprocess in ("yolo", "yolox"):
        return True
    takes_images = clues.images or image_of(clues.feed) is not None
    if isinstance(head, QueryHead):
        return takes_images and head.normalized
    if isinstance(head, FinalHead):
        suppresses = any(contains_op(node, {NMS}) for node in clues.model.nodes)
        is_ranked = takes_images and head.boxes in known.selected
        is_a_table = isinstance(head, ColumnsHead) or head.length_axis(head.boxes) == 1  # [1, 6] may be logits
        return suppresses or ((clues.images or is_ranked) and is_a_table)
    if isinstance(head, StrideHead) or head.background is not None:
        return takes_images
    # Any table of probabilities, a text recognizer's for one, would pass for boxes in shares of the input.
    has_anchors = not isinstance(head, DenseHead) and takes_images and are_anchors(head.boxes, len(frame.boxes), known)
    return (clues.images or has_anchors) and not head.normalized and len(frame.boxes) >= MIN_ANCHORS


def why_incomplete(model: Model, outputs: Arrays, head: Head) -> str | None:
    """Returns which outputs look like a part of the same dense head, although the layout does not read them.

    Those are its other levels, and further scores for its rows. The tensors that it is decoded from are not.
    """
    unread = [name for name in outputs if name not in head.outputs]
    if not unread:
        return None
    shown = find_origins(model)
    related = upstream(model.nodes, head.outputs) | downstream(model.nodes, head.outputs)
    boxes, missed = outputs[head.boxes].shape, []
    for name in unread:
        array = outputs[name]
        if array.ndim != len(boxes) or name in related or shown.get(name) in related:
            continue
        short, long = sorted((1, len(boxes) - 1), key=boxes.__getitem__)
        is_another_level = array.shape[short] == boxes[short] and array.shape[long] != boxes[long]
        if is_another_level or (boxes[long] in array.shape and array.dtype.kind == "f" and are_probabilities(array)):
            missed.append(name)
    return f"it leaves out {listed(missed)}" if missed else None


def why_implausible(frame: Frame, within_input: bool) -> str | None:
    """Returns what is wrong with a dense head's boxes. Without `within_input` they may be scaled to another image."""
    sides = np.array(frame.input_size)
    centres = (frame.boxes[:, :2] + frame.boxes[:, 2:]) / 2
    if len(centres) >= FEWEST_ANCHORS:
        low, middle, high = np.quantile(centres, [0.05, 0.5, 0.95], axis=0) / sides
        if (
            (high - low).min() < LEAST_SPREAD
            or middle.min() < LEAST_SPREAD / 2
            or (within_input and middle.max() > LARGEST_BOX)
        ):
            return "its boxes do not spread over the picture"
    found = sizes(frame.boxes[frame.best >= CONFIDENT])
    is_sensible = (found >= 1) & (found <= (LARGEST_BOX * sides if within_input else np.inf))
    if len(found) and is_sensible.all(axis=1).mean() < 0.5:
        return "its confident boxes are empty, or far larger than the picture"
    return None


def nearest_to_labels(tasks: list[Detect], reference: Runner, source: Source) -> Detect:
    """Returns the first task, unless the boxes of another lie clearly nearer to the labelled ones."""
    overlaps, labels = np.zeros(len(tasks)), 0
    for batch in source.spread(TRIED_SAMPLES):
        outputs = tasks[0].split(reference.infer(batch.feed), batch)
        for sample, own in zip(batch.samples, outputs, strict=True):
            labelled = from_xywh(np.reshape([label.box for label in sample.instances or ()], (-1, 1, 4)))
            labels += len(labelled)
            for at, task in enumerate(tasks):
                frame = task.read(own, batch.feed)[0]
                boxes = within_image(frame.boxes[frame.detections(CONFIDENT).rows], sample.geometry)
                overlaps[at] += iou(boxes, labelled).max(axis=1, initial=0).sum()
    if overlaps.max() > overlaps[0] + CLEARLY_BETTER * labels:
        return tasks[int(overlaps.argmax())]
    return tasks[0]
