"""What `predict` returns for one input. Every coordinate is in the original image's pixels."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Sample
from pipeline.tasks.classify import Classify
from pipeline.tasks.ctc import Ctc
from pipeline.tasks.detection.boxes import NMS_IOU, within_image
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import Frame
from pipeline.tasks.detection.head import FinalHead
from pipeline.tasks.detection.shapes import Keypoints, MaskPatch, Masks, OrientedBoxes
from pipeline.tasks.embed import Embed
from pipeline.tasks.images import shown_part
from pipeline.tasks.reading import Reading
from pipeline.tasks.restore import Restore
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

TOP_CLASSES = 5
Classes = int | str | Iterable[int | str]


class DetectionFilter(NamedTuple):
    """The limits on detections. None is the gate's own."""

    conf: float | None = None
    iou: float | None = None
    classes: tuple[int, ...] | None = None
    max_det: int | None = None


def checked_limits(
    task: Task | None, names: list[str], conf: Any, iou: Any, classes: Any, max_det: Any
) -> DetectionFilter:
    """Validates the caller's limits. `task` is None where the release does not record it."""
    if conf is iou is classes is max_det is None:
        return DetectionFilter()
    for name, value in DetectionFilter(conf, iou, classes, max_det)._asdict().items():
        if value is None:
            continue
        if task and not isinstance(task, Detect):
            raise InputError(f"{name} is for a detector, and this release's task is {task.name}. Drop it.")
        if name in ("conf", "iou") and not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise InputError(f"{name} is {value!r}. Give a number from 0 to 1.")
    if max_det is not None and not (str(max_det).isdecimal() and int(max_det) > 0):
        raise InputError(f"max_det is {max_det!r}. Give a whole number above 0.")
    max_det = max_det and int(max_det)
    if iou is not None and isinstance(task, Detect) and isinstance(task.head, FinalHead):
        raise InputError("iou is the threshold of NMS, and this model gives final detections. Drop it.")
    if classes is None:
        return DetectionFilter(conf, iou, None, max_det)
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        classes = [classes]
    indices = [index for each in classes for index in _indices(each, names)]
    return DetectionFilter(conf, iou, tuple(indices), max_det)


def _indices(given: Any, names: list[str]) -> list[int]:
    """Returns the classes that a name or an index stands for. A text may list several, with commas."""
    if given in names:
        return [index for index, name in enumerate(names) if name == given]
    if isinstance(given, str) and "," in given:
        return [index for part in given.split(",") for index in _indices(part.strip(), names)]
    if str(given).isdecimal() and (not names or int(given) < len(names)):
        return [int(given)]
    close = difflib.get_close_matches(str(given), names, 1)
    remedy = f"Did you mean {close[0]!r}?" if close else "Give names from deploy.json, or their indices from 0."
    raise InputError(f"The release has no class {given!r}. {remedy}")


@dataclass(frozen=True)
class DetectedObject:
    """One detection."""

    class_index: int
    name: str
    score: float
    xyxy: tuple[float, ...]
    patch: MaskPatch | None = field(default=None, repr=False, compare=False)
    keypoints: np.ndarray | None = None  # [points, 3]: x, y, visibility
    corners: np.ndarray | None = None  # [4, 2], of an oriented box

    @property
    def mask(self) -> np.ndarray | None:
        """The mask as a boolean image, which is drawn at the original's size when it is asked for."""
        return self.patch.full() if self.patch else None

    def to_json(self) -> dict[str, Any]:
        """Returns the detection as JSON values."""
        values = {
            "class": self.class_index,
            "name": self.name,
            "score": round(self.score, 4),
            "xyxy": _listed(self.xyxy, 1),
        }
        points = {"keypoints": self.keypoints, "corners": self.corners}
        values |= {key: _listed(array, 2) for key, array in points.items() if array is not None}
        return values | ({"mask": run_lengths(self.patch.full("F"))} if self.patch else {})


@dataclass(frozen=True, kw_only=True)
class Result:
    """Where a result comes from: the file, camera or stream if there is one, and a video's frame, counted from 0."""

    source: str | None = field(default=None, compare=False)
    frame: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class DetectionResult(Result):
    """The objects in one image, best first."""

    detections: list[DetectedObject]

    def to_json(self) -> dict[str, Any]:
        """Returns the result as JSON values."""
        return {"detections": [each.to_json() for each in self.detections]}


class RankedClass(NamedTuple):
    """One class, with its probability."""

    class_index: int
    name: str
    score: float


@dataclass(frozen=True)
class ClassResult(Result):
    """The best classes, best first, and the probabilities of all."""

    top: list[RankedClass]
    probabilities: np.ndarray = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the result as JSON values."""
        return {"top": [{"class": index, "name": name, "score": round(score, 4)} for index, name, score in self.top]}


@dataclass(frozen=True)
class SemanticResult(Result):
    """A class index for each pixel of the image, and -1 where preprocessing cropped it away."""

    class_map: np.ndarray = field(repr=False)
    names: dict[int, str]  # of the classes that occur

    def to_json(self) -> dict[str, Any]:
        """Returns the result as JSON values, with a mask for each class."""
        masks = {index: run_lengths(self.class_map == index) for index in self.names}
        return {"classes": [{"class": index, "name": name, "mask": masks[index]} for index, name in self.names.items()]}


@dataclass(frozen=True)
class RestoreResult(Result):
    """The restored image, as height x width x 3 uint8 RGB at the output's scale."""

    image: np.ndarray = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the image's size as JSON values."""
        return {"width": self.image.shape[1], "height": self.image.shape[0]}


@dataclass(frozen=True)
class EmbeddingResult(Result):
    """The embedding, of length 1."""

    vector: np.ndarray = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the result as JSON values."""
        return {"embedding": _listed(self.vector, 6)}


@dataclass(frozen=True)
class TextResult(Result):
    """The text of a line or a recording, and the mean probability of its characters."""

    text: str
    score: float

    def to_json(self) -> dict[str, Any]:
        """Returns the result as JSON values."""
        return {"text": self.text, "score": round(self.score, 4)}


@dataclass(frozen=True)
class RawResult(Result):
    """The outputs of a model that has no task, with the batch axis."""

    outputs: Arrays = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the outputs' shapes as JSON values."""
        return {"outputs": {name: list(array.shape) for name, array in self.outputs.items()}}


Prediction = DetectionResult | ClassResult | SemanticResult | RestoreResult | EmbeddingResult | TextResult | RawResult


def result_of(task: Task, reading: Reading, wanted: DetectionFilter) -> Prediction:
    """Returns the typed result for one sample, from the prediction that the gate would score."""
    prediction, geometry = reading.prediction, reading.sample.geometry
    if isinstance(task, Detect):
        return detections_of(task, prediction[0], reading.sample, wanted)
    if isinstance(task, Classify):
        probabilities = np.exp(prediction[0])
        best = np.argsort(-prediction[0], kind="stable")[:TOP_CLASSES].tolist()
        return ClassResult(
            [RankedClass(at, task.class_name(at), float(probabilities[at])) for at in best], probabilities
        )
    if isinstance(task, Semantic) and geometry:
        class_map = np.full(geometry.original_size[::-1], -1, np.int32)
        shown = class_map[shown_part(geometry, class_map.shape, of_input=False)]
        shown[:] = task.class_map(prediction, geometry, shown.shape)
        return SemanticResult(class_map, {index: task.class_name(index) for index in np.unique(shown).tolist()})
    if isinstance(task, Ctc):
        return TextResult(prediction[0].text, prediction[0].score)
    if isinstance(task, Restore):
        return RestoreResult(task.image(prediction, geometry))
    return EmbeddingResult(prediction.directions[0]) if isinstance(task, Embed) else RawResult(reading.outputs)


def run_lengths(mask: np.ndarray) -> dict[str, Any]:
    """Returns a mask in COCO's run-length encoding, without the COCO evaluator, which a device need not have."""
    pixels = mask.ravel(order="F")
    changes = np.flatnonzero(pixels[1:] != pixels[:-1]) + 1
    runs = np.diff(np.r_[0, changes, pixels.size])
    if pixels[0]:  # the first run is of the background
        runs = np.r_[0, runs]
    runs[3:] = runs[3:] - runs[1:-2]
    text = bytearray()
    for value in runs.tolist():  # five bits to a character, lowest first, and a sixth that says more follow
        while not -16 <= value < 16:
            text.append(ord("0") + 32 + (value & 31))
            value >>= 5
        text.append(ord("0") + (value & 31))
    return {"size": list(mask.shape), "counts": text.decode()}


def detections_of(task: Detect, frame: Frame, sample: Sample, wanted: DetectionFilter) -> DetectionResult:
    """Returns one image's objects."""
    floor = task.conf if wanted.conf is None else wanted.conf
    overlap = NMS_IOU if wanted.iou is None else wanted.iou
    rows, classes, scores = frame.detections(floor, overlap, wanted.max_det, wanted.classes)
    shape, boxes = task.shape, within_image(frame.boxes[rows], sample.geometry).tolist()
    more: list[dict[str, Any]] = [{}] * len(rows)
    if isinstance(shape, Masks):
        more = [{"patch": MaskPatch.of(frame, row, sample.geometry)} for row in rows]
    elif isinstance(shape, Keypoints):
        more = [{"keypoints": points} for points in shape.in_original(frame, rows, sample.geometry)]
    elif isinstance(shape, OrientedBoxes):
        more = [{"corners": points} for points in shape.outlines(frame, rows, sample.geometry)]
    found = []
    for index, score, box, extra in zip(classes.tolist(), scores.tolist(), boxes, more, strict=True):
        found.append(DetectedObject(index, task.class_name(index), score, tuple(box), **extra))
    return DetectionResult(found)


def _listed(values: Any, decimals: int) -> list[Any]:
    return np.asarray(values, np.float64).round(decimals).tolist()
