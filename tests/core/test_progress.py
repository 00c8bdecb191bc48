"""A warning appears once, and the time left only once it is credible."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import how_far, log, warning_once
from pipeline.demo.dataset import write_demo
from tests.graphs import Net, small_cnn
from tests.quantizing import Job


def test_a_warning_comes_once_for_all_gpus_and_again_from_the_cache(tmp_path, caplog):
    job = Job(small_cnn(), tmp_path, count=2)
    for _ in range(2):  # the second comes from the cache
        caplog.clear()
        job.quantize(gpu=["l4", "t4"], precision="int8")
        assert caplog.text.count("the accuracy budget is not checked") == 1


def test_commands_on_two_threads_each_give_their_warning_once(caplog):
    both_running = threading.Barrier(2, timeout=60)

    @warning_once
    def command():
        both_running.wait()
        list(in_order(log.warning, ["few samples"] * 3))
        both_running.wait()

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(command), pool.submit(command)]:
            future.result()
    assert caplog.messages == ["few samples"] * 2


def test_what_the_summary_says_is_not_logged_too(tmp_path, caplog):
    net = Net()
    net.output(net.op("Relu", net.input()))
    job = Job(net, tmp_path, count=8)
    report = pipeline.run(job.model, calib=job.calib, out=tmp_path / "run", backend="simulate", float="fp32")
    assert "No layer is quantized" in report.summary() and "is quantized" not in caplog.text
    job.quantize()
    assert caplog.text.count("is quantized") == 1


def test_a_corrupt_file_is_named_once(tmp_path, caplog, few_resamples):
    model, _ = write_demo(tmp_path, calib=1, val=2)
    (tmp_path / "images/val/broken.png").write_text("no image")
    report = pipeline.verify_model(model, model, val=tmp_path / "images/val", skip_corrupt=True, out=tmp_path / "out")
    assert (report.summary() + caplog.text).count("broken.png") == 1


@pytest.mark.parametrize(
    ("seconds_each", "left"),
    [
        ([20, 1, 1], None),
        ([20, *[1] * 29], "70 s"),  # starting up does not count
        ([*[4] * 20, *[1] * 10], None),  # the pace is still changing
        ([0.001] * 30, None),
    ],
)
def test_the_time_left_waits_for_a_steady_pace(seconds_each, left):
    count = f"{len(seconds_each)} of 100"
    assert how_far(np.cumsum(seconds_each), 100) == (f"{count}, about {left} left" if left else count)
