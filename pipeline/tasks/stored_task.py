"""A task as JSON values, so that a release is decoded as in its gate. The names here are part of deploy.json."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from pipeline.tasks.classify import Classify
from pipeline.tasks.ctc import Ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.head import Head
from pipeline.tasks.detection.layouts.batch_lists import ListHead, PaddleHead
from pipeline.tasks.detection.layouts.boxes_scores import SplitHead
from pipeline.tasks.detection.layouts.columns import ColumnsHead
from pipeline.tasks.detection.layouts.deepstream import BestClassHead
from pipeline.tasks.detection.layouts.detr import QueryHead
from pipeline.tasks.detection.layouts.rows import CandidatesHead, RowsHead
from pipeline.tasks.detection.layouts.strides import StrideHead
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.detection.layouts.yolox import GridHead
from pipeline.tasks.detection.shapes import Boxes, Keypoints, Masks, OrientedBoxes
from pipeline.tasks.embed import Embed
from pipeline.tasks.restore import Restore
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "raw": Task,
    "classify": Classify,
    "embed": Embed,
    "semantic": Semantic,
    "restore": Restore,
    "ctc": Ctc,
}
SHAPES: dict[str, type[Boxes]] = {kind.task: kind for kind in (Boxes, Masks, Keypoints, OrientedBoxes)}
HEADS: dict[str, type[Head]] = {
    "dense": DenseHead,
    "grid": GridHead,
    "strides": StrideHead,
    "boxes-scores": SplitHead,
    "best-class": BestClassHead,
    "queries": QueryHead,
    "rows": RowsHead,
    "candidates": CandidatesHead,
    "columns": ColumnsHead,
    "list": ListHead,
    "paddle": PaddleHead,
    "decoder": DecoderHead,
}
# They serve the comparison alone, are stored apart, or are the user's code.
NOT_STORED = (
    "sections",
    "selections",
    "heads",
    "notes",
    "class_names",
    "rival_layouts",
    "seen_classes",
    "label_classes",
    "has_queries",
    "decoder",
)
STORED_IF_SET = (("squeezed", ()), ("background", None))  # so that other releases keep the form that they had


def task_as_json(task: Task) -> dict[str, Any]:
    """Returns what decoding needs of a task, without its class names."""
    values = {"task": task.name, **_fields(task)}
    if isinstance(task, Detect):
        kind = next(name for name, head in HEADS.items() if type(task.head) is head)
        values |= {"head": {"kind": kind, **_fields(task.head)}, "shape": _fields(task.shape)}
    return json.loads(json.dumps(values, default=dataclasses.asdict))


def task_from_json(values: Mapping[str, Any], class_names: Sequence[str], decoder: Any) -> Task:
    """Returns the task that `task_as_json` described. It raises KeyError or ValueError for anything else."""
    given = {**values, "class_names": tuple(class_names)}
    name = given.pop("task")
    if name in TASKS:
        return TypeAdapter(TASKS[name]).validate_python(given)
    given["squeezed"] = tuple(given.get("squeezed", ()))
    stored_head = {**given.pop("head"), "decoder": decoder}
    head = TypeAdapter(HEADS[stored_head["kind"]]).validate_python(stored_head)
    return Detect(head=head, shape=TypeAdapter(SHAPES[name]).validate_python(given.pop("shape")), **given)


def _fields(held: Any) -> dict[str, Any]:
    values = {}
    for field in dataclasses.fields(held):
        value = getattr(held, field.name)
        if field.name not in NOT_STORED and (field.name, value) not in STORED_IF_SET:
            values[field.name] = value
    return values
