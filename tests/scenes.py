"""Made-up model outputs with known labels, for testing tasks and comparisons without running a network."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.core.options import TaskHints
from pipeline.core.recipe import Recipe
from pipeline.core.samples import Batch, Geometry, Instance, Sample, Source
from pipeline.data.array_cache import CachedRunner
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.recognition.decide import recognize_task, task_for
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.judge import Judge
from tests.graphs import Net
from tests.views import HINTS

SIDE, CLASSES, ANCHORS, PER_OBJECT, OBJECTS, POINTS = 128, 3, 96, 5, 4, 5
NAMES = {"names": "{0: 'cat', 1: 'dog', 2: 'fox'}", "stride": "32"}
GEOMETRY = Geometry((256, 240), (SIDE, SIDE), (0.5, 0.5), (0.0, 4.0))


@dataclass(frozen=True)
class Numbered(Source):
    """A sample's feed is an image filled with its number."""

    samples: tuple
    numbers: tuple
    rows: int = 1
    labelled: bool = False
    class_names: tuple | None = None

    def __len__(self):
        return len(self.numbers)

    @property
    def batch_count(self):
        return -(-len(self) // self.rows)

    def batch(self, index):
        numbers = self.numbers[index * self.rows : (index + 1) * self.rows]
        column = np.resize(np.float32(numbers), self.rows).reshape(-1, 1, 1, 1)
        feed = {"x": np.broadcast_to(column, (self.rows, 3, SIDE, SIDE))}
        return Batch(feed, tuple(self.samples[number] for number in numbers), padding=self.rows - len(numbers))

    def subset(self, indices):
        return replace(self, numbers=tuple(self.numbers[index] for index in indices))

    def sample_names(self):
        return [self.samples[number].name for number in self.numbers]

    sample_hashes = sample_names

    def fingerprint(self):
        return str(self.numbers)


def numbered(count, label=None, images=True, **options):
    """`label(number)` gives the fields of a sample's label."""
    picture = {"image": Path("picture.png"), "geometry": GEOMETRY} if images else {}
    samples = tuple(Sample(f"s{number}", **picture, **(label(number) if label else {})) for number in range(count))
    return Numbered(samples, tuple(range(count)), labelled=label is not None, **options)


class Made:
    """A runner that gives `make(number)` for each row, and counts its calls."""

    label = "made up"

    def __init__(self, make):
        self.make, self.calls = make, 0

    def infer(self, feed):
        self.calls += 1
        rows = [self.make(int(number)) for number in feed["x"][:, 0, 0, 0]]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def task_of(model, outputs, hints, source=None):
    """Recognizes the task from these outputs, as those of the source's first batch or of a blank one."""
    blank = {spec.name: np.zeros(spec.static_shape) for spec in model.inputs if spec.static_shape}
    return recognize_task(model, outputs, hints, source, source.batch(0) if source else Batch(blank, ()))


def shell(outputs, metadata=(), op="Relu"):
    """A model with these output names, for what the choice of a task reads from the graph."""
    net = Net()
    net.metadata.update(metadata)
    net.input(shape=(1, 3, SIDE, SIDE))
    for name in outputs:
        net.op(op, *["x"] * (2 if op in ("Add", "Div") else 1))
        net.nodes[-1].output[0] = name
        net.output(name)
    return net.model()


def compare(make, changed, source, metadata=NAMES, op="Relu", **options):
    reference, recipe = Made(make), Recipe(**options)
    task = task_for(shell(make(0), metadata, op), reference, source, recipe.view(TaskHints))
    return evaluate(reference, {"changed": Made(changed)}, source, task, metric=recipe.metric)["changed"]


def truth(number):
    """Centres and sizes in input pixels, classes, scores, and whether each is real, which its score foretells."""
    rng = np.random.default_rng([number, 0])
    centres = np.array([[32, 32], [96, 32], [32, 96], [96, 96]]) + rng.uniform(-3, 3, (OBJECTS, 2))
    scores = rng.uniform(0.1, 0.95, OBJECTS)
    boxes = np.hstack([centres, rng.uniform(24, 44, (OBJECTS, 2))])
    return boxes, rng.integers(CLASSES, size=OBJECTS), scores, rng.random(OBJECTS) < scores


def joints(boxes):
    return boxes[:, None, :2] + boxes[:, None, 2:] * np.linspace(-0.4, 0.4, POINTS)[:, None]


def labels(number, error=0.05):
    boxes, classes, _, real = truth(number)
    boxes = boxes + error * np.tile(boxes[:, 2:], 2) * np.random.default_rng([number, 1]).standard_normal((OBJECTS, 4))
    boxes = (boxes - [*GEOMETRY.offset, 0, 0]) / GEOMETRY.gain[0]
    instances = []
    for (x, y, width, height), index, points in zip(boxes[real], classes[real], joints(boxes[real]), strict=True):
        left, top = x - width / 2, y - height / 2
        half = [[left, top, x, top, x, top + height, left, top + height]]
        keypoints = tuple(np.c_[points, np.full(POINTS, 2)].ravel().tolist())
        instances.append(Instance(int(index), (left, top, width, height), width * height, False, half, keypoints))
    return {"instances": tuple(instances)}


def table(number):
    """[anchors, 4 + classes]: several anchors see each object, and the first of them best."""
    boxes, classes, scores, _ = truth(number)
    rng, seen = np.random.default_rng([number, 2]), OBJECTS * PER_OBJECT
    rows = np.hstack([rng.uniform(8, 120, (ANCHORS, 4)), np.full((ANCHORS, CLASSES), 1e-4)])
    others = np.tile(np.arange(PER_OBJECT), OBJECTS)
    rows[:seen, :4] = boxes.repeat(PER_OBJECT, axis=0) + (others > 0)[:, None] * rng.normal(0, 0.6, (seen, 4))
    rows[np.arange(seen), 4 + classes.repeat(PER_OBJECT)] = scores.repeat(PER_OBJECT) * (1 - 0.04 * others)
    return rows.astype(np.float32)


def chosen(rows, floor=0.01, length=20):
    """[length, 6] after NMS, padded with zeros."""
    head = DenseHead(boxes="y", scores="y", classes=CLASSES, channels_first=False, objectness=False)
    (frame,) = head.frames({"y": rows[None]}, (SIDE, SIDE))
    found = frame.detections(floor)
    final = np.c_[frame.boxes[found.rows], found.scores, found.classes][:length].astype(np.float32)
    return np.pad(final, ((0, length - len(final)), (0, 0)))


def with_objectness(rows):
    best = rows[:, 4:].max(axis=1, keepdims=True)
    return np.hstack([rows[:, :4], best, rows[:, 4:] / best])


def efficient_nms(rows):
    final = chosen(rows)
    count = np.count_nonzero(final[:, 4])
    final[count:] = [9, 9, 99, 99, 0.9, 1]  # past the count, anything may stand
    columns = {"boxes": final[None, :, :4], "scores": final[None, :, 4], "kinds": final[None, :, 5].astype(np.int32)}
    return {"count": np.int32([[count]]), **columns}


def listed(rows):
    final = chosen(rows)
    return {"y": np.insert(final[final[:, 4] > 0][:, [0, 1, 2, 3, 5, 4]], 0, 0, axis=1)}


def unbatched(rows):
    final = (final := chosen(rows))[final[:, 4] > 0]
    return {"boxes": final[:, :4], "labels": np.int64(final[:, 5]), "scores": final[:, 4]}


def corners(rows):
    return np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])


LAYOUTS = {
    "v8": lambda rows: {"y": rows.T[None]},
    "v8 transposed": lambda rows: {"y": rows[None]},
    "v8 normalized": lambda rows: {"y": (rows / np.float32([SIDE] * 4 + [1] * CLASSES)).T[None]},
    "v5": lambda rows: {"y": with_objectness(rows)[None]},
    "v5 transposed": lambda rows: {"y": with_objectness(rows).T[None]},
    "before a plugin": lambda rows: {"boxes": corners(rows)[None, :, None], "scores": rows[None, :, 4:]},
    "end to end": lambda rows: {"y": chosen(rows)[None]},
    "of varying length": lambda rows: {"y": (final := chosen(rows))[None, final[:, 4] > 0]},
    "efficient nms": efficient_nms,
    "dets and labels": lambda rows: {"dets": chosen(rows)[None, :, :5], "labels": np.int64(chosen(rows)[None, :, 5])},
    "listed": listed,
    "unbatched": unbatched,
}


def detector(layout="v8", change=None):
    """`change(rows, rng)` alters the table in place."""

    def make(number):
        rows = table(number)
        if change:
            change(rows, np.random.default_rng([number, 3]))
        return LAYOUTS[layout](rows)

    return make


def mild_noise(rows, rng, logit=0.1, pixels=0.1):
    odds = rows[:, 4:] / (1 - rows[:, 4:]) * np.exp(logit * rng.standard_normal((ANCHORS, CLASSES)))
    rows[:, 4:] = odds / (1 + odds)
    rows[:, :4] += pixels * rng.standard_normal((ANCHORS, 4))


def squeeze_scores(rows, rng):
    rows[:, 4:] *= 0.7


def lose_class(rows, rng):
    rows[:, 5] = 1e-4


def shift_boxes(rows, rng):
    rows[:, 0] += 2


def zero_scores(rows, rng):
    rows[:, 4:] = 1e-9


def swap_classes(rows, rng):
    rows[:, [4, 5]] = rows[:, [5, 4]]


def invent_objects(rows, rng):
    rows[-1] = [64, 64, 20, 20, 0.9, 1e-4, 1e-4]


FAULTS = [squeeze_scores, lose_class, shift_boxes, zero_scores, swap_classes, invent_objects]


def judge_for(model, reference, source):
    return Judge(model, CachedRunner(reference), source, task_for(model, reference, source, HINTS))
