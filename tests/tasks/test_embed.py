import numpy as np
import pytest

from tests.graphs import Net
from tests.scenes import compare, numbered, task_of
from tests.views import HINTS


def turned(angle):
    return lambda number: {"embedding": np.float32([[np.cos(number + angle), np.sin(number + angle)]]) * (1 + angle)}


def test_the_metric_is_the_mean_cosine():
    found = compare(turned(0), turned(0.2), numbered(5), {})
    assert (found.task, found.metric.name) == ("embed", "mean cosine")
    assert found.retention == pytest.approx(np.cos(0.2))
    assert compare(turned(0), turned(0), numbered(5), {}).retention == 1
    assert compare(turned(0), turned(-1), numbered(5), {}).retention == 0


def test_tokens_are_pooled_over_the_attention_mask():
    net = Net()
    net.input("attention_mask", (1, 3), np.int64)
    model = net.output(net.op("Relu", net.input(shape=(1, 3, 2)), name="last_hidden_state")).model()
    name, feed = model.output_names[0], {"attention_mask": np.array([[1, 1, 0]])}
    first, second = ({name: np.float32([[[3, 0], [0, 4], [padding, 0]]])} for padding in (0, 99))
    task = task_of(model, first, HINTS)
    predictions = task.predict(first, feed), task.predict(second, feed)
    np.testing.assert_allclose(predictions[1].directions, [[0.6, 0.8]])
    (part,) = task.parts(*predictions)
    np.testing.assert_array_equal(part.reference, part.candidate)


def test_with_labels_the_nearest_neighbour_must_share_the_class():
    def grouped(size):
        return lambda number: turned(0)(number // size + number / 100)

    found = compare(grouped(2), lambda number: grouped(2)(number % 4 * 2 + number // 4), numbered(8, pairs), {})
    assert (found.metric.name, found.metric.reference, found.metric.candidate) == ("nearest-neighbour accuracy", 100, 0)
    assert [each.name for each in found.secondary] == ["mean cosine"]


def pairs(number):
    return {"class_index": number // 2}
