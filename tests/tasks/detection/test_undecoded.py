"""Heads that are left undecoded, SSD's background, and guesses that the values do not bear out."""

import cv2
import numpy as np
import pytest

from pipeline import InputError, export, load, run, verify_model
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import TaskHints
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.tasks.detection.head import HeadHints
from pipeline.tasks.detection.layouts.strides import Pyramid, StrideHead
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.stored_task import task_as_json, task_from_json
from pipeline.verify.measure.compare import evaluate
from tests import squares
from tests.graphs import Net
from tests.pyramids import UNDECODED, by_stride, distances, offsets, per_anchor, ssd, yunet
from tests.views import view

WIDE = (96, 64)
pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return squares.write_scenes(tmp_path_factory.mktemp("squares"), WIDE)


def recognized(tmp_path, write, data, labels=True, **options):
    model = load_model(squares.export(tmp_path / "m.onnx", write, size=WIDE))
    runner, source = OnnxRunner(model), open_source(data, model, Recipe(preprocess="unit", **options), "val", labels)
    task = task_for(model, runner, source, view(TaskHints, **options))
    return task, evaluate(runner, {"same": runner}, source, task)["same"]


def labelled_boxes(data):
    rows = np.loadtxt(data.parent / "labels/val/0.txt")
    return np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]) * (WIDE * 2)


@pytest.mark.parametrize("name", UNDECODED)
def test_each_form_is_decoded_and_stored(name, data, tmp_path):
    layout, write = UNDECODED[name]
    task, found = recognized(tmp_path, write, data)
    assert (task.head.layout, task.class_names) == (layout, ("red", "green", "blue"))
    assert (found.basis, found.metric.reference) == ("labels", pytest.approx(100))
    stored = task_from_json(task_as_json(task), task.class_names, None)
    assert (stored.head, stored.squeezed) == (task.head, task.squeezed)
    if name != "NanoDet-Plus":  # with three strides, only labels tell it from NanoDet
        assert recognized(tmp_path, write, data, labels=False)[0].head == task.head


@pytest.mark.parametrize("name", ["YuNet", "SCRFD, squeezed", "NanoDet, joined", "SSD, squeezed", "YOLOv8, squeezed"])
def test_a_release_predicts_the_labelled_boxes_with_and_without_its_served_graph(name, data, tmp_path):
    model, out = squares.export(tmp_path / "m.onnx", UNDECODED[name][1], size=WIDE), tmp_path / "out"
    report = run(model, calib=data, val=data, preprocess="unit", backend="simulate", effort="fast", out=out)
    assert {check.name: check.status for check in report.checks}["served"] == "pass"
    for served in (True, False):
        with load(out, served=served) as predictor:
            (result,) = predictor.predict(data.parent / "images/val/0.png")
        found = sorted(result.detections, key=lambda each: each.class_index)
        assert [each.name for each in found] == ["red", "green", "blue"]
        np.testing.assert_allclose([each.xyxy for each in found], labelled_boxes(data), atol=0.1)
    export(out, format="deepstream", out=tmp_path / "deepstream")
    assert load_model(tmp_path / "deepstream/model.onnx").outputs[0].shape[::2] == (1, 6)


def test_yunet_is_decoded_as_opencv_decodes_it(tmp_path):
    net = Net()
    x = net.input("input", (1, 3, 64, 96))
    for kind, width in (("cls", 1), ("obj", 1), ("bbox", 4), ("kps", 10)):
        for stride in (8, 16, 32):
            weight = net.rng.normal(0, 0.002 / stride, (width, 3, stride, stride))
            values = net.op("Conv", x, net.const(weight), net.const([-(width == 1)] * width), strides=[stride] * 2)
            rows = net.op("Reshape", net.op("Transpose", values, perm=[0, 2, 3, 1]), net.ints([1, -1, width]))
            net.op("Sigmoid" if width == 1 else "Identity", rows)
            net.nodes[-1].output[0] = f"{kind}_{stride}"
            net.output(f"{kind}_{stride}")
    image = net.rng.integers(256, size=(64, 96, 3), dtype=np.uint8)
    _, faces = cv2.FaceDetectorYN.create(str(net.save(tmp_path / "m.onnx")), "", WIDE, 0.01, 1.0).detect(image)
    outputs = OnnxRunner(net.model()).infer({"input": np.float32(image).transpose(2, 0, 1)[None]})
    (head,) = StrideHead.fitting(outputs, HeadHints(layout="yunet", input_size=WIDE))
    (frame,) = head.frames(outputs, WIDE)
    ours = np.column_stack([frame.boxes[:, :2], frame.boxes[:, 2:] - frame.boxes[:, :2], frame.extras, frame.scores])
    np.testing.assert_allclose(ours[np.argsort(-frame.best)], faces, atol=1e-3)


def test_landmarks_are_keypoints(data, tmp_path):
    task, found = recognized(tmp_path, lambda net: yunet(net, points=True), data)
    assert (task.name, task.shape.points, found.metric.reference) == ("pose", 5, pytest.approx(100))
    assert recognized(tmp_path, lambda net: yunet(net, points=True), data, task="detect")[0].name == "detect"


def test_one_table_over_four_strides_is_nanodet_plus():
    table = np.random.default_rng(0).normal(size=(1, 340, 35)).astype(np.float32)
    table[..., :3] = 0.01
    (head,) = StrideHead.fitting({"y": table}, HeadHints(input_size=(128, 128)))
    assert (head.layout, head.classes, head.pyramid) == ("nanodet-plus", 3, Pyramid("rows", ((8, 16, 32, 64),)))


def test_distances_beside_an_objectness_are_not_taken_for_offsets():
    """Each cell sees one box, as FCOS's do. Read as offsets, neighbours would be two strides apart."""
    outputs = {}
    for stride in (8, 16):
        y, x = np.indices((128 // stride,) * 2).reshape(2, -1)
        sides = np.column_stack([x - 40 / stride, y - 40 / stride, 80 / stride - x, 80 / stride - y])
        inside = (sides > 0).all(axis=1, keepdims=True)
        outputs[f"boxes{stride}"] = np.float32(np.where(inside, sides, 1.5))[None]
        outputs[f"scores{stride}"] = outputs[f"centres{stride}"] = np.float32(inside * 0.9)[None]
    assert [head.layout for head in StrideHead.fitting(outputs, HeadHints(input_size=(128, 128)))] == ["scrfd"]


def prior_offsets(net):
    return per_anchor(net, np.random.default_rng(0).normal(0, 1, (1, net.anchors, 4)))


NOT_UNDERSTOOD = {
    "offsets from unknown priors": (lambda net: [ssd(net)[0], prior_offsets(net)], "do not spread"),
    "a further output for each stride": (lambda net: [*yunet(net), *by_stride(net, net.logits)], "leaves out"),
    "boxes decoded for each stride": (lambda net: by_stride(net, net.corners, net.scores), "leaves out"),
    "offsets without an objectness": (lambda net: [offsets(net), net.scores], "No task explains"),
    "a separate objectness": (
        lambda net: [net.corners, net.scores, net.op("Sigmoid", net.op("ReduceMean", net.logits, axes=[2]))],
        "leaves out",
    ),
    "logits": (lambda net: by_stride(net, net.logits, distances(net)), "No task explains"),
}


@pytest.mark.parametrize("name", NOT_UNDERSTOOD)
def test_what_no_layout_explains_is_compared_as_tensors_and_its_labels_are_refused(name, data, tmp_path):
    write, reason = NOT_UNDERSTOOD[name]
    task, found = recognized(tmp_path, write, data, labels=False)
    assert task.name == "raw"
    assert reason in found.notes[0] and "--decoder" in found.notes[0]
    with pytest.raises(InputError, match="--decoder"):
        run(tmp_path / "m.onnx", calib=data, val=data, preprocess="unit", out=tmp_path / "out")


def test_another_head_beside_a_detector_is_named(data, tmp_path):
    def write(net):
        return [net.corners, net.scores, net.op("GlobalAveragePool", "images", name="scene")]

    model = squares.export(tmp_path / "m.onnx", write, size=WIDE)
    report = verify_model(model, model, val=data, preprocess="unit", out=tmp_path / "out")
    assert report.evaluation.basis == "labels"
    assert "does not read scene_out" in report.summary()


def test_class_names_may_list_the_background(data, tmp_path):
    (tmp_path / "names.txt").write_text("BACKGROUND\nred\ngreen\nblue\n")
    for labels in (False, True):
        task, found = recognized(tmp_path, ssd, data, labels, classes=tmp_path / "names.txt")
        assert task.class_names == ("red", "green", "blue")
    assert found.metric.reference == pytest.approx(100)
