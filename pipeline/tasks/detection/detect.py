"""Detection, instance segmentation, pose and oriented boxes: one task, which a `Head` reads and a shape measures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Batch, Instance, Sample
from pipeline.tasks.detection.boxes import within_image
from pipeline.tasks.detection.comparison import Objects, frame_parts, joined, pair_objects
from pipeline.tasks.detection.expected_ap import ObjectTable, ap_contributions, losses, precision_and_recall
from pipeline.tasks.detection.frames import MAP_MIN_CONF, Frame
from pipeline.tasks.detection.head import FinalHead, Head
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.detection.mean_ap import Matches, WeightedAp, match
from pipeline.tasks.detection.shapes import Boxes, Keypoints, OrientedBoxes
from pipeline.tasks.images import input_size
from pipeline.tasks.task import (
    POINTS,
    AtConfidence,
    MetricFunction,
    OutputPart,
    PredictionView,
    Task,
    TaskMetrics,
    as_expected,
    ratio,
)

MAX_SHOWN_BOXES = 50  # chosen: more boxes would cover the report's thumbnail
MIN_TOTAL_AP = 0.75  # chosen: what one object at a score of 0.77 adds. Less may be lost by chance
BOX_METRIC = "box mAP50-95"  # the second metric, where the first is of masks or keypoints
AT_50, AT_75 = 0, 5  # indices of IoU 0.5 and 0.75 among COCO's thresholds


class DetectionMatches(NamedTuple):
    """One image's detections matched to its labels."""

    boxes: Matches
    shapes: Matches | None  # masks or keypoints


@dataclass(frozen=True, kw_only=True)
class Detect(Task):
    """The tasks `detect`, `segment`, `pose` and `obb`."""

    head: Head
    shape: Boxes = Boxes()
    classes: int | None = None  # unknown for a graph that outputs final detections
    conf: float = 0.25  # Ultralytics' default
    label_classes: tuple[int, ...] = ()  # the model's index of each class of the labels, where the two differ
    has_queries: bool = False  # a transformer's decoder gives the detections
    # What one batch showed, until the layout is decided.
    rival_layouts: tuple[str, ...] = field(default=(), compare=False)
    seen_classes: frozenset[int] = field(default=frozenset(), compare=False)

    @property
    def name(self) -> str:
        return self.shape.task

    @property
    def decoded(self) -> tuple[str, ...]:
        return self.head.outputs

    @property
    def _final(self) -> bool:
        return isinstance(self.head, FinalHead)

    def fits(self, output: str, reference: tuple[int, ...], candidate: tuple[int, ...]) -> bool:
        if output not in self.decoded:
            return super().fits(output, reference, candidate)
        return self.head.fits(output, reference, candidate)

    @property
    def layout(self) -> str:
        by_id = self.label_classes and self.head.background is None
        return self.head.explain() + ("; classes are COCO's category ids" if by_id else "")

    def split(self, arrays: Arrays, batch: Batch) -> list[Arrays]:
        samples = super().split(arrays, batch)
        if batch.stacked and self.head.boxes in arrays:
            return [outputs | self.head.of_image(arrays, image) for image, outputs in enumerate(samples)]
        return samples

    def predict(self, outputs: Arrays, feed: Arrays) -> list[Frame]:
        return self.head.frames(outputs, input_size(feed))

    def parts(self, reference: list[Frame], candidate: list[Frame]) -> Iterator[OutputPart]:
        for first, second in zip(reference, candidate, strict=True):
            yield from frame_parts(first, second, self.head, self.shape)

    def agree(self, reference: list[Frame], candidate: list[Frame]) -> Objects:
        own_nms = isinstance(self.head, DecoderHead)
        pairs = zip(reference, candidate, strict=True)
        return joined([pair_objects(first, second, self.shape, own_nms) for first, second in pairs])

    def loss(self, agreement: Objects) -> float:
        return float(losses(agreement, self.shape).sum())

    def share_lost(self, agreement: Objects) -> float:
        total = float(ap_contributions(agreement).sum())
        lost = losses(agreement, self.shape)[~agreement.is_tie]
        return float(lost.sum()) / max(total, MIN_TOTAL_AP)

    def estimate(self, agreements: Sequence[Objects]) -> TaskMetrics | None:
        return ObjectTable(agreements, self._final, self.has_queries).estimate(self.shape, self.conf)

    def grade(self, prediction: list[Frame], sample: Sample) -> DetectionMatches | None:
        if sample.instances is None or len(prediction) != 1:
            return None
        if self.label_classes:
            mapped = (replace(each, class_index=self.label_classes[each.class_index]) for each in sample.instances)
            sample = replace(sample, instances=tuple(mapped))
        for instance in sample.instances or ():
            self._check(instance, sample)
        frame, found = prediction[0], prediction[0].detections(MAP_MIN_CONF)
        shapes = None if self.shape == Boxes() else match(frame, found, sample, self.shape)
        return DetectionMatches(match(frame, found, sample, Boxes()), shapes)

    def _check(self, instance: Instance, sample: Sample) -> None:
        if self.classes is not None and not 0 <= instance.class_index < self.classes:
            raise InputError(
                f"{sample.name} has an object of class {instance.class_index}, but the model has {self.classes} "
                "classes. Use the labels that it was trained for."
            )
        points = len(instance.keypoints or ()) // 3
        if isinstance(self.shape, Keypoints) and points not in (0, self.shape.points):
            raise InputError(
                f"{sample.name} has {points} keypoints for an object, but the model has {self.shape.points}. "
                "Use the labels that it was trained for."
            )

    def score(
        self,
        reference: Sequence[DetectionMatches],
        candidate: Sequence[DetectionMatches],
        agreements: Sequence[Objects],
    ) -> TaskMetrics:
        box_matches = [each.boxes for each in reference], [each.boxes for each in candidate]
        classes = self.classes or _class_count([*box_matches[0], *box_matches[1]])
        box_ap = _curves(box_matches, classes)
        at_conf = self._at_confidence(box_ap, agreements)
        of_boxes = [each._replace(shape_change=each.box_change) for each in agreements]
        table = ObjectTable(of_boxes, self._final, self.has_queries)
        box_estimate = table.estimate(Boxes(), self.conf)
        shape_matches = _shape_matches(reference), _shape_matches(candidate)
        if any(len(image.truths) for image in shape_matches[0]):
            metrics = _mean_ap({self.shape.metric: _curves(shape_matches, classes), "box mAP": box_ap})
            expected = as_expected(self.estimate(agreements), metrics.names[0]) + as_expected(box_estimate, BOX_METRIC)
            pooled = self._pooled(shape_matches, agreements, self.shape)
            return TaskMetrics(metrics, at_conf, expected=expected, pooled=pooled, model_error=table.model_error)
        scoring = TaskMetrics(
            _mean_ap({"mAP": box_ap}),
            at_conf,
            expected=as_expected(box_estimate, "mAP50-95"),
            pooled=self._pooled(box_matches, of_boxes, Boxes()),
            model_error=table.model_error,
        )
        if self.shape == Boxes():
            return scoring
        note = f"The labels allow no {self.shape.metric}, so the metric is that of the boxes."
        return replace(scoring, notes=(note,), partial=True)

    def _pooled(
        self, sides: Sequence[list[Matches]], agreements: Sequence[Objects], shape: Boxes
    ) -> tuple[MetricFunction, MetricFunction] | None:
        """Returns the AP of all classes as one, and its estimate. Rare classes make most of mAP's chance."""
        if len(np.unique(np.concatenate([image.truths for image in sides[0]]))) < 2:
            return None
        as_one = [each._replace(classes=0 * each.classes) for each in agreements]
        estimate = ObjectTable(as_one, self._final, self.has_queries).estimate(shape, self.conf)
        if estimate is None:
            return None
        first, second = _curves([list(map(_as_one_class, side)) for side in sides], 1)

        def at(weights: np.ndarray) -> np.ndarray:
            return POINTS * np.array([[first.table(weights).mean()], [second.table(weights).mean()]])

        return MetricFunction(("AP",), at), as_expected(estimate, "AP")[0]

    def _at_confidence(self, sides: list[WeightedAp], agreements: Sequence[Objects]) -> AtConfidence:
        counts = np.stack([side.counts(self.conf, len(agreements)) for side in sides], axis=1)
        rates = MetricFunction(
            ("precision", "recall"), lambda weights: precision_and_recall(*(counts * weights).sum(axis=2))
        )
        first, second = counts[1].sum(axis=1).tolist()
        mean_score = ObjectTable(agreements, self._final).mean_score(self.conf)
        return AtConfidence(self.conf, rates, mean_score, (first, second))

    def show(self, prediction: list[Frame], sample: Sample) -> PredictionView:
        rows, classes, scores = prediction[0].detections(self.conf)
        corners = within_image(prediction[0].boxes[rows[:MAX_SHOWN_BOXES]], sample.geometry).tolist()
        boxes = zip(corners, scores.tolist(), map(self.class_name, classes.tolist()), strict=False)
        view = PredictionView(f"{len(rows)} at confidence {self.conf:g}", tuple(boxes))
        if isinstance(self.shape, OrientedBoxes):
            outlines = self.shape.outlines(prediction[0], rows[:MAX_SHOWN_BOXES], sample.geometry)
            return replace(view, outlines=tuple(map(tuple, outlines.reshape(-1, 8).tolist())))
        return view


def _class_count(images: Sequence[Matches]) -> int:
    return 1 + max(int(np.append(image.classes, image.truths).max(initial=0)) for image in images)


def _shape_matches(images: Sequence[DetectionMatches]) -> list[Matches]:
    return [image.shapes for image in images if image.shapes]


def _as_one_class(image: Matches) -> Matches:
    return image._replace(classes=np.zeros_like(image.classes), truths=np.zeros_like(image.truths))


def _curves(sides: Sequence[list[Matches]], classes: int) -> list[WeightedAp]:
    return [WeightedAp(side, classes) for side in sides]


def _mean_ap(kinds: dict[str, list[WeightedAp]]) -> MetricFunction:
    """Returns mAP50-95, mAP50 and mAP75 of each kind, given as [reference, candidate]. The first kind is the metric."""
    reference, candidate = zip(*kinds.values(), strict=True)
    names = []
    for kind in kinds:
        names += [f"{kind}50-95", f"{kind}50", f"{kind}75"]

    def at(weights: np.ndarray) -> np.ndarray:
        return np.stack([_figures(reference, weights), _figures(candidate, weights)])

    return MetricFunction(tuple(names), at, np.bincount(reference[0].matches.truths, minlength=reference[0].classes))


def _figures(kinds: Sequence[WeightedAp], weights: np.ndarray) -> np.ndarray:
    """Returns the three mAPs of each kind, then the per-class AP of the first."""
    tables = [kind.table(weights) for kind in kinds]
    means = []
    for table in tables:
        for part in (table, table[AT_50], table[AT_75]):
            means.append(ratio(np.nansum(part), np.isfinite(part).sum()))
    return POINTS * np.append(means, tables[0].mean(axis=0))
