"""What a plan is made for, which precision ships, and whether what is built suits the goal."""

import json
import shlex
from functools import partial
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.calibrators import observe
from pipeline.cli import execute
from pipeline.core.errors import InputError
from pipeline.core.graph.model_file import load_model
from pipeline.core.plan import load_plan
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.execution import machine
from pipeline.qdq.write.render import as_computed
from pipeline.release.manifest import check_release
from pipeline.speed.gpu import load_gpu
from pipeline.stages.goals import goal_for, goal_to_estimate, precisions_for
from tests.graphs import Net, small_cnn
from tests.quantizing import Job, sqnr
from tests.speed.test_estimates import chain
from tests.standins.models import engines_in
from tests.standins.tensorrt import V8, V10, V11

pytest_plugins = ["tests.standins.machine"]
QUICK = {"effort": "fast", "min_retention": 0.9}


def run(job, out="out", **options):
    return pipeline.run(job.model, calib=job.calib, out=job.folder / out, **(QUICK | options))


def resolved(**options):
    recipe = make_recipe(**options)
    goal = goal_for(recipe)
    return goal.gpu.title, goal.assumed, goal.trt_version, precisions_for(recipe, goal)


@pytest.mark.parametrize(
    ("present", "options", "wanted"),
    [
        (None, {}, ("GeForce RTX 3090", True, "10", ["int8"])),
        (None, {"trt_version": "11.3"}, ("GeForce RTX 3090", True, "11", ["int8", "fp16"])),
        (None, {"precision": "auto"}, ("GeForce RTX 3090", True, "10", ["int8", "fp16"])),
        (None, {"gpu": "L4"}, ("L4", False, "10", ["int8", "fp8", "fp16"])),
        (None, {"gpu": "t4", "trt_version": "RTX"}, ("Tesla T4", False, "rtx", ["fp16"])),
        (("NVIDIA A10G", (8, 6)), {}, ("A10G", False, "10", ["int8", "fp16"])),
        (("NVIDIA GeForce RTX 5070 Ti", (12, 0)), {"precision": "fp8"}, ("GeForce RTX 5070 Ti", False, "10", ["fp8"])),
        (("Quadro RTX 4000", (7, 5)), {}, ("Tesla T4", True, "10", ["int8"])),
        (
            ("NVIDIA A10G", (8, 6)),
            {"gpu": "thor", "trt_version": 10.13},
            ("Jetson AGX Thor (T5000)", False, "10", None),
        ),
    ],
)
def test_the_goal_comes_from_the_options_and_then_the_machine(no_builder, monkeypatch, present, options, wanted):
    if present:
        monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu(*present))
    found = resolved(**options)
    assert found[:3] == wanted[:3] and wanted[3] in (None, found[3])


@pytest.mark.parametrize(("installed", "version"), [(V8, "8.6"), (V10, "10"), (V11, "11")])
def test_the_version_is_the_installed_one(classic, installed, version):
    classic(installed)
    assert resolved()[2] == version and resolved(trt_version="rtx")[2] == "rtx"


@pytest.mark.parametrize(("typed", "version"), [("10.16.1", "10"), (10.3, "10"), ("8.6.1.6", "8.6"), ("v11.4", "11")])
def test_versions_as_people_type_them(typed, version):
    assert make_recipe(trt_version=typed).trt_version == version


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trt_version": "8.5"}, "--trt-version"),
        ({"trt_version": "100"}, "--trt-version"),
        ({"gpu": "h100", "trt_version": "rtx"}, "does not run on H100"),
        ({"gpu": "rtx5090", "trt_version": "8.6"}, "does not run on GeForce RTX 5090"),
        ({"gpu": "t4", "trt_version": "rtx", "precision": "int8"}, "no Conv in INT8"),
        ({"gpu": "h100", "compute_capability": "8.9"}, "leaves out H100"),
        ({"precision": "fp16", "float": "fp32"}, "Drop one"),
        ({"precision": "fp16", "target": "onnxruntime"}, "not for target onnxruntime"),
        ({"gpu": ["t4", "T4"]}, "share the folder"),
        ({"gpu": ["t4", "rtx9999"]}, "no GPU 'rtx9999'"),
        ({"gpu": ["t4", "l4"], "tune": True}, "Give it once"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused_before_any_work(tmp_path, no_gpu, options, words):
    with pytest.raises(InputError, match=words):
        pipeline.run(tmp_path / "not even read.onnx", calib=tmp_path, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_with_no_flags_the_plan_is_for_time_and_every_report_opens_with_the_answer(tmp_path, rtx):
    report = run(Job(chain(), tmp_path), batch=4096)
    answer = dict(report.answer())
    assert answer["Ship"] == "INT8 on GeForce RTX 3090 (assumed), TensorRT 10, batch 4096"
    assert report.speedup > 1.2 and answer["Speed"].startswith(f"{report.speedup:.2f} times FP16's speed, by estimate")
    assert "TensorRT-RTX" in answer["Engine"] and "planned for TensorRT 10" in answer["Engine"]
    assert "% kept" in answer["Accuracy"] and "--require executed" in answer["Command"]
    assert [line.split()[0] for line in report.summary().splitlines()[1:7]] == list(answer)
    properties = ElementTree.parse(tmp_path / "out/junit.xml").findall(".//property")
    assert {each.get("name"): each.get("value") for each in properties}["ship"] == answer["Ship"]
    assert 0 < report.page.index(answer["Ship"]) < report.page.index("<section>")
    assert answer["Ship"] in (tmp_path / "out/summary.md").read_text(encoding="utf-8")
    assert {node.precision for node in plan_of(report).nodes.values()} == {"int8", "fp16"}


def plan_of(report):
    return load_plan(report.folder / "plan.json")


def test_a_slower_release_says_so_and_its_next_command_mends_that(tmp_path, no_builder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = run(Job(chain(16), tmp_path), batch=4096)
    answer = dict(report.answer())
    assert report.passed and report.quantization.share == 1 and answer["Speed"].startswith("SLOWER than plain FP16")
    assert execute(shlex.split(answer["Command"])[1:]) == 0
    assert plan_of(report).shipped_precision == "fp16"


@pytest.mark.parametrize("version", ["11", "rtx"])
@pytest.mark.parametrize("channels", [16, 48, 256])
def test_on_11_and_rtx_no_plan_is_slower_than_fp16(tmp_path, no_gpu, version, channels):
    result = Job(chain(channels, k=1), tmp_path, count=4).quantize(trt_version=version, batch=256, effort="fast")
    assert result.estimates[0].speedup >= 1


def overflowing():
    net = Net()
    large = net.block(net.block(net.input()), weight=net.kernel() * 3e4)
    return net.output(net.conv(net.block(net.op("Mul", large, net.const(1e-3)), weight=net.kernel() * 0.03)))


def test_plain_fp16_passes_the_gate_with_fp32_around_an_overflow(tmp_path, rtx):
    job = Job(overflowing(), tmp_path)
    report = run(job, precision="fp16", effort="standard", min_retention=0.999)
    plan, model = plan_of(report), load_model(report.folder / "model.int8.onnx")
    assert report.passed and report.evidence == "built" and dict(report.answer())["Ship"].startswith("FP16 on")
    assert [plan.nodes[f"conv{index}"].precision for index in range(4)] == ["fp16", "fp32", "fp16", "fp16"]
    assert plan.nodes["conv1"].rule == "overflow" and report.audit.nodes["conv1"].built == "fp32"
    assert "QuantizeLinear" not in {node.op_type for node in model.nodes} and not plan.quantizers
    assert "int8-share" not in [check.name for check in report.warnings]
    again = job.quantize("again", plan=report.folder / "plan.json", precision="fp16")
    assert again.model.read_bytes() == (report.folder / "model.int8.onnx").read_bytes()


def test_several_gpus_get_a_release_each_from_one_calibration(tmp_path, no_builder, monkeypatch):
    job, shards, call = Job(chain(48, k=5), tmp_path), [], observe._ObserveShard.__call__
    monkeypatch.setattr(
        observe._ObserveShard, "__call__", lambda self, data: shards.append(len(data)) or call(self, data)
    )
    options = {"val": job.calib, "effort": "standard", "batch": 4096, "trt_version": "11"}
    result = run(job, gpu=["a10", "h100", "l4"], **options)
    assert result.passed and list(result.releases) == ["a10", "h100", "l4"] and sum(shards) == job.count
    assert [each.quantization.precision for each in result.releases.values()] == ["INT8", "FP8", "FP8"]
    assert all(check_release(tmp_path / "out" / name).passed for name in result.releases)
    alone = run(job, "alone", gpu="l4", **options).folder
    for name in ("model.int8.onnx", "plan.json"):
        assert (alone / name).read_bytes() == (tmp_path / "out/l4" / name).read_bytes()
    with pytest.raises(InputError, match="holds a release of its own"):
        run(job, "alone", gpu=["a10", "l4"])


def test_one_failed_release_fails_the_run(tmp_path, no_builder):
    result = run(Job(chain(16), tmp_path), gpu=["t4", "l4"], batch=4096, trt_version="11", min_int8=0.5)
    assert not result.passed and result.summary().startswith("FAIL for t4")


@pytest.mark.parametrize("gpu", ["t4", "h100", "orin-nx"])
def test_an_engine_that_cannot_run_on_the_gpu_is_audited_and_not_shipped(tmp_path, rtx, gpu):
    job = Job(small_cnn(), tmp_path, count=8)
    assert engines_in(run(job, gpu="rtx3090", precision="int8").folder) == ["model.rtx.engine"]
    report = run(job, gpu=gpu, precision="int8")
    assert report.passed and report.audit.passed and report.engine is None and "None is shipped" in report.summary()
    assert not engines_in(report.folder) and check_release(report.folder).passed
    assert json.loads((report.folder / "deploy.json").read_text())["engine"] is None
    built = pipeline.build_engine(report.folder / "model.int8.onnx", out=tmp_path / "built")
    assert built.passed and built.engine is None and not engines_in(tmp_path / "built")


def test_rtx_builds_fp16_for_a_t4(tmp_path, rtx):
    report = run(Job(small_cnn(), tmp_path, count=8), gpu="t4", trt_version="rtx")
    engine = json.loads((report.folder / "deploy.json").read_text())["engine"]
    assert report.passed and engine["compute_capabilities"] == ["7.5"] and not report.engine_caveat


def test_a_classic_engine_for_another_gpu_is_executed_and_not_shipped(tmp_path, classic):
    classic()
    job = Job(small_cnn(), tmp_path, count=8)
    elsewhere, here = (run(job, gpu, gpu=gpu, precision="int8") for gpu in ("agx-orin", "l4"))
    assert elsewhere.passed and elsewhere.evidence == "executed" and not engines_in(elsewhere.folder)
    assert engines_in(here.folder) == ["model.engine"] and "measured here" in dict(here.answer())["Speed"]


def test_a_builder_of_another_version_is_said(tmp_path, classic):
    classic(V11)
    report = run(Job(small_cnn(), tmp_path, count=8), trt_version="10.3", precision="int8")
    assert "Built by TensorRT 11" in dict(report.answer())["Engine"]


def newer_operators(opset):
    net = Net(opset=opset)
    left, right = net.op("Split", net.silu(net.input(), cout=32), axis=1, num_outputs=2, outputs=2)
    pooled = net.op("ReduceMean", net.conv(right), net.ints([2, 3]))
    return net.output(net.conv(net.op("Mul", left, net.op("Sigmoid", pooled))))


@pytest.mark.parametrize("opset", [18, 21])
def test_a_plan_for_8_6_is_written_as_8_6_reads_it(tmp_path, rtx, opset):
    job = Job(newer_operators(opset), tmp_path)
    report = run(job, gpu="rtx3090", trt_version="8.6.1", precision="int8")
    model = load_model(report.folder / "model.int8.onnx")
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert report.passed and model.opset == 17 and model.proto.ir_version <= 8
    assert np.float16 not in [spec.dtype for spec in model.specs.values()]
    assert sqnr(job.net.model(), model, job.unseen) > 25
    assert np.float16 in [spec.dtype for spec in as_computed(model, plan_of(report)).specs.values()]


def test_for_8_6_a_layer_that_the_plan_moves_to_fp16_is_simulated_again(tmp_path, no_gpu):
    """The file is the same, since only the plan says what runs in FP16."""
    net = Net()
    net.output(net.op("Sin", net.op("Add", net.block(net.block(net.input())), net.const(9000), name="shift")))
    job, options = Job(net, tmp_path), {"gpu": "rtx3090", "trt_version": "8.6", "precision": "int8"}
    exact = run(job, fp32=["shift", "Sin"], **options)
    written = (exact.folder / "model.int8.onnx").read_bytes()
    coarse = run(job, **options)
    assert (coarse.folder / "model.int8.onnx").read_bytes() == written
    assert exact.passed and not coarse.passed


def test_an_operator_that_8_6_lacks_is_refused_by_name(tmp_path, no_gpu):
    net = Net(opset=20)
    job = Job(net.output(net.conv(net.op("Gelu", net.conv(net.input())))), tmp_path, count=4)
    with pytest.raises(InputError, match=r"Gelu \(node 'gelu0'\).*at opset 17"):
        job.quantize(trt_version="8.6")


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_on_rtx_one_weight_scale_makes_convs_write_fp16(tmp_path, rtx, precision):
    job, made = Job(chain(64), tmp_path, count=8), {}
    for version in ("rtx", "11"):
        made[version] = result = job.quantize(
            version, gpu="l4", trt_version=version, precision=precision, effort="fast"
        )
        layers = pipeline.build_engine(result.model, out=result.folder).result.layers
        written = {(layer.precision, layer.outputs[0].dtype) for layer in layers if layer.role == "product"}
        assert written == {(precision, "fp16" if version == "rtx" else "fp32")}
    assert job.sqnr(made["rtx"]) == pytest.approx(job.sqnr(made["11"]), abs=0.3)


def test_no_input_overflows_a_conv_with_one_weight_scale(tmp_path, no_gpu):
    net = Net()
    net.output(
        net.op("Tanh", net.conv(net.input(shape=(1, 256, 8, 8)), cin=256, weight=np.full((16, 256, 3, 3), 1e-3)))
    )
    result = Job(net, tmp_path, count=4).quantize(trt_version="rtx", precision="int8", effort="fast")
    model = load_model(result.model)
    conv = model.node["conv0"].output[0]
    (sums,) = OnnxRunner(model.extract([conv])).infer({"x": np.full((1, 256, 8, 8), -1e4, np.float32)}).values()
    assert conv != "conv0_out" and np.isfinite(sums).all() and np.abs(sums).max() > 3e4


@pytest.mark.parametrize(
    ("made", "given", "words"),
    [
        ({"precision": "fp8"}, {"gpu": "t4"}, "no FP8 on Tesla T4"),
        ({"precision": "fp8"}, {"trt_version": "8.6"}, "no FP8 on .* with TensorRT 8.6"),
        ({}, {"trt_version": "8.6"}, "opset 19, and TensorRT 8.6 reads up to 17"),
        ({}, {"gpu": "h100", "trt_version": "rtx"}, "does not run on H100"),
        ({}, {"gpu": "t4", "trt_version": "rtx"}, "no Conv in INT8"),
    ],
)
def test_a_finished_model_gets_no_verdict_for_a_goal_that_it_cannot_run_on(tmp_path, no_builder, made, given, words):
    job = Job(small_cnn(), tmp_path, count=8)
    model = job.quantize(effort="fast", **made).model
    with pytest.raises(InputError, match=words):
        pipeline.verify_model(job.model, model, val=job.calib, out=tmp_path / "verified", **given)
    with pytest.raises(InputError, match=words):
        pipeline.run(job.model, plan=model.with_name("plan.json"), val=job.calib, out=tmp_path / "again", **given)


def test_a_stored_fp8_plan_is_estimated_on_an_assumed_gpu_that_has_fp8(tmp_path, no_gpu):
    plan = Job(small_cnn(), tmp_path, count=8).quantize(effort="fast", precision="fp8").plan
    plan.goal.gpu = load_gpu("rtx3090")
    goal = goal_to_estimate(make_recipe(), plan)
    assert goal.assumed and goal.gpu.fp8_tflops


def test_a_float_only_goal_with_fp32_is_called_fp32(tmp_path, no_builder):
    report = run(Job(small_cnn(), tmp_path, count=8), gpu="t4", trt_version="rtx", float="fp32")
    assert plan_of(report).precisions <= {"fp32", "unchanged"} and dict(report.answer())["Ship"].startswith("FP32 on")


def test_verifying_again_keeps_the_audit_of_a_withheld_engine_and_names_an_unsuitable_one(tmp_path, rtx):
    job = Job(small_cnn(), tmp_path, count=8)
    out = run(job, gpu="t4", precision="int8").folder
    verify = partial(pipeline.verify_model, job.model, out / "model.int8.onnx", val=job.calib, out=out, min_retention=0)
    again = verify()
    assert again.evidence == "built" and again.audit.passed and again.engine is None
    assert (out / "build.json").is_file() and check_release(out).passed
    pipeline.build_engine(out / "model.int8.onnx", out=out, compute_capability=["8.6"])
    assert "cannot run on Tesla T4" in dict(verify().answer())["Engine"]


def test_a_release_for_8_6_is_served_and_exported_in_the_types_that_were_gated(tmp_path, no_builder):
    job = Job(overflowing(), tmp_path)
    report = run(job, trt_version="8.6")
    pinned = [name for name, node in plan_of(report).nodes.items() if node.precision == "fp32"]
    assert execute(["export", str(report.folder), "--format", "triton"]) == 0
    flags = shlex.split((tmp_path / "out-triton/model/build_engine.sh").read_text(), comments=True)
    assert pinned and f"--layerPrecisions={','.join(f'{name}:fp32' for name in pinned)}" in flags
    assert {"--int8", "--fp16", "--precisionConstraints=obey"} <= set(flags) and "stronglyTyped" not in str(flags)
    (output,) = pipeline.load(report.folder).infer(job.unseen[0]).values()
    assert np.array_equal(output, output.astype(np.float16))


def test_the_next_command_after_a_pass_says_what_it_lacks(tmp_path, no_builder):
    job = Job(chain(16), tmp_path, count=8)
    overridden = run(job, overrides=[{"node": "conv1", "method": "max"}])
    assert "with the same options, but require='executed'" in dict(overridden.answer())["Next"]
    pinned = run(job, "pinned", batch=4096, trt_version="11", fp32=["conv1"])
    assert pinned.speedup < 1 and "--fp32" not in dict(pinned.answer())["Command"]


def test_rtx_is_not_refused_for_an_unlisted_gpu_that_is_present(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("NVIDIA H100 80GB HBM3", (9, 0)))
    plan = Job(small_cnn(), tmp_path, count=8).quantize(trt_version="rtx", effort="fast").plan
    assert goal_to_estimate(make_recipe(trt_version="rtx"), plan).gpu.capability == (9, 0)
    assert goal_for(make_recipe(gpu="h100", trt_version="rtx")).trt_version == "rtx"
