"""The image among a feed's inputs, the part of the original that it shows, and how a prediction is drawn on it."""

import colorsys

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Geometry, Sample

CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB, RGBA
THUMBNAIL_SIDE = 480  # pixels; chosen to keep a report small
GOLDEN_RATIO = 0.618  # hues this far apart never come near each other again soon


def image_of(feed: Arrays) -> np.ndarray | None:
    """Returns the feed's image input as [rows, channels, height, width], or None if it has none."""
    array = max((array for array in feed.values() if array.ndim == 4), key=np.size, default=None)
    if array is not None and is_channels_last(array.shape):
        return array.transpose(0, 3, 1, 2)
    return array


def planes_of(output: np.ndarray) -> np.ndarray | None:
    """Returns an output as [rows, channels, height, width]. One of three axes is grey."""
    return image_of({"": output[:, None] if output.ndim == 3 else output})


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Returns whether an image tensor is NHWC."""
    return shape[3] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS


def sides_of(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the width and height of an image tensor of this shape."""
    return (shape[2], shape[1]) if is_channels_last(shape) else (shape[3], shape[2])


def input_size(feed: Arrays) -> tuple[int, int]:
    """Returns the width and height of the image input."""
    image = image_of(feed)
    return (1, 1) if image is None else (image.shape[3], image.shape[2])


def shown_part(geometry: Geometry | None, shape: tuple[int, ...], of_input: bool) -> tuple[slice, slice]:
    """Returns the rows and columns that show what the input and the original share, without padding or cropped edges.

    `shape` is the height and width of a map, at any scale, over the input or else over the original.
    """
    if geometry is None:
        return slice(0, shape[0]), slice(0, shape[1])
    near = np.maximum(geometry.offset, 0)
    far = np.minimum(np.multiply(geometry.original_size, geometry.gain) + geometry.offset, geometry.input_size)
    corners = np.array([near, far])
    if of_input:
        shares = corners / geometry.input_size
    else:
        shares = (corners - geometry.offset) / geometry.gain / geometry.original_size
    (left, top), (right, bottom) = np.rint(shares * shape[1::-1]).astype(int).tolist()
    return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))


def check_proportions(shape: tuple[int, ...], sample: Sample) -> None:
    """Raises InputError unless a mask or a target, of this height and width, can cover the sample's image."""
    if sample.geometry is None:
        return
    width, height = sample.geometry.original_size
    if abs(shape[1] * height - shape[0] * width) > max(shape[0] + shape[1], width + height):  # a pixel's rounding
        raise InputError(
            f"{sample.target} is {shape[1]}x{shape[0]}, but its image {sample.name} is {width}x{height}. "
            "Pair each image with a file of its proportions."
        )


def class_colours(classes: np.ndarray) -> np.ndarray:
    """Returns an RGB colour for each class index, along a new last axis."""
    hues = (0.6 + np.arange(classes.max(initial=0) + 1) * GOLDEN_RATIO) % 1
    table = [colorsys.hsv_to_rgb(hue, 0.65, 1) for hue in hues.tolist()]
    return np.rint(255 * np.array(table)).astype(np.uint8)[classes]


def thumbnail_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the height and width at which a picture of this shape is shown."""
    scale = min(THUMBNAIL_SIDE / max(shape[:2]), 1)
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
