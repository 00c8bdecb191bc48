"""What a kind of model must provide to be evaluated. The base class is the task `raw`, which compares tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.tasks.outputs.rankings import Paired, paired_outputs
from pipeline.tasks.outputs.sections import Section, cut
from pipeline.tasks.outputs.selections import Selection, equal_except_axis
from pipeline.tasks.outputs.squeezed import unsqueezed

ANY_ORDER = "in any order"
POINTS = 100.0  # metrics run from 0 to 100
# Chosen: a loss that is estimated from the float model's scores alone may be off by this share of itself.
USUAL_MODEL_ERROR = 0.75


@dataclass(frozen=True)
class OutputPart:
    """Corresponding values of the two models, from one output or one part of it."""

    output: str
    name: str | None
    reference: np.ndarray
    candidate: np.ndarray
    discrete: bool = False
    probabilities: bool = False


@dataclass(frozen=True)
class MetricFunction:
    """Metrics as a function of per-sample weights, which is all that a bootstrap needs.

    `at(weights)` has a row for the reference and one for the candidate, and NaN where a figure is undefined.
    Its columns are `names`, then one for each class if there is a `support`.
    """

    names: tuple[str, ...]
    at: Callable[[np.ndarray], np.ndarray]
    support: np.ndarray | None = None
    step: float = 0.0  # for right-or-wrong metrics: the change, in points, that one sample can make


@dataclass(frozen=True)
class AtConfidence:
    """A detector's precision, recall and mean score at the deployed confidence threshold."""

    conf: float
    rates: MetricFunction  # precision, recall
    mean_score: MetricFunction
    detections: tuple[int, int]


@dataclass(frozen=True)
class TaskMetrics:
    """A task's metrics over a data set. The first figure of `metrics` is the one that the gate checks."""

    metrics: MetricFunction
    at_conf: AtConfidence | None = None
    sample_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # each sample's part of `error`
    notes: tuple[str, ...] = ()
    chance: float = 0.0  # the first metric of answers that have nothing to do with the labels
    partial: bool = False  # the labels cover only part of the predictions
    # With labels: what the comparison with the float model expects of some of `metrics`, under their names.
    expected: tuple[MetricFunction, ...] = ()
    # With labels: the first metric with all classes as one, as the labels show it and as it is expected.
    pooled: tuple[MetricFunction, MetricFunction] | None = None
    model_error: float = 0.0  # how far off an estimated loss may be with any amount of data, as a share of itself

    @property
    def error(self) -> float:
        """A smooth measure that is about additive over sources of noise; 0 is identical."""
        return max(float(self.sample_errors.sum()), 0.0)


@dataclass(frozen=True)
class PredictionView:
    """A prediction as a report shows it. A box is (xyxy in the original image, score, class name)."""

    text: str = ""
    boxes: tuple[tuple[Any, float, str], ...] = ()
    outlines: tuple[tuple[float, ...], ...] = ()  # the corners of each box, where it is oriented
    picture: np.ndarray | None = None  # RGB in place of the sample's image, or RGBA to lay over it


@dataclass(frozen=True, kw_only=True)
class Task:
    """Decodes a model's outputs and scores them. Picklable, and safe to use from several threads.

    A prediction lives only as long as its batch. Agreements and grades are kept for every sample, so they are small.
    """

    # The share of samples whose few outputs may be lost, because the task's metric counts each as one wrong answer.
    tolerated_share: ClassVar[float] = 0.0
    sections: Mapping[str, tuple[Section, ...]] = field(default_factory=dict)
    selections: Mapping[str, Selection] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    heads: Mapping[str, str] = field(default_factory=dict)  # the tensor that each output shows, such as its logits
    squeezed: tuple[str, ...] = ()  # the outputs that it reads and that have no batch axis
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was not understood of the outputs

    @property
    def name(self) -> str:
        """The task's name, as --task spells it."""
        return "raw"

    @property
    def layout(self) -> str | None:
        """How the outputs are read, in words, where there is more than one way."""
        return None

    @property
    def decoded(self) -> tuple[str, ...]:
        """The outputs that `parts` covers. The rest are compared as plain tensors."""
        return ()

    @property
    def scored(self) -> tuple[str, ...]:
        """The outputs that the task's metric reads. `raw` has none of its own."""
        return self.decoded

    def other_heads(self, outputs: Iterable[str], read: Iterable[str]) -> list[str]:
        """Returns the outputs about which a metric of the `read` ones says nothing."""
        covered = {self.heads.get(name, name) for name in read}
        return [name for name in outputs if self.heads.get(name, name) not in covered]

    def fits(self, output: str, reference: tuple[int, ...], candidate: tuple[int, ...]) -> bool:
        """Returns whether a candidate's output may have this shape."""
        selection = self.selections.get(output)
        if selection and selection.varies_in_length:
            return equal_except_axis(selection.axis, reference, candidate)
        return tuple(reference) == tuple(candidate)

    def split(self, arrays: Arrays, batch: Batch) -> list[Arrays]:
        """Returns each sample's rows, with the batch axis kept. An array without that axis goes to every sample."""
        if not batch.stacked:
            return [arrays]
        rows = len(batch.samples) + batch.padding
        samples = [dict(arrays) for _ in batch.samples]
        for name, array in arrays.items():
            is_a_list = name in self.selections and self.selections[name].lists_the_batch
            is_stacked = array.shape[:1] == (rows,) and not is_a_list
            if is_stacked or name in self.squeezed:  # the batch of a squeezed output is folded into its next axis
                for own, part in zip(samples, np.array_split(array, rows), strict=False):
                    own[name] = part
        return samples

    def read(self, outputs: Arrays, feed: Arrays) -> Any:
        """Decodes one sample's outputs, as the model gives them, into a prediction."""
        return self.predict(unsqueezed(outputs, self.squeezed), feed)

    def predict(self, outputs: Arrays, feed: Arrays) -> Any:
        """Decodes one sample's outputs, each with its batch axis, into a prediction."""
        return None

    def parts(self, reference: Any, candidate: Any) -> Iterator[OutputPart]:
        """Yields the parts of two predictions whose error is measured separately, such as boxes and scores."""
        return iter(())

    def plain_parts(self, reference: Arrays, candidate: Arrays) -> Iterator[OutputPart]:
        """Yields the parts of the outputs that the task does not decode."""
        ranked = {each.output: each for each in paired_outputs(self.selections, reference, candidate)}
        for name, array in reference.items():
            if name in self.decoded:
                continue
            selection = self.selections.get(name)
            is_listed = selection and selection.varies_in_length
            if name in ranked:
                yield from self._ranked_parts(array, ranked[name])
            elif selection and is_listed and not (selection.is_signal and array.shape == candidate[name].shape):
                yield OutputPart(name, ANY_ORDER, *selection.comparable(array, candidate[name]))
            else:
                yield from self._sections_of(name, array, candidate[name])

    def _ranked_parts(self, reference: np.ndarray, paired: Paired) -> Iterator[OutputPart]:
        for section, index in cut(self.sections.get(paired.output, ()), reference.shape):
            counts = paired.counts[index]
            first, second = reference[index][counts], paired.candidate[index][counts]
            discrete = section.discrete or reference.dtype.kind != "f"
            yield OutputPart(paired.output, section.name or ANY_ORDER, first, second, discrete)
        if paired.scores:  # a row that the candidate invents has no partner, and shows only here
            yield OutputPart(paired.output, "scores by rank", *paired.scores)

    def dense_parts(self, reference: Arrays, candidate: Arrays, predictions: tuple[Any, Any]) -> Iterator[OutputPart]:
        """Yields the parts whose values correspond one to one, so that each channel and value can be judged."""
        for name, array in reference.items():
            if name not in self.selections and name not in self.decoded:
                yield from self._sections_of(name, array, candidate[name])

    def _sections_of(self, name: str, reference: np.ndarray, candidate: np.ndarray) -> Iterator[OutputPart]:
        for section, index in cut(self.sections.get(name, ()), reference.shape):
            discrete = section.discrete or reference.dtype.kind != "f"
            yield OutputPart(name, section.name, reference[index], candidate[index], discrete, section.probabilities)

    def agree(self, reference: Any, candidate: Any) -> Any:
        """Compares two predictions without labels, and returns what `loss` and `estimate` need."""
        return None

    def loss(self, agreement: Any) -> float:
        """Returns how much one sample's predictions differ, to rank samples in the report."""
        return 0.0

    def share_lost(self, agreement: Any) -> float:
        """Returns how much of one sample's confident predictions is gone, for outputs that have no dense parts."""
        return 0.0

    def estimate(self, agreements: Sequence[Any]) -> TaskMetrics | None:
        """Estimates without labels the share of the metric kept, or returns None if float predicts nothing."""
        return None

    def grade(self, prediction: Any, sample: Sample) -> Any:
        """Compares one prediction with the sample's label, or returns None if it has no usable label."""
        return None

    def score(
        self, reference: Sequence[Any], candidate: Sequence[Any], agreements: Sequence[Any]
    ) -> TaskMetrics | None:
        """Returns the task's metric, from the grades of every sample."""
        return None

    def show(self, prediction: Any, sample: Sample) -> PredictionView:
        """Returns a prediction as text and boxes for the report."""
        return PredictionView()

    def class_name(self, index: int) -> str:
        """Returns the class's name, or its index as text if it has none."""
        return self.class_names[index] if 0 <= index < len(self.class_names) else str(index)


def ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """Divides, with NaN where the denominator is 0."""
    return np.asarray(numerator / np.where(np.asarray(denominator) == 0, np.nan, denominator))


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """Returns probabilities. SciPy has this too, but a device that only serves does not have SciPy."""
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def with_other_class(scores: np.ndarray, scale: str) -> np.ndarray:
    """Returns a binary model's one score, on axis 1, as the logits or probabilities of its two classes."""
    other = 1 - scores if scale == "probabilities" else 0 * scores
    return np.concatenate([other, scores], axis=1)


def against_float(retentions: np.ndarray) -> np.ndarray:
    """Returns the two rows of a metric without labels: 100 for the float model, and the retentions in points."""
    return POINTS * np.stack([np.where(np.isnan(retentions), np.nan, 1.0), np.clip(retentions, 0, 1)])


def as_expected(estimate: TaskMetrics | None, name: str) -> tuple[MetricFunction, ...]:
    """Returns a label-free estimate as the expectation of the labelled metric `name`."""
    if estimate is None:
        return ()
    return (MetricFunction((name,), lambda weights: estimate.metrics.at(weights)[:, :1]),)


def sample_indices(lengths: Sequence[int]) -> np.ndarray:
    """Returns the sample index of each entry, once the samples' entries are concatenated."""
    return np.repeat(np.arange(len(lengths)), lengths)
