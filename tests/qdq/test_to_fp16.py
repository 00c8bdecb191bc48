import numpy as np
import pytest

import pipeline
from pipeline.core.graph.model_file import load_model
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.qdq.write.to_fp16 import all_fp16
from pipeline.quantization.passes import fp16
from tests.graphs import MAP, Net, small_cnn
from tests.quantizing import Job, sqnr


def test_non_quantized_layers_are_fp16_behind_the_same_interface(tmp_path):
    job = Job(small_cnn(), tmp_path)
    result = job.quantize(float="fp16", effort="fast")
    model, source = load_model(result.model), job.net.model()
    assert (model.inputs, model.outputs) == (source.inputs, source.outputs)
    assert model.specs["relu1_out"].dtype == np.float16
    assert sum(node.op_type == "Cast" for node in model.nodes) == 2
    assert job.sqnr(result) > job.sqnr(job.quantize("fp32", effort="fast")) - 0.5


@pytest.mark.parametrize("rare", [1, 100])
def test_an_overflow_on_one_sample_of_many_is_found(tmp_path, monkeypatch, rare):
    net = Net()
    x = net.conv(net.block(net.input()))
    job = Job(net.output(net.op("Mul", x, x, name="square")), tmp_path, count=1)
    feeds = [net.feed() for _ in range(40)]
    feeds[0]["x"] *= rare
    measured, observe = [], fp16.observe_amax
    monkeypatch.setattr(fp16, "FIRST_SAMPLES", 2)
    monkeypatch.setattr(fp16, "observe_amax", lambda *args: measured.append(len(args[1])) or observe(*args))
    plan = pipeline.quantize(job.model, calib=feeds, effort="fast", out=tmp_path / "out").plan
    assert (plan.nodes["square"].rule == "overflow", measured) == ((True, [2, 40]) if rare > 1 else (False, [2]))


def test_a_steep_operator_that_overflows_on_one_sample_is_found(tmp_path, monkeypatch):
    net = Net()
    job = Job(net.output(net.op("Exp", net.conv(net.block(net.input())), name="steep")), tmp_path, count=1)
    feeds = [{"x": net.feed()["x"] / 4} for _ in range(40)]
    feeds[0]["x"] *= 16
    monkeypatch.setattr(fp16, "FIRST_SAMPLES", 2)
    plan = pipeline.quantize(job.model, calib=feeds, effort="fast", out=tmp_path / "out").plan
    assert plan.nodes["steep"].rule == "overflow"


def test_what_would_overflow_stays_fp32(tmp_path):
    net = Net()
    large = net.op("Mul", net.block(net.input()), net.const(300))
    job = Job(net.output(net.conv(net.op("Sqrt", net.op("Mul", large, large, name="square")))), tmp_path)
    result = job.quantize(float="fp16", effort="fast")
    assert (result.plan.nodes["square"].precision, result.plan.nodes["square"].rule) == ("fp32", "overflow")
    assert job.sqnr(result) > 25


def lone_conv():
    net = Net()
    return net.output(net.block(net.conv(net.block(net.input()), name="kept")))


def conv_into_lstm():
    net = Net()
    x = net.op(
        "Transpose",
        net.op("Reshape", net.block(net.block(net.input(), name="kept")), net.ints([1, 16, 64])),
        perm=[2, 0, 1],
    )
    weights = [net.const(net.rng.standard_normal((1, 64, 16)) / 4) for _ in range(2)]
    return net.output(net.block(net.op("Reshape", net.op("LSTM", x, *weights, hidden_size=16), net.ints(MAP))))


@pytest.mark.parametrize("build", [lone_conv, conv_into_lstm])
def test_the_builder_keeps_fp32_layers_in_fp32(tmp_path, build):
    pytest.importorskip("tensorrt_rtx")
    result = Job(build(), tmp_path).quantize(float="fp16", effort="fast", fp32="kept")
    built = pipeline.build_engine(result.model, out=tmp_path / "out", backend="tensorrt-rtx")
    assert result.passed and built.audit.status == "pass"
    assert built.audit.nodes["kept"].built == "fp32"


def test_the_fp16_baseline_computes_the_same():
    net = small_cnn()
    model = all_fp16(net.model())
    assert {array.dtype for array in model.weights.values()} == {np.dtype(np.float16)}
    assert sqnr(net.model(), model, [net.feed()]) > 50


def test_the_simulation_rounds_after_every_operator():
    """2048 + 0.4 is 2048 in FP16. ONNX Runtime alone would keep the sum in FP32, and find the 0.4 again."""
    net = Net()
    net.output(net.op("Sub", net.op("Add", net.input(), net.const(2048)), net.const(2048)))
    model = with_fp16_rounding(all_fp16(net.model()))
    (found,) = OnnxRunner(model).infer({"x": np.full(MAP, 0.4, np.float32)}).values()
    assert found.dtype == np.float32 and not found.any()


def test_a_trained_scale_that_fp16_cannot_hold_does_not_become_zero(tmp_path):
    net = Net()
    size = np.r_[1e-12, np.ones(15)]
    weight = net.qdq(net.const(net.kernel() * size[:, None, None, None]), 0.01 * size, axis=0)
    job = Job(net.output(net.conv(net.qdq(net.input(), 0.03), weight=weight)), tmp_path)
    model = load_model(job.quantize(effort="fast").model)
    scales = [model.weights[node.input[1]] for node in model.nodes if node.op_type == "QuantizeLinear"]
    assert [(each.dtype, each.min() > 0) for each in scales] == [(np.float16, True)] * 2
