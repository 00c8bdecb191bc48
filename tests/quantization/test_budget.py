"""The budget is judged on samples that the weights were not fitted on, and on no more than it needs."""

import numpy as np
import pytest

from pipeline.calibrators.observe import TensorObserver
from pipeline.core.graph.model_file import load_model
from pipeline.data.items import ItemSource
from tests.graphs import Net, small_cnn
from tests.quantizing import Job, sqnr


def test_a_plan_with_much_room_is_judged_on_few_samples_and_a_close_one_on_all_unseen(tmp_path):
    job = Job(small_cnn(), tmp_path, count=240)
    roomy = job.quantize("roomy", min_retention=0.9).plan.search
    assert roomy.met and roomy.samples == 64
    close = job.quantize("close", min_retention=1 - 1.2 * (1 - roomy.reached)).plan.search
    fitted_on = 128 - 128 // 5
    assert close.met and close.samples == 240 - fitted_on


@pytest.mark.parametrize("wanted", [0.9999, 0.9])
def test_weights_that_learn_few_samples_by_heart_do_not_meet_the_budget_by_that(tmp_path, wanted):
    """Signs quantize exactly, so all error is the weights'. GPTQ cancels it on the fitted samples alone."""
    net = Net()
    net.output(net.linear(net.op("Tanh", net.linear(net.input(shape=(1, 256)), 256, 256)), 256, 2))
    job = Job(net, tmp_path, lambda: {"x": np.sign(net.feed()["x"])}, count=24)
    result = job.quantize(min_retention=wanted, without="search", float="fp32")
    on_new_data = sqnr(load_model(job.model), load_model(result.model), [job.draw() for _ in range(200)])
    assert result.plan.search.samples == 24
    assert 1 - result.plan.search.reached == pytest.approx(10 ** (-on_new_data / 10), rel=0.4)


def test_weights_are_fitted_however_large_a_fixed_batch_is(tmp_path):
    net = Net()
    net.output(net.linear(net.op("Tanh", net.linear(net.input(shape=(128, 64)), 64, 64)), 64, 2))
    mixing = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float32)
    job = Job(net, tmp_path, lambda: {"x": net.feed()["x"][:, :4] @ mixing}, count=4)
    fitted, plain = job.quantize("fitted"), job.quantize("plain", without=["rounding", "bias"])
    assert job.sqnr(fitted) > job.sqnr(plain) + 0.5


def test_samples_of_one_name_give_the_same_weights(tmp_path, monkeypatch):
    job = Job(small_cnn(), tmp_path)
    distinct = job.quantize("distinct").model.read_bytes()
    create = ItemSource.__init__

    def with_one_name(source, items, *others, **options):
        for item in items:
            item.name = "0001.npz"
        create(source, items, *others, **options)

    monkeypatch.setattr(ItemSource, "__init__", with_one_name)
    assert job.quantize("namesakes").model.read_bytes() == distinct


def test_a_histogram_of_some_samples_stands_for_all_and_keeps_their_extremes():
    values = np.random.default_rng(0).standard_normal((8, 4, 100))
    values[7, 2, 0], values[6, 1, 0] = 50, -20
    whole, part = TensorObserver(1), TensorObserver(1)
    whole.add(values)
    part.add(values[:2])
    estimate = whole.result().with_histogram_of(part.result())
    centres, counts = estimate.values()
    assert (centres[0], centres[-1]) == pytest.approx((-20, 50), rel=0.01) and counts[0] == counts[-1] == 1
    assert counts.sum() == pytest.approx(values.size, abs=8)
    assert np.array_equal(estimate.channel_amax, whole.result().channel_amax)
