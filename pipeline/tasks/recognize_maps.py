"""Recognizing the tasks whose output is a map over the image: `semantic` and `restore`."""

import math
from typing import Literal

import numpy as np

from pipeline.core.graph.operators import PROBABILITY_OPS
from pipeline.data.masks import looks_like_a_mask
from pipeline.tasks.clues import Clues, last_operator
from pipeline.tasks.detection.layouts.value_tests import are_probabilities
from pipeline.tasks.image_input import image_of, input_size, planes_of
from pipeline.tasks.restore import Restore, in_unit_range, resized_planes
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

USUAL_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))
MIN_CORRELATION = 0.7  # a chosen bound: a restored image follows its input this closely, even under heavy noise
FEWEST_PIXELS = 4  # on a side; chosen to tell a map from a pooled vector


def as_dense_map(clues: Clues) -> Task | None:
    """Returns the task, if it is named, if there are targets, or if the graph or the values leave no doubt."""
    if clues.declared not in (None, "semantic", "restore"):
        return None
    is_asked = clues.declared is not None or clues.sample.target is not None
    if clues.declared != "semantic" and (is_asked or (clues.images and len(clues.outputs) == 1)):
        task, correlation = _restorer(clues)
        if task and (clues.declared or correlation > MIN_CORRELATION) and not _is_told_otherwise(clues, task):
            return task
    if clues.declared == "restore":
        return None
    segmenter = _segmenter(clues)
    if segmenter is None or is_asked:
        return segmenter
    ending = last_operator(clues.model, segmenter.output)
    is_certain = ending == "ArgMax" or (ending == "Softmax" and segmenter.width != 1)
    return segmenter if clues.images and len(clues.outputs) == 1 and is_certain else None


def _is_told_otherwise(clues: Clues, task: Restore) -> bool:
    """Returns whether the target is a mask, or the output a probability. A mask may follow the input too."""
    target = clues.sample.target
    if clues.declared:
        return False
    if target is None:
        return last_operator(clues.model, task.output) in PROBABILITY_OPS
    return looks_like_a_mask(target)


def _restorer(clues: Clues) -> tuple[Restore | None, float]:
    """Returns the reading of the output that follows the input most closely, and their correlation."""
    image = image_of(clues.feed)
    found: list[tuple[Restore | None, float]] = []
    for name, array in clues.outputs.items():
        output = planes_of(array)
        if image is None or output is None or array.dtype.kind != "f" or output.shape[:2] != image.shape[:2]:
            continue
        if array.ndim == 3 and not clues.declared and output.shape[2:] != image.shape[2:]:
            continue  # a table
        preprocessing = getattr(clues.source, "preprocessing", None)
        own = preprocessing.value_range() if preprocessing else (_range_of(image),)
        wanted = resized_planes(in_unit_range(image, own), output.shape[2:])
        ranges = [own, *((each,) for each in USUAL_RANGES)]
        nearest = ranges[np.argmin([np.abs(in_unit_range(output, each) - wanted).mean() for each in ranges])]
        is_bgr = preprocessing is not None and preprocessing.channel_order == "bgr"
        first, second = output - output.mean(), wanted - wanted.mean()
        correlation = (first * second).sum() / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)
        found.append((Restore(output=name, input_range=own, output_range=nearest, bgr=is_bgr), float(correlation)))
    return max(found, key=lambda each: each[1], default=(None, 0.0))


def _range_of(image: np.ndarray) -> tuple[float, float]:
    """Returns the range that an array of pixels seems to use. Noise may take values somewhat beyond it."""
    if image.max() > 16:  # about the geometric mean of 1 and 255
        return USUAL_RANGES[1]
    return USUAL_RANGES[2] if (image < -0.3).mean() > 0.05 else USUAL_RANGES[0]


def _segmenter(clues: Clues) -> Semantic | None:
    maps = [name for name, array in clues.outputs.items() if array.ndim in (3, 4) and _is_map(array.shape)]
    if not maps:
        return None
    name, ignored = maps[0], clues.hints.ignore_index
    array, ending = clues.outputs[name], last_operator(clues.model, name)
    channels_last = array.ndim == 4 and _has_channels_last(array.shape, input_size(clues.feed))
    width = 1 if array.ndim == 3 else array.shape[3 if channels_last else 1]
    if width == 1 and (array.dtype.kind != "f" or ending == "ArgMax"):
        return Semantic(output=name, scale="classes", channels_last=channels_last, ignore_index=ignored)
    sums_to_one = width == 1 or np.allclose(array.sum(axis=3 if channels_last else 1), 1, atol=1e-2)
    are_shares = ending in PROBABILITY_OPS or (are_probabilities(array) and sums_to_one and ending != "Conv")
    scale: Literal["logits", "probabilities"] = "probabilities" if are_shares else "logits"
    return Semantic(output=name, scale=scale, width=width, channels_last=channels_last, ignore_index=ignored)


def _is_map(shape: tuple[int, ...]) -> bool:
    return sorted(shape[1:])[-2] >= FEWEST_PIXELS


def _has_channels_last(shape: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Returns whether the two axes after the batch have the input's proportions, more than the last two do."""
    first, last = (abs(math.log(height * size[0] / (width * size[1]))) for height, width in (shape[1:3], shape[2:]))
    return first < last
