import pytest

import pipeline
from pipeline.core.errors import InputError
from pipeline.qdq.grid import Grid
from tests.graphs import small_cnn
from tests.quantizing import Job


@pytest.fixture
def job(tmp_path):
    return Job(small_cnn(), tmp_path, count=8)


def planned(job, *overrides, **options):
    return job.quantize(effort="fast", overrides=list(overrides), **options).plan


@pytest.mark.parametrize(("tensor", "layers"), [("relu1_out", ["conv2"]), ("relu0_out", ["conv1"]), ("w0", ["conv0"])])
def test_a_tensor_in_fp32_takes_its_readers_along(job, caplog, tensor, layers):
    plan = planned(job, {"tensor": tensor, "precision": "fp32"})
    assert plan.fallback_layers == layers and "no effect" not in caplog.text
    assert all(tensor not in quantizer.tensors for quantizer in plan.active_quantizers().values())


def test_a_tensor_in_fp32_is_not_quantized_by_its_producer_either(job):
    plan = planned(job, {"tensor": "relu1_out", "precision": "fp32"}, target="onnxruntime")
    assert all("relu1_out" not in quantizer.tensors for quantizer in plan.active_quantizers().values())


def test_a_later_override_quantizes_a_tensor_again(job):
    plan = planned(job, {"node": "Conv", "precision": "fp32"}, {"tensor": "x", "precision": "int8"})
    assert [name for name, node in plan.nodes.items() if node.macs and node.quantized] == ["conv0"]


def test_a_threshold_applies_to_a_weight_by_name(job):
    quantizer = planned(job, {"tensor": "w0", "threshold": 0.25}).quantizers["weight:conv0"]
    assert Grid.of(quantizer).threshold == pytest.approx(0.25, rel=2**-10)


def test_an_override_replaces_a_trained_scale(job):
    trained = job.quantize("first", effort="fast", float="fp32").model
    overrides = [{"tensor": "x", "threshold": 2.0}]
    plan = pipeline.quantize(
        trained, calib=job.calib, out=job.folder / "again", effort="fast", overrides=overrides
    ).plan
    assert Grid.of(plan.quantizers["activation:x"]).threshold == pytest.approx(2.0, rel=2**-10)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([{"node": "conv0"}], "sets nothing"),
        ([{"node": "Relu", "method": "max"}], "`method`"),
        ([{"tensor": "conv0_out", "precision": "fp32"}], "`precision`"),
        ([{"tensor": "x", "weight_method": "mse"}], "`weight_method`"),
        ([{"tensor": "x", "threshold": 1, "method": "max"}], "through `method`:"),
        ([{"tensor": "x", "method": "max", "percentile": 99}], "through `percentile`:"),
        ([{"node": "conv2", "precision": "fp32", "threshold": 1}], "through `threshold`:"),
        ([{"node": "conv2", "precision": "int8"}, {"node": "conv2", "precision": "fp32"}], "Override 1"),
        ([{"tensor": "x", "threshold": 1}, {"tensor": "x", "threshold": 2}], "Override 1"),
    ],
)
def test_an_override_without_effect_is_named_even_on_a_cached_run(job, caplog, overrides, words):
    for _ in range(2):
        caplog.clear()
        planned(job, *overrides)
        (message,) = [record.getMessage() for record in caplog.records if "Override" in record.getMessage()]
        assert words in message


def test_an_override_with_a_plan_is_named(job, caplog):
    planned(job)
    job.quantize("again", plan=job.folder / "out" / "plan.json", overrides=[{"node": "conv0", "precision": "fp32"}])
    assert "no effect with --plan" in caplog.text


def test_a_tensor_that_does_not_exist_is_refused(job):
    with pytest.raises(InputError, match="matches no tensor"):
        planned(job, {"tensor": "absent", "precision": "fp32"})
