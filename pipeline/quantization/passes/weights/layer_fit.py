"""Fitting one layer's rounded weights and bias to its quantized input, so that its output stays the float one.

Each layer is fitted on its own, so that any of them can fall back to float without disturbing the others.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.nodes import attribute
from pipeline.core.plan import Sensitivity
from pipeline.qdq.grid import Grid
from pipeline.quantization.float_pass import Im2colSamples, split_batches
from pipeline.quantization.passes.weights.gptq import round_compensating

# Longer dot products are rounded in independent blocks. Three times the width gains 0.1 dB, in twice the time.
WIDEST = 1536
CHECK_MACS, FEWEST_CHECKED_COLUMNS = 1 << 28, 512  # chosen: a large layer has enough outputs on fewer columns
DAMPING = 0.01  # GPTQ's default
VALUES_AT_A_TIME = 1 << 22  # bounds memory. Fewer would leave the Hessian's GEMM too narrow to be quick


@dataclass(frozen=True)
class LayerFit:
    """What fitting changes in one layer."""

    weight: np.ndarray | None = None  # on the grid; None where rounding to nearest did as well
    bias_shift: np.ndarray | None = None


def fit_layer(
    samples: Im2colSamples, data_grid: Grid, weight_grid: Grid, techniques: Container[str]
) -> tuple[LayerFit, Sensitivity]:
    """Returns the fit with the least error on held-out samples, and the noise that it leaves."""
    layer = samples.layer
    weight, grid = np.ascontiguousarray(layer.matrix()), _by_output(layer, weight_grid)
    training, held_out = split_batches(samples.batch_count)
    corrects_bias = "bias" in techniques and layer.bias_port is not None
    moments = _moments(samples, training, data_grid, "rounding" in techniques)
    nearest = grid.rounded(weight)
    roundings = [nearest]
    if moments.count and "rounding" in techniques:
        roundings.append(moments.round(weight, grid, corrects_bias))
    options: list[tuple[np.ndarray, np.ndarray | None]] = []
    for rounded in roundings:
        options.append((rounded, None))
        if moments.count and corrects_bias:
            options.append((rounded, moments.bias_shift(weight, rounded)))
    check = _HeldOutError(weight, samples.read(held_out), data_grid)
    errors = [check.error(*option) for option in options]
    rounded, shift = options[int(np.argmin(errors))]
    return _as_fit(layer, None if rounded is nearest else rounded, shift), check.sensitivity(rounded, min(errors))


def refit_layer(
    samples: Im2colSamples, data_grid: Grid, weight_grid: Grid, techniques: Container[str], batches: list[int]
) -> LayerFit:
    """Returns the fit on these batches alone, by the techniques that `fit_layer` found to help."""
    layer = samples.layer
    weight, grid = np.ascontiguousarray(layer.matrix()), _by_output(layer, weight_grid)
    moments = _moments(samples, batches, data_grid, "rounding" in techniques)
    compensated = shift = None
    if moments.count and "rounding" in techniques:
        compensated = moments.round(weight, grid, "bias" in techniques)
    if moments.count and "bias" in techniques:
        shift = moments.bias_shift(weight, grid.rounded(weight) if compensated is None else compensated)
    return _as_fit(layer, compensated, shift)


def _as_fit(layer: Layer, matrix: np.ndarray | None, shift: np.ndarray | None) -> LayerFit:
    if matrix is not None:
        matrix = layer.from_matrix(matrix)
    if shift is not None:
        shift = shift.reshape(-1) * attribute(layer.node, "alpha", 1.0)
    return LayerFit(matrix, shift)


def _by_output(layer: Layer, grid: Grid) -> Grid:
    shape = (layer.groups, -1, 1) if grid.scale.size > 1 else (1, 1, 1)
    return Grid(grid.scheme, grid.scale.reshape(shape), grid.zero.reshape(shape))


@dataclass
class _Moments:
    """Sums over a layer's quantized input, in units of its scale, which keeps them within float32."""

    scale: np.ndarray
    count: int
    codes: np.ndarray
    floats: np.ndarray
    grams: list[tuple[slice, np.ndarray]]  # diagonal blocks of the Hessian, with the rows of each

    def add(self, floats: np.ndarray, grid: Grid) -> None:
        codes = grid.codes(floats) - grid.zero if grid.zero.any() else grid.codes(floats)
        self.count += codes.shape[2]
        self.codes += codes.sum(2, keepdims=True)
        # What clipping takes from a few outliers must not be handed back to every position.
        self.floats += floats.clip(*grid.ends, out=floats).sum(2, keepdims=True)
        for rows, gram in self.grams:
            gram += _gram(codes[:, rows])

    def round(self, weight: np.ndarray, grid: Grid, centred: bool) -> np.ndarray:
        """Returns the weight rounded by GPTQ, and uses up the Hessian. `centred` leaves the mean error to the bias."""
        rounded = []
        while self.grams:
            rows, hessian = self.grams.pop(0)
            hessian /= self.count
            diagonal = np.einsum("gii->gi", hessian)
            uncentred = diagonal.mean(1, keepdims=True)
            if centred:
                mean = (self.codes[:, rows] / self.count).astype(np.float32)
                hessian -= mean * mean.swapaxes(1, 2)
            # Few samples for a long dot product leave directions unseen, which more damping protects.
            damping = DAMPING * (1 + 10 * hessian.shape[1] / self.count)
            diagonal += damping * diagonal.mean(1, keepdims=True) + 1e-4 * uncentred + 1e-3
            try:
                rounded.append(round_compensating(weight[..., rows], hessian, grid))
            except np.linalg.LinAlgError:
                rounded.append(grid.rounded(weight[..., rows]))
        return np.concatenate(rounded, axis=2)

    def bias_shift(self, weight: np.ndarray, rounded: np.ndarray) -> np.ndarray:
        return ((weight @ self.floats - rounded @ (self.codes * self.scale)) / self.count).astype(np.float32)


def _moments(samples: Im2colSamples, batches: list[int], grid: Grid, with_hessian: bool) -> _Moments:
    groups, depth, grams = samples.layer.groups, samples.layer.depth, []
    for rows in _blocks(depth) if with_hessian else []:
        width = rows.stop - rows.start
        grams.append((rows, np.zeros((groups, width, width), np.float32)))
    total = _Moments(grid.scale, 0, np.zeros((groups, depth, 1)), np.zeros((groups, depth, 1)), grams)
    at_a_time = max(VALUES_AT_A_TIME // max(samples.read([0]).size, 1), 1)
    for start in range(0, len(batches), at_a_time):
        total.add(samples.read(batches[start : start + at_a_time]), grid)
    return total


def _blocks(depth: int) -> list[slice]:
    count = math.ceil(depth / WIDEST)
    return [slice(depth * index // count, depth * (index + 1) // count) for index in range(count)]


def _gram(values: np.ndarray) -> np.ndarray:
    # NumPy halves the work for a matrix times its own transpose, but not for a stack of them.
    return (values[0] @ values[0].T)[None] if len(values) == 1 else values @ values.swapaxes(1, 2)


class _HeldOutError:
    """Output error on samples that the fit has not seen."""

    def __init__(self, weight: np.ndarray, floats: np.ndarray, grid: Grid) -> None:
        most_columns = max(CHECK_MACS // weight.size, FEWEST_CHECKED_COLUMNS)
        floats = np.ascontiguousarray(floats[..., :: max(floats.shape[2] // most_columns, 1)])
        self.weight, self.quantized = weight, grid.rounded(floats)
        self.wanted = weight @ floats
        spread = self.wanted.var(2, keepdims=True, dtype=np.float64)
        self.signal = float(spread.mean()) or float(np.square(self.wanted, dtype=np.float64).mean()) or 1.0
        self._outputs: dict[int, np.ndarray] = {}

    def error(self, rounded: np.ndarray, shift: np.ndarray | None) -> float:
        if id(rounded) not in self._outputs:
            self._outputs[id(rounded)] = rounded @ self.quantized
        return self._noise(self._outputs[id(rounded)] + (0 if shift is None else shift))

    def sensitivity(self, rounded: np.ndarray, alone: float) -> Sensitivity:
        with_float_weights = self.weight @ self.quantized
        from_weights = self._outputs[id(rounded)] - with_float_weights
        from_weights -= from_weights.mean(2, keepdims=True) if from_weights.shape[2] > 1 else 0
        return Sensitivity(
            weights=self._noise(self.wanted + from_weights),
            activations=self._noise(with_float_weights),
            alone=alone,
        )

    def _noise(self, outputs: np.ndarray) -> float:
        return float(f"{np.square(outputs - self.wanted, dtype=np.float64).mean() / self.signal:.4g}")
