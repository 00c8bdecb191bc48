"""A target is one runtime's quantization policy, as data."""

from pathlib import Path
from typing import Literal

import onnx
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from pipeline.core.errors import InputError
from pipeline.core.formats import check_version, describe_invalid, read_toml
from pipeline.core.graph.operators import EPILOGUE_OPS, MATRIX_OPS, SCALE_KEEPING_OPS, TYPE_RANGES

BUILT_IN = Path(__file__).with_name("targets")


class Scheme(BaseModel):
    """A quantized type, the range of codes that is used, and whether the zero point is fixed at 0."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    dtype: Literal["int8", "uint8", "fp8"] = "int8"
    qmin: int = -128
    qmax: int = 127
    symmetric: bool = True

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Scheme":
        lowest, highest = TYPE_RANGES[self.dtype]
        if not lowest <= self.qmin < self.qmax <= highest or (self.symmetric and not self.qmin < 0 < self.qmax):
            raise ValueError(f"needs {lowest} <= qmin < qmax <= {highest}, on both sides of 0 if symmetric")
        return self


FP8 = Scheme(dtype="fp8", qmin=-448, qmax=448)


class Target(BaseModel):
    """One runtime's quantization policy. The defaults are TensorRT's, and docs/quantization.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str = "tensorrt"
    runtime: Literal["tensorrt", "tensorrt-dla", "onnxruntime", "other"] = "tensorrt"
    activations: Scheme = Scheme()
    weights: Scheme = Scheme()
    granularity: Literal["channel", "tensor"] = "channel"
    bias_bits: int | None = None  # None keeps the bias in float
    weighted_ops: tuple[str, ...] = MATRIX_OPS
    other_ops: tuple[str, ...] = ()  # quantized on every float input
    quantize_outputs: bool = False
    quantize_skips: bool = True
    fused_ops: tuple[str, ...] = EPILOGUE_OPS
    tied_ops: tuple[str, ...] = SCALE_KEEPING_OPS
    # ModelOpt's rules for the layers that run no faster in INT8.
    min_channels: int = 16
    channel_multiple: int = 8
    max_attention_length: int = 512

    @field_validator("weighted_ops", "other_ops", "fused_ops", "tied_ops")
    @classmethod
    def _known_operators(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not onnx.defs.has(name):
                raise ValueError(f"{name!r} is not an ONNX operator")
        return names

    @field_validator("bias_bits")
    @classmethod
    def _fits_int32(cls, bits: int | None) -> int | None:
        if bits is not None and not 8 <= bits <= 32:
            raise ValueError("must be from 8 to 32")
        return bits

    def why_tensorrt_cannot_build(self) -> str | None:
        """Returns why TensorRT cannot build this policy, or None if it can."""
        if not (self.activations.symmetric and self.weights.symmetric):
            return "it has zero points other than 0"
        if self.bias_bits is not None:
            return "its bias is an integer"
        if (self.activations.qmin, self.activations.qmax) != TYPE_RANGES[self.activations.dtype]:
            return "its activations don't use their type's whole range"
        return None


def load_target(name: str) -> Target:
    """Returns the built-in target of this name, or the one in the TOML file at this path."""
    known = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = known.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"There is no target {name!r}. Choose one of {', '.join(known)}, or give a TOML file.")
    values = read_toml(path)
    check_version(values, Target.model_fields["version"].default, path, "target")
    try:
        return Target.model_validate({"name": path.stem, **values})
    except ValidationError as error:
        raise InputError(f"Target {path}: {describe_invalid(error, Target.model_fields)}") from error
