"""The engine runner on pycuda.

with PycudaRunner("out/model.engine") as engine:
    outputs = engine.infer({"images": batch})
"""

import ctypes
import threading
from typing import Any

import numpy as np

from pipeline.core.errors import MachineError, one_line
from pipeline.execution.buffers import CudaLibrary
from pipeline.execution.machine import install_advice, module_file
from pipeline.execution.runner import EngineRunner

_retained: list[tuple[Any, Any]] = []  # a pycuda.driver module and its primary context
_retaining = threading.Lock()


def _primary_context(cuda: Any) -> Any:
    """Returns the CUDA context that TensorRT uses, which is retained once and never dropped.

    pycuda calls cuCtxDetach on a context that is dropped, and CUDA forbids that on the primary one.
    """
    with _retaining:
        for driver, context in _retained:
            if driver is cuda:
                return context
        cuda.init()
        context = cuda.Device(0).retain_primary_context()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # or Python would drop it at exit
        _retained.append((cuda, context))
        return context


class PycudaRunner(EngineRunner):
    """An engine runner whose context and memory come from pycuda."""

    name = "pycuda"

    @staticmethod
    def lacking() -> str | None:
        return None if module_file("pycuda") else "pycuda is not installed (extra `pycuda`, or use --runner polygraphy)"

    def _connect(self) -> CudaLibrary:
        try:
            import pycuda.driver as cuda
        except ImportError as error:
            raise MachineError(
                f"Cannot import pycuda: {one_line(error)}. {install_advice('pycuda')}, or use --runner polygraphy."
            ) from error
        return _Pycuda(cuda)


class _Pycuda:
    def __init__(self, cuda: Any) -> None:
        self._cuda, self._context = cuda, _primary_context(cuda)
        self._allocations: dict[int, Any] = {}

    def push(self) -> None:
        self._context.push()

    def pop(self) -> None:
        self._context.pop()

    def allocate(self, size: int) -> int:
        allocation = self._cuda.mem_alloc(size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def allocate_pinned(self, size: int) -> np.ndarray:
        return self._cuda.pagelocked_empty(size, np.uint8)

    def free_pinned(self, array: Any) -> None:
        array.base.free()
