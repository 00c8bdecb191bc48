import json

import numpy as np
import pytest

from pipeline import InputError, run, verify_model
from pipeline.core.graph.model_file import load_model
from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from pipeline.tasks.detection.head import HeadHints
from pipeline.tasks.detection.layouts.find import find_layouts
from tests.scenes import compare, numbered, truth
from tests.squares import EXPORTS, export, write_scenes

WIDE = (96, 64)
pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("squares"), WIDE)


def judged(tmp_path, write, val, gain=1.001, **options):
    pair = (export(tmp_path / f"{at}.onnx", write, size=WIDE, gain=each) for at, each in enumerate((1, gain)))
    preprocess = None if val.name == "feeds" else "unit"
    return verify_model(*pair, val=val, out=tmp_path / "out", preprocess=preprocess, **options)


@pytest.mark.parametrize("name", EXPORTS)
def test_each_exporters_layout_is_found_and_scores_in_full(name, data, tmp_path):
    layout, write = EXPORTS[name]
    report = judged(tmp_path, write, data)
    assert report.passed, report.summary()
    assert (report.evaluation.basis, report.evaluation.metric.reference) == ("labels", pytest.approx(100))
    assert f"{layout}:" in report.summary()
    assert {box.class_name for box in report.evaluation.worst[0].reference_boxes} == {"red", "green", "blue"}


@pytest.mark.parametrize("name", ["DETR", "RF-DETR", "RT-DETR", "DeepStream", "YOLOX", "Paddle"])
def test_from_arrays_without_labels_noise_passes_and_lost_objects_fail(name, data, tmp_path):
    model = load_model(export(tmp_path / "model.onnx", EXPORTS[name][1], size=WIDE))
    (tmp_path / "feeds").mkdir()
    for number, batch in enumerate(open_source(data, model, Recipe(preprocess="unit"), "calib", labels=False)):
        np.savez(tmp_path / f"feeds/{number}.npz", **batch.feed)
    good, bad = (judged(tmp_path, EXPORTS[name][1], tmp_path / "feeds", gain) for gain in (1.001, 0.7))
    assert (good.evaluation.task, good.passed, bad.passed) == ("detect", True, False)


@pytest.mark.parametrize("has_tail", [False, True])
def test_a_model_that_predicts_category_ids_is_matched_by_them(has_tail, data, tmp_path):
    ids = [1, 2, 5]

    def write(net):
        if has_tail:
            labels, boxes, scores = net.top(net.corners)
            return net.op("Cast", net.op("Gather", net.ints(ids), labels), to=1), boxes, scores
        spread = net.op(
            "Add", net.op("MatMul", net.logits, net.const(np.eye(6)[ids])), net.const([-9, 0, 0, -9, -9, 0])
        )
        return spread, net.shares(net.centres)

    source = open_source(
        data, load_model(export(tmp_path / "m.onnx", write, size=WIDE)), Recipe(preprocess="unit"), "val"
    )
    samples = [batch.samples[0] for batch in source]
    document = {
        "images": [{"id": at, "file_name": str(each.image)} for at, each in enumerate(samples)],
        "categories": [{"id": at, "name": name} for at, name in zip(ids, source.class_names, strict=True)],
        "annotations": [
            {"image_id": at, "category_id": ids[each.class_index], "bbox": each.box}
            for at, sample in enumerate(samples)
            for each in sample.instances
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    found = judged(tmp_path, write, tmp_path / "coco.json").evaluation
    assert found.metric.reference == pytest.approx(100)
    assert {each.index: each.name for each in found.classes} == {1: "red", 2: "green", 5: "blue"}


def test_two_layouts_that_fit_stop_the_command_until_one_is_chosen():
    def make(number):
        logits = np.tile(np.float32([-9, -9, -2]), (1, 20, 1))
        logits[0, 0] = [3, -9, -2]
        return {"logits": logits, "boxes": np.full((1, 20, 4), [0.5, 0.5, 0.2, 0.2], np.float32)}

    assert [head.layout for head in find_layouts(make(0), HeadHints())] == ["detr", "detr-sigmoid"]
    with pytest.raises(InputError, match=r"fit both detr and detr-sigmoid.*--layout"):
        compare(make, make, numbered(3), {})
    assert compare(make, make, numbered(3), {}, layout="detr").layout.startswith("detr:")


def unknown(net):
    """Boxes with y first, as TensorFlow writes them."""
    return net.op("Gather", net.corners, net.ints([1, 0, 3, 2]), axis=2), net.scores, net.op("Relu", net.logits)


def test_a_layout_that_scores_nothing_stops_the_run_before_any_work(data, tmp_path):
    model = export(tmp_path / "m.onnx", lambda net: [net.op("Add", net.corners, net.const(40)), net.scores], size=WIDE)
    with pytest.raises(InputError, match=r"about 0 mAP.*read as boxes-scores.*--layout.*--decoder"):
        run(model, calib=data, val=data, preprocess="unit", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


DECODER = """
import numpy as np

def decode(outputs, input_size):
    boxes, scores = outputs["gather0_out"][0], outputs["sigmoid0_out"][0]
    boxes[:] = boxes[:, [1, 0, 3, 2]]
    rows, classes = np.nonzero(scores > 0.05)
    return np.column_stack([boxes[rows], scores[rows, classes], classes])

def narrow(outputs, input_size):
    return outputs["gather0_out"][0]

def blind(outputs, input_size):
    return [[0, 0, 9, 9, 1, 0]]
"""


def test_a_decoder_serves_the_search_and_the_gate(data, tmp_path):
    (tmp_path / "mine.py").write_text(DECODER)
    model, decoder = export(tmp_path / "m.onnx", unknown, size=WIDE), f"{tmp_path}/mine.py:decode"
    report = run(
        model, calib=data, val=data, preprocess="unit", decoder=decoder, backend="simulate", out=tmp_path / "run"
    )
    assert report.evaluation.metric.reference == pytest.approx(100)
    assert "mAP" in report.quantization.search.measure
    assert "relu0_out" in {each.output for each in report.evaluation.outputs}  # not decoded, and still compared
    assert not judged(tmp_path, unknown, data, 0.5, decoder=decoder).passed
    for name, message in (("narrow", "returned the shape"), ("blind", "reads none")):
        with pytest.raises(InputError, match=message):
            judged(tmp_path, unknown, data, decoder=f"{tmp_path}/mine.py:{name}")


def test_a_list_in_cvats_spelling_finds_its_images(data, tmp_path):
    (data.parent / "val.txt").write_text("data/images/val/0.png\ndata/images/val/1.png\n")
    (data.parent / "cvat.yaml").write_text("path: .\nval: val.txt\nnames: [red, green, blue]\n")
    found = judged(tmp_path, EXPORTS["YOLOv8"][1], data.parent / "cvat.yaml").evaluation
    assert (found.samples, found.basis) == (2, "labels")


def test_queries_may_answer_otherwise_but_not_shift_together():
    def make(jitter, shift):
        def outputs(number):
            boxes, classes, scores, _ = truth(number)
            boxes = boxes + np.random.default_rng(number).normal(0, jitter, boxes.shape) + [shift, 0, 0, 0]
            logits = np.full((20, 3), -9.0)
            logits[range(4), classes] = np.log(scores / (1 - scores))
            return {"logits": np.float32(logits[None]), "boxes": np.float32(np.resize(boxes, (1, 20, 4)) / 128)}

        return outputs

    jittered, shifted = (
        compare(make(0, 0), make(*change), numbered(40), {}).retention for change in ((0.7, 0), (0, 1.4))
    )
    assert jittered > 0.99 and shifted < 0.97
