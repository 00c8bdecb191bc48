"""Work that is done once: within a run, and from one run to the next. Reuse never changes a result."""

import logging
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest

import pipeline
from pipeline.core import memory
from pipeline.core.graph import model as models
from pipeline.core.graph.editor import Editor
from pipeline.core.options import Compute
from pipeline.core.runtime import progress, runner
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.runtime.shapes import specs_for
from pipeline.data.array_cache import ArrayCache, CachedRunner
from pipeline.qdq.write import integer_arithmetic
from pipeline.qdq.write.integer_arithmetic import GEMM, with_integer_arithmetic
from pipeline.quantization import float_pass
from pipeline.quantization.simulator import FloatActivations
from tests.graphs import Net, small_cnn
from tests.quantizing import Job, placed
from tests.scenes import Made

LOOSE = {"min_retention": 0.9, "min_sqnr": 0}


@pytest.fixture
def runs(monkeypatch):
    """The model of every call to ONNX Runtime."""
    seen, infer = [], OnnxRunner.infer
    monkeypatch.setattr(OnnxRunner, "infer", lambda self, feed: seen.append(self.model) or infer(self, feed))
    return seen


def files(result):
    return [(result.folder / name).read_bytes() for name in ("model.int8.onnx", "plan.json", "plan.npz")]


def test_the_float_model_runs_once_on_each_sample(tmp_path, runs):
    Job(small_cnn(), tmp_path).quantize(without=["equalization", "thresholds"], float="fp32", **LOOSE)
    is_float = [all(node.op_type != "QuantizeLinear" for node in model.nodes) for model in runs]
    assert (is_float.count(True), is_float.count(False)) == (24 + 2, 24 + 2)  # 2 more for the accumulated error


def test_a_new_budget_runs_nothing_and_says_so(tmp_path, runs):
    job = Job(small_cnn(), tmp_path)
    options = {"calib": job.calib, "val": job.net.save_feeds(tmp_path / "val", 8), "out": tmp_path / "out"}
    first = pipeline.run(job.model, backend="simulate", **options, **LOOSE).summary()
    runs.clear()
    again = pipeline.run(job.model, backend="simulate", **options, **LOOSE | {"min_retention": 0.8})
    assert (runs, again.quantization.search.wanted) == ([], 0.8)
    assert "Reused" not in first and "4 layer fits" in again.summary() and "verify" in again.times.reused_stages
    assert list(again.times.seconds) == ["calibrate", "quantize", "build", "verify", "report"]
    assert "Took" in first and "Took" not in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(
    ("change", "fits_reused"),
    [
        ({"overrides": [{"node": "conv2", "weight_method": "mse"}]}, 3),
        ({"without": ["bias"]}, 0),
        ({"min_retention": 0.99999}, 4),
    ],
    ids=["override", "switch", "budget"],
)
def test_a_change_redoes_only_what_it_changes_with_a_fresh_runs_result(tmp_path, change, fits_reused):
    job = Job(small_cnn(), tmp_path)
    job.quantize(**LOOSE)
    again, fresh = (job.quantize(out, **LOOSE | change) for out in ("out", "fresh"))
    assert (files(again), again.times.reused_measurements["layer fit"]) == (files(fresh), fits_reused)


def test_a_damaged_measurement_is_made_again_and_old_ones_go(tmp_path):
    job = Job(small_cnn(), tmp_path)
    wanted, stored = files(job.quantize(**LOOSE)), next(tmp_path.glob("out/*/cache/entries"))
    fits = list(stored.glob("layer fit-*"))
    intact = fits[0].read_bytes()
    for path in stored.iterdir():
        path.write_bytes(path.read_bytes().replace(b'"value": ', b'"value":-'))
    for number in range(2 * len(fits)):
        (stored / f"layer fit-{number}").write_bytes(intact)
    again = job.quantize(**LOOSE | {"min_sqnr": -1})
    assert (files(again), again.times.reused_measurements) == (wanted, {})
    assert len(list(stored.glob("layer fit-*"))) == 2 * len(fits) == 8


def test_tight_disk_and_memory_budgets_change_no_result(tmp_path, monkeypatch):
    job = Job(small_cnn(), tmp_path)
    wanted = job.sqnr(job.quantize(**LOOSE))
    monkeypatch.setattr(float_pass, "SPOOLED_BYTES", 1)
    monkeypatch.setattr(models, "HUGE_WEIGHT_COUNT", 1)
    for module in (memory, runner):
        monkeypatch.setattr(module, "MAPPED_BYTES", 4096)
    assert job.sqnr(job.quantize("tight", **LOOSE)) == pytest.approx(wanted, abs=0.5)


def test_a_trial_runs_only_downstream_of_its_change(runs):
    net = small_cnn()
    model, feed = net.model(), net.feed()
    editor = Editor(model)
    editor.set_constant("conv2", 1, 2 * model.weights[model.node["conv2"].input[1]])
    trial, macs = editor.finish(), {name: node.macs for name, node in placed(net).nodes.items()}
    checkpoints = FloatActivations(model, macs, specs_for(model, feed), 1, Compute("cpu", None))
    part = checkpoints.downstream_part(trial)
    assert [node.name for node in part.nodes] == ["conv2", "relu2", "conv3"]
    (wanted,) = OnnxRunner(trial).infer(feed).values()
    runs.clear()
    for _ in range(3):
        np.testing.assert_allclose(*checkpoints.resumed(OnnxRunner(part)).infer(feed).values(), wanted, atol=1e-5)
    assert len(runs) == 1 + 3


def quantized_layer(op, shape, weight_shape, axis, **attributes):
    net = Net()
    weight = net.rng.standard_normal(weight_shape)
    scales = np.abs(np.moveaxis(weight, axis, 0)).reshape(weight_shape[axis], -1).max(1) / 127
    inputs = [net.qdq(net.input(shape=shape), 0.02), net.qdq(net.const(weight), scales, axis=axis)]
    bias = [] if op == "MatMul" else [net.const(net.rng.standard_normal(weight_shape[axis]))]
    return net.output(net.op(op, *inputs, *bias, **attributes))


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(
    ("net", "is_plain"),
    [
        (quantized_layer("Conv", (2, 5, 9, 8), (6, 5, 3, 3), 0, pads=[1, 0, 2, 1], strides=[2, 1]), True),
        (quantized_layer("Conv", ("n", 5, 11, 12), (6, 5, 2, 3), 0, dilations=[3, 2], strides=[1, 3]), True),
        (quantized_layer("Conv", (1, 5, 9, 8), (6, 5, 1, 1), 0, strides=[2, 2]), True),
        (quantized_layer("Conv", (1, 4, 9, 8), (6, 2, 3, 3), 0, group=2), False),
        (quantized_layer("Conv", (1, 4, 9, 8), (6, 4, 3, 3), 0, auto_pad="SAME_UPPER"), False),
        (quantized_layer("MatMul", (2, 3, 40), (40, 7), 1), True),
        (quantized_layer("Gemm", (3, 40), (7, 40), 0, transB=1), True),
        (quantized_layer("Gemm", (3, 40), (40, 7), 1, alpha=2.0), False),
    ],
)
def test_integer_arithmetic_gives_what_the_graph_does(net, is_plain, signed, monkeypatch):
    signed = signed and integer_arithmetic.signed_weights_are_exact()
    monkeypatch.setattr(integer_arithmetic, "signed_weights_are_exact", lambda: signed)
    model, feed = net.model(), net.feed()
    rewritten = with_integer_arithmetic(model)
    is_rewritten = is_plain and (signed or model.nodes[-1].op_type != "Conv")
    assert any(node.op_type == GEMM for node in rewritten.nodes) == is_rewritten
    wanted, got = (next(iter(OnnxRunner(each).infer(feed).values())) for each in (model, rewritten))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_trials_on_integers_judge_as_those_in_float(tmp_path, monkeypatch, float_type):
    job = Job(small_cnn(), tmp_path)
    in_float = job.quantize(float=float_type, **LOOSE).plan.search.reached
    monkeypatch.setattr("pipeline.quantization.evaluator.INTEGER_MACS", 0)
    on_integers = job.quantize("integers", float=float_type, **LOOSE).plan.search.reached
    assert 1 - on_integers == pytest.approx(1 - in_float, rel=0.05)


def test_a_closed_recording_gives_what_it_has_and_takes_no_more():
    made = Made(lambda number: {"y": np.full((1, 2), number)})
    ahead, feeds = CachedRunner(made), [{"x": np.full((1, 1, 1, 1), number)} for number in (1, 0, 1, 0)]
    ahead.infer(feeds[0])
    ahead.cache.is_closed = True
    assert ([ahead.infer(feed)["y"][0, 0] for feed in feeds], made.calls) == ([1, 0, 1, 0], 3)


def test_a_recording_keeps_to_its_budget():
    cache = ArrayCache(20)
    for key in "ab":
        cache.keep(key, {"y": np.arange(2)})
    assert ("b" in cache, cache.read("a")["y"].tolist()) == (False, [0, 1])


def test_a_log_gets_the_progress(monkeypatch, caplog):
    clock = count(0, 20)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with caplog.at_level(logging.INFO, "pipeline"):
        next(islice(progress.track(range(3), "Verifying", 3), 1, None))
    assert caplog.messages == ["Verifying: 1 of 3"]
