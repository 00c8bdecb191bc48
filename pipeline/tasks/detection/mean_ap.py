"""COCO's mAP: matching each image's detections to its labels once, and the AP of any resample of the images."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.samples import Sample
from pipeline.tasks.detection.boxes import LOWEST_IOU
from pipeline.tasks.detection.frames import Detections, Frame
from pipeline.tasks.detection.shapes import Boxes
from pipeline.tasks.task import sample_indices

IOU_LEVELS = 10  # COCO's IoU thresholds: 0.5 to 0.95 in steps of 0.05
IOU_THRESHOLDS = np.linspace(LOWEST_IOU, 0.95, IOU_LEVELS)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2
RECALLS = np.linspace(0, 1, 101)  # COCO's 101 recall thresholds


class Matches(NamedTuple):
    """The detections of one image, each with its outcome at every IoU threshold."""

    classes: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray  # [detections, IOU_LEVELS]
    truths: np.ndarray  # the class of each ground-truth object that counts


def match(frame: Frame, found: Detections, sample: Sample, shape: Boxes) -> Matches:
    """Matches one image's detections to its labels, by the overlap that `shape` defines."""
    found = _best_of_each_class(found, shape.max_detections)
    by_class = defaultdict(list)
    for label in sample.instances or ():
        by_class[label.class_index].append(label)
    outcomes = np.full((len(found.rows), IOU_LEVELS), FALSE_POSITIVE, np.int8)
    truths = []
    for index, labels in by_class.items():
        crowd = np.array(list(map(shape.is_crowd, labels)))
        ignored = np.array(list(map(shape.is_ignored, labels)))
        truths += [index] * int(np.count_nonzero(~ignored))
        of_class = found.classes == index
        if of_class.any():
            overlaps = shape.label_overlaps(frame, found.rows[of_class], labels, sample)
            outcomes[of_class] = _greedy_outcomes(overlaps, crowd, ignored)
    return Matches(
        found.classes.astype(np.int32), found.scores.astype(np.float32), outcomes, np.array(truths, np.int32)
    )


def _best_of_each_class(found: Detections, limit: int) -> Detections:
    """Keeps the `limit` best detections of each class."""
    order = np.argsort(found.classes, kind="stable")
    classes = found.classes[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(classes, classes)
    return found.take(order[rank_in_class < limit])


def _greedy_outcomes(overlaps: np.ndarray, crowd: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """Lets each detection, best first, take the free label that it overlaps most, at every IoU threshold."""
    outcomes = np.full((len(overlaps), IOU_LEVELS), FALSE_POSITIVE)
    taken = np.zeros((IOU_LEVELS, len(crowd)), bool)
    for row in np.flatnonzero(overlaps.max(axis=1) >= IOU_THRESHOLDS[0]):
        available = (overlaps[row] >= IOU_THRESHOLDS[:, None]) & (crowd | ~taken)
        # A label that counts beats any ignored one. COCO gives a tie to the later label.
        preference = np.where(available, overlaps[row] + ~ignored, 0)
        matched = np.flatnonzero(available.any(axis=1))
        best = len(crowd) - 1 - preference[matched, ::-1].argmax(axis=1)
        taken[matched, best] = True
        outcomes[row, matched] = np.where(ignored[best], IGNORED, TRUE_POSITIVE)
    return outcomes


class WeightedAp:
    """One model's matches, arranged to compute AP for any per-image weights.

    A curve is one class at one IoU threshold. Precision rises only at a true positive (a hit), so only those are
    visited.
    """

    def __init__(self, images: Sequence[Matches], classes: int) -> None:
        self.classes, self.matches = classes, Matches(*map(np.concatenate, zip(*images, strict=True)))
        self._truth_sample = sample_indices([len(image.truths) for image in images])
        order = np.lexsort((-self.matches.scores, self.matches.classes))
        self._sample = sample_indices([len(image.scores) for image in images])[order]
        self._scores, self._outcomes = self.matches.scores[order], self.matches.outcomes[order]
        sorted_classes = self.matches.classes[order]
        # Positions in the [IOU_LEVELS, detections] table, flattened: each curve is then one run.
        hits = np.flatnonzero(self._outcomes.T == TRUE_POSITIVE)
        ignored = np.flatnonzero(self._outcomes.T == IGNORED)
        overlap, hit = np.divmod(hits, max(len(order), 1))
        self._hit_sample, self._class = self._sample[hit], sorted_classes[hit]
        self._curve = overlap * classes + self._class
        self._curve_start = np.searchsorted(self._curve, self._curve)
        self._starts_curve = self._curve_start == np.arange(len(hit))
        self._ignored_sample = self._sample[ignored % max(len(order), 1)]
        # Each hit has the detections from the start of its class up to itself. Only the sums between such ends count.
        class_start = np.searchsorted(sorted_classes, self._class)
        self._ends = np.unique(np.r_[0, class_start, hit + 1])
        self._span = np.searchsorted(self._ends, [class_start, hit + 1])
        self._ignored_span = np.searchsorted(ignored, [hits - hit + class_start, hits])

    def table(self, weights: np.ndarray) -> np.ndarray:
        """Returns the AP as [IOU_LEVELS, classes], with NaN for a class without labels."""
        truths = np.bincount(self.matches.truths, weights[self._truth_sample], self.classes)
        seen = _cumulative(np.add.reduceat(weights.take(self._sample[: self._ends[-1]]), self._ends[:-1]))
        skipped = _cumulative(weights.take(self._ignored_sample))
        found = _cumulative(weights.take(self._hit_sample))
        right = found[1:] - found.take(self._curve_start)
        reported = _between(seen, self._span) - _between(skipped, self._ignored_span)
        # The offset keeps the running maximum from reaching into an earlier curve.
        lowered = right / np.maximum(reported, 1) - self._curve
        precision = np.maximum.accumulate(lowered[::-1])[::-1] + self._curve
        reached = np.searchsorted(RECALLS, right / np.maximum(truths, 1)[self._class], side="right") * (right > 0)
        gained = np.where(self._starts_curve, reached, np.diff(reached, prepend=0))
        areas = np.bincount(self._curve, precision * gained / len(RECALLS), IOU_LEVELS * self.classes)
        return np.where(truths > 0, areas.reshape(IOU_LEVELS, self.classes), np.nan)

    def counts(self, conf: float, images: int) -> np.ndarray:
        """Returns for each image, at IoU 0.5 and `conf`: true positives, detections and labelled objects."""
        is_reported = (self._scores >= conf) & (self._outcomes[:, 0] != IGNORED)
        is_right = is_reported & (self._outcomes[:, 0] == TRUE_POSITIVE)
        entries = (self._sample[is_right], self._sample[is_reported], self._truth_sample)
        return np.stack([np.bincount(each, minlength=images) for each in entries])


def _cumulative(values: np.ndarray) -> np.ndarray:
    """Returns the cumulative sums, with a leading 0."""
    sums = np.zeros(len(values) + 1)
    np.cumsum(values, out=sums[1:])
    return sums


def _between(sums: np.ndarray, spans: np.ndarray) -> np.ndarray:
    return sums.take(spans[1]) - sums.take(spans[0])
