"""Box arithmetic, along the last axis.

A box is x1, y1, x2, y2. An oriented box is centre x, centre y, width, height and radians, and OpenCV clips it.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from pipeline.core.samples import Geometry

NMS_IOU = 0.7  # Ultralytics' default
LOWEST_IOU = 0.5  # COCO's, for a match
CANDIDATES_PER_BOX = 4  # NMS starts with this many candidates for each box wanted; chosen, and affects speed only
UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def sizes(boxes: np.ndarray) -> np.ndarray:
    """Returns widths and heights, at least 0."""
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Converts corners to COCO's x, y, width, height."""
    return np.concatenate([boxes[..., :2], sizes(boxes)], axis=-1)


def from_xywh(boxes: np.ndarray) -> np.ndarray:
    """Converts COCO's x, y, width, height to corners."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def shared_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the area of the boxes' intersection, with broadcasting."""
    near, far = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    sides = np.maximum(far - near, 0)
    return sides[..., 0] * sides[..., 1]


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the IoU of boxes, with broadcasting. Equal boxes give 1, even empty ones."""
    shared = shared_area(first, second)
    union = sizes(first).prod(axis=-1) + sizes(second).prod(axis=-1) - shared
    return np.where((first == second).all(axis=-1), 1.0, shared / np.maximum(union, 1e-12))


def to_original(points: np.ndarray, geometry: Geometry | None) -> np.ndarray:
    """Maps x, y pairs along the last axis from input pixels to the original image's."""
    if geometry is None:
        return points.astype(np.float64)
    pairs = points.shape[-1] // 2
    return (points - np.array(geometry.offset * pairs)) / np.array(geometry.gain * pairs)


def within_image(boxes: np.ndarray, geometry: Geometry | None) -> np.ndarray:
    """Maps boxes from input pixels to the original image, and clips them to it."""
    boxes = to_original(boxes, geometry)
    return boxes if geometry is None else np.minimum(np.maximum(boxes, 0), geometry.original_size * 2)


def nms(boxes: np.ndarray, classes: np.ndarray, limit: int, overlap: float = NMS_IOU) -> np.ndarray:
    """Runs per-class NMS on boxes sorted best first, and returns the indices of at most `limit` kept boxes."""
    if not len(boxes):
        return np.zeros(0, int)
    # OpenCV keeps classes apart by an offset, which assumes that no coordinate is negative.
    rectangles = to_xywh(boxes.astype(np.float64) - boxes.min())
    count = CANDIDATES_PER_BOX * limit
    while True:  # no box affects a better one, so a prefix that keeps enough boxes keeps the right ones
        head = rectangles[:count]
        ranks = np.arange(len(head), 0, -1, dtype=np.float32)
        kept = cv2.dnn.NMSBoxesBatched(head, ranks, classes[:count].astype(np.int32, copy=False), 0, overlap)  # type: ignore[arg-type]
        if len(kept) >= limit or count >= len(boxes):
            return np.asarray(kept, int).reshape(-1)[:limit]
        count *= 2


def corner_points(boxes: np.ndarray) -> np.ndarray:
    """Returns the four corners of each box, as [..., 4, 2]."""
    along, across = np.moveaxis(UNIT_SQUARE * boxes[..., None, 2:4], -1, 0)
    cos, sin = np.cos(boxes[..., 4:5]), np.sin(boxes[..., 4:5])
    return boxes[..., None, :2] + np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1)


def upright_around(boxes: np.ndarray) -> np.ndarray:
    """Returns the smallest upright box around each, as x1, y1, x2, y2."""
    points = corner_points(boxes)
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def around_points(points: np.ndarray) -> np.ndarray:
    """Returns the smallest oriented box around a polygon's points."""
    centre, size, degrees = cv2.minAreaRect(np.asarray(points, np.float32).reshape(-1, 2))
    return np.array([*centre, *size, np.radians(degrees)])


def oriented_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the IoU of the boxes' polygons, with broadcasting. Equal boxes give 1, even empty ones."""
    are_near = iou(upright_around(first), upright_around(second)) > 0
    first, second = np.broadcast_arrays(first, second)
    are_equal = (first == second).all(axis=-1)
    overlaps = are_equal.astype(np.float64)
    wanted = are_near & ~are_equal
    overlaps[wanted] = [_pair_iou(*pair) for pair in zip(first[wanted].tolist(), second[wanted].tolist(), strict=True)]
    return overlaps


def oriented_nms(boxes: np.ndarray, classes: np.ndarray, limit: int, overlap: float) -> np.ndarray:
    """Runs per-class NMS on boxes sorted best first, and returns the indices of at most `limit` kept boxes."""
    kept: list[int] = []
    for index in np.unique(classes):
        members = np.flatnonzero(classes == index)[: CANDIDATES_PER_BOX**2 * limit]
        rectangles = [_rectangle(box) for box in boxes[members].tolist()]
        ranks = np.arange(len(members), 0, -1, dtype=np.float32).tolist()
        kept += members[np.asarray(cv2.dnn.NMSBoxesRotated(rectangles, ranks, 0, overlap), int).ravel()].tolist()
    return np.array(sorted(kept)[:limit], int)


def _rectangle(box: Sequence[float], origin: Sequence[float] = (0, 0)) -> Any:
    return (box[0] - origin[0], box[1] - origin[1]), (max(box[2], 0), max(box[3], 0)), math.degrees(box[4])


def _pair_iou(first: Sequence[float], second: Sequence[float]) -> float:
    # Near the origin, float32 keeps the corners of almost equal boxes apart.
    _, points = cv2.rotatedRectangleIntersection(_rectangle(first, first), _rectangle(second, first))
    shared = 0.0 if points is None else cv2.contourArea(cv2.convexHull(points))
    return min(shared / max(first[2] * first[3] + second[2] * second[3] - shared, 1e-12), 1.0)
