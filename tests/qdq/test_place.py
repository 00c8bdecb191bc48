import numpy as np
import pytest

from pipeline.core.errors import InputError
from tests.graphs import Net, small_cnn
from tests.quantizing import placed


def rules(plan):
    return {name: node.rule for name, node in plan.nodes.items()}


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def test_only_the_skip_of_a_residual_add_is_quantized_and_shares_the_convs_input():
    plan = placed(small_cnn())
    assert plan.nodes["add0"].inputs == {1: plan.nodes["conv1"].inputs[0]}
    assert plan.nodes["add0"].group == plan.nodes["relu1"].group == "conv1"
    assert all(node.reason for node in plan.nodes.values())


def test_of_two_conv_paths_the_shorter_is_the_skip():
    net = Net()
    x = net.input()
    long, short = net.conv(net.block(x)), net.conv(x, k=1)
    plan = placed(net.output(net.block(net.op("Add", long, short))))
    assert list(plan.nodes["add0"].inputs) == [1]


def test_silu_stays_whole():
    net = Net()
    plan = placed(net.output(net.conv(silu(net, net.conv(net.input())))))
    assert [plan.nodes[name].group for name in ("sigmoid0", "mul0")] == ["conv0", "conv0"]
    assert not plan.nodes["sigmoid0"].inputs and not plan.nodes["mul0"].inputs


def test_concat_and_max_pool_share_one_scale():
    net = Net()
    a = net.block(net.input())
    pooled = net.op("MaxPool", a, kernel_shape=[3, 3], pads=[1] * 4)
    plan = placed(net.output(net.conv(net.op("Concat", pooled, net.block(a), axis=1), 32)))
    assert plan.nodes["conv1"].inputs[0] == plan.nodes["conv2"].inputs[0] != plan.nodes["conv0"].inputs[0]


@pytest.mark.parametrize(("op", "attributes", "axis"), [("Gemm", {"transB": 1}, 0), ("Gemm", {}, 1), ("MatMul", {}, 1)])
def test_weights_are_scaled_by_output_channel(op, attributes, axis):
    net = Net()
    plan = placed(net.output(net.op(op, net.input(shape=(4, 32)), net.const(np.eye(32)), name="layer", **attributes)))
    assert plan.quantizers[plan.nodes["layer"].inputs[1]].axis == axis


def test_a_detectors_last_convs_and_tail_stay_float():
    net = Net()
    x = net.block(net.input())
    bins = net.op("Reshape", net.conv(x, cout=64, name="box"), net.ints([1, 16, 4, 64]))
    boxes = net.conv(net.op("Softmax", bins, axis=1), cout=1, k=1, name="expectation")
    scores = net.op("Sigmoid", net.op("Reshape", net.conv(x, cout=1, name="class"), net.ints([1, 1, 1, 64])))
    found = rules(placed(net.output(net.op("Concat", boxes, scores, axis=2))))
    assert [found[name] for name in ("conv0", "box", "class", "expectation", "concat0")] == [
        "weighted",
        "last",
        "last",
        "tail",
        "tail",
    ]


def attention():
    net = Net()
    x = net.input(shape=(1, 16, 32))
    q, k, v = (net.linear(x) for _ in range(3))
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1]), name="scores")
    mixed = net.linear(net.op("MatMul", net.op("Softmax", scores), v))
    return net.output(net.op("LayerNormalization", net.op("Add", x, mixed, name="residual"), net.const(np.ones(32))))


def test_a_transformers_core_norms_and_residual_stream_stay_float():
    plan = placed(attention())
    assert [name for name, node in plan.nodes.items() if node.quantized] == ["matmul0", "matmul1", "matmul2", "matmul5"]
    assert placed(attention(), quantize_attention=True).nodes["scores"].quantized


def test_unknown_operators_and_what_follows_them_stay_float():
    net = Net()
    plan = placed(net.output(net.conv(net.op("EfficientNMS_TRT", net.block(net.conv(net.input())), domain="trt"))))
    assert [rules(plan)[name] for name in ("conv0", "efficientnms_trt0", "conv2")] == ["weighted", "unknown", "unknown"]


@pytest.mark.parametrize(("pattern", "kept"), [("conv1", ["conv1"]), ("conv[01]", ["conv0", "conv1"]), ("Add", [])])
def test_fp32_takes_names_globs_and_operator_types(pattern, kept):
    plan = placed(small_cnn(), fp32=pattern)
    assert plan.fallback_layers == kept
    assert not plan.nodes["add0"].quantized


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match=r"--fp32 'onv1' matches no.*\*onv1\*"):
        placed(small_cnn(), fp32="onv1")
