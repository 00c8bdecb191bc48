"""A detector's inputs beside the image: its size, a scale factor or a mask of real pixels.

They are filled as for an image of the input's own size, so that boxes come out in input pixels.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.graph.operators import REARRANGING_OPS, data_inputs
from pipeline.core.graph.traversal import before_plugins, downstream
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays

PROBE_SEED = 0


@dataclass(frozen=True)
class SideInput:
    """One such input. `shape` is for one image, and 0 in it stands for the image's side."""

    name: str
    holds: Literal["width, height", "height, width", "ones"]
    dtype: str
    shape: tuple[int, ...]

    def values(self, width: int, height: int) -> np.ndarray:
        """Returns the input for one image of this size."""
        if self.holds == "ones":
            sides = (1,) * (len(self.shape) - 2) + (height, width)
            return np.ones(
                [size or side for size, side in zip(self.shape, sides[-len(self.shape) :], strict=True)], self.dtype
            )
        return np.array((width, height) if self.holds == "width, height" else (height, width), self.dtype).reshape(
            self.shape
        )


def can_fill(spec: TensorSpec) -> bool:
    """Returns whether an input has the shape of a pair of numbers for each image, or is an integer mask of pixels."""
    shape = spec.shape or ()
    return (len(shape) in (1, 2) and shape[-1] == 2) or (len(shape) == 3 and not spec.is_float)


def side_inputs(
    model: Model, image: TensorSpec, image_shape: tuple[int, ...], size: tuple[int, int]
) -> tuple[SideInput, ...]:
    """Returns how to fill each input but the image, from what the graph does with it."""
    found = [_by_structure(model, spec) for spec in model.inputs if spec.name != image.name]
    if size[0] == size[1]:
        return tuple(found)
    random = np.random.default_rng(PROBE_SEED)
    feed = {image.name: random.uniform(0, 1 if image.is_float else 255, image_shape).astype(image.dtype)}
    feed |= {each.name: each.values(*size) for each in found}
    rows = image.shape[0] if image.shape and isinstance(image.shape[0], int) else 1
    feed = {name: array.repeat(rows, axis=0) if array.ndim > 1 else array for name, array in feed.items()}
    runner = OnnxRunner(before_plugins(model))
    return tuple(each if each.holds == "ones" else _with_measured_order(each, runner, feed) for each in found)


def _by_structure(model: Model, spec: TensorSpec) -> SideInput:
    shape = spec.shape or ()
    one_image = (1, *(dim if isinstance(dim, int) else 0 for dim in shape[1:])) if len(shape) > 1 else (2,)
    if len(shape) == 3 or _is_a_divisor(model, spec.name):
        return SideInput(spec.name, "ones", str(spec.dtype), one_image)
    # Where no run shows the order: RT-DETR's integers start with the width, and Paddle's floats with the height.
    return SideInput(spec.name, "height, width" if spec.is_float else "width, height", str(spec.dtype), one_image)


def _is_a_divisor(model: Model, tensor: str) -> bool:
    moved = downstream(
        model.nodes, [tensor], edges=lambda node: data_inputs(node) if node.op_type in REARRANGING_OPS else ()
    )
    return any(node.op_type in ("Div", "Reciprocal") and node.input[-1] in moved for node in model.nodes)


def _with_measured_order(side: SideInput, runner: OnnxRunner, feed: Arrays) -> SideInput:
    """Halves each of the two numbers in turn. The width is the one that moves the earlier column of the boxes."""
    plain = runner.infer(feed)
    first_moved = []
    for divisors in ((2, 1), (1, 2)):
        moved = runner.infer(feed | {side.name: (feed[side.name] / divisors).astype(side.dtype)})
        alike = [name for name, array in plain.items() if array.ndim > 1 and array.shape == moved[name].shape]
        columns = [np.nonzero(plain[name] != moved[name])[-1] for name in alike if plain[name].shape[-1] <= 7]
        first_moved.append(min((int(each.min()) for each in columns if each.size), default=None))
    if first_moved[0] is None or first_moved[1] is None or first_moved[0] == first_moved[1]:
        return side
    return replace(side, holds="width, height" if first_moved[0] < first_moved[1] else "height, width")
