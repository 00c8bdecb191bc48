"""The arithmetic of one quantizer: ranges to scales, values to codes and back."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from pipeline.core.plan import Quantizer
from pipeline.core.target import Scheme

CODE_TYPES: dict[str, type[np.generic]] = {"int8": np.int8, "uint8": np.uint8, "fp8": ml_dtypes.float8_e4m3fn}
# FP32's is a chosen floor, far above the subnormals that GPUs flush to zero.
SMALLEST_SCALE = {"fp32": 1e-20, "fp16": float(np.finfo(np.float16).smallest_subnormal)}
# Candidates for threshold / amax. Chosen densest near 1, because with 8 bits the best is seldom far below it.
CLIP_RATIOS = np.r_[1, 1 - np.geomspace(1 / 256, 1 / 2, 11)]


@dataclass(frozen=True)
class Grid:
    """A quantization grid: a scheme, with a `scale` and a `zero` point that broadcast against the values."""

    scheme: Scheme
    scale: np.ndarray
    zero: np.ndarray

    @classmethod
    def from_range(
        cls, scheme: Scheme, low: np.ndarray | float, high: np.ndarray | float, float_type: str = "fp32"
    ) -> "Grid":
        """Returns the finest grid that covers `low` to `high`, extended to include 0."""
        low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        step = step_for(scheme, low, high)
        # An all-zero channel takes the largest scale of the others, so that its integer bias does not overflow.
        step = np.where(step > 0, step, step.max() or 1 / scheme.qmax)
        scale = representable(step, float_type)
        if scheme.symmetric:
            zero = np.zeros_like(scale)
        else:
            zero = np.rint(scheme.qmin - low / scale).clip(scheme.qmin, scheme.qmax)
        return cls(scheme, scale, np.asarray(zero, np.float32))

    @classmethod
    def of(cls, quantizer: Quantizer, rank: int = 0) -> "Grid":
        """Returns a quantizer's grid, shaped to broadcast against a tensor of this rank."""
        shape = along(quantizer.axis, rank)
        scale = np.asarray(quantizer.scale, np.float32).reshape(shape)
        zero = np.zeros_like(scale) + np.asarray(quantizer.zero_point, np.float32).reshape(shape)
        return cls(quantizer.scheme, scale, zero)

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest representable values."""
        return (self.scheme.qmin - self.zero) * self.scale, (self.scheme.qmax - self.zero) * self.scale

    @property
    def threshold(self) -> float:
        """The largest magnitude that is kept, on the side that the scale was derived from."""
        return float(np.abs(self.ends[1] if self.scheme.symmetric else self.ends).max())

    def store_in(self, quantizer: Quantizer) -> None:
        """Sets the quantizer's scale and zero point to this grid's."""
        # The shortest decimal that reads back as the same float32 keeps the plan legible.
        scales = [float(str(scale)) for scale in self.scale.reshape(-1)]
        zeros = self.zero.reshape(-1).astype(int).tolist()
        quantizer.scale, quantizer.zero_point = scales[0], zeros[0]
        if quantizer.axis is not None:
            quantizer.scale = scales
            if any(zeros):
                quantizer.zero_point = zeros

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Returns the quantized values, as floats."""
        codes = values / self.scale
        if self.scheme.dtype == "fp8":
            return codes.clip(self.scheme.qmin, self.scheme.qmax).astype(CODE_TYPES["fp8"]).astype(np.float32)
        np.rint(codes, out=codes)
        if not self.scheme.symmetric:
            codes += self.zero
        return codes.clip(self.scheme.qmin, self.scheme.qmax, out=codes)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """Returns the values quantized and dequantized again."""
        codes = self.codes(values)
        if not self.scheme.symmetric:
            codes -= self.zero
        codes *= self.scale
        return codes


def along(axis: int | None, rank: int) -> list[int]:
    """Returns the shape in which values for each channel of an axis, or one for all, broadcast against a tensor."""
    if axis is None:
        return []
    return [-1 if index == axis else 1 for index in range(rank)]


def step_for(scheme: Scheme, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Returns the step between two codes with which a scheme covers a range."""
    if scheme.symmetric:
        return np.maximum(-low, high) / scheme.qmax
    return (high - low) / (scheme.qmax - scheme.qmin)


def representable(step: np.ndarray, float_type: str) -> np.ndarray:
    """Returns the nearest finite, positive scale that the float type holds; in FP16, rounded up."""
    step = np.maximum(step, SMALLEST_SCALE[float_type])
    if float_type == "fp32":
        return np.asarray(step, np.float32)
    half = np.minimum(step, np.finfo(np.float16).max / 2).astype(np.float16)
    return np.asarray(np.where(half < step, np.nextafter(half, np.float16(np.inf)), half), np.float32)


def weight_grid(weight: np.ndarray, scheme: Scheme, axis: int | None, method: str, float_type: str) -> Grid:
    """Returns a weight's grid, per channel along `axis` or per tensor, by the method "max" or "mse"."""
    others = tuple(index for index in range(weight.ndim) if index != axis)
    low, high = weight.min(others, keepdims=True), weight.max(others, keepdims=True)
    if method != "mse":
        return Grid.from_range(scheme, low, high, float_type)
    errors = []
    for ratio in CLIP_RATIOS:
        grid = Grid.from_range(scheme, low * ratio, high * ratio, float_type)
        errors.append(np.square(grid.rounded(weight) - weight).sum(others, keepdims=True))
    best = CLIP_RATIOS[np.argmin(errors, axis=0)]
    return Grid.from_range(scheme, low * best, high * best, float_type)
