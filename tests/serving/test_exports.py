import configparser
import json
import os
import subprocess

import cv2
import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from pipeline import load, run, verify_model
from pipeline.cli import execute
from pipeline.data.images import read_image
from pipeline.verify.measure import bootstrap
from tests.graphs import Net
from tests.releases import passed_release
from tests.squares import EXPORTS, export, write_scenes

pytest_plugins = ["tests.standins.machine"]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 20)


def exported(folder, kind, *flags):
    return execute(["export", str(folder / "out"), "--format", kind, "--out", str(folder / "served"), *map(str, flags)])


def classifier(folder, batch, names=("a", 'b"; c'), **options):
    net = Net()
    net.metadata["names"] = repr(list(names))
    x = net.block(net.input('in "put', (batch, 16, 8, 8)))
    net.output(net.linear(net.op("Flatten", net.op("GlobalAveragePool", x)), 16, 2))
    feeds = net.save_feeds(folder / "feeds", 8)
    options = {"effort": "fast", "backend": "simulate", "task": "classify", "min_retention": 0.5} | options
    assert run(net.save(folder / "my net.onnx"), calib=feeds, val=feeds, out=folder / "out", **options).passed
    return folder / "served/my_net"


def config_in(home):
    return text_format.Parse((home / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.mark.parametrize(("batch", "most", "leading"), [("batch", 8, []), (4, 0, [4])])
def test_the_triton_config_agrees_with_the_model(batch, most, leading, tmp_path, capsys):
    home = classifier(tmp_path, batch)
    assert exported(tmp_path, "triton") == 0
    config = config_in(home)
    assert (config.name, config.platform, config.max_batch_size) == ("my_net", "tensorrt_plan", most)
    assert config.HasField("dynamic_batching") == bool(most)
    assert [(each.name, list(each.dims)) for each in config.input] == [('in "put', [*leading, 16, 8, 8])]
    assert [(list(each.dims), each.data_type) for each in config.output] == [
        ([*leading, 2], model_config_pb2.TYPE_FP32)
    ]
    assert config.output[0].label_filename == ("labels.txt" if most else "")
    assert (home / "labels.txt").read_text() == 'a\nb"; c\n'
    assert "cannot be served yet" in capsys.readouterr().out
    words = subprocess.check_output(["sh", home / "build_engine.sh"], env=os.environ | {"TRTEXEC": "echo"}, text=True)
    assert "--saveEngine=1/model.plan" in words and ('--maxShapes=in "put:8x16x8x8' in words) == bool(most)


def test_a_classic_engine_is_served_as_it_is(classic, tmp_path):
    classic()
    home = classifier(tmp_path, "batch", backend="tensorrt", runner="pycuda")
    assert exported(tmp_path, "triton") == 0
    assert (home / "1/model.plan").read_bytes() == (tmp_path / "out/model.engine").read_bytes()


def test_an_export_replaces_only_its_own_files_and_no_stale_engine_stays(tmp_path, capsys):
    home = classifier(tmp_path, "batch")
    assert [exported(tmp_path, "triton") for _ in range(2)] == [0, 0]
    for name in ("1/model.plan", "config.pbtxt"):
        (home / name).write_text("mine")
        assert exported(tmp_path, "triton") == 2 and name in capsys.readouterr().err
        assert (home / name).read_text() == "mine"
    (tmp_path / "out/model.int8.onnx").write_bytes(b"other")
    assert exported(tmp_path, "triton") == 2 and "has changed" in capsys.readouterr().err


def test_a_line_break_in_a_class_name_is_refused(tmp_path, capsys):
    classifier(tmp_path, 1, names=("a\nb", "c"))
    assert exported(tmp_path, "triton") == 2 and "--classes" in capsys.readouterr().err
    assert not (tmp_path / "served").exists()


def as_deepstream_would(folder, rgb):
    """nvinfer's preprocessing and clustering as its manual describes them, around DeepStream-Yolo's parser."""
    config = configparser.ConfigParser()
    config.read(folder / "config_infer_primary.txt")
    settings, limits = config["property"], config["class-attrs-all"]
    _, height, width = map(int, settings["infer-dims"].split(";"))
    gain = np.array([width / rgb.shape[1], height / rgb.shape[0]])
    gain = np.full(2, gain.min()) if settings.getboolean("maintain-aspect-ratio") else gain
    scaled = cv2.resize(rgb, None, fx=gain[0], fy=gain[1], interpolation=cv2.INTER_LINEAR)
    left, top = (np.array([width, height]) - scaled.shape[1::-1]) // 2 * settings.getboolean("symmetric-padding")
    frame = np.zeros((height, width, 3))
    frame[top : top + scaled.shape[0], left : left + scaled.shape[1]] = scaled[
        ..., :: -1 if settings["model-color-format"] == "1" else 1
    ]
    values = settings.getfloat("net-scale-factor") * (frame - np.float64(settings["offsets"].split(";")))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(folder / settings["onnx-file"], options)
    ((rows,),) = session.run(None, {session.get_inputs()[0].name: np.float32(values.transpose(2, 0, 1)[None])})
    rows = rows[rows[:, 4] >= limits.getfloat("pre-cluster-threshold")]
    if settings["cluster-mode"] == "2":
        boxes = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
        rows = rows[
            list(
                cv2.dnn.NMSBoxesBatched(
                    boxes, rows[:, 4], np.int32(rows[:, 5]), 0, limits.getfloat("nms-iou-threshold")
                )
            )
        ]
    names = (folder / settings["labelfile-path"]).read_text().splitlines()
    assert len(names) == settings.getint("num-detected-classes")
    boxes = (rows[:, :4].clip(0, [width, height] * 2) - [left, top] * 2) / np.tile(gain, 2)
    return sorted(zip((names[int(index)] for index in rows[:, 5]), boxes.tolist(), strict=True))


def agree(folder, rgb, pixels=0.01):
    (result,) = load(folder / "out").predict(rgb)
    expected, found = (
        sorted((each.name, each.xyxy) for each in result.detections),
        as_deepstream_would(folder / "served", rgb),
    )
    assert [name for name, _ in found] == [name for name, _ in expected] != []
    assert np.array([box for _, box in found]) == pytest.approx(np.array([box for _, box in expected]), abs=pixels)


def test_deepstreams_settings_give_predicts_boxes_and_the_model_is_gated_again(tmp_path, capsys, no_gpu):
    passed_release(tmp_path, float="fp32")  # two simulations of FP16 round differently
    assert exported(tmp_path, "deepstream") == 0
    assert "passed the gate again" in capsys.readouterr().out and (tmp_path / "served/report.html").is_file()
    image = read_image(min((tmp_path / "images/val").iterdir()))
    agree(tmp_path, cv2.resize(image, (256, 256)))


@pytest.mark.parametrize("name", ["PP-YOLOE", "YOLOX", "DeepStream, older", "RF-DETR", "Ultralytics RT-DETR"])
def test_other_layouts_and_preprocessing_reach_the_parser(name, tmp_path):
    model, data = export(tmp_path / "m.onnx", EXPORTS[name][1]), write_scenes(tmp_path, count=2)
    options = {"resize": "top-left", "mean": "0.02,0.01,0", "std": 0.98}
    assert verify_model(model, model, val=data, out=tmp_path / "out", **options).passed
    assert exported(tmp_path, "deepstream") == 0
    agree(tmp_path, cv2.resize(read_image(tmp_path / "images/val/0.png"), (128, 128), interpolation=cv2.INTER_NEAREST))


@pytest.mark.parametrize(
    ("name", "options", "names", "words"),
    [
        ("YOLOv8", {"std": "1,1,0.9"}, None, "one scale"),
        ("YOLOv8", {"preprocess": "unit", "resize": "crop"}, None, "--resize crop"),
        ("YOLOv8", {"preprocess": "unit"}, "a;b\nc\nd", "'a;b'"),
        ("RT-DETR", {"preprocess": "unit"}, None, "only the image"),
        ("YOLOv7", {"preprocess": "unit"}, None, "without NMS"),
    ],
)
def test_what_nvinfer_cannot_express_is_refused(name, options, names, words, tmp_path, capsys):
    model, data = export(tmp_path / "m.onnx", EXPORTS[name][1]), write_scenes(tmp_path, count=2)
    assert verify_model(model, model, val=data, out=tmp_path / "out", **options).passed
    (tmp_path / "names").write_text(names or "a\nb\nc")
    assert exported(tmp_path, "deepstream", "--classes", tmp_path / "names") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "served").exists()


def test_a_recipe_is_applied_to_the_export_or_held_against_the_release(tmp_path, capsys):
    model, data = export(tmp_path / "m.onnx", EXPORTS["YOLOv8"][1]), write_scenes(tmp_path, count=2)
    (tmp_path / "out").mkdir()
    model = model.rename(tmp_path / "out/model.float.onnx")
    assert verify_model(model, model, val=data, out=tmp_path / "out", preprocess="unit").passed

    def with_recipe(kind, text):
        (tmp_path / "r.toml").write_text(text)
        return exported(tmp_path, kind, "--config", tmp_path / "r.toml"), capsys.readouterr().err

    for kind, text, words in (
        ("triton", "require = 'executed'", "its evidence is simulated"),
        ("triton", "min_retention = 0.999", "verified with 0.99,"),
        ("deepstream", "channel_order = 'bgr'", "verified without it"),
    ):
        status, said = with_recipe(kind, text)
        assert status == 2 and words in said
    assert with_recipe("deepstream", "conf = 0.4\nmin_retention = 0.999\npreprocess = 'unit'\neffort = 'fast'")[0] == 0
    assert "pre-cluster-threshold=0.4" in (tmp_path / "served/config_infer_primary.txt").read_text()
    assert json.loads((tmp_path / "served/report.json").read_text())["recipe"]["min_retention"] == 0.999

    data.unlink()  # so the next export has no gate, and the last one's report is not about it
    assert "`min_retention` would have no effect" in with_recipe("deepstream", "min_retention = 0.999")[1]
    assert exported(tmp_path, "deepstream") == 0 and not (tmp_path / "served/report.json").exists()
