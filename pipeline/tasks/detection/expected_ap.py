"""The share of a detector's mAP that a candidate keeps, estimated without labels.

Take the float model's score p as the probability that an object is real, and let real objects be spread evenly over
the scores. The expected AP is then ln 2, and an object ranked by a score s adds about 2ps - s**2 to it, and p / 5
more for being found at all. That is most at s = p, and (p - s)**2 less at any other score. So small noise costs in
second order, as it does with labels, while a lost or invented object costs in full. What remains is scaled by the
quality of the candidate's shape. Nothing here counts crossings of a threshold, so a few images give a steady figure.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.tasks.detection.boxes import iou
from pipeline.tasks.detection.comparison import SAME_OBJECT_IOU, WEAK_SCORE, Objects, joined
from pipeline.tasks.detection.frames import CONFIDENT
from pipeline.tasks.detection.shapes import Boxes
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    AtConfidence,
    MetricFunction,
    TaskMetrics,
    against_float,
    ratio,
    sample_indices,
)

RECALL_TERM = 0.2  # derived above: ln 2, less the mean of p over real objects (0.5)
RECALL_EXPONENT = 4  # a chosen exponent, so that the recall term is lost only as the score nears 0
MIN_EVIDENCE = 0.25  # the least sum of p**2 to estimate from; chosen as one detection at 0.5
SMALL_LOSS_FACTOR = 0.75  # measured: labels show about this much of a small predicted loss (docs/tasks.md)
# Noise makes a transformer's queries answer differently, yet about as well. Both are measured on DETR (docs/tasks.md).
QUERY_LOSS_FACTOR, QUERY_LOSS_EXPONENT = 0.06, 3
QUERY_MODEL_ERROR = 1.0  # chosen above the usual, since those rest on one model
# Allowances for graphs that output final detections, set by judgement.
MAX_GRAPH_THRESHOLD = 0.5  # the highest score threshold that such a graph is assumed to have
THRESHOLD_MARGIN = 0.1  # a detection this close to that threshold may drop under it
MAX_OVER_MEDIAN = 2.0  # a small box change counts as at most this many times the median


def ap_contributions(objects: Objects) -> np.ndarray:
    """Returns what each object adds to the expected AP at the float model's score."""
    expected = objects.expected.astype(np.float64)
    return expected * (expected + RECALL_TERM)


def losses(objects: Objects, shape: Boxes) -> np.ndarray:
    """Returns how much of each object's AP contribution the candidate loses, by its score and its shape."""
    expected, given = objects.expected.astype(np.float64), objects.given.astype(np.float64)
    recall_lost = np.maximum(1 - given / np.maximum(expected, 1e-9), 0) ** RECALL_EXPONENT * (expected > 0)
    by_score = np.square(expected - given) + RECALL_TERM * expected * recall_lost
    of_box = Boxes().quality(objects.box_change, objects.anchor_spread)
    quality = np.minimum(of_box, shape.quality(objects.shape_change, objects.anchor_spread))
    return by_score + (1 - quality) * np.maximum(ap_contributions(objects) - by_score, 0)


class ObjectTable:
    """The paired objects of all samples. `final` is for a graph that needs no NMS, and `queries` for a transformer."""

    def __init__(self, samples: Sequence[Objects], final: bool, queries: bool = False) -> None:
        self._queries = queries
        self.model_error = QUERY_MODEL_ERROR if queries else USUAL_MODEL_ERROR
        self.sample_of = sample_indices([len(each.classes) for each in samples])
        self._samples, self._raw = len(samples), joined(samples)
        self.objects = self._raw
        if final:
            self.objects = _with_capped_changes(_with_ties_as_usual(_with_threshold_scores(self._raw)))

    def estimate(self, shape: Boxes, conf: float) -> TaskMetrics | None:
        """Estimates the share of mAP50-95 kept, or returns None if the float model detects almost nothing."""
        classes, expected = self.objects.classes, self.objects.expected
        if np.square(expected).sum() < MIN_EVIDENCE:
            return None
        contributions, lost = ap_contributions(self.objects), losses(self.objects, shape)
        systematic = _systematic_loss(self.objects) if self._queries else 0.0

        def at(weights: np.ndarray) -> np.ndarray:
            weight = weights[self.sample_of]
            real = np.bincount(classes, weight * expected)
            class_total = np.bincount(classes, weight * contributions)
            class_loss = np.bincount(classes, weight * lost)
            # A class's AP is over its real objects. With less than one expected, the class may not occur at all.
            scale = np.maximum(real, 1)
            overall = ratio((class_loss / scale).sum(), (class_total / scale).sum())
            share = np.append(overall, ratio(class_loss, class_total))
            loss = share * _counted(share, SMALL_LOSS_FACTOR, 1)
            if self._queries:
                of_queries = share[0] * _counted(share[0], QUERY_LOSS_FACTOR, QUERY_LOSS_EXPONENT) + systematic
                loss[0] = min(loss[0], of_queries)
            return against_float(1 - loss)

        support = np.bincount(classes, expected >= conf).astype(int)
        metrics = MetricFunction((f"estimated {shape.metric}50-95 kept",), at, support)
        sample_errors = np.bincount(self.sample_of, lost, self._samples) / contributions.sum()
        return TaskMetrics(metrics, self._at_confidence(conf), sample_errors, model_error=self.model_error)

    def mean_score(self, conf: float) -> MetricFunction:
        """Returns both models' mean score over the objects that either scores at `conf` or more.

        Selecting by one model alone would bias the mean by that model's noise.
        """
        scores = np.stack([self.objects.expected, self.objects.given]).astype(np.float64)
        confident = scores.max(axis=0) >= conf
        scores, sample_of = scores[:, confident], self.sample_of[confident]
        return MetricFunction(
            ("mean score",),
            lambda weights: ratio((scores * weights[sample_of]).sum(axis=1), weights[sample_of].sum())[:, None],
        )

    def _at_confidence(self, conf: float) -> AtConfidence:
        real = self.objects.expected.astype(np.float64)
        reported = np.stack([self._raw.expected, self._raw.given]) >= conf
        hits = reported * np.stack([real, real * (self.objects.box_change < SAME_OBJECT_IOU)])

        def at(weights: np.ndarray) -> np.ndarray:
            weight = weights[self.sample_of]
            return precision_and_recall((hits * weight).sum(1), (reported * weight).sum(1), (real * weight).sum())

        first, second = reported.sum(axis=1).tolist()
        return AtConfidence(conf, MetricFunction(("precision", "recall"), at), self.mean_score(conf), (first, second))


def precision_and_recall(hits: np.ndarray, reported: np.ndarray, real: float) -> np.ndarray:
    """Returns precision and recall in points. A model that reports nothing has precision 0."""
    return POINTS * np.nan_to_num(np.column_stack([ratio(hits, reported), ratio(hits, real)]))


def _counted(share: np.ndarray, least: float, exponent: int) -> np.ndarray:
    """Returns how much of a predicted loss labels would show: `least` of a small one, and all of a total one."""
    return least + (1 - least) * np.minimum(share, 1) ** exponent


def _systematic_loss(objects: Objects) -> float:
    """Returns the share of AP that the mean change of the scores and of the boxes would cost, if it befell all."""
    confident = np.minimum(objects.expected, objects.given) >= CONFIDENT
    if not confident.any():
        return 1.0
    unit_box = np.array([0.0, 0, 1, 1])
    moved = np.full(len(confident), 1 - iou(unit_box, unit_box + objects.box_shift[confident].mean(axis=0)))
    scaled = objects.expected * objects.given.sum() / objects.expected.sum()
    alike = objects._replace(given=scaled, box_change=moved, shape_change=moved)
    return float(losses(alike, Boxes()).sum() / ap_contributions(objects).sum())


def _with_threshold_scores(objects: Objects) -> Objects:
    """Gives a missing detection the graph's own score threshold in place of 0, if its pair is near that threshold."""
    seen = objects.expected[objects.expected > 0]
    threshold = min(seen.min(initial=1), MAX_GRAPH_THRESHOLD)
    stronger = np.maximum(objects.expected, objects.given)
    stand_in = np.where(stronger < threshold + THRESHOLD_MARGIN, np.minimum(stronger, threshold), 0)
    expected = np.where(objects.expected > 0, objects.expected, stand_in)
    given = np.where(objects.given > 0, objects.given, stand_in)
    return objects._replace(expected=expected, given=given)


def _with_ties_as_usual(objects: Objects) -> Objects:
    """Gives tied weak boxes no more change than the strong ones show, where NMS had a clear choice.

    Without strong ones, all pairs show the usual change.
    """
    if not objects.is_tie.any():
        return objects
    weaker = np.minimum(objects.expected, objects.given)
    is_strong = (weaker >= WEAK_SCORE) & ~objects.is_tie
    is_typical = is_strong if is_strong.any() else weaker > 0
    usual = np.minimum(objects.box_change, MAX_OVER_MEDIAN * np.median(objects.box_change[is_typical]))
    change = np.where(objects.is_tie, usual, objects.box_change)
    return objects._replace(box_change=change, shape_change=change)


def _with_capped_changes(objects: Objects) -> Objects:
    """Caps small shape changes at a multiple of the median, since NMS may have kept another anchor.

    Such a box differs far more than most do, yet is as accurate. A shift of most boxes moves the median, and counts in
    full.
    """
    confident = np.minimum(objects.expected, objects.given) >= CONFIDENT
    if not confident.any():
        return objects
    plausible = objects.box_change < Boxes.typical_error

    def capped(change: np.ndarray) -> np.ndarray:
        cap = MAX_OVER_MEDIAN * np.median(change[confident])
        return np.where(plausible & (change < Boxes.typical_error), np.minimum(change, cap), change)

    return objects._replace(box_change=capped(objects.box_change), shape_change=capped(objects.shape_change))
