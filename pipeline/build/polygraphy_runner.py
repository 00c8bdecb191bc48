"""The engine runner on Polygraphy, which reaches CUDA by ctypes and so needs no compiler."""

import ctypes

import numpy as np

from pipeline.execution import driver
from pipeline.execution.buffers import CudaLibrary
from pipeline.execution.runner import EngineRunner


class PolygraphyRunner(EngineRunner):
    """An engine runner whose memory comes from Polygraphy's wrapper of the CUDA runtime."""

    name = "Polygraphy"

    @staticmethod
    def lacking() -> str | None:
        return None if driver.load_cudart() else driver.CUDART_MISSING

    def _connect(self) -> CudaLibrary:
        return _Polygraphy()


class _Polygraphy:
    def __init__(self) -> None:
        from polygraphy.cuda import wrapper

        self._cudart = wrapper()
        # The CUDA runtime works in the context that is current. This one is TensorRT's, and is never released.
        self._driver = driver.load_driver()
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._driver.cuDeviceGet(ctypes.byref(device), 0)
        self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), device)

    def push(self) -> None:
        self._driver.cuCtxPushCurrent_v2(self._context)

    def pop(self) -> None:
        self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def allocate(self, size: int) -> int:
        return int(self._cudart.malloc(size))

    def free(self, address: int) -> None:
        self._cudart.free(address)

    def allocate_pinned(self, size: int) -> np.ndarray:
        address = ctypes.c_void_p()
        self._cudart.check(self._cudart.handle.cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), 0))
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))

    def free_pinned(self, array: np.ndarray) -> None:
        self._cudart.check(self._cudart.handle.cudaFreeHost(ctypes.c_void_p(array.ctypes.data)))
