"""Drawing a result on its image."""

import cv2
import numpy as np

from pipeline.core.wording import printable
from pipeline.serving.results import (
    ClassResult,
    DetectedObject,
    DetectionResult,
    Prediction,
    RestoreResult,
    SemanticResult,
)
from pipeline.tasks.detection.shapes import COCO_SIGMAS
from pipeline.tasks.images import class_colours

MASK_OPACITY = 0.45
LEAST_VISIBILITY = 0.5  # Ultralytics draws keypoints from here up
# COCO's 17 keypoints, joined as limbs.
SKELETON = (
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8), (7, 9), (8, 10)),
    *((0, 1), (0, 2), (1, 3), (2, 4)),
)


def drawn(rgb: np.ndarray, result: Prediction) -> np.ndarray:
    """Returns a copy of the image that shows the result, in RGB."""
    if isinstance(result, RestoreResult):
        return result.image
    canvas = rgb.copy()
    if isinstance(result, SemanticResult):
        known = result.class_map >= 0
        _tint(canvas, known, class_colours(result.class_map[known]))
    elif isinstance(result, ClassResult):
        line = 0
        for each in result.top[:3]:
            line = _label(canvas, f"{each.name} {each.score:.2f}", (0, line), _colour(each.class_index), above=False)
    elif isinstance(result, DetectionResult):
        for found in reversed(result.detections):  # the surest on top
            _draw_object(canvas, found)
    return canvas


def _draw_object(canvas: np.ndarray, found: DetectedObject) -> None:
    colour, width = _colour(found.class_index), max(2, round(3 * _scale(canvas)))
    left, top, right, bottom = map(round, found.xyxy)
    if (mask := found.mask) is not None:
        _tint(canvas, mask, np.array(colour))
    outline = [(left, top), (right, top), (right, bottom), (left, bottom)] if found.corners is None else found.corners
    cv2.polylines(canvas, [np.rint(outline).astype(np.int32)], True, colour, width, cv2.LINE_AA)
    if found.keypoints is not None:
        seen = {
            at: (round(x), round(y))
            for at, (x, y, chance) in enumerate(found.keypoints.tolist())
            if chance >= LEAST_VISIBILITY
        }
        for start, end in SKELETON if len(found.keypoints) == len(COCO_SIGMAS) else ():
            if start in seen and end in seen:
                cv2.line(canvas, seen[start], seen[end], (255, 255, 255), width - 1, cv2.LINE_AA)
        for point in seen.values():
            cv2.circle(canvas, point, width + 1, colour, cv2.FILLED, cv2.LINE_AA)
    _label(canvas, f"{found.name} {found.score:.2f}", (left, top), colour, above=True)


def _label(canvas: np.ndarray, text: str, corner: tuple[int, int], colour: list[int], above: bool) -> int:
    """Writes text on a coloured ground, above or below the corner. Returns the row of its lower edge."""
    text, font, scale = printable(text), cv2.FONT_HERSHEY_SIMPLEX, _scale(canvas)
    (width, height), below = cv2.getTextSize(text, font, scale, 1)
    left = max(min(corner[0], canvas.shape[1] - width), 0)
    line = max(corner[1], height + below) if above else corner[1] + height + below
    cv2.rectangle(canvas, (left, line - height - below), (left + width, line), colour, cv2.FILLED)
    cv2.putText(canvas, text, (left, line - below), font, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return line


def _tint(canvas: np.ndarray, mask: np.ndarray, colours: np.ndarray) -> None:
    canvas[mask] = (1 - MASK_OPACITY) * canvas[mask] + MASK_OPACITY * colours


def _colour(class_index: int) -> list[int]:
    return class_colours(np.array(class_index)).tolist()


def _scale(canvas: np.ndarray) -> float:
    return max(0.4, max(canvas.shape) / 1400)
