"""Building for the DLA, against stand-ins that keep its documented rules."""

import pytest

import pipeline
from pipeline.calibrators.threshold_file import parse_cache
from pipeline.core.engine import EngineLayer
from pipeline.core.errors import MachineError
from pipeline.core.plan import save_plan
from pipeline.core.target import load_target
from pipeline.qdq.read.as_plan import read_plan
from pipeline.verify.engine.audit import audit
from tests.graphs import MAP, Net
from tests.standins.models import DYNAMIC, build, engines_in, qdq_net
from tests.standins.tensorrt import V8, V10, V11

pytest_plugins = ["tests.standins.machine"]


@pytest.fixture
def jetson(classic):
    controls = classic(V10)
    controls.dla_cores = 2
    return controls


def dla_plan(net):
    return read_plan(net.model()).model_copy(update={"target": load_target("tensorrt-dla")})


def build_for_dla(folder, shape=MAP, **options):
    net = qdq_net(shape)
    save_plan(dla_plan(net), folder / "plan.json")
    return build(net, folder, **options)


@pytest.mark.parametrize(("version", "header"), [(V8, "TRT-8601"), (V10, "TRT-100300")])
def test_dla_gets_the_float_graph_a_cache_and_both_flags(classic, tmp_path, version, header):
    controls = classic(version)
    controls.dla_cores = 2
    outcome = build_for_dla(tmp_path, dla_core=1)
    (built,) = controls.builds
    assert outcome.passed and outcome.result.dla
    assert {node.op_type for node in built.network._model.nodes} == {"Conv", "Relu"}
    assert built.config._flags == {"INT8", "FP16", "GPU_FALLBACK", "OBEY_PRECISION_CONSTRAINTS"}
    assert (built.config.default_device_type.name, built.config.DLA_core) == ("DLA", 1)
    cache = built.calibration_cache.decode()
    assert cache.startswith(f"{header}-EntropyCalibration2\n")
    assert [parse_cache(cache, "cache")[name] for name in ("x", "relu0_out")] == pytest.approx([0.04 * 127] * 2)


@pytest.mark.parametrize(("version", "expected"), [(V10, "finds 0 DLA cores"), (V11, "has no calibrator")])
def test_dla_where_there_is_none(classic, tmp_path, version, expected):
    classic(version)
    with pytest.raises(MachineError, match=expected):
        build_for_dla(tmp_path)


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 1), ({"batch": 4}, 4), ({"max_shapes": "x:9x16x8x8", "min_shapes": "x:2x16x8x8"}, 9)]
)
def test_a_dynamic_batch_is_built_at_one_size(jetson, tmp_path, options, rows):
    outcome = build_for_dla(tmp_path, DYNAMIC, **options)
    assert [shape[0] for shape in jetson.builds[0].config._profiles[0]["x"]] == [rows] * 3
    assert outcome.passed and f"built for x {rows}x16x8x8 only" in outcome.summary()


def test_a_last_conv_without_an_output_scale_stays_on_the_dla_in_fp16(jetson, tmp_path):
    net = Net()
    net.output(net.block(net.block(net.input())))
    options = {"calib": net.save_feeds(tmp_path / "calib", 2), "effort": "fast", "target": "tensorrt-dla"}
    pipeline.quantize(net.save(tmp_path / "model.onnx"), out=tmp_path / "out", **options)
    outcome = pipeline.build_engine(tmp_path / "out" / "model.int8.onnx", out=tmp_path / "out")
    assert outcome.passed and [outcome.audit.nodes[name].built for name in ("conv0", "conv1")] == ["int8", "fp16"]
    assert {layer.kind for layer in outcome.result.layers} == {"DLA"}
    assert outcome.audit.quantized_share == pytest.approx(0.5)


def test_an_engine_that_wholly_fell_back_to_the_gpu_is_rejected(jetson, tmp_path):
    jetson.not_on_dla = ["conv0", "relu0", "conv1", "relu1"]
    outcome = build_for_dla(tmp_path)
    assert not outcome.passed and "conv0 was planned for the DLA but runs on the GPU" in outcome.summary()
    assert engines_in(tmp_path) == ["model.engine.rejected"]


def test_a_partial_fallback_is_reported(jetson, tmp_path):
    jetson.not_on_dla = ["conv1"]
    outcome = build_for_dla(tmp_path)
    assert outcome.passed and "1 fell back from the DLA to the GPU, first conv1" in outcome.summary()


@pytest.mark.parametrize(
    ("last", "reads", "wrong"), [("relu1", "int8", []), ("relu0", "fp16", ["conv0"]), ("conv2", "int8", ["conv2"])]
)
def test_a_region_holds_int8_and_fp16_layers_but_no_fp32(last, reads, wrong):
    net = qdq_net()
    region = EngineLayer(name=f"{{ForeignNode[conv0...{last}]}}", kind="DLA", role="product", precision=reads)
    outside = {"relu0": {"conv1": "fp16", "conv2": "fp32"}, "relu1": {"conv2": "fp32"}, "conv2": {}}[last]
    rest = [
        EngineLayer(name=name, kind="CaskConvolution", role="product", precision=precision, nodes=[name])
        for name, precision in outside.items()
    ]
    checked = audit(dla_plan(net), net.model(), [region, *rest])
    assert (list(checked.mismatches), checked.passed) == (wrong, not wrong)
