import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.calibrators import observe
from pipeline.cli import execute
from pipeline.core.errors import InputError
from pipeline.core.graph.model_file import load_model
from pipeline.core.stats import load_stats
from pipeline.qdq.grid import Grid
from pipeline.stages import quantize as quantize_stage
from tests.graphs import Net, small_cnn
from tests.quantization.test_fitting import uneven_cnn
from tests.quantizing import Job, sqnr

STORED = Path(__file__).parents[1] / "formats/quantized"


@pytest.fixture
def job(tmp_path):
    return Job(small_cnn(), tmp_path)


def edit_plan(path, change):
    plan = json.loads(path.read_text())
    change(plan)
    path.write_text(json.dumps(plan))
    return path


def threshold(result, tensor):
    return Grid.of(result.plan.quantizers[f"activation:{tensor}"]).threshold


@pytest.mark.parametrize("options", [{}, {"float": "fp16"}, {"precision": "fp8"}, {"target": "metax"}])
def test_a_plan_replays_to_the_same_bytes_without_data(tmp_path, options):
    job = Job(uneven_cnn(), tmp_path)
    first = job.quantize(**options)
    shutil.rmtree(job.calib)
    again = pipeline.quantize(job.model, plan=tmp_path / "out/plan.json", out=tmp_path / "again")
    assert again.model.read_bytes() == first.model.read_bytes()
    assert (tmp_path / "again/plan.json").read_bytes() == (tmp_path / "out/plan.json").read_bytes()


def test_names_and_order_of_the_data_files_change_nothing(job):
    first = job.quantize()
    for index, path in enumerate(sorted(job.calib.iterdir())):
        path.rename(path.with_name(f"{99 - index}.npz"))
    assert job.quantize("again").model.read_bytes() == first.model.read_bytes()
    assert (job.folder / "again/plan.json").read_bytes() == (job.folder / "out/plan.json").read_bytes()


def test_hand_edits_take_effect(job):
    job.quantize()

    def change(plan):
        plan["nodes"]["conv2"]["precision"] = "fp32"
        plan["quantizers"]["activation:x"]["scale"] = 0.25

    result = pipeline.quantize(job.model, plan=edit_plan(job.folder / "out/plan.json", change), out=job.folder / "out")
    model, source = load_model(result.model), job.net.model()
    assert result.plan.fallback_layers == ["conv2"] and result.plan.search is None
    assert model.weights["x_scale_fp16"] == 0.25
    assert all(np.array_equal(model.weights[name], source.weights[name]) for name in model.node["conv2"].input[1:])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda plan: plan["quantizers"]["activation:x"].update(scale=0), "positive scale"),
        (lambda plan: plan["quantizers"]["weight:conv0"].update(scale=[1, 2]), "each channel"),
        (lambda plan: plan["quantizers"]["weight:conv0"].update(zero_point=[1, 2]), "zero point"),
        (lambda plan: plan["nodes"]["relu0"].update(precision="int8"), "no int8 quantizers"),
        (lambda plan: plan["nodes"]["conv0"].update(precison="fp32"), "Did you mean 'precision'"),
        (lambda plan: plan["nodes"]["conv0"]["inputs"].update({"7": "activation:x"}), "port 7"),
        (lambda plan: plan["nodes"].pop("conv0"), "disagree on node 'conv0'"),
        (lambda plan: plan.update(model_digest="0"), "another model"),
        (lambda plan: plan.update(arrays_digest="0"), "plan.npz"),
        (lambda plan: plan.update(version=4), "Upgrade"),
        (lambda plan: plan.update(rewrites=["fold-all"]), "unknown rewrite 'fold-all'"),
    ],
)
def test_a_bad_edit_is_explained_and_writes_nothing(job, change, words):
    job.quantize(effort="fast")
    with pytest.raises(InputError, match=words):
        pipeline.quantize(job.model, plan=edit_plan(job.folder / "out/plan.json", change), out=job.folder / "again")
    assert not (job.folder / "again").exists()


def test_version_1_files_still_replay(tmp_path):
    result = pipeline.quantize(STORED / "model.float.onnx", plan=STORED / "plan.json", out=tmp_path)
    assert result.plan.rescalings and result.plan.arrays_digest and result.plan.search
    assert any(quantizer.offsets for quantizer in result.plan.quantizers.values())
    assert sqnr(load_model(STORED / "model.int8.onnx"), load_model(result.model), [small_cnn().feed()]) > 100
    assert load_stats(STORED / "stats.npz").samples == 21


def test_version_2_files_still_replay(tmp_path):
    stored = STORED.with_name("quantized-2")
    plan = pipeline.quantize(stored / "model.float.onnx", plan=stored / "plan.json", out=tmp_path).plan
    assert plan.goal.trt_version == "11" and plan.trade_off.plans and plan.search.uncertainty
    assert [each.technique for each in plan.rescalings] == ["ranges"]
    assert any(quantizer.padded_readers for quantizer in plan.quantizers.values())
    feed = {"x": np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32)}
    assert sqnr(load_model(stored / "model.int8.onnx"), load_model(tmp_path / "model.int8.onnx"), [feed]) > 100


def test_version_3_files_still_replay(tmp_path):
    stored = STORED.with_name("quantized-3")
    plan = pipeline.quantize(stored / "model.float.onnx", plan=stored / "plan.json", out=tmp_path).plan
    assert plan.goal.trt_version == "rtx" and plan.rewrites == ["opset-19", "fold-into-layers"]
    feed = {"x": np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32)}
    assert sqnr(load_model(stored / "model.int8.onnx"), load_model(tmp_path / "model.int8.onnx"), [feed]) > 100


def test_methods_switch_without_running_the_data_again(job, monkeypatch):
    assert execute(["calibrate", str(job.model), "--calib", str(job.calib), "--out", str(job.folder / "out")]) == 0
    monkeypatch.setattr(observe, "_ObserveShard", None)
    found = {
        method: threshold(job.quantize(effort="fast", method=method, percentile=99), "x")
        for method in ("max", "percentile", "entropy", "mse")
    }
    values = np.abs([np.load(path)["x"] for path in job.calib.iterdir()])
    assert found["max"] == pytest.approx(values.max(), rel=2**-10) and found["percentile"] == pytest.approx(
        np.percentile(values, 99), 0.01
    )
    assert len(set(found.values())) == 4


def test_new_weights_under_the_same_name_recalibrate(job):
    first = threshold(job.quantize(effort="fast"), "relu0_out")
    small_cnn(seed=1).save(job.model)
    assert threshold(job.quantize(effort="fast"), "relu0_out") != first


class HalfOfMax:
    def threshold(self, name, stats):
        return stats.amax / 2


def test_overrides_apply_per_node_and_per_tensor(job):
    overrides = [
        {"tensor": "x", "threshold": 3.0},
        {"node": "conv2", "calibrator": HalfOfMax, "granularity": "tensor", "weight_method": "mse"},
        {"node": "conv3", "precision": "fp32"},
    ]
    result = job.quantize(overrides=overrides, without=["search"], float="fp32")
    assert threshold(result, "x") == pytest.approx(3.0)
    assert threshold(result, "relu1_out") == pytest.approx(
        load_stats(job.folder / "out/stats.npz").tensors["relu1_out"].amax / 2
    )
    weight = result.plan.quantizers["weight:conv2"]
    assert (weight.axis, weight.method, result.plan.fallback_layers) == (None, "mse", ["conv3"])


def test_trained_scales_are_kept_and_the_rest_calibrated(tmp_path):
    net = Net()
    weight = net.qdq(net.const(net.kernel()), np.full(16, 0.004), axis=0)
    net.output(net.block(net.block(net.qdq(net.input(), 0.031), weight=weight)))
    quantizers = Job(net, tmp_path).quantize().plan.active_quantizers()
    assert [quantizer.method == "trained" for quantizer in quantizers.values()].count(True) == 2
    assert quantizers["activation:x"].scale == pytest.approx(0.031) and quantizers["activation:relu0_out"].scale > 0
    assert quantizers["weight:conv0"].scale == pytest.approx([0.004] * 16)


def test_a_small_tensor_is_not_tied_to_a_far_larger_one(tmp_path):
    net = Net()
    small = net.block(net.input())
    net.output(net.conv(net.op("Concat", small, net.conv(small, weight=100 * net.kernel()), axis=1), 32))
    plan = Job(net, tmp_path).quantize(effort="fast").plan
    assert plan.nodes["conv1"].inputs[0] != plan.nodes["conv2"].inputs[0]


def test_nan_inside_the_float_model_is_bad_input(tmp_path):
    net = Net()
    with pytest.raises(InputError, match="NaN in 'log0_out'"):
        Job(net.output(net.conv(net.op("Log", net.input()))), tmp_path).quantize()


def test_preprocess_is_part_of_the_cache_key_for_array_data(tmp_path, monkeypatch):
    """With arrays it changes no input, but it says that the model is a detector."""
    job, runs = Job(small_cnn(), tmp_path, count=4), []
    for path in job.calib.iterdir():
        np.savez(path, **{name: array.clip(0, 1) for name, array in np.load(path).items()})
    plan = quantize_stage.Planner.plan
    monkeypatch.setattr(
        quantize_stage.Planner, "plan", lambda self, *goal: runs.append(self.options.hints) or plan(self, *goal)
    )
    for preprocess in (None, None, "yolo"):
        job.quantize(effort="fast", preprocess=preprocess)
    assert [hints.preprocess for hints in runs] == [None, "yolo"]
