import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.calibrators.threshold_file import METADATA_KEY, read_thresholds
from pipeline.cli import execute
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file
from pipeline.core.graph.model_file import load_model
from pipeline.core.plan import load_plan
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.execution.engine_file import read_engine
from pipeline.release.manifest import check_release
from pipeline.stages.export import export_command
from tests.datasets import save_image
from tests.graphs import Net, small_cnn

CLASSIC_ENGINE = b"ftrt" + bytes(60)


def many_operators():
    """With uneven channels for equalization to move, a BatchNorm to fold, and an operator of two outputs."""
    net = Net(opset=21)

    def channels():
        return net.const(net.rng.uniform(0.5, 2, 16))

    uneven = net.kernel() * np.geomspace(0.05, 20, 16).reshape(-1, 1, 1, 1)
    x = net.block(net.input(), weight=uneven)
    x = net.conv(x, weight=net.kernel() / np.geomspace(0.05, 20, 16).reshape(1, -1, 1, 1))
    x = net.op("BatchNormalization", x, *(channels() for _ in range(4)))
    for group in (1, 4, 16):
        x = net.op("ConvTranspose", x, net.const(net.kernel(16, 16 // group)), group=group, pads=[1] * 4)
    x = net.op("InstanceNormalization", x, channels(), channels())
    x = net.op("GroupNormalization", x, channels(), channels(), num_groups=4)
    small, large = net.op("Split", x, net.ints([8, 8]), axis=1, outputs=2)
    return net.output(net.op("Add", small, large), (1, 8, 8, 8)).output(net.op("Shape", x), (4,), np.int64)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("export"), many_operators()
    options = {"calib": net.save_feeds(folder / "calib"), "method": "max", "min_retention": 0}
    pipeline.quantize(net.save(folder / "model.onnx"), out=folder / "out", **options)
    return folder


@pytest.fixture
def out(quantized, tmp_path):
    return shutil.copytree(quantized / "out", tmp_path / "out")


def test_every_float_output_has_the_float_models_own_threshold(quantized, out):
    model = load_model(quantized / "model.onnx")
    names = [name for name in model.producer if name != "shape0_out"]
    runner = OnnxRunner(model.extract(names))
    runs = [runner.infer(dict(np.load(path))) for path in (quantized / "calib").iterdir()]
    tensors = json.loads(export_command(out, "thresholds", None, Recipe(method="max")).path.read_text())["tensors"]
    assert list(tensors) == ["x", *names]
    for name in names:
        assert tensors[name]["threshold"] == pytest.approx(max(np.abs(run[name]).max() for run in runs), rel=1e-4)
        assert tensors[name]["scale"] == pytest.approx(tensors[name]["threshold"] / 127)
    assert [tensors["split0_out1"][key] for key in ("node", "op", "output")] == ["split0", "Split", 1]


def test_the_three_formats_agree_with_each_other_and_the_plan(quantized, out):
    paths = [export_command(out, name, None, Recipe()).path for name in ("trt-cache", "thresholds", "thresholds-onnx")]
    cache, annotated = read_thresholds(paths[0]), load_model(paths[2])
    assert cache == pytest.approx(read_thresholds(paths[1]), rel=1e-6)
    assert annotated.metadata[METADATA_KEY] == paths[1].read_text()
    assert annotated.nodes == load_model(quantized / "model.onnx").nodes
    assert cache["x"] == pytest.approx(127 * load_plan(out / "plan.json").quantizers["activation:x"].scale)


@pytest.mark.parametrize("loses_cache", [False, True])
def test_an_export_goes_with_the_model_that_it_describes(quantized, out, tmp_path, loses_cache):
    inside = export_command(out, "trt-cache", None, Recipe()).path
    renamed = export_command(out, "thresholds", out / "my name.json", Recipe()).path
    edited = export_command(out, "thresholds", None, Recipe()).path
    edited.write_text("mine")
    outside = export_command(out, "trt-cache", tmp_path / "elsewhere" / "calib.cache", Recipe()).path
    assert inside.read_text() == outside.read_text()
    if loses_cache:
        shutil.rmtree(out / ".trt-pipeline")
    pipeline.quantize(small_cnn().save(tmp_path / "other.onnx"), out=out, calib=quantized / "calib", effort="fast")
    assert [path for path in (inside, renamed, edited, out / "exported.json") if path.exists()] == []
    assert (out / "replaced/1/thresholds.json").read_text() == "mine"


@pytest.mark.parametrize("name", ["trt-cache", "thresholds"])
def test_exported_thresholds_can_be_imported(quantized, out, tmp_path, name):
    path = export_command(out, name, None, Recipe(method="percentile", percentile=90)).path
    options = {"calib": quantized / "calib", "effort": "fast", "thresholds": path}
    pipeline.quantize(quantized / "model.onnx", out=tmp_path / "again", **options)
    quantizer = load_plan(tmp_path / "again" / "plan.json").quantizers["activation:x"]
    assert (quantizer.method, quantizer.scale * 127) == ("imported", pytest.approx(1.645, abs=0.05))


def test_bad_requests_exit_2_and_change_nothing(out, tmp_path):
    before = {path: hash_file(path) for path in out.iterdir() if path.is_file()}
    for folder, name, *more in (
        (out, "thresholds-onnx", "--out", out / "model.float.onnx"),
        (out, "ultralytics"),
        (tmp_path, "thresholds"),
        (tmp_path / "absent", "thresholds"),
    ):
        assert execute([*map(str, ("export", folder, "--format", name, *more))]) == 2
    assert before == {path: hash_file(path) for path in out.iterdir() if path.is_file()}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def yolo_folder(tmp_path, **gate):
    net = Net()
    net.metadata = {"names": "{0: 'cat'}", "stride": "32"}
    net.output(net.conv(net.block(net.input("images"))))
    options = {"calib": net.save_feeds(tmp_path / "calib"), "effort": "fast", "backend": "simulate", "task": "raw"}
    if gate:
        pipeline.run(net.save(tmp_path / "model.onnx"), out=tmp_path / "out", **options, **gate)
    else:
        pipeline.quantize(net.save(tmp_path / "model.onnx"), out=tmp_path / "out", **options)
    return tmp_path / "out"


def test_an_engine_gets_the_header_and_a_word_if_it_has_no_verdict(tmp_path):
    out = yolo_folder(tmp_path)
    (out / "model.engine").write_bytes(CLASSIC_ENGINE)
    outcome = export_command(out, "ultralytics", None, Recipe())
    exported = read_engine(outcome.path)
    assert (exported.engine, exported.metadata["names"]) == (CLASSIC_ENGINE, {"0": "cat"})
    assert "no verdict" in outcome.summary()


@pytest.mark.parametrize(
    ("gate", "name", "message"),
    [
        ({}, "model.engine.rejected", "failed its gate"),
        ({"min_sqnr": 90}, "model.engine", "failed its gate"),
        ({"min_retention": 0}, "model.engine", "not the release that passed"),
    ],
)
def test_an_engine_that_did_not_pass_is_not_exported(tmp_path, gate, name, message):
    out = yolo_folder(tmp_path, **gate)
    (out / name).write_bytes(CLASSIC_ENGINE)
    with pytest.raises(InputError, match=message):
        export_command(out, "ultralytics", None, Recipe())


def test_an_export_leaves_the_release_valid(tmp_path):
    out = yolo_folder(tmp_path, min_retention=0)
    export_command(out, "thresholds", None, Recipe())
    assert check_release(out).passed


@pytest.mark.parametrize("name", ["trt-cache", "thresholds", "thresholds-onnx"])
def test_no_format_is_exported_from_a_failed_or_changed_release(tmp_path, name):
    for case, gate in enumerate(({"min_sqnr": 90}, {"min_retention": 0}, {})):
        (tmp_path / str(case)).mkdir()
        out = yolo_folder(tmp_path / str(case), **gate)
        if "min_sqnr" not in gate:
            small_cnn().save(out / "model.float.onnx")
        with pytest.raises(InputError, match=r"failed its gate|has changed"):
            export_command(out, name, tmp_path / "exported", Recipe())
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("place", ["theirs.cache", "out/theirs.cache"])
def test_only_an_unchanged_export_is_replaced(out, tmp_path, place):
    path = tmp_path / place
    first = export_command(out, "trt-cache", path, Recipe()).path.read_text()
    export_command(out, "trt-cache", path, Recipe(method="percentile", percentile=90))
    assert path.read_text() != first
    path.write_text(first + "mine: 3c010204\n")
    with pytest.raises(InputError, match="Move it away"):
        export_command(out, "trt-cache", path, Recipe())
    assert path.read_text().endswith("mine: 3c010204\n")


def test_the_committed_sample_opens_and_a_newer_one_is_refused(tmp_path):
    sample = Path(__file__).parents[1] / "formats" / "thresholds.json"
    assert read_thresholds(sample) == {"x": 1.0, "split0_out1": 6.35}
    for change, message in (({"version": 2}, "Upgrade"), ({"tensors": {"x": {"threshold": -1}}}, "damaged")):
        (tmp_path / "other.json").write_text(json.dumps(json.loads(sample.read_text()) | change))
        with pytest.raises(InputError, match=message):
            read_thresholds(tmp_path / "other.json")


def test_data_options_change_the_recorded_ones_and_keep_the_rest(tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"images/{seed}.png", seed)
    net = Net()
    model = net.output(net.conv(net.input(shape=(1, 3, 8, 8)), weight=net.kernel(16, 3))).save(tmp_path / "m.onnx")
    arguments = ["--calib", tmp_path / "images", "--preprocess", "raw", "--out", tmp_path / "out"]
    assert execute(["calibrate", *map(str, [model, *arguments])]) == 0

    def threshold(**options):
        written = export_command(tmp_path / "out", "thresholds", None, make_recipe(method="max", **options))
        return read_thresholds(written.path)["x"]

    assert threshold(preprocess="unit") == pytest.approx(threshold() / 255)
    assert threshold(calib=tmp_path / "images") == threshold() > 100


@pytest.mark.parametrize(("format", "flag"), [("thresholds", "val"), ("triton", "method"), ("ultralytics", "classes")])
def test_a_flag_that_the_format_does_not_read_is_refused(quantized, format, flag):
    with pytest.raises(InputError, match=f"--{flag} has no effect on --format {format}"):
        export_command(quantized / "out", format, None, make_recipe(**{flag: "max"}), [flag])


def test_a_refused_keyword_is_named_by_its_real_flag(quantized):
    with pytest.raises(InputError, match="--float has no effect"):
        pipeline.export(quantized / "out", "thresholds", float="fp16")
