from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster, mask

from pipeline.core.samples import Instance, Sample
from pipeline.tasks.detection.boxes import to_xywh, within_image
from pipeline.tasks.detection.frames import Frame
from pipeline.tasks.detection.layouts.yolo import DenseHead
from pipeline.tasks.detection.mean_ap import WeightedAp, match
from pipeline.tasks.detection.shapes import Boxes, Keypoints, MaskPatch, Masks
from tests.scenes import CLASSES, GEOMETRY, SIDE, labels, numbered, table

HEAD = DenseHead(boxes="y", scores="y", classes=CLASSES, channels_first=False, objectness=False)


def crowded(number):
    instances = labels(number)["instances"]
    return {"instances": tuple(replace(each, crowd=(number + i) % 5 == 0) for i, each in enumerate(instances))}


@pytest.fixture(scope="module")
def images():
    found = []
    for number, sample in enumerate(numbered(20, crowded).samples):
        rows = table(number)
        rows[-30:, 4:] = np.random.default_rng(number).random((30, CLASSES)) ** 6
        (frame,) = HEAD.frames({"y": rows[None]}, (SIDE, SIDE))
        found.append((frame, frame.detections(0.001), sample))
    return found


def library_table(images):
    """The library's ordinary way: one data set, one evaluation."""
    truths, results = [], []
    for image, (frame, found, sample) in enumerate(images, 1):
        for each in sample.instances:
            entry = {"category_id": each.class_index, "bbox": list(each.box), "area": each.area}
            truths.append({"id": len(truths) + 1, "image_id": image, "iscrowd": int(each.crowd), **entry})
        boxes = to_xywh(within_image(frame.boxes[found.rows], GEOMETRY)).tolist()
        for box, index, score in zip(boxes, found.classes.tolist(), found.scores.tolist(), strict=True):
            results.append({"image_id": image, "category_id": index, "bbox": box, "score": score})
    listed = [{"id": image} for image in range(1, len(images) + 1)]
    truth = COCO({"images": listed, "categories": [{"id": i} for i in range(CLASSES)], "annotations": truths})
    evaluator = COCOeval_faster(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=1)
    return np.where(precision < 0, np.nan, precision)


def test_unit_weights_give_the_librarys_figures(images):
    weighted = WeightedAp([match(*image, Boxes()) for image in images], CLASSES)
    expected = library_table(images)
    assert 0.05 < expected.mean() < 0.9
    np.testing.assert_allclose(weighted.table(np.ones(len(images))), expected, atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 20, 40])
def test_weights_equal_repeated_images(images, size):
    weighted = WeightedAp([match(*image, Boxes()) for image in images], CLASSES)
    drawn = np.sort(np.random.default_rng(size).integers(len(images), size=size))
    table = weighted.table(np.bincount(drawn, minlength=len(images)).astype(float))
    np.testing.assert_allclose(table, library_table([images[index] for index in drawn]), atol=1e-9)


def test_no_detections_score_zero(images):
    weighted = WeightedAp([match(frame, frame.detections(2), sample, Boxes()) for frame, _, sample in images], CLASSES)
    assert not weighted.table(np.ones(len(images))).any()


@pytest.mark.parametrize(("shape", "iou_type"), [(Boxes(), "bbox"), (Masks(), "segm"), (Keypoints(5, 3), "keypoints")])
def test_overlapping_labels_of_any_shape_match_as_in_the_library(shape, iou_type):
    rng = np.random.default_rng(0)
    truths, results, matches = [], [], []
    for image in range(1, 13):
        boxes = np.hstack([corner := rng.integers(0, 12, (6, 2)), corner + rng.integers(30, 36, (6, 2))]).astype(float)
        points = np.dstack([rng.uniform(15, 30, (6, 5, 2)), 2 * (rng.random((6, 1, 1)) > 0.2) * np.ones((6, 5, 1))])
        instances = [
            Instance(0, (x, y, right - x, low - y), 900, rng.random() < 0.15, [ring], tuple(own.ravel()))
            for (x, y, right, low), own in zip(boxes.tolist(), points, strict=True)
            for ring in [[x, y, right, y, right, low, x, low]]
        ]
        near = rng.integers(6, size=15)
        extras = np.ones((15, 1)) if shape == Masks() else points[near].reshape(15, -1) + rng.normal(0, 6, (15, 15))
        found_boxes = boxes[near] + rng.integers(0, 4, (15, 4))
        found_boxes[:3, 2:] -= rng.integers(5, 25, (3, 2))  # some are too small to match, except with a crowd
        frame = Frame(found_boxes, rng.random(15), np.zeros(15, int), extras, np.ones((1, 16, 16)), (64, 64))
        found, sample = frame.detections(0), Sample("", instances=tuple(instances))
        matches.append(match(frame, found, sample, shape))
        for each in instances:
            entry = {"image_id": image, "bbox": list(each.box), "area": each.area, "iscrowd": int(each.crowd)}
            seen = sum(flag > 0 for flag in each.keypoints[2::3])
            truths.append(
                entry | {"segmentation": each.segmentation, "keypoints": each.keypoints, "num_keypoints": seen}
            )
        for row, score in zip(found.rows, found.scores.tolist(), strict=True):
            box = to_xywh(frame.boxes[row]).tolist()
            pixels = np.asfortranarray(
                MaskPatch.of(replace(frame, extras=np.ones((15, 1))), row, None).full(), np.uint8
            )
            entry = {"image_id": image, "bbox": box, "area": box[2] * box[3], "score": score}
            results.append(entry | {"segmentation": mask.encode(pixels), "keypoints": extras[row].tolist()})
    header = {"images": [{"id": i, "width": 64, "height": 64} for i in range(1, 13)], "categories": [{"id": 0}]}
    sets = [
        COCO(header | {"annotations": [entry | {"id": i, "category_id": 0} for i, entry in enumerate(entries, 1)]})
        for entries in (truths, results)
    ]
    evaluator = COCOeval_faster(*sets, iou_type, kpt_oks_sigmas=[0.2] * 5)
    evaluator.evaluate()
    evaluator.accumulate()
    expected = evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=1)
    assert 0.05 < expected.mean() < 0.95
    np.testing.assert_allclose(WeightedAp(matches, 1).table(np.ones(12)), expected, atol=1e-6)
