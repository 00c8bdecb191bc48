"""From a quantized folder to a verdict on a stand-in GPU: correct engines pass, and faulty ones are blamed."""

import json
import shutil

import numpy as np
import onnx
import pytest

from pipeline import run
from pipeline.core.errors import InputError, MachineError
from pipeline.core.recipe_file import make_recipe
from pipeline.core.speed_records import Latency
from pipeline.stages.build import build_command, check_machine
from pipeline.stages.verify import verify_command
from pipeline.verify.engine import on_gpu
from tests.graphs import Net
from tests.standins.tensorrt import V8, V10, V11

pytest_plugins = ["tests.standins.machine"]
SHAPE = ("batch", 16, 8, 8)


def detector(quantized, plugin=False):
    """64 anchors, one for each cell, with 4 box values of up to 100 pixels and 2 scores."""
    net = Net()
    net.metadata = {"names": "{0: 'cat', 1: 'dog'}", "stride": "32"}
    x, weight = net.input(shape=SHAPE), net.kernel()
    if quantized:
        x = net.qdq(x, 4.5 / 127)
        weight = net.qdq(net.const(weight), np.abs(weight).max(axis=(1, 2, 3)) / 127, axis=0)
    features = net.op("Relu", net.conv(x, weight=weight))

    def head(channels, **options):
        flat = net.op("Reshape", net.conv(features, cout=channels, k=1, **options), net.ints([0, channels, 64]))
        return net.op("Sigmoid", flat)

    cells = np.stack([*(100 * axis.ravel() for axis in np.mgrid[:8, :8]), np.full(64, 40), np.full(64, 40)])
    boxes = net.op("Add", net.op("Mul", head(4), net.const(20)), net.const(cells))
    joined = net.op("Concat", boxes, head(2, bias=[-2, -2]), axis=1)
    return net.output(net.op("Pick_TRT", joined, domain="TRT") if plugin else joined, ["batch", 6, 64])


def verify_on_the_gpu(folder, plugin=False, engine_alone=False, **options):
    recipe = make_recipe(val=detector(False).save_feeds(folder / "val", 12), max_batch=3, min_retention=0.97, **options)
    engine = build_command(detector(True, plugin).save(folder / "int8.onnx"), folder / "out", recipe).engine
    if engine_alone:
        engine = shutil.move(engine, folder / "alone.engine")
    return verify_command(detector(False, plugin).save(folder / "float.onnx"), engine, folder / "out", recipe)


def second_row(outputs):
    (output,) = outputs.values()
    output[1:2] = output[:1]


def boxes_only(outputs):
    (output,) = outputs.values()
    output[:, :2] += 6


def nan_in_large_batches(outputs):
    (output,) = outputs.values()
    output[2:, 0, 0] = np.nan


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Drawing report.html would take most of the time."""
    monkeypatch.setattr("pipeline.stages.verify._stage_page", lambda *_: None)


@pytest.mark.parametrize(("version", "runner"), [(V8, "pycuda"), (V10, "polygraphy"), (V11, "pycuda")])
def test_a_correct_engine_reaches_executed(classic, tmp_path, version, runner):
    controls = classic(version)
    report = verify_on_the_gpu(tmp_path, runner=runner, require="executed")
    checks = report.engine_checks
    assert (report.verdict, report.evidence) == ("pass", "executed"), report.summary()
    assert [(check.point, check.shapes["x"][0]) for check in checks.shapes] == [("min=opt", 1), ("max", 3)]
    for split in checks.shapes[1].splits:
        assert 25 < split.float_to_simulation < 70 < split.simulation_to_engine
        assert split.float_to_engine == pytest.approx(split.float_to_simulation, abs=0.1)
    assert all(len(np.unique(feed["x"], axis=0)) == len(feed["x"]) for _, feed in controls.batches_run)
    fp16_build = controls.builds[-1]
    assert checks.speedup > 0 and any(array.dtype == np.float16 for array in fp16_build.network._model.weights.values())
    assert ("FP16" in fp16_build.config._flags) == (version == V8)
    assert not controls.gpu.memory


@pytest.mark.parametrize(
    ("corrupt", "blamed", "words"),
    [
        (second_row, {("max", "boxes"), ("max", "scores")}, "in row 2 of the batch"),
        (boxes_only, {("min=opt", "boxes"), ("max", "boxes")}, "(boxes)"),
        (nan_in_large_batches, {("max", "concat0_out")}, "NaN"),
    ],
)
def test_a_faulty_engine_fails_and_is_blamed(classic, tmp_path, corrupt, blamed, words):
    classic().corrupt = corrupt
    report = verify_on_the_gpu(tmp_path)
    splits = [(check.point, split) for check in report.engine_checks.shapes for split in check.splits]
    assert {(point, split.part.split("(")[-1].rstrip(")")) for point, split in splits if split.blame} == blamed
    stored = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (stored["verdict"], stored["diagnosis"]["cause"]) == ("fail", "engine")
    assert words in stored["diagnosis"]["message"]
    assert not (tmp_path / "out" / "model.engine").exists()


@pytest.mark.parametrize(("corrupt", "verdict"), [(None, "pass"), (second_row, "fail")])
def test_without_its_model_an_engine_is_held_against_itself(classic, tmp_path, corrupt, verdict):
    classic().corrupt = corrupt
    report = verify_on_the_gpu(tmp_path, engine_alone=True)
    assert (report.verdict, report.engine_checks.blame) == (verdict, corrupt and "engine")


def test_a_coarse_scale_is_not_blamed_on_the_engine(classic, tmp_path):
    classic()
    report = verify_on_the_gpu(tmp_path, min_sqnr=60)
    assert (report.verdict, report.engine_checks.blame) == ("fail", "quantization")


@pytest.mark.parametrize(("fp16_ms", "verdict", "advised"), [(2.0, "pass", False), (0.9, "fail", True)])
def test_the_speed_gate(classic, tmp_path, monkeypatch, fp16_ms, verdict, advised):
    classic()
    timings = [Latency(median_ms=ms, p99_ms=ms, throughput=1000 / ms, runs=1) for ms in (1.0, fp16_ms)]
    monkeypatch.setattr(on_gpu, "measure_latency", lambda replays, rows: timings)
    report = verify_on_the_gpu(tmp_path, min_speedup=1.5)
    assert (report.verdict, "FP16 is the better choice" in " ".join(report.notes)) == (verdict, advised)


def test_what_lies_behind_a_plugin_is_said_to_be_unchecked(classic, tmp_path):
    classic().plugins = {"Pick_TRT": "Identity"}
    report = verify_on_the_gpu(tmp_path, plugin=True)
    assert (report.verdict, report.evidence) == ("pass", "built")
    assert "cannot run Pick_TRT, so pick_trt0_out could be checked only for NaN" in " ".join(report.notes)


def test_a_runner_that_is_not_installed_is_known_before_any_work(classic, tmp_path, monkeypatch):
    classic()
    monkeypatch.setattr("pipeline.build.pycuda_runner.module_file", lambda name: None)
    with pytest.raises(MachineError, match="pycuda is not installed"):
        check_machine(make_recipe(require="executed", runner="pycuda"))
    with pytest.raises(MachineError, match="pycuda is not installed"):
        verify_on_the_gpu(tmp_path, runner="pycuda")


def test_the_engine_of_another_model(classic, tmp_path):
    classic()
    other = detector(True).proto()
    other.graph.output[0].name = other.graph.node[-1].output[0] = "renamed"
    onnx.save(other, tmp_path / "other.onnx")
    recipe = make_recipe(val=detector(False).save_feeds(tmp_path / "val", 2))
    engine = shutil.copy(
        build_command(tmp_path / "other.onnx", tmp_path / "built", recipe).engine, tmp_path / "x.engine"
    )
    with pytest.raises(InputError, match="Give the model that the engine was made from"):
        verify_command(detector(False).save(tmp_path / "float.onnx"), engine, tmp_path / "out", recipe)


def test_an_engine_cannot_be_verified_without_a_gpu(no_gpu, tmp_path):
    (tmp_path / "model.engine").write_bytes(b"ftrt" + bytes(64))
    recipe = make_recipe(val=detector(False).save_feeds(tmp_path / "val", 2))
    with pytest.raises(MachineError, match="no NVIDIA driver"):
        verify_command(
            detector(False).save(tmp_path / "float.onnx"), tmp_path / "model.engine", tmp_path / "out", recipe
        )


def test_an_engine_with_its_own_random_numbers_is_judged_by_its_simulation(classic, tmp_path):
    classic(V10)
    net = Net()
    features = net.conv(net.input(shape=SHAPE))
    model = net.output(net.op("Add", features, net.op("RandomNormalLike", features))).save(tmp_path / "model.onnx")
    recipe = make_recipe(val=net.save_feeds(tmp_path / "val"), max_batch=2)
    report = verify_command(model, build_command(model, tmp_path / "out", recipe).engine, tmp_path / "out", recipe)
    assert (report.passed, report.evidence) == (True, "built")
    assert any("its own random numbers" in note for note in report.notes)


@pytest.mark.parametrize("capturable", [True, False])
def test_the_report_says_where_launches_were_timed_too(classic, tmp_path, capturable):
    classic().capturable = capturable
    checks = verify_on_the_gpu(tmp_path).engine_checks
    assert checks.latency.median_ms == checks.fp16_latency.median_ms == 1
    assert any("cannot be captured" in note for note in checks.notes) != capturable


def test_an_fp16_release_is_not_called_slower_than_fp16(classic, tmp_path):
    controls, net = classic(), detector(False)
    data = net.save_feeds(tmp_path / "data", 12)
    report = run(net.save(tmp_path / "model.onnx"), calib=data, val=data, precision="fp16", out=tmp_path / "out")
    assert (report.evidence, report.speedup, len(controls.builds)) == ("executed", 1, 1)
    assert "better choice" not in report.summary()
