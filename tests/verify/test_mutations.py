"""Breaking good candidates of every task in many ways. The gate fails each broken one, and passes each whole one."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from pipeline.core.engine import ShapeRange
from pipeline.core.options import GateLimits, TaskHints
from pipeline.core.recipe import Recipe
from pipeline.tasks.recognition.decide import task_for
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.measure import bootstrap
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.other_shapes import ShapeCheck
from tests import scenes

SAMPLES, KINDS = 24, 4
SEEDS = range(3)
PROFILE = {
    "x": ShapeRange(
        **{point: (rows, 3, scenes.SIDE, scenes.SIDE) for point, rows in (("min", 1), ("opt", 1), ("max", 4))}
    )
}


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 5)


def rng_of(*keys):
    return np.random.default_rng(keys)


@dataclass(frozen=True)
class Subject:
    """A float model as a function of the sample's number. Axis 1 of its output `y` holds the channels."""

    task: str
    make: object
    label: object = None
    metadata: tuple = ()
    samples: int = SAMPLES

    @property
    def detects(self):
        return self.task in ("detect", "segment", "pose")


def logits(number):
    values = rng_of(number, 0).standard_normal((1, KINDS))
    values[0, number % KINDS] += 6
    return {"y": values}


def embedding(number):
    return {"y": rng_of(number % KINDS, 1).standard_normal((1, 48)) + 0.4 * rng_of(number, 2).standard_normal((1, 48))}


def maps(number):
    """Two outputs. The first has channels of very different sizes, and a few peaks."""
    first, second = rng_of(number, 3).standard_normal((2, 1, 6, 16, 16))
    first[0, :, number % 16, 3] = 12
    return {"y": first * np.geomspace(1, 0.02, 6).reshape(-1, 1, 1), "z": second}


def with_masks(number):
    prototypes = np.zeros((1, 8, 32, 32))
    prototypes[0, 0], prototypes[0, 1] = np.tile(np.repeat([1.0, -1.0], 8), 2), 1
    rows = np.c_[scenes.table(number), np.tile([4, 1, 0, 0, 0, 0, 0, 0], (scenes.ANCHORS, 1))]
    return {"y": rows.T[None], "prototypes": prototypes}


def with_joints(number):
    rows = scenes.table(number)
    points = np.dstack([scenes.joints(rows[:, :4]), np.full((scenes.ANCHORS, scenes.POINTS), 0.9)])
    return {"y": np.c_[rows, points.reshape(scenes.ANCHORS, -1)].T[None]}


def class_of(number):
    return {"class_index": number % KINDS}


NAMES = tuple(scenes.NAMES.items())
SUBJECTS = [
    Subject("classify", logits, class_of),
    Subject("embed", embedding, class_of),
    Subject("raw", maps),
    Subject("detect", scenes.detector(), scenes.labels, NAMES, 64),
    Subject("segment", with_masks, scenes.labels, NAMES),
    Subject("pose", with_joints, scenes.labels, (*NAMES, ("kpt_shape", f"[{scenes.POINTS}, 3]"))),
]
CASES = [(subject, labels) for subject in SUBJECTS for labels in ((False, True) if subject.label else (False,))]


def good(subject, number, seed=0):
    """The outputs with 1% of noise, which is about what INT8 leaves."""
    outputs = {name: np.array(array, np.float32) for name, array in subject.make(number).items()}
    rng = rng_of(number, seed, 9)
    for array in outputs.values():
        array *= 1 + 0.01 * rng.standard_normal(array.shape)
    if subject.detects:  # pixels move by a tenth of one, and not by a share of their place
        exact = subject.make(number)["y"]
        outputs["y"] = np.where(exact > 1, exact + 0.1 * rng.standard_normal(exact.shape), outputs["y"]).astype("f")
    return outputs


def values_of(subject, outputs):
    """The part of `y` that holds scores, logits or features, as a view."""
    return outputs["y"][:, 4 : 4 + scenes.CLASSES] if subject.detects else outputs["y"]


def on_values(change):
    def mutate(subject, outputs, number):
        values = values_of(subject, outputs)
        values[...] = change(values, number)

    return mutate


def zeroed_channel(subject, outputs, number):
    values_of(subject, outputs)[:, -1] = 0


def swapped_channels(subject, outputs, number):
    values = values_of(subject, outputs)
    values[:, [0, 1]] = values[:, [1, 0]]


def another_samples_output(subject, outputs, number):
    outputs.update(good(subject, number + 1))


def a_constant(subject, outputs, number):
    outputs.update(good(subject, 0))


def one_huge_value(subject, outputs, number):
    if number == 5:
        values_of(subject, outputs)[(0,) * outputs["y"].ndim] = -3e38


def one_nan(subject, outputs, number):
    if number == 5:
        outputs["y"].flat[0] = np.nan


def swapped_outputs(subject, outputs, number):
    names = list(outputs)
    outputs.update(zip(names, [outputs.pop(name) for name in names][::-1] if len(names) > 1 else [], strict=False))
    if len(names) == 1:
        outputs["other"] = outputs.pop("y")


def shifted(subject, outputs, number):
    if subject.detects:
        outputs["y"][:, 0] += 3
    else:
        outputs["y"] = np.roll(outputs["y"], 1, -1)


@cache
def confident_sample(subject):
    return max(range(SAMPLES), key=lambda number: values_of(subject, good(subject, number)).max())


def one_zeroed_sample(subject, outputs, number):
    if number == confident_sample(subject):
        values_of(subject, outputs)[...] = 0


MUTATIONS = {
    "a zeroed channel or class": zeroed_channel,
    "a zeroed sample": one_zeroed_sample,
    "every eighth sample zeroed": on_values(lambda values, number: values * (number % 8 > 0)),
    "swapped channels": swapped_channels,
    "swapped outputs": swapped_outputs,
    "shifted boxes or values": shifted,
    "a constant": a_constant,
    "another sample's output": another_samples_output,
    "saturation": on_values(lambda values, number: np.clip(values, None, 0.25 * values.max())),
    "half the scale": on_values(lambda values, number: values / 2),
    "coarse steps": on_values(lambda values, number: np.round(values / values.max()) * values.max()),
    "heavy noise": on_values(lambda values, number: values * rng_of(number).uniform(0, 2, values.shape)),
    "one huge value": one_huge_value,
    "one NaN": one_nan,
    "wrong only at batch 2": None,
}


class WrongAtBatch2(scenes.Made):
    def infer(self, feed):
        return super().infer({"x": feed["x"][[0, 0]]} if len(feed["x"]) == 2 else feed)


def failures(subject, labels, candidate):
    source, recipe = scenes.numbered(subject.samples, subject.label if labels else None), Recipe(task=subject.task)
    reference = scenes.Made(lambda number: {name: np.float32(array) for name, array in subject.make(number).items()})
    task = task_for(
        scenes.shell(subject.make(0), subject.metadata, "Identity"), reference, source, recipe.view(TaskHints)
    )
    evaluation = evaluate(reference, {"candidate": candidate}, source, task)["candidate"]
    assert (evaluation.basis == "labels") == labels
    checks = [*accuracy_checks(evaluation, recipe.view(GateLimits), labels)]
    checks += ShapeCheck(reference, candidate, source, task).check([PROFILE])[0]
    return [check.message for check in checks if check.status == "fail"]


def ids(case):
    return f"{case[0].task}, {'labels' if case[1] else 'no labels'}"


@pytest.mark.parametrize("case", CASES, ids=ids)
def test_every_unbroken_candidate_passes(case):
    for seed in SEEDS:
        assert failures(*case, scenes.Made(lambda number, seed=seed: good(case[0], number, seed))) == []


@pytest.mark.parametrize("case", CASES, ids=ids)
def test_every_broken_candidate_fails(case):
    subject, _ = case

    def candidate(mutate):
        if mutate is None:
            return WrongAtBatch2(lambda number: good(subject, number))

        def make(number):
            outputs = good(subject, number)
            mutate(subject, outputs, number)
            return outputs

        return scenes.Made(make)

    assert [name for name, mutate in MUTATIONS.items() if not failures(*case, candidate(mutate))] == []
