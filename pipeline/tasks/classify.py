"""Classification: top-1 and top-5 with labels, and an estimate from the float model's probabilities without."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Sample
from pipeline.tasks.near_ties import MODEL_ERROR, TopClasses, expected_accuracy, joined_top_classes, top_classes
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    MetricFunction,
    PredictionView,
    Task,
    TaskMetrics,
    against_float,
    ratio,
    sample_indices,
    with_other_class,
)

TOP_K = 5  # ImageNet's top-5
# Noise t on the gap between two logits, with gaps spread evenly near 0, costs t**2 / 8 of expected accuracy for
# every t**2 / 6 of squared change in the probabilities.
ACCURACY_PER_SQUARED_CHANGE = 0.75
SAMPLES_PER_CHANGE = 50  # by judgement: a good INT8 classifier changes about one answer in this many
# Chosen bounds: a mean top probability under 1.5 times chance, and under 0.55, says nothing about the answers.
MIN_OVER_CHANCE, MIN_BINARY_CONFIDENCE = 1.5, 0.55
MIN_PROBABILITY = 1e-12  # keeps the logarithm finite
NEAR_CHANCE = (
    "The float model's probabilities are near chance on this data, so its logits were compared. "
    "Check the preprocessing, and use data like that of production."
)


class Answers(NamedTuple):
    """How the two models' top-1 answers compare, with one entry for each row of a sample."""

    answer: np.ndarray  # the float model's
    same: np.ndarray
    best: np.ndarray  # the float model's probability of its own answer
    kept: np.ndarray  # and of the candidate's
    squared_change: np.ndarray
    logit_noise: np.ndarray  # among the top classes
    top: TopClasses


class LabelRank(NamedTuple):
    """A sample's label, and its rank in one model's prediction."""

    label: int
    rank: int  # of the label among the answers; 0 is right
    answer: int


@dataclass(frozen=True, kw_only=True)
class Classify(Task):
    """The task `classify`, for one output of logits or probabilities."""

    tolerated_share = 1 / SAMPLES_PER_CHANGE / 4  # a changed answer between two classes turns both logits round
    output: str
    width: int  # of the output; one score decides between two classes
    scale: Literal["logits", "probabilities"]

    @property
    def name(self) -> str:
        return "classify"

    @property
    def classes(self) -> int:
        """The number of classes."""
        return max(self.width, 2)

    @property
    def scored(self) -> tuple[str, ...]:
        return (self.output,)

    def predict(self, outputs: Arrays, feed: Arrays) -> np.ndarray:
        """Returns log-probabilities, [rows, classes]."""
        values = outputs[self.output].reshape(-1, self.width).astype(np.float64)
        if self.width == 1:
            values = with_other_class(values, self.scale)
        if self.scale == "probabilities":
            return np.log(np.clip(values, MIN_PROBABILITY, 1))
        values -= values.max(axis=1, keepdims=True)
        return values - np.log(np.exp(values).sum(axis=1, keepdims=True))

    def agree(self, reference: np.ndarray, candidate: np.ndarray) -> Answers:
        rows, expected = np.arange(len(reference)), np.exp(reference)
        answer, given = reference.argmax(axis=1), candidate.argmax(axis=1)
        found = top_classes(reference, candidate)
        return Answers(
            answer,
            answer == given,
            expected[rows, answer],
            expected[rows, given],
            np.square(expected - np.exp(candidate)).sum(axis=1),
            np.take_along_axis(candidate - reference, found.classes, axis=1).var(axis=1),
            found,
        )

    def loss(self, agreement: Answers) -> float:
        return float(np.sum(agreement.best - agreement.kept + agreement.squared_change))

    def estimate(self, agreements: Sequence[Answers]) -> TaskMetrics | None:
        sample_of = sample_indices([len(each.answer) for each in agreements])
        rows = _joined(agreements)
        if not len(sample_of):
            return None
        if rows.best.mean() < min(MIN_OVER_CHANCE / self.classes, MIN_BINARY_CONFIDENCE):
            return _logit_signal(rows, sample_of, len(agreements))

        def at(weights: np.ndarray) -> np.ndarray:
            weight = weights[sample_of]
            best = np.bincount(rows.answer, weight * rows.best, self.classes)
            kept = np.bincount(rows.answer, weight * rows.kept, self.classes)
            predicted = ACCURACY_PER_SQUARED_CHANGE * (weight * rows.squared_change).sum()
            # Changed answers are rare, so what they cost beyond the predicted loss gets weight only as samples grow.
            excess = max(0, best.sum() - kept.sum() - predicted) * weight.sum() / (weight.sum() + SAMPLES_PER_CHANGE)
            overall = 1 - ratio(predicted + excess, best.sum())
            return against_float(np.r_[overall, ratio((weight * rows.same).sum(), weight.sum()), ratio(kept, best)])

        support = np.bincount(rows.answer, minlength=self.classes)
        metrics = MetricFunction(("estimated top-1 kept", "same answer as float"), at, support)
        errors = np.bincount(sample_of, rows.logit_noise, len(agreements)) / len(sample_of)
        return TaskMetrics(metrics, sample_errors=errors, model_error=USUAL_MODEL_ERROR)

    def grade(self, prediction: np.ndarray, sample: Sample) -> LabelRank | None:
        label = sample.class_index
        if label is None or len(prediction) != 1:
            return None
        if not 0 <= label < self.classes:
            raise InputError(f"{sample.name} has class {label}, but the model has {self.classes}. Check --classes.")
        values = prediction[0]
        rank = np.sum(values > values[label]) + np.sum(values[:label] == values[label])
        return LabelRank(label, int(rank), int(values.argmax()))

    def score(
        self, reference: Sequence[LabelRank], candidate: Sequence[LabelRank], agreements: Sequence[Answers]
    ) -> TaskMetrics:
        labels = np.array([graded.label for graded in reference])
        ranks = np.array([[graded.rank for graded in reference], [graded.rank for graded in candidate]])
        hits = {"top-1": ranks < 1}
        if self.classes > TOP_K:
            hits[f"top-{TOP_K}"] = ranks < TOP_K
        same = np.array([each.same[0] for each in agreements])
        hits["same answer as float"] = np.stack([np.ones_like(same), same])
        answers = np.array([graded.answer for graded in reference])
        return TaskMetrics(
            accuracy(hits, labels, self.classes),
            chance=chance_accuracy(labels, answers, self.classes),
            expected=(expected_accuracy("top-1", _joined(agreements).top, labels, self.classes),),
            model_error=MODEL_ERROR,
        )

    def show(self, prediction: np.ndarray, sample: Sample) -> PredictionView:
        best = np.argsort(-prediction[0], kind="stable")[:3]
        return PredictionView(
            ", ".join(f"{self.class_name(index)}: {np.exp(prediction[0, index]):.2f}" for index in best)
        )


def _joined(agreements: Sequence[Answers]) -> Answers:
    *columns, tops = zip(*agreements, strict=True)
    answer, same, best, kept, squared_change, logit_noise = map(np.concatenate, columns)
    return Answers(answer, same, best, kept, squared_change, logit_noise, joined_top_classes(tops))


def _logit_signal(rows: Answers, sample_of: np.ndarray, samples: int) -> TaskMetrics | None:
    """Holds the noise against the differences between the logits, for a model whose probabilities are near chance.

    Such probabilities would look unchanged even if every answer were another.
    """
    signal = np.bincount(sample_of, rows.top.gaps.var(axis=1), samples)
    noise = np.bincount(sample_of, rows.logit_noise, samples)
    if not signal.any():
        return None
    measure = MetricFunction(
        ("logit signal kept",), lambda weights: against_float(1 - ratio(weights @ noise, weights @ signal)[None])
    )
    return TaskMetrics(measure, sample_errors=noise / signal.sum(), notes=(NEAR_CHANCE,))


def accuracy(hits: dict[str, np.ndarray], labels: np.ndarray, classes: int) -> MetricFunction:
    """Returns a measure with the mean of each [2, samples] array in `hits`, then the first one's mean per class."""
    table = np.stack(list(hits.values()), axis=1).astype(np.float64)

    def at(weights: np.ndarray) -> np.ndarray:
        right = np.stack([np.bincount(labels, weights * side[0], classes) for side in table])
        by_class = ratio(right, np.bincount(labels, weights, classes))
        return POINTS * np.hstack([(table * weights).sum(axis=2) / weights.sum(), by_class])

    return MetricFunction(tuple(hits), at, np.bincount(labels, minlength=classes), step=POINTS / len(labels))


def chance_accuracy(labels: np.ndarray, answers: np.ndarray, classes: int) -> float:
    """Returns the accuracy that the same answers would have in a random order, in points."""
    if len(set(labels.tolist())) == 1:
        return POINTS / classes
    label_shares = np.bincount(labels, minlength=classes) / len(labels)
    answer_shares = np.bincount(answers, minlength=classes) / len(labels)
    return POINTS * float((label_shares * answer_shares).sum())
