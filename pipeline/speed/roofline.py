"""The time of one kernel, as a launch cost and a roofline with a rounded corner, and of a real layer list."""

import math
from typing import Literal, NamedTuple

from pipeline.build.layer_list import ATTENTION_KERNEL
from pipeline.core.engine import ELEMENT_BYTES, EngineLayer, activation_bytes, kernels
from pipeline.core.speed_records import GpuSpec
from pipeline.speed.fusion import STEM_CHANNELS

KernelKind = Literal["layer", "stem", "pointwise", "reformat"]


class Kernel(NamedTuple):
    """One launch. A "layer" or "stem" is a Conv or GEMM; a "reformat" changes a tensor's type or layout."""

    node: str  # the first ONNX node that it runs, or the tensor that it converts
    kind: KernelKind
    arithmetic: str  # a type that GpuSpec has a rate for
    macs: float  # with channel padding
    bytes: float  # of the activations that it reads and writes, with channel padding
    weight_bytes: float = 0
    changes_layout: bool = False  # an INT8 Conv that writes FP32 does so in the linear layout, as a reformat would

    def moving(self, moved: float) -> "Kernel":
        """Returns the kernel with these bytes of activations."""
        return Kernel(self.node, self.kind, self.arithmetic, self.macs, moved, self.weight_bytes, self.changes_layout)


class Roofline(NamedTuple):
    """How far real kernels stay from the data sheet. scripts/fit_latency.py fits it to measured engines."""

    launch_ms: float  # the least time of a kernel, without the profiler
    ramp_ms: float  # filling the GPU and the last, partly idle wave: this times the root of the kernel's milliseconds
    arithmetic: float  # time over that at the peak rate
    stem: float  # the same for a Conv over an image's few channels
    memory: float  # time over that at the peak bandwidth
    reformat: float  # the same for a reformat, whose reads or writes are strided

    def milliseconds(self, kernel: Kernel, gpu: GpuSpec) -> float:
        """Returns the kernel's estimated time."""
        arithmetic = 2 * kernel.macs / gpu.operations_per_second(kernel.arithmetic)
        arithmetic *= self.stem if kernel.kind == "stem" else self.arithmetic
        memory = (kernel.bytes + kernel.weight_bytes) / (gpu.bandwidth_gbs * 1e9)
        memory *= self.reformat if kernel.kind == "reformat" or kernel.changes_layout else self.memory
        busy_ms = 1000 * math.hypot(arithmetic, memory)
        return self.launch_ms + self.ramp_ms * math.sqrt(busy_ms) + busy_ms


# Fitted to the 8 ResNet engines of docs/speed.md.
FITTED = Roofline(launch_ms=0.0015, ramp_ms=0.036, arithmetic=1.31, stem=3.33, memory=1.0, reformat=1.83)


class EngineEstimate(NamedTuple):
    """What one inference costs. The kernels and bytes are counted, and the time is estimated."""

    kernels: int
    activation_bytes: int
    ms: float


def estimate_layers(layers: list[EngineLayer], gpu: GpuSpec) -> EngineEstimate | None:
    """Returns the cost of an engine's first profile, or None if the list hides a shape or a region's kernels.

    It reads the form that TensorRT-RTX and 11 give, whose shapes include the padded channels. For a model with open
    axes, build with a profile whose min, opt and max are the same.
    """
    moved, running = activation_bytes(layers), kernels(layers)
    if moved is None or any(layer.role == "opaque" for layer in running):
        return None
    ms = math.fsum(FITTED.milliseconds(kernel_of(layer), gpu) for layer in running)
    return EngineEstimate(len(running), moved, ms)


def kernel_of(layer: EngineLayer) -> Kernel:
    """Returns the work and the traffic of a layer whose shapes are known."""
    moved = sum(port.size_bytes or 0 for port in (*layer.inputs, *layer.outputs))
    if layer.role != "product":
        return Kernel(layer.name, "pointwise", layer.precision, 0, moved)
    kernel = Kernel(layer.name, "layer", layer.precision, 0, moved)
    data, result = layer.inputs[0].shape, layer.outputs[0].shape
    if ATTENTION_KERNEL.search(layer.name):  # queries [..., rows, head size] and keys [..., head size, keys]
        keys = math.prod(layer.inputs[1].shape[-2:]) / data[-1]
        return kernel._replace(macs=(math.prod(data) + math.prod(result)) * keys)
    kernel = kernel._replace(weight_bytes=layer.weights * ELEMENT_BYTES.get(layer.precision, 0))
    if layer.kind == "deconv":
        return kernel._replace(macs=layer.weights * math.prod(data) / data[1])
    if layer.kind != "correlation" and "Corr" not in layer.name:  # a GEMM
        return kernel._replace(macs=math.prod(result) * data[-1])
    kernel = kernel._replace(macs=layer.weights * math.prod(result) / result[1])
    if layer.weights < data[1] * result[1]:  # grouped, as a rule depthwise: on CUDA cores, whatever the type
        return kernel._replace(arithmetic="fp32")
    is_stem = data[1] <= STEM_CHANNELS and layer.precision in ("int8", "fp16")
    return kernel._replace(kind="stem") if is_stem else kernel
