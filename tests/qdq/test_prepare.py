import numpy as np
import pytest

from pipeline.qdq.prepare.rewrites import prepare
from tests.graphs import MAP, Net
from tests.quantizing import outputs


def prepared_ops(net, tolerance=1e-4):
    """Having checked that the function and the interface are the same."""
    source, feeds = net.model(), [net.feed()]
    model = prepare(source).model
    assert (model.inputs, model.outputs) == (source.inputs, source.outputs)
    np.testing.assert_allclose(outputs(model, feeds), outputs(source, feeds), atol=tolerance)
    return [node.op_type for node in model.nodes]


def batch_norm(net, x, channels=16):
    return net.op("BatchNormalization", x, *(net.const(net.rng.uniform(0.5, 2, channels)) for _ in range(4)))


def test_batch_norm_arithmetic_and_pad_fold_into_the_conv():
    net = Net()
    x = net.conv(net.op("Pad", net.input(), net.ints([0, 0, 1, 0, 0, 0, 2, 1])))
    x = net.op("Add", net.op("Mul", net.const(net.rng.uniform(1, 2, (16, 1, 1))), batch_norm(net, x)), net.const(3))
    assert prepared_ops(net.output(x)) == ["Conv"]


def test_batch_norm_folds_into_a_grouped_conv_transpose_and_a_gemm():
    net = Net()
    x = batch_norm(net, net.op("ConvTranspose", net.input(), net.const(net.kernel(16, 4)), group=2), 8)
    weight, bias = net.const(net.rng.standard_normal((800, 16)) / 30), net.const(np.ones(16))
    x = batch_norm(net, net.op("Gemm", net.op("Flatten", x), weight, bias, alpha=0.5, beta=2.0))
    assert prepared_ops(net.output(x)) == ["ConvTranspose", "Flatten", "Gemm"]


def test_a_conv_whose_output_is_seen_elsewhere_is_not_folded():
    net = Net()
    x = net.conv(net.input())
    assert prepared_ops(net.output(x).output(batch_norm(net, x))) == ["Conv", "BatchNormalization"]


def test_computed_weights_become_constants():
    net = Net()
    weight = net.op("Transpose", net.op("Identity", net.const(net.rng.standard_normal((4, 8)))))
    assert prepared_ops(net.output(net.op("MatMul", net.input(), weight))) == ["MatMul"]


@pytest.mark.parametrize(("opset", "op"), [(9, "Upsample"), (10, "Resize")])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizing_samples_the_same_places(opset, op, mode):
    net = Net(opset=opset)
    assert "Resize" in prepared_ops(net.output(net.op(op, net.conv(net.input()), net.const([1, 1, 1.5, 3]), mode=mode)))


def test_an_fp16_source_is_fp32_inside():
    net = Net()
    x = net.op("Conv", net.input(dtype=np.float16), net.const(net.kernel(), np.float16), pads=[1] * 4)
    assert prepared_ops(net.output(x, MAP, np.float16), 0.01) == ["Cast", "Conv", "Cast"]


def test_axes_that_share_a_placeholder_name_are_untied():
    net = Net()
    net.output(net.linear(net.input(shape=("?", "?", 32))), ["?", "?", 32])
    assert prepare(net.model()).model.inputs[0].shape == (None, None, 32)
