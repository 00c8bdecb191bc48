"""Fitting one layer's rounded weights and bias to its quantized input, so that its output stays the float one.

Each layer is fitted on its own, so that any of them can fall back to float without disturbing the others.
"""

import math
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.nodes import attribute
from pipeline.core.plan import Sensitivity
from pipeline.qdq.grid import Grid
from pipeline.quantization.float_pass import Im2colSamples
from pipeline.quantization.passes.weights.gptq import round_compensating

CHECK_EVERY = 5  # every fifth batch is held out, to tell whether a step helps: the usual 80/20 split
# Longer dot products are rounded in independent blocks. Three times the width gains 0.1 dB, in twice the time.
WIDEST = 1536
FOLDS = 2
DAMPING = 0.01  # GPTQ's default
BATCHES_AT_A_TIME = 8  # bounds memory


@dataclass(frozen=True)
class LayerFit:
    """What fitting changes in one layer."""

    weight: np.ndarray | None = None  # on the grid; None where rounding to nearest did as well
    bias_shift: np.ndarray | None = None


def fit_layer(
    samples: Im2colSamples, data_grid: Grid, weight_grid: Grid, techniques: Container[str]
) -> tuple[list[LayerFit], Sensitivity]:
    """Returns the fit with the least error on held-out samples, then the same without each fold, and the noise left."""
    layer, batches = samples.layer, list(range(samples.batch_count))
    weight, grid = np.ascontiguousarray(layer.matrix()), _by_output(layer, weight_grid)
    held_out = batches[CHECK_EVERY - 1 :: CHECK_EVERY] or batches[-1:]
    training = [index for index in batches if index not in held_out]
    corrects_bias = "bias" in techniques and layer.bias_port is not None
    moments = _moments(samples, training, data_grid, "rounding" in techniques)
    nearest = grid.rounded(weight)
    options: list[tuple[np.ndarray, np.ndarray | None]] = [(nearest, None)]
    if moments[0].count:
        if corrects_bias:
            options.append((nearest, moments[0].bias_shift(weight, nearest)))
        if "rounding" in techniques:
            compensated = moments[0].round(weight, grid, corrects_bias)
            options.append((compensated, None))
            if corrects_bias:
                options.append((compensated, moments[0].bias_shift(weight, compensated)))
    check = _HeldOutError(weight, samples.read(held_out), data_grid)
    errors = [check.error(*option) for option in options]
    rounded, shift = options[int(np.argmin(errors))]

    def as_fit(own: np.ndarray, seen: _Moments) -> LayerFit:
        own_shift = None if shift is None else seen.bias_shift(weight, own)
        return LayerFit(
            None if own is nearest else layer.from_matrix(own),
            None if own_shift is None else own_shift.reshape(-1) * attribute(layer.node, "alpha", 1.0),
        )

    fits = [as_fit(rounded, moments[0])]
    for fold in moments[1:]:
        if fold.count:
            fits.append(as_fit(nearest if rounded is nearest else fold.round(weight, grid, corrects_bias), fold))
        else:
            fits.append(LayerFit())
    return fits, check.sensitivity(rounded, min(errors))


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

    def subtract(self, other: "_Moments") -> None:
        self.count -= other.count
        self.codes -= other.codes
        self.floats -= other.floats
        for (_, gram), (_, theirs) in zip(self.grams, other.grams, strict=True):
            gram -= theirs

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


def _moments(samples: Im2colSamples, training: list[int], grid: Grid, with_hessian: bool) -> list[_Moments]:
    """Returns the moments of all training batches, of the odd ones and of the even ones, from one pass over them."""
    groups, depth = samples.layer.groups, samples.layer.depth
    blocks = _blocks(depth) if with_hessian else []
    grams = [(rows, np.zeros((groups, *[rows.stop - rows.start] * 2), np.float32)) for rows in blocks]
    total, folds = _Moments(grid.scale, 0, np.zeros((groups, depth, 1)), np.zeros((groups, depth, 1)), grams), []
    for fold in range(FOLDS):
        others = [index for index in training if index % FOLDS != fold]
        for start in range(0, len(others), BATCHES_AT_A_TIME):
            total.add(samples.read(others[start : start + BATCHES_AT_A_TIME]), grid)
        folds.append(deepcopy(total))
    folds[1].subtract(folds[0])
    return [total, *folds]


def _blocks(depth: int) -> list[slice]:
    count = math.ceil(depth / WIDEST)
    return [slice(depth * index // count, depth * (index + 1) // count) for index in range(count)]


def _gram(values: np.ndarray) -> np.ndarray:
    # NumPy halves the work for a matrix times its own transpose, but not for a stack of them.
    return (values[0] @ values[0].T)[None] if len(values) == 1 else values @ values.swapaxes(1, 2)


class _HeldOutError:
    """Output error on samples that the fit has not seen."""

    def __init__(self, weight: np.ndarray, floats: np.ndarray, grid: Grid) -> None:
        self.weight, self.floats, self.quantized = weight, floats, grid.rounded(floats)
        self.wanted = weight @ floats
        spread = self.wanted.var(2, keepdims=True, dtype=np.float64)
        self.signal = float(spread.mean()) or float(np.square(self.wanted, dtype=np.float64).mean()) or 1.0
        self._outputs: dict[int, np.ndarray] = {}

    def error(self, rounded: np.ndarray, shift: np.ndarray | None) -> float:
        if id(rounded) not in self._outputs:
            self._outputs[id(rounded)] = rounded @ self.quantized
        return self._noise(self._outputs[id(rounded)] + (0 if shift is None else shift))

    def sensitivity(self, rounded: np.ndarray, alone: float) -> Sensitivity:
        from_weights = (rounded - self.weight) @ self.floats
        from_weights -= from_weights.mean(2, keepdims=True) if from_weights.shape[2] > 1 else 0
        return Sensitivity(
            weights=self._noise(self.wanted + from_weights),
            activations=self._noise(self.weight @ self.quantized),
            alone=alone,
        )

    def _noise(self, outputs: np.ndarray) -> float:
        return float(f"{np.square(outputs - self.wanted, dtype=np.float64).mean() / self.signal:.4g}")
