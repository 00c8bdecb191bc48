"""What follows a TopK is a set of rows."""

import numpy as np
import pytest

from pipeline.core.runtime.runner import OnnxRunner
from pipeline.tasks.outputs.sections import find_sections
from pipeline.tasks.outputs.selections import find_selections
from pipeline.tasks.task import Task
from pipeline.verify.measure.output_error import sum_parts
from tests.graphs import Net

SIDE, PEAKS = 32, 12


def points(ending, count=PEAKS):
    """The highest cells of a heat map. `ending` gives the outputs, as (tensor, type)."""
    net = Net()
    heat, features = net.input("heat", (1, SIDE * SIDE)), net.input("features", (SIDE * SIDE, 8))
    scores, places = net.op("TopK", heat, net.ints([count]), outputs=2)
    pair = [net.op("Unsqueeze", net.op(kind, places, net.ints(SIDE)), net.ints([2])) for kind in ("Div", "Mod")]
    found = {
        "scores": scores,
        "places": places,
        "points": net.op("Concat", *pair, axis=2),
        "features": net.op("Gather", features, places),
    }
    for tensor, dtype in ending(net, found):
        net.output(tensor, dtype=dtype)
    return net.model()


def one_table(net, found):
    columns = net.op("Cast", found["points"], to=1), net.op("Unsqueeze", found["scores"], net.ints([2]))
    return [(net.op("Concat", *columns, axis=2), np.float32)]


ENDINGS = {
    "points and scores": lambda net, found: [(found["points"], np.int64), (found["scores"], np.float32)],
    "indices alone": lambda net, found: [(found["places"], np.int64)],
    "one table": one_table,
    "squeezed": lambda net, found: [(net.op("Squeeze", found["points"], net.ints([0])), np.int64)],
    "descriptors behind a layer, transposed": lambda net, found: [
        (found["scores"], np.float32),
        (net.op("Transpose", net.linear(found["features"], 8, 16), perm=[0, 2, 1]), np.float32),
    ],
}


def heat_map(low=0.9, high=0.92):
    rng = np.random.default_rng(0)
    heat = rng.uniform(0, 0.02, (1, SIDE * SIDE))
    heat[0, rng.permutation(SIDE * SIDE - 1)[:PEAKS]] = rng.uniform(low, high, PEAKS)
    return heat


def noisy(heat):
    return heat + np.random.default_rng(1).normal(0, 0.004, heat.shape)


def worst_noise(model, reference, candidate):
    features = np.random.default_rng(2).normal(size=(SIDE * SIDE, 8)).astype(np.float32)
    outputs = [
        OnnxRunner(model).infer({"heat": np.float32(each), "features": features}) for each in (reference, candidate)
    ]
    assert any((first != second).any() for first, second in zip(*map(dict.values, outputs), strict=True))
    task = Task(selections=find_selections(model), sections=find_sections(model))
    return max(sums.noise_share for sums in sum_parts(task.plain_parts(*outputs)).values())


@pytest.mark.parametrize("name", ENDINGS)
def test_the_same_rows_in_another_order_are_equal_and_other_rows_are_not(name):
    model, heat = points(ENDINGS[name]), heat_map()
    assert worst_noise(model, heat, noisy(heat)) < 1e-3
    assert worst_noise(model, heat, np.roll(noisy(heat), 1)) > 0.2


def test_rows_that_only_fill_the_list_may_differ_but_no_peak_may_go_or_come():
    model, heat = points(ENDINGS["points and scores"], count=100), heat_map(0.5, 1)
    assert worst_noise(model, heat, noisy(heat)) < 0.01
    lost, invented = noisy(heat), noisy(heat)
    lost[0, np.argsort(-heat[0])[PEAKS // 2]] = 0
    invented[0, -1] = 1
    assert min(worst_noise(model, heat, lost), worst_noise(model, heat, invented)) > 0.02


def test_a_score_must_stay_with_its_point():
    heat = heat_map(0.3, 1)
    peaks = np.argsort(-heat[0])[:PEAKS]
    swapped = heat.copy()
    swapped[0, peaks] = heat[0, peaks[::-1]]
    assert worst_noise(points(ENDINGS["points and scores"]), heat, swapped) > 0.1


def test_each_list_of_a_topk_is_its_own_set():
    net = Net()
    _, indices = net.op("TopK", net.input(shape=(1, 2, 9)), net.ints([4]), outputs=2)
    task = Task(selections=find_selections(net.output(indices, dtype=np.int64).model()))
    lists = np.arange(8).reshape(1, 2, 4)

    def differing(candidate):
        return sum(sums.noise for sums in sum_parts(task.plain_parts({indices: lists}, {indices: candidate})).values())

    assert (differing(lists[..., ::-1]), differing(lists[:, ::-1])) == (0, 6)


def test_what_sums_over_the_rows_has_an_order_again():
    """A mixture of two experts, with two classes."""
    net = Net()
    _, chosen = net.op("TopK", net.input(shape=(1, 4)), net.ints([2]), outputs=2)
    mixed = net.op("ReduceSum", net.op("Gather", net.const(np.eye(4, 8)), chosen), net.ints([1]), keepdims=0)
    assert find_selections(net.output(net.linear(mixed, 8, 2)).model()) == {}
