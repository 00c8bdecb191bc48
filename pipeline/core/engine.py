"""What a builder made, as plain data: profiles, the layer list and the engine's file name."""

import math
from typing import Literal

from pydantic import Field

from pipeline.core.formats import Record

Backend = Literal["tensorrt", "tensorrt-rtx"]
# The two runtimes cannot load each other's engines.
ENGINE_NAMES: dict[Backend, str] = {"tensorrt": "model.engine", "tensorrt-rtx": "model.rtx.engine"}
BACKEND_TITLES = {"tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX", "simulate": "no builder"}
FLOAT_TYPES = ("fp32", "fp16", "bf16")
ELEMENT_BYTES = {"int8": 1, "uint8": 1, "fp8": 1, "bool": 1, "fp16": 2, "bf16": 2, "fp32": 4, "int32": 4, "int64": 8}
Shape = tuple[int, ...]


class ShapeRange(Record):
    """The min, opt and max shapes of one input in an optimization profile."""

    min: Shape
    opt: Shape
    max: Shape


# One optimization profile: the shapes that each dynamic input may take.
Profile = dict[str, ShapeRange]


class Port(Record):
    """A tensor that an engine layer reads or writes. A dynamic dimension is -1."""

    name: str
    dtype: str  # a key of ELEMENT_BYTES, or "unknown"
    shape: Shape = ()

    @property
    def size_bytes(self) -> int | None:
        """The tensor's size, or None if its type is unknown or its shape is dynamic."""
        known = self.dtype in ELEMENT_BYTES and min(self.shape, default=0) >= 0
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype] if known else None


class EngineLayer(Record):
    """One entry of the builder's layer list. It may stand for several ONNX nodes, and a node may be in several."""

    name: str
    kind: str  # the builder's LayerType
    # "product" is a Conv or GEMM kernel; "plumbing" launches no kernel; "opaque" is a region with unlisted contents
    role: Literal["product", "other", "plumbing", "opaque"]
    precision: str  # of its arithmetic: a key of ELEMENT_BYTES, or "unknown"
    nodes: list[str] = Field(default_factory=list)
    inputs: list[Port] = Field(default_factory=list)
    outputs: list[Port] = Field(default_factory=list)
    weights: int = 0  # the number of values in its largest constant
    profile: int = 0


class BuildResult(Record):
    """The outcome of a build. With backend "simulate" there is no engine, and `note` says why."""

    backend: Backend | Literal["simulate"]
    version: str = ""
    engine: str | None = None  # the file's name in the output folder
    note: str = ""
    profiles: list[Profile] = Field(default_factory=list)
    compute_capabilities: list[str] = Field(default_factory=list)  # RTX only; empty for its default set
    dla: bool = False
    layers: list[EngineLayer] | None = None  # None where the builder's list could not be read
    weights_bytes: int | None = None
    warnings: list[str] = Field(default_factory=list)

    @property
    def built(self) -> bool:
        return self.engine is not None

    @property
    def withheld(self) -> bool:
        """Whether the engine served for the audit alone, and is not shipped."""
        return self.engine is None and self.backend != "simulate"

    @property
    def builder(self) -> str:
        """The builder's name and version for messages, such as "TensorRT 10.3.0"."""
        return f"{BACKEND_TITLES[self.backend]} {self.version}".strip()


class BuildSettings(Record):
    """The builder's options, with which the engine is built again on another machine."""

    tf32: bool = False
    workspace: int | None = None  # MiB
    plugins: list[str] = Field(default_factory=list)  # the libraries' file names


def kernels(layers: list[EngineLayer]) -> list[EngineLayer]:
    """Returns the layers that one inference launches, under the first profile."""
    return [layer for layer in layers if layer.role != "plumbing" and layer.profile == 0]


def activation_bytes(layers: list[EngineLayer]) -> int | None:
    """Returns the bytes that the kernels read and write, without weights and padding; None for dynamic shapes."""
    total = 0
    for layer in kernels(layers):
        for port in (*layer.inputs, *layer.outputs):
            if port.size_bytes is None:
                return None
            total += port.size_bytes
    return total
