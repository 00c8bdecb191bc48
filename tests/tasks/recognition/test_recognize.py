import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.options import TaskHints
from tests.scenes import LAYOUTS, NAMES, detector, labels, numbered, shell, task_of
from tests.views import view

ARRAYS, IMAGES = numbered(1, images=False), numbered(1)
CLASSED = numbered(1, lambda number: {"class_index": 0})


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def softmax(*shape):
    return np.exp(normal(*shape)) / np.exp(normal(*shape)).sum(axis=-1, keepdims=True)


def chosen(outputs, source=ARRAYS, metadata=(), op="Relu", **options):
    return task_of(shell(outputs, metadata, op), outputs, view(TaskHints, **options), source)


@pytest.mark.parametrize(
    ("outputs", "source", "op", "expected"),
    [
        ({"y": normal(1, 20, 36)}, ARRAYS, "Add", "raw"),
        ({"y": softmax(1, 20, 36)}, ARRAYS, "Sigmoid", "raw"),
        ({"y": normal(4, 16)}, ARRAYS, "Add", "raw"),
        ({"y": softmax(4, 16)}, ARRAYS, "Softmax", "classify"),
        ({"y": softmax(4, 16), "state": normal(4, 3, 8)}, ARRAYS, "Softmax", "raw"),
        ({"y": normal(1, 16)}, IMAGES, "Add", "classify"),
        ({"y": normal(1, 16, 1, 1)}, CLASSED, "Relu", "classify"),
        ({"y": normal(1, 1)}, CLASSED, "Add", "classify"),
        ({"y": normal(1, 1)}, IMAGES, "Add", "raw"),
        ({"y": abs(normal(1, 512))}, IMAGES, "Relu", "raw"),  # pooled features
        ({"y": softmax(1, 40, 600)}, IMAGES, "Softmax", "raw"),  # a text recognizer
        ({"y": normal(1, 197, 64)}, IMAGES, "Add", "raw"),  # a vision transformer's tokens
        ({"y": softmax(1, 1, 32, 32)}, IMAGES, "Sigmoid", "raw"),
        ({"y": normal(1, 64) / np.linalg.norm(normal(1, 64))}, IMAGES, "Div", "embed"),
        ({"last_hidden_state": normal(1, 9, 16)}, ARRAYS, "Add", "embed"),
        ({"embedding": normal(1, 16)}, CLASSED, "Add", "embed"),
        ({"embedding": normal(1, 16), "logits": normal(1, 4)}, CLASSED, "Add", "classify"),
    ],
)
def test_a_task_needs_a_sign(outputs, source, op, expected):
    assert chosen(outputs, source, op=op).name == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_detectors_shape_alone_is_not_enough(layout):
    outputs = detector(layout)(0)
    assert chosen(outputs).name == "raw"
    assert chosen(outputs, metadata=NAMES).name == "detect"
    assert chosen(outputs, task="detect").name == "detect"
    assert chosen(outputs, numbered(1, labels, images=False)).name == "detect"
    assert chosen(outputs, IMAGES).name == ("raw" if layout in ("v8 normalized", "listed") else "detect")
    assert chosen(outputs, IMAGES, NAMES, task="raw").name == "raw"


def test_oriented_boxes_are_not_read_as_plain_ones():
    outputs = {"y": np.pad(detector()(0)["y"], ((0, 0), (0, 1), (0, 0)), constant_values=0.3)}
    assert chosen(outputs, IMAGES, {**NAMES, "task": "obb"}).name == "obb"


def test_names_that_do_not_fit_the_output_are_an_error():
    with pytest.raises(InputError, match=r"names 1 classes.* has 3"):
        chosen(detector()(0), IMAGES, {"names": "['cat']", "stride": "32"})


def test_coco_keypoints_need_no_metadata():
    rows = detector()(0)["y"][:, :5]
    task = chosen({"y": np.concatenate([rows, rows[:, :1].repeat(51, axis=1)], axis=1)}, IMAGES)
    assert (task.name, task.classes) == ("pose", 1)


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "classify"])
def test_a_forced_task_that_does_not_fit_names_the_outputs(task):
    with pytest.raises(InputError, match=rf"--task {task} needs .* y \[1, 3, 8, 8\]"):
        chosen({"y": normal(1, 3, 8, 8)}, task=task)
