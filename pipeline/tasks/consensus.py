"""Deciding a model's task and output layout once for a whole data set, whatever the samples' names and order."""

from collections import defaultdict
from dataclasses import replace
from typing import get_args

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import MATRIX_OPS, PROBABILITY_OPS, SELECTION_OPS, UNIT_LENGTH_OPS
from pipeline.core.options import TaskHints
from pipeline.core.recipe import HeadLayout
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import Runner
from pipeline.core.samples import Arrays, Batch, Sample, Source
from pipeline.core.wording import counted
from pipeline.data.classes import metadata_names
from pipeline.tasks.classify import Classify
from pipeline.tasks.clues import EMBEDDING_NAME, last_operator
from pipeline.tasks.ctc.ctc import Ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import CONFIDENT
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.detection.layouts.detr import QueryHead
from pipeline.tasks.detection.layouts.strides import StrideHead
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.detection.plausibility import nearest_to_labels
from pipeline.tasks.embed import Embed
from pipeline.tasks.recognize import completed, read_outputs
from pipeline.tasks.restore import Restore
from pipeline.tasks.selections import contains_op
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

ROW_WIDTH = 6  # corners, score and class: a table this narrow may also hold final detections
MAJORITY = 0.75  # a chosen share of the batches; an odd image must not decide, and a split must not go unnoticed


def task_for(model: Model, reference: Runner, source: Source, hints: TaskHints) -> Task:
    """Returns the task. It runs one batch where the model's structure settles the layout, and otherwise all."""
    ordered = source.spread(len(source))

    def read(index: int) -> tuple[Task, bool]:
        batch = ordered.batch(index)
        outputs = reference.infer(batch.feed)
        task = read_outputs(model, outputs, hints, source, batch)
        return task, is_blank(task, outputs, batch)

    batch = ordered.batch(0)
    outputs = reference.infer(batch.feed)
    task = read_outputs(model, outputs, hints, source, batch)
    if not _follows_from_structure(task, model, outputs, batch.samples[0], hints):
        rest = range(1, ordered.batch_count)
        readings = [
            (task, is_blank(task, outputs, batch)),
            *track(in_order(read, rest), "Finding the layout", len(rest)),
        ]
        telling = [each for each, says_nothing in readings if not says_nothing]
        undecided: list[Task] = [each for each, _ in readings if isinstance(each, Detect) and each.rival_layouts]
        task = _consensus(telling or undecided[:1] or [task], model, hints)
    if isinstance(task, Detect) and isinstance(task.head, StrideHead) and source.labelled and not hints.layout:
        # Layouts of the same shapes differ by where a cell lies, which only labels can show.
        task = nearest_to_labels([replace(task, head=head) for head in task.head.readings()], reference, source)
    return completed(task, model, outputs, hints, source)


def _follows_from_structure(task: Task, model: Model, outputs: Arrays, sample: Sample, hints: TaskHints) -> bool:
    """Returns whether the options, the metadata, the last operators and the shapes allow no other reading."""
    if hints.task == "raw" or isinstance(task, Restore | Ctc):
        return True
    if isinstance(task, Semantic):
        return task.scale != "probabilities" or last_operator(model, task.output) in PROBABILITY_OPS
    if isinstance(task, Detect) and isinstance(task.head, QueryHead):  # any image's many queries show the layout
        return not task.rival_layouts and bool(task.seen_classes)
    if isinstance(task, Detect):
        # Anchors cover the whole input in every image, so any one shows whether the boxes are in pixels.
        has_anchors = isinstance(task.head, DenseHead) and min(outputs[task.head.boxes].shape[-2:]) > ROW_WIDTH
        return has_anchors and bool(hints.layout or metadata_names(model))
    if isinstance(task, Classify):
        return last_operator(model, task.output) in (*PROBABILITY_OPS, *MATRIX_OPS)
    if isinstance(task, Embed):
        return hints.task == "embed" or EMBEDDING_NAME.search(task.output) is not None
    tables = [name for name, array in outputs.items() if isinstance(array, np.ndarray) and array.ndim in (2, 3)]
    # Without one of these signs no values would make it a detector or an embedder.
    is_stated = hints.task or hints.layout or hints.preprocess or "task" in model.metadata or metadata_names(model)
    has_sign = (
        is_stated
        or sample.image
        or sample.instances is not None
        or any(contains_op(node, SELECTION_OPS) for node in model.nodes)
    )
    return not any(has_sign or last_operator(model, name) in UNIT_LENGTH_OPS for name in tables)


def is_blank(task: Task, outputs: Arrays, batch: Batch) -> bool:
    """Returns whether the batch settles no layout: its outputs are all zeros, hold no detection, or fit several."""
    if isinstance(task, Detect):
        frames = (frame for own in task.split(outputs, batch) for frame in task.read(own, batch.feed))
        floor = 0 if isinstance(task.head, FinalHead) else CONFIDENT
        return bool(task.rival_layouts) or not any((frame.best > floor).any() for frame in frames)
    if task.name == "raw" and all(sample.instances == () for sample in batch.samples):
        return True  # only labelled objects tell how many keypoints there are
    return not any(np.any(array) for array in outputs.values() if isinstance(array, np.ndarray))


def _consensus(readings: list[Task], model: Model, hints: TaskHints) -> Task:
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in readings:
        groups[_describe(task)].append(task)
    if (hints.layout or hints.task) and len(groups) > 1:  # the user has said that these outputs can be decoded
        groups.pop("raw tensors", None)
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    winners = ranked[0][1]
    if len(winners) < MAJORITY * sum(map(len, groups.values())):
        found = ", and ".join(f"as {name} in {counted(len(tasks), 'batch')}" for name, tasks in ranked[:2])
        raise InputError(
            f"The outputs of {model.label} are ambiguous: they read {found}. "
            f"Give --layout ({', '.join(get_args(HeadLayout))}) for a detector, or --task."
        )
    # Small values can occur by chance in pixels or logits, and large ones cannot in shares or probabilities.
    chosen = next((task for task in winners if not _has_unit_range(task)), winners[0])
    if isinstance(chosen, Detect):
        seen = (index for task in winners if isinstance(task, Detect) for index in task.seen_classes)
        return replace(chosen, seen_classes=frozenset(seen))
    return chosen


def _has_unit_range(task: Task) -> bool:
    if isinstance(task, Detect):
        return task.head.normalized
    return isinstance(task, Classify | Semantic) and task.scale == "probabilities"


def _describe(task: Task) -> str:
    """Returns the reading in words. Readings that differ only in their range get the same."""
    if isinstance(task, Detect):
        return f"{task.name} ({task.head.describe()})"
    return (
        f"{task.name} (output {task.output})"
        if isinstance(task, Classify | Embed | Semantic | Restore)
        else "raw tensors"
    )
