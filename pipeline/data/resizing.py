"""The ways to fit an image to the input's size. Sizes are (width, height)."""

import math

import cv2
import numpy as np
from PIL import Image

from pipeline.core.samples import Geometry
from pipeline.data.limits import MAX_INPUT_SIDE

Size = tuple[int, int]


def letterbox(
    image: np.ndarray, size: Size, pad: int, centred: bool = True, canvas: np.ndarray | None = None
) -> tuple[np.ndarray, Geometry]:
    """Resizes with the aspect ratio kept, and pads. Bilinear without antialiasing, as YOLO is trained."""
    original = image.shape[1], image.shape[0]
    ratio = min(size[0] / original[0], size[1] / original[1])
    width, height = max(1, round(original[0] * ratio)), max(1, round(original[1] * ratio))
    left, top = ((size[0] - width) // 2, (size[1] - height) // 2) if centred else (0, 0)
    if canvas is None:
        canvas = np.empty((size[1], size[0], 3), np.uint8)
    rows = canvas[top : top + height]
    canvas[:top] = canvas[top + height :] = rows[:, :left] = rows[:, left + width :] = pad
    if (width, height) == original:
        rows[:, left : left + width] = image
    else:
        # At an odd whole factor, as from 1080p to 640, each bilinear sample is one pixel, which is quicker to copy.
        factor = original[0] // width
        is_copy = factor % 2 == 1 and original == (factor * width, factor * height)
        method = cv2.INTER_NEAREST_EXACT if is_copy else cv2.INTER_LINEAR
        cv2.resize(image, (width, height), rows[:, left : left + width], interpolation=method)
    return canvas, Geometry(original, size, (width / original[0], height / original[1]), (left, top))


def centre_crop(image: np.ndarray, size: Size, fraction: float) -> tuple[np.ndarray, Geometry]:
    """Resizes until the input covers `fraction` of the tighter side, and crops the centre, as torchvision does."""
    original = image.shape[1], image.shape[0]
    ratio = max(int(size[0] / fraction) / original[0], int(size[1] / fraction) / original[1])
    width, height = (int(side * ratio + 1e-6) for side in original)
    left, top = round((width - size[0]) / 2), round((height - size[1]) / 2)
    gain = width / original[0], height / original[1]
    # Only the crop is resized: resizing the whole of a very thin image would take too much memory.
    kept = left / gain[0], top / gain[1], (left + size[0]) / gain[0], (top + size[1]) / gain[1]
    box = kept[0], kept[1], min(kept[2], original[0]), min(kept[3], original[1])
    return _antialiased(image, size, box), Geometry(original, size, gain, (-left, -top))


def stretch(image: np.ndarray, size: Size) -> tuple[np.ndarray, Geometry]:
    """Resizes to `size` with antialiasing, without keeping the aspect ratio."""
    original = image.shape[1], image.shape[0]
    gain = size[0] / original[0], size[1] / original[1]
    return _antialiased(image, size, (0, 0, *original)), Geometry(original, size, gain, (0, 0))


def without_resizing(image: np.ndarray, size: Size) -> tuple[np.ndarray, Geometry]:
    """Keeps the pixels as they are: crops the centre, or mirrors the edges to fill. A side of 0 is the image's own."""
    original = image.shape[1], image.shape[0]
    width, height = size[0] or original[0], size[1] or original[1]
    left, top = max(original[0] - width, 0) // 2, max(original[1] - height, 0) // 2
    kept = image[top : top + height, left : left + width]
    filled = cv2.copyMakeBorder(kept, 0, height - kept.shape[0], 0, width - kept.shape[1], cv2.BORDER_REFLECT)
    return filled, Geometry(original, (width, height), (1, 1), (-left, -top))


def text_line(image: np.ndarray, size: Size, pad: int) -> tuple[np.ndarray, Geometry]:
    """Resizes to the height, and pads on the right, as PaddleOCR does. A longer line than `size` is squeezed into it.

    A width of 0 is the line's own, and at least a square's.
    """
    original, height = (image.shape[1], image.shape[0]), size[1]
    width = min(math.ceil(original[0] * height / original[1]), size[0] or MAX_INPUT_SIDE)
    canvas = np.full((height, size[0] or max(width, height), 3), pad, np.uint8)
    canvas[:, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return canvas, Geometry(original, (canvas.shape[1], height), (width / original[0], height / original[1]), (0, 0))


def to_gray(image: np.ndarray) -> np.ndarray:
    """Converts RGB to height x width x 1."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]


def channels_first(image: np.ndarray) -> np.ndarray:
    """Transposes HWC to CHW. OpenCV's split is over twice as fast as NumPy's transposing copy."""
    planes = np.empty((image.shape[2], *image.shape[:2]), image.dtype)
    cv2.split(np.ascontiguousarray(image), list(planes))
    return planes


def _antialiased(image: np.ndarray, size: Size, box: tuple[float, float, float, float]) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR, box))
