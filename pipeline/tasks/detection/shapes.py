"""What a detector says of an object's extent: a box, a mask or keypoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import cv2
import numpy as np

from pipeline.core.samples import Geometry, Instance, Sample
from pipeline.tasks.detection.boxes import (
    LOWEST_IOU,
    around_points,
    corner_points,
    from_xywh,
    iou,
    oriented_iou,
    shared_area,
    sizes,
    to_original,
    to_xywh,
    within_image,
)
from pipeline.tasks.detection.frames import MAX_DETECTIONS, Frame

# Published with the COCO keypoint task; here in thousandths.
COCO_SIGMAS = (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)
BODY_SHARE_OF_BOX = 0.53  # as the COCO evaluator assumes where it has no area


@dataclass(frozen=True)
class Boxes:
    """Boxes as the measured shape; the base class of masks and keypoints.

    mAP50-95 counts a match at ten IoUs from 0.5 up, so it falls about linearly to 0 at an error (1 - IoU) of 0.5.
    Detectors' mAP50-95 is commonly 0.7 of their mAP50 for boxes and 0.6 for masks and keypoints, which gives
    `typical_error`.
    """

    task: ClassVar[str] = "detect"
    metric: ClassVar[str] = "mAP"
    extras: ClassVar[str] = "extras"
    typical_error: ClassVar[float] = 0.15
    max_detections: ClassVar[int] = 100  # COCO's limit

    def change(self, reference: Frame, rows: np.ndarray, candidate: Frame, others: np.ndarray) -> np.ndarray:
        """Returns 1 - overlap between the two models' shapes, pair by pair."""
        return 1 - iou(reference.boxes[rows], candidate.boxes[others])

    def added_error(self, change: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Returns the extra error against the ground truth. `change` adds to float's `own` error in quadrature."""
        return np.hypot(own, change) - own

    def quality(self, change: np.ndarray, anchor_spread: np.ndarray) -> np.ndarray:
        """Returns the share of an object's AP that survives the change. `anchor_spread` adds to float's error."""
        own = np.hypot(self.typical_error, anchor_spread.astype(np.float64))
        added = self.added_error(change.astype(np.float64), own)
        return np.clip(1 - added / (0.5 - self.typical_error), 0, 1)

    def comparable(self, frame: Frame, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Returns the extras in a form whose SQNR is meaningful."""
        return frame.extras[rows]

    def is_crowd(self, label: Instance) -> bool:
        """Returns whether any number of detections may match the label. One that lacks this shape counts as such."""
        return label.crowd

    def is_ignored(self, label: Instance) -> bool:
        """Returns whether a detection that matches the label is neither right nor wrong."""
        return self.is_crowd(label)

    def label_overlaps(self, frame: Frame, rows: np.ndarray, labels: Sequence[Instance], sample: Sample) -> np.ndarray:
        """Returns COCO's overlap of each row with each label, in the original image, as [rows, labels]."""
        from faster_coco_eval import mask  # a device that only serves does not have it

        boxes = to_xywh(within_image(frame.boxes[rows], sample.geometry))
        labelled = np.array([label.box for label in labels], np.float64)
        return np.asarray(mask.iou(boxes, labelled, list(map(self.is_crowd, labels))))


@dataclass(frozen=True)
class Masks(Boxes):
    """Instance masks, made from coefficients and prototypes."""

    task = "segment"
    metric = "mask mAP"
    extras = "mask coefficients"
    typical_error = 0.2

    def change(self, reference: Frame, rows: np.ndarray, candidate: Frame, others: np.ndarray) -> np.ndarray:
        """Returns 1 - soft IoU on the prototypes' grid: a hard mask of a few cells would change in jumps."""
        changes = np.zeros(len(rows))
        for index, (row, other) in enumerate(zip(rows, others, strict=True)):
            window = _window(reference, row)
            first = np.tanh(_logits(reference, row, window) / 2) + 1
            second = np.tanh(_logits(candidate, other, window) / 2) + 1
            changes[index] = np.abs(first - second).sum() / max(np.maximum(first, second).sum(), 1)
        return changes

    def is_crowd(self, label: Instance) -> bool:
        return label.crowd or not label.segmentation

    def label_overlaps(self, frame: Frame, rows: np.ndarray, labels: Sequence[Instance], sample: Sample) -> np.ndarray:
        """Returns mask IoU. It is left 0 for a row whose box shows that it can match no label."""
        from faster_coco_eval import mask

        width, height = sample.geometry.original_size if sample.geometry else frame.input_size
        labelled = [mask.segmToRle(_outline(label), width, height) for label in labels]
        crowd = list(map(self.is_crowd, labels))
        # Drawing a mask is slow. It lies within its box, to a pixel.
        boxes = within_image(frame.boxes[rows], sample.geometry) + np.array([-1, -1, 1, 1])
        most_shared = shared_area(boxes[:, None], from_xywh(mask.toBbox(labelled)))
        needed = np.where(crowd, 0, LOWEST_IOU * mask.area(labelled))
        overlaps = np.zeros((len(rows), len(labels)))
        for at in np.flatnonzero((most_shared > needed).any(axis=1)):
            pixels = MaskPatch.of(frame, rows[at], sample.geometry).full("F")
            overlaps[at] = mask.iou([mask.encode(pixels.view(np.uint8))], labelled, crowd)[0]
        return overlaps


@dataclass(frozen=True)
class OrientedBoxes(Boxes):
    """Oriented boxes, compared by the overlap of their polygons."""

    task = "obb"
    metric = "rotated mAP"
    max_detections = MAX_DETECTIONS  # aerial images hold far more than COCO's 100 of a class

    def change(self, reference: Frame, rows: np.ndarray, candidate: Frame, others: np.ndarray) -> np.ndarray:
        return 1 - reference.overlaps(rows, candidate, others)

    def is_crowd(self, label: Instance) -> bool:
        return label.crowd or not isinstance(label.segmentation, list)

    def label_overlaps(self, frame: Frame, rows: np.ndarray, labels: Sequence[Instance], sample: Sample) -> np.ndarray:
        found = np.array(list(map(around_points, self.outlines(frame, rows, sample.geometry))))
        return oriented_iou(found[:, None], np.array(list(map(_oriented_box, labels))))

    def outlines(self, frame: Frame, rows: np.ndarray, geometry: Geometry | None) -> np.ndarray:
        """Returns the four corners of each box in the original image."""
        assert frame.oriented is not None
        return to_original(corner_points(frame.oriented[rows]), geometry)


@dataclass(frozen=True)
class Keypoints(Boxes):
    """Keypoints, compared by object keypoint similarity (OKS)."""

    points: int
    dimensions: int  # 3 with a visibility

    task = "pose"
    metric = "keypoint mAP"
    extras = "keypoints"
    typical_error = 0.2
    max_detections = 20  # COCO's limit for keypoints

    @property
    def sigmas(self) -> np.ndarray:
        """The OKS sigmas: COCO's for 17 points, and otherwise 1 / their number."""
        if self.points == len(COCO_SIGMAS):
            return np.array(COCO_SIGMAS) / 1000
        return np.full(self.points, 1 / self.points)

    def change(self, reference: Frame, rows: np.ndarray, candidate: Frame, others: np.ndarray) -> np.ndarray:
        """Returns 1 - OKS, weighted by the float model's visibilities."""
        first, second = self._points(reference, rows), self._points(candidate, others)
        areas = np.maximum(BODY_SHARE_OF_BOX * sizes(reference.boxes[rows]).prod(axis=1, keepdims=True), 1)
        errors = -np.expm1(-np.square(first - second)[..., :2].sum(axis=2) / (8 * self.sigmas**2 * areas))
        seen = np.clip(first[..., 2], 1e-6, 1) if self.dimensions == 3 else np.ones_like(errors)
        return (errors * seen).sum(axis=1) / seen.sum(axis=1)

    def added_error(self, change: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Returns the extra error. 1 - OKS is a squared distance, so independent errors multiply the OKS."""
        return (1 - own) * change

    def comparable(self, frame: Frame, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return self._points(frame, rows)[..., :2] - origins[:, None]

    def visibility(self, frame: Frame, rows: np.ndarray) -> np.ndarray:
        """Returns the visibility of each keypoint in these rows."""
        return self._points(frame, rows)[..., 2:]

    def is_ignored(self, label: Instance) -> bool:
        return label.crowd or not any(seen > 0 for seen in (label.keypoints or ())[2::3])

    def label_overlaps(self, frame: Frame, rows: np.ndarray, labels: Sequence[Instance], sample: Sample) -> np.ndarray:
        found = self.in_original(frame, rows, sample.geometry)[..., :2]
        return np.column_stack([self._similarity(found, label) for label in labels])

    def _similarity(self, found: np.ndarray, label: Instance) -> np.ndarray:
        """Returns COCO's OKS. For a label without keypoints, it measures from a box three times the size."""
        points = np.reshape(label.keypoints or [0.0] * 3 * self.points, (-1, 3))
        is_labelled = points[:, 2] > 0
        if is_labelled.any():
            offsets = found - points[:, :2]
        else:
            corner, size = np.reshape(label.box, (2, 2))
            offsets = found - found.clip(corner - size, corner + 2 * size)
            is_labelled[:] = True
        errors = np.square(offsets).sum(axis=2) / np.square(2 * self.sigmas) / (label.area + np.spacing(1)) / 2
        return np.exp(-errors[:, is_labelled]).mean(axis=1)

    def in_original(self, frame: Frame, rows: np.ndarray, geometry: Geometry | None) -> np.ndarray:
        """Returns [rows, points, 3]: x and y in the original image, and the visibility, which is 1 if there is none."""
        points = to_original(self._points(frame, rows)[..., :2], geometry)
        seen = self.visibility(frame, rows) if self.dimensions == 3 else np.ones_like(points[..., :1])
        return np.concatenate([points, seen], axis=2)

    def _points(self, frame: Frame, rows: np.ndarray) -> np.ndarray:
        return frame.extras[rows].reshape(len(rows), self.points, self.dimensions).astype(np.float64)


def _outline(label: Instance) -> Any:
    """Returns the label's polygons or run lengths, or else its box as a polygon."""
    if label.segmentation:
        return label.segmentation
    x, y, width, height = label.box
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def _oriented_box(label: Instance) -> np.ndarray:
    if isinstance(label.segmentation, list):
        return around_points(np.concatenate(label.segmentation))
    x, y, width, height = label.box
    return np.array([x + width / 2, y + height / 2, width, height, 0])


def _cells_per_pixel(frame: Frame) -> np.ndarray:
    assert frame.prototypes is not None
    return np.array(frame.prototypes.shape[:0:-1]) / frame.input_size


def _window(frame: Frame, row: int, margin: int = 0) -> tuple[slice, slice]:
    """Returns the slices of the prototype grid under a box."""
    assert frame.prototypes is not None
    spans = []
    for axis, cells in enumerate(frame.prototypes.shape[:0:-1]):
        scale = cells / frame.input_size[axis]
        near, far = float(frame.boxes[row, axis]) * scale, float(frame.boxes[row, axis + 2]) * scale
        start = min(max(math.floor(near) - margin, 0), cells - 1)
        spans.append(slice(start, min(max(math.ceil(far) + margin, start + 1), cells)))
    return spans[1], spans[0]


def _logits(frame: Frame, row: int, window: tuple[slice, slice]) -> np.ndarray:
    assert frame.prototypes is not None
    return np.einsum("c,cyx->yx", frame.extras[row], frame.prototypes[:, window[0], window[1]])


@dataclass(frozen=True)
class MaskPatch:
    """One object's mask as the logits under its box, which are small enough to keep."""

    logits: np.ndarray
    first_cell: tuple[int, int]  # of the prototypes' grid, as x and y
    cells_per_pixel: np.ndarray
    box: np.ndarray  # in input pixels
    geometry: Geometry

    @classmethod
    def of(cls, frame: Frame, row: int, geometry: Geometry | None) -> "MaskPatch":
        """Returns the mask of one row."""
        geometry = geometry or Geometry(frame.input_size, frame.input_size, (1, 1), (0, 0))
        window = _window(frame, row, margin=1)
        logits = _logits(frame, row, window).astype(np.float32, copy=False)
        return cls(logits, (window[1].start, window[0].start), _cells_per_pixel(frame), frame.boxes[row], geometry)

    def full(self, order: Literal["C", "F"] = "C") -> np.ndarray:
        """Returns the mask in the original image: the logits resampled bilinearly inside the box, thresholded at 0."""
        geometry, cells = self.geometry, self.cells_per_pixel
        mask = np.zeros(geometry.original_size[::-1], bool, order)
        left, top, right, bottom = np.ceil(within_image(self.box, geometry) - 0.5).astype(int).tolist()
        if right > left and bottom > top:
            step = cells * geometry.gain
            first = (np.array([left, top]) + 0.5) * step + cells * geometry.offset - 0.5
            to_cells = np.column_stack([np.diag(step), first - self.first_cell])
            logits = cv2.warpAffine(
                self.logits,
                to_cells,
                (right - left, bottom - top),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            mask[top:bottom, left:right] = logits > 0
        return mask
