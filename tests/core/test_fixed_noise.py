import pickle

import numpy as np
import pytest
from onnx import helper

import pipeline
from pipeline.core.runtime.runner import OnnxRunner
from tests.graphs import Net, value

SHAPE = (200, 400)
FEED = {"x": np.full(SHAPE, 0.25, np.float32)}


def in_a_branch(net, x):
    node = helper.make_node("RandomNormalLike", [x], ["drawn"], "inner")
    branch = helper.make_graph([node], "branch", [], [value("drawn", None)])
    other = helper.make_graph([helper.make_node("Neg", [x], ["same"])], "other", [], [value("same", None)])
    return net.op("If", net.const(True, bool), then_branch=branch, else_branch=other)


def multinomial(net, x):
    logits = net.op("Add", net.op("Reshape", x, net.ints([-1, 2])), net.const(np.log([0.75, 0.25])))
    return net.op("Cast", net.op("Multinomial", logits, sample_size=2), to=1)


# Each with its mean and standard deviation.
OPERATORS = {
    "RandomNormal": (lambda net, x: net.op("RandomNormal", shape=SHAPE, mean=1.0, scale=2.0), 1, 2),
    "RandomUniform": (lambda net, x: net.op("RandomUniform", shape=SHAPE, low=-3.0, high=3.0), 0, 3**0.5),
    "RandomNormalLike": (lambda net, x: net.op("RandomNormalLike", x, seed=1.0), 0, 1),
    "RandomUniformLike": (lambda net, x: net.op("RandomUniformLike", x), 0.5, 12**-0.5),
    "Bernoulli": (lambda net, x: net.op("Bernoulli", x), 0.25, 0.433),
    "Multinomial": (multinomial, 0.25, 0.433),
    "Dropout": (lambda net, x: net.op("Dropout", x, net.const(0.5), net.const(True, bool)), 0.25, 0.25),
    "in a branch": (in_a_branch, 0, 1),
    "two of them": (lambda net, x: net.op("Sub", *(net.op("RandomNormalLike", x) for _ in range(2))), 0, 2**0.5),
}


@pytest.mark.parametrize(("name", "opset"), [*((name, 17) for name in OPERATORS), ("RandomNormalLike", 11)])
def test_the_noise_is_the_same_in_every_run_and_has_the_operators_distribution(name, opset):
    build, mean, deviation = OPERATORS[name]
    net = Net(opset=opset)
    model = net.output(build(net, net.input(shape=("rows", 400))), [None, None]).model()
    runner, fresh = OnnxRunner(model), pickle.loads(pickle.dumps(OnnxRunner(model, fresh_noise=True)))
    first, again, of_a_copy, *others = (
        each.infer(FEED)[model.output_names[0]] for each in (runner, runner, OnnxRunner(model), fresh, fresh)
    )
    assert np.array_equal(first, again) and np.array_equal(first, of_a_copy)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03)
    assert (first.shape, first.dtype) == (others[0].shape, others[0].dtype)
    assert not np.array_equal(*others)


def test_each_sample_gets_its_own_draw():
    net = Net()
    runner = OnnxRunner(net.output(net.op("RandomNormalLike", net.input(shape=(1, 1)))).model())
    draws = [runner.infer({"x": np.float32([[number]])})["randomnormallike0_out"] for number in range(200)]
    assert np.std(draws) == pytest.approx(1, abs=0.15)


def sampler(scale=1.0, name=None):
    net = Net()
    mean = net.linear(net.input(shape=("n", 32)))
    return net.output(net.linear(net.op("Add", mean, net.op("RandomNormalLike", mean, scale=scale, name=name))))


def test_a_sampler_is_quantized_and_passes_and_other_noise_fails(tmp_path):
    rows = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    model = sampler().save(tmp_path / "model.onnx")
    report = pipeline.run(model, calib=rows, out=tmp_path / "out", backend="simulate")
    assert report.passed and report.quantization.share == 1
    assert not pipeline.verify_model(
        model, sampler(1.5).save(tmp_path / "loud.onnx"), val=rows, out=tmp_path / "b"
    ).passed
    renamed = sampler(name="node_7").save(tmp_path / "renamed.onnx")
    assert pipeline.verify_model(model, renamed, val=rows, out=tmp_path / "c").evaluation.retention == 1
    release = pipeline.load(tmp_path / "out")
    assert not np.array_equal(*(next(iter(release.infer({"x": rows}).values())) for _ in range(2)))
