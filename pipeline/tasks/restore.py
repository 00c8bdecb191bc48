"""Denoising and super-resolution: PSNR with targets, and the share of the float model's improvement that is kept.

The improvement is the squared error that the model removes from its input. For a model trained on squared error it is
about the power of the change that it makes, so the share kept can be estimated without targets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.samples import Arrays, Geometry, Sample
from pipeline.data.images import read_image
from pipeline.data.resizing import to_gray
from pipeline.tasks.images import check_proportions, image_of, planes_of, shown_part
from pipeline.tasks.task import (
    POINTS,
    USUAL_MODEL_ERROR,
    MetricFunction,
    PredictionView,
    Task,
    TaskMetrics,
    against_float,
    ratio,
)

IMPROVEMENT = "improvement on the input"
LEAST_ERROR = 1e-10  # caps PSNR at 100 dB
SHOWN_SIDE = 160  # chosen: a report shows a crop pixel for pixel, since a thumbnail would hide the noise


class Restoration(NamedTuple):
    """One sample's output and its input at the same size, both as [rows, channels, H, W] from 0 to 1."""

    output: np.ndarray
    unrestored: np.ndarray


class SquaredErrors(NamedTuple):
    """Mean squared errors against one target."""

    output: float
    unrestored: float
    flat: float  # of an image of one colour


@dataclass(frozen=True, kw_only=True)
class Restore(Task):
    """The task `restore`. Each range is the values of black and of white, for each channel or for all."""

    output: str
    input_range: tuple[tuple[float, float], ...]
    output_range: tuple[tuple[float, float], ...]
    bgr: bool = False

    @property
    def name(self) -> str:
        return "restore"

    @property
    def layout(self) -> str:
        black, white = self.output_range[0]
        return f"an image in {self.output}, from {black:.3g} to {white:.3g}"

    @property
    def scored(self) -> tuple[str, ...]:
        return (self.output,)

    def predict(self, outputs: Arrays, feed: Arrays) -> Restoration:
        output, image = planes_of(outputs[self.output]), image_of(feed)
        assert output is not None and image is not None
        unrestored = resized_planes(in_unit_range(image, self.input_range), output.shape[2:])
        return Restoration(in_unit_range(output, self.output_range).clip(0, 1), unrestored.clip(0, 1))

    def image(self, prediction: Restoration, geometry: Geometry | None) -> np.ndarray:
        """Returns the restored image as 8-bit RGB, without any padding."""
        rows, columns = shown_part(geometry, prediction.output.shape[2:], of_input=True)
        planes = prediction.output[0, :, rows, columns]
        if self.bgr:
            planes = planes[::-1]
        pixels = np.rint(255 * np.broadcast_to(planes[:3], (3, *planes.shape[1:]))).astype(np.uint8)
        return np.ascontiguousarray(pixels.transpose(1, 2, 0))

    def agree(self, reference: Restoration, candidate: Restoration) -> tuple[float, float]:
        """Returns the power of the float model's change, and of the candidate's noise."""
        return _mean_square(reference.output - reference.unrestored), _mean_square(candidate.output - reference.output)

    def loss(self, agreement: tuple[float, float]) -> float:
        return agreement[1]

    def estimate(self, agreements: Sequence[tuple[float, float]]) -> TaskMetrics | None:
        change, noise = np.array(agreements).T
        if change.mean() < LEAST_ERROR:
            return None
        measure = MetricFunction(
            ("estimated improvement kept",),
            lambda weights: against_float(1 - ratio(weights @ noise, weights @ change)[None]),
        )
        return TaskMetrics(measure, sample_errors=noise / change.sum(), model_error=USUAL_MODEL_ERROR)

    def grade(self, prediction: Restoration, sample: Sample) -> SquaredErrors | None:
        if sample.target is None or len(prediction.output) != 1:
            return None
        rows, columns = shown_part(sample.geometry, prediction.output.shape[2:], of_input=True)
        output, unrestored = prediction.output[..., rows, columns], prediction.unrestored[..., rows, columns]
        target = self._target(sample, output.shape)
        flat = target.mean(axis=(2, 3), keepdims=True)
        return SquaredErrors(
            _mean_square(output - target), _mean_square(unrestored - target), _mean_square(flat - target)
        )

    def _target(self, sample: Sample, shape: tuple[int, ...]) -> np.ndarray:
        if isinstance(sample.target, Path):
            pixels = read_image(sample.target)
            check_proportions(pixels.shape, sample)
            pixels = pixels[shown_part(sample.geometry, pixels.shape, of_input=False)]
            if shape[1] == 1:
                pixels = to_gray(pixels)
            elif self.bgr:
                pixels = pixels[..., ::-1]
            return resized_planes(pixels.transpose(2, 0, 1)[None] / 255, shape[2:])
        target = np.asarray(sample.target)
        planes = image_of({"": target.reshape((1,) * (4 - target.ndim) + target.shape)})
        if planes is None or planes.shape != shape:
            raise InputError(
                f"The target of {sample.name} has shape {list(target.shape)}, but output {self.output!r} is "
                f"{shape[3]}x{shape[2]} with {shape[1]} channels. Save targets as the model gives them."
            )
        return planes / 255 if target.dtype == np.uint8 else in_unit_range(planes, self.output_range)

    def score(
        self, reference: Sequence[SquaredErrors], candidate: Sequence[SquaredErrors], agreements: Sequence[Any]
    ) -> TaskMetrics | None:
        of_float, unrestored, flat = np.array(reference).T
        errors = np.stack([of_float, np.array(candidate)[:, 0]])
        if errors[0].sum() >= flat.sum():  # the targets are other images
            return None
        improves = errors[0].sum() < unrestored.sum()

        def at(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
            psnr = -10 * np.log10(errors.clip(LEAST_ERROR)) @ weights / weights.sum()
            removed = POINTS * (1 - ratio(errors @ weights, unrestored @ weights))
            return np.column_stack([psnr, removed] if improves else [psnr])

        note = "The float model's output is no nearer to the targets than its input, so only PSNR is compared."
        names = ("PSNR", IMPROVEMENT)[: 1 + improves]
        # Noise that is unrelated to the float model's own error adds its power to that error.
        expected = np.stack([errors[0], errors[0] + np.array(agreements)[:, 1]])
        return TaskMetrics(
            MetricFunction(names, partial(at, errors)),
            notes=() if improves else (note,),
            expected=(MetricFunction(names, partial(at, expected)),),
            model_error=USUAL_MODEL_ERROR,
        )

    def show(self, prediction: Restoration, sample: Sample) -> PredictionView:
        pixels = self.image(prediction, sample.geometry)
        top, left = np.maximum(np.subtract(pixels.shape[:2], SHOWN_SIDE), 0) // 2
        crop = pixels[top : top + SHOWN_SIDE, left : left + SHOWN_SIDE]
        return PredictionView(f"the middle {crop.shape[1]}x{crop.shape[0]} pixels", picture=crop)


def in_unit_range(planes: np.ndarray, ranges: Sequence[tuple[float, float]]) -> np.ndarray:
    """Scales [rows, channels, H, W] so that black is 0 and white is 1."""
    black, white = np.array(ranges, np.float64).T[..., None, None]
    return (planes - black) / (white - black)


def resized_planes(planes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns [rows, channels, H, W] at this height and width. Enlarging is bicubic, the usual baseline."""
    if planes.shape[2:] == shape:
        return planes
    method = cv2.INTER_CUBIC if shape[0] > planes.shape[2] else cv2.INTER_AREA
    resized = np.empty((*planes.shape[:2], *shape), planes.dtype)
    for index in np.ndindex(planes.shape[:2]):
        resized[index] = cv2.resize(planes[index], shape[::-1], interpolation=method)
    return resized


def _mean_square(values: np.ndarray) -> float:
    return float(np.square(values).mean())
