"""The arithmetic of one quantizer: ranges to scales, values to codes and back."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from pipeline.core.plan import Quantizer
from pipeline.core.target import Scheme

CODE_TYPES: dict[str, type[np.generic]] = {"int8": np.int8, "uint8": np.uint8, "fp8": ml_dtypes.float8_e4m3fn}
SMALLEST_SCALE = {"fp32": 1e-20, "fp16": float(np.finfo(np.float16).smallest_subnormal)}
CLIP_RATIOS = np.r_[1, 1 - np.geomspace(1 / 256, 1 / 2, 11)]  # with 8 bits, the best is seldom far below 1


@dataclass(frozen=True)
class Grid:
    """`scale` and `zero` broadcast against the values."""

    scheme: Scheme
    scale: np.ndarray
    zero: np.ndarray

    @classmethod
    def spanning(
        cls, scheme: Scheme, low: np.ndarray | float, high: np.ndarray | float, float_type: str = "fp32"
    ) -> "Grid":
        low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        step = np.maximum(-low, high) / scheme.qmax if scheme.symmetric else (high - low) / (scheme.qmax - scheme.qmin)
        # An all-zero channel takes its neighbours' scale, so that an integer bias still has room.
        step = np.where(step > 0, step, step.max() or 1 / scheme.qmax)
        scale = representable(step, float_type)
        zero = (
            np.zeros_like(scale)
            if scheme.symmetric
            else np.rint(scheme.qmin - low / scale).clip(scheme.qmin, scheme.qmax)
        )
        return cls(scheme, scale, np.asarray(zero, np.float32))

    @classmethod
    def of(cls, quantizer: Quantizer, rank: int = 0) -> "Grid":
        shape = [] if quantizer.axis is None else [-1 if axis == quantizer.axis else 1 for axis in range(rank)]
        scale = np.asarray(quantizer.scale, np.float32).reshape(shape)
        return cls(
            quantizer.scheme, scale, np.zeros_like(scale) + np.asarray(quantizer.zero_point, np.float32).reshape(shape)
        )

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest value that a code can stand for."""
        return (self.scheme.qmin - self.zero) * self.scale, (self.scheme.qmax - self.zero) * self.scale

    @property
    def threshold(self) -> float:
        """The largest magnitude that is kept, on the side that the scale was derived from."""
        return float(np.abs(self.ends[1] if self.scheme.symmetric else self.ends).max())

    def store_in(self, quantizer: Quantizer) -> None:
        # The shortest decimal that reads back as the same float32 keeps the plan legible.
        scales, zeros = (
            [float(str(scale)) for scale in self.scale.reshape(-1)],
            self.zero.reshape(-1).astype(int).tolist(),
        )
        per_channel = quantizer.axis is not None
        quantizer.scale = scales if per_channel else scales[0]
        quantizer.zero_point = zeros if per_channel and any(zeros) else zeros[0]

    def codes(self, values: np.ndarray) -> np.ndarray:
        """As floats."""
        codes = values / self.scale
        if self.scheme.dtype == "fp8":
            return codes.clip(self.scheme.qmin, self.scheme.qmax).astype(CODE_TYPES["fp8"]).astype(np.float32)
        np.rint(codes, out=codes)
        if not self.scheme.symmetric:
            codes += self.zero
        return codes.clip(self.scheme.qmin, self.scheme.qmax, out=codes)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        codes = self.codes(values)
        if not self.scheme.symmetric:
            codes -= self.zero
        codes *= self.scale
        return codes


def representable(step: np.ndarray, float_type: str) -> np.ndarray:
    """The nearest finite, positive scale at or above `step` that the graph's float type holds."""
    step = np.maximum(step, SMALLEST_SCALE[float_type])
    if float_type == "fp32":
        return np.asarray(step, np.float32)
    half = np.minimum(step, np.finfo(np.float16).max / 2).astype(np.float16)
    return np.asarray(np.where(half < step, np.nextafter(half, np.float16(np.inf)), half), np.float32)


def weight_grid(weight: np.ndarray, scheme: Scheme, axis: int | None, method: str, float_type: str) -> Grid:
    others = tuple(index for index in range(weight.ndim) if index != axis)
    low, high = weight.min(others, keepdims=True), weight.max(others, keepdims=True)
    if method != "mse":
        return Grid.spanning(scheme, low, high, float_type)
    grids = (Grid.spanning(scheme, low * ratio, high * ratio, float_type) for ratio in CLIP_RATIOS)
    errors = [np.square(grid.rounded(weight) - weight).sum(others, keepdims=True) for grid in grids]
    best = CLIP_RATIOS[np.argmin(errors, axis=0)]
    return Grid.spanning(scheme, low * best, high * best, float_type)
