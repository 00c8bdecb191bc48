"""Recognizing the tasks that read one output: a map, a sequence of characters, class scores or a vector."""

import math
from typing import Literal

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.operators import MATRIX_OPS, PROBABILITY_OPS, SOFTMAX_OPS, UNIT_LENGTH_OPS
from pipeline.data.images import looks_like_a_mask
from pipeline.data.model.charset import Charset, charset_of, lists_its_characters
from pipeline.tasks.classify import Classify
from pipeline.tasks.ctc import Axes, Ctc
from pipeline.tasks.detection.layouts.values import are_probabilities
from pipeline.tasks.embed import Embed
from pipeline.tasks.images import image_of, input_size, planes_of
from pipeline.tasks.recognition.clues import EMBEDDING_NAME, Clues, last_operator
from pipeline.tasks.restore import Restore, in_unit_range, resized_planes
from pipeline.tasks.semantic import Semantic
from pipeline.tasks.task import Task

USUAL_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))
MIN_CORRELATION = 0.7  # a chosen bound: a restored image follows its input this closely, even under heavy noise
FEWEST_PIXELS = 4  # on a side; chosen to tell a map from a pooled vector
Ranges = tuple[tuple[float, float], ...]


def as_map_or_vector(clues: Clues) -> Task | None:
    """Returns the task `semantic`, `restore`, `embed` or `classify`, if the clues suggest one."""
    return _as_dense_map(clues) or _as_embedder(clues) or _as_classifier(clues)


def _as_dense_map(clues: Clues) -> Task | None:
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
    """Returns the task for the output that follows the input most closely, and their correlation."""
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
        nearest = _nearest_range(output, wanted, own)
        is_bgr = preprocessing is not None and preprocessing.channel_order == "bgr"
        first, second = output - output.mean(), wanted - wanted.mean()
        correlation = (first * second).sum() / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)
        found.append((Restore(output=name, input_range=own, output_range=nearest, bgr=is_bgr), float(correlation)))
    return max(found, key=lambda each: each[1], default=(None, 0.0))


def _nearest_range(output: np.ndarray, wanted: np.ndarray, of_input: Ranges) -> Ranges:
    """Returns the values of black and white under which the output is most like `wanted`, which is in 0..1."""
    ranges = [of_input, *((each,) for each in USUAL_RANGES)]
    return min(ranges, key=lambda each: np.abs(in_unit_range(output, each) - wanted).mean())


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
    channel_axis = 3 if channels_last else 1
    width = 1 if array.ndim == 3 else array.shape[channel_axis]
    if width == 1 and (array.dtype.kind != "f" or ending == "ArgMax"):
        return Semantic(output=name, scale="classes", channels_last=channels_last, ignore_index=ignored)
    sums_to_one = width == 1 or _sums_to_one(array, channel_axis)
    are_shares = ending in PROBABILITY_OPS or (are_probabilities(array) and sums_to_one and ending != "Conv")
    return Semantic(
        output=name, scale=_scale(are_shares), width=width, channels_last=channels_last, ignore_index=ignored
    )


def _is_map(shape: tuple[int, ...]) -> bool:
    return sorted(shape[1:])[-2] >= FEWEST_PIXELS


def _has_channels_last(shape: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Returns whether the two axes after the batch have the input's proportions, more than the last two do."""
    first = abs(math.log(shape[1] * size[0] / (shape[2] * size[1])))
    last = abs(math.log(shape[2] * size[0] / (shape[3] * size[1])))
    return first < last


def _as_embedder(clues: Clues) -> Embed | None:
    if clues.declared not in (None, "embed"):
        return None
    floats = [name for name, array in clues.outputs.items() if array.dtype.kind == "f" and array.size > 1]
    names = [name for name in floats if _is_embedding(clues, name)]
    if clues.declared:
        names = names or floats
    elif clues.sample.class_index is not None and set(_vectors(clues)) - set(names):  # the labels are for its logits
        return None
    if not names:
        return None
    name = min(names, key=lambda name: clues.outputs[name].ndim)
    masks = (spec.name for spec in clues.model.inputs if "mask" in spec.name.lower() and len(spec.shape or ()) == 2)
    return Embed(output=name, tokens=clues.outputs[name].ndim == 3, mask=next(masks, None))


def _is_embedding(clues: Clues, name: str) -> bool:
    array = clues.outputs[name]
    if array.ndim in (2, 3) and EMBEDDING_NAME.search(name):
        return True
    has_unit_length = array.ndim == 2 and np.allclose(np.linalg.norm(array, axis=1), 1, atol=1e-3)
    return bool(has_unit_length and (array < 0).any() and last_operator(clues.model, name) in UNIT_LENGTH_OPS)


def _as_classifier(clues: Clues) -> Classify | None:
    if clues.declared not in (None, "classify"):
        return None
    is_told = clues.declared == "classify" or clues.sample.class_index is not None
    names = _vectors(clues)
    if is_told and not names:
        names = _vectors(clues, least_width=1)
    if not names:
        return None
    given = clues.source.class_names if clues.source else None
    count = len(given or clues.model_names)
    name = min(names, key=lambda name: clues.outputs[name].shape[1] != count)
    if not is_told and not _looks_like_a_classifier(clues, name):
        return None
    values = clues.outputs[name].reshape(len(clues.outputs[name]), -1)
    normalized = values.shape[1] > 1 and values.min() >= 0 and _sums_to_one(values, 1)
    last = last_operator(clues.model, name)
    are_shares = last in PROBABILITY_OPS or (normalized and last not in MATRIX_OPS)
    return Classify(output=name, width=values.shape[1], scale=_scale(are_shares))


def _looks_like_a_classifier(clues: Clues, name: str) -> bool:
    if len(clues.model.outputs) > 1:  # nothing says which one holds the answer
        return False
    last = last_operator(clues.model, name)
    if len(clues.model_names) == clues.outputs[name].shape[1] or last in SOFTMAX_OPS:
        return True
    return (clues.images or clues.sample.text is not None) and last in (*MATRIX_OPS, "Add")


def _vectors(clues: Clues, least_width: int = 2) -> list[str]:
    """Returns the float outputs of shape [N, K], perhaps with trailing axes of 1."""
    names = []
    for name, array in clues.outputs.items():
        is_a_row = array.ndim > 1 and array.shape[1] >= least_width and set(array.shape[2:]) <= {1}
        if is_a_row and array.dtype.kind == "f" and array.size:
            names.append(name)
    return names


def _sums_to_one(scores: np.ndarray, axis: int) -> bool:
    return np.allclose(scores.sum(axis=axis), 1, atol=1e-2)


def _scale(are_probabilities: bool) -> Literal["logits", "probabilities"]:
    return "probabilities" if are_probabilities else "logits"


def as_ctc(clues: Clues) -> Ctc | None:
    """Returns the task, if it is named, or if --charset or the metadata lists the characters."""
    hints, model = clues.hints, clues.model
    is_asked = hints.task == "ctc" or hints.charset is not None
    if hints.task not in (None, "ctc") or not (is_asked or lists_its_characters(model)):
        return None
    charset = charset_of(model, hints.charset)
    if charset is None:
        raise InputError(
            f"--task ctc needs the characters of {model.label}. Give --charset FILE: its dictionary, with one "
            "character a line, or its vocab.json."
        )
    for name, array in clues.outputs.items():
        if array.ndim == 3 and array.dtype.kind == "f" and (task := _ctc_of(clues, name, charset)):
            return task
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in clues.outputs.items())
    raise InputError(
        f"The {len(charset.entries):,} entries of {charset.origin} fit no output of {model.label}, which gives "
        f"{shapes}. CTC needs [N, steps, classes], with a class for each entry and the blank. Give the model's own "
        "list as --charset, or use --task raw."
    )


def _ctc_of(clues: Clues, name: str, charset: Charset) -> Ctc | None:
    array = clues.outputs[name]
    axes = _axes(clues, name, charset)
    if axes is None:
        return None
    scores = np.moveaxis(array, axes.index("C"), -1)
    # Most frames are blank, so the scores show at which end the blank is.
    tokens = charset.tokens(scores.shape[-1], blank_last=bool(scores[..., -1].mean() > scores[..., 0].mean()))
    assert tokens is not None
    sums_to_one = scores.min(initial=0) >= 0 and _sums_to_one(scores, -1)
    are_shares = sums_to_one or last_operator(clues.model, name) == "Softmax"
    takes_images = image_of(clues.feed) is not None or any(len(spec.shape or ()) == 4 for spec in clues.model.inputs)
    return Ctc(output=name, scale=_scale(are_shares), tokens=tokens, speech=not takes_images, axes=axes)


def _axes(clues: Clues, name: str, charset: Charset) -> Axes | None:
    """An axis that the model leaves open is time, even where one sample's length fits the characters."""
    shape = clues.outputs[name].shape
    declared = next(spec.shape for spec in clues.model.outputs if spec.name == name) or ()
    declared = (None, None, None, *declared)[-3:]  # it may lack the batch axis
    fitting = [axis for axis in (2, 1) if charset.tokens(shape[axis])]
    if not fitting:
        return None
    if max(fitting, key=lambda axis: isinstance(declared[axis], int)) == 1:
        return "NCT"
    rows = next((len(array) for array in clues.feed.values() if array.ndim > 1), 1)
    return "TNC" if shape[1] == rows != shape[0] else "NTC"
