"""COCO's mAP: matching each image's detections to its labels once, and the AP of any resample of the images."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.runtime.progress import log
from pipeline.core.samples import Sample
from pipeline.tasks.detection.boxes import oriented_iou, to_xywh, within_image
from pipeline.tasks.detection.frames import Detections, Frame
from pipeline.tasks.detection.shapes import Boxes, OrientedBoxes
from pipeline.tasks.task import sample_indices

IOU_LEVELS = 10  # COCO's IoU thresholds: 0.5 to 0.95 in steps of 0.05
IOU_THRESHOLDS = np.linspace(0.5, 0.95, IOU_LEVELS)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2
ALL_AREAS = {"any": [0, 1e10]}  # COCO's area range "all"
RECALLS = np.linspace(0, 1, 101)  # COCO's 101 recall thresholds


class Matches(NamedTuple):
    """The detections of one image, each with its outcome at every IoU threshold."""

    classes: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray  # [detections, IOU_LEVELS]
    truths: np.ndarray  # the class of each ground-truth object that counts


def match(frame: Frame, found: Detections, sample: Sample, shape: Boxes) -> Matches:
    """Matches one image's detections to its labels, by the overlap that `shape` defines."""
    truths: list[dict[str, Any]] = [
        {"category_id": each.class_index, "bbox": list(each.box), "area": each.area, "iscrowd": int(each.crowd)}
        | shape.truth(each)
        for each in sample.instances or ()
    ]
    found = _best_of_each_class(found, shape.max_detections)
    # A detection of a class that the image lacks is a false positive, whatever its shape.
    present = np.isin(found.classes, [truth["category_id"] for truth in truths])
    wrong = np.full((np.count_nonzero(~present), IOU_LEVELS), FALSE_POSITIVE)
    pieces = [Matches(found.classes[~present], found.scores[~present], wrong, np.zeros(0))]
    if truths:
        results = _results(frame, found.take(present), sample, shape)
        size = sample.geometry.original_size if sample.geometry else frame.input_size
        pieces += _evaluate(truths, results, size, shape)
    classes, scores, outcomes, labels = map(np.concatenate, zip(*pieces, strict=True))
    return Matches(
        classes.astype(np.int32), scores.astype(np.float32), outcomes.astype(np.int8), labels.astype(np.int32)
    )


def _best_of_each_class(found: Detections, limit: int) -> Detections:
    """Keeps the `limit` best detections of each class."""
    order = np.argsort(found.classes, kind="stable")
    classes = found.classes[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(classes, classes)
    return found.take(order[rank_in_class < limit])


def _results(frame: Frame, found: Detections, sample: Sample, shape: Boxes) -> list[dict[str, Any]]:
    """Returns the detections as COCO results, in the original image's pixels."""
    boxes = to_xywh(within_image(frame.boxes[found.rows], sample.geometry)).tolist()
    columns = (found.classes.tolist(), found.scores.tolist(), boxes, shape.found(frame, found.rows, sample))
    return [
        {"category_id": index, "score": score, "bbox": box, "area": box[2] * box[3]} | more
        for index, score, box, more in zip(*columns, strict=True)
    ]


def _evaluate(
    truths: list[dict[str, Any]], results: list[dict[str, Any]], size: tuple[int, int], shape: Boxes
) -> Iterator[Matches]:
    """Yields the matches of each class that has labels."""
    for index, overlaps in _overlaps_by_class(truths, results, size, shape).items():
        own = [truth for truth in truths if truth["category_id"] == index]
        scores = np.array([result["score"] for result in results if result["category_id"] == index])
        crowd = np.array([truth["iscrowd"] for truth in own], bool)
        ignored = crowd | np.array([truth.get("num_keypoints") == 0 for truth in own])
        outcomes = _greedy_outcomes(overlaps.reshape(len(scores), len(own)), crowd, ignored)
        yield Matches(np.full(len(scores), index), scores, outcomes, np.full(np.count_nonzero(~ignored), index))


def _overlaps_by_class(
    truths: list[dict[str, Any]], results: list[dict[str, Any]], size: tuple[int, int], shape: Boxes
) -> dict[int, np.ndarray]:
    """Returns the COCO evaluator's box IoU, mask IoU or OKS, as [detections, labels]."""
    from faster_coco_eval import COCO, COCOeval_faster

    classes = sorted({truth["category_id"] for truth in truths})
    if isinstance(shape, OrientedBoxes):
        return {index: oriented_iou(_oriented(results, index)[:, None], _oriented(truths, index)) for index in classes}
    header = {"images": [{"id": 1, "width": size[0], "height": size[1]}], "categories": [{"id": i} for i in classes]}
    sets = [
        COCO(header | {"annotations": [entry | {"id": i, "image_id": 1} for i, entry in enumerate(entries, 1)]})
        for entries in (truths, results)
    ]
    evaluator = COCOeval_faster(
        *sets,
        iouType=shape.iou_type,
        ranges=ALL_AREAS,
        separate_eval=True,
        rle_iou_max_workers=1,
        print_function=log.debug,
        **shape.settings(),
    )
    evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [shape.max_detections]
    evaluator.evaluate()
    return {index: np.asarray(evaluator.ious[1, index]) for index in classes}


def _oriented(entries: list[dict[str, Any]], index: int) -> np.ndarray:
    return np.reshape([entry["oriented"] for entry in entries if entry["category_id"] == index], (-1, 5))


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
        hits, ignored = (np.flatnonzero(outcome == self._outcomes.T) for outcome in (TRUE_POSITIVE, IGNORED))
        overlap, self._hit = np.divmod(hits, max(len(order), 1))
        self._class = sorted_classes[self._hit]
        self._curve = overlap * classes + self._class
        self._class_start = np.searchsorted(sorted_classes, self._class)
        self._curve_start = np.searchsorted(self._curve, self._curve)
        self._ignored_sample = self._sample[ignored % max(len(order), 1)]
        self._ignored_span = np.searchsorted(ignored, [hits - self._hit + self._class_start, hits])

    def table(self, weights: np.ndarray) -> np.ndarray:
        """Returns the AP as [IOU_LEVELS, classes], with NaN for a class without labels."""
        truths = np.bincount(self.matches.truths, weights[self._truth_sample], self.classes)
        weight = weights[self._sample]
        seen, skipped, found = map(_cumulative, (weight, weights[self._ignored_sample], weight[self._hit]))
        right = found[1:] - found[self._curve_start]
        reported = seen[self._hit + 1] - seen[self._class_start] - np.diff(skipped[self._ignored_span], axis=0)[0]
        # The offset keeps the running maximum from reaching into an earlier curve.
        lowered = right / np.maximum(reported, 1) - self._curve
        precision = np.maximum.accumulate(lowered[::-1])[::-1] + self._curve
        reached = np.searchsorted(RECALLS, right / np.maximum(truths, 1)[self._class], side="right") * (right > 0)
        gained = np.where(self._curve_start == np.arange(len(right)), reached, np.diff(reached, prepend=0))
        areas = np.bincount(self._curve, precision * gained / len(RECALLS), IOU_LEVELS * self.classes)
        return np.where(truths > 0, areas.reshape(IOU_LEVELS, self.classes), np.nan)

    def counts(self, conf: float, images: int) -> np.ndarray:
        """Returns for each image, at IoU 0.5 and `conf`: true positives, detections and labelled objects."""
        right, wrong = (
            (self._scores >= conf) & (self._outcomes[:, 0] == outcome) for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
        )
        entries = (self._sample[right], self._sample[right | wrong], self._truth_sample)
        return np.stack([np.bincount(each, minlength=images) for each in entries])


def _cumulative(values: np.ndarray) -> np.ndarray:
    """Returns the cumulative sums, with a leading 0."""
    sums = np.zeros(len(values) + 1)
    np.cumsum(values, out=sums[1:])
    return sums
