import itertools

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.options import TaskHints
from pipeline.tasks.recognition.decide import task_for
from tests.scenes import NAMES, Made, detector, numbered, shell
from tests.views import view


def in_every_order(make, metadata=(), op="Relu", count=5, **options):
    """The tasks found with each sample in front. A sample's hash follows its name, so the first one varies too."""
    tasks = []
    for shift in range(count):
        runner = Made(lambda number, shift=shift: make((number + shift) % count))
        tasks.append(task_for(shell(make(0), metadata, op), runner, numbered(count), view(TaskHints, **options)))
    assert all(first == second for first, second in itertools.pairwise(tasks))
    return tasks[0]


def rows(number):
    """Final detections. The first image has one tiny box in its corner, and the second has none."""
    table = np.zeros((1, 10, 6), np.float32)
    table[0, 0] = [(0, 0, 1.5, 1.5, 0.9, 1), (0, 0, 0, 0, 0, 0), (10, 20, 60, 90, 0.8, 2)][min(number, 2)]
    return {"y": table}


def test_one_tiny_box_does_not_make_the_coordinates_normalized():
    head = in_every_order(rows).head
    assert (head.layout, head.normalized) == ("rows", False)


def test_an_image_without_detections_does_not_decide_which_column_holds_the_classes():
    def columns(number):
        table = rows(number + 1)["y"]
        return {"boxes": table[..., :4], "a": table[..., 5], "b": table[..., 4]}

    head = in_every_order(columns).head
    assert (head.scores, head.labels) == ("b", "a")


def test_logits_that_once_sum_to_one_stay_logits():
    def logits(number):
        return {"y": np.float32([[0.2, 0.3, 0.5]] if number == 0 else [[3, -1, number]])}

    assert in_every_order(logits, op="Add").scale == "logits"


def unsteady(share):
    """Dense outputs whose class scores look conditional on an objectness in the first `share` of ten images."""

    def make(number):
        table = detector("v8")(number)["y"].copy()
        if number < 10 * share:
            table[:, 5] = 0.5
        return {"y": table}

    return make


def test_an_odd_image_is_outvoted():
    assert in_every_order(unsteady(0.1), count=10).head.layout == "yolov8"


def test_a_split_names_the_option_that_settles_it():
    with pytest.raises(InputError, match=r"ambiguous.*yolov\d.*\) in 5 batches.*--layout"):
        in_every_order(unsteady(0.5), count=10)
    for layout, classes in (("yolov8", 3), ("yolov5", 2)):
        assert in_every_order(unsteady(0.5), count=10, layout=layout).classes == classes


def test_metadata_settles_the_layout_with_one_batch():
    runner = Made(unsteady(0.5))
    task = task_for(shell(["y"], NAMES), runner, numbered(10), view(TaskHints))
    assert (task.head.layout, runner.calls) == ("yolov8", 1)


def test_a_layout_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match=r"--layout columns does not fit.*y \[1, 10, 6\]"):
        in_every_order(rows, layout="columns")
