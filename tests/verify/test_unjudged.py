"""Nothing goes unjudged: every output, every row, the user's metric, and the engine's own shapes."""

import numpy as np
import pytest

import pipeline
from pipeline.build.profiles import profiles_for
from pipeline.core.engine import BuildResult, EngineLayer, Port, ShapeRange
from pipeline.core.graph.axis_names import with_independent_axes
from pipeline.core.options import GateLimits, ProfileOptions, TaskHints
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.tasks.recognition.clues import find_origins
from pipeline.tasks.recognition.decide import task_for
from pipeline.verify.engine.engine_checks import EngineChecks, ShapeCheck
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.gate.coverage_checks import built_shapes_check
from pipeline.verify.gate.verdict import apply_gate
from pipeline.verify.measure.by_row import by_row
from pipeline.verify.measure.judge import Judge
from tests.graphs import Net
from tests.reports import evaluation, findings, score
from tests.scenes import NAMES, Made, compare, detector, numbered, shell, zero_scores
from tests.views import view

pytestmark = pytest.mark.usefixtures("few_resamples")


def failed(found, **options):
    checks = accuracy_checks(found, view(GateLimits, **options))
    return {check.name: check.message for check in checks if check.status == "fail"}


def heads(first=0.0, second=0.0):
    def make(number):
        kind, colour, noise = np.random.default_rng(number).standard_normal((3, 1, 10), np.float32)
        return {"kind": 4 * (kind + first * noise), "colour": colour + second * noise}

    return make


LABELLED = numbered(40, lambda number: {"class_index": int(heads()(number)["kind"].argmax())})


@pytest.mark.parametrize(("noise", "failures"), [(0.02, []), (0.25, ["other-outputs"])])
def test_labels_for_one_head_leave_the_other_judged_in_the_gate_and_the_search(noise, failures):
    found = compare(heads(), heads(second=noise), LABELLED, {})
    assert (found.basis, found.retention, list(failed(found))) == ("labels", 1, failures)
    model = shell(["kind", "colour"])
    task = task_for(model, Made(heads()), LABELLED, view(TaskHints))
    judgement = Judge(model, Made(heads()), LABELLED, task).score(Made(heads(second=noise)))
    assert judgement.retention == pytest.approx(found.other_outputs[0].retention)


def test_a_detectors_further_output_is_judged():
    def with_depth(gain):
        return lambda number: detector()(number) | {"depth": gain * heads()(number)["colour"]}

    assert list(failed(compare(with_depth(1), with_depth(1.2), numbered(8)))) == ["other-outputs"]


def test_forms_of_one_prediction_are_one_head():
    net = Net()
    both = net.linear(net.input(shape=(1, 32)))
    first, second = net.op("Split", both, axis=1, outputs=2)
    chances = net.op("Softmax", first)
    answer = net.op("ArgMax", chances, axis=1)
    found = find_origins(net.output(chances).output(answer, dtype=np.int64).output(second).model())
    assert found[chances] == found[answer] != found[second]


def nearness(outputs, reference, sample):
    return 100 - abs(outputs["colour"] - reference["colour"]).mean()


@pytest.mark.parametrize("source", [LABELLED, numbered(40, images=False)], ids=["labels", "no labels"])
def test_an_output_that_the_users_metric_ignores_is_judged(source):
    assert not failed(compare(heads(), heads(second=0.25), source, {}, metric=nearness))
    assert "other-outputs" in failed(compare(heads(), heads(first=0.28), source, {}, metric=nearness))


class ErrorRate:
    def collect(self, outputs, reference, sample):
        return outputs["kind"].argmax() != sample.class_index

    def compute(self, wrong):
        return 1 + np.mean(wrong)


@pytest.mark.parametrize(
    ("metric", "fault"),
    [
        (lambda *_: 0.0, "verifies nothing"),
        (lambda outputs, reference, sample: reference["kind"].max(), "verifies nothing"),
        (lambda outputs, reference, sample: abs(outputs["kind"] - reference["kind"]).mean(), "Higher must be better"),
        (ErrorRate, "Higher must be better"),
    ],
)
def test_a_metric_that_damage_does_not_lower_fails(metric, fault):
    assert fault in failed(compare(heads(), heads(first=0.01), LABELLED, {}, metric=metric))["outputs"]


def test_a_metric_of_rare_events_is_tried_on_all_the_data():
    def on_the_last(outputs, reference, sample):
        return nearness(outputs, reference, sample) if sample.name == "s9" else 100

    assert "s9" not in LABELLED.spread(32).sample_names()
    assert not failed(compare(heads(), heads(), LABELLED, {}, metric=on_the_last))


def test_a_detector_that_finds_nothing_proves_nothing():
    blind = detector("v8", zero_scores)
    assert "finds no object" in failed(compare(blind, blind, numbered(8), NAMES))["reference"]
    assert not failed(compare(blind, blind, numbered(8), NAMES, task="raw"))


def test_a_limit_on_classes_is_not_ignored():
    assert list(failed(evaluation(classes=()), max_class_drop=5)) == ["worst-class"]


def test_a_users_metric_regresses_in_its_own_unit():
    def measured(value):
        return findings(evaluation=evaluation(metric=score(value, value, 0)).model_copy(update={"basis": "user"}))

    earlier = apply_gate(measured(0.9), view(GateLimits))
    assert not apply_gate(measured(0.6), view(GateLimits), baseline=earlier).passed
    assert apply_gate(measured(0.899), view(GateLimits), baseline=earlier).passed


def mlp(batch="n", across_rows=False, spike=0.0):
    net = Net()
    x = net.input(shape=(batch, 32))
    y = net.linear(net.op("Softmax", x, axis=0) if across_rows else x)
    marked = net.op("Cast", net.op("Greater", net.op("ReduceMax", x, axes=[1]), net.const(4.9)), to=1)
    return net.output(
        net.op("Mul", y, net.op("Sub", net.const(1), net.op("Mul", marked, net.const(spike)))), [batch, 32]
    )


ROWS = np.random.default_rng(0).standard_normal((192, 32), np.float32)
ROWS[70, 0] = 5


@pytest.mark.parametrize(
    ("batch", "spike", "failures"), [("n", 0, []), ("n", 1, ["worst-case"]), (64, 1, ["worst-case"])]
)
def test_batching_changes_neither_the_verdict_nor_the_count_nor_the_profile(tmp_path, batch, spike, failures):
    models = mlp(batch).save(tmp_path / "float.onnx"), mlp(batch, spike=spike).save(tmp_path / "candidate.onnx")
    whole, batched = (
        pipeline.verify_model(*models, val=val, out=tmp_path / str(at), min_retention=0.95)
        for at, val in enumerate((ROWS, np.split(ROWS, 3)))
    )
    assert [check.name for check in batched.failures] == failures
    assert (batched.validation.samples, batched.evaluation.metric) == (192, whole.evaluation.metric)
    assert (batched.profiles, batched.validation_content) == (whole.profiles, whole.validation_content)
    assert [(each.name, each.status) for each in batched.checks] == [(each.name, each.status) for each in whole.checks]


@pytest.mark.parametrize("batch", ["n", 64])
def test_rows_that_depend_on_each_other_stay_one_sample(tmp_path, batch):
    for at, rows in enumerate(np.split(ROWS, 3)):
        np.save(tmp_path / f"{at}.npy", rows)
    model = mlp(batch, across_rows=True).model()
    assert len(by_row(open_source(tmp_path, model, Recipe(), "val"), model, OnnxRunner(model))) == 3


def sequence(*axes):
    net = Net()
    return net.output(net.linear(net.input(shape=(*axes, 32))))


@pytest.mark.parametrize("axes", [("?", "?"), ("None", "None"), ("n", "n"), ("-1", "-1")])
def test_axes_that_share_a_name_by_accident_get_ranges_of_their_own(axes):
    model = sequence(*axes).model()
    (profile,) = profiles_for(model, view(ProfileOptions), {"x": [[1, 20, 32], [1, 30, 32], [1, 40, 32]]})
    assert (profile["x"].min, profile["x"].max) == ((1, 20, 32), (8, 40, 32))
    assert with_independent_axes(model).inputs[0].shape == (None, None, 32)
    named = sequence("batch", "length").model()
    assert with_independent_axes(named) is named


RANGE = {"x": ShapeRange(min=(1, 20, 32), opt=(1, 30, 32), max=(8, 40, 32))}


def test_such_a_model_gets_an_engine_for_all_its_lengths(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    feeds = [ROWS[None, at : at + 20 + at % 3 * 10] for at in range(12)]
    model = sequence("?", "?").save(tmp_path / "model.onnx")
    report = pipeline.run(model, calib=feeds, val=feeds, out=tmp_path / "out", effort="fast", require="built")
    assert report.passed and report.profiles[0]["x"].max == (8, 40, 32)
    assert [check.status for check in report.checks if check.name == "engine-shapes"] == ["pass"]


@pytest.mark.parametrize(("shape", "status"), [((-1, -1, 32), "pass"), ((-1, 1, 32), "fail")])
def test_the_built_layers_are_held_against_the_profile(shape, status):
    layer = EngineLayer(name="fc", kind="gemm", role="product", precision="int8")
    layer.inputs = [Port(name="x", dtype="fp32", shape=shape)]
    build = BuildResult(backend="tensorrt-rtx", profiles=[RANGE], layers=[layer])
    assert [check.status for check in built_shapes_check(build)] == [status]


def test_a_running_engine_is_held_against_the_profile_or_gives_it():
    shapes = [ShapeCheck(profile=0, point="fixed", shapes={"x": (1, 1, 32)}, batches=1)]
    found = findings(profiles=[RANGE], engine_checks=EngineChecks(runner="gpu", shapes=shapes))
    ours = apply_gate(found.model_copy(update={"builder": "TensorRT 10"}), view(GateLimits))
    assert [check.name for check in ours.failures] == ["engine-shapes"]
    assert apply_gate(found, view(GateLimits)).profiles[0]["x"].max == (1, 1, 32)
