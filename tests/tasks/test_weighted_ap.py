from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from pipeline.tasks.boxes import to_xywh, within_image
from pipeline.tasks.coco import average_precision, match
from pipeline.tasks.heads import DenseHead
from pipeline.tasks.shapes import Boxes
from pipeline.tasks.weighted_ap import WeightedAp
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
    np.testing.assert_allclose(average_precision(weighted.matches, CLASSES), expected, atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 20, 40])
def test_weights_equal_repeated_images(images, size):
    weighted = WeightedAp([match(*image, Boxes()) for image in images], CLASSES)
    drawn = np.sort(np.random.default_rng(size).integers(len(images), size=size))
    table = weighted.table(np.bincount(drawn, minlength=len(images)).astype(float))
    np.testing.assert_allclose(table, library_table([images[index] for index in drawn]), atol=1e-9)


def test_no_detections_score_zero(images):
    weighted = WeightedAp([match(frame, frame.detections(2), sample, Boxes()) for frame, _, sample in images], CLASSES)
    assert not weighted.table(np.ones(len(images))).any()
    assert not average_precision(weighted.matches, CLASSES).any()
