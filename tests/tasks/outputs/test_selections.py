import numpy as np
import pytest

from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from tests.graphs import Net
from tests.scenes import ANCHORS, CLASSES, corners, judge_for, table


def judgement(tmp_path, build, change, draw=None):
    model = build(0).model()
    source = open_source(build(0).save_feeds(tmp_path, 8, draw), model, Recipe(), "val")
    judge = judge_for(model, OnnxRunner(model), source)
    return judge.task.name, judge.score(OnnxRunner(build(change).model()))


def positives(shift):
    net = Net()
    x = net.op("Add", net.input(shape=(400,)), net.const(shift))
    return net.output(net.op("Compress", x, net.op("Greater", x, net.const(0))), ["kept"])


@pytest.mark.parametrize(("shift", "passes"), [(0.02, True), (0.5, False)])
def test_a_length_that_depends_on_values_is_no_fault(tmp_path, shift, passes):
    task, found = judgement(tmp_path, positives, shift)
    assert task == "raw"
    assert found.retention > 0
    assert (found.retention > 0.99) == passes


def signal(gain):
    """Its length depends on the input. With a gain of -1 it holds the same values in another order."""
    net = Net()
    x = net.input(shape=(400,))
    kept = net.op("Unsqueeze", net.op("Compress", x, net.op("Greater", x, net.const(0))), net.ints([1]))
    wave = net.op("MatMul", kept, net.const([[gain or 1, -gain or -1]]))
    return net.output(net.op("Reshape", wave, net.ints([-1])), ["time"])


@pytest.mark.parametrize(("gain", "passes"), [(1.01, True), (-1, False)])
def test_a_generated_signal_is_compared_in_its_order(tmp_path, gain, passes):
    assert (judgement(tmp_path, signal, gain)[1].retention > 0.99) == passes


def with_nms(loss):
    """[detections, 6] without a batch axis, and the NMS node's own output."""
    net = Net()
    boxes = net.input("boxes", (1, ANCHORS, 4))
    scores = net.op("Mul", net.input("scores", (1, CLASSES, ANCHORS)), net.const(1 - loss))
    kept = net.op("NonMaxSuppression", boxes, scores, net.ints([20]), net.const([0.7]), net.const([0.1]))
    columns = [
        net.op("GatherND", boxes, net.op("Gather", kept, net.ints([0, 2]), axis=1)),
        net.op("Unsqueeze", net.op("GatherND", scores, kept), net.ints([1])),
        net.op("Cast", net.op("Gather", kept, net.ints([1]), axis=1), to=1),
    ]
    return net.output(net.op("Concat", *columns, axis=1), ["n", 6]).output(kept, ["n", 3], np.int64)


@pytest.mark.parametrize(("loss", "passes"), [(0.03, True), (0.5, False)])
def test_a_graph_with_nms_is_a_detector(tmp_path, loss, passes):
    tables = map(table, range(8))

    def draw():
        rows = next(tables)
        return {"boxes": corners(rows)[None], "scores": rows[:, 4:].T[None]}

    task, found = judgement(tmp_path, with_nms, loss, draw)
    assert task == "detect"
    assert found.retention > 0
    assert (found.retention > 0.99 and found.sqnr > 10) == passes
