"""Comparing two models' detections on one image: object by object, whichever box NMS kept, and as tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.tasks.detection.boxes import LOWEST_IOU, sizes
from pipeline.tasks.detection.frames import CONFIDENT, MAX_DETECTIONS, Frame, with_same_classes
from pipeline.tasks.detection.head import Head
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.detection.shapes import Boxes, Keypoints
from pipeline.tasks.task import OutputPart

MIN_SCORE = 0.02  # chosen: a lower score adds under 1/250 of what a score of 1 adds to the expected AP
MIN_SHAPE_SCORE = 0.1  # chosen: masks are slow to compare, so weaker detections are compared by their boxes only
SAME_OBJECT_IOU = LOWEST_IOU
DUPLICATE_IOU = 0.8  # chosen a little above the NMS IoU of 0.7: noise does not take such an overlap across that limit
# Chosen for an NMS of unknown limits: boxes that overlap so much may suppress each other, and such scores are tied.
RIVAL_IOU, TIED_SCORES = 0.25, 0.05
WEAK_SCORE = 0.5  # below it, a detection is more likely wrong than right
WEAK_SHARE = 0.7  # chosen: so far behind the image's best, a detection is weak too
MAX_ENTRIES = 3000  # a chosen bound on the time that grouping takes: ten times MAX_DETECTIONS


class Objects(NamedTuple):
    """One entry for each object that either model detects. A score is 0 where that model has no detection for it."""

    classes: np.ndarray
    expected: np.ndarray  # the float model's score
    given: np.ndarray  # the candidate's
    box_change: np.ndarray  # 1 - IoU
    shape_change: np.ndarray  # the same for the mask or keypoints
    anchor_spread: np.ndarray  # 1 - IoU among the float model's own anchors for the object
    box_shift: np.ndarray  # [objects, 4]: how each corner moved, as a share of the box's size
    is_tie: np.ndarray  # weak, and about as strong in both models: their NMS may have kept different boxes


class _Pairs(NamedTuple):
    """Each object's class and scores, as in `Objects`, and its row in each model's frame."""

    classes: np.ndarray
    expected: np.ndarray
    given: np.ndarray
    rows: np.ndarray
    others: np.ndarray
    anchor_spread: np.ndarray


def joined(several: Sequence[Objects]) -> Objects:
    """Concatenates the objects of several images."""
    return Objects(*map(np.concatenate, zip(*several, strict=True)))


def pair_objects(reference: Frame, candidate: Frame, shape: Boxes, own_nms: bool = False) -> Objects:
    """Returns the objects of one image, with both models' scores and the change in each shape.

    `own_nms` is for final detections from an NMS whose limits are unknown.
    """
    if reference.classes is None:
        pairs = _by_anchor(reference, candidate)
    else:
        pairs = _by_overlap(reference, candidate, own_nms)
    count, weaker = len(pairs.classes), np.minimum(pairs.expected, pairs.given)
    in_both, is_strong = weaker > 0, weaker > MIN_SHAPE_SCORE
    rows, others = pairs.rows[in_both], pairs.others[in_both]
    box_change, shape_change = np.zeros((2, count), np.float32)
    box_change[in_both] = Boxes().change(reference, rows, candidate, others)
    shape_change[is_strong] = shape.change(reference, pairs.rows[is_strong], candidate, pairs.others[is_strong])
    boxes, box_shift = reference.boxes[rows], np.zeros((count, 4), np.float32)
    box_shift[in_both] = (candidate.boxes[others] - boxes) / np.tile(sizes(boxes).clip(1), 2)
    return Objects(
        classes=pairs.classes.astype(np.int32),
        expected=pairs.expected.clip(0, 1).astype(np.float32),
        given=pairs.given.clip(0, 1).astype(np.float32),
        box_change=box_change,
        shape_change=shape_change,
        anchor_spread=pairs.anchor_spread.astype(np.float32),
        box_shift=box_shift,
        is_tie=own_nms & in_both & _are_tied(pairs.expected, pairs.given, weak_below(reference)),
    )


def weak_below(frame: Frame) -> float:
    """Returns the score under which an NMS may keep another box of this image at no cost."""
    return max(WEAK_SCORE, WEAK_SHARE * float(frame.best.max(initial=0)))


def _by_anchor(reference: Frame, candidate: Frame) -> _Pairs:
    """Groups dense anchors into objects by the float model's boxes, and scores each by a model's best anchor.

    The shapes compared are those of one anchor, the candidate's best, so it does not matter which one NMS would keep.
    The groups are wider than NMS makes them: a second box on an object is never a true positive, whatever its score.
    """
    reference, candidate = with_same_classes(reference, candidate)
    rows = np.flatnonzero(np.maximum(reference.best, candidate.best) > MIN_SCORE)
    places, classes = np.nonzero(np.maximum(reference.scores[rows], candidate.scores[rows]) > MIN_SCORE)
    rows = rows[places]
    expected, given = reference.scores[rows, classes], candidate.scores[rows, classes]
    # A flood of false positives must not crowd out the real ones.
    strongest = np.argsort(-np.maximum(expected, given.clip(max=CONFIDENT)), kind="stable")[:MAX_ENTRIES]
    order = strongest[np.argsort(-expected[strongest], kind="stable")]
    rows, classes, expected, given = rows[order], classes[order], expected[order], given[order]
    kept = reference.suppress(rows, classes, MAX_ENTRIES, SAME_OBJECT_IOU)
    group = _groups(reference, rows, classes, kept)
    by_given = np.lexsort((-given, group))
    best = by_given[np.unique(group[by_given], return_index=True)[1]]
    apart = 1 - reference.overlaps(rows, reference, rows[group])
    scatter = np.bincount(group, expected * np.square(apart))[group[best]]
    votes = np.bincount(group, expected * (apart > 0))[group[best]]
    anchor_spread = np.sqrt(scatter / np.maximum(votes, MIN_SCORE))
    return _Pairs(classes[best], expected[group[best]], given[best], rows[best], rows[best], anchor_spread)


def _groups(frame: Frame, rows: np.ndarray, classes: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Returns each box's group: the kept box of its class, ranked no lower, that it overlaps most."""
    group = np.arange(len(rows))
    # A box that NMS kept overlaps no better one by much, so it leads its own group.
    suppressed = np.delete(group, kept)
    for index in np.unique(classes[suppressed]):
        members, leaders = suppressed[classes[suppressed] == index], kept[classes[kept] == index]
        overlaps = frame.overlaps(rows[members, None], frame, rows[None, leaders]) * (leaders <= members[:, None])
        group[members] = np.where(overlaps.any(axis=1), leaders[overlaps.argmax(axis=1)], members)
    return group


def _by_overlap(reference: Frame, candidate: Frame, own_nms: bool) -> _Pairs:
    """Pairs final detections one to one by IoU, within each class."""
    from scipy.optimize import linear_sum_assignment

    first = reference.detections(MIN_SCORE, limit=MAX_DETECTIONS)
    second = candidate.detections(MIN_SCORE, limit=MAX_DETECTIONS)
    overlaps = reference.overlaps(first.rows[:, None], candidate, second.rows[None])
    overlaps *= first.classes[:, None] == second.classes
    are_rivals = overlaps >= RIVAL_IOU
    overlaps *= overlaps >= SAME_OBJECT_IOU
    left, right = linear_sum_assignment(overlaps * np.minimum.outer(first.scores, second.scores), maximize=True)
    paired = overlaps[left, right] > 0
    left, right = left[paired], right[paired]
    lost, spurious = _unpaired(overlaps, left), _unpaired(overlaps.T, right)
    if own_nms and overlaps.size:
        # A box that gave way to a tied rival is paired with it, so that a shift of all boxes still shows.
        weak = weak_below(reference)
        stand_ins = are_rivals & _are_tied(first.scores[:, None], second.scores, weak)
        replaced = np.flatnonzero(lost & stand_ins.any(axis=1))
        left, right = np.r_[left, replaced], np.r_[right, stand_ins[replaced].argmax(axis=1)]
        lost &= ~_may_have_given_way(first.scores, second.scores, are_rivals, weak)
        spurious &= ~_may_have_given_way(second.scores, first.scores, are_rivals.T, weak)
    none, unseen = np.zeros(lost.sum(), int), np.zeros(spurious.sum(), int)
    return _Pairs(
        np.r_[first.classes[left], first.classes[lost], second.classes[spurious]],
        np.r_[first.scores[left], first.scores[lost], unseen],
        np.r_[second.scores[right], none, second.scores[spurious]],
        np.r_[first.rows[left], none, unseen],
        np.r_[second.rows[right], none, unseen],
        np.zeros(len(left) + len(none) + len(unseen)),
    )


def _may_have_given_way(scores: np.ndarray, others: np.ndarray, are_rivals: np.ndarray, weak: float) -> np.ndarray:
    """Returns which boxes the other model may have suppressed for a rival, or cut off at the end of a full list."""
    is_tied = _are_tied(scores[:, None], others, weak)
    is_weaker = (scores[:, None] < others) & (scores[:, None] < weak)
    is_cut_off = is_tied[:, -1] & (len(scores) == len(others))
    return np.asarray((are_rivals & (is_tied | is_weaker)).any(axis=1) | is_cut_off)


def _are_tied(first: np.ndarray, second: np.ndarray, weak: float) -> np.ndarray:
    return np.asarray((np.minimum(first, second) < weak) & (np.abs(first - second) <= TIED_SCORES))


def _unpaired(overlaps: np.ndarray, paired: np.ndarray) -> np.ndarray:
    """Returns a mask of the unpaired detections, except those near the NMS IoU limit, which noise adds and removes."""
    most = overlaps.max(axis=1, initial=0)
    return ~np.isin(np.arange(len(most)), paired) & ((most == 0) | (most > DUPLICATE_IOU))


def frame_parts(reference: Frame, candidate: Frame, head: Head, shape: Boxes) -> Iterator[OutputPart]:
    """Yields the scores, boxes, extras and prototypes of one image as separate parts."""
    rows = _confident(reference)
    if reference.classes is None:
        reference, candidate = with_same_classes(reference, candidate)
        yield OutputPart(head.scores, "scores", reference.scores, candidate.scores)
        others = rows
    else:
        yield OutputPart(head.scores, "scores", *_ranked_scores(reference, candidate))
        if isinstance(head, DecoderHead):  # its NMS may have kept other weak boxes
            rows = rows[reference.scores[rows] >= min(weak_below(reference), reference.scores.max(initial=0))]
        rows, others = _nearest(reference, rows, candidate)
    yield from row_parts(reference, rows, candidate, others, head, shape)


def row_parts(
    reference: Frame, rows: np.ndarray, candidate: Frame, others: np.ndarray, head: Head, shape: Boxes
) -> Iterator[OutputPart]:
    """Yields all parts but the scores, for these pairs of rows."""
    # Measured from the float box's centre, an error is relative to the object's size and not to its place.
    centres = (reference.boxes[rows, :2] + reference.boxes[rows, 2:]) / 2
    origins = np.tile(centres, 2)
    yield OutputPart(head.boxes, "boxes", reference.boxes[rows] - origins, candidate.boxes[others] - origins)
    if reference.extras.shape[1] and not head.oriented:  # an angle wraps around, so it is judged by overlap alone
        first, second = shape.comparable(reference, rows, centres), shape.comparable(candidate, others, centres)
        yield OutputPart(head.boxes, shape.extras, first, second)
    if isinstance(shape, Keypoints) and shape.dimensions == 3:
        yield OutputPart(
            head.boxes, "visibility", shape.visibility(reference, rows), shape.visibility(candidate, others)
        )
    if head.prototypes and reference.prototypes is not None and candidate.prototypes is not None:
        yield OutputPart(head.prototypes, None, reference.prototypes, candidate.prototypes)


def _confident(frame: Frame) -> np.ndarray:
    """Returns the rows whose boxes are compared: the confident ones or, if all anchors are background, the best."""
    if frame.classes is not None:
        return np.flatnonzero(frame.best >= CONFIDENT)[:MAX_DETECTIONS]
    return np.flatnonzero(frame.best >= min(CONFIDENT, frame.best.max(initial=0) / 2))


def _ranked_scores(*frames: Frame) -> np.ndarray:
    """Returns each frame's scores sorted and zero-padded, so that the order of detections does not matter."""
    ranked = np.zeros((len(frames), max(len(frame.scores) for frame in frames)))
    for row, frame in zip(ranked, frames, strict=True):
        row[: len(frame.scores)] = -np.sort(-frame.scores)
    return ranked


def _nearest(reference: Frame, rows: np.ndarray, candidate: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Pairs rows with the candidate's closest boxes, except those that may have dropped under the graph's threshold."""
    if not len(candidate.boxes):
        return rows[:0], rows[:0]
    rows = rows[reference.scores[rows] >= min(2 * CONFIDENT, 2 * candidate.scores.min())]
    distances = np.square(reference.boxes[rows, None] - candidate.boxes[None]).sum(axis=2)
    return rows, distances.argmin(axis=1)
