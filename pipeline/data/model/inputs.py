"""A model's inputs, and a detector's beside the image: its size, a scale factor or a mask of real pixels.

Those are filled as for an image of the input's own size, so that boxes come out in input pixels.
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
WIDEST_BOX_TABLE = 7  # image, corners, class and score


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
            shape = list(self.shape)
            if len(shape) == 3:
                shape[1:] = shape[1] or height, shape[2] or width
            return np.ones(shape, self.dtype)
        pair = np.array([width, height], self.dtype)
        if self.holds == "height, width":
            pair = pair[::-1].copy()
        return pair.reshape(self.shape)


def fixed_size(dim: int | str | None) -> int | None:
    """Returns a dimension's size, or None if it is dynamic."""
    return dim if isinstance(dim, int) and dim > 0 else None


def described_inputs(model: Model) -> str:
    """Returns each input's name, type and shape, for a message."""
    return ", ".join(f"{spec.name!r} {spec.dtype} {list(spec.shape or ())}" for spec in model.inputs)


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
    for side in found:
        feed[side.name] = side.values(*size)
    rows = fixed_size((image.shape or (1,))[0]) or 1
    for name, array in feed.items():
        if array.ndim > 1:
            feed[name] = array.repeat(rows, axis=0)
    runner = OnnxRunner(before_plugins(model))
    return tuple(_with_measured_order(side, runner, feed) for side in found)


def _by_structure(model: Model, spec: TensorSpec) -> SideInput:
    shape = spec.shape or ()
    one_image: tuple[int, ...] = (2,)
    if len(shape) > 1:
        one_image = (1, *(fixed_size(dim) or 0 for dim in shape[1:]))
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
    if side.holds == "ones":
        return side
    plain = runner.infer(feed)
    columns = []
    for divisors in ((2, 1), (1, 2)):
        halved = (feed[side.name] / divisors).astype(side.dtype)
        columns.append(_first_changed_column(plain, runner.infer(feed | {side.name: halved})))
    first, second = columns
    if first is None or second is None or first == second:
        return side
    return replace(side, holds="width, height" if first < second else "height, width")


def _first_changed_column(before: Arrays, after: Arrays) -> int | None:
    """Returns the first column that differs, among the outputs that are narrow enough to hold boxes."""
    changed = []
    for name, array in before.items():
        if array.ndim > 1 and array.shape == after[name].shape and array.shape[-1] <= WIDEST_BOX_TABLE:
            changed += np.nonzero(array != after[name])[-1].tolist()
    return min(changed, default=None)
