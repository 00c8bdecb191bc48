import numpy as np
from onnx import TensorProto

from pipeline.core.runtime.runner import OnnxRunner
from pipeline.tasks.outputs.sections import find_sections
from pipeline.tasks.task import Task
from tests.graphs import Net


def parts(net, tensor, feed=None):
    model = net.output(tensor).model()
    outputs = OnnxRunner(model).infer(feed or net.feed())
    return list(Task(sections=find_sections(model)).plain_parts(outputs, outputs))


def test_nested_and_transposed_concats_are_taken_apart():
    net = Net()
    a, b, c = net.input("a", (1, 2, 5)), net.input("b", (1, 3, 5)), net.input("c", (1, 5, 4))
    joined = net.op("Concat", net.op("Concat", a, b, axis=1), c, axis=-1)
    feed = net.feed()
    found = parts(net, net.op("Identity", net.op("Transpose", joined, perm=[2, 0, 1])), feed)
    assert [part.name for part in found] == ["a", "b", "c"]
    for part in found:
        np.testing.assert_array_equal(part.reference, feed[part.name].transpose(2, 0, 1))


def test_one_unknown_size_is_what_remains():
    net = Net()
    joined = net.op("Concat", net.input("a", (1, "n")), net.input("b", (1, 2)), axis=1)
    found = parts(net, joined, {"a": np.ones((1, 7), np.float32), "b": np.ones((1, 2), np.float32)})
    assert [part.reference.shape for part in found] == [(1, 7), (1, 2)]


def test_two_unknown_sizes_leave_the_output_whole():
    net = Net()
    assert [part.name for part in parts(net, net.op("Concat", *(net.input(n, (1, n)) for n in "ab"), axis=1))] == [None]


def test_indices_cast_to_float_are_discrete():
    net = Net()
    x = net.input(shape=(1, 4))
    index = net.op("Cast", net.op("ArgMax", x, axis=1), to=TensorProto.FLOAT)
    assert [part.discrete for part in parts(net, net.op("Concat", x, index, axis=1))] == [False, True]
