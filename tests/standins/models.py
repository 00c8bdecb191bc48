"""Small Q/DQ models for the builders, and one call that builds them."""

import numpy as np

from pipeline.core.errors import MachineError
from pipeline.core.recipe_file import make_recipe
from pipeline.stages.build import build_command
from tests.graphs import MAP, Net

DYNAMIC = ("batch", *MAP[1:])


def int8_conv(net, x, scale=0.04, **options):
    weight = net.kernel()
    scales = np.abs(weight).max(axis=(1, 2, 3)) / 127
    return net.conv(net.qdq(x, scale), weight=net.qdq(net.const(weight), scales, axis=0), **options)


def qdq_net(shape=MAP, scale=0.04):
    """conv0 and conv1 in INT8, conv2 in FP32."""
    net = Net()
    first = net.op("Relu", int8_conv(net, net.input(shape=shape), scale))
    return net.output(net.conv(net.op("Relu", int8_conv(net, first))))


def half_net(island=()):
    """An FP16 graph in which conv0, and the operators of `island` after it, are cast to FP32."""
    net = Net()
    inner = net.conv(net.op("Cast", net.op("Tanh", net.input(dtype=np.float16)), to=1))
    for kind in island:
        inner = net.op(kind, inner)
    return net.output(net.op("Tanh", net.op("Cast", inner, to=10)), dtype=np.float16)


def build(net, folder, **options):
    return build_command(net.save(folder / "model.onnx"), folder / "out", make_recipe(**options))


def engines_in(folder):
    return sorted(path.name for path in folder.rglob("*engine*") if ".trt-pipeline" not in path.parts)


def refuse_with_the_capabilities(request, *_):
    """In place of the builder, which cannot build for the present GPU where there is none."""
    raise MachineError(f"asked to build for {request.compute_capabilities}")
