"""The build stage on the real TensorRT-RTX builder."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.build import builder, worker
from pipeline.build.record import built_from, load_build
from pipeline.cli import execute
from pipeline.core.errors import InputError, MachineError
from pipeline.core.plan import save_plan
from pipeline.core.recipe import Recipe
from pipeline.core.target import load_target
from pipeline.execution.engine_file import read_engine
from pipeline.qdq.read.as_plan import plan_beside, read_plan
from pipeline.release.workspace import Workspace
from pipeline.stages.build import build_command, build_into, check_machine
from tests.graphs import Net, small_cnn
from tests.qdq import foreign
from tests.standins.models import DYNAMIC, build, engines_in, half_net, int8_conv, qdq_net

pytest_plugins = ["tests.standins.machine"]
FORMATS = Path(__file__).parents[1] / "formats"


def test_a_real_engine_from_a_process_of_its_own(no_gpu, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pydantic.py").write_text("raise SystemExit('the working directory must not shadow packages')")
    outcome = build(qdq_net(DYNAMIC), Path())
    assert outcome.passed and "x 1..8x16x8x8" in outcome.summary()
    assert read_engine(outcome.engine).backend == "tensorrt-rtx"
    assert [outcome.audit.nodes[f"conv{index}"].built for index in range(3)] == ["int8", "int8", "fp32"]
    assert outcome.audit.quantized_share == pytest.approx(2 / 3)
    model, result = built_from(outcome.engine)
    assert model.samefile("model.onnx") and result == outcome.result


def test_a_crash_of_the_builder_is_survived(no_gpu, tmp_path):
    pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")
    with pytest.raises(MachineError, match="the builder crashed"):
        build(foreign.scale_as_input(), tmp_path)
    assert engines_in(tmp_path) == []


def test_a_scale_of_shape_one_builds_in_float_and_fails_the_audit(rtx, tmp_path):
    assert build(qdq_net(), tmp_path).passed
    outcome = build(qdq_net(scale=[0.04]), tmp_path)
    assert not outcome.passed and list(outcome.audit.mismatches) == ["conv0"]
    assert engines_in(tmp_path) == ["model.rtx.engine.rejected"]


@pytest.mark.parametrize(("island", "built"), [((), "fp16"), (("Relu",), "fp32")])
def test_a_lone_fp32_layer_between_casts_becomes_half(rtx, tmp_path, island, built):
    checked = build(half_net(island), tmp_path).audit
    assert (checked.nodes["conv0"].built, checked.passed) == (built, built == "fp32")


def test_a_kernel_that_takes_int8_and_dequantizes_is_no_int8_layer(rtx, tmp_path):
    assert [node.built for node in build(foreign.linear(axis=0), tmp_path).audit.mismatches.values()] == ["fp32"]


def test_layers_that_the_builder_folds_merges_or_turns_into_sums(rtx, tmp_path):
    net = Net()
    x, weight = net.input(shape=(1, 32)), net.const(net.rng.standard_normal((32, 32)))
    twins = [net.op("Relu", net.op("MatMul", x, weight)) for _ in range(2)]
    constant = net.op("MatMul", weight, net.const(np.ones((32, 1))))
    net.output(net.op("MatMul", net.op("Mul", *twins), constant))
    checked = build(net, tmp_path).audit
    assert checked.passed
    assert [checked.nodes[f"matmul{index}"].built for index in range(4)] == ["fp32", "fp32", "removed", "fp32"]


def test_nodes_without_names_or_with_awkward_ones(rtx, tmp_path):
    proto = qdq_net().proto()
    for node in proto.graph.node:
        node.name = "a], b[ü}: x\ny" if node.name in ("conv0", "conv2") else ""
    onnx.save(proto, tmp_path / "model.onnx")
    checked = build_command(tmp_path / "model.onnx", tmp_path / "out", Recipe()).audit
    assert checked.passed and checked.quantized_kernels == 2


def test_a_graph_that_branches(rtx, tmp_path):
    assert build(foreign.branching(), tmp_path).audit.quantized_kernels


def test_a_recurrent_layer_over_a_dynamic_length(rtx, tmp_path):
    net = Net()
    steps = net.op("Reshape", int8_conv(net, net.input(shape=DYNAMIC)), net.ints([-1, 1, 1024]))
    weights = (net.const(net.rng.standard_normal((1, 16, width))) for width in (1024, 4))
    outcome = build(net.output(net.op("LSTM", steps, *weights, hidden_size=4)), tmp_path)
    assert outcome.passed and {"ShapeHostToDevice", "cjmp"} <= {layer.kind for layer in outcome.result.layers}


def test_a_layer_list_that_does_not_parse_is_never_a_pass(rtx, tmp_path, monkeypatch):
    def with_another_layout(folder):
        worker.serve(folder)
        log = folder / "messages.jsonl"
        log.write_text(log.read_text().replace("Datatype:", "Type:"))

    monkeypatch.setattr(builder, "run_worker", with_another_layout)
    outcome = build(qdq_net(), tmp_path)
    assert (outcome.audit.status, outcome.passed) == ("unknown", False)
    assert engines_in(tmp_path) == ["model.rtx.engine.rejected"]


def test_fp8_defaults_to_the_gpus_that_have_it(rtx, tmp_path):
    net = foreign.typed(np.float32, onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN))
    outcome = build(net, tmp_path)
    assert outcome.passed and outcome.result.compute_capabilities[0] == "8.9"
    assert "fp8" in {node.built for node in outcome.audit.nodes.values()}
    with pytest.raises(InputError, match=r"FP8 needs compute capability 8\.9"):
        build(net, tmp_path, compute_capability="8.6")


def test_compute_capabilities(rtx, tmp_path):
    assert not build(qdq_net(), tmp_path, compute_capability=["sm75", 8.9]).passed  # with 7.5 all run in float
    with pytest.raises(InputError, match=r"capability 9\.0\. Choose among .*8\.9"):
        build(qdq_net(), tmp_path, compute_capability="9.0")


@pytest.mark.parametrize(
    ("net", "options", "expected"),
    [
        (foreign.one_conv(zero=3), {}, r"at node .*QuantizeLinear\): .*Non-zero zero point.*lint"),
        (foreign.integer_bias(), {}, r"has type Int32.*lint --fix"),
        (qdq_net(), {"workspace": 0}, "Raise --workspace"),
        (foreign.suppression(), {"backend": "tensorrt-rtx"}, r"\(NonMaxSuppression\).*--backend tensorrt"),
        (foreign.suppression(), {"require": "built"}, "lacks that operator"),
    ],
)
def test_refusals_quote_the_builder(rtx, tmp_path, net, options, expected):
    with pytest.raises(MachineError, match=expected) as caught:
        build(net, tmp_path, **options)
    assert "cuda" not in str(caught.value).lower() and engines_in(tmp_path) == []


def test_an_operator_that_only_rtx_lacks_is_simulated_under_auto(rtx, tmp_path, caplog):
    with Workspace(tmp_path / "out") as ws:
        result = build_into(ws, foreign.suppression().save(tmp_path / "model.onnx"), None, Recipe())
    assert (result.backend, result.built) == ("simulate", False)
    assert "NonMaxSuppression" in result.note and "No engine is built" in caplog.text


def fixed_inside():
    net = Net()
    return net.output(net.op("Reshape", int8_conv(net, net.input(shape=DYNAMIC)), net.ints([1, 1024])))


def test_a_batch_that_is_dynamic_only_in_name(rtx, tmp_path):
    outcome = build(fixed_inside(), tmp_path)
    assert outcome.passed and outcome.result.profiles[0]["x"].max[0] == 1 and "larger batch" in outcome.summary()
    with pytest.raises(InputError, match="Give shapes that the model can take"):
        build(fixed_inside(), tmp_path, opt_shapes="x:1x16x8x8", max_shapes="x:4x16x8x8")


@pytest.mark.parametrize(
    ("metadata", "options", "least", "largest"),
    [({"stride": "32", "names": "['a']"}, {}, (32, 32), (672, 672)), ({}, {"size": "32x48"}, (32, 48), (32, 48))],
)
def test_an_image_model_needs_no_shapes(rtx, tmp_path, metadata, options, least, largest):
    net = Net()
    net.metadata = metadata
    net.output(net.conv(net.input(shape=("batch", 3, "height", "width")), cin=3))
    shapes = build(net, tmp_path, **options).result.profiles[0]["x"]
    assert (shapes.min, shapes.max) == ((1, 3, *least), (8, 3, *largest))


def quantized_folder(folder, net, **changes):
    folder.mkdir()
    save_plan(read_plan(qdq_net(DYNAMIC).model()).model_copy(update=changes), folder / "plan.json")
    small_cnn().save(folder / "model.float.onnx")
    return net.save(folder / "model.int8.onnx")


def test_the_plan_beside_the_model_is_used_and_travels_with_it(rtx, tmp_path):
    seen = {"x": [[3, 16, 8, 8], [3, 16, 8, 8], [12, 16, 8, 8]]}
    path = quantized_folder(tmp_path / "cpu", qdq_net(DYNAMIC), input_shapes=seen)
    outcome = build_command(path, tmp_path / "gpu", Recipe())
    assert [shape[0] for _, shape in outcome.result.profiles[0]["x"]] == [1, 3, 12]
    assert {"plan.json", "model.float.onnx"} < {file.name for file in (tmp_path / "gpu").iterdir()}
    assert built_from(outcome.engine)[0] == tmp_path / "gpu" / "model.int8.onnx"


@pytest.mark.parametrize(("net", "belongs"), [(qdq_net(), True), (qdq_net(scale=0.5), False), (small_cnn(), False)])
def test_a_plan_belongs_only_to_the_model_with_its_layers_and_scales(tmp_path, net, belongs):
    assert (plan_beside(quantized_folder(tmp_path / "out", net), net.model()) is not None) == belongs


def test_a_rerun_reuses_the_engine_until_an_option_changes(rtx, tmp_path, monkeypatch):
    builds = []
    monkeypatch.setattr(builder, "run_worker", lambda folder: builds.append(worker.serve(folder)))
    for tf32 in (False, False, True):
        assert build(qdq_net(), tmp_path, tf32=tf32).engine.is_file()
    assert len(builds) == 2


def test_without_a_builder_the_stage_says_so_and_lint_stands_in(no_builder, tmp_path):
    outcome = build(qdq_net(), tmp_path)
    assert outcome.passed and "simulated, no engine was built" in outcome.summary() and "`rtx`" in outcome.summary()
    assert not build(qdq_net(scale=[0.04]), tmp_path).passed
    assert engines_in(tmp_path) == []


def test_a_policy_for_another_runtime(rtx, tmp_path):
    target = load_target("onnxruntime")
    path = quantized_folder(tmp_path / "out", qdq_net(), target=target)
    with pytest.raises(InputError, match="cannot build the policy of target onnxruntime"):
        build_command(path, tmp_path / "out", Recipe())
    with Workspace(tmp_path / "run") as ws:
        assert "another runtime" in build_into(ws, path, plan_beside(path, qdq_net().model()), Recipe()).note


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({"require": "executed"}, MachineError, "--require executed cannot be met: this machine has no NVIDIA driver"),
        ({"require": "built"}, MachineError, "TensorRT-RTX is not installed"),
        ({"backend": "tensorrt"}, MachineError, "--backend tensorrt cannot be met"),
        ({"backend": "simulate", "require": "built"}, InputError, "builds no engine"),
        ({"target": "onnxruntime", "require": "built"}, InputError, "cannot build the policy"),
        ({"target": "tensorrt-dla", "backend": "tensorrt-rtx"}, InputError, "needs --backend tensorrt"),
        ({"compute_capability": ("ada",)}, InputError, "Write it as 8.9"),
        ({"plugin": (Path("absent.so"),)}, InputError, "no plugin library absent.so"),
    ],
)
def test_what_cannot_be_met_is_known_at_once(no_builder, options, error, expected):
    with pytest.raises(error, match=expected):
        check_machine(Recipe(**options))


def test_the_stored_record_opens_and_a_newer_one_is_refused(tmp_path):
    record = load_build(FORMATS / "build.json")
    assert [layer.precision for layer in record.result.layers if layer.role == "product"] == ["int8", "int8", "fp32"]
    (tmp_path / "build.json").write_text(json.dumps({"format": record.format, "version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        load_build(tmp_path / "build.json")


def test_a_conv_that_the_builder_turns_into_an_unnamed_gemm(rtx, tmp_path):
    net = Net()
    weight, bias = (net.const(net.rng.standard_normal(shape), np.float16) for shape in ((256, 256, 1, 1), 256))
    mixed = net.op("Conv", net.input(shape=(1, 256, 20, 20), dtype=np.float16), weight, bias)
    outcome = build(net.output(mixed, dtype=np.float16), tmp_path)
    assert not any("conv0" in layer.nodes for layer in outcome.result.layers)
    assert outcome.passed and outcome.audit.nodes["conv0"].built == "fp16"


def test_require_executed_exits_3_before_the_model_or_the_data_is_read(no_gpu, tmp_path, capsys):
    absent = [str(tmp_path / name) for name in ("model.onnx", "calib", "out")]
    assert execute(["run", absent[0], "--calib", absent[1], "--out", absent[2], "--require", "executed"]) == 3
    assert "no NVIDIA driver" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_model_that_ends_in_a_plugin_is_quantized_up_to_it(rtx, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.stages.verify._stage_page", lambda *_: None)
    net = Net()
    features = net.block(net.block(net.input()))
    boxes, scores = (net.op("Reshape", net.conv(features, cout=4, k=1), net.ints([1, 64, 4])) for _ in range(2))
    count, *_ = net.op(
        "EfficientNMS_TRT", boxes, net.op("Sigmoid", scores), outputs=4, domain="TRT", max_output_boxes=9
    )
    model, data = net.output(count, [1, 1], np.int32).save(tmp_path / "model.onnx"), net.save_feeds(tmp_path / "data")
    report = pipeline.run(model, calib=data, out=tmp_path / "out", effort="fast")
    kinds = [node.op_type for node in onnx.load(tmp_path / "out" / "model.int8.onnx").graph.node]
    assert (report.verdict, report.evidence) == ("pass", "simulated")
    assert "QuantizeLinear" in kinds and kinds[-1] == "EfficientNMS_TRT"
    assert "efficientnms_trt0_out were not checked" in " ".join(report.notes)
    assert "use --backend tensorrt" in " ".join(report.notes)
