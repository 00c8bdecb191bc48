"""The contract with TensorRT 8.6, 10 and 11, against stand-ins that have only each version's real names."""

import sys

import numpy as np
import pytest

import pipeline
from pipeline.build.implicit import entropy_calibrator
from pipeline.core.errors import InputError, MachineError
from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from pipeline.execution.runtime import load_runtime
from tests.graphs import Net, small_cnn
from tests.standins.models import DYNAMIC, build, engines_in, half_net, qdq_net
from tests.standins.tensorrt import NO_INT8_CONV, V8, V10, V11, VERSIONS

pytest_plugins = ["tests.standins.machine"]
every_version = pytest.mark.parametrize("version", VERSIONS)


def test_stand_ins_refuse_names_of_other_versions(classic):
    def has(version):
        classic(version)
        trt = sys.modules["tensorrt"]
        config = trt.Builder(None).create_builder_config()
        flags = trt.NetworkDefinitionCreationFlag.__members__
        return "STRONGLY_TYPED" in flags, hasattr(trt.BuilderFlag, "INT8"), hasattr(config, "int8_calibrator")

    assert [has(version) for version in (V8, V10, V11)] == [
        (False, True, True),
        (True, True, True),
        (True, False, False),
    ]


@every_version
def test_builds_and_audits(classic, tmp_path, version):
    controls = classic(version)
    outcome = build(qdq_net(), tmp_path, workspace=64)
    (built,) = controls.builds
    assert outcome.passed and outcome.result.builder == f"TensorRT {version}"
    assert engines_in(tmp_path) == ["model.engine"]
    assert [outcome.audit.nodes[f"conv{index}"].built for index in range(3)] == ["int8", "int8", "fp32"]
    assert (built.network._strong, built.config._flags) == ((False, {"INT8"}) if version == V8 else (True, set()))
    assert built.config._limits == {"WORKSPACE": 64 << 20}


@every_version
def test_an_int8_layer_that_runs_in_float_is_named_and_rejected(classic, tmp_path, version):
    classic(version).runs_in_float = ["conv1"]
    outcome = build(qdq_net(), tmp_path)
    assert not outcome.passed and "conv1 was planned in INT8 but runs in FP32" in outcome.summary()
    assert engines_in(tmp_path) == ["model.engine.rejected"]


@every_version
def test_an_fp32_layer_in_an_fp16_graph_stays_fp32(classic, tmp_path, version):
    controls = classic(version)
    outcome = build(half_net(), tmp_path)
    assert outcome.passed and outcome.audit.nodes["conv0"].built == "fp32"
    assert controls.builds[0].config._flags == ({"FP16", "OBEY_PRECISION_CONSTRAINTS"} if version == V8 else set())


@pytest.mark.parametrize("version", [V8, V11])
def test_int8_with_an_fp16_remainder_and_an_fp32_fallback(classic, tmp_path, version):
    controls, net = classic(version), small_cnn()
    options = {"calib": net.save_feeds(tmp_path / "calib", 2), "effort": "fast", "precision": "int8", "fp32": "conv1"}
    pipeline.quantize(net.save(tmp_path / "model.onnx"), out=tmp_path / "out", **options)
    checked = pipeline.build_engine(tmp_path / "out" / "model.int8.onnx", out=tmp_path / "out").audit
    assert checked.passed and [checked.nodes[f"conv{index}"].built for index in range(3)] == ["int8", "fp32", "int8"]
    assert controls.builds[0].config._flags == (
        {"INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS"} if version == V8 else set()
    )


@every_version
def test_a_parser_error_names_the_node(classic, tmp_path, version):
    classic(version)
    net = Net()
    net.output(net.op("Mystery", net.block(net.input()), name="odd", domain="mine"), [1])
    with pytest.raises(MachineError, match=r"at node 'odd' \(Mystery\): .*Plugin not found.*--plugin"):
        build(net, tmp_path)
    assert engines_in(tmp_path) == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Error Code 2: OutOfMemory (no further information)", "OutOfMemory.*Free some memory"),
        ("Could not find any implementation for node w0 + conv1 + relu1.", r"node 'conv1' \(Conv\).*--fp32"),
        ("CUDA initialization failure with error: 35", "error: 35. Install a driver"),
        (NO_INT8_CONV, "it has no INT8 Conv. .*--precision fp8"),
    ],
)
def test_a_failed_build_quotes_tensorrt(classic, tmp_path, message, expected):
    classic().build_error = message
    with pytest.raises(MachineError, match=expected):
        build(qdq_net(), tmp_path)
    assert engines_in(tmp_path) == []


@pytest.mark.parametrize("version", [V8, V11])
def test_several_profiles_and_tf32(classic, tmp_path, version):
    controls = classic(version)
    shapes = {"min_shapes": ["x:1x16x8x8", "x:4x16x8x8"], "max_shapes": ["x:2x16x8x8", "x:9x16x8x8"]}
    outcome = build(qdq_net(DYNAMIC), tmp_path, tf32=True, **shapes)
    config = controls.builds[0].config
    assert [[shape[0] for shape in profile["x"]] for profile in config._profiles] == [[1, 2, 2], [4, 9, 9]]
    assert "TF32" in config._flags
    assert (outcome.audit.kernels, len(outcome.result.layers)) == (5, 10)


@pytest.mark.parametrize("version", [V8, V10])
def test_the_inspector_gets_a_context_for_each_profile(classic, tmp_path, version):
    classic(version)
    shapes = {"min_shapes": ["x:1x16x8x8", "x:4x16x8x8"], "max_shapes": ["x:2x16x8x8", "x:9x16x8x8"]}
    outcome = build(qdq_net(DYNAMIC), tmp_path, **shapes)
    products = [(layer.profile, layer.precision) for layer in outcome.result.layers if layer.role == "product"]
    assert products == [(profile, precision) for profile in (0, 1) for precision in ("int8", "int8", "fp32")]


def test_types_that_stay_hidden_without_a_context_are_no_pass(classic, tmp_path):
    classic(V10).failing_call = "create_execution_context"
    assert build(qdq_net(DYNAMIC), tmp_path).audit.status == "unknown"


@pytest.mark.parametrize(("before", "after"), [(None, "+"), (f"{V10}+", "++"), ("10.3 on another GPU", "+")])
def test_the_timing_cache_is_read_and_updated(classic, tmp_path, before, after):
    classic(V10)
    cache = tmp_path / "timing.cache"
    if before:
        cache.write_text(before)
    build(qdq_net(), tmp_path, timing_cache=cache)
    assert cache.read_text() == V10 + after


def test_a_plugin_library_that_does_not_load(classic, tmp_path):
    classic()
    (tmp_path / "plugin.so").write_text("not a library")
    with pytest.raises(MachineError, match=r"Cannot load the plugin library .*plugin\.so"):
        build(qdq_net(), tmp_path, plugin=tmp_path / "plugin.so")


def calibrate_implicitly(model_path, calibrator):
    from polygraphy.backend.trt import create_network

    runtime = load_runtime("tensorrt")
    builder, network = create_network()
    assert runtime.trt.OnnxParser(network, runtime.logger).parse_from_file(str(model_path))
    config = builder.create_builder_config()
    with calibrator as config.int8_calibrator:
        builder.build_serialized_network(network, config)


@pytest.mark.parametrize("version", [V8, V10])
def test_the_entropy_calibrator_feeds_a_source_and_keeps_a_cache(classic, tmp_path, version):
    controls, net, cache = classic(version), small_cnn(), tmp_path / "calibration.cache"
    source = open_source(net.save_feeds(tmp_path / "calib", 3), net.model(), Recipe(), "calib")
    for _ in range(2):
        calibrate_implicitly(net.save(tmp_path / "model.onnx"), entropy_calibrator(source, cache))
    np.testing.assert_array_equal(controls.calibration_batches, [batch.feed["x"] for batch in source])
    assert [built.calibration_cache for built in controls.builds] == [None, b"calibrated"]
    assert not controls.gpu.memory


def test_the_entropy_calibrator_raises_what_tensorrt_would_swallow(classic, tmp_path):
    classic(V10)
    net, cache = small_cnn(), tmp_path / "calibration.cache"
    source = open_source(net.save_feeds(tmp_path / "calib", 3), net.model(), Recipe(), "calib")
    np.savez(tmp_path / "calib" / "feed_002.npz", x=np.full((1, 16, 8, 8), np.nan, np.float32))
    with pytest.raises(InputError, match="feed_002"):
        calibrate_implicitly(net.save(tmp_path / "model.onnx"), entropy_calibrator(source, cache))
    assert not cache.exists()


def test_the_entropy_calibrator_keeps_no_scales_where_the_gpu_is_full(classic, tmp_path):
    classic(V10).gpu.largest_allocation = 100
    net, cache = small_cnn(), tmp_path / "calibration.cache"
    source = open_source(net.save_feeds(tmp_path / "calib", 3), net.model(), Recipe(), "calib")
    with pytest.raises(MachineError, match="stopped before the end"):
        calibrate_implicitly(net.save(tmp_path / "model.onnx"), entropy_calibrator(source, cache))
    assert not cache.exists()


def test_tensorrt_11_has_no_entropy_calibrator(classic):
    classic(V11)
    with pytest.raises(MachineError, match=r"11\.4.* has no calibrator.*Q/DQ"):
        entropy_calibrator([])
