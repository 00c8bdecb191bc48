"""Validating the user's arrays against the model's inputs: names, shapes, types and values."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.data.arrays.files import UNNAMED
from pipeline.data.model.inputs import fixed_size

T = TypeVar("T")
LABEL_KEYS = ("label", "labels")
OTHER_LABEL_KEYS = ("target", "targets", "y", "class", "classes")  # labels too, where they hold class indices
TARGET_KEYS = ("target", "targets", "mask", "masks", *LABEL_KEYS)


def by_input(arrays: Mapping[str, T], model: Model, where: str) -> dict[str, T]:
    """Returns the array for each model input, in the model's order. Other arrays are ignored."""
    names = [spec.name for spec in model.inputs]
    if (
        len(names) == 1
        and names[0] not in arrays
        and set(map(str.lower, arrays)) - {*TARGET_KEYS, *OTHER_LABEL_KEYS} == {UNNAMED}
    ):
        return {names[0]: arrays[UNNAMED]}
    for name in names:
        if name not in arrays:
            contents = "one unnamed array" if list(arrays) == [UNNAMED] else str(list(arrays))[:200]
            raise InputError(
                f"{where} has no array for input {name!r}: it holds {contents}, and {model.label} takes {names}. "
                "Save an array under each input's name."
            )
    return {name: arrays[name] for name in names}


def label_of(arrays: Mapping[str, T], model: Model, keys: Sequence[str] = LABEL_KEYS) -> T | None:
    """Returns the array under one of these keys, in any case, unless the model has an input of that name."""
    inputs = {spec.name for spec in model.inputs}
    others = {name.lower(): array for name, array in arrays.items() if name not in inputs}
    for key in keys:
        if key in others:
            return others[key]
    return None


def fits(shape: tuple[int, ...], dims: tuple[int | str | None, ...] | None) -> bool:
    """Returns whether a shape matches the declared dimensions. Dynamic and zero dimensions match any size."""
    if dims is None:
        return True
    if len(shape) != len(dims):
        return False
    return all(fixed_size(dim) in (None, size) for size, dim in zip(shape, dims, strict=True))


def wrong_shape(where: str, spec: TensorSpec, shape: tuple[int, ...]) -> InputError:
    """Returns the error for an array of the wrong shape, with a hint if it looks channels-last."""
    dims = spec.shape or ()
    channels_last = len(dims) == 4 and len(shape) >= 3 and fits((shape[-1], *shape[-3:-1]), dims[1:])
    remedy = "Move the channels before height and width." if channels_last else "Prepare it as the model expects."
    shown = ", ".join("?" if dim is None else str(dim) for dim in dims)
    return InputError(f"{where}: {spec.name!r} has shape {list(shape)}, but the model takes [{shown}]. {remedy}")


def check_numeric(dtype: np.dtype, name: str, where: str) -> None:
    """Raises unless the type is a float, an integer or bool."""
    if dtype.hasobject:
        raise InputError(f"{where}: {name!r} holds Python objects, which are never unpickled. Save plain numbers.")
    if dtype.kind not in "fiub":
        raise InputError(f"{where}: {name!r} has type {dtype}. Save real numbers.")


def as_input_type(array: np.ndarray, spec: TensorSpec, where: str) -> np.ndarray:
    """Converts an array to the input's type. Raises on NaN, infinity, or any loss beyond float precision."""
    subject = f"{where}: {spec.name!r}"
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        position = np.argwhere(~np.isfinite(array))[0].tolist()
        what = "a NaN" if np.isnan(array[tuple(position)]) else "an infinite value"
        raise InputError(f"{subject} holds {what} at {position}. Correct or remove this sample.")
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    if spec.dtype.kind in "iub":
        representable = np.array_equal(converted, array)
    else:
        representable = bool(np.isfinite(converted).all())
    if not representable:
        raise InputError(f"{subject} has {array.dtype} values that the input's {spec.dtype} cannot hold. Convert them.")
    return converted


def to_numpy(value: Any) -> np.ndarray:
    """Returns any framework's tensor as an array, without importing the framework."""
    if hasattr(value, "detach"):  # a torch tensor, perhaps on the GPU
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy's
        value = value.get()
    if hasattr(value, "numpy"):
        value = value.numpy()
    return np.asarray(value)
