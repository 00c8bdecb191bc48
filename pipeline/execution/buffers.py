"""The memory of an engine's inputs and outputs: on the GPU, and pinned on the host."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.core.engine import Shape


class CudaLibrary(Protocol):
    """What a runner takes from pycuda or from Polygraphy: the first GPU's primary context, and memory in it."""

    def push(self) -> None:
        """Makes the context current for the calling thread."""

    def pop(self) -> None:
        """Restores the thread's earlier context."""

    def allocate(self, size: int) -> int:
        """Returns the address of new device memory, which CUDA aligns to TensorRT's 256 bytes."""

    def free(self, address: int) -> None:
        """Frees what `allocate` returned."""

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Returns new page-locked bytes."""

    def free_pinned(self, array: np.ndarray) -> None:
        """Frees what `allocate_pinned` returned."""


@dataclass(frozen=True)
class Tensor:
    """One input or output at one shape. It is valid until its buffer grows."""

    array: np.ndarray  # in pinned memory
    host: int  # the address of `array`
    device: int


class Buffers:
    """One buffer for each tensor, which serves all its shapes and only ever grows."""

    def __init__(self, cuda: CudaLibrary, dtypes: dict[str, np.dtype]) -> None:
        self._cuda, self._dtypes = cuda, dtypes
        self._device: dict[str, int] = {}
        self._pinned: dict[str, np.ndarray] = {}
        self.generation = 0  # rises when a buffer is freed, which outdates every address that was handed out

    def reserve(self, name: str, size: int) -> int:
        """Grows a buffer to `size` bytes, and returns its device address."""
        size = max(size, 1)  # an empty tensor needs an address too
        if name not in self._pinned or size > len(self._pinned[name]):
            self._free(name)
            self._device[name] = self._cuda.allocate(size)
            self._pinned[name] = self._cuda.allocate_pinned(size)
        return self._device[name]

    def tensor(self, name: str, shape: Shape) -> Tensor:
        """Returns the start of a buffer as a tensor of this shape."""
        dtype = self._dtypes[name]
        size = math.prod(shape) * dtype.itemsize
        device = self.reserve(name, size)
        pinned = self._pinned[name]
        return Tensor(pinned[:size].view(dtype).reshape(shape), pinned.ctypes.data, device)

    def close(self) -> None:
        """Frees every buffer."""
        for name in self._dtypes:
            self._free(name)

    def _free(self, name: str) -> None:
        if name in self._device:
            self.generation += 1
            self._cuda.free(self._device.pop(name))
        if name in self._pinned:
            self._cuda.free_pinned(self._pinned.pop(name))


def output_allocator(trt: Any, buffers: Buffers) -> Any:
    """Returns an IOutputAllocator that puts outputs of data-dependent shape into these buffers."""

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Shape] = {}
            self.failure: Exception | None = None

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return buffers.reserve(name, size)
            except Exception as error:  # TensorRT would only print it
                self.failure = error
                return 0

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
