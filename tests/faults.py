"""Candidates that are wrong in a known way, and another tool's Q/DQ."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, quantize_static


def with_affine_output(source, path, gain=1.0, shift=0.0):
    """The model with its first output replaced by output * gain + shift."""
    proto = onnx.load(source)
    name = proto.graph.output[0].name
    last = next(node for node in proto.graph.node if name in node.output)
    last.output[0] = "sound"
    for label, values in (("gain", gain), ("shift", shift)):
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), label))
    proto.graph.node.append(helper.make_node("Mul", ["sound", "gain"], ["gained"], "planted_gain"))
    proto.graph.node.append(helper.make_node("Add", ["gained", "shift"], [name], "planted_shift"))
    onnx.save(proto, path)
    return path


def by_onnxruntime(source, feeds, path, **options):
    class Reader(CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(feeds)

        def get_next(self):
            return next(self.feeds, None)

    quantize_static(onnx.load(source), path, Reader(), **options)
    return path
