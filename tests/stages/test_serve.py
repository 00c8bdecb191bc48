"""--serve, and an export that needs a gate of its own."""

import json
import shlex

import cv2
import numpy as np
import pytest

import trt_pipeline
from pipeline.cli import execute
from pipeline.core.files import hash_file
from pipeline.core.graph.model_file import load_model
from pipeline.core.plan import load_plan
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.images import read_image
from pipeline.release.deployment import load_deployment
from pipeline.stages import export_gate, run
from pipeline.verify.verification import Verification
from tests.exports import classifier, config_in, exported, run_script
from tests.graphs import Net
from tests.releases import passed_release
from tests.squares import export, write_scenes

pytest_plugins = ["tests.standins.machine"]
pytestmark = pytest.mark.usefixtures("few_resamples")


def run_on_grey_cells(folder, **options):
    """The model finds light grey cells. Its channel that rules out darker ones is clipped unless it has seen black."""
    net, first, second = Net(), np.zeros((16, 3, 8, 8)), np.zeros((16, 16, 1, 1))
    first[0], first[1], second[0, :2, 0, 0] = -0.3 / 192, -3 / 192, (200, -80)
    hidden = net.op(
        "Conv", net.input("images", (1, 3, 64, 64)), net.const(first), net.const([0.3, 1.65, *[0] * 14]), strides=[8, 8]
    )
    hidden = net.block(net.op("Relu", hidden), k=1, weight=second, bias=np.zeros(16))
    logits = net.conv(hidden, cout=1, k=1, weight=np.eye(1, 16)[..., None, None], bias=[-14])
    scores = net.op("Sigmoid", net.op("Reshape", logits, net.ints([1, 1, 64])))
    boxes = np.array([(8 * x + 4, 8 * y + 4, 8, 8) for y in range(8) for x in range(8)]).T[None]
    net.output(net.op("Concat", net.const(boxes), scores, axis=1))
    net.metadata = {"task": "detect", "stride": "8", "names": "{0: 'cell'}"}
    (folder / "photos").mkdir(exist_ok=True)
    for number in range(8):
        image = np.full((32, 64, 3), 255, np.uint8)
        image[8:16, 8 * number : 8 * number + 8] = 150 + number
        cv2.imwrite(str(folder / f"photos/{number}.png"), image)
    options = {"calib": folder / "photos", "val": folder / "photos", "method": "max", "effort": "fast"} | options
    return trt_pipeline.run(net.save(folder / "cells.onnx"), backend="simulate", out=folder / "out", **options)


def test_an_export_that_fails_its_gate_leaves_a_report_and_a_remedy_that_works(tmp_path, monkeypatch, capsys):
    assert run_on_grey_cells(tmp_path).passed
    monkeypatch.chdir(tmp_path / "photos")
    assert exported(tmp_path, "deepstream") == 1 and not (tmp_path / "served").exists()
    said = capsys.readouterr().out
    stored = (tmp_path / "out/deepstream-failed.json").read_text()
    assert json.loads(stored)["verdict"] == "fail" and str(tmp_path) not in stored
    assert f"{tmp_path}/out/deepstream-failed.html" in said and trt_pipeline.check(tmp_path / "out").passed

    command = next(line for line in said.splitlines() if "trt-pipeline run " in line)
    assert execute(shlex.split(command.partition("trt-pipeline ")[2])) == 0
    assert not list((tmp_path / "out").glob("deepstream-failed.*"))
    monkeypatch.setattr(export_gate, "judge_for_server", None)
    assert exported(tmp_path, "deepstream") == 0 and "gated with the release" in capsys.readouterr().out
    report = json.loads((tmp_path / "served/report.json").read_text())
    assert (report["verdict"], report["candidate"]["sha256"]) == ("pass", hash_file(tmp_path / "served/model.onnx"))
    deployment = load_deployment(tmp_path / "out/deploy.json")
    assert (deployment.name, deployment.preprocessing.pad) == ("cells", 0)


def test_a_release_fails_if_only_the_servers_graph_loses(tmp_path):
    """Two classes are nearly tied. The release's gate counts both, and DeepStream only the better."""

    def tied(margin):
        def write(net):
            first = net.op("Slice", net.scores, *map(net.ints, ([0], [1], [2])))
            return [
                net.swapped(
                    net.join(
                        net.centres,
                        first,
                        net.op("Mul", first, net.const(1 + margin)),
                        net.op("Mul", first, net.const(0)),
                    )
                )
            ]

        return export(tmp_path / f"{margin}.onnx", write)

    write_scenes(tmp_path)
    options = {"val": tmp_path / "images", "preprocess": "yolo"}
    assert trt_pipeline.verify_model(tied(-1e-4), tied(1e-4), out=tmp_path / "plain", **options).passed
    report = trt_pipeline.verify_model(tied(-1e-4), tied(1e-4), out=tmp_path / "out", serve="deepstream", **options)
    assert [check.name for check in report.failures] == ["server"] and report.remedy and report.follow_up is None
    assert json.loads((tmp_path / "out/server-report.json").read_text())["verdict"] == "fail"
    assert not trt_pipeline.check(tmp_path / "out").passed


def test_what_nvinfer_cannot_serve_is_refused_before_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "quantize_into", None)
    for options, words in (
        ({"std": "1,1,0.9"}, "one scale"),
        ({"task": "raw"}, "task is raw"),
        ({"target": "onnxruntime"}, "runs TensorRT"),
    ):
        with pytest.raises(trt_pipeline.InputError, match=words):
            run_on_grey_cells(tmp_path, serve="deepstream", **options)
    assert not (tmp_path / "out").exists()


def test_an_export_for_8_6_is_simulated_and_built_in_its_types(tmp_path, monkeypatch, no_gpu):
    """8.6's parser reads a scale as FP32 whatever its type: onnx-tensorrt 8.6-GA, builtin_op_importers.cpp."""
    passed_release(tmp_path, trt_version="8.6")
    simulated, simulator = [], Verification.simulator
    monkeypatch.setattr(Verification, "simulator", lambda job, model: simulated.append(model) or simulator(job, model))
    assert exported(tmp_path, "deepstream") == 0
    shipped, plan = load_model(tmp_path / "served/model.onnx"), load_plan(tmp_path / "served/plan.json")
    halves = [
        {name for name, spec in model.specs.items() if spec.dtype == np.float16} for model in (shipped, simulated[0])
    ]
    assert shipped.opset == 17 and not halves[0] and halves[1]
    added = [node for node in shipped.nodes if node.name.startswith("parser/") and node.op_type == "Concat"]
    words = run_script(tmp_path / "served", TRTEXEC="trtexec", CXX="true").trtexec
    pinned = next(word for word in words if word.startswith("--layerPrecisions="))
    assert added and all(f"{node.name}:fp32" in pinned and plan.nodes[node.name].precision == "fp32" for node in added)


def test_tritons_served_graph_takes_pixels_and_gives_predicts_detections(tmp_path, monkeypatch, no_gpu):
    report = passed_release(tmp_path, serve="triton", float="fp32")
    assert [check.status for check in report.checks if check.name == "server"] == ["pass"]
    monkeypatch.setattr(export_gate, "judge_for_server", None)
    outcome = trt_pipeline.export(tmp_path / "out", "triton-served", out=tmp_path / "served", name="shapes")
    home = tmp_path / "served/shapes"
    config, deployment = config_in(home), load_deployment(home / "deploy.json")
    assert outcome.report.passed and (home / "report.html").is_file()
    assert [each.name for each in (*config.input, *config.output)] == ["pixels", "detections", "overflowed"]

    image = read_image(min((tmp_path / "images/val").iterdir()))
    feed, geometry = deployment.preprocessing.feed(image)
    (rows,) = OnnxRunner(load_model(home / deployment.model)).infer(feed)["detections"]
    expected = trt_pipeline.load(tmp_path / "out").predict(image)[0].detections
    assert feed["pixels"].dtype == np.uint8 and expected and not rows[len(expected) :].any()
    for row, each in zip(rows, expected, strict=False):
        corners = ((row[:4].reshape(2, 2) - geometry.offset) / geometry.gain).clip(0, geometry.original_size)
        assert [*corners.ravel(), *row[4:]] == pytest.approx([*each.xyxy, each.score, each.class_index], abs=1e-3)


def test_a_model_without_nms_needs_no_gate_for_triton(tmp_path, capsys):
    net = Net()
    pooled = net.op("GlobalAveragePool", net.block(net.input(shape=("batch", 3, 64, 64)), 3))
    net.output(net.linear(net.op("Flatten", pooled), 16, 3))
    write_scenes(tmp_path)
    options = {"preprocess": "unit", "task": "classify", "min_retention": 0, "effort": "fast", "backend": "simulate"}
    data = {"calib": tmp_path / "images", "val": tmp_path / "images", "out": tmp_path / "out"}
    report = trt_pipeline.run(net.save(tmp_path / "m.onnx"), serve="triton", **data, **options)
    assert report.passed and "server-report.json" not in report.files
    assert exported(tmp_path, "triton-served", "--val", tmp_path) == 2 and "no effect" in capsys.readouterr().err
    assert exported(tmp_path, "triton-served") == 0
    config = config_in(tmp_path / "served/m")
    assert (list(config.input[0].dims), config.max_batch_size) == ([64, 64, 3], 8)

    classifier(tmp_path, serve="triton")  # on arrays
    assert exported(tmp_path, "triton-served") == 2 and "--format triton." in capsys.readouterr().err
