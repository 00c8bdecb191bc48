"""A pass needs evidence: no worst case may hide in a mean, and something real must have been compared."""

from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
import pytest

import pipeline
from pipeline.core.engine import ShapeRange
from pipeline.core.options import GateLimits
from pipeline.core.recipe import Recipe
from pipeline.tasks.task import MetricFunction, Task
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.conclude import _scores
from pipeline.verify.measure.other_shapes import ShapeCheck
from tests.graphs import MAP, Net
from tests.quantizing import Job
from tests.reports import evaluation, score
from tests.scenes import SIDE, Made, Numbered, numbered


def failed(reference, candidate, feed=None, count=32, **options):
    """Returns the failed checks for two functions of a sample's number, and of its input if there is a `feed`."""
    source, recipe = numbered(count), Recipe(**options)
    if feed:
        source = Fed(source.samples, source.numbers, feed=feed)
    found = evaluate(as_runner(reference), {"": as_runner(candidate)}, source, Task(), metric=recipe.metric)[""]
    return {
        check.name: check.message for check in accuracy_checks(found, recipe.view(GateLimits)) if check.status == "fail"
    }


@dataclass(frozen=True)
class Fed(Numbered):
    feed: object = None

    def batch(self, index):
        batch = super().batch(index)
        return replace(batch, feed={**batch.feed, "image": self.feed(self.numbers[index])})


def as_runner(make):
    return Made(lambda number: {"y": np.float32(make(number))})


def normal(number, *shape):
    return np.random.default_rng([number, len(shape)]).standard_normal((1, *shape))


def test_quiet_samples_count_as_much_as_loud_ones():
    def reference(number):
        return normal(number, 10) * (0.004 if number % 2 else 1)

    assert "16 samples" in failed(reference, lambda number: reference(number) * (number % 2 == 0))["worst-case"]
    assert not failed(reference, lambda number: reference(number) * (number != 1))  # one silent clip


def test_the_peaks_of_an_undecoded_head_count():
    def logits(number, peak=3):
        values = 0.1 * normal(number, 20, 32, 32) - 8
        values[0, number % 20, 5, 5] = peak
        return values

    assert "the peaks" in failed(logits, lambda number: logits(number, -1))["worst-case"]
    assert not failed(logits, lambda number: logits(number, 2.7))


@pytest.mark.parametrize("scale", [1, 2])
def test_the_change_from_the_input_counts(scale):
    def image(number):
        return np.float32(normal(number, 1, 16, 16))

    def restored(number, share=1.0):
        enlarged = cv2.resize(image(number)[0, 0], None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        return enlarged + share * 0.03 * normal(number + 99, 1, 16 * scale, 16 * scale)

    assert "the change from the input" in failed(restored, lambda number: restored(number, 0), image)["worst-case"]
    assert not failed(restored, lambda number: restored(number, 0.9), image)


def test_a_constant_cannot_hide_behind_a_large_mean():
    assert "worst-case" in failed(lambda number: 100 + normal(number, 4), lambda number: np.full((1, 4), 100))


def test_one_large_value_cannot_hide_in_a_large_output():
    def spiked(number):
        values = normal(number, 200, 200)
        values[0, 0, 0] += 30 * (number == 3)
        return values

    assert "one value" in failed(lambda number: normal(number, 200, 200), spiked)["worst-case"]


def test_a_metric_that_cannot_fall_verifies_nothing():
    def same_answer(outputs, reference, sample):
        return float(outputs["y"].argmax() == reference["y"].argmax())

    pair = (lambda number: normal(number, 10), lambda number: 1.001 * normal(number, 10))
    assert "verifies nothing" in failed(*pair, metric=lambda *_: 1.0)["outputs"]
    assert not failed(*pair, metric=same_answer)


@pytest.mark.parametrize(
    ("reference", "chance", "passes"),
    [(80, 10, True), (12, 10, False), (55, 50, False), (84, 82, False), (5, 0.1, True)],
)
def test_the_float_model_must_beat_chance(reference, chance, passes):
    checks = accuracy_checks(
        evaluation(metric=score(reference, reference), chance=chance), Recipe().view(GateLimits), True
    )
    assert (next(check.status for check in checks if check.name == "reference") == "pass") == passes


def with_plugin(layer_after, threshold=0.5):
    net = Net()
    picked = net.op("Pick_TRT", net.block(net.input()), domain="trt.plugins", threshold=threshold)
    return net.output(net.conv(picked) if layer_after else picked, MAP)


@pytest.mark.parametrize(
    ("layer_after", "threshold", "status"), [(False, 0.5, "warn"), (False, 0.9, "fail"), (True, 0.5, "fail")]
)
def test_only_an_unchanged_plugin_at_the_end_may_go_uncompared(tmp_path, layer_after, threshold, status):
    job = Job(with_plugin(layer_after), tmp_path, count=4)
    candidate = with_plugin(layer_after, threshold).save(tmp_path / "candidate.onnx")
    report = pipeline.verify_model(job.model, candidate, val=job.calib, out=tmp_path / "out")
    assert [check.status for check in report.checks if check.name == "coverage"] == [status]


def test_an_fp16_plan_is_compared_where_it_enters_a_plugin(tmp_path):
    job = Job(with_plugin(False), tmp_path)
    assert pipeline.run(job.model, calib=job.calib, out=tmp_path / "out", float="fp16", backend="simulate").passed


def classifier(batch, noise=0.0, across_rows=False):
    net = Net()
    weight = net.rng.standard_normal((32, 10)) + noise * np.random.default_rng(1).standard_normal((32, 10))
    logits = net.op("MatMul", net.input(shape=(batch, 32)), net.const(weight))
    if across_rows:
        flat = net.op("Softmax", net.op("Reshape", logits, net.ints([1, -1])))
        return net.output(net.op("Reshape", flat, net.op("Shape", logits), name="y"), [batch, 10]), weight
    return net.output(net.op("Softmax", logits, name="y"), [batch, 10]), weight


@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": "n", "across_rows": True}])
def test_a_candidate_must_work_at_the_largest_batch(tmp_path, options):
    job = Job(classifier("n")[0], tmp_path)
    candidate = classifier(**options)[0].save(tmp_path / "candidate.onnx")
    verify = partial(pipeline.verify_model, job.model, candidate, val=job.calib, out=tmp_path / "out")
    assert [check.name for check in verify().failures] == ["shapes"]
    assert verify(max_batch=1).passed


def test_a_baseline_knows_its_data_in_any_order_and_batch(tmp_path):
    (old, weight), rows = classifier(1), np.random.default_rng(2).standard_normal((100, 32), np.float32)
    np.savez(tmp_path / "a.npz", x=rows, labels=(rows @ weight).argmax(1))
    np.savez(tmp_path / "b.npz", x=rows[::-1], labels=(rows @ weight).argmax(1)[::-1])
    old, new = old.save(tmp_path / "old.onnx"), classifier(4, noise=0.5)[0].save(tmp_path / "new.onnx")
    assert pipeline.verify_model(old, old, val=tmp_path / "a.npz", out=tmp_path / "base").passed
    report = pipeline.verify_model(new, new, val=tmp_path / "b.npz", out=tmp_path / "out", baseline=tmp_path / "base")
    assert [check.name for check in report.failures] == ["baseline"]


def test_only_classes_that_occur_are_resampled():
    widths = []

    def at(weights):
        return np.ones((2, 1 + 50_000))

    def resample(measure, names):
        widths.append(measure.at(np.ones(3)).shape[1])
        return [None] * len(names)

    _scores(MetricFunction(("top-1",), at, np.bincount([3, 7, 7], minlength=50_000)), Task(), resample)
    assert widths == [3]


def test_a_saturated_channel_may_lose_a_few_values():
    def state(number, slips=False):
        values = normal(number, 64)
        values[0, :2] = 1 - 1e-3 * abs(values[0, 0]) - 0.01 * slips, 1e-3 * values[0, 1] + 0.01 * slips
        return values

    assert not failed(
        state, lambda number: state(number, number == 3) + 0.01 * normal(number, 1, 64)[0] * (np.arange(64) > 1)
    )


def test_channels_are_judged_in_a_wide_output():
    assert "worst-case" in failed(
        lambda number: normal(number, 30_000), lambda number: normal(number, 30_000) * (np.arange(30_000) > 0)
    )


@pytest.mark.parametrize("task", ["raw", "embed"])
def test_a_candidate_must_be_right_at_other_sizes(tmp_path, task):
    def pooled(gain):
        net = Net()
        features = net.op("Flatten", net.op("GlobalMaxPool", net.conv(net.input(shape=(1, 16, "h", "w")))))
        is_usual = net.op("Equal", net.op("Size", "x"), net.ints(1024))
        return net.output(net.op("Mul", features, net.op("Where", is_usual, net.const(1), net.const(gain))), [1, 16])

    rng = np.random.default_rng(0)
    job = Job(pooled(1), tmp_path, lambda: {"x": rng.standard_normal(MAP, np.float32)})
    shapes = {"min_shapes": "x:1x16x4x4", "opt_shapes": "x:1x16x8x8", "max_shapes": "x:1x16x16x16"}
    for gain, failures in ((1, []), (0.35, ["shapes"])):
        report = pipeline.verify_model(
            job.model,
            pooled(gain).save(tmp_path / "candidate.onnx"),
            val=job.calib,
            out=tmp_path / str(gain),
            task=task,
            **shapes,
        )
        assert [check.name for check in report.failures] == failures


@pytest.mark.parametrize(("gain", "status", "full_batches"), [(1.01, "pass", 1), (0.2, "fail", 8)])
def test_a_large_batch_that_is_right_needs_no_further_ones(gain, status, full_batches):
    rows = []

    class WrongAtOtherSizes(Made):
        def infer(self, feed):
            rows.append(len(feed["x"]))
            return {"y": super().infer(feed)["y"] * (1 if feed["x"].shape[-1] == SIDE else gain)}

    def make(number):
        return {"y": np.random.default_rng(number).standard_normal((1, 16), np.float32)}

    narrow = (1, 3, SIDE, 16)
    profile = {"x": ShapeRange(min=narrow, opt=narrow, max=(8, *narrow[1:]))}
    checks, _ = ShapeCheck(Made(make), WrongAtOtherSizes(make), numbered(16), Task()).check([profile])
    assert ([check.status for check in checks], rows.count(8)) == ([status], full_batches)


def test_a_quiet_column_of_a_map_is_no_channel():
    def sparse(number):
        values = 0.01 * normal(number, 4, 8, 8)
        values[..., 3] += 5
        return values

    assert not failed(sparse, lambda number: sparse(number) + 0.02 * normal(number + 99, 4, 8, 8))
