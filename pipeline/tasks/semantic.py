"""Semantic segmentation: mIoU with masks, and an estimate from the float model's probabilities without."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Geometry, Sample
from pipeline.data.images import read_mask
from pipeline.tasks.images import check_proportions, class_colours, shown_part, thumbnail_shape
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    MetricFunction,
    PredictionView,
    Task,
    TaskMetrics,
    against_float,
    as_expected,
    ratio,
    softmax,
    with_other_class,
)

USUAL_IGNORE_INDEX = 255  # Pascal VOC's and Cityscapes'
MOST_CLASSES = 1 << 12  # a chosen cap, so that garbage in a class map cannot size the tables
EDGE_BLUR = (3, 3)  # chosen: a class map has no probabilities, and its doubt lies within a pixel of its edges
OVERLAY_ALPHA = 150


class PixelCounts(NamedTuple):
    """One image's pixels of each class."""

    right: np.ndarray
    predicted: np.ndarray
    labelled: np.ndarray
    predicted_on_white: np.ndarray  # where the mask is 255, which a binary mask may mean as its foreground


class ExpectedOverlap(NamedTuple):
    """One image's pixels of each class, with the float model's probabilities as the labels."""

    right: np.ndarray  # [2, classes]: the float model's, and the candidate's
    predicted: np.ndarray  # likewise
    labelled: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Semantic(Task):
    """The task `semantic`, for one output with a class or class scores at each pixel."""

    output: str
    scale: Literal["logits", "probabilities", "classes"]
    width: int | None = None  # the number of scores; one decides between two classes. None for a class map
    channels_last: bool = False
    ignore_index: int | None = None

    @property
    def name(self) -> str:
        return "semantic"

    @property
    def classes(self) -> int | None:
        """The number of classes, where the output shows it."""
        return self.width and max(self.width, 2)

    @property
    def layout(self) -> str:
        return f"{'a class map' if self.scale == 'classes' else self.scale} in {self.output}"

    @property
    def scored(self) -> tuple[str, ...]:
        return (self.output,)

    def predict(self, outputs: Arrays, feed: Arrays) -> np.ndarray:
        """Returns class indices as [rows, H, W], or else scores as [rows, classes, H, W]."""
        values = outputs[self.output]
        if self.scale == "classes":
            sides = values.shape[1:3] if self.channels_last else values.shape[-2:]
            return np.rint(values.reshape(-1, *sides).clip(0, MOST_CLASSES)).astype(np.int32)
        if self.channels_last:
            values = values.transpose(0, 3, 1, 2)
        else:
            values = values.reshape(len(values), -1, *values.shape[-2:])
        if self.width == 1:
            values = with_other_class(values, self.scale)
        return values.astype(np.float32, copy=False)

    def class_map(self, prediction: np.ndarray, geometry: Geometry | None, shape: tuple[int, ...]) -> np.ndarray:
        """Returns one image's classes at this height and width, over the part of the original that the input shows.

        Scores are decided at the input's size, as the served graph decides them.
        """
        classes = prediction[0]
        if self.scale != "classes":
            size = geometry.input_size if geometry else (shape[1], shape[0])
            best, classes = np.full(size[::-1], -np.inf, np.float32), np.zeros(size[::-1], np.int32)
            for index, plane in enumerate(prediction[0]):  # one at a time, to bound memory
                scores = cv2.resize(plane, size, interpolation=cv2.INTER_LINEAR)
                classes[scores > best] = index
                np.maximum(best, scores, out=best)
        shown = classes[shown_part(geometry, classes.shape, of_input=True)]
        return cv2.resize(shown, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)

    def agree(self, reference: np.ndarray, candidate: np.ndarray) -> ExpectedOverlap:
        maps = [reference, candidate]
        if self.scale != "classes":
            maps = [reference.argmax(axis=1), candidate.argmax(axis=1)]
        count = self.classes or int(max(map(np.max, maps))) + 1
        right, labelled = np.zeros((2, count)), np.zeros(count)
        for index, chance in self._probabilities(reference):
            right[:, index] = [chance[each == index].sum(dtype=np.float64) for each in maps]
            labelled[index] = chance.sum(dtype=np.float64)
        return ExpectedOverlap(right, np.stack([np.bincount(each.ravel(), minlength=count) for each in maps]), labelled)

    def _probabilities(self, prediction: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        if self.scale == "logits":
            prediction = softmax(prediction, axis=1)
        if self.scale != "classes":
            yield from enumerate(prediction.swapaxes(0, 1))
            return
        for index in np.unique(prediction).tolist():
            planes = (prediction == index).astype(np.float32)
            yield index, (planes + np.stack([cv2.blur(plane, EDGE_BLUR) for plane in planes])) / 2

    def loss(self, agreement: ExpectedOverlap) -> float:
        return float(abs(np.subtract(*agreement.right.sum(axis=1))) / agreement.labelled.sum())

    def estimate(self, agreements: Sequence[ExpectedOverlap]) -> TaskMetrics | None:
        right, predicted, labelled = map(_stacked, zip(*agreements, strict=True))
        if np.count_nonzero(predicted[:, 0].sum(axis=0)) < 2:
            return None

        def at(weights: np.ndarray) -> np.ndarray:
            hits, pixels = np.tensordot(weights, right, 1), np.tensordot(weights, predicted, 1)
            real = np.tensordot(weights, labelled, 1)
            expected, given = np.where(pixels[0] > 0, ratio(hits, pixels + real - hits), 0)
            return against_float(np.r_[ratio(given.sum(), expected.sum()), ratio(given, expected)])

        unions = (predicted[:, 0] + labelled - right[:, 0]).sum(axis=0)
        per_pixel = np.nan_to_num(ratio(predicted[:, 0].any(axis=0), unions))
        overlaps = right[:, 0].sum(axis=0) * per_pixel
        gained = np.diff(right, axis=1)[:, 0] * (1 + overlaps) - np.diff(predicted, axis=1)[:, 0] * overlaps
        measure = MetricFunction(("estimated mIoU kept",), at, np.count_nonzero(predicted[:, 0], axis=0))
        return TaskMetrics(measure, sample_errors=-gained @ per_pixel / overlaps.sum(), model_error=USUAL_MODEL_ERROR)

    def grade(self, prediction: np.ndarray, sample: Sample) -> PixelCounts | None:
        if sample.target is None or len(prediction) != 1:
            return None
        if isinstance(sample.target, Path):
            mask = read_mask(sample.target)
        else:
            mask = _as_mask(sample.target, sample.name)
        check_proportions(mask.shape, sample)
        mask = mask[shown_part(sample.geometry, mask.shape, of_input=False)]
        found = self.class_map(prediction, sample.geometry, mask.shape)
        is_ignored = mask == (USUAL_IGNORE_INDEX if self.ignore_index is None else self.ignore_index)
        truth, given = mask[~is_ignored], found[~is_ignored]
        count = self.classes or len(self.class_names) or MOST_CLASSES
        unknown = truth[(truth < 0) | (truth >= count)]
        if unknown.size:
            raise InputError(
                f"The mask of {sample.name} holds {unknown[0]}, but the model has {count} classes. Save class indices "
                f"that count from 0, or give --ignore-index {unknown[0]}."
            )
        return PixelCounts(
            right=np.bincount(truth[truth == given], minlength=2),
            predicted=np.bincount(given, minlength=2),
            labelled=np.bincount(truth, minlength=2),
            predicted_on_white=np.bincount(found[is_ignored], minlength=2),
        )

    def score(
        self, reference: Sequence[PixelCounts], candidate: Sequence[PixelCounts], agreements: Sequence[ExpectedOverlap]
    ) -> TaskMetrics | None:
        counts = _stacked(list(chain(*reference, *candidate)))
        right, predicted, labelled, on_white = np.moveaxis(counts.reshape(2, len(reference), 4, -1), 2, 0)
        notes: tuple[str, ...] = ()
        if self.ignore_index is None and labelled.shape[2] == 2 and on_white.any() and not labelled[..., 1].any():
            notes = ("The masks hold only 0 and 255, so 255 counts as class 1. --ignore-index 255 changes that.",)
            right[..., 1], labelled[..., 1], predicted = on_white[..., 1], on_white.sum(axis=2), predicted + on_white
        if not labelled.any():
            return None

        def at(weights: np.ndarray) -> np.ndarray:
            hits, given = np.tensordot(weights, right, (0, 1)), np.tensordot(weights, predicted, (0, 1))
            real = np.tensordot(weights, labelled, (0, 1))
            by_class = ratio(hits, given + real - hits)
            mean = ratio(np.nansum(by_class, axis=1), np.isfinite(by_class).sum(axis=1))
            return POINTS * np.column_stack([mean, ratio(hits.sum(axis=1), real.sum(axis=1)), by_class])

        given, real = predicted[0].sum(axis=0) / predicted[0].sum(), labelled[0].sum(axis=0) / labelled[0].sum()
        chance = POINTS * float(np.nanmean(ratio(given * real, given + real - given * real)))
        measure = MetricFunction(("mIoU", "pixel accuracy"), at, np.count_nonzero(labelled[0], axis=0))
        expected = as_expected(self.estimate(agreements), "mIoU")
        return TaskMetrics(measure, notes=notes, chance=chance, expected=expected, model_error=USUAL_MODEL_ERROR)

    def show(self, prediction: np.ndarray, sample: Sample) -> PredictionView:
        shape = thumbnail_shape(sample.geometry.original_size[::-1] if sample.geometry else prediction.shape[-2:])
        overlay = np.zeros((*shape, 4), np.uint8)
        shown = overlay[shown_part(sample.geometry, shape, of_input=False)]
        classes = self.class_map(prediction, sample.geometry, shown.shape[:2])
        shown[..., :3], shown[..., 3] = class_colours(classes), OVERLAY_ALPHA if sample.image else 255
        shares = np.bincount(classes.ravel()) / classes.size
        largest = [index for index in np.argsort(-shares, kind="stable")[:3].tolist() if shares[index]]
        caption = ", ".join(f"{self.class_name(at)}: {shares[at]:.1%}" for at in largest)
        return PredictionView(caption, picture=overlay)


def _stacked(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks tables whose last axis, the classes, may differ in length."""
    classes = max(table.shape[-1] for table in tables)
    stacked = np.zeros((len(tables), *tables[0].shape[:-1], classes))
    for row, table in zip(stacked, tables, strict=True):
        row[..., : table.shape[-1]] = table
    return stacked


def _as_mask(target: np.ndarray, name: str) -> np.ndarray:
    mask = target.squeeze()
    if mask.ndim != 2 or (mask != np.rint(mask.astype(np.float64))).any():
        raise InputError(f"The mask of {name} has shape {list(target.shape)}. Save one class index for each pixel.")
    return mask.astype(np.int64)
