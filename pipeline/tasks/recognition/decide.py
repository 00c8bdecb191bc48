"""Deciding a model's task and output layout once for a whole data set, whatever the samples' names and order.

Output shapes alone are not enough: without other evidence, the task is `raw`.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import MATRIX_OPS, PROBABILITY_OPS, SELECTION_OPS, SOFTMAX_OPS, UNIT_LENGTH_OPS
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
from pipeline.tasks.recognition.clues import EMBEDDING_NAME, Clues, find_heads, last_operator
from pipeline.tasks.recognition.detectors import as_detector, nearest_to_labels, with_label_classes, without_background
from pipeline.tasks.recognition.single_output import as_ctc, as_dense_map
from pipeline.tasks.restore import Restore
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

ROW_WIDTH = 6  # corners, score and class: a table this narrow may also hold final detections
MAJORITY = 0.75  # a chosen share of the batches; an odd image must not decide, and a split must not go unnoticed
LINEAR_OPS = (*MATRIX_OPS, "Add")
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


def recognize_task(model: Model, outputs: Arrays, hints: TaskHints, source: Source | None = None) -> Task:
    """Returns the task, given the outputs of one float run. With `source`, its images and labels count too."""
    blank = {spec.name: np.zeros(spec.static_shape) for spec in model.inputs if spec.static_shape}
    batch = source.batch(0) if source else Batch(blank, ())
    return completed(read_outputs(model, outputs, hints, source, batch), model, outputs, hints, source)


def read_outputs(model: Model, outputs: Arrays, hints: TaskHints, source: Source | None, batch: Batch) -> Task:
    """Returns the task and layout that the outputs of this batch suggest."""
    if hints.task == "raw":
        return Task()
    numeric = {
        name: np.nan_to_num(array, posinf=0, neginf=0)
        for name, array in outputs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiu"
    }
    with_keypoints = [sample for sample in batch.samples if any(each.keypoints for each in sample.instances or ())]
    sample = next(iter(with_keypoints or batch.samples), Sample(""))
    clues = _Recognizer(model, numeric, batch.feed, hints, source, sample)
    squeezed = find_squeezed(model, numeric, batch.feed)
    tables = [name for name in squeezed if numeric[name].ndim == 2]  # with three axes, time may come before the batch
    if reader := as_ctc(replace(clues, outputs=unsqueezed(numeric, tables))):
        return replace(reader, squeezed=tuple(name for name in tables if name in reader.scored))
    task: Task | None = as_detector(clues)  # lists of detections have no batch axis by design
    if squeezed and task is None:
        whole = replace(clues, outputs=unsqueezed(numeric, squeezed))
        if task := as_detector(whole) or whole.other_task():
            return replace(task, squeezed=tuple(name for name in squeezed if name in task.scored))
    if task is None and not (squeezed and clues.images):  # the rows may be tokens or time steps
        task = clues.other_task()
    return task or _not_understood(clues)


def _not_understood(clues: Clues) -> Task:
    """Returns the task `raw`. Where a model of images or a near miss suggests another, it says what was not read."""
    if not (clues.doubts or clues.images):
        return Task()
    note = f"No task explains the outputs {_shapes(clues.outputs)}, so they were compared as tensors."
    return Task(notes=(" ".join([note, *clues.doubts[:1], UNREAD_REMEDY]),))


def _shapes(outputs: Arrays) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items() if isinstance(array, np.ndarray))


def completed(task: Task, model: Model, outputs: Arrays, hints: TaskHints, source: Source | None) -> Task:
    """Checks the task against the user's options, and adds the class names and what the graph says of the outputs."""
    shapes, heads = _shapes(outputs), find_heads(model)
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


@dataclass
class _Recognizer(Clues):
    """Recognizes the tasks that are no detector's."""

    def other_task(self) -> Task | None:
        return as_dense_map(self) or self.embedder() or self.classifier()

    def embedder(self) -> Task | None:
        forced = self.declared == "embed"
        if self.declared and not forced:
            return None
        floats = {name: array for name, array in self.outputs.items() if array.dtype.kind == "f" and array.size > 1}
        embeddings = [name for name, array in floats.items() if array.ndim in (2, 3) and self._is_embedding(name)]
        eligible = list(floats) if forced and not embeddings else embeddings
        name = min(eligible, key=lambda name: floats[name].ndim, default=None)
        if name is None or (not forced and self.sample.class_index is not None and self._vectors(embeddings)):
            return None
        masks = [spec.name for spec in self.model.inputs if "mask" in spec.name.lower() and len(spec.shape or ()) == 2]
        return Embed(output=name, tokens=floats[name].ndim == 3, mask=masks[0] if masks else None)

    def _is_embedding(self, name: str) -> bool:
        array = self.outputs[name]
        unit = array.ndim == 2 and np.allclose(np.linalg.norm(array, axis=1), 1, atol=1e-3) and (array < 0).any()
        return bool(EMBEDDING_NAME.search(name) or (unit and last_operator(self.model, name) in UNIT_LENGTH_OPS))

    def classifier(self) -> Task | None:
        if self.declared not in (None, "classify"):
            return None
        names = self._vectors([])
        if not names and self._told_to_classify:
            names = self._vectors([], least=1)
        given = self.source.class_names if self.source else None
        count = len(given or self.model_names)
        name = min(names, key=lambda name: self.outputs[name].shape[1] != count, default=None)
        if name is None or not self._is_classifier(name):
            return None
        values = self.outputs[name].reshape(len(self.outputs[name]), -1)
        normalized = values.shape[1] > 1 and values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=1e-2)
        last = last_operator(self.model, name)
        probabilities = last in PROBABILITY_OPS or (normalized and last not in MATRIX_OPS)
        return Classify(output=name, width=values.shape[1], scale="probabilities" if probabilities else "logits")

    @property
    def _told_to_classify(self) -> bool:
        return self.declared == "classify" or self.sample.class_index is not None

    def _is_classifier(self, name: str) -> bool:
        if self._told_to_classify:
            return True
        if len(self.model.outputs) > 1:  # nothing says which one holds the answer
            return False
        named = len(self.model_names) == self.outputs[name].shape[1]
        return (
            named
            or last_operator(self.model, name) in SOFTMAX_OPS
            or ((self.images or self.sample.text is not None) and last_operator(self.model, name) in LINEAR_OPS)
        )

    def _vectors(self, excepted: list[str], least: int = 2) -> list[str]:
        """Returns the float outputs of shape [N, K], perhaps with trailing axes of 1."""
        return [
            name
            for name, array in self.outputs.items()
            if array.dtype.kind == "f" and array.ndim > 1 and array.shape[1] >= least and set(array.shape[2:]) <= {1}
            if array.size and name not in excepted
        ]
