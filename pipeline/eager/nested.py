"""Tensors inside the tuples, lists and dicts that modules take and return."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Call(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any) -> "Call":
        """Reads a tuple as the arguments, a dict as keyword arguments, and anything else as the only argument."""
        if isinstance(example, Mapping):
            return cls((), dict(example))
        if isinstance(example, Call):
            return example
        if isinstance(example, tuple):
            return cls(example, {})
        return cls((example,), {})

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        """Returns the call with each tensor changed."""
        return Call(_mapped(self.args, change), _mapped(self.kwargs, change))

    def on(self, module: torch.nn.Module) -> Any:
        """Calls the module."""
        return module(*self.args, **self.kwargs)


def float_tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each float tensor with its place, such as "0" or "logits.1". A bare tensor's is "0"."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.numel():
            yield path or "0", value
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from float_tensors_in(inner, f"{path}.{key}" if path else str(key))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a float tensor of any type and device as a float32 array."""
    return tensor.detach().to("cpu", torch.float32).numpy()


def on_cpu_in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy on the CPU, with floats widened."""
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(inner, change) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(inner, change) for inner in value)
    return value
