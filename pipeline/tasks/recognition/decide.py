"""Deciding a model's task and output layout once for a whole data set, whatever the samples' names and order.

Output shapes alone are not enough: without other evidence, the task is `raw`.
"""

from collections import defaultdict
from collections.abc import Sequence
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
from pipeline.core.wording import counted, listed
from pipeline.data.model.classes import metadata_names
from pipeline.tasks.classify import Classify
from pipeline.tasks.ctc import Ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import CONFIDENT
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.detection.layouts.detr import QueryHead
from pipeline.tasks.detection.layouts.strides import StrideHead
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.embed import Embed
from pipeline.tasks.outputs.sections import find_sections
from pipeline.tasks.outputs.selections import contains_op, find_selections
from pipeline.tasks.outputs.squeezed import find_squeezed, unsqueezed
from pipeline.tasks.recognition.clues import EMBEDDING_NAME, Clues, find_origins, last_operator
from pipeline.tasks.recognition.detectors import as_detector, nearest_to_labels, with_label_classes, without_background
from pipeline.tasks.recognition.single_output import as_ctc, as_map_or_vector
from pipeline.tasks.restore import Restore
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

ROW_WIDTH = 6  # corners, score and class: a table this narrow may also hold final detections
MAJORITY = 0.75  # a chosen share of the batches; an odd image must not decide, and a split must not go unnoticed
UNREAD_REMEDY = "To judge what they mean, give --task, a detector's --decoder, or your own --metric."
EXPECTED_OUTPUTS = {
    "detect": "outputs in one of the layouts of --layout, or a --decoder",
    "segment": "YOLO boxes, scores and mask coefficients, beside prototypes [N, coefficients, H, W]",
    "pose": "YOLO boxes, scores and keypoints, with `kpt_shape` in the metadata unless it is COCO's 17 x 3",
    "obb": "YOLO boxes and scores, followed by an angle",
    "semantic": "logits [N, classes, H, W], or a map of class indices [N, H, W]",
    "restore": "an image as input, and a float image as output",
    "classify": "a float output [N, classes]",
    "embed": "a float output [N, width] or [N, tokens, width]",
}


def task_for(model: Model, reference: Runner, source: Source, hints: TaskHints) -> Task:
    """Returns the task. It runs one batch where the model's structure settles the layout, and otherwise all."""
    ordered = source.spread(len(source))

    def read(index: int) -> tuple[Task, bool]:
        batch = ordered.batch(index)
        outputs = reference.infer(batch.feed)
        task = _suggested(model, outputs, hints, source, batch)
        return task, is_blank(task, outputs, batch)

    batch = ordered.batch(0)
    outputs = reference.infer(batch.feed)
    task = _suggested(model, outputs, hints, source, batch)
    if not _follows_from_structure(task, model, outputs, batch.samples[0], hints):
        rest = range(1, ordered.batch_count)
        suggestions = [(task, is_blank(task, outputs, batch))]
        suggestions += track(in_order(read, rest), "Finding the layout", len(rest))
        task = _consensus(_votes(suggestions), model, hints)
    if isinstance(task, Detect) and isinstance(task.head, StrideHead) and source.labelled and not hints.layout:
        # Layouts of the same shapes differ by where a cell lies, which only labels can show.
        task = nearest_to_labels([replace(task, head=head) for head in task.head.variants()], reference, source)
    return _completed(task, model, outputs, hints, source)


def recognize_task(model: Model, outputs: Arrays, hints: TaskHints, source: Source | None, batch: Batch) -> Task:
    """Returns the task, from the outputs of one batch alone."""
    return _completed(_suggested(model, outputs, hints, source, batch), model, outputs, hints, source)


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
    selects = any(contains_op(node, SELECTION_OPS) for node in model.nodes)
    if is_stated or selects or sample.image or sample.instances is not None:
        return not tables
    return not any(last_operator(model, name) in UNIT_LENGTH_OPS for name in tables)


def is_blank(task: Task, outputs: Arrays, batch: Batch) -> bool:
    """Returns whether the batch settles no layout: its outputs are all zeros, hold no detection, or fit several."""
    if isinstance(task, Detect):
        if task.rival_layouts:
            return True
        floor = 0 if isinstance(task.head, FinalHead) else CONFIDENT
        for own in task.split(outputs, batch):
            if any((frame.best > floor).any() for frame in task.read(own, batch.feed)):
                return False
        return True
    if task.name == "raw" and all(sample.instances == () for sample in batch.samples):
        return True  # only labelled objects tell how many keypoints there are
    return not any(np.any(array) for array in outputs.values() if isinstance(array, np.ndarray))


def _votes(suggestions: list[tuple[Task, bool]]) -> list[Task]:
    """Returns the tasks of the batches that are not blank. Without any, an ambiguous one is kept, to be reported."""
    if votes := [task for task, blank in suggestions if not blank]:
        return votes
    for task, _ in suggestions:
        if isinstance(task, Detect) and task.rival_layouts:
            return [task]
    return [suggestions[0][0]]


def _consensus(votes: list[Task], model: Model, hints: TaskHints) -> Task:
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in votes:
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
    chosen = min(winners, key=_has_unit_range)
    if not isinstance(chosen, Detect):
        return chosen
    seen: set[int] = set()
    for task in winners:
        assert isinstance(task, Detect)
        seen |= task.seen_classes
    return replace(chosen, seen_classes=frozenset(seen))


def _has_unit_range(task: Task) -> bool:
    if isinstance(task, Detect):
        return task.head.normalized
    return isinstance(task, Classify | Semantic) and task.scale == "probabilities"


def _describe(task: Task) -> str:
    """Returns the task and its layout in words. Those that differ only in their range get the same."""
    if isinstance(task, Detect):
        return f"{task.name} ({task.head.describe()})"
    if isinstance(task, Classify | Embed | Semantic | Restore):
        return f"{task.name} (output {task.output})"
    return "raw tensors"


def _suggested(model: Model, outputs: Arrays, hints: TaskHints, source: Source | None, batch: Batch) -> Task:
    """Returns the task and layout that the outputs of this batch suggest."""
    if hints.task == "raw":
        return Task()
    numeric = {}
    for name, array in outputs.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiu":
            numeric[name] = array if np.isfinite(array).all() else np.nan_to_num(array, posinf=0, neginf=0)
    clues = Clues(model, numeric, batch.feed, hints, source, _most_informative(batch))
    squeezed = find_squeezed(model, numeric, batch.feed)
    tables = [name for name in squeezed if numeric[name].ndim == 2]  # with three axes, time may come before the batch
    if reader := as_ctc(replace(clues, outputs=unsqueezed(numeric, tables))):
        return _with_squeezed(reader, tables)
    task: Task | None = as_detector(clues)  # lists of detections have no batch axis by design
    if squeezed and task is None:
        whole = replace(clues, outputs=unsqueezed(numeric, squeezed))
        task = as_detector(whole) or as_map_or_vector(whole)
        if task:
            return _with_squeezed(task, squeezed)
    if task is None and not (squeezed and clues.images):  # the rows may be tokens or time steps
        task = as_map_or_vector(clues)
    return task or _not_understood(clues)


def _most_informative(batch: Batch) -> Sample:
    """Returns a sample with keypoints, which show their number, or else the first."""
    for sample in batch.samples:
        if any(instance.keypoints for instance in sample.instances or ()):
            return sample
    return batch.samples[0] if batch.samples else Sample("")


def _with_squeezed(task: Task, squeezed: Sequence[str]) -> Task:
    return replace(task, squeezed=tuple(name for name in squeezed if name in task.scored))


def _not_understood(clues: Clues) -> Task:
    """Returns the task `raw`. Where a model of images or a near miss suggests another, it says what was not read."""
    if not (clues.doubts or clues.images):
        return Task()
    note = f"No task explains the outputs {_shapes(clues.outputs)}, so they were compared as tensors."
    return Task(notes=(" ".join([note, *clues.doubts[:1], UNREAD_REMEDY]),))


def _shapes(outputs: Arrays) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items() if isinstance(array, np.ndarray))


def _completed(task: Task, model: Model, outputs: Arrays, hints: TaskHints, source: Source | None) -> Task:
    """Checks the task against the user's options, and adds the class names and what the graph says of the outputs."""
    shapes, heads = _shapes(outputs), find_origins(model)
    if hints.task not in (None, task.name):
        raise InputError(
            f"--task {hints.task} needs {EXPECTED_OUTPUTS[str(hints.task)]}, but {model.label} gives {shapes}. "
            "Use --task raw, or judge it with your own --metric."
        )
    if hints.layout and not isinstance(task, Detect):
        raise InputError(f"--layout {hints.layout} does not fit {model.label}, which gives {shapes}. Choose another.")
    if isinstance(task, Detect):
        if task.rival_layouts:
            layouts = " and ".join((task.head.layout, *task.rival_layouts))
            raise InputError(f"The outputs of {model.label}, {shapes}, fit both {layouts}. Choose one with --layout.")
        task = with_label_classes(task, source)
        if unread := replace(task, heads=heads).other_heads(outputs, task.decoded):
            task = replace(task, notes=(f"The layout does not read {listed(unread)}, compared as tensors.",))
    names = task.class_names or _class_names(model, source, task)
    sections, selections = find_sections(model), find_selections(model)
    return replace(task, sections=sections, selections=selections, class_names=names, heads=heads)


def _class_names(model: Model, source: Source | None, task: Task) -> tuple[str, ...]:
    own, given = metadata_names(model) or (), source.class_names if source else None
    classes = getattr(task, "classes", None)
    if isinstance(task, Detect):
        own = without_background(own, task.head)
    if given and classes and source and source.labelled and len(given) != classes:
        raise InputError(
            f"The labels have {len(given)} classes, but {model.label} has {classes}. Use the data that it "
            "was trained for, list all its classes in order with --classes, or check --layout."
        )
    return own if len(own) == classes else given or own
