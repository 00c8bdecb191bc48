import pytest

import pipeline
from pipeline.core.engine import kernels
from pipeline.speed.gpu import load_gpu
from pipeline.speed.roofline import estimate_layers, kernel_of
from tests.graphs import Net
from tests.quantizing import Job

pytest_plugins = ["tests.standins.machine"]


def built(net, folder, **options):
    result = Job(net, folder, count=4).quantize(gpu="rtx4090", trt_version="rtx", effort="fast", **options)
    return result, pipeline.build_engine(result.model, out=result.folder).result.layers


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_real_list_has_the_multiply_adds_and_the_time_of_its_plan(tmp_path, rtx, precision):
    net = Net()
    x = net.silu(net.silu(net.input(shape=(4, 64, 32, 32)), 64, 128, strides=[2, 2]), 128, 64, k=1)
    result, layers = built(
        net.output(net.linear(net.op("Reshape", x, net.ints([4, 64, 256])), 256, 96)), tmp_path, precision=precision
    )
    assert sum(kernel_of(layer).macs for layer in kernels(layers)) == result.plan.macs
    estimate = estimate_layers(layers, load_gpu("rtx4090"))
    assert estimate.ms == pytest.approx(result.estimates[0].ms, rel=0.25)
    assert estimate.ms < estimate_layers(layers, load_gpu("t4")).ms


def test_open_shapes_give_no_estimate(tmp_path, rtx):
    net = Net()
    _, layers = built(net.output(net.block(net.input(shape=("batch", 16, 8, 8)))), tmp_path, precision="fp16", batch=4)
    assert estimate_layers(layers, load_gpu("rtx4090")) is None
