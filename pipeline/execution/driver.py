"""CUDA's two libraries: a stream with its copies, graphs and events from the driver's, and the runtime for Polygraphy.

Neither pycuda nor Polygraphy binds CUDA graphs. cuda-bindings does, but its release 13 needs driver 580, which JetPack
6 lacks, and torch pins its own. These functions are the same in every driver since 11.4. Each call releases the GIL.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipeline.execution import machine

STREAM_NON_BLOCKING = 1  # or work on the default stream, by any thread, would break a capture
CAPTURE_MODE_THREAD_LOCAL = 1  # other threads may go on allocating during a capture
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}
WINDOWS = sys.platform == "win32"
SEARCH_VARIABLE = "PATH" if WINDOWS else "LD_LIBRARY_PATH"  # Polygraphy reads it as it searches
CUDART_FILES = "cudart64_*.dll" if WINDOWS else "libcudart.so*"
CUDART_MISSING = "the CUDA runtime library is missing (`pip install nvidia-cuda-runtime`, or install the CUDA toolkit)"


def load_driver() -> Any:
    """Returns the driver's library, in which the functions of PROTOTYPES raise RuntimeError if they fail."""
    driver = machine.driver_library()
    for name, arguments in PROTOTYPES.items():
        function = getattr(driver, name)
        function.argtypes = arguments
        function.errcheck = partial(_check, driver, name)
    return driver


def _check(driver: Any, name: str, status: int, *_: object) -> None:
    if status:
        text = c_char_p()
        driver.cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


class Stream:
    """A stream of the CUDA context that is current, as that must be for every call."""

    def __init__(self) -> None:
        self._driver = load_driver()
        self.handle = self._create(self._driver.cuStreamCreate, STREAM_NON_BLOCKING)

    def copy(self, target: int, source: int, size: int) -> None:
        """Enqueues a copy between device or pinned addresses. CUDA tells the direction from them."""
        if size:
            self._driver.cuMemcpyAsync(target, source, size, self.handle)

    def synchronize(self) -> None:
        """Waits for all that was enqueued."""
        self._driver.cuStreamSynchronize(self.handle)

    def capture(self, enqueue: Callable[[], None]) -> int:
        """Returns an executable graph of the work of `enqueue`, without running it. The stream survives a failure."""
        graph = c_void_p()
        self._driver.cuStreamBeginCapture_v2(self.handle, CAPTURE_MODE_THREAD_LOCAL)
        try:
            try:
                enqueue()
            finally:
                self._driver.cuStreamEndCapture(self.handle, byref(graph))
            return self._create(self._driver.cuGraphInstantiateWithFlags, graph, 0)
        finally:
            if graph:
                self._driver.cuGraphDestroy(graph)

    def launch(self, graph: int) -> None:
        """Enqueues an executable graph."""
        self._driver.cuGraphLaunch(graph, self.handle)

    def destroy_graph(self, graph: int) -> None:
        """Frees an executable graph."""
        self._driver.cuGraphExecDestroy(graph)

    def time(self, enqueue: Callable[[], None], runs: int) -> list[float]:
        """Returns the GPU's milliseconds for each of several runs.

        All are enqueued before any is awaited, so that the GPU does not wait for Python between two events.
        """
        events = []
        try:
            for _ in range(runs + 1):
                events.append(self._create(self._driver.cuEventCreate, 0))
            self._driver.cuEventRecord(events[0], self.handle)
            for event in events[1:]:
                enqueue()
                self._driver.cuEventRecord(event, self.handle)
            self.synchronize()
            return [self._elapsed(start, end) for start, end in pairwise(events)]
        finally:
            for event in events:
                self._driver.cuEventDestroy_v2(event)

    def close(self) -> None:
        """Frees the stream."""
        self._driver.cuStreamDestroy_v2(self.handle)

    def _elapsed(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self._driver.cuEventElapsedTime(byref(milliseconds), start, end)
        return milliseconds.value

    @staticmethod
    def _create(function: Any, *arguments: object) -> int:
        handle = c_void_p()
        function(byref(handle), *arguments)
        return handle.value or 0


def load_cudart() -> bool:
    """Makes Polygraphy load libcudart, and returns whether it could.

    Of the wheels, Polygraphy searches at most CUDA 12's nvidia/cuda_runtime. CUDA 13's install into nvidia/cu13.
    """
    if _polygraphy_loads_cudart():
        return True
    before = os.environ.get(SEARCH_VARIABLE)
    try:
        for folder in _wheel_folders():
            os.environ[SEARCH_VARIABLE] = str(folder)
            if _polygraphy_loads_cudart():
                return True
        return False
    finally:
        if before is None:
            os.environ.pop(SEARCH_VARIABLE, None)
        else:
            os.environ[SEARCH_VARIABLE] = before


def _polygraphy_loads_cudart() -> bool:
    from polygraphy.cuda import wrapper
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    with suppress(OSError, PolygraphyException), G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        wrapper()
        return True
    return False


def _wheel_folders() -> list[Path]:
    """Returns the folders in which NVIDIA's wheels have put the library."""
    folders = []
    for entry in filter(None, sys.path):
        folders += [library.parent for library in sorted(Path(entry, "nvidia").rglob(CUDART_FILES))]
    return folders
