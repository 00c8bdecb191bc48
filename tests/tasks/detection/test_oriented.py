import numpy as np
import pytest

from pipeline import verify_model
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.tasks.detection.boxes import corner_points, oriented_iou, oriented_nms
from tests.squares import export, write_scenes

SIZE, ANGLE = (28, 6), 0.6


def test_overlaps_equal_counted_areas():
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.uniform(-4, 4, (12, 2)), rng.uniform(4, 20, (12, 2)), rng.uniform(-3, 3, 12)])
    points = np.stack(np.meshgrid(*[np.linspace(-20, 20, 500)] * 2), -1).reshape(-1, 2)

    def inside(box):
        turn = np.array([[np.cos(box[4]), -np.sin(box[4])], [np.sin(box[4]), np.cos(box[4])]])
        return (np.abs((points - box[:2]) @ turn) <= box[2:4] / 2).all(axis=1)

    masks = np.array([inside(box) for box in boxes])
    counted = (masks[:, None] & masks).sum(axis=2) / (masks[:, None] | masks).sum(axis=2)
    assert oriented_iou(boxes[:, None], boxes) == pytest.approx(counted, abs=0.01)


def test_the_same_box_written_another_way_is_the_same_box():
    box = np.array([900.0, 700, 40, 8, 0.3])
    assert oriented_iou(box[None], np.array([[900, 700, 8, 40, 0.3 + np.pi / 2]])) == pytest.approx(1, abs=1e-4)


def test_nms_keeps_crossing_boxes_and_drops_repeated_ones():
    boxes = np.array([[0, 0, 40, 4, 0.7], [0, 0, 40, 4, -0.7], [0.2, 0, 40, 4, 0.7], [0, 0, 40, 4, 0.7]])
    assert oriented_nms(boxes, np.array([0, 0, 0, 1]), 9, 0.7).tolist() == [0, 1, 3]


def head(angle, final=False):
    def write(net):
        boxes = net.op("Mul", net.centres, net.const([1, 1, SIZE[0] / 16, SIZE[1] / 16]))
        angles = net.op("Add", net.op("Mul", net.best, net.const(0)), net.const(angle))
        if final:
            return net.ranked(net.join(boxes, net.best, net.best_class(), angles))
        return [net.swapped(net.join(boxes, net.scores, angles))]

    return write


def corners(colour, x, y):
    return colour, *(corner_points(np.array([64 * x, 64 * y, *SIZE, ANGLE])) / 64).ravel()


@pytest.mark.parametrize("final", [False, True], ids=["dense", "end to end"])
@pytest.mark.parametrize("val", ["data.yaml", "images"])
def test_a_wrong_angle_fails_with_labels_and_without(val, final, tmp_path):
    write_scenes(tmp_path, label=corners)
    model = export(tmp_path / "float.onnx", head(ANGLE, final))
    good, mirrored = (
        verify_model(
            model,
            export(tmp_path / "q.onnx", head(angle, final)),
            val=tmp_path / val,
            preprocess="unit",
            out=tmp_path / "out",
        )
        for angle in (ANGLE + 0.001, -ANGLE)
    )
    assert (good.evaluation.task, good.passed, mirrored.passed) == ("obb", True, False)
    assert "rotated mAP" in good.evaluation.metric.name and good.evaluation.metric.reference == pytest.approx(100)
    assert "<polygon" in (tmp_path / "out" / SAMPLES_PAGE).read_text()
