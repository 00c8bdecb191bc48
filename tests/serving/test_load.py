import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

import trt_pipeline
from pipeline import InputError, MachineError, load, verify_model
from pipeline.cli import execute
from pipeline.data.images import read_image
from pipeline.release.deployment import load_deployment
from pipeline.release.manifest import load_manifest
from pipeline.tasks.stored_task import task_as_json, task_from_json
from tests.graphs import Net
from tests.releases import passed_release
from tests.squares import EXPORTS, export, write_scenes
from tests.tasks import test_maps
from tests.tasks.detection import test_oriented

pytest_plugins = ["tests.standins.machine"]
pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return passed_release(tmp_path_factory.mktemp("released"))


@pytest.fixture
def moved(released, tmp_path):
    folder = shutil.copytree(released.folder, tmp_path / "moved", ignore=shutil.ignore_patterns(".*"))
    (folder / "model.float.onnx").unlink()
    return folder


def images_of(released):
    return sorted((released.folder.parent / "images/val").iterdir())


def test_predict_gives_the_reports_map_from_a_moved_folder(released, moved, no_gpu):
    images, truths, found = images_of(released), [], []
    with load(moved) as predictor:
        assert predictor.evidence == "simulated"
        results = predictor.predict(images[0].parent, conf=0.001)
    for number, (path, result) in enumerate(zip(images, results, strict=True)):
        size = np.tile(read_image(path).shape[1::-1], 2)
        for label, *box in np.loadtxt(str(path.with_suffix(".txt")).replace("images", "labels"), ndmin=2):
            x, y, width, height = (box * size).tolist()
            box = [x - width / 2, y - height / 2, width, height]
            truths.append(
                {
                    "id": len(truths) + 1,
                    "image_id": number,
                    "category_id": int(label),
                    "bbox": box,
                    "area": 1,
                    "iscrowd": 0,
                }
            )
        for each in result.detections:
            box = [*each.xyxy[:2], *np.subtract(each.xyxy[2:], each.xyxy[:2]).tolist()]
            found.append({"image_id": number, "category_id": each.class_index, "score": each.score, "bbox": box})
    labels = COCO(
        {
            "images": [{"id": at} for at in range(len(images))],
            "categories": [{"id": at} for at in range(4)],
            "annotations": truths,
        }
    )
    evaluator = COCOeval_faster(labels, labels.loadRes(found), "bbox")
    evaluator.run()
    assert 100 * evaluator.stats[0] == pytest.approx(released.evaluation.metric.candidate, abs=0.01)


def test_paths_arrays_and_pil_images_give_the_same(released, no_gpu):
    path = images_of(released)[0]
    with load(released.folder) as predictor:
        results = predictor.predict([path, str(path), read_image(path), Image.open(path)])
        assert results[0].detections and all(result == results[0] for result in results)
        with pytest.raises(InputError, match=r"float32.*infer\(\)"):
            predictor.predict(np.zeros((3, 128, 128), np.float32))
    with pytest.raises(InputError, match="closed"):
        predictor.predict(path)


def test_a_failed_or_altered_release_is_refused_unless_told_otherwise(released, moved, no_gpu):
    deploy = moved / "deploy.json"
    deploy.write_text(deploy.read_text().replace('"rgb"', '"bgr"'))
    with pytest.raises(InputError, match=r"deploy.json has changed.*check=False"):
        load(moved)
    assert load(moved, check=False).deployment.preprocessing.channel_order == "bgr"
    model = released.folder / "model.float.onnx"
    assert not verify_model(
        model, moved / "model.int8.onnx", val=images_of(released)[0].parent, min_sqnr=99, out=moved
    ).passed
    with pytest.raises(InputError, match="verdict is fail"):
        load(moved)
    with pytest.raises(MachineError, match="No engine can run"):
        load(released.folder, require="executed")


def test_a_folder_from_before_deploy_json_loads(released, moved, no_gpu):
    manifest = load_manifest(moved / "manifest.json")
    del manifest.files["deploy.json"]
    manifest.seal = manifest.expected_seal()
    (moved / "manifest.json").write_text(manifest.model_dump_json())
    (moved / "deploy.json").unlink()
    path = images_of(released)[0]
    assert load(moved).predict(path) == load(released.folder).predict(path)


def test_version_1_of_deploy_json_opens():
    deployment = load_deployment(Path(__file__).parents[1] / "formats/deploy.json")
    task = task_from_json(deployment.decoding, deployment.classes, None)
    assert (task.head.layout, task.class_name(0), deployment.preprocessing.resize) == ("yolov8", "disc", "letterbox")
    assert task_as_json(task) == deployment.decoding


def test_version_2_of_deploy_json_opens():
    deployment = load_deployment(Path(__file__).parents[1] / "formats/deploy-2.json")
    served = deployment.served
    assert task_as_json(task_from_json(served.decoding, deployment.classes, None)) == served.decoding
    assert served.preprocessing.takes_rgb_bytes and deployment.settings.workspace == 300


@pytest.mark.parametrize("batch", [4, "batch"])
def test_batches_are_split_and_padded_to_fit(batch, classic, tmp_path):
    classic()
    net = Net()
    net.output(net.conv(net.input(shape=(batch, 16, 8, 8))))
    feeds = net.save_feeds(tmp_path / "feeds", 4)
    trt_pipeline.run(
        net.save(tmp_path / "m.onnx"),
        calib=feeds,
        val=feeds,
        effort="fast",
        max_batch=3,
        runner="pycuda",
        out=tmp_path / "out",
    )
    rows = net.rng.standard_normal((7, 16, 8, 8))
    with load(tmp_path / "out", require="executed", runner="pycuda") as engine:
        (executed,) = engine.infer(rows).values()
        assert "pycuda" in engine.runner
    (tmp_path / "out/model.engine").unlink()
    with load(tmp_path / "out") as simulation:
        singly = [next(iter(simulation.infer({"x": row[None]}).values())) for row in rows]
        with pytest.raises(InputError, match=r"\[1, 16, 9, 8\]"):
            simulation.infer(np.zeros((1, 16, 9, 8)))
    assert executed == pytest.approx(np.concatenate(singly), abs=0.1)  # the stand-in rounds less in FP16


def gated(folder, model, val, **options):
    assert verify_model(model, model, val=val, preprocess="unit", out=folder / "out", **options).passed
    return load(folder / "out")


@pytest.mark.parametrize("name", EXPORTS)
def test_every_layout_predicts_in_the_original_images_pixels(name, tmp_path):
    predictor = gated(tmp_path, export(tmp_path / "m.onnx", EXPORTS[name][1]), write_scenes(tmp_path, count=2))
    image = np.zeros((128, 192, 3), np.uint8)
    image[16:48, 96:144, 1] = 255
    (result,) = predictor.predict(image)
    assert [(each.name, np.round(each.xyxy).tolist()) for each in result.detections] == [("green", [96, 16, 144, 48])]


def test_oriented_boxes_masks_and_restored_images_are_drawn_and_saved(tmp_path, capsys):
    write_scenes(tmp_path / "obb", label=test_oriented.corners)
    for number in range(2):
        test_maps.save(tmp_path / f"maps/{number}.png", test_maps.noisy(number))
    cases = {
        "obb": (export(tmp_path / "a.onnx", test_oriented.head(0.6)), "obb/images", "detections", "corners"),
        "semantic": (test_maps.segmenter(tmp_path / "b.onnx"), "maps", "predictions", "counts"),
        "restore": (test_maps.denoiser(tmp_path / "c.onnx"), "maps", "predictions", "width"),
    }
    for task, (model, images, kind, key) in cases.items():
        gated(tmp_path / task, model, tmp_path / images, task=task)
        assert (
            execute(
                [
                    "predict",
                    str(tmp_path / task / "out"),
                    str(tmp_path / images),
                    "--save",
                    str(tmp_path / task / "seen"),
                ]
            )
            == 0
        )
        assert key in json.dumps(json.loads((tmp_path / task / f"seen/{kind}.json").read_text())["results"][0])
        (picture,) = (tmp_path / task / "seen").glob("0000_*")
        assert (
            np.abs(
                cv2.imread(str(picture)).astype(int) - cv2.imread(str(min((tmp_path / images).rglob("*.png"))))
            ).max()
            > 20
        )
    (result,) = load(tmp_path / "semantic/out").predict(test_maps.noisy(0))
    assert (result.class_map == test_maps.noisy(0).argmax(axis=2)).mean() > 0.99


def test_masks_and_keypoints_come_in_the_original_images_pixels(tmp_path):
    def segmenter(net):
        rows = net.swapped(net.join(net.centres, net.scores, net.const(np.ones((1, net.anchors, 2)))))
        return rows, net.op("Conv", "images", net.const(np.ones((2, 3, 1, 1))), net.const([-0.5, -0.5]))

    def poser(net):
        net.metadata["kpt_shape"] = "[2, 2]"
        return [net.swapped(net.join(net.centres, net.scores, net.corners))]

    write_scenes(tmp_path, count=2)
    image = np.zeros((128, 128, 3), np.uint8)
    image[16:48, 64:96, 0] = 255
    found = [
        gated(tmp_path / write.__name__, export(tmp_path / f"{write.__name__}.onnx", write), tmp_path / "images")
        .predict(image)[0]
        .detections[0]
        for write in (segmenter, poser)
    ]
    assert (found[0].mask == (image[..., 0] > 0)).mean() > 0.995
    assert found[1].keypoints.tolist() == [[64, 16, 1], [96, 48, 1]]


@pytest.mark.parametrize(
    "option",
    [
        {"preprocess": "imagenet"},
        {"size": 64},
        {"mean": 0.5},
        {"task": "classify"},
        {"layout": "detr"},
        {"decoder": len},
    ],
    ids=min,
)
def test_an_option_that_contradicts_the_release_is_refused(released, option):
    with pytest.raises(InputError, match=f"not verified with this --{min(option)}"):
        load(released.folder, **option)


def test_names_and_confidence_given_to_load_are_used(released, tmp_path, no_gpu):
    (tmp_path / "names").write_text("w\nx\ny\nz")
    image, agreeing = images_of(released)[0], {"preprocess": "yolo", "resize": "letterbox", "task": "detect", "std": 1}
    (result,) = load(released.folder, classes=tmp_path / "names", conf=0.001, **agreeing).predict(image)
    assert {each.name for each in result.detections} <= set("wxyz")
    assert min(each.score for each in result.detections) < 0.25


def test_classes_reach_a_release_without_labels_if_their_number_is_right(tmp_path):
    write_scenes(tmp_path, count=2)
    model, images = export(tmp_path / "m.onnx", EXPORTS["YOLOv8"][1]), tmp_path / "plain"
    shutil.copytree(tmp_path / "images/val", images)
    (tmp_path / "names").write_text("a\nb\nc")
    found = gated(tmp_path, model, images, classes=tmp_path / "names").predict(images)[0].detections
    assert {each.name for each in found} == set("abc")
    (tmp_path / "names").write_text("background\na\nb\nc")
    with pytest.raises(InputError, match=r"names 4 classes, but .* has 3"):
        gated(tmp_path, model, images, classes=tmp_path / "names")
