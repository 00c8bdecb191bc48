"""Recognizing a model's task. Output shapes alone are not enough: without other evidence, the task is `raw`."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import MATRIX_OPS, PROBABILITY_OPS, SOFTMAX_OPS, UNIT_LENGTH_OPS
from pipeline.core.options import TaskHints
from pipeline.core.samples import Arrays, Batch, Sample, Source
from pipeline.core.wording import listed
from pipeline.data.classes import metadata_names
from pipeline.tasks.classify import Classify
from pipeline.tasks.clues import EMBEDDING_NAME, Clues, find_heads, last_operator
from pipeline.tasks.ctc.recognize_ctc import as_ctc
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.recognize_detector import as_detector, with_label_classes, without_background
from pipeline.tasks.embed import Embed
from pipeline.tasks.recognize_maps import as_dense_map
from pipeline.tasks.sections import find_sections
from pipeline.tasks.selections import find_selections
from pipeline.tasks.squeezed import find_squeezed, unsqueezed
from pipeline.tasks.task import Task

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
