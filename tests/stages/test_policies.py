"""Targets, recurrent layers and trained scales, each through the whole pipeline."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import pipeline
from pipeline.core.errors import InputError
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.operators import Q
from pipeline.core.plan import load_plan
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.target import BUILT_IN, Target, load_target
from pipeline.qdq.read.as_plan import read_plan
from pipeline.qdq.read.trained import constant_values, strip_qdq
from tests.graphs import Net
from tests.qdq import foreign
from tests.qdq.foreign import relative_difference
from tests.qdq.recurrent import recurrent

TARGETS = sorted(path.stem for path in BUILT_IN.glob("*.toml"))
MANUAL = (Path(__file__).parents[2] / "docs" / "quantization.md").read_text(encoding="utf-8")
needs_rtx = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs the rtx extra")


def classifier():
    net = Net()
    first = net.op("MaxPool", net.block(net.input()), kernel_shape=[2, 2], strides=[2, 2])
    joined = net.op("Relu", net.op("Add", net.conv(net.block(first)), first))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", joined))
    for _ in range(2):
        matrix, bias = net.rng.standard_normal((16, 16)) / 4, np.ones(16)
        pooled = net.op("Gemm", pooled, net.const(matrix), net.const(bias), transB=1)
    return net.output(pooled)


def quantize(net, folder, **options):
    options = {"calib": net.save_feeds(folder / "calib"), "effort": "fast", "method": "max", **options}
    pipeline.quantize(net.save(folder / "model.onnx"), out=folder / "out", **options)
    return load_model(folder / "out" / "model.int8.onnx"), load_plan(folder / "out" / "plan.json")


def weight_codes(model):
    quantizers = (node for node in model.nodes if node.op_type == Q and node.input[0] in model.weights)
    return constant_values(model, [node.output[0] for node in quantizers]).values()


@pytest.fixture(scope="module")
def by_target(tmp_path_factory):
    return {name: quantize(classifier(), tmp_path_factory.mktemp(name), target=name)[0] for name in TARGETS}


def test_each_target_gives_its_own_graph_of_the_same_function(by_target):
    net = classifier()
    assert len({model.digest for model in by_target.values()}) == len(TARGETS) == 5
    assert all(relative_difference(net.model(), model, net.feed()) < 0.03 for model in by_target.values())


def test_only_tensorrts_own_policies_can_be_built(tmp_path):
    assert [name for name in TARGETS if not load_target(name).why_tensorrt_cannot_build()] == [
        "tensorrt",
        "tensorrt-dla",
    ]
    net = classifier()
    options = {"calib": net.save_feeds(tmp_path / "calib"), "target": "metax", "backend": "tensorrt-rtx"}
    with pytest.raises(InputError, match="metax"):
        pipeline.run(net.save(tmp_path / "model.onnx"), out=tmp_path / "out", **options)


def test_the_dla_has_a_scale_on_every_tensor_before_the_output(by_target):
    model, trained = strip_qdq(by_target["tensorrt-dla"])
    assert {"x", *model.producer} - trained.thresholds().keys() == set(model.output_names)


def test_metax_never_uses_the_code_minus_128(by_target):
    model = by_target["metax"]
    codes = OnnxRunner(model.extract(node.output[0] for node in model.nodes if node.op_type == Q))
    assert min(array.min() for array in codes.infer({"x": 100 * classifier().feed()["x"]}).values()) == -127


def test_onnx_runtime_runs_its_target_on_integer_kernels(by_target, tmp_path):
    """With its default options: on x86 without VNNI, full 8-bit weights would saturate there."""
    model, options = by_target["onnxruntime"], ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    session = ort.InferenceSession(model.to_proto().SerializeToString(), options, ["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    gemms = sum(node.op == "Gemm" and node.quantized for node in read_plan(model).nodes.values())
    fused = {"QLinearConv": 3, "QLinearAdd": 1, "QLinearGlobalAveragePool": 1, "QGemm": gemms or 1, "QuantizeLinear": 1}
    assert {kind: kinds[kind] for kind in fused} == fused
    assert all(np.abs(codes).max() == 64 for codes in weight_codes(model))
    feed = classifier().feed()
    [real], [simulated] = session.run(None, feed), OnnxRunner(model).infer(feed).values()
    assert np.linalg.norm(real - simulated) < 0.02 * np.linalg.norm(simulated)


@pytest.mark.parametrize("group", [1, 4, 16])
def test_conv_transpose_has_its_scales_on_axis_1(tmp_path, group):
    net = Net()
    net.output(net.op("ConvTranspose", net.input(), net.const(net.kernel(16, 32 // group)), group=group))
    model, _ = quantize(net, tmp_path, target="tensorrt-dla")
    plan = read_plan(model)
    weight = plan.quantizers[plan.nodes["convtranspose0"].inputs[1]]
    assert (plan.int8_share, weight.axis, len(weight.scale)) == (1, 1, 32 // group)
    assert relative_difference(net.model(), model, net.feed()) < 0.03


def test_the_manuals_target_works_and_its_keys_are_complete(tmp_path):
    (tmp_path / "mine.toml").write_text(re.search(r"```toml\n# mine.toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    model, plan = quantize(classifier(), tmp_path, target=tmp_path / "mine.toml")
    assert plan.target.name == "mine"
    assert {quantizer.axis for quantizer in read_plan(model).quantizers.values()} == {None}
    assert all(f"`{word}`" in MANUAL for word in (*Target.model_fields, *TARGETS))


@needs_rtx
@pytest.mark.parametrize(("op", "steps"), [("LSTM", 1), ("GRU", 3), ("RNN", 3)])
def test_the_builder_runs_unrolled_gemms_in_int8(tmp_path, op, steps):
    options = {"linear_before_reset": 1, "direction": "bidirectional"} if op == "GRU" else {}
    net = recurrent(op, steps, batch=min(steps, 2), ports=("bias", "h", "c"), **options)
    model, plan = quantize(net, tmp_path, decompose_rnn=True)
    gemms = [name for name, node in plan.nodes.items() if node.op == "Gemm"]
    audit = pipeline.build_engine(tmp_path / "out" / "model.int8.onnx", out=tmp_path / "out").audit
    assert audit.passed
    assert len(gemms) > steps
    assert {audit.nodes[name].built for name in gemms} == {"int8"}
    assert relative_difference(net.model(), model, net.feed()) < 0.03


def test_steps_share_one_scale_and_one_weight_at_standard_effort(tmp_path):
    model, plan = quantize(
        recurrent("LSTM", 4, ports=("bias", "h", "c")), tmp_path, decompose_rnn=True, effort="standard", min_retention=0
    )
    steps = [name for name, node in plan.nodes.items() if node.op == "Gemm" and "step" in name]
    assert len(steps) == 4
    assert (
        len({plan.nodes[name].inputs[0] for name in steps}) == len({model.node[name].input[1] for name in steps}) == 1
    )


@pytest.mark.parametrize(("steps", "decompose", "reason"), [(3, False, "--decompose-rnn"), ("time", True, "not fixed")])
def test_a_recurrent_layer_in_float_says_why(tmp_path, steps, decompose, reason):
    entry = quantize(recurrent("GRU", steps), tmp_path, decompose_rnn=decompose)[1].nodes["gru0"]
    assert (entry.precision, reason in entry.reason) == ("fp32", True)


@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_trained_scales_are_kept_and_the_rest_is_calibrated(tmp_path, effort):
    net = Net()
    kernel = foreign.pair(net, net.const(net.kernel()), 0.01)
    net.output(net.conv(net.op("Relu", foreign.conv(net, foreign.pair(net, net.input(), 0.0123), kernel))))
    model, plan = quantize(net, tmp_path, effort=effort, min_retention=0, float="fp32")
    first, second = (
        [plan.quantizers[name] for name in plan.nodes[conv].inputs.values()] for conv in ("conv0", "conv1")
    )
    assert sorted((held.method, held.scale) for held in first) == [
        ("trained", pytest.approx(0.01)),
        ("trained", pytest.approx(0.0123)),
    ]
    assert "trained" not in {held.method for held in second}
    assert relative_difference(*(whole.extract(["conv0_out"]) for whole in (net.model(), model)), net.feed()) < 1e-6


@pytest.mark.parametrize("name", [*foreign.GOOD, "integer bias", "deleted Relu"])
def test_any_trained_model_goes_through(tmp_path, name):
    net = (foreign.GOOD.get(name) or foreign.BAD[name][0])()
    model, _ = quantize(net, tmp_path)
    assert relative_difference(net.model(), model, net.feed()) < 0.08


def test_an_integer_bias_fits_a_gemm_whose_weight_is_not_transposed(tmp_path):
    net = Net()
    weight, bias = net.const(net.rng.standard_normal((32, 48))), net.const(net.rng.standard_normal(48))
    net.output(net.op("Gemm", net.input(shape=(4, 32)), weight, bias))
    model, plan = quantize(net, tmp_path, target="onnxruntime", effort="fast")
    assert plan.int8_share == 1 and relative_difference(net.model(), model, net.feed()) < 0.05
