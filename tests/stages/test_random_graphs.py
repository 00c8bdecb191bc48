"""Random small graphs through quantize, lint and the real builder."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from tests.graphs import MAP, Net
from tests.quantizing import Job


def split_block(net, x, _):
    first, second = net.op("Split", net.block(x, cout=32, k=1), outputs=2, axis=1)
    return net.block(net.op("Concat", first, second, net.op("Add", second, net.block(second)), axis=1), 48, k=1)


def squeeze_excite(net, x, _):
    return net.op("Mul", x, net.op("HardSigmoid", net.conv(net.op("GlobalAveragePool", x), k=1)))


def tokens(net, x, _):
    rows = net.op("Transpose", net.op("Reshape", x, net.ints([1, 16, 64])), perm=[0, 2, 1])
    rows = net.linear(net.op("LayerNormalization", rows, net.const(net.rng.uniform(0.3, 3, 16))), 16, 16)
    return net.op("Reshape", net.op("Transpose", rows, perm=[0, 2, 1]), net.ints(MAP))


def left_product(net, x, _):
    return net.op(
        "Reshape",
        net.op("MatMul", net.const(net.kernel(k=1)[..., 0, 0]), net.op("Reshape", x, net.ints([16, 64]))),
        net.ints(MAP),
    )


STEPS = [
    lambda net, x, _: net.block(x),
    lambda net, x, _: net.block(x, group=16),
    lambda net, x, _: net.op("LeakyRelu", net.conv(x, group=2)),
    lambda net, x, earlier: net.op("Relu", net.op("Add", net.conv(x), earlier)),
    lambda net, x, earlier: net.op("Add", x, earlier),
    lambda net, x, earlier: net.block(net.op("Concat", x, earlier, axis=1), 32, k=1),
    lambda net, x, _: net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, x, _: net.op("Resize", net.block(x, strides=[2, 2]), "", "", net.ints(MAP), mode="nearest"),
    lambda net, x, _: net.op("ConvTranspose", net.block(x, strides=[2, 2]), net.const(net.kernel(k=2)), strides=[2, 2]),
    lambda net, x, _: net.op("BatchNormalization", x, *(net.const(net.rng.uniform(0.5, 2, 16)) for _ in range(4))),
    lambda net, x, _: net.silu(x),
    lambda net, x, _: net.silu(net.silu(x, k=1), k=1),
    lambda net, x, _: net.op("Add", x, net.silu(net.silu(x, k=1))),
    *(split_block, squeeze_excite, tokens, left_product),
]
GRAPHS = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 9)), min_size=2, max_size=7)


def job_for(steps, folder):
    net = Net()
    tensors = [net.block(net.input())]
    for step, back in steps:
        tensors.append(STEPS[step](net, tensors[-1], tensors[back % len(tensors)]))
    return Job(net.output(tensors[-1]), folder, count=10)


@settings(max_examples=12)
@given(GRAPHS, st.sampled_from([{}, {"float": "fp16"}, {"float": "fp16", "fp32": "conv0"}, {"effort": "fast"}]))
def test_any_graph_quantizes_lints_and_builds_as_planned(tmp_path_factory, steps, options):
    pytest.importorskip("tensorrt_rtx")
    job = job_for(steps, tmp_path_factory.mktemp("graph"))
    result = job.quantize(min_retention=0.9, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.passed, result.summary()
    assert job.sqnr(result) > 15
    built = pipeline.build_engine(result.model, out=result.folder, backend="tensorrt-rtx")
    assert built.audit.status == "pass", built.summary()


@settings(max_examples=12)
@given(GRAPHS, st.sampled_from(["onnxruntime", "ppl-cuda", "metax", "tensorrt-dla"]))
def test_any_graph_quantizes_for_the_other_targets(tmp_path_factory, steps, target):
    job = job_for(steps, tmp_path_factory.mktemp("graph"))
    result = job.quantize(target=target, min_retention=0.9)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.passed, result.summary()
    assert np.isfinite(ratio := job.sqnr(result)) and ratio > 12
