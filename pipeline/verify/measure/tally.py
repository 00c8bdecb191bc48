"""What is kept of each sample while two runners are compared. Tallies of consecutive shards join exactly."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.core.samples import Batch
from pipeline.core.sqnr import ErrorSums
from pipeline.tasks.reading import Reading, Screened
from pipeline.tasks.task import PredictionView, Task, TaskMetrics
from pipeline.verify.measure.evaluation import Basis, Box, FeedShapes, WorstSample
from pipeline.verify.measure.local_error import PartSums, part_sums
from pipeline.verify.measure.output_error import ErrorTable, PartKey, noise_shares, sum_parts

WORST_KEPT, SHOWN_CHARACTERS = 6, 400  # chosen: a few short examples for the report
NOTHING_PREDICTED = (
    "The float model predicts next to nothing on this data, so the outputs were compared as raw tensors. "
    "Check the preprocessing, and use data like that of production."
)


class SampleRecord(NamedTuple):
    """The comparison of one sample. Each pair is (reference, candidate)."""

    sums: dict[PartKey, ErrorSums]
    agreement: Any
    grades: tuple[Any, Any]
    user_metric: tuple[Any, Any]


def reading_errors(task: Task, first: Reading, second: Reading) -> dict[PartKey, ErrorSums]:
    """Returns the error sums of each part of one sample's outputs."""
    return sum_parts(
        [*task.parts(first.prediction, second.prediction), *task.plain_parts(first.outputs, second.outputs)]
    )


@dataclass
class Tally:
    """The per-sample records, worst examples and faults of one candidate."""

    records: list[SampleRecord] = field(default_factory=list)
    worst: list[WorstSample] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # the first of each output
    non_finite: Counter[str] = field(default_factory=Counter)
    local: dict[PartKey, PartSums] = field(default_factory=dict)
    most_lost: tuple[float, str] = (0.0, "")  # the largest `Task.share_lost`, and its sample
    feeds: dict[str, FeedShapes] = field(default_factory=dict)

    def add(self, task: Task, reference: Reading, candidate: Reading) -> None:
        """Records the comparison of one sample."""
        predictions = reference.prediction, candidate.prediction
        sums = reading_errors(task, reference, candidate)
        grades, user_metric = (reference.grade, candidate.grade), (reference.user_metric, candidate.user_metric)
        self.records.append(SampleRecord(sums, task.agree(*predictions), grades, user_metric))

    def add_example(self, task: Task, reference: Reading, candidate: Reading) -> None:
        """Lists the sample that was added last among the report's examples, if the two models differ on it."""
        record, sample = self.records[-1], reference.sample
        loss = _worst_noise(record) if record.agreement is None else task.loss(record.agreement)
        if loss > 0 or task.layout:  # a picture also shows whether the layout was read rightly
            first, second = (task.show(reading.prediction, sample) for reading in (reference, candidate))
            text = f"Label: {sample.transcript}" if sample.transcript else sample.text
            example = WorstSample(
                name=sample.name,
                image=str(sample.image) if sample.image else None,
                loss=loss,
                reference_says=first.text,
                candidate_says=second.text,
                reference_boxes=_boxes(first),
                candidate_boxes=_boxes(second),
                text=text and text[:SHOWN_CHARACTERS],
                pictures=tuple(_png(view.picture) for view in (first, second) if view.picture is not None),
                overlaid=first.picture is not None and first.picture.shape[2] == 4,
            )
            self.worst.append(example)

    def add_local(self, task: Task, reference: Reading, candidate: Reading) -> None:
        """Records what the worst cases need of the sample that was added last."""
        name = reference.sample.name
        self.most_lost = max(self.most_lost, (task.share_lost(self.records[-1].agreement), name))
        for part in task.dense_parts(
            reference.outputs, candidate.outputs, (reference.prediction, candidate.prediction)
        ):
            sums = part_sums(name, part, reference.feed)
            self.local.setdefault((part.output, part.name), PartSums(part.probabilities)).extend(sums)

    def add_shapes(self, batch: Batch) -> None:
        """Records the shapes of the batch's feed."""
        shapes = {name: array.shape for name, array in batch.feed.items()}
        self.feeds[str(shapes)] = FeedShapes(shapes=shapes, batches=len(batch.samples), first=batch.samples[0].name)

    def add_faults(self, screened: Screened, batch: Batch) -> None:
        """Records the first fault of each output, and counts non-finite values."""
        for output, fault in screened.faults.items():
            self.faults.setdefault(output, f"{fault}, first in the batch that starts with {batch.samples[0].name}.")
        self.non_finite += screened.non_finite

    def extend(self, later: "Tally") -> None:
        """Appends the tally of the samples that follow."""
        self.records += later.records
        self.worst = sorted(self.worst + later.worst, key=lambda example: -example.loss)[:WORST_KEPT]
        self.faults.update((output, fault) for output, fault in later.faults.items() if output not in self.faults)
        self.non_finite += later.non_finite
        self.most_lost = max(self.most_lost, later.most_lost)
        for key, sums in later.local.items():
            self.local.setdefault(key, PartSums(sums.probabilities)).extend(sums)
        for text, feed in later.feeds.items():
            known = self.feeds.get(text)
            self.feeds[text] = known.model_copy(update={"batches": known.batches + feed.batches}) if known else feed

    def errors(self) -> ErrorTable:
        """Returns the output error of every sample."""
        return ErrorTable([record.sums for record in self.records])

    def agreements(self) -> Sequence[Any]:
        """Returns the result of `Task.agree` for every sample."""
        return [record.agreement for record in self.records]

    def without_labels(self, task: Task, errors: ErrorTable) -> tuple[Basis, TaskMetrics]:
        """Returns the task's label-free estimate or, if it has none, the output error as a metric."""
        if estimate := task.estimate(self.agreements()):
            return "float", estimate
        notes = () if task.name == "raw" else (NOTHING_PREDICTED,)
        return "outputs", replace(errors.scoring(), notes=notes)


def _worst_noise(record: SampleRecord) -> float:
    powers = np.reshape([(sums.signal, sums.noise) for sums in record.sums.values()], (-1, 2))
    return float(noise_shares(*powers.T).max(initial=0))


def _boxes(shown: PredictionView) -> tuple[Box, ...]:
    outlines = shown.outlines or [()] * len(shown.boxes)
    pairs = zip(shown.boxes, outlines, strict=True)
    return tuple(
        Box(xyxy=xyxy, score=score, class_name=name, corners=outline) for (xyxy, score, name), outline in pairs
    )


def _png(pixels: np.ndarray) -> str:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
