"""Embeddings: the cosine to the float model's vector and, with classes as labels, nearest-neighbour accuracy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.samples import Arrays, Sample
from pipeline.tasks.classify import accuracy
from pipeline.tasks.near_ties import TopClasses, expected_accuracy, joined_top_classes, top_classes
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    MetricFunction,
    OutputPart,
    Task,
    TaskMetrics,
    against_float,
    ratio,
)

QUERIES_AT_ONCE = 256  # chosen, to bound the memory of the cosine matrix
NEIGHBOUR_ACCURACY = "nearest-neighbour accuracy"
USUAL_GAP = 2.0  # chosen: about the median gap between a calibrated classifier's two best logits


class Embedding(NamedTuple):
    """One sample's output and its L2-normalized vectors."""

    values: np.ndarray  # the output without its padding tokens
    directions: np.ndarray  # [rows, width], each of length 1 or 0


class LabelledVector(NamedTuple):
    """A normalized vector with its sample's class."""

    label: int
    direction: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Embed(Task):
    """The task `embed`, for one output of vectors or token embeddings."""

    output: str
    tokens: bool = False  # the output is [rows, tokens, width], to be mean-pooled
    mask: str | None = None  # the input that marks real tokens

    @property
    def name(self) -> str:
        return "embed"

    @property
    def decoded(self) -> tuple[str, ...]:
        return (self.output,)

    def predict(self, outputs: Arrays, feed: Arrays) -> Embedding:
        values = np.atleast_2d(outputs[self.output]).astype(np.float64)
        if self.tokens:
            real = np.ones(values.shape[:2], bool)
            if self.mask is not None and feed[self.mask].shape == real.shape:
                real = feed[self.mask] != 0
            values, vectors = values[real], (values * real[..., None]).sum(axis=1)
        else:
            vectors = values.reshape(len(values), -1)
        return Embedding(values, np.nan_to_num(ratio(vectors, np.linalg.norm(vectors, axis=1, keepdims=True))))

    def parts(self, reference: Embedding, candidate: Embedding) -> Iterator[OutputPart]:
        yield OutputPart(self.output, None, reference.values, candidate.values)

    def dense_parts(
        self, reference: Arrays, candidate: Arrays, predictions: tuple[Embedding, Embedding]
    ) -> Iterator[OutputPart]:
        yield from super().dense_parts(reference, candidate, predictions)
        yield from self.parts(*predictions)

    def agree(self, reference: Embedding, candidate: Embedding) -> np.ndarray:
        """Returns the cosine of each row whose float vector is not zero."""
        cosines = (reference.directions * candidate.directions).sum(axis=1)
        cosines[(reference.directions == candidate.directions).all(axis=1)] = 1
        return cosines[reference.directions.any(axis=1)]

    def loss(self, agreement: np.ndarray) -> float:
        return float(1 - agreement.min(initial=1))

    def estimate(self, agreements: Sequence[np.ndarray]) -> TaskMetrics | None:
        sums, counts = np.array([(each.sum(), len(each)) for each in agreements]).T
        if not counts.any():
            return None

        def at(weights: np.ndarray) -> np.ndarray:
            return against_float(ratio((weights * sums).sum(), (weights * counts).sum())[None])

        return TaskMetrics(MetricFunction(("mean cosine",), at), sample_errors=(counts - sums) / counts.sum())

    def grade(self, prediction: Embedding, sample: Sample) -> LabelledVector | None:
        if sample.class_index is None or len(prediction.directions) != 1:
            return None
        return LabelledVector(sample.class_index, prediction.directions[0].astype(np.float32))

    def score(
        self, reference: Sequence[LabelledVector], candidate: Sequence[LabelledVector], agreements: Sequence[np.ndarray]
    ) -> TaskMetrics | None:
        labels = np.array([labelled.label for labelled in reference])
        if not 1 < len(set(labels)) < len(labels):
            return None
        present, places = np.unique(labels, return_inverse=True)
        tops, answers = [], []
        for expected, given in zip(_class_scores(reference, places), _class_scores(candidate, places), strict=True):
            tops.append(top_classes(expected, given))
            answers.append([expected.argmax(axis=1), given.argmax(axis=1)])
        hits = np.hstack(answers) == places
        counts = np.bincount(labels)
        return TaskMetrics(
            accuracy({NEIGHBOUR_ACCURACY: hits}, labels, len(counts)),
            chance=POINTS * float((counts * (counts - 1)).sum()) / (len(labels) * (len(labels) - 1)),
            expected=(
                expected_accuracy(NEIGHBOUR_ACCURACY, _as_logits(joined_top_classes(tops)), places, len(present)),
            ),
            model_error=USUAL_MODEL_ERROR,
        )


def _class_scores(labelled: Sequence[LabelledVector], classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each sample's cosine to the nearest other sample of every class, as [some samples, classes]."""
    directions = np.stack([each.direction for each in labelled])
    order = np.argsort(classes, kind="stable")
    class_starts = np.unique(classes[order], return_index=True)[1]
    for start in range(0, len(directions), QUERIES_AT_ONCE):
        cosines = directions[start : start + QUERIES_AT_ONCE] @ directions.T
        np.fill_diagonal(cosines[:, start:], -2)  # under any cosine
        yield np.maximum.reduceat(cosines[:, order], class_starts, axis=1).astype(np.float64)


def _as_logits(cosines: TopClasses) -> TopClasses:
    """Scales gaps between cosines to the size of logits, from where the labels calibrate them."""
    scale = USUAL_GAP / (np.median(cosines.gaps[:, 1]) or 1)
    return TopClasses(cosines.classes, scale * cosines.gaps, scale * cosines.gap_changes, scale * cosines.given_gap)
