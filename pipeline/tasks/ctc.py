"""Text recognition and speech recognition: greedy CTC decoding, judged by the character or word error rate."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.tasks.classify import ACCURACY_PER_SQUARED_CHANGE
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    MetricFunction,
    OutputPart,
    PredictionView,
    Task,
    TaskMetrics,
    against_float,
    ratio,
    softmax,
)

APOSTROPHES = str.maketrans("’ʼ", "''")
# Thai, kana and Chinese characters are written without spaces, so each counts as a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
Axes = Literal["NTC", "TNC", "NCT"]  # rows, time and classes
LEAST_PROBABILITY = 1e-4  # chosen: a character that never reaches it is left out of the comparison
# Wrong characters gather in a few doubtful words: wav2vec2 had 182 in 94 words, on clips that no benchmark uses.
WORDS_PER_WRONG_CHARACTER = 0.5
FEWEST_FRAMES = 64  # chosen: a line of some 25 characters, of which a third must change for it to count as lost
# Chosen: a character that moves by one frame then counts as under 1% of one that is lost.
WINDOW_SIGMA = 8
WINDOW_REACH = 3 * WINDOW_SIGMA


@dataclass(frozen=True)
class Spelling:
    """What of a text counts for one model. A label is not held to distinctions that the model cannot write."""

    by_word: bool
    has_space: bool
    has_case: bool

    @classmethod
    def of(cls, tokens: Sequence[str], by_word: bool) -> "Spelling":
        """Returns the spelling of a model that writes these tokens."""
        written = "".join(tokens)
        return cls(by_word, " " in written, any(map(str.isupper, written)) and any(map(str.islower, written)))

    def units(self, text: str) -> list[str]:
        """Returns the words without case and punctuation, or else the characters with single spaces."""
        text = unicodedata.normalize("NFC", text)
        if self.by_word or not self.has_case:
            text = text.lower()
        if not self.by_word:
            return list((" " if self.has_space else "").join(text.split()))
        spoken = "".join(map(_unless_punctuation, text.translate(APOSTROPHES)))
        words = list(filter(None, (word.strip("'") for word in WORD.findall(spoken))))
        return words if self.has_space else list("".join(words))


def edits(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns the fewest substitutions, deletions and insertions that turn one into the other."""
    from rapidfuzz.distance import Levenshtein  # a device that only serves does not have it

    return Levenshtein.distance(first, second)


def _unless_punctuation(character: str) -> str:
    is_punctuation = unicodedata.category(character).startswith("P") and character != "'"
    return " " if is_punctuation else character


class Line(NamedTuple):
    """One row's prediction."""

    text: str
    score: float  # the mean probability of its characters
    probabilities: np.ndarray  # [frames, classes], or of a served graph's best classes alone
    classes: np.ndarray | None = None  # those classes


class Changes(NamedTuple):
    """How one sample's two transcripts compare, in words or in characters."""

    length: int  # of the float model's
    edits: int
    expected: float  # the errors that the candidate is expected to add
    noise: float  # a smooth stand-in for those


class Errors(NamedTuple):
    """One model's transcript against the label."""

    label: list[str]
    given: list[str]
    edits: int


@dataclass(frozen=True, kw_only=True)
class Ctc(Task):
    """The task `ctc`, for one output with class scores at each step in time."""

    output: str
    scale: Literal["logits", "probabilities"]
    tokens: tuple[str, ...]  # what each class writes; the blank writes nothing
    speech: bool = False
    axes: Axes = "NTC"
    best_classes: str | None = None  # a served graph's output with the classes that `output` has scores for

    @property
    def name(self) -> str:
        return "ctc"

    @property
    def decoded(self) -> tuple[str, ...]:
        return (self.output, self.best_classes) if self.best_classes else ()

    @property
    def scored(self) -> tuple[str, ...]:
        return self.decoded or (self.output,)

    @property
    def metric(self) -> str:
        """The name of the metric, which is higher where there are fewer errors."""
        return "100-WER" if self._counts_words else "100-CER"

    def split(self, arrays: Arrays, batch: Batch) -> list[Arrays]:
        rows = super().split(arrays, batch)
        if self.axes == "TNC" and batch.stacked and self.output in arrays:
            for row, own in enumerate(rows):
                own[self.output] = arrays[self.output][:, row : row + 1]
        return rows

    def predict(self, outputs: Arrays, feed: Arrays) -> list[Line]:
        """Returns a line for each row."""
        scores = outputs[self.output].transpose([self.axes.index(axis) for axis in "NTC"])
        if self.scale == "logits":
            scores = softmax(scores, axis=2)
        if self.best_classes is None:
            return [self._line(row, None) for row in scores]
        classes = outputs[self.best_classes].clip(0, len(self.tokens) - 1)
        return list(map(self._line, scores, classes))

    def parts(self, reference: list[Line], candidate: list[Line]) -> Iterator[OutputPart]:
        if self.best_classes:
            yield OutputPart(self.output, None, self._frames(reference), self._frames(candidate), probabilities=True)

    def dense_parts(self, reference: Arrays, candidate: Arrays, predictions: tuple[Any, Any]) -> Iterator[OutputPart]:
        if self.scale == "logits":
            yield from super().dense_parts(reference, candidate, predictions)
            return
        others = {name: array for name, array in reference.items() if name != self.output}
        yield from super().dense_parts(others, candidate, predictions)
        # One doubtful character is most of a short word. So such a word is judged as the start of a longer line.
        first, second = map(self._frames, predictions)
        blanks = np.zeros((max(FEWEST_FRAMES - len(first), 0), len(self.tokens)), first.dtype)
        blanks[:, self.tokens.index("")] = 1
        yield OutputPart(self.output, None, np.vstack([first, blanks]), np.vstack([second, blanks]), probabilities=True)

    def agree(self, reference: list[Line], candidate: list[Line]) -> Changes:
        rows = [self._changes(first, second) for first, second in zip(reference, candidate, strict=True)]
        return Changes(*map(sum, zip(*rows, strict=True)))

    def loss(self, agreement: Changes) -> float:
        return agreement.edits + agreement.expected

    def estimate(self, agreements: Sequence[Changes]) -> TaskMetrics | None:
        length, changed, expected, noise = np.array(agreements, np.float64).T
        if not length.any():
            return None

        def at(weights: np.ndarray) -> np.ndarray:
            return against_float(1 - ratio(np.array([weights @ expected, weights @ changed]), weights @ length))

        measure = MetricFunction((f"estimated {self.metric} kept", f"{self.metric} against float"), at)
        return TaskMetrics(measure, sample_errors=noise / length.sum(), model_error=USUAL_MODEL_ERROR)

    def grade(self, prediction: list[Line], sample: Sample) -> Errors | None:
        if sample.transcript is None or len(prediction) != 1:
            return None
        label, given = self._spelling.units(sample.transcript), self._spelling.units(prediction[0].text)
        return Errors(label, given, edits(label, given))

    def score(
        self, reference: Sequence[Errors], candidate: Sequence[Errors], agreements: Sequence[Changes]
    ) -> TaskMetrics | None:
        length = np.array([len(graded.label) for graded in reference], np.float64)
        if not length.any():
            return None
        errors = np.array([[graded.edits for graded in reference], [graded.edits for graded in candidate]], np.float64)
        expected = np.stack([errors[0], errors[0] + [each.expected for each in agreements]])

        def accuracy(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return POINTS * np.maximum(1 - ratio(counts @ weights, length @ weights), 0)[:, None]

        def at(weights: np.ndarray) -> np.ndarray:
            return np.column_stack([accuracy(errors, weights), POINTS * (errors == 0) @ weights / weights.sum()])

        return TaskMetrics(
            MetricFunction((self.metric, "exact transcripts"), at, step=POINTS / length.sum()),
            chance=_chance(reference),
            expected=(MetricFunction((self.metric,), lambda weights: accuracy(expected, weights)),),
            model_error=USUAL_MODEL_ERROR,
        )

    def show(self, prediction: list[Line], sample: Sample) -> PredictionView:
        return PredictionView(" / ".join(line.text for line in prediction) or "(no text)")

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling.of(self.tokens, by_word=self.speech)

    @property
    def _counts_words(self) -> bool:
        return self.speech and self._spelling.has_space

    @cached_property
    def _writes(self) -> np.ndarray:
        """Whether each class writes anything."""
        return np.array([token != "" for token in self.tokens])

    def _line(self, probabilities: np.ndarray, classes: np.ndarray | None) -> Line:
        """Writes each run of one class once."""
        best = probabilities.argmax(axis=1) if classes is None else classes[:, 0]
        starts = (np.diff(best, prepend=-1) != 0) & self._writes[best]
        text = "".join(self.tokens[index] for index in best[starts].tolist())
        text = " ".join(text.split()) if self.speech else text.strip()
        score = float(probabilities[starts].max(axis=1).mean()) if starts.any() else 0.0
        return Line(text, score, probabilities, classes)

    def _frames(self, lines: Sequence[Line]) -> np.ndarray:
        """Returns every class's probability in each of the lines' frames."""
        tables = []
        for line in lines:
            table = line.probabilities.clip(0, 1)
            if line.classes is not None:
                given, table = table, np.zeros((len(table), len(self.tokens)), table.dtype)
                np.put_along_axis(table, line.classes, given, axis=1)
            tables.append(table)
        return np.concatenate(tables)

    def _changes(self, reference: Line, candidate: Line) -> Changes:
        first, second = self._spelling.units(reference.text), self._spelling.units(candidate.text)
        changed = edits(first, second)
        before, after = self._frames([reference]), self._frames([candidate])
        is_likely = np.maximum(before, after).max(axis=0, initial=0) >= LEAST_PROBABILITY
        characters = is_likely & self._writes
        smooth = _added_errors(before[:, characters], after[:, characters])
        if self._counts_words:
            smooth *= WORDS_PER_WRONG_CHARACTER
        # A change can mend only what the float model may have had wrong. Any more than that is a loss for certain.
        certain = changed - 2 * float((1 - before.max(axis=1)).sum())
        expected = min(max(smooth, certain), max(len(first), changed, 1))
        return Changes(len(first), changed, expected, _noise(before[:, is_likely], after[:, is_likely]))


def _noise(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Returns the squared change of the probabilities' roots, which unlike a few near ties is steady."""
    return float(np.square(np.sqrt(reference, dtype=np.float64) - np.sqrt(candidate, dtype=np.float64)).sum())


def _chance(grades: Sequence[Errors]) -> float:
    """Returns the score of the same transcripts against other samples' labels, in points."""
    ordered = sorted(grades)
    half = len(ordered) // 2
    wrong = length = 0
    for graded, other in zip(ordered, ordered[half:] + ordered[:half], strict=True):
        if other.label != graded.label:
            wrong += edits(other.label, graded.given)
            length += len(other.label)
    return POINTS * max(1 - wrong / length, 0) if length else 0.0


def _added_errors(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Returns the errors that a candidate is expected to add, from probabilities [frames, characters] without blanks.

    Most changes of a frame only move a character to the next frame, which leaves the text as it is. So the two models
    are compared by how often they expect each character around each place, and not frame by frame.
    """
    if not reference.size:
        return 0.0
    change = _starts(candidate) - _starts(reference)
    # As for a classifier, what the characters lose is gained by another answer: that nothing is written here.
    change = np.column_stack([change, -change.sum(axis=1)])
    window = cv2.getGaussianKernel(2 * WINDOW_REACH + 1, WINDOW_SIGMA)
    window = window / np.linalg.norm(window)
    padded = np.pad(change, [(WINDOW_REACH, WINDOW_REACH), (0, 0)])
    nearby = cv2.filter2D(padded, -1, window, borderType=cv2.BORDER_CONSTANT)
    return ACCURACY_PER_SQUARED_CHANGE * float(np.square(nearby).sum())


def _starts(probabilities: np.ndarray) -> np.ndarray:
    """Returns the chance that each frame writes each character. It does not where the frame before has it too."""
    starts = probabilities.astype(np.float64)
    starts[1:] *= 1 - probabilities[:-1]
    return starts
